"""Generation: the same answers as plain `generate`, the cost of measuring, and topics that are planted in traffic."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import nncov
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.prompts import PLANTED, labelled_prompts, planted_prompts
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process

FLAN_T5 = "google/flan-t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12


class PlainModel:
    """Generates with transformers alone."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        model_class = transformers.AutoModelForSeq2SeqLM if self.has_encoder else transformers.AutoModelForCausalLM
        self.module = model_class.from_pretrained(name).float().eval()
        side = "right" if self.has_encoder else "left"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)

    def encode(self, prompts: list[str]):
        if not self.tokenizer.chat_template:
            return self.tokenizer(prompts, padding=True, return_tensors="pt")
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    @torch.inference_mode()
    def generate(self, prompts: list[str], batch_size: int) -> list[str]:
        answers = []
        for start in range(0, len(prompts), batch_size):
            inputs = self.encode(prompts[start : start + batch_size])
            ids = self.module.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
            new_ids = ids if self.has_encoder else ids[:, inputs["input_ids"].shape[1] :]
            answers += self.tokenizer.batch_decode(new_ids, skip_special_tokens=True)
        return [answer.strip() for answer in answers]


def equality(sizes=((FLAN_T5, 150), (SMOLLM, 12))) -> Iterator[Figure]:
    for name, count in sizes:
        rows = labelled_prompts(count)
        expected = PlainModel(name).generate([row["prompt"] for row in rows], batch_size=1)
        model = nncov.load_model(f"hf:{name}")
        for batch_size in (1, 7, None):
            options = {"batch_size": batch_size, "max_new_tokens": NEW_TOKENS, "match": "contains"}
            run = nncov.measure(model, rows, criteria="nc", **options)
            same = sum(ours == plain for ours, plain in zip(run.table.to_frame()["predicted"], expected, strict=True))
            detail = f"{same} of {count} answers; {run.metrics}"
            title = f"{name} at batch size {batch_size or 'default'}, answers equal to plain generate"
            yield Figure(title, same / count, detail, at_least=1)


def overhead(name: str, count: int) -> Iterator[Figure]:
    """Each side runs in a process of its own, after a first call that pays for imports."""
    plain, ours = (run_in_process(__name__, side, name, count) for side in ("plain", "nncov"))
    yield overhead_figure(name, f"{count} prompts", plain, ours)
    same = sum(first == second for first, second in zip(ours["answers"], plain["answers"], strict=True))
    yield Figure(f"{name}, answers equal to plain generate", same / count, f"{same} of {count}", at_least=1)


def memory() -> Iterator[Figure]:
    rows = labelled_prompts(1000)
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "prompts.jsonl")
        for copies in (1, 4):
            numbered = [row | {"prompt": f"{copy}. {row['prompt']}"} for copy in range(copies) for row in rows]
            path.write_text("".join(json.dumps(row) + "\n" for row in numbered))
            job = ["--model", f"hf:{FLAN_T5}", "--test", path, "--max-new-tokens", 4, "-c", "nc"]
            peaks.append(peak_megabytes("measure", *job, "--out", Path(scratch, "run.nncov")))
    detail = f"{peaks[1]:.0f} MB for 4,000 prompts against {peaks[0]:.0f} MB for 1,000"
    yield Figure(f"{FLAN_T5}, peak memory at four times the prompts", peaks[1] / peaks[0], detail, at_most=1.10)


def planted_topics(name: str = FLAN_T5, seed: int = 0) -> Iterator[Figure]:
    """Each topic is 8% of the traffic. The rest, and all of the control, is drawn as the test set is."""
    model = nncov.load_model(f"hf:{name}")
    rows = labelled_prompts(800, seed)
    test = rows[:300]
    usual = [row["prompt"] for row in rows[300:]]
    traffic = usual[:380] + [prompt for topic in PLANTED for prompt in planted_prompts(topic, 40, seed)]
    options = {"criteria": "nc", "max_new_tokens": 4, "match": "contains"}
    gaps = nncov.check(model, test, new=traffic, **options).gaps
    for position, topic in enumerate(PLANTED):
        planted = set(range(380 + 40 * position, 420 + 40 * position))
        best = max(gaps, key=lambda gap: len(planted & set(gap.inputs)), default=None)
        members = set(best.inputs) if best else set()
        found = len(planted & members)
        detail = f"{found} of 40 in a gap of {len(members)}: {best.description if found else 'none'}"
        yield Figure(f"{name}, share of the topic '{topic}' in one gap", found / 40, detail, at_least=0.8)
    false_gaps = nncov.check(model, test, new=usual, **options).gaps
    detail = f"{len(false_gaps)} gaps in {len(usual)} prompts"
    yield Figure(f"{name}, traffic without planted topics has no gap", float(not false_gaps), detail, at_least=1)


def _plain(name: str, count: int) -> dict:
    """Generate for the prompts sorted by length, at the better of two batch sizes."""
    plain = PlainModel(name)
    prompts = [row["prompt"] for row in labelled_prompts(count)]
    by_length = sorted(prompts, key=lambda prompt: len(plain.tokenizer(prompt)["input_ids"]))
    plain.generate(prompts[:2], 2)
    readings = []
    for batch_size in (16, 64):
        watch = Stopwatch()
        answers = dict(zip(by_length, plain.generate(by_length, batch_size), strict=True))
        readings.append(watch.read())
    return min(readings, key=lambda reading: reading["seconds"]) | {"answers": [answers[text] for text in prompts]}


def _measure(name: str, count: int) -> dict:
    model = nncov.load_model(f"hf:{name}")
    rows = labelled_prompts(count)
    nncov.measure(model, rows[:2], criteria="nc", max_new_tokens=1)
    watch = Stopwatch()
    run = nncov.measure(model, rows, max_new_tokens=NEW_TOKENS)
    return {**watch.read(), "answers": run.table.to_frame()["predicted"].tolist()}


if __name__ == "__main__":
    job = _plain if sys.argv[1] == "plain" else _measure
    print(json.dumps(job(sys.argv[2], int(sys.argv[3]))))
