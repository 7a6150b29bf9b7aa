"""Helps the recorder with the calls that a user makes to their model.

It tells a language model's prompts from the later steps that generate tokens, and lets a call run once more without
changing the state of the model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nncov.data.batch import Arguments
from nncov.data.tensors import map_leaves

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "mems")
# With these, a pass would change the caller's cache, or leave out all positions but the last.
_STEP_ARGUMENTS = (*_CACHE_ARGUMENTS, "cache_position", "logits_to_keep", "num_logits_to_keep")

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_buffers"}


@dataclass
class Generation:
    """This is one call of a model's `generate`."""

    prompts: Tensor
    """The (prompts, tokens) tensor that it was given."""
    has_started: bool = False
    """Whether the model has been called on the prompts."""

    @classmethod
    def from_arguments(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Generation | None":
        """Find the prompts among the arguments of `generate`, or return None if it was given no tokens."""
        for value in (kwargs.get("input_ids"), *args, *kwargs.values()):
            if isinstance(value, Tensor):
                return cls(value) if value.ndim == 2 and len(value) and not value.is_floating_point() else None
        return None

    def start(self, first_call: Arguments) -> Arguments:
        """Turn the arguments of the first step into those of a plain pass over each prompt."""
        self.has_started = True
        kwargs = {name: value for name, value in first_call.kwargs.items() if name not in _STEP_ARGUMENTS}
        if "use_cache" in kwargs:
            kwargs["use_cache"] = False
        encoder_has_run = kwargs.pop("encoder_outputs", None) is not None
        arguments: Arguments = map_leaves(self._drop_copies, Arguments(first_call.args, kwargs))
        if encoder_has_run:
            arguments.kwargs["input_ids"] = self.prompts
        return arguments

    def _drop_copies(self, value: Any) -> Any:
        """Keep one row for each prompt. Beam search and sampling run consecutive copies of each."""
        count = len(self.prompts)
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) > count and len(value) % count == 0:
            return value[:: len(value) // count]
        return value


def continues_sequence(kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call goes on from the keys and values of earlier tokens, as in a loop of the user's own."""
    cache = kwargs.get("past_key_values")
    if isinstance(cache, tuple | list):
        return bool(cache) and cache[0] is not None
    return cache is not None and hasattr(cache, "get_seq_length") and int(cache.get_seq_length()) > 0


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
