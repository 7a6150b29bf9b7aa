"""Changes the state of the user's module for a while, and always puts it back as it was.

That state is the training mode, the device, the buffers, `requires_grad`, and the memory format of the weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from nncov.data.tensors import full_precision
from nncov.errors import describe_error, option
from nncov.models.placement import DeviceError, is_split, module_device, module_devices


@contextmanager
def eval_mode(module: nn.Module, device: torch.device | None, seed: int, learning: bool = False) -> Iterator[None]:
    """Put a module into evaluation mode on `device`, without gradients and under a private random state.

    The module stays where it is if `device` is None, or if it is split over several devices.
    With `learning`, buffers keep the values that they take on inside the block.
    """
    with ExitStack() as stack:
        original_device = module_device(module)
        if device is not None and device != original_device and not is_split(module):
            stack.callback(module.to, original_device)
            _move(module, device)
        stack.enter_context(_preserve_modes(module))
        if not learning:
            stack.enter_context(_preserve_buffers(module))
        for part in module.modules():
            if isinstance(part, nn.DataParallel):
                # Replicas would run in other threads, where hooks ignore them.
                stack.callback(setattr, part, "device_ids", part.device_ids)
                part.device_ids = []
        stack.enter_context(private_random_state([device or original_device, *module_devices(module)], seed))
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
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off inside the block. `cudnn.flags` would also reset TF32, and raises beside its newer switches."""
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _move(module: nn.Module, device: torch.device) -> None:
    try:
        module.to(device)
    except (RuntimeError, TypeError) as error:  # The weights do not fit, or MPS was given float64.
        raise DeviceError(
            f"The model cannot move to {device}: {describe_error(error)}. Choose another {option('device')}."
        ) from error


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
            has_values = not (buffer.is_meta or nn.parameter.is_lazy(buffer))
            if name not in caches and buffer.layout == torch.strided and has_values:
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
def private_random_state(devices: Iterable[torch.device], seed: int) -> Iterator[None]:
    """Seed the CPU and each of these devices inside the block, and give them their random states back afterwards."""
    accelerators = [device for device in dict.fromkeys(devices) if device.type != "cpu"]
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
        seed_generators(accelerators, seed)
        yield


def seed_generators(devices: Iterable[torch.device], seed: int) -> None:
    """Seed the CPU and each of these devices, and no other."""
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type == "cuda":  # torch.cuda.manual_seed only seeds the current GPU.
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)


def suits_channels_last(module: nn.Module) -> bool:
    """Return whether the model has convolutions, and none that is unsafe on channels-last memory."""
    convolutions = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
    return bool(convolutions) and not is_split(module) and not any(map(_crashes_onednn, convolutions))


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
