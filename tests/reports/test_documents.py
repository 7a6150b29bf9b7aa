"""Gates, JSON, Markdown and JUnit."""

import html
import json
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

import nncov
from nncov.reports.text import describe_gate
from nncov.runs.gates import Gate
from tests.support.hostile import HOSTILE, hostile_runs


@pytest.fixture
def half(tmp_path):
    """tknc:k=1 is 2 of 4, nlc is 1/8 and accuracy is 1 of 2. Without a second class, dsc is undefined."""
    model = torch.nn.Linear(4, 4, bias=False)
    model.weight.data = torch.eye(4)
    x = torch.tensor([[2.0, 1, 0, 0], [0, 1, 0, 0]])
    nncov.measure(model, (x, [0, 3]), criteria=["tknc:k=1", "nlc"]).save(tmp_path / "half")
    nncov.measure(model, x, train=x[:1]).save(tmp_path / "undefined")
    return tmp_path / "half"


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        ("tknc=0.5", 0),
        ("TKNC:k=1=50%", 0),
        ("tknc=0.5001", 3),
        ("accuracy=1/2", 0),
        ("accuracy=51%", 3),
        ("nlc=0.0625", 0),
        ("nlc=7", 3),
        ("tknc=50", 2),
        ("tknc:k=1", 2),
        ("tknc:k=2=0.1", 2),
        ("kmnc=0.1", 2),
        ("0.5", 2),
        ("tknc=nan", 2),
    ],
)
def test_fail_under(cli, half, gate, code):
    found, _, err = cli("report", half, "--fail-under", gate)
    assert found == code and ("Gate failed" in err) == (code == 3)


def test_an_undefined_value_fails_its_gate(half):
    assert not nncov.report(half.with_name("undefined"), fail_under={"dsc": 0}).passed
    assert not nncov.report(half.with_name("undefined"), fail_under="accuracy=0").passed


def test_a_near_miss_does_not_look_like_the_limit():
    assert describe_gate(Gate("nc", "fail-under", "share", 0.8, 0.799996)) == "nc is 79.9996%, below the required 80%"


@pytest.mark.parametrize(
    ("drop", "text"),
    [(0.01, "fell by 1 point"), (-0.11, "rose by 11 points"), (0, "did not change")],
)
def test_a_drop_is_given_in_points(drop, text):
    assert describe_gate(Gate("nc", "max-drop", "share", 0.01, drop)) == f"nc {text}; it may fall by 1 point"


def test_a_failed_gate_still_writes_everything(cli, demo, model_flags, tmp_path):
    outputs = [word for form in ("out", "html", "markdown", "junit", "json") for word in (f"--{form}", f"to/{form}")]
    gates = ["--fail-under", "nc=0.99", "--fail-under", "accuracy=0.9"]
    assert cli("measure", *model_flags, "--test", demo / "full.npz", *outputs, *gates)[0] == 3
    measured = json.loads((tmp_path / "to/json").read_text())
    assert [gate["passed"] for gate in measured["gates"]] == [False, True] and not measured["passed"]
    assert json.loads(cli("report", "to/out", *gates, "--json", "-")[1]) == measured
    suite = ElementTree.parse(tmp_path / "to/junit").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("5", "1")
    assert [case.get("name") for case in suite.iter("testcase") if case.find("failure") is not None] == ["nc"]
    assert (
        "FAILED: nc" in (tmp_path / "to/markdown").read_text() and "Gate failed" in (tmp_path / "to/html").read_text()
    )


def test_a_mistyped_gate_fails_before_the_model_is_loaded(cli):
    code, _, err = cli("measure", "--model", "missing.py:f", "--test", "missing.npz", "--fail-under", "kmnc=0.5")
    assert code == 2 and "nc, tknc, tknp, nlc" in err


def test_classes(half):
    rows = nncov.report(half).to_dict()["classes"]
    assert [(row["inputs"], row["accuracy"]) for row in rows] == [(1, 1), (0, None), (0, None), (1, 0)]
    assert [row["coverage"]["tknc:k=1"] for row in rows] == [0.25, 0, 0, 0.25]


def test_names_stay_text_in_markdown_and_xml(tmp_path):
    first, second = hostile_runs(tmp_path)
    nncov.diff(first, second, markdown=tmp_path / "d.md", junit=tmp_path / "d.xml")
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "d.md").read_text())
    assert f"<td>{html.escape(HOSTILE, quote=False)} (0)</td>".replace('"', "&quot;") in page
    assert not any(tag in page for tag in ("<u>", "<em>", "<code>", "<a ", "<img")) and "@cmd" not in page
    nncov.report(second, junit=tmp_path / "r.xml")
    assert HOSTILE in ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("name")
    assert ElementTree.parse(tmp_path / "d.xml").find(".//u") is None


def test_a_report_never_replaces_a_run(cli, half):
    before = half.with_name("undefined").read_bytes()
    assert cli("report", half, "--html", "undefined")[0] == cli("report", half, "--json", half)[0] == 1
    assert half.with_name("undefined").read_bytes() == before


def test_a_damaged_run(cli, half):
    half.write_bytes(half.read_bytes()[:-9])
    code, _, err = cli("report", half)
    assert code == 1 and "damaged" in err


def test_the_default_set_is_shown_by_evidence_and_others_as_asked(full_run, half, tmp_path):
    def shown(run):
        nncov.report(run, markdown=tmp_path / "out.md")
        return [line.split()[1] for line in (tmp_path / "out.md").read_text().splitlines() if line[:1] == "|"][2:]

    stored = [result.label for result in nncov.Run.load(full_run).criteria]
    assert (stored[0], stored[-1]) == ("nc", "lrc") and shown(half) == ["tknc:k=1", "nlc"]
    assert shown(full_run)[:4] == ["lrc", "region", "tknc", "nc"] and sorted(shown(full_run)[:12]) == sorted(stored)
