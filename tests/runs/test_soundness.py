"""Runs and profiles whose checksum is right and whose content is not, as stress/parsers.py makes them."""

import json
import struct
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import nncov
from nncov.io.storage import read_tree, write_tree
from tests.fixtures import stored

RUN, PROFILE = (Path(stored.__file__).with_name(f"format-1.{suffix}") for suffix in ("nncov", "profile"))
REGION = 8
UNREACHED = {"name": "a", "type": "Linear", "inputs": 0, "range": None, "reference_range": None}


def edited(folder, kind, place, value):
    """The fixture, with `value` at a place such as 'layers.0.name'."""
    tree = read_tree(RUN if kind == "run" else PROFILE, kind)
    *parents, last = (int(key) if key.isdecimal() else key for key in place.split("."))
    reduce(getitem, parents, tree)[last] = value
    write_tree(folder / "edited", kind, tree)
    return folder / "edited"


@pytest.mark.parametrize(
    ("kind", "place", "value"),
    [
        ("run", "criteria.0.value", "x"),
        ("run", "criteria.0.covered", 10**400),
        ("run", "criteria.0.notes", [None]),
        ("run", "classes", 2**31 - 1),
        ("run", "classes", 0.5),
        ("run", "layers.0.neurons", 10**12),
        ("run", "layers.0.range", np.zeros(0)),
        ("run", "layers.0", UNREACHED | {"neurons": 10**12}),
        ("run", "table.label", np.zeros(1, np.int64)),
        ("run", "table.finite", np.ones(6, np.float32)),
        ("run", "table.predicted", np.full(6, 2**40)),
        ("run", "table.index", np.full(6, -2)),
        ("run", "table.scores.gini", np.zeros((1, 6))),
        ("run", "table.names", ["x"]),
        ("run", "table.failed", np.zeros(6, np.int64)),
        ("run", "metrics.accuracy", "x"),
        ("run", "warning_codes", ["one-too-many"] * 9),
        ("run", "shards", [[0, 0]]),
        ("run", "states", []),
        ("run", "origin.reference", {}),
        ("run", "origin.settings.mean", np.zeros(1)),
        ("profile", "origin.reference.inputs", None),
        ("profile", "reference.traces", np.zeros(40, np.float32)),
        ("profile", "reference.classes", np.full(40, 2**40)),
        ("profile", "types", {"1": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parts_that_disagree_are_refused_on_loading(tmp_path, kind, place, value):
    with pytest.raises(nncov.NncovError, match="edited is damaged"):
        (nncov.Run if kind == "run" else nncov.Profile).load(edited(tmp_path, kind, place, value))


@pytest.mark.parametrize(
    ("command", "place", "value"),
    [
        (["report", "--html", "r.html"], "criteria.0.details.growth", "x"),
        (["report", "--json", "-"], "criteria.0.details.by_class", 1),
        (["diff", RUN], "states.0.state.counts", None),
    ],
)
def test_a_wrong_detail_or_state_is_blamed_on_its_file(cli, tmp_path, command, place, value):
    code, _, said = cli(*command, edited(tmp_path, "run", place, value))
    assert code == 1 and "edited is damaged" in said


def test_a_wrong_state_is_blamed_on_the_files_that_are_combined(tmp_path):
    other = nncov.measure(stored.model(), stored.suite(), shard="1/2", profile=PROFILE, criteria=stored.CRITERIA)
    with pytest.raises(nncov.NncovError, match="edited is damaged"):
        nncov.combine(other, edited(tmp_path, "run", "states.0.state", {}))


def test_the_number_of_an_anchors_class_asks_for_no_memory(cli, tmp_path):
    tree = read_tree(RUN, "run")
    anchors = tree["states"][REGION]["state"]["anchors"]
    anchors["classes"] = np.full_like(anchors["classes"], 2**40)
    counts = tree["states"][REGION]["state"]["counts"]
    counts.update({name: np.zeros_like(values) for name, values in counts.items()})
    write_tree(tmp_path / "edited", "run", tree)
    code, shown, _ = cli("diff", tmp_path / "edited", RUN)
    assert code == 0 and "1099511627776" in shown.replace(",", "")


def test_an_array_of_a_type_that_numpy_lacks(tmp_path):
    tensor = {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [0, 1]}
    head = json.dumps({"__metadata__": {"nncov": "run", "format": "1"}, "tree": tensor}).encode()
    (tmp_path / "run").write_bytes(struct.pack("<Q", len(head)) + head + b"0")
    with pytest.raises(nncov.NncovError, match="run is damaged"):
        nncov.Run.load(tmp_path / "run")
