"""What format 2 holds, and how files of format 1 are brought up to it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nncov
from nncov.io import formats
from nncov.io.storage import read_tree
from tests.fixtures import stored

FIXTURES = Path(stored.__file__).parent
RELEASED = FIXTURES.parent / "released" / "stored" / "released"
EYE = torch.eye(3)


class IdentityWithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Linear(3, 3, bias=False)
        self.used.weight.data = EYE.clone()
        self.spare = nn.Linear(3, 3)

    def forward(self, x):
        return self.used(x)


@pytest.fixture(scope="module")
def run():
    """The predictions are 0, 1, 2 and none, so the last two inputs fail."""
    x = torch.cat([EYE, torch.full((1, 3), torch.nan)])
    return nncov.measure(IdentityWithSpare(), (x, [0, 1, 0, 2]), criteria=["tknc:k=1", "nlc"])


def test_a_run_file_keeps_codes_metrics_and_failures(run, tmp_path):
    run.save(tmp_path / "run")
    loaded = nncov.Run.load(tmp_path / "run")
    values = loaded.to_dict()
    assert (values["format"], values["task"], values["metrics"]) == (1, "classification", {"accuracy": 0.5})
    assert loaded.table.failed.tolist() == [False, False, True, True]
    assert [(layer["name"], layer["code"]) for layer in values["skipped"]] == [("spare", "never-ran")]
    assert {"non-finite-inputs", "layers-not-measured"} <= set(values["warning_codes"])
    assert values["warning_codes"] == [warning.code for warning in run.warnings]


def test_a_file_name_that_is_not_unicode_is_kept(run, tmp_path):
    names = ["\udcff.png", None, "b", "c"]
    replace(run, table=replace(run.table, names=names), sources=("\udcff",)).save(tmp_path / "run")
    assert nncov.Run.load(tmp_path / "run").table.names == names


def test_a_run_is_a_collection_of_results(run):
    assert [result.label for result in run] == ["tknc:k=1", "nlc"]
    assert len(run) == 2 and replace(run, criteria=())
    assert "tknc" in run and "tknc:k=1" in run and "tknc:k=2" not in run
    assert run.gates == () and run.passed


def test_frames(run):
    assert run.to_frame().set_index("name").loc["tknc", ["value", "covered", "total"]].tolist() == [1, 3, 3]
    assert run.table.to_frame()["predicted"].tolist() == [0, 1, 2, -1]
    assert nncov.diff(run, run).to_frame()["change"].tolist() == [0, 0]
    layers = nncov.layers(IdentityWithSpare(), EYE).to_frame()
    assert layers[["name", "measured"]].to_numpy().tolist() == [["used", True], ["spare", False]]
    neurons = nncov.fit(IdentityWithSpare(), EYE).to_frame()
    np.testing.assert_allclose(neurons[["min", "max", "mean", "std"]], [[0, 1, 1 / 3, 2**0.5 / 3]] * 3)


def test_every_earlier_format_has_a_migration():
    needed = {(kind, version) for kind, current in formats.FORMATS.items() for version in range(1, current)}
    assert needed == formats._MIGRATIONS.keys()


@pytest.mark.parametrize(("kind", "suffix"), [("run", "nncov"), ("profile", "profile")])
def test_a_migrated_file_has_the_keys_of_a_new_one(kind, suffix):
    old, new = (read_tree(FIXTURES / f"format-{version}.{suffix}", kind) for version in (1, 2))
    assert old.keys() == new.keys()


def test_a_migrated_run_has_the_task_and_the_failures_of_a_new_one():
    old, new = (nncov.Run.load(FIXTURES / f"format-{version}.nncov") for version in (1, 2))
    assert (old.task, old.metrics, old.skipped[0].code) == (new.task, new.metrics, "reshape")
    assert old.table.failed.tolist() == (old.table.label != old.table.predicted).tolist()


def test_old_reasons_for_skipping_get_their_codes():
    codes = {layer.code for layer in nncov.Run.load(RELEASED / "awkward.nncov").skipped}
    assert {"never-ran", "unknown-operation", "torchscript"} <= codes and "unclassified" not in codes


def test_only_old_profiles_with_convolutions_get_a_wider_tolerance():
    fused = nncov.Profile.load(RELEASED / "fused.profile")._reference
    assert fused.layer_tolerances == dict.fromkeys(fused.layers, 4e-5)
    assert nncov.Profile.load(FIXTURES / "format-1.profile")._reference.layer_tolerances == {}
    assert nncov.fit(nn.Conv2d(1, 2, 1), torch.rand(4, 1, 3, 3))._reference.layer_tolerances == {}
