"""Chooses the device on which a model runs, and tells the device's errors from those of the model and the data."""

import itertools

import torch
from torch import nn

from nncov.errors import NncovError, UsageError, describe_error, format_count, format_list, option
from nncov.models.model import Model
from nncov.models.onnx.module import OnnxModule
from nncov.models.wrappers import accelerate_hooks

# Only CUDA's allocator has an error type of its own.
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "alloc_failed",
    "failed to allocate memory",
)
_DEVICE_ERROR_PHRASES = (
    "cuda error",
    "cudnn error",
    "cudnn_status",
    "cublas_status",
    "hip error",
    "same device",
    "tensor device mismatch",
    "for the mps device",
    "on mps device",
    "mps framework",
    "mps backend",
)


class DeviceError(NncovError):
    """The device failed, or cannot do what the model asks of it."""


class OutOfMemory(DeviceError):
    """The device ran out of memory during a forward pass."""

    @staticmethod
    def for_batch_size(size: int) -> "OutOfMemory":
        """Return the error for a batch of this size, with the remedy that is left."""
        remedy = f"Lower {option('batch_size')}."
        if size == 1:
            remedy = f"Choose a device with more memory through {option('device')}, or use smaller inputs."
        return OutOfMemory(f"Out of memory at {format_count(size, 'input')}. {remedy}")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error, of torch or of nncov, says that memory ran out."""
    if isinstance(error, NncovError):
        return isinstance(error, OutOfMemory)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES)


def raise_if_device_error(error: Exception, device: torch.device, batch_size: int) -> None:
    """Raise a `DeviceError` if the device caused this error, so that neither the model nor the data is blamed."""
    if isinstance(error, DeviceError):
        raise error
    if is_out_of_memory(error):
        raise OutOfMemory.for_batch_size(batch_size) from error
    if any(phrase in str(error).lower() for phrase in _DEVICE_ERROR_PHRASES):
        remedy = f"Try {option('device', 'cpu')}."
        if device.type == "cpu":
            remedy = f"Choose the device that the model was written for with {option('device')}."
        raise DeviceError(f"The model fails on the device {device}: {describe_error(error)}. {remedy}") from error


def module_devices(module: nn.Module) -> list[torch.device]:
    """Return the devices on which a module computes, in the order of its parts."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    devices = [*_accelerate_devices(module), *(tensor.device for tensor in tensors if not tensor.is_meta)]
    return list(dict.fromkeys(devices))


def module_device(module: nn.Module) -> torch.device:
    """Return the device on which a module takes its inputs, or the CPU if it has no parameter or buffer."""
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    if first is not None and not first.is_meta:  # This spares a walk over all the parts.
        return first.device
    return next(iter(module_devices(module)), torch.device("cpu"))


def is_split(module: nn.Module) -> bool:
    """Return whether a module is spread over several devices or offloaded, so that moving it would break it."""
    return bool(_accelerate_devices(module)) or len({parameter.device for parameter in module.parameters()}) > 1


def choose_device(model: Model, requested: str | torch.device | None) -> torch.device:
    """Return the requested device. Without a request, only a module that nncov built moves to the best one."""
    module = model.module
    if requested is None or requested == "auto":
        quantised = any(type(part).__module__.startswith("torch.ao.") for part in module.modules())
        if quantised or is_split(module) or (requested is None and not model.movable):
            return module_device(module)
        requested = _available_devices()[0]
    device = _open_device(requested)
    if isinstance(module, OnnxModule):  # onnxruntime takes and returns arrays on the CPU.
        return torch.device("cpu")
    if not is_split(module):
        return device
    if device not in module_devices(module):
        raise UsageError(
            f"{model.name} is split or offloaded, and runs on {format_list(module_devices(module))}, so it cannot "
            f"move to {device}. Leave out {option('device')}."
        )
    return module_device(module)


def _available_devices() -> list[str]:
    """Return the names of this machine's devices, the best one first."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [name for name, is_available in availability.items() if is_available]


def _open_device(requested: str | torch.device) -> torch.device:
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise UsageError(f"Unknown device '{requested}'. Use cpu, cuda, cuda:N or mps.") from None
    try:
        return torch.zeros(1, device=device).device  # This also turns "cuda" into "cuda:0".
    except Exception as error:
        available = ", ".join(_available_devices())
        raise NncovError(
            f"Device {device} is not available ({describe_error(error)}). This machine has: {available}."
        ) from error


def _accelerate_devices(module: nn.Module) -> list[torch.device]:
    """Return the devices to which the hooks of the accelerate library send the parts of a module."""
    hooks = [hook for part in module.modules() for hook in accelerate_hooks(part)]
    targets = [getattr(hook, "execution_device", None) for hook in hooks]
    return [torch.device(target) for target in targets if target is not None]
