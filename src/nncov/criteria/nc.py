"""Neuron coverage."""

from collections.abc import Iterator

import torch

from nncov.capture.activations import Activations
from nncov.criteria.hits import Hits
from nncov.criteria.registry import register
from nncov.criteria.share import ShareCriterion
from nncov.criteria.statistics import exact_values
from nncov.data.tensors import to_float64
from nncov.errors import UsageError


@register
class NeuronCoverage(ShareCriterion):
    """The share of neurons with v > threshold for some input.

    With `scaled`, v is first replaced by (v - min) / (max - min) over that input's values in the layer.
    """

    name = "nc"
    title = "Neuron coverage"
    means = "Neurons that some input drove above a threshold."
    caveat = "It levels off early, and says nothing of how a neuron is used."
    cells_per_neuron = 1

    def __init__(self, threshold: float = 0.75, scaled: bool = True) -> None:
        super().__init__()
        self.threshold = threshold
        self.scaled = scaled
        if scaled and not 0 <= threshold < 1:
            raise UsageError(f"nc: scaled values lie in [0, 1], so threshold={threshold} needs scaled=false.")

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for name in batch.layers:
            v = exact_values(batch, name)
            if self.scaled:
                low, high = (to_float64(ends(batch.layers[name], 1, keepdim=True)) for ends in (torch.amin, torch.amax))
                v = (v - low).div_(high - low)  # A constant layer gives NaN, which exceeds nothing.
            yield name, Hits.where(v > self.threshold)
