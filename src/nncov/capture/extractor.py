"""Runs batches through a model, and returns the activations of its layers. The package docstring has an overview."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import FLOAT32_TOLERANCE, Activations, Predictions
from nncov.capture.batches import choose_batch_size, group_by_length, group_clips, restore_order
from nncov.capture.collector import ActivationCollector
from nncov.capture.data_flow import DataFlow
from nncov.capture.embedding import find_embedding, find_named_output, read_embedding
from nncov.capture.judging import report_task_errors
from nncov.capture.layer_output import LayerListener
from nncov.capture.output_reader import OutputReader, summarise_labels, task_in_config
from nncov.capture.plan import CapturePlan, CaptureSettings, TraceLayer, find_trace, require_width, select_layers
from nncov.capture.shape_probe import PROBE_ROWS, ShapeProbe, probe_shapes
from nncov.capture.suite_reader import SuiteReader
from nncov.capture.tracer import ForwardTracer
from nncov.config.options import ModelOptions, TaskOptions
from nncov.data.batch import Batch, content_hashes
from nncov.data.suite import Suite
from nncov.data.tensors import move_tensors, upload
from nncov.errors import NncovError, ResultWarning, format_count, option
from nncov.models.loader import ModelLike, copy_preprocessing, load_model
from nncov.models.onnx.module import OnnxModule
from nncov.models.outputs import check_repeatable, depends_on_batch
from nncov.models.placement import OutOfMemory
from nncov.models.runner import ModelRunner
from nncov.results import (
    Assumption,
    assumptions_from_json,
    assumptions_to_json,
    merge_assumptions,
    warnings_from_json,
    warnings_to_json,
)
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.generation import can_take_prompts
from nncov.tasks.registry import TASKS, Undecided, built_in_name, create_task, infer_task

# `predict` checks on this many inputs that the model is deterministic.
_REPEATABILITY_INPUTS = 16

Extracted = tuple[Batch, Activations]


class ActivationExtractor:
    """Watches a `ModelRunner`'s forward passes, and returns each layer's activations and the task's outputs.

    A chunk is as many inputs as the data was read in. The extractor cuts it into batches that suit the model.

    Example:
        extractor = ActivationExtractor(model, options)
        suite = extractor.reader.open(test)
        with extractor.running():
            for chunk in extractor.batches(suite):
                for batch, activations in extractor.extract(chunk):
                    ...
    """

    def __init__(
        self,
        model: ModelLike,
        options: ModelOptions,
        thumbnails: bool = False,
        init_seed: int = 0,
        diagnose: bool = False,
    ) -> None:
        """Load the model. `init_seed` decides the weights of a model that has none saved."""
        self.options = options
        self.diagnoses = diagnose
        """Whether to capture what `check` needs besides: the spreads of neurons, and the properties of inputs."""
        self.describes_inputs = diagnose
        """Whether blocks hold the properties of their inputs, which also recognise near-copies."""
        self.keeps_thumbnails = thumbnails and options.samples
        patterns = [options.layers] if isinstance(options.layers, str) else options.layers or ()
        self.settings = CaptureSettings(tuple(patterns), options.activations, options.reduce, options.trace)
        self.task = create_task(options.task)
        weights = options.weights
        if options.preprocessing is not None:
            # This comes first, so that `mean`, `std` and `image_size` can replace parts of it.
            model = copy_preprocessing(load_model(model, weights=weights, seed=init_seed), options.preprocessing)
            weights = None
        loaded = load_model(
            model,
            weights=weights,
            mean=options.mean,
            std=options.std,
            image_size=options.image_size,
            encode=options.encode,
            seed=init_seed,
        )
        config = getattr(loaded.module, "config", None)
        if isinstance(self.task, Undecided) and task_in_config(config):
            self.task = create_task(task_in_config(config))
        elif isinstance(self.task, Undecided):
            cannot_generate = loaded.task == "generation" and not can_take_prompts(loaded, options)
            self.task = create_task("other" if cannot_generate else loaded.task)
        self._task_is_stated = not isinstance(self.task, Undecided)
        self.runner = ModelRunner(loaded, options)
        self.output_reader = OutputReader(options, config)
        self.reader = SuiteReader(self.runner, options, self._select_output)
        self.use_task(self.task)
        self.judges = False
        """Whether passes decode their outputs for a task that judges each input."""
        self._has_judged = False
        self._reads_layers = True
        self._may_classify = True
        self.tracer = ForwardTracer(self.runner.module, self.settings)
        self.widths: dict[str, int] = {}
        """The number of neurons in every layer measured so far, in the order first seen."""
        self.trace: TraceLayer | None = None
        """Where the trace is taken. Set it before the first batch to use a profile's trace."""
        self.check_widths: Callable[[dict[str, int]], None] | None = None
        """Is called with the layers' widths before the first batch, so that what is too large is refused early."""
        self.expected_classes: int | None = None
        """The number of classes, if it is known from elsewhere. It helps to choose among several outputs."""
        self.one_at_a_time = False
        """Whether `predict` found that an input's output depends on the rest of its batch."""
        self._plan: CapturePlan | None = None
        self._probed_rows = 0
        self._has_hooks = False
        self._checked_repeatable = False
        self._trace_width: int | None = None
        self._truncated_texts: set[int] = set()
        self._restored_assumptions: tuple[Assumption, ...] = ()

    @property
    def has_plan(self) -> bool:
        """Whether the model has run, so that its layers are known."""
        return self._plan is not None

    @property
    def plan(self) -> CapturePlan:
        """What every pass measures. It exists once the first batch has been probed."""
        assert self._plan is not None, "No batch has been run yet."
        return self._plan

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding alone can cause in the model's precision."""
        return max(FLOAT32_TOLERANCE, 4 * torch.finfo(self.runner.dtype).eps)

    def use_task(self, task: Task) -> None:
        """Let this task read the outputs and the labels from now on."""
        self.task = task
        self.reader.task_name = built_in_name(task)
        with report_task_errors(task):
            task.attach(self.runner, self.options, dict(self.reader.class_names))

    def stop_generating(self) -> None:
        """Measure a language model on its inputs alone, unless the user asked for generation or passes have begun."""
        if self.task.name == "generation" and self.options.task == "auto" and not self.widths:
            self.runner.model = self.reader.model
            self.use_task(create_task("other"))

    def follow_task(self, name: str) -> None:
        """Use the task of a stored profile or checkpoint, unless one is known. A user's code is never loaded here."""
        if isinstance(self.task, Undecided) and name in TASKS and name != "other":
            self.use_task(create_task(name))
        self._may_classify = name in ("auto", "classification")

    @contextmanager
    def judging(self) -> Iterator[None]:
        """Make the passes inside the block decode their outputs, if the task judges each input."""
        self.judges = self._has_judged = True
        try:
            yield
        finally:
            self.judges = False

    @contextmanager
    def outputs_only(self) -> Iterator[None]:
        """Make the passes inside the block faster, by leaving the layers out of their activations."""
        self._reads_layers = False
        try:
            yield
        finally:
            self._reads_layers = True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put the model into evaluation mode with the hooks installed, and hand it back as it was."""
        with self.runner.running(), self._hooks_installed():
            yield

    def batches(self, suite: Suite) -> Iterator[Batch]:
        """Return the suite's batches. The first is tried at once, so that wrong data fails before any long work."""
        batches = suite.batches(self.options.batch_size)
        first = next(batches, None)
        if first is None:
            return batches
        self.runner.prepare(first.take(slice(2)) if first.inputs is None else first)
        return itertools.chain([first], batches)

    def needs_probe(self, batch: Batch) -> bool:
        """Return whether this batch can show more of the model's layout than the earlier ones did."""
        return min(PROBE_ROWS, len(batch)) > self._probed_rows

    def probe(self, batch: Batch) -> None:
        """Find the model's layers and their axes by trial passes on a few of these inputs, if that is still needed."""
        if not self.needs_probe(batch):
            return
        if batch.records is None:
            self.stop_generating()
        fixed_size = self.runner.model.fixed_batch
        sample = batch
        if fixed_size or batch.inputs is None:  # Texts may be long, so only a few are encoded.
            sample = batch.take(slice(fixed_size or PROBE_ROWS))
        if batch.sampling_rate and self.runner.model.audio:  # Trial passes keep every layer, so clips are cut to 1 s.
            sample = replace(sample, inputs=sample.inputs[:, : batch.sampling_rate])
        sample = self.runner.pad_to_fixed_size(self.runner.encode(sample))
        trials: list[tuple[ModelOutput, DataFlow]] = []
        outputs: list[tuple[Any, int]] = []

        def forward(trial_batch: Batch, listener: LayerListener) -> None:
            if trials or self.output_reader.is_decided:
                outputs[:] = [(self._forward(trial_batch, listener), len(trial_batch))]
            else:
                trials.append(self._follow_data_flow(trial_batch, listener))
                outputs[:] = [(trials[0][0].value, len(trial_batch))]

        shapes = probe_shapes(forward, sample, may_compare=not fixed_size)
        if trials:
            self.output_reader.decide(*trials[0], self.task)
        if self._plan is None:
            module = self.runner.module
            if self.trace is None:
                self.trace = self._find_output_trace(*outputs[0], shapes) or find_trace(module, self.settings, shapes)
            selection = select_layers(module, self.settings, shapes)
            plan = CapturePlan(shapes, selection, self.settings.reduce, self.trace)
            if self.check_widths:
                self.check_widths(plan.widths())
            self._plan = plan
        self._plan.shapes = shapes
        self._probed_rows = min(PROBE_ROWS, len(batch))

    def fast_batch_size(self) -> int | None:
        """Return a batch size that runs fast, or None if the model only takes the size that it was given."""
        if not self.plan.shapes.compared:
            return self.runner.model.fixed_batch
        module = self.runner.module
        hidden_values = module.values_per_input if isinstance(module, OnnxModule) else 1
        return choose_batch_size(self.plan, self.runner.device, hidden_values)

    def extract(
        self,
        chunk: Batch,
        on_progress: Callable[[int], None] = lambda done: None,
        batch_size: int | None = None,
        decode: bool = False,
    ) -> Iterator[Extracted]:
        """Cut a chunk of data into batches, and yield them in order with their activations.

        `on_progress` is told how many inputs have run. With `decode`, the activations also hold the task's outputs.
        """
        self.probe(chunk)
        size = self.runner.model.fixed_batch or batch_size or self.options.batch_size
        if chunk.inputs is None and chunk.records is not None and chunk.records.is_text:
            yield from self._extract_texts(chunk, on_progress, size, decode)
            return
        if chunk.sampling_rate and self.runner.model.fixed_batch != 1:
            yield from self._extract_clips(chunk, on_progress, size, decode)
            return
        done = 0
        for batch in self.runner.encode(chunk).split(size or self.fast_batch_size()):
            yield from self.extract_batch(batch, decode)
            done += len(batch)
            on_progress(done)

    def extract_batch(self, batch: Batch, decode: bool = False) -> list[Extracted]:
        """Run one batch. It comes back in parts if memory is short, or if the model mixes its rows."""
        batch = self.runner.encode(batch)
        self.probe(batch)
        parts = self.runner.within_memory(lambda part: self._extract_part(part, decode), batch)
        return [pair for part in parts for pair in part]

    def predict(self, chunk: Batch) -> Predictions:
        """Return the task's outputs for a chunk of inputs, together with their activations.

        A finding has to fail again in any batch, so the first call checks that the model is deterministic, and
        whether its inputs have to run one at a time.
        """
        return self.start_predicting(chunk)()

    def start_predicting(self, chunk: Batch) -> Callable[[], Predictions]:
        """Queue the passes of `predict` on the device, and return a function that waits for their results."""
        if not self._checked_repeatable:
            self._check_repeatable(chunk)
        extracted = self.extract(chunk, batch_size=1 if self.one_at_a_time else None, decode=True)
        parts = [activations for _, activations in extracted]
        return lambda: Predictions.join(parts, self.runner.model.name)

    def expected(self, batch: Batch, outputs: Tensor, suite: Suite) -> Tensor:
        """Return what the task expects for changed copies of these inputs of `suite`."""
        return self.task.expected(batch.labels if self.labels_are_usable(suite) else None, outputs)

    def labels_are_usable(self, suite: Suite) -> bool:
        """Return whether the suite's labels can be matched with the model's classes."""
        return self.reader.labels_are_usable(suite, self.task.classes)

    def new_collector(self, batch: Batch) -> ActivationCollector:
        """Make the listener that reduces each layer's output during one forward pass of this batch."""
        mask = None
        if self.options.mask is not None:
            mask = torch.as_tensor(self.options.mask(batch.inputs)).bool()
            if mask.ndim != 2 or len(mask) != len(batch):
                raise NncovError(
                    f"The mask function returned shape {tuple(mask.shape)}. It must return (inputs, steps)."
                )
        return ActivationCollector(self.plan, len(batch), mask, self.diagnoses, self._reads_layers)

    def finish_pass(
        self, batch: Batch, collector: ActivationCollector, output: Any, decode: bool = False
    ) -> Activations | None:
        """Return the activations of a completed forward pass, or None if the batch has to be run again."""
        if collector.padding.mask_came_late and not self.plan.wait_for_masks:
            self.plan.wait_for_masks = True
            return None
        if collector.rows_were_mixed or (len(batch) > 1 and self.plan.layers_known_to_mix()):
            collector.rows_were_mixed = True
            return None
        layers, trace = collector.finish()
        if self.trace is not None and self.trace.is_model_output:
            trace = read_embedding(output, len(batch), self.trace)
        self._require_same_widths(layers, trace)
        self._decide_task(output, batch)
        model_output = self.output_reader.read(output, batch, self.task)
        logits = self.task.logits(model_output)
        decoded = None
        if decode or (self.judges and self.task.has_outcomes):
            with report_task_errors(self.task):
                decoded = self.task.decode(model_output) if logits is None else logits
        if not layers and trace is None and logits is None:
            trace = torch.zeros(len(batch), 0, device=self.runner.device)  # This keeps count of the inputs.
        # The parts of a split model, and a recorded model that has moved, compute on other devices.
        layers, trace, logits = move_tensors((layers, trace, logits), self.runner.device)
        labels = None
        if batch.labels is not None and logits is not None:
            labels = upload(batch.labels, logits.device)
        spreads = move_tensors(collector.spreads, self.runner.device)
        return Activations(layers, trace, logits, labels, decoded=decoded, spreads=spreads)

    def require_layers(self) -> None:
        """Raise an error if inputs have run and no layer was measured."""
        if not self.widths:
            raise self.settings.no_layer_error()

    def report_progress(self, stage: str, done: int, total: int | None) -> None:
        """Call the user's `progress` function, if there is one."""
        if self.options.progress:
            self.options.progress(stage, done, total)

    def warnings(self) -> list[ResultWarning]:
        """Return everything seen so far that may make the results mislead."""
        model = self.runner.model
        warnings = [*self.reader.warnings, *self.runner.warnings, *self.output_reader.warnings(self.task)]
        if self.has_plan:
            # `predict` has shown that the model is deterministic, and has dealt with any dependence on the batch.
            warnings += self.plan.warnings(include_unstable=not self._checked_repeatable)
        if self._truncated_texts:
            texts = format_count(len(self._truncated_texts), "text")
            message = f"{texts} truncated to {model.encoder.max_length:,} tokens."
            warnings.append(ResultWarning("texts-truncated", message))
        warnings += self.reader.class_list_warnings(self.task.classes)
        if not self.task.has_outcomes:
            warnings += self.reader.unused_label_warnings(self.task.classes)
        warnings += [*self.task.warnings, *self._unused_option_warnings()]
        if self.one_at_a_time:
            message = f"The outputs of {model.name} depend on the rest of the batch, so it ran one input at a time."
            warnings.append(ResultWarning("one-input-at-a-time", message))
        return list(dict.fromkeys(warnings))

    def assumptions(self) -> list[Assumption]:
        """Return everything that had to be guessed so far about the model and the data."""
        about_outputs = [*self._task_assumptions(), *self.output_reader.assumptions(self.task), *self.task.assumptions]
        groups = [about_outputs, self._restored_assumptions, self.reader.assumptions, self.runner.assumptions]
        return list(merge_assumptions(*groups))

    def notes(self) -> list[str]:
        """Return remarks on how the model had to be run, which do not affect the results."""
        notes = self.plan.notes() if self.has_plan else []
        if self.runner.max_batch_size:
            notes.append(f"Memory ran out, so batches were cut to {self.runner.max_batch_size}.")
        return notes

    def state(self) -> dict[str, Any]:
        """Return what the passes so far have shown, as JSON values. The keys are part of the checkpoint format."""
        capture: dict[str, Any] = {"widths": dict(self.widths), "task": self.task.name, "classes": self.task.classes}
        if self.task.has_outcomes:
            capture |= {"facts": copy.deepcopy(self.task.facts), "task_warnings": warnings_to_json(self.task.warnings)}
        if self.has_plan:
            capture |= {"kinds": dict(self.plan.type_names), "used_weights": dict(self.tracer.names.used_weights)}
            capture |= {key: sorted(names) for key, names in self._name_sets().items()}
        return {
            "capture": capture,
            "truncated": sorted(self._truncated_texts),
            "data_warnings": warnings_to_json(self.reader.warnings),
            "input_warnings": warnings_to_json(self.runner.warnings),
            **assumptions_to_json(self.assumptions()),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned. Call `probe` first."""
        capture = state["capture"]
        self.widths |= capture["widths"]
        if isinstance(self.task, Undecided) and capture["task"] in TASKS:
            self.use_task(create_task(capture["task"]))
        if self.task.name != capture["task"]:
            raise NncovError(
                f"The interrupted work has the task {capture['task']}, and this has {self.task.name}. "
                f"Go on with {option('task', capture['task'])}, or start again without {option('resume', True)}."
            )
        self.task.classes = capture["classes"]
        if "facts" in capture:
            self.task.facts |= capture["facts"]
            self.task.warnings = list(warnings_from_json(capture["task_warnings"]))
        self.plan.type_names |= capture.get("kinds", {})
        self.tracer.names.used_weights |= capture.get("used_weights", {})
        for key, names in self._name_sets().items():
            names.update(capture.get(key, ()))
        self._truncated_texts.update(state["truncated"])
        self._restored_assumptions = assumptions_from_json(state)
        self.reader.warnings = list(warnings_from_json(state["data_warnings"]))
        self.runner.warnings = list(warnings_from_json(state["input_warnings"]))

    def _find_output_trace(self, output: Any, inputs: int, shapes: ShapeProbe) -> TraceLayer | None:
        """Return the output that the user named as the trace, or else the embedding of a model without a task."""
        if self.settings.trace is not None:
            return find_named_output(self.settings.trace, output, inputs, shapes)
        if self.task.name == "other" or (self.task.name == "auto" and self.output_reader.rules_out_classes):
            return find_embedding(output, inputs, shapes)
        return None

    def _decide_task(self, output: Any, batch: Batch) -> None:
        """Infer the task from the first output, unless it is known."""
        if not isinstance(self.task, Undecided):
            return
        may_classify = self._may_classify and not self.output_reader.rules_out_classes
        self.use_task(infer_task(self.output_reader.read(output, batch, self.task), may_classify))

    def _unused_option_warnings(self) -> list[ResultWarning]:
        """Warn of options that were given for another task than the model's."""
        if not self._has_judged or not self.has_plan:
            return []
        given = [name for name in TaskOptions.model_fields if getattr(self.options, name) is not None]
        return [
            ResultWarning("unused-option", f"{option(name)} has no effect, because the task is {self.task.name}.")
            for name in given
            if name not in self.task.option_names
        ]

    def _task_assumptions(self) -> list[Assumption]:
        if self._task_is_stated or not self.has_plan or isinstance(self.task, Undecided):
            return []
        if self.task.has_outcomes:
            return [Assumption("task", f"The task is taken to be {self.task.name}.", "task")]
        if self.task.classes is None:
            return [Assumption("task", "The outputs are not taken as class scores, so nothing is predicted.", "task")]
        return [Assumption("task", f"The model is taken as a classifier with {self.task.classes:,} classes.", "task")]

    @contextmanager
    def _hooks_installed(self) -> Iterator[None]:
        """Keep the tracer's hooks on the model inside the block, unless they are there already."""
        if self._has_hooks:
            yield
            return
        self._has_hooks = True
        try:
            with self.tracer.installed():
                yield
        finally:
            self._has_hooks = False

    def _select_output(self, output: Any, batch: Batch) -> Any:
        """Return the part of an output that holds the scores. Labels may need it before any batch has been probed."""
        if not self.output_reader.is_decided and not isinstance(output, Tensor):
            with self._hooks_installed():
                self.output_reader.decide(*self._follow_data_flow(batch, None), self.task)
        return self.output_reader.select(output)

    def _follow_data_flow(self, batch: Batch, listener: LayerListener | None) -> tuple[ModelOutput, DataFlow]:
        """Run a trial pass, and return its output with the record of where each tensor came from."""
        self.runner.prepare(batch)  # This may run the model to find its input format, which is no part of the flow.
        flow = DataFlow(listener)
        with flow:
            output = self._forward(batch, flow)
        sources = [source for suite in self.reader.suites for source in suite.sources]
        labels = summarise_labels(sources, self.expected_classes or len(self.reader.class_names))
        return ModelOutput(output, batch, self.tracer.ended_in_sigmoid, labels=labels), flow

    def _name_sets(self) -> dict[str, set[str]]:
        """Return the sets of names that passes add to, under their keys in the checkpoint format."""
        return {
            "mixed": self.plan.mixed_layers,
            "unmasked": self.plan.unmasked_layers,
            "unclear": self.plan.unclear_masks,
            "called": self.tracer.names.called,
            "multiplied": self.tracer.names.multiplied,
        }

    def _extract_texts(
        self, chunk: Batch, on_progress: Callable[[int], None], size: int | None, decode: bool
    ) -> Iterator[Extracted]:
        """Run texts in batches of about one length, and yield them in their original order."""
        assert chunk.records is not None
        encoder = self.runner.model.encoder
        lengths = encoder.lengths(chunk.records)
        max_length = encoder.max_length or sys.maxsize
        too_long = [row for row, length in enumerate(lengths) if length > max_length]
        self._truncated_texts.update(content_hashes(chunk.take(too_long)).tolist())
        order: list[int] = []
        parts: list[Activations] = []
        truncated_lengths = [min(length, max_length) for length in lengths]
        # No mask fits a layer whose tokens are routed or reordered.
        may_pad = encoder.may_pad and not self.plan.layers_known_to_mix()
        for rows in group_by_length(truncated_lengths, size, self.runner.device, may_pad):
            parts += [activations for _, activations in self.extract_batch(chunk.take(rows), decode)]
            order += rows
            on_progress(len(order))
        yield from restore_order(chunk, order, parts)

    def _extract_clips(
        self, chunk: Batch, on_progress: Callable[[int], None], size: int | None, decode: bool
    ) -> Iterator[Extracted]:
        """Run clips in batches that need no padding of nncov's, and yield them in their original order."""
        audio = self.runner.model.audio
        lengths = [0] * len(chunk) if audio and audio.has_fixed_length else list(map(len, chunk.clips()))
        order: list[int] = []
        parts: list[Activations] = []
        for rows in group_clips(lengths, size or self.fast_batch_size() or 1):
            parts += [activations for _, activations in self.extract_batch(chunk.take(rows), decode)]
            order += rows
            on_progress(len(order))
        yield from restore_order(chunk, order, parts)

    def _extract_part(self, batch: Batch, decode: bool) -> list[Extracted]:
        """Run a batch that fits into memory, again or one input at a time if the first pass shows the need."""
        padded = self.runner.pad_to_fixed_size(batch)
        if padded is not batch:
            ((_, activations),) = self._extract_part(padded, decode)
            return [(batch, activations.take(slice(len(batch))))]
        if len(batch) == 1 or not self.plan.layers_known_to_mix():
            collector, output = self._collect(batch)
            collected = self.finish_pass(batch, collector, output, decode)
            if collected is not None:
                return [(batch, collected)]
            if not collector.rows_were_mixed:  # A padding mask turned up late, and the next pass waits for it.
                return self._extract_part(batch, decode)
        return [pair for row in range(len(batch)) for pair in self._extract_part(batch.take([row]), decode)]

    def _collect(self, batch: Batch) -> tuple[ActivationCollector, Any]:
        """Run one forward pass, and return its collector and the model's output."""
        collector = self.new_collector(batch)
        try:
            return collector, self._forward(batch, collector)
        except NncovError as error:
            # A branch that the probe did not take may fail on channels-last memory.
            if isinstance(error, OutOfMemory) or not self.runner.give_up_channels_last(batch):
                raise
        return self._collect(batch)

    def _forward(self, batch: Batch, listener: LayerListener) -> Any:
        module = self.runner.module
        with module.single_threaded_torch() if isinstance(module, OnnxModule) else nullcontext():
            inputs = self.runner.prepare(batch)
            with self.tracer.listening(listener):
                return self.runner.call(inputs, batch)

    def _predict(self, chunk: Batch, batch_size: int | None = None) -> Predictions:
        extracted = self.extract(chunk, batch_size=batch_size, decode=True)
        return Predictions.join((activations for _, activations in extracted), self.runner.model.name)

    def _check_repeatable(self, chunk: Batch) -> None:
        """Refuse a random model, and find out whether an input's output depends on the rest of its batch."""
        self._checked_repeatable = True
        self.probe(chunk)
        takes_any_size = self.plan.shapes.compared
        sample = chunk.take(slice(_REPEATABILITY_INPUTS)) if takes_any_size else chunk

        def run(batch_size: int | None = None) -> Any:
            return self.task.repeatable_part(self._predict(sample, batch_size).outputs)

        outputs = run()
        check_repeatable(self.runner.model.name, outputs, run(), self.tolerance)
        if takes_any_size:
            self.one_at_a_time = depends_on_batch(outputs, run(1), self.tolerance)

    def _require_same_widths(self, layers: dict[str, Tensor], trace: Tensor | None) -> None:
        for name, values in layers.items():
            require_width(name, self.widths.setdefault(name, values.shape[1]), values.shape[1])
        if trace is not None:
            if not self._trace_width:
                self._trace_width = trace.shape[1]
            require_width("The trace", self._trace_width, trace.shape[1])
