"""Estimates what `study correlation` would cost: each preset's passes, times each network's measured rates on one core.

The same sum for `cpu`, which has been run, shows how far to trust the one for `paper`.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import nncov
from benchmarks import material
from nncov.adversarial.attacks import create_attacks
from nncov.studies.common.plan import StudyPlan
from nncov.studies.correlation.measurements import ATTACKS
from nncov.studies.registry import find_study
from nncov.training.trainer import BATCH_SIZE

SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
IMAGES_IN_A_FILE = {"mnist": 60_000, "cifar10": 10_000}
NORMS = 3


@dataclass(frozen=True)
class Rates:
    """Holds the seconds that each kind of pass takes for one image."""

    training: float
    forward: float
    backward: float


def correlation() -> Iterator[str]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for preset in ("cpu", "paper"):
            yield from _estimate(preset)
    finally:
        torch.set_num_threads(threads)


def _estimate(preset: str) -> Iterator[str]:
    plan = find_study("correlation").load_plan(preset, material.data_path(""))
    total = Counter()
    for model in plan.models:
        rates = _measure_rates(model.model, model.data)
        stages = _estimate_seconds(plan, model, rates)
        total.update(stages)
        milliseconds = ", ".join(f"{name} {1000 * seconds:.3g}" for name, seconds in vars(rates).items())
        yield f"{preset}, {model.name}: {sum(stages.values()) / 3600:.2f} core-hours; ms an image: {milliseconds}"
    parts = ", ".join(f"{name} {seconds / 3600:,.2f}" for name, seconds in total.most_common())
    yield f"{preset}: {total.total() / 3600:,.2f} core-hours if no attack stops early: {parts}"


def _estimate_seconds(plan: StudyPlan, model, rates: Rates) -> dict[str, float]:
    parameters = plan.parameters
    data = plan.data[model.data]
    versions = 1 + len(ATTACKS)
    files = len(data["train"]) if isinstance(data["train"], list) else 1
    images = data.get("train_limit", files * IMAGES_IN_A_FILE[model.data])
    inputs = {name: parameters.examples[name] + parameters.attacked[name] for name in ATTACKS}
    epochs = model.epochs if parameters.from_scratch else parameters.retraining_epochs
    clean = min(images, parameters.retraining_inputs)
    share = parameters.adversarial_share
    retrained_on = sum(max(clean / (1 - share), clean + parameters.examples[name]) for name in ATTACKS)
    # The middle one of an attack's strengths stands for all.
    jsma, cw, pgd = (
        create_attacks(specs[len(specs) // 2])[0]
        for specs in map(parameters.attacks_for(model.data).get, ("jsma", "cw", "pgd"))
    )
    pairs = jsma.gamma * torch.Size(SHAPES[model.data]).numel() / 2
    points = versions * NORMS * parameters.clever_inputs * parameters.clever_batches * parameters.clever_samples
    forward_passes = (
        versions * (min(images, parameters.reference) + parameters.suite) + 2 * len(ATTACKS) * parameters.suite
    )
    gradient = rates.forward + rates.backward
    return {
        "training": (model.epochs * images + epochs * retrained_on) * rates.training,
        "CLEVER": points * (rates.forward + parameters.clever_rivals * rates.backward),
        "C&W": inputs["cw"] * cw.steps * gradient,
        "JSMA": inputs["jsma"] * pairs * (rates.forward + 2 * rates.backward),
        "FGSM and PGD": (inputs["fgsm"] + versions * parameters.pgd_inputs * pgd.steps) * gradient,
        "coverage and defence": forward_passes * rates.forward,
    }


def _measure_rates(spec: str, data: str) -> Rates:
    shape = SHAPES[data]
    network = nncov.load_model(f"{spec}{',' if '=' in spec else ':'}channels={shape[0]}").module
    x = torch.rand(BATCH_SIZE, *shape).to(memory_format=torch.channels_last)
    y = torch.arange(BATCH_SIZE) % 10
    optimiser = torch.optim.AdamW(network.parameters(), foreach=True)

    def step():
        optimiser.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimiser.step()

    network.train()
    training = _time_per_image(step)
    network.eval().requires_grad_(False)
    forward = _time_per_image(lambda: network(x))
    gradient = _time_per_image(lambda: network(x.detach().requires_grad_()).sum().backward())
    return Rates(training, forward, gradient - forward)


def _time_per_image(batch: Callable[[], object]) -> float:
    batch()
    start = time.process_time()
    count = 0
    while (seconds := time.process_time() - start) < 0.3:
        batch()
        count += 1
    return seconds / count / BATCH_SIZE
