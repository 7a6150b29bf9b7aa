"""What a labelling budget of 50 buys: how many distinct scenes, and how many inputs of planted gaps."""

from collections.abc import Iterator

import numpy as np

import nncov
from benchmarks import material
from benchmarks.conditions import apply_condition, to_bytes

BUDGET = 50
SEEDS = (0, 1, 2)

SCENES = 200
FRAMES = 5

LABELLED = 1500
POOL = 1500
GAP_SIZE = 75
PLANTED = (("blur", "dark", "tint"), ("noise", "contrast", "grey"), ("pixelated", "overexposed", "stripes"))


def film(scenes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return several frames of each scene, each shifted by up to a pixel, with noise and another exposure."""
    side = scenes.shape[1]
    frames = []
    for scene in np.pad(scenes / 255, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge"):
        for top, left in rng.integers(0, 2, (FRAMES, 2)):
            frame = scene[top : top + side, left : left + side]
            frames.append(frame * rng.uniform(0.95, 1.05) + rng.normal(0, 2 / 255, frame.shape))
    return to_bytes(np.stack(frames))


def near_copies() -> Iterator[str]:
    images = material.cifar("test")[0]
    counts: dict[tuple[str, bool], list[int]] = {}
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        frames = film(images[rng.choice(len(images), SCENES, replace=False)], rng)
        run = nncov.check(material.resnet20(), frames, criteria="nc")
        for by in ("gini", "random"):
            for keep_copies in (True, False):
                order = nncov.rank(run, by=by, keep_copies=keep_copies).order
                counts.setdefault((by, keep_copies), []).append(len({index // FRAMES for index in order[:BUDGET]}))
    for by in ("gini", "random"):
        yield f"Distinct scenes in the top {BUDGET} by {by}: {counts[by, False]}; with keep_copies: {counts[by, True]}"


def gaps() -> Iterator[str]:
    images, labels = material.cifar("test")
    for seed, conditions in zip(SEEDS, PLANTED, strict=True):
        rows = np.random.default_rng(seed).permutation(len(images))
        pool = images[rows[-POOL:]]
        for number, condition in enumerate(conditions):
            members = slice(number * GAP_SIZE, (number + 1) * GAP_SIZE)
            pool[members] = apply_condition(condition, pool[members], seed)
        labelled = (images[rows[:LABELLED]], labels[rows[:LABELLED]])
        ranking = nncov.rank(material.resnet20(), pool, by="gaps", train=labelled)
        orders = {"gaps": ranking.order} | {by: nncov.rank(ranking._run, by=by).order for by in ("gini", "random")}
        for by, order in orders.items():
            counts = np.bincount(np.array(order[:BUDGET]) // GAP_SIZE, minlength=POOL // GAP_SIZE)[: len(conditions)]
            by_condition = ", ".join(f"{name} {count}" for name, count in zip(conditions, counts, strict=True))
            yield f"Seed {seed}, by {by}: {counts.sum() / BUDGET:.0%} of the budget in planted gaps ({by_condition})"
