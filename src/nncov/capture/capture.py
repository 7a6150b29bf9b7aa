"""Runs batches through a model and gives their activations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.capture import kernels
from nncov.capture.axes import Layout
from nncov.capture.fusing import Fuser
from nncov.capture.plan import CapturePlan, TraceSite, find_trace, select
from nncov.capture.collector import ActivationCollector
from nncov.capture.selection import CaptureSettings
from nncov.capture.probe import probe_shapes
from nncov.capture.tracer import Listener, ForwardTracer
from nncov.data.batch import Batch
from nncov.errors import NncovError, format_list
from nncov.models.runner import ModelRunner
from nncov.models.memory import Halving, OutOfMemory, is_out_of_memory
from nncov.models.onnx.module import OnnxModule
from nncov.models.outputs import Head
from nncov.data.tensors import tensors_in

MaskFunction = Callable[[Any], Tensor]


class Capture:
    """Use inside `installed()`."""

    def __init__(
        self,
        feeder: ModelRunner,
        head: Head,
        settings: CaptureSettings,
        mask: MaskFunction | None = None,
    ) -> None:
        self.feeder, self.head, self.settings = feeder, head, settings
        self.tap = ForwardTracer(feeder.module, settings.wants_module, settings.activations, settings.reduce)
        self.widths: dict[str, int] = {}
        """Every layer measured so far, in the order first seen."""
        self.trace: TraceSite | None = None
        """Set it before the first batch to keep to a profile's trace."""
        self.on_output: Callable[[Batch, Any], None] | None = None
        """Is given what the model returned for each batch that `run` gives back."""
        self.on_plan: Callable[[dict[str, int]], None] | None = None
        """Is given the layers' widths once the trial passes have shown them, before any batch is run."""
        self._mask, self._halving = mask, Halving()
        self._plan: CapturePlan | None = None
        self._surveyed = 0
        self._fuser = Fuser()
        self._trace_width: int | None = None

    @property
    def ready(self) -> bool:
        """Whether any batch has been seen."""
        return self._plan is not None

    @property
    def plan(self) -> CapturePlan:
        assert self._plan is not None, "No batch has been run yet"
        return self._plan

    @contextmanager
    def installed(self) -> Iterator["Capture"]:
        try:
            with self.tap.installed():
                yield self
        finally:
            self._fuser = Fuser()  # Lets go of its copies of the weights.

    def would_survey(self, batch: Batch) -> bool:
        return min(3, len(batch)) > self._surveyed

    def prepare(self, batch: Batch) -> None:
        """Learn the model's layout from a few of these inputs, unless as many have shown it before."""
        if not self.would_survey(batch):
            return
        size = self.feeder.model.fixed_batch
        # Long texts are encoded a few at a time.
        some = batch.take(slice(size or 3)) if size or batch.inputs is None else batch
        fused = partial(self._forward, fuser=self._fuser) if self._may_fuse() else None
        found = probe_shapes(self._forward, self._filled(self.feeder.encoded(some)), not size, fused)
        if self._fuser.in_doubt() or not found.fuses:
            found.fuses, self._fuser = False, Fuser()
        if self._plan is None:
            module = self.feeder.module
            self.trace = self.trace or find_trace(module, self.settings, found)
            plan = CapturePlan(found, select(module, self.settings, found), self.settings.reduce, self.trace)
            if self.on_plan:
                self.on_plan(plan.widths())
            self._plan = plan
        self._plan.survey, self._surveyed = found, min(3, len(batch))

    def batch_size(self, own_passes: bool = False) -> int | None:
        """A size that runs fast, or None if the model insists on the size that it was given.

        Those of `run` may be fused, and then take more than passes with gradients.
        """
        if not self.plan.survey.compared:
            return self.feeder.model.fixed_batch
        return self.plan.batch_size(self.feeder.device, vars(self.feeder.module).get("largest", 1), own_passes)

    def run(self, batch: Batch) -> list[tuple[Batch, Activations]]:
        """The batch with its activations; in parts where memory is short, or rows cannot be told apart."""
        batch = self.feeder.encoded(batch)
        self.prepare(batch)
        if self.feeder.model.fixed_batch:
            return self._run(batch)
        whole = slice(0, len(batch))
        parts = self._halving(lambda rows: self._run(batch if rows == whole else batch.take(rows)), len(batch))
        return [pair for part in parts for pair in part]

    def _run(self, batch: Batch) -> list[tuple[Batch, Activations]]:
        if (filled := self._filled(batch)) is not batch:
            ((_, whole),) = self._run(filled)
            return [(batch, whole.take(slice(len(batch))))]
        if len(batch) == 1 or not self.plan.known_to_mix():
            reading, output = self._read(batch)
            if (activations := self.finish_reading(batch, reading, output)) is not None:
                return [(batch, activations)]
            if not reading.mixed:
                return self._run(batch)
        return [pair for row in range(len(batch)) for pair in self._run(batch.take([row]))]

    def _read(self, batch: Batch) -> tuple[ActivationCollector, Any]:
        """One pass. A branch that the survey did not take may not stand fusing, or the faster memory format."""
        if self.plan.survey.fuses and self.feeder.device.type == "cpu":
            try:
                output = self._forward(batch, reading := self.start_reading(batch), self._fuser)
                if not self._fuser.in_doubt() and not _has_nan([*reading.values(), *tensors_in(output)]):
                    return reading, output
            except (NncovError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
            self.plan.survey.fuses, self._fuser = False, Fuser()
        reading = self.start_reading(batch)
        try:
            return reading, self._forward(batch, reading)
        except NncovError as error:
            if isinstance(error, OutOfMemory) or not self.feeder.slow_down(batch):
                raise
        return self._read(batch)

    def _may_fuse(self) -> bool:
        means_only = self.settings.reduce == "mean" and not self.settings.activations
        return means_only and self.feeder.convolves_on_cpu and kernels.available()

    def start_reading(self, batch: Batch) -> ActivationCollector:
        real = None
        if self._mask is not None:
            real = torch.as_tensor(self._mask(batch.inputs)).bool()
            if real.ndim != 2 or len(real) != len(batch):
                raise NncovError(f"The mask function gave shape {tuple(real.shape)}. Return (inputs, steps).")
        return ActivationCollector(self.plan, len(batch), real)

    def finish_reading(self, batch: Batch, reading: ActivationCollector, output: Any) -> Activations | None:
        """None if the batch has to be run again."""
        if reading.padding.late and not self.plan.wait_for_masks:
            self.plan.wait_for_masks = True
            return None
        if reading.mixed or (len(batch) > 1 and self.plan.known_to_mix()):
            reading.mixed = True
            return None
        layers, trace = reading.finish()
        self._check_widths(layers, trace)
        logits = self.head.logits(output, batch, self.tap.ended_in_sigmoid)
        if self.on_output:
            self.on_output(batch, output)
        if not layers and trace is None and logits is None:
            trace = torch.zeros(len(batch), 0, device=self.feeder.device)  # Keeps count of the inputs.
        labels = None if batch.labels is None or logits is None else batch.labels.to(logits.device)
        return Activations(layers, trace, logits, labels)

    def warnings(self) -> list[str]:
        plan = self.plan
        unsteady = [
            key[1] for key, layout in plan.survey.layouts.items() if isinstance(layout, Layout) and layout.unsteady
        ]
        remedy = "Pass mask=, a function from the inputs to an (inputs, steps) tensor that is true at real tokens."
        found = {
            "From {} on, an input's values are random or depend on the rest of its batch. "
            "Results will vary with the seed and the batch size.": unsteady[:1],
            "Padding is counted in {}: no mask has their length. " + remedy: sorted(plan.unmasked),
            "Padding is counted, because the argument '{}' does not show which value marks it. " + remedy: sorted(
                plan.unclear
            ),
        }
        return [text.format(format_list(names)) for text, names in found.items() if names]

    def notes(self) -> list[str]:
        names = self.plan.mixed or self.plan.known_to_mix()
        note = f"Inputs were run one at a time, because the model routes or reorders rows in {format_list(sorted(names))}."
        most = self._halving.most
        return [note] * bool(names) + [f"Memory ran out, so batches were cut to {most}."] * bool(most)

    def state(self) -> dict[str, Any]:
        """What the passes so far have shown, as JSON values."""
        state: dict[str, Any] = {"widths": dict(self.widths), "task": self.head.task, "classes": self.head.classes}
        if self.ready:
            state |= {"kinds": dict(self.plan.kinds), "used_weights": dict(self.tap.names.used_weights)}
            state |= {key: sorted(names) for key, names in self._names().items()}
        return state

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Call it after `prepare`."""
        self.widths |= state["widths"]
        self.head.task, self.head.classes = state["task"], state["classes"]
        self.plan.kinds |= state.get("kinds", {})
        self.tap.names.used_weights |= state.get("used_weights", {})
        for key, names in self._names().items():
            names.update(state.get(key, ()))

    def _names(self) -> dict[str, set[str]]:
        found = {key: getattr(self.plan, key) for key in ("mixed", "unmasked", "unclear")}
        return found | {"called": self.tap.names.called, "multiplied": self.tap.names.multiplied}

    def _filled(self, batch: Batch) -> Batch:
        """A model with a fixed batch gets a short one's inputs again."""
        size = self.feeder.model.fixed_batch or 0
        return batch if len(batch) >= size else batch.take([row % len(batch) for row in range(size)])

    def _forward(self, batch: Batch, listener: Listener, fuser: Fuser | None = None) -> Any:
        module = self.feeder.module
        with module.having_the_cores() if isinstance(module, OnnxModule) else nullcontext():
            inputs = self.feeder.prepare(batch)
            with self.tap.listening(listener, fuser):
                return self.feeder.call(inputs, batch)

    def _check_widths(self, layers: dict[str, Tensor], trace: Tensor | None) -> None:
        found = [(name, self.widths.setdefault(name, v.shape[1]), v.shape[1]) for name, v in layers.items()]
        if trace is not None:
            self._trace_width = self._trace_width or trace.shape[1]
            found.append(("The trace", self._trace_width, trace.shape[1]))
        for name, before, now in found:
            if before != now:
                raise NncovError(
                    f"{name} had {before:,} neurons and now has {now:,}. Use inputs of one size, "
                    "a --reduce other than none, or leave the layer out with --layers."
                )


def _has_nan(tensors: list[Tensor]) -> bool:
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors if tensor.is_floating_point()]
    return bool(sums) and bool(torch.stack(sums).sum().isnan())
