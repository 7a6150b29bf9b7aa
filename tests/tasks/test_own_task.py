import html
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.tasks.outcomes import Outcome, Outcomes

SOURCE = """
import torch, nncov

class Twice(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
        self.weight.data.fill_(2)

    def forward(self, x):
        return {"value": super().forward(x)[:, 0], "input": x}

class Largest(nncov.Task):
    metric_kinds = (nncov.Metric("largest", higher_is_better=False, is_fraction=False),)

    def error(self, output, label):
        return abs(float(output["value"]) - label)

    def summarise(self, outcomes):
        return {"largest": outcomes.error.max()}
"""


def test_a_task_in_a_file_is_never_loaded_because_a_run_names_it(cli, monkeypatch):
    Path("own.py").write_text(SOURCE)
    Path("test.csv").write_text("x,label\n1,2\n2,5\n3,9\n4,8\n")
    for shard in (0, 1):
        flags = ["--task", "own.py:Largest", "--shard", f"{shard}/2", "--out", shard, "-c", "nc"]
        assert cli("measure", "--model", "own.py:Twice", "--test", "test.csv", *flags)[0] == 0
    code, output, _ = cli("combine", 0, 1, "--fail-under", "largest=2", "--json", "-")
    assert code == 3 and json.loads(output)["metrics"] == {"largest": 3} and json.loads(output)["task"] == "Largest"
    assert b"own.py:Largest" not in Path("0").read_bytes()
    monkeypatch.setattr(nncov.Task, "__subclasses__", list, raising=False)  # A new process has not imported the file.
    code, _, error = cli("combine", 0, 1)
    assert code == 1 and "--plugin" in error and cli("report", 0)[0] == 0


def test_mistakes_in_a_task_are_named():
    class Broken(nncov.Task):
        def error(self, output, label):
            return 1 / 0

    class Undeclared(nncov.Task):
        def error(self, output, label):
            return 0

        def summarise(self, outcomes):
            return {"score": 1}

    data = torch.randn(3, 2), [1, 2, 3]
    for task, message in [(Broken, "Broken failed: ZeroDiv"), (Undeclared, "higher_is_better"), (dict, "subclass")]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.measure(nn.Linear(2, 1), data, task=task, criteria="nc")


def test_an_error_of_nan_fails_its_input_and_the_gate():
    class Echo(nncov.Task):
        def __init__(self):
            self.tolerance = 5

        def error(self, output, label):
            return label or np.nan

    run = nncov.measure(nn.Linear(2, 1), (torch.randn(3, 2), [0, 1, 6]), task=Echo, criteria="nc", fail_under="error=9")
    assert run.table.failed.tolist() == [True, False, True] and not run.passed


def test_the_words_of_a_task_stay_text(tmp_path):
    attack = "<script>alert(1)</script>"

    class Echo(nncov.Task):
        def judge(self, output, label):
            return nncov.Outcome(attack, True, 1, expected=label)

        def tabulate(self, outcomes):
            return [nncov.MetricTable(attack, [attack], [[attack]])]

    paths = {name: tmp_path / name for name in ("html", "markdown")}
    nncov.measure(nn.Linear(2, 1), (torch.randn(2, 2), [attack] * 2), task=Echo(), criteria="nc", **paths)
    assert all(attack not in path.read_text() for path in paths.values())
    assert paths["html"].read_text().count(html.escape(attack)) == 7


def test_a_stored_run_of_a_task_opens():
    run = nncov.Run.load(Path(__file__).parents[1] / "fixtures" / "regression-2.nncov")
    assert run.metrics["mae"] == 2 and run.table.to_frame().label.tolist() == ["1", "4", "7"]
    assert run.table.failed.tolist() == [False, False, True] and nncov.combine(run).metrics == run.metrics


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.data())
def test_rows_stay_with_their_inputs(counts, data):
    singles = [Outcome(str(at), rows=[[at, row] for row in range(count)]) for at, count in enumerate(counts)]
    outcomes = Outcomes.join([Outcomes.of([single], [True]) for single in singles])
    chosen = data.draw(st.lists(st.integers(0, len(counts) - 1), max_size=8))
    taken = outcomes.take(np.array(chosen, int))
    assert taken.rows.tolist() == [row for at in chosen for row in singles[at].rows]
    assert taken.predicted_texts == [str(at) for at in chosen]
