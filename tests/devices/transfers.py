"""Counts the copies and waits of `check`, which includes `measure`, on the simulated accelerator, as JSON.

To see which lines of nncov cause them: python -m tests.devices.transfers --lines
"""

import json
import sys
import warnings
from collections import Counter

import torch
from torch import nn

import nncov
from nncov.criteria.numerics import reservoir

INPUTS = 1024


def network(layers):
    torch.manual_seed(0)
    hidden = [module for _ in range(layers - 2) for module in (nn.Tanh(), nn.Conv2d(4, 4, 1))]
    return nn.Sequential(nn.Conv2d(3, 4, 1), *hidden, nn.Flatten(), nn.Linear(16, 3)).eval()


def count_by_line(simulator, device, layers, inputs, batch_size):
    model = network(layers)
    x = torch.randint(0, 256, (inputs, 3, 2, 2), dtype=torch.uint8)
    y = torch.randint(0, 3, (inputs,))
    reservoir._upload_rows.cache_clear()  # An earlier case may have sampled the same rows.
    with simulator.Factories():
        return simulator.Transfers.during(
            lambda: nncov.check(model, (x, y), train=(x.flip(2), y), device=device, batch_size=batch_size)
        )


def count_all():
    """Return the counts by line for each case, under the name "layers inputs batch_size"."""
    from tests.devices import simulator

    device = simulator.install()
    cases = [(layers, inputs, 512) for layers in (4, 6) for inputs in (INPUTS, 2 * INPUTS)]
    cases.append((4, INPUTS, 256))
    return {" ".join(map(str, case)): count_by_line(simulator, device, *case) for case in cases}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    totals = {}
    for name, counts in count_all().items():
        totals[name] = Counter()
        for (kind, line), count in counts.items():
            totals[name][f"{kind} at {line}" if "--lines" in sys.argv else kind] += count
    print(json.dumps(totals, indent=1))
