"""Compares a run's failures with its other inputs, and its suite with other data, and describes the groups found."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from nncov.diagnosis.copies import group_copies
from nncov.diagnosis.descriptions import Attributes, Description, describe_group
from nncov.diagnosis.error_test import Errors
from nncov.diagnosis.findings import Gap, Slice
from nncov.diagnosis.groups import MIN_INPUTS, Group, Inputs, find_gaps, find_slices
from nncov.diagnosis.shift import MIN_SIDE, DataShift, detect_shift
from nncov.diagnosis.split import split_inputs
from nncov.diagnosis.topics import MAX_PROMPTS, describe_topics
from nncov.runs.input_set import DiagnosisData
from nncov.runs.proportion import Proportion
from nncov.runs.run import Run

Pool = Literal["train", "new"]

# A blind spot fails at least this many times as often as the model's confidence predicts, and by this much more.
BLIND_SPOT_RATIO = 2.0
BLIND_SPOT_EXCESS = 0.1

# A slice is a fragment of a larger one that holds this share of it, unless it clearly fails this many times as often.
_FRAGMENT_SHARE = 0.9
_FRAGMENT_RATIO = 2.0

_ONLY: Mapping[str | None, Literal["class", "low confidence"]] = {"class": "class", "confidence": "low confidence"}


class Comparison:
    """Finds the slices, the gaps and the shift of one run, and keeps the work that they share."""

    def __init__(self, run: Run, data: DiagnosisData) -> None:
        self._run = run
        self._data = data
        self._first_copies: dict[str, np.ndarray] = {}
        self._gap_groups: dict[str, list[Group]] = {}

    def first_copies(self, source: str) -> np.ndarray:
        """Return, for each row of a data set, the first row among its copies and near-copies."""
        if source not in self._first_copies:
            input_set = self._data.input_sets[source]
            self._first_copies[source] = group_copies(input_set.properties, input_set.table.hash)
        return self._first_copies[source]

    def count_distinct(self, source: str) -> int:
        """Count the inputs of a data set that can be searched. Copies of an input count once."""
        if source not in self._data.input_sets:
            return 0
        return len(np.unique(self._hashes(source)))

    @cached_property
    def labelled_count(self) -> int:
        """The number of distinct labelled test inputs that can be searched."""
        return len(np.unique(self._hashes("test")[self._is_labelled]))

    def can_find_slices(self) -> bool:
        """Return whether the suite has enough labelled inputs to be searched."""
        return self.labelled_count >= MIN_INPUTS

    def can_find_gaps(self, pool: Pool) -> bool:
        """Return whether the suite and the pool have features of one kind, and enough inputs to be searched."""
        counts = [self.count_distinct("test"), self.count_distinct(pool)]
        if min(counts) < MIN_SIDE or sum(counts) < MIN_INPUTS:
            return False
        return self._data.input_sets[pool].layout == self._data.test.layout

    def slices(self) -> list[Slice]:
        """Return the slices: blind spots first, and last those that are only a class or low confidence."""
        if not self.can_find_slices():
            return []
        test = self._data.test
        is_labelled = self._is_labelled
        features = test.features if is_labelled.all() else test.features[is_labelled]
        inputs = Inputs(features, self._hashes("test")[is_labelled])
        groups = find_slices(inputs, self.targets, test.layout, self._data.seed, self._errors)
        slices = [self._describe_slice(group) for group in groups]
        slices = [group for group in slices if not any(_is_fragment(group, other) for other in slices)]
        return sorted(slices, key=lambda group: (not group.is_blind_spot, group.only is not None))

    def held_out_rows(self) -> np.ndarray:
        """Return the rows of the distinct labelled test inputs whose outcomes the search for slices does not see."""
        test = self._data.test
        rows = test.feature_rows[self._is_labelled]
        split = split_inputs(self._hashes("test")[self._is_labelled], self.targets, self._data.seed)
        return np.asarray(rows[split.rows[split.is_held_out]])

    def gaps(self, pool: Pool) -> list[Gap]:
        """Return the gaps against the training data or the new data, strongest evidence first."""
        return [self._describe_gap(group, pool) for group in self._find_gap_groups(pool)]

    def shift(self) -> DataShift | None:
        """Test whether the new data differs from the suite. Return None if there are too few inputs to tell."""
        data = self._data
        if data.new is None or data.new.layout != data.test.layout or not data.test.layout.layers:
            return None
        gaps = self._find_gap_groups("new")
        shift = detect_shift(self._inputs("test"), self._inputs("new"), data.test.layout, gaps, data.seed)
        return shift if shift.views else None

    @cached_property
    def _is_labelled(self) -> np.ndarray:
        test = self._data.test
        return np.asarray(test.table.labelled[test.has_features])

    @cached_property
    def _errors(self) -> Errors | None:
        """The errors of the labelled inputs with features, if slices are tested on them."""
        test = self._data.test
        outcomes = test.table.outcomes
        if self._run._error_name is None or outcomes is None:
            return None
        return Errors(outcomes.error, outcomes.weight).take(test.feature_rows[self._is_labelled])

    @cached_property
    def targets(self) -> np.ndarray:
        """For each labelled input with features, whether the search for slices goes after it."""
        test = self._data.test
        if self._errors is not None:
            return self._errors.are_large()
        return np.asarray(test.table.failed[test.has_features][self._is_labelled])

    def _hashes(self, source: str) -> np.ndarray:
        """Return a hash for each input with features. Near-copies share the lowest of theirs, in any order."""
        input_set = self._data.input_sets[source]
        first_copies = self.first_copies(source)
        hashes = input_set.table.hash.copy()
        np.minimum.at(hashes, first_copies, input_set.table.hash)
        return np.asarray(hashes[first_copies][input_set.has_features])

    def _inputs(self, source: str) -> Inputs:
        return Inputs(self._data.input_sets[source].features, self._hashes(source))

    def _find_gap_groups(self, pool: Pool) -> list[Group]:
        if not self.can_find_gaps(pool):
            return []
        if pool not in self._gap_groups:
            layout = self._data.test.layout
            self._gap_groups[pool] = find_gaps(self._inputs("test"), self._inputs(pool), layout, self._data.seed)
        return self._gap_groups[pool]

    def _attributes(self, source: str) -> Attributes:
        """Return all that can describe the inputs of a data set."""
        input_set = self._data.input_sets[source]
        table = input_set.table
        properties = input_set.properties
        return Attributes(
            properties,
            metadata=self._data.metadata if source == "test" else {},
            labels=table.label if (table.label >= 0).any() else None,
            predicted=table.predicted if self._run.classes else None,
            confidence=table.scores.get("confidence"),
            texts=table.names if properties is not None and properties.kind == "text" else None,
            class_name=self._run.class_name,
        )

    def _describe_slice(self, group: Group) -> Slice:
        test = self._data.test
        new = self._data.new
        is_member = group.rule.contains(test.features)
        rows = test.feature_rows[is_member]
        attributes = self._attributes("test")
        description = describe_group(attributes.take(rows), attributes.take(test.feature_rows[~is_member]))
        counts = group.counts
        interval = Proportion(counts.member_targets, counts.members).interval
        expected = test.table.expected_error_rate(rows)
        is_blind_spot = False
        if expected is not None and description.only != "confidence":
            is_blind_spot = counts.rate >= BLIND_SPOT_RATIO * expected and interval[0] >= expected + BLIND_SPOT_EXCESS
        new_share = None
        if new is not None and len(new.features) and new.layout == test.layout:
            new_share = float(group.rule.contains(new.features).mean())
        found = Slice(
            inputs=test.table.index[rows],
            p=group.p,
            layers=group.layers,
            description=description.text,
            is_described=bool(description.traits),
            confirmed_on=counts.members,
            rule=group.rule,
            error_rate=counts.rate,
            interval=interval,
            rest_error_rate=counts.rest_rate,
            failure_share=counts.target_share,
            expected_error_rate=expected,
            is_blind_spot=is_blind_spot,
            only=_ONLY.get(description.only),
            new_share=new_share,
            _description=description,
        )
        errors = group.errors
        if errors is None:
            return found
        assert errors.mean is not None and errors.interval is not None and errors.rest_mean is not None
        return replace(
            found,
            error_rate=errors.mean,
            interval=errors.interval,
            rest_error_rate=errors.rest_mean,
            failure_share=errors.share or 0.0,
        )

    def _name_topics(self, group: Group, pool: Pool) -> str | None:
        """Describe a gap among prompts by its topics. Return None for other inputs, and if no texts were kept."""
        if self._run.task != "generation":
            return None
        input_set = self._data.input_sets[pool]
        members = np.random.default_rng(0).permutation(group.members)[:MAX_PROMPTS]
        words = self._attributes(pool).take(input_set.feature_rows[members]).words()
        suite_words = self._attributes("test").words()
        return describe_topics(input_set.features[members], words, suite_words) if words and suite_words else None

    def _describe_gap(self, group: Group, pool: Pool) -> Gap:
        input_set = self._data.input_sets[pool]
        rows = input_set.feature_rows[group.members]
        description = describe_group(self._attributes(pool).take(rows), self._attributes("test"))
        topics = self._name_topics(group, pool)
        if topics is not None:
            description = Description(topics)
        share = self._count_held_out_members(group, pool)
        return Gap(
            inputs=input_set.table.index[rows],
            p=group.p,
            layers=group.layers,
            description=description.text,
            is_described=bool(description.traits or topics),
            confirmed_on=group.counts.members,
            rule=group.rule,
            source=pool,
            share=share.value or 0.0,
            interval=share.interval,
            test_share=self._count_held_out_members(group, "test").value or 0.0,
            _description=description,
        )

    def _count_held_out_members(self, group: Group, source: str) -> Proportion:
        """Count a gap's members among the distinct held-out inputs of one data set.

        The search counts an input that is in both data sets for only one of them, which would distort their shares.
        """
        hashes = self._hashes(source)
        split = split_inputs(hashes, np.zeros(len(hashes), dtype=bool), self._data.seed)
        is_member = group.rule.contains(self._data.input_sets[source].features)
        return Proportion.of(is_member[split.rows[split.is_held_out]])


def _is_fragment(part: Slice, other: Slice) -> bool:
    """Return whether a slice only repeats some of a larger blind spot that has a description.

    The search can rank such a part first, because it may be tested on more inputs than the whole is.
    """
    if other.size <= part.size or not (other.is_blind_spot and other.is_described and other.only is None):
        return False
    is_inside = np.isin(part.inputs, other.inputs).mean() >= _FRAGMENT_SHARE
    return bool(is_inside and part.interval[0] < _FRAGMENT_RATIO * other.error_rate)
