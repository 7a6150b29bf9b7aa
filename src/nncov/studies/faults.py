"""`study faults` asks whether a criterion rises when a suite's inputs are made to fail, after Yuan et al."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.data.batch import Batch, index_range
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, ResultWarning, UsageError
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import build_setup, load_setup, model_labels, read_into_memory
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import ModelEntry, SampleSize
from nncov.studies.common.suite_scorer import BATCH_SIZE, CriteriaParameters, SuiteScorer

CLEAN_SUITE = "clean"
# This warning advises a stronger attack, but the study runs the paper's attacks on purpose.
_IGNORED_WARNING = "saturated-loss"


class FaultsParameters(CriteriaParameters):
    """Holds the parameters of the faults study."""

    size: SampleSize
    """The number of inputs in each suite."""
    attacks: list[str]


def build_jobs(plan: StudyPlan[FaultsParameters]) -> list[Job]:
    """Return one job for each model."""
    return [_build_job(model, plan) for model in plan.models]


def _build_job(model: ModelEntry, plan: StudyPlan[FaultsParameters]) -> Job:
    parameters = plan.parameters_for(model)
    names = [attack.name for attack in create_attacks(parameters.attacks)]
    if not parameters.attacks or len(set(names)) < len(names):
        raise UsageError(
            "The plan's `attacks` must list at least one attack, each of another name and with one budget."
        )
    settings = {
        "sizes": {"size": parameters.size, "repeats": parameters.repeats, "reference": parameters.reference},
        "attacks": parameters.attacks,
        "criteria": parameters.criterion_specs(),
    }
    return Job(f"faults {model.name}", SCORE_ATTACKED_SUITES, build_setup(model, plan), settings, model_labels(model))


def score_attacked_suites(context: JobContext) -> JobResult:
    """Score clean suites, and the same suites after each attack, with every criterion."""
    sizes = context.settings["sizes"]
    extractor, reference, test = load_setup(context, sizes["reference"])
    with extractor.running():
        data = read_into_memory(extractor, test)
        extractor.probe(data)
    if not isinstance(data.inputs, Tensor):
        raise NncovError("The faults study attacks images or other real values, and these are texts or a table.")
    clean = _draw_inputs(data, sizes["size"], sizes["repeats"], context.setup["seed"])
    del data  # The whole test set may be large.
    if not extractor.labels_are_usable(test):
        clean = replace(clean, labels=None)

    versions = {CLEAN_SUITE: clean}
    warnings: list[str] = []
    for attack in create_attacks(context.settings["attacks"]):
        # The paper's examples are floats. An input that the attack cannot break, or that fails anyway, stays as it is.
        report = evaluate_attacks(extractor, replace(test, _started=clean.split(BATCH_SIZE)), [attack], rounding=False)
        assert report.examples is not None
        inputs = InputRange.to_units(clean.inputs).float().clone()
        inputs[report.examples.source] = torch.from_numpy(report.examples.x).float()
        versions[attack.name] = replace(clean, inputs=inputs)
        warnings += [warning for warning in report.warnings if ResultWarning.of(warning).code != _IGNORED_WARNING]

    rows: list[Row] = []
    with extractor.running():
        scorer = SuiteScorer(extractor, reference, context.settings["criteria"])
        for name, version in versions.items():
            for repeat, suite in enumerate(version.split(len(clean) // sizes["repeats"])):
                score = scorer.score(suite.split(BATCH_SIZE))
                suite_columns = {"suite": name, "repeat": repeat, "inputs": score.inputs, "wrong": score.failures}
                rows += [{**suite_columns, **row} for row in score.rows]
    return rows_result(rows, dict.fromkeys([*warnings, *scorer.warnings()]))


SCORE_ATTACKED_SUITES = JobKind("attacked", score_attacked_suites)


def _draw_inputs(data: Batch, size: int, repeats: int, seed: int) -> Batch:
    """Draw up to `size` inputs for each repeat. Repeats share no input, so that their spread means something."""
    size = min(size, len(data) // repeats)
    if size < 2:
        raise NncovError(f"{repeats} repeats need {2 * repeats} inputs, and there are {len(data)}. Give more inputs.")
    chosen = np.random.default_rng(seed).permutation(len(data))[: size * repeats]
    return replace(data.take(chosen.tolist()), indices=index_range(range(len(chosen))), names=None)
