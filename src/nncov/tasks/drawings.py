"""Describes a picture of one input's label beside its prediction, which a report shows without a model or torch."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MAX_IMAGE_SIDE = 400
# A run keeps drawings of the largest errors, of failures chosen by their hash, and of any inputs chosen so.
WORST_DRAWINGS = 16
_FAILURE_DRAWINGS = 16
_OTHER_DRAWINGS = 8


class Span(NamedTuple):
    """This is a stretch of text. Spans are shown one after another, with no space added between them."""

    text: str
    tag: str = ""
    """A short name that is shown beside the text, such as the type of an entity."""
    is_wrong: bool = False
    """Whether the text is marked as differing from the other panel."""


@dataclass(frozen=True)
class Panel:
    """This is one half of a drawing: an image, text, or an image with text below it."""

    spans: tuple[Span, ...] = ()
    image: bytes | None = None
    """A JPEG or PNG file."""

    @staticmethod
    def of_text(text: str) -> "Panel":
        """Make a panel of plain text."""
        return Panel((Span(text),))

    @staticmethod
    def of_image(image: Image.Image, caption: str = "") -> "Panel":
        """Make a panel of an image, which is scaled down to at most `MAX_IMAGE_SIDE` pixels a side."""
        image = image.convert("RGB")
        image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85, subsampling=0)
        return Panel((Span(caption),) if caption else (), file.getvalue())


@dataclass(frozen=True)
class Drawing:
    """A drawing shows what was expected of an input beside what the model predicted."""

    expected: Panel
    predicted: Panel
    sound: bytes | None = None
    """The input as a WAV, FLAC, OGG or MP3 file, if it is a clip."""

    def to_json(self) -> dict[str, Any]:
        """Return the drawing as JSON values, with its files in Base64."""
        panels = {
            key: {
                "spans": [[text, tag, bool(wrong)] for text, tag, wrong in panel.spans],
                "image": _encode(panel.image),
            }
            for key, panel in (("expected", self.expected), ("predicted", self.predicted))
        }
        return {**panels, "sound": _encode(self.sound)}

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Drawing":
        """Rebuild what `to_json` returned."""
        expected, predicted = (
            Panel(tuple(Span(*span) for span in values[key]["spans"]), _decode(values[key]["image"]))
            for key in ("expected", "predicted")
        )
        return Drawing(expected, predicted, _decode(values["sound"]))


def choose_drawn_rows(failed: np.ndarray, error: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the rows of the inputs to draw. The choice does not depend on their order, so shards agree on it."""
    by_hash = hashes.argsort(kind="stable")
    wrong = by_hash[failed[by_hash] | (error[by_hash] > 0)]
    worst = wrong[np.argsort(-error[wrong], kind="stable")[:WORST_DRAWINGS]]
    return np.unique(np.concatenate([worst, by_hash[failed[by_hash]][:_FAILURE_DRAWINGS], by_hash[:_OTHER_DRAWINGS]]))


def _encode(file: bytes | None) -> str | None:
    return None if file is None else base64.b64encode(file).decode()


def _decode(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
