"""Writes the files in stored/ and the values in expected/.

Run it against a checkout of the released commit, 74b066f. Its output is never regenerated with newer code: if a test
here fails, the code has broken a promise, and the code has to change. From the root of the repository:

    git worktree add ../released 74b066f
    PYTHONPATH=../released/src python -m tests.released.generate

Stored files that exist are kept, so a new test can be added without touching them. The values come from running the
tests with a plug-in that records what they would compare. This is the only file here that may use nncov's internals,
and they are those of the released commit.
"""

import contextlib
import csv
import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import nncov
from tests.released import support
from tests.released.support import AWKWARD, EXPECTED, FUSED, IMAGES, STORED, TABLE, TEXT, own

CLASSES = ["across", "down", "spot"]


def pictures(count, rng):
    """Gives faint bars and spots on a smooth background."""
    y = np.arange(count) % 3
    rows, columns = np.mgrid[:12, :12] - 5.5
    shapes = np.stack([np.exp(-(rows**2) / 6), np.exp(-(columns**2) / 6), np.exp(-(rows**2 + columns**2) / 12)])
    shares = rng.uniform(0, 45, (count, 3)) + 28 * np.eye(3)[y]
    x = 60 + np.einsum("nk,khw->nhw", shares, shapes) + rng.normal(0, 3, (count, 12, 12))
    return x.round().astype(np.uint8), y


