"""`study diversity` asks whether a criterion tells real inputs from many copies of a few, after Yuan et al."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, StrictInt

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, index_range
from nncov.data.suite import Suite
from nncov.errors import NncovError
from nncov.models.zoo.generator import LATENT_SIZE, Generator
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job, JobContext, JobKind, JobResult, rows_result
from nncov.studies.common.model_setup import build_setup, load_setup, model_labels, read_into_memory
from nncov.studies.common.perturbations import choose_perturber
from nncov.studies.common.plan import StudyPlan
from nncov.studies.common.plan_schema import Count, ModelEntry
from nncov.studies.common.suite_scorer import BATCH_SIZE, CriteriaParameters, SuiteScorer

MIN_INPUTS = 40
# The graded suites have this many times fewer source inputs, and fewer classes, than they could have.
SOURCE_DIVISORS = (1, 3, 10, 30)
CLASS_DIVISORS = (1, 2, 5)
# A perturber learns the range and the spread of the inputs from this many of them.
_PERTURBER_SAMPLE_SIZE = 1024


class DiversityParameters(CriteriaParameters):
    """Holds the parameters of the diversity study."""

    size: Annotated[StrictInt, Field(ge=MIN_INPUTS)]
    """The number of inputs in the test suite."""
    sources: Count
    """The number of inputs that the suites x1 and x10 are copies of."""
    graded: Annotated[StrictInt, Field(ge=10)]
    """The number of inputs in each graded suite."""


@dataclass(frozen=True)
class DrawnSuite:
    """A drawn suite is a list of indices into the test data, which may repeat."""

    name: str
    indices: np.ndarray
    perturbed: bool = False
    """Whether the suite holds perturbed copies of those inputs."""


def build_jobs(plan: StudyPlan[DiversityParameters]) -> list[Job]:
    """Return one job for each model."""
    return [_build_job(model, plan) for model in plan.models]


def _build_job(model: ModelEntry, plan: StudyPlan[DiversityParameters]) -> Job:
    parameters = plan.parameters_for(model)
    sizes = {
        "size": parameters.size,
        "sources": parameters.sources,
        "graded": parameters.graded,
        "repeats": parameters.repeats,
        "reference": parameters.reference,
    }
    settings = {"sizes": sizes, "criteria": parameters.criterion_specs()}
    return Job(f"diversity {model.name}", SCORE_DRAWN_SUITES, build_setup(model, plan), settings, model_labels(model))


def score_drawn_suites(context: JobContext) -> JobResult:
    """Draw suites of known diversity for one model, and score each with every criterion."""
    sizes = context.settings["sizes"]
    extractor, reference, test = load_setup(context, sizes["reference"])
    is_generator = extractor.reader.arity.least == 2  # A generator takes a latent vector and a class.
    rows: list[Row] = []
    with extractor.running():
        if isinstance(extractor.runner.module, Generator):
            reference, data = _draw_latent_vectors(extractor, extractor.runner.module.classes, sizes)
        else:
            data = read_into_memory(extractor, test)
        perturber = choose_perturber(extractor, data.take(slice(_PERTURBER_SAMPLE_SIZE)))
        if perturber is None or len(data) < MIN_INPUTS or (is_generator and data.labels is None):
            raise NncovError(
                f"The study needs {MIN_INPUTS} images, texts, rows or vectors, with classes for a generator. "
                f"The suite has {len(data):,} inputs; check its kind too."
            )
        scorer = SuiteScorer(extractor, reference, context.settings["criteria"])
        input_kind = "generator" if is_generator else perturber.input_kind
        labels = np.zeros(len(data), int) if data.labels is None else data.labels.numpy()
        # A suite that is all of the data is the same in every repeat, and is scored once.
        rows_by_suite: dict[bytes, list[Row]] = {}
        for repeat in range(sizes["repeats"]):
            rng = np.random.default_rng([context.setup["seed"], repeat])
            for suite in _draw_suites(labels, sizes, is_generator, rng):
                batches = _iter_batches(data, suite.indices)
                if suite.perturbed:
                    cache_key = rng.bytes(16)  # Perturbed copies are never the same twice.
                    batches = (perturber.perturb_as_in_paper(batch, rng) for batch in batches)
                else:
                    cache_key = suite.indices.tobytes()
                if cache_key not in rows_by_suite:
                    rows_by_suite[cache_key] = _score_suite(scorer, batches, suite, labels)
                suite_labels = {"kind": input_kind, "suite": suite.name, "repeat": repeat}
                rows += [{**suite_labels, **row} for row in rows_by_suite[cache_key]]
            if context.progress:
                context.progress("Repeats", repeat + 1, sizes["repeats"])
    return rows_result(rows, scorer.warnings())


SCORE_DRAWN_SUITES = JobKind("varied", score_drawn_suites)


def _score_suite(scorer: SuiteScorer, batches: Iterator[Batch], suite: DrawnSuite, labels: np.ndarray) -> list[Row]:
    """Return each criterion's value beside the measures of the suite's real diversity."""
    score = scorer.score(batches)
    measures = {
        "inputs": score.inputs,
        "sources": len(np.unique(suite.indices)),
        "classes": len(np.unique(labels[suite.indices])),
        "diversity": score.diversity.value(),
    }
    return [{**measures, **row} for row in score.rows]


def _iter_batches(data: Batch, indices: np.ndarray) -> Iterator[Batch]:
    """Yield the inputs at `indices`, numbered from 0."""
    for start in range(0, len(indices), BATCH_SIZE):
        batch = data.take(indices[start : start + BATCH_SIZE].tolist())
        yield replace(batch, indices=index_range(range(start, start + len(batch))))


def _draw_suites(
    labels: np.ndarray, sizes: Mapping[str, int], is_generator: bool, rng: np.random.Generator
) -> list[DrawnSuite]:
    """Draw the suites of one repeat: the paper's, and then the graded ones."""
    if is_generator:
        suites = _draw_generator_suites(labels, sizes["size"], rng)
    else:
        suites = _draw_copy_suites(len(labels), sizes["size"], sizes["sources"], rng)
    return suites + _draw_graded_suites(labels, min(sizes["graded"], len(labels)), rng)


