"""Shows tests the values that criteria are given, through the public interface."""

import torch

import nncov


class Spy(nncov.Criterion):
    name = "spy"
    kind = "count"

    def __init__(self):
        self.seen = {}

    def _update(self, batch):
        for name, values in {**batch.layers, "<trace>": batch.trace}.items():
            if values is not None:
                self.seen.setdefault(name, []).append(values)

    def _gain(self, batch):
        return torch.zeros(len(batch))

    def result(self):
        return self._result(0, details={name: torch.cat(parts) for name, parts in self.seen.items()})

    def state(self):
        return {}

    def load_state(self, state):
        pass


def values_of(model, data, **options):
    """Each layer's (inputs, neurons) values, in running order."""
    found = dict(nncov.measure(model, data, criteria=[Spy], **options)["spy"].details)
    found.pop("<trace>", None)
    return found


def trace_of(model, data, **options):
    return nncov.measure(model, data, criteria=[Spy], **options)["spy"].details["<trace>"]


def assert_same(found, expected, tolerance=1e-5):
    assert list(found) == list(expected)
    for name in expected:
        torch.testing.assert_close(found[name], expected[name].detach(), atol=tolerance, rtol=tolerance, msg=name)
