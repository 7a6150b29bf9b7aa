"""Puts a diagnosis into words, and builds the summary of it that terminals, Markdown and JUnit show.

The reader may never have heard of coverage, so the verdict and the findings use none of its terms.
"""

from collections.abc import Sequence

from nncov.diagnosis.findings import ClassFigures, Gap, Headline, Interval, NewData, Slice, UserGroup
from nncov.diagnosis.results import Diagnosis
from nncov.errors import format_count, format_list
from nncov.reports.summaries import MAX_ROWS, gate_section, run_title
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.reports.task_sections import metric_sections
from nncov.reports.text import describe_metrics, format_measurement, format_percent, order_criteria
from nncov.runs.gates import Gate

DATA_NAMES = {"test": "test set", "train": "training data", "new": "new data"}
MAX_WEAK_CLASSES = 3
LIMITS_HEADING = "Not found, or not checked"

_HEADLINE_TITLES = {
    "slice": "Weak spot",
    "gap": "Missing from the test set",
    "group": "Weak spot among your groups",
    "leaks": "Test inputs seen in training",
    "duplicates": "Repeated test inputs",
    "suspect_labels": "Labels to review",
    "shift": "The new data is different",
    "classes": "Classes with too few tests",
}


def diagnosis_summary(diagnosis: Diagnosis, gates: Sequence[Gate] = ()) -> Summary:
    """Summarise a diagnosis: the accuracy, the findings with their next steps, and then the details in brief."""
    # The warnings follow every summary, so those among the limits would be said twice.
    limits = [sentence for sentence in diagnosis.limits if sentence not in diagnosis.warnings]
    sections = [
        *_headline_sections(diagnosis),
        _slice_section(diagnosis),
        _gap_section(diagnosis.gaps),
        _user_group_section(diagnosis),
        Section("Test-set health", describe_health(diagnosis)),
        Section("New data", describe_new_data(diagnosis.new) if diagnosis.new else ()),
        Section("Classes", describe_weak_classes(diagnosis)),
        *metric_sections(diagnosis, MAX_ROWS),
        Section(LIMITS_HEADING, limits if diagnosis.headlines else ()),
        assumption_section(diagnosis.assumptions),
        _criteria_section(diagnosis),
        gate_section(gates),
    ]
    verdict = " ".join(describe_accuracy(diagnosis))
    return Summary(run_title(diagnosis), verdict, sections, diagnosis.warnings)


def format_rate(rate: float | None) -> str:
    """Write a rate in whole percent, or with one decimal near 0 and 100%, where a point matters more."""
    if rate is None:
        return "unknown"
    if 0 < rate < 0.01 or 0.99 < rate < 1:
        return format_percent(rate)
    return format_percent(rate, 0)


def format_error(diagnosis: Diagnosis, error: float | None) -> str:
    """Write a group's share of failures, or its mean error if the task compares errors."""
    return diagnosis._format_error(error) if diagnosis._error_name and error is not None else format_rate(error)


def format_interval(interval: Interval | None, diagnosis: Diagnosis | None = None) -> str:
    """Write the interval of a rate, or with a diagnosis that of a group's error. Without one, write nothing."""
    if interval is None:
        return ""
    return " to ".join(format_error(diagnosis, end) if diagnosis else format_rate(end) for end in interval)


def describe_accuracy(diagnosis: Diagnosis) -> tuple[str, str]:
    """Return the figure that a report leads with, and the words that follow it."""
    if diagnosis.accuracy is None:
        inputs = format_count(diagnosis.inputs, "test input")
        metrics = describe_metrics(diagnosis, digits=1)
        labelled = int(diagnosis.table.labelled.sum())
        if metrics and labelled < diagnosis.inputs:
            inputs = f"{format_count(labelled, 'test input')} with labels, of {diagnosis.inputs:,}"
        if metrics:
            return ", ".join(metrics), f"on {inputs}."
        return "Accuracy unknown", f"on {inputs}, as there are no labels to judge the model by."
    labelled = int((diagnosis.table.label >= 0).sum())
    basis = f"on {format_count(labelled, 'test input')}"
    if labelled < diagnosis.inputs:
        basis += f" with labels, of {diagnosis.inputs:,}"
    if diagnosis.accuracy_interval:
        low, high = diagnosis.accuracy_interval
        basis += f" (95% interval: {format_percent(low)} to {format_percent(high)})"
    return f"Accuracy {format_percent(diagnosis.accuracy)}", f"{basis}."


