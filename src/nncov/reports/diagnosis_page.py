"""Renders the page of a diagnosis, which leads with the accuracy and the findings, and ends with the criteria."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nncov.diagnosis.examples import COPIES_SHOWN, DRAWN_EXAMPLES
from nncov.diagnosis.findings import ConfirmedGroup, DataName, Example, Gap, Headline, Interval, Slice, UserGroup
from nncov.diagnosis.results import Diagnosis
from nncov.reports import diagnosis_summary, galleries
from nncov.reports.diagnosis_summary import DATA_NAMES, find_group, name_headline
from nncov.reports.diagnosis_tables import CsvPacker, build_confusion_matrix, build_example_table
from nncov.reports.pages import MAX_TABLE_ROWS, coverage_values, render_page
from nncov.reports.summaries import run_title
from nncov.reports.task_sections import DrawingCard, drawing_cards
from nncov.runs.gates import Gate
from nncov.runs.run_warnings import criterion_warnings

# These keep a page small, whatever the model and the data.
MAX_GROUP_CARDS = 12
MAX_USER_GROUPS = 100
MAX_HEALTH_EXAMPLES = 10

_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")

# For each kind of finding: the section with its details, and the captions of its examples and of those beside them.
_HEADLINE_LAYOUTS = {
    "slice": ("slices", "From this group, errors first", "Typical of the other test inputs"),
    "group": ("groups", "From this group, errors first", "Typical of the other test inputs"),
    "gap": ("gaps", "Typical of what is missing", "Typical of the test set"),
    "leaks": ("health", "In the test set", "The same in the training data"),
    "duplicates": ("health", "In the test set", "Their copies"),
    "suspect_labels": ("health", "The most doubtful labels", ""),
    "shift": ("new", "From the new data", "From the test set"),
    "classes": ("classes", "Examples", ""),
}

CaptionedPair = tuple[str, list[Example]]


@dataclass(frozen=True)
class RateBar:
    """This is one of two bars, which set a finding's rate beside that of its control."""

    label: str
    rate: float
    interval: Interval | None = None
    is_error: bool = False
    """Whether the rate is a group's error, which some tasks give in other units than percent."""


@dataclass(frozen=True)
class HeadlineCard:
    """This is a headline with everything that the page shows around it."""

    headline: Headline
    title: str
    claim: str
    """The first sentence of the headline, which is its heading."""
    explanation: str
    """The rest of the headline."""
    bars: Sequence[RateBar]
    cause: str
    """The outcome of the test for a cause, if one was made."""
    section: str
    """The identifier of the section that has the details."""
    captions: Sequence[str]
    csv_name: str


def diagnosis_page(diagnosis: Diagnosis, gates: Sequence[Gate]) -> str:
    """Render the report of `check`."""
    # Warnings about a criterion would puzzle a reader of the first screen, so they go with the criteria.
    warnings_of_criteria = list(criterion_warnings(diagnosis.criteria))
    shown_elsewhere = {*warnings_of_criteria, *diagnosis.limits}
    failed_rows = np.flatnonzero(diagnosis.table.failed)
    return render_page(
        "check.html",
        title=run_title(diagnosis),
        gates=gates,
        words=diagnosis_summary,
        warnings=[warning for warning in diagnosis.warnings if warning not in shown_elsewhere],
        warnings_of_criteria=warnings_of_criteria,
        findings=[_make_finding_card(diagnosis, headline) for headline in diagnosis.headlines],
        finding_numbers={
            (headline.kind, headline.position): number for number, headline in enumerate(diagnosis.headlines, 1)
        },
        compare_rates=compare_rates,
        build_example_table=build_example_table,
        draw_examples=_draw_examples,
        layouts=_HEADLINE_LAYOUTS,
        leak_pairs=_pair_leaks(diagnosis),
        duplicate_pairs=_pair_duplicates(diagnosis),
        suspects=[
            replace(
                diagnosis.example(suspect.index),
                predicted=suspect.proposed,
                predicted_text=diagnosis.class_name(suspect.proposed),
                failed=True,
            )
            for suspect in diagnosis.suspect_labels[:MAX_HEALTH_EXAMPLES]
        ],
        class_figures=diagnosis_summary.sort_classes(diagnosis)[:MAX_TABLE_ROWS],
        matrix=build_confusion_matrix(diagnosis),
        failures=galleries.failure_cards(diagnosis, failed_rows),
        csv_files=_pack_input_lists(diagnosis).files,
        max_cards=MAX_GROUP_CARDS,
        max_user_groups=MAX_USER_GROUPS,
        **coverage_values(diagnosis),
    )


