"""npz, npy and IDX files."""

import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nncov import NncovError, UsageError
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from tests.support import outside

X = np.random.default_rng(0).integers(0, 256, (11, 4, 5), dtype=np.uint8)
Y = np.arange(11) % 3


def read(data, size=4, options=None, **arguments):
    batches = list(open_suite(data, options or ReadOptions(), **arguments).batches(size))
    labels = None if batches[0].labels is None else torch.cat([batch.labels for batch in batches]).tolist()
    return torch.cat([batch.inputs for batch in batches]).numpy(), labels


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"Images": X, "Labels": Y[:, None]},
        {"arr_0": X, "arr_1": np.eye(3)[Y]},
        {"x_train": X[::-1], "y_train": Y[::-1], "x_test": X, "y_test": Y.astype(np.float32)},
        {"val_images": X, "val_labels": Y.astype(str)},
        {"pixels": np.asfortranarray(X), "target": Y.astype(">u2")},
    ],
)
def test_npz_as_people_save_it(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    x, y = read(tmp_path / "data.npz")
    assert np.array_equal(x, X) and y == Y.tolist()


def test_the_role_chooses_the_split(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X[:3], x_test=X)
    assert len(read(tmp_path / "data.npz", options=ReadOptions(role="train"))[0]) == 3


@pytest.mark.parametrize("stored", [X.astype(">f4"), np.asfortranarray(X), X.astype(np.uint16)])
def test_npy_with_labels_beside_it(tmp_path, stored):
    np.save(tmp_path / "X_test.npy", stored)
    assert read(tmp_path / "X_test.npy")[1] is None
    np.save(tmp_path / "y_test.npy", Y)
    x, y = read(tmp_path / "X_test.npy")
    assert np.array_equal(x, X) and y == Y.tolist()


def test_labels_from_a_table_of_names(tmp_path):
    np.save(tmp_path / "a.npy", X[:3])
    (tmp_path / "b.csv").write_text("id;Label\n0;dog\n1;Cat\n2;dog\n")
    options = ReadOptions(classes=read_classes(["dog", "cat"]))
    assert read(tmp_path / "a.npy", options=options, labels=tmp_path / "b.csv")[1] == [0, 1, 0]


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx(tmp_path, suffix, pack):
    (tmp_path / f"t-images-idx3-ubyte{suffix}").write_bytes(pack(idx(X)))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y)))
    x, y = read(tmp_path / f"t-images-idx3-ubyte{suffix}")
    assert np.array_equal(x, X) and y == Y.tolist()


def test_mnist():
    x, y = read(outside.shared("data/mnist/t10k-images-idx3-ubyte.gz"), size=None)
    assert x.shape == (10_000, 28, 28) and y[:8] == [7, 2, 1, 0, 4, 1, 4, 9]


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 9))
def test_limit_and_shards_over_several_files(tmp_path, limit, shards, size):
    np.savez_compressed(tmp_path / "a.npz", x=X)
    np.save(tmp_path / "b.npy", X[::-1])
    everything = np.concatenate([X, X[::-1]])
    for shard in range(shards):
        suite = open_suite([tmp_path / "a.npz", tmp_path / "b.npy"], ReadOptions(), None, limit, (shard, shards))
        found = {int(i): x for batch in suite.batches(size) for i, x in zip(batch.indices, batch.inputs, strict=True)}
        assert list(found) == list(range(min(limit, 22)))[shard::shards]
        assert suite.estimate == len(found)
        assert all(np.array_equal(x, everything[i]) for i, x in found.items())


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


HUGE = saved(np.lib.format.write_array_header_1_0, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 10**6)})
BAD = {
    "empty": (b"", "is empty"),
    "cut npz": (saved(np.savez, x=X)[:200], "truncated"),
    "cut npy": (saved(np.save, X)[:-3], "truncated"),
    "cut npy header": (saved(np.save, X)[:40], "truncated"),
    "cut idx": (idx(X)[:-3], "truncated"),
    "cut idx header": (idx(X)[:7], "truncated"),
    "cut gzip": (gzip.compress(idx(X))[:-40], "truncated"),
    "flipped bit": (flipped(saved(np.savez, x=np.zeros((900, 20))), 90_000), "damaged"),
    "huge npy": (HUGE, "truncated"),
    "huge npz": (zipped("x.npy", HUGE), "truncated"),
    "huge idx": (gzip.compress(b"\0\0\x08\x03" + b"\xff" * 12), "truncated"),
    "no rows": (saved(np.savez, x=X[:0]), "empty"),
    "one axis": (saved(np.save, Y), r"shape \(11,\)"),
    "text": (saved(np.save, X.astype(str)), "must be numbers"),
    "short labels": (saved(np.savez, x=X, y=Y[:9]), "9 labels for 11 inputs"),
    "odd keys": (saved(np.savez, foo=X, bar=Y), "foo, bar"),
    "objects": (saved(np.save, np.array([{}, {}])), "pickled"),
    "objects in npz": (saved(np.savez, x=X, y=np.array([None] * 11)), "pickled"),
    "pickle": (pickle.dumps(X), "is a pickle"),
    "torch.save": (saved(lambda file: torch.save(torch.zeros(3), file)), "numpy.savez"),
    "other gzip": (gzip.compress(b"hello there"), "not an IDX"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "html": (b"<html>404</html>", "format"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_files_are_named_with_their_cause(tmp_path, case):
    content, message = BAD[case]
    (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(NncovError, match=message) as caught:
        read(tmp_path / "data.npz")
    assert "data.npz" in str(caught.value)


@pytest.mark.parametrize("shard", ["2/2", "-1/2", "1", "a/b", "0/0"])
def test_bad_shards(shard):
    with pytest.raises(UsageError, match="I/N"):
        open_suite(X, ReadOptions(), shard=shard)


def test_floats_wider_than_any_of_torch(tmp_path):
    np.save(tmp_path / "a.npy", X.astype(np.longdouble))
    assert np.array_equal(read(tmp_path / "a.npy")[0], X)


def test_labels_past_the_last_character_of_unicode(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.full(len(X), 0x110000, np.uint32).view("U1"))
    with pytest.raises(NncovError, match="its labels are not text"):
        read(tmp_path / "a.npz")
