"""Transcription: equality with plain transformers and jiwer, the time that measuring adds, and memory."""

import csv
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch
from scipy.signal import resample_poly

import nncov
from benchmarks import material
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process
from nncov.tasks.transcript_normalisers import normalise_basic
from nncov.tasks.transcription import NO_WORDS
from tests.support.tones import VOCABULARY, speak, write_folder

WAV2VEC2 = "facebook/wav2vec2-base-960h"
WHISPER = "openai/whisper-tiny"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Plain transformers and jiwer 4.0.0 give these on all 300 clips, one at a time.
REFERENCE = {"all": 0.787, "s1": 0.78, "s2": 0.86, "s3": 0.40, "s4": 1.00, "s5": 0.86, "s6": 0.82}
# Whisper can repeat a word until its limit, which would time one clip and not the loop.
WHISPER_OPTIONS = {"language": "en", "max_new_tokens": 16}


def reference() -> Iterator[Figure]:
    diagnosis = nncov.check(f"hf:{WAV2VEC2}", material.data_path("spoken-digits"), slice_by="speaker")
    rates = {"all": diagnosis.metrics["wer"]} | {group.value: group.error_rate for group in diagnosis.groups}
    for name, expected in REFERENCE.items():
        detail = f"{rates[name]:.3f} against {expected}"
        yield Figure(f"wav2vec 2.0, wer of {name}", rates[name] / expected, detail, at_least=0.999, at_most=1.001)


def overhead(name: str = WAV2VEC2, count: int = 150) -> Iterator[Figure]:
    """Each side runs in a process of its own. Both read, resample and score within their time, and neither loads."""
    plain, ours = (run_in_process(__name__, side, name, count) for side in ("plain", "nncov"))
    yield overhead_figure(name, f"{count} clips on {DEVICE}", plain, ours)
    equal = sum(first == second for first, second in zip(ours["texts"], plain["texts"], strict=True))
    detail = f"{equal} of {count}; wer {ours['wer']:.4f} against {plain['wer']:.4f}"
    yield Figure(f"{name}, transcripts equal to the plain ones", equal / count, detail, at_least=1)


def whisper(count: int = 20) -> Iterator[Figure]:
    yield from overhead(WHISPER, count)


def memory(count: int = 1200) -> Iterator[Figure]:
    """The smaller folder has more clips than a block and than a run keeps samples of, so both are full in each."""
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tokens.txt").write_text("\n".join(VOCABULARY))
        flags = ["--model", "tests.support.tones:ToneReader", "--task", "transcription"]
        generator = np.random.default_rng(0)
        for clips in (count, 10 * count):
            texts = ("".join(generator.choice(list("abc"), 13)) for _ in range(clips))
            rows = ((f"{row}.wav", speak(text), "a") for row, text in enumerate(texts))
            write_folder(folder / str(clips), list(rows), ("file_name", "text"))
            files = ["--test", folder / str(clips), "--classes", folder / "tokens.txt", "--out", folder / "run.nncov"]
            peaks.append(peak_megabytes("measure", *flags, *files))
    detail = f"{peaks[1]:.0f} MB for {10 * count:,} clips of 1 s against {peaks[0]:.0f} MB for {count:,}"
    yield Figure("Transcription, peak memory at ten times the clips", peaks[1] / peaks[0], detail, at_most=1.10)


def _measure(name: str, count: int) -> dict:
    model = nncov.load_model(f"hf:{name}")
    measure = nncov.measure
    options = WHISPER_OPTIONS if name == WHISPER else {}
    watch = Stopwatch()
    run = measure(model, material.data_path("spoken-digits"), limit=count, device=DEVICE, **options)
    times = watch.read()
    return {**times, "wer": run.metrics["wer"], "texts": run.table.to_frame()["predicted"].tolist()}


def _plain(name: str, count: int) -> dict:
    """Run one clip at a time, since padding changes wav2vec 2.0's transcripts. Whisper runs four at a time."""
    from transformers import AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor

    processor = AutoProcessor.from_pretrained(name)
    model_class = AutoModelForSpeechSeq2Seq if name == WHISPER else AutoModelForCTC
    model = model_class.from_pretrained(name).eval().to(DEVICE)
    size = 4 if name == WHISPER else 1
    watch = Stopwatch()
    folder = material.data_path("spoken-digits")
    with (folder / "metadata.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file_name"])[:count]
    texts = []
    for first in range(0, count, size):
        clips = [soundfile.read(folder / row["file_name"], dtype="float32")[0] for row in rows[first : first + size]]
        inputs = processor([resample_poly(clip, 2, 1) for clip in clips], sampling_rate=16_000, return_tensors="pt")
        with torch.inference_mode():
            if name == WHISPER:
                ids = model.generate(**inputs.to(DEVICE), task="transcribe", **WHISPER_OPTIONS)
            else:
                ids = model(**inputs.to(DEVICE)).logits.argmax(2)
        texts += map(normalise_basic, processor.batch_decode(ids, skip_special_tokens=name == WHISPER))
    wer = jiwer.wer([row["text"] for row in rows], texts)
    return {**watch.read(), "wer": wer, "texts": [text or NO_WORDS for text in texts]}


if __name__ == "__main__":
    job = _plain if sys.argv[1] == "plain" else _measure
    print(json.dumps(job(sys.argv[2], int(sys.argv[3]))))
