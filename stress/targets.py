"""For each parser, its first inputs and a function of bytes. Any error but NncovError that leaves one is a bug."""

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
from nncov.config.parameters import parameters
from nncov.config.settings import COMMANDS, KINDS, read_settings
from nncov.config.specs import NUMERIC_OPTIONS, join_spec, parse_numbers
from nncov.criteria.registry import create_criterion, registered_criteria
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.io.storage import read_tree, write_tree
from nncov.reports.report import outline
from nncov.reports.terminal import renderable
from nncov.runs.gates import fail_under_gates
from nncov.runs.profile import Profile
from tests.fixtures import stored

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
RUN, PROFILE = FIXTURES / "format-1.nncov", FIXTURES / "format-1.profile"
X, Y = np.arange(24, dtype=np.uint8).reshape(3, 2, 4), np.arange(3)
ODD = [None, True, 0, -1, 1, 2, 10**4, 2**31 - 1, 10**12, 10**400, 0.5, -0.5, 1e308, float("nan"), float("inf")]
ODD += ["", "x", "share", "region", "\ud800", [], [[]], [0, 1], ["x"], {}, {"x": 1}, np.zeros(0), np.array(1)]


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes, Path], object]
    """The path is a folder for scratch files."""
    seeds: Callable[[], list[bytes]]


def criterion(data: bytes, _: Path) -> None:
    """The same notation names gates and a run's results."""
    text, run = data.decode(errors="surrogateescape"), _stored_run()
    uses = [
        lambda: run[text],
        lambda: fail_under_gates(run, [text]),
        *(lambda o=o: parse_numbers(o, text) for o in NUMERIC_OPTIONS),
    ]
    for use in uses:
        with suppress(nncov.NncovError):
            use()
    made = create_criterion(text)
    assert create_criterion(made.label).params == made.params


def criterion_seeds() -> list[bytes]:
    specs = [join_spec(name, {key: 2}) for name, kind in registered_criteria().items() for key in parameters(kind)]
    return [text.encode() for text in (*specs, "kmnc:k=5=0.5", "nlc:prior=true", "nc:threshold=8/255", "1e9", "12x16")]


def _read(name: str, data: bytes, folder: Path, **options: Any) -> None:
    (folder / name).write_bytes(data)
    for _ in open_suite(folder / name, ReadOptions(**options), limit=50).batches(None):
        pass


def _as_inputs_and_labels(data: bytes, folder: Path) -> None:
    with suppress(nncov.NncovError):
        _read("inputs", data, folder)
    open_suite(_inputs(folder), ReadOptions(), folder / "inputs")


def idx(data: bytes, folder: Path) -> None:
    with suppress(nncov.NncovError):
        _read("packed", gzip.compress(data, 1), folder)
    _as_inputs_and_labels(data, folder)


def idx_seeds() -> list[bytes]:
    plain = [bytes([0, 0, 8, a.ndim]) + struct.pack(f">{a.ndim}I", *a.shape) + a.astype("u1").tobytes() for a in (X, Y)]
    return [*plain, gzip.compress(plain[0])]


def npy(data: bytes, folder: Path) -> None:
    """In an archive too, behind a right checksum."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", data)
    with suppress(nncov.NncovError):
        _read("packed", packed.getvalue(), folder)
    _as_inputs_and_labels(data, folder)


def npy_seeds() -> list[bytes]:
    def saved(save: Callable[..., None], *arrays: np.ndarray) -> bytes:
        save(file := io.BytesIO(), *arrays)
        return file.getvalue()

    kinds = (X, np.asfortranarray(X, ">f4"), X.astype(np.longdouble), Y, Y.astype("U1"), np.eye(3), Y.astype("i1,f2"))
    return [*(saved(np.save, array) for array in kinds), saved(np.savez, X, Y), saved(np.savez_compressed, X, Y)]


def tables(data: bytes, folder: Path) -> None:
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
    """As far as a command's parsed flags."""
    (file := folder / "nncov.toml").write_bytes(data)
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
    (folder / "run").write_bytes(data)
    read_tree(folder / "run", "run")


def container_seeds() -> list[bytes]:
    write_tree(file := Path(".stress/seed"), "run", {"a": X, "b": [Y, X.astype("f2")]})
    return [file.read_bytes()]


def run(data: bytes, folder: Path) -> None:
    """A run whose content is changed, and whose checksum is right."""
    write_tree(file := folder / "run", "run", _edited(RUN, "run", data))
    documents = dict.fromkeys(("html", "markdown", "junit", "json"), Path("/dev/null"))
    for use in (
        lambda: nncov.report(file, fail_under="nc=0.5", **documents),
        lambda: nncov.diff(file, RUN, **documents),
        lambda: nncov.report(nncov.combine(file, _other_shard())),
    ):
        with suppress(nncov.NncovError):
            renderable(outline(use()))


def profile(data: bytes, folder: Path) -> None:
    write_tree(folder / "profile", "profile", _edited(PROFILE, "profile", data))
    Profile.load(folder / "profile").to_dict()


def _edited(path: Path, kind: str, data: bytes) -> dict[str, Any]:
    """The bytes choose up to three places in the stored tree, and what happens there."""
    tree, choices = copy.deepcopy(_stored_tree(path, kind)), atheris.FuzzedDataProvider(data)

    def pick(options: Any) -> Any:
        return choices.PickValueInList(list(options))

    for _ in range(choices.ConsumeIntInRange(1, 3)):
        parent, key = tree, pick(tree)
        while isinstance(node := parent[key], dict | list) and node and choices.ConsumeIntInRange(0, 7):
            parent, key = node, pick(node if isinstance(node, dict) else range(len(node)))
        if not (way := choices.ConsumeIntInRange(0, 7)):
            del parent[key]
        elif isinstance(node, np.ndarray) and node.ndim and node.size and way > 2:
            filled = np.full_like(node, np.array(pick([-2, 0, 2**31 - 1, 2**40, np.nan])).astype(node.dtype))
            parent[key] = pick([filled, node[:1], node[..., :1], node[None], node.astype(pick("?bfQ"))])
        else:
            parent[key] = copy.deepcopy(pick(ODD))
    return tree


def _random_seeds() -> list[bytes]:
    return [np.random.default_rng(seed).bytes(32) for seed in range(200)]


@cache
def _inputs(folder: Path) -> Path:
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