def _draw_copy_suites(input_count: int, size: int, source_count: int, rng: np.random.Generator) -> list[DrawnSuite]:
    """Draw a test suite, and suites of ten times and once its size that are copies of a few of its inputs."""
    test = np.sort(rng.permutation(input_count)[:size])
    sources = rng.choice(test, min(source_count, len(test) // 2), replace=False)
    return [
        DrawnSuite("test", test),
        DrawnSuite("x10", np.resize(sources, 10 * len(test)), perturbed=True),
        DrawnSuite("x1", np.resize(sources, len(test)), perturbed=True),
    ]


def _draw_generator_suites(labels: np.ndarray, size: int, rng: np.random.Generator) -> list[DrawnSuite]:
    """Draw a full suite, smaller suites, and suites of those smaller sizes that have fewer classes too."""
    shuffled = rng.permutation(len(labels))
    classes = rng.permutation(np.unique(labels))
    suites = [DrawnSuite("full", shuffled[:size])]
    for divisor in (2, 10):
        kept_classes = classes[: max(1, len(classes) // divisor)]
        in_kept_classes = shuffled[np.isin(labels[shuffled], kept_classes)]
        count = min(len(in_kept_classes), min(size, len(shuffled)) // divisor)
        suites.append(DrawnSuite(f"inputs/{divisor}", shuffled[:count]))
        suites.append(DrawnSuite(f"classes/{divisor}", in_kept_classes[:count]))
    return suites


def _draw_graded_suites(labels: np.ndarray, size: int, rng: np.random.Generator) -> list[DrawnSuite]:
    """Draw suites of one size. All are perturbed, so that they differ in their sources and not in their noise."""
    classes = np.unique(labels)
    suites = []
    for class_count in dict.fromkeys(max(1, len(classes) // divisor) for divisor in CLASS_DIVISORS):
        for divisor in SOURCE_DIVISORS:
            candidates = np.flatnonzero(np.isin(labels, rng.choice(classes, class_count, replace=False)))
            sources = rng.permutation(candidates)[: max(2, size // divisor)]
            suites.append(DrawnSuite("graded", np.resize(sources, size), perturbed=True))
    return suites


def _draw_latent_vectors(extractor: ActivationExtractor, classes: int, sizes: Mapping[str, int]) -> tuple[Suite, Batch]:
    """Draw the reference and the test data for the zoo's generator, which learns from images but takes vectors."""
    rng = np.random.default_rng(extractor.options.seed)

    def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(rng.standard_normal((count, LATENT_SIZE), np.float32)), torch.arange(count) % classes

    reference = extractor.reader.open_other(draw(sizes["reference"]))
    vectors, labels = draw(2 * sizes["size"])
    return reference, Batch(vectors, index_range(range(len(vectors))), labels, made_for_model=True)
