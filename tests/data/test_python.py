"""Arrays, Datasets, loaders, tuples and dicts, and the layout in which they reach the model."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import nncov
from tests.support.awkward import Wired, mlp, small_cnn
from tests.support.spy import assert_same, values_of

X, Y = torch.randn(10, 4, generator=torch.Generator().manual_seed(0)), torch.arange(10) % 3
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 7, 8, 3), dtype=np.uint8)
SCALED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


FORMS = {
    "tensors": lambda: (X, Y),
    "arrays": lambda: (X.double().numpy(), Y.numpy()),
    "list of labels": lambda: (X, Y.tolist()),
    "dataset": lambda: TensorDataset(X, Y),
    "loader": lambda: DataLoader(TensorDataset(X, Y), batch_size=4),
    "generator": lambda: zip(X.split(3), Y.split(3), strict=True),
    "list of samples": lambda: list(zip(X, Y.tolist(), strict=True)),
    "list of batches": lambda: [(X[:7], Y[:7], ["path"] * 7), (X[7:], Y[7:], ["path"] * 3)],
    "iterable dataset": Stream,
    "dict": lambda: {"features": X, "label": Y},
    "dict samples": lambda: DataLoader([{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)], batch_size=3),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_inputs_and_labels(form):
    model = mlp()
    assert_same(values_of(model, FORMS[form]()), {"0": model[0](X), "2": model(X)})
    table = nncov.measure(model, FORMS[form](), limit=8, shard="1/3").table
    assert table.index.tolist() == [1, 4, 7] and table.label.tolist() == [1, 1, 1]
    assert table.predicted.tolist() == model(X[1:8:3]).argmax(1).tolist()


def test_a_limit_ends_an_endless_stream():
    assert nncov.measure(mlp(), iter(lambda: X, None), limit=25).inputs == 25


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.join = nn.Bilinear(4, 4, 3)

    def forward(self, left, right):
        return self.join(left, right)


@pytest.mark.parametrize(
    "data",
    [(X, -X, Y), ((X, -X), Y), [(X, -X, Y)], {"right": -X, "left": X, "id": Y, "y": Y}, TensorDataset(X, -X, Y)],
    ids=["flat", "nested", "batches", "dict", "dataset"],
)
def test_models_with_several_arguments(data):
    model = Pair()
    assert_same(values_of(model, data), {"join": model(X, -X)})
    assert nncov.measure(model, data).table.label.tolist() == Y.tolist()


def test_models_that_take_one_tuple_or_dict():
    out = nn.Linear(4, 3)
    assert_same(values_of(Wired(lambda m, x: m.out(x[0] * x[1]), out=out), ((X, X), Y)), {"out": out(X * X)})
    nested = Wired(lambda m, x: m.out(x["a"] + x["b"]["c"]), out=out)
    assert_same(values_of(nested, {"a": X, "b": {"c": X}}, batch_size=3), {"out": out(2 * X)})


def test_samples_of_different_lengths_need_no_padding():
    model, samples = nn.Linear(4, 3), [(X[:n], 0) for n in (2, 2, 5, 1)]
    assert_same(values_of(model, samples), {"linear": torch.stack([model(x).mean(0) for x, _ in samples])})


def test_an_empty_iterable_scores_zero_with_a_warning():
    run = nncov.measure(mlp(), iter([]), train=torch.randn(50, 4))
    assert {result.value for result in run.criteria} <= {0, None} and run["kmnc"].total == 900
    assert "empty" in run.warnings[0]
    with pytest.raises(nncov.NncovError, match="is empty"):
        nncov.measure(mlp(), X, train=[])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:7]), "7 labels for 10 inputs"),
        (iter(["a sentence"]), "no batch of tensors"),
        (3, "is a int"),
        ((1 / 0 for _ in "x"), "ZeroDivisionError"),
        (iter([(X, ["cat"] * 10)]), "classes="),
    ],
)
def test_bad_python_data(data, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.measure(mlp(), data)


@pytest.mark.parametrize(
    "data",
    [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, SCALED, SCALED.numpy(), [Image.fromarray(p) for p in PIXELS]],
    ids=["8-bit last", "8-bit first", "float last", "tensor", "float first", "PIL"],
)
def test_images_reach_the_model_scaled_normalised_and_channels_first(data):
    model, mean = small_cnn().eval(), torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    found = values_of(model, data, mean=[0.1, 0.2, 0.3], std=2, layers="5")
    assert_same(found, {"5": model((SCALED - mean) / 2)})


def test_grey_images_without_a_channel_axis():
    grey, conv, dense = PIXELS[..., 0], small_cnn(1).eval(), nn.Linear(56, 3)
    assert_same(values_of(conv, grey, layers="5"), {"5": conv(SCALED[:, :1])})
    assert_same(values_of(dense, grey), {"linear": dense(SCALED[:, 0].flatten(1))})


def test_a_model_that_moves_the_channels_itself():
    model = Wired(lambda m, x: m.conv(x.permute(0, 3, 1, 2)), conv=nn.Conv2d(3, 2, 1))
    assert_same(values_of(model, PIXELS), {"conv": model.conv(SCALED).mean((2, 3))})


def test_ambiguous_channels_are_asked_for():
    model, cube = small_cnn().eval(), PIXELS[:, :3, :5]
    with pytest.raises(nncov.NncovError, match="channels='first' or channels='last'"):
        nncov.measure(model, cube)
    x = torch.from_numpy(cube) / 255
    assert_same(values_of(model, cube, channels="first", layers="5"), {"5": model(x)})
    assert_same(values_of(model, cube, channels="last", layers="5"), {"5": model(x.movedim(-1, 1))})


def test_wrong_shapes_name_the_shape():
    with pytest.raises(nncov.NncovError, match=r"shape \(7, 8, 3\).*takes 1 channel"):
        nncov.measure(small_cnn(1), PIXELS)
    with pytest.raises(nncov.NncovError, match="mean= has 2 values"):
        nncov.measure(small_cnn(), PIXELS, mean=[0, 0])
    with pytest.raises(nncov.NncovError, match="takes 32x32 images, and these are 7x8"):
        nncov.measure("zoo:cifar-resnet20", PIXELS)
    assert nncov.measure("zoo:cifar-resnet20", PIXELS, image_size=32).inputs == 6


def test_floats_that_look_unscaled_or_normalised_are_warned_of():
    assert "Only 8-bit" in nncov.measure(small_cnn(), SCALED * 255).warnings[0]
    assert "normalised twice" in nncov.measure(small_cnn(), SCALED - 0.5, mean=0.5).warnings[0]
    assert nncov.measure(small_cnn(), SCALED - 0.5, mean=0.5, bounds=(-1, 1)).warnings == ()
    assert nncov.measure(small_cnn(), SCALED - 0.5).warnings == ()


def test_a_dict_may_carry_ids_beside_its_one_input():
    model = mlp()
    assert_same(values_of(model, {"features": X, "id": torch.arange(10), "label": Y}), values_of(model, X))


def test_slips_with_labels_and_types_are_named(tmp_path):
    with pytest.raises(nncov.UsageError, match=r"yield \(inputs, labels\)"):
        nncov.measure(mlp(), iter([X]), labels=Y.numpy())
    np.savez(tmp_path / "deep.npz", x=PIXELS.astype(np.uint16) * 257, truth=np.arange(6))
    first, second = nncov.measure(small_cnn(), tmp_path / "deep.npz", criteria="nc").warnings
    assert "one of truth" in first and "Only 8-bit arrays are scaled" in second


@pytest.mark.parametrize("command", [nncov.rank, nncov.minimize])
def test_indices_into_a_shuffling_loader_are_refused(command):
    with pytest.raises(nncov.UsageError, match="shuffles"):
        command(mlp(), DataLoader(TensorDataset(X, Y), batch_size=4, shuffle=True))
