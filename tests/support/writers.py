"""Every command that writes, each run over an earlier output, and what may be found after a fault."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from safetensors.numpy import load_file

import nncov
from nncov.data.formats.findings_folder import findings_folder
from nncov.findings.folder import read_folder
from nncov.io.storage import checksum, read_tree, stored_kind

WEIGHTS = "--model zoo:digits-cnn --weights {data}/weights.safetensors"
DOCUMENTS = "--html r.html --json r.json --markdown r.md --junit r.xml"
MARKS = (".nncov-audit", ".nncov-correlate")


@dataclass(frozen=True)
class Writer:
    command: str
    earlier: str | None
    """The flags of an earlier run into the same place; None if the place has to be new."""
    later: str = ""

    def words(self, data, earlier=False):
        line = f"{self.command} {self.earlier if earlier else self.later} --quiet"
        return [word.format(data=data) for word in shlex.split(line)]


WRITERS = {
    "measure": Writer(
        f"measure {WEIGHTS} --test {{data}}/x.npz --train {{data}}/x.npz -c kmnc --profile p --out run {DOCUMENTS}",
        "--limit 10 --train-limit 10",
    ),
    "fit": Writer(f"fit {WEIGHTS} --train {{data}}/x.npz --profile p --json r.json", "--train-limit 10"),
    "combine": Writer(f"combine --out run {DOCUMENTS} {{data}}/0.nncov", "", "{data}/1.nncov"),
    "report": Writer(f"report {DOCUMENTS}", "{data}/0.nncov", "{data}/1.nncov"),
    "diff": Writer(f"diff {DOCUMENTS} {{data}}/0.nncov", "{data}/0.nncov", "{data}/1.nncov"),
    "rank": Writer(f"rank {WEIGHTS} --test {{data}}/x.npz --out r.csv --json r.json", "--limit 10"),
    "minimize": Writer(f"minimize {WEIGHTS} --test {{data}}/x.npz -c tknc --out kept.npz", "--limit 3"),
    "minimize-folder": Writer(f"minimize {WEIGHTS} --test {{data}}/pictures -c tknc --out kept", None),
    "fuzz": Writer(f"fuzz {WEIGHTS} --test {{data}}/x.npz --out found --resume", "--budget 100", "--budget 400"),
    "attack": Writer(f"attack {WEIGHTS} --test {{data}}/x.npz -a fgsm:eps=0.2 --out found", None),
    "train": Writer("train --model zoo:digits-cnn --train {data}/x.npz --out w --resume", "--epochs 1", "--epochs 2"),
}
# These fill a folder one file at a time.
BY_FILE = {
    "study": Writer("study depth --preset smoke --plan {data}/plan.toml --out s", "--only given"),
    "audit": Writer(f"audit {WEIGHTS} --test {{data}}/more.npz -c nc -c nlc --suites 20 --out a", "--seed 1"),
    "correlate": Writer("correlate {data}/table.csv --resamples 0 --out c --json r.json", "--method pearson"),
}
PLAN = """
sizes = [10]
repeats = 1
data.digits = { train = "x.npz", test = "x.npz" }
models = [
  { name = "given", family = "digits", model = "zoo:digits-cnn", weights = "weights.safetensors" },
  { name = "trained", family = "digits", model = "zoo:digits-cnn", epochs = 1 },
]
"""


def make_inputs(demo, data):
    """From the demo's folder."""
    (data / "pictures").mkdir(parents=True)
    (weights := data / "weights.safetensors").write_bytes((demo / "weights.safetensors").read_bytes())
    with np.load(demo / "full.npz") as arrays:
        x, y = arrays["x"][:40], arrays["y"][:40]
        # An audit needs failures.
        np.savez(data / "more.npz", x=arrays["x"][:200], y=(arrays["y"][:200] + (np.arange(200) % 5 == 0)) % 10)
    (data / "plan.toml").write_text(PLAN)
    (data / "table.csv").write_text("a,b,c\n" + "".join(f"{n},{n * n % 7},{n**3}\n" for n in range(9)))
    np.savez(data / "x.npz", x=x, y=y)
    for number in range(4):
        Image.fromarray(x[number].squeeze()).save(data / "pictures" / f"{number}.png")
    for shard in (0, 1):
        run = nncov.measure("zoo:digits-cnn", data / "x.npz", weights=weights, criteria="nc", shard=(shard, 2))
        run.save(data / f"{shard}.nncov")
    return data


def outputs(folder):
    """Each output's content in brief, read as nncov reads it. Raises if one is not whole."""
    found = {}
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            found[path.name] = _file(path)
        elif any((path / mark).exists() for mark in ("study.json", *MARKS)):
            files = [file for file in path.rglob("*") if file.is_file() and "/." not in f"/{file.relative_to(path)}"]
            found |= {str(file.relative_to(folder)): _file(file) for file in files}
        elif findings_folder(path):
            found[path.name] = read_folder(path)[0]["checksums"]
            # These hold times, so they can only be checked to be whole.
            assert all(page.read_text("utf-8").rstrip().endswith("</html>") for page in path.glob("*.html"))
            assert all(map(_file, path.glob("checkpoint")))
        elif inner := {name: content for name, content in outputs(path).items() if name != "checkpoint"}:
            found[path.name] = inner
    return {name: content for name, content in found.items() if not name.endswith(".checkpoint")}


def harmed(found, earlier, later):
    """The outputs that are neither as they were nor as the command leaves them."""
    return [
        name for name in {*found, *earlier} if found.get(name) not in (earlier.get(name), later.get(name, "absent"))
    ]


def leftovers(folder):
    return [path for path in folder.rglob(".*") if path.name not in (".nncov-demo", *MARKS)]


def _file(path: Path):
    if path.parent.name == "tasks":
        return json.loads(path.read_bytes())["result"].get("rows", "done")  # The rest holds times.
    if (kind := stored_kind(path)) is None:
        return xxhash.xxh3_64_hexdigest(path.read_bytes())
    # The order of a safetensors header changes from one writing to the next.
    assert kind == "weights" or read_tree(path, kind)
    return checksum(load_file(path))
