"""Encodes prompts and chats for a model that generates: its chat template, the side to pad, and what to cut."""

import inspect
from typing import Any

from torch import Tensor, nn

from nncov.data.chats import Chat, full_text
from nncov.data.records import Records
from nncov.errors import NncovError, UsageError, describe_error, option
from nncov.models.encoders import require_text
from nncov.models.text_generator import DEFAULT_MAX_NEW_TOKENS, takes_top_logit
from nncov.models.tokenizer import TokenizerEncoder


class PromptEncoder(TokenizerEncoder):
    """Gives a model the inputs of the first step of generation, so that decoding can go on from that pass.

    A model without an encoder continues its prompt. So the prompt is padded on the left, one that is too long loses
    its start, and room is left for the new tokens.
    """

    def __init__(self, tokenizer: Any, module: Any, max_new_tokens: int | None, chat_template: str | None) -> None:
        super().__init__(tokenizer, module.config)
        self.chat_template = chat_template
        """The Jinja text that turns messages into the prompt, or None if prompts reach the model as they are."""
        self.max_new_tokens = max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, self.max_length // 2)
        self.continues_prompt = not module.config.is_encoder_decoder
        parameters = inspect.signature(module.forward).parameters
        self._takes_positions = self.continues_prompt and "position_ids" in parameters
        self._fixed_arguments: dict[str, Any] = {"use_cache": True}
        if self.continues_prompt and "logits_to_keep" in parameters:
            self._fixed_arguments["logits_to_keep"] = 1
        if self.continues_prompt:
            self._padding_side = "left"
            if self.max_new_tokens >= self.max_length:
                raise UsageError(
                    f"The model takes {self.max_length:,} tokens in all, so {option('max_new_tokens', max_new_tokens)} "
                    "leaves no room for a prompt. Lower it."
                )
            self.max_length -= self.max_new_tokens
        elif module.generation_config.decoder_start_token_id is not None:
            self._decoder_start_id = module.generation_config.decoder_start_token_id

    def __call__(self, records: Records) -> Any:
        require_text(records)
        rows = self._tokenize_prompts(records, truncate=True)
        if not all(rows):
            empty = records.descriptions()[rows.index([])]
            raise NncovError(f"The prompt {empty!r} has no tokens, so there is nothing to continue. Remove it.")
        return self._add_decoder_start(
            self._pad({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
        )

    def lengths(self, records: Records) -> list[int]:
        return list(map(len, self._tokenize_prompts(records, truncate=False)))

    def check_padding(self, module: Any) -> None:
        """Turn off `may_pad` if padding changes the logits, or if a repetition penalty or the like would count it."""
        if any(isinstance(child, nn.Conv1d) for child in module.modules()):
            # Mamba's cache extends a short prompt for its convolution, which padding would change.
            self.may_pad = False
        elif takes_top_logit(module) or (not self.continues_prompt and not _has_rule_on_prompt(module)):
            super().check_padding(module)
        else:
            self.may_pad = False

    def _tokenize(self, *texts: list[str], **named_texts: list[str]) -> dict[str, list[list[int]]]:
        tokens = super()._tokenize(*texts, **named_texts)
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}

    def _add_decoder_start(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Add all that `generate` adds to a padded prompt."""
        if self._takes_positions:
            inputs = inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}
        return super()._add_decoder_start(inputs) | self._fixed_arguments

    def _tokenize_prompts(self, records: Records, truncate: bool) -> list[list[int]]:
        if not records.rows:
            return []
        texts = [self._render(text) for text in records.column(0)]
        # A template writes the special tokens itself.
        settings = {"add_special_tokens": self.chat_template is None, "verbose": False}
        if truncate and not self.continues_prompt:
            settings |= {"truncation": True, "max_length": self.max_length}  # type: ignore[dict-item]
        rows: list[list[int]] = self._tokenizer(texts, **settings)["input_ids"]
        return [self._drop_start(row) for row in rows] if truncate else rows

    def _drop_start(self, ids: list[int]) -> list[int]:
        """Cut a prompt that is too long from the left, but keep the token with which every text begins."""
        if len(ids) <= self.max_length:
            return ids
        kept = int(ids[0] == self._tokenizer.bos_token_id)
        return ids[:kept] + ids[len(ids) - self.max_length + kept :]

    def _render(self, text: str) -> str:
        if self.chat_template is None:
            return full_text(text)
        messages = text.messages if isinstance(text, Chat) else [{"role": "user", "content": text}]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=self.chat_template, add_generation_prompt=True, tokenize=False
                )
            )
        except Exception as error:
            raise NncovError(
                f"The chat template fails on the prompt {text[:60]!r}: {describe_error(error)}. "
                f"Change its messages, or give another {option('chat_template')}."
            ) from error


def _has_rule_on_prompt(module: Any) -> bool:
    """Return whether an encoder-decoder's generation configuration has a rule that reads the encoder's tokens."""
    return any(key.startswith("encoder_") for key in module.generation_config.to_diff_dict())
