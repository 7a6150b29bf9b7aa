"""Imports what a user names as `file.py:name` or `package.module:name`. That runs the user's code."""

import importlib
import importlib.util
import sys
from collections.abc import Container
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from nncov.errors import NncovError, describe_error, suggest_choice
from nncov.io.files import first_bytes


def names_user_code(spec: str, built_in: Container[str]) -> bool:
    """Whether `spec` names an object in the user's code, and not a built-in with parameters."""
    where, _, attribute = spec.rpartition(":")
    return bool(where) and where.lower() not in built_in and all(part.isidentifier() for part in attribute.split("."))


def load_object(spec: str) -> Any:
    where, _, attribute = spec.rpartition(":")
    found: Any = load_module(where)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise NncovError(f"{where} has no '{attribute}'. {suggest_choice(part, public)}")
        found = getattr(found, part)
    return found


def call_factory(spec: str, factory: Any) -> Any:
    try:
        return factory()
    except Exception as error:
        raise NncovError(
            f"Calling {spec} with no arguments failed: {describe_error(error)}. Fix it, or wrap it in a function."
        ) from error


def load_module(where: str) -> ModuleType:
    try:
        return _from_file(Path(where)) if where.endswith(".py") else _from_package(where)
    except NncovError:
        raise
    except (Exception, SystemExit) as error:
        raise NncovError(
            f"Importing {where} failed: {type(error).__name__}: {describe_error(error)}. Check that Python can import it."
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """A package that belongs to one of nncov's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NncovError(
            f"This needs {module}, which failed to import ({describe_error(error)}). "
            f"In the nncov checkout, run: pip install '.[{extra}]'"
        ) from error


def _from_package(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    first_bytes(path)
    path = path.resolve()
    # A name of its own, so that a file called model.py or data.py hides no other module.
    name = f"_nncov_{xxhash.xxh3_64_hexdigest(bytes(path) + path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _search(path.parent)
        _search(Path.cwd())
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
