"""Lets a call of the user's run once more, without changing the state of their model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}


@contextmanager
def on_scratch_state(root: nn.Module) -> Iterator[None]:
    """Inside the block, make modules that keep a hidden state or a history work on copies of them."""
    # A lazy module has to keep what its first call sets up.
    modules = [module for module in root.modules() if not isinstance(module, nn.modules.lazy.LazyModuleMixin)]
    saved = [(module, dict(vars(module))) for module in modules]
    try:
        for module, attributes in saved:
            for name, value in attributes.items():
                if name not in _BOOKKEEPING and type(value) in (Tensor, tuple, list, dict):
                    vars(module)[name] = _clone_state(value)
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def _clone_state(value: Any) -> Any:
    """Copy a tensor, or a container together with the tensors directly in it."""
    if type(value) is Tensor:
        return value.detach().clone()
    if type(value) is dict:
        return {key: item.clone() if type(item) is Tensor else item for key, item in value.items()}
    return type(value)(item.clone() if type(item) is Tensor else item for item in value)
