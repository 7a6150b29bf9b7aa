"""Scores how natural the findings look to a model, which is called the judge."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.tasks.base import NO_LABEL, Task

_CHUNK_SIZE = 256


def score_naturalness(
    judge: ActivationExtractor,
    findings: Iterable[Batch],
    seeds: Iterable[Batch],
    seed_rows: Tensor,
    expected: Tensor | None,
) -> dict[str, Any]:
    """Return those of `score`, `seed_score`, `agreement` and `frechet` that the judge's outputs allow.

    Args:
        judge: The model whose logits and features are compared.
        findings: The failing inputs.
        seeds: The seeds of the findings, each one once.
        seed_rows: For each finding, its seed's row in `seeds`.
        expected: For each finding, its expected class. It is None for a task without classes.
    """
    logits, features = _extract_logits_and_features(judge, findings)
    seed_logits, seed_features = _extract_logits_and_features(judge, seeds)
    scores: dict[str, Any] = {}
    if logits is not None and seed_logits is not None:
        scores["score"] = inception_style_score(logits)
        scores["seed_score"] = inception_style_score(seed_logits)
        if expected is not None:
            scores["agreement"] = _label_agreement(judge.task, logits, seed_logits[seed_rows], expected)
    if features is not None and seed_features is not None:
        scores["frechet"] = frechet_distance(features, seed_features[seed_rows])
    return scores


def inception_style_score(logits: Tensor) -> float | None:
    """Return exp of the mean Kullback-Leibler divergence of each input's class probabilities from their mean."""
    probabilities = _finite_rows(logits).softmax(1)
    if not len(probabilities):
        return None
    divergences = (probabilities.xlogy(probabilities) - probabilities.xlogy(probabilities.mean(0))).sum(1)
    return float(divergences.mean().exp())


def frechet_distance(first: Tensor, second: Tensor) -> float | None:
    """Return |m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^(1/2)) for the Gaussians fitted to two sets of rows."""
    first = _finite_rows(first)
    second = _finite_rows(second)
    if len(first) < 2 or len(second) < 2:
        return None
    first_factor = _covariance_factor(first)
    second_factor = _covariance_factor(second)
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    traces = first_factor.square().sum() + second_factor.square().sum()
    # The trace of the root is the sum of the singular values of R1 R2^T, even if a covariance is singular.
    trace_of_root = torch.linalg.svdvals(first_factor @ second_factor.T).sum()
    return max(0.0, float(mean_term + traces - 2 * trace_of_root))


def _covariance_factor(rows: Tensor) -> Tensor:
    """Return a matrix R such that R^T R is the covariance of the rows."""
    factor: Tensor = torch.linalg.qr((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5, mode="r").R
    return factor


def _finite_rows(rows: Tensor) -> Tensor:
    return rows[rows.isfinite().all(1)].double()


def _label_agreement(task: Task, logits: Tensor, seed_logits: Tensor, expected: Tensor) -> float | None:
    """Return the share of findings that the judge gets right, among those whose seed it gets right."""
    seed_is_right = (expected != NO_LABEL) & ~task.failed(task.predict(seed_logits), expected)
    if not seed_is_right.any():
        return None
    finding_is_right = ~task.failed(task.predict(logits), expected)
    return float(finding_is_right[seed_is_right].double().mean())


def _extract_logits_and_features(
    judge: ActivationExtractor, batches: Iterable[Batch]
) -> tuple[Tensor | None, Tensor | None]:
    """Return the judge's logits and the activations of its trace layer. Either is None if the judge lacks it."""
    chunks = (chunk for batch in batches for chunk in batch.split(_CHUNK_SIZE))
    parts = [part for chunk in chunks for part in judge.predict(chunk).activations]
    return _concatenate([part.outputs for part in parts]), _concatenate([part.trace for part in parts])


def _concatenate(parts: list[Tensor | None]) -> Tensor | None:
    present = [part.cpu() for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) else None
