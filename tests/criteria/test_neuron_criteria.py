"""nc, kmnc, nbc, snac, tknc, tknp and cc: cases worked by hand, and the naive versions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nncov import Activations, CannotFit, NncovError, Reference
from tests.support import naive
from tests.support.batches import fitted, layer, result_of


@st.composite
def grids(draw):
    """Quarters in a small range: exact in float32, and full of ties and of values on bounds."""
    inputs, quarters = draw(st.integers(1, 12)), st.integers(-8, 8)
    return {
        name: draw(arrays(np.int64, (inputs, m), elements=quarters)) / 4 for name, m in {"a": 4, "b": 1, "c": 6}.items()
    }


def batch(layers):
    return Activations({name: torch.tensor(rows, dtype=torch.float32) for name, rows in layers.items()})


def test_nc_scales_each_input_and_is_strict():
    # Scaled: (0, 0.75, 1, 0.5), then a constant layer.
    result = result_of("nc", layer([[2, 5, 6, 4], [9, 9, 9, 9]]))
    assert (result.covered, result.total) == (1, 4)
    assert result.layers["a"].neurons.tolist() == [0, 0, 1, 0]


def test_kmnc_sections_are_closed_above():
    reference = layer([[0, 3], [4, 3]])
    # Neuron 0: 0 and 1 are in section 1, 2.5 is in section 3, 4.5 in none. Neuron 1 has only section 1.
    result = result_of("kmnc:k=4", layer([[0, 3], [1, 3], [2.5, 7], [4.5, 3]]), reference)
    assert (result.covered, result.total) == (3, 8)


def test_rounding_error_is_on_the_bound():
    reference = layer([[-100], [50]])
    assert result_of("nbc", layer([[50.0009], [-100.0009]]), reference).covered == 0
    assert result_of("kmnc:k=3", layer([[50.0009], [-100.0009]]), reference).covered == 2
    assert result_of("nbc", layer([[50.0011], [-100.0011]]), reference).covered == 2


def test_a_layer_tolerance_is_relative_to_the_largest_neuron():
    reference = Reference.from_activations(layer([[0, 0], [1, 100]]))
    criterion = fitted("snac")
    criterion.fit(replace(reference, layer_tolerances={"a": 0.01}))  # Each bound moves by 1.
    assert criterion.gain(layer([[1.9, 100.9], [2.1, 0]])).tolist() == [0, 0.5]


def test_sigma_widens_the_range():
    reference = layer([[0], [2]])  # sd 1
    assert [result_of(f"snac:sigma={s}", layer([[3.5]]), reference).covered for s in (0, 1, 2)] == [1, 1, 0]


def test_ties_go_to_the_lower_index():
    assert result_of("tknc:k=2", layer([[1, 5, 1, 1]])).layers["a"].neurons.tolist() == [1, 1, 0, 0]


def test_patterns_are_sets():
    assert result_of("tknp:k=2", layer([[3, 2, 0], [2, 3, 0], [0, 2, 3]])).value == 2


def test_cc_needs_more_than_the_radius():
    assert result_of("cc:radius=5", layer([[0, 0], [3, 4], [6, 8], [6, 9]])).value == 2


def test_cc_radius_is_the_median_nearest_distance():
    # Nearest distances 1, 1, 2, 4, 8; the duplicate does not count.
    result = result_of("cc", layer([[0], [2], [2.5]]), layer([[0], [1], [3], [7], [15], [15]]))
    assert (result.details["radii"], result.value) == ({"a": 2.0}, 2)
    with pytest.raises(CannotFit, match="radius"):
        fitted("cc", layer([[0]]))


def test_cc_across_its_chunks():
    rows = np.random.default_rng(0).integers(0, 30, (1300, 2)).astype(float)
    assert result_of("cc:radius=2", layer(rows)).value == naive.cc({"a": rows}, 2)


def test_too_many_cells_are_refused_before_allocating():
    with pytest.raises(NncovError, match="cells"):
        fitted("kmnc:k=1000000", layer(np.zeros((2, 1000))))


@given(grids(), st.sampled_from([0, 0.5, 0.75]), st.booleans(), st.integers(1, 7), st.sampled_from([0, 1, 1.25]))
def test_against_naive_without_reference(layers, threshold, scaled, k, radius):
    suite = batch(layers)
    assert result_of(f"nc:threshold={threshold},scaled={scaled}", suite).covered == naive.nc(layers, threshold, scaled)
    assert result_of(f"tknc:k={k}", suite).covered == naive.tknc(layers, k)
    assert result_of(f"tknp:k={k}", suite).value == naive.tknp(layers, k)
    assert result_of(f"cc:radius={radius}", suite).value == naive.cc(layers, radius)


@given(grids(), grids(), st.integers(1, 20), st.sampled_from([0, 0.3731]))
def test_against_naive_with_reference(layers, known, k, sigma):
    suite, reference = batch(layers), batch(known)
    below, above = naive.corners(layers, known, sigma)
    assert result_of(f"kmnc:k={k}", suite, reference).covered == naive.kmnc(layers, known, k)
    assert result_of(f"nbc:sigma={sigma}", suite, reference).value == (below + above) / 22
    assert result_of(f"snac:sigma={sigma}", suite, reference).value == above / 11


def test_growth_is_the_mean_over_all_subsets():
    rows = np.random.default_rng(1).normal(size=(7, 9))
    curve = result_of("tknc", layer(rows)).details["growth"]
    assert curve["sizes"] == [1, 2, 3, 4, 5, 6, 7]
    for size, value in zip(curve["sizes"], curve["values"], strict=True):
        subsets = [naive.tknc({"a": rows[list(some)]}, 2) for some in itertools.combinations(range(7), size)]
        assert value == pytest.approx(np.mean(subsets) / 9)


def test_coverage_by_class_follows_labels_where_there_are_any():
    values = torch.eye(4)[:3]
    suite = Activations({"a": values}, outputs=torch.tensor([[1.0, 0]] * 3), labels=torch.tensor([1, 1, -1]))
    assert result_of("tknc:k=1", suite).details["by_class"] == [0.25, 0.5]


def test_a_value_outside_the_range_hits_no_section_for_any_class():
    # Class 0 hits section 1 of neuron 0. Class 1 hits nothing. Class 2 hits section 4 of both neurons.
    values = torch.tensor([[0.5, 9], [-1, 5], [4, 3.5]])
    criterion = fitted("kmnc:k=4", layer([[0, 0], [4, 4]]))
    criterion.update(Activations({"a": values[1:2]}, outputs=torch.eye(3)[1:2]))
    criterion.update(Activations({"a": values}, outputs=torch.eye(3)))
    assert criterion.result().details["by_class"] == [1 / 8, 0, 2 / 8]
    assert criterion.counts["a"].tolist() == [1, 0, 0, 1, 0, 0, 0, 1]


def test_kmnc_takes_values_whose_product_overflows():
    suite, reference = (layer(rows, torch.float64) for rows in ([[1e308], [-1e308], [2]], [[2], [2]]))
    assert result_of("kmnc", suite, reference).covered == 1
