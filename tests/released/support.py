"""What the tests in this folder share with the generator. It uses only the public interface."""

import contextlib
import io
import json
import math
import runpy
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

import nncov
from nncov.cli.app import main

STORED = Path(__file__).parent / "stored"
EXPECTED = Path(__file__).parent / "expected"

# These are arguments for the files in stored/inputs, which lie in the working folder of every test.
IMAGES = {"model": "own.py:images", "weights": "images.safetensors", "mean": 0.5, "std": 0.25, "device": "cpu"}
RETRAINED = {**IMAGES, "weights": "retrained.safetensors"}
FUSED = {"model": "own.py:fused", "weights": "fused.safetensors", "device": "cpu"}
AWKWARD = {"model": "own.py:Awkward", "weights": "awkward.safetensors", "device": "cpu"}
TABLE = {"model": "own.py:table", "weights": "table.safetensors", "label": "kind", "device": "cpu"}
TEXT = {"model": "own.py:text", "weights": "text.safetensors", "encode": "own.py:letters", "device": "cpu"}
TEXT |= {"text": "review", "label": "label"}

MERGEABLE = ["nc", "kmnc:k=5", "nbc", "snac", "tknc", "tknp", "nlc", "nlc:prior=true", "region"]
MERGEABLE += ["lsc:buckets=20", "dsc:buckets=20", "mdsc:buckets=20", "ss", "sv", "vs", "vv"]
ALL_CRITERIA = [*MERGEABLE, "cc", "nlc:greedy=true,step=8"]
RANGES = ["kmnc:k=10", "nbc", "snac"]

_SEEDS = {**IMAGES, "test": "test.npz", "limit": 16}
CAMPAIGNS = {
    "auto": {**_SEEDS, "control": True},
    "none": {**_SEEDS, "guide": "none", "seed": 3},
    "criterion": {**_SEEDS, "guide": "kmnc:k=10", "train": "train.npz"},
    "paper": {**_SEEDS, "preset": "nlc-paper"},
    "text": {**TEXT, "test": "reviews.csv"},
    "table": {**TABLE, "test": "rows.csv", "free": "site"},
}
BUDGET = 400
MEASURING = {**IMAGES, "test": "test.npz", "train": "train.npz", "criteria": ALL_CRITERIA, "batch_size": 8}
TRAINING = {**IMAGES, "train": "train.npz", "test": "test.npz", "epochs": 2, "batch_size": 20, "augment": "shift"}
STUDIES = ["depth", "diversity", "faults", "fuzzing", "correlation"]

# Only the type of these values is pinned, because they are prose, times or versions.
_UNPINNED = {"notes", "reason", "rule", "recommendation", "scale", "logits", "seconds", "cc", "version"}
_ANY = "<any "


def own(name):
    """Gives something from the user's code in stored/inputs/own.py."""
    return _own_code()[name]


@cache
def _own_code():
    return runpy.run_path(str(STORED / "inputs" / "own.py"))


def cli(*words):
    """Runs a command, and gives its exit code, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(word) for word in words])
    return code, out.getvalue(), err.getvalue()


def cli_json(*words, code=0):
    """Runs a command that must end with `code`, and gives its JSON."""
    found, out, err = cli(*words, "--json", "-")
    assert found == code, err
    return json.loads(out)


def flags(options):
    """Writes keyword arguments as flags. A list repeats its flag."""
    words = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return words


def attributes(source, names):
    return {name: getattr(source, name) for name in names.split()}


def arrays(path):
    """Describes each array of an .npz file. Pictures are summed, since a rounding may move a pixel by one level."""
    with np.load(path) as found:
        return {name: _described(array) for name, array in found.items()}


def _described(array):
    values = array.reshape(len(array), -1).sum(1, dtype=float) if array.ndim > 1 else array
    dtype = "text" if array.dtype.kind in "SU" else str(array.dtype)
    return {"dtype": dtype, "shape": array.shape, "values": values}


def run_values(run):
    """Gives the JSON of a run together with its table of inputs."""
    table = attributes(run.table, "index label predicted finite names")
    return {**run.to_dict(), "table": {**table, "scores": dict(run.table.scores)}}


def run_summary(run):
    """Gives the main figures of a run."""
    criteria = [attributes(result, "label value covered total") for result in run.criteria]
    return {**attributes(run, "inputs neurons accuracy"), "criteria": criteria}


def campaign_values(campaign):
    """Gives the counts and findings of a campaign, which depend on the order of every random draw."""
    findings = [
        {
            **attributes(finding, "source oracle expected predicted wrong ssim"),
            "steps": [{key: step[key] for key in ("mutator", "strength", "draws")} for step in finding.steps],
        }
        for finding in campaign.findings
    ]
    counts = "evaluations rejected failures seeds seeds_set_aside seeds_broken distinct_failures stop_reason coverage"
    control = campaign.control and {key: campaign.control[key] for key in ("evaluations", "distinct_failures")}
    return {**attributes(campaign, counts), "findings": findings, "control": control}


def load_run(name):
    return nncov.Run.load(f"released/{name}.nncov")


def plain(value):
    """Converts a value to what JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def expectation(value, key=None):
    """Turns a plain value of the released code into what later code is held to."""
    if key == "warnings":
        return f"{_ANY}sentences>" if value else f"{_ANY}list>"
    if value is not None and (key in _UNPINNED or (key == "text" and isinstance(value, str))):
        return types(value) if not isinstance(value, list | dict) else f"{_ANY}{_kind(value)}>"
    if isinstance(value, dict):
        return {name: expectation(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [expectation(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def types(value):
    """Keeps the keys and types of a plain value. A list stands for any list that has an item like its first."""
    if isinstance(value, dict):
        return {key: types(item) for key, item in value.items()}
    if isinstance(value, list):
        return {f"{_ANY}item>": types(value[0])} if value else f"{_ANY}list>"
    return f"{_ANY}{_kind(value)}>"


def differences(expected, found, tolerance, path="value"):
    """Yields each way in which `found` falls short of `expected`. Further keys are allowed."""
    if isinstance(expected, str) and expected.startswith(_ANY):
        kind = expected.removeprefix(_ANY).removesuffix(">")
        if kind == "sentences":
            same = isinstance(found, list) and bool(found) and all(isinstance(item, str) for item in found)
        else:
            same = kind in ("value", _kind(found))
    elif isinstance(expected, dict) and f"{_ANY}item>" in expected and isinstance(found, list) and found:
        attempts = [list(differences(expected[f"{_ANY}item>"], item, tolerance, f"{path}[]")) for item in found]
        yield from min(attempts, key=len)
        return
    elif isinstance(expected, dict) and isinstance(found, dict):
        for key, item in expected.items():
            if key in found:
                yield from differences(item, found[key], tolerance, f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing."
        return
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for at, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{at}]")
        return
    elif isinstance(expected, float) and _kind(found) == "number":
        same = math.isclose(expected, found, rel_tol=tolerance, abs_tol=tolerance / 10)
    else:
        same = type(expected) is type(found) and expected == found
    if not same:
        yield f"{path} was {expected!r:.200} and is now {found!r:.200}."


def _kind(value):
    if value is None:
        return "value"
    return "number" if type(value) in (int, float) else type(value).__name__
