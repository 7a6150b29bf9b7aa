"""Shows how to write a criterion of your own.

Use it with: nncov measure --plugin examples/own_criterion.py -c signs:margin=0.1 ...
"""

from collections.abc import Iterator

import torch

import nncov


@nncov.register
class SignCoverage(nncov.ShareCriterion):
    """The share of the signs of all neurons that some input produced.

    Args:
        margin: How far from 0 a value must be for its sign to count.
    """

    name = "signs"
    title = "Sign coverage"
    means = "Neurons seen clearly positive, and neurons seen clearly negative."
    caveat = "Two inputs can be enough to cover a neuron."
    cells_per_neuron = 2  # One cell is for the negative sign, and one for the positive.

    def __init__(self, margin: float = 0.0) -> None:
        super().__init__()
        self.margin = margin

    def hits(self, batch: nncov.Activations) -> Iterator[tuple[str, nncov.Hits]]:
        for name, values in batch.layers.items():
            negative = values < -self.margin
            positive = values > self.margin
            yield name, nncov.Hits.where(torch.stack([negative, positive], dim=2))
