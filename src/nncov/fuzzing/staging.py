"""Checks the seeds, sets aside those that fail as they are, and builds the searches."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.base import Criterion
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.reference import ReferenceBuilder
from nncov.data.suite import Suite
from nncov.errors import CannotFit, NncovError, format_count
from nncov.findings.models import low_accuracy_advice
from nncov.findings.oracles import PASSED, Oracle, OracleInput, apply_oracles, check_oracles
from nncov.fuzzing.arena import Arena
from nncov.fuzzing.corpus import Corpus, EvenCorpus, PaperCorpus
from nncov.fuzzing.margins import MarginCorpus, nearest_aims
from nncov.fuzzing.outfitting import Outfit
from nncov.fuzzing.search import Search
from nncov.fuzzing.seeds import Seeds
from nncov.fuzzing.strategy import Strategy
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import fit_criteria

MAX_OUTPUT_VALUES = 2**28


@dataclass(frozen=True, eq=False)
class Stage:
    arena: Arena
    strategy: Strategy
    set_aside: int
    evaluations: int
    warnings: list[str]
    _fit: "_Fitting"
    _start: dict[str, Any]
    """The criterion's state after the seeds."""
    _aims: tuple[np.ndarray, np.ndarray]

    def search(self, control: bool = False) -> Search:
        strategy, seeds = self.strategy, len(self.arena.seeds)
        criterion = self._fit(strategy.criterion.fresh())
        criterion.load_state(copy.deepcopy(self._start))
        corpus: Corpus = PaperCorpus(seeds) if strategy.preset == "nlc-paper" else EvenCorpus(seeds)
        if strategy.margin and not control and self._aims[1].size:
            corpus = MarginCorpus(*self._aims)
        values = "random" if control else strategy.values
        return Search(self.arena, corpus, criterion, values, self.arena.extractor.options.seed)


class _Fitting:
    """Fits criteria on the profile, or on the seeds if there is none."""

    def __init__(self, extractor: ActivationExtractor, profile: Profile | None) -> None:
        self.extractor, self.profile = extractor, profile
        self.builder = ReferenceBuilder(self.extractor.options.seed)

    def __call__(self, criterion: Criterion) -> Criterion:
        if self.profile is not None:
            fit_criteria(self.extractor, self.profile, [criterion], strict=True)
        elif criterion.needs_reference:
            try:
                criterion.fit(self.builder.finish(str(self.extractor.trace), self.extractor.tolerance))
            except CannotFit as error:
                raise CannotFit(f"Cannot fit {criterion.label} on the seeds: {error}. Give --train.") from None
        return criterion


def with_start(strategy: Strategy, has_reference: bool) -> Strategy:
    """NLC starts from the reference's state where there is one, and from the seeds' in any case."""
    criterion = strategy.criterion
    if isinstance(criterion, NeuralCoverage):
        criterion = NeuralCoverage(**{**criterion.params, "prior": has_reference})
    elif criterion.needs_prior and not has_reference:
        raise NncovError(f"Reference data is needed for {criterion.label}. Give it with --train, or a --profile.")
    return replace(strategy, criterion=criterion)


def set_stage(
    extractor: ActivationExtractor,
    oracles: Sequence[Oracle],
    strategy: Strategy,
    outfit: Outfit,
    suite: Suite,
    given: Seeds,
    profile: Profile | None,
) -> Stage:
    outfit.workshop(given, given)  # So that a wrong name fails before any work.
    fit = _Fitting(extractor, profile)
    learning = profile is None and strategy.criterion.needs_reference
    expected, outputs, usable = _check(extractor, oracles, suite, given, fit.builder if learning else None)
    rows = usable.nonzero()[:, 0].tolist()
    seeds = given.take(rows)
    arena = Arena(extractor, oracles, outfit.workshop(given, seeds), expected[usable], outputs[usable])
    criterion, aims, done = fit(strategy.criterion.fresh()), [], 0
    for chunk in seeds.chunks():
        judged = arena.judge(seeds.values[done : done + len(chunk)], range(done, done + len(chunk)))
        for part in judged.answers.activations:
            criterion.update(part)
        aims.append(nearest_aims(judged.gaps))
        extractor.report_progress("Coverage", done := done + len(chunk), len(seeds))
    warnings = list(profile.warnings if profile else ())
    if len(seeds) < len(given) / 2:
        warnings.append(
            f"Only {len(seeds):,} of the {format_count(len(given), 'seed')} pass unchanged. {low_accuracy_advice()}"
        )
    nearest, gaps = (np.concatenate(column) for column in zip(*aims, strict=True))
    evaluations, set_aside = len(given) + len(seeds), len(given) - len(seeds)
    return Stage(arena, strategy, set_aside, evaluations, warnings, fit, criterion.state(), (nearest, gaps))


def _check(
    extractor: ActivationExtractor,
    oracles: Sequence[Oracle],
    suite: Suite,
    seeds: Seeds,
    reference: ReferenceBuilder | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each seed's right class, the model's answer, and whether it passes."""
    found, done, failing = [], 0, dict.fromkeys(["label", *(oracle.name for oracle in oracles)], 0)
    for chunk in seeds.chunks():
        answers = extractor.predict(chunk)
        check_oracles(oracles, extractor)
        outputs = answers.outputs
        if outputs.shape[1] * len(seeds) > MAX_OUTPUT_VALUES:
            raise NncovError(f"The outputs for {len(seeds):,} seeds would take over 1 GiB. Use fewer, with --limit.")
        expected = extractor.expected(chunk, outputs, suite)
        failed = {"label": (expected >= 0) & (expected != outputs.argmax(1))}
        for oracle, verdict in zip(
            oracles, apply_oracles(oracles, OracleInput(chunk, outputs, expected, outputs)), strict=True
        ):
            failed[oracle.name] = verdict.way != PASSED
        for name, mask in failed.items():
            failing[name] += int(mask.sum())
        found.append((expected, outputs, ~torch.stack(list(failed.values())).any(0)))
        indices = chunk.indices.split([len(part) for part in answers.activations])
        for part, own in zip(answers.activations, indices, strict=True) if reference else ():
            assert reference is not None
            reference.add(part, own)
        extractor.report_progress("Seeds", done := done + len(chunk), len(seeds))
    expected, outputs, usable = (torch.cat(column) for column in zip(*found, strict=True))
    if not usable.any():
        worst = max(failing, key=lambda name: (failing[name], name != "label"))
        how = {"label": "misclassified", "finite": "given NaN or infinity"}.get(worst, f"failed by the oracle {worst}")
        raise NncovError(
            f"There is no seed to fuzz: {failing[worst]:,} of {len(seeds):,} are {how} as they are. {low_accuracy_advice()}"
        )
    return expected, outputs, usable
