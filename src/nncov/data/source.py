"""What all readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nncov.data.batch import Batch
from nncov.data.classes import Classes
from nncov.data.items import Arity

CHUNK_INPUTS = 256
CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class ReadOptions:
    role: str = "test"
    """'test' or 'train': chooses among the arrays of a file that holds both."""
    labels: Path | None = None
    classes: Classes | None = None
    model_classes: Classes | None = None
    """The model's own class names. They are used only if they explain every label."""
    skip_unreadable: bool = False
    resize: Callable[[Image.Image], Image.Image] | None = None
    colours: int | None = None
    arity: Arity = field(default_factory=Arity)
    batch_axis: int | None = None
    label: str | None = None
    text: Sequence[str] = ()
    columns: Sequence[str] = ()
    takes_text: bool = False
    takes_gaps: bool = False


class Source(ABC):
    """One file, folder or Python object."""

    def __init__(self, name: str, length: int | None) -> None:
        self.name = name
        self.length = length
        """None for an iterable, until it has been read to its end."""
        self.estimate = length
        """The likely length, for progress bars."""
        self.warnings: list[str] = []
        self.columns: list[str] | None = None
        """The input columns, for a table."""
        self.shuffled = False
        """The order changes from one reading to the next."""
        self.guessed_classes: list[str] | None = None
        """Class names that were numbered in alphabetical order, for want of a mapping."""

    @abstractmethod
    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        """The inputs at `rows`, which may reach past the end, in batches of `size` or of a handy size."""

    def clipped(self, rows: range) -> range:
        return rows if self.length is None else range(rows.start, min(rows.stop, self.length), rows.step)


def chunks(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def default_chunk_size(input_bytes: int) -> int:
    """A power of two, so that it splits evenly into the batches that the model is given."""
    return min(CHUNK_INPUTS, 1 << (max(4, CHUNK_BYTES // max(1, input_bytes)).bit_length() - 1))
