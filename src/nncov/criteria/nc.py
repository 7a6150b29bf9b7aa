"""Neuron coverage, the criterion of DeepXplore."""

from collections.abc import Iterator

import torch

from nncov.capture.activations import Activations
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.statistics import float64_values
from nncov.criteria.registry import register
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_float64
from nncov.errors import UsageError


@register
class NeuronCoverage(ShareCriterion):
    """Neuron coverage (`nc`) is the share of neurons that some input drove above a threshold.

    It is from Pei et al., "DeepXplore: Automated Whitebox Testing of Deep Learning Systems", SOSP 2017.

        nc = (neurons whose value v exceeds the threshold for some input) / (all neurons)

    Args:
        threshold: The value that a neuron must exceed.
        scaled: Whether v is first replaced by (v - min) / (max - min), where min and max are taken over the layer's
            neurons for the same input. A constant layer then covers nothing.

    Example:
        >>> criterion = NeuronCoverage(threshold=0.6)
        >>> criterion.update(Activations({"fc": torch.tensor([[2.0, 5.0, 6.0, 4.0]])}))  # Scaled: 0, 0.75, 1, 0.5.
        >>> criterion.value()
        0.5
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
            values = float64_values(batch, name)
            if self.scaled:
                low = to_float64(torch.amin(batch.layers[name], dim=1, keepdim=True))
                high = to_float64(torch.amax(batch.layers[name], dim=1, keepdim=True))
                values = (values - low).div_(high - low)  # A constant layer gives NaN, which exceeds nothing.
            yield name, Hits.where(values > self.threshold)
