"""Generates text greedily with a transformers model, going on from the forward pass that was measured.

That pass has read the prompt or the clip, so its cache and its encoder's output are used again. Nothing here runs
under the tracer.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from nncov.data.tensors import map_leaves
from nncov.errors import NncovError, describe_error, option
from nncov.models.placement import raise_if_device_error
from nncov.models.transformers_logging import quiet_logging

DEFAULT_MAX_NEW_TOKENS = 32

# Greedy decoding to a given length takes the top logit, whatever a generation configuration says under these keys.
_NEUTRAL_SETTINGS = frozenset(
    {"_from_model_config", "transformers_version", "use_cache", "cache_implementation", "max_length", "max_new_tokens"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "output_attentions"}
    | {"do_sample", "temperature", "top_k", "top_p", "min_p", "num_beams", "early_stopping", "length_penalty"}
    | {"output_hidden_states"}
)
_CACHE_KEYS = ("cache", "past_key_values")
_ATTENTION_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
# Another batch may round logits differently by up to this share of the top one, or of _TYPICAL_LOGIT if that is more.
_BATCH_ROUNDING = 1e-5
_TYPICAL_LOGIT = 10


class GeneratedText(TypedDict):
    """This is the text that a model generated for one input, and how sure the model was of it."""

    text: str
    tokens: int
    """The number of new tokens, with the one that ends the text."""
    finished: bool
    """Whether the model ended the text itself, before the limit of new tokens."""
    confidence: float
    """The geometric mean of the probabilities of the new tokens."""
    entropy: float
    """The mean entropy of the distributions that the new tokens were chosen from."""
    margin: float
    """The least lead, in probability, that a new token had over the second choice."""


@dataclass(frozen=True, eq=False)
class TextGenerator:
    """Gives each input of a batch the text that `generate(do_sample=False, num_beams=1)` gives it alone."""

    tokenizer: Any
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of the model's `generate`, such as Whisper's language."""

    def __call__(self, module: Any, inputs: Mapping[str, Any], first_output: Any) -> list[GeneratedText]:
        """Generate from `first_output`, which the module returned for `inputs`. Prompts are padded on the left."""
        try:
            with quiet_logging():
                return self._generate(module, inputs, first_output)
        except Exception as error:
            logits = first_output["logits"]
            raise_if_device_error(error, logits.device, len(logits))
            raise NncovError(
                f"The model fails while it generates: {describe_error(error)}. Lower {option('max_new_tokens')}, or "
                f"measure the inputs alone with {option('task', 'other')}."
            ) from error

    def _generate(self, module: Any, inputs: Mapping[str, Any], first_output: Any) -> list[GeneratedText]:
        steps = _Steps(len(first_output["logits"]), _list_end_tokens(module), first_output["logits"].device)
        if not self.settings and takes_top_logit(module) and _can_continue(module, first_output):
            self._continue_from_cache(module, inputs, first_output, steps)
        else:
            self._call_generate(module, inputs, first_output, steps)
        texts = steps.to_texts(self.tokenizer)
        # In half precision most texts have a near tie, so that running them again would undo the batching.
        if len(texts) > 1 and module.dtype in (torch.float32, torch.float64):
            for row in steps.has_near_tie.nonzero()[:, 0].tolist():
                alone = _take_without_padding(inputs, row, len(texts))
                (texts[row],) = self._generate(module, alone, module(**alone))
        return texts

    def _continue_from_cache(self, module: Any, inputs: Mapping[str, Any], output: Any, steps: "_Steps") -> None:
        """Decode token by token. Unlike `generate`, this takes finished texts out of the batch."""
        cache_key = next(key for key in _CACHE_KEYS if key in output)
        mask = inputs["attention_mask"]
        encoder_states = output.get("encoder_last_hidden_state")
        rows = torch.arange(len(mask), device=steps.device)
        for step in range(1, self.max_new_tokens + 1):
            tokens = steps.add(output["logits"][:, -1], rows)
            going_on = (~steps.finished[rows]).nonzero()[:, 0]
            if step == self.max_new_tokens or not len(going_on):
                return
            cache = output[cache_key]
            if len(going_on) < len(rows):
                cache.batch_select_indices(going_on.cpu())
                rows = rows[going_on]
                tokens = tokens[going_on]
                mask = mask[going_on.to(mask.device)]
                if encoder_states is not None:
                    encoder_states = encoder_states[going_on.to(encoder_states.device)]
            new_ids = tokens[:, None].to(mask.device)
            if encoder_states is not None:
                arguments = {"decoder_input_ids": new_ids, "encoder_outputs": _as_encoder_output(encoder_states)}
            else:
                arguments = {"input_ids": new_ids}
                if "position_ids" in inputs:
                    arguments["position_ids"] = mask.sum(1, keepdim=True)
                mask = nn.functional.pad(mask, (0, 1), value=1)
            output = module(**arguments, **{cache_key: cache}, attention_mask=mask, use_cache=True)

    def _call_generate(self, module: Any, inputs: Mapping[str, Any], first_output: Any, steps: "_Steps") -> None:
        """Leave the decoding to the model's own `generate`, and watch the scores that it chooses from."""
        from transformers import LogitsProcessorList

        def watch(_: Tensor, scores: Tensor) -> Tensor:
            steps.add(scores, torch.arange(len(scores), device=steps.device))
            return scores

        arguments = {key: inputs[key] for key in ("input_ids", "attention_mask") if key in inputs}
        if first_output.get("encoder_last_hidden_state") is not None:
            arguments["encoder_outputs"] = _as_encoder_output(first_output["encoder_last_hidden_state"])
        if module.generation_config.pad_token_id is None and steps.end_tokens.numel():
            arguments["pad_token_id"] = int(steps.end_tokens[0])
        greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": self.max_new_tokens, "use_cache": True}
        module.generate(**arguments | greedy | dict(self.settings), logits_processor=LogitsProcessorList([watch]))


