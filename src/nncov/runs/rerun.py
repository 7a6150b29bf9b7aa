"""Running a call of the user's once more, without its leaving a trace in their model or arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}


@contextmanager
def on_scratch_state(root: nn.Module) -> Iterator[None]:
    """A module that keeps a hidden state or a history between calls works on copies of them."""
    # A lazy module has to keep what its first call sets up.
    saved = [(m, dict(vars(m))) for m in root.modules() if not isinstance(m, nn.modules.lazy.LazyModuleMixin)]
    try:
        for module, attributes in saved:
            for name, value in attributes.items():
                if name not in _BOOKKEEPING and type(value) in (Tensor, tuple, list, dict):
                    vars(module)[name] = _cloned(value)
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def _cloned(value: Any) -> Any:
    if type(value) is Tensor:
        return value.detach().clone()
    if type(value) is dict:
        return {key: item.clone() if type(item) is Tensor else item for key, item in value.items()}
    return type(value)(item.clone() if type(item) is Tensor else item for item in value)
