"""Times PGD and C&W beside foolbox, and JSMA and CLEVER beside the Adversarial Robustness Toolbox (ART).

nncov's times are of the whole call, with its checks and metrics. The peers get ready floats, and only attack.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds


class NormalisedModule(nn.Module):
    """This is a network with its input normalisation, as the peers take it."""

    def __init__(self, model):
        super().__init__()
        self.module = model.module
        self.mean = torch.tensor(model.mean or [0.0]).view(1, -1, 1, 1)
        self.std = torch.tensor(model.std or [1.0]).view(1, -1, 1, 1)

    def forward(self, x):
        return self.module((x - self.mean) / self.std)


@dataclass(frozen=True)
class AttackCase:
    """This is a model, for nncov and for the peers, with float images that it gets right."""

    name: str
    model: Any
    peer_module: nn.Module
    x: torch.Tensor
    y: torch.Tensor


@dataclass(frozen=True)
class TimedPair:
    """These are the results of nncov and of a peer on the same job, and their times."""

    result: Any
    peer_result: Any
    seconds: float
    peer_seconds: float

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def times(self) -> str:
        return f"{self.seconds:.1f} s against {self.peer_seconds:.1f} s"


def _load_cases(lenet_inputs: int, resnet_inputs: int) -> Iterator[AttackCase]:
    for name, model, (images, labels), count in [
        ("LeNet-5", material.lenet5(), material.mnist("t10k"), lenet_inputs),
        ("ResNet-20", material.resnet20(), material.cifar("test"), resnet_inputs),
    ]:
        pool_size = 2 * count + 5
        x = torch.from_numpy(images[:pool_size]).view(pool_size, *images.shape[1:3], -1).permute(0, 3, 1, 2) / 255
        y = torch.from_numpy(labels[:pool_size])
        peer_module = NormalisedModule(model).eval()
        with torch.no_grad():
            correct = (peer_module(x).argmax(1) == y).nonzero()[:count, 0]
        yield AttackCase(name, model, peer_module, x[correct].contiguous(), y[correct])


def _run_nncov(case: AttackCase, spec: str):
    return nncov.attack(case.model, (case.x, case.y), attacks=spec, round=False, device="cpu").attacks[0]


def _run_foolbox(case: AttackCase, attack, eps: float | None) -> list[torch.Tensor]:
    """Return the adversarial images, and which of them succeed."""
    import foolbox

    model = foolbox.PyTorchModel(case.peer_module, bounds=(0, 1), device="cpu")
    parts = [attack(model, x, y, epsilons=eps)[1:] for x, y in zip(case.x.split(100), case.y.split(100), strict=True)]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _art_classifier(case: AttackCase):
    from art.estimators.classification import PyTorchClassifier

    loss = nn.CrossEntropyLoss()
    return PyTorchClassifier(case.peer_module, loss, case.x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")


def _time_both(run_nncov, run_peer, rounds: int) -> TimedPair:
    results = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds, peer_seconds = median_seconds(
            lambda: results.update(nncov=run_nncov()), lambda: results.update(peer=run_peer()), rounds=rounds
        )
    return TimedPair(results["nncov"], results["peer"], seconds, peer_seconds)


def _successes_figure(title: str, successes: int, peer_succeeded: torch.Tensor) -> Figure:
    peer_successes = int(peer_succeeded.sum())
    detail = f"{successes} and {peer_successes} of {len(peer_succeeded)}"
    return Figure(title, successes / peer_successes, detail, at_least=1)


def pgd() -> Iterator[Figure]:
    for case, eps in zip(_load_cases(2000, 200), (0.1, 1 / 255), strict=True):
        yield _compare_pgd(case, eps)


def _compare_pgd(case: AttackCase, eps: float) -> Figure:
    from foolbox.attacks import LinfPGD

    pair = _time_both(
        lambda: _run_nncov(case, f"pgd:eps={eps},steps=20"),
        lambda: _run_foolbox(case, LinfPGD(rel_stepsize=0.25, steps=20), eps),
        rounds=3,
    )
    _, peer_succeeded = pair.peer_result
    detail = f"{pair.times}; {pair.result.successes} and {int(peer_succeeded.sum())} successes of {len(case.x):,}"
    return Figure(f"{case.name}, PGD's speed over foolbox", pair.speedup, detail, at_least=1)


def cw() -> Iterator[Figure]:
    for case, steps in zip(_load_cases(100, 32), (1000, 200), strict=True):
        yield from _compare_cw(case, steps)


def _compare_cw(case: AttackCase, steps: int) -> Iterator[Figure]:
    from foolbox.attacks import L2CarliniWagnerAttack

    pair = _time_both(
        lambda: _run_nncov(case, f"cw:steps={steps},searches=6,c=0.1"),
        lambda: _run_foolbox(case, L2CarliniWagnerAttack(6, steps, initial_const=0.1), None),
        rounds=1,
    )
    peer_images, peer_succeeded = pair.peer_result
    distance = pair.result.median_l2
    peer_distance = float(np.median((peer_images - case.x)[peer_succeeded].flatten(1).norm(dim=1)))
    yield Figure(f"{case.name}, C&W's speed over foolbox", pair.speedup, pair.times, at_least=1.5)
    yield _successes_figure(f"{case.name}, C&W's successes", pair.result.successes, peer_succeeded)
    detail = f"{distance:.4f} and {peer_distance:.4f}"
    yield Figure(f"{case.name}, C&W's median distance", distance / peer_distance, detail, at_most=1.02)


def jsma() -> Iterator[Figure]:
    for case in _load_cases(500, 100):
        yield from _compare_jsma(case)


def _compare_jsma(case: AttackCase) -> Iterator[Figure]:
    from art.attacks.evasion import SaliencyMapMethod

    targets = (case.y + 1) % 10
    peer_attack = SaliencyMapMethod(_art_classifier(case), theta=1, gamma=0.1, batch_size=100, verbose=False)
    pair = _time_both(
        lambda: _run_nncov(case, "jsma:target=next"),
        lambda: torch.from_numpy(peer_attack.generate(case.x.numpy(), targets.numpy())),
        rounds=1,
    )
    with torch.no_grad():
        peer_succeeded = case.peer_module(pair.peer_result).argmax(1) == targets
    changed = pair.result.metrics["distance"]["0"]
    peer_changed = float((pair.peer_result != case.x)[peer_succeeded].flatten(1).sum(1).double().mean())
    yield Figure(f"{case.name}, JSMA's speed over ART", pair.speedup, pair.times)
    yield _successes_figure(f"{case.name}, JSMA's successes", pair.result.successes, peer_succeeded)
    detail = f"{changed:.1f} and {peer_changed:.1f}"
    yield Figure(f"{case.name}, JSMA's features changed", changed / peer_changed, detail, at_most=1)


def clever() -> Iterator[Figure]:
    for case in _load_cases(5, 1):
        yield _compare_clever(case)


def _compare_clever(case: AttackCase) -> Figure:
    from art.metrics import clever_u

    classifier = _art_classifier(case)
    options = {"radius": 2, "batches": 20, "samples_per_batch": 100, "device": "cpu"}
    pair = _time_both(
        lambda: nncov.robustness(case.model, case.x, **options).clever.scores,
        lambda: [clever_u(classifier, image, 20, 100, 2, 2, verbose=False) for image in case.x.numpy()],
        rounds=1,
    )
    # For each of nine classes, nncov takes 2,000 fresh points, and ART a pool of 1,000.
    rate = 18_000 * len(case.x) / pair.seconds
    peer_rate = 9_000 * len(case.x) / pair.peer_seconds
    detail = (
        f"{pair.times} for {len(case.x)} input(s); {rate:,.0f} and {peer_rate:,.0f} margin gradients a second; "
        f"mean scores {np.mean(pair.result):.3f} and {np.mean(pair.peer_result):.3f}"
    )
    return Figure(f"{case.name}, CLEVER's speed over ART", pair.speedup, detail, at_least=2)
