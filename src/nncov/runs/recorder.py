"""`record`: coverage of an evaluation loop that stays the user's own."""

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nncov.capture.activations import Activations
from nncov.capture.blocks import BlockBuffer, make_block
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.batch import Arguments, Batch, count_inputs, index_range, time_first_leaves, transposed
from nncov.data.labels import labels_from_array
from nncov.data.tensors import copy_tree, full_precision, map_leaves
from nncov.errors import NncovError, UsageError, format_count
from nncov.io.files import PathLike
from nncov.models.eval_mode import module_device
from nncov.models.loader import ModelLike
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import CriteriaLike, adopt_profile, build_profile, choose_criteria
from nncov.runs.rerun import on_scratch_state
from nncov.runs.run import Run
from nncov.runs.run_builder import RunBuilder

_PREPROCESSING = ("mean", "std", "image_size")


def record(
    model: ModelLike,
    *,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    criteria: CriteriaLike | None = None,
    **options: Any,
) -> "Recorder":
    """Record every call of `model` inside a `with` block. The calls return what they would have.

        with nncov.record(model, profile="train.profile") as recorder:
            for x, y in loader:
                model(x)
                recorder.label(y)  # optional: gives accuracy and failures
        recorder.run["kmnc"].value

    Recorded inputs are taken as they are; `mean`, `std` and the like apply to `train` only.
    """
    if train is not None and profile is not None:
        raise UsageError("Both train and profile were given. Keep one; nncov.fit makes a profile.")
    chosen = choose_criteria(criteria, train is not None or profile is not None)
    extractor, fitted = ActivationExtractor(model, ModelOptions.parse(options), thumbnails=True), None
    extractor.runner.preprocessor.device = module_device(extractor.runner.model.module)
    if profile is not None:
        # The caller's own code preprocesses, so the profile's way of doing that is taken on trust.
        fitted = profile if isinstance(profile, Profile) else Profile.load(profile)
        extractor.runner.model = replace(
            extractor.runner.model, **{key: fitted.origin.settings[key] for key in _PREPROCESSING}
        )
        adopt_profile(extractor, fitted)
    with _own_work(extractor):
        if train is not None:
            with extractor.running():
                fitted = build_profile(extractor, extractor.reader.open(train, "train"), chosen)
        return Recorder(extractor, RunBuilder(extractor, chosen, fitted, strict=criteria is not None))


