"""Finds the criterion that some text refers to."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from nncov.config.specs import same_value, split_spec
from nncov.criteria.result import ValueKind
from nncov.errors import UsageError, format_list


class Described(Protocol):
    """A criterion, or its result."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def kind(self) -> ValueKind: ...
    @property
    def params(self) -> Mapping[str, Any]: ...


D = TypeVar("D", bound=Described)


class NotMeasured(UsageError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def find_criterion(spec: str, criteria: Sequence[D]) -> D:
    """'kmnc' finds 'kmnc:k=10' if that is the only one, and the default one if there are several."""
    name, params = split_spec(spec)
    matching = {
        item.label: item
        for item in criteria
        if item.name == name and all(same_value(text, item.params.get(key)) for key, text in params.items())
    }
    for label, item in matching.items():
        if len(matching) == 1 or split_spec(label)[1].keys() <= params.keys():
            return item
    if matching:
        raise NotMeasured(f"'{spec}' could be {format_list(matching)}. Give its parameters.")
    raise NotMeasured(f"'{spec}' was not measured. The criteria are: {format_list((c.label for c in criteria), 20)}.")
