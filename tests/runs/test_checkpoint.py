"""The checkpoint mechanism that all long work shares."""

import pytest

import nncov
from nncov.io import checkpoint as checkpoints
from nncov.io.checkpoint import Checkpoint


def save_step(path, settings):
    checkpoint = Checkpoint(path, "training", resume=False, seconds=0)
    checkpoint.identify(settings)
    checkpoint.save_if_due(lambda: {"step": 3})


def test_state_is_loaded_only_when_resuming(tmp_path):
    save_step(tmp_path / "file", {})
    assert Checkpoint(tmp_path / "file", "training", resume=False, seconds=0).load() == {}
    checkpoint = Checkpoint(tmp_path / "file", "training", resume=True, seconds=0)
    assert checkpoint.load() == {"step": 3}
    checkpoint.remove()
    assert checkpoint.load() == {} and not list(tmp_path.iterdir())


def test_other_work_is_refused_in_the_callers_terms(tmp_path):
    save_step(tmp_path / "file", {"epochs": 1, "data": "a", "budget": 1, "mean": (0.5,)})
    checkpoint = Checkpoint(tmp_path / "file", "training", resume=True, seconds=0)
    checkpoint.load()
    settings = {"epochs": 2, "data": "b", "budget": 2, "mean": (0.5,), "added": 1}
    with pytest.raises(nncov.NncovError, match=r"differ in epochs= \(1 and 2\); the data\. Use the same"):
        checkpoint.identify(settings, ignore=["budget"], nouns={"data": "the data"})


def test_a_slow_save_puts_off_the_next(tmp_path, monkeypatch):
    now = [0]
    saved_at = []

    def state_in_two_seconds():
        saved_at.append(now[0])
        now[0] += 2
        return {}

    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now[0])
    checkpoint = Checkpoint(tmp_path / "file", "training", resume=False, seconds=5, work_per_save=10)
    while now[0] < 40:
        checkpoint.save_if_due(state_in_two_seconds)
        now[0] += 1
    assert saved_at == [5, 27]
