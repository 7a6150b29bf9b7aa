"""Reads and writes the notations of flags and settings: `name:key=value,...`, and numbers such as 8/255.

Criteria, mutators and attacks are built from such a text, which names them together with their parameters.
"""

import inspect
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from nncov.errors import UsageError, suggest_choice

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

P = TypeVar("P", bound="Parameterised")

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def split_spec(text: str) -> tuple[str, dict[str, str]]:
    """Split text such as "kmnc:k=10" into its name and the texts of its parameters."""
    name, _, listed = text.strip().partition(":")
    params: dict[str, str] = {}
    for item in filter(str.strip, listed.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise UsageError(f"Cannot read '{item}' in '{text}'. Write NAME:key=value,key=value.")
        if key.lower() in params:
            raise UsageError(f"'{text}' gives {key} twice. Keep one.")
        params[key.lower()] = value
    return name.strip().lower(), params


def join_spec(name: str, params: Mapping[str, Any]) -> str:
    """Write a name and its parameters as `split_spec` reads them."""
    listed = ",".join(f"{key}={format_value(value)}" for key, value in params.items())
    return f"{name}:{listed}" if listed else name


def format_value(value: Any) -> str:
    """Write a value as a user would type it: true, 3 rather than 3.0, and 8/255 rather than its many digits."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if len(str(value)) > 12 and round(value * 255) / 255 == value:
        return f"{round(value * 255)}/255"
    return str(value).removesuffix(".0")


def parse_number(text: str) -> float:
    """Read a finite number, which may be a fraction such as 8/255. Anything else raises ValueError."""
    numerator, slash, denominator = text.partition("/")
    divisor = float(denominator) if slash else 1.0
    value = float(numerator) / divisor if divisor else math.nan
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def parse_value(text: str, kind: type | None) -> Any:
    """Read `text` as a `kind`, or as whatever it looks like if `kind` is None. A mismatch raises ValueError."""
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(text)
        return _BOOLEANS[text.lower()]
    if kind is str:
        return text
    if kind is None:
        try:
            number = parse_number(text)
        except ValueError:
            return {"true": True, "false": False}.get(text.lower(), text)
        return int(number) if number.is_integer() else number
    number = parse_number(text)
    if kind is int and not number.is_integer():
        raise ValueError(text)
    return kind(number)


def same_value(text: str, value: Any) -> bool:
    """Return whether `text` is a way to write `value`."""
    kind = type(value) if isinstance(value, bool | str) else None
    try:
        return bool(parse_value(text, kind) == value)
    except ValueError:
        return False


def split_column_names(names: str | Sequence[str] | None) -> list[str]:
    """Return a flat list of column names. Each item may itself list several, with commas between."""
    if isinstance(names, str):
        names = [names]
    return [name.strip() for item in names or () for name in item.split(",")]


class Parameterised:
    """The base class of things that are written as `name:key=value,...`.

    The keyword arguments of `__init__` are the parameters. Keep each in an attribute of the same name.
    """

    name: ClassVar[str]

    @property
    def params(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in parameters(type(self))}

    @property
    def label(self) -> str:
        """The name with the parameters that differ from their defaults."""
        declared = parameters(type(self))
        changed = {key: value for key, value in self.params.items() if value != declared[key].default}
        return join_spec(self.name, changed)

    def _check(self, key: str, low: float, high: float = float("inf")) -> None:
        """Raise an error unless the parameter `key` is from `low` to `high`."""
        value = getattr(self, key)
        if not low <= value <= high:
            bounds = f"at least {low:,}" if high == float("inf") else f"from {low:,} to {high:,}"
            raise UsageError(f"{self.name}: {key} must be {bounds}, not {value}.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"


def parameters(kind: type[Parameterised]) -> dict[str, inspect.Parameter]:
    """Return a class's parameters by name."""
    declared = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return {parameter.name: parameter for parameter in declared if parameter.kind not in _VARIADIC}


def from_text(kind: type[P], texts: Mapping[str, str]) -> P:
    """Build an instance from the texts of its parameters, as `split_spec` returns them."""
    params = {key: _convert(kind, key, text) for key, text in texts.items()}
    for key, declared in parameters(kind).items():
        if declared.default is declared.empty and key not in params:
            raise UsageError(f"{kind.name} needs a value for {key}. Write {kind.name}:{key}=VALUE.")
    return kind(**params)


def _convert(kind: type[Parameterised], key: str, text: str) -> Any:
    """Read one parameter's text as the type of its annotation, or else of its default."""
    declared = parameters(kind)
    if key not in declared:
        hint = suggest_choice(key, declared) if declared else "It takes none."
        raise UsageError(f"{kind.name} has no parameter '{key}'. {hint}")
    annotation = declared[key].annotation
    candidates = (annotation, *typing.get_args(annotation), type(declared[key].default))
    wanted = next((candidate for candidate in candidates if candidate in (*_EXPECTED, str)), None)
    try:
        return parse_value(text, wanted)
    except ValueError:
        raise UsageError(f"{kind.name}: {key} must be {_EXPECTED[wanted or float]}, not '{text}'.") from None
