"""Words the findings as plain sentences with examples and next steps, and chooses the few that a report leads with."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto

import numpy as np

from nncov.diagnosis.class_metrics import MIN_CLASS_SIZE
from nncov.diagnosis.confidence import TYPICAL_ERROR
from nncov.diagnosis.examples import EXAMPLES, GroupT, choose_examples, illustrate_group
from nncov.diagnosis.findings import DATA_NOUNS, ConfirmedGroup, Gap, Headline, Slice
from nncov.diagnosis.results import Diagnosis
from nncov.diagnosis.traits import Trait
from nncov.errors import command, format_count, format_list, option

MAX_HEADLINES = 5
MAX_OF_ONE_KIND = 2
# Leaks, duplicates and slices change the accuracy noticeably from this share of the inputs on.
NOTICEABLE_SHARE = 0.02


class _Rank(IntEnum):
    """These are the kinds of finding, the most important first."""

    MANY_LEAKS = auto()  # They make every other figure wrong.
    BLIND_SPOT = auto()
    GAP_IN_NEW_DATA = auto()
    USER_GROUP = auto()
    SLICE = auto()
    SHIFT = auto()
    GAP_IN_TRAINING_DATA = auto()
    UNTESTED_CLASSES = auto()
    MANY_DUPLICATES = auto()
    UNSURPRISING_SLICE = auto()
    FEW_LEAKS = auto()
    SUSPECT_LABELS = auto()
    SMALL_CLASSES = auto()
    FEW_DUPLICATES = auto()


_Ranked = Iterator[tuple[_Rank, Headline]]


def add_headlines(diagnosis: Diagnosis) -> Diagnosis:
    """Return a diagnosis with its examples and headlines, made from the thumbnails and causes that its run holds."""
    diagnosis = replace(
        diagnosis,
        slices=tuple(illustrate_group(diagnosis, group) for group in diagnosis.slices),
        gaps=tuple(illustrate_group(diagnosis, group) for group in diagnosis.gaps),
    )
    writers = (_leaks, _slices, _gaps, _user_groups, _shift, _classes, _duplicates, _suspect_labels)
    candidates = [candidate for write in writers for candidate in write(diagnosis)]
    headlines = []
    kinds: Counter[str] = Counter()
    for _, headline in sorted(candidates, key=lambda candidate: candidate[0]):
        kinds[headline.kind] += 1
        if kinds[headline.kind] <= MAX_OF_ONE_KIND:
            headlines.append(headline)
    return replace(diagnosis, headlines=tuple(headlines[:MAX_HEADLINES]))


def _slices(diagnosis: Diagnosis) -> _Ranked:
    for position, group in _skip_repeats(diagnosis.slices):
        members = f"this group of {group.size:,}"
        sentence = _compare_errors(diagnosis, _name_group(group), members, group.error_rate, group.rest_error_rate)
        sentence += f" {_describe(group)}"
        if group.only == "class":
            sentence += " The group is little more than a class."
        rank = _Rank.UNSURPRISING_SLICE if group.only else _Rank.SLICE
        if group.is_blind_spot and group.expected_error_rate is not None:
            rank = _Rank.BLIND_SPOT
            sentence += f" Going by its confidence, the model would be wrong on {_percent(group.expected_error_rate)}."
        if group.new_share is not None and group.new_share >= NOTICEABLE_SHARE:
            sentence += f" The group makes up {_percent(group.new_share)} of the new data."
        yield (
            rank,
            Headline("slice", sentence, _advise_on_slice(group), group.examples, group.counterexamples, position),
        )


def _compare_errors(diagnosis: Diagnosis, kind: str, members: str, error: float, rest_error: float) -> str:
    """Say that the model does worse on a kind of input, and give the figures of its members and of the rest."""
    if diagnosis._error_name is None:
        return (
            f"The model fails more often on {kind}. "
            f"It is wrong on {_percent(error)} of {members}, against {_percent(rest_error)} of the rest."
        )
    return (
        f"The model's errors are larger on {kind}. The {diagnosis._error_name} is {diagnosis._format_error(error)} on "
        f"{members}, against {diagnosis._format_error(rest_error)} on the rest."
    )


def _advise_on_slice(group: Slice) -> str:
    if group.cause and group.cause.reproduces:
        return f"Train with {group.cause.change} as an augmentation, or on more inputs like these."
    if group.only == "low confidence":
        return "The model knows that it is unsure here, so a threshold on its confidence can hold these inputs back."
    if group.only == "class":
        return "See which classes these are confused with, check their labels, and train on more of them."
    if group.is_described:
        return "Check that the examples are labelled correctly, and train on more inputs like these."
    return "Look at what the examples share, check their labels, and train on more inputs like these."


def _gaps(diagnosis: Diagnosis) -> _Ranked:
    for position, gap in _skip_repeats(diagnosis.gaps):
        problem = "lacks" if gap.test_share < gap.share / 10 else "is short of"
        in_suite = f"only {_percent(gap.test_share)} of" if gap.test_share else "next to none of"
        sentence = (
            f"The test set {problem} {_name_group(gap)}. This group makes up {_percent(gap.share)} of "
            f"{DATA_NOUNS[gap.source]}, and {in_suite} the test set. {_describe(gap)}"
        )
        rank = _Rank.GAP_IN_NEW_DATA if gap.source == "new" else _Rank.GAP_IN_TRAINING_DATA
        yield rank, Headline("gap", sentence, _advise_on_gap(gap), gap.examples, gap.counterexamples, position)


def _advise_on_gap(gap: Gap) -> str:
    if gap.source == "new":
        advice = f"Label some of these {gap.size:,} new inputs and add them to the test set."
        advice += f" To choose which, give this run to {command('rank')} with {option('by', 'gaps')}."
    else:
        advice = "Add inputs of this kind to the test set, from data that the model was not trained on."
    if gap.cause and gap.cause.reproduces:
        advice += f" Or let {option('tests_out')} make labelled ones, by {gap.cause.change}."
    return advice


def _list_traits(group: ConfirmedGroup) -> tuple[Trait, ...]:
    return group._description.traits if group._description else ()


def _skip_repeats(groups: Sequence[GroupT]) -> Iterator[tuple[int, GroupT]]:
    """Yield groups with their positions, leaving out those whose main trait is that of an earlier one."""
    seen = set()
    for position, group in enumerate(groups):
        traits = _list_traits(group)
        key = _word_trait(traits[0]) if traits else position
        if key not in seen:
            seen.add(key)
            yield position, group


def _name_group(group: ConfirmedGroup) -> str:
    """Name the members of a group, as in "inputs that are darker"."""
    traits = _list_traits(group)
    if not traits:
        return "prompts on some topics" if group.is_described else "one kind of input"
    return "inputs " + " and ".join(map(_word_trait, traits))


def _word_trait(trait: Trait) -> str:
    """Write a trait without its figures, as words that can follow "inputs"."""
    phrase = trait.text.rpartition(" (")[0]
    if trait.source in ("metadata", "table"):
        condition = phrase.removeprefix(trait.name).removeprefix(" is")
        return f"whose {trait.name} is{condition}"
    if trait.source == "confidence":
        return "that the model is sure of" if trait.direction > 0 else "that the model is unsure of"
    if phrase.startswith("with"):
        return phrase
    return f"that are {phrase}"


def _describe(group: ConfirmedGroup) -> str:
    traits = _list_traits(group)
    if not traits:
        return f"They are {group.description}." if group.is_described else "The group has no simple description."
    return f"What sets the group apart: {' and '.join(trait.text for trait in traits)}."


def _user_groups(diagnosis: Diagnosis) -> _Ranked:
    for position, group in enumerate(diagnosis.groups):
        if not group.is_worse or group.error_rate is None or group.rest_error_rate is None:
            continue
        # A slice that holds much the same inputs says it already, and with the layers that show it.
        if any(_overlap(group.inputs, failure_slice.inputs) > 0.5 for failure_slice in diagnosis.slices):
            continue
        kind = f"inputs whose {group.column} is {group.value}"
        sentence = _compare_errors(diagnosis, kind, f"these {group.size:,}", group.error_rate, group.rest_error_rate)
        examples = choose_examples(diagnosis, group.inputs, failures_first=True)
        others = choose_examples(diagnosis, np.setdiff1d(diagnosis.table.index, group.inputs))
        advice = "Check this group's labels, and how well the training data represents it."
        yield _Rank.USER_GROUP, Headline("group", sentence, advice, examples, others, position)


def _shift(diagnosis: Diagnosis) -> _Ranked:
    new = diagnosis.new
    if new is None or not new.differs or diagnosis.data.new is None:
        return
    measure = "accuracy" if diagnosis._task_record is None else diagnosis.metric_kinds[0].name
    sentence = f"The new data differs from the test set, so the measured {measure} may not hold for it."
    if new.estimated_accuracy is not None:
        sentence += (
            f" The model's confidence suggests an accuracy of about {_percent(new.estimated_accuracy)}, "
            f"a guess that is typically {100 * TYPICAL_ERROR:.0f} points off."
        )
    examples = choose_examples(diagnosis, diagnosis.data.new.table.index, "new")
    advice = f"Label a random sample of a few hundred new inputs, and measure the {measure} on it."
    yield _Rank.SHIFT, Headline("shift", sentence, advice, examples, choose_examples(diagnosis, diagnosis.table.index))


def _leaks(diagnosis: Diagnosis) -> _Ranked:
    if not diagnosis.leaks:
        return
    count = len({leak.test for leak in diagnosis.leaks})
    exact = len({leak.test for leak in diagnosis.leaks if leak.exact})
    share = count / diagnosis.inputs
    inputs = format_count(count, "test input is", "test inputs are")
    sentence = f"{inputs} also in the training data. That is {_percent(share)} of the test set."
    if exact < count:
        sentence += f" Of these, {format_count(count - exact, 'has', 'have')} small changes."
    advice = "Remove them from the test set, or from the training data and train again."
    if count == diagnosis.inputs:
        sentence += " The accuracy therefore says nothing about unseen data."
        advice = "Test on data that the model was not trained on."
    elif diagnosis.accuracy is not None and diagnosis.accuracy_without_leaks is not None:
        sentence += (
            f" Without them the accuracy is {diagnosis.accuracy_without_leaks:.1%}, with them {diagnosis.accuracy:.1%}."
        )
    shown = diagnosis.leaks[:EXAMPLES]
    examples = tuple(diagnosis.example(leak.test) for leak in shown)
    originals = tuple(diagnosis.example(leak.train, "train") for leak in shown)
    rank = _Rank.MANY_LEAKS if share >= NOTICEABLE_SHARE else _Rank.FEW_LEAKS
    yield rank, Headline("leaks", sentence, advice, examples, originals)


def _duplicates(diagnosis: Diagnosis) -> _Ranked:
    properties = diagnosis.data.test.properties
    # Two people can well have the same row in a table.
    if not diagnosis.duplicates or (properties is not None and properties.kind == "table"):
        return
    surplus = sum(len(copies.inputs) - 1 for copies in diagnosis.duplicates)
    conflicts = sum(copies.labels_conflict for copies in diagnosis.duplicates)
    sentence = (
        f"The test set has {format_count(surplus, 'copy or near-copy', 'copies or near-copies')} of its own inputs."
    )
    advice = "Keep one of each, so that no input counts twice."
    if conflicts:
        sentence += f" For {format_count(conflicts, 'input')}, the copies have different labels."
        advice = "Settle the labels that conflict, and keep one of each."
    shown = diagnosis.duplicates[:EXAMPLES]
    examples = tuple(diagnosis.example(copies.inputs[0]) for copies in shown)
    second_copies = tuple(diagnosis.example(copies.inputs[1]) for copies in shown)
    rank = _Rank.MANY_DUPLICATES if surplus >= NOTICEABLE_SHARE * diagnosis.inputs else _Rank.FEW_DUPLICATES
    yield rank, Headline("duplicates", sentence, advice, examples, second_copies)


def _suspect_labels(diagnosis: Diagnosis) -> _Ranked:
    suspects = np.array([suspect.index for suspect in diagnosis.suspect_labels], dtype=int)
    is_in_slice = np.zeros(len(suspects), dtype=bool)
    for failure_slice in diagnosis.slices:
        is_in_slice |= np.isin(suspects, failure_slice.inputs)
    if is_in_slice.all():
        return
    sentence = (
        f"Some labels may be wrong. The model is sure of another class for {format_count(len(suspects), 'test input')}."
    )
    advice = "Review them from the top of the list, and stop once the labels turn out to be right."
    if is_in_slice.any():
        inputs = format_count(int(is_in_slice.sum()), "of them lies", "of them lie")
        sentence += f" But {inputs} in a weak spot, where the model is more likely to be at fault."
        advice = "Review those outside the weak spots first, starting with the examples."
    examples = tuple(diagnosis.example(index) for index in suspects[~is_in_slice][:EXAMPLES].tolist())
    yield _Rank.SUSPECT_LABELS, Headline("suspect_labels", sentence, advice, examples)


def _classes(diagnosis: Diagnosis) -> _Ranked:
    untested = [figures.name for figures in diagnosis.class_figures if not figures.labelled]
    small = [figures.name for figures in diagnosis.class_figures if figures.labelled and figures.too_small]
    if untested and not _are_shown_by_gaps(diagnosis):
        sentence = f"The test set has no inputs of {_name_classes(untested)}."
        yield _Rank.UNTESTED_CLASSES, Headline("classes", sentence, "Add labelled test inputs for what is missing.")
    if small:
        sentence = f"The test set has too few inputs to judge {_name_classes(small)}."
        advice = f"Add labelled test inputs, so that every class has at least {MIN_CLASS_SIZE}."
        yield _Rank.SMALL_CLASSES, Headline("classes", sentence, advice)


def _name_classes(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"the class {names[0]}"
    return f"{len(names):,} classes: {format_list(names)}"


def _are_shown_by_gaps(diagnosis: Diagnosis) -> bool:
    """Return whether each untested class makes up most of a leading gap, whose headline then says it with examples."""
    untested = {figures.index for figures in diagnosis.class_figures if not figures.labelled}
    for gap in diagnosis.gaps[:MAX_OF_ONE_KIND]:
        table = diagnosis.data.input_sets[gap.source].table
        labels = Counter(table.label[np.searchsorted(table.index, gap.inputs)].tolist())
        untested -= {label for label, count in labels.items() if count > gap.size / 2}
    return not untested


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    return len(np.intersect1d(first, second)) / len(np.union1d(first, second))


def _percent(share: float) -> str:
    """Write a share as a whole percentage, with more digits only where that would round to 0 or 100."""
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return f"{share:.1%}" if 0.001 <= share <= 0.999 else f"{share:.3%}"
