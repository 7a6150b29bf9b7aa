"""The scaling, shapes, types, weights and labels of exported graphs, each compared with plain NumPy or torch."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import nncov
from tests.support.spy import trace_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (6, 1, 4, 4), dtype=np.uint8)
DENSE = [("Flatten", "scaled", "flat", {}), ("MatMul", "flat w", "y", {})]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def save_graph(nodes, inputs, weights, outputs=None):
    """Save (operator, inputs, outputs, attributes) rows. `inputs` is the shape of x, or (type, shape) by name."""
    if not isinstance(inputs, dict):
        inputs = {"x": ("FLOAT", inputs)}
    outputs = outputs or {"y": "FLOAT"}
    graph = helper.make_graph(
        [helper.make_node(kind, ins.split(), outs.split(), outs.split()[0], **more) for kind, ins, outs, more in nodes],
        "model",
        [helper.make_tensor_value_info(name, getattr(TensorProto, t), shape) for name, (t, shape) in inputs.items()],
        [helper.make_tensor_value_info(name, getattr(TensorProto, t), None) for name, t in outputs.items()],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")
    return "model.onnx"


def assert_layer(path, data, expected, name="y", **options):
    for batch_size in (1, 5):
        values = values_of(path, data, batch_size=batch_size, **options)[name]
        np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-3)


def codes(run):
    return [warning.code for warning in run.warnings]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("Div", 255)], lambda x: x / 255),
        ([("Mul", 1 / 127.5), ("Sub", 1)], lambda x: x / 127.5 - 1),
        ([("Sub", 123), ("Div", 58)], lambda x: (x - 123) / 58),
        ([("Add", -104)], lambda x: x - 104),
        # These take 0 to 1.
        ([("Sub", 0.5), ("Div", 0.25)], lambda x: (x / 255 - 0.5) / 0.25),
        ([("Mul", 255), ("Sub", 123), ("Div", 58)], lambda x: (x - 123) / 58),
    ],
)
def test_pixels_are_scaled_once(steps, expected):
    nodes = [(kind, f"v{at} c{at}", f"v{at + 1}", {}) for at, (kind, _) in enumerate(steps)]
    nodes = [("Identity", "x", "v0", {}), *nodes, ("Identity", f"v{len(steps)}", "scaled", {}), *DENSE]
    weights = {f"c{at}": np.float32(value) for at, (_, value) in enumerate(steps)} | {"w": normal(16, 3)}
    path = save_graph(nodes, ["N", 1, 4, 4], weights)
    assert_layer(path, PIXELS, expected(PIXELS.reshape(6, 16).astype(float)) @ weights["w"])


def test_the_guess_about_scaling_is_stated_and_can_be_overridden():
    w = normal(16, 3)
    path = save_graph([("Div", "x top", "scaled", {}), *DENSE], ["N", 1, 4, 4], {"top": np.float32(255), "w": w})
    right = PIXELS.reshape(6, 16) / 255 @ w
    assert_layer(path, PIXELS.astype(np.float32), right)
    assert_layer(path, PIXELS, right, std=1 / 255)
    assert_layer(path, PIXELS, right / 255, std=1)
    assumptions = nncov.measure(path, PIXELS, criteria="nc").assumptions
    assert [each.option for each in assumptions if "its own pixels" in each.message] == ["std"]
    assert codes(nncov.measure(path, PIXELS.astype(np.float32), criteria="nc")) == []
    assert codes(nncov.measure(path, PIXELS / np.float32(255), criteria="nc")) == ["pixels-scaled-twice"]
    assert codes(nncov.measure(path, PIXELS, criteria="nc", mean=0.5, std=0.5)) == ["pixels-scaled-twice"]
    source = nn.Sequential(nn.Flatten(), nn.Linear(16, 3, bias=False))
    source[1].weight.data = torch.tensor(w.T)
    assert nncov.fuzz(source, PIXELS, against=path, budget=100, channels="first").distinct_failures == 0


def test_an_integer_input_gets_whole_pixels():
    w = normal(16, 3)
    nodes = [("Cast", "x", "scaled", {"to": TensorProto.FLOAT}), *DENSE]
    assert_layer(save_graph(nodes, {"x": ("INT32", ["N", 1, 4, 4])}, {"w": w}), PIXELS, PIXELS.reshape(6, 16) @ w)


def save_reshaping_graph(takes, w):
    rows = np.array([len(w)] if len(takes) == 1 else [-1, len(w)])
    return save_graph([("Reshape", "x rows", "flat", {}), DENSE[1]], takes, {"rows": rows, "w": w})


@pytest.mark.parametrize(
    ("takes", "has"),
    [
        ([1, 1, 1, 5], [5]),
        ([5], [5]),
        ([4, 5], [4, 5]),
        ([1, 1, 28, 28], [784]),
        (["N", 784, 1], [28, 28]),
        (["N", 6, 7], [1, 6, 7]),
        ([4, 1, 5], [5]),
        ([1, 2, 3, 5], [6, 5]),
        ([1, 1, 3, 6, 6], [3, 6, 6]),
    ],
    ids=str,
)
def test_the_same_values_in_another_shape(takes, has):
    x = normal(6, *has)
    w = normal(x[0].size, 3)
    assert_layer(save_reshaping_graph(takes, w), x, x.reshape(6, -1) @ w)


@pytest.mark.parametrize("takes", [["N", 5, 6], [5, 6]], ids=str)
def test_transposed_inputs_are_not_reshaped(takes):
    with pytest.raises(nncov.NncovError, match="fails on inputs of shape"):
        values_of(save_reshaping_graph(takes, normal(30, 3)), normal(7, 6, 5))


def test_flat_rows_of_colour_images_need_their_order():
    images = normal(6, 3, 5, 5)
    w = normal(75, 3)
    path = save_reshaping_graph(["N", 3, 5, 5], w)
    with pytest.raises(nncov.NncovError, match="channels='first' or channels='last'"):
        values_of(path, images.reshape(6, -1))
    assert_layer(path, images.reshape(6, -1), images.reshape(6, -1) @ w, channels="first")
    assert_layer(path, images.transpose(0, 2, 3, 1).reshape(6, -1), images.reshape(6, -1) @ w, channels="last")


@pytest.mark.parametrize(
    ("node", "takes"),
    [
        (("MatMul", "left x", "y", {}), ["N", 5, 1]),
        (("MatMul", "left x", "y", {}), [5]),
        (("Gemm", "left x", "y", {"transB": 1}), ["N", 5]),
        (("Gemm", "left x", "y", {"transB": 1}), [1, 5]),
    ],
    ids=str,
)
def test_weights_on_the_left(node, takes):
    x = normal(6, 5)
    left = normal(4, 5)
    path = save_graph([node], takes, {"left": left})
    assert_layer(path, x, x @ left.T, task="other")
    np.testing.assert_allclose(trace_of(path, x, task="other"), x)


def test_a_scalar_input():
    x = normal(6, 5)
    gain = normal(6)
    w = normal(5, 3)
    nodes = [("Mul", "x gain", "flat", {}), DENSE[1]]
    path = save_graph(nodes, {"x": ("FLOAT", ["N", 5]), "gain": ("FLOAT", [])}, {"w": w})
    assert_layer(path, {"x": x, "gain": gain}, x * gain[:, None] @ w)


def test_bfloat16_inputs_and_outputs():
    x = normal(6, 5)
    w = normal(5, 3)
    nodes = [
        ("Cast", "x", "flat", {"to": TensorProto.FLOAT}),
        DENSE[1],
        ("Cast", "y", "z", {"to": TensorProto.BFLOAT16}),
    ]
    path = save_graph(nodes, {"x": ("BFLOAT16", ["N", 5])}, {"w": w}, {"z": "BFLOAT16"})
    expected = torch.tensor(x).bfloat16().float().numpy() @ w
    assert_layer(path, x, expected)
    assert nncov.measure(path, (x, expected.argmax(1)), criteria="nc").accuracy == 1


def test_external_weights_behind_links(tmp_path):
    x = normal(6, 100)
    w = normal(100, 3)
    proto = onnx.load(save_graph([("MatMul", "x w", "y", {})], ["N", 100], {"w": w}))
    blobs = tmp_path / "blobs"
    snapshot = tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(proto, blobs / "a.onnx", save_as_external_data=True, location="a.data")
    for name, blob in [("a.onnx", "1f"), ("a.data", "2e")]:
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_layer(snapshot / "a.onnx", x, x @ w)
    (blobs / "1f").replace(snapshot / "a.onnx")
    with pytest.raises(nncov.NncovError, match="link that leaves the model's folder"):
        nncov.load_model(snapshot / "a.onnx")


@pytest.mark.parametrize("classes", [[-1, 1], [1, 2, 3], ["b", "a", "c"]], ids=str)
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_the_classes_of_a_scikit_learn_classifier(kind, zipmap, classes):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier

    x = normal(30, 4)
    y = np.array(classes)[x[:, : len(classes)].argmax(1)]
    fitted = (LogisticRegression() if kind == "linear" else MLPClassifier((4,), max_iter=5, random_state=0)).fit(x, y)
    onnx.save(to_onnx(fitted, x[:1], options={"zipmap": zipmap}), "model.onnx")
    assert list(nncov.load_model("model.onnx").classes.names.values()) == [str(name) for name in fitted.classes_]
    run = nncov.measure("model.onnx", x, criteria="nc")
    assert (fitted.classes_[run.table.predicted] == fitted.predict(x)).all() and codes(run) == []
    assert nncov.measure("model.onnx", (x, y), criteria="nc").accuracy == fitted.score(x, y)


def test_a_graph_that_returns_only_its_labels():
    x = normal(6, 5)
    weights = {"w": normal(5, 3), "classes": np.array([7, 3, 5])}
    nodes = [("MatMul", "x w", "y", {}), ("ArgMax", "y", "top", {"axis": 1}), ("Gather", "classes top", "label", {})]
    path = save_graph(nodes, ["N", 5], weights, {"label": "INT64"})
    assert nncov.load_model(path).classes.names == {0: "7", 1: "3", 2: "5"}
    assert nncov.measure(path, x, criteria="nc").table.predicted.tolist() == (x @ weights["w"]).argmax(1).tolist()


def test_labels_that_do_not_follow_the_scores():
    weights = {"w": normal(5, 2), "classes": np.array([-1, 1])}
    nodes = [("MatMul", "x w", "y", {}), ("Neg", "y", "z", {}), ("ArgMax", "z", "top", {"axis": 1})]
    nodes.append(("Gather", "classes top", "label", {}))
    path = save_graph(nodes, ["N", 5], weights, {"label": "INT64", "y": "FLOAT"})
    assert codes(nncov.measure(path, normal(6, 5), criteria="nc")) == ["onnx-label-differs"]


class ScalesPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((1, 1, 1), 120.0))
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        return self.out(((x - self.mean) / 60).flatten(1))


@pytest.mark.parametrize(("least", "most", "factor"), [(1, 4, 1), (1, 3, 1), (8, 64, 1), (2, 8, 2)])
def test_a_program_with_a_range_of_batch_sizes(least, most, factor):
    model = ScalesPixels().eval()
    size = torch.export.Dim("n", min=least, max=most)
    shapes = [{0: size if factor == 1 else factor * size}]
    program = torch.export.export(model, (torch.rand(most * factor, 1, 4, 4),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    pixels = RNG.integers(0, 256, (71, 1, 4, 4), dtype=np.uint8)
    expected = model(torch.tensor(pixels)).detach()
    for batch_size in (None, 70):
        torch.testing.assert_close(values_of("model.pt2", pixels, batch_size=batch_size)["out"], expected)
    attacked = nncov.attack("model.pt2", (pixels[:9], expected[:9].argmax(1)), attacks="fgsm:eps=0.3")
    source = nncov.attack(
        model, (pixels[:9], expected[:9].argmax(1)), attacks="fgsm:eps=0.3", std=1 / 255, channels="first"
    )
    assert len(attacked.examples.x) and np.array_equal(attacked.examples.x, source.examples.x)


def test_a_graph_that_scales_its_pixels_does_not_get_another_models_normalisation():
    w = normal(16, 3)
    nodes = [("Div", "x half", "shrunk", {}), ("Sub", "shrunk one", "scaled", {}), *DENSE]
    path = save_graph(nodes, ["N", 1, 4, 4], {"half": np.float32(127.5), "one": np.float32(1), "w": w})
    source = nn.Sequential(nn.Flatten(), nn.Linear(16, 3, bias=False))
    source[1].weight.data = torch.tensor(w.T)
    options = {"mean": 0.5, "std": 0.5, "channels": "first"}
    campaign = nncov.fuzz(source, PIXELS, against=path, budget=100, **options)
    assert (campaign.seeds_set_aside, campaign.distinct_failures) == (0, 0)
    findings = len(nncov.attack(source, PIXELS, attacks="fgsm", eps=0.3, out="findings", **options).findings)
    replay = nncov.replay("findings", path)
    assert findings and (replay.still_failing, replay.originals_wrong, replay.warnings) == (findings, 0, ())


def test_a_profile_that_may_be_of_pixels_scaled_twice_is_refused():
    weights = {"top": np.float32(255), "w": normal(16, 3)}
    path = save_graph([("Div", "x top", "scaled", {}), *DENSE], ["N", 1, 4, 4], weights)
    profile = nncov.fit(path, PIXELS)
    assert nncov.measure(path, PIXELS, profile=profile, criteria="nbc")["nbc"].value == 0
    as_in_format_1 = replace(profile, assumptions=())
    assert nncov.measure(path, PIXELS.astype(np.float32), profile=as_in_format_1, criteria="nbc")["nbc"].value == 0
    with pytest.raises(nncov.NncovError, match="scaled twice"):
        nncov.measure(path, PIXELS, profile=as_in_format_1, criteria="nbc")
