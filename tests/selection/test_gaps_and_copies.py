"""A ranking spreads a budget over gaps and slices, and does not spend it on near-copies."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import nncov
from nncov.selection import ranker
from nncov.selection.gap_order import move_copies_back
from tests.support.awkward import identity
from tests.support.hostile import hostile_folder, hostile_model
from tests.support.planted import sides, sides_classifier

MODEL = sides_classifier()
LABELLED = sides(500, 1)


def make_pool():
    """The first 120 images are dark, the next 60 are washed out, and the other 420 are like the labelled ones."""
    images = sides(600, 2, dark=120)[0]
    images[120:180] = images[120:180] // 4 + 190
    return images


POOL = make_pool()


def count_kinds(indices):
    return Counter(np.digitize(indices, [120, 180]).tolist())


def codes(ranking):
    return ranking.to_dict()["warning_codes"]


@pytest.fixture(scope="module")
def checked():
    return nncov.check(MODEL, LABELLED, new=POOL, criteria="nc")


@given(st.lists(st.integers(0, 4), min_size=1, max_size=15), st.randoms(use_true_random=False))
def test_moving_copies_back_against_naive(scenes, random):
    rows = random.sample(range(len(scenes)), len(scenes))
    left, expected = list(rows), []
    while left:
        best_of_each = {scenes[row]: row for row in reversed(left)}
        expected += [row for row in left if row in best_of_each.values()]
        left = [row for row in left if row not in expected]
    moved, copy_of = move_copies_back(np.array(rows), np.array([scenes.index(scene) for scene in scenes]))
    best = {scenes[row]: row for row in reversed(rows)}
    assert moved.tolist() == expected
    assert copy_of == {row: best[scenes[row]] for row in rows if row not in best.values()}


@pytest.mark.parametrize("by", ["gini", "coverage", "mdsa", "random"])
@pytest.mark.parametrize("samples", [True, False])
def test_every_method_takes_each_scene_once_before_any_twice(by, samples):
    rng = np.random.default_rng(0)
    scenes = 128 + 300 * ndimage.gaussian_filter(rng.normal(size=(60, 16, 16)), (0, 2, 2))
    frames = (scenes.repeat(3, axis=0) + rng.normal(0, 1, (180, 16, 16))).clip(0, 255).astype(np.uint8)
    job = {"by": by, "samples": samples} | ({"train": LABELLED} if by == "mdsa" else {})
    ranking = nncov.rank(MODEL, frames, **job)
    unmoved = nncov.rank(MODEL, frames, keep_copies=True, **job)
    first_frames = list({index // 3: index for index in reversed(unmoved.order)}.values())
    assert list(ranking.order[:60]) == [index for index in unmoved.order if index in first_frames]
    assert len(ranking.copy_of) == 120 and not unmoved.copy_of
    assert all(index // 3 == original // 3 for index, original in ranking.copy_of.items())
    assert dict(zip(ranking.order, ranking.scores, strict=True)) == dict(
        zip(unmoved.order, unmoved.scores, strict=True)
    )


def test_a_stored_run_moves_exact_copies_back():
    logits = torch.tensor([[0.0, 0.0], [0.0, 3.0], [0.0, 0.0], [0.0, 1.0]])
    ranking = nncov.rank(nncov.measure(identity(2), logits))
    assert ranking.order == (0, 3, 1, 2) and ranking.to_dict()["copies"] == [{"index": 2, "of": 0}]
    assert [row["copy_of"] for row in ranking.rows()] == [None, None, None, 0]


def test_any_budget_is_spread_over_both_gaps(checked):
    ranking = nncov.rank(MODEL, POOL, by="gaps", train=LABELLED)
    assert sorted(ranking.order) == list(range(600)) and {group.kind for group in ranking.groups} == {"gap"}
    for budget in (10, 50):
        kinds = count_kinds(ranking.order[:budget])
        assert kinds[2] == 0 and min(kinds[0], kinds[1]) >= budget // 4
    stored = nncov.rank(checked, by="gaps")
    assert (stored.order, stored.source, ranking.source) == (ranking.order, "new", "test")
    assert ranking.rows()[0]["reason"].startswith("Gap 1: ") and ranking.rows()[-1]["reason"] == "in no gap"


def test_another_order_says_that_it_leaves_the_new_data_out(checked):
    codes = {by: [warning.code for warning in nncov.rank(checked, by=by).warnings] for by in ("gini", "gaps")}
    assert "new-data-not-ranked" in codes["gini"] and "new-data-not-ranked" not in codes["gaps"]


def test_the_order_of_the_pool_changes_no_choice():
    first, second = (nncov.rank(MODEL, pool, by="gaps", train=LABELLED) for pool in (POOL, POOL[::-1].copy()))
    assert first.order[:50] == tuple(599 - index for index in second.order[:50])


def test_slices_get_a_quarter_of_the_budget():
    ranking = nncov.rank(MODEL, POOL, by="gaps", train=sides(600, 3, dark=120))
    kinds = Counter(ranking.groups[number].kind for number in ranking.group_numbers[:40])
    assert kinds["slice"] == pytest.approx(10, abs=2) and count_kinds(ranking.order[:40])[2] == 0


@pytest.mark.parametrize(("count", "words"), [(300, "No gap or slice"), (5, "could not be looked for")])
def test_without_gaps_the_least_confident_come_first(count, words):
    pool = sides(count, 4)[0]
    ranking = nncov.rank(MODEL, pool, by="gaps", train=LABELLED)
    confidence = ranking._run.table.scores["confidence"][list(ranking.order)].astype(np.float32)
    assert codes(ranking) == ["no-gaps-to-rank"] and words in ranking.warnings[0] and (np.diff(confidence) >= 0).all()


def test_gaps_need_labelled_data(tmp_path):
    with pytest.raises(nncov.NncovError, match="labels already as train="):
        nncov.rank(MODEL, POOL, by="gaps")
    with pytest.raises(nncov.NncovError, match=r"To rank by gaps, make it with .*check"):
        nncov.rank(nncov.measure(MODEL, POOL[:9]), by="gaps")
    nncov.check(MODEL, POOL[:9], train=LABELLED, profile=tmp_path / "profile", criteria="nc")
    assert nncov.rank(MODEL, POOL, by="gaps", profile=tmp_path / "profile").groups


def test_the_command_writes_reasons_and_a_page(cli, checked):
    checked.save("check.nncov")
    flags = ["--by", "gaps", "--top", 12, "--out", "next.csv", "--html", "next.html", "--json", "next.json"]
    code, out, _ = cli("rank", "check.nncov", *flags)
    assert code == 0 and "600 new inputs ranked by gaps" in out and "of the labelled ones" in out
    rows = list(csv.DictReader(Path("next.csv").read_text().splitlines()))
    values, html = json.loads(Path("next.json").read_text()), Path("next.html").read_text()
    assert [int(row["index"]) for row in rows] == values["order"][:12]
    assert values["groups"][0]["share"] > 0.05 > values["groups"][0]["labelled_share"]
    assert sum(group["size"] for group in values["groups"]) == pytest.approx(180, abs=10)
    assert html.count("<img") == 12 and f"Gap {len(values['groups'])}: " in html


@pytest.mark.parametrize(("samples", "images"), [(True, 50), (False, 0)])
def test_the_page_shows_inputs_that_can_be_read_only_once(tmp_path, monkeypatch, samples, images):
    monkeypatch.setattr(ranker, "_THUMBNAIL_BYTES_IN_MEMORY", 1000)
    batches = iter(torch.from_numpy(POOL[:200]).split(50))
    ranking = nncov.rank(MODEL, batches, html=tmp_path / "page.html", samples=samples)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == images and f"<b>#{ranking.order[49]}</b>" in page


def test_the_page_escapes_names(tmp_path, visit):
    (tmp_path / "data").mkdir()
    nncov.rank(hostile_model(), hostile_folder(tmp_path / "data"), html=tmp_path / "page.html")
    assert visit(tmp_path / "page.html").locator(".gallery img").count() > 0
