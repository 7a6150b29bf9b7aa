"""The flags, JSON, files and exit codes of the released commands, and the flags of the pytest plug-in."""

import csv
import json
import re
import signal
from pathlib import Path

import pytest

import nncov
from tests.released.commands import COMMANDS, prepare
from tests.released.support import IMAGES, TABLE, TEXT, cli, cli_json, flags, run_summary

MEASURE = ["measure", *flags(IMAGES), "--test", "test.npz"]


def header(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file))


@pytest.mark.parametrize("command", ["nncov", "demo", *COMMANDS])
def test_flags_in_the_help(command, as_released, monkeypatch):
    """Flags that stand at the start of one line are names of one option."""
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300, raising=False)
    code, text, _ = cli("--help") if command == "nncov" else cli(command, "--help")
    assert code == 0
    found = {}
    for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines():
        if start := re.match(r"[│|]?[ *]{1,6}((?:--?[a-z][a-z-]*(?:[ ,/]+|$))+)", line):
            names = re.findall(r"--?[a-z][a-z-]*", start[1])
            found |= {name: dict.fromkeys(names, True) for name in names}
    assert "--help" in found
    as_released(found)


@pytest.mark.parametrize("command", COMMANDS)
def test_json_and_files(command, as_released):
    prepare(command)
    before = set(Path().rglob("*"))
    positional, options = COMMANDS[command]
    found = cli_json(command, *positional, *flags(options), code=3 if command == "replay" else 0)
    assert found["format"] == 1
    as_released(found, "JSON", only_types=True)
    written = [path for path in set(Path().rglob("*")) - before if not {"__pycache__", "figures"} & set(path.parts)]
    as_released({path.as_posix(): True for path in sorted(written)}, "files")
    tables = {path.as_posix(): header(path) for path in sorted(written) if path.suffix == ".csv"}
    as_released({name: {f"column {title}": True for title in titles} for name, titles in tables.items()}, "columns")


# For each repeatable flag, a value that the command refuses.
REFUSED = {
    **dict.fromkeys(["test", "train", "originals", "extra", "labels", "train_labels"], "missing.npz"),
    **dict.fromkeys(["criterion", "mutator", "oracle", "attack", "augment", "rows", "columns", "text"], "unknown"),
    **dict.fromkeys(["fail_under", "max_drop"], "accuracy=nonsense"),
    "plugin": "missing.py",
}


@pytest.mark.parametrize(
    ("command", "key"),
    [(command, key) for command, (_, options) in COMMANDS.items() for key in options if key in REFUSED],
)
def test_repeated_flag_keeps_its_first_value(command, key):
    """The command succeeds without the first value, which a flag that cannot be repeated would drop."""
    prepare(command)
    positional, options = COMMANDS[command]
    given = options[key] if isinstance(options[key], list) else [options[key]]
    assert cli(command, *positional, *flags({**options, key: [REFUSED[key], *given]}))[0] in (1, 2)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({**IMAGES, "test": ["test.npz", "train.npz"], "layers": ["0", "6"]}, id="images"),
        pytest.param({**TABLE, "test": "rows.csv", "columns": ["height,width", "site"]}, id="table"),
        pytest.param({**TEXT, "test": "reviews.csv"}, id="text"),
    ],
)
def test_measure_with_short_and_repeated_flags(job, as_released):
    found = cli_json("measure", *flags(job), "-c", "nc:threshold=0.5", "-c", "nlc", "-q")
    as_released({key: found[key] for key in ("inputs", "neurons", "accuracy", "criteria")})


def test_own_code_on_the_command_line(as_released):
    fuzz = {"mutator": ["own.py:Fog", "rotate:degrees=5"], "oracle": "own.py:less_sure", "budget": 60, "out": "found"}
    fuzz["guide"] = "kmnc"  # This is what the released `auto` did for an oracle without margins.
    found = cli_json("fuzz", *flags({**IMAGES, "test": "test.npz", **fuzz}))
    as_released({key: found[key] for key in ("evaluations", "distinct_failures", "by_mutator")})
    assert cli("replay", "found", *flags(IMAGES), "--oracle", "own.py:less_sure")[0] == 3
    assert cli("attack", *flags(IMAGES), "--test", "test.npz", "-a", "own.py:one_step")[0] == 0


