"""What is said and shown of CLEVER and the Lipschitz bound."""

import numpy as np

from nncov.adversarial.results import RobustnessResult
from nncov.errors import format_count, format_list
from nncov.reports import charts
from nncov.reports.pages import outline_page
from nncov.reports.summary import Section, Summary
from nncov.reports.text import NORM_NAMES, number

SHOWN, BINS = 500, 20


def robustness_summary(result: RobustnessResult) -> Summary:
    clever, bound = result.clever, result.lipschitz
    known, lines = [score for score in clever.scores if score is not None], []
    if known:
        lines = [
            f"Mean {number(clever.mean)}, median {number(np.median(known))}, from {number(min(known))} to "
            f"{number(max(known))}: an estimate of the distance to another class, not a certificate.",
            f"{clever.capped:,} cut off by the radius, {clever.refuted:,} refuted by an attack, and "
            f"{clever.fallbacks:,} from the largest gradient, for want of a fit.",
            f"Radius {clever.radius:g}; {clever.batches:,} sets of {clever.samples:,} points; "
            + (
                f"the top {format_count(clever.rivals, 'other class', 'other classes')}."
                if clever.target is None
                else f"target {clever.target}."
            ),
        ]
    verdict = f"Undefined: {bound.reason}."
    if bound.log10 is not None:
        verdict = (
            f"log10 = {bound.log10:.4g}, in L∞. It holds for every input, and for a deep network is far from tight."
        )
    return Summary(
        f"Robustness of {result.model} on {format_list(result.sources, 2)}",
        format_count(len(clever.inputs), "input"),
        [
            Section(f"CLEVER in {NORM_NAMES[clever.norm]}", lines or ["Undefined."]),
            Section("Lipschitz bound", [verdict]),
        ],
        result.warnings,
    )


def robustness_page(result: RobustnessResult) -> str:
    clever = result.clever
    scored = sorted((row for row in clever.inputs if row["score"] is not None), key=lambda row: row["score"])
    rows = [
        [
            *(str(row[key]) for key in ("index", "predicted", "rival")),
            *(number(row[key], "-") for key in ("score", "margin", "lipschitz", "shape", "ks_p")),
            ", ".join(
                [key for key in ("capped", "refuted") if row[key]] + [f"fit: {row['fallback']}"] * bool(row["fallback"])
            ),
        ]
        for row in scored[:SHOWN]
    ]
    titles = ["input", "class", "rival", "score", "margin", "local Lipschitz", "Weibull shape", "KS p", "remarks"]
    drawn = []
    if scored:
        edges = np.linspace(0, scored[-1]["score"] or 1, BINS + 1)
        groups = {"all": scored, "refuted": [row for row in scored if row["refuted"]]}
        counts = {name: np.histogram([row["score"] for row in some], edges)[0] for name, some in groups.items() if some}
        steps = {name: list(zip(edges.repeat(2), [0, *n.repeat(2), 0], strict=True)) for name, n in counts.items()}
        drawn = [charts.line_chart("Inputs by CLEVER score", f"score in {NORM_NAMES[clever.norm]}", steps)]
    table = Section("Inputs, the lowest score first", (), titles, rows, range(8))
    return outline_page("robustness", robustness_summary(result), drawn, [table] if rows else [])
