"""Models and oracles on which the prediction margin says little or nothing about the next failure."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nncov
from benchmarks import adult_models, material

SEEDS = 500
REFERENCE_INPUTS = 2000
FAULTS = 16
# Each planted fault fires on this share of random mutants, so an unguided search of 10,000 finds about two in three.
FAULT_RATE = 1e-4
CALIBRATION_MUTANTS = 100_000
QUANTISATION_BITS = 4


@dataclass(frozen=True)
class GuidanceCase:
    """Holds the arguments of `nncov.fuzz`, and a way to tell the planted faults apart if there are any."""

    model: Any
    seeds: Any
    reference: Any
    options: dict[str, Any] = field(default_factory=dict)
    has_margins: bool = True
    fired_faults: Callable[[Tensor], Tensor] | None = None
    """It maps images to whether each fault fires, as (images, faults)."""


def _digits(first_seed: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    x, y = material.mnist("t10k")
    rows = slice(first_seed, first_seed + SEEDS)
    return (x[rows], y[rows]), material.mnist("train")[0][:REFERENCE_INPUTS]


def _to_inputs(images: Any) -> Tensor:
    return torch.as_tensor(images)[:, None] / 255


def _set_thresholds(measure: Callable[[Tensor], Tensor], seeds: tuple[np.ndarray, np.ndarray]) -> Tensor:
    """Return, for each measured value, the level that no seed and only FAULT_RATE of random mutants pass."""
    values = []

    def record(inputs: Tensor, outputs: Tensor, seed_outputs: Tensor) -> Tensor:
        values.append(measure(_to_inputs(inputs)))
        return torch.zeros(len(inputs), dtype=torch.bool)

    with torch.no_grad():
        constant = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 2))
        nncov.fuzz(constant, seeds[0], oracles=record, guide="none", budget=CALIBRATION_MUTANTS, seed=1000)
        highest = torch.cat(values).topk(round(FAULT_RATE * CALIBRATION_MUTANTS), dim=0).values[-1]
        return highest.maximum(1.001 * measure(_to_inputs(seeds[0])).amax(0))


def _image_properties(x: Tensor) -> Tensor:
    """Measure background, contrast, sharpness, position, extent and slant."""
    x = x[:, 0]
    background = x[:, :2].mean((1, 2))
    ink = (x - background[:, None, None]).clamp(min=0)
    ink = ink / ink.sum((1, 2), keepdim=True).clamp(min=1e-6)
    across = torch.linspace(-1, 1, 28)
    down = across[:, None]
    moments = [(ink * weight).sum((1, 2)) for weight in (across, down, across**2 + down**2, across * down)]
    return torch.stack([background, x.std((1, 2)), x.diff().abs().mean((1, 2)), *moments], 1)


class PlantedFaults(nn.Module):
    """Adds detectors to a classifier. Each turns the prediction into the next class when it passes its threshold.

    A detector is a neuron on a mix of image properties. Coverage sees it rise, and the logits show nothing of that.
    """

    def __init__(self, classifier: nn.Module, seeds: tuple[np.ndarray, np.ndarray]) -> None:
        super().__init__()
        self.detectors = nn.Linear(7, FAULTS)
        self.classifier = classifier
        generator = torch.Generator().manual_seed(0)
        properties = _image_properties(_to_inputs(seeds[0]))
        # The seeds all have a black background, so it is scaled by how far mutants can raise it.
        weights = torch.randn(FAULTS, 7, generator=generator) / properties.std(0).clamp(min=0.02)
        self.detectors.weight.data = weights
        self.detectors.bias.data = -weights @ properties.mean(0)
        self.register_buffer("thresholds", _set_thresholds(self._detect, seeds))

    def _detect(self, x: Tensor) -> Tensor:
        return self.detectors(_image_properties(x))

    def fired(self, x: Tensor) -> Tensor:
        return self._detect(x) > self.thresholds

    def forward(self, x: Tensor) -> Tensor:
        is_fired = self.fired(x).any(1, keepdim=True)
        logits = self.classifier(x)
        return torch.where(is_fired, logits.roll(1, 1), logits)


class NarrowWindows(PlantedFaults):
    """Fires where two detectors are each in a narrow window, so that no extreme value leads a search there."""

    def _detect(self, x: Tensor) -> Tensor:
        values = super()._detect(x)
        centres = torch.linspace(-4, 4, FAULTS)
        return 1 / (1e-3 + (values - centres).abs() + (values.roll(1, 1) - centres.flip(0)).abs())


class Overflowing(nn.Module):
    """Makes some neurons of LeNet's first hidden layer overflow to infinity, as they would in a narrow number type."""

    def __init__(self, lenet: nn.Module, seeds: tuple[np.ndarray, np.ndarray]) -> None:
        super().__init__()
        self.lenet = lenet
        with torch.no_grad():
            self.neurons = self._first_hidden(_to_inputs(seeds[0])).std(0).topk(FAULTS).indices
        self.register_buffer("limits", _set_thresholds(lambda x: self._first_hidden(x)[:, self.neurons], seeds))

    def _first_hidden(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.lenet.conv1(F.pad(x, (2, 2, 2, 2)))), 2)
        return self.lenet.hidden[0](F.max_pool2d(F.relu(self.lenet.conv2(x)), 2).flatten(1))

    def fired(self, x: Tensor) -> Tensor:
        return self._first_hidden(x)[:, self.neurons] > self.limits

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu(self._first_hidden(x))
        values = hidden[:, self.neurons]
        hidden = hidden.index_copy(1, self.neurons, values.masked_fill(values > self.limits, torch.inf))
        return self.lenet.linear(F.relu(self.lenet.hidden[1](hidden)))


