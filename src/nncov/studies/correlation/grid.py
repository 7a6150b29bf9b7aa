"""Lists the jobs of the correlation study. Each takes only what decides its result, so that additions redo nothing."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, Field, StrictBool, StrictInt

from nncov.adversarial.attacks import create_attacks
from nncov.errors import NncovError, UsageError
from nncov.io.user_code import load_object, names_user_code
from nncov.studies.common.jobs import Job, JobKind
from nncov.studies.common.model_setup import build_setup, load_criteria, model_labels
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import Count, ModelEntry, Number, SampleSize, StudyParameters, require_known_key
from nncov.studies.correlation import measurements
from nncov.studies.correlation.measurements import ATTACKS, CRITERIA

BASE_VARIANT = "base"
"""The variant of a model that was not retrained. The other variants are named after their attacks."""

_ALL_ATTACKS = (*ATTACKS, "pgd")
_AttackName = Annotated[str, AfterValidator(partial(require_known_key, known_keys=ATTACKS))]
_AttackNameOrPgd = Annotated[str, AfterValidator(partial(require_known_key, known_keys=_ALL_ATTACKS))]
_InputsByAttack = dict[_AttackName, Annotated[StrictInt, Field(ge=3)]]


class CorrelationParameters(StudyParameters):
    """Holds the parameters of the correlation study."""

    suite: Count
    """The number of test inputs that coverage and the defence metrics are measured on."""
    examples: _InputsByAttack
    """The number of training inputs that each attack makes examples of, for retraining."""
    attacked: _InputsByAttack
    """The number of test inputs that each attack is measured on."""
    attacks: dict[str, dict[_AttackNameOrPgd, list[str]]]
    """For each data set, and as "default", the strengths of each attack."""
    from_scratch: StrictBool
    retraining_inputs: SampleSize
    retraining_epochs: Count
    retraining_rate: Number
    adversarial_share: Annotated[Number, Field(ge=0, le=0.9)]
    clever_inputs: Count
    clever_batches: Count
    clever_samples: Count
    clever_rivals: Count
    pgd_inputs: Count
    floors: dict[str, Annotated[Number, Field(ge=0, le=1)]]
    """For each data set, the accuracy below which a model is left out when the analyses are repeated."""
    extra_criteria: list[str]
    metrics: list[str]

    def attacks_for(self, data: str) -> dict[str, list[str]]:
        """Return the specs of each attack's strengths on one data set."""
        attacks = {**self.attacks["default"], **self.attacks.get(data, {})}
        for name in _ALL_ATTACKS:
            specs = attacks.get(name)
            if not specs or len(create_attacks(specs)) != len(specs):
                raise UsageError(f"attacks.{data}.{name} must be a list of attacks, each with one budget.")
        return attacks


def build_jobs(plan: StudyPlan[CorrelationParameters]) -> list[Job]:
    """Return the jobs of one base model after another, so that an interrupted study holds whole models."""
    return [job for model in plan.models for job in _ModelJobBuilder(model, plan).build()]


class _ModelJobBuilder:
    """Builds the jobs of one base model and of its three retrained variants."""

    def __init__(self, model: ModelEntry, plan: StudyPlan[CorrelationParameters]) -> None:
        self._model = model
        self._parameters = plan.parameters_for(model)
        _check_user_code(self._parameters)
        self._attacks = self._parameters.attacks_for(model.data)
        self._base_setup = build_setup(model, plan)

    def build(self) -> Iterator[Job]:
        parameters = self._parameters
        test_attacks = {name: self._attack_job("attack", name, "test", parameters.attacked[name]) for name in ATTACKS}
        yield from test_attacks.values()
        yield from self._measurement_jobs(BASE_VARIANT, self._base_setup, test_attacks)
        for attack in ATTACKS:
            retraining = self._retraining_job(attack)
            yield from self._measurement_jobs(attack, {**self._base_setup, "weights": retraining}, {})
            settings = {"defended": retraining, "size": parameters.suite}
            yield self._job("compare", measurements.MEASURE_DEFENCE, attack, self._base_setup, settings)

    def _job(
        self, action: str, kind: JobKind, variant: str, setup: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> Job:
        name = f"{action} {self._model.name}"
        if variant != BASE_VARIANT:
            name += f" ({variant})"
        return Job(name, kind, setup, settings, {**model_labels(self._model), "variant": variant})

    def _attack_job(self, action: str, attack: str, split: str, size: int) -> Job:
        settings = {"role": split, "attacks": self._attacks[attack], "size": size}
        return self._job(action, measurements.MAKE_EXAMPLES, attack, self._base_setup, settings)

    def _retraining_job(self, attack: str) -> Job:
        """Return the job that fine-tunes the model on an attack's examples, or trains it again with them."""
        model = self._model
        parameters = self._parameters
        setup = {**self._base_setup, **model.training_options()}
        if not parameters.from_scratch:
            setup["epochs"] = parameters.retraining_epochs
            setup["learning_rate"] = parameters.retraining_rate
        elif model.epochs is None:
            raise UsageError(f"To retrain '{model.name}' from scratch, give it `epochs`; or set from-scratch = false.")
        else:
            setup["weights"] = model.weights
        # The paper perturbs test images, which leaks them into the retrained models.
        examples = self._attack_job("make examples for", attack, "train", parameters.examples[attack])
        settings = {"examples": examples, "share": parameters.adversarial_share, "size": parameters.retraining_inputs}
        return self._job("retrain", measurements.RETRAIN, attack, setup, settings)

    def _measurement_jobs(self, variant: str, setup: Mapping[str, Any], examples: Mapping[str, Job]) -> Iterator[Job]:
        """Yield the jobs that measure one variant. Coverage is also measured with each attack's `examples` added."""
        parameters = self._parameters

        def job(action: str, kind: JobKind, settings: Mapping[str, Any]) -> Job:
            return self._job(action, kind, variant, setup, settings)

        suites = {"reference": parameters.reference, "size": parameters.suite, **examples}
        floor = parameters.floors.get(self._model.data)
        yield job("cover", measurements.MEASURE_COVERAGE, {"criteria": list(CRITERIA), "floor": floor, **suites})
        for spec in parameters.extra_criteria:
            yield job(f"cover by {spec}", measurements.MEASURE_EXTRA_CRITERION, {"criterion": spec, **suites})
        clever_sizes = [
            parameters.clever_inputs,
            parameters.clever_batches,
            parameters.clever_samples,
            parameters.clever_rivals,
        ]
        yield job("estimate", measurements.MEASURE_ROBUSTNESS, {"sizes": clever_sizes})
        yield job("pgd", measurements.MEASURE_PGD, {"attacks": self._attacks["pgd"], "size": parameters.pgd_inputs})
        for spec in parameters.metrics:
            yield job(f"score by {spec}", measurements.MEASURE_USER_METRIC, {"metric": spec, "size": parameters.suite})


def _check_user_code(parameters: CorrelationParameters) -> None:
    """Load the extra criteria and metrics, so that a wrong one does not wait for the training."""
    load_criteria(parameters.extra_criteria)
    for spec in parameters.metrics:
        if not names_user_code(spec, ()) or not callable(load_object(spec)):
            raise NncovError(f"The metric '{spec}' is not a function. Name one as file.py:function.")
