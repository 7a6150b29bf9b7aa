"""How well each criterion counts the kinds of input in a suite, and what junk and noisy copies earn it.

The reference is 40% plain CIFAR-10 test images and 10% under each of six conditions. A suite of 500 other images holds
0 to 6 of those conditions, each at 10%. The settings of `lrc` were chosen on ResNet-20 and the conditions in `TUNED`.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache

import numpy as np
import torch
from scipy import sparse
from scipy.stats import kendalltau

from benchmarks import material
from benchmarks.conditions import apply_condition, to_bytes
from benchmarks.figures import Figure
from nncov import Activations, Reference, ShareCriterion
from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.names import DEFAULTS
from nncov.criteria.registry import create_criterion

TUNED = ("blur", "jpeg", "tint", "occlusion", "dark", "noise")
HELD_OUT = ("contrast", "pixelated", "motion blur", "overexposed", "posterised", "stripes")
# Each case has the ResNet's depth, the conditions, and how strongly they are blended into the images.
CASES = {
    "ResNet-20, tuned conditions": (20, TUNED, 1.0),
    "ResNet-32, other conditions": (32, HELD_OUT, 1.0),
    "ResNet-32, other conditions at half strength": (32, HELD_OUT, 0.5),
}
# With k=12, the balls of `region` hold the same share of the anchors as those of `lrc`.
CRITERIA = (*DEFAULTS, "region:k=12")
SEEDS = (0, 1, 2)

PLAIN_IMAGES = 1800
IMAGES_PER_CONDITION = 350
REFERENCE_PLAIN = 800
REFERENCE_PER_CONDITION = 200
SUITE_SIZE = 500
SUITE_PER_CONDITION = 50
SUITES_PER_COUNT = 20
PADDING = 250


def capture(depth: int, images: np.ndarray) -> Activations:
    extractor = ActivationExtractor(material.resnet(depth), ModelOptions.parse({}))
    with extractor.running():
        blocks = iter_blocks(extractor, extractor.reader.open(images), "Suite")
        return Activations.join([block.activations for block in blocks])


@cache
def capture_plain(depth: int) -> Activations:
    return capture(depth, material.cifar("test")[0][:PLAIN_IMAGES])


def capture_conditions(depth: int, conditions: tuple[str, ...], strength: float) -> list[Activations]:
    """Return the activations under each condition. No image is used twice."""
    images = material.cifar("test")[0][PLAIN_IMAGES:]
    captured = []
    for number, condition in enumerate(conditions):
        originals = images[number * IMAGES_PER_CONDITION : (number + 1) * IMAGES_PER_CONDITION]
        blended = strength * apply_condition(condition, originals) + (1 - strength) * originals
        captured.append(capture(depth, to_bytes(blended / 255)))
    return captured


def make_scorer(spec: str, reference: Reference, pool: Activations) -> Callable[[np.ndarray], float]:
    """Return a function from some rows of the pool to the criterion's value for them."""
    criterion = create_criterion(spec)
    criterion.fit(reference)
    if isinstance(criterion, ShareCriterion):
        layers = [
            sparse.coo_array((np.ones(len(hits.rows), bool), (hits.rows, hits.cells)), (len(pool), hits.total))
            for _, hits in criterion.hits(pool)
        ]
        cells = sparse.hstack(layers, format="csr")
        return lambda rows: np.count_nonzero(np.bincount(cells[rows].indices)) / cells.shape[1]
    empty = deepcopy(criterion.state())

    def score(rows: np.ndarray) -> float:
        criterion.load_state(empty)
        criterion.update(pool.take(torch.from_numpy(rows)))
        return criterion.value()

    return score


