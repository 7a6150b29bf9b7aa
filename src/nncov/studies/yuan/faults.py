"""`study faults`: does a criterion rise when a suite's inputs are made to fail?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.data.batch import index_range
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, UsageError
from nncov.studies.plan import Plan
from nncov.studies.steps import about, opened, pool_of, subject_of
from nncov.studies.tasks import Task, Workplace
from nncov.studies.yuan.panel import Panel, specs_of

CLEAN = "clean"
CHUNK = 256


def tasks(plan: Plan) -> list[Task]:
    return [_task(model, plan.of(model)) for model in plan.models]


def _task(model: Mapping[str, Any], plan: Plan) -> Task:
    plan.counts(size=2, repeats=1, reference=2)
    attacks = plan.parameters["attacks"]
    if not attacks or len({attack.name for attack in create_attacks(attacks)}) != len(create_attacks(attacks)):
        raise UsageError("attacks needs at least one, each of another name and with one budget.")
    sizes = {key: plan.parameters[key] for key in ("size", "repeats", "reference")}
    arguments = {**subject_of(model, plan), "sizes": sizes, "attacks": attacks, "criteria": specs_of(plan)}
    return Task(f"faults {model['name']}", attacked, arguments, about=about(model))


def attacked(
    place: Workplace, sizes: Mapping[str, int], attacks: list[str], criteria: list[str], **subject: Any
) -> dict[str, Any]:
    extractor, reference, suite = opened(place, subject, sizes["reference"])
    with extractor.running():
        pool = pool_of(extractor, suite)
        extractor.probe(pool)
    if not isinstance(pool.inputs, Tensor):
        raise NncovError("The faults study attacks pictures or other real values, and these are texts or a table.")
    # Repeats are disjoint parts of the data, so that their spread means something.
    size = min(sizes["size"], len(pool) // sizes["repeats"])
    if size < 2:
        raise NncovError(f"{sizes['repeats']} repeats need {2 * sizes['repeats']} inputs, and there are {len(pool)}.")
    chosen = np.random.default_rng(subject["seed"]).permutation(len(pool))[: size * sizes["repeats"]]
    pool = replace(pool.take(chosen.tolist()), indices=index_range(range(len(chosen))), names=None)
    pool = pool if extractor.labels_are_usable(suite) else replace(pool, labels=None)
    versions, remarks = {CLEAN: pool}, list[str]()
    for attack in create_attacks(attacks):
        # The paper's examples are floats. An input that the attack cannot break, or that fails anyway, stays.
        result = evaluate_attacks(extractor, replace(suite, _started=pool.split(CHUNK)), [attack], rounding=False)
        assert result.examples is not None
        x = InputRange.to_units(pool.inputs).float().clone()
        x[result.examples.source] = torch.from_numpy(result.examples.x).float()
        versions[attack.name] = replace(pool, inputs=x)
        remarks += [text for text in result.warnings if "exact=true" not in text]
    with extractor.running():
        panel = Panel(extractor, reference, criteria)
        rows = [
            {"suite": name, "repeat": repeat, **row}
            for name, version in versions.items()
            for repeat, part in enumerate(version.split(size))
            for row in panel.rows(part.split(CHUNK))
        ]
    return {"rows": rows, "warnings": list(dict.fromkeys([*remarks, *panel.warnings, *panel.problems()]))}