def compare_rates(diagnosis: Diagnosis, group: Slice | Gap | UserGroup | None) -> list[RateBar]:
    """Return the bars of a group and of its control, or none if there is no rate to compare."""
    if isinstance(group, Gap):
        return [
            RateBar(f"In the {DATA_NAMES[group.source]}", group.share, group.interval),
            RateBar("In the test set", group.test_share),
        ]
    if group is None or group.error_rate is None or group.rest_error_rate is None:
        return []
    name = diagnosis._error_name or "errors"
    name = name[:1].upper() + name[1:]
    return [
        RateBar(f"{name} in this group", group.error_rate, group.interval, is_error=True),
        RateBar("Elsewhere" if diagnosis._error_name else "Errors elsewhere", group.rest_error_rate, is_error=True),
    ]


def _make_finding_card(diagnosis: Diagnosis, headline: Headline) -> HeadlineCard:
    group = find_group(diagnosis, headline)
    section, *captions = _HEADLINE_LAYOUTS[headline.kind]
    csv_name = headline.kind.replace("_", "-")
    if headline.position is not None:
        csv_name += f"-{headline.position + 1}"
    claim, *explanation = _SENTENCE_BREAK.split(headline.sentence, maxsplit=1)
    return HeadlineCard(
        headline=headline,
        title=name_headline(diagnosis, headline),
        claim=claim,
        explanation="".join(explanation),
        bars=compare_rates(diagnosis, group),
        cause=group.cause.sentence if isinstance(group, ConfirmedGroup) and group.cause else "",
        section=section,
        captions=captions,
        csv_name=csv_name,
    )


def _draw_examples(diagnosis: Diagnosis, examples: Sequence[Example]) -> list[DrawingCard]:
    """Return the drawings that the run holds of a finding's first examples."""
    indices = [example.index for example in examples[:DRAWN_EXAMPLES] if example.source == "test"]
    return drawing_cards(diagnosis, np.searchsorted(diagnosis.table.index, indices))


def _pair_leaks(diagnosis: Diagnosis) -> list[CaptionedPair]:
    """Pair the first leaked test inputs with their copies in the training data."""
    pairs = []
    for leak in diagnosis.leaks[:MAX_HEALTH_EXAMPLES]:
        caption = "Exact copy" if leak.exact else "Near copy"
        pairs.append((caption, [diagnosis.example(leak.test), diagnosis.example(leak.train, "train")]))
    return pairs


def _pair_duplicates(diagnosis: Diagnosis) -> list[CaptionedPair]:
    """Choose two inputs from each of the first sets of duplicates, with different labels if the set has any."""
    pairs = []
    for copies in diagnosis.duplicates[:MAX_HEALTH_EXAMPLES]:
        first, *others = (diagnosis.example(index) for index in copies.inputs[:COPIES_SHOWN])
        second = next((other for other in others if other.label != first.label), others[0])
        caption = f"{len(copies.inputs):,} copies"
        if copies.labels_conflict:
            caption += ", whose labels disagree"
        pairs.append((caption, [first, second]))
    return pairs


def _pack_input_lists(diagnosis: Diagnosis) -> CsvPacker:
    """Pack every list of inputs that the page mentions, the most important first."""
    packer = CsvPacker()

    def add_inputs(name: str, inputs: np.ndarray, source: DataName = "test") -> None:
        packer.add(name, (diagnosis._input_row(index, source) for index in inputs.tolist()), len(inputs))

    for table in ("leaks", "duplicates", "suspect_labels"):
        rows = diagnosis.input_rows(table)
        packer.add(table.replace("_", "-"), rows, len(rows))
    for number, failure_slice in enumerate(diagnosis.slices, 1):
        add_inputs(f"slice-{number}", failure_slice.inputs)
    for number, gap in enumerate(diagnosis.gaps, 1):
        add_inputs(f"gap-{number}", gap.inputs, gap.source)
    add_inputs("errors", diagnosis.table.index[diagnosis.table.failed])
    for number, group in enumerate(diagnosis.groups[:MAX_USER_GROUPS], 1):
        add_inputs(f"group-{number}", group.inputs)
    return packer
