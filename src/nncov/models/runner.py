"""Finds the layout in which the model takes a batch and the way to call it, and calls it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.data.tensors import leaves, tensors_in
from nncov.errors import NncovError, UsageError, describe_error, option
from nncov.models.eval_mode import choose_device, eval_mode
from nncov.models.input_layout import MAX_CHANNELS, Arrangement, ChannelAxis, candidates, rearranged
from nncov.models.memory import Halving, OutOfMemory, is_out_of_memory
from nncov.models.memory_format import WeightFormat, suits_channels_last
from nncov.models.model import Model
from nncov.models.preprocessor import Preprocessor
from nncov.models.signatures import Call, arity, conventions
from nncov.models.wrappers import fingerprint, unwrap

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """How batches of one form reach the model."""

    arrangement: Arrangement
    call: Call
    channels_last: bool = False


class ModelRunner:
    """Layout and calling convention are found by trying two inputs, once for each form of batch."""

    def __init__(self, model: Model, options: ModelOptions) -> None:
        if options.channels not in (None, "first", "last"):
            raise UsageError(f"{option('channels')} is 'first' or 'last', not '{options.channels}'.")
        self.model = model
        self.module = unwrap(model.module)
        self.seed = options.seed
        self.preprocessor = Preprocessor(model, choose_device(model, options.device), options.bounds)
        self._stated = options.channels
        self._weight_format = WeightFormat(self.module)
        self._halving = Halving()
        self._conditional = arity(self.module).least == 2
        self._routes: dict[object, Route] = {}

    @property
    def device(self) -> torch.device:
        return self.preprocessor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.preprocessor.dtype

    @property
    def max_batch_size(self) -> int | None:
        """The size that batches were cut to when memory ran out, or None if it never did."""
        return self._halving.most

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put the model into evaluation mode on the device, and hand it back as it was."""
        with eval_mode(self.model.module, self.device, self.seed), self._weight_format.switchable():
            yield

    def fingerprint(self) -> str:
        """Return a hash of the model's weights."""
        return fingerprint(self.model.module)

    def within_memory(self, work: Callable[[Batch], T], batch: Batch) -> list[T]:
        """Call `work` on the batch, or on consecutive parts of it if the whole does not fit into memory."""
        if self.model.fixed_batch:
            return [work(batch)]
        whole = slice(0, len(batch))
        return self._halving(lambda rows: work(batch if rows == whole else batch.take(rows)), len(batch))

    def pad_to_fixed_size(self, batch: Batch) -> Batch:
        """Repeat the inputs of a batch that is shorter than the one size that the model takes."""
        size = self.model.fixed_batch or 0
        if len(batch) >= size:
            return batch
        return batch.take([row % len(batch) for row in range(size)])

    def encode(self, batch: Batch) -> Batch:
        """With tensors for its sentences or rows, or with its classes as the second input of a generator."""
        if batch.inputs is None and batch.records is not None:
            inputs = self.model.encoder(batch.records)
            first = next((leaf for leaf in leaves(inputs) if hasattr(leaf, "shape")), None)
            if first is None or first.shape[:1] != (len(batch),):
                raise NncovError("The encoder must return tensors or arrays with a row for each input. Check --encode.")
            return replace(batch, inputs=inputs)
        if self._conditional and isinstance(batch.inputs, Tensor) and batch.labels is not None:
            return replace(batch, inputs=(batch.inputs, batch.labels), labels=None, has_other_targets=True)
        return batch

    def prepare(self, batch: Batch) -> Any:
        batch = self.encode(batch)
        return self._convert(batch, self._route(batch))

    def call(self, inputs: Any, batch: Batch) -> Any:
        return self._call(self._route(batch), inputs, batch)

    def differentiable(self, batch: Batch) -> Callable[[Tensor], Any]:
        """The model as a function of floats in input units, laid out as this batch is."""
        route = self._route(batch)
        return lambda x: self._call(route, self._convert(replace(batch, inputs=x), route), batch)

    def at_model_size(self, batch: Batch) -> Batch:
        """Pictures that the model's own resizing would change, resized."""
        if not isinstance((batch := self.encode(batch)).inputs, Tensor):
            return batch
        arrangement = self._route(batch).arrangement
        x = rearranged(batch.inputs, arrangement)
        if (resized := self.preprocessor.resized(x)) is x:
            return batch
        back = {"channels to front": resized.movedim(1, -1), "add channel": resized[:, 0]}.get(arrangement, resized)
        return replace(batch, inputs=back.contiguous())

    def give_up_channels_last(self, batch: Batch) -> bool:
        """Give up the faster memory format, which a branch of the model may not take. False if not in use."""
        route = self._route(batch)
        self._routes[_form(batch)] = replace(route, channels_last=False)
        return route.channels_last

    def channel_axis(self, batch: Batch) -> ChannelAxis | None:
        """Where a batch that is one tensor of pictures keeps its colours. None for any other."""
        x = batch.inputs
        if not isinstance(x, Tensor) or x.ndim not in (3, 4):
            return None
        arrangement = self._route(batch).arrangement
        if x.ndim == 3:
            sequences = any(
                isinstance(m, nn.RNNBase | nn.Conv1d | nn.MultiheadAttention) for m in self.module.modules()
            )
            return "none" if x.dtype == torch.uint8 or arrangement == "add channel" or not sequences else None
        last = (
            arrangement == "channels to front" or x.shape[-1] <= MAX_CHANNELS < x.shape[1] != self.preprocessor.channels
        )
        return "last" if last else "first"

    def as_images(self, batch: Batch) -> Tensor | None:
        """The inputs as (inputs, colours, height, width), if that is what they are."""
        x = batch.inputs
        if batch.records is not None:
            return None
        if not isinstance(x, Tensor):
            x = next((tensor for tensor in tensors_in(x) if tensor.ndim == 4), None)
            if x is None:
                return None
        elif x.ndim == 3 and (x.dtype == torch.uint8 or self._route(batch).arrangement == "add channel"):
            x = x[:, None]
        if x.ndim == 4 and x.shape[1] not in (1, 3):
            x = x.movedim(-1, 1)
        return x if x.ndim == 4 and x.shape[1] in (1, 3) and len(x) == len(batch) else None

    def _convert(self, batch: Batch, route: Route) -> Any:
        self._weight_format.use_channels_last(route.channels_last)
        return self.preprocessor.converted(batch, route.arrangement, route.channels_last)

    def _route(self, batch: Batch) -> Route:
        form = _form(batch)
        if form not in self._routes:
            size = self.model.fixed_batch or 2
            try:
                route: Route | None = self._find_route(batch.take(([0, len(batch) - 1] * size)[:size]))
            except _Ambiguous:
                raise
            except NncovError as error:
                if self.model.fixed_batch:
                    raise
                # Some models take one batch size only.
                sample = batch.take([0]) if isinstance(error, OutOfMemory) else batch
                route = None
            route = route or self._find_route(sample)
            self._routes[form] = route
            self.preprocessor.check_range(batch)
        return self._routes[form]

    def _find_route(self, batch: Batch) -> Route:
        x = batch.inputs
        tiers: list[list[Arrangement]] = [["as is"]]
        if isinstance(x, Tensor) and not batch.time_first:
            tiers = candidates(x, self.preprocessor.channels, batch.channels or self._stated)
            if batch.made_for_model and x.dtype != torch.uint8 and self._stated is None:
                others = [option for tier in tiers for option in tier if option != "as is"]
                tiers = [["as is"]]
                tiers += [[option] for option in others]
        errors: list[NncovError] = []
        for tier in tiers:
            working = []
            for arrangement in tier:
                for call in conventions(self.module, x):
                    try:
                        route = Route(arrangement, call)
                        working.append((route, self._call(route, self._convert(batch, route), batch)))
                        break
                    except OutOfMemory:
                        raise
                    except NncovError as error:
                        errors.append(error)
            if len(working) > 1:
                raise _Ambiguous(
                    f"Inputs of shape {_shapes(batch)} could have their channels first or last, and the model "
                    "runs either way. Say where the data has them: --channels first or --channels last."
                )
            if working:
                return self._faster(batch, *working[0])
        raise errors[0]

    def _faster(self, batch: Batch, route: Route, expected: Any) -> Route:
        """CPU convolutions are faster on channels-last memory. It is used if the output stays the same."""
        if self.device.type != "cpu" or not suits_channels_last(self.module) or not isinstance(batch.inputs, Tensor):
            return route
        fast = replace(route, channels_last=True)
        try:
            pairs = zip(
                tensors_in(self._call(fast, self._convert(batch, fast), batch)),
                tensors_in(expected),
                strict=True,
            )
            same = all(torch.allclose(a.double(), b.double(), rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs)
        except (NncovError, ValueError, RuntimeError):
            same = False
        return fast if same else route

    def _call(self, route: Route, inputs: Any, batch: Batch) -> Any:
        try:
            return route.call(self.module, inputs)
        except NncovError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory(len(batch)) from error
            takes = (
                f" Its first convolution takes {self.preprocessor.channels} channel(s)."
                if self.preprocessor.channels
                else ""
            )
            raise NncovError(
                f"The model fails on inputs of shape {_shapes(batch)}: {describe_error(error)}.{takes} "
                "Check the data's size and channels (--channels, --image-size)."
            ) from error


class _Ambiguous(NncovError):
    pass


def _form(batch: Batch) -> object:
    """Sequence lengths change from batch to batch without changing the route."""
    x = batch.inputs
    if isinstance(x, Tensor):
        small = [size if size <= 4 else 0 for size in x.shape[1:]] if x.ndim > 3 else x.ndim
        return str((x.dtype, small, batch.channels, batch.made_for_model))
    return str((type(x), list(x) if isinstance(x, dict) else len(leaves(x))))


def _shapes(batch: Batch) -> str:
    return " and ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(batch.inputs)) or "unknown"
