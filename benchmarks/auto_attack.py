"""Compares `auto` with pyautoattack, with an exact verifier, and with the default attack on misleading gradients.

Both libraries run on one thread, and their cost is the process's CPU time and the number of inputs that pass through
the network. nncov's cost is of the whole call, with its checks and metrics, and its examples are rounded to 8 bits.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import nncov
from benchmarks import exact_distance, material
from benchmarks.attacks import NormalisedModule
from benchmarks.figures import Figure
from nncov.config.specs import parse_number


@dataclass(frozen=True)
class Case:
    """This is a model with the first images of its test set, as 8-bit values, and a budget."""

    name: str
    model: Any
    images: np.ndarray
    labels: np.ndarray
    eps: str
    norm: str = "inf"


@dataclass
class Outcome:
    """This is how many inputs an evaluation left right, and what it cost."""

    robust: int = 0
    cpu_seconds: float = 0.0
    forward: int = 0
    backward: int = 0


def adversarially_trained_lenet5():
    """Train LeNet-5 against PGD at 26/255 on the first 10,000 images of MNIST, once, from a fixed seed."""
    weights = material.CACHE / "lenet5-adversarial.safetensors"
    if not weights.exists():
        images, labels = material.mnist("train")
        data = (images[:10_000], labels[:10_000])
        attack = "pgd:eps=26/255,steps=3,step=13/255"
        nncov.train("zoo:lenet5", data, epochs=3, adversarial=attack, out=weights, device="cpu")
    return nncov.load_model("zoo:lenet5", weights=weights)


def resnet_case(inputs: int, eps: str, norm: str = "inf") -> Case:
    images, labels = material.cifar("test")
    return Case("ResNet-20", material.resnet20(), images[:inputs], labels[:inputs], eps, norm)


def lenet_case(inputs: int, eps: str, norm: str = "inf") -> Case:
    images, labels = material.mnist("t10k")
    model = adversarially_trained_lenet5()
    return Case("Adversarially trained LeNet-5", model, images[:inputs], labels[:inputs], eps, norm)


def run_nncov(case: Case) -> int:
    """Return the number of images that stay right."""
    data = (case.images, case.labels)
    return nncov.attack(case.model, data, attacks=f"auto:eps={case.eps},norm={case.norm}", device="cpu").robust_correct


def run_pyautoattack(case: Case) -> int:
    """Return the number of images that stay right under the standard evaluation without FAB."""
    from pyautoattack import AutoAttack

    x = torch.from_numpy(case.images).view(*case.images.shape[:3], -1).permute(0, 3, 1, 2).contiguous() / 255
    y = torch.from_numpy(case.labels).long()
    module = NormalisedModule(case.model).eval().requires_grad_(False)
    peer = AutoAttack(module, norm=f"L{case.norm}", eps=parse_number(case.eps), seed=0, device="cpu")
    peer.attacks_to_run = ["apgd-ce", "apgd-t", "square"]
    _, predictions = peer.run_standard_evaluation(x, y)
    return int((predictions == y).sum())


def measure(run: Callable[[Case], int], case: Case) -> Outcome:
    """Run one library on one thread, and count the inputs that go forward and backward through the network."""
    outcome = Outcome()

    def count_backward(gradient: torch.Tensor) -> None:
        outcome.backward += len(gradient)

    def count_forward(module: nn.Module, args: tuple, output: torch.Tensor) -> None:
        outcome.forward += len(output)
        if output.requires_grad:
            output.register_hook(count_backward)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with case.model.module.register_forward_hook(count_forward):
        start = time.process_time()
        outcome.robust = run(case)
        outcome.cpu_seconds = time.process_time() - start
    torch.set_num_threads(threads)
    return outcome


def _compare_with_peer(case: Case) -> Iterator[Figure]:
    ours, peer = measure(run_nncov, case), measure(run_pyautoattack, case)
    inputs = len(case.images)
    title = f"{case.name}, L{case.norm} {case.eps}"
    # The target is a difference of one point, which is a ratio of 1.01 once both shares have 1 added.
    excess = 1 + (ours.robust - peer.robust) / inputs
    detail = f"{ours.robust} and {peer.robust} of {inputs} stay right"
    yield Figure(f"{title}, 1 + auto's robust accuracy - pyautoattack's", excess, detail, at_most=1.01)
    detail = (
        f"{ours.cpu_seconds:.1f} s against {peer.cpu_seconds:.1f} s; {ours.forward:,} and {peer.forward:,} forward "
        f"passes; {ours.backward:,} and {peer.backward:,} backward passes"
    )
    yield Figure(
        f"{title}, auto's CPU time over pyautoattack's", ours.cpu_seconds / peer.cpu_seconds, detail, at_most=1
    )


def resnet20() -> Iterator[Figure]:
    yield from _compare_with_peer(resnet_case(50, "2/255"))


def lenet5() -> Iterator[Figure]:
    yield from _compare_with_peer(lenet_case(100, "40/255"))


def lenet5_l2() -> Iterator[Figure]:
    yield from _compare_with_peer(lenet_case(30, "2", norm="2"))


class Ripple(nn.Module):
    """This moves no pixel by more than half a grey level, but its slope swings between -9 and 11."""

    def forward(self, x):
        return x + torch.sin(5000 * x) / 500


def misleading_gradients() -> Iterator[Figure]:
    """Attack a LeNet-5 behind a ripple. The same network without the ripple is the control."""
    images, labels = material.mnist("t10k")
    network = adversarially_trained_lenet5().module
    data = (images[:50], labels[:50])
    robust = {}
    for name, model in [("plain", network), ("ripple", nn.Sequential(Ripple(), network))]:
        results = [nncov.attack(model, data, attacks=attack, eps=77 / 255, device="cpu") for attack in (None, "auto")]
        robust[name] = [result.robust_correct for result in results]
    default, auto = robust["ripple"]
    detail = (
        f"of 50, the default attack leaves {default} right and auto {auto}; "
        f"without the ripple they leave {robust['plain'][0]} and {robust['plain'][1]}"
    )
    yield Figure("Misleading gradients, the share that auto breaks", 1 - auto / 50, detail, at_least=1)


def verified_cases(count: int = 22) -> Iterator[Figure]:
    """Attack each input at 2% above its exact distance to another class. At 2% below it, nothing may succeed."""
    network, x, y = exact_distance.digits_network()
    broken = {"pgd:exact=true": 0, "auto": 0}
    impossible = 0
    for point, label in zip(x[:count].split(1), y[:count].split(1), strict=True):
        distance = exact_distance.distance_to_other_class(network, point[0].numpy(), int(label))
        for attack in broken:
            result = nncov.attack(network, (point, label), attacks=attack, eps=1.02 * distance, device="cpu")
            broken[attack] += result.attacks[0].successes
        control = nncov.attack(network, (point, label), attacks="apgd-t:rivals=2", eps=0.98 * distance, device="cpu")
        impossible += control.attacks[0].successes
    default, auto = broken.values()
    detail = f"auto breaks {auto} of {count} and the default attack {default}"
    yield Figure(
        "Cases that an exact verifier refutes, the share that auto breaks", auto / count, detail, at_least=0.95
    )
    detail = f"{impossible} of {count} are broken"
    yield Figure("Cases that it proves robust, the share that stays right", 1 - impossible / count, detail, at_least=1)
