"""A slow model is stopped in the middle of a round, by a signal or by the time limit."""

import signal
from types import SimpleNamespace

import pytest

import nncov
from nncov.fuzzing import executor, interrupts, search
from tests.support.pictures import brightness_classifier, textured

SEEDS = textured(120, 60, 132, 140, 110)


def classifier():
    return brightness_classifier(127.5 / 255)


def outcome(campaign):
    return campaign.curve, campaign.mutators, [finding.steps for finding in campaign.findings]


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("Coverage", {}),
        ("Fuzzing", {}),
        ("Fuzzing", {"guide": "nlc"}),
        ("Fuzzing", {"preset": "nlc-paper"}),
        ("Shrinking", {}),
    ],
)
def test_a_signal_ends_a_slow_forward_pass_and_resuming_repeats_its_round(monkeypatch, tmp_path, stage, options):
    monkeypatch.setattr(interrupts, "MAX_WAIT_SECONDS", 0)  # This makes every round a slow one.
    stages = []
    events = []

    def interrupt(module, args):
        if stage in stages and not events:
            events.append("signal")
            signal.raise_signal(signal.SIGINT)
            events.append("went on")

    model = classifier()
    model[1].register_forward_pre_hook(interrupt)
    job = {"budget": 400, **options}
    stopped = nncov.fuzz(model, SEEDS, out=tmp_path, progress=lambda name, *_: stages.append(name), **job)
    assert events == ["signal"] and stopped.stop_reason == "interrupted"
    assert stopped.evaluations <= {"Coverage": 0, "Fuzzing": 128, "Shrinking": 400}[stage]
    resumed = nncov.fuzz(model, SEEDS, out=tmp_path, resume=True, **job)
    assert resumed.findings and outcome(resumed) == outcome(nncov.fuzz(model, SEEDS, **job))


@pytest.mark.parametrize(("seconds_per_input", "evaluations"), [(2.0, 5), (0.25, 44)])
def test_a_slow_round_is_cut_short_at_the_time_limit(monkeypatch, seconds_per_input, evaluations):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(executor, "time", clock)

    def take_time(module, args):
        clock.now += seconds_per_input * len(args[0])

    model = classifier()
    model[1].register_forward_pre_hook(take_time)
    campaign = nncov.fuzz(model, SEEDS, time=10, shrink=False)
    # A whole round has 128 mutants. These are the ones that fit into the limit and one more second.
    assert (campaign.stop_reason, campaign.evaluations) == ("time", evaluations)
