"""Finds a segmenter's scores in what it returns, and turns them into a class for each pixel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.tensors import tensors_in
from nncov.models.outputs import SCORE_KEYS

Size = tuple[int, int]

# Scores are enlarged a few classes at a time beyond this number of values, since 150 classes at 2048x1024 fill 1.2 GB.
MAX_ENLARGED_VALUES = 2**25


def find_score_maps(output: Any, inputs: int) -> Tensor | None:
    """Return the first tensor with a map for each input. Auxiliary heads and feature maps come after it."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in SCORE_KEYS if key in output), output)
    elif hasattr(output, "logits"):
        output = output.logits
    return next((x for x in tensors_in(output) if x.ndim in (3, 4) and len(x) == inputs), None)


def classify_pixels(scores: Tensor, size: Size) -> np.ndarray:
    """Return the top class of each pixel at this height and width.

    (classes, height, width) scores are resized bilinearly first, as torchvision and transformers do. A (height,
    width) tensor holds classes already.
    """
    if scores.ndim == 2:
        return resample_mask(scores.cpu().numpy(), size)
    if tuple(scores.shape[1:]) == size:
        return scores.max(0).indices.cpu().numpy()
    step = max(1, MAX_ENLARGED_VALUES // (size[0] * size[1]))
    best, classes = _enlarge(scores[:step], size).max(0)
    for first in range(step, len(scores), step):
        values, indices = _enlarge(scores[first : first + step], size).max(0)
        classes = torch.where(values > best, indices + first, classes)
        best = torch.maximum(best, values)
    return classes.cpu().numpy()


def resample_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Resize a mask by taking the pixel under the centre of each new one."""
    if mask.shape == size:
        return mask
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(mask.shape, size, strict=True)
    )
    return np.asarray(mask[rows][:, columns])


def _enlarge(scores: Tensor, size: Size) -> Tensor:
    # The fast kernel needs true channels-last strides, which `scores[None]` lacks on its new axis.
    batch = scores.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
    enlarged: Tensor = F.interpolate(batch, size, mode="bilinear", align_corners=False)[0]
    return enlarged
