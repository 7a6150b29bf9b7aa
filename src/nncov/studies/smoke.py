"""The data of the smoke presets, which need no download."""

from pathlib import Path

import numpy as np

from nncov.data.digits import write_digits
from nncov.io.files import write_text
from nncov.io.spreadsheet import format_csv

_THINGS = ("film", "plot", "cast", "score", "ending", "script", "pace", "camera work")
_VERDICTS = (("dull", "clumsy", "flat", "tiresome", "shallow"), ("moving", "clever", "warm", "gripping", "fresh"))
_DEGREES = ("rather", "very", "oddly", "mostly", "truly", "often")


def write_smoke_data(folder: Path) -> Path:
    """Digits of 32 pixels a side, and made-up one-line reviews."""
    rng = np.random.default_rng(0)

    def clause(label: int) -> str:
        return f"the {rng.choice(_THINGS)} is {rng.choice(_DEGREES)} {rng.choice(_VERDICTS[label])}"

    for name, count in (("train", 200), ("test", 100)):
        rows = [{"text": f"{clause(at % 2)} and {clause(at % 2)}", "label": at % 2} for at in range(count)]
        write_text(folder / f"{name}.csv", format_csv(rows))
    return write_digits(folder, enlarge=4)
