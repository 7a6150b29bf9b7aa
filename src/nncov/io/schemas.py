"""The schemas of runs, profiles and the checkpoints of `measure`, in their current formats.

The field names here are the keys in the files, so changing one needs a new format and a migration in `formats.py`.
The classes that hold the same data in memory are separate, and can be renamed freely.

A checksum shows only that a file is as it was written. The validators show that its parts agree with each other.
"""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    InstanceOf,
    JsonValue,
    Strict,
    ValidationError,
    model_validator,
)

# Reports have a row for each class and a mark for each neuron, so these numbers are demands for memory.
MAX_CLASSES = 2**22
MAX_UNREACHED_NEURONS = 2**24

_COLUMN_TYPES = {
    "index": np.int64,
    "label": np.int64,
    "predicted": np.int64,
    "failed": np.bool_,
    "finite": np.bool_,
    "hash": np.uint64,
}
_OUTCOME_TYPES = {
    "labelled": np.bool_,
    "error": np.float64,
    "weight": np.float64,
    "keys": np.uint64,
    "label_keys": np.uint64,
    "row_counts": np.int64,
}

Integer = Annotated[int, Field(gt=-(2**64), lt=2**64)]
Count = Annotated[int, Field(ge=0, lt=2**64)]
# A user's criterion may give an integer for a float, or the reverse. Neither is converted.
Number = Integer | InstanceOf[float]
# Type checkers see an int here, and the validator accepts a Number.
CellCount = Annotated[int, GetPydanticSchema(lambda _, handler: handler(Number))]
# JSON has no tuples, so these pairs arrive as lists.
ClassName = Annotated[tuple[Integer, str], Strict(False)]
ShardOfCount = Annotated[tuple[Count, Count], Strict(False)]
LayerKey = Annotated[tuple[str, str], Strict(False)]
LayerShapeRow = Annotated[tuple[str, Count, bool], Strict(False)]

SchemaT = TypeVar("SchemaT", bound="Schema")


