"""How well `check` finds planted slices, planted gaps and real shifts, and how often it finds what is not there.

docs/explanation/check-benchmarks.md has the method and the figures.
cleanlab's Datalab needs `pip install "cleanlab[datalab]"`.
"""

import contextlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from sklearn.cluster import KMeans

import nncov
from benchmarks import material
from benchmarks.captured_data import CapturedData, Checker, best_f1
from benchmarks.conditions import CONDITIONS, EXTRA, HELD_OUT, TUNED, apply_condition
from benchmarks.figures import Figure
from benchmarks.overhead import DISTILBERT

SEEDS = (0, 1, 2)
SUITE_SIZE = 5000
PLANTED = 250
IS_PLANTED = np.arange(SUITE_SIZE) < PLANTED
CLEANLAB_CLUSTERS = 20  # A cluster then holds as many inputs as the planted group, on average.

SHIFTED_SHARE = 0.07
ADULT_TRAINING_ROWS = 2000
ADULT_SUBGROUPS = {
    "Black": "race == 'Black'",
    "over 60": "age > 60",
    "self-employed": "workclass in ['Self-emp-inc', 'Self-emp-not-inc']",
    "female": "sex == 'Female'",
    "divorced": "marital_status == 'Divorced'",
}

TRIALS = 200
TRIAL_SIZE = 500
ALPHA = 0.05

Scores = dict[str, float]
"""The F1 of each method, by its name."""


def select_lowest(scores: np.ndarray, is_planted: np.ndarray) -> list[np.ndarray]:
    """Return one group of the inputs with the lowest scores. A baseline is thus told the planted group's size."""
    return [np.argsort(scores, kind="stable")[: is_planted.sum()]]


def find_underperforming_group(test: CapturedData, **settings) -> pd.DataFrame:
    """Return cleanlab's flag and score for each input."""
    from cleanlab import Datalab

    lab = Datalab({"label": test.input_set.table.label}, label_name="label", verbosity=0)
    with contextlib.redirect_stdout(io.StringIO()):
        issue_types = {"underperforming_group": settings}
        lab.find_issues(features=test.traces, pred_probs=test.probabilities, issue_types=issue_types)
    return lab.get_issues("underperforming_group")


def score_slices(checker: Checker, test: CapturedData, is_planted: np.ndarray, seed: int) -> Scores:
    """Score each method's search for the inputs on which the model fails."""
    is_flagged = find_underperforming_group(test)["is_underperforming_group_issue"]
    # cleanlab also takes clusters from the user. Its worst one counts here even if it is not bad enough for a flag.
    clusters = KMeans(CLEANLAB_CLUSTERS, n_init=1, random_state=seed).fit_predict(test.traces)
    cluster_scores = find_underperforming_group(test, cluster_ids=clusters)["underperforming_group_score"]
    groups = {
        "check": checker.find_slices(test, seed),
        "trace alone": checker.find_slices(test.with_trace_alone(), seed),
        "least confident": select_lowest(test.probabilities.max(axis=1), is_planted),
        "cleanlab": [np.flatnonzero(is_flagged)],
        "cleanlab with k-means": [np.flatnonzero(cluster_scores == cluster_scores.min())],
    }
    return {method: best_f1(members, is_planted) for method, members in groups.items()}


def score_gaps(checker: Checker, test: CapturedData, new: CapturedData, is_planted: np.ndarray, seed: int) -> Scores:
    """Score each method's search for the new inputs of a kind that the test set lacks."""
    from cleanlab.outlier import OutOfDistribution

    outlier_finder = OutOfDistribution()
    outlier_finder.fit(features=test.traces, verbose=False)
    groups = {
        "check": checker.find_gaps(test, new, seed),
        "trace alone": checker.find_gaps(test.with_trace_alone(), new.with_trace_alone(), seed),
        "least confident": select_lowest(new.probabilities.max(axis=1), is_planted),
        "cleanlab": select_lowest(outlier_finder.score(features=new.traces), is_planted),
    }
    return {method: best_f1(members, is_planted) for method, members in groups.items()}


def summarise(name: str, trials: Iterable[Scores], at_least: float | None = None) -> Figure:
    """Return the mean F1 of `check` beside that of each baseline. The seeds must follow each other in `trials`."""
    scores = pd.DataFrame(trials)
    means = scores.mean()
    by_seed = ", ".join(f"{f1:.2f}" for f1 in scores["check"].to_numpy().reshape(-1, len(SEEDS)).mean(axis=0))
    baselines = ", ".join(f"{method} {f1:.2f}" for method, f1 in means.drop("check").items())
    return Figure(f"{name}, F1", means["check"], f"by seed {by_seed}; {baselines}", at_least=at_least)


