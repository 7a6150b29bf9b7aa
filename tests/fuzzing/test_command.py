"""The folder, stopping and resuming, replay, and the report."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nncov
from tests.fixtures import stored
from tests.support.hostile import HOSTILE
from tests.support.pictures import brightness_classifier, textured

FIXTURE = Path(stored.__file__).with_name("campaign-1")
# Saves after every round, and is killed at the fourth.
DYING = """
import os, sys, nncov
from nncov.fuzzing import fuzzer
fuzzer.CHECKPOINT_SECONDS = fuzzer.WORK_PER_SAVE = 0
nncov.fuzz("zoo:digits-cnn", sys.argv[2], weights=sys.argv[1], limit=100, budget=900, out="killed",
           watch=lambda status: status["evaluations"] > 300 and os.kill(os.getpid(), 9))
"""


@pytest.fixture
def fuzz(cli, model_flags, demo):
    return lambda *flags: cli(
        "fuzz", *model_flags, "--test", demo / "full.npz", "--limit", 100, "--budget", 900, *flags
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def assert_same(first, second):
    a, b = nncov.Campaign.load(first), nncov.Campaign.load(second)
    assert np.array_equal(a.inputs.x, b.inputs.x) and (a.curve, a.control) == (b.curve, b.control)
    assert [f.steps for f in a.findings] == [f.steps for f in b.findings] and a.findings


def test_fuzz_then_replay(fuzz, cli, model_flags, demo):
    code, out, _ = fuzz("--json", "-", "--mean", "0.05")
    result = json.loads(out)
    assert (code, result["evaluations"], result["stop_reason"], result["format"]) == (0, 900, "budget", 1)
    assert 0 < result["seeds_broken"] <= min(result["distinct_failures"], result["seeds"])
    assert nncov.Campaign.load("nncov-findings").to_dict() == result and result["settings"]["validity"]["rms"] == 0.1
    code, out, _ = cli("replay", "nncov-findings", *model_flags, "--json", "-")
    assert code == 3 and json.loads(out)["still_failing"] == json.loads(out)["findings"] == result["distinct_failures"]
    code, out, _ = cli("replay", "nncov-findings", *model_flags, "--mean", "0")
    assert code == 3 and not out.startswith(f"{result['distinct_failures']} of")


def test_a_folder_in_use_is_kept(fuzz, tmp_path):
    assert fuzz("--out", "a")[0] == 0
    before = contents("a")
    for flags, message in [
        ([], "--resume"),
        (
            ["--resume", "--seed", 1, "--guide", "nlc"],
            "differ in --guide (auto and nlc); the criterion; --seed (0 and 1)",
        ),
        (["--resume", "--limit", 99], "differ in the seeds"),
        (["--resume", "--json", "a/findings.json"], "named twice"),
    ]:
        code, _, err = fuzz("--out", "a", *flags)
        assert code == 1 and message in err and contents("a") == before
    (tmp_path / "a" / "checkpoint").unlink()
    assert fuzz("--out", "a", "--resume")[0] == fuzz("--out", "a/report.html")[0] == 1


@pytest.mark.parametrize(("stage", "guide"), [("Fuzzing", "auto"), ("Shrinking", "nlc"), ("Control", "tknp")])
@pytest.mark.parametrize("preset", ["default", "nlc-paper"])
def test_ctrl_c_keeps_everything_and_resuming_ends_the_same(digits, tmp_path, stage, guide, preset):
    job, sent = {"limit": 60, "budget": 500, "control": True, "guide": guide, "preset": preset}, []

    def interrupt(now, done, total):
        if now == stage and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    stopped = nncov.fuzz(digits[0], digits[2], out=tmp_path / "a", progress=interrupt, **job)
    assert stopped.stop_reason == "interrupted" and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert nncov.replay(tmp_path / "a", digits[0]).still_failing == stopped.curve["distinct_failures"][-1]
    nncov.fuzz(digits[0], digits[2], out=tmp_path / "a", resume=True, **job)
    nncov.fuzz(digits[0], digits[2], out=tmp_path / "b", **job)
    assert_same(tmp_path / "a", tmp_path / "b")


def test_resuming_after_kill_9(fuzz, cli, model_flags, demo):
    assert subprocess.run([sys.executable, "-c", DYING, model_flags[-1], demo / "full.npz"]).returncode == -9
    assert "--resume" in cli("replay", "killed", *model_flags)[2]
    assert fuzz("--out", "killed", "--resume")[0] == fuzz("--out", "whole")[0] == 0
    assert_same("killed", "whole")


def test_no_samples_stores_no_pixels(fuzz, cli, model_flags):
    assert fuzz("--no-samples", "--out", "a")[0] == 0 and nncov.Campaign.load("a").findings
    assert set(contents("a")) == {"checkpoint", "findings.json", "report.html"}
    assert b"data:image" not in contents("a")["report.html"].partition(b"</style>")[2]
    assert "--no-samples" in cli("replay", "a", *model_flags)[2]


def test_format_1_opens_replays_and_resumes(tmp_path):
    old = nncov.Campaign.load(FIXTURE)
    assert [(f.source, f.wrong) for f in old.findings] == [(0, 1), (2, 0)] and old.evaluations == 200
    assert nncov.replay(FIXTURE, brightness_classifier(0.5)).still_failing == 2
    replay = nncov.replay(FIXTURE / "findings.npz", brightness_classifier(0.9))
    assert replay.failing == (1,) and replay.to_frame().to_dict("records") == [{"row": 1, "source": 2}]
    assert "1 of 2 findings still failing" in replay._repr_html_()
    longer = stored.campaign(shutil.copytree(FIXTURE, tmp_path / "a"), budget=300, resume=True)
    assert longer.evaluations == 300 and longer.curve["evaluations"][:2] == old.curve["evaluations"][:2]
    assert np.array_equal(longer.inputs.x, old.inputs.x)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("findings.json", lambda data: data[:-20], "damaged"),
        ("findings.json", lambda data: b"[]", "damaged"),
        ("findings.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "newer nncov"),
        ("findings.json", lambda data: data.replace(b'"oracle": "label"', b'"oracle": 5'), "findings.0.oracle"),
        ("findings.npz", lambda data: data[:200], "damaged"),
        ("findings.npz", lambda data: (FIXTURE / "originals.npz").read_bytes(), "not the file"),
        ("originals.npz", lambda data: b"", "empty"),
    ],
)
def test_a_damaged_folder(tmp_path, name, change, message):
    folder = shutil.copytree(FIXTURE, tmp_path / "a")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(nncov.NncovError, match=message):
        nncov.replay(folder, brightness_classifier(0.5))


def test_replay_on_a_model_with_other_classes():
    with pytest.raises(nncov.NncovError, match="2 classes, and this has 3"):
        nncov.replay(FIXTURE, brightness_classifier(0.3, 0.6))


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (375, "dark")])
def test_the_demos_report(demo, visit, width, scheme):
    page, campaign = visit(demo / "findings" / "report.html", width, scheme), nncov.Campaign.load(demo / "findings")
    assert page.locator(".pairs li").count() == min(100, campaign.distinct_failures) > 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 8)")
    assert page.locator("#curves svg .line").count() == 6 and page.locator("#mutators tbody tr").count() == 12
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_and_an_empty_campaign_has_a_report(visit, tmp_path):
    class Odd(nncov.Mutator):
        name = HOSTILE

        def apply(self, images, strength, draws):
            return images + strength * 0.09

    for name, mean in {"some": 120, "none": 50}.items():
        job = {"mutators": Odd, "classes": [HOSTILE, "b"], "budget": 100, "out": tmp_path / name}
        nncov.fuzz(brightness_classifier(0.5), textured(mean), **job)
    page = visit(tmp_path / "some" / "report.html")
    assert page.locator(".pairs b").inner_text() == f"{HOSTILE} → b" and page.locator("u").count() == 0
    assert "no evidence of robustness" in visit(tmp_path / "none" / "report.html").inner_text("main")
    assert nncov.replay(tmp_path / "none", brightness_classifier(0.5)).findings == 0