def write_csv(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_inputs():
    rng = np.random.default_rng(0)
    for name, count in {"train": 60, "test": 30, "many": 150}.items():
        x, y = pictures(count, rng)
        y = np.where(np.arange(count) % 7 == 6, (y + 1) % 3, y) if name != "train" else y
        np.savez_compressed(f"{name}.npz", x=x, y=y)
    for at, (picture, label) in enumerate(zip(*pictures(6, rng), strict=True)):
        Path("photos", CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(Path("photos", CLASSES[label], f"{at}.png"))
    Path("classes.txt").write_text("\n".join(CLASSES) + "\n", encoding="utf-8")
    np.save("test-labels.npy", np.arange(30) // 10)
    np.save("train-labels.npy", np.arange(60) // 20)

    numbers = np.column_stack([rng.normal(size=(40, 2)).round(2), rng.integers(0, 3, 40)])
    rows = [[a, b, int(site), "wide" if a - b + 0.4 * site > 0.4 else "tall"] for a, b, site in numbers]
    write_csv("rows.csv", [["width", "height", "site", "kind"], *rows])
    things = ["picture", "acting", "ending", "script", "camera work"]
    verdicts = [["clumsy", "tiresome", "shallow"], ["moving", "clever", "gripping"]]
    reviews = [
        [f"It is clear that the {rng.choice(things)} is {rng.choice(verdicts[at % 2])}.", at % 2] for at in range(24)
    ]
    write_csv("reviews.csv", [["review", "label"], *reviews])
    scores = [["abcdef"[at % 6], "xy"[at // 6], *rng.uniform(size=3).round(3)] for at in range(12)]
    write_csv("scores.csv", [["family", "data", "accuracy", "kmnc", "clever"], *scores])

    for job, data, epochs, seed in [
        (IMAGES, "train.npz", 30, 1),
        (support.RETRAINED, "train.npz", 8, 2),
        (TABLE, "rows.csv", 20, 0),
        (TEXT, "reviews.csv", 6, 0),
    ]:
        options = {key: value for key, value in job.items() if key != "weights"}
        nncov.train(
            **options, train=data, epochs=epochs, batch_size=10, learning_rate=0.02, seed=seed, out=job["weights"]
        )

    torch.manual_seed(0)
    save_file(own("Awkward")().state_dict(), "awkward.safetensors")
    x = rng.uniform(size=(12, 3)).astype(np.float32)
    x[1, 0], x[4, 0] = 9, np.nan
    np.savez("awkward.npz", x=x, y=np.arange(12) % 2)
    write_fused_inputs(rng)


def write_fused_inputs(rng):
    """Searches for weights whose plain values lie past the bounds of a fused profile, but by less than 2e-5."""
    from nncov.capture import fusing

    np.savez_compressed("colours.npz", x=rng.integers(0, 256, (8, 32, 32, 3), np.uint8), y=np.arange(8) % 3)
    job = {"test": "colours.npz", "criteria": support.RANGES, "device": "cpu"}
    for seed in range(500):
        torch.manual_seed(seed)
        model = own("fused")()
        with torch.no_grad():  # Like an edge filter, each kernel sums to about zero, so that its means are small.
            for convolution in (model[0], model[3]):
                convolution.weight.sub_(convolution.weight.mean((2, 3), keepdim=True)).mul_(8)
        profile = nncov.fit(model, "colours.npz")
        with mock.patch.object(fusing, "SMALLEST", 2**40):
            if nncov.measure(model, profile=profile, **job)["snac"].value == 0:
                continue
            unfused = nncov.fit(model, "colours.npz")
        gaps = []
        for name, layer in profile._reference.layers.items():
            other = unfused._reference.layers[name]
            gap = torch.maximum((layer.lo - other.lo).abs(), (layer.hi - other.hi).abs())
            gaps.append(float((gap / torch.maximum(layer.lo.abs(), layer.hi.abs())).max()))
        if max(gaps) < 1.6e-5:
            save_file({key: value.contiguous() for key, value in model.state_dict().items()}, "fused.safetensors")
            return
    raise SystemExit("No weights show the difference between fused and plain values.")


def interrupt(stage, after):
    def progress(name, done, total):
        if name == stage and done >= after:
            raise KeyboardInterrupt

    return progress


def write_released():
    from nncov.runs import blocks, resuming
    from nncov.training import loop

    Path("released").mkdir()
    for name, job, data in [
        ("images", IMAGES, "train.npz"),
        ("fused", FUSED, "colours.npz"),
        ("table", TABLE, "rows.csv"),
    ]:
        nncov.fit(**job, train=data).save(f"released/{name}.profile")
    images = {**IMAGES, "test": "test.npz", "profile": "released/images.profile", "classes": "classes.txt"}
    fused = {**FUSED, "test": "colours.npz", "profile": "released/fused.profile", "criteria": support.RANGES}
    awkward = {**AWKWARD, "test": "awkward.npz", "criteria": ["nc", "tknc"]}
    runs = {
        "all": {**images, "criteria": support.ALL_CRITERIA},
        "shard-0": {**images, "criteria": support.MERGEABLE, "shard": "0/2"},
        "shard-1": {**images, "criteria": support.MERGEABLE, "shard": "1/2"},
        "photos": {**images, "test": "photos", "criteria": support.RANGES},
        "private": {**images, "test": "photos", "criteria": support.RANGES, "samples": False},
        "own": {**images, "criteria": [own("Signs")(margin=0.1), own("Largest")]},
        "fused": fused,
        "fused-shard-0": {**fused, "shard": "0/2"},
        "awkward": awkward,
        "awkward-shard-0": {**awkward, "shard": "0/2"},
        "selected": {**IMAGES, "test": "test.npz", "layers": "4", "criteria": "nc"},
        "activations": {**IMAGES, "test": "test.npz", "activations": True, "reduce": "max", "criteria": "nc"},
        "table": {**TABLE, "test": "rows.csv", "profile": "released/table.profile", "criteria": support.RANGES},
        "text": {**TEXT, "test": "reviews.csv", "criteria": "nc"},
    }
    for name, job in runs.items():
        nncov.measure(**job, out=f"released/{name}.nncov")

    for name, job in support.CAMPAIGNS.items():
        if name in ("auto", "text", "table"):
            nncov.fuzz(**job, budget=support.BUDGET, out=f"released/fuzz-{name}")
        nncov.fuzz(**job, budget=support.BUDGET, out=f"released/interrupted-{name}", watch=signal_once())
    nncov.attack(**IMAGES, test="test.npz", attacks=["fgsm:eps=8/255", "pgd:eps=4/255,steps=3"], out="released/attack")
    for report in Path("released").glob("*/report.html"):
        report.unlink()

    with mock.patch.multiple(resuming, SECONDS=0, REST=0), mock.patch.object(blocks, "BLOCK_INPUTS", 8):
        for stage in ("Reference", "Suite"):
            with contextlib.suppress(KeyboardInterrupt):
                nncov.measure(**support.MEASURING, out=f"released/{stage.lower()}.nncov", progress=interrupt(stage, 24))
    with mock.patch.object(loop, "CHECKPOINT_SECONDS", 0), contextlib.suppress(KeyboardInterrupt):
        nncov.train(**support.TRAINING, out="released/trained.safetensors", progress=interrupt("Training", 4))


def signal_once():
    """Gives a watcher that presses Ctrl-C part of the way through a campaign."""
    sent = []

    def watch(counts):
        if counts["evaluations"] >= support.BUDGET // 4 and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    return watch


def write_study(name, finished=None):
    """Keeps the settings, the task records and the table. Weights are not needed once every task has finished."""
    if finished is None:
        finished = Path(name)
        assert not nncov.study(name, finished, preset="smoke", device="cpu").failures
    (STORED / "studies").mkdir(exist_ok=True)
    with zipfile.ZipFile(STORED / "studies" / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [finished / "study.json", finished / "results.csv", *sorted(finished.glob("tasks/*.json"))]:
            archive.writestr(
                zipfile.ZipInfo(path.relative_to(finished).as_posix()), path.read_bytes(), archive.compression
            )


class Recorder:
    """A pytest plug-in that makes the fixture `as_released` record its values."""

    __name__ = "released-recorder"

    def __init__(self):
        self.values = {}

    def keep(self, subject, key, value):
        self.values.setdefault(subject, {})[key] = value

    def pytest_sessionfinish(self):
        EXPECTED.mkdir(exist_ok=True)
        for subject, values in self.values.items():
            lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in values.items()]
            (EXPECTED / f"{subject}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


@contextlib.contextmanager
def among_the_inputs():
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(STORED / "inputs", scratch, dirs_exist_ok=True)
        os.chdir(scratch)
        try:
            yield
        finally:
            os.chdir(before)


def main(test_files):
    if importlib.util.find_spec("nncov.capture.fusing") is None:
        raise SystemExit("This is not the released code. Put a checkout of 74b066f on PYTHONPATH.")
    sys.dont_write_bytecode = True
    with among_the_inputs():
        if not Path("test.npz").exists():
            write_inputs()
            shutil.copytree(".", STORED / "inputs", dirs_exist_ok=True)
            (STORED / "inputs").chmod(0o755)
        if not (STORED / "released").exists():
            write_released()
            shutil.copytree("released", STORED / "released")
        for name in support.STUDIES:
            if not (STORED / "studies" / f"{name}.zip").exists():
                write_study(name)
    here = str(STORED.parent)
    return pytest.main([*(test_files or [here]), "-q", "--confcutdir", here, "--tb=short"], plugins=[Recorder()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
