"""Models from transformers, each with its own tokenizer or image processor. Their own code is never run."""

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
from nncov.errors import NncovError, describe_error, format_list
from nncov.io.user_code import import_extra
from nncov.models.encoders import Encoder
from nncov.models.model import Model
from nncov.models.weights import Weights

DEFAULT_LENGTH = 512
_CLASSIFIERS = re.compile("For(Sequence|Image)Classification")
_SAFE = {"trust_remote_code": False}


class Tokens(Encoder):
    """An encoder-decoder gets a second text as its decoder's input, or else just the token that starts it."""

    takes_text = True

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._start = tokenizer, None
        tokenizer.padding_side = "right"  # Positions count from the left.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
        self.max_length = min((limit for limit in limits if limit and limit < 10**7), default=DEFAULT_LENGTH)
        if config.is_encoder_decoder and not _CLASSIFIERS.search("".join(config.architectures or ())):
            start = getattr(config, "decoder_start_token_id", None)
            self._start = config.pad_token_id if start is None else start

    def __call__(self, records: Records) -> Any:
        if not records.is_text:
            raise NncovError("This model takes text. Name its column with --text, and drop --columns.")
        how = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        inputs = dict(self._tokenizer(*self._sources(records), **how, return_attention_mask=True))
        if self._start is not None:
            ids, mask = torch.full((len(records), 1), self._start), torch.ones(len(records), 1, dtype=torch.long)
            if len(records.columns) > 1:
                target = self._tokenizer(text_target=records.column(1), **how, return_attention_mask=True)
                # Shifted right; each text's last token is only ever predicted.
                ids = torch.cat([ids, target["input_ids"][:, :-1]], dim=1)
                mask = target["attention_mask"]
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        return inputs

    def lengths(self, records: Records) -> list[int]:
        return [len(ids) for ids in self._tokenizer(*self._sources(records), verbose=False)["input_ids"]]

    def _sources(self, records: Records) -> list[list[str]]:
        return [records.column(at) for at in range(1 if self._start is not None else len(records.columns))]


def hf_model(name: str, weights: Weights | None) -> Model:
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, **_SAFE)
        architecture = (config.architectures or [""])[0]
        kind = getattr(transformers, architecture, None) or transformers.AutoModel
        module, found = kind.from_pretrained(name, weights_only=True, output_loading_info=True, **_SAFE)
        if not torch.cuda.is_available():
            module = module.float()  # Half precision is slow on a CPU.
        module.config.use_cache = False
        classifies = bool(_CLASSIFIERS.search(architecture))
        names = getattr(config, "id2label", None) or {}
        classifies &= len(names) > 1 and getattr(config, "problem_type", None) != "regression"
        named = classifies and not all(re.fullmatch(r"LABEL_\d+", text) for text in names.values())
        rows = {int(index): [text.split(",")[0], text] for index, text in names.items()}
        missing = sorted(found["missing_keys"]) if weights is None else []
        model = Model(
            module,
            f"hf:{name}",
            classes=Classes.from_rows(rows, f"hf:{name}") if named else None,
            warnings=(f"hf:{name} has no stored weights for {format_list(missing, 3)}, which are random.",)
            * bool(missing),
            task="classification" if classifies else "other",
        )
        if module.main_input_name == "pixel_values":
            return _with_pictures(model, transformers.AutoImageProcessor.from_pretrained(name, **_SAFE))
        if module.main_input_name == "input_ids":
            return replace(model, encoder=_tokens(transformers, name, module.config))
        return model


def hf_encoder(name: str) -> Encoder:
    """Just the tokenizer, as for a model that was exported to ONNX."""
    with _loading(name) as transformers:
        return _tokens(transformers, name, transformers.AutoConfig.from_pretrained(name, **_SAFE))


def _tokens(transformers: Any, name: str, config: Any) -> Tokens:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_SAFE)
    # Without its files, a tokenizer may still load, and turn every word into the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NncovError(f"hf:{name} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
    return Tokens(tokenizer, config)


def _with_pictures(model: Model, processor: Any) -> Model:
    def resize(image: Image.Image) -> Image.Image:
        pixels = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
        values = pixels.float().round().clamp(0, 255).movedim(0, -1).numpy().astype(np.uint8)
        return Image.fromarray(values.squeeze(-1) if values.shape[-1] == 1 else values)

    mode = "L" if getattr(model.module.config, "num_channels", 3) == 1 else "RGB"
    wide, high = (resize(Image.new(mode, size)).size for size in ((64, 48), (48, 64)))
    # nncov divides by 255, whatever the processor's own factor.
    factor = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    means, stds = (tuple((np.atleast_1d(values) / factor).tolist()) for values in (mean, std))
    return replace(model, mean=means, std=stds, image_size=wide[::-1] if wide == high else None, resize=resize)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Quietly, and with its many errors as one."""
    transformers = import_extra("transformers", "text")
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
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
                "in a factory: --model file.py:factory."
            ) from error
        raise NncovError(
            f"Could not load hf:{name}: {describe_error(error)}. Check the name and the network, or give a local folder."
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
