"""Defines speech recognition, which is scored by its word errors as jiwer counts them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nncov.data.batch import Batch
from nncov.data.waveforms import encode_mp3
from nncov.errors import NncovError, option
from nncov.io.user_code import import_extra
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.transcript_decoding import TranscriptDecoder
from nncov.tasks.transcript_normalisers import choose_normaliser, spell_alike
from nncov.tasks.word_difference import draw_word_difference

# An empty prediction would look like a right one in a report.
NO_WORDS = "(no words)"
_DIGIT = re.compile(r"\d")


class Transcription(Task):
    """The model writes down what is said in a clip. A clip fails if any word is wrong after normalising.

    An output is a dict with the "text", and with the scores "confidence" and "entropy" if the model gives logits.
    """

    name = "transcription"
    metric_kinds = (Metric("wer", higher_is_better=False), Metric("cer", higher_is_better=False))
    error_name = "word error rate"
    slices_test_error = True
    option_names = ("normalise", "language", "max_new_tokens")

    normalise: Callable[[str], str]

    def prepare(self) -> None:
        self._jiwer = import_extra("jiwer", "audio")
        self.normalise = choose_normaliser(self.options.normalise, self.runner.model.audio)
        self._decoder = TranscriptDecoder(self.runner, self.options, self.class_names)
        for assumption in self._decoder.assumptions:
            self.assume(assumption)

    def decode(self, output: ModelOutput) -> list[dict[str, Any]]:
        transcripts = self._decoder(output.value, len(output.batch))
        if not all(transcript.get("finished", True) for transcript in transcripts):
            message = (
                f"Some transcripts were cut off after {self._decoder.max_new_tokens:,} tokens. Either the model "
                f"repeats itself, or {option('max_new_tokens')} is too low."
            )
            self.warn("transcripts-cut-off", message)
        return transcripts

    def repeatable_part(self, outputs: Any) -> list[str]:
        """Return the texts. Rounding changes an entropy near 0 by a large share, and no failure rests on it."""
        return [output["text"] for output in outputs]

    def read_labels(self, batch: Batch) -> Sequence[str | None]:
        labels = super().read_labels(batch)
        wrong = next((label for label in labels if label is not None and not isinstance(label, str)), None)
        if wrong is not None:
            raise NncovError(f"A transcript is a text, and one label is {type(wrong).__name__}. Give a text per clip.")
        return [None if label is None or not label.strip() else str(label) for label in labels]

    def judge(self, output: Mapping[str, Any], label: str | None) -> Outcome:
        """Count the errors. The one row has the hits, substitutions, deletions and insertions, and the characters."""
        text = self.normalise(output["text"])
        scores = {name: output[name] for name in ("confidence", "entropy") if name in output}
        if label is None:
            return Outcome(text or NO_WORDS, scores=scores)
        expected = self.normalise(label)
        if self.options.normalise is None and bool(_DIGIT.search(text)) != bool(_DIGIT.search(expected)):
            message = (
                "Numbers are written in digits on one side and not on the other, and 7 for seven counts as an error. "
                f"For English, {option('normalise', 'english')} writes both alike."
            )
            self.warn("numbers-spelled-differently", message)
        if expected:
            words = self._jiwer.process_words(expected, text)
            counts = [words.hits, words.substitutions, words.deletions, words.insertions]
            character_errors = round(self._jiwer.cer(expected, text) * len(expected))
        else:  # jiwer refuses an empty reference before its version 4.
            counts = [0, 0, 0, len(text.split())]
            character_errors = len(text)
        errors = sum(counts[1:])
        weight = max(1, sum(counts[:3]))
        row = [*counts, character_errors, len(expected)]
        return Outcome(text or NO_WORDS, errors > 0, errors / weight, scores, [row], expected, weight)

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Divide all errors by all words, so that a long clip counts for more than a short one."""
        hits, substitutions, deletions, insertions, character_errors, characters = outcomes.rows.sum(0).tolist()
        words = hits + substitutions + deletions
        return {
            "wer": (substitutions + deletions + insertions) / words if words else None,
            "cer": character_errors / characters if characters else None,
        }

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        hits, *errors = (int(count) for count in outcomes.rows[:, :4].sum(0))
        columns = ("Words in the labels", "Right", "Substituted", "Deleted", "Inserted")
        return [MetricTable("Word errors by kind", columns, [[hits + errors[0] + errors[1], hits, *errors]])]

    def draw(self, batch: Batch, output: Mapping[str, Any], label: Any) -> Drawing:
        sound = encode_mp3(batch.clips()[0], batch.sampling_rate) if batch.sampling_rate else None
        expected = None if label is None else self.describe_label(label)
        drawing = draw_word_difference(expected, output["text"], self.normalise, sound)
        return drawing if output["text"].strip() else replace(drawing, predicted=Panel.of_text(NO_WORDS))

    def describe_label(self, label: Any) -> str:
        return str(label["text"] if isinstance(label, Mapping) else label)

    def describe_output(self, output: Mapping[str, Any]) -> str:
        return str(output["text"])

    def fuzz_target(self, label: str | None, output: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the transcript with the words that the model got right. Under half of them sets the seed aside."""
        text = output["text"] if label is None else label
        words = self.normalise(text).split()
        if not words:
            return None
        wrong, insertions = self._find_errors(words, output["text"])
        errors = len(wrong) + len(insertions)
        if 2 * errors > len(words):
            return None
        return {"text": text, "wrong": list(wrong), "errors": errors}

    def compare(self, target: Mapping[str, Any], output: Mapping[str, Any]) -> Change:
        """Fail a mutant that has more word errors than its seed. Writing a number in another way is no error."""
        words = self.normalise(target["text"]).split()
        wrong, insertions = self._find_errors(words, output["text"])
        if len(wrong) + len(insertions) <= target["errors"] or spell_alike(target["text"], output["text"]):
            return Change(margin=output.get("confidence"))
        failures = {
            position: f"heard '{heard}' for '{words[position]}'" if heard else f"lost '{words[position]}'"
            for position, heard in wrong.items()
            if position not in target["wrong"]
        }
        return Change(failures or {len(words): f"added '{' '.join(insertions)}'"})

    def _find_errors(self, words: list[str], transcript: str) -> tuple[dict[int, str], list[str]]:
        """Return what was heard in place of each wrong word, by its position, and the words that were added."""
        heard = self.normalise(transcript).split()
        wrong: dict[int, str] = {}
        insertions: list[str] = []
        for chunk in self._jiwer.process_words(" ".join(words), " ".join(heard)).alignments[0]:
            replacements = heard[chunk.hyp_start_idx : chunk.hyp_end_idx]
            positions = range(chunk.ref_start_idx, chunk.ref_end_idx)
            if chunk.type == "insert":
                insertions += replacements
            elif chunk.type != "equal":
                wrong |= dict(zip(positions, replacements or [""] * len(positions), strict=True))
        return wrong, insertions
