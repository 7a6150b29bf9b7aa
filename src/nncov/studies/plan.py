"""What a study is run on: a preset, changed by a TOML file or by arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from nncov.errors import UsageError, suggest
from nncov.files import PathLike
from nncov.settings import located, read_toml
from nncov.studies.identity import identity

_FILES = ("labels", "train_labels", "classes", "weights")
DATA_KEYS = (
    *("train", "test", "labels", "train_labels", "classes", "limit", "train_limit", "skip_unreadable"),
    *("mean", "std", "image_size", "bounds", "channels", "label", "text", "columns", "encode"),
)
TRAINING_KEYS = ("epochs", "learning_rate", "augment")
_MODEL_KEYS = ("name", "model", "weights", "data", "family", "sweeps", "layers", *TRAINING_KEYS)


@dataclass(frozen=True)
class Plan:
    parameters: Mapping[str, Any]
    data: Mapping[str, Mapping[str, Any]]
    models: list[Mapping[str, Any]]
    scale: str
    """How this differs from the paper, in words."""

    def identities(self) -> dict[str, Any]:
        """By the words in which a difference is named."""
        data = {f"the data '{name}'": values for name, values in self.data.items()}
        models = {f"the model '{model['name']}'": model for model in self.models}
        plain: dict[str, Any] = identity({**self.parameters, **data, **models})
        return plain


def presets(study: str) -> dict[str, Path]:
    found = Path(str(files(__package__)), "presets").glob(f"{study}-*.toml")
    return {path.stem.removeprefix(f"{study}-"): path for path in sorted(found)}


def make_plan(study: str, preset: str, base: Path | None, plan: PathLike | Mapping[str, Any] | None) -> Plan:
    """Paths in the preset start from `base`, and those in a file from its folder."""
    known = presets(study)
    if preset not in known:
        raise UsageError(f"The {study} study has no preset '{preset}'. {suggest(preset, known)}")
    usual = _spelt(read_toml(known[preset]))
    own = _spelt(plan if isinstance(plan, Mapping) else {} if plan is None else read_toml(Path(plan)))
    origin = "The plan" if plan is None or isinstance(plan, Mapping) else str(plan)
    _check_keys(own, usual, origin)
    for key in own.keys() - {"data", "models"}:
        if _shape(own[key]) != _shape(usual[key]) and own[key] != []:
            raise UsageError(f"{origin}: {key} must be like {usual[key]!r}, not {own[key]!r}.")
    if "data" not in own and base is None:
        raise UsageError(
            f"The preset '{preset}' needs the public data: give its folder with --data DIR. "
            "For your own models, give --model, --train and --test, or a --plan."
        )
    here = Path() if plan is None or isinstance(plan, Mapping) else Path(plan).parent
    tables, listed = (own.get(key, usual[key]) for key in ("data", "models"))
    if not (isinstance(tables, Mapping) and isinstance(listed, list) and listed):
        raise UsageError(f"{origin} needs tables [data.NAME], and at least one [[models]].")
    data = {
        name: _entry(values, DATA_KEYS, ("train", "test"), here if "data" in own else base, f"{origin}, data.{name}")
        for name, values in tables.items()
    }
    models = [
        _model(_entry(values, _MODEL_KEYS, ("model",), here if "models" in own else base, f"{origin}, models"), data)
        for values in listed
    ]
    if len({model["name"] for model in models}) < len(models):
        raise UsageError(f"{origin} has two models of one name. Give each its own `name`.")
    parameters = {key: own.get(key, value) for key, value in usual.items() if key not in ("data", "models", "scale")}
    return Plan(parameters, data, list(models), "" if own.keys() & {"data", "models"} else usual["scale"])


def _spelt(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _shape(value: Any) -> object:
    if isinstance(value, list | tuple):
        return {_shape(item) for item in value}
    return float if type(value) in (int, float) else type(value)


def _check_keys(given: Mapping[str, Any], known: Any, origin: str) -> None:
    for key in given.keys() - set(known):
        raise UsageError(f"{origin} has an unknown key '{key}'. {suggest(key, known)}")


def _entry(
    values: Any, known: tuple[str, ...], needed: tuple[str, ...], base: Path | None, origin: str
) -> dict[str, Any]:
    entry = {k: v for k, v in _spelt(values).items() if v is not None} if isinstance(values, Mapping) else {}
    _check_keys(entry, known, origin)
    if missing := [key for key in needed if key not in entry]:
        raise UsageError(f"{origin}: '{missing[0]}' is missing. Add it.")
    for key in entry.keys() & {"train", "test", "model", "encode", *_FILES}:
        names = key == "classes" and isinstance(entry[key], list)
        entry[key] = entry[key] if names else _placed(entry[key], base or Path(), key)
    return entry


def _placed(value: Any, base: Path, key: str) -> Any:
    if isinstance(value, list):
        return [_placed(item, base, key) for item in value]
    if not isinstance(value, str):
        return value
    text = located(value, base)
    return text if key in ("model", "encode") or ".py:" in text or (":" in value and text == value) else Path(text)


def _model(entry: dict[str, Any], data: Mapping[str, Any]) -> Mapping[str, Any]:
    spec = (
        entry["model"]
        if isinstance(entry["model"], str)
        else type(getattr(entry["model"], "module", entry["model"])).__name__
    )
    entry = {"name": spec, "data": next(iter(data), None) if len(data) == 1 else None, **entry}
    if entry["data"] not in data:
        raise UsageError(f"The model '{entry['name']}' needs `data`. {suggest(str(entry['data']), data)}")
    if "epochs" in entry and not isinstance(entry["model"], str):
        raise UsageError(f"A study would train '{entry['name']}' in place. Train it first, or name a factory.")
    return {"family": entry["data"], **entry}
