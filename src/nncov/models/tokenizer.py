"""Encodes texts with a transformers tokenizer, so that a text gets the same outputs in a batch as it does alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nncov.data.records import Records
from nncov.data.tensors import move_tensors, tensors_in
from nncov.models.encoders import Encoder, require_text
from nncov.models.module_state import eval_mode
from nncov.models.placement import module_device

DEFAULT_MAX_LENGTH = 512

# A tokenizer without a limit reports a huge number instead, and XLNet's configuration reports -1.
_NO_LIMIT = 10**7
_POSITION_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
# These models number their positions from the pad token's id plus one, so they take fewer tokens than they have rows.
_OFFSET_POSITION_MODELS = frozenset(
    {"altclip_text_model", "camembert", "clap_text_model", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt"}
    | {"longformer", "luke", "markuplm", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"}
    | {"xmod"}
)
_SAMPLE_TEXT = "a very good film"
_SAMPLE_PADDING = 5


class TokenizerEncoder(Encoder):
    """Encodes texts with a transformers tokenizer, which it never changes.

    If the model generates text with an encoder and a decoder, the decoder gets the second text of each record, or else
    only its start token.
    """

    takes_text = True
    max_length: int

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        text_config = config.get_text_config()
        self.max_length = _find_max_length(tokenizer, text_config)
        self.pad_id = _choose_pad_id(tokenizer, text_config)
        # Positions count from the left in most models. XLNet's are relative, and it classifies its last position.
        self._padding_side = "left" if config.model_type == "xlnet" else "right"
        self._decoder_start_id: int | None = None
        if config.is_encoder_decoder and "ForSequenceClassification" not in "".join(config.architectures or ()):
            start_id = getattr(config, "decoder_start_token_id", None)
            self._decoder_start_id = self.pad_id if start_id is None else start_id

    @property
    def tokenizer(self) -> Any:
        """The tokenizer from transformers."""
        return self._tokenizer

    def __call__(self, records: Records) -> Any:
        require_text(records)
        inputs = self._pad(self._tokenize(*self._encoder_texts(records)))
        if self._decoder_start_id is None or len(records.columns) == 1:
            return self._add_decoder_start(inputs)
        target = self._pad(self._tokenize(text_target=records.column(1)))
        # The target is shifted right, because each text's last token is only ever predicted.
        ids = target["input_ids"].roll(1, dims=1)
        ids[:, 0] = self._decoder_start_id
        return inputs | {"decoder_input_ids": ids, "decoder_attention_mask": target["attention_mask"]}

    def lengths(self, records: Records) -> list[int]:
        return [len(ids) for ids in self._tokenizer(*self._encoder_texts(records), verbose=False)["input_ids"]]

    def check_padding(self, module: nn.Module) -> None:
        """Run a text with and without padding, and turn off `may_pad` if the outputs differ.

        They do in a model that convolves, pools or Fourier-transforms along the text, such as ConvBERT or FNet.
        """
        tokens = self._tokenize([_SAMPLE_TEXT])
        length = len(tokens["input_ids"][0])
        device = module_device(module)
        results = []
        with eval_mode(module, device, seed=0):
            for padding in (0, min(_SAMPLE_PADDING, self.max_length - length)):
                inputs = self._add_decoder_start(self._pad(tokens, padding))
                output = module(**move_tensors(inputs, device), output_hidden_states=True)
                # Padding may change only the last tokens, which the logits need not show.
                hidden_states = [value for key, value in output.items() if key.endswith("hidden_states")]
                results.append([tensors_in(output)[0], *tensors_in(hidden_states)])
        self.may_pad = all(self._agree(alone, padded) for alone, padded in zip(*results, strict=True))

    def _agree(self, alone: Tensor, padded: Tensor) -> bool:
        """Return whether an output for a padded text is, apart from the padding, that for the text alone."""
        if alone.ndim > 2:
            steps = alone.shape[1]
            padded = padded[:, -steps:] if self._padding_side == "left" else padded[:, :steps]
        tolerance = max(1e-4, 16 * torch.finfo(alone.dtype).eps)
        return padded.shape == alone.shape and bool((padded - alone).abs().max() <= tolerance * alone.abs().max())

    def _tokenize(self, *texts: list[str], **named_texts: list[str]) -> dict[str, list[list[int]]]:
        options = {"truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        return dict(self._tokenizer(*texts, **named_texts, **options))

    def _pad(self, tokens: dict[str, list[list[int]]], extra_padding: int = 0) -> dict[str, Tensor]:
        """Pad to the longest text. The tokenizer's own padding would not do, because its token may be another."""
        pad_values = {"input_ids": self.pad_id, "token_type_ids": self._tokenizer.pad_token_type_id}
        sides = (extra_padding, 0) if self._padding_side == "left" else (0, extra_padding)
        padded = {}
        for key, rows in tokens.items():
            value = pad_values.get(key, 0)
            tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
            stacked = pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=self._padding_side)
            padded[key] = nn.functional.pad(stacked, sides, value=value)
        return padded

    def _add_decoder_start(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._decoder_start_id is None:
            return inputs
        ids = torch.full((len(inputs["input_ids"]), 1), self._decoder_start_id)
        return inputs | {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}

    def _encoder_texts(self, records: Records) -> list[list[str]]:
        """Return the columns that go to the encoder: all of them, unless the second is the decoder's."""
        column_count = len(records.columns) if self._decoder_start_id is None else 1
        return [records.column(index) for index in range(column_count)]


def _find_max_length(tokenizer: Any, config: Any) -> int:
    """Return the most tokens that both the tokenizer and the model's position embedding allow."""
    offset = 0
    if config.model_type in _OFFSET_POSITION_MODELS:
        offset = (config.pad_token_id or 0) + 1
    limits = [(getattr(config, name, None) or 0) - offset for name in _POSITION_LIMITS]
    limits.append(tokenizer.model_max_length or 0)
    return int(min((limit for limit in limits if 0 < limit < _NO_LIMIT), default=DEFAULT_MAX_LENGTH))


def _choose_pad_id(tokenizer: Any, config: Any) -> int:
    """Return the id to pad with. A decoder classifies the last token that is not its configuration's pad token."""
    vocabulary = range(getattr(config, "vocab_size", None) or len(tokenizer))
    stated_id = getattr(config, "pad_token_id", None)
    if stated_id is not None and stated_id in vocabulary:
        return int(stated_id)
    # A token that the tokenizer puts at the end of every text would be taken for padding.
    closing_ids = tokenizer("")["input_ids"][-1:]
    special_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id)
    choices = [token for token in (*special_ids, 0, 1) if token is not None and token in vocabulary]
    return int(next(token for token in choices if token not in closing_ids))
