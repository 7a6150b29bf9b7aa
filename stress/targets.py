"""These are the fuzzing targets: for each parser, a function of bytes and its first inputs.

Any error other than NncovError that leaves a target is a bug.
"""

import copy
import gzip
import io
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import atheris
import numpy as np
import typer

import nncov
from nncov.cli.app import program
from nncov.config.settings import COMMANDS, KINDS, read_settings
from nncov.config.specs import NUMERIC_OPTIONS, join_spec, parameters, parse_numbers
from nncov.criteria.registry import create_criterion, registered_criteria
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.io.storage import read_tree, write_tree
from nncov.reports.report import outline
from nncov.reports.terminal import render_summary
from nncov.runs.gates import fail_under_gates
from nncov.runs.profile import Profile
from tests.fixtures import stored

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
RUN = FIXTURES / "format-1.nncov"
PROFILE = FIXTURES / "format-1.profile"
X = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
Y = np.arange(3)
ODD_VALUES = [None, True, 0, -1, 1, 2, 10**4, 2**31 - 1, 10**12, 10**400, 0.5, -0.5, 1e308, float("nan"), float("inf")]
ODD_VALUES += ["", "x", "share", "region", "\ud800", [], [[]], [0, 1], ["x"], {}, {"x": 1}, np.zeros(0), np.array(1)]


@dataclass(frozen=True)
class Target:
    """A target is one parser to fuzz, with valid inputs to start from."""

    run: Callable[[bytes, Path], object]
    """Parses the bytes. The path is a folder for scratch files."""
    seeds: Callable[[], list[bytes]]


def criterion(data: bytes, _: Path) -> None:
    """Parse the bytes as a criterion, and as the gates, result keys and numbers that share its notation."""
    text = data.decode(errors="surrogateescape")
    run = _stored_run()
    uses = [
        lambda: run[text],
        lambda: fail_under_gates(run, [text]),
        *(lambda o=o: parse_numbers(o, text) for o in NUMERIC_OPTIONS),
    ]
    for use in uses:
        with suppress(nncov.NncovError):
            use()
    created = create_criterion(text)
    assert create_criterion(created.label).params == created.params


def criterion_seeds() -> list[bytes]:
    specs = [join_spec(name, {key: 2}) for name, kind in registered_criteria().items() for key in parameters(kind)]
    return [text.encode() for text in (*specs, "kmnc:k=5=0.5", "nlc:prior=true", "nc:threshold=8/255", "1e9", "12x16")]


def _read(name: str, data: bytes, folder: Path, **options: Any) -> None:
    (folder / name).write_bytes(data)
    for _ in open_suite(folder / name, ReadOptions(**options), limit=50).batches(None):
        pass


def _read_as_inputs_and_labels(data: bytes, folder: Path) -> None:
    with suppress(nncov.NncovError):
        _read("inputs", data, folder)
    open_suite(_write_inputs(folder), ReadOptions(), folder / "inputs")


def idx(data: bytes, folder: Path) -> None:
    """Read the bytes as an IDX file, plain and gzipped."""
    with suppress(nncov.NncovError):
        _read("packed", gzip.compress(data, 1), folder)
    _read_as_inputs_and_labels(data, folder)


def idx_seeds() -> list[bytes]:
    plain = [bytes([0, 0, 8, a.ndim]) + struct.pack(f">{a.ndim}I", *a.shape) + a.astype("u1").tobytes() for a in (X, Y)]
    return [*plain, gzip.compress(plain[0])]


def npy(data: bytes, folder: Path) -> None:
    """Read the bytes as a .npy file, and inside an archive whose checksum is right."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("x.npy", data)
    with suppress(nncov.NncovError):
        _read("packed", packed.getvalue(), folder)
    _read_as_inputs_and_labels(data, folder)


def npy_seeds() -> list[bytes]:
    def to_bytes(save: Callable[..., None], *arrays: np.ndarray) -> bytes:
        file = io.BytesIO()
        save(file, *arrays)
        return file.getvalue()

    kinds = (X, np.asfortranarray(X, ">f4"), X.astype(np.longdouble), Y, Y.astype("U1"), np.eye(3), Y.astype("i1,f2"))
    return [
        *(to_bytes(np.save, array) for array in kinds),
        to_bytes(np.savez, X, Y),
        to_bytes(np.savez_compressed, X, Y),
    ]


def tables(data: bytes, folder: Path) -> None:
    """Read the bytes as data and as a class file, in each text format."""
    for name in ("a.csv", "a.jsonl", "a.json", "a.txt"):
        with suppress(nncov.NncovError):
            _read(name, data, folder)
        with suppress(nncov.NncovError):
            read_classes(folder / name)


def table_seeds() -> list[bytes]:
    texts = ["a,b,label\n1,2.5,cat\n3,4,dog\n", 'sep=;\nindex;name\n0;"a"\n1;1.000,5\n', "text\tlabel\nfine\t1\n"]
    texts += ['{"a": 1, "label": 0}\n{"a": [2], "label": 1.5}\n', '{"id2label": {"0": "a"}}', '["a", "b"]', "0 a\n1 b"]
    return [text.encode() for text in texts]


def settings(data: bytes, folder: Path) -> None:
    """Read the bytes as a settings file, as far as a command's parsed flags."""
    file = folder / "nncov.toml"
    file.write_bytes(data)
    name = next(iter(read_settings(file).sections.keys() & set(COMMANDS)), "measure")
    try:
        _commands()[name].make_context(name, ["--config", str(file)])
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer shows its own errors as usage errors.
            raise


