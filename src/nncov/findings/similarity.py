"""How alike pictures are."""

import torch.nn.functional as F
from torch import Tensor

WINDOW = 7


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """The structural similarity (Wang et al. 2004) of each pair of (inputs, colours, height, width) in [0, 1].

    As scikit-image's default: flat windows of 7 pixels, and sample variances. A smaller picture gets the largest
    odd window that fits.
    """
    size = min(WINDOW, (min(first.shape[2:]) - 1) | 1)
    unbiased = size**2 / max(1, size**2 - 1)

    def local(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, (size, 1), 1), (1, size), 1)

    a, b = first.cpu().double(), second.cpu().double()
    mean_a, mean_b = local(a), local(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = unbiased * (local(a * b) - product), unbiased * (local(a * a + b * b) - squares)
    c1, c2 = 0.01**2, 0.03**2
    similarity: Tensor = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean((1, 2, 3))
