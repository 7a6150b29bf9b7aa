"""Audio files give the samples that soundfile and SciPy give, or an error that names the file."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly

from nncov.data.audio_properties import compute_audio_properties
from nncov.data.batch import Batch, content_hashes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.data.waveforms import pad_clips, unpad_clips
from nncov.errors import NncovError
from tests.support.tones import RATE, speak, write_folder

ROWS = [("a.wav", "a", "a", "ann"), ("b.wav", "bb c", "bb c", "bob")]


def read(path, labels=None, size=None, **options):
    suite = open_suite(path, ReadOptions(**{"task": "transcription", "takes_audio": True} | options), labels)
    batches = list(suite.batches(size))
    return batches, suite.sources[0]


def codes(source):
    return [warning.code for warning in source.warnings]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=9), min_size=1, max_size=5))
def test_padding_is_undone_exactly(clips):
    assert [clip.tolist() for clip in unpad_clips(pad_clips([np.array(clip) for clip in clips]))] == clips


def test_formats_rates_and_channels_are_brought_to_one_form(tmp_path):
    left = speak("ab", 44_100)
    soundfile.write(tmp_path / "0.FLAC", np.stack([left, 0 * left], axis=1), 44_100)
    soundfile.write(tmp_path / "1.wav", speak("ab", 16_000), 16_000, "FLOAT")
    soundfile.write(tmp_path / "2.ogg", speak("ab"), RATE)
    soundfile.write(tmp_path / "3.mp3", speak("ab"), RATE)
    (batch,), source = read(tmp_path, sampling_rate=16_000)
    stereo, exact, *lossy = batch.clips()
    np.testing.assert_allclose(stereo, resample_poly(left / 2, 160, 441), atol=1e-4)
    assert np.array_equal(exact, speak("ab", 16_000))
    assert all(np.corrcoef(clip, exact)[0, 1] > 0.95 for clip in lossy)
    assert {guess.about for guess in source.assumptions} == {"sampling-rate", "audio-channels"}
    with pytest.raises(NncovError, match=r"0.FLAC has 44,100 Hz, and 1.wav 16,000 Hz.*sampling_rate"):
        read(tmp_path)


def test_channels_that_cancel_do_not_become_silence(tmp_path):
    sound = speak("ab")
    soundfile.write(tmp_path / "0.wav", np.stack([-0.9 * sound, sound], axis=1), RATE, "FLOAT")
    (batch,), _ = read(tmp_path)
    assert np.array_equal(batch.clips()[0], sound)


def test_hashes_do_not_depend_on_the_batch(tmp_path):
    write_folder(tmp_path, ROWS)
    (together,), _ = read(tmp_path)
    alone, _ = read(tmp_path, size=1)
    assert content_hashes(together).tolist() == [content_hashes(batch)[0] for batch in alone]
    assert content_hashes(Batch.join(alone)).tolist() == content_hashes(together).tolist()


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"RIFF and no more"), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is cut short"),
        (lambda path: soundfile.write(path, np.zeros(0), RATE), "holds no samples"),
        (lambda path: soundfile.write(path, np.zeros(8), RATE), "lasts 1 ms"),
        (lambda path: soundfile.write(path, np.zeros(121_000), 1000), "lasts 121.0 s, and the limit is 120 s"),
        (lambda path: soundfile.write(path, np.full(900, np.nan), RATE, "FLOAT"), "holds NaN"),
    ],
)
def test_an_unusable_clip_is_named_or_skipped(tmp_path, write, problem):
    write(write_folder(tmp_path, ROWS) / "b.wav")
    with pytest.raises(NncovError, match=f"b.wav {problem}.*skip_unreadable"):
        read(tmp_path)
    (batch,), source = read(tmp_path, skip_unreadable=True)
    assert (batch.names, list(batch.targets), codes(source)) == (["a.wav"], ["a"], ["unreadable-clips-skipped"])


def test_rows_without_files_and_files_without_rows(tmp_path):
    (write_folder(tmp_path, ROWS) / "a.wav").rename(tmp_path / "c.wav")
    (tmp_path / "d.m4a").write_bytes(b"")
    with pytest.raises(NncovError, match=r"line 2: 'a.wav' is not an audio file"):
        read(tmp_path)
    (batch,), source = read(tmp_path, skip_unreadable=True)
    assert list(batch.targets) == ["bb c", None]
    assert codes(source) == ["audio-format-not-read", "clips-missing", "unlabelled-clips"]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "\ufeffFile Name;Transcription\r\nclips\\B.WAV;None\r\n\r\na.wav;007\r\n"),
        ("metadata.csv", "Recorded in May\n\npath,sentence\n/home/ann/a.wav,007\n/home/ann/b.wav,None\n"),
        ("metadata.jsonl", '{"audio_filepath": "a.wav", "text": "007"}\n{"audio_filepath": "b", "text": "None"}\n'),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, table):
    (write_folder(tmp_path, ROWS, header=None) / name).write_bytes(table.encode())
    (batch,), source = read(tmp_path)
    assert (list(batch.targets), codes(source)) == (["007", "None"], [])


def test_a_table_as_the_data_gives_only_the_clips_that_it_lists(tmp_path):
    (write_folder(tmp_path, ROWS) / "test.tsv").write_text("path\tsentence\nb.wav\tonly this\n")
    (batch,), _ = read(tmp_path / "test.tsv")
    assert (batch.names, list(batch.targets)) == (["b.wav"], ["only this"])


def test_a_column_without_transcripts_is_reported(tmp_path):
    (batch,), source = read(write_folder(tmp_path, [("a.wav", "a", "", "ann"), ("b.wav", "b", "", "bob")]))
    assert (batch.targets, codes(source)) == (None, ["unlabelled-clips"])


def test_two_transcripts_of_one_clip_are_refused(tmp_path):
    write_folder(tmp_path, [*ROWS, ("a.wav", "a", "b", "ann")])
    with pytest.raises(NncovError, match=r"line 4: a.wav has the label 'b', and 'a' above"):
        read(tmp_path)


def test_the_properties_of_a_tone():
    clip = np.concatenate([speak("b")[:400], np.zeros(1200, np.float32)])
    columns = {name: float(values[0]) for name, values in compute_audio_properties([clip], RATE).columns.items()}
    expected = {"duration": 0.2, "loudness": 10 * np.log10(0.125 / 4), "pauses": 0.75, "clipping": 0}
    assert {name: columns[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert 1200 <= columns["bandwidth"] <= 1280
