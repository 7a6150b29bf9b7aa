"""ONNX files and exported programs."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import nncov
from tests.support import outside
from tests.support.awkward import Wired
from tests.support.spy import assert_same, trace_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (70, 28, 28), dtype=np.uint8)


def exported(module, x, path, batch=None, **options):
    axes = {"dynamic_axes": None if batch else {"x": {0: "batch"}}, "input_names": ["x"], "dynamo": False}
    torch.onnx.export(module.eval(), (x[: batch or 2],), path, **{**axes, **options})
    return path


@pytest.fixture(scope="module")
def lenet():
    return nncov.train("zoo:lenet5", (PIXELS, np.arange(70) % 3), epochs=30).model.module


@pytest.fixture(scope="module")
def lenet_file(lenet, tmp_path_factory):
    return exported(lenet, torch.rand(2, 1, 28, 28), tmp_path_factory.mktemp("onnx") / "lenet.onnx")


def graph(path, nodes, shape, weights, opset=13):
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    # Old files list their weights as inputs too.
    inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in stored if opset < 9]
    made = [helper.make_node(kind, ins.split(), [out], name=out, **more) for kind, ins, out, more in nodes]
    whole = helper.make_graph(
        made, "g", inputs, [helper.make_tensor_value_info(made[-1].name, TensorProto.FLOAT, None)], stored
    )
    onnx.save(
        helper.make_model(whole, opset_imports=[helper.make_opsetid("", opset)], ir_version=3 if opset < 9 else 8), path
    )
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"opset_version": 7},
        {"batch": 1},
        {"batch": 4},
        {"dynamo": True, "dynamic_axes": None, "dynamic_shapes": [{0: "n"}]},
    ],
    ids=str,
)
def test_an_exported_lenet_gives_the_coverage_of_its_source(lenet, tmp_path, options):
    path = exported(lenet, torch.rand(4, 1, 28, 28), tmp_path / "a.onnx", **options)
    for reduce in ("mean", "max", "none"):
        assert_same(values_of(path, PIXELS[:7], reduce=reduce), values_of(lenet, PIXELS[:7], reduce=reduce))
    ours, source = (nncov.measure(model, PIXELS[40:], train=PIXELS[:40]) for model in (path, lenet))
    assert [r.value for r in ours.criteria] == pytest.approx([r.value for r in source.criteria], rel=0.005)
    assert_same({"t": trace_of(path, PIXELS[:7])}, {"t": trace_of(lenet, PIXELS[:7])})
    for a, b in zip(*(values_of(m, PIXELS[:7], activations=True).values() for m in (path, lenet)), strict=True):
        torch.testing.assert_close(a, b)


@pytest.mark.parametrize("opset", [6, 13])
@pytest.mark.parametrize("flat", [False, True])
def test_channels_last_or_flat_with_a_bias_add_and_a_softmax(tmp_path, opset, flat):
    pixels = RNG.integers(0, 256, (6, 5, 5, 3), dtype=np.uint8)
    weights = {"k": (4, 3, 5, 5), "kb": (4, 1, 1), "w": (75 if flat else 4, 3), "b": (3,)}
    weights = {name: RNG.normal(size=shape).astype(np.float32) / 4 for name, shape in weights.items()}
    old = {"broadcast": 1} if opset < 7 else {}
    front = [
        ("Transpose", "x", "t", {"perm": [0, 3, 1, 2]}),
        ("Conv", "t k", "conv", {}),
        ("Add", "conv kb", "c", old),
        ("Flatten", "c", "f", {}),
    ]
    nodes = [("MatMul", "x w" if flat else "f w", "dense", {}), ("Add", "dense b", "z", old), ("Softmax", "z", "p", {})]
    path = graph(
        tmp_path / "a.onnx", ([] if flat else front) + nodes, [1, 75] if flat else [1, 5, 5, 3], weights, opset
    )
    hidden = np.einsum("nhwc,ochw->no", pixels / 255, weights["k"]) + weights["kb"][:, 0, 0]
    logits = (pixels.reshape(6, -1) / 255 if flat else hidden) @ weights["w"] + weights["b"]
    found = values_of(path, pixels)
    np.testing.assert_allclose(found["dense"], logits, atol=1e-5)
    assert list(found) == ["conv", "dense"][flat:] and (flat or np.allclose(found["conv"], hidden, atol=1e-5))
    confidence = nncov.measure(path, pixels / np.float32(255), criteria="nc").table.scores["confidence"]
    np.testing.assert_allclose(confidence, torch.tensor(logits).softmax(1).amax(1), atol=1e-5)


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_int8_graphs(lenet, lenet_file, tmp_path, kind):
    x, path = PIXELS[:, None] / np.float32(255), tmp_path / "int8.onnx"

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if kind == "dynamic":
        quantization.quantize_dynamic(lenet_file, path, **unsigned)
    else:
        form = quantization.QuantFormat[kind]
        quantization.quantize_static(
            lenet_file, path, Calibration(), form, activation_type=unsigned["weight_type"], **unsigned
        )
    found, expected = values_of(path, x, batch_size=70), values_of(lenet, x)
    # A static quantiser folds each ReLU into the rounding before it.
    if kind != "dynamic":
        expected = dict(
            zip(expected, [*values_of(lenet, x, activations=True).values(), expected["linear"]], strict=True)
        )
    assert list(found) == list(expected)
    assert all((found[name] - v).abs().max() < 0.05 * v.abs().max() for name, v in expected.items())
    np.testing.assert_allclose(found["linear"], onnxruntime.InferenceSession(path).run(None, {"x": x})[0], atol=1e-6)
    assert (trace_of(path, x) - trace_of(lenet, x)).abs().max() < 0.05 * trace_of(lenet, x).max()


@pytest.mark.parametrize("batch", [None, 1])
def test_recurrent_and_attention_graphs(tmp_path, batch):
    parts = {"rnn": nn.LSTM(4, 3, batch_first=True, bidirectional=True), "mix": nn.Linear(6, 5), "out": nn.Linear(5, 1)}
    model = Wired(lambda m, x: m.out(m.mix(m.rnn(x)[0].transpose(0, 1)).mean(0)).sigmoid(), **parts)
    x = torch.randn(5, 5, 4)
    path = exported(model, x, tmp_path / "a.onnx", batch)
    assert_same(values_of(path, x), values_of(model, x))
    assert nncov.measure(path, x, criteria="nc").classes == 2


def test_a_scikit_learn_pipeline_on_a_table(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = pandas.DataFrame({"size": RNG.normal(size=90).astype(np.float32), "kind": RNG.choice(["a", "b"], 90)})
    y = np.where((frame["size"] > 0) == (frame["kind"] == "a"), "yes", "no")
    columns = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["kind"]))
    pipeline = make_pipeline(columns, MLPClassifier((8,), max_iter=300, random_state=0)).fit(frame, y)
    onnx.save(to_onnx(pipeline, frame[:1]), path := tmp_path / "a.onnx")
    run = nncov.measure(path, frame.assign(label=y), criteria="nc")
    assert [layer.neurons for layer in run.layers] == [8, 1] and run.accuracy == pipeline.score(frame, y)
    found = nncov.fuzz(path, frame.assign(label=y), free="kind", budget=200, out=tmp_path / "out")
    rows = pandas.read_json(tmp_path / "out" / "findings.jsonl", lines=True)
    assert (
        len(rows) == found.distinct_failures > 0
        and (pipeline.predict(rows[["size", "kind"]]) != y[rows["nncov_source"]]).all()
    )


def test_a_published_transformer_with_its_tokenizer():
    from huggingface_hub import hf_hub_download

    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["short", "a rather longer sentence , with padding beside it", "a b"],
    )
    source = outside.hub_model(f"hf:{name}")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    found, expected = values_of(path, texts, encode=f"hf:{name}"), values_of(source, texts)
    del expected["pooler.dense"]
    assert len(found) == 36 and all(
        any(v.shape == w.shape and v.allclose(w, atol=1e-4) for w in expected.values()) for v in found.values()
    )


def test_the_commands(cli, digits, demo, model_flags, tmp_path):
    exported(digits[0].module, torch.rand(2, 1, 8, 8), tmp_path / "a.onnx")
    data = ["--test", demo / "full.npz", "--limit", 100, "--json", "-"]
    for command, key, more in [("rank", "order", ["--by", "margin"]), ("minimize", "kept", ["-c", "tknc"])]:
        ours, source = (
            json.loads(cli(command, *model, *data, *more)[1])[key] for model in (["--model", "a.onnx"], model_flags)
        )
        assert ours[:20] == source[:20]
    assert (
        json.loads(cli("fuzz", *model_flags, *data, "--against", "a.onnx", "--budget", 300)[1])["distinct_failures"]
        == 0
    )
    for command in ("attack", "robustness"):
        code, _, err = cli(command, "--model", "a.onnx", *data)
        assert code == 1 and "has no gradients" in err and "ONNX" in err


def test_bad_files(lenet_file, tmp_path, monkeypatch):
    onnx.save(onnx.load(lenet_file), path := tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    assert_same(values_of(path, PIXELS[:3]), values_of(lenet_file, PIXELS[:3]))
    (tmp_path / "a.data").write_bytes(b"short")
    with pytest.raises(nncov.NncovError, match=r"a\.data, which is truncated"):
        nncov.load_model(path)
    (tmp_path / "a.data").unlink()
    with pytest.raises(nncov.NncovError, match=r"a\.data, which is missing"):
        nncov.load_model(path)
    for name in ("b.onnx", "b.pt2"):
        (tmp_path / name).write_bytes(lenet_file.read_bytes()[:999])
        with pytest.raises(nncov.NncovError, match="Export it again"):
            nncov.load_model(tmp_path / name)
    with pytest.raises(nncov.NncovError, match="takes 28x28 images"):
        nncov.measure(lenet_file, PIXELS[:, :20])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(nncov.NncovError, match=r"pip install '.\[onnx\]'"):
        nncov.load_model(lenet_file)


@pytest.mark.parametrize(("batch", "decomposed"), [(None, False), (None, True), (1, False), (4, False)])
def test_an_exported_program(lenet, tmp_path, batch, decomposed):
    shapes = None if batch else [{0: torch.export.Dim("batch")}]
    program = torch.export.export(lenet.eval(), (torch.rand(batch or 2, 1, 28, 28),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decomposed else program, path := tmp_path / "a.pt2")
    found, expected = values_of(path, PIXELS[:7]), values_of(lenet, PIXELS[:7])
    assert list(found) == list(expected) and nncov.measure(path, PIXELS[:7], criteria="nc").warnings == ()
    assert_same(found, expected)
    ours, source = (nncov.attack(model, PIXELS[:7], attacks="fgsm:eps=0.3").examples.x for model in (path, lenet))
    assert len(ours) == len(source) and (ours != source).mean() < 0.01
