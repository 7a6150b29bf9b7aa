import json
import os
import subprocess
import sys

import numpy as np
import pytest

import nncov
from nncov.reports.text import format_percent
from tests.support import outside


def test_demo_as_a_program(tmp_path):
    done = subprocess.run([sys.executable, "-m", "nncov", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "90 neurons in 4 layers" in done.stdout and "class 7" in done.stdout
    assert done.stdout.endswith("report.html\n") and (tmp_path / "nncov-demo/report.html").is_file()
    assert nncov.Run.load(tmp_path / "nncov-demo/run.nncov").accuracy > 0.95


def test_json_alone_goes_to_standard_output(cli, demo, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import nncov\nprint('loading')\nnet = nncov.load_model('zoo:digits-cnn').module"
    )
    flags = ["--model", "chatty.py:net", "--weights", demo / "weights.safetensors", "--test", demo / "full.npz"]
    code, out, err = cli("measure", *flags, "-c", "nlc", "-c", "tknc:k=3", "--limit", 50, "--json", "-")
    found = json.loads(out)
    assert (code, err) == (0, "loading\n")
    assert (found["format"], found["inputs"], found["neurons"]) == (1, 50, 90) and found["accuracy"] > 0.9
    score, share = found["criteria"]
    assert (score["name"], share["name"], share["params"], share["total"]) == ("nlc", "tknc", {"k": 3}, 90)
    assert "covered" not in score and share["value"] == share["covered"] / 90
    assert [layer["name"] for layer in score["layers"]] == ["conv1", "conv2", "hidden", "linear"]


def test_fit_then_shards_then_combine(cli, demo, model_flags, full_run):
    assert cli("fit", *model_flags, "--train", demo / "train.npz", "--profile", "p")[0] == 0
    for shard in "01":
        flags = ["--test", demo / "full.npz", "--profile", "p", "--shard", f"{shard}/2", "--out", shard]
        assert cli("measure", *model_flags, *flags, "--quiet") == (0, "", "")
    code, out, _ = cli("combine", "0", "1", "--out", "both")
    assert code == 0 and "597 inputs" in out
    found, expected = nncov.Run.load("both"), nncov.Run.load(full_run)
    assert [r.value for r in found.criteria] == pytest.approx([r.value for r in expected.criteria])


def test_a_plugin_is_needed_to_combine_but_not_to_read(cli, demo, model_flags):
    plugin = ["--plugin", outside.ROOT / "examples/own_criterion.py"]
    for shard in "01":
        cli(
            "measure",
            *model_flags,
            "--test",
            demo / "full.npz",
            *plugin,
            "-c",
            "signs",
            "--shard",
            f"{shard}/2",
            "--out",
            shard,
        )
    combine = [sys.executable, "-m", "nncov", "combine", "0", "1"]
    assert "--plugin" in subprocess.run(combine, capture_output=True, text=True).stderr
    assert json.loads(cli("combine", "0", "1", *plugin, "--json", "-")[1])["criteria"][0]["total"] == 180


def test_layers(cli, demo, model_flags, tmp_path):
    code, out, _ = cli("layers", *model_flags, "--test", demo / "full.npz", "--layers", "conv*", "--json", "l.json")
    assert code == 0 and "48 neurons in 2 layers" in out and "not selected" in out
    assert [layer["name"] for layer in json.loads((tmp_path / "l.json").read_text())["skipped"]] == ["hidden", "linear"]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--test", "missing.npz"], 1, "missing.npz does not exist"),
        (["--test", "colour.npy"], 1, "(8, 8, 3)"),
        (["--test", "good.npy", "-c", "kmcn"], 2, "Did you mean 'kmnc'"),
        (["--test", "good.npy", "--mean", "a,b"], 2, "--mean"),
        (["--test", "good.npy", "--shard", "3/3"], 2, "I/N"),
        (["--test", "good.npy", "--device", "cuda:99"], 1, "not available"),
        (["--test", "good.npy", "--layers", "fc"], 1, "conv1, conv2, hidden, linear"),
        (["--test", "good.npy", "-c", "region", "--train-limit", "3"], 1, "more than k=5"),
        (["--test", "good.npy", "--json", "good.npy"], 1, "named twice"),
        (["--test", "good.npy", "--json", "."], 1, "is a folder"),
        (["--test", "good.npy", "--out", "colour.npy"], 1, "not an nncov run"),
        (["--test", "good.npy", "--profile", "colour.npy"], 1, "not an nncov profile"),
    ],
)
def test_errors_are_one_line_and_damage_nothing(cli, demo, model_flags, tmp_path, flags, code, message):
    np.save("good.npy", np.zeros((3, 8, 8), np.uint8))
    np.save("colour.npy", np.zeros((3, 8, 8, 3), np.uint8))
    for name in ("run.nncov", "train.profile"):
        (tmp_path / name).write_bytes((demo / name).read_bytes())
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    outputs = ["--out", "run.nncov", "--train", demo / "train.npz", "--profile", "train.profile"]
    found, out, err = cli("measure", *model_flags, *outputs, *flags)
    assert (found, out, err.count("\n")) == (code, "", 1) and message in err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_demo_checks_its_seed_before_it_writes(cli, tmp_path):
    assert cli("demo", "--seed", -1)[0] == 2 and not list(tmp_path.iterdir())


def test_usage_and_debug(cli, model_flags):
    assert cli("measure", *model_flags)[0] == 2
    with pytest.raises(nncov.NncovError):
        cli("measure", *model_flags, "--test", "missing.npz", "--debug")


def test_names_cannot_style_or_drive_the_terminal(cli, model_flags):
    np.save(name := "[red]a\x1b[2J.npy", np.zeros((3, 8, 8), np.uint8))
    assert "[red]a\\x1b[2J.npy" in cli("measure", *model_flags, "--test", name)[1]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal(demo, model_flags):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "nncov", "measure", *model_flags, "--test", demo / "full.npz"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env={**os.environ, "TERM": "xterm"})
    shown = os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert b"597/597" in shown


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0.0%"), (1e-6, "<0.1%"), (0.5, "50.0%"), (0.99999, ">99.9%"), (1, "100.0%")]
)
def test_no_false_0_or_100(share, text):
    assert format_percent(share) == text


def test_the_demo_keeps_a_folder_that_is_not_its_own(cli, tmp_path):
    (tmp_path / "train.npz").write_text("mine")
    assert cli("demo", "--out", ".")[0] == 1 and (tmp_path / "train.npz").read_text() == "mine"
