"""A criterion of your own: nncov measure --plugin examples/own_criterion.py -c signs:margin=0.1 ..."""

from collections.abc import Iterator

import torch

import nncov


@nncov.register
class SignCoverage(nncov.ShareCriterion):
    name = "signs"
    title = "Sign coverage"
    means = "Neurons seen clearly positive, and neurons seen clearly negative."
    caveat = "Two inputs can be enough to cover a neuron."
    cells_per_neuron = 2

    def __init__(self, margin: float = 0.0) -> None:
        super().__init__()
        self.margin = margin

    def hits(self, batch: nncov.Activations) -> Iterator[tuple[str, nncov.Hits]]:
        for name, values in batch.layers.items():
            yield name, nncov.Hits.where(torch.stack([values < -self.margin, values > self.margin], dim=2))
