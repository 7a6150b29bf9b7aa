"""Measures the calls that the user's own code makes to a model."""

import copy
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.activations import Activations
from nncov.capture.blocks import BlockBuffer, make_block
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.judging import Judge, report_task_errors
from nncov.config.coverage_options import RecordOptions
from nncov.data.batch import (
    Arguments,
    Batch,
    count_inputs,
    index_range,
    take_targets,
    time_first_leaves,
    transpose_leaves,
)
from nncov.data.items import is_number
from nncov.data.labels import Labels, read_labels
from nncov.data.targets import keep_targets
from nncov.data.tensors import copy_tree, full_precision, map_leaves
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, option
from nncov.models.placement import module_device
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.recorded_calls import Generation, continues_sequence, on_scratch_state
from nncov.runs.reference_fit import adopt_profile, build_profile, choose_criteria
from nncov.runs.run import Run
from nncov.runs.run_builder import RunBuilder

_PREPROCESSING = ("mean", "std", "image_size")


def create_recorder(options: RecordOptions, warnings: Sequence[str] = ()) -> "Recorder":
    """Fit the criteria, and return a recorder that is ready to be entered. Its runs carry `warnings`."""
    if options.train is not None and options.profile is not None:
        raise UsageError("Both train and profile were given. Keep one; nncov.fit makes a profile.")
    criteria = choose_criteria(options.criteria, options.has_reference)
    extractor = ActivationExtractor(options.model, options, thumbnails=True, diagnose=options.diagnose)
    extractor.stop_generating()  # The user's own code calls the model.
    runner = extractor.runner
    runner.preprocessor.device = module_device(runner.model.module)
    runner.may_move = False
    profile = options.profile
    if profile is not None:
        if not isinstance(profile, Profile):
            profile = Profile.load(profile)
        # The caller's own code preprocesses, so the profile's way of doing that is taken on trust.
        runner.model = replace(runner.model, **{key: profile.origin.settings[key] for key in _PREPROCESSING})
        adopt_profile(extractor, profile)
    with _neutral_torch_modes(extractor):
        if options.train is not None:
            with extractor.running():
                profile = build_profile(extractor, extractor.reader.open(options.train, "train"), criteria)
        builder = RunBuilder(extractor, criteria, profile, strict=options.criteria is not None)
        return Recorder(extractor, builder, warnings)


