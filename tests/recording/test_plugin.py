import importlib.util
import runpy

import pytest

import nncov

SUITE = """
import pytest, torch

@pytest.fixture(scope="{scope}")
def recorded(nncov_record):
    model = torch.nn.Linear(4, 4, bias=False).eval()
    model.weight.data = torch.eye(4)
    return model, nncov_record(model)

@pytest.mark.parametrize("unit", [0, 1, 2, 2])
def test_unit(recorded, unit):
    model, recorder = recorded
    assert model(torch.eye(4)[[unit]]).argmax() == unit
    recorder.label([unit])
"""


@pytest.fixture
def project(pytester):
    pytester.makepyprojecttoml(
        "[tool.pytest.ini_options]\n[tool.nncov]\ncriteria = 'tknc:k=1'\npytest.out = 'run.nncov'"
    )
    pytester.makepyfile(test_model=SUITE.format(scope="session"))
    return pytester


def test_inert_and_cheap_unless_asked_for(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_nothing(nncov_record):
            nncov_record(object()).label([1])
            assert "nncov.pytest_plugin" in sys.modules and not {"torch", "rich", "typer"} & set(sys.modules)
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= nncov*")


@pytest.mark.parametrize(("limit", "code"), [("0.75", 0), ("0.76", 1)])
def test_summary_and_gate(project, limit, code):
    result = project.runpytest_inprocess("--nncov-fail-under", f"tknc={limit}")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*= nncov: Linear =*", "4 inputs*accuracy 100.00%", "tknc:k=1*75.0%*3 of 4"])
    assert result.ret == code and nncov.Run.load(project.path / "run.nncov").inputs == 4


def test_new_instances_and_xdist_workers_are_combined(project):
    project.makepyfile(test_model=SUITE.format(scope="function"))
    assert project.runpytest_subprocess("--nncov", "-n", "2").ret == 0
    run = nncov.Run.load(project.path / "run.nncov")
    assert (run.inputs, run["tknc"].covered) == (4, 3)


def test_different_models_are_reported_apart(project):
    project.makepyfile(
        test_other="import torch\ndef test_it(nncov_record):\n m = torch.nn.Linear(2, 2)\n"
        " nncov_record(m, 'a/b')\n m(torch.ones(1, 2))"
    )
    project.runpytest_inprocess("--nncov").assert_outcomes(passed=5)
    assert sorted(file.name for file in project.path.glob("*.nncov")) == ["run-Linear.nncov", "run-a_b.nncov"]


def test_a_gate_with_nothing_recorded_fails(pytester):
    pytester.makepyfile("def test_nothing(): assert 1")
    result = pytester.runpytest_inprocess("--nncov-fail-under", "nc=0.1")
    assert result.ret == 1 and "No model was recorded" in result.stdout.str()
    assert pytester.runpytest_inprocess("--nncov-fail-under", "nc").ret == pytest.ExitCode.USAGE_ERROR


def test_the_plugin_imports_without_the_names_that_pytest_6_lacks(monkeypatch):
    for name in ("Parser", "Config"):
        monkeypatch.delattr(pytest, name)
    assert "pytest_addoption" in runpy.run_path(importlib.util.find_spec("nncov.pytest_plugin").origin)
