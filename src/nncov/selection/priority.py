"""`rank`: the order in which to label inputs. And `diversity`."""

import math
from typing import Any

import numpy as np

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.base import Criterion
from nncov.criteria.registry import create_criteria, create_criterion
from nncov.data.tabular import SheetSource
from nncov.errors import NncovError, UsageError, format_count, suggest_choice
from nncov.io.files import PathLike
from nncov.models.loader import ModelLike
from nncov.runs.measurement import suite_pass
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import CriteriaLike, choose_criteria
from nncov.runs.run import Run
from nncov.selection.cover import GreedyCover, share_criteria
from nncov.selection.geometric_diversity import GeometricDiversity
from nncov.selection.results import Ranking as Ranking

UNCERTAINTIES = ("gini", "margin", "entropy")
# Only the values are wanted, so the bounds are given and none has to be derived.
SURPRISES = {"dsa": "dsc", "lsa": "lsc:lower=0,upper=1", "mdsa": "mdsc:lower=0,upper=1"}
METHODS = (*UNCERTAINTIES, *SURPRISES, "surprise", "coverage", "random")


def rank(
    model: ModelLike,
    test: Any,
    *,
    by: str = "gini",
    train: Any = None,
    profile: Profile | PathLike | None = None,
    criteria: CriteriaLike | None = None,
    **options: Any,
) -> Ranking:
    """Order inputs so that those likeliest to fail come first. Labels are not needed.

    `by` is gini, margin, entropy, dsa (or surprise), lsa, mdsa, coverage or random. `criteria` are those
    that the coverage order goes by: kmnc if there is a reference, else nc and tknc.
    """
    method = {"surprise": "dsa"}.get(by.lower(), by.lower())
    chosen = _criteria_for(method, criteria, train is not None or profile is not None)
    if not any(criterion.needs_reference for criterion in chosen):
        train = profile = None
    extractor = ActivationExtractor(model, ModelOptions.parse(options))
    cover, spread = GreedyCover(share_criteria(chosen)), GeometricDiversity()
    with suite_pass(extractor, test, train, profile, chosen) as job:
        job.suite.check_order()
        for block in job.blocks:
            if method in UNCERTAINTIES and block.activations.outputs is None:
                raise NncovError(f"--by {method} needs a classifier. For this model, use lsa, mdsa or coverage.")
            job.builder.add(block)
            spread.add(block.activations)
            if method == "coverage":
                cover.add(block)
        run = job.finish()
    if not run.inputs:
        raise NncovError("The data is empty. Give at least one input.")
    rows, scores = _ordered(method, run, cover, extractor.options.seed)
    # The warnings of criteria are about their buckets, which play no part here.
    warnings = [text for text in run.warnings if not text.startswith(tuple(c.label for c in chosen))]
    if undefined := int(np.isnan(scores).sum()):
        warnings.append(
            f"{format_count(undefined, 'input')} without a score, as not finite or unlike any reference, ranked first."
        )
    failed = run.table.failed[rows][run.table.label[rows] >= 0]
    return Ranking(
        method,
        tuple(run.table.index[rows].tolist()),
        tuple(scores[rows].tolist()),
        apfd(failed),
        random_range(len(failed), int(failed.sum())),
        int(failed.sum()),
        spread.value(),
        tuple(warnings),
        run,
        "text" if any(isinstance(source, SheetSource) for source in job.suite.sources) else "file",
    )


def diversity(model: ModelLike, test: Any, **options: Any) -> float | None:
    """The geometric diversity of a suite's traces. Compare it only between suites of one size."""
    return rank(model, test, by="random", **options).diversity


def apfd(failed: np.ndarray) -> float | None:
    """The average percentage of faults detected, for inputs in ranked order."""
    n, ranks = len(failed), np.flatnonzero(failed) + 1
    return 1 - float(ranks.mean()) / n + 1 / (2 * n) if len(ranks) else None


def random_range(n: int, failures: int) -> tuple[float, float] | None:
    if not failures:
        return None
    # The mean of ranks drawn without replacement is close to normal, and cannot pass the best order's.
    half = min(1.96 * math.sqrt((n - failures) * (n + 1) / (12 * failures)), (n - failures) / 2) / n
    return 0.5 - half, 0.5 + half


def _criteria_for(method: str, criteria: CriteriaLike | None, has_reference: bool) -> list[Criterion]:
    if method not in METHODS:
        raise UsageError(f"Cannot rank by '{method}'. {suggest_choice(method, METHODS)}")
    if method == "coverage":
        chosen = create_criteria(criteria if criteria is not None else ["kmnc"] if has_reference else ["nc", "tknc"])
        return choose_criteria(share_criteria(chosen), has_reference)
    if criteria is not None:
        raise UsageError("Criteria matter only to the coverage order. Add --by coverage.")
    if method in SURPRISES and not has_reference:
        raise NncovError(f"Reference data is needed to rank by {method}. Give it with --train, or a --profile.")
    return [create_criterion(SURPRISES[method])] if method in SURPRISES else []


def _ordered(method: str, run: Run, cover: GreedyCover, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the run's table in ranked order, and each row's score."""
    if method == "coverage":
        scores, picks = np.zeros(run.inputs), cover.greedy()
        chosen = np.array([row for row, _ in picks], dtype=np.int64)
        scores[chosen] = [gain for _, gain in picks]
        return np.concatenate([chosen, np.flatnonzero(scores == 0)]), scores
    if method == "random":
        scores = np.random.default_rng(seed).random(run.inputs)
    else:
        scores = run.table.scores.get(method, np.full(run.inputs, np.nan))
    keys = scores if method == "margin" else -scores
    return np.argsort(np.where(np.isnan(keys), -np.inf, keys), kind="stable"), scores
