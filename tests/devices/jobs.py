"""Runs every command on the CPU and on the simulated accelerator, and prints the numbers that each gives as JSON.

To look at some of them: python -m tests.devices.jobs measure attack
"""

import copy
import json
import math
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import nncov
from nncov.criteria.registry import registered_criteria
from tests.support.planted import sides, sides_classifier

JOBS = {}
WORDS = ["good", "bad", "film", "plot", "very", "not"]
ATTACKS = ["fgsm", "bim:steps=2,norm=2", "pgd:steps=2,stop=true,target=random", "jsma:gamma=0.02"]
ATTACKS += ["cw:steps=10,searches=1", "auto:steps=2,queries=3", "square:queries=3,norm=2"]


def job(function):
    JOBS[function.__name__] = function
    return function


def values(run):
    return [run.accuracy, *(result.value for result in run.criteria)]


def numbers(tree):
    """List the numbers in a result's JSON, apart from times."""
    if isinstance(tree, dict):
        timeless = [value for key, value in tree.items() if "second" not in key and key != "cc"]
        return numbers(timeless)
    if isinstance(tree, list | tuple):
        return [number for item in tree for number in numbers(item)]
    return [tree] if isinstance(tree, int | float) else []


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(4, 5, batch_first=True)
        self.out = nn.Linear(5, 2)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1])


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS) + 2, 4, padding_idx=0)
        self.hidden = nn.Linear(4, 6, bias=False)
        self.out = nn.Linear(6, 2, bias=False)

    def forward(self, ids):
        return self.out(self.hidden(self.embedding(ids)).tanh().sum(1))


