import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import nncov
from tests.support import naive
from tests.support.awkward import identity, mlp, small_cnn

POSITIVE = "nc:threshold=0,scaled=false"


def test_a_first_pick_that_later_ones_make_needless_is_dropped():
    rows = np.array([[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 0], [0, 0, 1, 1, 0, 1], [1, 0, 0, 0, 0, 0]], float)
    assert nncov.minimize(identity(6), rows, criteria=POSITIVE).kept == (1, 2)
    labels = [0, 0, 2, 5]
    subset = nncov.minimize(identity(6), (rows, labels), criteria=POSITIVE, keep_failures=True)
    assert (subset.kept, subset.failures_kept) == ((1, 2, 3), 1)


@given(st.integers(0, 99))
def test_the_subset_covers_all_and_none_of_it_is_spare(seed):
    rng = np.random.default_rng(seed)
    rows, known = rng.normal(size=(40, 5)), rng.normal(size=(20, 5))

    def coverage(picks):
        return naive.kmnc({"a": rows[picks]}, {"a": known}, 6), naive.tknc({"a": rows[picks]}, 1)

    subset = nncov.minimize(identity(5), rows, train=known, criteria=["kmnc:k=6", "tknc:k=1"])
    kept, whole = list(subset.kept), coverage(list(range(40)))
    assert coverage(kept) == whole == tuple(criterion["covered"] for criterion in subset.criteria)
    assert all(coverage([row for row in kept if row != spare]) != whole for spare in kept)


def test_an_npz_subset_is_data_again(cli, demo, model_flags, full_run):
    flags = [*model_flags, "--profile", demo / "train.profile"]
    for _ in range(2):
        code, out, _ = cli("minimize", *flags, "--test", demo / "full.npz", "--out", "small.npz", "--json", "-")
    found, small, whole = json.loads(out), np.load("small.npz"), np.load(demo / "full.npz")
    assert code == 0 and small["source"].tolist() == found["kept"] and len(found["kept"]) < 597
    assert np.array_equal(small["x"], whole["x"][found["kept"]]) and small["x"].dtype == np.uint8
    assert np.array_equal(small["y"], whole["y"][found["kept"]])
    again, before = (
        json.loads(cli("measure", *flags, "--test", "small.npz", "--json", "-")[1]),
        nncov.Run.load(full_run),
    )
    shares = {c["name"]: c["covered"] for c in again["criteria"] if c["kind"] == "share"}
    assert shares == pytest.approx({name: before[name].covered for name in shares}, abs=2)


def test_a_folder_subset_keeps_its_labels_although_classes_go(tmp_path):
    model = small_cnn(classes=9)
    for number in range(9):
        (tmp_path / "all" / f"class{number}").mkdir(parents=True)
        Image.new("RGB", (5, 5), (30 * number, 255 - 30 * number, 0)).save(tmp_path / f"all/class{number}/=é.png")
    subset = nncov.minimize(model, tmp_path / "all", criteria="tknc:k=1", out=tmp_path / "few")
    table = nncov.measure(model, tmp_path / "few").table
    assert table.label.tolist() == list(subset.kept) and len(subset.kept) < 9
    for out in ("few", "all", "all/inside"):
        with pytest.raises(nncov.NncovError, match=r"is kept|the suite"):
            nncov.minimize(model, tmp_path / "all", out=tmp_path / out)


def test_regression_targets_are_kept(tmp_path):
    x, y = torch.randn(30, 4), torch.randn(30)
    subset = nncov.minimize(mlp(classes=1), TensorDataset(x, y), out=tmp_path / "s.npz")
    assert np.array_equal(np.load(tmp_path / "s.npz")["y"], y[list(subset.kept)])
    assert "Kept" in subset._repr_html_()


def test_what_cannot_be_written_is_refused(tmp_path):
    x = torch.randn(50, 4)
    np.savez(tmp_path / "data.npz", x=x)
    for data, out, message in [
        (DataLoader(x, batch_sampler=BatchSampler(RandomSampler(x), 9, False)), "s.npz", "second reading"),
        (iter([x]), "s.npz", "second reading"),
        (x, "folder", "ends in .npz"),
        (x, "data.npz", "not a subset"),
        (tmp_path / "data.npz", "data.npz", "the suite itself"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.minimize(mlp(), data, out=tmp_path / out)
    assert [file.name for file in tmp_path.iterdir()] == ["data.npz"]
    with pytest.raises(nncov.UsageError, match="not nlc, tknp"):
        nncov.minimize(mlp(), x, criteria=["nlc", "nc", "tknp"])
