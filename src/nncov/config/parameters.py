"""Builds criteria, mutators and attacks from text that names them together with their parameters."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from nncov.config.specs import join_spec, parse_value
from nncov.errors import UsageError, suggest_choice

P = TypeVar("P", bound="Parameterised")

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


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
