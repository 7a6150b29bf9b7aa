"""Loads the plan of a study: a preset, changed by the user's TOML file, dict or options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, TypeVar

from nncov.config.settings import read_toml, resolve_path
from nncov.errors import UsageError, format_list, option, suggest_choice
from nncov.io.files import PathLike
from nncov.studies.common.jobs import forget_folder_hashes, replace_with_hashes
from nncov.studies.common.plan_schema import (
    ModelEntry,
    PlanTables,
    StudyParameters,
    normalise_keys,
    parse_data_table,
    parse_table,
)

ParametersT = TypeVar("ParametersT", bound=StudyParameters)
PlanLike = PathLike | Mapping[str, Any]

_PRESET_FOLDER = Path(__file__).parents[1] / "presets"
_CODE_KEYS = ("model", "encode")
_FILE_KEYS = ("train", "test", "labels", "train_labels", "classes")
# These lists may grow between runs, because each entry has jobs of its own or is part of their keys.
_EXTENSIBLE_KEYS = ("extra_criteria", "metrics")


@dataclass(frozen=True)
class StudyPlan(Generic[ParametersT]):
    """A plan says which models a study runs on, with which data and parameters."""

    parameters: ParametersT
    data: Mapping[str, Mapping[str, Any]]
    """The options for reading each data set, by its name."""
    models: list[ModelEntry]
    scale: str
    """How this plan differs from the paper, in words."""

    def parameters_for(self, model: ModelEntry) -> ParametersT:
        """Return the study's parameters, with those that the model sets for itself."""
        values = _merge_parameters(self.parameters.to_dict(), normalise_keys(model.parameters or {}), Path())
        return parse_table(type(self.parameters), values, f"The model '{model.name}'")

    def select_models(self, patterns: Sequence[str]) -> "StudyPlan[ParametersT]":
        """Keep the models whose name, family or data matches a pattern. The files of the others need not exist."""
        for pattern in patterns:
            if not any(_matches(model, pattern) for model in self.models):
                names = format_list((model.name for model in self.models), 30)
                raise UsageError(f"{option('only', pattern)} matches no model. The models are: {names}.")
        models = [model for model in self.models if any(_matches(model, pattern) for pattern in patterns)]
        return replace(self, models=models, data={model.data: self.data[model.data] for model in models})

    def fixed_settings(self) -> dict[str, Any]:
        """Return what must not change within one study folder, under the keys that study.json stores."""
        settings: dict[str, Any] = {}
        for key, value in self.parameters.to_dict().items():
            if isinstance(value, Mapping):
                settings |= {f"{key}.{name}": item for name, item in value.items()}
            elif key not in _EXTENSIBLE_KEYS:
                settings[key] = value
        settings |= {f"the data '{name}'": options for name, options in self.data.items()}
        settings |= {f"the model '{model.name}'": model.to_dict() for model in self.models}
        return {key: replace_with_hashes(value) for key, value in settings.items()}


def load_plan(
    study: str, schema: type[ParametersT], preset: str, data_folder: Path | None, user_plan: PlanLike | None = None
) -> StudyPlan[ParametersT]:
    """Read a preset, and apply the user's plan to it.

    Args:
        study: The name of the study.
        schema: The class of the study's parameters.
        preset: The name of the preset.
        data_folder: The folder that the preset's paths start from.
        user_plan: A TOML file, whose paths start from its own folder, or a dict like one.
    """
    forget_folder_hashes()
    preset_tables, preset_values = _split_plan(_read_preset(study, preset), f"The preset '{preset}'")
    if user_plan is None or isinstance(user_plan, Mapping):
        origin = "The plan"
        user_folder = Path()
        user_tables, user_values = _split_plan(user_plan or {}, origin)
    else:
        origin = str(user_plan)
        user_folder = Path(user_plan).parent
        user_tables, user_values = _split_plan(_read_user_plan(Path(user_plan)), origin)
    parameters = parse_table(schema, _merge_parameters(preset_values, user_values, user_folder), origin)
    if user_tables.data is None and data_folder is None:
        raise UsageError(
            f"The preset '{preset}' needs the public data. Give its folder with {option('data')}. For your own models, "
            f"give {option('models')}, {option('train')} and {option('test')}, or {option('plan')}."
        )

    # Extra models stand beside the preset's models, which still need the preset's data.
    extends_preset = bool(user_tables.extra_models) and user_tables.models is None
    data: dict[str, Mapping[str, Any]] = {}
    if data_folder is not None and (user_tables.data is None or extends_preset):
        data |= _resolve_data(preset_tables, data_folder, origin)
    data |= _resolve_data(user_tables, user_folder, origin)

    if user_tables.models is None:
        models = [_resolve_model(entry, data_folder or Path(), data) for entry in preset_tables.models or ()]
    else:
        models = [_resolve_model(entry, user_folder, data) for entry in user_tables.models]
    models += [_resolve_model(entry, user_folder, data) for entry in user_tables.extra_models]
    if len({model.name for model in models}) < len(models):
        raise UsageError(f"{origin} has two models of one name. Give each its own `name`.")

    keeps_preset_scale = user_tables.data is None and user_tables.models is None
    return StudyPlan(parameters, data, models, preset_tables.scale if keeps_preset_scale else "")


