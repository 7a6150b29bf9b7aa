"""Builds the summary, the status line and the HTML page of a fuzzing campaign, and the summary of a replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nncov.data.records import Records
from nncov.data.waveforms import encode_mp3
from nncov.errors import format_count, format_list
from nncov.findings.folder import MAX_SHOWN, shown_rows
from nncov.fuzzing.cause_results import CampaignCause, CauseExample
from nncov.fuzzing.results import Campaign, Finding
from nncov.reports import cause_text, galleries
from nncov.reports.charts import Line, LineChart, format_percent_tick, format_tick
from nncov.reports.figures import render_panels
from nncov.reports.galleries import TextSpan, mark_changes, to_data_uri, to_unit_image
from nncov.reports.pages import render_page
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.reports.text import format_measurement, format_percent, format_settings
from nncov.tasks.drawings import Drawing

if TYPE_CHECKING:
    from nncov.findings.results import Replay

MAX_CLASSES = 200
MAX_EXAMPLES = 3
MAX_EXAMPLE_TEXT = 60
_DRAWN_IMAGE_SIDE = 300
_EXAMPLE_IMAGE_SIDE = 520
_CAUSES_HEADING = "Causes"
_STOP_REASONS = {
    "exhausted": "Tried every combination of categories",
    "budget": "The budget was spent",
    "time": "The time was up",
}
_CLASSLESS_OUTCOMES = {
    "tolerance": "the output moved",
    "against": "the models differ",
    "label": "the prediction changed",
}


def campaign_summary(campaign: Campaign) -> Summary:
    """Summarise what a campaign found, beside its control if it has one."""
    settings = campaign.settings
    seeds = format_count(campaign.seeds, "seed")
    if campaign.seeds_set_aside:
        # The other tasks also set aside a seed that has nothing firm to keep, such as a sentence without an entity.
        has_one_class = settings.get("task", "classification") in ("classification", "other")
        reason = "failed unchanged" if has_one_class else "were set aside as wrong, unsure or empty"
        seeds += f"; {campaign.seeds_set_aside:,} more {reason}"
    return Summary(
        f"Fuzzing {settings['model']} on {format_list(settings['sources'], 2)}",
        f"{format_count(campaign.distinct_failures, 'distinct failure')} on {campaign.seeds_broken:,} of {seeds}",
        [
            Section(_CAUSES_HEADING, _describe_causes(campaign)),
            _count_section(campaign),
            Section("", _describe_campaign(campaign)),
            Section("", _describe_examples(campaign)),
            assumption_section(campaign.assumptions),
        ],
        campaign.warnings,
    )


def _describe_causes(campaign: Campaign) -> list[str]:
    """List the confirmed causes, each with its evidence and an example, and say what became of the other findings."""
    lines = []
    confirmed = [cause for cause in campaign.causes if cause.confirmed]
    for number, cause in enumerate(confirmed, 1):
        lines.append(f"{number}. {cause_text.as_sentence(cause.description)}")
        lines.append(f"   {cause_text.describe_evidence(cause)}")
        lines += [f"   {_describe_example(campaign, example)}" for example in cause.examples[:1]]
    remarks = [cause_text.describe_unconfirmed(campaign), cause_text.describe_near_boundary(campaign)]
    return lines + [remark for remark in remarks if remark]


def _describe_example(campaign: Campaign, example: CauseExample) -> str:
    finding = campaign.findings[example.row]
    steps = "; ".join(step["text"] for step in finding.steps)
    before, after = cause_text.describe_confidences(campaign, example)
    if finding.expected is not None and finding.oracle == "label":
        return f"Example: seed {finding.source} ({steps}): {before} → {after}."
    confidences = f" ({before} → {after})" if before and after else ""
    return f"Example: seed {finding.source} ({steps}): {_describe_outcome(campaign, finding)}{confidences}."


def _count_section(campaign: Campaign) -> Section:
    coverage = campaign.coverage
    kind = coverage["kind"]
    titles = ["", f"guide {campaign.settings['guide']}"]
    counts = [
        ("evaluations", campaign.evaluations, "evaluations"),
        ("distinct failures", campaign.distinct_failures, "distinct_failures"),
        ("seeds broken", campaign.seeds_broken, "seeds_broken"),
        ("failing mutants", campaign.failures, "failures"),
    ]
    rows = [[name, f"{count:,}"] for name, count, _ in counts]
    coverage_name = f"{coverage['label']}, from {format_measurement(coverage['before'], kind)}"
    coverage_row = [coverage_name, format_measurement(coverage["after"], kind)]
    if campaign.control:
        titles.append("control")
        for row, (_, _, key) in zip(rows, counts, strict=True):
            row.append(f"{campaign.control[key]:,}")
        coverage_row.append(format_measurement(campaign.control["coverage"], kind))
    return Section("The search", (), titles, [*rows, coverage_row], [1, 2])


def _describe_campaign(campaign: Campaign) -> list[str]:
    """Say why the campaign stopped, and how varied and how natural its findings are."""
    rate = "no evaluations"
    if campaign.seconds:
        rate = f"{_format_rate(campaign.evaluations / campaign.seconds)} evaluations a second"
    lines = [
        f"{_STOP_REASONS.get(campaign.stop_reason, 'Stopped early')}: {rate}, "
        f"{format_percent(campaign.failure_rate or 0)} of them failing; "
        f"{format_count(campaign.rejected, 'mutant')} rejected."
    ]
    if campaign.class_entropy is not None:
        reached = f"{len(campaign.wrong_classes):,} of {campaign.classes:,}"
        lines.append(f"Wrong classes: {reached}, with entropy {campaign.class_entropy:.2f} of 1.")
    naturalness = _describe_naturalness(campaign.naturalness)
    if naturalness:
        lines.append(naturalness)
    if not campaign.findings:
        lines.append("Finding nothing is no evidence of robustness: these mutators are few and mild.")
    return lines


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def _describe_examples(campaign: Campaign) -> list[str]:
    """Put a few random findings into words, if the task has any for them."""
    lines = []
    for row in sorted(shown_rows(len(campaign.findings))[:MAX_EXAMPLES]):
        finding = campaign.findings[row]
        if finding.expected_text and finding.predicted_text is not None:
            steps = "; ".join(step["text"] for step in finding.steps)
            before, after = (_shorten(text) for text in (finding.expected_text, finding.predicted_text))
            line = f"Finding {row} ({steps}): {_describe_outcome(campaign, finding)}."
            # A list of the objects or classes in an image adds little to the failure.
            is_told = finding.failure and campaign.settings["colour_axis"]
            lines.append(line if is_told else f'{line} "{before}" → "{after}"')
    return lines


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_EXAMPLE_TEXT else text[: MAX_EXAMPLE_TEXT - 1] + "…"


def _describe_naturalness(naturalness: Mapping[str, Any]) -> str:
    scores = []
    if naturalness["score"] is not None and naturalness["seed_score"] is not None:
        scores.append(f"Inception-style score {naturalness['score']:.3g} (seeds {naturalness['seed_score']:.3g})")
    if naturalness["frechet"] is not None:
        scores.append(f"Fréchet distance {naturalness['frechet']:.3g}")
    if naturalness["agreement"] is not None:
        scores.append(f"the seed's label for {format_percent(naturalness['agreement'])}")
    sentences = []
    if naturalness["ssim"] is not None:
        sentences.append(f"SSIM to the seed {naturalness['ssim']:.2f}.")
    if scores:
        sentences.append(f"By {naturalness['model']}: {', '.join(scores)}.")
    return " ".join(sentences)


def status_line(status: Mapping[str, Any]) -> str:
    """Give the speed, the coverage and the failures of a running campaign, for its progress bar."""
    rate = status["evaluations"] / max(status["seconds"], 1e-9)
    coverage = f"{status['criterion']} {format_measurement(status['coverage'], status['kind'])}"
    return f"{_format_rate(rate)}/s  {coverage}  {format_count(status['distinct_failures'], 'failure')}"


def replay_summary(replay: "Replay") -> Summary:
    """Say which stored findings still fail."""
    lines = []
    if replay.failing:
        lines.append(f"Rows of findings.npz: {format_list(replay.failing, 10)}.")
    if replay.originals_wrong:
        lines.append(f"This model also gets {replay.originals_wrong:,} of their originals wrong.")
    weights = "the weights that they were found on" if replay.same_weights else "other weights than they were found on"
    title = f"{replay.still_failing:,} of {format_count(replay.findings, 'finding')} still failing"
    return Summary(
        title, f"With {weights}", [Section("", lines), assumption_section(replay.assumptions)], replay.warnings
    )


@dataclass(frozen=True)
class FindingCard:
    """A finding as the page shows it: its seed beside itself, or text with the changes marked, and a drawing."""

    row: int
    finding: Finding
    outcome: str
    images: Sequence[str] = ()
    spans: Sequence[TextSpan] = ()
    is_text: bool = False
    sounds: Sequence[bytes] = ()
    drawing: Drawing | None = None
    expected_title: str = "expected"
    """What the page calls the first panel of the drawing."""


@dataclass(frozen=True)
class CauseCard:
    """A cause as the page shows it. Each example comes with the model's confidence before and after the change."""

    cause: CampaignCause
    examples: Sequence[tuple[FindingCard, tuple[str, str]]]


