"""Builds the summary and the HTML page of adversarial attacks, and the summary of a defence."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nncov.adversarial.results import AttackReport, AttackResult, DefenceResult
from nncov.config.specs import join_spec
from nncov.errors import format_count, format_list, option
from nncov.reports.charts import Line, LineChart, Point, format_percent_tick
from nncov.reports.figures import render_panels
from nncov.reports.galleries import to_data_uri, to_unit_image
from nncov.reports.pages import render_page
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.reports.text import NORM_NAMES, format_change, format_number, format_percent, format_settings, format_share

MAX_EXAMPLES = 60
UPPER_BOUND_NOTE = "Robust accuracy is an upper bound: a stronger attack may break more."
METRIC_MEANINGS = {
    "mr": "successes over the inputs attacked",
    "acac": "confidence in the wrong class",
    "actc": "confidence left for the right class",
    "nte": "lead of the wrong class over the next",
    "ald": "L2 size of the change, relative to the input's",
    "ass": "structural similarity (SSIM) to the original",
    "psd": "size of the change, weighted up in flat areas",
    "rgb": "share that survives a slight blur",
    "ric": "share that survives JPEG at quality 90",
    "cc": "seconds per input attacked",
}


def attack_summary(report: AttackReport) -> Summary:
    """Summarise the robust accuracy and the metrics of each attack."""
    settings = report.settings
    rounding = "rounded as the data is" if settings["rounded"] else "not rounded"
    return Summary(
        f"Attacking {settings['model']} on {format_list(settings['sources'], 2)}",
        f"{format_count(report.inputs, 'input')}, clean accuracy {format_percent(report.correct / report.inputs)}; "
        f"examples {rounding}",
        [
            _accuracy_section(report),
            _metric_section(report),
            Section("", _accuracy_notes(report)),
            assumption_section(report.assumptions),
        ],
        report.warnings,
    )


def _accuracy_section(report: AttackReport) -> Section:
    rows = []
    for attack in report.attacks:
        successes = f"{attack.successes:,} of {attack.attacked:,}"
        rows.append([attack.label, format_share(attack.robust_accuracy), successes, format_number(attack.median_l2)])
    if len(rows) > 1:
        rows.append(["worst case", format_share(report.robust_accuracy), "", ""])
    return Section("", (), ["attack", "robust accuracy", "successes", "median L2"], rows, [1, 2, 3])


def _accuracy_notes(report: AttackReport) -> list[str]:
    """Say which stages of `auto` had the successes, and how far the robust accuracy can be trusted."""
    notes = []
    for attack in report.attacks:
        if attack.stages and attack.successes:
            counts = ", ".join(f"{name} {count:,}" for name, count in attack.stages.items())
            notes.append(f"The successes of {attack.label} by stage: {counts}.")
    return [*notes, _strength_note(report)]


def _strength_note(report: AttackReport) -> str:
    if not report.quick_look:
        return UPPER_BOUND_NOTE
    return (
        "The default attack is a quick look, and a stronger one may break many more. "
        f"For a robust accuracy to report, use {option('attacks', 'auto')}."
    )


def _metric_section(report: AttackReport) -> Section:
    rows = [[attack.label, *_format_metrics(attack)] for attack in report.attacks]
    return Section("Attack metrics", (), ["attack", *METRIC_MEANINGS], rows, range(1, len(METRIC_MEANINGS) + 1))


def _format_metrics(attack: AttackResult) -> list[str]:
    # ALD has a value for each norm, and the table has room for one.
    metrics = {**attack.metrics, "ald": attack.metrics["ald"]["2"]}
    return [format_number(metrics[key], "-") for key in METRIC_MEANINGS]


def defence_summary(result: DefenceResult) -> Summary:
    """Summarise what a defence does to a model's predictions, and to its robust accuracy if both were attacked."""
    rows = [
        ["cav", format_change(result.cav, "share"), "change in accuracy"],
        ["crr", format_percent(result.crr, 2), "inputs that the defence put right"],
        ["csr", format_percent(result.csr, 2), "inputs that it made wrong"],
        ["ccv", format_number(result.ccv), "change in confidence, where both are right"],
        ["cos", format_number(result.cos), "Jensen-Shannon divergence, where both are right"],
    ]
    before = format_percent(result.correct / result.inputs, 2)
    after = format_percent(result.defended_correct / result.inputs, 2)
    return Summary(
        f"{result.models[1]} as a defence of {result.models[0]}",
        f"{format_count(result.inputs, 'input')}; accuracy from {before} to {after}",
        [
            Section("", (), ["metric", "value", "meaning"], rows, [1]),
            _defended_accuracy_section(result),
            assumption_section(result.assumptions),
        ],
        result.warnings,
    )


