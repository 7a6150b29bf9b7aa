"""Gives a transformers audio model its feature extractor, and one that transcribes its tokenizer too."""

from dataclasses import replace
from typing import Any

from nncov.errors import NncovError, ResultWarning
from nncov.models.audio_processor import AudioProcessor
from nncov.models.model import Model


def load_audio_processor(model: Model, transformers: Any, name: str) -> Model:
    """Load what was saved beside the model, on the hub or in the folder `name`."""
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        extractor = None
    tokenizer = None
    if extractor is not None and _transcribes(model.module):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, TypeError, ValueError):
            tokenizer = None
    return add_audio_processor(model, extractor, tokenizer)


def add_audio_processor(model: Model, extractor: Any, tokenizer: Any) -> Model:
    """Return the model with its processor, and with the task of transcription if it has a head for that."""
    if extractor is None:
        message = f"{model.name} has no feature extractor saved with it, so inputs reach it as they are."
        return replace(model, warnings=(*model.warnings, ResultWarning("processor-not-run", message)))
    module: Any = model.module
    start_id = module.config.decoder_start_token_id if _has_decoder(module) else None
    processor = AudioProcessor(extractor, module.main_input_name, decoder_start_id=start_id)
    if not _transcribes(module):
        return replace(model, audio=processor)
    # Without its files, a tokenizer may still load, and know only its special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NncovError(f"{model.name} has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
    # Whisper pads each clip to 30 s, and trial passes on several of those take far more memory than the model does.
    fixed_batch = None if start_id is None else 1
    return replace(model, audio=replace(processor, tokenizer=tokenizer), task="transcription", fixed_batch=fixed_batch)


def _transcribes(module: Any) -> bool:
    return type(module).__name__.endswith("ForCTC") or (module.config.is_encoder_decoder and module.can_generate())


def _has_decoder(module: Any) -> bool:
    """Tell whether a decoder runs. A classifier on Whisper's encoder has the configuration of the whole."""
    has_part = any(name.rpartition(".")[2] == "decoder" for name, _ in module.named_modules())
    return has_part and bool(module.config.is_encoder_decoder)
