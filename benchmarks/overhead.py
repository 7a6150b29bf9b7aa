"""The whole default set, fitting included, against plain inference over the same inputs.

The loops get their inputs ready-made. nncov converts, normalises and tokenises within its time.
"""

import copy
from collections.abc import Iterator

import torch

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from nncov.criteria.names import DEFAULTS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = 872
PLAIN, ALIKE = 1.0, 1.15
SEARCHING = ("dsc", "region")


def resnet20() -> Iterator[Figure]:
    yield from _compare("ResNet-20", material.resnet20(), material.cifar("train-0"), material.cifar("test"), 100)


def resnet50() -> Iterator[Figure]:
    model, x, y = material.photos("timm:resnet50.a1_in1k")
    yield from _compare("ResNet-50", model, (x[:250], y[:250]), (x[250:], y[250:]), 32)


def lenet5() -> Iterator[Figure]:
    model, test = material.lenet5(), material.mnist("t10k")
    train = tuple(values[:10_000] for values in material.mnist("train"))
    module, ready = model.module.eval().to(DEVICE), [torch.from_numpy(x)[:, None] / 255 for x, _ in (train, test)]
    others = [name for name in DEFAULTS if name not in SEARCHING]
    jobs = (
        lambda: plain_loop(module, ready, 100),
        lambda: nncov.measure(model, test, train=train, device=DEVICE),
        lambda: nncov.measure(model, test, train=train, criteria=others, device=DEVICE),
    )
    median_seconds(*jobs, rounds=1)
    plain, *ours = median_seconds(*jobs, rounds=7)
    for name, seconds, target in zip(("default set", "without dsc and region"), ours, (4, 1.5), strict=True):
        detail = f"{seconds:.2f} s against {plain:.2f} s at batch 100 on {DEVICE}"
        yield Figure(f"LeNet-5, {name} against a plain loop", seconds / plain, detail, at_most=target)


def distilbert() -> Iterator[Figure]:
    from transformers import AutoTokenizer

    model, tokenizer = nncov.load_model(f"hf:{DISTILBERT}"), AutoTokenizer.from_pretrained(DISTILBERT)
    train, test = (material.data_path(f"sst2/{name}.tsv") for name in ("train", "dev"))
    sets = [
        [line.split("\t")[0] for line in path.read_text("utf-8").splitlines()[1 : SENTENCES + 1]]
        for path in (train, test)
    ]
    in_order = [
        tokenizer(own[at : at + 32], padding=True, return_tensors="pt")
        for own in sets
        for at in range(0, SENTENCES, 32)
    ]
    module, grouped = model.module.eval().to(DEVICE), []

    def loop(batches):
        with torch.inference_mode():
            return [module(**{k: x.to(DEVICE) for k, x in batch.items()}).logits.argmax(1).cpu() for batch in batches]

    def measure():
        nncov.measure(model, test, train=train, train_limit=SENTENCES, device=DEVICE)

    # The tuned loop replays the very batches that nncov makes, less the trial passes that come first.
    with module.register_forward_pre_hook(lambda _, args, kwargs: grouped.append(kwargs), with_kwargs=True):
        measure()
    while sum(len(batch["input_ids"]) for batch in grouped) > 2 * SENTENCES:
        del grouped[0]
    assert sum(len(batch["input_ids"]) for batch in grouped) == 2 * SENTENCES
    times = median_seconds(lambda: loop(in_order), lambda: loop(grouped), measure)
    yield from _figures("DistilBERT", *times, "at batch 32 in file order", "on the same batches, grouped by length")


def normalised(model, x) -> torch.Tensor:
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in (model.mean, model.std))
    return ((torch.from_numpy(x).permute(0, 3, 1, 2) / 255 - mean) / std).contiguous()


def plain_loop(module, sets, size) -> list[torch.Tensor]:
    with torch.inference_mode():
        return [module(part.to(DEVICE)).argmax(1).cpu() for x in sets for part in x.split(size)]


def _compare(name, model, train, test, batch) -> Iterator[Figure]:
    module, ready = model.module.eval().to(DEVICE), [normalised(model, x) for x, _ in (train, test)]
    seen, runs = [], []
    with module.register_forward_pre_hook(lambda _, args: seen.append((len(args[0]), args[0].is_contiguous()))):
        nncov.measure(model, test[0][: 1024 if len(test[0]) > 1024 else 2 * batch], device=DEVICE)
    own_batch, contiguous = max(seen)
    layout = torch.contiguous_format if contiguous else torch.channels_last
    tuned_module, tuned = copy.deepcopy(module).to(memory_format=layout), [x.to(memory_format=layout) for x in ready]
    plain_loop(module, [ready[0][:batch]], batch)
    plain_loop(tuned_module, [tuned[0][:own_batch]], own_batch)
    times = median_seconds(
        lambda: plain_loop(module, ready, batch),
        lambda: plain_loop(tuned_module, tuned, own_batch),
        lambda: runs.append(nncov.measure(model, test, train=train, device=DEVICE)),
    )
    undefined = ", ".join(result.name for result in runs[-1].criteria if result.value is None) or "none"
    how = f"at batch {own_batch}, weights and inputs in {layout}"
    yield from _figures(name, *times, f"at batch {batch}; undefined criteria: {undefined}", how)


def _figures(name, plain, alike, ours, how_plain, how_alike) -> Iterator[Figure]:
    detail = f"{ours:.1f} s on {DEVICE} against {plain:.1f} s {how_plain}"
    yield Figure(f"{name}, default set against a plain loop", ours / plain, detail, at_most=PLAIN)
    yield Figure(f"{name}, against a loop tuned alike", ours / alike, f"{alike:.1f} s {how_alike}", at_most=ALIKE)
