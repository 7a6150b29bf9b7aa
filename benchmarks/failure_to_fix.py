"""Whether labelling what `rank --by gaps` chooses, and fine-tuning on it, mends ResNet-20's weak conditions.

Each seed cuts CIFAR-10's test images into a labelled test set, unlabelled new data, and untouched images that only
score the result.
"""

from collections.abc import Iterator

import numpy as np
import pandas

import nncov
from benchmarks import material
from benchmarks.conditions import apply_condition
from benchmarks.figures import Figure

CONDITIONS_BY_SEED = {
    0: ("blur", "dark", "noise"),
    1: ("contrast", "pixelated", "motion blur"),
    2: ("jpeg", "occlusion", "stripes"),
}
TEST_SIZE = 2000
NEW_SIZE = 5000
CONDITION_SIZE = 150  # This is 3% of the new data.
UNTOUCHED_CLEAN = 1800
UNTOUCHED_PER_CONDITION = 400
BUDGET = 300
# Some of the original training images are mixed in, so that the model does not forget them.
ORIGINAL_IMAGES = 2700
EPOCHS = 2
CHOICES = ("gaps", "random", "gini")


def plant(images: np.ndarray, conditions: tuple[str, ...], size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the images with `size` of them changed by each condition, and the name of each image's condition."""
    images = images.copy()
    names = np.full(len(images), "clean", object)
    for number, condition in enumerate(conditions):
        members = slice(number * size, (number + 1) * size)
        images[members] = apply_condition(condition, images[members], seed)
        names[members] = condition
    return images, names


def one_seed(seed: int, conditions: tuple[str, ...], changes: dict[str, list[tuple[float, float]]]) -> Iterator[str]:
    """Run the whole loop once, and add each choice's change in accuracy on weak and on clean images to `changes`."""
    rng = np.random.default_rng(seed)
    images, labels = material.cifar("test")
    test, new, untouched = np.split(rng.permutation(len(images)), [TEST_SIZE, TEST_SIZE + NEW_SIZE])
    untouched = untouched[: UNTOUCHED_CLEAN + len(conditions) * UNTOUCHED_PER_CONDITION]
    new_images, new_names = plant(images[new], conditions, CONDITION_SIZE, seed)
    untouched_images, untouched_names = plant(images[untouched], conditions, UNTOUCHED_PER_CONDITION, seed + 100)
    train_images, train_labels = material.cifar("train-0")
    original = rng.choice(len(train_images), ORIGINAL_IMAGES, replace=False)

    def score(model):
        return nncov.measure(model, (untouched_images, labels[untouched]), criteria="nc")

    diagnosis = nncov.check(material.resnet20(), (images[test], labels[test]), new=new_images, criteria="nc")
    for gap in diagnosis.gaps:
        counts = pandas.Series(new_names[list(gap.inputs)]).value_counts().to_dict()
        yield f"Seed {seed}: check found a gap that holds {counts}"

    is_weak = untouched_names != "clean"
    before = score(material.resnet20())
    weak_accuracy, clean_accuracy = (1 - before.table.failed[rows].mean() for rows in (is_weak, ~is_weak))
    yield f"Seed {seed}: {weak_accuracy:.1%} right on weak conditions, and {clean_accuracy:.1%} on clean images"

    new_run = nncov.measure(material.resnet20(), new_images, criteria="nc")
    for by in CHOICES:
        chosen = np.array(nncov.rank(diagnosis if by == "gaps" else new_run, by=by, seed=seed).order[:BUDGET])
        tuned = nncov.train(
            material.resnet20(),
            (train_images[original], train_labels[original]),
            extra=(new_images[chosen], labels[new][chosen]),
            epochs=EPOCHS,
            augment=["flip"],
            seed=seed,
        )
        difference = nncov.diff(before, score(tuned.model))
        change = np.zeros(len(untouched))
        change[list(difference.newly_passing)] = 100
        change[list(difference.newly_failing)] = -100
        changes[by].append((change[is_weak].mean(), change[~is_weak].mean()))
        yield (
            f"Seed {seed}, by {by}: {(new_names[chosen] != 'clean').sum()} of {BUDGET} chosen images have a condition; "
            f"{changes[by][-1][0]:+.1f} points on weak conditions, {changes[by][-1][1]:+.1f} on clean images; "
            f"{len(difference.newly_passing)} fixed and {len(difference.newly_failing)} broken"
        )


def resnet20() -> Iterator[Figure | str]:
    changes: dict[str, list[tuple[float, float]]] = {by: [] for by in CHOICES}
    for seed, conditions in CONDITIONS_BY_SEED.items():
        yield from one_seed(seed, conditions, changes)
    means = {by: np.mean(values, axis=0) for by, values in changes.items()}
    for by, (weak, clean) in means.items():
        yield f"By {by}: {weak:+.1f} points on weak conditions, and {clean:+.1f} on clean images"
    detail = f"{means['gaps'][0]:+.1f} and {means['random'][0]:+.1f} points"
    # A ratio to a gain near or below zero would mean nothing, so chance is credited with at least one point.
    ratio = means["gaps"][0] / max(1, means["random"][0])
    yield Figure("The gain by gaps over that by chance, or over one point", ratio, detail, at_least=2)
    loss = max(0, -means["gaps"][1])
    yield Figure("The loss on clean images, over one point", loss, f"{loss:.1f} points", at_most=1)