def correlate_with_conditions(plain: Activations, conditions: list[Activations], seed: int) -> dict[str, float]:
    """Return each criterion's Kendall tau with the number of conditions in a suite."""
    rng = np.random.default_rng(seed)
    reference_parts = []
    pool_parts = []
    for part in (plain, *conditions):
        order = torch.from_numpy(rng.permutation(len(part)))
        size = REFERENCE_PLAIN if part is plain else REFERENCE_PER_CONDITION
        reference_parts.append(part.take(order[:size]))
        pool_parts.append(part.take(order[size:]))
    reference = Reference.from_activations(Activations.join(reference_parts))
    pool = Activations.join(pool_parts)
    plain_rows, *condition_rows = np.split(np.arange(len(pool)), np.cumsum([len(part) for part in pool_parts[:-1]]))

    counts = np.repeat(np.arange(len(conditions) + 1), SUITES_PER_COUNT)
    suites = []
    for count in counts:
        rows = [rng.choice(plain_rows, SUITE_SIZE - count * SUITE_PER_CONDITION, replace=False)]
        for condition in rng.choice(len(conditions), count, replace=False):
            rows.append(rng.choice(condition_rows[condition], SUITE_PER_CONDITION, replace=False))
        suites.append(np.concatenate(rows))
    return {spec: kendalltau(counts, [*map(make_scorer(spec, reference, pool), suites)])[0] for spec in CRITERIA}


def conditions() -> Iterator[Figure]:
    for name, (depth, condition_names, strength) in CASES.items():
        captured = capture_conditions(depth, condition_names, strength)
        taus = [correlate_with_conditions(capture_plain(depth), captured, seed) for seed in SEEDS]
        means = {spec: np.mean([tau[spec] for tau in taus]) for spec in CRITERIA}
        by_seed = ", ".join(f"{tau['lrc']:.2f}" for tau in taus)
        others = ", ".join(f"{spec} {means[spec]:.2f}" for spec in CRITERIA if spec != "lrc")
        yield Figure(f"{name}, tau of lrc", means["lrc"], f"by seed {by_seed}; {others}", at_least=0.85)


def make_padding(suite: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return several kinds of worthless input, each with as many images as the suite."""
    pixels = suite.reshape(len(suite), -1, 3)
    return {
        "uniform noise": rng.integers(0, 256, suite.shape, dtype=np.uint8),
        "shuffled pixels": pixels[:, rng.permutation(pixels.shape[1])].reshape(suite.shape),
        "one colour": np.broadcast_to(rng.integers(0, 256, (len(suite), 1, 1, 3), dtype=np.uint8), suite.shape).copy(),
        "copies with noise of 2/255": to_bytes((suite + rng.normal(0, 2, suite.shape)) / 255),
        "copies with noise of 8/255": to_bytes((suite + rng.normal(0, 8, suite.shape)) / 255),
    }


def junk() -> Iterator[Figure]:
    """Double a suite with each kind of padding, and compare the gain with that of as many fresh images."""
    specs = ("lrc", "region", "kmnc", "tknc")
    images = material.cifar("test")[0]
    plain = capture_plain(20)
    ratios: dict[str, dict[str, list[float]]] = {}
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        order = torch.from_numpy(rng.permutation(PLAIN_IMAGES))
        reference = Reference.from_activations(plain.take(order[2 * PADDING :]))
        paddings = make_padding(images[order[:PADDING]], rng)
        pool = Activations.join([plain.take(order[: 2 * PADDING]), capture(20, np.concatenate([*paddings.values()]))])
        suite_rows, *padding_rows = np.arange(len(pool)).reshape(-1, PADDING)
        for spec in specs:
            score = make_scorer(spec, reference, pool)
            fresh_gain, *gains = (score(np.r_[suite_rows, rows]) - score(suite_rows) for rows in padding_rows)
            for kind, gain in zip(paddings, gains, strict=True):
                ratios.setdefault(kind, {}).setdefault(spec, []).append(gain / fresh_gain)
    for kind, by_spec in ratios.items():
        others = ", ".join(f"{spec} {np.mean(by_spec[spec]):.2f}" for spec in specs[1:])
        yield Figure(f"Gain of lrc from {kind}, over that from fresh images", np.mean(by_spec["lrc"]), others, 0.1)
