"""`study depth` measures coverage against depth, configuration and suite size, after Li et al. 2025.

Its table and figures are built from the rows of results alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncov.config.coverage_options import MeasureOptions
from nncov.criteria.mcdc.criteria import MCDCCriterion
from nncov.criteria.mcdc.solver import find_met_obligations
from nncov.criteria.registry import create_criteria
from nncov.reports.charts import Figure, Line, LineChart, format_percent_tick, format_tick
from nncov.reports.summary import Section
from nncov.reports.text import format_number, format_share
from nncov.runs.combination import restore_criterion
from nncov.runs.measurement import measure_suite
from nncov.runs.run import Run
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import weights_or_training_job
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import Count, ModelEntry, Number, StudyParameters
from nncov.studies.common.presentation import Presentation, group_rows

MCDC_CRITERIA = ("ss", "sv", "vs", "vv")
CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", *MCDC_CRITERIA, "nlc", "region")
# For each criterion, the parameter that is swept and the key of the plan that lists its values.
PARAMETER_SWEEPS = {
    "nc": ("threshold", "thresholds"),
    "kmnc": ("k", "sections"),
    "nbc": ("sigma", "sigmas"),
    "snac": ("sigma", "sigmas"),
    "tknc": ("k", "top_k"),
}

POSITION_BINS = 5
_CRITERIA_WITHOUT_MAXIMUM = ("tknp", "nlc")


class DepthParameters(StudyParameters):
    """Holds the parameters of the depth study."""

    reference: Count
    thresholds: list[Number]
    sections: list[Number]
    sigmas: list[Number]
    top_k: list[Number]
    sizes: list[Count]
    """The sizes of the random subsets of the suite on which MC/DC is measured."""
    repeats: Count


def build_jobs(plan: StudyPlan[DepthParameters]) -> list[Job]:
    """Return one job for each model, whose single forward pass serves all the sweeps."""
    return [_build_job(model, plan) for model in plan.models]


def _build_job(model: ModelEntry, plan: StudyPlan[DepthParameters]) -> Job:
    parameters = plan.parameters_for(model).to_dict()
    create_criteria([*CRITERIA, *_list_swept_criteria(parameters)])  # A wrong value should not wait for the training.
    setup = {"model": model.model, "layers": model.layers, "weights": weights_or_training_job(model, plan)}
    settings = {
        "name": model.name,
        "family": model.family,
        "sweeps": ["depth"] if model.sweeps is None else model.sweeps,
        "data_name": model.data,
        "data": plan.data[model.data],
        "parameters": parameters,
    }
    return Job(f"measure {model.name}", MEASURE_SWEEPS, setup, settings)


def measure_sweeps(context: JobContext) -> JobResult:
    """Measure one model, and return the rows of every sweep that it is part of."""
    settings = context.settings
    parameters = settings["parameters"]
    sweeps = settings["sweeps"]
    swept_criteria = _list_swept_criteria(parameters) if "depth" in sweeps else {}
    specs = [*CRITERIA, *swept_criteria]
    keywords = {**settings["data"], **context.setup, "seed": parameters["seed"], "samples": False}
    keywords["train_limit"] = min(parameters["reference"], keywords.get("train_limit", parameters["reference"]))
    run = measure_suite(MeasureOptions(**keywords, criteria=specs, device=context.device, progress=context.progress))

    values = {spec: result.value for spec, result in zip(specs, run.criteria, strict=True)}
    rows: list[Row] = [
        {"sweep": sweep, "criterion": name, "value": values[name]} for sweep in sweeps for name in CRITERIA
    ]
    rows += [{"sweep": "parameter", **labels, "value": values[spec]} for spec, labels in swept_criteria.items()]
    if "depth" in sweeps:
        rows += _sweep_layer_position(run)
        rows += _sweep_suite_size(run, parameters)
    model_columns = {
        "model": settings["name"],
        "family": settings["family"],
        "data": settings["data_name"],
        "layers": len(run.layers),
        "neurons": run.neurons,
        "accuracy": run.accuracy,
        "inputs": run.inputs,
    }
    return rows_result([{**model_columns, **row} for row in rows], run.warnings)


MEASURE_SWEEPS = JobKind("swept", measure_sweeps)


def _list_swept_criteria(parameters: Mapping[str, Any]) -> dict[str, Row]:
    """Map the spec of each point of the parameter sweeps to the columns that name it in the table."""
    return {
        f"{criterion}:{parameter}={value}": {"criterion": criterion, "parameter": parameter, "setting": value}
        for criterion, (parameter, plan_key) in PARAMETER_SWEEPS.items()
        for value in parameters[plan_key]
    }


def _sweep_layer_position(run: Run) -> Iterator[Row]:
    """Yield each criterion's value in each layer, with the layer's position from 0 for the first to 1 for the last."""
    for result in run.criteria[: len(CRITERIA)]:
        for index, layer in enumerate(run.layers):
            if layer.name in result.layers and result.name != "region":
                yield {
                    "sweep": "position",
                    "criterion": result.name,
                    "layer": layer.name,
                    "position": index / max(1, len(run.layers) - 1),
                    "value": result.layers[layer.name].value,
                }


def _sweep_suite_size(run: Run, parameters: Mapping[str, Any]) -> Iterator[Row]:
    """Yield MC/DC for random subsets of the suite and for all of it, from the neuron values that the run stores."""
    rng = np.random.default_rng(parameters["seed"])
    sizes = [size for size in parameters["sizes"] if size < run.inputs]
    draws = [(size, repeat) for size in sizes for repeat in range(parameters["repeats"])]
    subsets = [rng.choice(run.table.index, size, replace=False) for size, _ in draws]
    for name in MCDC_CRITERIA:
        values = _count_met_obligations(run, name, subsets) / (run[name].total or 1)
        for (size, repeat), value in zip(draws, values, strict=True):
            yield {"sweep": "size", "criterion": name, "inputs": size, "repeat": repeat, "value": float(value)}
        yield {"sweep": "size", "criterion": name, "repeat": 0, "value": run[name].value}


def _count_met_obligations(run: Run, name: str, subsets: list[np.ndarray]) -> np.ndarray:
    """Count the obligations of an MC/DC criterion that each subset of the run's inputs meets."""
    criterion = restore_criterion(run, name)
    assert isinstance(criterion, MCDCCriterion)
    counts = np.zeros(len(subsets))
    for layer_pair in criterion.store.shapes:
        input_indices, conditions, decisions = criterion.store.arrays(layer_pair)
        for number, subset in enumerate(subsets):
            in_subset = np.isin(input_indices, subset)
            counts[number] += find_met_obligations(criterion.rule, conditions[in_subset], decisions[in_subset]).sum()
    return counts


