import json
import shutil

import pytest
import typer

from nncov.cli.app import build_program
from nncov.config.commands import all_flags
from nncov.config.settings import SECTIONS

BASE = 'model = "zoo:digits-cnn"\nweights = "demo/weights.safetensors"\ntest = ["demo/full.npz"]\n'


@pytest.fixture
def project(tmp_path, demo):
    shutil.copytree(demo, tmp_path / "demo")
    (tmp_path / ".git").mkdir()
    return tmp_path


def measured(cli, *flags):
    code, out, err = cli("measure", "--json", "-", *flags)
    assert code in (0, 3), err
    return json.loads(out)


@pytest.mark.parametrize(
    ("name", "head"), [("nncov.toml", "\ufeff"), ("pyproject.toml", "[project]\nname = 'x'\n[tool.nncov]\n")]
)
def test_settings_apply_and_flags_win(cli, project, monkeypatch, name, head):
    text = 'limit = 40\nbatch-size = 7\nmean = [0.0]\ncriteria = ["nc", "nlc"]\n'
    text += 'activations = true\nfail-under = {nc = "1%"}\n'
    (project / name).write_text(head + BASE + text, encoding="utf-8", newline="\r\n")
    monkeypatch.chdir(project / "demo")  # Paths are relative to the file, which is found from below.
    found = measured(cli)
    assert (found["inputs"], found["neurons"], found["settings"]["mean"]) == (40, 80, [0])
    assert [c["name"] for c in found["criteria"]] == ["nc", "nlc"] and found["gates"][0]["limit"] == 0.01
    found = measured(
        cli, "--limit", 9, "-c", "tknc", "--no-activations", "--fail-under", "tknc=1", "--test", "test.npz"
    )
    assert (found["inputs"], found["neurons"], len(found["criteria"]), found["passed"]) == (9, 90, 1, False)
    assert cli("measure", "--config", "none")[0] == 2


def test_sections_and_the_reach_of_top_level_keys(cli, project):
    text = 'limit = 30\ncriteria = "nlc"\nout = "run.nncov"\n[rank]\nlimit = 5\nby = "margin"\n'
    (project / "other.toml").write_text(BASE + text)
    ranking = json.loads(cli("rank", "--config", "other.toml", "--json", "-")[1])
    assert (ranking["inputs"], ranking["by"]) == (5, "margin") and not (project / "run.nncov").exists()
    assert measured(cli, "--config", "other.toml")["inputs"] == 30 and (project / "run.nncov").exists()


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("batchsize = 3", 2, "unknown key 'batchsize'. Did you mean 'batch-size'"),
        ("[mesure]\nlimit = 3", 2, "Did you mean 'measure'"),
        ("[rank]\ntypo = 3", 2, "unknown key 'typo'"),
        ("[measure]\nby = 'gini'", 2, "not a setting of measure"),
        ("limit = '3'", 2, "limit must be a whole number"),
        ("samples = 'false'", 2, "true or false"),
        ("batch-size = 1\nbatch_size = 2", 2, "twice"),
        ("limit = = 3", 1, "not valid TOML"),
        ("a = " + "[" * 5000, 1, "not valid TOML"),
        ("limit = " + "9" * 5000, 1, "not valid TOML"),
    ],
    ids=range(10),
)
def test_bad_settings(cli, project, text, code, message):
    (project / "nncov.toml").write_text(BASE + text)
    found, _, err = cli("measure")
    assert found == code and message in err and "nncov.toml" in err


def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, project):
    (project / "nncov.toml").write_text(BASE + 'limit = 5\nout = "~no such user.nncov"')
    assert cli("measure")[0] == 0 and (project / "~no such user.nncov").is_file()


def test_every_flag_is_a_setting_and_every_setting_a_flag():
    commands = typer.main.get_command(build_program(["any"])).commands
    flags = {p.name for name in commands.keys() - {"demo"} for p in commands[name].params if p.opts[0].startswith("-")}
    assert flags - {"config"} == set(all_flags())
    assert commands.keys() - {"demo"} == set(SECTIONS) - {"pytest"}


def test_a_profile_flag_wins_over_training_data_in_the_settings(cli, project):
    (project / "nncov.toml").write_text(BASE + 'train = "demo/test.npz"')
    before = (project / "demo/train.profile").read_bytes()
    assert measured(cli, "--profile", "demo/train.profile", "-c", "nbc")["reference_inputs"] == 1200
    assert (project / "demo/train.profile").read_bytes() == before


def test_a_percentage_is_no_limit_for_a_score(cli, full_run):
    code, _, err = cli("report", full_run, "--fail-under", "nlc=80%")
    assert code == 2 and "Drop the %" in err
