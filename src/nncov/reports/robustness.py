"""Builds the summary and the HTML page of CLEVER scores and the Lipschitz bound."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncov.adversarial.results import RobustnessResult
from nncov.errors import format_count, format_list
from nncov.reports.charts import Figure, Line, LineChart
from nncov.reports.figures import render_figure
from nncov.reports.pages import summary_page
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.reports.text import NORM_NAMES, format_number

MAX_INPUTS = 500
HISTOGRAM_BINS = 20


def robustness_summary(result: RobustnessResult) -> Summary:
    """Summarise the CLEVER scores and the Lipschitz bound, each with what it does not show."""
    bound = result.lipschitz
    if bound.log10 is None:
        bound_line = f"Undefined: {bound.reason}."
    else:
        bound_line = (
            f"log10 = {bound.log10:.4g}, in L∞. It holds for every input, and for a deep network is far from tight."
        )
    return Summary(
        f"Robustness of {result.model} on {format_list(result.sources, 2)}",
        format_count(len(result.clever.inputs), "input"),
        [
            Section(f"CLEVER in {NORM_NAMES[result.clever.norm]}", _describe_clever(result)),
            Section("Lipschitz bound", [bound_line]),
            assumption_section(result.assumptions),
        ],
        result.warnings,
    )


def _describe_clever(result: RobustnessResult) -> list[str]:
    clever = result.clever
    scores = [score for score in clever.scores if score is not None]
    if not scores:
        return ["Undefined."]
    if clever.target is None:
        targets = f"the top {format_count(clever.rivals, 'other class', 'other classes')}"
    else:
        targets = f"target {clever.target}"
    return [
        f"Mean {format_number(clever.mean)}, median {format_number(np.median(scores))}, "
        f"from {format_number(min(scores))} to {format_number(max(scores))}: "
        "an estimate of the distance to another class, not a certificate.",
        f"{clever.capped:,} cut off by the radius, {clever.refuted:,} refuted by an attack, and "
        f"{clever.fallbacks:,} from the largest gradient, for want of a fit.",
        f"Radius {clever.radius:g}; {clever.batches:,} sets of {clever.samples:,} points; {targets}.",
    ]


def robustness_page(result: RobustnessResult) -> str:
    """Render the summary, a histogram of the CLEVER scores, and a table of the inputs with the lowest ones."""
    summary = robustness_summary(result)
    inputs = sorted((row for row in result.clever.inputs if row["score"] is not None), key=lambda row: row["score"])
    if not inputs:
        return summary_page("robustness", summary)
    figure = Figure("charts", "", "", [_score_histogram(inputs, result.clever.norm)])
    titles = ["input", "class", "rival", "score", "margin", "local Lipschitz", "Weibull shape", "KS p", "remarks"]
    rows = [_format_input(row) for row in inputs[:MAX_INPUTS]]
    table = Section("Inputs, the lowest score first", (), titles, rows, range(8))
    return summary_page("robustness", summary, [render_figure(figure)], [table])


def _format_input(row: Mapping[str, Any]) -> list[str]:
    remarks = [key for key in ("capped", "refuted") if row[key]]
    if row["fallback"]:
        remarks.append(f"fit: {row['fallback']}")
    indices = [str(row[key]) for key in ("index", "predicted", "rival")]
    numbers = [format_number(row[key], "-") for key in ("score", "margin", "lipschitz", "shape", "ks_p")]
    return [*indices, *numbers, ", ".join(remarks)]


def _score_histogram(inputs: Sequence[Mapping[str, Any]], norm: str) -> LineChart:
    """Outline the histogram of all scores, and that of the scores which an attack refuted."""
    all_scores = [row["score"] for row in inputs]
    refuted_scores = [row["score"] for row in inputs if row["refuted"]]
    edges = np.linspace(0, max(all_scores) or 1, HISTOGRAM_BINS + 1)
    lines = []
    for label, scores in (("all", all_scores), ("refuted", refuted_scores)):
        if scores:
            counts, _ = np.histogram(scores, edges)
            lines.append(Line(label, list(zip(edges.repeat(2), [0, *counts.repeat(2), 0], strict=True))))
    return LineChart("Inputs by CLEVER score", f"score in {NORM_NAMES[norm]}", lines)
