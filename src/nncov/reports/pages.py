"""Self-contained HTML pages. Templates escape everything, and the page's policy forbids all requests."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nncov.errors import escape_control_characters, format_count
from nncov.findings.folder import REPORT
from nncov.io.files import PathLike, write_text
from nncov.reports import galleries
from nncov.reports import text as wording
from nncov.reports.charts import Chart, Figure
from nncov.reports.curves import growth_curve
from nncov.reports.heatmap import Cell, heat_map
from nncov.reports.plates import side_by_side
from nncov.reports.summaries import diff_summary, run_title
from nncov.reports.summary import Section, Summary
from nncov.runs.comparison import Diff
from nncov.runs.gates import Gate
from nncov.runs.origin import format_setting
from nncov.runs.per_class import by_class
from nncov.runs.run import Run
from nncov.version import __version__

MAX_CLASSES = 2000
MAX_TEXT = 2000


def run_page(run: Run, gates: Sequence[Gate]) -> str:
    failures, region = np.flatnonzero(run.table.failed), wording.region_of(run)
    classes = by_class(run)
    listed = sorted(sorted(classes, key=lambda row: -row.inputs)[:MAX_CLASSES], key=lambda row: row.index)
    origin = run.origin
    settings = {
        "model": origin.model,
        "suite": ", ".join(run.sources),
        "reference": ", ".join(origin.reference["sources"]) if origin.reference else "none",
        **{f"--{key.replace('_', '-')}": format_setting(value) for key, value in origin.settings.items()},
        "trace": run.trace or "none",
        **{f"fingerprint of the {key}": value for key, value in origin.fingerprints.items() if value},
        "fingerprint of the suite": run.table.fingerprint,
    }
    return page(
        "run.html",
        title=run_title(run),
        run=run,
        gates=gates,
        region=region if run.inputs else None,
        no_region=next((result.reason for result in run.criteria if result.name == "region"), None),
        curves=[curve for result in run.criteria if (curve := growth_curve(result))],
        classes=listed,
        classes_left_out=len(classes) - len(listed),
        heat=heat_map(run),
        paired=[r for r in run.criteria if r.name in ("ss", "sv", "vs", "vv") and r.details.get("pairs")],
        failure_count=len(failures),
        failures=galleries.failure_cards(run, failures),
        surprise=galleries.surprise_cards(run),
        settings=settings,
    )


def diff_page(diff: Diff) -> str:
    outline, table = diff_summary(diff, shown=100), diff.b.table
    failing = np.searchsorted(table.index, diff.newly_failing)
    changes = [change for change in diff.criteria if len(change.layers) > 1]
    names = list(dict.fromkeys(name for change in changes for name in change.layers))[:MAX_CLASSES]
    pictures = {
        "Inputs that newly fail": galleries.failure_cards(diff.b, failing),
        "Training inputs that only A comes near": galleries.reference_cards(diff.a, diff.lost_anchors, 48),
        "Training inputs that only B comes near": galleries.reference_cards(diff.b, diff.gained_anchors, 48),
    }
    return page(
        "diff.html",
        title=outline.title,
        outline=outline,
        gates=diff.gates,
        pictures=pictures,
        changes=changes,
        layers=names,
    )


def outline_page(command: str, outline: Summary, charts: Sequence[Chart] = (), more: Sequence[Section] = ()) -> str:
    return page("outline.html", command=command, title=outline.title, outline=outline, charts=charts, more=more)


def study_page(command: str, outline: Summary, figures: Sequence[Figure], more: Sequence[Section] = ()) -> str:
    return page("study.html", command=command, title=outline.title, outline=outline, figures=figures, more=more)


def figure_svg(figure: Figure) -> str:
    if figure.plates:
        return _templates().get_template("plate.svg").render(plate=side_by_side(figure.title, figure.plates))
    return _templates().get_template("figure.svg").render(figure=figure)


def write_page(make: Callable[[], str], html: PathLike | None, folder: PathLike | None = None) -> None:
    """To the file `html`, and as the report of a result folder, where those are given."""
    paths = [path for path in (html, folder and Path(folder, REPORT)) if path]
    text = make() if paths else ""
    for path in paths:
        write_text(path, text)


def fragment(outline: Summary) -> str:
    return _templates().get_template("fragment.html").render(outline=outline)


def page(template: str, **values: Any) -> str:
    style, script = (
        files(__package__).joinpath("templates", name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        _templates().get_template(template).render(style=Markup(style), script=Markup(script), digest=digest, **values)
    )


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value[:MAX_TEXT]) if type(value) is str else value,
    )
    environment.globals |= {
        "w": wording,
        "galleries": galleries,
        "Cell": Cell,
        "counted": format_count,
        "version": __version__,
    }
    environment.filters["number"] = "{:,}".format
    return environment
