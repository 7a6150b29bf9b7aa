"""What comes after measuring: minimising, gaps, ranking and the report."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from benchmarks.memory import peak_megabytes, resnet20_flags
from nncov.criteria.registry import create_criterion


def minimizing() -> Iterator[Figure]:
    model, test, subsets = material.resnet20(), material.data_path("cifar10/test.npz"), []
    with tempfile.TemporaryDirectory() as scratch:
        profile, out = Path(scratch, "train.profile"), Path(scratch, "small.npz")
        nncov.fit(model, material.cifar("train-0")).save(profile)
        job = {"profile": profile, "criteria": ["kmnc", "tknc"]}
        measuring, choosing = median_seconds(
            lambda: nncov.measure(model, test, **job),
            lambda: subsets.append(nncov.minimize(model, test, out=out, **job)),
        )
        flags = ["--test", test, "--profile", profile, "-c", "kmnc", "-c", "tknc", "--out", out]
        peak = peak_megabytes("minimize", *resnet20_flags(), *flags)
    detail = f"{choosing:.1f} s against {measuring:.1f} s, writing included; keeps {len(subsets[0].kept):,} of 10,000"
    yield Figure("ResNet-20, minimising against measuring", choosing / measuring, detail, at_most=2)
    yield Figure("ResNet-20, minimising's peak memory against 2 GB", peak / 2000, f"{peak:.0f} MB", at_most=1)


def gaps() -> Iterator[str]:
    head, (known, _), (traces, labels) = _last_layer()
    region, rng = create_criterion("region"), np.random.default_rng(0)
    region.fit(nncov.fit(head, known)._reference)
    empty = region.fresh().state() | {"anchors": region.state()["anchors"]}

    def named(pool: np.ndarray, size: int) -> set[int]:
        region.load_state(empty)
        region.update(nncov.Activations({}, traces[rng.choice(pool, size, replace=False)]))
        return {gap["classes"][0]["class"] for gap in region.result().details["gaps"]}

    for size, draws in {200: 100, 500: 100, 5000: 1}.items():
        right = sum(named(np.flatnonzero(labels < 5), size) == {5, 6, 7, 8, 9} for _ in range(draws))
        yield f"Gaps, {size:,} inputs of classes 0 to 4: exactly the other five named in {right} of {draws} draws"
    for size, draws in {500: 200, 5000: 20}.items():
        alarms = sum(bool(named(np.arange(len(labels)), size)) for _ in range(draws))
        yield f"Gaps, {size:,} random inputs: any gap in {alarms} of {draws} draws"


def ranking() -> Iterator[str]:
    head, (known, _), test = _last_layer()
    for by in ("gini", "margin", "entropy", "dsa", "lsa", "mdsa", "random"):
        yield f"APFD by {by}: {nncov.rank(head, test, by=by, train=known).apfd:.4f}"
    whole = nncov.rank(material.resnet20(), material.cifar("test"), by="coverage", train=material.cifar("train-0"))
    yield f"APFD by coverage (kmnc): {whole.apfd:.4f}; 95% of random orders: {np.round(whole.apfd_random, 3)}"


def report() -> Iterator[Figure]:
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    with tempfile.TemporaryDirectory() as scratch:
        run, page = Path(scratch, "run.nncov"), Path(scratch, "report.html")
        nncov.measure(model, (x[1::2], y[1::2]), train=(x[::2], y[::2])).save(run)
        start = time.perf_counter()
        nncov.report(run, html=page)
        seconds, size = time.perf_counter() - start, page.stat().st_size / 1e6
        detail = f"{size:.2f} MB, made in {seconds:.1f} s from a run file of {run.stat().st_size / 1e6:.0f} MB"
    yield Figure("ResNet-50, size of the report against 5 MB", size / 5, detail, at_most=1)


def _last_layer():
    """Traces and logits are all that these need, so the rest of the network runs only once."""
    model = material.resnet20()
    sets = [(material.traces(model, x)[0], y) for x, y in map(material.cifar, ("train-0", "test"))]
    return model.module.linear, *sets
