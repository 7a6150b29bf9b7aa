"""`measure` with the default set and its fitting, and `check`, against the fastest plain loop over the same inputs.

The loops get their inputs ready-made. nncov converts, normalises and tokenises within its time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import nncov
from benchmarks import material
from benchmarks.baseline import (
    DEVICE,
    PlainLoop,
    WithDefaultAllocator,
    choose_fastest,
    fastest_image_loop,
    fresh_median_seconds,
    seconds_of,
)
from benchmarks.figures import Figure

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = 872
MEASURE_TARGET = 1.15
CHECK_TARGET = 1.5

Case = Callable[[], tuple[Any, Any, Any]]
"""A function that returns a model, its training data and its test data."""


def resnet20_case():
    return material.resnet20(), material.cifar("train-0"), material.cifar("test")


def photo_case(spec: str):
    model, x, y = material.photos(spec)
    return model, (x[:250], y[:250]), (x[250:], y[250:])


def lenet5_case():
    return material.lenet5(), tuple(values[:10_000] for values in material.mnist("train")), material.mnist("t10k")


def distilbert_case():
    sets = []
    for name in ("train", "dev"):
        lines = material.data_path(f"sst2/{name}.tsv").read_text("utf-8").splitlines()[1 : SENTENCES + 1]
        texts, labels = zip(*(line.split("\t") for line in lines), strict=True)
        sets.append((list(texts), np.array(labels, int)))
    return nncov.load_model(f"hf:{DISTILBERT}"), *sets


def normalised(model, x) -> torch.Tensor:
    if x.ndim == 3:
        return torch.from_numpy(x)[:, None] / 255
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (model.mean, model.std))
    return torch.from_numpy(x).permute(0, 3, 1, 2).contiguous().div(255).sub_(mean).div_(std)


def ready_images(case: Case) -> tuple[torch.nn.Module, torch.Tensor]:
    model, train, test = case()
    return model.module, normalised(model, np.concatenate([train[0], test[0]]))


def plain_loop(module, sets, size) -> list[torch.Tensor]:
    with torch.inference_mode():
        return [module(part.to(DEVICE)).argmax(1).cpu() for x in sets for part in x.split(size)]


def time_command(name: str, case: Case) -> float:
    """Time the first call of a public function in this process."""
    function = getattr(nncov, name)
    model, train, test = case()
    return seconds_of(lambda: function(model, test, train=train, device=DEVICE))


def time_text_loop(batch_size: int, limit: int | None) -> float:
    """Time a loop over sentences that are tokenised already, and sorted by length so that little is padding."""
    from transformers import AutoTokenizer

    model, train, test = distilbert_case()
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    texts = sorted([*train[0], *test[0]], key=lambda text: len(tokenizer(text)["input_ids"]))
    batches = [
        tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt")
        for start in range(0, len(texts), batch_size)
    ]
    if limit is not None:
        batches = batches[:: len(texts) // limit]
    module = model.module.eval().to(DEVICE)
    with torch.inference_mode():
        module(**batches[0].to(DEVICE))
        seconds = seconds_of(lambda: [module(**batch.to(DEVICE)).logits.argmax(1).cpu() for batch in batches])
    # A trial sees other sentences at each batch size, so its time is scaled to the tokens of all sentences.
    all_tokens = sum(map(len, tokenizer(texts)["input_ids"]))
    return seconds * all_tokens / sum(int(batch["attention_mask"].sum()) for batch in batches)


def compare(name: str, case: Case, loop: PlainLoop, targets: dict[str, float | None]) -> Iterator[Figure]:
    """Time each command in `targets` beside the loop."""
    plain, *ours = fresh_median_seconds(loop.job, *(partial(time_command, command, case) for command in targets))
    for (command, target), seconds in zip(targets.items(), ours, strict=True):
        detail = f"{seconds:.2f} s on {DEVICE} against {plain:.2f} s {loop.description}"
        yield Figure(f"{name}, {command} against the fastest loop", seconds / plain, detail, at_most=target)


def resnet20() -> Iterator[Figure]:
    loop = fastest_image_loop(partial(ready_images, resnet20_case), (32, 64, 128, 256), trial_inputs=2048)
    yield from compare("ResNet-20", resnet20_case, loop, {"measure": MEASURE_TARGET, "check": CHECK_TARGET})


def resnet20_from_python() -> Iterator[Figure]:
    loop = fastest_image_loop(partial(ready_images, resnet20_case), (64, 128), trial_inputs=4096)
    plain, ours = fresh_median_seconds(loop.job, WithDefaultAllocator(partial(time_command, "measure", resnet20_case)))
    detail = f"{ours:.2f} s on {DEVICE} against {plain:.2f} s {loop.description}"
    yield Figure("ResNet-20, measure with the default allocator", ours / plain, detail, at_most=MEASURE_TARGET)


def resnet50() -> Iterator[Figure]:
    case = partial(photo_case, "timm:resnet50.a1_in1k")
    loop = fastest_image_loop(partial(ready_images, case), (1, 2, 4, 8), trial_inputs=64)
    yield from compare("ResNet-50", case, loop, {"measure": MEASURE_TARGET})


def lenet5() -> Iterator[Figure]:
    """The model is so small that nearly all the time is nncov's own, so this has no target."""
    material.lenet5()
    loop = fastest_image_loop(partial(ready_images, lenet5_case), (128, 512), trial_inputs=20_000)
    yield from compare("LeNet-5", lenet5_case, loop, {"measure": None})


def distilbert() -> Iterator[Figure]:
    candidates = {f"at batch {size}, sorted by length": partial(time_text_loop, size) for size in (16, 32, 64, 128)}
    loop = choose_fastest(candidates, trial_inputs=400)
    yield from compare("DistilBERT", distilbert_case, loop, {"measure": MEASURE_TARGET})
