"""The committed table of `study correlation`, and what the docs make of it."""

import re
import shutil

import numpy as np
import pandas
import pytest
from scipy import stats

import nncov
from nncov.studies.common.folder import read_table, short_key
from tests.support import outside
from tests.support.studying import preset_jobs

FOLDER = outside.ROOT / "docs" / "correlation"
PAGE = (outside.ROOT / "docs" / "explanation" / "coverage-and-robustness.md").read_text("utf-8")


@pytest.fixture(scope="module")
def models():
    rows = pandas.read_csv(FOLDER / "results.csv").query("kind in ('model', 'coverage', 'robustness')")
    return rows.pivot(index=["data", "model", "variant"], columns="metric", values="value")


def test_the_table_is_the_whole_of_the_preset_as_it_stands(models):
    tasks = preset_jobs("correlation", "cpu")
    assert {short_key(task.key) for task in tasks} == read_table(FOLDER / "results.csv").keys()
    assert models.shape == (100, 4 + 10 + 5) and models.notna().all(axis=None)


def test_base_models_of_up_to_34_layers_reach_the_floor(models):
    base = models.query("variant == 'base'")
    low = [name for (data, name, _), got in base.accuracy.items() if got < {"mnist": 0.95, "cifar10": 0.45}[data]]
    assert len(base) == 25 and [name for name in low if int(name.rpartition("-")[2]) <= 34] == []


def test_the_figures_are_those_of_the_table(tmp_path):
    def texts(folder):
        return {file.name: re.findall(r">([^<>]+)</text>", file.read_text("utf-8")) for file in folder.glob("*.svg")}

    shutil.copy(FOLDER / "results.csv", tmp_path)
    nncov.study("correlation", tmp_path, redraw=True)
    drawn = texts(tmp_path / "figures")
    assert drawn == texts(FOLDER / "figures") and "region" in drawn["coverage-mnist.svg"]
    assert (tmp_path / "models.csv").read_text() == (FOLDER / "models.csv").read_text()


@pytest.mark.parametrize(
    ("row", "data", "least"),
    [("MNIST", "mnist", 0), ("MNIST, above the floor", "mnist", 0.95), ("CIFAR-10", "cifar10", 0)],
)
def test_the_summary_on_the_page_against_scipy(models, row, data, least):
    own = models.loc[data].query(f"accuracy >= {least}")
    criteria = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "nlc", "region")
    taus = [stats.kendalltau(own[a], own[b])[0] for a in criteria for b in ("clever1", "clever2", "cleverinf", "pgd")]
    cells = re.search(rf"^\| {row} \|(.*)\|$", PAGE, re.MULTILINE)[1].split("|")
    expected = [len(own), np.median(np.abs(taus)), stats.kendalltau(own.cleverinf, own.pgd)[0]]
    assert [float(cells[at]) for at in (0, 2, -1)] == pytest.approx(expected, abs=0.005)
