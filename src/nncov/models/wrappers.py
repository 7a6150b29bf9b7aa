"""Sees through DataParallel, DistributedDataParallel and torch.compile."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from nncov.data.tensors import leaves


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else unwrap(inner)


def named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `root.named_modules()`, with no trace of wrappers in the list or in the names."""
    found: dict[int, tuple[str, nn.Module]] = {}
    waiting = [("", root)]
    while waiting:
        name, module = waiting.pop()
        module = unwrap(module)
        if id(module) not in found:
            found[id(module)] = name, module
            waiting += [(_joined(name, key), child) for key, child in reversed(list(module.named_children()))]
    return list(found.values())


def named_parameters(root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for path, module in named_modules(root):
        for name, parameter in module.named_parameters(recurse=False):
            yield _joined(path, name), parameter


def fingerprint(root: nn.Module) -> str:
    """Changes with any weight. Names are left out, so that inserting a dropout changes nothing."""
    digest = xxhash.xxh3_128()
    for key, value in unwrap(root).state_dict().items():
        if not key.endswith("num_batches_tracked"):
            for tensor in _tensors(value):
                plain = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).detach().cpu()
                digest.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
                digest.update(plain.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf):
            yield leaf
        elif isinstance(leaf, torch.ScriptObject):  # The packed weights of a quantised layer.
            yield from _tensors(leaf.__getstate__())


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
