"""How alike pictures are."""

import torch
import torch.nn.functional as F
from torch import Tensor

SIGMA, WINDOW = 1.5, 11


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """The structural similarity (Wang et al. 2004) of each pair of (inputs, colours, height, width) in [0, 1].

    The Gaussian window has 11 pixels and sigma 1.5. A smaller picture gets the largest odd window that fits.
    """
    size = min(WINDOW, (min(first.shape[2:]) - 1) | 1)
    weights = torch.exp(-((torch.arange(size, dtype=torch.float64) - size // 2) ** 2) / (2 * SIGMA**2))
    weights /= weights.sum()

    def local(values: Tensor) -> Tensor:
        for axis in (2, 3):
            length = values.shape[axis]
            band = torch.stack([F.pad(weights, (at, length - size - at)) for at in range(length - size + 1)])
            values = band @ values if axis == 2 else values @ band.T
        return values

    a, b = first.cpu().double(), second.cpu().double()
    mean_a, mean_b = local(a), local(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = local(a * b) - product, local(a * a + b * b) - squares
    c1, c2 = 0.01**2, 0.03**2
    similarity: Tensor = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean((1, 2, 3))
