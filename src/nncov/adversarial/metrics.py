"""Computes the attack metrics that Dong et al. take from DEEPSEC. docs/reference/attacks.md has the formulas."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.gradients import GradientSetup, compute_logits
from nncov.adversarial.norms import project_to_valid, row_norms
from nncov.data.image_ops import apply_kernels, gaussian_kernels, jpeg_round_trip, ssim

_DISTANCE_ORDERS = {"0": 0, "1": 1, "2": 2, "inf": math.inf}
_BLUR_SIGMA = 0.5
_JPEG_QUALITY = 90


class AttackMetrics:
    """This keeps each metric's value for every successful example of one attack."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)

    def update(self, setup: GradientSetup, x: Tensor, adversarial: Tensor, logits: Tensor, goal: AttackGoal) -> None:
        """Add successful examples, with their clean inputs `x` and their own `logits`."""
        metrics = _confidence_metrics(logits, goal.labels)
        for norm, order in _DISTANCE_ORDERS.items():
            distance = row_norms(adversarial - x, order)
            metrics[f"distance{norm}"] = distance
            metrics[f"ald{norm}"] = distance / row_norms(x, order)
        if setup.channel_axis is not None:
            metrics |= _image_metrics(setup, x, adversarial, goal)
        for name, values in metrics.items():
            self._values[name].append(values.cpu().double().numpy())

    def median_l2(self) -> float | None:
        """Return the median L2 distance of the examples, or None if there are none."""
        distances = self._values["distance2"]
        return float(np.median(np.concatenate(distances))) if distances else None

    def means(self) -> dict[str, Any]:
        """Return each metric's mean. It is None without examples, and for an image metric of other inputs."""
        means: dict[str, Any] = {name: self._mean(name) for name in ("acac", "actc", "nte", "ass", "psd", "rgb", "ric")}
        for name in ("ald", "distance"):
            means[name] = {norm: self._mean(f"{name}{norm}") for norm in _DISTANCE_ORDERS}
        return means

    def _mean(self, name: str) -> float | None:
        if not self._values[name]:
            return None
        values = np.concatenate(self._values[name])
        values = values[np.isfinite(values)]  # A distance relative to an input of zeros is undefined.
        return float(values.mean()) if len(values) else None


def _confidence_metrics(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the confidence in the adversarial class and in the true class, and the lead over the second class."""
    probabilities = logits.cpu().double().softmax(1)
    first, second = probabilities.topk(2).values.unbind(1)
    return {"acac": first, "actc": probabilities.gather(1, labels.cpu()[:, None])[:, 0], "nte": first - second}


def _image_metrics(setup: GradientSetup, x: Tensor, adversarial: Tensor, goal: AttackGoal) -> dict[str, Tensor]:
    """Return how visible each change is, and whether the example survives a blur and JPEG compression."""
    input_range = goal.input_range

    def to_unit_range(images: Tensor) -> Tensor:
        return ((images - input_range.low) / input_range.span).cpu()

    def still_succeeds(images: Tensor) -> Tensor:
        inputs = project_to_valid(images.to(x) * input_range.span + input_range.low, x, input_range)
        return goal.is_reached(compute_logits(setup.logits_of, inputs, setup.batch_size))

    before = to_unit_range(x)
    after = to_unit_range(adversarial)
    kernels = gaussian_kernels(torch.full((len(x),), _BLUR_SIGMA), _BLUR_SIGMA)
    return {
        "ass": ssim(before, after),
        "psd": _perturbation_sensitivity(before, after),
        "rgb": still_succeeds(apply_kernels(after.float(), kernels)),
        "ric": still_succeeds(jpeg_round_trip(after, [_JPEG_QUALITY] * len(x), full_chroma=False)),
    }


def _perturbation_sensitivity(before: Tensor, after: Tensor) -> Tensor:
    """Sum the changes, each divided by the standard deviation of its 3x3 patch. A patch ends at the image's edge."""

    def patch_mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, kernel_size=3, stride=1, padding=1, count_include_pad=False)

    clean = before.double()
    variance = patch_mean(clean * clean) - patch_mean(clean) ** 2
    deviation = variance.clamp(min=1 / 255**2).sqrt()
    return ((after - clean).abs() / deviation).sum((1, 2, 3))