def describe_no_findings(diagnosis: Diagnosis) -> str:
    """Head a report without findings. It must not reassure a reader whose model could not be judged."""
    if "slices" in diagnosis.searched:
        return "No problem was found"
    return "Nothing was found, but weak spots could not be looked for"


def name_headline(diagnosis: Diagnosis, headline: Headline) -> str:
    """Say in a few words what kind of finding a headline is."""
    group = find_group(diagnosis, headline)
    if isinstance(group, Slice) and group.is_blind_spot:
        return "Blind spot: the model is wrong, and sure of itself"
    return _HEADLINE_TITLES[headline.kind]


def find_group(diagnosis: Diagnosis, headline: Headline) -> Slice | Gap | UserGroup | None:
    """Return the slice, the gap or the user's group that a headline is about."""
    if headline.position is None:
        return None
    lists: dict[str, Sequence[Slice | Gap | UserGroup]] = {
        "slice": diagnosis.slices,
        "gap": diagnosis.gaps,
        "group": diagnosis.groups,
    }
    return lists[headline.kind][headline.position]


def describe_health(diagnosis: Diagnosis) -> list[str]:
    """Return a sentence for each problem of the test set."""
    sentences = [
        describe_leaks(diagnosis),
        describe_duplicates(diagnosis),
        describe_suspect_labels(diagnosis),
        *describe_thin_classes(diagnosis),
    ]
    return [sentence for sentence in sentences if sentence]


def describe_leaks(diagnosis: Diagnosis) -> str:
    """Count the test inputs that are in the training data, and give the accuracy without them."""
    if not diagnosis.leaks:
        return ""
    near = sum(not leak.exact for leak in diagnosis.leaks)
    inputs = format_count(len(diagnosis.leaks), "test input is", "test inputs are")
    sentence = f"{inputs} also in the training data"
    sentence += f" ({near:,} with small changes)." if near else "."
    if diagnosis.accuracy_without_leaks is not None:
        sentence += f" Accuracy on the others is {format_percent(diagnosis.accuracy_without_leaks)}."
    return sentence


def describe_duplicates(diagnosis: Diagnosis) -> str:
    """Count the test inputs that repeat another, and the sets of them whose labels disagree."""
    if not diagnosis.duplicates:
        return ""
    repeats = sum(len(copies.inputs) - 1 for copies in diagnosis.duplicates)
    sentence = f"{format_count(repeats, 'test input repeats', 'test inputs repeat')} another, exactly or nearly."
    conflicts = sum(copies.labels_conflict for copies in diagnosis.duplicates)
    if conflicts:
        sentence += f" In {format_count(conflicts, 'set')} of copies, the labels disagree."
    return sentence


def describe_suspect_labels(diagnosis: Diagnosis) -> str:
    """Count the labels that may be wrong."""
    if not diagnosis.suspect_labels:
        return ""
    labels = format_count(len(diagnosis.suspect_labels), "label")
    return f"{labels} may be wrong: the model is confident of another class. Either can be at fault."


def describe_thin_classes(diagnosis: Diagnosis) -> list[str]:
    """Name the classes that have no test inputs, and those that have too few to be judged."""
    untested = [figures.name for figures in diagnosis.class_figures if not figures.labelled]
    too_small = [figures.name for figures in diagnosis.class_figures if figures.labelled and figures.too_small]
    sentences = []
    for names, problem in [(untested, "no test inputs"), (too_small, "too few test inputs to be judged")]:
        if len(names) == 1:
            sentences.append(f"The class {names[0]} has {problem}.")
        elif names:
            sentences.append(f"{len(names):,} classes have {problem}: {format_list(names)}.")
    return sentences


def describe_shift(new: NewData) -> str:
    """Say whether the new data differs from the test set."""
    inputs = format_count(new.inputs, "input")
    if new.differs is None:
        return f"There are too few inputs to tell whether the new data ({inputs}) differs from the test set."
    if new.differs:
        return f"The new data ({inputs}) differs from the test set."
    return f"No difference was found between the new data ({inputs}) and the test set."


