"""Test whether the trait that describes a group of images is its cause, by giving that trait to other images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import from_channels_first, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.mutators.appearance import Blur, Brightness, Contrast, Gamma, Jpeg, Noise, Occlusion
from nncov.data.mutators.base import DRAWS, Mutator
from nncov.data.property_extraction import compute_image_properties
from nncov.diagnosis.descriptions import CauseTest, Description
from nncov.diagnosis.traits import Trait
from nncov.errors import NncovError
from nncov.runs.proportion import Proportion

MIN_INPUTS = 10
MIN_SHARE_MOVED = 0.3

_CALIBRATION_INPUTS = 64
_BISECTION_STEPS = 8
_CHUNK_INPUTS = 32


class _ChannelGain(Mutator):
    """Multiply the channels by up to these factors, as less light or a coloured light does."""

    name = "gain"

    def __init__(self, factors: tuple[float, ...]) -> None:
        self.factors = factors

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images * torch.tensor(self.factors).view(1, -1, 1, 1) ** strength


class _Desaturation(Mutator):
    """Move the channels towards their mean."""

    name = "desaturation"

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.lerp(images.mean(1, keepdim=True), strength)


@dataclass(frozen=True)
class _ImageChange:
    """A change is a mutator with its name in plain words. `sign` fixes the direction of one that can go both ways."""

    words: str
    mutator: Mutator
    sign: int | None = None


def has_mutator(description: Description) -> bool:
    """Tell whether some mutator gives images a trait of this description, so that inputs are worth reading."""
    return any(_list_changes(trait) for trait in description.traits)


def check_cause(
    extractor: ActivationExtractor,
    outsiders: Batch | None,
    description: Description,
    contains: Callable[[Batch], np.ndarray],
    seed: int = 0,
) -> tuple[CauseTest, Batch] | None:
    """Change images from outside a group until they match its description, and see whether they move into it.

    The mutator and its strength are chosen by the images' properties alone, before the model sees any of them.

    Args:
        extractor: The model, inside `extractor.running()`.
        outsiders: Labelled test inputs from outside the group.
        description: The group's description.
        contains: Tells for each input of a batch whether it lies in the group.
        seed: The seed of the noise, and of the places that are covered.

    Returns:
        The outcome, and the changed inputs with their labels. It is None if no mutator fits the description or the
        inputs.
    """
    trait = next((trait for trait in description.traits if _list_changes(trait)), None)
    if trait is None or outsiders is None or outsiders.labels is None or len(outsiders) < MIN_INPUTS:
        return None
    axis = extractor.runner.channel_axis(outsiders)
    if axis is None:
        return None
    originals = to_channels_first(outsiders.inputs.cpu(), axis)
    input_range = InputRange.of(originals, extractor.options.bounds)
    try:
        input_range.check(originals, "The test data")
    except NncovError:  # The images are normalised, so black and white are not known.
        return None

    editor = _ImageEditor(originals, input_range, seed)
    change, strength = editor.imitate(trait, description)
    images = editor.apply(change, strength, len(originals))
    changed = replace(outsiders, inputs=from_channels_first(images, axis).contiguous())
    share_before = Proportion.of(contains(outsiders))
    share_after = Proportion.of(contains(changed))
    outcome = CauseTest(
        mutator=change.mutator.name,
        change=change.words,
        inputs=len(outsiders),
        share_before=share_before,
        share_after=share_after,
        accuracy_before=_measure_accuracy(extractor, outsiders, outsiders.labels),
        accuracy_after=_measure_accuracy(extractor, changed, outsiders.labels),
        is_cause=share_after.successes - share_before.successes >= MIN_SHARE_MOVED * len(outsiders),
    )
    return outcome, changed


def _list_changes(trait: Trait) -> list[_ImageChange]:
    """Return the changes that give images this trait. At full strength, each goes further than a group is likely to."""
    if trait.source != "image":
        return []
    sign = trait.direction
    if trait.name == "brightness":
        words = "brightening" if sign > 0 else "darkening"
        return [
            _ImageChange(words, _ChannelGain((32.0**sign,))),
            _ImageChange(words, Brightness(most=1.0), sign),
            _ImageChange(words, Gamma(most=16.0), -sign),
        ]
    changes = {
        ("contrast", -1): _ImageChange("lowering the contrast", Contrast(most=32.0), -1),
        ("contrast", 1): _ImageChange("raising the contrast", Contrast(most=8.0), 1),
        ("sharpness", -1): _ImageChange("blurring", Blur(sigma=3.0)),
        ("noise", 1): _ImageChange("adding noise", Noise(sd=0.5)),
        ("blockiness", 1): _ImageChange("JPEG compression", Jpeg(quality=5)),
        ("flatness", 1): _ImageChange("covering a square", Occlusion(side=0.9)),
        ("saturation", -1): _ImageChange("removing colour", _Desaturation()),
        ("warmth", -1): _ImageChange("tinting blue", _ChannelGain((0.1, 0.6, 1.5))),
        ("warmth", 1): _ImageChange("tinting orange", _ChannelGain((1.5, 0.6, 0.1))),
        ("greenness", -1): _ImageChange("tinting purple", _ChannelGain((1.5, 0.1, 1.5))),
        ("greenness", 1): _ImageChange("tinting green", _ChannelGain((0.2, 1.5, 0.2))),
    }
    change = changes.get((trait.name, sign))
    return [] if change is None else [change]


class _ImageEditor:
    """This applies changes to some images, which have their channels first and keep the type of the data."""

    def __init__(self, images: Tensor, input_range: InputRange, seed: int) -> None:
        self._images = images
        self._range = input_range
        self._draws = torch.rand(len(images), DRAWS, generator=torch.Generator().manual_seed(seed))

    def imitate(self, trait: Trait, description: Description) -> tuple[_ImageChange, float]:
        """Return the change and the strength that give the images the group's mean of the trait."""
        fitted = [(change, self._fit_strength(change, trait)) for change in _list_changes(trait)]
        # Several mutators darken, and differ in what they do to the contrast.
        contrast = description.image_means.get("contrast", 0.0)
        return min(fitted, key=lambda pair: abs(self._measure(pair[0], pair[1], "contrast") - contrast))

    def apply(self, change: _ImageChange, strength: float, count: int) -> Tensor:
        """Return changed copies of the first `count` images."""
        draws = self._draws[:count].clone()
        if change.sign is not None:
            draws[:, 0] = 0.75 if change.sign > 0 else 0.25
        parts = []
        for images, chunk_draws in zip(
            self._images[:count].split(_CHUNK_INPUTS), draws.split(_CHUNK_INPUTS), strict=True
        ):
            strengths = torch.full((len(images), 1, 1, 1), strength)
            changed = change.mutator.apply(self._to_unit_range(images), strengths, chunk_draws)
            parts.append(self._range.to_valid_input(changed * self._range.span + self._range.low))
        return torch.cat(parts)

    def _fit_strength(self, change: _ImageChange, trait: Trait) -> float:
        """Find by bisection the strength at which the images have the group's mean of the trait."""
        change.mutator.prepare(lambda rows: self._to_unit_range(self._images[rows]), len(self._images))
        weakest = 0.0
        strongest = 1.0
        for _ in range(_BISECTION_STEPS):
            strength = (weakest + strongest) / 2
            if trait.direction * (self._measure(change, strength, trait.name) - trait.group_value) < 0:
                weakest = strength
            else:
                strongest = strength
        return strongest

    def _measure(self, change: _ImageChange, strength: float, name: str) -> float:
        """Return the mean of a property over a sample of changed images."""
        images = self.apply(change, strength, _CALIBRATION_INPUTS)
        properties = compute_image_properties(images, (self._range.low, self._range.high))
        return float(properties.columns[name].mean(dtype=np.float64))

    def _to_unit_range(self, images: Tensor) -> Tensor:
        return ((self._range.to_units(images) - self._range.low) / self._range.span).float().contiguous()


def _measure_accuracy(extractor: ActivationExtractor, batch: Batch, labels: Tensor) -> Proportion:
    parts = [activations.decoded for _, activations in extractor.extract(batch, decode=True)]
    outputs = torch.cat([part.cpu() for part in parts if part is not None])
    failed = extractor.task.failed(extractor.task.predict(outputs), labels)
    return Proportion.of(~failed.numpy())
