"""Things that are named in text together with their parameters: criteria, mutators and attacks."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from nncov.config.specs import join_spec, parse_value
from nncov.errors import UsageError, suggest_choice

P = TypeVar("P", bound="Parameterised")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class Parameterised:
    """The keyword arguments of `__init__` are the parameters; keep each in an attribute of the same name."""

    name: ClassVar[str]

    @property
    def params(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in parameters(type(self))}

    @property
    def label(self) -> str:
        """The name with the parameters that differ from their defaults."""
        declared = parameters(type(self))
        return join_spec(self.name, {k: v for k, v in self.params.items() if v != declared[k].default})

    def _check(self, key: str, low: float, high: float = float("inf")) -> None:
        value = getattr(self, key)
        if not low <= value <= high:
            bounds = f"at least {low:,}" if high == float("inf") else f"from {low:,} to {high:,}"
            raise UsageError(f"{self.name}: {key} must be {bounds}, not {value}.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"


def parameters(kind: type[Parameterised]) -> dict[str, inspect.Parameter]:
    declared = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def from_text(kind: type[P], texts: Mapping[str, str]) -> P:
    params = {key: _convert(kind, key, text) for key, text in texts.items()}
    for key, declared in parameters(kind).items():
        if declared.default is declared.empty and key not in params:
            raise UsageError(f"{kind.name} needs a value for {key}. Write {kind.name}:{key}=VALUE.")
    return kind(**params)


def _convert(kind: type[Parameterised], key: str, text: str) -> Any:
    declared = parameters(kind)
    if key not in declared:
        hint = suggest_choice(key, declared) if declared else "It takes none."
        raise UsageError(f"{kind.name} has no parameter '{key}'. {hint}")
    annotation, default = declared[key].annotation, declared[key].default
    options = (annotation, *typing.get_args(annotation), type(default))
    wanted = next((option for option in options if option in (*_KINDS, str)), None)
    try:
        return parse_value(text, wanted)
    except ValueError:
        raise UsageError(f"{kind.name}: {key} must be {_KINDS[wanted or float]}, not '{text}'.") from None
