"""Learns during a forward pass which positions of a sequence are padding.

Models state their padding in many ways, which `MaskSource` ranks. Masks are kept by sequence length: a layer whose
output has 17 steps is reduced under the best mask of 17 steps that the pass has shown so far.
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.layer_output import ConvolutionWindow
from nncov.data.tensors import tensors_in

_LENGTHS_NAME = re.compile(r"(^|_)(lengths?|lens)$")
_STANDARD_MASK_NAMES = ("attention_mask", "key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")

# An attention mask may number the sequences that are packed into one row.
_LARGEST_MASK_FLAG = 9999
# Without any of these, an encoder-decoder model of transformers makes its decoder's input from `input_ids`.
_DECODER_INPUT_NAMES = ("decoder_input_ids", "decoder_inputs_embeds")


class MaskSource(IntEnum):
    """Says where a mask came from, from the least to the most trusted."""

    LENGTHS_ARGUMENT = 0
    """An argument of the model that is named like `lengths`."""
    MASK_ARGUMENT = 1
    """An argument of the model that looks like a mask."""
    PADDING_INDEX = 2
    """The `padding_idx` of an embedding."""
    STANDARD = 3
    """A mask that torch or transformers defines, or a packed sequence."""
    USER = 4
    """The user's `mask` function."""


@dataclass(frozen=True, eq=False)
class PaddingMask:
    """Marks the real tokens of a batch."""

    is_real: Tensor
    """An (inputs, steps) tensor that is false at padding."""
    source: MaskSource

    @property
    def is_certain(self) -> bool:
        """Whether the mask was stated rather than guessed."""
        return self.source >= MaskSource.STANDARD

    @cached_property
    def has_padding(self) -> bool:
        """Whether any position is padding. Every layer asks, and finding out waits for the device."""
        return not self.is_real.all()


