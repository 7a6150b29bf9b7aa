"""Defines token classification: each word gets a tag, and the tags mark entities."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from nncov.data.batch import Batch
from nncov.data.tags import OUTSIDE, Entity, find_entities, list_types, name_scheme, split_tag
from nncov.errors import NncovError, format_count, format_list, option
from nncov.models.tokenizer import TokenizerEncoder
from nncov.models.word_encoder import WordEncoder, words_of
from nncov.results import Assumption
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.drawings import Drawing, Panel, Span
from nncov.tasks.entity_changes import Tagged, carry_tags, compare_entities, make_target
from nncov.tasks.fuzzing import Change
from nncov.tasks.outcomes import Metric, MetricTable, Outcome, Outcomes
from nncov.tasks.tag_reader import find_token_scores, read_word_scores

IGNORED_LABEL = -100
"""transformers gives this label to padding, and to all tokens of a word but the first."""

_UNKNOWN_TYPE = -1
_DRAWN_WORDS = 120


class EntityMatch(IntEnum):
    """This is what became of an entity. The first four are of expected entities, and the others of predicted ones."""

    RIGHT = 0
    WRONG_TYPE = 1
    WRONG_WORDS = 2
    MISSED = 3
    MISPLACED = 4
    """It overlaps an expected entity, and differs from it."""
    INVENTED = 5


class Tokens(Task):
    """A word has the tag of its first token, and a sentence fails if an entity is missed or false."""

    name = "tokens"
    metric_kinds = (Metric("f1"), Metric("precision"), Metric("recall"))
    error_name = "1 - F1"
    option_names = ()
    fuzz_mutators = ("typo", "swap", "drop")

    @staticmethod
    def matches(output: ModelOutput) -> bool:
        first = next((target for target in _or_empty(output.targets) if target is not None), None)
        is_list = isinstance(first, list) or (isinstance(first, Mapping) and "tags" in first)
        has_tags = is_list and output.batch.records is not None and output.batch.records.is_text
        return has_tags and find_token_scores(output.value, len(output.batch)) is not None

    def prepare(self) -> None:
        model = self.runner.model
        if type(model.encoder) is TokenizerEncoder:
            self.runner.model = replace(model, encoder=WordEncoder(model.encoder))
        own_names = dict(model.classes.names) if model.classes else {}
        self._data_tags = dict(self.class_names)
        # The model's own tags in another order can only say how the data numbers them.
        self._tags = own_names if sorted(own_names.values()) == sorted(self._data_tags.values()) else self._data_tags
        self._assumes_numbering = bool(own_names) and self.options.classes is None
        self._has_names = bool(self._tags)
        self._note_tags()

    def decode(self, output: ModelOutput) -> list[Tagged]:
        decoded = []
        for words, scores, is_long in read_word_scores(self.runner, output.value, output.batch):
            seen = [position for position, row in enumerate(scores) if row is not None]
            tags: list[str | None] = [None] * len(words)
            confidence = np.ones(len(words), np.float32)
            if seen:
                probabilities = np.stack([row for row in scores if row is not None])
                self._check_tag_count(probabilities.shape[1])
                confidence[seen] = probabilities.max(1)
                for position, index in zip(seen, probabilities.argmax(1).tolist(), strict=True):
                    tags[position] = self._tags[index] if np.isfinite(confidence[position]) else OUTSIDE
            self._note_reading(output.batch, is_long, has_unseen_words=len(seen) < len(words))
            decoded.append({"words": words, "tags": tags, "confidence": confidence})
        return decoded

    def read_labels(self, batch: Batch) -> list[Tagged | None]:
        labels: list[Tagged | None] = [None] * len(batch)
        for row, target in enumerate(_or_empty(batch.targets)):
            if target is None:
                continue
            where = f"Input {int(batch.indices[row]):,}"
            tags = [self._read_tag(tag, where) for tag in _list_tags(target, where)]
            words = [str(position) for position in range(len(tags))]
            if batch.records is not None:
                words = words_of(batch.records.rows[row][0])
            if isinstance(target, Mapping) and target.get("words", words) != words:
                tags = carry_tags({"words": target["words"], "tags": tags}, words, self._are_plain)[0]
            if len(words) != len(tags):
                counts = f"{format_count(len(words), 'word')} and {format_count(len(tags), 'tag')}"
                raise NncovError(f"{where} has {counts}. Give each word one tag.")
            labels[row] = {"words": words, "tags": tags}
        return labels

    def judge(self, output: Tagged, label: Tagged | None) -> Outcome:
        confidence = float(np.min(output["confidence"], initial=1))
        scores = {"confidence": confidence if np.isfinite(confidence) else 0.0}
        if label is None:
            return Outcome(self.describe_output(output), scores=scores)
        expected, predicted = self._find_both(label["tags"], output["tags"])
        verdicts = judge_entities(expected, predicted)
        types = {name: index for index, name in enumerate(self.facts["types"])}
        wrong = sum(verdict is not EntityMatch.RIGHT for _, verdict in verdicts)
        total = len(expected) + len(predicted)
        return Outcome(
            _describe(output["words"], predicted),
            failed=wrong > 0 or not np.isfinite(confidence),
            error=wrong / max(total, 1),
            scores=scores,
            rows=[(types.get(entity.type, _UNKNOWN_TYPE), int(verdict)) for entity, verdict in verdicts],
            expected=_describe(output["words"], expected),
            weight=total,
        )

    def summarise(self, outcomes: Outcomes) -> Mapping[str, float | None]:
        return _score(np.bincount(outcomes.rows.reshape(-1, 2)[:, 1].astype(int), minlength=len(EntityMatch)))

    def tabulate(self, outcomes: Outcomes) -> Sequence[MetricTable]:
        types, verdicts = outcomes.rows.reshape(-1, 2).astype(int).T
        rows: list[list[str | int | float | None]] = []
        for index in np.unique(types).tolist():
            counts = np.bincount(verdicts[types == index], minlength=len(EntityMatch))
            name = "(not the model's)" if index == _UNKNOWN_TYPE else self.facts["types"][index]
            errors = counts[
                [EntityMatch.WRONG_TYPE, EntityMatch.WRONG_WORDS, EntityMatch.MISSED, EntityMatch.INVENTED]
            ].tolist()
            rows.append([name, int(counts[: EntityMatch.MISPLACED].sum()), *_score(counts).values(), *errors])
        columns = ("type", "entities", "f1", "precision", "recall", "wrong type", "wrong words", "missed", "false")
        return [MetricTable("Entities by type", columns, rows)] if rows else []

    def draw(self, batch: Batch, output: Tagged, label: Tagged | None) -> Drawing:
        words = output["words"]
        if label is None:
            predicted = find_entities(output["tags"], self._are_plain)
            return Drawing(Panel(), _draw_entities(words, predicted, set()))
        tags = label["tags"] if batch.records is None else carry_tags(label, words, self._are_plain)[0]
        expected, predicted = self._find_both(label["tags"] if label["words"] == words else tags, output["tags"])
        wrong = set(expected) ^ set(predicted)
        return Drawing(_draw_entities(words, expected, wrong), _draw_entities(words, predicted, wrong))

    def fuzz_target(self, label: Tagged | None, output: Tagged) -> Tagged | None:
        return make_target(label, output, self._are_plain)

    def align_label(self, label: Tagged, output: Tagged) -> Tagged:
        if len(label["tags"]) == len(output["tags"]):
            return label
        return {"words": output["words"], "tags": carry_tags(label, output["words"], self._are_plain)[0]}

    def compare(self, target: Tagged, output: Tagged) -> Change:
        return compare_entities(target, output, self._are_plain)

    def describe_label(self, label: Tagged) -> str:
        return _describe(label["words"], find_entities(label["tags"], self._are_plain))

    def describe_output(self, output: Tagged) -> str:
        return self.describe_label(output)

    def _note_tags(self) -> None:
        self._are_plain = name_scheme(self._tags.values()) == "plain"
        self.facts["types"] = list_types(self._tags.values())
        self._types_by_lower_case = {name.lower(): name for name in self.facts["types"]}

    def _check_tag_count(self, count: int) -> None:
        if not self._tags:
            self._tags = self._data_tags = {index: str(index) for index in range(count)}
            self._note_tags()
        if not self._has_names:
            message = (
                "The model's tags have no names, so each word is compared alone, and no entities are formed. "
                f"List the tags in the order of its outputs with {option('classes')}."
            )
            self.warn("tags-unnamed", message)
        if len(self._tags) != count or max(self._tags) >= count:
            raise NncovError(
                f"The model scores {count:,} tags, and {len(self._tags):,} are named: "
                f"{format_list(self._tags.values(), 12)}. List one for each output with {option('classes')}."
            )

    def _note_reading(self, batch: Batch, is_long: bool, has_unseen_words: bool) -> None:
        encoder = self.runner.model.encoder
        if is_long:
            message = (
                f"Sentences of over {encoder.max_length:,} tokens are tagged in overlapping windows, so all their "
                "words are scored. Coverage and features come from the first window."
            )
            self.warn("sentences-too-long", message)
        if batch.records is not None and has_unseen_words:
            message = "The tokenizer keeps nothing of some words, such as invisible characters. They are not scored."
            self.warn("words-without-tokens", message)
        if batch.records is not None and not isinstance(encoder, WordEncoder):
            self.assume(Assumption("tokens", "The encoder gives one token for each word, in their order.", "encode"))

    def _read_tag(self, tag: Any, where: str) -> str | None:
        """Spell a tag's type as the model does. A token that is not to be scored gets None."""
        if not isinstance(tag, str):
            if tag is None or tag == IGNORED_LABEL:
                return None
            tag = self._name_number(tag, where)
        elif not self._has_names:
            raise NncovError(
                f"The data has tags such as '{tag}', and the model's outputs have no names. "
                f"List the tags in the order of its outputs with {option('classes')}."
            )
        place, name = split_tag(tag)
        if place == OUTSIDE:
            return OUTSIDE
        if name not in self.facts["types"]:
            name = self._types_by_lower_case.get(name.lower(), name)
        if name not in self.facts["types"]:
            message = (
                f"The data tags {name}, and the model only {format_list(self.facts['types'], 12)}, so each {name} "
                f"counts as missed. If the model has another name for it, rename its tags with {option('classes')}."
            )
            self.warn("tags-unknown", message)
        return f"{place}-{name}" if place else name

    def _name_number(self, number: Any, where: str) -> str:
        if not self._has_names and isinstance(number, int):
            return str(number)
        if not isinstance(number, int | float) or number not in self._data_tags:
            raise NncovError(
                f"{where} has the tag {number}, and the model's are numbered from 0 to {len(self._tags) - 1}. "
                "Give the tags as names, such as B-PER."
            )
        if self._assumes_numbering:
            message = (
                f"Tags that are numbers are in the model's order: {format_list(self._tags.values(), 12)}. "
                "If the data has another order, list the same tags in that order."
            )
            self.assume(Assumption("class-order", message, "classes"))
        return self._data_tags[int(number)]

    def _find_both(
        self, expected: Sequence[str | None], predicted: Sequence[str | None]
    ) -> tuple[list[Entity], list[Entity]]:
        """Return the expected and the predicted entities, among the words that have both tags."""
        if len(expected) != len(predicted):
            raise NncovError(
                f"An input has {format_count(len(expected), 'tag')}, and the model scores "
                f"{format_count(len(predicted), 'token')}. Give each token a tag, or {IGNORED_LABEL} to leave it out."
            )
        pairs = [(None, None) if None in pair else pair for pair in zip(expected, predicted, strict=True)]
        return (
            find_entities([pair[0] for pair in pairs], self._are_plain),
            find_entities([pair[1] for pair in pairs], self._are_plain),
        )


