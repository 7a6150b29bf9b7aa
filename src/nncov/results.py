"""What all results have in common: JSON values, a DataFrame, and display in a notebook."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.errors import ResultWarning, option

if TYPE_CHECKING:
    import pandas as pd

JSON_FORMAT = 1


class BaseResult(ABC):
    """Every public function returns a subclass of this."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """Return the result's main table as a pandas DataFrame."""

    def _repr_html_(self) -> str | None:
        return notebook_html(self)


@singledispatch
def notebook_html(result: object) -> str | None:
    """Return the HTML that a notebook shows for a result, or None for its plain `repr`.

    `nncov.reports.notebook` registers a function for each kind of result, so that results need not import reports.
    """
    return None


def data_frame(data: Any, columns: Iterable[str] | None = None) -> "pd.DataFrame":
    """Build a DataFrame. pandas is imported only now, because most commands never need it."""
    import pandas as pd

    return pd.DataFrame(data, columns=None if columns is None else list(columns))


def warnings_to_json(warnings: Iterable[str]) -> dict[str, list[str]]:
    """Return the JSON keys `warnings` and `warning_codes`, which are lists in the same order."""
    coded = [ResultWarning.of(warning) for warning in warnings]
    return {"warnings": [str(warning) for warning in coded], "warning_codes": [warning.code for warning in coded]}


def warnings_from_json(values: Mapping[str, Any]) -> tuple[ResultWarning, ...]:
    """Read what `warnings_to_json` wrote. Files of format 1 have no codes."""
    if "warning_codes" not in values:
        return tuple(ResultWarning.of(message) for message in values["warnings"])
    pairs = zip(values["warning_codes"], values["warnings"], strict=True)
    return tuple(ResultWarning(code, message) for code, message in pairs)


def to_json_value(value: Any) -> Any:
    """Convert a value to strict JSON: arrays become lists, and NaN and infinity become None."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return to_json_dict(value)
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def to_json_dict(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert a mapping to strict JSON, with text for its keys."""
    return {str(key): to_json_value(item) for key, item in values.items()}


@dataclass(frozen=True)
class Assumption:
    """This is one thing that nncov had to guess about a model or its data.

    Attributes:
        about: What was guessed, as a stable word such as "task", "output", "axis", "scaling", "class-order",
            "header" or "weights".
        message: One short sentence that says what was assumed.
        option: The Python name of the option that overrides the guess.
    """

    about: str
    message: str
    option: str

    def to_dict(self) -> dict[str, str]:
        """Return the assumption as it appears under the JSON key `assumptions`."""
        return {"about": self.about, "message": self.message, "option": self.option}

    def describe(self) -> str:
        """Return the message, followed by the option that overrides it as the caller would type it."""
        return f"{self.message} Override with {option(self.option)}."


def assumptions_to_json(assumptions: Iterable[Assumption]) -> dict[str, list[dict[str, str]]]:
    """Return the JSON key `assumptions`."""
    return {"assumptions": [assumption.to_dict() for assumption in assumptions]}


def assumptions_from_json(values: Mapping[str, Any]) -> tuple[Assumption, ...]:
    """Read what `assumptions_to_json` wrote. Files of format 1 have no assumptions."""
    items = [dict(item) for item in values.get("assumptions", ())]
    return tuple(Assumption(item["about"], item["message"], item["option"]) for item in items)


def merge_assumptions(*groups: Iterable[Assumption]) -> tuple[Assumption, ...]:
    """Return the assumptions of all groups in order, each of them once."""
    return tuple(dict.fromkeys(assumption for group in groups for assumption in group))
