"""Loads models from transformers, each with its tokenizer or processor. Code from the hub is never run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nncov.data.classes import Classes
from nncov.errors import NncovError, ResultWarning, describe_error, format_list, option
from nncov.io.user_code import import_extra
from nncov.models.audio_models import add_audio_processor, load_audio_processor
from nncov.models.detectors import add_detector_processor, is_hub_detector
from nncov.models.encoders import Encoder
from nncov.models.image_processor import add_image_processor
from nncov.models.model import Model
from nncov.models.segmenters import add_segmenter_processor, is_hub_segmenter
from nncov.models.sentence_embedding import add_sentence_pooling
from nncov.models.tokenizer import TokenizerEncoder
from nncov.models.transformers_logging import quiet_logging
from nncov.models.weights import WeightsFile

_CLASSIFIER_ARCHITECTURE = re.compile("For(Sequence|Image|Audio)Classification")
_AUDIO_INPUTS = ("input_values", "input_features")


class DualEncoder(nn.Module):
    """Runs images through the image half of a model such as CLIP, and texts through its text half."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # The parts keep their names, because the model itself is not registered as one.
        vars(self)["_model"] = model
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)

    def forward(self, inputs: Tensor | Mapping[str, Tensor]) -> Any:
        model = vars(self)["_model"]
        if isinstance(inputs, Tensor):
            return model.get_image_features(pixel_values=inputs)
        if "pixel_values" not in inputs:
            return model.get_text_features(**inputs)
        if "input_ids" not in inputs:
            return model.get_image_features(**inputs)
        return model(**inputs)


def load_hf_model(name: str, weights: WeightsFile | None) -> Model:
    """Load a model from the hub or from a folder, as the architecture that its configuration names."""
    with _quiet_transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model_class = getattr(transformers, (config.architectures or [""])[0], None) or transformers.AutoModel
        module, loading_info = model_class.from_pretrained(
            name, weights_only=True, output_loading_info=True, trust_remote_code=False
        )
        # Half precision is slow on a CPU, and every device has to give the same values and fingerprints.
        module = module.float()
        text_config = module.config.get_text_config()
        module.config.use_cache = False
        text_config.use_cache = False
        model = _read_configuration(module, f"hf:{name}")
        # Speech models use this embedding only in training, and are often saved without it.
        missing_keys = [key for key in loading_info["missing_keys"] if not key.endswith("masked_spec_embed")]
        if weights is None and missing_keys:
            missing = format_list(sorted(missing_keys), 3)
            message = f"hf:{name} has no stored weights for {missing}, which are random."
            model = _add_warning(model, ResultWarning("weights-missing", message))

        is_dual = isinstance(model.module, DualEncoder)
        if module.main_input_name == "pixel_values" or is_dual:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            model = _add_image_processor(model, processor, module)
        if module.main_input_name == "input_ids":
            encoder = _load_tokenizer(transformers, name, module.config)
            text_config.pad_token_id = encoder.pad_id
            model = add_sentence_pooling(_add_tokenizer(model, encoder), name)
        if module.main_input_name in _AUDIO_INPUTS:
            model = load_audio_processor(model, transformers, name)
        return model


def load_hf_encoder(name: str) -> Encoder:
    """Load only a model's tokenizer, as a model that was exported to ONNX needs."""
    with _quiet_transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _load_tokenizer(transformers, name, config)


def is_pipeline(value: object) -> bool:
    """Return whether a value is a transformers pipeline, without importing transformers."""
    return any(base.__module__ == "transformers.pipelines.base" for base in type(value).__mro__)


def load_pipeline(pipeline: Any, name: str) -> Model:
    """Take the model and the preprocessing out of a pipeline, which stays as it is."""
    if pipeline.task.startswith("zero-shot"):
        raise NncovError(
            "A zero-shot pipeline gets its classes with each call. Write a module that scores your classes, and pass "
            f"that as {option('model')}."
        )
    module = pipeline.model
    model = _read_configuration(module, name or type(module).__name__)
    with _quiet_transformers(model.name):
        if pipeline.image_processor is not None:
            model = _add_image_processor(model, pipeline.image_processor, module)
        if module.main_input_name in _AUDIO_INPUTS:
            return add_audio_processor(model, pipeline.feature_extractor, pipeline.tokenizer)
        if module.main_input_name != "input_ids" or pipeline.tokenizer is None:
            return model
        model = _add_tokenizer(model, TokenizerEncoder(pipeline.tokenizer, module.config))
    has_pad_token = getattr(module.config.get_text_config(), "pad_token_id", None) is not None
    if not has_pad_token and _CLASSIFIER_ARCHITECTURE.search(type(module).__name__):
        return replace(model, fixed_batch=1)  # Such a classifier refuses larger batches.
    return model