def present(rows: Sequence[Row]) -> Presentation:
    """Tabulate each model's coverage, and chart each sweep that the rows hold."""
    return Presentation([_model_section(rows)], _build_figures(rows))


def _model_section(rows: Sequence[Row]) -> Section:
    """Tabulate the models without percent signs, so that the table fits a terminal."""
    model_rows = [row for row in rows if row["sweep"] in ("depth", "width")]
    table = []
    for (model,), group in group_rows(model_rows, "model").items():
        by_criterion = {row["criterion"]: row for row in group}
        cells = [str(by_criterion["nc"]["layers"]), format_share(by_criterion["nc"]["accuracy"])]
        for criterion in CRITERIA:
            value = by_criterion[criterion]["value"]
            cells.append(format_number(value) if criterion in _CRITERIA_WITHOUT_MAXIMUM else format_share(value))
        table.append([model, *(cell.removesuffix("%") for cell in cells)])
    titles = ["model", "layers", "right", *CRITERIA]
    return Section("", ["Accuracy and shares are in percent."], titles, table, range(1, len(titles)))


def _build_figures(rows: Sequence[Row]) -> list[Figure]:
    def select(sweep: str) -> list[Row]:
        return [row for row in rows if row["sweep"] == sweep]

    steps = POSITION_BINS - 1
    binned_rows = [{**row, "position": round(row["position"] * steps) / steps} for row in select("position")]
    parameter_charts = []
    for criterion, (parameter, _) in PARAMETER_SWEEPS.items():
        parameter_rows = [{**row, parameter: row["setting"]} for row in select("parameter")]
        parameter_charts += _build_charts(parameter_rows, [criterion], parameter, log_x=parameter == "k")
    figures = [
        Figure(
            "depth",
            "Coverage against depth",
            "A point for each model.",
            _build_charts(select("depth"), CRITERIA, "layers"),
        ),
        Figure(
            "position",
            "Coverage by the position of the layer",
            "From the first layer (0) to the output (1), in five bins: the mean and the range of a family's layers.",
            _build_charts(binned_rows, CRITERIA, "position"),
        ),
        Figure(
            "parameters",
            "Coverage against its parameters",
            "The mean and the range of a family's models.",
            parameter_charts,
        ),
        Figure(
            "width",
            "Coverage against width",
            "One architecture of each family, at several widths.",
            _build_charts(select("width"), CRITERIA, "neurons", log_x=True),
        ),
    ]
    for number, ((family,), family_rows) in enumerate(group_rows(rows, "family").items(), 1):
        size_rows = [row for row in family_rows if row["sweep"] == "size"]
        charts = _build_charts(size_rows, MCDC_CRITERIA, "inputs", line_column="model", log_x=True)
        caption = "The mean and the range of random parts of the suite."
        figures.append(Figure(f"size-{number}", f"MC/DC against suite size: {family}", caption, charts))
    return [figure for figure in figures if figure.charts]


def _build_charts(
    rows: Sequence[Row], criteria: Sequence[str], x_column: str, line_column: str = "family", log_x: bool = False
) -> list[LineChart]:
    """Chart each criterion that has values against `x_column`, with a line for each value of `line_column`."""
    charts = []
    for criterion in criteria:
        defined_rows = [row for row in rows if row["criterion"] == criterion and row["value"] is not None]
        groups = group_rows(defined_rows, line_column)
        lines = [_build_line(label, group, x_column) for (label,), group in groups.items()]
        format_y = format_tick if criterion in _CRITERIA_WITHOUT_MAXIMUM else format_percent_tick
        if lines:
            charts.append(LineChart(criterion, x_column, lines, format_y, log_x=log_x))
    return charts


def _build_line(label: str, rows: Sequence[Row], x_column: str) -> Line:
    """Make a line through the mean value at each x, with a band over the range."""
    points = []
    band = []
    for (x,), group in sorted(group_rows(rows, x_column).items()):
        values = [row["value"] for row in group]
        points.append((x, float(np.mean(values))))
        band.append((x, min(values), max(values)))
    return Line(str(label), points, band)