@cache
def capture_cifar() -> tuple[Checker, CapturedData]:
    images, labels = material.cifar("test")
    checker = Checker(material.resnet20(), (images[:100], labels[:100]))
    return checker, checker.capture((images, labels))


def split_cifar(seed: int) -> list[np.ndarray]:
    """Return the rows of the images that are changed, of those that join them, and of the other half."""
    return np.split(np.random.default_rng(seed).permutation(2 * SUITE_SIZE), [PLANTED, SUITE_SIZE])


@cache
def capture_changed(condition: str, seed: int) -> CapturedData:
    images, labels = material.cifar("test")
    rows = split_cifar(seed)[0]
    return capture_cifar()[0].capture((apply_condition(condition, images[rows], seed), labels[rows]))


def plant(condition: str, seed: int) -> tuple[CapturedData, CapturedData]:
    """Return a half of CIFAR-10's test set whose first images are under a condition, and the other half."""
    cifar = capture_cifar()[1]
    _, unchanged_rows, other_rows = split_cifar(seed)
    return capture_changed(condition, seed).followed_by(cifar.take(unchanged_rows)), cifar.take(other_rows)


def score_planted_slice(condition: str, seed: int) -> Scores:
    planted, _ = plant(condition, seed)
    return score_slices(capture_cifar()[0], planted, IS_PLANTED, seed)


def score_planted_gap(condition: str, seed: int) -> Scores:
    planted, clean = plant(condition, seed)
    return score_gaps(capture_cifar()[0], clean, planted, IS_PLANTED, seed)


def report_conditions(kind: str, score, target: float) -> Iterator[Figure]:
    """Score each condition with each seed, and then give the means of each set of conditions."""
    trials = {}
    for condition in CONDITIONS:
        trials[condition] = [score(condition, seed) for seed in SEEDS]
        yield summarise(f"{kind}, {condition}", trials[condition])
    for name, conditions in {"tuned": TUNED, "held-out": HELD_OUT, "extra": EXTRA}.items():
        yield summarise(f"{kind}, {name} conditions", (trial for key in conditions for trial in trials[key]))
    eight = (trial for condition in TUNED | HELD_OUT for trial in trials[condition])
    yield summarise(f"{kind}, the eight tuned and held-out conditions", eight, at_least=target)


planted_slices = partial(report_conditions, "Slices", score_planted_slice, target=0.80)
planted_gaps = partial(report_conditions, "Gaps", score_planted_gap, target=0.85)


def large_groups() -> Iterator[Figure]:
    """Plant the same images in smaller suites, of which they are then a fifth or a half."""
    checker = capture_cifar()[0]
    for size in (5 * PLANTED, 2 * PLANTED):
        rows = np.arange(size)
        for name, conditions in {"tuned": TUNED, "held-out": HELD_OUT}.items():
            slice_trials = []
            gap_trials = []
            for condition, seed in product(conditions, SEEDS):
                planted, clean = (suite.take(rows) for suite in plant(condition, seed))
                slice_trials.append(score_slices(checker, planted, IS_PLANTED[rows], seed))
                gap_trials.append(score_gaps(checker, clean, planted, IS_PLANTED[rows], seed))
            yield summarise(f"Slices of {PLANTED} among {size:,}, {name} conditions", slice_trials)
            yield summarise(f"Gaps of {PLANTED} among {size:,}, {name} conditions", gap_trials)


def end_to_end() -> Iterator[Figure]:
    """Confirm that `nncov.check` on the images gives the F1 that their stored features give."""
    images, labels = material.cifar("test")
    checker = capture_cifar()[0]
    # The search is least stable on faint conditions, so any difference would show on these.
    for kind, condition, seed in (("Slices", "jpeg", 0), ("Gaps", "tint", 1)):
        changed_rows, unchanged_rows, other_rows = split_cifar(seed)
        planted_images = np.concatenate(
            [apply_condition(condition, images[changed_rows], seed), images[unchanged_rows]]
        )
        planted, clean = plant(condition, seed)
        if kind == "Slices":
            test = (planted_images, labels[np.r_[changed_rows, unchanged_rows]])
            groups = nncov.check(checker.model, test, seed=seed).slices
            stored_groups = checker.find_slices(planted, seed)
        else:
            test = (images[other_rows], labels[other_rows])
            groups = nncov.check(checker.model, test, new=planted_images, seed=seed).gaps
            stored_groups = checker.find_gaps(clean, planted, seed)
        f1 = best_f1([group.inputs for group in groups], IS_PLANTED)
        stored_f1 = best_f1(stored_groups, IS_PLANTED)
        name = f"{kind}, {condition}, F1 of nncov.check over that from stored features"
        yield Figure(name, f1 / stored_f1, f"{f1:.3f} against {stored_f1:.3f}")


