"""A model under test, which answers batches."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, UsageError
from nncov.io.files import PathLike
from nncov.models.encoders import NumericEncoder
from nncov.models.loader import ModelLike, load_model
from nncov.runs.instrument import Instrument
from nncov.config.options import Options
from nncov.data.tensors import tensors_in

PROBES = 16
CHECK = "Check the preprocessing (--mean, --std, --channels), the weights, and the label order (--classes)."
_SHARED = ("bounds", "channels", "batch_size", "device", "seed", "task")


@dataclass(frozen=True, eq=False)
class Answers:
    outputs: Tensor
    """On the CPU, a row per input: a classifier's logits, or else all the numbers that the model returned."""
    parts: list[Activations]
    """Of consecutive inputs. There are several where inputs took different paths."""


class Subject:
    """Use inside `running()`."""

    def __init__(self, instrument: Instrument) -> None:
        self.instrument = instrument
        self.name = instrument.model.name
        self.one_by_one = False
        self._probed = False
        self._responses: dict[int, Tensor] = {}
        instrument.capture.on_output = self._keep

    def companion(self, model: ModelLike, weights: PathLike | None) -> "Subject":
        """A second model for the same inputs. It has this one's preprocessing, unless it brings its own."""
        first, second = self.instrument.model, load_model(model, weights=weights)
        if second.module is first.module:
            raise UsageError(f"Both models are the one object, {first.name}. Name a function that builds a new one.")
        if second.mean is None and second.std is None:
            second = replace(second, mean=first.mean, std=first.std)
        if isinstance(second.encoder, NumericEncoder):
            second = replace(second, encoder=first.encoder)
        given: dict[str, Any] = {key: value for key, value in self.instrument.options.items() if key in _SHARED}
        return Subject(Instrument(second, Options(**given), pictures=False))  # type: ignore[typeddict-item]

    def expected(self, batch: Batch, outputs: Tensor, suite: Suite) -> Tensor:
        """The right classes: the labels, and where there is none, the model's own prediction."""
        if self.classes is None:
            return torch.full((len(batch),), -1)
        if batch.labels is None or not self.instrument.labels_hold(suite):
            return outputs.argmax(1)
        return torch.where(batch.labels >= 0, batch.labels, outputs.argmax(1))

    @property
    def classes(self) -> int | None:
        return self.instrument.capture.head.classes

    def running(self) -> AbstractContextManager[None]:
        return self.instrument.running()

    def answer(self, chunk: Batch) -> Answers:
        if not self._probed:
            self._probe(chunk)
        return self._answer(chunk, 1 if self.one_by_one else None)

    def settings(self, inputs: Batch) -> dict[str, Any]:
        """What a findings folder keeps, so that `replay` can hand its inputs to a model in the same way."""
        origin, options = self.instrument.origin(), self.instrument.options
        return {
            "model": origin.model,
            "weights": origin.weights,
            **origin.settings,
            "bounds": options.get("bounds"),
            "channels": inputs.channels or options.get("channels"),
            "made_for_model": inputs.made_for_model,
            "records": inputs.records.form() if inputs.records and inputs.inputs is None else None,
        }

    def warnings(self) -> list[str]:
        note = f"The answers of {self.name} depend on the rest of the batch, so it ran one input at a time."
        # Capture's warning on the same matter no longer holds.
        found = [text for text in self.instrument.warnings() if "the rest of its batch" not in text]
        return found + [note] * self.one_by_one

    def _answer(self, chunk: Batch, size: int | None = None) -> Answers:
        self._responses.clear()
        groups: list[list[Activations]] = []
        # Numbered afresh, to find each response again after texts were sorted by length.
        for _, part in self.instrument.run(replace(chunk, indices=torch.arange(len(chunk))), size=size):
            if not groups or not groups[-1][0].fits(part):
                groups.append([])
            groups[-1].append(part)
        parts = [Activations.join(group) for group in groups]
        outputs = [part.outputs.cpu() for part in parts if part.outputs is not None]
        outputs = outputs or [self._responses[row][None] for row in range(len(chunk))]
        if len({output.shape[1] for output in outputs}) != 1 or not outputs[0].shape[1]:
            raise NncovError(f"{self.name} does not return the same amount of numbers for each input. Wrap it.")
        return Answers(torch.cat(outputs), parts)

    def _keep(self, batch: Batch, output: Any) -> None:
        if self.classes is None:
            found = [x for x in tensors_in(output) if len(batch) == 1 or x.shape[:1] == (len(batch),)]
            rows = [x.detach().reshape(len(batch), -1).float().cpu() for x in found]
            self._responses |= zip(
                batch.indices.tolist(), torch.cat([torch.zeros(len(batch), 0), *rows], 1), strict=True
            )

    def _probe(self, chunk: Batch) -> None:
        """A finding has to fail again, whenever and in whatever batch it is run."""
        self._probed, capture = True, self.instrument.capture
        capture.prepare(chunk)
        some = chunk.take(slice(PROBES)) if capture.plan.survey.compared else chunk
        first, again = (self._answer(some).outputs for _ in range(2))
        if (difference := _difference(first, again)) > self.instrument.tolerance:
            raise NncovError(
                f"{self.name} gives different answers to the same input: they differ by {difference:.2%}. "
                "Switch off its randomness in evaluation mode, such as F.dropout without training=self.training."
            )
        if capture.plan.survey.compared:
            self.one_by_one = _difference(first, self._answer(some, 1).outputs) > max(self.instrument.tolerance, 1e-4)


def _difference(first: Tensor, second: Tensor) -> float:
    """Relative to the largest output."""
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).abs().max() / first.abs().max().clamp(min=1e-30))
