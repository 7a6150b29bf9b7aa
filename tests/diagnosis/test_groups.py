from math import comb

import numpy as np
import pytest

from nncov.diagnosis import groups
from nncov.diagnosis.groups import Counts, Inputs, find_gaps, find_slices, smallest_findable_group
from nncov.diagnosis.shift import detect_shift
from nncov.diagnosis.split import split_inputs
from nncov.runs.features import FeatureLayout, LayerShape

LAYOUT = FeatureLayout((LayerShape("first", 12), LayerShape("second", 12), LayerShape("third", 12)))


def make_inputs(rng, size, planted=0):
    """Draw Gaussian inputs, and move the first `planted` by 7 standard deviations in the second layer."""
    features = rng.normal(size=(size, 36))
    features[:planted, 12:24] += 2
    return Inputs(features.astype(np.float16), rng.integers(2**64, size=size, dtype=np.uint64))


def make_suite(rng, size=2000, planted=100):
    return make_inputs(rng, size, planted), rng.random(size) < np.where(np.arange(size) < planted, 0.6, 0.08)


def take(inputs, rows):
    return Inputs(inputs.features[rows], inputs.hashes[rows])


def f1(members, planted):
    return 2 * (members < planted).sum() / (len(members) + planted)


def test_a_planted_slice_is_reported_once_with_its_layer_and_applies_to_new_inputs():
    rng = np.random.default_rng(0)
    (group,) = find_slices(*make_suite(rng), LAYOUT)
    assert f1(group.members, 100) > 0.9
    assert group.layers == ("second",)
    assert group.counts.rate == pytest.approx(0.6, abs=0.15)
    assert group.counts.rest_rate == pytest.approx(0.08, abs=0.03)
    assert f1(np.flatnonzero(group.rule.contains(make_inputs(rng, 1000, 200).features)), 200) > 0.9


@pytest.mark.parametrize("planted", [75, 600])
def test_a_planted_gap_is_reported_with_indices_in_the_pool(planted):
    rng = np.random.default_rng(1)
    (gap,) = find_gaps(make_inputs(rng, 1000), make_inputs(rng, 1500, planted), LAYOUT)
    assert f1(gap.members, planted) > 0.9
    assert gap.counts.other_share < 0.01


def make_varied_inputs(rng, size, planted):
    """Draw inputs of 20 kinds with 300 features, and move the first `planted` in the first layer."""
    kinds = np.random.default_rng(0).normal(size=(20, 300))
    features = rng.normal(size=(size, 300)) + kinds[rng.integers(20, size=size)]
    features[:planted, :100] += 2
    return Inputs(features.astype(np.float16), rng.integers(2**64, size=size, dtype=np.uint64))


@pytest.mark.parametrize("planted", [200, 500])
def test_a_large_group_is_reported_whole(planted):
    rng = np.random.default_rng(5)
    layout = FeatureLayout(tuple(LayerShape(name, 100) for name in "abc"))
    inputs = make_varied_inputs(rng, 1000, planted)
    failed = rng.random(1000) < np.where(np.arange(1000) < planted, 0.5, 0.08)
    assert f1(find_slices(inputs, failed, layout)[0].members, planted) > 0.95
    assert f1(find_gaps(make_varied_inputs(rng, 1000, 0), inputs, layout)[0].members, planted) > 0.95


def test_a_change_to_all_new_data_is_one_gap():
    rng = np.random.default_rng(6)
    layout = FeatureLayout(tuple(LayerShape(name, 100) for name in "abc"))
    (gap,) = find_gaps(make_varied_inputs(rng, 600, 0), make_varied_inputs(rng, 600, 600), layout)
    assert f1(gap.members, 600) > 0.95


def test_a_search_on_a_sample_still_finds_all_members(monkeypatch):
    monkeypatch.setattr(groups, "MAX_FIT_INPUTS", 1000)
    (group,) = find_slices(*make_suite(np.random.default_rng(2), 6000, 300), LAYOUT)
    assert f1(group.members, 300) > 0.9
    assert group.counts.members + group.counts.rest == pytest.approx(3000, abs=150)


def test_order_and_copies_change_nothing():
    rng = np.random.default_rng(3)
    suite, failed = make_suite(rng)
    rows = rng.permutation(np.r_[:2000, :500])
    (expected,) = find_slices(suite, failed, LAYOUT)
    (group,) = find_slices(take(suite, rows), failed[rows], LAYOUT)
    assert (group.p, group.counts) == (expected.p, expected.counts)
    assert np.array_equal(np.unique(rows[group.members]), expected.members)


