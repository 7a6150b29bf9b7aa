"""Changes the state of the user's module for a while, and always puts it back as it was.

That state is the training mode, the device, the buffers, `requires_grad`, and the memory format of the weights.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from nncov.data.tensors import full_precision


def module_device(module: nn.Module) -> torch.device:
    """Return the device of a module's first parameter or buffer, or the CPU if it has none."""
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


@contextmanager
def eval_mode(module: nn.Module, device: torch.device, seed: int, learning: bool = False) -> Iterator[None]:
    """Put a module into evaluation mode on `device`, without gradients and under a private random state.

    With `learning`, buffers keep the values that they take on inside the block.
    """
    with ExitStack() as stack:
        original_device = module_device(module)
        if original_device != device:
            stack.callback(module.to, original_device)
            module.to(device)
        stack.enter_context(_preserve_modes(module))
        if not learning:
            stack.enter_context(_preserve_buffers(module))
        for part in module.modules():
            if isinstance(part, nn.DataParallel):
                # Replicas would run in other threads, where hooks ignore them.
                stack.callback(setattr, part, "device_ids", part.device_ids)
                part.device_ids = []
        stack.enter_context(_private_random_state(device, seed))
        # Inference mode would make a tensor that the model caches unusable in training.
        stack.enter_context(torch.no_grad())
        stack.enter_context(full_precision())
        module.eval()
        yield


@contextmanager
def frozen_parameters(module: nn.Module) -> Iterator[None]:
    """Switch off `requires_grad` inside the block, so that a backward pass only works out the input's gradient."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def _preserve_modes(module: nn.Module) -> Iterator[None]:
    was_training = module.training
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        module.train(was_training)  # Some modules do more in train() than set the flag.
        for part, training in modes:
            part.training = training


@contextmanager
def _preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Undo changes to buffers, which observers and custom layers make even in evaluation mode."""
    saved = []
    for part in module.modules():
        # Buffers outside the state dict are caches, which go with other attributes of the module.
        caches = getattr(part, "_non_persistent_buffers_set", ())
        for name, buffer in part.named_buffers(recurse=False):
            if name not in caches and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                saved.append((part, name, buffer, buffer.clone()))
    try:
        yield
    finally:
        for part, name, buffer, values in saved:
            if not torch.equal(buffer, values):
                buffer.data = values
            if getattr(part, name) is not buffer:
                setattr(part, name, buffer)


@contextmanager
def _private_random_state(device: torch.device, seed: int) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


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
