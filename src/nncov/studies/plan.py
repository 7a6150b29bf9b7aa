"""What a study is run on: a preset, changed by a TOML file or by arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any

from nncov.config.settings import read_toml, resolve_path
from nncov.errors import UsageError, format_list, suggest_choice
from nncov.io.files import PathLike
from nncov.studies.identity import folder_hash, identity

_FILES = ("labels", "train_labels", "classes", "weights")
DATA_KEYS = (
    *("train", "test", "labels", "train_labels", "classes", "limit", "train_limit", "skip_unreadable"),
    *("mean", "std", "image_size", "bounds", "channels", "label", "text", "columns", "encode"),
)
TRAINING_KEYS = ("epochs", "learning_rate", "augment")
_MODEL_KEYS = ("name", "model", "weights", "data", "family", "sweeps", "layers", "parameters", *TRAINING_KEYS)
# Lists that may grow between runs: each entry has tasks of its own, or is part of their keys.
_GROWING = ("extra_criteria", "metrics")
_TABLES = ("data", "models", "extra_models")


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
        fixed = {
            f"{key}.{name}" if name else key: value
            for key, values in self.parameters.items()
            for name, value in (values.items() if isinstance(values, Mapping) else [("", values)])
            if key not in _GROWING
        }
        plain: dict[str, Any] = identity({**fixed, **data, **models})
        return plain

    def only(self, patterns: Sequence[str]) -> "Plan":
        """The models whose name, family or data matches a pattern. The others' files need not be there."""
        names = [[str(model[key]) for key in ("name", "family", "data")] for model in self.models]
        chosen: set[int] = set()
        for pattern in patterns:
            found = {at for at, own in enumerate(names) if any(fnmatchcase(n.lower(), pattern.lower()) for n in own)}
            if not found:
                raise UsageError(
                    f"--only '{pattern}' matches no model. They are: {format_list((n[0] for n in names), 30)}."
                )
            chosen |= found
        models = [self.models[at] for at in sorted(chosen)]
        return replace(self, models=models, data={model["data"]: self.data[model["data"]] for model in models})

    def of(self, model: Mapping[str, Any]) -> "Plan":
        """With the parameters that this model sets for itself."""
        own, origin = model.get("parameters", {}), f"The model '{model['name']}'"
        if not isinstance(own, Mapping):
            raise UsageError(f"{origin}: parameters must be a table, such as {{ repeats = 3 }}.")
        _check_keys(own := _spelt(own), self.parameters, origin)
        changed = {key: _parameter(key, value, self.parameters[key], Path(), origin) for key, value in own.items()}
        return replace(self, parameters={**self.parameters, **changed})

    def counts(self, **least: int) -> None:
        """Checks parameters that are whole numbers, or lists of them."""
        for key, low in least.items():
            value = self.parameters[key]
            if not all(type(n) is int and n >= low for n in (value if isinstance(value, list) else [value])):
                raise UsageError(f"{key.replace('_', '-')} takes whole numbers from {low}, not {value!r}.")


def presets(study: str) -> dict[str, Path]:
    found = Path(str(files(__package__)), "presets").glob(f"{study}-*.toml")
    return {path.stem.removeprefix(f"{study}-"): path for path in sorted(found)}


