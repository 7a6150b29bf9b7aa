"""Fuzzes on the simulated accelerator, and prints as JSON what a round copies and waits for, and what is found.

To see which lines of nncov cause the counts: python -m tests.devices.fuzzing_transfers --lines
"""

import json
import sys
import warnings
from collections import Counter

import torch

import nncov
from nncov.data.mutators.appearance import Brightness
from tests.devices import simulator
from tests.devices.transfers import network
from tests.support.pictures import brightness_classifier, textured


class NumpyBrightness(Brightness):
    """This is written for the CPU, as a user's mutator may be, although its base class is not."""

    name = "numpy"

    def apply(self, images, strength, draws):
        return images.numpy() + 0.1 * strength.numpy()


def count_second_round(device, guide, layers):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), network(layers))
    seeds = torch.randint(0, 256, (8, 3, 8, 8), dtype=torch.uint8)
    totals = []

    def note_totals(status):
        totals.append(simulator.Transfers.counts.copy())

    job = {"guide": guide, "budget": 140, "shrink": False, "watch": note_totals}
    simulator.Transfers.during(lambda: nncov.fuzz(model, seeds, device=device, **job))
    counts = Counter()
    for (kind, line), count in (totals[1] - totals[0]).items():
        counts[f"{kind} at {line}" if "--lines" in sys.argv else kind] += count
    return counts


def find_failures(device, **options):
    model = brightness_classifier(127.5 / 255)
    campaign = nncov.fuzz(model, textured(120, 132, 126), budget=200, device=device, **options)
    return {"coverage": campaign.curve["coverage"], "mutators": campaign.mutators, "inputs": campaign.inputs.x.tolist()}


def run_all():
    device = simulator.install()
    cases = {"own mutator": {"mutators": ["all", NumpyBrightness]}, "paper": {"preset": "nlc-paper"}}
    on_cpu = {name: find_failures("cpu", **options) for name, options in cases.items()}
    with simulator.Factories():
        return {
            "cpu": on_cpu,
            "device": {name: find_failures(device, **options) for name, options in cases.items()},
            **{guide: [count_second_round(device, guide, layers) for layers in (3, 6)] for guide in ("auto", "nlc")},
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(run_all()))
