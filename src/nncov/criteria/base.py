"""The base class of all coverage criteria."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.config.specs import Parameterised
from nncov.criteria.reference import Reference
from nncov.criteria.result import Result, ValueKind
from nncov.errors import NncovError, option


class Criterion(Parameterised, ABC):
    """A criterion is a small state that is fitted on reference data, updated with batches, merged and scored.

    A subclass sets `name` and `kind`, and implements `_update`, `_gain`, `result`, `state` and `load_state`. The
    methods with an underscore only receive batches that are not empty and hold no NaN or infinity. The arguments of
    `__init__` are the criterion's parameters: keep each in an attribute of the same name.

    A criterion that counts covered cells is much shorter to write as a `ShareCriterion`.

    Attributes:
        name: The name by which users ask for the criterion.
        kind: "share" for a value from 0 to 1, or "count" or "score" for a value without a maximum.
        title: The name in words, for reports.
        means: One sentence on what the value says.
        caveat: One sentence on what the value does not say.
        needs_reference: Whether `fit` must be called before the first update.
        needs_prior: Whether the reference data must be run through `new_prior()`, and the resulting state be given to
            `start_from`.
        needs_originals: Whether `add_originals` must receive the inputs that the suite's inputs were derived from.
        monotone: Whether adding inputs can never lower the value.
        order_free: Whether the value is independent of the order of the inputs. Only such criteria can be merged.

    Example:
        >>> class InputCount(nncov.Criterion):
        ...     name = "input_count"
        ...     kind = "count"
        ...     count = 0
        ...
        ...     def _update(self, batch):
        ...         self.count += len(batch)
        ...
        ...     def _gain(self, batch):
        ...         return torch.ones(len(batch))
        ...
        ...     def result(self):
        ...         return self._result(self.count)
        ...
        ...     def state(self):
        ...         return {"count": self.count}
        ...
        ...     def load_state(self, state):
        ...         self.count = state["count"]
        >>> criterion = InputCount()
        >>> criterion.update(nncov.Activations({"fc": torch.tensor([[1.0], [torch.nan], [3.0]])}))
        >>> criterion.value()
        2
    """

    kind: ClassVar[ValueKind]
    title: ClassVar[str] = ""
    means: ClassVar[str] = ""
    caveat: ClassVar[str] = ""

    needs_reference: bool = False
    needs_prior: bool = False
    needs_originals: bool = False
    monotone: bool = True
    order_free: bool = True

    def fresh(self) -> "Criterion":
        """Return a criterion with the same parameters and an empty, unfitted state."""
        return type(self)(**self.params)

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        """Raise `NncovError` if the job is too large. This is called before any long work.

        Args:
            widths: The number of neurons in each layer.
            inputs: The number of inputs in the suite, or None if that is not known.
        """

    def fit(self, reference: Reference) -> None:
        """Take what the criterion needs from the reference data, or raise `CannotFit` if that data is unsuitable.

        Args:
            reference: A summary of the reference data, which is usually the training set.
        """

    def new_prior(self) -> "Criterion":
        """Return the empty criterion that the reference data is run through. Implement it with `needs_prior`."""
        raise NotImplementedError

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Start from what the reference data covered. Implement it with `needs_prior`.

        Args:
            state: The `state()` of `new_prior()` after the reference data was run through it.
        """
        raise NotImplementedError

    def add_originals(self, batch: Activations) -> None:
        """Add the inputs that the suite's inputs were derived from. Implement it with `needs_originals`.

        Args:
            batch: The activations of the originals. Each has the same index as the input derived from it.
        """
        raise NotImplementedError

    def renumber(self, offset: int) -> None:
        """Shift the input indices that the state holds, if any, when runs on several suites are combined.

        Args:
            offset: The number of inputs that come before this suite in the combined run.
        """

    def update(self, batch: Activations) -> None:
        """Add inputs to the state.

        Args:
            batch: The activations of the inputs. Inputs with NaN or infinity are left out.
        """
        batch = batch.only_finite()
        if len(batch):
            self._update(batch)

    def gain(self, batch: Activations) -> Tensor:
        """Compute what each candidate alone would add to the value, without changing the state.

        Args:
            batch: The activations of the candidates.

        Returns:
            A float64 tensor on the CPU with each candidate's gain, which is 0 where it has NaN or infinity.
        """
        return _apply_to_finite_inputs(self._gain, batch)

    def admit(self, batch: Activations) -> Tensor:
        """Add the candidates that raise the value, one after another.

        Args:
            batch: The activations of the candidates.

        Returns:
            A float64 tensor on the CPU with what each candidate added to the state and the candidates before it.
        """
        return _apply_to_finite_inputs(self._admit, batch)

    def value(self) -> float | None:
        """Return the value so far, or None if it is undefined. Override this where `result` is costly."""
        return self.result().value

    def scores(self, batch: Activations) -> Mapping[str, Tensor]:
        """Compute values to keep in the run for each input, such as its surprise.

        Args:
            batch: The activations of inputs without NaN or infinity.

        Returns:
            For each name of a score, a tensor with one value for each input.
        """
        return {}

    def merge(self, other: "Criterion") -> None:
        """Add the inputs that another criterion has seen.

        Args:
            other: A criterion of the same class and with the same parameters. It does not change.
        """
        if type(other) is not type(self) or other.params != self.params:
            raise NncovError(f"Cannot merge {self.label} with {other.label}. Use the same parameters for both.")
        if not self.order_free:
            raise NncovError(
                f"{self.label} depends on the order of its inputs, so its parts cannot be merged. "
                "Measure it in one run, or leave it out of the parts."
            )
        self._merge(other)

    def undefined(self, reason: str) -> Result:
        """Return a result without a value.

        Args:
            reason: Why the value is undefined.
        """
        return self._result(None, reason=reason)

    @abstractmethod
    def result(self) -> Result:
        """Return the value so far, with its details. Build it with `self._result(...)`."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return all that `result` and `merge` need, as nested dicts and lists of tensors and JSON values.

        Runs and checkpoints store the state, so its keys are a file format.
        """

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Replace the state. To go on updating, call `fit` first and load the state afterwards.

        Args:
            state: What `state()` returned. Its tensors may be on the CPU, and must not be changed in place.
        """

    @abstractmethod
    def _update(self, batch: Activations) -> None:
        """Add the batch to the state."""

    @abstractmethod
    def _gain(self, batch: Activations) -> Tensor:
        """Return what each input alone would add to the value, without changing the state."""

    def _admit(self, batch: Activations) -> Tensor:
        """Add the inputs that raise the value, and return what each added. Override this to make fuzzing faster."""
        gains = self._gain(batch).cpu().double().clamp(min=0)
        for row in gains.nonzero()[:, 0].tolist():
            candidate = batch.take(slice(row, row + 1))
            # An earlier candidate may have taken this one's gain.
            gains[row] = max(0.0, float(self._gain(candidate)[0]))
            if gains[row] > 0:
                self._update(candidate)
        return gains

    def _merge(self, other: Any) -> None:
        """Add the state of a criterion of the same class and with the same parameters."""
        raise NncovError(f"{self.label} does not define merging. Measure it in one run.")

    def _result(self, value: float | None, **fields: Any) -> Result:
        """Build a `Result` with this criterion's name and descriptions, and any other of its `fields`."""
        defaults = {"params": self.params, "title": self.title or self.name, "means": self.means, "caveat": self.caveat}
        return Result(name=self.name, label=self.label, kind=self.kind, value=value, **{**defaults, **fields})


def fewer_neurons_advice() -> str:
    """Return the clause with which errors about a size limit tell the user how to measure less."""
    return f"measure fewer neurons with {option('layers')} or {option('reduce')}"


def _apply_to_finite_inputs(compute: Callable[[Activations], Tensor], batch: Activations) -> Tensor:
    """Return the value of `compute` for each input, and 0 for the inputs with NaN or infinity."""
    values = torch.zeros(len(batch), dtype=torch.float64, device="cpu")
    finite_inputs = batch.only_finite()
    if len(finite_inputs):
        values[batch.finite.cpu()] = compute(finite_inputs).cpu().double()
    return values