def _read_preset(study: str, preset: str) -> dict[str, Any]:
    paths = {path.stem.removeprefix(f"{study}-"): path for path in sorted(_PRESET_FOLDER.glob(f"{study}-*.toml"))}
    if preset not in paths:
        raise UsageError(f"The {study} study has no preset '{preset}'. {suggest_choice(preset, paths)}")
    return read_toml(paths[preset])


def _read_user_plan(path: Path) -> dict[str, Any]:
    plan = read_toml(path)
    if not plan:
        raise UsageError(f"{path} sets nothing. Fill it in, or leave out {option('plan')} to run the preset as it is.")
    return plan


def _split_plan(plan: Mapping[str, Any], origin: str) -> tuple[PlanTables, dict[str, Any]]:
    """Separate a plan's tables from its parameters. A misspelt table goes with the tables, for the right hint."""
    tables = {}
    parameters = {}
    for key, value in normalise_keys(plan).items():
        if key in PlanTables.model_fields or get_close_matches(key, PlanTables.model_fields, cutoff=0.8):
            tables[key] = value
        else:
            parameters[key] = value
    return parse_table(PlanTables, tables, origin), parameters


def _merge_parameters(defaults: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Override parameters. A table is merged key by key, and Python files are looked for from `folder`."""
    merged = dict(defaults)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(defaults.get(key), Mapping):
            merged[key] = {**defaults[key], **value}
        elif key in _EXTENSIBLE_KEYS and isinstance(value, list):
            merged[key] = [resolve_path(spec, folder) if ".py:" in str(spec) else spec for spec in value]
        else:
            merged[key] = value
    return merged


def _resolve_data(tables: PlanTables, folder: Path, origin: str) -> dict[str, Mapping[str, Any]]:
    return {
        name: _resolve_paths(parse_data_table(table, f"{origin}, data.{name}"), folder)
        for name, table in (tables.data or {}).items()
    }


def _resolve_model(entry: ModelEntry, folder: Path, data: Mapping[str, Any]) -> ModelEntry:
    """Make a model's paths start from `folder`, and fill in its name, data and family."""
    entry = entry.model_copy(update=_resolve_paths(entry.to_dict(), folder))
    is_spec = isinstance(entry.model, str)
    name = entry.name
    if not name:
        name = entry.model if is_spec else type(getattr(entry.model, "module", entry.model)).__name__
    data_name = entry.data
    if not data_name and len(data) == 1:
        data_name = next(iter(data))
    if data_name not in data:
        raise UsageError(f"The model '{name}' needs `data`. {suggest_choice(data_name, data)}")
    if entry.epochs is not None and not is_spec:
        raise UsageError(f"A study would train '{name}' in place. Train it first, or name a factory.")
    return entry.model_copy(update={"name": name, "data": data_name, "family": entry.family or data_name})


def _resolve_paths(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths in a table start from `folder`."""
    resolved = dict(table)
    for key, value in table.items():
        is_class_names = key == "classes" and isinstance(value, list)
        if key in _CODE_KEYS and isinstance(value, str):
            resolved[key] = resolve_path(value, folder)
        elif key == "weights" and isinstance(value, str):
            resolved[key] = Path(resolve_path(value, folder, "file"))  # FILE:KEY would be taken for a spec.
        elif key in _FILE_KEYS and not is_class_names:
            resolved[key] = _resolve_file(value, folder)
    return resolved


def _resolve_file(value: Any, folder: Path) -> Any:
    """Turn a file's name into a Path, which is hashed by its content. A spec such as module:factory stays text."""
    if isinstance(value, list):
        return [_resolve_file(item, folder) for item in value]
    if not isinstance(value, str):
        return value
    resolved = resolve_path(value, folder)
    is_spec = ".py:" in resolved or (":" in value and resolved == value)
    return resolved if is_spec else Path(resolved)


def _matches(model: ModelEntry, pattern: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in (model.name, model.family, model.data))
