"""One small, successful call of each command, with as many of its flags as go together."""

import zipfile

from tests.released.support import IMAGES, STORED

_MODEL = {**IMAGES, "image_size": 12, "bounds": "0,1", "task": "classification", "batch_size": 16, "seed": 1}
_DATA = {**_MODEL, "test": "test.npz", "classes": "classes.txt", "limit": 20, "skip_unreadable": True}
_LAYERS = {**_DATA, "layers": ["0", "4", "6"], "activations": False, "reduce": "max", "trace": "4"}
_REFERENCE = {"train": "train.npz", "train_limit": 45, "profile": "new.profile", "plugin": "own.py"}
_REPORTS = {"fail_under": ["accuracy=0.1", "nc=1%"], "html": "r.html", "markdown": "r.md", "junit": "r.xml"}
_SHARDS = ["released/shard-0.nncov", "released/shard-1.nncov"]
_ATTACKS = {"attack": ["fgsm", "pgd:eps=0.1,steps=2"], "eps": "4/255,8/255", "round": True, "html": "r.html"}

# Each command has its positional arguments and its flags.
COMMANDS = {
    "layers": ([], _LAYERS),
    "fit": ([], {**_MODEL, **_REFERENCE, "criterion": "nlc:prior=true", "train_labels": "train-labels.npy"}),
    "measure": (
        [],
        {**_LAYERS, **_REFERENCE, **_REPORTS, "labels": "test-labels.npy", "originals": "test.npz", "shard": "0/2"}
        | {"criterion": ["nc", "kmnc:k=5", "dsc", "nlc", "region", "vv:pairs=given", "released_signs:margin=0.1"]}
        | {"out": "new.nncov", "resume": True, "samples": True},
    ),
    "combine": (_SHARDS, {**_REPORTS, "plugin": "own.py", "out": "new.nncov", "samples": False}),
    "report": (["released/all.nncov"], {**_REPORTS, "samples": False}),
    "diff": (_SHARDS, {**_REPORTS, "max_drop": ["nc=100%", "100%"], "samples": False}),
    "witness": (["released/all.nncov", "vv", "0", "0", "0"], {"quiet": True}),
    "rank": ([], {**_LAYERS, **_REFERENCE, "by": "coverage", "criterion": "kmnc:k=5", "out": "next.csv", "top": 5}),
    "minimize": ([], {**_LAYERS, **_REFERENCE, "criterion": "kmnc:k=5", "keep_failures": True, "out": "small.npz"}),
    "fuzz": (
        [],
        {**_LAYERS, **_REFERENCE, "guide": "margin+kmnc:k=5", "budget": 80, "time": 600, "control": True}
        | {"preset": "default", "mutator": ["all", "rotate:degrees=5"], "validity": "steps=2", "shrink": False}
        | {"oracle": "label", "against": "own.py:images", "against_weights": "retrained.safetensors"}
        | {"tolerance": 3, "judge": "own.py:images", "judge_weights": "retrained.safetensors"}
        | {"out": "found", "resume": True, "html": "r.html"},
    ),
    "replay": (["released/fuzz-auto"], {**_MODEL, "oracle": "label"}),
    "attack": ([], {**_DATA, **_ATTACKS, "out": "found"}),
    "robustness": (
        [],
        {**_DATA, "limit": 2, "norm": "inf", "radius": "8/255", "batches": 4, "samples": 2, "rivals": 1}
        | {"html": "r.html"},
    ),
    "defence": ([], {**_DATA, **_ATTACKS, "defended": "own.py:images", "defended_weights": "retrained.safetensors"}),
    "train": (
        [],
        {**IMAGES, "train": "train.npz", "test": "test.npz", "extra": "released/attack", "epochs": 1, "resume": True}
        | {"learning_rate": 0.01, "augment": ["shift", "flip"], "adversarial": "fgsm:eps=0.01", "out": "w.safetensors"},
    ),
    "study": (
        ["faults"],
        {"out": "study", "preset": "smoke", "only": "*", "method": "spearman", "resume": True, "html": "r.html"},
    ),
    "audit": (
        [],
        {**IMAGES, **_REFERENCE, "test": "many.npz", "criterion": ["kmnc:k=5", "tknc"], "suites": 20, "size": 25}
        | {"out": "audit", "html": "r.html"},
    ),
    "correlate": (
        ["scores.csv"],
        {"by": "data", "method": "pearson", "columns": ["accuracy,kmnc", "clever"], "rows": "kmnc", "seed": 1}
        | {"cluster": "family", "correction": "bh", "resamples": 20, "out": "pairs", "html": "r.html"},
    ),
}


def prepare(command):
    """Gives the study a finished folder, so that it trains nothing."""
    if command == "study":
        with zipfile.ZipFile(STORED / "studies" / "faults.zip") as archive:
            archive.extractall("study")
