"""Which output holds the scores, and what they are. Expected values come from plain torch."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nncov

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 3
Pair = namedtuple("Pair", "aux_logits main")


@dataclass
class Outputs:
    embedding: torch.Tensor
    y: torch.Tensor


class Heads(nn.Module):
    """The features have as many values as there are classes, so their width cannot tell them apart."""

    def __init__(self, end):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.other, self.wide = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 7)
        self.end = end

    def forward(self, x):
        return self.end(self, self.body(x))

    def logits(self, x):
        return self.head(self.body(x).tanh()).detach()


def with_auxiliary_head_first(m, h):
    auxiliary = m.other(h)
    return m.head(h.tanh()), auxiliary


def measure(model, data=(X, Y), **options):
    return nncov.measure(model, data, **{"criteria": "nc", **options})


def assert_predicts(run, logits):
    confidence, predicted = logits.detach().softmax(1).max(1)
    assert run.table.predicted.tolist() == predicted.tolist()
    assert run.table.scores["confidence"] == pytest.approx(confidence.numpy(), abs=1e-5)


def about(result):
    return [assumption.about for assumption in result.assumptions]


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(
    "end",
    [
        lambda m, h: (h, m.head(h.tanh())),
        lambda m, h: [h.tanh(), m.head(h.tanh()).softmax(1)],
        lambda m, h: (m.head(h.tanh()), h),
        lambda m, h: ([h, h.tanh()], m.head(h.tanh())),
        lambda m, h: (h[:, :, None] * h[:, None], m.head(h.tanh())),
        lambda m, h: {"z": h, "y": m.head(h.tanh())},
        lambda m, h: Outputs(m.other(h), m.head(h.tanh())),
        lambda m, h: Pair(m.other(h), m.head(h.tanh())),
        lambda m, h: (m.head(h.tanh()), F.normalize(m.other(h))),
        lambda m, h: (m.wide(h), m.head(h.tanh())),
        lambda m, h: (h, h.tanh() @ (1 * m.head.weight).T + m.head.bias),
        lambda m, h: (lambda z: (z.argmax(1), z, z.sigmoid()))(m.head(h.tanh())),
        with_auxiliary_head_first,
    ],
)
def test_the_logits_are_found(end, batch_size):
    model = Heads(end)
    assert_predicts(measure(model, batch_size=batch_size), model.logits(X))


def test_two_heads_are_named_and_the_user_chooses():
    model = Heads(lambda m, h: (m.other(h), m.head(h.tanh())))
    with pytest.raises(nncov.NncovError, match="output='0' or output='1'"):
        measure(model)
    unlabelled = measure(model, X)
    assert unlabelled.classes is None and "output-unclear" in [warning.code for warning in unlabelled.warnings]
    for choice, logits in [(0, model(X)[0]), ("1", model(X)[1]), (-1, model(X)[1])]:
        run = measure(model, output=choice)
        assert_predicts(run, logits)
        assert about(run) == ["task"]
    with pytest.raises(nncov.UsageError, match="It returns 0, 1"):
        measure(model, output="logits")
    with pytest.raises(nncov.NncovError, match="output="):
        measure(model, profile=nncov.fit(model, X, output=0), output=1)


def test_guesses_are_listed_and_can_be_overridden():
    model = Heads(lambda m, h: (h, m.head(h.tanh()).softmax(1)))
    assert about(measure(model)) == ["task", "output", "scores"]
    run = measure(model, task="classification", output=1, scores="logits")
    assert about(run) == []
    assert_predicts(run, model(X)[1])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_logits_that_sum_to_one_by_chance(batch_size):
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    x = torch.tensor([[0.25, 0.75], [3.0, -1.0], [0.6, 0.4]])
    assert_predicts(measure(model, x, batch_size=batch_size), x)


@pytest.mark.parametrize("batch_size", [1, 12])
def test_counts_as_targets_of_one_output_are_no_classes(batch_size):
    assert measure(nn.Linear(4, 1), (X, Y), batch_size=batch_size).task == "regression"


@pytest.mark.parametrize(
    "end",
    [
        lambda m, h: m.head(h).sigmoid(),
        lambda m, h: F.normalize(m.head(h)),
        lambda m, h: {"embedding": m.head(h)},
        lambda m, h: (m.head(h)[:, :, None].expand(-1, -1, 2), h),
    ],
    ids=["multi-label", "unit length", "named", "decoder and code"],
)
def test_outputs_that_are_no_class_scores(end):
    run = measure(Heads(end), X)
    assert (run.task, about(run)) == ("other", ["task"]) and "confidence" not in run.table.scores


def test_sigmoids_with_one_label_each_keep_their_accuracy_and_warn():
    model = Heads(lambda m, h: m.head(h.tanh()).sigmoid())
    run = measure(model)
    assert run.accuracy == pytest.approx((model.logits(X).argmax(1) == Y).float().mean().item())
    assert "multi-label" in [warning.code for warning in run.warnings]


def test_attacks_and_replay_follow_the_choice(tmp_path):
    model = Heads(lambda m, h: (m.other(h), m.head(h.tanh())))
    plain = Heads(lambda m, h: m.head(h.tanh()))
    data = (X.sigmoid(), model.logits(X.sigmoid()).argmax(1))
    report = nncov.attack(model, data, attacks="pgd:eps=1", output=1, out=tmp_path / "findings")
    expected = nncov.attack(plain, data, attacks="pgd:eps=1")
    assert report.findings == expected.findings and "output" not in about(report)
    replay = nncov.replay(tmp_path / "findings", model)
    assert replay.still_failing == len(report.findings) and replay.originals_wrong == 0


def test_training_follows_the_choice():
    model = Heads(lambda m, h: (h, m.head(h.tanh())))
    plain = Heads(lambda m, h: m.head(h.tanh()))
    for module in (model, plain):
        nncov.train(module, (X, Y), epochs=1)
    assert torch.equal(model.head.weight, plain.head.weight)
    assert not torch.equal(model.head.weight, Heads(None).head.weight)


@pytest.mark.parametrize("key", ["ensemble", "pooled_logits"])
def test_a_name_that_only_resembles_that_of_a_feature(key):
    model = Heads(lambda m, h: {"pre_logits": h, key: m.head(h.tanh())})
    assert measure(model).table.predicted.tolist() == model.logits(X).argmax(1).tolist()
