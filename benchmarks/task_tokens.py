"""Tokens: the same F1 as seqeval on plain inference, and the cost of measuring a tagger."""

import csv
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import nncov
from benchmarks import material
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process
from nncov.data.tagged_table import split_words

BERT_NER = "dslim/bert-base-NER"


class PlainTagger:
    """Tags with transformers alone. A word has the tag of its first token."""

    def __init__(self) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.module = transformers.AutoModelForTokenClassification.from_pretrained(BERT_NER).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(BERT_NER)

    @torch.inference_mode()
    def tag(self, sentences: list[list[str]], batch_size: int) -> list[list[str]]:
        names = self.module.config.id2label
        tags = []
        for start in range(0, len(sentences), batch_size):
            batch = sentences[start : start + batch_size]
            inputs = self.tokenizer(batch, is_split_into_words=True, padding=True, return_tensors="pt")
            for row, classes in enumerate(self.module(**inputs).logits.argmax(2).tolist()):
                word_ids = inputs.word_ids(row)
                tags.append([names[classes[word_ids.index(word)]] for word in range(len(batch[row]))])
        return tags


def review_sentences(count: int) -> list[list[str]]:
    """Sentences of IMDb reviews that have a capital after their first word, so that most name something."""
    with material.data_path("imdb-revised/original.tsv").open(newline="") as file:
        text = " ".join(row["Text"] for row in csv.DictReader(file, delimiter="\t"))
    sentences = [split_words(part) for part in re.split(r"(?<=[a-z][.!?])\s+|<br />", text) if part.isascii()]
    with_names = [words for words in sentences if 5 <= len(words) <= 40 and re.search(r" [A-Z][a-z]", " ".join(words))]
    return [with_names[row % len(with_names)] for row in range(count)]


def write_conll(path: Path, sentences: list[list[str]], tags: list[list[str]]) -> Path:
    pairs = [zip(words, row, strict=True) for words, row in zip(sentences, tags, strict=True)]
    path.write_text("\n".join("".join(f"{word} {tag}\n" for word, tag in pair) for pair in pairs))
    return path


def equality(count: int = 60) -> Iterator[Figure]:
    """The labels are the model's own tags. Every fourth sentence is then put in lower case, so that F1 is under 1."""
    from seqeval.metrics import f1_score

    plain = PlainTagger()
    sentences = review_sentences(count)
    labels = plain.tag(sentences, 8)
    sentences = [words if row % 4 else [word.lower() for word in words] for row, words in enumerate(sentences)]
    expected = f1_score(labels, plain.tag(sentences, 1))
    with tempfile.TemporaryDirectory() as scratch:
        path = write_conll(Path(scratch, "test.conll"), sentences, labels)
        f1 = nncov.measure(f"hf:{BERT_NER}", path, criteria="nc").metrics["f1"]
    detail = f"{f1:.6f} against {expected:.6f}, on {count} sentences"
    yield Figure(f"{BERT_NER}, F1 against seqeval", f1 / expected, detail, at_least=1 - 1e-9, at_most=1 + 1e-9)


def overhead(count: int = 240) -> Iterator[Figure]:
    """Each side runs in a process of its own. The plain loop only tags, and `measure` also reads and scores."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "test.conll")
        plain, ours = (run_in_process(__name__, side, path, count) for side in ("plain", "nncov"))
    yield overhead_figure(BERT_NER, f"{count} sentences", plain, ours)


def memory(count: int = 1100) -> Iterator[Figure]:
    """The sentences are cut to four words, because it is their number that must not cost memory."""
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (1, 3):
            sentences = [words[:4] for words in review_sentences(copies * count)]
            path = write_conll(Path(scratch, "test.conll"), sentences, [["O"] * 4] * len(sentences))
            job = ["--model", f"hf:{BERT_NER}", "--test", path, "-c", "nc", "--out", Path(scratch, "run.nncov")]
            peaks.append(peak_megabytes("measure", *job))
    detail = f"{peaks[1]:.0f} MB for {3 * count:,} sentences against {peaks[0]:.0f} MB for {count:,}"
    yield Figure(f"{BERT_NER}, peak memory at three times the sentences", peaks[1] / peaks[0], detail, at_most=1.10)


def _plain(path: Path, count: int) -> dict[str, float]:
    """Tag the sentences sorted by length, at the better of two batch sizes, and write the tags for the other side."""
    plain = PlainTagger()
    sentences = review_sentences(count)
    order = sorted(range(count), key=lambda row: len(plain.tokenizer.tokenize(" ".join(sentences[row]))))
    readings = []
    for batch_size in (16, 32):
        watch = Stopwatch()
        tags = dict(zip(order, plain.tag([sentences[row] for row in order], batch_size), strict=True))
        readings.append(watch.read())
    write_conll(path, sentences, [tags[row] for row in range(count)])
    return min(readings, key=lambda reading: reading["seconds"])


def _measure(path: Path) -> dict[str, float]:
    model = nncov.load_model(f"hf:{BERT_NER}")
    measure = nncov.measure
    watch = Stopwatch()
    measure(model, path)
    return watch.read()


if __name__ == "__main__":
    file = Path(sys.argv[2])
    print(json.dumps(_plain(file, int(sys.argv[3])) if sys.argv[1] == "plain" else _measure(file)))
