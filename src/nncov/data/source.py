"""A source is one file, folder or Python object that gives inputs in batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from nncov.data.batch import Batch
from nncov.data.classes import Classes
from nncov.data.items import Arity
from nncov.data.labels import Labels
from nncov.data.table import TableOptions
from nncov.errors import ResultWarning
from nncov.results import Assumption

MIN_CHUNK_INPUTS = 4
MAX_CHUNK_INPUTS = 256
CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class ReadOptions:
    """These are the user's choices and the facts about the model that decide how data is read."""

    role: str = "test"
    """'test', 'train' or 'new'. It chooses among the arrays of a file that holds test and training data."""
    labels: Any = None
    """The `Path` of a separate file with the labels, or the labels themselves."""
    limit: int | None = field(default=None, kw_only=True)
    """The most inputs that will be read. A source that holds its rows in memory needs no more."""
    classes: Classes | None = None
    """The class names that the user gave."""
    model_classes: Classes | None = None
    """The model's own class names. A table's labels are checked against them."""
    is_classifier: bool = False
    """Whether the user or the model's configuration says that the model is a classifier."""
    task: str = "auto"
    """The task that the user or the model's configuration states."""
    skip_unreadable: bool = False
    """Whether a damaged image, or a row with an empty cell, is skipped rather than an error."""
    resize: Callable[[Image.Image], Image.Image] | None = None
    """Brings a decoded image to the model's size."""
    mixed_sizes: bool = False
    """Whether images may differ in size. Only neighbours of one size share a batch, so none is padded."""
    channels: int | None = None
    """The number of channels that the model takes, if it is known."""
    arity: Arity = field(default_factory=Arity)
    batch_axis: int | None = None
    """The axis of Python data that counts the inputs, or None to work it out."""
    label: str | None = None
    """The name of a table's label column."""
    text: Sequence[str] = ()
    """The names of a table's text columns."""
    columns: Sequence[str] = ()
    """The names of a table's input columns."""
    table: TableOptions = field(default_factory=TableOptions)
    """How the user's text files and workbooks are laid out."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images with more than 8 bits."""
    box_format: str | None = None
    """How the boxes of objects are written, if the user says so."""
    takes_text: bool = False
    """Whether the model has a tokenizer."""
    takes_missing_values: bool = False
    """Whether the user's encoder deals with the empty cells of a table."""
    takes_audio: bool = False
    """Whether the model is known to take audio, so that a folder is read as clips and a table as a list of them."""
    sampling_rate: int | None = None
    """The rate to which audio files are resampled, if the model or the user states one."""
    max_seconds: float | None = None
    """The longest clip that the model can transcribe, if it has a limit."""

    @property
    def takes_transcripts(self) -> bool:
        """Whether the labels of audio are what is said in it."""
        return self.task == "transcription"

    @property
    def types_labels(self) -> bool:
        """Whether a column of numerals reaches the task as numbers. Tasks whose labels are text get it as written."""
        return self.task not in ("multilabel", "generation", "transcription", "tokens")

    @property
    def keeps_targets(self) -> bool:
        """Whether the task reads the labels itself, so that they are passed on as they are and not as classes."""
        return self.task not in ("auto", "classification", "other")


class Source(ABC):
    """A source gives the inputs of one file, folder or Python object. Subclasses implement `read`."""

    def __init__(self, name: str, length: int | None) -> None:
        self.name = name
        self.length = length
        """The number of inputs. For an iterable it is None until the end has been read."""
        self.estimate = length
        """The likely number of inputs, for progress bars."""
        self.warnings: list[ResultWarning] = []
        self.assumptions: list[Assumption] = []
        self.columns: list[str] | None = None
        """The names of the input columns, for a table."""
        self.shuffled = False
        """Whether the order changes from one reading to the next."""
        self.labels = Labels(None, origin=name)
        """The labels as they are stored. Batches carry these values until a `Suite` makes class indices of them."""
        self.has_label_order = True
        """Whether `labels` are in the order in which the inputs come."""
        self.gave_labels = False
        """Whether a batch has come with labels."""
        self.gave_other_targets = False
        """Whether a batch has come with targets that are not classes."""

    @abstractmethod
    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        """Yield the inputs at `rows`, which may reach past the end. Without a batch `size`, the source chooses."""

    def order_columns(self, titles: Sequence[str]) -> None:  # noqa: B027 - only tables have columns.
        """Put the input columns into the order of `titles`. Those that are not among them come last."""

    def clip(self, rows: range) -> range:
        """Cut `rows` off at the end of the source, if that is known."""
        if self.length is None:
            return rows
        return range(rows.start, min(rows.stop, self.length), rows.step)


def chunks(rows: range, size: int) -> Iterator[range]:
    """Split a range into consecutive ranges of at most `size` rows."""
    return (rows[start : start + size] for start in range(0, len(rows), size))


def default_chunk_size(input_bytes: int) -> int:
    """Choose how many inputs to read at once. It is a power of two, so that it splits evenly into batches."""
    fitting_inputs = max(MIN_CHUNK_INPUTS, CHUNK_BYTES // max(1, input_bytes))
    return min(MAX_CHUNK_INPUTS, 1 << (fitting_inputs.bit_length() - 1))
