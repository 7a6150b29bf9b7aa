"""The contract that every criterion keeps."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nncov.activations import Activations
from nncov.criteria.reference import Reference
from nncov.errors import NncovError, UsageError
from nncov.results import Kind, Result
from nncov.specs import join_spec


class Criterion(ABC):
    """A small state that is fitted on reference data, updated with batches, merged and scored.

    The keyword arguments of `__init__` are the criterion's parameters; keep each in an attribute of the
    same name. The underscored methods only ever receive finite, non-empty batches.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind]
    title: ClassVar[str] = ""
    means: ClassVar[str] = ""
    """One line on what the value says."""
    caveat: ClassVar[str] = ""
    """One line on what it does not say."""

    needs_reference: bool = False
    needs_prior: bool = False
    """The reference data is run through `new_prior()`, and the state it leaves given to `start_from`."""
    monotone: bool = True
    order_free: bool = True
    """Only order-free criteria can be merged."""

    @property
    def params(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in parameters(type(self))}

    @property
    def label(self) -> str:
        """The name with the parameters that differ from their defaults."""
        declared = parameters(type(self))
        return join_spec(self.name, {k: v for k, v in self.params.items() if v != declared[k].default})

    def fresh(self) -> "Criterion":
        """The same criterion with an empty, unfitted state."""
        return type(self)(**self.params)

    def fit(self, reference: Reference) -> None:  # noqa: B027 (most criteria have nothing to fit)
        """Take what is needed from the reference. Raise `CannotFit` if it does not serve."""

    def new_prior(self) -> "Criterion":
        raise NotImplementedError

    def start_from(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def update(self, batch: Activations) -> None:
        """Add inputs to the state. Those with NaN or infinity are left out."""
        batch = batch.only_finite()
        if len(batch):
            self._update(batch)

    def gain(self, batch: Activations) -> Tensor:
        """For each candidate, what it alone would add to the value. The state does not change."""
        gains = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
        usable = batch.only_finite()
        if len(usable):
            gains[batch.finite.cpu()] = self._gain(usable).cpu().double()
        return gains

    def scores(self, batch: Activations) -> Mapping[str, Tensor]:
        """Values to keep in the run for each input of a finite batch."""
        return {}

    def merge(self, other: "Criterion") -> None:
        """Add the inputs that `other` has seen. `other` does not change."""
        if type(other) is not type(self) or other.params != self.params:
            raise NncovError(f"Cannot merge {self.label} with {other.label}. Use the same parameters for both.")
        if not self.order_free:
            raise NncovError(
                f"{self.label} depends on the order of its inputs, so its parts cannot be merged. "
                "Measure it in one run, or leave it out of the parts."
            )
        self._merge(other)

    @abstractmethod
    def result(self) -> Result:
        """The value so far. Build it with `self._result(...)`."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """All that `result` and `merge` need, as nested dicts and lists of tensors and JSON values."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take over a state, whose tensors may be on the CPU and must not be changed in place.

        To go on updating, fit first and load afterwards.
        """

    @abstractmethod
    def _update(self, batch: Activations) -> None: ...

    @abstractmethod
    def _gain(self, batch: Activations) -> Tensor: ...

    def _merge(self, other: Any) -> None:
        raise NncovError(f"{self.label} does not define merging. Measure it in one run.")

    def undefined(self, reason: str) -> Result:
        return self._result(None, reason=reason)

    def _result(self, value: float | None, **fields: Any) -> Result:
        fields.setdefault("params", self.params)
        texts = {"title": self.title or self.name, "means": self.means, "caveat": self.caveat}
        return Result(name=self.name, label=self.label, kind=self.kind, value=value, **{**texts, **fields})

    def _check(self, key: str, low: float, high: float = float("inf")) -> None:
        value = getattr(self, key)
        if not low <= value <= high:
            bounds = f"at least {low:,}" if high == float("inf") else f"from {low:,} to {high:,}"
            raise UsageError(f"{self.name}: {key} must be {bounds}, not {value}.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"


def parameters(criterion: type[Criterion]) -> dict[str, inspect.Parameter]:
    declared = list(inspect.signature(criterion.__init__).parameters.values())[1:]
    return {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
