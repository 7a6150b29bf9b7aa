"""Writes the data of the smoke presets, which need no download.

The bytes of these files are hashed into job keys, so changing them makes finished smoke studies run again.
"""

from pathlib import Path

import numpy as np

from nncov.data.digits import write_digits
from nncov.io.files import write_text
from nncov.io.spreadsheet import format_csv

_NOUNS = ("film", "plot", "cast", "score", "ending", "script", "pace", "camera work")
_ADVERBS = ("rather", "very", "oddly", "mostly", "truly", "often")
_ADJECTIVES_BY_LABEL = (
    ("dull", "clumsy", "flat", "tiresome", "shallow"),
    ("moving", "clever", "warm", "gripping", "fresh"),
)


def write_smoke_data(folder: Path) -> Path:
    """Write digits of 32 by 32 pixels and made-up one-line reviews into `folder`, and return it."""
    rng = np.random.default_rng(0)

    def draw_clause(label: int) -> str:
        return f"the {rng.choice(_NOUNS)} is {rng.choice(_ADVERBS)} {rng.choice(_ADJECTIVES_BY_LABEL[label])}"

    for split, count in (("train", 200), ("test", 100)):
        labels = [index % 2 for index in range(count)]
        rows = [{"text": f"{draw_clause(label)} and {draw_clause(label)}", "label": label} for label in labels]
        write_text(folder / f"{split}.csv", format_csv(rows))
    return write_digits(folder, enlarge=4)
