"""Measures what each guide finds, how fast the fuzzer runs, and whether its memory stays flat."""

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

BUDGET = 30_000
SEEDS = 1000
REPEATS = 3
GUIDES = ("auto", "margin", "kmnc", "nlc")


def cifar() -> Iterator[Figure | str]:
    x, y = material.cifar("test")
    yield from _compare_guides("ResNet-20", material.resnet20(), (x[:SEEDS], y[:SEEDS]), judge=material.resnet(56))


def mnist() -> Iterator[Figure | str]:
    x, y = material.mnist("t10k")
    yield from _compare_guides("LeNet-5", material.lenet5(), (x[:SEEDS], y[:SEEDS]))


def photos() -> Iterator[Figure | str]:
    """Photos are slow to run, so this uses fewer seeds, a tenth of the budget and one repeat."""
    model, x, y = material.photos("timm:resnet18.a1_in1k")
    yield from _compare_guides("ResNet-18", model, (x[::5], y[::5]), budget=BUDGET // 10, repeats=1, guides=GUIDES[:3])


def _compare_guides(
    name, model, seeds, budget=BUDGET, repeats=REPEATS, guides=GUIDES, judge=None
) -> Iterator[Figure | str]:
    """Count each guide's distinct failures, and compare `auto` with the unguided fuzzer at twice the budget."""
    failure_counts = {}
    for guide in (*guides, "none"):
        guide_budget = 2 * budget if guide == "none" else budget
        campaigns = []
        for repeat in range(repeats):
            # Shrinking changes no count, so only the campaign that is shown is shrunk.
            is_shown = guide == "auto" and repeat == 0
            options = {"budget": guide_budget, "shrink": is_shown, "judge": judge if is_shown else None}
            campaign = nncov.fuzz(model, seeds, guide=guide, seed=repeat, device=DEVICE, **options)
            campaigns.append(campaign)
            if is_shown:
                path = _save_contact_sheet(name, campaign)
                yield f"{name}, auto: {campaign.seeds} seeds; {campaign.naturalness}; sheet in {path}"
        failure_counts[guide] = [campaign.distinct_failures for campaign in campaigns]
        seeds_broken = [campaign.seeds_broken for campaign in campaigns]
        yield f"{name}, {guide} at {campaigns[0].evaluations:,}: {failure_counts[guide]}; seeds {seeds_broken}"
        if guide == "none":
            failures = [_read_curve(campaign, "distinct_failures", budget) for campaign in campaigns]
            seeds_broken = [_read_curve(campaign, "seeds_broken", budget) for campaign in campaigns]
            yield f"{name}, none at {budget:,}: {failures}; seeds {seeds_broken}"
    pairs = zip(failure_counts["auto"], failure_counts["none"], strict=True)
    ratios = [guided / unguided for guided, unguided in pairs]
    detail = f"the lowest of {np.round(ratios, 2).tolist()}"
    yield Figure(f"{name}, auto against the control at twice the budget", min(ratios), detail, at_least=1)


def _read_curve(campaign, key: str, evaluations: int) -> int:
    """Return the count that a campaign had reached after this many evaluations."""
    return round(np.interp(evaluations, campaign.curve["evaluations"], campaign.curve[key]))


def _save_contact_sheet(name: str, campaign) -> Path:
    """Save an image of 100 random findings, each to the right of its seed."""
    rows = np.random.default_rng(0).permutation(campaign.distinct_failures)[:100]
    pairs = np.concatenate([campaign.inputs.originals(rows), campaign.inputs.x[rows]], axis=2)
    sheet = Image.new("RGB", (10 * 200, 10 * 100), "white")
    for position, pair in enumerate(pairs):
        row, column = divmod(position, 10)
        sheet.paste(Image.fromarray(pair).resize((192, 96), Image.Resampling.LANCZOS), (column * 200, row * 100))
    material.CACHE.mkdir(exist_ok=True)
    path = material.CACHE / f"findings-{name}.png"
    sheet.save(path)
    return path


def speed() -> Iterator[Figure]:
    x, y = material.cifar("test")
    seeds = (x[:SEEDS], y[:SEEDS])
    for guide in ("auto", "nlc", "kmnc"):
        yield _measure_speed("ResNet-20", material.resnet20(), seeds, guide, budget=4000, batch_size=100, target=0.85)
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    yield _measure_speed("ResNet-50", model, (x[:64], y[:64]), "nlc", budget=256, batch_size=32, target=0.6)


def _measure_speed(name, model, seeds, guide, budget, batch_size, target) -> Figure:
    """Compare the fuzzer's mutants per second with the inputs per second of a plain inference loop."""
    module = model.module.eval().to(DEVICE)
    inputs = normalised(model, seeds[0])
    inputs = inputs[torch.arange(budget) % len(inputs)]
    plain_loop(module, [inputs[:batch_size]], batch_size)  # This warms the model up.
    plain_seconds = []
    fuzzing_seconds = []
    for repeat in range(REPEATS):
        plain_seconds += median_seconds(lambda: plain_loop(module, [inputs], batch_size), rounds=1)
        campaign = nncov.fuzz(model, seeds, guide=guide, budget=budget, shrink=False, seed=repeat, device=DEVICE)
        fuzzing_seconds.append(campaign.seconds)
    fuzzing_rate = budget / statistics.median(fuzzing_seconds)
    plain_rate = budget / statistics.median(plain_seconds)
    detail = f"{fuzzing_rate:,.1f} mutants a second against {plain_rate:,.1f} inputs at batch {batch_size} on {DEVICE}"
    title = f"{name}, fuzzing by {guide} against a plain loop"
    return Figure(title, fuzzing_rate / plain_rate, detail, at_least=target)


def memory() -> Iterator[Figure]:
    material.lenet5()  # This saves the weights that the command loads.
    model = ["--model", "zoo:lenet5", "--weights", material.CACHE / "lenet5.safetensors"]
    seeds = ["--test", material.data_path("mnist/t10k-images-idx3-ubyte.gz"), "--limit", SEEDS]
    with tempfile.TemporaryDirectory() as scratch:
        short = peak_megabytes("fuzz", *model, *seeds, "--budget", BUDGET, "--out", Path(scratch, "short"))
        long = peak_megabytes("fuzz", *model, *seeds, "--budget", 10 * BUDGET, "--out", Path(scratch, "long"))
    detail = f"{long:.0f} MB for {10 * BUDGET:,} evaluations against {short:.0f} MB for {BUDGET:,}"
    yield Figure("LeNet-5, peak memory of a campaign ten times as long", long / short, detail, at_most=1.10)
