"""Coverage against depth, configuration and suite size, after Li et al. 2025."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nncov.criteria.mcdc.criteria import MCDCCriterion
from nncov.criteria.mcdc.solver import find_met_obligations
from nncov.criteria.registry import create_criteria
from nncov.runs.combination import restore_criterion
from nncov.runs.measurement import measure
from nncov.runs.run import Run
from nncov.studies.plan import Plan
from nncov.studies.steps import weights_of
from nncov.studies.tasks import Task, Workplace

STRUCTURAL = ("ss", "sv", "vs", "vv")
CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", *STRUCTURAL, "nlc", "region")
# Each criterion's parameter, and the key of the plan that has its values.
SWEEPS = {
    "nc": ("threshold", "thresholds"),
    "kmnc": ("k", "sections"),
    "nbc": ("sigma", "sigmas"),
    "snac": ("sigma", "sigmas"),
    "tknc": ("k", "top_k"),
}


def tasks(plan: Plan) -> list[Task]:
    """One forward pass for each model serves all its sweeps."""
    return [_task(model, plan.of(model)) for model in plan.models]


def _task(model: Mapping[str, Any], plan: Plan) -> Task:
    create_criteria([*CRITERIA, *_swept(plan.parameters)])  # A wrong value should not wait for the training.
    plan.counts(sizes=1, repeats=1, reference=1)
    arguments = {
        **{key: model[key] for key in ("name", "model", "family")},
        "layers": model.get("layers"),
        "sweeps": model.get("sweeps", ["depth"]),
        "weights": weights_of(model, plan),
        "data_name": model["data"],
        "data": plan.data[model["data"]],
        "parameters": plan.parameters,
    }
    return Task(f"measure {model['name']}", swept, arguments)


def swept(
    place: Workplace,
    name: str,
    family: str,
    sweeps: list[str],
    data_name: str,
    data: Mapping[str, Any],
    parameters: Mapping[str, Any],
    **model: Any,
) -> dict[str, Any]:
    settings = _swept(parameters) if "depth" in sweeps else {}
    reference = min(parameters["reference"], data.get("train_limit", parameters["reference"]))
    job = {**data, **model, "train_limit": reference, "seed": parameters["seed"], "samples": False}
    run = measure(**job, criteria=[*CRITERIA, *settings], device=place.device, progress=place.progress)
    values = dict(zip([*CRITERIA, *settings], (result.value for result in run.criteria), strict=True))
    rows = [{"sweep": sweep, "criterion": key, "value": values[key]} for sweep in sweeps for key in CRITERIA]
    rows += [{"sweep": "parameter", **row, "value": values[spec]} for spec, row in settings.items()]
    if "depth" in sweeps:
        rows += [*_by_position(run), *_by_size(run, parameters)]
    about = {"model": name, "family": family, "data": data_name, "layers": len(run.layers), "neurons": run.neurons}
    about |= {"accuracy": run.accuracy, "inputs": run.inputs}
    return {"rows": [{**about, **row} for row in rows], "warnings": run.warnings}


def _swept(parameters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{name}:{key}={value}": {"criterion": name, "parameter": key, "setting": value}
        for name, (key, listed) in SWEEPS.items()
        for value in parameters[listed]
    }


def _by_position(run: Run) -> Iterator[dict[str, Any]]:
    for result in run.criteria[: len(CRITERIA)]:
        for at, layer in enumerate(run.layers):
            if layer.name in result.layers and result.name != "region":
                where = {"layer": layer.name, "position": at / max(1, len(run.layers) - 1)}
                yield {"sweep": "position", "criterion": result.name, **where, "value": result.layers[layer.name].value}


def _by_size(run: Run, parameters: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Random parts of the suite, from the stored neuron values."""
    rng = np.random.default_rng(parameters["seed"])
    draws = [
        (size, repeat, rng.choice(run.table.index, size, replace=False))
        for size in parameters["sizes"]
        for repeat in range(parameters["repeats"] if size < run.inputs else 0)
    ]
    for name in STRUCTURAL:
        criterion, met = restore_criterion(run, name), np.zeros(len(draws))
        assert isinstance(criterion, MCDCCriterion)
        for pair in criterion.store.shapes:
            indices, conditions, decisions = criterion.store.arrays(pair)
            for at, (_, _, chosen) in enumerate(draws):
                rows = np.isin(indices, chosen)
                met[at] += find_met_obligations(criterion.rule, conditions[rows], decisions[rows]).sum()
        for (size, repeat, _), count in zip(draws, met / (run[name].total or 1), strict=True):
            yield {"sweep": "size", "criterion": name, "inputs": size, "repeat": repeat, "value": float(count)}
        yield {"sweep": "size", "criterion": name, "repeat": 0, "value": run[name].value}
