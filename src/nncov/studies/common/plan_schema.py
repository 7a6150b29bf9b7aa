"""Declares what a plan may hold, and turns pydantic's complaints into sentences.

Values are checked but never converted, because they are hashed into job keys, where 0 and 0.0 differ. For the same
reason the field names, which users write in TOML, cannot be renamed.
"""

import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, WrapValidator, model_validator

from nncov.config.declarations import declarations
from nncov.config.study_options import StudyDataOptions
from nncov.errors import UsageError, suggest_choice


def _check_without_converting(value: Any, check: Callable[[Any], Any]) -> Any:
    check(value)
    return value


Number = Annotated[float, Field(strict=True), WrapValidator(_check_without_converting)]
Count = Annotated[StrictInt, Field(ge=1)]
SampleSize = Annotated[StrictInt, Field(ge=2)]


class PlanTable(BaseModel):
    """This is the base class of the tables in a plan. A key may have dashes for underscores, and None leaves it out."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            raise ValueError(f"a table is needed, not {reprlib.repr(table)}.")
        values = normalise_keys(table)
        for key in values:
            require_known_key(key, cls.model_fields)
        return values

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that have values."""
        return {key: value for key, value in self if value is not None}


class StudyParameters(PlanTable):
    """Holds the top-level keys that every study has. Each study adds its own, and its presets give the values."""

    seed: Annotated[StrictInt, Field(ge=0)]
    reference: SampleSize
    """The number of training inputs that criteria are fitted on."""


class ModelEntry(PlanTable):
    """Holds one of a plan's [[models]]. `load_plan` fills in the name, the family and the data if they are missing."""

    model: Any
    name: str = ""
    family: str = ""
    data: str = ""
    """The name of one of the plan's data sets."""
    weights: Any = None
    layers: Any = None
    sweeps: list[Literal["depth", "width"]] | None = None
    parameters: dict[str, Any] | None = None
    """The values that replace the study's parameters for this model."""
    epochs: StrictInt | None = None
    learning_rate: Number | None = None
    augment: Any = None

    def training_options(self) -> dict[str, Any]:
        """Return the options of `train` that this entry sets."""
        options = {"epochs": self.epochs, "learning_rate": self.learning_rate, "augment": self.augment}
        return {name: value for name, value in options.items() if value is not None}


class PlanTables(PlanTable):
    """Holds the tables of a plan, which are all that it has besides the study's parameters."""

    data: dict[str, dict[str, Any]] | None = None
    models: Annotated[list[ModelEntry], Field(min_length=1)] | None = None
    extra_models: list[ModelEntry] = Field(default_factory=list)
    scale: str = ""


TableT = TypeVar("TableT", bound=PlanTable)


def parse_table(schema: type[TableT], table: Mapping[str, Any], origin: str) -> TableT:
    """Check a table against its schema. `origin` names the file or the table in an error."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    if problem["type"] == "missing":
        raise UsageError(f"{_format_place(origin, path[:-1])}: '{path[-1]}' is missing. Add it.")
    if problem["type"] == "value_error":
        raise UsageError(f"{_format_place(origin, path)}: {problem['ctx']['error']}")
    value = reprlib.repr(problem["input"])
    raise UsageError(f"{_format_place(origin, path)}: {value} is not allowed. {problem['msg']}.")


def parse_data_table(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Check a [data.NAME] table, whose keys are the options for data and preprocessing."""
    values = normalise_keys(table)
    try:
        for key in values:
            require_known_key(key, declarations(StudyDataOptions))
        StudyDataOptions.parse(values)
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None
    for key in ("train", "test"):
        if key not in values:
            raise UsageError(f"{origin}: '{key}' is missing. Add it.")
    return values


def normalise_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the keys with underscores, and drop those whose value is None."""
    return {str(key).replace("-", "_"): value for key, value in table.items() if value is not None}


def require_known_key(key: str, known_keys: Collection[str]) -> str:
    """Return `key`, or raise the ValueError that pydantic expects of a validator."""
    if key not in known_keys:
        raise ValueError(f"the key '{key}' is unknown. {suggest_choice(key, known_keys)}")
    return key


def _format_place(origin: str, path: list[str]) -> str:
    return f"{origin}, {'.'.join(path)}" if path else origin
