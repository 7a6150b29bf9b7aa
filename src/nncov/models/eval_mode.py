"""Uses the caller's model and hands it back as it was."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from nncov.data.tensors import full_precision
from nncov.errors import NncovError, UsageError, describe_error
from nncov.models.model import Model


def choose_device(model: Model, asked: str | torch.device | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked is None or asked == "auto":
        quantised = any(type(m).__module__.startswith("torch.ao.") for m in model.module.modules())
        if (model.movable or asked == "auto") and not quantised:
            asked = next(kind for kind, there in present.items() if there)
        else:
            return module_device(model.module)
    try:
        device = torch.device(asked)
    except RuntimeError:
        raise UsageError(f"Unknown device '{asked}'. Use cpu, cuda, cuda:N or mps.") from None
    try:
        return torch.zeros(1, device=device).device
    except Exception as error:
        here = ", ".join(kind for kind, there in present.items() if there)
        raise NncovError(
            f"Device {device} is not available ({describe_error(error)}). This machine has: {here}."
        ) from error


def module_device(module: nn.Module) -> torch.device:
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


@contextmanager
def eval_mode(module: nn.Module, device: torch.device, seed: int, learning: bool = False) -> Iterator[None]:
    """Evaluation mode on `device`, without gradients, under a private random state.

    With `learning`, buffers keep the values that they take on.
    """
    with ExitStack() as restore:
        if (home := module_device(module)) != device:
            restore.callback(module.to, home)
            module.to(device)
        restore.callback(_set_modes, module, [(part, part.training) for part in module.modules()])
        # Observers and custom layers update their buffers even in evaluation mode.
        restore.callback(_set_buffers, [(part, _buffers(part)) for part in module.modules() if not learning])
        for part in module.modules():
            if isinstance(part, nn.DataParallel):
                # Replicas would run in other threads, out of sight.
                restore.callback(setattr, part, "device_ids", part.device_ids)
                part.device_ids = []
        accelerators = [] if device.type == "cpu" else [device]
        restore.enter_context(torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"))
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        # Not inference mode: a tensor that the model caches would then be unusable in training.
        restore.enter_context(torch.no_grad())
        restore.enter_context(full_precision())
        module.eval()
        yield


def _set_modes(root: nn.Module, modes: list[tuple[nn.Module, bool]]) -> None:
    root.train(modes[0][1])  # Some modules do more in train() than set the flag.
    for part, training in modes:
        part.training = training


def _buffers(module: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    # Buffers outside the state dict are caches, which go with other attributes of the module.
    caches = getattr(module, "_non_persistent_buffers_set", ())
    return {
        name: (buffer, buffer.clone())
        for name, buffer in module.named_buffers(recurse=False)
        if name not in caches and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    }


def _set_buffers(saved: list[tuple[nn.Module, dict[str, tuple[Tensor, Tensor]]]]) -> None:
    for module, buffers in saved:
        for name, (buffer, values) in buffers.items():
            if not torch.equal(buffer, values):
                buffer.data = values
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
