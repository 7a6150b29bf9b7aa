"""One declaration gives an option its keyword, flag, setting and documentation."""

import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import nncov
from nncov.cli.app import COMMANDS
from nncov.config.commands import COMMAND_OPTIONS, PYTHON_ONLY_OPTIONS, format_flag, reference_page
from nncov.config.coverage_options import MeasureOptions
from nncov.config.declarations import command_line_declarations
from nncov.config.options import ModelOptions
from nncov.runs import extraction
from tests.support.outside import ROOT

X = np.array([[3, 0], [1, 1.1], [0, 1]], np.float32)


def identity():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.eye(2)
    return model


def unused(result):
    return [text.split()[0] for text in result.warnings if getattr(text, "code", None) == "unused-option"]


def test_the_reference_page_is_current():
    """To make it again: python -m nncov.config.commands > docs/reference/options.md"""
    assert (ROOT / "docs/reference/options.md").read_text("utf-8") == reference_page()
    assert COMMANDS.keys() == COMMAND_OPTIONS.keys()


@pytest.mark.parametrize(("name", "options"), (COMMAND_OPTIONS | PYTHON_ONLY_OPTIONS).items())
def test_every_flag_is_a_documented_keyword(name, options):
    function = getattr(nncov, name)
    for key, declaration in command_line_declarations(options).items():
        if declaration.in_python:
            assert key in inspect.signature(function).parameters and f"\n    {key}: " in function.__doc__


def test_python_values_are_accepted_and_data_is_untouched():
    batches = (batch for batch in [X])
    options = MeasureOptions(
        model="zoo:x",
        test=batches,
        mean=torch.full((2, 1, 1), 0.5),
        std=np.array([0.25, 2]),
        bounds=[np.float32(-1), 1],
        image_size=np.int64(8),
        limit=np.int32(3),
        samples=np.False_,
        layers=("a", "b"),
        weights=Path("w"),
        device=torch.device("cpu"),
        reduce=None,
    )
    assert options.test is batches and next(batches) is X
    assert (options.mean, options.std, options.bounds, options.image_size) == ((0.5, 0.5), (0.25, 2), (-1, 1), (8, 8))
    assert (options.limit, options.samples, options.layers, options.reduce) == (3, False, ["a", "b"], "mean")


@pytest.mark.parametrize("keywords", [{"limit": "many"}, {"bounds": (1, 0)}, {"mean": object()}, {"weights": 3}])
def test_wrong_values_are_named_as_keywords(keywords):
    with pytest.raises(nncov.UsageError, match=f"^{next(iter(keywords))}= must be"):
        ModelOptions(**keywords)


def test_flags_in_messages():
    formatter = pickle.loads(pickle.dumps(format_flag))
    cases = [("criteria", "nc"), ("samples", False), ("train_limit", None), ("batch_axis", 1)]
    assert [formatter(*case) for case in cases] == ["--criterion nc", "--no-samples", "--train-limit", "batch_axis=1"]


def test_unused_options_warn():
    assert unused(nncov.fit(identity(), X, limit=2)) == ["limit="]
    assert unused(nncov.measure(identity(), X, train_limit=2, label="y", limit=2)) == ["label=", "train_limit="]
    assert unused(nncov.rank(identity(), X, train=X, top=1)) == ["top=", "train="]
    assert unused(nncov.attack(identity(), X / 3, attacks="fgsm:eps=0.1", layers="0", reduce="mean")) == ["layers="]


def test_shared_settings_do_not_warn(cli, demo, model_flags):
    measure = ["measure", *model_flags, "--test", demo / "test.npz", "--limit", 20, "-c", "nc"]
    Path("nncov.toml").write_text("train-limit = 5")
    assert "no effect" not in cli(*measure)[2]
    Path("nncov.toml").write_text("[measure]\ntrain-limit = 5")
    assert "--train-limit has no effect" in cli(*measure)[2]


def test_functions_write_what_commands_do(tmp_path):
    nncov.fit(identity(), X, profile=tmp_path / "profile")
    assert nncov.Profile.load(tmp_path / "profile").inputs == 3
    labelled = (X, np.array([0, 0, 1]))
    run = nncov.measure(identity(), labelled, criteria="nc", fail_under={"accuracy": 0.7}, json=tmp_path / "json")
    assert not run.passed and run.gates[0].value == pytest.approx(2 / 3)
    assert json.loads((tmp_path / "json").read_text())["passed"] is False
    assert nncov.combine(run, fail_under="accuracy=0.6").passed
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(nncov.NncovError, match="named twice"):
        nncov.rank(identity(), tmp_path / "x.npy", out=tmp_path / "x.npy")


def test_ranking_a_run(cli):
    run = nncov.measure(identity(), X, criteria="nc", out="run.nncov")
    ranking = nncov.rank(run, out="order.csv", top=2)  # The logits differ by 3, 0.1 and 1.
    assert ranking.to_frame()["index"].tolist() == [1, 2, 0] and "ranked by gini" in ranking._repr_html_()
    assert len(Path("order.csv").read_text().splitlines()) == 3
    assert json.loads(cli("rank", "run.nncov", "--by", "margin", "--json", "-")[1])["order"] == [1, 2, 0]
    assert "measure it with --criterion dsc" in cli("rank", "run.nncov", "--by", "dsa")[2]
    assert cli("rank")[0] == 2


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always = identity()[0]
        self.sometimes = identity()[0]

    def forward(self, x):
        y = self.always(x).clone()
        chosen = x[:, 0] > 0.5
        if chosen.any():
            y[chosen] = self.sometimes(2 * x[chosen])
        return y


def test_extract(monkeypatch):
    features = nncov.extract(Routed(), X)
    np.testing.assert_allclose(features["always"], X)
    np.testing.assert_allclose(features["sometimes"], [[6, 0], [2, 2.2], [np.nan, np.nan]])
    assert list(features.to_frame()) == ["always[0]", "always[1]", "sometimes[0]", "sometimes[1]"]
    monkeypatch.setattr(extraction, "MAX_EXTRACTED_VALUES", 5)
    with pytest.raises(nncov.NncovError, match="more than the 5 values"):
        nncov.extract(identity(), X)