class Recorder:
    """What `record` returns. It can be entered several times, and goes on counting."""

    def __init__(self, extractor: ActivationExtractor, builder: RunBuilder) -> None:
        self._extractor, self._builder, self._module = extractor, builder, extractor.runner.module
        self._weights = Origin.of(extractor).weights
        self._gatherer = BlockBuffer()
        self._latest: list[tuple[Batch, Activations]] = []
        self._inputs = 0
        self._missed: list[str] = []
        self._lock, self._busy, self._replaying = threading.RLock(), False, False
        self._exits = ExitStack()
        # In these, watching would change what the caller gets back at padded positions.
        self._fused = any(getattr(module, "use_nested_tensor", False) for module in self._module.modules())

    def __enter__(self) -> "Recorder":
        module = self._module
        if isinstance(module.forward, _Recorded):
            raise UsageError("This model is being recorded already. Use one recorder, with all the criteria.")
        if "torch._dynamo" in sys.modules:
            self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        if "forward" in vars(module):
            self._exits.callback(setattr, module, "forward", module.forward)
        self._exits.callback(delattr, module, "forward")
        vars(module)["forward"] = _Recorded(module, module.forward, self._call)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def label(self, labels: Any) -> None:
        """Give the true classes of the inputs of the latest call."""
        if not self._latest:
            if self._missed:
                return
            raise UsageError("There is no call to label. Call the model first, inside the with block.")
        values = np.atleast_1d(labels.detach().cpu().double().numpy() if isinstance(labels, Tensor) else labels)
        count = sum(len(batch) for batch, _ in self._latest)
        found = labels_from_array(values, count, "The call's label list", self._extractor.reader.classes).values
        if found is not None:
            parts = found.split([len(batch) for batch, _ in self._latest])
            self._latest = [
                (
                    batch,
                    batch_values
                    if batch_values.outputs is None
                    else replace(batch_values, labels=part.to(batch_values.device)),
                )
                for (batch, batch_values), part in zip(self._latest, parts, strict=True)
            ]

    @property
    def run(self) -> Run:
        """All that has been recorded so far."""
        if self._missed and not self._inputs:
            raise NncovError(f"No call of the model could be recorded. {self._missed[0]}")
        with self._lock, _own_work(self._extractor):
            self._file_latest()
            for block in self._gatherer.flush():
                self._builder.add(block)
            if self._inputs:
                self._extractor.require_layers()
            run = self._builder.finish(["recorded calls"])
        warnings = list(run._warnings)
        if self._missed:
            warnings.append(f"{format_count(len(self._missed), 'call')} could not be recorded. {self._missed[0]}")
        if run.origin.weights != self._weights:
            warnings.append("The weights or buffers changed during recording, so this run mixes several models.")
        states = copy.deepcopy(run._states)  # They share memory with criteria that may go on counting.
        return replace(
            run, origin=replace(run.origin, weights=self._weights), _warnings=tuple(warnings), _states=states
        )

    def _call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            if self._replaying:
                self._replaying = False  # The model may call itself.
                try:
                    with on_scratch_state(self._module):
                        return forward(*args, **kwargs)
                finally:
                    self._replaying = True
            if self._busy:
                return forward(*args, **kwargs)
            if torch._C._are_functorch_transforms_active():
                self._missed.append("It was made inside a torch.func transform, such as vmap.")
                return forward(*args, **kwargs)
            self._busy = True
            try:
                with _own_work(self._extractor):
                    self._file_latest()
                return self._recorded_call(forward, args, kwargs)
            finally:
                self._busy = False

    def _recorded_call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        extractor = self._extractor
        # Autocast's rounding would carry values past the bounds of a reference that was fitted without it.
        rounding = torch.is_autocast_enabled(self._extractor.runner.device.type)
        watch = not (self._fused or rounding or any(module.training for module in self._module.modules()))
        try:
            batch = self._batch(args, kwargs, rounding)
            if not watch or extractor.needs_probe(batch):
                with self._replays():  # Before the call itself, which may move the model's state on.
                    extractor.probe(batch)
                    found = [] if watch else extractor.extract_batch(batch)
        except NncovError as error:
            # If the input is at fault, the caller gets the model's own error, and nothing was missed.
            output = forward(*args, **kwargs)
            self._missed.append(str(error))
            return output
        if not watch:
            output = forward(*args, **kwargs)
            self._latest, self._inputs = found, self._inputs + len(batch)
            return output
        collector = extractor.new_collector(batch)
        with full_precision(), extractor.tracer.installed():
            output = extractor.tracer.watch(collector, forward, args, kwargs)
        try:
            if (activations := extractor.finish_pass(batch, collector, output)) is None:
                with self._replays():
                    self._latest = extractor.extract_batch(batch)
            else:
                self._latest = [(batch, activations)]
            self._inputs += len(batch)
        except NncovError as error:
            self._missed.append(str(error))
        return output

    @contextmanager
    def _replays(self) -> Iterator[None]:
        self._replaying = True
        try:
            with torch.autocast(self._extractor.runner.device.type, enabled=False), self._extractor.running():
                yield
        finally:
            self._replaying = False

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], widen: bool) -> Batch:
        inputs = copy_tree(Arguments(args, kwargs))
        if widen:
            dtype = self._extractor.runner.dtype
            inputs = map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, inputs)
        flags = time_first_leaves(inputs) if self._extractor.options.batch_axis == 1 else ()
        inputs = transposed(inputs, flags) if flags else inputs
        if not (count := count_inputs(inputs, "A call")):
            raise NncovError("A call had no inputs.")
        at = index_range(range(self._inputs, self._inputs + count))
        return Batch(inputs, at, made_for_model=True, time_first=flags)

    def _file_latest(self) -> None:
        """A call waits until the next one, so that it can still be labelled."""
        latest, self._latest = self._latest, []
        for batch, activations in latest:
            for block in self._gatherer.add(make_block(self._extractor, batch, activations)):
                self._builder.add(block)


class _Recorded:
    """Stands in for `forward`. A copy or a pickle of the model gets the plain method back."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], call: Callable[..., Any]) -> None:
        self._module, self.__wrapped__, self._call = module, forward, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "forward")


@contextmanager
def _own_work(extractor: ActivationExtractor) -> Iterator[None]:
    """A state made in the caller's inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(extractor.runner.device.type, enabled=False):
        yield
