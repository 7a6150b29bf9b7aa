"""The attack metrics that Dong et al. take from DEEPSEC. docs/attacks.md has the formulas."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal, project_to_valid
from nncov.adversarial.classifier import Classifier
from nncov.adversarial.norms import lengths
from nncov.data.image_ops import apply_kernels, gaussian_kernels, jpeg_round_trip, ssim

ORDERS = {"0": 0, "1": 1, "2": 2, "inf": math.inf}
BLUR_SIGMA, JPEG_QUALITY = 0.5, 90


class Metrics:
    """Keeps a few numbers for each successful example."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, model: Classifier, x: Tensor, changed: Tensor, logits: Tensor, goal: AttackGoal) -> None:
        p = logits.cpu().double().softmax(1)
        top = p.topk(2).values
        found = {"acac": top[:, 0], "actc": p.gather(1, goal.labels.cpu()[:, None])[:, 0], "nte": top[:, 0] - top[:, 1]}
        for name, order in ORDERS.items():
            found[f"distance{name}"] = lengths(changed - x, order)
            found[f"ald{name}"] = found[f"distance{name}"] / lengths(x, order)
        if model.colour_axis is not None:
            scale = goal.scale
            before, after = (((values - scale.low) / scale.span).cpu() for values in (x, changed))
            found["ass"], found["psd"] = ssim(before, after), _sensitivity(before, after)
            blurred = apply_kernels(after.float(), gaussian_kernels(torch.full((len(x),), BLUR_SIGMA), BLUR_SIGMA))
            for name, spoilt in {
                "rgb": blurred,
                "ric": jpeg_round_trip(after, [JPEG_QUALITY] * len(x), full_colour=False),
            }.items():
                found[name] = goal.reached(
                    model.logits(project_to_valid(spoilt.to(x) * scale.span + scale.low, x, scale))
                )
        for name, values in found.items():
            self._values[name].append(values.cpu().double().numpy())

    def median(self, name: str) -> float | None:
        return float(np.median(np.concatenate(self._values[name]))) if self._values[name] else None

    def means(self) -> dict[str, Any]:
        """None where there is no example, or the inputs are not pictures."""
        grouped = {kind: {name: self._mean(kind + name) for name in ORDERS} for kind in ("ald", "distance")}
        return {name: self._mean(name) for name in ("acac", "actc", "nte", "ass", "psd", "rgb", "ric")} | grouped

    def _mean(self, name: str) -> float | None:
        values = np.concatenate([[], *self._values[name]])
        values = values[np.isfinite(values)]  # A distance relative to an input of zeros is undefined.
        return float(values.mean()) if len(values) else None


def _sensitivity(before: Tensor, after: Tensor) -> Tensor:
    """Changes weigh more where the picture is flat. A patch ends at the picture's edge."""
    x = before.double()
    mean, square = (F.avg_pool2d(values, 3, 1, 1, count_include_pad=False) for values in (x, x * x))
    spread = (square - mean**2).clamp(min=1 / 255**2).sqrt()
    return ((after - x).abs() / spread).sum((1, 2, 3))
