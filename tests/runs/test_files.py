"""Run and profile files: old ones open, bad ones are refused, and none is ever half written."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nncov
from nncov.io import storage
from tests.fixtures import stored

FIXTURES = Path(stored.__file__).parent


def test_a_run_comes_back_whole(digits, tmp_path):
    run = nncov.measure(digits[0], digits[2], train=digits[1], classes=list("abcdefghij"))
    run.save(tmp_path / "new" / "run")
    loaded = nncov.Run.load(tmp_path / "new" / "run")
    assert loaded.to_dict() == run.to_dict() and loaded.criteria == run.criteria
    assert (loaded._samples, loaded._reference_samples) == (run._samples, run._reference_samples)
    assert loaded.class_name(2) == "c" and loaded.table.scores["dsa"].tolist() == run.table.scores["dsa"].tolist()


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens_and_merges(version):
    model = stored.model()
    old = nncov.Run.load(FIXTURES / f"format-{version}.nncov")
    fresh = nncov.measure(model, stored.suite(), train=stored.reference(), criteria=stored.CRITERIA, shard="0/2")
    assert stored.values_of_any_fit(old) == pytest.approx(stored.values_of_any_fit(fresh))
    assert old.table.label.tolist() == stored.suite()[1][::2].tolist()
    arguments = {"profile": FIXTURES / f"format-{version}.profile", "criteria": stored.CRITERIA}
    both = nncov.combine(old, nncov.measure(model, stored.suite(), shard="1/2", **arguments))
    whole = nncov.measure(model, stored.suite(), train=stored.reference(), criteria=stored.CRITERIA)
    assert stored.values_of_any_fit(both) == pytest.approx(stored.values_of_any_fit(whole))
    from_profile = nncov.measure(model, stored.suite(), **arguments)
    assert [r.value for r in both.criteria] == pytest.approx([r.value for r in from_profile.criteria])


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_anywhere_is_refused_or_harmless(tmp_path, where, cut):
    whole = (FIXTURES / "format-1.nncov").read_bytes()
    at = int(where * len(whole))
    (tmp_path / "run").write_bytes(whole[:at] + (b"" if cut else bytes([whole[at] ^ 4]) + whole[at + 1 :]))
    try:
        loaded = nncov.Run.load(tmp_path / "run")
    except nncov.NncovError as error:
        assert str(tmp_path / "run") in str(error)
    else:
        assert loaded.to_dict() == nncov.Run.load(FIXTURES / "format-1.nncov").to_dict()


def test_a_newer_format_and_the_wrong_kind_are_told_apart(tmp_path, monkeypatch, demo):
    with monkeypatch.context() as patch:
        patch.setitem(storage.FORMATS, "run", 99)
        storage.write_tree(tmp_path / "newer", "run", {})
    with pytest.raises(nncov.NncovError, match=r"newer nncov.*Upgrade"):
        nncov.Run.load(tmp_path / "newer")
    with pytest.raises(nncov.NncovError, match="is a profile, not an nncov run"):
        nncov.Run.load(FIXTURES / "format-1.profile")
    with pytest.raises(nncov.NncovError, match="another program"):
        nncov.Profile.load(demo / "weights.safetensors")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "run").write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nncov.NncovError, match="no space left"):
        nncov.measure(torch.nn.Linear(2, 2), torch.randn(3, 2)).save(tmp_path / "run")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("run", "before")]


def test_files_get_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    nncov.Run.load(FIXTURES / "format-1.nncov").save(tmp_path / "run")
    assert (tmp_path / "run").stat().st_mode == (tmp_path / "plain").stat().st_mode