def describe_new_data(new: NewData) -> list[str]:
    """Say whether the new data differs, and give the estimate of its accuracy, which states its own error."""
    if new.estimated_accuracy is None:
        return [describe_shift(new)]
    return [describe_shift(new), new.estimate_caveat]


def sort_classes(diagnosis: Diagnosis) -> list[ClassFigures]:
    """Order the classes by their recall, lowest first. Those that cannot be judged come last."""
    return sorted(
        diagnosis.class_figures, key=lambda figures: (not figures.labelled, figures.too_small, figures.recall or 0)
    )


def describe_weak_classes(diagnosis: Diagnosis) -> list[str]:
    """Name the classes of lowest accuracy, among those with enough test inputs and any errors."""
    judged = [figures for figures in sort_classes(diagnosis) if figures.labelled and not figures.too_small]
    weakest = [
        f"{figures.name} ({format_rate(figures.recall)})"
        for figures in judged[:MAX_WEAK_CLASSES]
        if figures.recall != 1
    ]
    if not weakest:
        return []
    return [f"Accuracy is lowest on the {'class' if len(weakest) == 1 else 'classes'} {', '.join(weakest)}."]


def _headline_sections(diagnosis: Diagnosis) -> list[Section]:
    """Make a section for each finding. Without any, say what could have been found."""
    if not diagnosis.headlines:
        return [
            Section(describe_no_findings(diagnosis), diagnosis.limits or ["That does not prove that there is none."])
        ]
    sections = []
    for number, headline in enumerate(diagnosis.headlines, 1):
        lines = [headline.sentence]
        group = find_group(diagnosis, headline)
        if isinstance(group, Slice | Gap) and group.cause:
            lines.append(f"Experiment: {group.cause.sentence}")
        lines.append(f"Next step: {headline.next_step}")
        sections.append(Section(f"{number}. {name_headline(diagnosis, headline)}", lines))
    return sections


def _slice_section(diagnosis: Diagnosis) -> Section:
    slices = diagnosis.slices
    rows = [
        (group.description, *_error_cells(diagnosis, group), format_rate(group.failure_share))
        for group in slices[:MAX_ROWS]
    ]
    titles = ["group", "inputs", diagnosis._error_name or "errors", "95% interval", "elsewhere", "of all errors"]
    return Section("Where the model fails (slices)", _note_omitted(slices), titles, rows, range(1, 6))


def _gap_section(gaps: Sequence[Gap]) -> Section:
    rows = [
        (gap.description, DATA_NAMES[gap.source], format_rate(gap.share), format_rate(gap.test_share))
        for gap in gaps[:MAX_ROWS]
    ]
    titles = ["group", "found in", "share there", "share of test set"]
    return Section("What the test set lacks (gaps)", _note_omitted(gaps), titles, rows, [2, 3])


def _user_group_section(diagnosis: Diagnosis) -> Section:
    groups = diagnosis.groups
    rows = [
        (f"{group.column} = {group.value}", *_error_cells(diagnosis, group), "worse" if group.is_worse else "")
        for group in groups[:MAX_ROWS]
    ]
    titles = ["group", "inputs", diagnosis._error_name or "errors", "95% interval", "elsewhere", "verdict"]
    return Section("Your groups", _note_omitted(groups), titles, rows, range(1, 5))


def _error_cells(diagnosis: Diagnosis, group: Slice | UserGroup) -> list[str]:
    return [
        f"{group.size:,}",
        format_error(diagnosis, group.error_rate),
        format_interval(group.interval, diagnosis),
        format_error(diagnosis, group.rest_error_rate),
    ]


def _note_omitted(groups: Sequence[object]) -> list[str]:
    if len(groups) <= MAX_ROWS:
        return []
    return [f"The first {MAX_ROWS} of {len(groups):,}:"]


def _criteria_section(diagnosis: Diagnosis) -> Section:
    """Put the criteria on one line, so that the findings stay on the screen."""
    values = [f"{result.label} {format_measurement(result.value, result.kind)}" for result in order_criteria(diagnosis)]
    if not values:
        return Section()
    neurons = f"{format_count(diagnosis.neurons, 'neuron')} in {format_count(len(diagnosis.layers), 'layer')}"
    return Section("Coverage criteria", [f"Over {neurons}: {', '.join(values)}."])
