"""Activations made by hand, and criteria run on them."""

import numpy as np
import torch

from nncov import Activations
from nncov.criteria.reference import ReferenceBuilder
from nncov.criteria.registry import create_criterion


def layer(rows, dtype=torch.float32):
    return Activations({"a": torch.tensor(np.asarray(rows), dtype=dtype)})


def traces(rows, classes=None, dtype=torch.float32):
    trace = torch.tensor(np.asarray(rows), dtype=dtype)
    outputs = None if classes is None else torch.eye(8)[torch.tensor(np.asarray(classes))]
    return Activations({"a": trace}, trace, outputs)


def random_batch(seed, inputs, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    layers = {
        name: spread * torch.randn(inputs, m, generator=generator) for name, m in {"a": 5, "b": 9, "c": 3}.items()
    }
    return Activations(layers, layers["b"][:, :4].clone(), layers["c"].clone())


def fitted(spec, reference=None):
    criterion = create_criterion(spec)
    if reference is not None:
        builder = ReferenceBuilder()
        builder.add(reference, torch.arange(len(reference), device="cpu"))
        criterion.fit(builder.finish())
        if criterion.needs_prior:
            prior = criterion.new_prior()
            prior.update(reference)
            criterion.start_from(prior.state())
    return criterion


def result_of(spec, batch, reference=None):
    criterion = fitted(spec, reference)
    criterion.update(batch)
    return criterion.result()
