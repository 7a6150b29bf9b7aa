"""Puts a model's convolution weights into channels-last memory for a while, which is faster on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def suits_channels_last(module: nn.Module) -> bool:
    """Return whether the model has convolutions, and none that is unsafe on channels-last memory."""
    convolutions = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
    return bool(convolutions) and not any(map(_crashes_onednn, convolutions))


def _crashes_onednn(convolution: nn.Conv2d) -> bool:
    """With AVX2, the weight gradient of a strided 1x1 convolution of 2 to 7 channels corrupts memory (torch 2.14)."""
    return convolution.kernel_size == (1, 1) and max(convolution.stride) > 1 and 1 < convolution.in_channels < 8


class WeightFormat:
    """Switches the memory format of the weights, and gives every parameter its own storage back afterwards.

    Only the order of the values in memory changes. The model runs the same operations on the same values.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._allowed = False
        self._originals: list[tuple[nn.Parameter, Tensor]] | None = None

    @contextmanager
    def switchable(self) -> Iterator[None]:
        """Let `use_channels_last` take effect inside the block. Outside it, as in training, it does nothing."""
        was_allowed = self._allowed
        self._allowed = True
        try:
            yield
        finally:
            self._restore()
            self._allowed = was_allowed

    def use_channels_last(self, wanted: bool) -> None:
        """Switch to channels-last memory, or back to the format that the weights had."""
        if not wanted:
            self._restore()
        elif self._allowed and self._originals is None:
            self._originals = [(weight, weight.data) for weight in self._convolution_weights()]
            for weight, values in self._originals:
                weight.data = values.to(memory_format=torch.channels_last)

    def _restore(self) -> None:
        for weight, values in self._originals or ():
            weight.data = values
        self._originals = None

    def _convolution_weights(self) -> set[nn.Parameter]:
        """Find the plain weights. Computed, lazy and inference-mode ones cannot be swapped safely."""
        weights = set()
        for module in self._module.modules():
            if isinstance(module, nn.Conv2d):
                weight = dict(module.named_parameters(recurse=False)).get("weight")
                if type(weight) is nn.Parameter and weight.ndim == 4 and not weight.is_inference():
                    weights.add(weight)
        return weights
