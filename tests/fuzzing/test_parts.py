"""Shrinking, corpora and the measures of naturalness."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from skimage.metrics import structural_similarity

from nncov.data.image_ops import ssim
from nncov.fuzzing import corpus
from nncov.fuzzing.chains import Mutant, Step
from nncov.fuzzing.corpus import MarginCorpus, nearest_targets
from nncov.fuzzing.naturalness import frechet_distance, inception_style_score
from nncov.fuzzing.shrinker import shrink_chain


@given(st.integers(1, 9), st.data())
def test_shrinking_keeps_just_the_steps_that_matter_at_about_the_strength_they_need(length, data):
    needs = data.draw(st.dictionaries(st.integers(0, length - 1), st.floats(0.01, 1), min_size=1))
    shrinker, answer = shrink_chain(tuple(Step(at, 1.0, ()) for at in range(length))), None
    with pytest.raises(StopIteration) as end:
        while True:
            strengths = {step.mutator: step.strength for step in shrinker.send(answer)}
            answer = all(strengths.get(at, 0) >= need for at, need in needs.items())
    assert [step.mutator for step in end.value.value] == sorted(needs)
    assert all(0 <= step.strength - needs[step.mutator] <= 1 / 8 for step in end.value.value)


def feedback(mutants, margins=None, reached=()):
    count = len(mutants)
    return corpus.Feedback(np.arange(count), mutants, np.ones(count, bool), np.zeros(count, bool), margins, reached)


def test_corpora_are_capped(monkeypatch):
    monkeypatch.setattr(corpus, "PAPER_MAX_MUTANTS", 7)
    rng, even, paper = np.random.default_rng(0), corpus.UniformCorpus(2), corpus.PaperCorpus(2)
    for number in range(50):
        for each in (even, paper):
            each.update(feedback([Mutant(seed, (Step(number, 1, ()),)) for seed, _ in each.pick(4, rng)]), rng)
    assert [len(kept) for kept in even.state()["kept"]] == [corpus.MAX_MUTANTS_PER_SEED] * 2
    assert len(paper.state()["pool"]) == 9 and paper.state()["pool"][:2] == [Mutant(0), Mutant(1)]


def test_the_papers_parents_are_weighted_and_tried_64_times():
    rng, paper = np.random.default_rng(0), corpus.PaperCorpus(3)
    paper.load_state({**paper.state(), "successes": [0, 4, 9]})
    rounds = [paper.pick(6000, rng) for _ in range(65)]
    shares = np.bincount([seed for seed, _ in rounds[0]]) / 6000
    assert shares == pytest.approx(np.array([1, 0.2, 0.01]) / 1.21, abs=0.015)
    assert rounds[0] == rounds[63] != rounds[64]


def test_effort_follows_the_margin_and_leaves_a_failure_once_it_is_found():
    rng, margins = np.random.default_rng(0), MarginCorpus(*nearest_targets(np.array([[5.0], [5.0], [5.0]])))
    near = Mutant(1, (Step(0, 1, ()),))
    margins.update(feedback([near, Mutant(1, (Step(1, 1, ()),))], np.array([[0.1], [3.0]])), rng)
    assert margins.pick(100, rng).count(near) > 35
    margins.update(feedback([near], np.array([[np.inf]]), reached=[(near, 0)]), rng)
    assert margins.pick(100, rng).count(near) < 25


@given(st.integers(11, 30), st.integers(11, 30), st.sampled_from([1, 3]))
def test_ssim_against_scikit_image(height, width, channels):
    a = torch.rand(2, channels, height, width, dtype=torch.float64)
    b = (a + 0.2 * torch.randn_like(a)).clamp(0, 1)
    job = {"data_range": 1, "channel_axis": 0}
    expected = [structural_similarity(x.numpy(), y.numpy(), **job) for x, y in zip(a, b, strict=True)]
    assert ssim(a, b).tolist() == pytest.approx(expected)


def test_inception_style_score_counts_the_confident_classes():
    assert inception_style_score(100 * torch.eye(5)[:3]) == pytest.approx(3)
    assert inception_style_score(torch.tensor([[1.0, 2], [1, 2], [math.nan, 0]])) == pytest.approx(1)


def test_frechet_distance():
    a, b = torch.randn(50, 4).double(), 1 + torch.randn(40, 4).double() @ torch.randn(4, 4).double()
    first, second = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    assert frechet_distance(a, b) == pytest.approx(float(expected))
    wide = torch.randn(5, 30).double()
    assert frechet_distance(wide, wide + 2) == pytest.approx(4 * 30) and frechet_distance(a[:1], b) is None
