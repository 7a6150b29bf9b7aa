"""Finds criteria by name and builds them from text."""

import importlib
import importlib.metadata
from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from nncov.config.parameters import from_text
from nncov.config.specs import split_spec
from nncov.criteria.base import Criterion
from nncov.errors import NncovError, UsageError, describe_error, suggest_choice

C = TypeVar("C", bound=type[Criterion])
CriterionLike = str | Criterion | type[Criterion]

_MODULES = ("nc", "ranges", "topk", "cc", "surprise", "nlc", "region", "mcdc.criteria")
_registered: dict[str, type[Criterion]] = {}


def register(criterion: C) -> C:
    """Class decorator: makes a criterion known by its `name`."""
    name = getattr(criterion, "name", "")
    if not (name.isidentifier() and name == name.lower()):
        raise UsageError(f"{criterion.__name__} needs a `name` of lower-case letters, digits and '_'.")
    if not _is_built_in(criterion):
        _load_built_in()
        if name in _registered and _is_built_in(_registered[name]):
            raise UsageError(f"'{name}' is a built-in criterion. Give {criterion.__name__} another name.")
    _registered[name] = criterion
    return criterion


def registered_criteria() -> dict[str, type[Criterion]]:
    _load_built_in()
    return dict(_registered)


def criterion_class(name: str) -> type[Criterion]:
    if name not in registered_criteria():
        installed = importlib.metadata.entry_points(group="nncov.criteria")
        if name not in installed.names:
            raise UsageError(f"Unknown criterion '{name}'. {suggest_choice(name, [*_registered, *installed.names])}")
        try:
            register(installed[name].load())
        except ImportError as error:
            raise NncovError(
                f"The plug-in for '{name}' failed to load: {describe_error(error)}. Reinstall it."
            ) from error
    return _registered[name]


def create_criterion(spec: CriterionLike) -> Criterion:
    """A new, empty criterion from text such as 'kmnc:k=10', from a class, or like an instance."""
    if isinstance(spec, str):
        name, params = split_spec(spec)
        return from_text(criterion_class(name), params)
    if isinstance(spec, Criterion):
        return spec.fresh()
    if isinstance(spec, type) and issubclass(spec, Criterion):
        return from_text(spec, {})
    raise UsageError(f"{spec!r} is not a criterion. Give a name such as 'kmnc:k=10', or a Criterion.")


def create_criteria(specs: CriterionLike | Iterable[CriterionLike]) -> list[Criterion]:
    criteria = [create_criterion(spec) for spec in ([specs] if isinstance(specs, str | Criterion | type) else specs)]
    if not criteria:
        raise UsageError("The list of criteria is empty. Name at least one, or pass None for the default set.")
    return criteria


def _is_built_in(criterion: type[Criterion]) -> bool:
    return criterion.__module__.startswith("nncov.")


@cache
def _load_built_in() -> None:
    for module in _MODULES:
        importlib.import_module(f"nncov.criteria.{module}")
