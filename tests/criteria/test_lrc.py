import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from nncov import Activations, CannotFit, NncovError, Reference
from nncov.criteria.reference import ReferenceBuilder
from nncov.criteria.registry import create_criterion
from tests.support.batches import fitted, layer, result_of


def random_layers(seed, inputs, widths, classifier=False):
    """Each layer is a fixed noisy mixture of four causes."""
    generator = torch.Generator().manual_seed(seed)
    causes = torch.randn(inputs, 4, generator=generator)
    layers = {}
    for number, width in enumerate(widths):
        mixing = torch.randn(4, width, generator=torch.Generator().manual_seed(number))
        layers[f"l{number}"] = causes @ mixing + 0.3 * torch.randn(inputs, width, generator=generator)
    return Activations(layers, causes, causes if classifier else None)


def naive_covered(suite, reference, names, components, k):
    known, tests = (np.hstack([batch.layers[name].double() for name in names]) for batch in (reference, suite))
    scaler = StandardScaler().fit(known)
    pca = PCA(min(components, known.shape[1]), svd_solver="full").fit(scaler.transform(known))
    known, tests = (pca.transform(scaler.transform(x)) / pca.explained_variance_**0.25 for x in (known, tests))
    radii = np.sort(cdist(known, known))[:, k]
    return int((cdist(tests, known) <= radii).any(0).sum())


def test_by_hand_with_the_boundary_included():
    # The radii are 1, but 92 for the last anchor. The test at 4 is in the balls of 3, 4 and 5, and that at 50 in one.
    result = result_of("lrc", layer([[4], [50]]), layer([[x] for x in (*range(9), 100)]))
    assert (result.covered, result.total) == (4, 10)
    assert result.details["expected"] == pytest.approx(1 - 10 / 12)


@given(st.integers(0, 99), st.sampled_from([3, 70]))
def test_against_naive_for_narrow_and_wide_views(seed, width):
    reference, suite = random_layers(seed, 100, [width] * 6, True), random_layers(seed + 1, 15, [width] * 6, True)
    views = {"l0 to l1": ["l0", "l1"], "l2 to l3": ["l2", "l3"], "l4": ["l4"]}
    result = result_of("lrc:share=0.03,components=5", suite, reference)
    assert list(result.layers) == list(views)
    for view, names in views.items():
        assert result.layers[view].covered == pytest.approx(naive_covered(suite, reference, names, 5, 3), abs=1)


@pytest.mark.parametrize(
    ("count", "classifier", "views"), [(1, True, ["l0"]), (2, True, ["l0"]), (2, False, ["l0", "l1"])]
)
def test_one_or_two_layers(count, classifier, views):
    batch = random_layers(0, 50, [4] * count, classifier)
    result = result_of("lrc", batch, batch)
    assert (list(result.layers), result.value) == (views, 1)


def test_the_order_of_a_sampled_reference_changes_nothing():
    reference, suite = random_layers(0, 1300, [6, 6, 6]), random_layers(1, 200, [6, 6, 6])
    values = []
    for rows in (torch.arange(1300), torch.randperm(1300)):
        criterion = create_criterion("lrc")
        criterion.fit(Reference.from_activations(reference.take(rows)))
        criterion.update(suite)
        values.append(criterion.result())
    assert values[0].layers == values[1].layers and values[0].total == 3000
    assert values[0].value == pytest.approx(1 - (1000 / 1200) ** 6, abs=0.05)


def test_a_kind_of_input_that_only_early_layers_keep_is_missed():
    def images(seed, dark):
        batch = random_layers(seed, 400, [8, 8, 8])
        batch.layers["l0"][:dark] -= 30
        return batch

    reference = images(0, dark=200)
    with_dark, without = (result_of("lrc:share=0.02", images(1, dark), reference) for dark in (200, 0))
    assert with_dark.layers["l0"].value > 0.95 and without.layers["l0"].value == pytest.approx(0.5, abs=0.02)
    assert without.layers["l2"].value > 0.95


def test_rounding_moves_nothing_with_constant_neurons_and_copies():
    values = torch.arange(10.0).repeat(3)[:, None]
    reference = Activations({"a": torch.cat([values, 5 + 1e-6 * torch.randn(30, 1)], 1), "b": torch.ones(30, 2)})
    suite = Activations({name: rows[:5] * (1 + 2e-6) for name, rows in reference.layers.items()})
    result = result_of("lrc", suite, reference)
    assert (result.covered, result.total) == (15, 30)


def test_layers_that_only_some_inputs_reach():
    full = random_layers(0, 40, [4, 4, 4])
    builder = ReferenceBuilder()
    builder.add(full.take(slice(20)), torch.arange(20))
    builder.add(Activations({name: full.layers[name][20:] for name in ("l0", "l2")}), torch.arange(20, 40))
    criterion = create_criterion("lrc")
    criterion.fit(builder.finish())
    criterion.update(Activations({"l0": full.layers["l0"]}))
    assert {name: view.value for name, view in criterion.result().layers.items()} == {"l0": 1, "l2": 0}


@pytest.mark.parametrize(("rows", "reason"), [(np.arange(9), "needs 10 anchors and has 9"), (np.ones(20), "varies")])
def test_unsuitable_references(rows, reason):
    with pytest.raises(CannotFit, match=reason):
        fitted("lrc", layer(rows[:, None]))


def test_parts_with_other_anchors_are_not_merged():
    reference = random_layers(0, 1100, [3])
    other = create_criterion("lrc")
    other.fit(Reference.from_activations(reference))
    with pytest.raises(NncovError, match="other anchors"):
        fitted("lrc", reference).merge(other)
