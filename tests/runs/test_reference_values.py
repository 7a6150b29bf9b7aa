"""ResNet-20 on CIFAR-10, against the values that other implementations gave."""

import numpy as np
import pytest

import nncov
from tests.support import outside
from tests.support.spy import Spy


def coverage_rows(inputs):
    return [row for row in outside.reference_values()["coverage"] if row["inputs"] == inputs]


@pytest.fixture(scope="module")
def runs(resnet20, resnet20_profile):
    """Runs on the first test images, by their number. The last criterion keeps the activations."""
    test = outside.shared("data/cifar10/test.npz")
    criteria = {inputs: [*(row["criterion"] for row in coverage_rows(inputs)), Spy] for inputs in (10_000, 1000)}
    return {
        inputs: nncov.measure(resnet20, test, profile=resnet20_profile, criteria=chosen, limit=inputs)
        for inputs, chosen in criteria.items()
    }


@pytest.mark.parametrize("inputs", [10_000, 1000])
def test_coverage_and_surprise(runs, inputs):
    known = outside.reference_values()
    run = runs[inputs]
    assert (run.neurons, len(run.layers), run.warnings) == (698, 20, ())
    assert run.table.correct[:500].sum() == known["correct"]["500"]
    for row, result in zip(coverage_rows(inputs), run.criteria[:-1], strict=True):
        assert result.value == pytest.approx(row["value"], abs=row["tolerance"]), row["criterion"]
    if inputs == 10_000:
        assert run.table.correct.sum() == known["correct"]["10000"]
        for name in ("lsa", "dsa", "mdsa"):
            values, expected = run.table.scores[name], known["surprise"][name]
            found = [*values[:3], values.mean()]
            assert found == pytest.approx([*expected["first"], expected["mean"]], abs=known["surprise"]["tolerance"])


@pytest.mark.parametrize(("batch_size", "limit"), [(1, 250), (333, 1500)])
def test_the_reference_as_a_suite_has_no_boundary_coverage(resnet20, resnet20_profile, batch_size, limit):
    train = outside.shared("data/cifar10/train-0.npz")
    run = nncov.measure(resnet20, train, profile=resnet20_profile, criteria="nbc", batch_size=batch_size, limit=limit)
    assert run["nbc"].covered == 0


@pytest.mark.parametrize("by", ["gini", "dsa", "lsa", "mdsa"])
def test_apfd(resnet20_ends, by):
    known = outside.reference_values()["apfd"]
    head, train, test = resnet20_ends
    assert nncov.rank(head, test, by=by, train=train).apfd == pytest.approx(known[by], abs=known["tolerance"])


@pytest.fixture(scope="module")
def resnet20_ends(resnet20, resnet20_profile, runs):
    """The last layer and its inputs, which spare four passes through the whole network."""
    path = outside.shared("data/cifar10/test.npz")
    test = runs[10_000]["spy"].details["<trace>"].cpu(), np.load(path)["y"]
    return resnet20.module.linear, resnet20_profile._reference.traces.cpu(), test


@pytest.mark.parametrize(
    ("inputs", "classes", "named"), [(1500, 5, {5, 6, 7, 8, 9}), (500, 5, {5, 6, 7, 8, 9}), (500, 10, set())]
)
def test_resnet20_gaps_name_the_removed_classes(resnet20, resnet20_profile, inputs, classes, named):
    with np.load(outside.shared("data/cifar10/test.npz")) as data:
        x = data["x"][data["y"] < classes][:inputs]
    gaps = nncov.measure(resnet20, x, profile=resnet20_profile, criteria="region")["region"].details["gaps"]
    assert {gap["classes"][0]["class"] for gap in gaps} == named
