"""Names the default criteria, and finds the measured criterion that a text such as "kmnc" refers to.

Reports use this module, so it does not import torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from nncov.config.specs import same_value, split_spec
from nncov.criteria.result import ValueKind
from nncov.errors import UsageError, format_list

# Scripts may rely on this order, which is that of the JSON.
DEFAULTS = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "region", "lrc")
DEFAULTS_WITHOUT_REFERENCE = ("nc", "tknc", "tknp", "nlc")

# Runs and checkpoints of format 1 lack this default. That alone never stops them from being combined, resumed or gated.
MISSING_FROM_FORMAT_1 = "lrc"
DEFAULTS_OF_FORMAT_1 = tuple(name for name in DEFAULTS if name != MISSING_FROM_FORMAT_1)

# Reports show the most informative criteria first, going by the results in docs/explanation/choosing-a-criterion.md.
BY_EVIDENCE = ("lrc", "region", "tknc", "nc", "kmnc", "snac", "nbc", "dsc", "lsc", "mdsc", "nlc", "tknp")


class CriterionIdentity(Protocol):
    """The attributes that identify a criterion, which both a `Criterion` and its `Result` have."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def kind(self) -> ValueKind: ...
    @property
    def params(self) -> Mapping[str, Any]: ...


T = TypeVar("T", bound=CriterionIdentity)


class NotMeasured(UsageError, KeyError):
    """No single criterion matches. It is a `KeyError` too, because `run["name"]` raises it."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes.


def find_criterion(spec: str, criteria: Sequence[T]) -> T:
    """Return the criterion or result that `spec` refers to.

    "kmnc" finds "kmnc:k=10" if that is the only kmnc. Among several, it finds the one with default parameters.
    """
    name, params = split_spec(spec)
    matches = {}
    for criterion in criteria:
        if criterion.name == name and all(same_value(text, criterion.params.get(key)) for key, text in params.items()):
            matches[criterion.label] = criterion
    if not matches:
        labels = format_list((criterion.label for criterion in criteria), 20)
        raise NotMeasured(f"'{spec}' was not measured. The criteria are: {labels}.")

    for label, criterion in matches.items():
        _, non_default_params = split_spec(label)
        if len(matches) == 1 or non_default_params.keys() <= params.keys():
            return criterion
    raise NotMeasured(f"'{spec}' could be {format_list(matches)}. Give its parameters.")