def test_held_out_outcomes_do_not_choose_the_sample():
    rng = np.random.default_rng(4)
    suite, failed = make_suite(rng)
    split = split_inputs(suite.hashes, failed)
    failed[split.rows[split.is_held_out]] ^= True
    assert np.array_equal(split_inputs(suite.hashes, failed).sample(1500), split.sample(1500))


def test_random_failures_and_data_from_one_source_seldom_give_a_finding():
    findings = np.zeros(3)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        suite = make_inputs(rng, 200, planted=20)
        new = make_inputs(rng, 200, planted=20)
        rows = np.repeat(np.arange(200), 4)  # Copies would multiply the evidence if they were counted.
        slices = find_slices(take(suite, rows), (rng.random(200) < 0.2)[rows], LAYOUT)
        gaps = find_gaps(suite, take(new, rows), LAYOUT)
        findings += [bool(slices), bool(gaps), detect_shift(suite, new, LAYOUT, gaps).differs]
    assert findings.max() <= 3  # At a rate of 5%, more has a chance of 1.6%.


@pytest.mark.parametrize(("size", "rate"), [(0, 0.5), (10, 0.5), (40, 0.5), (200, 0), (200, 1)])
def test_too_few_inputs_or_one_outcome_give_nothing(size, rate):
    rng = np.random.default_rng(5)
    suite = make_inputs(rng, size)
    assert find_slices(suite, rng.random(size) < rate, LAYOUT) == []
    assert not detect_shift(suite, make_inputs(rng, 3), LAYOUT).differs


def test_constant_features_give_nothing():
    inputs = Inputs(np.full((400, 36), 0.1, dtype=np.float16), np.arange(400, dtype=np.uint64))
    assert find_slices(inputs, np.arange(400) < 100, LAYOUT) == []
    assert not detect_shift(take(inputs, slice(200)), take(inputs, slice(200, None)), LAYOUT).differs


def test_one_neuron_is_enough():
    rng = np.random.default_rng(6)
    suite, failed = make_suite(rng)
    features = suite.features[:, 12:24].sum(axis=1, keepdims=True)
    (group,) = find_slices(Inputs(features, suite.hashes), failed, FeatureLayout((LayerShape("only", 1),)))
    assert f1(group.members, 100) > 0.9


def test_counts_give_the_hypergeometric_tail():
    counts = Counts(members=4, member_targets=3, rest=6, rest_targets=1)
    assert counts.p == pytest.approx((comb(4, 3) * 6 + 1) / comb(10, 4))
    assert (counts.rate, counts.target_share, counts.other_share) == (3 / 4, 3 / 4, 1 / 6)


@pytest.mark.parametrize(("offset", "factor"), [(0.3, 1), (0, 1.3)])
def test_a_change_of_mean_or_of_spread_is_found_in_its_view(offset, factor):
    rng = np.random.default_rng(7)
    new = make_inputs(rng, 500)
    new.features[:, :12] = offset + factor * new.features[:, :12]
    shift = detect_shift(make_inputs(rng, 500), new, LAYOUT)
    assert shift.differs
    assert [name for name, view in shift.views.items() if view.p <= 0.05] == ["early"]


def test_a_group_of_the_smallest_findable_size_is_usually_found():
    size = smallest_findable_group(1000, rest_rate=0.08, rate=0.6)
    assert size < smallest_findable_group(1000, rest_rate=0.08, rate=0.3)
    assert smallest_findable_group(100, rest_rate=0.08, rate=0.1) is None
    suites = [make_suite(np.random.default_rng(seed), 1000, size) for seed in range(10)]
    assert sum(bool(find_slices(suite, failed, LAYOUT)) for suite, failed in suites) >= 7


def test_unlike_kinds_of_input_are_reported_apart_although_one_half_space_holds_them_all():
    rng = np.random.default_rng(5)
    pool = make_inputs(rng, 2000)
    for kind in range(3):
        pool.features[100 * kind : 100 * (kind + 1), 12 * kind : 12 * (kind + 1)] += 3
        pool.features[100 * kind : 100 * (kind + 1), ::3] += 3
    failed = rng.random(2000) < np.where(np.arange(2000) < 300, 0.6, 0.08)
    for found in (find_gaps(make_inputs(rng, 1500), pool, LAYOUT), find_slices(pool, failed, LAYOUT)):
        counts = np.array([np.bincount(group.members // 100, minlength=20) for group in found])
        assert sorted(counts.argmax(axis=1)) == [0, 1, 2]
        assert (counts.max(axis=1) > 0.9 * counts.sum(axis=1)).all()
