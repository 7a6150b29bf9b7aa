"""Turns clips into the inputs of a transformers audio model, through the model's own feature extractor."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.waveforms import resample, unpad_clips
from nncov.errors import NncovError, option

# The filter banks of the Audio Spectrogram Transformer have this many frames a second.
_FRAMES_PER_SECOND = 100


@dataclass(frozen=True, eq=False)
class AudioProcessor:
    """Holds a feature extractor, and the tokenizer of a model that transcribes."""

    extractor: Any
    input_name: str
    tokenizer: Any = None
    decoder_start_id: int | None = None
    """The first token of the decoder, if the model has one. The measured pass gives the decoder only that."""

    @property
    def sampling_rate(self) -> int:
        return int(self.extractor.sampling_rate)

    @cached_property
    def has_fixed_length(self) -> bool:
        """Whether the extractor pads and cuts every clip to one length, as the model was trained with."""
        short, long = (self._extract([self._make_ramp(seconds)])[self.input_name] for seconds in (0.5, 1))
        return short.shape == long.shape

    @cached_property
    def changes_nothing(self) -> bool:
        """Whether the model takes the samples as they are, so that gradients can reach them."""
        ramp = self._make_ramp(1)
        return self.decoder_start_id is None and np.array_equal(self._extract([ramp])[self.input_name][0], ramp)

    @property
    def max_seconds(self) -> float | None:
        """The length to which the extractor cuts clips, if it does."""
        if not self.has_fixed_length:
            return None
        seconds = getattr(self.extractor, "chunk_length", None)
        frames = getattr(self.extractor, "max_length", None)
        return seconds or (frames / _FRAMES_PER_SECOND if frames else None)

    def __call__(self, clips: list[np.ndarray]) -> Tensor | dict[str, Tensor]:
        """Return the module's one input, or its keyword arguments, for clips at the model's rate."""
        longest = max(map(len, clips))
        if not self.has_fixed_length:
            # Only trial passes, whose values are not used, have clips of several lengths.
            clips = [np.pad(clip, (0, longest - len(clip))) for clip in clips]
        elif self.tokenizer is not None and self.max_seconds and longest > self.max_seconds * self.sampling_rate + 1:
            raise NncovError(
                f"A clip lasts {longest / self.sampling_rate:,.1f} s, and the model hears only {self.max_seconds:g} s. "
                "Cut it into shorter clips."
            )
        features = self._extract(clips)
        inputs = {self.input_name: features[self.input_name]}
        mask = features.get("attention_mask")
        if mask is not None and (self.decoder_start_id is not None or not mask.all()):
            inputs["attention_mask"] = mask
        if self.decoder_start_id is not None:
            inputs["decoder_input_ids"] = torch.full((len(clips), 1), self.decoder_start_id)
        return inputs if len(inputs) > 1 else inputs[self.input_name]

    def _extract(self, clips: list[np.ndarray]) -> dict[str, Tensor]:
        # Whisper ignores the mask, which is there to keep the padding out of the neurons' values.
        mask = {"return_attention_mask": True} if hasattr(self.extractor, "chunk_length") else {}
        return dict(self.extractor(clips, sampling_rate=self.sampling_rate, return_tensors="pt", **mask))

    def _make_ramp(self, seconds: float) -> np.ndarray:
        return np.linspace(0, 0.5, round(seconds * self.sampling_rate), dtype=np.float32)


def prepare_clips(padded: Tensor, rate: int, processor: AudioProcessor | None) -> Tensor | dict[str, Tensor]:
    """Return what a model takes for a batch of clips. Without a processor, that is the samples without padding."""
    if padded.dtype == torch.int16:
        padded = padded / 2**15
    elif not padded.is_floating_point():
        raise NncovError(f"Waveforms are floats from -1 to 1, or 16-bit integers, and these are {padded.dtype}.")
    clips = unpad_clips(padded.detach().cpu().float())
    if processor is None or (processor.changes_nothing and rate == processor.sampling_rate):
        lengths = torch.tensor([len(clip) for clip in clips])
        is_real = torch.arange(int(lengths.max())) < lengths[:, None]
        return padded[:, : is_real.shape[1]].where(is_real.to(padded.device), 0)
    if padded.requires_grad:
        raise NncovError(
            "The model's feature extractor passes no gradients to the waveforms. Do its work inside a module of "
            f"your own, and pass that as {option('model')}."
        )
    return processor([resample(clip, rate, processor.sampling_rate) for clip in clips])
