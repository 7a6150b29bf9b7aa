import numpy as np
import pytest

from tests.support.batches import fitted, traces


def blobs(rng, inputs, which=range(8)):
    """Eight separate clouds, two to a class."""
    cloud = rng.choice(list(which), inputs)
    return traces(rng.normal(size=(inputs, 6)) + 12 * cloud[:, None], cloud // 2), cloud


def details(reference, suite):
    region = fitted("region", reference)
    region.update(suite)
    return region.result().details


def test_a_missing_class_and_half_of_another_are_two_gaps():
    rng = np.random.default_rng(0)
    reference, cloud = blobs(rng, 3000)
    whole, half = details(reference, blobs(rng, 600, [0, 1, 2, 3, 5])[0])["gaps"]
    assert (whole["anchors"], half["anchors"]) == ((cloud >= 6).sum(), (cloud == 4).sum())
    assert (whole["covered"], whole["classes"][0]["class"], half["classes"][0]["class"]) == (0, 3, 2)
    assert whole["expected"] == pytest.approx(whole["anchors"] * (1 - (3000 / 3600) ** 5))
    assert set(cloud[whole["inputs"]]) == {6, 7} and set(cloud[half["inputs"]]) == {4}


def test_gaps_without_classes():
    rng = np.random.default_rng(0)
    reference, cloud = blobs(rng, 2000)
    (gap,) = details(traces(reference.trace), traces(blobs(rng, 600, range(6))[0].trace))["gaps"]
    assert gap["classes"] == [] and set(cloud[gap["inputs"]]) == {6, 7}


@pytest.mark.parametrize("inputs", [30, 300, 3000])
def test_a_fair_sample_has_no_gaps(inputs):
    rng = np.random.default_rng(inputs)
    assert [details(blobs(rng, 1000)[0], blobs(rng, inputs)[0])["gap_count"] for _ in range(5)] == [0] * 5


def test_a_tiny_suite_admits_that_it_shows_nothing():
    rng = np.random.default_rng(0)
    found = details(blobs(rng, 1000)[0], blobs(rng, 5, [0])[0])
    assert (found["gap_count"], found["smallest_detectable"]) == (0, None)
