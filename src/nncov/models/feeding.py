"""Turns a batch into what the model takes: layout, type, normalisation, device and call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nncov.data.batch import Arguments, Batch
from nncov.errors import NncovError, UsageError, cause
from nncov.models.arrangement import MAX_COLOURS, Arrangement, ColourAxis, candidates, input_channels, rearranged
from nncov.models.calling import Call, arity, conventions
from nncov.models.memory import OutOfMemory, is_out_of_memory
from nncov.models.model import Model
from nncov.models.unwrapping import unwrap
from nncov.tensors import copied, leaves, map_leaves, tensors_in

ROUNDING = 1e-4


@dataclass(frozen=True)
class Route:
    """How batches of one form reach the model."""

    arrangement: Arrangement
    call: Call
    channels_last: bool = False


class Feeder:
    """Layout and calling convention are found by trying two inputs, once for each form of batch."""

    def __init__(
        self, model: Model, device: torch.device, channels: str | None, bounds: tuple[float, float] | None
    ) -> None:
        if channels not in (None, "first", "last"):
            raise UsageError(f"--channels is 'first' or 'last', not '{channels}'.")
        self.model, self.device, self.module = model, device, unwrap(model.module)
        self.dtype = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
        self.channels = input_channels(self.module)
        self.warnings: list[str] = []
        self._stated, self._bounds = channels, bounds
        self._takes_ids = any("Embedding" in type(m).__name__ for m in self.module.modules()) or (
            isinstance(self.module, torch.fx.GraphModule) and "aten.embedding" in self.module.code
        )
        self._conditional = arity(self.module).least == 2
        self._routes: dict[object, Route] = {}

    @property
    def convolves_on_cpu(self) -> bool:
        return self.device.type == "cpu" and any(isinstance(module, nn.Conv2d) for module in self.module.modules())

    def encoded(self, batch: Batch) -> Batch:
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
        batch = self.encoded(batch)
        return self._convert(batch, self._route(batch))

    def call(self, inputs: Any, batch: Batch) -> Any:
        return self._call(self._route(batch), inputs, batch)

    def differentiable(self, batch: Batch) -> Callable[[Tensor], Any]:
        """The model as a function of floats in input units, laid out as this batch is."""
        route = self._route(batch)
        return lambda x: self._call(route, self._convert(replace(batch, inputs=x), route), batch)

    def at_model_size(self, batch: Batch) -> Batch:
        """Pictures that the model's own resizing would change, resized."""
        if not isinstance((batch := self.encoded(batch)).inputs, Tensor):
            return batch
        arrangement = self._route(batch).arrangement
        x = rearranged(batch.inputs, arrangement)
        if (resized := self._resized(x)) is x:
            return batch
        back = {"channels to front": resized.movedim(1, -1), "add channel": resized[:, 0]}.get(arrangement, resized)
        return replace(batch, inputs=back.contiguous())

    def takes_tokens(self, x: Tensor) -> bool:
        return not x.is_floating_point() and self._takes_ids and x.ndim < 4

    def slow_down(self, batch: Batch) -> bool:
        """Give up the faster memory format, which a branch of the model may not take. False if not in use."""
        route = self._route(batch)
        self._routes[_form(batch)] = replace(route, channels_last=False)
        return route.channels_last

    def colour_axis(self, batch: Batch) -> ColourAxis | None:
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
        last = arrangement == "channels to front" or x.shape[-1] <= MAX_COLOURS < x.shape[1] != self.channels
        return "last" if last else "first"

    def pictures(self, batch: Batch) -> Tensor | None:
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
            self._check_range(batch)
        return self._routes[form]

    def _find_route(self, batch: Batch) -> Route:
        x = batch.inputs
        tiers: list[list[Arrangement]] = [["as is"]]
        if isinstance(x, Tensor) and not batch.time_first:
            tiers = candidates(x, self.channels, batch.channels or self._stated)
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
        """CPU convolutions are faster on channels-last memory. Only the input changes, never the weights."""
        if not self.convolves_on_cpu or not isinstance(batch.inputs, Tensor):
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
            takes = f" Its first convolution takes {self.channels} channel(s)." if self.channels else ""
            raise NncovError(
                f"The model fails on inputs of shape {_shapes(batch)}: {cause(error)}.{takes} "
                "Check the data's size and channels (--channels, --image-size)."
            ) from error

    def _convert(self, batch: Batch, route: Route) -> Any:
        if isinstance(batch.inputs, Arguments):
            return copied(batch.original_inputs())
        if not isinstance(batch.inputs, Tensor) or batch.time_first:
            return map_leaves(self._convert_leaf, batch.original_inputs())
        x = self._resized(rearranged(batch.inputs, route.arrangement))
        layout = torch.channels_last if route.channels_last and x.ndim == 4 else torch.contiguous_format
        if self.takes_tokens(x):
            return x.to(self.device, torch.long, copy=True)
        # Always a copy: the model may change its input in place.
        working = torch.float64 if self.dtype == torch.float64 else torch.float32
        scaled = x.to(self.device, working, copy=True, memory_format=layout)
        if x.dtype == torch.uint8:
            scaled /= 255
        return self._normalised(scaled).to(self.dtype)

    def _convert_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            packed: Any = leaf.to(self.dtype) if leaf.data.is_floating_point() else leaf
            return packed.to(self.device)
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.ndim == 4 and leaf.dtype == torch.uint8:
            leaf = (leaf if leaf.shape[1] in (1, 3) else leaf.movedim(-1, 1).contiguous()) / 255
        if not leaf.is_floating_point():
            # pack_padded_sequence wants its lengths on the CPU.
            lengths = leaf.ndim == 1 and any(isinstance(m, nn.RNNBase) for m in self.module.modules())
            return leaf.clone() if lengths and self.device.type != "cpu" else leaf.to(self.device, copy=True)
        copy = leaf.to(self.device, self.dtype, copy=True)
        return self._normalised(copy) if leaf.ndim == 4 else copy

    def _resized(self, x: Tensor) -> Tensor:
        size, resize = self.model.image_size, self.model.resize
        if size is None or x.ndim != 4 or tuple(x.shape[2:]) == size or x.shape[1] != self.channels:
            return x
        if resize is None or x.dtype != torch.uint8 or x.shape[1] not in (1, 3):
            remedy = "Resize them" if resize else "Add --image-size to resize 8-bit images"
            raise NncovError(
                f"{self.model.name} takes {size[0]}x{size[1]} images, and these are {x.shape[2]}x{x.shape[3]}. "
                f"{remedy}, or check the data."
            )
        pictures = (Image.fromarray(picture.squeeze(-1).numpy()) for picture in x.cpu().movedim(1, -1).contiguous())
        return torch.from_numpy(np.stack([np.atleast_3d(np.asarray(resize(picture))) for picture in pictures])).movedim(
            -1, 1
        )

    def _normalised(self, x: Tensor) -> Tensor:
        for name, values, apply in (("mean", self.model.mean, x.sub_), ("std", self.model.std, x.div_)):
            if values is None:
                continue
            axes = [axis for axis in (1, x.ndim - 1) if 0 < axis < x.ndim and len(values) in (1, x.shape[axis])]
            if not axes or (axes[0] != 1 and x.ndim == 4 and x.shape[1] <= 4):
                raise NncovError(
                    f"--{name} has {len(values)} values, but inputs of shape {tuple(x.shape[1:])} do not have "
                    f"{len(values)} channels. Give one value per channel, or check the data."
                )
            each = x.new_tensor(values).view([-1 if axis == axes[0] else 1 for axis in range(x.ndim)])
            if x.ndim == 4 and not x.is_contiguous():
                # With colours innermost, torch would work three values at a time. It gets a whole row instead.
                each = each.expand(1, x.shape[1], 1, x.shape[3]).contiguous(memory_format=torch.channels_last)
            apply(each)
        return x

    def _check_range(self, batch: Batch) -> None:
        x = batch.inputs
        if not isinstance(x, Tensor) or x.dtype == torch.uint8 or (self._takes_ids and not x.is_floating_point()):
            return
        finite = x[x.isfinite()].double()
        if not finite.numel():
            return
        (low, high), least, most = self._bounds or (0, 1), float(finite.min()), float(finite.max())
        unscaled = x.ndim > 2 and least >= 0 and most > 100 and (most <= 255 or not x.is_floating_point())
        expected = self._bounds is not None or (self.model.mean is not None and x.ndim > 2) or unscaled
        if expected and (least < low - ROUNDING or most > high + ROUNDING):
            self.warnings.append(
                f"Inputs range from {least:.3g} to {most:.3g}, outside {low:g} to {high:g}. Only 8-bit arrays are "
                "scaled; check that these are not unscaled or normalised twice, or declare the range with --bounds."
            )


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