def _planted(kind: type[nn.Module], first_seed: int, **options: Any) -> GuidanceCase:
    seeds, reference = _digits(first_seed)
    model = kind(material.lenet5().module, seeds).eval()
    return GuidanceCase(
        model, seeds, reference, options, "oracles" not in options, lambda x: model.fired(_to_inputs(x))
    )


def extreme_conditions(first_seed: int) -> GuidanceCase:
    return _planted(PlantedFaults, first_seed)


def narrow_windows(first_seed: int) -> GuidanceCase:
    return _planted(NarrowWindows, first_seed)


def overflow(first_seed: int) -> GuidanceCase:
    return _planted(Overflowing, first_seed, oracles="finite")


def quantised_copy(first_seed: int) -> GuidanceCase:
    """The copy has each layer's weights rounded to QUANTISATION_BITS, and the oracle is `against`."""
    lenet = material.lenet5().module
    quantised = copy.deepcopy(lenet)
    for weights in quantised.parameters():
        step = weights.data.abs().max() / (2 ** (QUANTISATION_BITS - 1) - 1)
        weights.data = (weights.data / step).round() * step
    return GuidanceCase(lenet, *_digits(first_seed), {"against": quantised})


def regressor(first_seed: int) -> GuidanceCase:
    """The predicted age may move by 0.5 years, which is the oracle `tolerance`."""
    train, test = (table.drop(columns="age") for table in adult_models.age_tables())
    seeds = test[first_seed : first_seed + SEEDS]
    return GuidanceCase(adult_models.age_regressor(), seeds, train[:REFERENCE_INPUTS], {"tolerance": 0.5})


def embedding(first_seed: int) -> GuidanceCase:
    """LeNet without its last layer gives embeddings, and a user's oracle limits the angle by which they turn."""

    def turned(inputs: Tensor, outputs: Tensor, seed_outputs: Tensor) -> Tensor:
        return F.cosine_similarity(outputs, seed_outputs) < 0.8

    lenet = material.lenet5().module
    lenet.linear = nn.Identity()
    (images, _), reference = _digits(first_seed)
    return GuidanceCase(lenet, images, reference, {"task": "other", "oracles": turned}, has_margins=False)
