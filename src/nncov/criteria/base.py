"""The contract that every criterion keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.config.parameters import Parameterised
from nncov.criteria.reference import Reference
from nncov.criteria.result import Result, ValueKind
from nncov.errors import NncovError


class Criterion(Parameterised, ABC):
    """A small state that is fitted on reference data, updated with batches, merged and scored.

    The keyword arguments of `__init__` are the criterion's parameters; keep each in an attribute of the
    same name. The underscored methods only ever receive finite, non-empty batches.
    """

    kind: ClassVar[ValueKind]
    title: ClassVar[str] = ""
    means: ClassVar[str] = ""
    """One line on what the value says."""
    caveat: ClassVar[str] = ""
    """One line on what it does not say."""

    needs_reference: bool = False
    needs_prior: bool = False
    """The reference data is run through `new_prior()`, and the state it leaves given to `start_from`."""
    needs_originals: bool = False
    """The input that each one of the suite was derived from is given to `add_originals`."""
    monotone: bool = True
    order_free: bool = True
    """Only order-free criteria can be merged."""

    def fresh(self) -> "Criterion":
        """The same criterion with an empty, unfitted state."""
        return type(self)(**self.params)

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        """Raise `NncovError` if layers this wide, or a suite this long, are too much. It comes before any long work."""

    def fit(self, reference: Reference) -> None:
        """Take what is needed from the reference. Raise `CannotFit` if it does not serve."""

    def new_prior(self) -> "Criterion":
        raise NotImplementedError

    def start_from(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def add_originals(self, batch: Activations) -> None:
        raise NotImplementedError

    def renumber(self, offset: int) -> None:
        """The inputs seen so far come after `offset` others, as when runs on two suites are combined."""

    def update(self, batch: Activations) -> None:
        """Add inputs to the state. Those with NaN or infinity are left out."""
        batch = batch.only_finite()
        if len(batch):
            self._update(batch)

    def gain(self, batch: Activations) -> Tensor:
        """For each candidate, what it alone would add to the value. The state does not change."""
        return _for_finite(self._gain, batch)

    def admit(self, batch: Activations) -> Tensor:
        """Add the candidates that raise the value, and say what each added to those before it."""
        return _for_finite(self._admit, batch)

    def value(self) -> float | None:
        """The value alone. Override it where the whole result is costly."""
        return self.result().value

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

    def _admit(self, batch: Activations) -> Tensor:
        credits = self._gain(batch).cpu().double().clamp(min=0)
        for row in credits.nonzero()[:, 0].tolist():
            one = batch.take(slice(row, row + 1))
            credits[row] = max(0.0, float(self._gain(one)[0]))
            if credits[row] > 0:
                self._update(one)
        return credits

    def _merge(self, other: Any) -> None:
        raise NncovError(f"{self.label} does not define merging. Measure it in one run.")

    def undefined(self, reason: str) -> Result:
        return self._result(None, reason=reason)

    def _result(self, value: float | None, **fields: Any) -> Result:
        fields.setdefault("params", self.params)
        texts = {"title": self.title or self.name, "means": self.means, "caveat": self.caveat}
        return Result(name=self.name, label=self.label, kind=self.kind, value=value, **{**texts, **fields})


def _for_finite(compute: Callable[[Activations], Tensor], batch: Activations) -> Tensor:
    """0 for the inputs with NaN or infinity."""
    values = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
    usable = batch.only_finite()
    if len(usable):
        values[batch.finite.cpu()] = compute(usable).cpu().double()
    return values
