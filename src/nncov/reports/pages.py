"""Renders self-contained HTML pages. The templates escape every value, and a page's policy forbids all requests."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nncov.errors import escape_control_characters, format_count, format_list
from nncov.findings.folder import REPORT
from nncov.io.files import PathLike, write_text
from nncov.reports import galleries, task_sections, text
from nncov.reports.charts import Line, LineChart, RenderedFigure, format_percent_tick, format_tick
from nncov.reports.figures import render_panels
from nncov.reports.layer_table import build_layer_table, shade_cell
from nncov.reports.summaries import diff_summary, run_title
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.runs.comparison import Diff
from nncov.runs.gates import Gate
from nncov.runs.origin import format_setting
from nncov.runs.per_class import by_class
from nncov.runs.run import Run
from nncov.version import __version__

# These keep a page small, whatever the model and the data.
MAX_TABLE_ROWS = 2000
MAX_TEXT_LENGTH = 2000
MAX_DIFF_ROWS = 100
MAX_DIFF_CARDS = 48
MAX_DIFF_DRAWINGS = 16

_MCDC_CRITERIA = ("ss", "sv", "vs", "vv")


def run_page(run: Run, gates: Sequence[Gate]) -> str:
    """Render the report of a run."""
    failed_rows = np.flatnonzero(run.table.failed)
    classes = by_class(run)
    largest_classes = sorted(classes, key=lambda row: -row.inputs)[:MAX_TABLE_ROWS]
    surprise_meaning, surprises = galleries.surprise_cards(run)
    return render_page(
        "run.html",
        title=run_title(run),
        gates=gates,
        region=text.find_region_result(run) if run.inputs else None,
        why_no_region=next((result.reason for result in run.criteria if result.name == "region"), None),
        classes=sorted(largest_classes, key=lambda row: row.index),
        classes_left_out=len(classes) - len(largest_classes),
        failure_count=len(failed_rows),
        failures=galleries.failure_cards(run, failed_rows),
        surprise_meaning=surprise_meaning,
        surprises=surprises,
        **coverage_values(run),
    )


def coverage_values(run: Run) -> dict[str, Any]:
    """Return what the templates coverage.html and run_settings.html show of a run, apart from its classes."""
    return {
        "run": run,
        "growth_panels": render_panels(_growth_charts(run)),
        "layer_table": build_layer_table(run),
        "mcdc": [result for result in run.criteria if result.name in _MCDC_CRITERIA and result.details.get("pairs")],
        "settings": _run_settings(run),
    }


def _growth_charts(run: Run) -> list[LineChart]:
    """Chart each criterion's value against the size of the suite, with its estimate for twice the size."""
    charts = []
    for result in run.criteria:
        growth = result.details.get("growth")
        if not growth or result.value is None:
            continue
        points = list(zip(growth["sizes"], growth["values"], strict=True))
        line = Line("", points, forecast=(2 * growth["sizes"][-1], growth["doubled"]))
        value = text.format_measurement(result.value, result.kind)
        doubled = text.format_measurement(growth["doubled"], result.kind)
        chart = LineChart(
            result.label,
            x_label="",
            lines=[line],
            format_y=format_percent_tick if result.kind == "share" else format_tick,
            y_includes=(0, 1),
            log_x=True,
            subtitle=f"{value} now, about {doubled} at twice the size",
            size=(230, 132),
        )
        charts.append(chart)
    return charts


def _run_settings(run: Run) -> dict[str, str]:
    origin = run.origin
    task_settings = run._task_record.settings if run._task_record else {}
    return {
        "model": origin.model,
        "suite": ", ".join(run.sources),
        "reference": ", ".join(origin.reference["sources"]) if origin.reference else "none",
        **{f"--{key.replace('_', '-')}": format_setting(value) for key, value in origin.settings.items()},
        **{f"--{key.replace('_', '-')}": format_setting(value) for key, value in task_settings.items()},
        "trace": run.trace or "none",
        **{f"fingerprint of the {key}": value for key, value in origin.fingerprints.items() if value},
        "fingerprint of the suite": run.table.fingerprint,
    }


def diff_page(diff: Diff) -> str:
    """Render the report of a diff."""
    # The page shows the gates at its top, so the summary goes without them.
    summary = diff_summary(replace(diff, gates=()), MAX_DIFF_ROWS)
    failed_rows = np.searchsorted(diff.b.table.index, diff.newly_failing)
    cards_by_heading = {
        "Inputs that newly fail": galleries.failure_cards(diff.b, failed_rows),
        "Training inputs that only A comes near": galleries.reference_cards(diff.a, diff.lost_anchors, MAX_DIFF_CARDS),
        "Training inputs that only B comes near": galleries.reference_cards(
            diff.b, diff.gained_anchors, MAX_DIFF_CARDS
        ),
    }
    worse_rows = failed_rows
    if diff.compares == "models" and diff.a.table.outcomes and diff.b.table.outcomes:
        worse_rows = np.union1d(failed_rows, np.flatnonzero(diff.b.table.outcomes.error > diff.a.table.outcomes.error))
    changes = [change for change in diff.criteria if len(change.layers) > 1]
    layers = list(dict.fromkeys(name for change in changes for name in change.layers))
    return render_page(
        "diff.html",
        title=summary.title,
        summary=summary,
        gates=diff.gates,
        cards_by_heading=cards_by_heading,
        drawn=task_sections.drawing_cards(diff.b, task_sections.order_by_error(diff.b, worse_rows))[:MAX_DIFF_DRAWINGS],
        changes=changes,
        layers=layers[:MAX_TABLE_ROWS],
    )


def summary_page(
    command: str, summary: Summary, figures: Sequence[RenderedFigure] = (), details: Sequence[Section] = ()
) -> str:
    """Render a page that shows a command's summary, then its figures, and then further sections."""
    return render_page(
        "summary.html", command=command, title=summary.title, summary=summary, figures=figures, details=details
    )


def render_fragment(summary: Summary) -> str:
    """Render a summary as HTML without styles or scripts, for a notebook."""
    return _template_environment().get_template("fragment.html").render(summary=summary)


def render_page(template: str, **values: Any) -> str:
    """Fill in a template that extends page.html, with the style sheet and the script inside the page."""
    templates = files(__package__).joinpath("templates")
    style = templates.joinpath("page.css").read_text("utf-8")
    script = templates.joinpath("page.js").read_text("utf-8")
    # The content security policy allows the one script that has this hash.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _template_environment().get_template(template)
    return page.render(style=Markup(style), script=Markup(script), script_hash=script_hash, **values)


def write_page(render: Callable[[], str], html: PathLike | None, folder: PathLike | None = None) -> None:
    """Write a page to the file `html`, and as the report of a result folder. Without either, it is not rendered."""
    paths = []
    if html:
        paths.append(html)
    if folder:
        paths.append(Path(folder, REPORT))
    if paths:
        page = render()
        for path in paths:
            write_text(path, page)


def _limit_text(value: Any) -> Any:
    """Shorten a text that a template prints and escape its control characters. Markup passes unchanged."""
    if type(value) is str:
        return escape_control_characters(value[:MAX_TEXT_LENGTH])
    return value


@cache
def _template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_limit_text,
    )
    environment.globals |= {
        "wording": text,
        "galleries": galleries,
        "tasks": task_sections,
        "max_table_rows": MAX_TABLE_ROWS,
        "describe_gate": text.describe_gate,
        "shade_cell": shade_cell,
        "assumption_section": assumption_section,
        "format_count": format_count,
        "format_list": format_list,
        "version": __version__,
    }
    environment.filters["thousands"] = "{:,}".format
    return environment
