"""The tasks of `study correlation`. Each takes only what decides its result, so that additions redo nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from nncov.adversarial.attacks import create_attacks
from nncov.errors import NncovError, UsageError, suggest_choice
from nncov.io.user_code import load_object, names_user_code
from nncov.studies.dong import work
from nncov.studies.dong.work import ATTACKS, CRITERIA
from nncov.studies.plan import TRAINING_KEYS, Plan
from nncov.studies.steps import about, criteria_of, subject_of
from nncov.studies.tasks import Task

BASE = "base"
_CLEVER = ("clever_inputs", "clever_batches", "clever_samples", "clever_rivals")


def tasks(plan: Plan) -> list[Task]:
    """Base model by base model, so that an interrupted study holds whole ones."""
    return [task for model in plan.models for task in _of_model(model, _checked(plan.of(model)))]


def _checked(plan: Plan) -> Plan:
    plan.counts(reference=2, suite=1, pgd_inputs=1, retraining_inputs=2, retraining_epochs=1)
    plan.counts(**dict.fromkeys(_CLEVER, 1))
    given = plan.parameters
    for key in ("examples", "attacked"):
        if given[key].keys() != set(ATTACKS) or not all(type(n) is int and n >= 3 for n in given[key].values()):
            raise UsageError(f"{key} takes a whole number from 3 for each of {', '.join(ATTACKS)}.")
    if not all(type(floor) in (int, float) and 0 <= floor <= 1 for floor in given["floors"].values()):
        raise UsageError("floors takes an accuracy from 0 to 1 for each data set, as in mnist = 0.95.")
    if not 0 <= given["adversarial_share"] <= 0.9:
        raise UsageError("adversarial-share must be from 0 to 0.9.")
    criteria_of(given["extra_criteria"])
    for spec in given["metrics"]:
        if not (names_user_code(spec, ()) and callable(load_object(spec))):
            raise NncovError(f"The metric '{spec}' is no function. Name one as file.py:function.")
    return plan


def attacks_of(plan: Plan, data: str) -> dict[str, list[str]]:
    tables = plan.parameters["attacks"]
    if not isinstance(own := tables.get(data, {}), Mapping) or not isinstance(tables["default"], Mapping):
        raise UsageError(
            f"attacks.{data} must be a table, with a list of attacks for any of {', '.join(ATTACKS)}, pgd."
        )
    for key in own.keys() - {*ATTACKS, "pgd"}:
        raise UsageError(f"attacks.{data} has an unknown key '{key}'. {suggest_choice(key, [*ATTACKS, 'pgd'])}")
    found = {**tables["default"], **own}
    for key in (*ATTACKS, "pgd"):
        specs = found.get(key)
        if not (isinstance(specs, list) and specs and len(create_attacks(specs)) == len(specs)):
            raise UsageError(f"attacks.{data}.{key} must be a list of attacks, each with one budget.")
    return found


def _of_model(model: Mapping[str, Any], plan: Plan) -> Iterator[Task]:
    given, name, attacks = plan.parameters, model["name"], attacks_of(plan, model["data"])
    base = subject_of(model, plan)

    def task(what: str, function: Any, variant: str, suffix: str = "", **arguments: Any) -> Task:
        title = f"{what} {name}" + f" ({variant})" * (variant != BASE)
        return Task(title, function, arguments, suffix, {**about(model), "variant": variant})

    def measured(variant: str, subject: Mapping[str, Any], **added: Task) -> Iterator[Task]:
        sizes = {"reference": given["reference"], "size": given["suite"], **subject, **added}
        floor = given["floors"].get(model["data"])
        yield task("cover", work.covered, variant, criteria=list(CRITERIA), floor=floor, **sizes)
        for spec in given["extra_criteria"]:
            yield task(f"cover by {spec}", work.covered_by, variant, criterion=spec, **sizes)
        yield task("estimate", work.estimated, variant, sizes=[given[key] for key in _CLEVER], **subject)
        yield task("pgd", work.withstood, variant, attacks=attacks["pgd"], size=given["pgd_inputs"], **subject)
        for spec in given["metrics"]:
            yield task(f"score by {spec}", work.scored, variant, metric=spec, size=given["suite"], **subject)

    def attacking(what: str, role: str, sizes: Mapping[str, int]) -> dict[str, Task]:
        how = {"role": role, **base}
        return {a: task(what, work.attacked, a, ".npz", attacks=attacks[a], size=sizes[a], **how) for a in ATTACKS}

    on_test = attacking("attack", "test", given["attacked"])
    # From training images. The paper perturbs test images, which leaks them into the retrained models.
    on_train = attacking("make examples for", "train", given["examples"])
    yield from on_test.values()
    yield from measured(BASE, base, **on_test)
    for attack in ATTACKS:
        how = {**base, **_retraining(model, given), "examples": on_train[attack], "share": given["adversarial_share"]}
        weights = task("retrain", work.retrained, attack, ".safetensors", **how)
        yield from measured(attack, {**base, "weights": weights})
        yield task("compare", work.compared, attack, defended=weights, size=given["suite"], **base)


def _retraining(model: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: model[key] for key in TRAINING_KEYS if key in model}
    if not given["from_scratch"]:
        tuning = {"epochs": given["retraining_epochs"], "learning_rate": given["retraining_rate"]}
        return {**own, **tuning, "size": given["retraining_inputs"]}
    if "epochs" not in model:
        raise UsageError(f"To retrain '{model['name']}' from scratch, give it `epochs`; or set from-scratch = false.")
    return {**own, "weights": model.get("weights"), "size": given["retraining_inputs"]}
