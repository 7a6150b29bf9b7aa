"""Turns a speech model's output into text: greedily from CTC logits, by generating, or as the model wrote it."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nncov.config.options import ModelOptions
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, UsageError, option
from nncov.models.runner import ModelRunner
from nncov.models.text_generator import TextGenerator
from nncov.models.transformers_logging import quiet_logging
from nncov.results import Assumption

_DEFAULT_MAX_TOKENS = 448
# Whisper starts with tokens for the transcript, the language, the task and the timestamps.
_PROMPT_TOKENS = 4
_BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]")
_SPACES = ("|", "\u2581", "<space>")


class TranscriptDecoder:
    """Gives each clip of a batch a dict with its "text", and with how sure the model was if that can be told."""

    def __init__(self, runner: ModelRunner, options: ModelOptions, vocabulary: Mapping[int, str]) -> None:
        """`vocabulary` has the token of each logit, for a CTC model without a tokenizer."""
        audio = runner.model.audio
        self._module: Any = runner.module
        self._tokenizer = audio.tokenizer if audio else None
        self._vocabulary = vocabulary
        self._generator: TextGenerator | None = None
        self.assumptions: list[Assumption] = []
        self.max_new_tokens = options.max_new_tokens
        if audio and audio.tokenizer is not None and audio.decoder_start_id is not None:
            self._generator = self._create_generator(options)
            return
        for name in ("language", "max_new_tokens"):
            if getattr(options, name) is not None:
                raise UsageError(f"{option(name)} is for a model that generates, such as Whisper. Leave it out.")
        if self._tokenizer is not None:
            self._blank = self._tokenizer.pad_token_id
        else:
            self._blank = next((index for index, token in vocabulary.items() if token.lower() in _BLANKS), 0)
            if vocabulary:
                message = f"The CTC blank is the token '{vocabulary.get(self._blank)}', at index {self._blank}."
                self.assumptions.append(Assumption("ctc-blank", message, "classes"))

    def __call__(self, output: Any, count: int) -> list[dict[str, Any]]:
        if self._generator is not None:
            with quiet_logging():  # Such a model runs one clip at a time, so it needs no mask.
                return [dict(text) for text in self._generator(self._module, {}, output)]
        if isinstance(output, str) and count == 1:
            output = [output]
        if isinstance(output, list | tuple) and len(output) == count and all(isinstance(text, str) for text in output):
            return [{"text": text} for text in output]
        return [self._decode_ctc(logits) for logits in self._find_logits(output, count)]

    def _create_generator(self, options: ModelOptions) -> TextGenerator:
        room = (getattr(self._module.config, "max_target_positions", None) or _DEFAULT_MAX_TOKENS) - _PROMPT_TOKENS
        self.max_new_tokens = min(options.max_new_tokens or room, room)
        settings = {}
        is_multilingual = getattr(self._module.generation_config, "is_multilingual", False)
        if options.language is not None:
            if not is_multilingual:
                raise UsageError(f"This model has no choice of languages. Leave out {option('language')}.")
            settings = {"language": self._check_language(options.language), "task": "transcribe"}
        elif is_multilingual:
            message = "The model detects the language of each clip, which often goes wrong on short ones."
            self.assumptions.append(Assumption("language", message, "language"))
        return TextGenerator(self._tokenizer, self.max_new_tokens, settings)

    def _check_language(self, language: str) -> str:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if f"<|{code}|>" not in self._module.generation_config.lang_to_id:
            raise UsageError(f"The model has no language '{language}'. Give {option('language')} a code such as en.")
        return code

    def _find_logits(self, output: Any, count: int) -> Tensor:
        """Return (clips, frames, tokens) logits."""
        tensors = [output["logits"]] if isinstance(output, Mapping) and "logits" in output else tensors_in(output)
        logits = next((tensor for tensor in tensors if tensor.ndim == 3 and len(tensor) == count), None)
        if logits is None:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensor"
            raise NncovError(
                "A model that transcribes returns a list of texts, or CTC logits of shape (clips, frames, tokens). "
                f"This one gave {shapes}. Check {option('task')}."
            )
        if self._tokenizer is None and set(self._vocabulary) != set(range(logits.shape[2])):
            raise NncovError(
                f"The model gives logits for {logits.shape[2]:,} tokens, and {len(self._vocabulary):,} have a name. "
                f"List them in order with {option('classes')}, with | for the space."
            )
        return logits.detach().float().cpu()

    def _decode_ctc(self, logits: Tensor) -> dict[str, Any]:
        """Take the top token of each frame, merge repeats, and drop the blanks."""
        if not logits.isfinite().any(1).all() or logits.isnan().any():
            return {"text": "", "confidence": float("nan"), "entropy": float("nan")}
        ids = logits.argmax(1)
        if self._tokenizer is not None:
            text = self._tokenizer.decode(ids.tolist())
        else:
            tokens = [self._vocabulary[index] for index, _ in itertools.groupby(ids.tolist()) if index != self._blank]
            text = "".join(tokens)
            for space in _SPACES:
                text = text.replace(space, " ")
        # Most frames are blank beyond doubt, and would hide how unsure the model is of the others.
        is_spoken = ids != self._blank
        probabilities = (logits[is_spoken] if is_spoken.any() else logits).softmax(1)
        return {
            "text": text.strip(),
            "confidence": float(probabilities.amax(1).log().mean().exp()),
            "entropy": float(torch.special.entr(probabilities).sum(1).mean()),
        }
