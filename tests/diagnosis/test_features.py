import numpy as np
import pytest

from nncov.runs.features import FeatureLayout, LayerShape


def make_layout(widths, has_spread=False):
    return FeatureLayout(tuple(LayerShape(f"layer{i}", width, has_spread) for i, width in enumerate(widths)))


def make_activations(layout, inputs):
    rng = np.random.default_rng(0)
    return {layer.name: rng.random((inputs, layer.neurons), dtype=np.float32) for layer in layout.layers}


@pytest.mark.parametrize("widths", [[1], [40_000], [64, 256, 2048] * 18, [8] * 1000])
def test_an_input_takes_at_most_1664_bytes_and_the_views_cover_them(widths):
    layout = make_layout(widths, has_spread=True)
    activations = make_activations(layout, 2)
    features = layout.encode(activations, activations)
    assert features[0].nbytes <= 1664
    columns = np.arange(features.shape[1])
    assert np.hstack([columns[view] for view in layout.views.values()]).tolist() == columns.tolist()


def test_features_do_not_depend_on_the_batch():
    layout = make_layout([5000, 30, 700], has_spread=True)
    activations = make_activations(layout, 9)
    single = {name: values[4:5] for name, values in activations.items()}
    assert np.array_equal(layout.encode(single, single)[0], layout.encode(activations, activations)[4])


def test_a_narrow_layer_keeps_its_means_and_the_logarithms_of_its_spreads():
    features = make_layout([2], has_spread=True).encode(
        {"layer0": np.array([[0.5, -3]])}, {"layer0": np.array([[0, 2.0]])}
    )
    assert features[0] == pytest.approx([0.5, -3, np.log(0.01), np.log(2.01)], rel=1e-3)


def test_every_neuron_of_a_wide_layer_reaches_one_feature():
    features = make_layout([1000]).encode({"layer0": np.eye(1000)})
    assert (np.abs(features).sum(axis=1) == 1).all()


def test_huge_values_keep_their_order_and_others_stay_finite():
    features = make_layout([6]).encode({"layer0": np.array([[1e4, 1e5, 1e6, 3e38, np.inf, np.nan]])})[0]
    assert np.isfinite(features).all()
    assert (np.diff(features[:4]) > 0).all()
