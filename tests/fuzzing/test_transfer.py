"""The guide `transfer`, which is what `auto` does where no oracle has margins."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import nncov
from nncov.fuzzing.chains import Mutant, Step
from nncov.fuzzing.corpus import Feedback
from nncov.fuzzing.transfer_corpus import TransferCorpus
from tests.fixtures import stored

OLD_CHECKPOINT = Path(stored.__file__).with_name("own-oracle-1.checkpoint")


def interrupt(status):
    signal.raise_signal(signal.SIGINT)


def found(campaign):
    return [(finding.source, finding.evaluation, finding.steps) for finding in campaign.findings]


def test_half_of_the_parents_get_a_first_failure_and_broken_seeds_are_picked_less():
    first, later, passing = ((Step(mutator, 0.5, (0.1,) * 4),) for mutator in range(3))
    mutants = [Mutant(0, first), Mutant(0, later), Mutant(1, passing)]
    failed = np.array([True, True, False])
    rng = np.random.default_rng(0)
    corpus = TransferCorpus(2)
    assert {parent.chain for parent in corpus.pick(20, rng)} == {()}
    corpus.update(Feedback(np.arange(3), mutants, ~failed, failed, np.zeros((3, 0)), []), rng)
    parents = corpus.pick(4000, rng)
    assert {parent.chain for parent in parents} == {(), first}
    assert np.mean([parent.chain == first for parent in parents]) == pytest.approx(0.5, abs=0.03)
    assert np.mean([parent.seed == 0 for parent in parents]) == pytest.approx(0.1 / 1.1, abs=0.02)


def test_auto_transfers_for_an_oracle_without_margins_and_resumes(tmp_path):
    assert stored.own_oracle_campaign(tmp_path / "a", budget=600, watch=interrupt).stop_reason == "interrupted"
    with pytest.raises(nncov.NncovError, match="guide"):
        stored.own_oracle_campaign(tmp_path / "a", budget=600, resume=True, guide="none")
    resumed = stored.own_oracle_campaign(tmp_path / "a", budget=600, resume=True)
    assert found(resumed) == found(stored.own_oracle_campaign(None, budget=600, guide="transfer"))
    assert found(resumed) != found(stored.own_oracle_campaign(None, budget=600, guide="kmnc"))


def test_an_old_checkpoint_of_auto_goes_on_by_coverage(tmp_path):
    shutil.copy(OLD_CHECKPOINT, tmp_path / "checkpoint")
    stopped = stored.own_oracle_campaign(tmp_path, budget=600, resume=True, watch=interrupt)
    resumed = stored.own_oracle_campaign(tmp_path, budget=600, resume=True)
    assert found(resumed) == found(stored.own_oracle_campaign(None, budget=600, guide="kmnc"))
    assert 128 < stopped.evaluations < max(finding.evaluation for finding in resumed.findings)
