import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nncov import CannotFit, NncovError
from tests.support import naive
from tests.support.batches import fitted, result_of, traces


def scores(spec, suite, reference):
    (values,) = fitted(spec, reference).scores(suite).values()
    return values.numpy()


def clouds(seed, inputs, width, classes=3):
    rng = np.random.default_rng(seed)
    labels = np.arange(inputs) % classes
    return rng.normal(size=(inputs, width)) + labels[:, None], labels


@given(st.integers(0, 99), st.integers(1, 6), st.sampled_from([0, 1000]))
def test_against_naive(seed, width, offset):
    (known, labels), (rows, classes) = clouds(seed, 60, width), clouds(seed + 100, 9, width)
    known, rows = known + offset, 3 * rows + offset
    reference, suite = traces(known, labels, torch.float64), traces(rows, classes, torch.float64)
    pairs = list(zip(rows, classes, strict=True))
    assert scores("lsc", suite, reference) == pytest.approx([naive.lsa(t, known[labels == c]) for t, c in pairs])
    assert scores("mdsc", suite, reference) == pytest.approx([naive.mdsa(t, known[labels == c]) for t, c in pairs])
    expected = [naive.dsa(t, known[labels == c], known[labels != c]) for t, c in pairs]
    assert scores("dsc", suite, reference) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_against_dnn_tip():
    from dnn_tip.surprise import DSA, LSA, MDSA, MultiModalSA

    (known, labels), (rows, classes) = clouds(0, 300, 5), clouds(1, 30, 5)
    reference, suite = traces(known, labels, torch.float64), traces(rows, classes, torch.float64)
    lsa, mdsa = (MultiModalSA.build_by_class(known, labels, lambda x, _, k=kind: k(x)) for kind in (LSA, MDSA))
    assert scores("lsc", suite, reference) == pytest.approx(lsa(rows, classes))
    assert scores("mdsc", suite, reference) == pytest.approx(np.sqrt(mdsa(rows, classes)))
    assert scores("dsc", suite, reference) == pytest.approx(DSA(known, labels)(rows, classes))


def test_buckets_are_half_open_and_outliers_are_counted():
    # The nearest reference is at 0 and its nearest of another class at 4, so DSA is |t| / 4.
    reference = traces([[0], [4]], [0, 1])
    result = result_of(
        "dsc:buckets=4,lower=0.25,upper=1.25", traces([[0], [-1], [-1.9], [-2], [-5]], [0] * 5), reference
    )
    assert (result.covered, result.details["below"], result.details["above"]) == (2, 1, 1)
    assert "1 below, 1 above" in result.notes[0]


def test_a_far_input_has_finite_lsa():
    known, _ = clouds(0, 50, 3, classes=1)
    (value,) = scores("lsc", traces([[1e4] * 3]), traces(known))
    assert value == pytest.approx(naive.lsa(np.full(3, 1e4), known), rel=1e-4)


def test_constant_features_are_dropped_and_300_kept():
    rng = np.random.default_rng(0)
    known = np.hstack([np.ones((700, 1)), 0.1 * rng.normal(size=(700, 20)), rng.normal(size=(700, 300))])
    row = rng.normal(size=321)
    (value,) = scores("mdsc", traces([row], dtype=torch.float64), traces(known, dtype=torch.float64))
    assert value == pytest.approx(naive.mdsa(row[21:], known[:, 21:]))


@pytest.mark.parametrize("spec", ["lsc", "mdsc"])
@pytest.mark.parametrize(
    ("columns", "inputs", "note"),
    [
        (lambda x: np.hstack([x[:, :3], x[:, :1]]), 90, "regularised"),
        (lambda x: np.hstack([x[:, :3], np.ones_like(x[:, :1])]), 90, "Constant features"),
        (np.zeros_like, 90, "Constant traces"),
        (lambda x: x, 36, "regularised"),
        (lambda x: x[:, :3], 18, "Pooled covariance for 3 classes"),
        (lambda x: x, 6, "Pooled"),
    ],
    ids=["duplicate", "constant", "all constant", "fewer inputs than features", "small classes", "tiny classes"],
)
def test_awkward_references_give_finite_surprise_and_a_note(spec, columns, inputs, note):
    (known, labels), (rows, classes) = clouds(0, inputs, 20), clouds(1, 9, 20)
    reference, suite = traces(columns(known), labels), traces(columns(rows), classes)
    assert np.isfinite(scores(spec, suite, reference)).all()
    assert note in " ".join(result_of(spec, suite, reference).notes)


def test_a_healthy_reference_is_not_regularised():
    reference = traces(*clouds(0, 300, 5))
    assert result_of("lsc", reference, reference).notes == ()


def test_small_classes_share_the_within_class_covariance():
    # Six classes of three points at c - 2, c and c + 2: the pooled variance is 6 * 8 / 12.
    known = [[10.0 * c + step] for c in range(6) for step in (-2, 0, 2)]
    assert scores("mdsc", traces([[23]], [2]), traces(known, np.repeat(range(6), 3))) == pytest.approx([1.5])


@pytest.mark.parametrize("spec", ["lsc", "dsc", "mdsc"])
def test_a_class_without_references_is_undefined_and_counted(spec):
    reference, suite = traces(*clouds(0, 60, 2)), traces([[0, 0], [1, 1]], [0, 7])
    assert [math.isnan(value) for value in scores(spec, suite, reference)] == [False, True]
    assert result_of(spec, suite, reference).details["undefined"] == 1


def test_default_bounds_come_from_the_reference_alone():
    reference = traces(*clouds(0, 600, 4))
    near, far = (result_of("lsc", traces(clouds(1, 99, 4)[0] * s, np.arange(99) % 3), reference) for s in (1, 9))
    assert near.params == far.params
    assert near.details["above"] + near.details["below"] <= 2 < far.details["above"]


def test_other_bounds_are_not_merged():
    first, second = (fitted("mdsc", traces(*clouds(0, 90, width))) for width in (2, 20))
    with pytest.raises(NncovError, match="bounds differ"):
        first.merge(second)


def test_what_cannot_be_fitted_says_why():
    with pytest.raises(CannotFit, match="no classes"):
        fitted("dsc", traces([[0], [1]]))
    with pytest.raises(CannotFit, match="one class"):
        fitted("dsc", traces([[0], [1]], [3, 3]))
    with pytest.raises(CannotFit, match="lower and upper"):
        fitted("lsc", traces([[0], [1]], [0, 1]))