def settings_seeds() -> list[bytes]:
    values = {"integer": "2", "switch": "true", "vector": "[0.5, 1]", "limits": "{ nc = 0.5 }", "limit": "0.5"}
    lines = [f"{key} = {values.get(kind, repr('~/a.py:b'))}" for key, kind in KINDS.items()]
    return [
        f"{head}\n{line}\n".encode() for line in lines for head in ("model = 'a'\ntest = ['b']", "[tool.nncov.fuzz]")
    ]


def container(data: bytes, folder: Path) -> None:
    """Read the bytes as the file format in which runs are stored."""
    (folder / "run").write_bytes(data)
    read_tree(folder / "run", "run")


def container_seeds() -> list[bytes]:
    file = Path(".stress/seed")
    write_tree(file, "run", {"a": X, "b": [Y, X.astype("f2")]})
    return [file.read_bytes()]


def run(data: bytes, folder: Path) -> None:
    """Report, diff and combine a run whose content is changed, and whose checksum is right."""
    file = folder / "run"
    write_tree(file, "run", _edit_stored_tree(RUN, "run", data))
    documents = dict.fromkeys(("html", "markdown", "junit", "json"), Path("/dev/null"))
    for use in (
        lambda: nncov.report(file, fail_under="nc=0.5", **documents),
        lambda: nncov.diff(file, RUN, **documents),
        lambda: nncov.report(nncov.combine(file, _other_shard())),
    ):
        with suppress(nncov.NncovError):
            render_summary(outline(use()))


def profile(data: bytes, folder: Path) -> None:
    """Load a profile whose content is changed, and whose checksum is right."""
    write_tree(folder / "profile", "profile", _edit_stored_tree(PROFILE, "profile", data))
    Profile.load(folder / "profile").to_dict()


def _edit_stored_tree(path: Path, kind: str, data: bytes) -> dict[str, Any]:
    """Return a stored tree with up to three changes. The bytes choose the places and what happens there."""
    tree = copy.deepcopy(_stored_tree(path, kind))
    choices = atheris.FuzzedDataProvider(data)

    def pick(options: Any) -> Any:
        return choices.PickValueInList(list(options))

    for _ in range(choices.ConsumeIntInRange(1, 3)):
        parent = tree
        key = pick(tree)
        while isinstance(node := parent[key], dict | list) and node and choices.ConsumeIntInRange(0, 7):
            parent = node
            key = pick(node if isinstance(node, dict) else range(len(node)))
        action = choices.ConsumeIntInRange(0, 7)
        if action == 0:
            del parent[key]
        elif isinstance(node, np.ndarray) and node.ndim and node.size and action > 2:
            filled = np.full_like(node, np.array(pick([-2, 0, 2**31 - 1, 2**40, np.nan])).astype(node.dtype))
            parent[key] = pick([filled, node[:1], node[..., :1], node[None], node.astype(pick("?bfQ"))])
        else:
            parent[key] = copy.deepcopy(pick(ODD_VALUES))
    return tree


def _random_seeds() -> list[bytes]:
    return [np.random.default_rng(seed).bytes(32) for seed in range(200)]


@cache
def _write_inputs(folder: Path) -> Path:
    np.save(folder / "three.npy", X)
    return folder / "three.npy"


@cache
def _commands() -> Any:
    return typer.main.get_command(program(["any"])).commands


@cache
def _stored_run() -> nncov.Run:
    return nncov.Run.load(RUN)


@cache
def _other_shard() -> nncov.Run:
    return nncov.measure(stored.model(), stored.suite(), profile=PROFILE, criteria=stored.CRITERIA, shard="1/2")


_stored_tree = cache(read_tree)

TARGETS = {
    "criterion": Target(criterion, criterion_seeds),
    "idx": Target(idx, idx_seeds),
    "npy": Target(npy, npy_seeds),
    "tables": Target(tables, table_seeds),
    "settings": Target(settings, settings_seeds),
    "container": Target(container, container_seeds),
    "run": Target(run, _random_seeds),
    "profile": Target(profile, _random_seeds),
}
