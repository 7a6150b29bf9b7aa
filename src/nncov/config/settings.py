"""Reads the settings in nncov.toml, or under [tool.nncov] in pyproject.toml."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nncov.config.commands import COMMAND_OPTIONS, all_flags
from nncov.config.coverage_options import PytestOptions
from nncov.config.declarations import SharedSetting, command_line_declarations
from nncov.config.value_types import Notation
from nncov.errors import NncovError, UsageError, describe_error, suggest_choice
from nncov.io.files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SECTIONS = {name: options for name, options in COMMAND_OPTIONS.items() if name != "demo"} | {"pytest": PytestOptions}

# At the top level, these keys are for some commands only, because elsewhere they would mean something else.
_COMMANDS_REACHED = {
    **dict.fromkeys(["out", "json", "html", "markdown", "junit"], ("measure",)),
    "criteria": ("check", "fit", "measure", "pytest"),
    "fail_under": ("check", "measure", "combine", "report", "diff"),
    "max_drop": ("diff",),
    # The weights under test are not to be trained on.
    "weights": tuple(name for name in SECTIONS if name != "train"),
}
# The top level describes a model to test, and these commands have no such model.
_KEYS_TAKEN = {"study": ("device", "quiet", "workers", "scheduler"), "correlate": ("quiet",)}


@dataclass(frozen=True)
class Settings:
    """Holds a settings file's checked values: those of the top level, and those of each section."""

    path: Path | None
    shared: Mapping[str, Any]
    sections: Mapping[str, Mapping[str, Any]]

    def for_command(self, command: str) -> dict[str, Any]:
        """Return a command's settings as keywords. Those from the top level are marked as `SharedSetting`."""
        if self.path is None:
            return {}
        declared = command_line_declarations(SECTIONS[command])
        section = self.sections.get(command, {})
        shared = {key: value for key, value in self.shared.items() if _reaches(key, command)}
        keywords = {}
        for key, written in {**shared, **section}.items():
            if key in declared and written != []:
                value = _to_flag_value(written, declared[key].notation, self.path.parent)
                keywords[key] = value if key in section else SharedSetting(value)
        return keywords

    def check_section(self, command: str) -> None:
        """Refuse keys in a command's section that belong to other commands."""
        declared = command_line_declarations(SECTIONS[command])
        for key in self.sections.get(command, {}):
            if key not in declared:
                raise UsageError(f"{self.path}: '{key}' is not a setting of {command}. {suggest_choice(key, declared)}")


NO_SETTINGS = Settings(None, {}, {})


def find_settings(folder: Path) -> Settings:
    """Read the nearest settings file in `folder` or above it, up to the root of the repository."""
    for candidate in (folder, *folder.absolute().parents):
        if (candidate / "nncov.toml").is_file():
            return read_settings(candidate / "nncov.toml")
        project = candidate / "pyproject.toml"
        if project.is_file() and b"nncov" in project.read_bytes():
            settings = read_settings(project)
            if settings.path is not None:
                return settings
        if (candidate / ".git").exists():
            break
    return NO_SETTINGS


def read_settings(path: Path) -> Settings:
    """Read a settings file, and check every key and the type of its value."""
    table = read_toml(path, "Fix it, or pass --config none.")
    tools = table.get("tool")
    if isinstance(tools, dict) and isinstance(tools.get("nncov"), dict):
        table = tools["nncov"]
    elif path.name == "pyproject.toml":
        return NO_SETTINGS
    sections = {name: table.pop(name) for name in SECTIONS if isinstance(table.get(name), dict)}
    shared = _check_table(table, path)
    return Settings(path, shared, {name: _check_table(section, path) for name, section in sections.items()})


def read_toml(path: Path, remedy: str = "Fix it.") -> dict[str, Any]:
    """Read a TOML file, which may be empty."""
    if path.is_file() and not path.stat().st_size:
        return {}
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NncovError(f"{path} is not valid TOML: {describe_error(error)}. {remedy}") from error


def resolve_path(text: str, folder: Path, kind: str | None = "location") -> str:
    """Make a path relative to the folder of the file that names it. `kind` is a `PathKind`, or None for no path."""
    if kind == "location":
        is_path = not re.match(r"[\w.]{2,}(?<!\.py):", text)  # zoo:NAME and package.module:factory are not paths.
    elif kind == "module":
        is_path = text.endswith(".py")
    elif kind == "code":
        is_path = ".py:" in text
    else:
        is_path = kind is not None
    if not is_path or text == "-":
        return text
    # Path.expanduser would raise for an unknown user. A shell leaves such a name as it is.
    return str(folder / os.path.expanduser(text))  # noqa: PTH111


def _reaches(key: str, command: str) -> bool:
    """Return whether a key at the top level is meant for a command."""
    if command in _KEYS_TAKEN:
        return key in _KEYS_TAKEN[command]
    return command in _COMMANDS_REACHED.get(key, SECTIONS)


def _check_table(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return a table with the options' names for keys, or raise an error for a wrong key or type."""
    flags = all_flags()
    values: dict[str, Any] = {}
    for written, written_value in table.items():
        key, value = _normalise_entry(written, written_value)
        if key not in flags:
            known = [name.replace("_", "-") for name in (*flags, *SECTIONS)]
            raise UsageError(f"{path} has an unknown key '{written}'. {suggest_choice(written, known)}")
        if key in values:
            raise UsageError(f"{path} sets '{written}' twice, in two spellings. Keep one.")
        try:
            _validator(flags[key].notation).validate_python(value, strict=True)
        except ValidationError:
            raise UsageError(f"{path}: {written} must be {flags[key].notation.expected}, not {value!r}.") from None
        values[key] = value
    return values


def _normalise_entry(written: str, value: Any) -> tuple[str, Any]:
    """Turn a key that is spelt like a flag, such as criterion or no-samples, into the option's name and value."""
    flags = all_flags()
    key = written.replace("-", "_")
    if key == "samples" and type(value) is int:  # This is what --samples means to robustness.
        return "samples_per_batch", value
    if key in flags:
        return key, value
    if key.startswith("no_") and isinstance(value, bool):
        return key.removeprefix("no_"), not value
    for name, declaration in flags.items():
        if f"--{written}" in declaration.flag_names:
            return name, value
    return key, value


@cache
def _validator(notation: Notation) -> TypeAdapter[Any]:
    return TypeAdapter(notation.toml_type)


def _to_flag_value(value: Any, notation: Notation, folder: Path) -> Any:
    """Convert a setting to what its flag would have given, so that both mean exactly the same."""
    if isinstance(value, dict):
        return [f"{name}={limit}" for name, limit in value.items()]
    if notation.flag_type in (bool, int):
        return value
    items = value if isinstance(value, list) else [value]
    texts = [resolve_path(str(item), folder, notation.path_kind) for item in items]
    convert = Path if notation.flag_type is Path else str
    if notation.repeatable:
        return [convert(text) for text in texts]
    return convert(",".join(texts))
