"""Audio mutators do what their descriptions say, and their findings fail again from the files."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.data.mutators.audio import AUDIO_MUTATORS, AudioNoise, BandLimit, Echo, Gain, Speed
from tests.support.tones import RATE, VOCABULARY, ToneReader, speak, write_folder

UP = (0.9, 0.1, 0.2, 0.3)
DOWN = (0.0, 0.1, 0.2, 0.3)
OPTIONS = {"task": "transcription", "classes": VOCABULARY}


def tone(pitch):
    return (0.2 * np.sin(2 * np.pi * pitch * np.arange(RATE) / RATE)).astype(np.float32)


def decibels(samples, reference):
    return 20 * np.log10(samples[800:].std() / reference[800:].std())


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.tuples(*[st.floats(0, 0.9999)] * 4))
def test_no_strength_changes_nothing_and_the_draws_decide_the_rest(draws):
    clip = speak("ab")
    for mutator in (kind() for kind in AUDIO_MUTATORS):
        assert np.array_equal(mutator.apply(clip, RATE, 0, draws), clip)
        assert np.array_equal(mutator.apply(clip, RATE, 1, draws), mutator.apply(clip, RATE, 1, draws))


def test_each_mutator_against_its_closed_form():
    clip = tone(400)
    assert decibels(Gain(db=6).apply(clip, RATE, 1, DOWN), clip) == pytest.approx(-6, abs=1e-3)
    assert Gain(db=40).apply(clip, RATE, 1, UP).max() == pytest.approx(1)
    assert decibels(AudioNoise(snr=20).apply(clip, RATE, 0.5, UP) - clip, clip) == pytest.approx(-26, abs=0.3)
    faster = Speed(change=0.25).apply(clip, RATE, 1, UP)
    assert (len(faster), np.abs(np.fft.rfft(faster, RATE)).argmax()) == (RATE / 1.25, 500)
    # A Butterworth filter halves the power at its cutoff.
    assert decibels(BandLimit(low=400).apply(clip, RATE, 1, DOWN), clip) == pytest.approx(-3.01, abs=0.02)
    assert decibels(BandLimit(high=400).apply(clip, RATE, 1, UP), clip) == pytest.approx(-3.01, abs=0.02)
    echoed = Echo(level=0.5).apply(np.eye(1, 200, dtype=np.float32)[0], RATE, 1, DOWN)
    assert {int(at): float(echoed[at]) for at in echoed.nonzero()[0]} == {0: 1, 80: 0.5}


def test_only_the_quiet_clip_breaks_and_its_finding_fails_again(tmp_path):
    rows = [("loud.wav", "ab c", "ab c"), ("quiet.wav", speak("b", level=0.15), "b"), ("wrong.wav", "a", "c")]
    clips = write_folder(tmp_path / "clips", rows, ("file_name", "text"))
    out = tmp_path / "findings"
    campaign = nncov.fuzz(ToneReader(), clips, mutators="gain", budget=40, guide="none", out=out, **OPTIONS)
    (finding,) = campaign.findings
    assert (finding.name, finding.failure, campaign.seeds) == ("quiet.wav", "lost 'b'", 2)
    assert 0.05 < np.abs(soundfile.read(out / "finding-0.wav")[0]).max() < 0.1
    assert (out / "report.html").read_text("utf-8").partition('id="findings"')[2].count("<audio") == 2
    assert nncov.replay(out, ToneReader(), classes=VOCABULARY).still_failing == 1
    assert nncov.measure(ToneReader(), out, criteria="nc", **OPTIONS).metrics["wer"] == 1


class LoudestTone(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = ToneReader()

    def forward(self, waveforms):
        return self.reader(waveforms).amax(1)


def test_a_classifier_of_clips_is_fuzzed_with_all_mutators(tmp_path):
    clips = write_folder(tmp_path / "clips", [("0.wav", "a", 2), ("1.wav", "cc", 4)], ("file_name", "label"))
    campaign = nncov.fuzz(LoudestTone(), clips, budget=60, out=tmp_path / "findings")
    assert set(campaign.mutators) == {"speed", "echo", "noise", "band_limit", "gain"}
    run = nncov.measure(LoudestTone(), tmp_path / "findings", criteria="nc")
    assert (run.accuracy, run.table.label.tolist()) == (0, [finding.expected for finding in campaign.findings])
