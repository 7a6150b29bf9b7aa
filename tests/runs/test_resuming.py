"""An interrupted `measure` goes on, and one that runs out of memory halves its batch."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nncov
from nncov.capture import blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.names import DEFAULTS
from nncov.data.batch import Batch
from nncov.results import Assumption
from nncov.runs import resume as resuming
from tests.fixtures import stored
from tests.support.pictures import brightness_classifier, textured

CRITERIA = [*DEFAULTS, "cc", "nlc:prior=true", "nlc:greedy=true,step=7", "ss"]


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(resuming, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resuming, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 16)


def interrupt(stage, done, *arguments, **job):
    def stop(now, count, total):
        if now == stage and count >= done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nncov.measure(*arguments, progress=stop, **job)


def inputs_run(module, call):
    """In batches of eight, which leaves out the trial passes."""
    sizes = []
    with module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        return call(), 8 * sizes.count(8)


def assert_same(run, expected):
    assert run.to_dict() == expected.to_dict()
    assert (run._samples, run._reference_samples) == (expected._samples, expected._reference_samples)
    for key, values in expected.table.scores.items():
        np.testing.assert_array_equal(run.table.scores[key], values)


@pytest.mark.parametrize(("stage", "left"), [("Reference", 32 + 48), ("Suite", 16)])
def test_a_resumed_run_equals_an_undisturbed_one(digits, tmp_path, stage, left):
    model, (x, y), (u, v) = digits
    test, out = (u[:48], v[:48]), tmp_path / "run"
    job = {"train": (x[:64], y[:64]), "criteria": CRITERIA, "batch_size": 8}
    interrupt(stage, 40, model, test, out=out, **job)
    assert [file.name for file in tmp_path.iterdir()] == ["run.checkpoint"]
    run, count = inputs_run(model.module, lambda: nncov.measure(model, test, out=out, resume=True, **job))
    assert count == left and [file.name for file in tmp_path.iterdir()] == ["run"]
    assert_same(run, nncov.measure(model, test, **job))
    assert nncov.Run.load(out).to_dict() == run.to_dict()


def test_a_generator_and_its_originals_are_resumed_twice(tmp_path):
    model, x = stored.model(), torch.from_numpy(stored.reference())
    job = {"criteria": "vv:pairs=given,ratio=1.1", "originals": x // 8 * 8, "batch_size": 8}
    interrupt("Suite", 24, model, iter(x.split(20)), out=tmp_path / "run", **job)
    interrupt("Originals", 24, model, iter(x.split(20)), out=tmp_path / "run", resume=True, **job)
    run = nncov.measure(model, iter(x.split(20)), out=tmp_path / "run", resume=True, **job)
    assert run["vv"].covered > 0
    assert_same(run, nncov.measure(model, iter(x.split(20)), **job))


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.last = nn.Linear(2, 3), nn.Linear(2, 3), nn.Linear(3, 2)

    def forward(self, x):
        return self.last(self.rare(x) if x.max() > 5 else self.usual(x))


def test_what_only_the_finished_part_showed_is_kept(tmp_path):
    model, x = Forked(), torch.rand(64, 2)
    x[8:16] += 9
    x[20, 0] = torch.nan
    interrupt("Suite", 56, model, x, out=tmp_path / "run", batch_size=8)
    run = nncov.measure(model, x, out=tmp_path / "run", resume=True, batch_size=8)
    assert "rare" in [layer.name for layer in run.layers]
    assert_same(run, nncov.measure(model, x, batch_size=8))


def other_weights():
    model = stored.model()
    model.module[1].bias.data += 1
    return model


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": other_weights()}, "the weights"),
        ({"criteria": "nc"}, r"criteria= \(kmnc and nc\)"),
        ({"reduce": "max"}, "reduce="),
        ({"seed": 1}, "seed="),
        ({"shard": "0/2"}, "shard="),
        ({"samples": False}, "samples="),
        ({"train": stored.reference()[1:]}, "the reference data"),
        ({"train": np.concatenate([stored.reference()] * 2)}, "the reference data"),
        ({"train": None, "profile": Path(stored.__file__).with_name("format-1.profile")}, "train="),
        ({"test": (stored.reference()[::-1], np.zeros(40, int))}, "the suite"),
        ({"test": (stored.reference(), np.ones(40, int))}, "the suite"),
        ({"test": (stored.reference()[:8], np.zeros(8, int))}, "the suite"),
    ],
)
def test_another_run_is_refused_by_name(tmp_path, change, named):
    job = {"model": stored.model(), "test": (stored.reference(), np.zeros(40, int)), "train": stored.reference()}
    job |= {"criteria": "kmnc", "batch_size": 8, "out": tmp_path / "run"}
    interrupt("Suite", 24, **job)
    before = (tmp_path / "run.checkpoint").read_bytes()
    with pytest.raises(nncov.NncovError, match=f"run.checkpoint and this run differ in .*{named}"):
        nncov.measure(**{**job, **change}, resume=True)
    assert (tmp_path / "run.checkpoint").read_bytes() == before


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_is_resumed(tmp_path, version):
    shutil.copy(Path(stored.__file__).with_name(f"measuring-{version}.checkpoint"), tmp_path / "run.checkpoint")
    seen = []
    run = stored.measuring(tmp_path / "run", lambda stage, done, total: seen.append((stage, done)))
    assert seen.count(("Suite", 8)) == 2 and seen.count(("Suite", 4)) == 1  # Read, and then started from.
    fresh = stored.measuring(tmp_path / "fresh")
    assert stored.values_of_any_fit(run) == pytest.approx(stored.values_of_any_fit(fresh))


def test_the_command_resumes_and_guards_its_files(cli, demo, model_flags):
    job = ["measure", *model_flags, "--test", demo / "test.npz", "--limit", 8, "-c", "nc", "--resume"]
    assert cli(*job)[0] == 2
    assert cli(*job, "--out", "run")[0] == 0 and nncov.Run.load("run").inputs == 8
    Path("run.checkpoint").write_text("notes")
    code, _, error = cli(*job, "--out", "run")
    assert code == 1 and "is kept" in error and Path("run.checkpoint").read_text() == "notes"


def with_memory_for(module, most, error):
    def check(_, args):
        if len(args[0]) > most:
            raise error

    return module.register_forward_pre_hook(check)


@pytest.mark.parametrize(
    ("most", "cut", "error"),
    [
        (12, 10, torch.OutOfMemoryError("CUDA out of memory.")),
        (3, 2, RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")),
        (1, 1, RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes")),
    ],
)
def test_running_out_of_memory_halves_the_batch(most, cut, error):
    model, x = stored.model(), stored.reference()
    expected = nncov.measure(model, x)
    with with_memory_for(model.module, most, error):
        run = nncov.measure(model, x)
    assert run.notes == (f"Memory ran out, so batches were cut to {cut}.",)
    assert [r.value for r in run.criteria] == pytest.approx([r.value for r in expected.criteria])
    with (
        with_memory_for(model.module, 0, error),
        pytest.raises(nncov.NncovError, match=r"at 1 input\. .*smaller inputs"),
    ):
        nncov.measure(model, x)


def test_the_fuzzer_halves_its_batch_too():
    model, job = brightness_classifier(0.5), {"budget": 200, "mutators": ["brightness"], "guide": "margin"}
    expected = nncov.fuzz(model, textured(120, 50, 140), **job).distinct_failures
    with with_memory_for(model, 5, torch.OutOfMemoryError()):
        assert nncov.fuzz(model, textured(120, 50, 140), **job).distinct_failures == expected > 0


def test_assumptions_are_kept_by_a_checkpoint():
    def prepared_extractor():
        extractor = ActivationExtractor(torch.nn.Linear(2, 2), ModelOptions())
        with extractor.running():
            extractor.probe(Batch(torch.rand(3, 2), torch.arange(3)))
        return extractor

    first, second = prepared_extractor(), prepared_extractor()
    first.runner.assumptions.append(Assumption("scaling", "Pixels end at 255.", "std"))
    second.load_state(first.state())
    assert second.assumptions() == first.runner.assumptions
