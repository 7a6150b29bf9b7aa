"""The keys, spellings and sections of nncov.toml, checked by what the commands do with them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.commands import COMMANDS, prepare
from tests.released.support import IMAGES, cli, cli_json, differences, expectation, flags

# Each group of keys has values that they take, and one that they refuse.
KEYS = [
    (
        """weights profile classes out json html markdown junit against-weights judge-weights defended-weights data plan
        model against judge defended encode adversarial scheduler method correction cluster guide preset validity label
        task channels reduce trace device shard by""",
        ["word"],
        3,
    ),
    (
        """labels train-labels model-weights test train originals extra models plugins metrics extra-criteria only rows
        mutators oracles attacks criteria layers augment text columns free freeze""",
        ["word", ["one", "two"]],
        [3],
    ),
    ("criterion plugin mutator oracle attack metric", ["word", ["one", "two"]], [3]),
    (
        """workers suites size resamples budget batches samples-per-batch rivals target epochs limit train-limit
        batch-size seed top max-new-failures""",
        [3],
        "word",
    ),
    ("time tolerance norm radius learning-rate", [2, 0.5, "8/255"], [1, 2]),
    ("mean std bounds image-size eps", [2, [0.5, 2], "1,2", ["4/255", "8/255"]], True),
    (
        "control shrink resume round redraw skip-unreadable samples activations quiet keep-failures",
        [True, False],
        "word",
    ),
    (
        """no-control no-shrink no-resume no-round no-redraw no-skip-unreadable no-samples no-activations no-quiet
        no-keep-failures""",
        [True, False],
        "word",
    ),
    ("fail-under max-drop", ["nc=0.5", ["nc=0.5", "tknc=1%"], {"nc": 0.5, "accuracy": "95%"}, 0.5], True),
]


def toml(settings):
    def written(value):
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {written(item)}" for key, item in value.items()) + " }"
        return json.dumps(value)

    return "".join(f"{key} = {written(value)}\n" for key, value in settings.items())


def witness_with(settings):
    """Gives the exit code of a command that reads the settings and uses none of them."""
    Path("nncov.toml").write_text(toml(settings))
    return cli("witness", "released/all.nncov", "vv", "0", "0", "0")[0]


@pytest.mark.parametrize(("keys", "taken", "refused"), KEYS, ids=[keys.split()[0] for keys, _, _ in KEYS])
def test_keys_and_their_types(keys, taken, refused):
    for value in taken:
        assert witness_with(dict.fromkeys(keys.split(), value)) == 0, value
    assert witness_with(dict.fromkeys(keys.replace("-", "_").split(), taken[0])) == 0
    assert [key for key in keys.split() if witness_with({key: refused}) != 2] == []


@pytest.mark.parametrize(
    "settings", [{"unknown": 1}, {"criterion": "nc", "criteria": "nc"}, {"witness": {"top": 1}}], ids=str
)
def test_wrong_settings_are_wrong_usage(settings):
    assert witness_with(settings) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_section_does_what_the_flags_do(command, folder, tmp_path_factory, monkeypatch):
    prepare(command)
    other = shutil.copytree(folder, tmp_path_factory.mktemp("settings"), dirs_exist_ok=True)
    positional, options = COMMANDS[command]
    code = 3 if command == "replay" else 0
    by_flags = cli_json(command, *positional, *flags(options), code=code)

    monkeypatch.chdir(other)
    section = {key.replace("_", "-"): value for key, value in options.items()}
    Path("nncov.toml").write_text(f"[{command}]\n{toml({**section, 'json': 'result.json'})}")
    found, _, error = cli(command, *positional)
    assert found == code, error
    assert list(differences(expectation(by_flags), json.loads(Path("result.json").read_text("utf-8")), 1e-3)) == []
    assert {path.name for path in folder.iterdir()} - {"__pycache__"} <= {path.name for path in other.iterdir()}


SHARED = {**IMAGES, "test": "test.npz", "limit": 8}


@pytest.mark.parametrize(("file", "head"), [("nncov.toml", ""), ("pyproject.toml", "[tool.nncov]\n")])
def test_nearest_file_with_paths_relative_to_it(file, head, monkeypatch):
    Path(file).write_text(head + toml(SHARED))
    monkeypatch.chdir("photos/across")
    assert cli_json("measure")["inputs"] == 8
    assert cli("measure", "--config", "none")[0] == 2


def test_flag_beats_section_and_section_beats_top_level():
    Path("other.toml").write_text(toml({**SHARED, "criteria": ["nc", "tknc"], "measure": {"limit": 6}}))
    assert cli_json("rank", "--config", "other.toml")["inputs"] == 8
    found = cli_json("measure", "--config", "other.toml")
    assert (found["inputs"], [each["name"] for each in found["criteria"]]) == (6, ["nc", "tknc"])
    found = cli_json("measure", "--config", "other.toml", "--limit", 4, "-c", "nlc")
    assert (found["inputs"], [each["name"] for each in found["criteria"]]) == (4, ["nlc"])


def test_reach_of_the_top_level():
    outputs = {name: f"top.{name}" for name in ("out", "json", "html", "markdown", "junit")}
    Path("nncov.toml").write_text(toml({**SHARED, **outputs, "criteria": "nlc", "fail-under": {"accuracy": 1}}))
    assert cli("minimize")[0] == 0  # It would refuse nlc, which is not a share.
    assert cli("report", "released/all.nncov")[0] == 3
    assert not list(Path().glob("top.*"))
    assert cli("measure")[0] == 3
    assert len(list(Path().glob("top.*"))) == 5


def test_commands_that_ignore_some_of_the_top_level():
    Path("nncov.toml").write_text(
        toml({**SHARED, "weights": "missing.safetensors", "columns": "missing", "by": "missing"})
    )
    prepare("study")
    assert cli("study", "faults", "--preset", "smoke", "--out", "study")[0] == 0
    assert cli("correlate", "scores.csv", "--resamples", 0)[0] == 0
    Path("nncov.toml").write_text(toml({**SHARED, "weights": "missing.safetensors"}))
    assert cli("train", "--train", "train.npz", "--epochs", 1, "--out", "w.safetensors")[0] == 0


def test_profile_flag_reads_although_the_settings_name_training_data():
    Path("nncov.toml").write_text(toml({**SHARED, "train": "many.npz"}))
    assert cli_json("measure", "--profile", "released/images.profile")["reference_inputs"] == 60


def test_negated_switch():
    Path("nncov.toml").write_text(toml({**SHARED, "no-samples": True}))
    assert cli("attack", "-a", "fgsm:eps=0.1", "--out", "found")[0] == 0
    assert not Path("found/findings.npz").exists()
