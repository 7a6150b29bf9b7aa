"""Lists and hashes a module's parts as if DataParallel and torch.compile had not wrapped any of them."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from nncov.data.tensors import leaves
from nncov.errors import NncovError


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any DataParallel, DistributedDataParallel or torch.compile wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else unwrap(inner)


def named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return `root.named_modules()` with no trace of wrappers in the list or in the names."""
    modules: dict[int, tuple[str, nn.Module]] = {}
    stack = [("", root)]
    while stack:
        name, module = stack.pop()
        module = unwrap(module)
        if id(module) not in modules:
            modules[id(module)] = name, module
            children = [(_join_path(name, key), child) for key, child in module.named_children()]
            stack.extend(reversed(children))
    return list(modules.values())


def named_parameters(root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield each module's parameters under the names of `named_modules`. A tied weight comes once for each name."""
    for path, module in named_modules(root):
        for name, parameter in module.named_parameters(recurse=False):
            yield _join_path(path, name), parameter


def fingerprint(root: nn.Module) -> str:
    """Return a hash that changes with any weight. Names are left out, so that inserting a dropout changes nothing."""
    digest = xxhash.xxh3_128()
    module = unwrap(root)
    for key, value in module.state_dict().items():
        if not key.endswith("num_batches_tracked"):
            for tensor in _weight_tensors(value):
                stored = _read_offloaded(module, key) if tensor.is_meta else tensor
                dense = stored.dequantize() if stored.is_quantized else stored.to_dense()
                dense = dense.detach().cpu()
                digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
                digest.update(dense.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks through which the accelerate library places or offloads this one module."""
    hook = vars(module).get("_hf_hook")
    if hook is None:
        return []
    return list(getattr(hook, "hooks", [hook]))


def _read_offloaded(root: nn.Module, key: str) -> Tensor:
    """Return the values of a weight that accelerate keeps outside the module between calls."""
    names = key.split(".")
    for depth in reversed(range(len(names))):
        for hook in accelerate_hooks(root.get_submodule(".".join(names[:depth]))):
            if getattr(hook, "offload", False):
                values: Tensor = hook.weights_map[".".join(names[depth:])]
                return values
    raise NncovError(f"The weight {key} is on the meta device, so it has no values. Load the model's weights first.")


def _weight_tensors(value: Any) -> Iterator[Tensor]:
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf):
            yield leaf
        elif isinstance(leaf, torch.ScriptObject):  # These are the packed weights of a quantised layer.
            yield from _weight_tensors(leaf.__getstate__())


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