def make_plan(study: str, preset: str, base: Path | None, plan: PathLike | Mapping[str, Any] | None) -> Plan:
    """Paths in the preset start from `base`, and those in a file from its folder."""
    folder_hash.cache_clear()
    known = presets(study)
    if preset not in known:
        raise UsageError(f"The {study} study has no preset '{preset}'. {suggest_choice(preset, known)}")
    usual = _spelt(read_toml(known[preset]))
    if plan is None or isinstance(plan, Mapping):
        own, origin, here = _spelt(plan or {}), "The plan", Path()
    else:
        own, origin, here = _spelt(read_toml(Path(plan))), str(plan), Path(plan).parent
        if not own:
            raise UsageError(f"{plan} sets nothing. Fill it in, or drop --plan to run the preset as it is.")
    _check_keys(own, [*usual, "extra_models"], origin)
    if "data" not in own and base is None:
        raise UsageError(
            f"The preset '{preset}' needs the public data: give its folder with --data DIR. "
            "For your own models, give --model, --train and --test, or a --plan."
        )
    tables, entries = (own.get(key, usual[key]) for key in ("data", "models"))
    added = own.get("extra_models", [])
    if not (isinstance(tables, Mapping) and isinstance(entries, list) and entries and isinstance(added, list)):
        raise UsageError(f"{origin} needs tables [data.NAME], and at least one [[models]].")
    # Added models stand beside the preset's, which still need their data.
    sources = [(usual["data"], base)] if "data" not in own or (added and "models" not in own and base) else []
    data = {
        name: _entry(values, DATA_KEYS, ("train", "test"), folder, f"{origin}, data.{name}")
        for table, folder in [*sources, (own.get("data", {}), here)]
        for name, values in table.items()
    }
    models = [
        _model(_entry(values, _MODEL_KEYS, ("model",), folder, f"{origin}, models"), data)
        for some, folder in [(entries, here if "models" in own else base), (added, here)]
        for values in some
    ]
    if len({model["name"] for model in models}) < len(models):
        raise UsageError(f"{origin} has two models of one name. Give each its own `name`.")
    parameters = {
        key: _parameter(key, own[key], value, here, origin) if key in own else value
        for key, value in usual.items()
        if key not in (*_TABLES, "scale")
    }
    return Plan(parameters, data, models, "" if own.keys() & {"data", "models"} else usual["scale"])


def own_plan(models: Sequence[str], weights: Sequence[PathLike], data: Mapping[str, Any]) -> dict[str, Any]:
    """The plan that the flags for models and data stand for."""
    if len(weights) not in (0, len(models)):
        raise UsageError(f"There are {len(weights)} --weights for {len(models)} --model. Give one for each, in order.")
    if not (models and data.get("train") and data.get("test")):
        raise UsageError("Your own models need --model, --train and --test together.")
    entries = [
        {
            "name": f"{model} ({Path(own).name})" if models.count(model) > 1 and own else model,
            "model": model,
            "weights": own or None,
        }
        for model, own in zip(models, weights or [""] * len(models), strict=True)
    ]
    return {"data": {"yours": data}, "models": entries}


def _parameter(key: str, value: Any, usual: Any, here: Path, origin: str) -> Any:
    if key in _GROWING:
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise UsageError(f"{origin}: {key} must be a list of text, such as ['file.py:name'], not {value!r}.")
        return [resolve_path(item, here) if ".py:" in item else item for item in value]
    if _shape(value) != _shape(usual) and value != []:
        raise UsageError(f"{origin}: {key} must be like {usual!r}, not {value!r}.")
    return {**usual, **value} if isinstance(usual, Mapping) else value


def _spelt(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _shape(value: Any) -> object:
    if isinstance(value, list | tuple):
        return {_shape(item) for item in value}
    return float if type(value) in (int, float) else type(value)


def _check_keys(given: Mapping[str, Any], known: Any, origin: str) -> None:
    for key in given.keys() - set(known):
        raise UsageError(f"{origin} has an unknown key '{key}'. {suggest_choice(key, known)}")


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
    text = resolve_path(value, base)
    return text if key in ("model", "encode") or ".py:" in text or (":" in value and text == value) else Path(text)


def _model(entry: dict[str, Any], data: Mapping[str, Any]) -> Mapping[str, Any]:
    spec = (
        entry["model"]
        if isinstance(entry["model"], str)
        else type(getattr(entry["model"], "module", entry["model"])).__name__
    )
    entry = {"name": spec, "data": next(iter(data), None) if len(data) == 1 else None, **entry}
    if entry["data"] not in data:
        raise UsageError(f"The model '{entry['name']}' needs `data`. {suggest_choice(str(entry['data']), data)}")
    if "epochs" in entry and not isinstance(entry["model"], str):
        raise UsageError(f"A study would train '{entry['name']}' in place. Train it first, or name a factory.")
    return {"family": entry["data"], **entry}
