"""How unsure the model's softmax is."""

import torch
from torch import Tensor

from nncov.data.tensors import to_float64


def uncertainty(logits: Tensor) -> dict[str, Tensor]:
    p = to_float64(logits).softmax(1)
    first, second = p.topk(2).values.unbind(1)
    return {
        "confidence": first,
        "gini": 1 - p.square().sum(1),
        "margin": first - second,
        "entropy": torch.special.entr(p).sum(1),
    }
