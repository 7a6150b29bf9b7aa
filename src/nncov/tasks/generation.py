"""Defines text generation, where the prediction is the answer that greedy decoding gives to a prompt."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.config.options import ModelOptions
from nncov.config.specs import split_column_names
from nncov.data.batch import Batch
from nncov.data.chats import Chat
from nncov.data.grid import read_text_with_assumptions
from nncov.errors import NncovError, option
from nncov.models.model import Model
from nncov.models.prompt_encoder import PromptEncoder
from nncov.models.text_generator import TextGenerator
from nncov.models.tokenizer import TokenizerEncoder
from nncov.models.transformers_logging import quiet_logging
from nncov.results import Assumption
from nncov.tasks.answer_changes import correct_typos, has_changed
from nncov.tasks.answer_matching import (
    MATCHERS,
    compile_pattern,
    contains_answer,
    list_answers,
    load_matcher,
    matches_exactly,
    matches_normalised,
)
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.word_difference import draw_word_difference

# The target of a seed without a label holds the seed's answer under this key.
_OWN_ANSWER = "nncov_answer"
_LENIENT_MATCHERS = {"exact": matches_normalised, "normalised": matches_normalised, "contains": contains_answer}
_SCORES = ("confidence", "entropy", "margin")
# An input's row holds the position of its kind of answer in this list, and whether the answer is exact.
_ANSWER_KINDS = (
    "Matches",
    "Differs only in letter case, punctuation or spacing",
    "Holds the expected answer among other words",
    "Was cut off at the limit of new tokens",
    "Is empty",
    "Is another answer",
)


class TextGeneration(Task):
    """The model answers each prompt, and fails if its answer does not match the expected one.

    An output is a dict with the answer under "text". That of a transformers model is a `GeneratedText`.
    """

    name = "generation"
    metric_kinds: tuple[Metric, ...] = (Metric("exact_match"),)
    error_name = "share of wrong answers"
    option_names = ("max_new_tokens", "match", "chat_template")

    def prepare(self) -> None:
        self.facts["match"], self._matches = load_matcher(self.options.match)
        if self.facts["match"] != "exact":
            self.metric_kinds = (
                (Metric("match"),) if self.facts["match"] == "regex" else (Metric("match"), Metric("exact_match"))
            )
        self._generator: TextGenerator | None = None
        module: Any = self.runner.module
        encoder = self.runner.model.encoder
        if not (hasattr(module, "can_generate") and module.can_generate()):
            return  # Such a module has to return the answers itself.
        if not isinstance(encoder, TokenizerEncoder):
            raise NncovError(
                f"Generating needs the model's tokenizer. Name the model as {option('model', 'hf:NAME')}, pass its "
                f"pipeline, or add {option('encode', 'hf:NAME')}."
            )
        template = self._choose_template(encoder.tokenizer)
        prompts = PromptEncoder(encoder.tokenizer, module, self.options.max_new_tokens, template)
        prompts.may_pad = False
        # The sample may be too short for this model. Not padding is always right, and real errors come up again.
        with quiet_logging(), suppress(RuntimeError, ValueError, TypeError, IndexError, AttributeError):
            prompts.check_padding(module)
        self.runner.model = replace(self.runner.model, encoder=prompts)
        self._generator = TextGenerator(encoder.tokenizer, prompts.max_new_tokens)

    def _choose_template(self, tokenizer: Any) -> str | None:
        chosen = self.options.chat_template
        if chosen is not None:
            return None if chosen.lower() == "none" else read_text_with_assumptions(Path(chosen), None)[0]
        if not getattr(tokenizer, "chat_template", None):
            return None
        message = "Prompts go through the model's chat template, in which a plain text is the user's message."
        self.assume(Assumption("chat-template", message, "chat_template"))
        return str(tokenizer.get_chat_template())

    def decode(self, output: ModelOutput) -> list[Any]:
        """Generate the answers, going on from the pass that read the prompts."""
        batch = output.batch
        if self._generator is None:
            answers = output.value
            if not isinstance(answers, list | tuple) or [isinstance(text, str) for text in answers] != [True] * len(
                batch
            ):
                raise NncovError(
                    f"{self.runner.model.name} cannot generate. Give a language model from transformers or a module "
                    f"that returns a text for each input, or choose another {option('task')}."
                )
            return [{"text": text.strip()} for text in answers]
        if batch.records is None:
            raise NncovError(
                f"Generating needs prompts as texts, and the data holds tensors. Give the texts, or measure the "
                f"tensors without generating, with {option('task', 'other')}."
            )
        self._note_joined_chats(batch.records.column(0))
        return self._generator(self.runner.module, self.runner.prepare(batch), output.value)

    def _note_joined_chats(self, prompts: Sequence[str]) -> None:
        has_template = getattr(self.runner.model.encoder, "chat_template", None) is not None
        if not has_template and any(isinstance(prompt, Chat) and len(prompt.messages) > 1 for prompt in prompts):
            message = "Without a chat template, the messages of a chat are joined by empty lines, without their roles."
            self.assume(Assumption("chat-template", message, "chat_template"))

    def repeatable_part(self, outputs: Any) -> list[str]:
        """Return the answers. Rounding changes a margin near 0 by a large share, and no failure rests on it."""
        return [output["text"] for output in outputs]

    def read_labels(self, batch: Batch) -> Sequence[Any]:
        """Return each expected answer as a text or a list of texts. The user's function gets labels as they came."""
        labels = super().read_labels(batch)
        if self.facts["match"] not in MATCHERS:
            return [None if isinstance(label, str) and not label.strip() else label for label in labels]
        return [self._read_label(label, index) for label, index in zip(labels, batch.indices.tolist(), strict=True)]

    def _read_label(self, label: Any, index: int) -> str | list[str] | None:
        parts = label if isinstance(label, list | tuple) else [label]
        if any(isinstance(part, Mapping | list) for part in parts):
            raise NncovError(
                f"The expected answer of input {index} is neither a text nor a list of texts. Write it as one, or "
                f"read it in a function of your own, with {option('match', 'file.py:function')}."
            )
        answers = list_answers(label)
        if self.facts["match"] == "regex":
            for pattern in answers:
                compile_pattern(pattern)
        return answers[0] if len(answers) == 1 else answers or None

    def judge(self, output: Any, label: Any) -> Outcome:
        answer = output["text"]
        scores = {name: output[name] for name in _SCORES if name in output}
        if label is None:
            return Outcome(answer, scores=scores)
        failed = any(map(math.isnan, scores.values())) or not self._matches(answer, label)
        kind = self._classify_failure(output, label) if failed else 0
        if failed and self._lacked_tokens(output, label):
            message = (
                "Some answers were cut off before they were as long as the expected ones, and count as wrong. "
                f"Raise {option('max_new_tokens')}."
            )
            self.warn("answers-cut-off", message)
        rows = [[kind, matches_exactly(answer, label)]]
        return Outcome(answer, failed, float(failed), scores, rows, self.describe_label(label))

    def _classify_failure(self, output: Any, label: Any) -> int:
        """Return the position in `_ANSWER_KINDS` of the first kind that describes a wrong answer."""
        answer = output["text"]
        applies = (
            False,
            matches_normalised(answer, label),
            contains_answer(answer, label),
            not output.get("finished", True),
            not answer,
            True,
        )
        return applies.index(True)

    def _lacked_tokens(self, output: Any, label: Any) -> bool:
        """Return whether an unfinished answer is shorter than every expected one."""
        if output.get("finished", True) or self.facts["match"] == "regex":
            return False
        return all(len(output["text"]) < len(expected) for expected in list_answers(label))

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        """Return the share of answers that match. Beside another way of matching stands the share of exact ones."""
        matching = float((~outcomes.failed).mean())
        match = self.facts.get("match", "exact")
        if match == "exact":
            return {"exact_match": matching}
        if match == "regex":
            return {"match": matching}
        return {"match": matching, "exact_match": float(outcomes.rows[:, 1].mean())}

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        """Count the kinds of answer, which shows whether the model is wrong or only answers in another form."""
        counts = [int((outcomes.rows[:, 0] == kind).sum()) for kind in range(len(_ANSWER_KINDS))]
        rows = [(kind, count) for kind, count in zip(_ANSWER_KINDS, counts, strict=True) if count]
        return [MetricTable("Answers", ("The answer", "Prompts"), rows)]

    def draw(self, batch: Batch, output: Any, label: Any) -> Drawing:
        """Show the answer beside the expected one, and mark the words in which a wrong answer differs."""
        answer = output["text"]
        if _is_own_answer(label):
            return draw_word_difference(label[_OWN_ANSWER], answer)
        if label is None:
            return draw_word_difference(None, answer)
        expected = self.describe_label(label)
        if self.facts["match"] == "regex" or self._matches(answer, label):
            return Drawing(Panel.of_text(expected), Panel.of_text(answer))
        return draw_word_difference(expected, answer)

    def describe_label(self, label: Any) -> str:
        return str(label[_OWN_ANSWER]) if _is_own_answer(label) else " or ".join(list_answers(label))

    def describe_output(self, output: Any) -> str:
        return str(output["text"])

    def fuzz_target(self, label: Any, output: Any) -> Any:
        """Return the expected answer if the model gives it, or without a label the model's own, if it has one."""
        if label is None:
            return {_OWN_ANSWER: output["text"]} if output["text"] else None
        return label if self._matches(output["text"], label) else None

    def compare(self, target: Any, output: Any) -> Change:
        """Fail a changed answer. Letter case, punctuation, spacing and a copied typing error are no change."""
        answer = output["text"]
        if _is_own_answer(target):
            is_kept = not has_changed(target[_OWN_ANSWER], answer)
        else:
            is_kept = self._matches(answer, target)
            if not is_kept and self.facts["match"] in _LENIENT_MATCHERS:
                corrected = correct_typos(answer, " ".join(list_answers(target)))
                is_kept = _LENIENT_MATCHERS[self.facts["match"]](corrected, target)
        if is_kept:
            return Change(margin=output.get("margin"))
        return Change({0: "changed its answer"}, -output["margin"] if "margin" in output else None)


def can_take_prompts(model: Model, options: ModelOptions) -> bool:
    """Return whether a language model's inputs are prompts. An encoder-decoder's second text is its decoder's input."""
    if not isinstance(model.encoder, TokenizerEncoder):
        return False
    config: Any = model.module.config
    return not (config.is_encoder_decoder and len(split_column_names(options.text)) == 2)


def _is_own_answer(target: Any) -> bool:
    return isinstance(target, Mapping) and _OWN_ANSWER in target