def _read_configuration(module: Any, name: str) -> Model:
    """Return a model with the task and the class names that its configuration states."""
    if (
        hasattr(module, "get_image_features")
        and hasattr(module, "get_text_features")
        and hasattr(module, "logit_scale")
    ):
        return Model(DualEncoder(module), name, task="other")
    if module.main_input_name == "input_ids" and module.can_generate():
        return Model(module, name, task="generation")
    config = module.config
    labels = getattr(config, "id2label", None) or {}
    if type(module).__name__.endswith("ForTokenClassification") and config.num_labels > 1:
        return Model(module, name, task="tokens", classes=_read_class_names(labels, name))
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "multi_label_classification":
        return Model(module, name, task="multilabel", classes=_read_class_names(labels, name))
    if config.num_labels == 1 and type(module).__name__.endswith("ForSequenceClassification"):
        return Model(module, name, task="regression")  # transformers trains such a head on the squared error.
    chooses_one_class = config.num_labels > 1 and problem_type not in ("regression", "multi_label_classification")
    if not chooses_one_class or not _CLASSIFIER_ARCHITECTURE.search(type(module).__name__):
        return Model(module, name, task="other")
    return Model(module, name, task="classification", classes=_read_class_names(labels, name))


def _read_class_names(labels: Mapping[Any, str], model_name: str) -> Classes | None:
    """Return the class names of a configuration, unless they are only the placeholders LABEL_0, LABEL_1 and so on."""
    if all(re.fullmatch(r"LABEL_\d+", text) for text in labels.values()):
        return None
    rows = {int(index): [text.split(",")[0], text] for index, text in labels.items()}
    return Classes.from_rows(rows, model_name)


def _add_image_processor(model: Model, processor: Any, module: Any) -> Model:
    if is_hub_detector(module):
        classes = _read_class_names(module.config.id2label, model.name)
        return add_detector_processor(replace(model, classes=classes), processor)
    if is_hub_segmenter(module):
        classes = _read_class_names(module.config.id2label, model.name)
        return add_segmenter_processor(replace(model, classes=classes), processor, _count_channels(module.config))
    return add_image_processor(model, processor, _count_channels(module.config))


def _count_channels(config: Any) -> int:
    return int(getattr(getattr(config, "vision_config", config), "num_channels", 3))


def _load_tokenizer(transformers: Any, name: str, config: Any) -> TokenizerEncoder:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer may still load, and turn every word into the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NncovError(f"hf:{name} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
    return TokenizerEncoder(tokenizer, config)


def _add_tokenizer(model: Model, encoder: TokenizerEncoder) -> Model:
    module = model.module
    try:
        encoder.check_padding(module.get_submodule("text_model") if isinstance(module, DualEncoder) else module)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        # The sample may be too short for this model. Not padding is always right, and real errors come up again.
        encoder.may_pad = False
    return replace(model, encoder=encoder)


def _add_warning(model: Model, warning: ResultWarning) -> Model:
    return replace(model, warnings=(*model.warnings, warning))


@contextmanager
def _quiet_transformers(name: str) -> Iterator[Any]:
    """Yield the transformers package with its logging off, and turn its many errors into an `NncovError`."""
    transformers = import_extra("transformers", "text")
    try:
        with quiet_logging():
            yield transformers
    except NncovError:
        raise
    except Exception as error:
        # transformers raises a plain ValueError for this, which only the name of its argument tells apart.
        if "trust_remote_code" in str(error):
            raise NncovError(
                f"hf:{name} needs code of its own, which nncov never runs unasked. If you trust it, load it "
                f"in a factory: {option('model', 'file.py:factory')}."
            ) from error
        raise NncovError(
            f"Could not load hf:{name}: {describe_error(error)}. "
            "Check the name and the network, or give a local folder."
        ) from error
