"""Learns during a forward pass which positions of a sequence are padding."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nncov.data.tensors import tensors_in

_LENGTHS = re.compile(r"(^|_)(lengths?|lens)$")
_STATED = ("attention_mask", "key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")


class Evidence(IntEnum):
    """A mask replaces one of the same length that has no better evidence."""

    LENGTHS = 0
    ARGUMENT = 1
    """An argument of the model that looks like a mask."""
    TOKENS = 2
    """The `padding_idx` of an embedding."""
    STATED = 3
    """A mask that torch or transformers defines, or a packed sequence."""
    USER = 4


@dataclass(frozen=True, eq=False)
class Mask:
    real: Tensor
    """(inputs, steps), true at real tokens."""
    evidence: Evidence


class Padding:
    """The masks of one pass, by sequence length."""

    def __init__(self, inputs: int) -> None:
        self.late = False
        """A mask turned up after layers that it applies to had been reduced."""
        self.unclear: set[str] = set()
        """Arguments that look like masks, but do not show which value marks padding."""
        self._inputs = inputs
        self._masks: dict[int, Mask] = {}
        self._guessed: dict[int, Mask | None] = {}
        self._sizes: set[int] | None = None

    @property
    def any(self) -> bool:
        return any(not mask.real.all() for mask in self._masks.values())

    def known(self, steps: int) -> Mask | None:
        return self._masks.get(steps)

    def use(self, steps: int) -> Mask | None:
        mask = self._masks.get(steps)
        if mask is None or mask.evidence < Evidence.STATED:
            self._guessed.setdefault(steps, mask)
        return mask

    def declare(self, real: Tensor, evidence: Evidence) -> None:
        steps = real.shape[1]
        if steps in self._masks and self._masks[steps].evidence > evidence:
            return
        real = real | ~real.any(1, keepdim=True)  # An input that is all padding still needs a value.
        if evidence >= Evidence.STATED and steps in self._guessed:
            guess = self._guessed.pop(steps)
            self.late |= not bool(real.all() if guess is None else torch.equal(guess.real.to(real.device), real))
        self._masks[steps] = Mask(real, evidence)

    def declare_lengths(self, lengths: Tensor, evidence: Evidence) -> None:
        longest = int(lengths.max())
        # The model may keep the padded length, or trim to the longest input.
        for steps in {longest, *(size for size in self._sizes or () if size > longest)}:
            self.declare(torch.arange(steps, device=lengths.device) < lengths[:, None], evidence)

    def follow_convolution(self, steps: int, new_steps: int, stride: int, slack: int) -> None:
        """The real outputs are those that the sequence would have given without its padding."""
        mask = self._masks.get(steps)
        if mask is None or steps == new_steps:
            return
        lengths = mask.real.sum(1, keepdim=True)
        new_lengths = lengths + new_steps - steps if stride == 1 else (lengths + slack) // stride + 1
        start = mask.real.int().argmax(1, keepdim=True) // stride
        at = torch.arange(new_steps, device=start.device) - start
        self._masks[new_steps] = Mask((at >= 0) & (at < new_lengths.clamp(min=1)) | (new_steps == 1), mask.evidence)

    def start_decoder(self) -> None:
        """What follows is another sequence, even if it has the same length."""
        self._masks = {steps: m for steps, m in self._masks.items() if m.evidence != Evidence.STATED}
        self._guessed.clear()

    def read_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        names, root = argument_names(module), self._sizes is None
        if not (root or kwargs or len(args) > 1):
            return
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if root:
            for value in list(given.values()):
                given |= value if isinstance(value, Mapping) else {}
            self._read_model_arguments(given, tensors_in((args, kwargs)))
        if "src" in names:
            given.pop("tgt_key_padding_mask", None)
        if given.get("query") is not given.get("key"):
            given.pop("key_padding_mask", None)  # In cross-attention it describes the other sequence.
        for name in _STATED:
            mask = given.get(name)
            if isinstance(mask, Tensor) and self._could_be_mask(mask, name == "attention_mask"):
                one_is_real = name == "attention_mask" and (mask.dtype == torch.bool or not (mask < 0).any())
                self.declare(mask != 0 if one_is_real else mask == 0, Evidence.STATED)

    def _read_model_arguments(self, given: Mapping[Any, Any], tensors: list[Tensor]) -> None:
        self._sizes = {
            size
            for tensor in tensors[:1]
            for size in (tensor.shape[1:] if tensor.shape[:1] == (self._inputs,) else tensor.shape[:1])
        }
        for name, value in given.items():
            if not (isinstance(name, str) and isinstance(value, Tensor)) or name in _STATED:
                continue
            if _LENGTHS.search(name) and value.shape == (self._inputs,) and not value.is_floating_point():
                self.declare_lengths(value, Evidence.LENGTHS)
            elif "mask" in name and self._could_be_mask(value, True) and _is_one_run(value):
                self._read_unknown_mask(name, value)

    def _read_unknown_mask(self, name: str, mask: Tensor) -> None:
        marked = mask != 0
        # No input is all padding, so a row of one value shows which value is real.
        if marked.all(1).any() or not marked.any(1).all():
            self.declare(marked if marked.all(1).any() else ~marked, Evidence.ARGUMENT)
        elif "pad" in name or mask.dtype != torch.bool:
            self.declare(~marked if "pad" in name else marked, Evidence.ARGUMENT)
        else:
            self.unclear.add(name)

    def _could_be_mask(self, mask: Tensor, may_be_causal: bool) -> bool:
        if mask.ndim != 2 or len(mask) != self._inputs:
            return False
        if may_be_causal and len(mask) == mask.shape[1] > 3:
            lower = torch.ones_like(mask, dtype=torch.bool).tril()
            return not (torch.equal(mask != 0, lower) or torch.equal(mask == 0, lower))
        return True


def argument_names(module: nn.Module) -> tuple[str, ...]:
    return _positional_names(type(module).forward)


@cache
def _positional_names(forward: Any) -> tuple[str, ...]:
    try:
        declared = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def _is_one_run(mask: Tensor) -> bool:
    """Zeros and ones, with the ones of each row together at one end or in the middle."""
    marked = mask != 0
    return bool(((mask == 0) | (mask == 1)).all() and ((marked[:, 1:] != marked[:, :-1]).sum(1) <= 2).all())
