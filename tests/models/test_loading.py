import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import nncov
from tests.support import outside
from tests.support.awkward import mlp
from tests.support.spy import values_of

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "sizes_of_net.py").write_text("CLASSES = 3\n")
    (tmp_path / "my_net.py").write_text(
        "from torch import nn\nfrom sizes_of_net import CLASSES\n"
        "def build(): return nn.Linear(4, CLASSES)\n"
        "ready = build()\nnumber = 3\ndef needy(size): pass\n"
    )
    (tmp_path / "broken.py").write_text("import no_such_package\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("spec", ["my_net.py:build", "my_net.py:ready", "my_net:build"])
def test_factories(project, spec):
    assert nncov.layers(spec, X).neurons == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my_net.py:biuld", "Did you mean 'build'"),
        ("my_net.py:number", "not a torch.nn.Module"),
        ("my_net.py:needy", "no arguments"),
        ("my_net.py", "my_net.py:build"),
        ("missing.py:build", "does not exist"),
        ("broken.py:build", "no_such_package"),
        ("resnet", "zoo:NAME"),
        ("zoo:cifar-resnet2", "Did you mean"),
        ("timm:resnet_18", "Did you mean 'resnet18'"),
        ("torchvision:resnet_18", "Did you mean 'resnet18'"),
        ("torchvision:resnet18.v9", "IMAGENET1K_V1"),
    ],
)
def test_bad_models(project, spec, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.load_model(spec)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(nncov.NncovError, match=r"pip install '\.\[vision\]'"):
        nncov.load_model("timm:resnet18")


def test_a_keras_file_gets_the_route_that_works(tmp_path):
    (tmp_path / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(nncov.NncovError, match="export it to ONNX"):
        nncov.load_model(tmp_path / "model.h5")


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda s: {"state_dict": {f"module.{k}": v for k, v in s.items()}, "epoch": 3},
        lambda s: {"model": {f"_orig_mod.{k}": v for k, v in s.items()}, "optimizer": {}},
        lambda s: {"state_dict": {f"model.net.{k}": v for k, v in s.items()}},
    ],
)
def test_usual_checkpoint_wrappers(tmp_path, wrap):
    trained = mlp()
    torch.save(wrap(trained.state_dict()), tmp_path / "weights.pt")
    assert torch.equal(nncov.load_model(mlp(), weights=tmp_path / "weights.pt").module(X), trained(X))


def test_tied_weights_may_be_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": 2 * torch.eye(4)}, tmp_path / "w.safetensors")
    assert torch.equal(nncov.load_model(model, weights=tmp_path / "w.safetensors").module(X), 4 * X)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (mlp(classes=5), r"2.weight is \(5, 6\), the model's \(3, 6\)"),
        (mlp()[:1], "2 missing"),
        (nn.Sequential(*mlp(), nn.Linear(3, 3)), "2 not in the model"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(tmp_path, other, message):
    save_file(other.state_dict(), tmp_path / "w.safetensors")
    model = mlp()
    before = model(X)
    with pytest.raises(nncov.NncovError, match=message):
        nncov.load_model(model, weights=tmp_path / "w.safetensors")
    assert torch.equal(model(X), before)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_objects_are_never_loaded(tmp_path):
    torch.save({"state_dict": Trap(tmp_path / "ran")}, tmp_path / "model.pt")
    with pytest.raises(nncov.NncovError, match="pickled objects"):
        nncov.load_model(mlp(), weights=tmp_path / "model.pt")
    with pytest.raises(nncov.NncovError, match="pickled model"):
        nncov.load_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "save"), [("w.safetensors", save_file), ("w.pt", torch.save)])
def test_truncated_weights(tmp_path, name, save):
    save(mlp().state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(nncov.NncovError, match="truncated"):
        nncov.load_model(mlp(), weights=tmp_path / name)


@pytest.mark.parametrize(("depth", "parameters"), [(20, 269_722), (32, 464_154), (44, 658_586), (56, 853_018)])
def test_zoo_resnets_have_the_published_size(depth, parameters):
    model = nncov.load_model(f"zoo:cifar-resnet{depth}")
    assert sum(p.numel() for p in model.module.parameters()) == parameters
    assert "untrained" in model.warnings[0] and model.warnings[0].code == "model-untrained"


@pytest.mark.parametrize("source", ["timm", "torchvision"])
def test_hub_models_bring_their_own_preprocessing(tmp_path, source):
    import timm
    import torchvision

    if source == "timm":
        module = timm.create_model("resnet18", num_classes=4).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=module))
    else:
        module = torchvision.models.resnet18(num_classes=4).eval()
        transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    save_file(module.state_dict(), tmp_path / "w.safetensors")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 300, 410, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    expected = module(torch.stack([transform(Image.fromarray(image)) for image in pixels])).detach()
    model = nncov.load_model(f"{source}:resnet18", weights=tmp_path / "w.safetensors")
    for data in (tmp_path, pixels):
        torch.testing.assert_close(values_of(model, data, device="cpu")["fc"], expected, atol=1e-4, rtol=1e-4)


def test_pretrained_resnet18_on_the_photos():
    import timm

    photos = outside.shared("data/imagenet-sample")
    model = outside.hub_model("timm:resnet18.a1_in1k")
    run = nncov.measure(model, photos, classes=photos / "classes.csv", criteria="nc", limit=20)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    x = torch.stack([transform(Image.open(file).convert("RGB")) for file in sorted(photos.glob("*/*.jpg"))[:20]])
    with torch.no_grad():
        predicted = model.module.eval()(x).argmax(1)
    assert run.table.predicted.tolist() == predicted.tolist()
    assert run.accuracy == pytest.approx(float((predicted == 2 * torch.arange(20)).float().mean()))
    assert run.class_name(0) == "tench"
    # The model knows the WordNet ids that the folders are named by.
    assert nncov.measure(model, photos, criteria="nc", limit=3).table.label.tolist() == [0, 2, 4]
