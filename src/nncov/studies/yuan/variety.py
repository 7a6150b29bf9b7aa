"""`study diversity`: does a criterion tell real inputs from many copies of a few?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, index_range
from nncov.data.suite import Suite
from nncov.errors import NncovError
from nncov.models.zoo.generator import LATENT_SIZE, Generator
from nncov.studies.plan import Plan
from nncov.studies.steps import about, opened, pool_of, subject_of
from nncov.studies.tasks import Task, Workplace
from nncov.studies.variation import Rng, variation_for
from nncov.studies.yuan.panel import Panel, specs_of

CHUNK = 256
MIN_INPUTS = 40
# The graded series: by how much the sources, and the classes, are fewer than they could be.
FEWER_SOURCES, FEWER_CLASSES = (1, 3, 10, 30), (1, 2, 5)


@dataclass(frozen=True)
class Recipe:
    name: str
    rows: np.ndarray
    """Of the pool. They may repeat."""
    copies: bool = False


def tasks(plan: Plan) -> list[Task]:
    return [_task(model, plan.of(model)) for model in plan.models]


def _task(model: Mapping[str, Any], plan: Plan) -> Task:
    plan.counts(size=MIN_INPUTS, sources=1, graded=10, repeats=1, reference=2)
    sizes = {key: plan.parameters[key] for key in ("size", "sources", "graded", "repeats", "reference")}
    arguments = {**subject_of(model, plan), "sizes": sizes, "criteria": specs_of(plan)}
    return Task(f"diversity {model['name']}", varied, arguments, about=about(model))


def varied(place: Workplace, sizes: Mapping[str, int], criteria: list[str], **subject: Any) -> dict[str, Any]:
    extractor, reference, suite = opened(place, subject, sizes["reference"])
    generating, rows = extractor.reader.arity.least == 2, list[dict[str, Any]]()
    with extractor.running():
        if isinstance(extractor.runner.module, Generator):
            reference, pool = _latent(extractor, extractor.runner.module.classes, sizes)
        else:
            pool = pool_of(extractor, suite)
        variation = variation_for(extractor, pool.take(slice(1024)))
        if variation is None or len(pool) < MIN_INPUTS or (generating and pool.labels is None):
            raise NncovError(
                f"The study needs {MIN_INPUTS} pictures, texts, rows or vectors, with classes for a generator. "
                f"The suite has {len(pool):,} inputs; check its kind too."
            )
        panel, kind = Panel(extractor, reference, criteria), "generator" if generating else variation.kind
        labels = np.zeros(len(pool), int) if pool.labels is None else pool.labels.numpy()
        scored: dict[bytes, list[dict[str, Any]]] = {}
        for repeat in range(sizes["repeats"]):
            rng = np.random.default_rng([subject["seed"], repeat])
            main = _generated(labels, sizes["size"], rng) if generating else _copied(labels, sizes, rng)
            for recipe in [*main, *_graded(labels, min(sizes["graded"], len(pool)), rng)]:
                facts = {"sources": len(np.unique(recipe.rows)), "classes": len(np.unique(labels[recipe.rows]))}
                batches = (variation.as_in_paper(b, rng) if recipe.copies else b for b in _stream(pool, recipe.rows))
                # A suite that is the whole pool is the same in every repeat.
                key = rng.bytes(16) if recipe.copies else recipe.rows.tobytes()
                scored[key] = scored.get(key) or list(panel.rows(batches, **facts))
                rows += [{"kind": kind, "suite": recipe.name, "repeat": repeat, **row} for row in scored[key]]
            if place.progress:
                place.progress("Repeats", repeat + 1, sizes["repeats"])
    return {"rows": rows, "warnings": [*panel.warnings, *panel.problems()]}


def _stream(pool: Batch, rows: np.ndarray) -> Iterator[Batch]:
    for start in range(0, len(rows), CHUNK):
        batch = pool.take(rows[start : start + CHUNK].tolist())
        yield replace(batch, indices=index_range(range(start, start + len(batch))))


def _copied(labels: np.ndarray, sizes: Mapping[str, int], rng: Rng) -> list[Recipe]:
    test = np.sort(rng.permutation(len(labels))[: sizes["size"]])
    few = rng.choice(test, min(sizes["sources"], len(test) // 2), replace=False)
    return [Recipe("test", test), *(Recipe(f"x{n}", np.resize(few, n * len(test)), True) for n in (10, 1))]


def _generated(labels: np.ndarray, size: int, rng: Rng) -> list[Recipe]:
    order, classes = rng.permutation(len(labels)), rng.permutation(np.unique(labels))
    recipes = [Recipe("full", order[:size])]
    for part in (2, 10):
        narrow = order[np.isin(labels[order], classes[: max(1, len(classes) // part)])]
        count = min(len(narrow), min(size, len(order)) // part)
        recipes += [Recipe(f"inputs/{part}", order[:count]), Recipe(f"classes/{part}", narrow[:count])]
    return recipes


def _graded(labels: np.ndarray, size: int, rng: Rng) -> Iterator[Recipe]:
    """Suites of one size. All are copies, so that they differ in their sources and not in their noise."""
    classes = np.unique(labels)
    for kept in dict.fromkeys(max(1, len(classes) // fewer) for fewer in FEWER_CLASSES):
        for fewer in FEWER_SOURCES:
            allowed = np.flatnonzero(np.isin(labels, rng.choice(classes, kept, replace=False)))
            yield Recipe("graded", np.resize(rng.permutation(allowed)[: max(2, size // fewer)], size), True)


def _latent(extractor: ActivationExtractor, classes: int, sizes: Mapping[str, int]) -> tuple[Suite, Batch]:
    """The zoo's generator learnt from pictures, but is given standard normal vectors."""
    rng = np.random.default_rng(extractor.options.seed)

    def drawn(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(rng.standard_normal((count, LATENT_SIZE), np.float32)), torch.arange(count) % classes

    reference, (z, y) = extractor.reader.open_other(drawn(sizes["reference"])), drawn(2 * sizes["size"])
    return reference, Batch(z, index_range(range(len(z))), y, made_for_model=True)