def judge_entities(expected: Sequence[Entity], predicted: Sequence[Entity]) -> list[tuple[Entity, EntityMatch]]:
    """Give a verdict on each expected entity, and on each predicted one that was not expected."""
    right = set(expected) & set(predicted)
    missed = [entity for entity in expected if entity not in right]
    false = [entity for entity in predicted if entity not in right]
    verdicts = [(entity, EntityMatch.RIGHT) for entity in expected if entity in right]
    for entity in missed:
        spans = [(other.start, other.stop) for other in false if other.overlaps(entity)]
        verdict = EntityMatch.WRONG_WORDS if spans else EntityMatch.MISSED
        verdicts.append((entity, EntityMatch.WRONG_TYPE if spans == [(entity.start, entity.stop)] else verdict))
    for entity in false:
        verdicts.append((entity, EntityMatch.MISPLACED if any(map(entity.overlaps, missed)) else EntityMatch.INVENTED))
    return verdicts


def _score(counts: np.ndarray) -> dict[str, float | None]:
    """Return F1, precision and recall from the number of entities with each verdict."""
    right = int(counts[EntityMatch.RIGHT])
    expected = int(counts[: EntityMatch.MISPLACED].sum())
    predicted = right + int(counts[EntityMatch.MISPLACED :].sum())
    ratios = {"f1": (2 * right, expected + predicted), "precision": (right, predicted), "recall": (right, expected)}
    return {name: part / whole if whole else None for name, (part, whole) in ratios.items()}


