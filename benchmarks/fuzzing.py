"""What each guide finds, how fast the fuzzer runs, and whether its memory stays flat."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from benchmarks.memory import peak_megabytes
from benchmarks.overhead import DEVICE, normalised, plain_loop

BUDGET, SEEDS, REPEATS = 30_000, 1000, 3
GUIDES = ("auto", "margin", "kmnc", "nlc")


def cifar() -> Iterator[Figure | str]:
    x, y = material.cifar("test")
    yield from _guides("ResNet-20", material.resnet20(), (x[:SEEDS], y[:SEEDS]), judge=material.resnet(56))


def mnist() -> Iterator[Figure | str]:
    x, y = material.mnist("t10k")
    yield from _guides("LeNet-5", material.lenet5(), (x[:SEEDS], y[:SEEDS]))


def photos() -> Iterator[Figure | str]:
    """A tenth of the seeds and of the budget, and one repeat."""
    model, x, y = material.photos("timm:resnet18.a1_in1k")
    yield from _guides("ResNet-18", model, (x[::5], y[::5]), BUDGET // 10, 1, GUIDES[:3])


def _guides(name, model, seeds, budget=BUDGET, repeats=REPEATS, guides=GUIDES, judge=None) -> Iterator[Figure | str]:
    found = {}
    for guide in (*guides, "none"):
        runs = []
        for seed in range(repeats):
            # Shrinking changes no count, so only the campaign that is shown is shrunk.
            shown = guide == "auto" and seed == 0
            job = {"budget": budget * (2 if guide == "none" else 1), "shrink": shown, "judge": judge if shown else None}
            runs.append(nncov.fuzz(model, seeds, guide=guide, seed=seed, device=DEVICE, **job))
            if shown:
                yield f"{name}, auto: {runs[0].seeds} seeds; {runs[0].naturalness}; sheet in {_sheet(name, runs[0])}"
        found[guide] = [run.distinct_failures for run in runs]
        yield f"{name}, {guide} at {runs[0].evaluations:,}: {found[guide]}; seeds {[run.seeds_broken for run in runs]}"
    halves = [
        [round(np.interp(budget, run.curve["evaluations"], run.curve[key])) for run in runs]
        for key in ("distinct_failures", "seeds_broken")
    ]
    yield f"{name}, none at {budget:,}: {halves[0]}; seeds {halves[1]}"
    ratios = [ours / theirs for ours, theirs in zip(found["auto"], found["none"], strict=True)]
    detail = f"the lowest of {np.round(ratios, 2).tolist()}"
    yield Figure(f"{name}, auto against the control at twice the budget", min(ratios), detail, at_least=1)


def _sheet(name: str, campaign) -> Path:
    """100 random findings, each to the right of its seed."""
    rows = np.random.default_rng(0).permutation(campaign.distinct_failures)[:100]
    pairs = np.concatenate([campaign.inputs.originals(rows), campaign.inputs.x[rows]], axis=2)
    sheet = Image.new("RGB", (10 * 200, 10 * 100), "white")
    for at, pair in enumerate(pairs):
        sheet.paste(Image.fromarray(pair).resize((192, 96), Image.Resampling.LANCZOS), (at % 10 * 200, at // 10 * 100))
    material.CACHE.mkdir(exist_ok=True)
    sheet.save(path := material.CACHE / f"findings-{name}.png")
    return path


def speed() -> Iterator[Figure]:
    x, y = material.cifar("test")
    for guide in ("auto", "nlc", "kmnc"):
        yield _speed("ResNet-20", material.resnet20(), (x[:SEEDS], y[:SEEDS]), guide, 4000, 100, 0.85)
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    yield _speed("ResNet-50", model, (x[:64], y[:64]), "nlc", 256, 32, 0.6)


def _speed(name, model, seeds, guide, budget, batch, target) -> Figure:
    module, ready = model.module.eval().to(DEVICE), normalised(model, seeds[0])
    ready, plain, ours = ready[torch.arange(budget) % len(ready)], [], []
    plain_loop(module, [ready[:batch]], batch)
    for seed in range(REPEATS):
        plain += median_seconds(lambda: plain_loop(module, [ready], batch), rounds=1)
        ours.append(
            nncov.fuzz(model, seeds, guide=guide, budget=budget, shrink=False, seed=seed, device=DEVICE).seconds
        )
    rates = [budget / statistics.median(times) for times in (ours, plain)]
    detail = f"{rates[0]:,.1f} mutants a second against {rates[1]:,.1f} inputs at batch {batch} on {DEVICE}"
    return Figure(f"{name}, fuzzing by {guide} against a plain loop", rates[0] / rates[1], detail, at_least=target)


def memory() -> Iterator[Figure]:
    material.lenet5()
    model = ["--model", "zoo:lenet5", "--weights", material.CACHE / "lenet5.safetensors"]
    seeds = ["--test", material.data_path("mnist/t10k-images-idx3-ubyte.gz"), "--limit", SEEDS]
    with tempfile.TemporaryDirectory() as scratch:
        short, long = (
            peak_megabytes("fuzz", *model, *seeds, "--budget", budget, "--out", Path(scratch, str(budget)))
            for budget in (BUDGET, 10 * BUDGET)
        )
    detail = f"{long:.0f} MB for {10 * BUDGET:,} evaluations against {short:.0f} MB for {BUDGET:,}"
    yield Figure("LeNet-5, peak memory of a campaign ten times as long", long / short, detail, at_most=1.10)
