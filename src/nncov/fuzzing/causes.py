"""Groups a campaign's findings by their triggers, and tests the commonest triggers on other seeds.

The seeds are split into two random halves. The findings of one half suggest a trigger, and it is applied afresh to
the other half. Testing it on the seeds without a finding would mislead, since the search has picked the weak ones out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nncov.data.batch import content_hashes
from nncov.errors import format_count
from nncov.fuzzing.cause_examples import add_examples
from nncov.fuzzing.cause_results import CampaignCause, HeldOutTest
from nncov.fuzzing.cause_trials import RANDOM_STEPS_PER_SEED, TrialRunner, TriggerTrial
from nncov.fuzzing.confirmation import ConfirmedFindings
from nncov.fuzzing.executor import Executor
from nncov.fuzzing.triggers import MAX_COMBINED_STEPS, FailingChain, Hypothesis, Trigger, weigh_triggers
from nncov.runs.paired_test import adjust_p_values
from nncov.tasks.classification import Classification

SIGNIFICANCE = 0.05
MAX_SINGLE_TRIGGERS = 8
MAX_COMBINATIONS = 3
MAX_TEST_SEEDS = 400
MIN_TEST_SEEDS = 16
# A combination needs several mutants of each seed, and matters only if its effect is large.
MAX_TEST_SEEDS_OF_COMBINATION = 64
# Any two steps break more seeds than one does. A combination is a cause of its own only at this many times as many.
MIN_COMBINATION_RATIO = 3
# The tests take about this share of the search's evaluations. After a short search they may take as many as it did.
BUDGET_SHARE = 0.25
SHORT_SEARCH = 2000

_EFFECTS = {
    "label": "breaks",
    "finite": "gives NaN or infinity on",
    "against": "makes the two models differ on",
    "tolerance": "moves the output too far on",
}


@dataclass(frozen=True, eq=False)
class _TestedTrigger:
    test: HeldOutTest
    description: str
    hypothesis: Hypothesis


def find_causes(
    executor: Executor, confirmed: ConfirmedFindings, near_boundary: np.ndarray, search_evaluations: int
) -> tuple[list[CampaignCause], int]:
    """Return the causes, those with most seeds first, and the evaluations that their tests took.

    Args:
        executor: It runs the tests.
        confirmed: The campaign's findings.
        near_boundary: Whether each seed is left out of the tests.
        search_evaluations: The size of the search, which sets that of the tests. With 0, nothing is tested.
    """
    oracles = [oracle.name for oracle in executor.oracles]
    findings = {
        row: FailingChain.of(executor.engine, mutant.seed, oracles.index(finding.oracle), mutant.chain)
        for row, (finding, mutant) in enumerate(zip(confirmed.findings, confirmed.mutants, strict=True))
        if not finding.near_boundary
    }
    # This generator is independent of the search's, which has the same seed.
    rng = np.random.default_rng(executor.extractor.options.seed).spawn(1)[0]
    runner = TrialRunner(executor, rng)
    tested = {}
    if findings and search_evaluations:
        budget = max(BUDGET_SHARE * search_evaluations, min(search_evaluations, SHORT_SEARCH))
        plan = _plan_tests(executor, list(findings.values()), near_boundary, budget, rng)
        with executor.extractor.outputs_only():
            tested = _run_tests(executor, runner, plan)

    causes = []
    too_weak: set[int] = set()
    for trigger, rows in _group_findings(findings, tested).items():
        seeds = len({findings[row].seed for row in rows})
        untested = f"{trigger.name} occurs in findings of {format_count(seeds, 'seed')}, and was not tested on others"
        cause = CampaignCause(
            description=tested[trigger].description if trigger in tested else untested,
            trigger=trigger.name,
            mutators=tuple(dict.fromkeys(executor.engine.mutators[kind.mutator].name for kind in trigger.kinds)),
            oracle=oracles[trigger.oracle],
            rows=tuple(rows),
            seeds=seeds,
            test=tested[trigger].test if trigger in tested else None,
            examples=(),
        )
        causes.append(cause)
        if trigger in tested:
            covers = partial(tested[trigger].hypothesis.covers, executor.engine)
            too_weak |= {row for row in rows if not all(covers(findings[row].steps[kind]) for kind in trigger.kinds)}
    causes.sort(key=lambda cause: (-cause.seeds, -cause.findings, cause.trigger))
    return add_examples(executor, confirmed, causes, too_weak), runner.evaluations


def _plan_tests(
    executor: Executor,
    findings: Sequence[FailingChain],
    near_boundary: np.ndarray,
    budget: float,
    rng: np.random.Generator,
) -> list[tuple[Hypothesis, list[int]]]:
    """Choose the hypotheses that about `budget` evaluations can test, each with the seeds to test it on."""
    halves, test_seeds = _split_seeds(executor, near_boundary, rng)
    suggesting = [[finding for finding in findings if halves[finding.seed] == half] for half in (0, 1)]
    singles = _rank_triggers(suggesting, [1])[:MAX_SINGLE_TRIGGERS]
    combinations = _rank_triggers(suggesting, range(2, MAX_COMBINED_STEPS + 1))[:MAX_COMBINATIONS]

    def count_mutants_per_seed() -> int:
        return RANDOM_STEPS_PER_SEED + len(singles) + sum(1 + len(trigger.kinds) for trigger, _ in combinations)

    fewest_seeds = min(MIN_TEST_SEEDS, max(map(len, test_seeds)))
    while len(singles) > 1 and fewest_seeds * count_mutants_per_seed() > budget:
        (combinations or singles).pop()
    combination_seeds = min(MAX_TEST_SEEDS_OF_COMBINATION, max(MIN_TEST_SEEDS, int(budget / count_mutants_per_seed())))
    budget -= combination_seeds * sum(1 + len(trigger.kinds) for trigger, _ in combinations)
    single_seeds = min(MAX_TEST_SEEDS, max(MIN_TEST_SEEDS, int(budget / (RANDOM_STEPS_PER_SEED + len(singles)))))
    return [
        (Hypothesis.of(executor.engine, trigger, suggesting[half]), test_seeds[1 - half][:count])
        for triggers, count in ((singles, single_seeds), (combinations, combination_seeds))
        for trigger, half in triggers
    ]


def _split_seeds(
    executor: Executor, near_boundary: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[list[int]]]:
    """Return the half that each seed is in, and each half's seeds for tests, in a random order.

    Copies of a seed are in one half, and only the first of them is tested.
    """
    hashes = np.concatenate([content_hashes(chunk) for chunk in executor.seeds.chunks()])
    _, first_copies, originals = np.unique(hashes, return_index=True, return_inverse=True)
    shuffled = rng.permutation(np.sort(first_copies))
    shuffled = shuffled[~near_boundary[shuffled]]
    halves = np.zeros(len(hashes), int)
    halves[shuffled[1::2]] = 1
    return halves[first_copies[originals]], [shuffled[0::2].tolist(), shuffled[1::2].tolist()]


def _rank_triggers(halves: Sequence[Sequence[FailingChain]], sizes: Sequence[int]) -> list[tuple[Trigger, int]]:
    """Return the triggers with these numbers of steps, the commonest first, each with the half that suggests it.

    That is the first half, unless only the second has the trigger. Every oracle's commonest trigger comes before any
    oracle's second, so that many wrong classes do not crowd out one NaN.
    """
    suggestions: dict[Trigger, tuple[float, int]] = {}
    for half, findings in enumerate(halves):
        for size in sizes:
            for trigger, weight in weigh_triggers(findings, size).items():
                suggestions.setdefault(trigger, (weight, half))
    by_weight = sorted(suggestions, key=lambda trigger: (-suggestions[trigger][0], trigger))
    commonest = {trigger.oracle: trigger for trigger in reversed(by_weight)}
    by_weight.sort(key=lambda trigger: trigger != commonest[trigger.oracle])
    return [(trigger, suggestions[trigger][1]) for trigger in by_weight]


def _run_tests(
    executor: Executor, runner: TrialRunner, plan: Sequence[tuple[Hypothesis, list[int]]]
) -> dict[Trigger, _TestedTrigger]:
    trials = {}
    for done, (hypothesis, seeds) in enumerate(plan, 1):
        trial = runner.run(hypothesis, seeds)
        if trial is not None:
            trials[hypothesis] = trial
        executor.extractor.report_progress("Causes", done, len(plan))

    tested = {}
    p_values = adjust_p_values([trial.p for trial in trials.values()], "holm")
    for (hypothesis, trial), p in zip(trials.items(), p_values, strict=True):
        assert p is not None
        test = HeldOutTest(len(trial.seeds), int(trial.broken.sum()), trial.control, trial.control_rate, p, False)
        is_large = trial.control != "parts" or test.rate >= MIN_COMBINATION_RATIO * test.control_rate
        test = replace(test, confirmed=p < SIGNIFICANCE and is_large)
        tested[hypothesis.trigger] = _TestedTrigger(
            test, _describe_cause(executor, hypothesis, trial, test), hypothesis
        )
    return tested


def _group_findings(
    findings: Mapping[int, FailingChain], tested: Mapping[Trigger, _TestedTrigger]
) -> dict[Trigger, list[int]]:
    """Give each finding to one of the triggers that it contains.

    A confirmed combination comes first, then the confirmed step that breaks most seeds, and then the commonest step.
    """
    rates = {trigger: result.test.rate for trigger, result in tested.items() if result.test.confirmed}
    confirmed = [trigger for trigger in rates if not _is_redundant(trigger, rates)]
    confirmed.sort(key=lambda trigger: (-len(trigger.kinds), -rates[trigger]))
    weights = weigh_triggers(findings.values(), 1)
    groups = defaultdict(list)
    for row, finding in findings.items():
        commonest = max(finding.triggers(1), key=lambda trigger: weights[trigger])
        groups[next(filter(finding.contains, confirmed), commonest)].append(row)
    return groups


def _is_redundant(trigger: Trigger, rates: Mapping[Trigger, float]) -> bool:
    """Return whether a part of a combination is confirmed by itself, and breaks at least half as many seeds.

    The other steps then only tip seeds that a little more of that part would break anyway.
    """
    return any(
        part.oracle == trigger.oracle and set(part.kinds) < set(trigger.kinds) and 2 * rate >= rates[trigger]
        for part, rate in rates.items()
    )


def _describe_cause(executor: Executor, hypothesis: Hypothesis, trial: TriggerTrial, test: HeldOutTest) -> str:
    change = hypothesis.describe(executor.engine, int(trial.seeds[0]))
    effect = _describe_effect(executor.oracles[hypothesis.trigger.oracle].name)
    if not test.confirmed:
        return f"{change} {effect} {test.broken:,} of {format_count(test.seeds, 'other seed')}, and is not confirmed"
    share = f"{test.rate:.0%}" if 0.1 <= test.rate <= 0.99 or test.rate == 1 else f"{test.rate:.1%}"
    return f"{change} {effect} {share} of seeds{_describe_classes(executor, trial)}"


def _describe_effect(oracle: str) -> str:
    return _EFFECTS.get(oracle, f"fails the oracle {oracle} on")


def _describe_classes(executor: Executor, trial: TriggerTrial) -> str:
    """Name the class that has clearly more than its share of the broken seeds, if there is one."""
    if not isinstance(executor.task, Classification):
        return ""
    classes = executor.expected.numpy()[trial.seeds]
    sizes = Counter(classes.tolist())
    counts = Counter(classes[trial.broken].tolist())
    broken = counts.total()
    p_values = {
        index: _hypergeometric_tail(count, sizes[index], broken, len(classes)) for index, count in counts.items()
    }
    index = min(p_values, key=lambda index: p_values[index])
    if p_values[index] * len(sizes) >= SIGNIFICANCE:
        return ""
    name = executor.extractor.reader.class_names.get(index, index)
    return f", mostly of class {name}" if counts[index] > broken / 2 else f", above all of class {name}"


def _hypergeometric_tail(count: int, class_size: int, drawn: int, total: int) -> float:
    """Return the chance that at least `count` of `drawn` random seeds are of one class."""
    ways = sum(math.comb(class_size, k) * math.comb(total - class_size, drawn - k) for k in range(count, drawn + 1))
    return ways / math.comb(total, drawn)