def _or_empty(targets: Any) -> Any:
    return () if targets is None else targets


def _list_tags(target: Any, where: str) -> list[Any]:
    if isinstance(target, Mapping):
        target = target.get("tags")
    tags = target.split() if isinstance(target, str) else target.tolist() if hasattr(target, "tolist") else target
    if not isinstance(tags, list | tuple):
        raise NncovError(f"{where} has one label, and a tagger needs a list with a tag for each word.")
    return list(tags)


def _describe(words: Sequence[str], entities: Sequence[Entity]) -> str:
    return ", ".join(f"{' '.join(words[start:stop])} [{name}]" for name, start, stop in entities) or "no entities"


def _draw_entities(words: Sequence[str], entities: Sequence[Entity], wrong: set[Entity]) -> Panel:
    """Show a sentence with its entities. Of a long one, show the part around the first that is wrong."""
    first_wrong = min((entity.start for entity in wrong), default=0)
    position = max(0, min(first_wrong - _DRAWN_WORDS // 2, len(words) - _DRAWN_WORDS))
    end = position + _DRAWN_WORDS
    spans = [Span("… " if position else "")]
    for entity in entities:
        if position <= entity.start < end:
            spans.append(Span("".join(f"{word} " for word in words[position : entity.start])))
            spans += [Span(" ".join(words[entity.start : entity.stop]), entity.type, entity in wrong), Span(" ")]
            position = entity.stop
    spans.append(Span(" ".join(words[position:end]) + (" …" if max(position, end) < len(words) else "")))
    return Panel(tuple(span for span in spans if span.text))