class PaddingTracker:
    """Keeps the padding masks of one forward pass, by sequence length."""

    def __init__(self, batch_size: int) -> None:
        self.mask_came_late = False
        """Whether a mask turned up after layers that it applies to had been reduced without it."""
        self.unclear_masks: set[str] = set()
        """The arguments that look like masks, but do not show which value marks padding."""
        self.has_images = False
        """Whether the model was given images, whose feature maps may have some text's length by chance."""
        self._batch_size = batch_size
        self._masks: dict[int, PaddingMask] = {}
        self._guesses_used: dict[int, PaddingMask | None] = {}
        self._decoder_reads_input: bool | None = None  # This is None until an encoder-decoder model has been called.
        self._input_sizes: set[int] | None = None  # This is None until the model's own arguments have been read.

    def has_padding(self) -> bool:
        """Return whether any mask of the pass marks some position as padding."""
        return any(mask.has_padding for mask in self._masks.values())

    def has_certain_mask(self, steps: int) -> bool:
        """Return whether a mask of this length was stated rather than guessed."""
        return steps in self._masks and self._masks[steps].is_certain

    def peek_mask(self, steps: int) -> PaddingMask | None:
        """Return the best mask of this length so far."""
        return self._masks.get(steps)

    def use_mask(self, steps: int) -> PaddingMask | None:
        """Return the best mask of this length, and remember a guess so that a later mask can contradict it."""
        mask = self._masks.get(steps)
        if mask is None or not mask.is_certain:
            self._guesses_used.setdefault(steps, mask)
        return mask

    def add_mask(self, is_real: Tensor, source: MaskSource) -> None:
        """Keep an (inputs, steps) mask, unless a more trusted one has the same length."""
        steps = is_real.shape[1]
        if steps in self._masks and self._masks[steps].source > source:
            return
        is_real = is_real | ~is_real.any(1, keepdim=True)  # An input that is all padding still needs a value.
        mask = PaddingMask(is_real, source)
        if mask.is_certain and steps in self._guesses_used:
            guess = self._guesses_used.pop(steps)
            assumed = torch.ones_like(is_real) if guess is None else guess.is_real.to(is_real.device)
            if not torch.equal(assumed, is_real):
                self.mask_came_late = True
        self._masks[steps] = mask

    def add_lengths(self, lengths: Tensor, source: MaskSource) -> None:
        """Keep masks for sequences of these lengths that are padded on the right."""
        longest = int(lengths.max())
        # The model may keep the padded length, or trim to the longest input.
        padded_lengths = [size for size in self._input_sizes or () if size > longest]
        for steps in (longest, *padded_lengths):
            self.add_mask(torch.arange(steps, device=lengths.device) < lengths[:, None], source)

    def follow_convolution(self, input_steps: int, output_steps: int, window: ConvolutionWindow) -> None:
        """Derive the mask of a convolution's output: real steps are those that an unpadded input would give."""
        mask = self._masks.get(input_steps)
        if mask is None or input_steps == output_steps:
            return
        input_lengths = mask.is_real.sum(1, keepdim=True)
        if window.stride == 1:
            output_lengths = input_lengths + output_steps - input_steps
        else:
            output_lengths = (input_lengths + window.offset) // window.stride + 1
        first_real = mask.is_real.int().argmax(1, keepdim=True) // window.stride
        offsets = torch.arange(output_steps, device=first_real.device) - first_real
        is_real = (offsets >= 0) & (offsets < output_lengths.clamp(min=1))
        if output_steps == 1:
            is_real.fill_(True)
        self._masks[output_steps] = PaddingMask(is_real, mask.source)

    def start_decoder(self) -> None:
        """Forget the encoder's masks, because what follows is another sequence even if it has the same length.

        An encoder-decoder classifier keeps them, because its decoder reads the encoder's tokens, one step later.
        """
        if not self._decoder_reads_input:
            self._masks = {steps: mask for steps, mask in self._masks.items() if mask.source != MaskSource.STANDARD}
        self._guesses_used.clear()

    def read_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Look for masks among the arguments of a module. The first module of a pass is the model itself."""
        names = argument_names(module)
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        if self._input_sizes is None:
            for value in list(arguments.values()):
                if isinstance(value, Mapping):
                    arguments.update(value)
            tensors = tensors_in((args, kwargs))
            self.has_images = any(tensor.ndim > 3 for tensor in tensors)
            self._input_sizes = self._possible_lengths(tensors)
            self._guess_from_model_arguments(arguments)
        if self._decoder_reads_input is None and "decoder_input_ids" in names:
            self._decoder_reads_input = all(arguments.get(name) is None for name in _DECODER_INPUT_NAMES)
            labels = arguments.get("labels")
            if isinstance(labels, Tensor) and labels.ndim == 2 and labels.shape[1] > 1:
                self._decoder_reads_input = labels.is_floating_point()  # Integers are the decoder's own text.
        if "src" in names:
            arguments.pop("tgt_key_padding_mask", None)  # It applies once the decoder starts.
        if arguments.get("query") is not arguments.get("key"):
            arguments.pop("key_padding_mask", None)  # In cross-attention it describes the other sequence.
        for name in _STANDARD_MASK_NAMES:
            mask = arguments.get(name)
            is_attention_mask = name == "attention_mask"
            if isinstance(mask, Tensor) and self._could_be_mask(mask, may_be_causal=is_attention_mask):
                # torch's padding masks are zero at real tokens.
                self.add_mask(_read_attention_mask(mask) if is_attention_mask else mask == 0, MaskSource.STANDARD)

    def _possible_lengths(self, tensors: list[Tensor]) -> set[int]:
        """Return the sizes of the model's first input that could be its padded length."""
        if not tensors:
            return set()
        shape = tensors[0].shape
        return set(shape[1:] if shape[:1] == (self._batch_size,) else shape[:1])

    def _guess_from_model_arguments(self, arguments: Mapping[Any, Any]) -> None:
        for name, value in arguments.items():
            if not (isinstance(name, str) and isinstance(value, Tensor)) or name in _STANDARD_MASK_NAMES:
                continue
            if _LENGTHS_NAME.search(name) and value.shape == (self._batch_size,) and not value.is_floating_point():
                self.add_lengths(value, MaskSource.LENGTHS_ARGUMENT)
            elif "mask" in name and self._could_be_mask(value, may_be_causal=True) and _is_shaped_like_padding(value):
                is_real = _guess_real_positions(name, value)
                if is_real is None:
                    self.unclear_masks.add(name)
                else:
                    self.add_mask(is_real, MaskSource.MASK_ARGUMENT)

    def _could_be_mask(self, mask: Tensor, may_be_causal: bool) -> bool:
        """Return whether a tensor has a row for each input, and is not a causal mask of the batch's size."""
        if mask.ndim != 2 or len(mask) != self._batch_size:
            return False
        if may_be_causal and len(mask) == mask.shape[1] > 3:
            triangle = torch.ones_like(mask, dtype=torch.bool).tril()
            return not (torch.equal(mask != 0, triangle) or torch.equal(mask == 0, triangle))
        return True


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the positional parameters of a module's `forward`."""
    return _positional_names(type(module).forward)


@cache
def _positional_names(forward: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return ()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(parameter.name for parameter in parameters if parameter.kind in positional)


def _read_attention_mask(mask: Tensor) -> Tensor:
    """Return the real tokens of a transformers mask. Padding is zero, or negative in an additive mask."""
    # Longformer's additive mask is hugely positive at the tokens that have global attention.
    is_additive = mask.dtype != torch.bool and bool(((mask < 0) | (mask > _LARGEST_MASK_FLAG)).any())
    return mask >= 0 if is_additive else mask != 0


def _is_shaped_like_padding(mask: Tensor) -> bool:
    """Return whether a mask holds only zeros and ones, and each row changes between them at most twice."""
    is_set = mask != 0
    changes = (is_set[:, 1:] != is_set[:, :-1]).sum(1)
    return bool(((mask == 0) | (mask == 1)).all() and (changes <= 2).all())


def _guess_real_positions(name: str, mask: Tensor) -> Tensor | None:
    """Work out which value of a mask with an unknown convention marks real tokens. Return None if nothing shows."""
    is_set = mask != 0
    # No input is all padding, so a row of one value shows which value is real.
    if is_set.all(1).any():
        return is_set
    if not is_set.any(1).all() or "pad" in name:
        return ~is_set
    if mask.dtype != torch.bool:
        return is_set
    return None
