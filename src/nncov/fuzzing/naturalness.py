"""How natural the findings look to a named model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch

MAX_SAMPLES = 5000


@dataclass(frozen=True, eq=False)
class View:
    """What a model makes of some inputs."""

    logits: Tensor | None
    features: Tensor | None


def view_of(judge: ActivationExtractor, batch: Batch) -> View:
    parts = [part for chunk in batch.split(256) for part in judge.predict(chunk).activations]

    def joined(values: list[Tensor | None]) -> Tensor | None:
        there = [value.cpu() for value in values if value is not None]
        return torch.cat(there) if len(there) == len(values) else None

    return View(joined([part.outputs for part in parts]), joined([part.trace for part in parts]))


def naturalness(
    judge: ActivationExtractor, findings: Batch, seeds: Batch, seed_of: Tensor, expected: Tensor
) -> dict[str, Any]:
    """`seed_of` is each finding's row in `seeds`, and `expected` its right class."""
    new, old = view_of(judge, findings), view_of(judge, seeds)
    scores: dict[str, Any] = {}
    if new.logits is not None and old.logits is not None:
        scores |= {"score": inception_style_score(new.logits), "seed_score": inception_style_score(old.logits)}
        known = old.logits.argmax(1)[seed_of] == expected
        if known.any():
            scores["agreement"] = float((new.logits.argmax(1) == expected)[known].double().mean())
    if new.features is not None and old.features is not None:
        scores["frechet"] = frechet_distance(new.features, old.features[seed_of])
    return scores


def inception_style_score(logits: Tensor) -> float | None:
    """exp of the mean divergence of each input's class probabilities from their mean."""
    p = logits[logits.isfinite().all(1)].double().softmax(1)
    return float((p.xlogy(p) - p.xlogy(p.mean(0))).sum(1).mean().exp()) if len(p) else None


def frechet_distance(first: Tensor, second: Tensor) -> float | None:
    """|m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^(1/2)) for the Gaussians fitted to two sets of rows."""
    sets = [rows[rows.isfinite().all(1)].double() for rows in (first, second)]
    if min(map(len, sets)) < 2:
        return None
    # With C = R^T R, the trace of the root is the sum of the singular values of R1 R2^T, also for a singular C.
    a, b = (torch.linalg.qr((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5, mode="r")[1] for rows in sets)
    shift = (sets[0].mean(0) - sets[1].mean(0)).square().sum()
    return max(0.0, float(shift + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()))
