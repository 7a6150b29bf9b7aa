"""Turns a batch into the tensors that the model takes: size, type, normalisation and device."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nncov.data.batch import Arguments, Batch
from nncov.data.tensors import copy_tree, map_leaves
from nncov.errors import NncovError, ResultWarning
from nncov.models.input_layout import Arrangement, input_channels, rearranged
from nncov.models.model import Model
from nncov.models.wrappers import unwrap

ROUNDING = 1e-4


class Preprocessor:
    def __init__(self, model: Model, device: torch.device, bounds: tuple[float, float] | None) -> None:
        self.model, self.device, self.module = model, device, unwrap(model.module)
        self.dtype = next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)
        self.channels = input_channels(self.module)
        self.warnings: list[ResultWarning] = []
        self._bounds = bounds
        self._takes_ids = any("Embedding" in type(m).__name__ for m in self.module.modules()) or (
            isinstance(self.module, torch.fx.GraphModule) and "aten.embedding" in self.module.code
        )

    def takes_tokens(self, x: Tensor) -> bool:
        return not x.is_floating_point() and self._takes_ids and x.ndim < 4

    def converted(self, batch: Batch, arrangement: Arrangement, channels_last: bool) -> Any:
        if isinstance(batch.inputs, Arguments):
            return copy_tree(batch.original_inputs())
        if not isinstance(batch.inputs, Tensor) or batch.time_first:
            return map_leaves(self._convert_leaf, batch.original_inputs())
        x = self.resized(rearranged(batch.inputs, arrangement))
        layout = torch.channels_last if channels_last and x.ndim == 4 else torch.contiguous_format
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

    def resized(self, x: Tensor) -> Tensor:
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

    def check_range(self, batch: Batch) -> None:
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
                ResultWarning(
                    "input-range",
                    f"Inputs range from {least:.3g} to {most:.3g}, outside {low:g} to {high:g}. Only 8-bit arrays are "
                    "scaled; check that these are not unscaled or normalised twice, or declare the range with --bounds.",
                )
            )
