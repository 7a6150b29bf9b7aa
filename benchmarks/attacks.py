"""PGD and C&W beside foolbox; JSMA and CLEVER beside the Adversarial Robustness Toolbox (ART).

nncov's times are of the whole call, with its checks and metrics. The peers get ready floats, and only attack.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds


class Normalising(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = model.module
        self.mean, self.std = (torch.tensor(v).view(1, -1, 1, 1) for v in (model.mean or [0.0], model.std or [1.0]))

    def forward(self, x):
        return self.module((x - self.mean) / self.std)


def _cases(lenet_inputs: int, resnet_inputs: int):
    """Each model with some inputs that it gets right, as floats, and the network as the peers take it."""
    for name, model, (x, y), count in [
        ("LeNet-5", material.lenet5(), material.mnist("t10k"), lenet_inputs),
        ("ResNet-20", material.resnet20(), material.cifar("test"), resnet_inputs),
    ]:
        x = torch.from_numpy(x[: 2 * count + 5]).view(2 * count + 5, *x.shape[1:3], -1).permute(0, 3, 1, 2) / 255
        peer, y = Normalising(model).eval(), torch.from_numpy(y[: len(x)])
        with torch.no_grad():
            right = (peer(x).argmax(1) == y).nonzero()[:count, 0]
        yield name, model, peer, x[right].contiguous(), y[right]


def _foolbox(attack, peer, x, y, eps):
    import foolbox

    model = foolbox.PyTorchModel(peer, bounds=(0, 1), device="cpu")
    parts = [attack(model, *pair, epsilons=eps)[1:] for pair in zip(x.split(100), y.split(100), strict=True)]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _art(peer, x):
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(peer, nn.CrossEntropyLoss(), x.shape[1:], 10, clip_values=(0, 1), device_type="cpu")


def _race(ours, theirs, rounds):
    """Both results, and both times."""
    results = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        times = median_seconds(lambda: results.update(a=ours()), lambda: results.update(b=theirs()), rounds=rounds)
    return results["a"], results["b"], *times


def _attack(model, x, y, spec):
    return nncov.attack(model, (x, y), attacks=spec, round=False, device="cpu")


def pgd() -> Iterator[Figure]:
    from foolbox.attacks import LinfPGD

    def race(name, model, peer, x, y):
        eps = 0.1 if name == "LeNet-5" else 1 / 255
        ours, (_, success), own, other = _race(
            lambda: _attack(model, x, y, f"pgd:eps={eps},steps=20").attacks[0],
            lambda: _foolbox(LinfPGD(rel_stepsize=0.25, steps=20), peer, x, y, eps),
            rounds=3,
        )
        detail = f"{own:.1f} s against {other:.1f} s; {ours.successes} and {int(success.sum())} successes of {len(x):,}"
        return Figure(f"{name}, PGD's speed over foolbox", other / own, detail, at_least=1)

    yield from (race(*case) for case in _cases(2000, 200))


def cw() -> Iterator[Figure]:
    from foolbox.attacks import L2CarliniWagnerAttack

    def race(name, model, peer, x, y, steps):
        ours, (found, success), own, other = _race(
            lambda: _attack(model, x, y, f"cw:steps={steps},searches=6,c=0.1").attacks[0],
            lambda: _foolbox(L2CarliniWagnerAttack(6, steps, initial_const=0.1), peer, x, y, None),
            rounds=1,
        )
        theirs = float(np.median((found - x)[success].flatten(1).norm(dim=1)))
        yield Figure(
            f"{name}, C&W's speed over foolbox", other / own, f"{own:.1f} s against {other:.1f} s", at_least=1.5
        )
        detail = f"{ours.successes} and {int(success.sum())} of {len(x)}"
        yield Figure(f"{name}, C&W's successes", ours.successes / int(success.sum()), detail, at_least=1)
        detail = f"{ours.median_l2:.4f} and {theirs:.4f}"
        yield Figure(f"{name}, C&W's median distance", ours.median_l2 / theirs, detail, at_most=1.02)

    for case, steps in zip(_cases(100, 32), (1000, 200), strict=True):
        yield from race(*case, steps)


def jsma() -> Iterator[Figure]:
    from art.attacks.evasion import SaliencyMapMethod

    def race(name, model, peer, x, y):
        targets = (y + 1) % 10
        art = SaliencyMapMethod(_art(peer, x), theta=1, gamma=0.1, batch_size=100, verbose=False)
        ours, found, own, other = _race(
            lambda: _attack(model, x, y, "jsma:target=next"),
            lambda: torch.from_numpy(art.generate(x.numpy(), targets.numpy())),
            rounds=1,
        )
        with torch.no_grad():
            success = peer(found).argmax(1) == targets
        result, theirs = ours.attacks[0], float((found != x)[success].flatten(1).sum(1).double().mean())
        yield Figure(f"{name}, JSMA's speed over ART", other / own, f"{own:.1f} s against {other:.1f} s")
        detail = f"{result.successes} and {int(success.sum())} of {len(x)}"
        yield Figure(f"{name}, JSMA's successes", result.successes / int(success.sum()), detail, at_least=1)
        changed = result.metrics["distance"]["0"]
        yield Figure(f"{name}, JSMA's features changed", changed / theirs, f"{changed:.1f} and {theirs:.1f}", at_most=1)

    for case in _cases(500, 100):
        yield from race(*case)


def clever() -> Iterator[Figure]:
    from art.metrics import clever_u

    def race(name, model, peer, x, _):
        art, job = _art(peer, x), {"radius": 2, "batches": 20, "samples_per_batch": 100, "device": "cpu"}
        ours, theirs, own, other = _race(
            lambda: nncov.robustness(model, x, **job).clever.scores,
            lambda: [clever_u(art, one, 20, 100, 2, 2, verbose=False) for one in x.numpy()],
            rounds=1,
        )
        # For each of nine classes, nncov takes 2,000 fresh points, and ART a pool of 1,000.
        rates = f"{18_000 * len(x) / own:,.0f} and {9_000 * len(x) / other:,.0f} margin gradients a second"
        means = f"mean scores {np.mean(ours):.3f} and {np.mean(theirs):.3f}"
        detail = f"{own:.1f} s against {other:.1f} s for {len(x)} input(s); {rates}; {means}"
        return Figure(f"{name}, CLEVER's speed over ART", other / own, detail, at_least=2)

    yield from (race(*case) for case in _cases(5, 1))