class Schema(BaseModel):
    """This is the base of all schemas. It allows no unknown keys and converts no types."""

    model_config = ConfigDict(strict=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def parse(cls: type[SchemaT], tree: Mapping[str, Any]) -> SchemaT:
        """Validate a stored tree. Raise ValueError, in one line that names the first wrong key."""
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "its content"
            raise ValueError(f"{place}: {first['msg'].removeprefix('Value error, ')}") from error


def _require(condition: object, requirement: str) -> None:
    if not condition:
        raise ValueError(requirement)


class StoredWarnings(Schema):
    """Warnings are stored as two lists in the same order."""

    warnings: list[str]
    warning_codes: list[str]


class StoredAssumption(Schema):
    """This is the stored form of `Assumption`."""

    about: str
    message: str
    option: str


class StoredEncoder(Schema):
    """This is the stored form of `EncoderIdentity`."""

    name: str
    fingerprint: str
    python: str | None


class StoredReferenceData(Schema):
    """This identifies the reference data."""

    fingerprint: str
    inputs: Count
    sources: list[str]
    seed: int


class StoredOrigin(Schema):
    """This is the stored form of `Origin`."""

    model: str
    weights: str
    settings: dict[str, JsonValue]
    reference: StoredReferenceData | None
    encoder: StoredEncoder | None = None


class StoredSamples(Schema):
    """The lists have an item for each sample, and `sizes` cuts the bytes of `thumbnails` into JPEG files."""

    indices: list[Integer]
    labels: list[Integer]
    names: list[str | None]
    sizes: list[Count]
    thumbnails: np.ndarray


class StoredOutcomes(Schema):
    """This is the stored form of `Outcomes`, less the failures and scores that the table holds."""

    labelled: np.ndarray
    error: np.ndarray
    weight: np.ndarray
    keys: np.ndarray
    label_keys: np.ndarray
    rows: np.ndarray
    row_counts: np.ndarray
    predicted_texts: list[str] | None
    expected_texts: list[str] | None

    @model_validator(mode="after")
    def _check_columns(self) -> "StoredOutcomes":
        inputs = self.labelled.size
        for name, dtype in _OUTCOME_TYPES.items():
            column = getattr(self, name)
            _require(column.shape == (inputs,) and column.dtype == dtype, f"{name} has the wrong shape or type")
        _require(self.rows.ndim == 2 and self.rows.dtype.kind == "f", "rows must be a matrix")
        are_counts = ((self.row_counts >= 0) & (self.row_counts <= len(self.rows))).all()
        _require(are_counts and self.row_counts.sum() == len(self.rows), "each row must belong to an input")
        for texts in (self.predicted_texts, self.expected_texts):
            _require(texts is None or len(texts) == inputs, "there must be a text for each input")
        return self


class StoredPanel(Schema):
    """This is the stored form of `Panel`. The image is in Base64."""

    spans: list[Annotated[tuple[str, str, bool], Strict(False)]]
    image: str | None


class StoredDrawing(Schema):
    """This is the stored form of `Drawing`, with the index of its input. The sound is in Base64."""

    index: Count
    expected: StoredPanel
    predicted: StoredPanel
    sound: str | None


class StoredMetricTable(Schema):
    """This is the stored form of `MetricTable`."""

    title: str
    columns: list[str]
    rows: list[list[str | Number | None]]


class StoredTaskRecord(Schema):
    """This is the stored form of `TaskRecord`."""

    metric_kinds: list[Annotated[tuple[str, bool, bool], Strict(False)]]
    error_name: str
    slices_test_error: bool
    has_failures: bool
    has_own_metrics: bool
    settings: dict[str, JsonValue]
    facts: dict[str, JsonValue]
    tables: list[StoredMetricTable]
    drawings: list[StoredDrawing]


class StoredTable(Schema):
    """This is the stored form of `InputTable`."""

    index: np.ndarray
    label: np.ndarray
    predicted: np.ndarray
    failed: np.ndarray
    finite: np.ndarray
    hash: np.ndarray
    scores: dict[str, np.ndarray]
    names: list[str | None] | None
    outcomes: StoredOutcomes | None = None

    @model_validator(mode="after")
    def _check_columns(self) -> "StoredTable":
        shape = (self.index.size,)
        for name, dtype in _COLUMN_TYPES.items():
            column = getattr(self, name)
            _require(column.shape == shape and column.dtype == dtype, f"{name} has the wrong shape or type")
        for name, scores in self.scores.items():
            _require(scores.shape == shape and scores.dtype.kind == "f", f"{name} has the wrong shape or type")
        _require(not self.names or len(self.names) == self.index.size, "there must be a name for each input")
        _require(self.outcomes is None or self.outcomes.labelled.shape == shape, "each input must have an outcome")
        _require(self.index.min(initial=0) >= 0, "indices must not be negative")
        _require((self.index[1:] >= self.index[:-1]).all(), "indices must ascend")
        return self


class StoredLayerResult(Schema):
    """This is the stored form of `LayerResult`."""

    value: Number | None
    covered: CellCount | None
    total: CellCount | None
    fraction: Number | None
    neurons: np.ndarray | None


class StoredResult(StoredWarnings):
    """This is the stored form of a criterion's `Result`."""

    name: str
    label: str
    params: dict[str, Any]
    kind: str
    value: Number | None
    covered: CellCount | None
    total: CellCount | None
    layers: dict[str, StoredLayerResult]
    details: dict[str, Any]
    notes: list[str]
    reason: str | None
    title: str
    means: str
    caveat: str


class StoredCriterionState(Schema):
    """A criterion is rebuilt from the parameters that it was asked with and from what its `state` returned."""

    params: dict[str, Any]
    state: dict[str, Any]


class StoredLayerActivity(Schema):
    """This is the stored form of `LayerActivity`."""

    name: str
    type: str
    neurons: Count
    inputs: Count
    range: np.ndarray | None
    reference_range: np.ndarray | None

    @model_validator(mode="after")
    def _check_ranges(self) -> "StoredLayerActivity":
        for bounds in (self.range, self.reference_range):
            _require(bounds is None or bounds.shape == (2, self.neurons), "each neuron must have two bounds")
        return self


class StoredSkippedLayer(Schema):
    """This is the stored form of `SkippedLayer`."""

    name: str
    type: str
    reason: str
    code: str


class StoredInputSet(Schema):
    """This is the stored form of `InputSet`. `thumbnail_sizes` cuts the bytes of `thumbnails` into JPEG files."""

    table: StoredTable | None
    layers: list[LayerShapeRow]
    has_features: np.ndarray
    features: np.ndarray
    properties: dict[str, Any] | None
    label_probability: np.ndarray
    thumbnail_indices: list[Count]
    thumbnail_sizes: list[Count]
    thumbnails: np.ndarray

    @model_validator(mode="after")
    def _check_shapes(self) -> "StoredInputSet":
        _require(self.has_features.ndim == 1 and self.has_features.dtype == np.bool_, "has_features must be a mask")
        _require(self.features.ndim == 2 and self.features.dtype == np.float16, "features must be a float16 matrix")
        _require(len(self.features) == self.has_features.sum(), "features must have a row for each marked input")
        _require(self.label_probability.shape == self.has_features.shape, "each input must have a label probability")
        return self


class StoredCause(Schema):
    """This is the stored form of `Cause`."""

    change: str
    inputs: Count
    moved: Count
    accuracy_before: Number | None
    accuracy_after: Number | None
    reproduces: bool
    sentence: str


class StoredDiagnosisData(Schema):
    """This is the stored form of `DiagnosisData`."""

    test: StoredInputSet
    train: StoredInputSet | None
    new: StoredInputSet | None
    seed: Count
    metadata: dict[str, np.ndarray | list[Any]]
    slice_by: list[str]
    causes: dict[str, StoredCause]


class StoredRun(StoredWarnings):
    """This is a run file of format 2."""

    origin: StoredOrigin
    sources: list[str]
    shards: list[ShardOfCount]
    task: str
    metrics: dict[str, Number | None]
    classes: Annotated[int, Field(gt=0, le=MAX_CLASSES)] | None
    class_names: list[ClassName]
    criteria: list[StoredResult]
    states: list[StoredCriterionState | None]
    layers: list[StoredLayerActivity]
    skipped: list[StoredSkippedLayer]
    trace: str | None
    table: StoredTable
    samples: StoredSamples
    reference_samples: StoredSamples
    notes: list[str]
    assumptions: list[StoredAssumption] = []
    diagnosis: StoredDiagnosisData | None = None
    task_record: StoredTaskRecord | None = None
    compact: bool = False

    @model_validator(mode="after")
    def _check_parts(self) -> "StoredRun":
        if self.classes is not None:
            _require(self.table.predicted.max(initial=0) < self.classes, "predictions must be among the classes")
        # The size of the file bounds the other layers, because it holds their ranges.
        unreached = sum(layer.neurons for layer in self.layers if layer.range is None and layer.reference_range is None)
        _require(unreached <= MAX_UNREACHED_NEURONS, f"at most {MAX_UNREACHED_NEURONS:,} neurons may be unreached")
        _require(self.table.outcomes is None or self.task_record is not None, "outcomes must have a task")
        _require(all(index < count for index, count in self.shards), "a shard's index must be below the count")
        _require(len(self.states) == len(self.criteria), "there must be a state for each criterion")
        return self


class StoredNeuronStatistics(Schema):
    """This is the stored form of `NeuronStatistics`."""

    count: Annotated[Count, Field(gt=0)]
    lo: np.ndarray
    hi: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @model_validator(mode="after")
    def _check_shapes(self) -> "StoredNeuronStatistics":
        shapes = {self.lo.shape, self.hi.shape, self.mean.shape, self.squares.shape}
        _require(shapes == {(self.lo.size,)}, "each statistic must have one value for each neuron")
        return self


class StoredReference(Schema):
    """This is the stored form of `Reference`."""

    count: Count
    layers: dict[str, StoredNeuronStatistics]
    sample: dict[str, np.ndarray]
    traces: np.ndarray | None
    classes: np.ndarray
    indices: np.ndarray
    has_classes: bool
    traced: Count
    trace_layer: str
    tolerance: float
    layer_tolerances: dict[str, float]
    leave_one_out: bool = False

    @model_validator(mode="after")
    def _check_shapes(self) -> "StoredReference":
        for name in self.layers.keys() & self.sample.keys():
            _require(self.sample[name].shape[1:] == self.layers[name].lo.shape, "a sample must be as wide as its layer")
        if self.traces is not None:
            _require(self.traces.ndim == 2, "the traces must be a matrix")
            rows = self.traces.shape[:1]
            _require(self.classes.shape == self.indices.shape == rows, "each trace must have a class and an index")
            _require((self.classes < MAX_CLASSES).all(), f"there may be at most {MAX_CLASSES:,} classes")
        return self


class StoredTraceSite(Schema):
    """This is the stored form of `TraceSite`."""

    key: LayerKey
    source: bool


class StoredClassOrder(Schema):
    """This is the stored form of `ClassOrder`."""

    names: list[ClassName]
    is_alphabetical: bool
    values: list[Integer] | None
    starts_at_zero: bool


class StoredProfile(StoredWarnings):
    """This is a profile file of format 2."""

    origin: StoredOrigin
    reference: StoredReference
    priors: dict[str, dict[str, Any]]
    types: dict[str, str]
    trace: StoredTraceSite | None
    assumptions: list[StoredAssumption] = []
    samples: StoredSamples
    inputs: StoredInputSet | None = None
    class_names: list[ClassName]
    class_order: StoredClassOrder | None = None
    columns: list[str] | None = None


class StoredStage(Schema):
    """This is how far `measure` got in one pass over some data."""

    done: Count
    digest: str
    complete: bool
    extractor: dict[str, Any]
    builder: dict[str, Any]


class StoredMeasureCheckpoint(Schema):
    """This is a checkpoint of `measure` of format 2, less the `settings` that `Checkpoint` adds to every kind."""

    origin: StoredOrigin
    stages: dict[str, StoredStage]
