"""Findings folders and checkpoints that the released `fuzz` and `attack` wrote, and results for the same seed."""

import json
from pathlib import Path

import pytest

import nncov
from tests.released import support
from tests.released.support import BUDGET, CAMPAIGNS, IMAGES, TABLE, TEXT, arrays, campaign_values, own, run_summary

FOLDERS = {"fuzz-auto": IMAGES, "fuzz-text": TEXT, "fuzz-table": TABLE, "attack": IMAGES}


def model_only(job):
    return {key: value for key, value in job.items() if key in ("model", "weights", "encode", "device")}


def folder_values(folder):
    found = {path.name: arrays(path) for path in Path(folder).glob("*.npz")}
    for path in Path(folder).glob("*.jsonl"):
        found[path.name] = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return found


@pytest.mark.parametrize("name", ["auto", "text", "table"])
def test_campaign_opens(name, as_released):
    campaign = nncov.Campaign.load(f"released/fuzz-{name}")
    assert len(campaign.inputs.x) == len(campaign.findings) > 0
    as_released({"summary": campaign.to_dict(), **campaign_values(campaign)}, tolerance=1e-5)


@pytest.mark.parametrize("name", FOLDERS)
def test_findings_replay(name, as_released):
    replay = nncov.replay(f"released/{name}", **model_only(FOLDERS[name]))
    assert replay.still_failing == replay.findings > 0
    as_released(replay.to_dict())


@pytest.mark.parametrize("name", ["fuzz-auto", "attack"])
def test_findings_replay_on_a_retrained_model(name, as_released):
    as_released(nncov.replay(f"released/{name}", **model_only(support.RETRAINED)).to_dict())


@pytest.mark.parametrize("name", FOLDERS)
def test_findings_are_a_suite(name, as_released):
    run = nncov.measure(**FOLDERS[name], test=f"released/{name}", criteria=["nc", "nlc", "vv:pairs=given"])
    as_released(run_summary(run))


@pytest.mark.parametrize("name", CAMPAIGNS)
def test_campaign_for_the_same_seed_and_resumed(name, as_released):
    as_released(campaign_values(whole := nncov.fuzz(**CAMPAIGNS[name], budget=BUDGET)))
    assert whole.findings
    stopped = nncov.Campaign.load(f"released/interrupted-{name}")
    assert stopped.stop_reason == "interrupted"
    assert 0 < stopped.evaluations < BUDGET
    counts = []
    job = {"budget": BUDGET, "out": f"released/interrupted-{name}", "resume": True, "watch": counts.append}
    resumed = nncov.fuzz(**CAMPAIGNS[name], **job)
    assert counts[0]["evaluations"] > stopped.evaluations
    found = support.differences(support.plain(campaign_values(whole)), support.plain(campaign_values(resumed)), 1e-3)
    assert list(found) == []


def test_finished_campaign_goes_on_with_a_larger_budget(as_released):
    as_released(campaign_values(nncov.fuzz(**CAMPAIGNS["auto"], budget=600, out="released/fuzz-auto", resume=True)))


def test_checkpoint_is_refused_for_another_seed():
    with pytest.raises(nncov.NncovError):
        nncov.fuzz(**CAMPAIGNS["auto"], seed=1, budget=BUDGET, out="released/interrupted-auto", resume=True)


@pytest.mark.parametrize("name", ["auto", "text", "table", "attack"])
def test_files_of_a_new_folder(name, as_released):
    if name == "attack":
        nncov.attack(**IMAGES, test="test.npz", attacks="fgsm:eps=8/255", out="new")
    else:
        nncov.fuzz(**CAMPAIGNS[name], budget=BUDGET, out="new")
    as_released({path.name: True for path in Path("new").iterdir()}, "names")
    as_released(folder_values("new"), "arrays")
    as_released(json.loads(Path("new/findings.json").read_text(encoding="utf-8")), "findings.json", only_types=True)


@pytest.mark.parametrize(
    ("seeds", "choices"),
    [
        pytest.param("auto", {"mutators": "Fog", "oracles": "less_sure"}, id="mutator and oracle"),
        pytest.param("auto", {"guide": "Largest"}, id="criterion"),
        pytest.param("auto", {"guide": "Signs"}, id="share"),
        pytest.param("text", {"mutators": "Stutter"}, id="text"),
        pytest.param("table", {"mutators": "Nudge", "oracles": "less_sure"}, id="rows"),
    ],
)
def test_campaign_with_own_code(seeds, choices, as_released):
    job = {**CAMPAIGNS[seeds], **{key: own(name) for key, name in choices.items()}, "control": False, "free": None}
    if "oracles" in choices:
        job["guide"] = "kmnc"  # This is what the released `auto` did for an oracle without margins.
    campaign = nncov.fuzz(**job, budget=150)
    as_released(campaign_values(campaign))
    if choices.get("mutators") == "Fog":
        assert campaign.findings[0].steps[0]["text"] == "fog over 12 by 12"


@pytest.mark.parametrize(
    "attack",
    [
        "fgsm:eps=8/255",
        "bim:eps=0.3,steps=4,norm=2",
        "pgd:eps=6/255,steps=4,step=2/255,random_start=true",
        "pgd:eps=8/255,steps=4,target=random,exact=true,stop=true",
        "jsma:theta=1,gamma=0.05,refine=false",
        "cw:steps=15,searches=2,c=5,rate=0.05,kappa=0",
        "own.py:one_step",
    ],
)
def test_attack_for_the_same_seed(attack, as_released):
    result = nncov.attack(**IMAGES, test="test.npz", limit=12, attacks=attack, seed=2)
    as_released({**result.to_dict(), "source": result.examples.source}, tolerance=0.02)


@pytest.mark.parametrize("by", ["gini", "margin", "entropy", "dsa", "surprise", "lsa", "mdsa", "coverage", "random"])
def test_rank_for_the_same_seed(by, as_released):
    job = {"criteria": "kmnc:k=5"} if by == "coverage" else {}
    as_released(
        nncov.rank(**IMAGES, test="test.npz", profile="released/images.profile", by=by, seed=0, **job).to_dict()
    )


def test_minimize(as_released):
    job = {"profile": "released/images.profile", "criteria": ["kmnc:k=5", "tknc"], "keep_failures": True}
    as_released(nncov.minimize(**IMAGES, test="test.npz", **job, out="small.npz").to_dict())
    as_released(arrays("small.npz"), "arrays")


@pytest.mark.parametrize("norm", ["1", "2", "inf"])
def test_robustness_for_the_same_seed(norm, as_released):
    job = {"limit": 3, "norm": norm, "batches": 6, "samples_per_batch": 4, "seed": 1}
    found = nncov.robustness(**IMAGES, test="test.npz", **job).to_dict()
    as_released({"scores": found["clever"]["scores"], "lipschitz": found["lipschitz"]}, tolerance=0.02)
