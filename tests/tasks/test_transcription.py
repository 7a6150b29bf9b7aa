"""Transcripts are scored as jiwer scores them, and a clip gives the same results in any batch."""

import csv
import json
import math

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly

import nncov
from nncov.tasks.transcript_normalisers import choose_normaliser, normalise_basic, spell_alike
from tests.support.hub_models import LAYERS, TOKEN_IDS, make_tokenizer
from tests.support.spy import assert_same, values_of
from tests.support.tones import VOCABULARY, ToneReader, speak, write_folder

OPTIONS = {"task": "transcription", "classes": VOCABULARY}
# One substitution, one deletion and one insertion in eight words.
ROWS = [
    ("0.wav", "ab c", "Ab, c!", "ann"),
    ("1.wav", "a b cc", "a c cc", "ann"),
    ("2.wav", "b", "b a", "bob"),
    ("3.wav", "aa b", "aa", "bob"),
]
CONVOLUTIONS = {"conv_dim": [8, 8], "conv_kernel": [40, 8], "conv_stride": [20, 8], "num_conv_pos_embeddings": 4}


@pytest.fixture
def clips(tmp_path):
    return write_folder(tmp_path / "clips", ROWS)


def resampled(folder):
    return [resample_poly(soundfile.read(file, dtype="float32")[0], 2, 1) for file in sorted(folder.glob("*.wav"))]


def test_the_error_rates_of_a_hand_worked_case(clips):
    run = nncov.measure(ToneReader(), clips, criteria="nc", **OPTIONS)
    assert run.metrics == pytest.approx({"wer": 3 / 8, "cer": 5 / 15})
    assert run.table.failed.tolist() == [False, True, True, True]
    assert not run.warnings


texts = st.lists(st.sampled_from(["a", "b", "cab"]), min_size=1, max_size=4).map(" ".join)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_the_error_rates_equal_jiwers(pairs):
    spoken, labels = map(list, zip(*pairs, strict=True))
    data = [(speak(text), label) for text, label in pairs]
    run = nncov.measure(ToneReader(), data, sampling_rate=8000, criteria="nc", **OPTIONS)
    assert run.metrics == pytest.approx({"wer": jiwer.wer(labels, spoken), "cer": jiwer.cer(labels, spoken)})


def test_normalising():
    assert normalise_basic("  Don\u2019t—say “Café”, 3.5% well-known! ") == "don't say café 3.5% well known"
    assert choose_normaliser("none", None)("A,  b") == "A, b"
    english = choose_normaliser("english", None)
    assert english("Twenty-one dogs.") == english("21 dogs")
    assert spell_alike("seven dogs", "7 dogs.") and not spell_alike("seven dogs", "8 dogs")
    with pytest.raises(nncov.NncovError, match="from a text to a text"):
        choose_normaliser(len, None)("a")


def test_shards_combine_and_a_gate_reads_lower_as_better(clips, cli, tmp_path):
    (tmp_path / "tokens.txt").write_text("\n".join(VOCABULARY))
    flags = ["--model", "tests.support.tones:ToneReader", "--task", "transcription", "--classes", "tokens.txt"]
    for shard in range(2):
        assert cli("measure", *flags, "--test", clips, "--shard", f"{shard}/2", "--out", f"{shard}.nncov")[0] == 0
    code, out, _ = cli("combine", "0.nncov", "1.nncov", "--json", "-")
    assert (code, json.loads(out)["task"], json.loads(out)["metrics"]["wer"]) == (0, "transcription", 3 / 8)


def test_a_missing_vocabulary_is_named(clips):
    with pytest.raises(nncov.NncovError, match=r"logits for 5 tokens, and 0 have a name.*classes"):
        nncov.measure(ToneReader(), clips, task="transcription")