@pytest.mark.parametrize("job", [{**IMAGES, "test": "photos"}, {**TEXT, "test": "reviews.csv"}], ids=["files", "text"])
def test_csv_of_rank(job, as_released):
    # The release ranked identical inputs side by side, which wasted labels. The flag keeps that order.
    code, text, _ = cli("rank", *flags(job), "--out", "-", "--top", 3, "--keep-copies")
    assert code == 0
    rows = list(csv.reader(text.splitlines()))
    as_released([dict(enumerate(row)) for row in rows[:1]], "columns")
    as_released([row[:3] for row in rows[1:]], "rows")


def test_csv_of_minimize(as_released):
    assert cli("minimize", *flags(TABLE), "--test", "rows.csv", "-c", "tknc", "--out", "small.csv")[0] == 0
    as_released(header("small.csv"))


def test_demo(as_released):
    as_released(cli_json("demo", "--out", "demo", "--seed", 0, "--quiet"), "JSON", only_types=True)
    as_released({path.name: True for path in sorted(Path("demo").iterdir())}, "files")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (0, ["--version"]),
        (0, [*MEASURE, "--fail-under", "accuracy=10%", "--debug"]),
        (1, ["report", "missing.nncov"]),
        (1, ["report", "released/images.profile"]),
        (1, ["combine", "released/shard-0.nncov", "released/shard-0.nncov"]),
        (2, ["unknown"]),
        (2, ["measure"]),
        (2, ["diff", "released/all.nncov"]),
        (2, [*MEASURE, "--unknown"]),
        (2, [*MEASURE, "-c", "unknown"]),
        (3, [*MEASURE, "--fail-under", "accuracy=1"]),
        (3, ["report", "released/all.nncov", "--fail-under", "kmnc=100%"]),
        (3, ["combine", "released/shard-0.nncov", "released/shard-1.nncov", "--fail-under", "nbc=1"]),
        (3, ["diff", "released/all.nncov", "released/shard-0.nncov", "--max-drop", "0"]),
    ],
)
def test_exit_code(code, words):
    assert cli(*words)[0] == code


def test_exit_code_after_an_interruption():
    Path("stop.py").write_text(
        "import signal\n\ndef oracle(inputs, outputs, seed_outputs):\n"
        "    if not (outputs == seed_outputs).all() and not sent:\n"
        "        sent.append(True)\n        signal.raise_signal(signal.SIGINT)\n"
        "    return outputs[:, 0] > 1e9\n\nsent = []\n"
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        found = cli_json("fuzz", *flags(IMAGES), "--test", "test.npz", "--oracle", "stop.py:oracle", code=130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert found["stop_reason"] == "interrupted"
    assert Path("nncov-findings/findings.json").exists()


RECORDED_TEST = """
import numpy as np
import torch

import nncov


def test_model(nncov_record):
    module = nncov.load_model("own.py:images", weights="images.safetensors").module.eval()
    recorder = nncov_record(module, name="pictures", reduce="max")
    data = np.load("test.npz")
    module((torch.from_numpy(data["x"])[:, None] / 255 - 0.5) / 0.25)
    recorder.label(torch.from_numpy(data["y"]))
"""


def run_pytest(folder, *words):
    test = folder / f"test_{folder.name}.py"
    test.write_text(RECORDED_TEST)
    Path("pytest.ini").write_text("[pytest]\n")
    return pytest.main([test.name, "-q", "-p", "no:cacheprovider", "--import-mode=importlib", *words])


def test_pytest_flags(folder, as_released):
    assert run_pytest(folder) == 0
    assert run_pytest(folder, "--nncov") == 0
    outputs = [f"--nncov-{name}=result.{name}" for name in ("out", "html", "json", "markdown", "junit")]
    assert run_pytest(folder, *outputs, "--nncov-fail-under=accuracy=1", "--nncov-fail-under=nc=0") == 1
    assert len(list(folder.glob("result.*"))) == 5
    as_released(run_summary(nncov.Run.load("result.out")))
    as_released(json.loads(Path("result.json").read_text(encoding="utf-8")), "JSON", only_types=True)


def test_pytest_settings(folder, as_released):
    outputs = "".join(f'{name} = "result.{name}"\n' for name in ("out", "html", "json", "markdown", "junit"))
    shared = 'criteria = ["kmnc:k=5"]\ntrain = "train.npz"\nmean = 0.5\nstd = 0.25\nfail-under = { accuracy = 1 }\n'
    Path("nncov.toml").write_text(f"{shared}[pytest]\nfail-under = {{ kmnc = 0.1 }}\n{outputs}")
    assert run_pytest(folder, "--nncov") == 0
    assert len(list(folder.glob("result.*"))) == 5
    as_released(run_summary(nncov.Run.load("result.out")))