class _Steps:
    """Chooses the top token at each step, and keeps each text's tokens and the sums that its scores are made of."""

    def __init__(self, count: int, end_tokens: list[int], device: torch.device) -> None:
        self.device = device
        self.end_tokens = torch.tensor(end_tokens, dtype=torch.long, device=device)
        self.finished = torch.zeros(count, dtype=torch.bool, device=device)
        self.has_near_tie = torch.zeros_like(self.finished)
        """Whether rounding alone could have changed one of a text's tokens."""
        self._tokens: list[list[int]] = [[] for _ in range(count)]
        self._log_probabilities = torch.zeros(count, dtype=torch.float32, device=device)
        self._entropies = torch.zeros_like(self._log_probabilities)
        self._margins = torch.ones_like(self._log_probabilities)

    def add(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Take one step for those of the texts at `rows` that have not ended, and return their new tokens."""
        logits = logits.to(self.device, torch.float32)
        is_open = ~self.finished[rows]
        if not is_open.all():
            logits = logits[is_open]
            rows = rows[is_open]
        tokens = logits.argmax(1)
        top = logits.topk(2).values
        log_probabilities = logits.log_softmax(1)
        chosen = log_probabilities.gather(1, tokens[:, None])[:, 0]
        lead = top[:, 0] - top[:, 1]
        log_probabilities.clamp_(min=torch.finfo(torch.float32).min)  # A suppressed token would give 0 * inf.
        self._log_probabilities[rows] += chosen
        self._entropies[rows] -= log_probabilities.exp().mul_(log_probabilities).sum(1)
        self._margins[rows] = torch.minimum(self._margins[rows], chosen.exp() - (chosen - lead).exp())
        self.has_near_tie[rows] |= lead <= _BATCH_ROUNDING * top[:, 0].abs().clamp(min=_TYPICAL_LOGIT)
        self.finished[rows] = torch.isin(tokens, self.end_tokens)
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            self._tokens[row].append(token)
        return tokens

    def to_texts(self, tokenizer: Any) -> list[GeneratedText]:
        """Decode each text, without its special tokens and the white space around it."""
        columns = (self.finished, self._log_probabilities, self._entropies, self._margins)
        return [
            GeneratedText(
                text=tokenizer.decode(tokens, skip_special_tokens=True).strip(),
                tokens=len(tokens),
                finished=finished,
                confidence=math.exp(log_probability / len(tokens)),
                entropy=entropy / len(tokens),
                margin=margin,
            )
            for tokens, finished, log_probability, entropy, margin in zip(
                self._tokens, *(column.tolist() for column in columns), strict=True
            )
        ]


def takes_top_logit(module: Any) -> bool:
    """Return whether the model's generation configuration has no rule, such as a penalty, that changes the logits."""
    settings = module.generation_config.to_diff_dict()
    return all(value is None or key in _NEUTRAL_SETTINGS for key, value in settings.items())


def _can_continue(module: Any, output: Any) -> bool:
    """Return whether the model decodes in the usual way, from a cache that holds only keys and values."""
    from transformers import GenerationMixin

    methods = ("generate", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    if any(getattr(type(module), name) is not getattr(GenerationMixin, name) for name in methods):
        return False
    cache = next((output[key] for key in _CACHE_KEYS if key in output), None)
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if not layers or module.main_input_name != "input_ids":
        return False
    return all(type(layer).__name__ in _ATTENTION_CACHE_LAYERS for layer in layers)


def _list_end_tokens(module: Any) -> list[int]:
    end = module.generation_config.eos_token_id
    if end is None:
        return []
    return [end] if isinstance(end, int) else list(end)


def _as_encoder_output(states: Tensor) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=states)


def _take_without_padding(inputs: Mapping[str, Any], row: int, count: int) -> dict[str, Any]:
    """Return the inputs of one row, as they would be in a batch of one."""

    def take_row(leaf: Any) -> Any:
        return leaf[row : row + 1] if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) else leaf

    alone: dict[str, Any] = map_leaves(take_row, dict(inputs))
    if "input_ids" in alone:
        is_real = alone["attention_mask"][0].bool()
        for key in alone.keys() & {"input_ids", "attention_mask", "position_ids"}:
            alone[key] = alone[key][:, is_real]
    return alone
