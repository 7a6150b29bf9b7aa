"""Small files that claim, or would expand to, far more than they hold."""

import gzip
import io
import json
import os
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save

import nncov
from nncov.data.classes import read_classes
from nncov.data.formats import parquet
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.data.table import TableOptions
from nncov.models.weights import head_size, read_weights

NOISE = np.random.default_rng(0).bytes(2**21)


def npy(shape, descr="|u1"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def archive(members, method=zipfile.ZIP_DEFLATED, claims=None):
    """`claims` are the sizes that its directory states."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as packed:
        for name, content in members.items():
            packed.writestr(name, content)
        for name, size in (claims or {}).items():
            packed.getinfo(name).file_size = size
    return file.getvalue()


def png(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head = chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(bytes(100))) + chunk(b"IEND", b"")


def safetensors(shape, size, **metadata):
    tensor = {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}
    head = json.dumps({"__metadata__": metadata, "tree": tensor}).encode()
    return struct.pack("<Q", len(head)) + head


def read_data(path):
    return list(open_suite(path, ReadOptions()).batches(None))


IDX = b"\0\0\x08\x03" + struct.pack(">3I", 2_000_000, 28, 28)
CASES = {
    "npy header of 4 GiB": (read_data, "a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}", "truncated or damaged"),
    "npy of a petabyte": (read_data, "a.npy", npy((10**9, 10**6)), "needs 1,000,000,000,000,000 bytes"),
    "one huge input": (
        read_data,
        "a.npz",
        archive({"x.npy": npy((1, 2**29))}, claims={"x.npy": 2**29 + 128}),
        "limit of 256 MiB",
    ),
    "npz": (read_data, "a.npz", archive({"x.npy": npy((10**8, 100))}, claims={"x.npy": 2**34}), "limit of 200 times"),
    "npz in many parts": (
        read_data,
        "a.npz",
        archive({f"{n}.npy": b"" for n in "xyz"}, claims={f"{n}.npy": 2**29 for n in "xyz"}),
        "limit of 200 times",
    ),
    "npz by bzip2": (read_data, "a.npz", archive({"x.npy": npy((1, 1)) + b"0"}, zipfile.ZIP_BZIP2), "deflate"),
    "labels": (
        read_data,
        "a.npz",
        archive({"x.npy": npy((1, 1)) + b"0", "y.npy": npy((2**29,))}, claims={"y.npy": 2**29 + 128}),
        "limit of 134,217,728 labels",
    ),
    "idx": (read_data, "a-ubyte", IDX, "needs 1,568,000,000 bytes"),
    "gzip": (read_data, "a.gz", gzip.compress(IDX + NOISE), "limit of 200 times"),
    "png": (read_data, "a.png", png(12_000, 12_000), "limit of 134,217,728 pixels"),
    "png past Pillow's own limit": (read_data, "a.png", png(10**6, 10**6), "limit of 134,217,728 pixels"),
    "ragged table": (read_classes, "a.csv", b"a," * 10_000 + b"\n1,b" * 10_000, "limit of 67,108,864 cells"),
    "torch weights": (read_weights, "a.pt", archive({"a/data/0": b""}, claims={"a/data/0": 2**36}), "limit of 200"),
    "safetensors": (read_weights, "a.safetensors", safetensors([2**40], 2**40), "truncated"),
    "safetensors header": (read_weights, "a.safetensors", struct.pack("<Q", 2**40) + b"{}", "truncated"),
    "run": (nncov.Run.load, "a.nncov", safetensors([2**40], 2**40, nncov="run", format="1"), "damaged"),
    "profile": (nncov.Profile.load, "a.profile", safetensors([2**40], 0, nncov="profile", format="1"), "damaged"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("case", CASES)
def test_refused_before_allocating(tmp_path, case):
    read, name, content, message = CASES[case]
    (tmp_path / name).write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(nncov.NncovError, match=message) as caught:
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert name in str(caught.value)


def test_a_small_file_may_expand_a_lot(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100, 100_000), np.uint8))
    assert (tmp_path / "a.npz").stat().st_size < 20_000 and sum(map(len, read_data(tmp_path / "a.npz"))) == 100


def test_an_empty_tensor_cannot_ask_for_a_huge_model(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(save({"fc.weight": torch.empty(10**9, 0)}))
    with pytest.raises(nncov.NncovError, match="1,000,000,000 classes, over the limit"):
        head_size(read_weights(tmp_path / "a.safetensors"), "fc")


def test_parquet_is_limited_by_what_it_expands_to(tmp_path, monkeypatch):
    import pandas as pd

    pd.DataFrame({"text": ["long " * 200] * 2000}).to_parquet(tmp_path / "a.parquet")
    assert len(parquet.read_parquet(tmp_path / "a.parquet", [], TableOptions()).columns["text"]) == 2000
    monkeypatch.setattr(parquet, "MAX_PARQUET_BYTES", 10**6)
    with pytest.raises(nncov.NncovError, match="over the limit"):
        parquet.read_parquet(tmp_path / "a.parquet", [], TableOptions())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "classes.txt")
    with pytest.raises(nncov.NncovError, match="pipe or a device"):
        read_classes(tmp_path / "classes.txt")