def test_a_ctc_model_gives_what_it_gives_each_clip_alone(clips, tmp_path):
    module = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**LAYERS, **CONVOLUTIONS, vocab_size=8)).eval()
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]
    (tmp_path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    module.lm_head.bias.data[1:4] = -9
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    for part in (module, tokenizer, extractor):
        part.save_pretrained(tmp_path / "model")
    with torch.no_grad():
        inputs = [extractor(clip, sampling_rate=16_000, return_tensors="pt") for clip in resampled(clips)]
        logits = [module(**features).logits[0] for features in inputs]
    plain = [tokenizer.decode(each.argmax(1)).lower() for each in logits]
    model = nncov.load_model(f"hf:{tmp_path / 'model'}")
    assert nncov.measure(model, clips, labels=plain, criteria="nc").metrics["wer"] == 0
    arrays = [soundfile.read(file)[0] for file in sorted(clips.glob("*.wav"))]
    assert nncov.measure(model, (arrays, plain), sampling_rate=8000, criteria="nc").metrics["wer"] == 0
    (warning,) = nncov.measure(model, clips, sampling_rate=8000, criteria="nc").warnings
    assert warning.code == "unused-option"
    values = values_of(model, clips)
    torch.testing.assert_close(values["lm_head"], torch.stack([each.mean(0) for each in logits]))
    assert_same(values_of(model, clips, batch_size=1), values)


def test_whisper_equals_generate_and_its_padding_does_not_count(clips, tmp_path):
    sides = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    sizes = {"d_model": 16, "max_source_positions": 50, "max_target_positions": 10, "init_std": 0.5}
    config = transformers.WhisperConfig(**sides, **sizes, **TOKEN_IDS, decoder_start_token_id=0)
    module = transformers.WhisperForConditionalGeneration(config).eval()
    module.generation_config.begin_suppress_tokens = [0, 1, 2, 3]
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    tokenizer = make_tokenizer()
    for part in (module, tokenizer, extractor):
        part.save_pretrained(tmp_path / "model")
    waveforms = resampled(clips)
    features = [extractor(clip, sampling_rate=16_000, return_tensors="pt").input_features for clip in waveforms]
    plain = [tokenizer.decode(module.generate(x, max_new_tokens=6)[0], skip_special_tokens=True) for x in features]
    model = nncov.load_model(f"hf:{tmp_path / 'model'}")
    assert nncov.measure(model, clips, labels=plain, criteria="nc").metrics["wer"] == 0
    frames = [
        module.model.encoder.conv1(x)[0, :, : math.ceil(len(clip) / 160)]
        for x, clip in zip(features, waveforms, strict=True)
    ]
    layer = "model.encoder.conv1"
    assert_same(values_of(model, clips, layers=layer), {layer: torch.stack([each.mean(1) for each in frames])})
    soundfile.write(clips / "3.wav", np.zeros(12_000), 8000)
    with pytest.raises(nncov.NncovError, match=r"3.wav lasts 1.5 s, and the model hears only 1 s"):
        nncov.measure(model, clips)


def test_an_audio_classifier_takes_its_labels_from_folders(tmp_path):
    rows = [("high/0.wav", "c"), ("high/1.wav", "cc"), ("low/0.wav", "a"), ("low/1.wav", "aaa")]
    folder = write_folder(tmp_path / "clips", rows, header=None)
    config = transformers.Wav2Vec2Config(**LAYERS, **CONVOLUTIONS, id2label={0: "low", 1: "high"})
    module = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    for part in (module, extractor):
        part.save_pretrained(tmp_path / "model")
    waveforms = resampled(folder / "high") + resampled(folder / "low")
    logits = torch.cat([module(**extractor(x, sampling_rate=16_000, return_tensors="pt")).logits for x in waveforms])
    run = nncov.measure(f"hf:{tmp_path / 'model'}", folder, criteria="nc")
    assert (run.task, run.table.label.tolist()) == ("classification", [1, 1, 0, 0])
    assert run.table.scores["confidence"] == pytest.approx(logits.softmax(1).amax(1).tolist())


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    """Bob speaks too softly for the model to hear any word, and Ann loses none."""
    generator = np.random.default_rng(0)
    rows = []
    for row in range(120):
        text = " ".join(generator.choice(["a", "b", "c"], 1 + row % 3))
        speaker, level = ("bob", 0.05) if row % 4 == 0 else ("ann", 0.5)
        rows.append((f"{row}.wav", speak(text, level=level * generator.uniform(0.8, 1.2)), text, speaker))
    return write_folder(tmp_path_factory.mktemp("speakers"), rows)


def test_check_compares_speakers_and_its_page_plays_the_clips(speakers, tmp_path, visit):
    diagnosis = nncov.check(ToneReader(), speakers, slice_by="speaker", html=tmp_path / "check.html", **OPTIONS)
    assert {group.value: (group.size, group.error_rate) for group in diagnosis.groups} == {
        "bob": (30, 1),
        "ann": (90, 0),
    }
    play = "async player => { player.muted = true; await player.play(); return player.duration }"
    assert 0.05 < visit(tmp_path / "check.html").locator("audio").first.evaluate(play) < 1


def test_private_data_leaves_no_sound_or_text(speakers, tmp_path):
    files = {"html": tmp_path / "check.html", "out": tmp_path / "run.nncov"}
    diagnosis = nncov.check(ToneReader(), speakers, slice_by="speaker", samples=False, **files, **OPTIONS)
    assert len(diagnosis.groups) == 2
    assert "<audio" not in files["html"].read_text("utf-8")
    assert b"LAME" not in files["out"].read_bytes() and b".wav" not in files["out"].read_bytes()


def test_a_worse_model_fails_the_gates(clips):
    deaf = ToneReader()
    deaf.filters.weight.data[[1, 5]] = 0  # It no longer hears the letter a.
    before, after = (nncov.measure(model, clips, criteria="nc", **OPTIONS) for model in (ToneReader(), deaf))
    assert after.metrics["wer"] == 5 / 8
    assert nncov.report(before, fail_under={"wer": 0.5}).passed
    assert not nncov.report(after, fail_under={"wer": 0.5}).passed
    assert list(nncov.diff(before, after).changed) == [0, 1, 3]


def test_a_minimized_folder_keeps_its_transcripts_and_speakers(clips, tmp_path):
    kept = nncov.minimize(ToneReader(), clips, criteria="tknc:k=1", out=tmp_path / "kept", **OPTIONS).kept
    rows = list(csv.DictReader((tmp_path / "kept" / "metadata.csv").read_text().splitlines()))
    assert [(row["transcription"], row["speaker"]) for row in rows] == [ROWS[index][2:] for index in sorted(kept)]
    assert nncov.measure(ToneReader(), tmp_path / "kept", criteria="nc", **OPTIONS).inputs == len(kept)
