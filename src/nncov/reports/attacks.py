"""What is said and shown of attacks and defences."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nncov.adversarial.results import AttackReport, AttackResult, DefenceResult
from nncov.config.specs import join_spec
from nncov.errors import format_count, format_list
from nncov.reports import charts
from nncov.reports.pages import page
from nncov.reports.pictures import as_pixels, data_uri
from nncov.reports.summary import Section, Summary
from nncov.reports.text import NORM_NAMES, difference, number, percent, setting_text, share_text

SHOWN = 60
UPPER_BOUND = "Robust accuracy is an upper bound: a stronger attack may break more."
METRICS = {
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
_DEFENCE = {
    "cav": "change in accuracy",
    "crr": "inputs that the defence put right",
    "csr": "inputs that it made wrong",
    "ccv": "change in confidence, where both are right",
    "cos": "Jensen-Shannon divergence, where both are right",
}


def assessment_summary(result: AttackReport) -> Summary:
    rows = [
        [a.label, share_text(a.robust_accuracy), f"{a.successes:,} of {a.attacked:,}", number(a.median_l2)]
        for a in result.attacks
    ]
    rows += [["worst case", share_text(result.robust_accuracy), "", ""]] * (len(rows) > 1)
    metrics = [[a.label, *(number(_metric(a, key), "-") for key in METRICS)] for a in result.attacks]
    return Summary(
        f"Attacking {result.settings['model']} on {format_list(result.settings['sources'], 2)}",
        f"{format_count(result.inputs, 'input')}, clean accuracy {percent(result.correct / result.inputs)}; "
        f"examples {'rounded as the data is' if result.settings['rounded'] else 'not rounded'}",
        [
            Section("", (), ["attack", "robust accuracy", "successes", "median L2"], rows, [1, 2, 3]),
            Section("Attack metrics", (), ["attack", *METRICS], metrics, range(1, 11)),
            Section("", [UPPER_BOUND]),
        ],
        result.warnings,
    )


def defence_summary(result: DefenceResult) -> Summary:
    values = {"cav": difference(result.cav, "share"), "crr": percent(result.crr, 2), "csr": percent(result.csr, 2)}
    rows = [[key, values.get(key) or number(getattr(result, key)), text] for key, text in _DEFENCE.items()]
    attacked = Section("", ["None of these measures robustness. To attack both models too, add -a pgd."])
    if result.original and result.defended:
        pairs = zip(result.original.attacks, result.defended.attacks, strict=True)
        table = [[a.label, share_text(a.robust_accuracy), share_text(b.robust_accuracy)] for a, b in pairs]
        table.append(["worst case", *(share_text(each.robust_accuracy) for each in (result.original, result.defended))])
        attacked = Section("Robust accuracy", [UPPER_BOUND], ["attack", "original", "defended"], table, [1, 2])
    accuracies = (percent(count / result.inputs, 2) for count in (result.correct, result.defended_correct))
    return Summary(
        f"{result.models[1]} as a defence of {result.models[0]}",
        f"{format_count(result.inputs, 'input')}; accuracy from {' to '.join(accuracies)}",
        [Section("", (), ["metric", "value", "meaning"], rows, [1]), attacked],
        result.warnings,
    )


def assessment_page(result: AttackReport) -> str:
    outline = assessment_summary(result)
    rows = np.random.default_rng(0).permutation(len(result.findings))[:SHOWN].tolist()
    return page(
        "attack.html",
        title=outline.title,
        outline=outline,
        result=result,
        meanings=METRICS,
        charts=[_chart(result, norm, curve) for norm, curve in result.curves.items()],
        cards=[_card(result, row) for row in sorted(rows, key=lambda row: result.findings[row]["attack"])],
        settings={key.replace("_", " "): setting_text(value) for key, value in result.settings.items()},
    )


def _metric(attack: AttackResult, key: str) -> Any:
    return attack.metrics["ald"]["2"] if key == "ald" else attack.metrics[key]


def _chart(result: AttackReport, norm: str, curve: Mapping[str, list[float]]) -> charts.Chart:
    unit = 255 if norm == "inf" and result.settings["colour_axis"] and not result.settings["bounds"] else 1
    series: dict[str, list[tuple[float, float | None]]] = {}
    for attack in result.attacks:
        if attack.params.get("norm") == norm:
            shown = {key: value for key, value in attack.params.items() if f"{key}=" in attack.label and key != "eps"}
            points = series.setdefault(join_spec(attack.name, shown), [(0.0, result.correct / result.inputs)])
            points.append((attack.params["eps"] * unit, attack.robust_accuracy))
    series = {name: sorted(points, key=lambda point: point[0]) for name, points in series.items()}
    worst = [(budget * unit, accuracy) for budget, accuracy in zip(curve["budgets"], curve["accuracy"], strict=True)]
    axis = f"{NORM_NAMES[norm]} budget" + ", in 255ths" * (unit > 1)
    return charts.line_chart(f"Accuracy under {NORM_NAMES[norm]}", axis, {"worst case": worst, **series}, charts.share)


def _card(result: AttackReport, row: int) -> dict[str, Any]:
    finding, pictures = result.findings[row], []
    if result.examples and result.settings["colour_axis"]:
        before, after = (
            as_pixels(x, result.settings) for x in (result.examples.originals(row), result.examples.x[row])
        )
        change = after - before
        pictures = [data_uri(x) for x in (before, 0.5 + change / max(2 * float(np.abs(change).max()), 1e-9), after)]
    expected, predicted = (result.class_names.get(finding[key], finding[key]) for key in ("expected", "predicted"))
    outcome = f"{expected} → {predicted} ({percent(finding['confidence'], 0)})" if finding["predicted"] >= 0 else "NaN"
    return {
        **finding,
        "row": row,
        "outcome": outcome,
        "pictures": pictures,
        "label": result.attacks[finding["attack"]].label,
    }