def encode(texts):
    rows = [torch.tensor([WORDS.index(word) + 2 if word in WORDS else 1 for word in text.split()]) for text in texts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


class TwoDevices(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first = nn.Linear(4, 5).to(device)
        self.second = nn.Linear(5, 3)

    def forward(self, x):
        return self.second(self.first(x).relu().cpu())


@job
def simulation(model, x, y, device):
    """The simulation computes as the CPU does, and refuses what the real device would."""
    moved = x.float().to(device)
    if device != "cpu":
        refused = [moved.numpy, lambda: moved + x]
        if device.type == "mps":
            refused += [moved.double, lambda: moved.to("cpu", torch.float64), lambda: moved.take(y.to(device))]
        for call in refused:
            with pytest.raises((TypeError, RuntimeError)):
                call()
    return (moved * torch.tensor(2.0) + torch.ones(1, device=device)).mean((1, 2, 3)).tolist()


@job
def layers_and_extract(model, x, y, device):
    extracted = nncov.extract(model, x[:4].double() / 255, device=device, activations=True, reduce="max")
    listed = nncov.layers(model, x[:4], device=device)
    return numbers([listed.to_dict(), *(array.tolist() for array in extracted.values())])


@job
def measure(model, x, y, device):
    criteria = [*registered_criteria(), "nlc:prior=true"]
    return values(nncov.measure(model, (x[:12], y[:12]), train=(x[12:], y[12:]), criteria=criteria, device=device))


@job
def check(model, x, y, device):
    """The planted model has a blind spot, so the test of its cause runs too."""
    data = {"train": sides(60, 1), "new": sides(60, 2)[0], "criteria": "nc", "device": device}
    diagnosis = nncov.check(sides_classifier(), sides(200, 0, dark=50), **data)
    return numbers([diagnosis.accuracy, diagnosis.slices[0].inputs.tolist(), diagnosis.slices[0].cause.to_dict()])


@job
def fit(model, x, y, device):
    """A profile that was fitted on the device serves on the CPU. It is large, so neighbours are searched in groups."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    reference = torch.randn(1200, 4)
    nncov.fit(model, reference, profile="a.profile", device=device)
    test = torch.randn(20, 4)
    runs = [nncov.measure(model, test, profile="a.profile", device=each) for each in ("cpu", device)]
    return [result.value for run in runs for result in run.criteria]


@job
def data_on_the_device(model, x, y, device):
    data = ((x[:12] / 255).to(device), y[:12].to(device))
    model.to(device)
    attacked = nncov.attack(model, data, attacks="fgsm:eps=0.01")
    return [*values(nncov.measure(model, data)), *numbers(attacked.to_dict()), nncov.fuzz(model, data, budget=8).seeds]


@job
def text(model, x, y, device):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(2, 7))) for _ in range(20)]
    model = nncov.load_model(TextClassifier(), encode=encode)
    run = nncov.measure(model, texts[:8], train=texts[8:], reduce="last", device=device)
    campaign = nncov.fuzz(model, texts[:8], budget=32, device=device)
    trained = nncov.train(model, (texts, np.arange(20) % 2), epochs=1, device=device)
    return [*values(run), campaign.distinct_failures, *trained.losses]


@job
def recurrent(model, x, y, device):
    model = Recurrent()
    x = torch.rand(8, 3, 4)
    data = (x, model(x).argmax(1))
    run = nncov.measure(model, data, device=device)
    attacked = nncov.attack(model, data, attacks="fgsm:eps=0.3", device=device)
    return [*values(run), *numbers(attacked.to_dict()), *nncov.train(model, data, epochs=1, device=device).losses]


@job
def split_model(model, x, y, device):
    model = TwoDevices(device)
    run = nncov.measure(model, torch.randn(8, 4))
    assert model.first.weight.device == torch.device(device) and model.second.weight.is_cpu
    return values(run)


@job
def onnx_file(model, x, y, device):
    with _disable_current_modes():
        torch.onnx.export(model, (x[:1] / 255,), "a.onnx", dynamo=False)
    return values(nncov.measure("a.onnx", (x[:8], y[:8]), train=(x[8:], y[8:]), device=device))


@job
def record(model, x, y, device):
    """The user's code moves the model after the recorder was made, and the recorder never moves it back."""
    recorder = nncov.record(model, train=(x[12:], y[12:]))
    model.to(device)
    with recorder:
        for rows in (slice(6), slice(6, 12)):
            model((x[rows] / 255).to(device))
            recorder.label(y[rows].to(device))
    with nncov.record(model) as second:
        model((x[:6] / 255).to(device))
    return [*values(recorder.run), *values(second.run)]


@job
def rank_and_minimize(model, x, y, device):
    test = (x[:12], y[:12])
    reference = {"train": (x[12:], y[12:]), "device": device}
    orders = [nncov.rank(model, test, by=by, **reference).to_dict()["order"] for by in ("dsa", "lsa", "coverage")]
    kept = nncov.minimize(model, test, criteria=["kmnc:k=3", "tknc"], **reference).to_dict()["kept"]
    return numbers([orders, kept, nncov.diversity(model, test, **reference)])


@job
def fuzz_and_replay(model, x, y, device):
    seeds = (x[:6], y[:6])
    campaign = nncov.fuzz(model, seeds, budget=32, out="findings", judge=copy.deepcopy(model), device=device)
    guided = [nncov.fuzz(model, seeds, budget=16, guide=g, shrink=False, device=device) for g in ("kmnc", "ss", "cc")]
    replayed = nncov.replay("findings", model, device=device)
    assert campaign.distinct_failures
    return numbers([[each.distinct_failures for each in (campaign, *guided)], replayed.to_dict()])


@job
def attack(model, x, y, device):
    return numbers(nncov.attack(model, (x[:4], y[:4]), attacks=ATTACKS, eps=2 / 255, device=device).to_dict())


@job
def robustness(model, x, y, device):
    result = nncov.robustness(model, (x[:2], y[:2]), batches=4, samples_per_batch=4, device=device)
    return [result.lipschitz.log10, *result.clever.scores]


@job
def defence(model, x, y, device):
    defended = copy.deepcopy(model)
    defended[-1].bias.data[0] += 0.05
    result = nncov.defence(model, (x[:8], y[:8]), defended=defended, attacks="fgsm:eps=0.01", device=device)
    return numbers(result.to_dict())


@job
def train(model, x, y, device):
    options = {"epochs": 1, "augment": ["shift", "flip"], "adversarial": "fgsm:eps=0.01", "out": "a.safetensors"}
    result = nncov.train(model, (x[:16], y[:16]), batch_size=8, device=device, **options)
    return [result.accuracy, *result.losses]


@job
def audit(model, x, y, device):
    data = (torch.cat([x, x.flip(2)]), torch.cat([y, y]))
    return numbers(nncov.audit(model, data, criteria="nc", suites=20, size=25, device=device).to_dict())


@job
def study(model, x, y, device):
    np.savez("train.npz", x=x[20:, 0, :8, :8], y=y[20:])
    np.savez("test.npz", x=x[:20, 0, :8, :8], y=y[:20])
    data = {"images": {"train": "train.npz", "test": "test.npz"}}
    models = [{"model": "zoo:digits-cnn", "epochs": 1}]
    result = nncov.study("depth", "study", plan={"sizes": [10], "data": data, "models": models}, device=device)
    assert not result.failures, result.failures
    return [row["value"] for row in result.rows]


def run_job(name, device):
    """Return a job's numbers, or its traceback."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(400, 3)).eval()
    x = torch.randint(0, 256, (60, 3, 12, 12), dtype=torch.uint8)
    with torch.no_grad():
        model[-1].bias -= model(x / 255).mean(0)  # This makes it predict every class.
        y = model(x / 255).argmax(1)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(folder))
        try:
            return [math.nan if value is None else value for value in JOBS[name](model, x, y, device)]
        except Exception:
            return traceback.format_exc()


def run_everywhere(names):
    from tests.devices import simulator

    device = simulator.install()
    outcomes = {"cpu": {name: run_job(name, "cpu") for name in names}}
    with simulator.Factories():
        for rules in ("cuda", "mps"):
            simulator.Rules.is_mps = rules == "mps"
            outcomes[rules] = {name: run_job(name, device) for name in names}
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(run_everywhere(sys.argv[1:] or JOBS), default=float))
