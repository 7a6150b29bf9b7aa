"""Shrinking many failures together, without running an input twice, ends as shrinking each alone would."""

import pytest
import torch

import nncov
from nncov.fuzzing import fuzzer
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.shrinker import shrink_chain, shrink_failures
from tests.support.pictures import brightness_classifier, textured


def shrink_alone(executor, failure, chain):
    """Return the shrunk chain and the number of inputs that were run, which is every valid candidate."""
    shrinker = shrink_chain(chain)
    still_fails = None
    evaluations = 0
    while True:
        try:
            mutants = [Mutant(failure.seed, shrinker.send(still_fails))]
        except StopIteration as stop:
            return stop.value, evaluations
        rendered = executor.engine.render(mutants)
        evaluations += int(rendered.valid[0])
        still_fails = rendered.valid[0] and failure in executor.run(rendered.inputs, mutants).failures(0)


@pytest.mark.parametrize("round_size", [3, 128])
def test_against_shrinking_one_failure_at_a_time(monkeypatch, round_size):
    alone = {}

    def shrink_both_ways(search, interrupts):
        for failure, record in search.failures.items():
            alone[failure] = shrink_alone(search.executor, failure, record.chain)
        search.executor.round_size = round_size
        yield from shrink_failures(search, interrupts)
        assert [record.chain for record in search.failures.values()] == [chain for chain, _ in alone.values()]

    monkeypatch.setattr(fuzzer, "shrink_failures", shrink_both_ways)
    model = brightness_classifier(127.5 / 255, 137.5 / 255)
    seeds = textured(120, 126, 128, 132, 139, 145)
    campaign = nncov.fuzz(model, seeds, budget=400, mutators=["shift", "occlusion", "brightness:most=0.04", "jpeg"])
    assert len(alone) > 2 * 3
    assert 0 < campaign.shrink_evaluations < sum(evaluations for _, evaluations in alone.values())


def test_failures_of_one_mutant_share_their_candidates():
    def is_brighter(inputs, outputs, seed_outputs):
        return outputs.argmax(1) > seed_outputs.argmax(1)

    def shrink_evaluations(*oracles):
        job = {"budget": 100, "mutators": "brightness", "guide": "none", "oracles": list(oracles)}
        campaign = nncov.fuzz(brightness_classifier(127.5 / 255), torch.from_numpy(textured(120)), **job)
        assert campaign.distinct_failures == len(oracles)
        return campaign.shrink_evaluations

    assert 0 < shrink_evaluations("label") == shrink_evaluations("label", is_brighter)
