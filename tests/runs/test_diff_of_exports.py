"""A model is compared with its own ONNX export."""

import numpy as np
import pytest
import torch
from PIL import Image

import nncov

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    timm = pytest.importorskip("timm")
    pytest.importorskip("onnxruntime")
    root = tmp_path_factory.mktemp("export")
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(module.state_dict(), root / "weights.pt")
    torch.onnx.export(module, (torch.rand(1, *module.pretrained_cfg["input_size"]),), root / "model.onnx", dynamo=False)
    (root / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 20, 30, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(root / "images" / f"{index}.png")
    return root


def measure(model, folder, **options):
    return nncov.measure(model, folder / "images", train=folder / "images", criteria="nc", **options)


def codes(result):
    return {warning.code for warning in result.warnings}


def test_inputs_are_matched_by_file_and_gates_are_on_predictions(folder):
    original = measure("timm:test_resnet", folder, weights=folder / "weights.pt")
    assert "inputs-matched-by-file" in codes(
        nncov.diff(original, measure(folder / "model.onnx", folder, image_size=160))
    )

    exported = measure(folder / "model.onnx", folder, preprocessing="timm:test_resnet")
    assert exported.table.scores["confidence"] == pytest.approx(original.table.scores["confidence"], abs=1e-5)
    comparison = nncov.diff(original, exported, max_drop=0)
    assert "neurons-differ" in codes(comparison) and "inputs-matched-by-file" not in codes(comparison)
    assert [gate.name for gate in comparison.gates] == ["agreement"] and comparison.passed
