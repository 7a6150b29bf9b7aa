"""Measures what each guide finds, how fast the fuzzer runs, and whether its memory stays flat."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

import nncov
from benchmarks import material
from benchmarks.baseline import DEVICE, fastest_image_loop, fresh_median_seconds, in_fresh_process
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.overhead import normalised
from nncov.fuzzing.fuzzer import DEFAULT_BUDGET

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


class CampaignTimes(NamedTuple):
    evaluations: int
    search_seconds: float
    shrink_evaluations: int
    shrink_seconds: float


def speed() -> Iterator[Figure]:
    """The campaigns have the default budget, because the share of shrinking falls as a campaign goes on."""
    batch_sizes = (16, 32, 64) if DEVICE == "cpu" else (256, 512, 1024)
    plain = _plain_rate(_resnet20_case, 4096, batch_sizes, trial_inputs=1024)
    for guide in ("auto", "nlc"):
        times = in_fresh_process(partial(_time_campaign, _resnet20_case, guide, DEFAULT_BUDGET, shrink=True))
        yield from _speed_figures(f"ResNet-20, fuzzing by {guide}", times, *plain, target=0.85)


def speed_resnet50() -> Iterator[Figure]:
    batch_sizes = (2, 4, 8) if DEVICE == "cpu" else (16, 32, 64)
    plain = _plain_rate(_resnet50_case, 128, batch_sizes, trial_inputs=64)
    times = in_fresh_process(partial(_time_campaign, _resnet50_case, "nlc", 256, shrink=False))
    yield from _speed_figures("ResNet-50, fuzzing by nlc", times, *plain, target=0.6)


def _resnet20_case():
    x, y = material.cifar("test")
    return material.resnet20(), x[:SEEDS], y[:SEEDS]


def _resnet50_case():
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    return model, x[:64], y[:64]


def _ready_images(case, count: int) -> tuple[torch.nn.Module, torch.Tensor]:
    model, x, _ = case()
    return model.module, normalised(model, x[np.arange(count) % len(x)])


def _plain_rate(case, count: int, batch_sizes, trial_inputs: int) -> tuple[float, str]:
    """Return the inputs per second of the fastest plain loop, and how it runs."""
    loop = fastest_image_loop(partial(_ready_images, case, count), batch_sizes, trial_inputs)
    (seconds,) = fresh_median_seconds(loop.job)
    return count / seconds, loop.description


def _time_campaign(case, guide: str, budget: int, shrink: bool) -> CampaignTimes:
    """Time the search and the shrinking by their progress reports, which leaves out the runs of the seeds."""
    model, x, y = case()
    ends = {}

    def note_time(stage, done, total):
        ends[stage] = time.perf_counter()

    options = {"guide": guide, "budget": budget, "shrink": shrink, "test_causes": False}
    campaign = nncov.fuzz(model, (x, y), progress=note_time, device=DEVICE, **options)
    shrink_seconds = ends.get("Shrinking", ends["Fuzzing"]) - ends["Fuzzing"]
    return CampaignTimes(
        campaign.evaluations, ends["Fuzzing"] - ends["Coverage"], campaign.shrink_evaluations, shrink_seconds
    )


def _speed_figures(name: str, times: CampaignTimes, plain_rate: float, how: str, target: float) -> Iterator[Figure]:
    rate = times.evaluations / times.search_seconds
    detail = f"{rate:,.1f} mutants a second on {DEVICE}, against {plain_rate:,.1f} inputs {how}"
    yield Figure(f"{name}, against the fastest loop", rate / plain_rate, detail, at_least=target)
    if not times.shrink_evaluations:
        return
    seconds = times.search_seconds + times.shrink_seconds
    detail = (
        f"{times.evaluations:,} mutants in {times.search_seconds:.1f} s, and {times.shrink_seconds:.1f} s to shrink"
    )
    yield Figure(f"{name}, with the time of shrinking", times.evaluations / seconds / plain_rate, detail, at_least=0.6)
    rate = (times.evaluations + times.shrink_evaluations) / seconds
    detail = f"shrinking ran {times.shrink_evaluations:,} inputs"
    yield Figure(f"{name}, with the time and the inputs of shrinking", rate / plain_rate, detail)


def memory() -> Iterator[Figure]:
    material.lenet5()  # This saves the weights that the command loads.
    model = ["--model", "zoo:lenet5", "--weights", material.CACHE / "lenet5.safetensors"]
    seeds = ["--test", material.data_path("mnist/t10k-images-idx3-ubyte.gz"), "--limit", SEEDS]
    with tempfile.TemporaryDirectory() as scratch:
        short = peak_megabytes("fuzz", *model, *seeds, "--budget", BUDGET, "--out", Path(scratch, "short"))
        long = peak_megabytes("fuzz", *model, *seeds, "--budget", 10 * BUDGET, "--out", Path(scratch, "long"))
    detail = f"{long:.0f} MB for {10 * BUDGET:,} evaluations against {short:.0f} MB for {BUDGET:,}"
    yield Figure("LeNet-5, peak memory of a campaign ten times as long", long / short, detail, at_most=1.10)
