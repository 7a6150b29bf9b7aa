"""Loads models from transformers, each with its tokenizer or image processor. Code from the hub is never run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from nncov.data.classes import Classes
from nncov.data.records import Records
from nncov.errors import NncovError, ResultWarning, describe_error, format_list, option
from nncov.io.user_code import import_extra
from nncov.models.encoders import Encoder, require_text
from nncov.models.model import Model
from nncov.models.weights import StateDict

DEFAULT_MAX_LENGTH = 512
# A tokenizer without a limit reports a huge number instead.
_NO_LIMIT = 10**7
_CLASSIFIER_ARCHITECTURE = re.compile("For(Sequence|Image)Classification")


class TokenizerEncoder(Encoder):
    """Encodes texts with a transformers tokenizer.

    The decoder of an encoder-decoder model gets the second text of each record, or else only its start token.
    """

    takes_text = True

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.padding_side = "right"  # Positions count from the left.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
        self.max_length = min((limit for limit in limits if limit and limit < _NO_LIMIT), default=DEFAULT_MAX_LENGTH)
        self._decoder_start_id: int | None = None
        if config.is_encoder_decoder and not _CLASSIFIER_ARCHITECTURE.search("".join(config.architectures or ())):
            start_id = getattr(config, "decoder_start_token_id", None)
            self._decoder_start_id = config.pad_token_id if start_id is None else start_id

    def __call__(self, records: Records) -> Any:
        require_text(records)
        inputs = self._tokenize(*self._encoder_texts(records))
        if self._decoder_start_id is None:
            return inputs
        ids = torch.full((len(records), 1), self._decoder_start_id)
        mask = torch.ones(len(records), 1, dtype=torch.long)
        if len(records.columns) > 1:
            target = self._tokenize(text_target=records.column(1))
            # The target is shifted right, because each text's last token is only ever predicted.
            ids = torch.cat([ids, target["input_ids"][:, :-1]], dim=1)
            mask = target["attention_mask"]
        return inputs | {"decoder_input_ids": ids, "decoder_attention_mask": mask}

    def lengths(self, records: Records) -> list[int]:
        return [len(ids) for ids in self._tokenizer(*self._encoder_texts(records), verbose=False)["input_ids"]]

    def _tokenize(self, *texts: list[str], **named_texts: list[str]) -> dict[str, Any]:
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        return dict(self._tokenizer(*texts, **named_texts, **options, return_tensors="pt"))

    def _encoder_texts(self, records: Records) -> list[list[str]]:
        """Return the columns that go to the encoder: all of them, unless the second is the decoder's."""
        column_count = len(records.columns) if self._decoder_start_id is None else 1
        return [records.column(index) for index in range(column_count)]


def load_hf_model(name: str, weights: StateDict | None) -> Model:
    """Load a model from the hub or from a folder, as the architecture that its configuration names."""
    with _quiet_transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = (config.architectures or [""])[0]
        model_class = getattr(transformers, architecture, None) or transformers.AutoModel
        module, loading_info = model_class.from_pretrained(
            name, weights_only=True, output_loading_info=True, trust_remote_code=False
        )
        if not torch.cuda.is_available():
            module = module.float()  # Half precision is slow on a CPU.
        module.config.use_cache = False
        model = Model(module, f"hf:{name}", task="other")
        if _is_classifier(architecture, config):
            model = replace(model, task="classification", classes=_read_class_names(config, model.name))
        if weights is None and loading_info["missing_keys"]:
            missing = format_list(sorted(loading_info["missing_keys"]), 3)
            message = f"hf:{name} has no stored weights for {missing}, which are random."
            model = replace(model, warnings=(ResultWarning("weights-missing", message),))
        if module.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            return _add_image_preprocessing(model, processor)
        if module.main_input_name == "input_ids":
            return replace(model, encoder=_load_tokenizer(transformers, name, module.config))
        return model


def load_hf_encoder(name: str) -> Encoder:
    """Load only a model's tokenizer, as a model that was exported to ONNX needs."""
    with _quiet_transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _load_tokenizer(transformers, name, config)


def _is_classifier(architecture: str, config: Any) -> bool:
    labels = getattr(config, "id2label", None) or {}
    is_regression = len(labels) <= 1 or getattr(config, "problem_type", None) == "regression"
    return bool(_CLASSIFIER_ARCHITECTURE.search(architecture)) and not is_regression


def _read_class_names(config: Any, model_name: str) -> Classes | None:
    """Return the class names in a configuration, unless they are only the placeholders LABEL_0, LABEL_1 and so on."""
    if all(re.fullmatch(r"LABEL_\d+", text) for text in config.id2label.values()):
        return None
    rows = {int(index): [text.split(",")[0], text] for index, text in config.id2label.items()}
    return Classes.from_rows(rows, model_name)


def _load_tokenizer(transformers: Any, name: str, config: Any) -> TokenizerEncoder:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer may still load, and turn every word into the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NncovError(f"hf:{name} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
    return TokenizerEncoder(tokenizer, config)


def _add_image_preprocessing(model: Model, processor: Any) -> Model:
    """Split an image processor into resizing, which gives 8-bit images, and normalisation."""

    def resize(image: Image.Image) -> Image.Image:
        pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
        values = pixels.float().round().clamp(0, 255).movedim(0, -1).numpy().astype(np.uint8)
        return Image.fromarray(values.squeeze(-1) if values.shape[-1] == 1 else values)

    # The size is fixed if a landscape and a portrait image come out alike.
    mode = "L" if getattr(model.module.config, "num_channels", 3) == 1 else "RGB"
    landscape = resize(Image.new(mode, (64, 48)))
    portrait = resize(Image.new(mode, (48, 64)))
    image_size = (landscape.height, landscape.width) if landscape.size == portrait.size else None

    # nncov divides by 255, whatever the processor's own factor.
    factor = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalises = getattr(processor, "do_normalize", False)
    mean = np.atleast_1d(processor.image_mean if normalises else 0) / factor
    std = np.atleast_1d(processor.image_std if normalises else 1) / factor
    return replace(model, mean=tuple(mean.tolist()), std=tuple(std.tolist()), image_size=image_size, resize=resize)


@contextmanager
def _quiet_transformers(name: str) -> Iterator[Any]:
    """Yield the transformers package with its logging off, and turn its many errors into an `NncovError`."""
    transformers = import_extra("transformers", "text")
    logging = transformers.utils.logging
    previous_level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except NncovError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise NncovError(
                f"hf:{name} needs code of its own, which nncov never runs unasked. If you trust it, load it "
                f"in a factory: {option('model', 'file.py:factory')}."
            ) from error
        raise NncovError(
            f"Could not load hf:{name}: {describe_error(error)}. "
            "Check the name and the network, or give a local folder."
        ) from error
    finally:
        logging.set_verbosity(previous_level)
        if had_progress_bars:
            logging.enable_progress_bar()
