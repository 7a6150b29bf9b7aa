"""`study depth` measures coverage against depth, configuration and suite size, after Li et al. 2025."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nncov.config.coverage_options import MeasureOptions
from nncov.criteria.mcdc.criteria import MCDCCriterion
from nncov.criteria.mcdc.solver import find_met_obligations
from nncov.criteria.registry import create_criteria
from nncov.runs.combination import restore_criterion
from nncov.runs.measurement import measure_suite
from nncov.runs.run import Run
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import weights_or_training_job
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import Count, ModelEntry, Number, StudyParameters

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