class Recorder:
    """Records a model's calls inside a `with` block. It can be entered several times, and goes on counting.

    It stands in for the model's `forward`. A call is watched as it runs where that is safe, and is otherwise run a
    second time, which is called a rerun here.
    """

    def __init__(self, extractor: ActivationExtractor, builder: RunBuilder, warnings: Sequence[str] = ()) -> None:
        self._extractor = extractor
        self._builder = builder
        self._warnings = warnings
        self._module = extractor.runner.module
        self._weights = Origin.of(extractor).weights
        self._buffer = BlockBuffer()
        self._latest: list[tuple[Batch, Activations]] = []
        self._labels = Labels(None, origin="the recorded calls")
        self._has_unused_labels = False
        # Decoding every call has a cost, so it is done only for a task that the user names.
        self._judge = Judge(extractor.options.samples) if extractor.options.task != "auto" else None
        extractor.judges = self._judge is not None
        self._inputs = 0
        self._failure_messages: list[str] = []
        self._lock = threading.RLock()
        self._inside_call = False
        self._rerunning = False
        self._exits = ExitStack()
        self._generations: dict[int, Generation] = {}
        """The call of `generate` that each thread is in."""
        self._later_steps = 0
        # With nested tensors, watching would change what the caller gets back at padded positions.
        self._uses_nested_tensors = any(
            getattr(module, "use_nested_tensor", False) for module in self._module.modules()
        )

    def __enter__(self) -> "Recorder":
        module = self._module
        if isinstance(module.forward, _RecordedMethod):
            raise UsageError("This model is being recorded already. Use one recorder, with all the criteria.")
        if "torch._dynamo" in sys.modules:
            self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        self._replace_method("forward", self._call)
        if inspect.isroutine(getattr(module, "generate", None)):
            self._replace_method("generate", self._generate)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def label(self, labels: Any) -> None:
        """Give the true classes of the inputs of the latest call, or their labels for the task that was named."""
        if not self._latest:
            if self._failure_messages:
                return
            raise UsageError("There is no call to label. Call the model first, inside the with block.")
        values = [labels] if isinstance(labels, str) or is_number(labels) else labels
        count = sum(len(batch) for batch, _ in self._latest)
        if self._judge is not None and self._extractor.task.has_outcomes:
            self._attach_targets(keep_targets(values, count, "The call's label list").targets)
            return
        reader = self._extractor.reader
        classes = self._extractor.task.classes
        stored = read_labels(values, count, "The call's label list", is_classifier=classes is not None)
        stored = self._labels.absorb(stored)
        if stored.values is None or classes is None:
            self._has_unused_labels = True
            return
        indices = reader.mapper.to_indices(stored.values, self._labels, [self._labels], lambda: classes)
        reader.collect_class_warnings()
        parts = indices.split([len(batch) for batch, _ in self._latest])
        for position, (batch, activations) in enumerate(self._latest):
            if activations.outputs is not None:
                self._latest[position] = (batch, replace(activations, labels=parts[position].to(activations.device)))

    @property
    def run(self) -> Run:
        """The run of all the calls that have been recorded so far."""
        if self._failure_messages and not self._inputs:
            raise NncovError(f"No call of the model could be recorded. {self._failure_messages[0]}")
        with self._lock, _neutral_torch_modes(self._extractor):
            self._count_latest()
            for block in self._buffer.flush():
                self._builder.add(block)
            if self._inputs:
                self._extractor.require_layers()
            run = self._builder.finish(["recorded calls"])
        warnings = [*run._warnings, *self._warnings]
        if self._failure_messages:
            calls = format_count(len(self._failure_messages), "call")
            message = f"{calls} could not be recorded. {self._failure_messages[0]}"
            warnings.append(ResultWarning("calls-not-recorded", message))
        if self._has_unused_labels:
            message = "Labels were not used, because they, or the model's outputs, are not one class for each input."
            message += f" For another task, name it with {option('task')}."
            warnings.append(ResultWarning("labels-unused", message))
        problem = self._extractor.reader.mapper.find_stream_problem(self._labels, lambda: run.classes)
        if problem:
            warnings.append(ResultWarning("class-numbers-unclear", problem))
        if run.origin.weights != self._weights:
            message = "The weights or buffers changed during recording, so this run mixes several models."
            warnings.append(ResultWarning("weights-changed", message))
        notes = list(run.notes)
        if self._later_steps:
            steps = format_count(self._later_steps, "later step")
            notes.append(f"Each prompt counts as one input. The {steps} of generation went unrecorded.")
        states = copy.deepcopy(run._states)  # They share memory with criteria that may go on counting.
        return replace(
            run,
            origin=replace(run.origin, weights=self._weights),
            notes=tuple(notes),
            _warnings=tuple(warnings),
            _states=states,
        )

    def _attach_targets(self, targets: Any) -> None:
        """Give the latest call its targets, and have the task read them, so that a wrong one fails at once."""
        labelled = []
        start = 0
        for batch, activations in self._latest:
            rows = slice(start, start + len(batch))
            batch = replace(batch, targets=copy_tree(take_targets(targets, rows)), has_other_targets=True)
            with report_task_errors(self._extractor.task):
                self._extractor.task.read_labels(batch)
            labelled.append((batch, activations))
            start += len(batch)
        self._latest = labelled

    def _replace_method(self, name: str, call: Callable[..., Any]) -> None:
        """Send the calls of one of the model's methods through `call`, until the recorder is left."""
        module = self._module
        method = getattr(module, name)
        if name in vars(module):
            self._exits.callback(setattr, module, name, method)
        self._exits.callback(delattr, module, name)
        vars(module)[name] = _RecordedMethod(module, name, method, call)

    def _generate(self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle a call of `generate`, which calls the model once for the prompts and again for each new token."""
        thread = threading.get_ident()
        generation = Generation.from_arguments(args, kwargs)
        if generation is None or thread in self._generations:
            return generate(*args, **kwargs)
        self._generations[thread] = generation
        try:
            return generate(*args, **kwargs)
        finally:
            del self._generations[thread]

    def _call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle one call of the model. Only the outermost call of the user's is recorded."""
        with self._lock:
            if self._rerunning:
                self._rerunning = False  # The model may call itself.
                try:
                    with on_scratch_state(self._module):
                        return forward(*args, **kwargs)
                finally:
                    self._rerunning = True
            if self._inside_call:
                return forward(*args, **kwargs)
            if torch._C._are_functorch_transforms_active():
                self._failure_messages.append("It was made inside a torch.func transform, such as vmap.")
                return forward(*args, **kwargs)
            generation = self._generations.get(threading.get_ident())
            is_later_step = continues_sequence(kwargs) if generation is None else generation.has_started
            if is_later_step:
                self._later_steps += 1
                return forward(*args, **kwargs)
            self._inside_call = True
            try:
                with _neutral_torch_modes(self._extractor):
                    self._count_latest()
                return self._record_call(forward, args, kwargs, generation)
            finally:
                self._inside_call = False

    def _record_call(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], generation: Generation | None
    ) -> Any:
        """Capture the activations of a call, and return exactly what the call would have returned."""
        extractor = self._extractor
        # Autocast's rounding would carry values past the bounds of a reference that was fitted without it.
        autocast = torch.is_autocast_enabled(module_device(self._module).type)
        watch = not (self._uses_nested_tensors or autocast or any(module.training for module in self._module.modules()))
        arguments = Arguments(args, kwargs)
        if generation is not None:
            arguments = generation.start(arguments)
            watch = False
        try:
            batch = self._make_batch(arguments, autocast)
            if not watch or extractor.needs_probe(batch):
                with self._allow_reruns():  # Before the call itself, which may move the model's state on.
                    extractor.probe(batch)
                    extracted = [] if watch else extractor.extract_batch(batch)
        except NncovError as error:
            # If the input is at fault, the caller gets the model's own error, and nothing was missed.
            output = forward(*args, **kwargs)
            self._failure_messages.append(str(error))
            return output
        if not watch:
            output = forward(*args, **kwargs)
            self._latest = extracted
            self._inputs += len(batch)
            return output
        collector = extractor.new_collector(batch)
        with full_precision(), extractor.tracer.installed():
            output = extractor.tracer.watch(collector, forward, args, kwargs)
        try:
            activations = extractor.finish_pass(batch, collector, output)
            if activations is None:
                with self._allow_reruns():
                    self._latest = extractor.extract_batch(batch)
            else:
                self._latest = [(batch, activations)]
            self._inputs += len(batch)
        except NncovError as error:
            self._failure_messages.append(str(error))
        return output

    @contextmanager
    def _allow_reruns(self) -> Iterator[None]:
        """Let the extractor call the model inside the block, on copies of its state and without being recorded."""
        self._rerunning = True
        try:
            with torch.autocast(module_device(self._module).type, enabled=False), self._extractor.running():
                yield
        finally:
            self._rerunning = False

    def _make_batch(self, arguments: Arguments, widen: bool) -> Batch:
        """Copy a call's arguments into a batch. With `widen`, floats get the model's own precision."""
        inputs = copy_tree(arguments)
        if widen:
            dtype = self._extractor.runner.dtype
            inputs = map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, inputs)
        flags = time_first_leaves(inputs) if self._extractor.options.batch_axis == 1 else ()
        if flags:
            inputs = transpose_leaves(inputs, flags)
        count = count_inputs(inputs, "A call")
        if not count:
            raise NncovError("A call had no inputs.")
        indices = index_range(range(self._inputs, self._inputs + count))
        return Batch(inputs, indices, made_for_model=True, time_first=flags)

    def _count_latest(self) -> None:
        """Hand the latest call to the criteria. It has waited until now, so that it could still be labelled."""
        latest = self._latest
        self._latest = []
        for batch, activations in latest:
            for block in self._buffer.add(make_block(self._extractor, batch, activations, self._judge)):
                self._builder.add(block)


class _RecordedMethod:
    """Stands in for `forward` or `generate`. A copy or a pickle of the model gets the plain method back."""

    def __init__(self, module: nn.Module, name: str, method: Callable[..., Any], call: Callable[..., Any]) -> None:
        self._module = module
        self._name = name
        self.__wrapped__ = method
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self._name)


@contextmanager
def _neutral_torch_modes(extractor: ActivationExtractor) -> Iterator[None]:
    """Leave the caller's inference mode and autocast, because a state made in the former cannot be updated later."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(extractor.runner.device.type, enabled=False):
        yield