def campaign_page(campaign: Campaign) -> str:
    """Render the report of a campaign."""
    summary = campaign_summary(campaign)
    # The examples of causes have drawings too, and they are no random sample.
    examples = {example.row for cause in campaign.causes for example in cause.examples}
    drawn = [row for row in _drawings(campaign) if row not in examples]
    rows = list(dict.fromkeys([*drawn, *shown_rows(len(campaign.findings))]))[:MAX_SHOWN]
    rows.sort(key=lambda row: _severity(campaign.findings[row]))
    classes = sorted(campaign.by_class, key=lambda row: -row["from"] - row["to"])
    return render_page(
        "campaign.html",
        title=summary.title,
        summary=summary,
        sections=[section for section in summary.nonempty_sections if section.heading != _CAUSES_HEADING],
        campaign=campaign,
        causes=[_make_cause_card(campaign, cause) for cause in campaign.causes],
        words=cause_text,
        cards=[_make_card(campaign, row) for row in rows],
        panels=render_panels(_progress_charts(campaign)),
        mutators=sorted(campaign.by_mutator, key=lambda row: -row["findings"]),
        classes=classes[:MAX_CLASSES],
        classes_left_out=len(classes[MAX_CLASSES:]),
        settings=format_settings(campaign.settings),
    )