def score_shift(checker: Checker, source: CapturedData, other_inputs, size: int, seed: int) -> Scores:
    """Draw a test set of `size` from the source, and as many new inputs, of which a few come from `other_inputs`."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(source))
    count = round(SHIFTED_SHARE * size)
    shifted = checker.capture(other_inputs[rng.choice(len(other_inputs), count, replace=False)])
    new = shifted.followed_by(source.take(rows[size : 2 * size - count]))
    return score_gaps(checker, source.take(rows[:size]), new, np.arange(size) < count, seed)


def usps() -> Iterator[Figure]:
    images = material.mnist("t10k")[0]
    checker = Checker(material.lenet5(), images[:100])
    mnist = checker.capture(images)
    with np.load(material.data_path("usps/test.npz")) as arrays:
        digits = arrays["x"]
    trials = [score_shift(checker, mnist, digits, SUITE_SIZE, seed) for seed in SEEDS]
    yield summarise("USPS digits among MNIST", trials, at_least=0.5)


def imdb() -> Iterator[Figure]:
    sentences = pd.read_csv(material.data_path("sst2/dev.tsv"), sep="\t", quoting=3)["sentence"].tolist()
    reviews = pd.read_csv(material.data_path("imdb-revised/original.tsv"), sep="\t")["Text"].to_numpy(dtype=str)
    checker = Checker(nncov.load_model(f"hf:{DISTILBERT}"), sentences[:4])
    sst2 = checker.capture(sentences)
    trials = [score_shift(checker, sst2, reviews, len(sst2) // 2, seed) for seed in SEEDS]
    yield summarise("IMDb reviews among SST-2", trials)


def train_perceptron(inputs: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    """Train a network with two hidden layers, from a fixed seed."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(inputs.shape[1], 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 32),
        torch.nn.ReLU(),
        torch.nn.Linear(32, 2),
    )
    optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        optimiser.step()
    return network.eval()


def adult() -> Iterator[Figure]:
    table = pd.read_csv(material.data_path("tabular/adult.csv"))
    labels = torch.tensor((table.pop("income") == ">50K").to_numpy(dtype=np.int64))
    numbers = table.select_dtypes("number")
    encoded = pd.get_dummies(table.assign(**(numbers - numbers.mean()) / numbers.std()))
    inputs = torch.tensor(encoded.to_numpy(dtype=np.float32))
    network = train_perceptron(inputs[:ADULT_TRAINING_ROWS], labels[:ADULT_TRAINING_ROWS])
    checker = Checker(network, inputs[:100])
    captured = checker.capture(inputs[ADULT_TRAINING_ROWS:])
    trials = []
    for name, query in ADULT_SUBGROUPS.items():
        is_member = table[ADULT_TRAINING_ROWS:].eval(query).to_numpy()
        for seed in SEEDS:
            test_rows, new_rows = np.split(np.random.default_rng(seed).permutation(len(captured)), 2)
            test = captured.take(test_rows[~is_member[test_rows]])
            trials.append(score_gaps(checker, test, captured.take(new_rows), is_member[new_rows], seed))
        yield summarise(f"Adult without {name} ({is_member.mean():.0%})", trials[-len(SEEDS) :])
    yield summarise("Adult, all subgroups", trials)


def false_findings() -> Iterator[Figure]:
    """Count the trials with a finding, where failures are shuffled and new data comes from the test set's source."""
    checker, source = capture_cifar()
    # The changed images form real clusters, which a search can find and must then fail to confirm.
    images, labels = material.cifar("train-0")
    for number, condition in enumerate(TUNED | HELD_OUT):
        rows = slice(number * PLANTED, (number + 1) * PLANTED)
        source = source.followed_by(checker.capture((apply_condition(condition, images[rows]), labels[rows])))
    counts: Counter[str] = Counter()
    for seed in range(TRIALS):
        rng = np.random.default_rng(seed)
        test, new = map(source.take, rng.choice(len(source), (2, TRIAL_SIZE), replace=False))
        test = test.with_failures(rng.permutation(test.input_set.table.failed))
        metadata = {
            "camera": rng.choice(list("abcde"), TRIAL_SIZE).astype(object),
            "class": test.input_set.table.label,
            "temperature": rng.normal(size=TRIAL_SIZE),
        }
        diagnosis = checker.diagnose(test, new, metadata, seed)
        counts["slices"] += bool(diagnosis.slices)
        counts["gaps"] += bool(diagnosis.gaps)
        counts["shift"] += diagnosis.new.differs
        counts["groups of the user"] += any(group.is_worse for group in diagnosis.groups)
    # A rate of exactly 5% stays within this count 95 times in 100.
    limit = float(binom.ppf(0.95, TRIALS, ALPHA) / TRIALS)
    for kind, count in counts.items():
        yield Figure(
            f"Share of trials with a false finding, {kind}", count / TRIALS, f"{count} of {TRIALS}", at_most=limit
        )
