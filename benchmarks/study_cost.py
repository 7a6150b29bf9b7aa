"""What `study correlation` would cost: each preset's passes, times each network's measured rates on one core.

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
from nncov.studies.dong.grid import attacks_of
from nncov.studies.dong.work import ATTACKS
from nncov.studies.plan import Plan, make_plan
from nncov.training.trainer import BATCH_SIZE

SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
IMAGES_IN_A_FILE = {"mnist": 60_000, "cifar10": 10_000}
NORMS = 3


@dataclass(frozen=True)
class Rates:
    """Seconds for an image."""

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
    plan, total = make_plan("correlation", preset, material.data_path(""), None), Counter()
    for model in plan.models:
        rates = _rates(model["model"], model["data"])
        own = _seconds(plan, model, rates)
        total.update(own)
        each = ", ".join(f"{name} {1000 * seconds:.3g}" for name, seconds in vars(rates).items())
        yield f"{preset}, {model['name']}: {sum(own.values()) / 3600:.2f} core-hours; ms an image: {each}"
    parts = ", ".join(f"{name} {seconds / 3600:,.2f}" for name, seconds in total.most_common())
    yield f"{preset}: {total.total() / 3600:,.2f} core-hours if no attack stops early: {parts}"


def _seconds(plan: Plan, model, rates: Rates) -> dict[str, float]:
    given, data, versions = plan.parameters, plan.data[model["data"]], 1 + len(ATTACKS)
    files = len(data["train"]) if isinstance(data["train"], list) else 1
    images = data.get("train_limit", files * IMAGES_IN_A_FILE[model["data"]])
    inputs = {name: given["examples"][name] + given["attacked"][name] for name in ATTACKS}
    epochs = model["epochs"] if given["from_scratch"] else given["retraining_epochs"]
    clean, share = min(images, given["retraining_inputs"]), given["adversarial_share"]
    retrained_on = sum(max(clean / (1 - share), clean + given["examples"][name]) for name in ATTACKS)
    # Of three strengths, the middle one.
    jsma, cw, pgd = (
        create_attacks(specs[len(specs) // 2])[0]
        for specs in map(attacks_of(plan, model["data"]).get, ("jsma", "cw", "pgd"))
    )
    pairs = jsma.gamma * torch.Size(SHAPES[model["data"]]).numel() / 2
    points = versions * NORMS * given["clever_inputs"] * given["clever_batches"] * given["clever_samples"]
    watched = versions * (min(images, given["reference"]) + given["suite"]) + 2 * len(ATTACKS) * given["suite"]
    gradient = rates.forward + rates.backward
    return {
        "training": (model["epochs"] * images + epochs * retrained_on) * rates.training,
        "CLEVER": points * (rates.forward + given["clever_rivals"] * rates.backward),
        "C&W": inputs["cw"] * cw.steps * gradient,
        "JSMA": inputs["jsma"] * pairs * (rates.forward + 2 * rates.backward),
        "FGSM and PGD": (inputs["fgsm"] + versions * given["pgd_inputs"] * pgd.steps) * gradient,
        "coverage and defence": watched * rates.forward,
    }


def _rates(spec: str, data: str) -> Rates:
    shape = SHAPES[data]
    network = nncov.load_model(f"{spec}{',' if '=' in spec else ':'}channels={shape[0]}").module
    x, y = torch.rand(BATCH_SIZE, *shape).to(memory_format=torch.channels_last), torch.arange(BATCH_SIZE) % 10
    optimiser = torch.optim.AdamW(network.parameters(), foreach=True)

    def step():
        optimiser.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimiser.step()

    network.train()
    training = _each(step)
    network.eval().requires_grad_(False)
    forward = _each(lambda: network(x))
    gradient = _each(lambda: network(x.detach().requires_grad_()).sum().backward())
    return Rates(training, forward, gradient - forward)


def _each(batch: Callable[[], object]) -> float:
    batch()
    start, count = time.process_time(), 0
    while (seconds := time.process_time() - start) < 0.3:
        batch()
        count += 1
    return seconds / count / BATCH_SIZE