def _defended_accuracy_section(result: DefenceResult) -> Section:
    if not (result.original and result.defended):
        remedy = option("attacks", "auto")
        return Section("", [f"None of these measures robustness. To attack both models too, add {remedy}."])
    rows = [
        [original.label, format_share(original.robust_accuracy), format_share(defended.robust_accuracy)]
        for original, defended in zip(result.original.attacks, result.defended.attacks, strict=True)
    ]
    worst_cases = [format_share(report.robust_accuracy) for report in (result.original, result.defended)]
    rows.append(["worst case", *worst_cases])
    notes = [_strength_note(result.defended)]
    return Section("Robust accuracy", notes, ["attack", "original", "defended"], rows, [1, 2])


def attack_page(report: AttackReport) -> str:
    """Render the report of a set of attacks, with a random sample of their adversarial examples."""
    summary = attack_summary(report)
    rows = np.random.default_rng(0).permutation(len(report.findings))[:MAX_EXAMPLES].tolist()
    rows.sort(key=lambda row: report.findings[row]["attack"])
    return render_page(
        "attack.html",
        title=summary.title,
        summary=summary,
        accuracy_sections=[_accuracy_section(report), Section("", _accuracy_notes(report))],
        assumptions=report.assumptions,
        metric_section=_metric_section(report),
        meanings=METRIC_MEANINGS,
        panels=render_panels([_accuracy_chart(report, norm, curve) for norm, curve in report.curves.items()]),
        example_count=len(report.findings),
        cards=[_make_card(report, row) for row in rows],
        settings=format_settings(report.settings),
    )


def _accuracy_chart(report: AttackReport, norm: str, curve: Mapping[str, list[float]]) -> LineChart:
    """Chart accuracy against the budget in one norm, for the worst case and for each attack."""
    x_label = f"{NORM_NAMES[norm]} budget"
    scale = 1
    if norm == "inf" and report.settings["colour_axis"] and not report.settings["bounds"]:
        x_label += ", in 255ths"
        scale = 255
    # Attacks that differ only in their budget form one line, which starts at the clean accuracy.
    points_by_label: dict[str, list[Point]] = {}
    for attack in report.attacks:
        if attack.params.get("norm") == norm:
            params = {key: value for key, value in attack.params.items() if f"{key}=" in attack.label and key != "eps"}
            points = points_by_label.setdefault(join_spec(attack.name, params), [(0.0, report.correct / report.inputs)])
            points.append((attack.params["eps"] * scale, attack.robust_accuracy))
    budgets = [budget * scale for budget in curve["budgets"]]
    lines = [Line("worst case", list(zip(budgets, curve["accuracy"], strict=True)))]
    lines += [Line(label, sorted(points, key=lambda point: point[0])) for label, points in points_by_label.items()]
    return LineChart(f"Accuracy under {NORM_NAMES[norm]}", x_label, lines, format_percent_tick)


def _make_card(report: AttackReport, row: int) -> dict[str, Any]:
    """Gather what the page shows of one adversarial example."""
    finding = report.findings[row]
    images = []
    if report.examples and report.settings["colour_axis"]:
        original = to_unit_image(report.examples.originals(row), report.settings)
        adversarial = to_unit_image(report.examples.x[row], report.settings)
        change = adversarial - original
        stretched_change = 0.5 + change / max(2 * float(np.abs(change).max()), 1e-9)
        images = [to_data_uri(image) for image in (original, stretched_change, adversarial)]
    outcome = "NaN"
    if finding["predicted"] >= 0:
        expected = report.class_names.get(finding["expected"], finding["expected"])
        predicted = report.class_names.get(finding["predicted"], finding["predicted"])
        outcome = f"{expected} → {predicted} ({format_percent(finding['confidence'], 0)})"
    return {**finding, "outcome": outcome, "images": images, "label": report.attacks[finding["attack"]].label}
