"""The whole default set, fitting included, against plain inference over the same inputs."""

from collections.abc import Iterator

import torch

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def resnet20() -> Iterator[Figure]:
    yield from _compare("ResNet-20", material.resnet20(), material.cifar("train-0"), material.cifar("test"), 100, 1.15)


def resnet50() -> Iterator[Figure]:
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    yield from _compare("ResNet-50", model, (x[:250], y[:250]), (x[250:], y[250:]), 32, 1.25)


def normalised(model, x) -> torch.Tensor:
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (model.mean, model.std))
    return ((torch.from_numpy(x).permute(0, 3, 1, 2) / 255 - mean) / std).contiguous()


def plain_loop(module, sets, size) -> list[torch.Tensor]:
    with torch.inference_mode():
        return [module(part.to(DEVICE)).argmax(1).cpu() for x in sets for part in x.split(size)]


def _compare(name, model, train, test, batch, target) -> Iterator[Figure]:
    module = model.module.eval().to(DEVICE)
    # The plain loops get their inputs ready-made; nncov converts and normalises within its time.
    ready = [normalised(model, x) for x, _ in (train, test)]
    tuned = [x.contiguous(memory_format=torch.channels_last) for x in ready]
    sizes, runs = [], []

    def loop(sets, size):
        return plain_loop(module, sets, size)

    def measure():
        runs.append(nncov.measure(model, test, train=train, device=DEVICE))

    with module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        nncov.measure(model, test[0][:256], device=DEVICE)
    loop([ready[0][: 2 * batch]], batch)
    own_batch = max(sizes)
    plain, alike, ours = median_seconds(lambda: loop(ready, batch), lambda: loop(tuned, own_batch), measure)
    undefined = ", ".join(result.name for result in runs[-1].criteria if result.value is None) or "none"
    detail = f"{ours:.1f} s against {plain:.1f} s at batch {batch} on {DEVICE}; undefined criteria: {undefined}"
    yield Figure(f"{name}, default set against a plain loop", ours / plain, detail, at_most=target)
    detail = f"{alike:.1f} s at batch {own_batch}, channels last"
    yield Figure(f"{name}, against a loop tuned as nncov tunes its own", ours / alike, detail)