def _drawings(campaign: Campaign) -> Mapping[int, Mapping[str, Any]]:
    details = None if campaign.inputs is None else campaign.inputs.details
    return {} if details is None else details.drawings


def _severity(finding: Finding) -> float:
    """Measure how far a finding is from its seed: by SSIM for an image, and otherwise by the number of steps."""
    return -finding.ssim if finding.ssim else len(finding.steps)


def _make_cause_card(campaign: Campaign, cause: CampaignCause) -> CauseCard:
    examples = [
        (_make_card(campaign, example.row, _EXAMPLE_IMAGE_SIDE), cause_text.describe_confidences(campaign, example))
        for example in cause.examples
    ]
    return CauseCard(cause, examples)


def _make_card(campaign: Campaign, row: int, image_side: int = galleries.MAX_IMAGE_SIDE) -> FindingCard:
    finding = campaign.findings[row]
    card = FindingCard(row, finding, _describe_outcome(campaign, finding))
    if campaign.inputs is None:
        return card
    if row in _drawings(campaign):
        drawing = Drawing.from_json(_drawings(campaign)[row])
        if drawing.expected.image and not drawing.predicted.image:  # It is only the input, which the card shows anyway.
            drawing = replace(drawing, expected=replace(drawing.expected, image=None))
        card = replace(card, drawing=drawing, expected_title=_name_expectation(campaign, finding))
    settings = campaign.settings
    pair = (campaign.inputs.originals(row), campaign.inputs.x[row])
    if settings.get("sampling_rate"):
        played = pair[:1] if card.drawing is not None and card.drawing.sound else pair
        return replace(card, sounds=[encode_mp3(clip, settings["sampling_rate"]) for clip in played])
    if settings["colour_axis"]:
        side = image_side if card.drawing is None else _DRAWN_IMAGE_SIDE
        return replace(card, images=[to_data_uri(to_unit_image(x, settings), side) for x in pair])
    if settings.get("records"):
        records = Records.from_schema(settings["records"]).with_json_rows(x.item() for x in pair)
    else:
        columns = tuple(f"column {column}:" for column in range(len(pair[0])))
        records = Records(columns, [tuple(x.tolist()) for x in pair], False)
    return replace(card, spans=mark_changes(records, *records.rows), is_text=records.is_text)


def _name_expectation(campaign: Campaign, finding: Finding) -> str:
    """Say where the output that was expected of a finding comes from."""
    if finding.oracle == "against":
        return "the second model"
    is_label = finding.oracle == "label" and campaign.settings.get("targets")
    return "expected" if is_label else "predicted for the seed"


def _describe_outcome(campaign: Campaign, finding: Finding) -> str:
    """Say what went wrong on a finding."""
    if finding.oracle == "finite":
        return "gives NaN or infinity"
    if finding.failure:
        return finding.failure
    if finding.expected is None or finding.wrong is None:
        return _CLASSLESS_OUTCOMES.get(finding.oracle, finding.oracle)
    change = f"{campaign.class_name(finding.expected)} → {campaign.class_name(finding.wrong)}"
    if finding.oracle != "against":
        return change
    return f"{change}, by this model" if finding.wrong == finding.predicted else f"{change}, by the second model"


def _progress_charts(campaign: Campaign) -> list[LineChart]:
    """Chart the failures, the broken seeds and the coverage against the number of evaluations."""
    curves = {f"guide {campaign.settings['guide']}": campaign.curve}
    if campaign.control:
        curves["control"] = campaign.control["curve"]

    def lines(key: str) -> list[Line]:
        return [
            Line(label, list(zip(curve["evaluations"], curve[key], strict=True))) for label, curve in curves.items()
        ]

    coverage = campaign.coverage
    format_coverage = format_percent_tick if coverage["kind"] == "share" else format_tick
    return [
        LineChart("Distinct failures", "evaluations", lines("distinct_failures")),
        LineChart("Seeds broken", "evaluations", lines("seeds_broken")),
        LineChart(f"Coverage ({coverage['label']})", "evaluations", lines("coverage"), format_coverage, y_includes=()),
    ]
