"""Settings in nncov.toml, or under [tool.nncov] in pyproject.toml."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, UsageError, describe_error, suggest_choice
from nncov.io.files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

COMMANDS = (
    *("layers", "fit", "measure", "combine", "report", "diff", "witness", "rank", "minimize"),
    *("fuzz", "replay", "attack", "robustness", "defence", "train", "study", "audit", "correlate"),
)
SECTIONS = (*COMMANDS, "pytest")

# A kind that ends in "s" takes a list or a single value.
KINDS = {
    **dict.fromkeys(["weights", "profile", "classes", "out", "json", "html", "markdown", "junit"], "path"),
    **dict.fromkeys(["labels", "train_labels", "model_weights"], "paths"),
    **dict.fromkeys(["test", "train", "originals", "extra", "models"], "locations"),
    "plugins": "modules",
    **dict.fromkeys(["metrics", "extra_criteria"], "names"),
    **dict.fromkeys(["scheduler", "method", "correction", "cluster"], "text"),
    **dict.fromkeys(["workers", "suites", "size", "resamples"], "integer"),
    **dict.fromkeys(["only", "rows"], "texts"),
    "adversarial": "name",
    **dict.fromkeys(["model", "against", "judge", "defended", "encode"], "location"),
    **dict.fromkeys(["against_weights", "judge_weights", "defended_weights", "data", "plan"], "path"),
    **dict.fromkeys(["mutators", "oracles", "attacks"], "names"),
    **dict.fromkeys(["guide", "preset", "validity", "label"], "text"),
    **dict.fromkeys(["time", "tolerance", "norm", "radius", "learning_rate"], "limit"),
    **dict.fromkeys(["control", "shrink", "resume", "round", "redraw"], "switch"),
    **dict.fromkeys(["budget", "batches", "samples_per_batch", "rivals", "target", "epochs"], "integer"),
    **dict.fromkeys(["task", "channels", "reduce", "trace", "device", "shard", "by"], "text"),
    **dict.fromkeys(["criteria", "layers", "augment", "text", "columns", "free", "freeze"], "texts"),
    **dict.fromkeys(["mean", "std", "bounds", "image_size", "eps"], "vector"),
    **dict.fromkeys(["limit", "train_limit", "batch_size", "seed", "top", "max_new_failures"], "integer"),
    **dict.fromkeys(["skip_unreadable", "samples", "activations", "quiet", "keep_failures"], "switch"),
    **dict.fromkeys(["fail_under", "max_drop"], "limits"),
}
_SPELLINGS = {
    "criterion": "criteria",
    "plugin": "plugins",
    "mutator": "mutators",
    "oracle": "oracles",
    "attack": "attacks",
    "metric": "metrics",
}
_EXPECTED = {"limit": "a number", "vector": "a list of numbers", "integer": "a whole number", "switch": "true or false"}

# At the top level these are for some commands only: elsewhere they would mean something else.
_REACH = {
    **dict.fromkeys(["out", "json", "html", "markdown", "junit"], ("measure",)),
    "criteria": ("fit", "measure", "pytest"),
    "fail_under": ("measure", "combine", "report", "diff"),
}


@dataclass(frozen=True)
class Settings:
    path: Path | None
    shared: Mapping[str, Any]
    sections: Mapping[str, Mapping[str, Any]]

    def for_command(self, name: str) -> dict[str, Any]:
        shared = {key: value for key, value in self.shared.items() if name in _REACH.get(key, SECTIONS)}
        # The model at the top level is one to be tested: not a study's, and its weights are not to be trained on.
        taken = {"study": {"device", "quiet", "workers", "scheduler"}, "correlate": {"quiet"}}.get(name, shared.keys())
        ignored = (shared.keys() - taken) | ({"weights"} if name == "train" else set())
        shared = {key: value for key, value in shared.items() if key not in ignored}
        return {**shared, **self.sections.get(name, {})}


def find_settings(folder: Path) -> Settings:
    """From the nearest file in `folder` or above it, up to the root of the repository."""
    for place in (folder, *folder.absolute().parents):
        if (place / "nncov.toml").is_file():
            return read_settings(place / "nncov.toml")
        project = place / "pyproject.toml"
        if project.is_file() and b"nncov" in project.read_bytes() and (found := read_settings(project)).path:
            return found
        if (place / ".git").exists():
            break
    return Settings(None, {}, {})


def read_toml(path: Path, remedy: str = "Fix it.") -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path) if not path.is_file() or path.stat().st_size else "")
    except (ValueError, RecursionError) as error:
        raise NncovError(f"{path} is not valid TOML: {describe_error(error)}. {remedy}") from error


def read_settings(path: Path) -> Settings:
    table = read_toml(path, "Fix it, or pass --config none.")
    tools = table.get("tool")
    if isinstance(tools, dict) and isinstance(tools.get("nncov"), dict):
        table = tools["nncov"]
    elif path.name == "pyproject.toml":
        return Settings(None, {}, {})
    sections = {name: table.pop(name) for name in SECTIONS if isinstance(table.get(name), dict)}
    return Settings(path, _checked(table, path), {name: _checked(part, path) for name, part in sections.items()})


def _checked(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        key = _SPELLINGS.get(key, key)
        if KINDS.get(key.removeprefix("no_")) == "switch" and key.startswith("no_") and isinstance(value, bool):
            key, value = key.removeprefix("no_"), not value
        elif key == "samples" and type(value) is int:  # That of robustness.
            key = "samples_per_batch"
        if key not in KINDS:
            known = [name.replace("_", "-") for name in (*KINDS, *SECTIONS)]
            raise UsageError(f"{path} has an unknown key '{written}'. {suggest_choice(written, known)}")
        if key in found:
            raise UsageError(f"{path} sets '{written}' twice, in two spellings. Keep one.")
        try:
            found[key] = _converted(value, KINDS[key], path.parent)
        except ValueError:
            expected = _EXPECTED.get(KINDS[key], "a table of numbers" if KINDS[key] == "limits" else "text")
            raise UsageError(f"{path}: {written} must be {expected}, not {value!r}.") from None
    return found


def _converted(value: Any, kind: str, folder: Path) -> Any:
    """The value as the flag would take it. Raises ValueError."""
    if kind == "limits" and isinstance(value, dict):
        return [f"{name}={limit}" for name, limit in value.items()]
    if kind.endswith("s"):
        return [_converted(item, kind[:-1], folder) for item in (value if isinstance(value, list) else [value])]
    if kind in ("vector", "limit"):
        items = value if isinstance(value, list) and kind == "vector" else [value]
        if all(type(item) in (int, float, str) for item in items):
            return ",".join(map(str, items))
    elif type(value) is {"integer": int, "switch": bool}.get(kind, str):
        is_path = kind in ("path", "location", "module") or (kind == "name" and ".py:" in str(value))
        return resolve_path(str(value), folder, kind) if is_path else value
    raise ValueError(value)


def resolve_path(text: str, folder: Path, kind: str = "location") -> str:
    """Paths are relative to the settings file. Names such as zoo:x or package.module:factory are not paths."""
    named = (
        re.match(r"[\w.]{2,}(?<!\.py):", text) if kind == "location" else kind == "module" and not text.endswith(".py")
    )
    # Path.expanduser would raise for an unknown user. A shell leaves such a name as it is.
    return text if named or text == "-" else str(folder / os.path.expanduser(text))  # noqa: PTH111
