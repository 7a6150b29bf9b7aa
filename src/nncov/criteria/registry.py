"""Registers criteria by name, and creates them from text such as "kmnc:k=10"."""

import importlib
import importlib.metadata
from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from nncov.config.specs import from_text, split_spec
from nncov.criteria.base import Criterion
from nncov.errors import NncovError, UsageError, describe_error, suggest_choice

C = TypeVar("C", bound=type[Criterion])
CriterionLike = str | Criterion | type[Criterion]

# The modules of this package that define criteria. Importing one registers its criteria.
BUILT_IN_MODULES = (
    "nc",
    "ranges",
    "topk",
    "cc",
    "surprise",
    "nlc",
    "region",
    "lrc",
    "mcdc.criteria",
)
ENTRY_POINT_GROUP = "nncov.criteria"

_registered: dict[str, type[Criterion]] = {}


class UnknownCriterion(UsageError):
    """No criterion is registered or installed under the name."""


def register(criterion: C) -> C:
    """Make a criterion class available under its `name`. Use it as a class decorator.

    Args:
        criterion: A subclass of `Criterion`. Its `name` consists of lower-case letters, digits and underscores, and
            is not that of a built-in criterion.

    Returns:
        The class, unchanged.

    Example:
        >>> @nncov.register
        ... class PositiveCoverage(nncov.ShareCriterion):
        ...     name = "positive"
        ...
        ...     def hits(self, batch):
        ...         for layer, values in batch.layers.items():
        ...             yield layer, nncov.Hits.where(values > 0)
        >>> run = nncov.measure(torch.nn.Linear(4, 3), torch.randn(10, 4), criteria="positive")
        >>> run["positive"].total
        3
    """
    name = getattr(criterion, "name", "")
    if not (name.isidentifier() and name == name.lower()):
        raise UsageError(f"{criterion.__name__} needs a `name` of lower-case letters, digits and '_'.")
    if not _is_built_in(criterion):
        _import_built_in_modules()
        if name in _registered and _is_built_in(_registered[name]):
            raise UsageError(f"'{name}' is a built-in criterion. Give {criterion.__name__} another name.")
    _registered[name] = criterion
    return criterion


def registered_criteria() -> dict[str, type[Criterion]]:
    """Return the built-in criteria and those registered so far, by name."""
    _import_built_in_modules()
    return dict(_registered)


def criterion_class(name: str) -> type[Criterion]:
    """Return the class with this name, loading it from an installed package if it is not registered yet."""
    if name in registered_criteria():
        return _registered[name]
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        suggestion = suggest_choice(name, [*_registered, *installed.names])
        raise UnknownCriterion(f"Unknown criterion '{name}'. {suggestion}")
    try:
        register(installed[name].load())
    except ImportError as error:
        raise NncovError(f"The plug-in for '{name}' failed to load: {describe_error(error)}. Reinstall it.") from error
    return _registered[name]


def create_criterion(spec: CriterionLike) -> Criterion:
    """Create an empty criterion from text such as "kmnc:k=10", from a class, or with an instance's parameters."""
    if isinstance(spec, str):
        name, params = split_spec(spec)
        return from_text(criterion_class(name), params)
    if isinstance(spec, Criterion):
        return spec.fresh()
    if isinstance(spec, type) and issubclass(spec, Criterion):
        return from_text(spec, {})
    raise UsageError(f"{spec!r} is not a criterion. Give a name such as 'kmnc:k=10', or a Criterion.")


def create_criteria(specs: CriterionLike | Iterable[CriterionLike]) -> list[Criterion]:
    """Create one or several empty criteria, each as `create_criterion` does."""
    if isinstance(specs, str | Criterion | type):
        specs = [specs]
    criteria = [create_criterion(spec) for spec in specs]
    if not criteria:
        raise UsageError("The list of criteria is empty. Name at least one, or pass None for the default set.")
    return criteria


def _is_built_in(criterion: type[Criterion]) -> bool:
    return criterion.__module__.startswith("nncov.")


@cache
def _import_built_in_modules() -> None:
    for module in BUILT_IN_MODULES:
        importlib.import_module(f"nncov.criteria.{module}")
