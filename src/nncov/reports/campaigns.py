"""What is said and shown of a fuzzing campaign, and of a replay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.data.records import Records
from nncov.errors import format_count, format_list
from nncov.fuzzing.results import Campaign, Finding
from nncov.reports import charts
from nncov.reports.differences import marked
from nncov.reports.pages import page
from nncov.reports.pictures import as_pixels, data_uri
from nncov.reports.summary import Section, Summary
from nncov.reports.text import amount, percent, setting_text

if TYPE_CHECKING:
    from nncov.findings.replay import Replay

SHOWN, SHOWN_CLASSES = 100, 200
_STOPS = {"budget": "The budget was spent", "time": "The time was up"}


def campaign_summary(campaign: Campaign) -> Summary:
    c, coverage, control = campaign, campaign.coverage, campaign.control
    rows = {
        "evaluations": (f"{c.evaluations:,}", "evaluations"),
        "distinct failures": (f"{c.distinct_failures:,}", "distinct_failures"),
        "seeds broken": (f"{c.seeds_broken:,}", "seeds_broken"),
        "failing mutants": (f"{c.failures:,}", "failures"),
    }
    table = [[name, value, *([f"{control[key]:,}"] if control else [])] for name, (value, key) in rows.items()]
    after = [
        amount(value, coverage["kind"]) for value in [coverage["after"], *([control["coverage"]] if control else [])]
    ]
    table.append([f"{coverage['label']}, from {amount(coverage['before'], coverage['kind'])}", *after])
    titles = ["", f"guide {c.settings['guide']}", *(["control"] if control else [])]
    seeds = format_count(c.seeds, "seed") + f"; {c.seeds_set_aside:,} more failed unchanged" * bool(c.seeds_set_aside)
    return Summary(
        f"Fuzzing {c.settings['model']} on {format_list(c.settings['sources'], 2)}",
        f"{format_count(c.distinct_failures, 'distinct failure')} on {c.seeds_broken:,} of {seeds}",
        [Section("", (), titles, table, [1, 2]), Section("", _remarks(c))],
        c.warnings,
    )


def status_line(status: Mapping[str, Any]) -> str:
    rate = status["evaluations"] / max(status["seconds"], 1e-9)
    coverage = f"{status['criterion']} {amount(status['coverage'], status['kind'])}"
    return f"{rate:,.0f}/s  {coverage}  {format_count(status['distinct_failures'], 'failure')}"


def replay_summary(replay: "Replay") -> Summary:
    lines = [f"Rows of findings.npz: {format_list(replay.failing, 10)}."] * bool(replay.failing)
    if replay.originals_wrong:
        lines.append(f"This model also gets {replay.originals_wrong:,} of their originals wrong.")
    weights = "the weights that they were found on" if replay.same_weights else "other weights than they were found on"
    verdict = f"{replay.still_failing:,} of {format_count(replay.findings, 'finding')} still failing"
    return Summary(verdict, f"With {weights}", [Section("", lines)], replay.warnings)


def campaign_page(campaign: Campaign) -> str:
    outline, findings = campaign_summary(campaign), campaign.findings
    # A random sample, so that the page shows what the findings are like and not what the best ones are.
    rows = np.random.default_rng(0).permutation(len(findings))[:SHOWN].tolist()
    cards = [
        _card(campaign, row) for row in sorted(rows, key=lambda row: -(findings[row].ssim or -len(findings[row].steps)))
    ]
    classes = sorted(campaign.by_class, key=lambda row: -row["from"] - row["to"])
    return page(
        "campaign.html",
        title=outline.title,
        outline=outline,
        campaign=campaign,
        cards=cards,
        charts=_charts(campaign),
        mutators=sorted(campaign.by_mutator, key=lambda row: -row["findings"]),
        classes=classes[:SHOWN_CLASSES],
        classes_left_out=len(classes[SHOWN_CLASSES:]),
        settings={key.replace("_", " "): setting_text(value) for key, value in campaign.settings.items()},
    )


def _card(campaign: Campaign, row: int) -> dict[str, Any]:
    finding, inputs, settings = campaign.findings[row], campaign.inputs, campaign.settings
    card = {"row": row, "finding": finding, "outcome": _outcome(campaign, finding), "pictures": [], "pieces": []}
    if inputs is None:
        return card
    pair = inputs.originals(row), inputs.x[row]
    if settings["colour_axis"]:
        return card | {"pictures": [data_uri(as_pixels(x, settings)) for x in pair]}
    if settings.get("records"):
        records = Records.from_form(settings["records"]).unpacked(x.item() for x in pair)
    else:
        records = Records(
            tuple(f"column {at}:" for at in range(len(pair[0]))), [tuple(x.tolist()) for x in pair], False
        )
    return card | {"pieces": marked(records, *records.rows), "is_text": records.is_text}


def _remarks(c: Campaign) -> list[str]:
    rate = f"{c.evaluations / c.seconds:,.0f} evaluations a second" if c.seconds else "no evaluations"
    lines = [
        f"{_STOPS.get(c.stop_reason, 'Stopped early')}: {rate}, "
        f"{percent(c.failure_rate or 0)} of them failing; {format_count(c.rejected, 'mutant')} rejected."
    ]
    if c.class_entropy is not None:
        lines.append(
            f"Wrong classes: {len(c.wrong_classes):,} of {c.classes:,}, with entropy {c.class_entropy:.2f} of 1."
        )
    n, parts = c.naturalness, []
    if n["score"] is not None and n["seed_score"] is not None:
        parts.append(f"Inception-style score {n['score']:.3g} (seeds {n['seed_score']:.3g})")
    if n["frechet"] is not None:
        parts.append(f"Fréchet distance {n['frechet']:.3g}")
    if n["agreement"] is not None:
        parts.append(f"the seed's label for {percent(n['agreement'])}")
    said = [] if n["ssim"] is None else [f"SSIM to the seed {n['ssim']:.2f}."]
    if said := said + [f"By {n['model']}: {', '.join(parts)}."] * bool(parts):
        lines.append(" ".join(said))
    if not c.findings:
        lines.append("Finding nothing is no evidence of robustness: these mutators are few and mild.")
    return lines


def _outcome(campaign: Campaign, finding: Finding) -> str:
    if finding.oracle == "finite":
        return "gives NaN or infinity"
    if finding.expected is None or finding.wrong is None:
        return {"tolerance": "the output moved", "against": "the models differ"}.get(finding.oracle, finding.oracle)
    change = f"{campaign.class_name(finding.expected)} → {campaign.class_name(finding.wrong)}"
    second = ", by the second model" if finding.wrong != finding.predicted else ", by this model"
    return change + (second if finding.oracle == "against" else "")


def _charts(campaign: Campaign) -> list[charts.Chart]:
    curves = {f"guide {campaign.settings['guide']}": campaign.curve}
    if campaign.control:
        curves["control"] = campaign.control["curve"]
    titles = {"distinct_failures": "Distinct failures", "seeds_broken": "Seeds broken"}
    coverage = campaign.coverage
    return [
        charts.line_chart(
            title,
            "evaluations",
            {name: list(zip(curve["evaluations"], curve[key], strict=True)) for name, curve in curves.items()},
            charts.share if key == "coverage" and coverage["kind"] == "share" else charts.short,
            from_zero=key != "coverage",
        )
        for key, title in {**titles, "coverage": f"Coverage ({coverage['label']})"}.items()
    ]
