"""Checkpoints as Lightning, timm, torchvision and plain scripts save them."""

import argparse
import collections
import datetime
import enum
import pathlib
import re

import numpy as np
import pytest
import torch
from torch import nn

import nncov
from tests.support.awkward import mlp
from tests.support.spy import values_of

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def load(content, weights="last.pt", **save_options):
    torch.save(content, "last.pt", **save_options)
    return nncov.load_model(mlp(), weights=weights)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: [m.state_dict(), torch.optim.Adam(m.parameters()).state_dict(), 3],
        lambda m: {"models": [m.state_dict()], "rng": torch.get_rng_state()},
        lambda m: {"classifier": m.state_dict(), "generator": nn.Linear(2, 2).state_dict()},
        lambda m: {**m.state_dict(), "epoch": 3},
        lambda m: torch.optim.swa_utils.AveragedModel(m).state_dict(),
        lambda m: {"state_dict": m.state_dict(), "state_dict_ema": prefixed("module.", m)},
        lambda m: {key.replace(".", ".module."): value for key, value in m.state_dict().items()},
    ],
    ids=["list", "nested list", "two networks", "epoch", "SWA", "equal copies", "parallel parts"],
)
def test_the_one_set_of_weights_that_fits_is_loaded(wrap):
    trained = mlp()
    model = load(wrap(trained))
    assert torch.equal(model.module(X), trained(X))
    assert (model.warnings, model.assumptions) == ((), ())


@pytest.mark.parametrize("prefix", ["", "model."])
def test_entries_of_the_loss_are_left_out_and_listed(prefix):
    trained = mlp()
    model = load({"state_dict": prefixed(prefix, trained) | {"criterion.weight": torch.ones(3)}})
    assert torch.equal(model.module(X), trained(X)) and not model.warnings
    (assumption,) = nncov.measure(model, X, criteria="nc", task="other").assumptions
    assert assumption.about == "weights" and "criterion.weight" in assumption.message


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        (lambda m: {"state_dict": prefixed("net.", m) | prefixed("head.", nn.Linear(3, 2))}, "head.weight"),
        (lambda m: {"model": m.state_dict(), "ema": {"shadow_params": list(mlp().parameters())}}, "shadow_params"),
    ],
)
def test_other_unused_weights_are_warned_of_until_confirmed(extra, name):
    (warning,) = load(extra(mlp())).warnings
    assert warning.code == "weights-unused" and name in warning
    assert not nncov.load_model(mlp(), weights=re.search("weights='(.*)'", warning)[1]).warnings


@pytest.mark.parametrize(
    ("wrap", "paths"),
    [
        (
            lambda a, b: {"state_dict": a.state_dict(), "state_dict_ema": b.state_dict()},
            ["state_dict", "state_dict_ema"],
        ),
        (lambda a, b: {"model": a.state_dict(), "model_ema": prefixed("module.", b)}, ["model", "model_ema.module"]),
        (lambda a, b: {"s": prefixed("net.", a) | prefixed("ema.module.", b)}, ["s.net", "s.ema.module"]),
        (lambda a, b: a.state_dict() | prefixed("ema.", b), [".", "ema"]),
        (lambda a, b: [a.state_dict(), b.state_dict()], ["0", "1"]),
    ],
    ids=["timm", "torchvision", "Lightning", "copy inside", "list"],
)
def test_two_sets_of_weights_need_a_choice(wrap, paths):
    modules = [mlp(), mlp()]
    with pytest.raises(nncov.NncovError, match="2 different sets") as error:
        load(wrap(*modules))
    for module, path in zip(modules, paths, strict=True):
        assert f"'last.pt:{path}'" in str(error.value)
        run = nncov.measure(mlp(), X, weights=f"last.pt:{path}", criteria="nc")
        assert run.origin.weights == nncov.measure(module, X, criteria="nc").origin.weights and not run.warnings
    with pytest.raises(nncov.NncovError, match="no weights under 'best'"):
        nncov.load_model(mlp(), weights="last.pt:best")


class Stage(enum.Enum):
    FIT = 1


class AttributeDict(dict):
    pass


class Settings:
    def __init__(self):
        self.rate = 0.1

    def __setstate__(self, state):
        raise AssertionError("Code of the checkpoint's classes must not run.")


USUAL_METADATA = [
    argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
    np.float64(0.9),
    np.arange(3),
    datetime.datetime(2020, 1, 1),
    collections.defaultdict(list, loss=[0.5]),
    collections.deque([1.0], maxlen=5),
]


@pytest.mark.parametrize("is_zip", [True, False])
def test_metadata_is_skipped_without_running_its_code(is_zip):
    trained = mlp()
    metadata = [*USUAL_METADATA, Stage.FIT, AttributeDict(lr=1), Settings(), nn.MSELoss()] if is_zip else USUAL_METADATA
    allowed = set(torch.serialization.get_safe_globals())
    model = load({"state_dict": trained.state_dict(), "meta": metadata}, _use_new_zipfile_serialization=is_zip)
    assert torch.equal(model.module(X), trained(X))
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_whole_model_or_a_function_is_refused_by_name():
    with pytest.raises(nncov.NncovError, match=r"pickled objects, such as torch\.nn"):
        load({"model": mlp()})
    with pytest.raises(nncov.NncovError, match=r"pickled objects, such as builtins\.print"):
        load({"model": mlp().state_dict(), "log": print})


def test_densenet_keys_of_the_published_files():
    def build():
        layer = nn.Sequential(collections.OrderedDict(conv1=nn.Linear(4, 3)))
        return nn.Sequential(collections.OrderedDict(denselayer1=layer))

    trained = build()
    torch.save({key.replace("conv1", "conv.1"): value for key, value in trained.state_dict().items()}, "old.pth")
    assert torch.equal(nncov.load_model(build(), weights="old.pth").module(X), trained(X))


def test_googlenet_with_a_new_head_beside_the_old_auxiliary_ones_and_no_input_transform():
    import torchvision

    trained = torchvision.models.googlenet(init_weights=False).eval()
    trained.fc = nn.Linear(1024, 3)
    torch.save(trained.state_dict(), "own.pt")
    x = torch.rand(1, 3, 32, 32)
    options = {"weights": "own.pt", "mean": 0, "std": 1, "image_size": 32}
    guessed = nncov.load_model("torchvision:googlenet", **options)
    assert guessed.module.transform_input and guessed.warnings[0].code == "input-transform-guessed"
    stated = nncov.load_model("torchvision:googlenet:transform_input=false", **options)
    assert torch.equal(stated.module.eval()(x), trained(x)) and not stated.warnings
    first, second = (nncov.measure(model, x, criteria="nc", layers="fc").origin for model in (guessed, stated))
    assert [difference.key for difference in first.differences(second)] == ["model"]


@pytest.mark.parametrize("spec", ["timm:test_resnet", "torchvision:squeezenet1_1"])
def test_image_channels_follow_the_weights(spec):
    import timm
    import torchvision

    if spec.startswith("timm"):
        trained = timm.create_model("test_resnet", in_chans=1, num_classes=3)
    else:
        trained = torchvision.models.squeezenet1_1(num_classes=3)
        trained.features[0] = nn.Conv2d(1, 64, 3, stride=2)
    torch.save(trained.state_dict(), "grey.pt")
    x = torch.rand(3, 1, 32, 32)
    model = nncov.load_model(spec, weights="grey.pt", mean=0, std=1, image_size=32)
    torch.testing.assert_close(values_of(model, x), values_of(trained, x))
    assert not model.assumptions
    assert nncov.load_model(spec, weights="grey.pt").assumptions[0].option == "mean"
