import re
import runpy
import shutil
import sys

import pytest

from tests.support import outside


@pytest.fixture
def example(capsys, monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(outside.ROOT / "examples" / f"{name}.py"))
        return [float(number) for number in re.findall(r"(?<= )\d+\.?\d*", capsys.readouterr().out)]

    return run


def test_text_classifier(example):
    outside.hub_model(outside.DISTILBERT)
    accuracy, region, failures, *_ = example("text_classifier", outside.shared("data/sst2"))
    assert accuracy > 85 and region > 50 and failures > 0


def test_language_model(example):
    outside.hub_model("hf:distilbert/distilgpt2")
    _, alike, _, varied = example("language_model")
    assert varied > alike


def test_generation(example):
    outside.hub_model("hf:google/flan-t5-small")
    exact_match, changed, prompts = example("generation")
    assert exact_match >= 50 and changed < prompts


def test_table(example):
    accuracy, _, changed, people, *_ = example("table", outside.shared("data/tabular/adult.csv"))
    assert accuracy > 82 and 0 < changed < people / 4


@pytest.mark.filterwarnings("ignore")
def test_quantised_onnx(example, demo, tmp_path):
    shutil.copytree(demo, tmp_path / "nncov-demo")
    *_, broken, seeds = example("quantised_onnx")
    assert 0 < broken < seeds / 2


def test_regression(example, tmp_path):
    error, *_ = example("regression", outside.shared("data/tabular/adult.csv"))
    assert 5 < error < 9 and "errors are larger" in (tmp_path / "hours.html").read_text("utf-8")


def test_segmentation(example):
    miou, _, swapped_miou, broken, seeds = example("segmentation")
    assert miou > 0.9 and swapped_miou < 0.55 and (broken, seeds) == (0, 20)


def test_multilabel(example):
    f1, _, broken, people = example("multilabel", outside.shared("data/tabular/adult.csv"))
    assert f1 > 0.45 and 0 < broken < people
