"""Imports the objects that a user names as `file.py:name` or `package.module:name`, which runs the user's code."""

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
    """Return whether `spec` names an object in the user's code, and not a built-in with parameters."""
    location, _, attribute = spec.rpartition(":")
    return (
        bool(location)
        and location.lower() not in built_in
        and all(part.isidentifier() for part in attribute.split("."))
    )


def load_object(spec: str) -> Any:
    """Import and return the object that `spec` names. The part after the colon may have dots."""
    location, _, attribute = spec.rpartition(":")
    target: Any = load_module(location)
    for part in attribute.split("."):
        if not hasattr(target, part):
            public = [name for name in dir(target) if not name.startswith("_")]
            raise NncovError(f"{location} has no '{attribute}'. {suggest_choice(part, public)}")
        target = getattr(target, part)
    return target


def call_factory(spec: str, factory: Any) -> Any:
    """Call the user's function that `spec` named, and report its failure in one line."""
    try:
        return factory()
    except Exception as error:
        raise NncovError(
            f"Calling {spec} with no arguments failed: {describe_error(error)}. Fix it, or wrap it in a function."
        ) from error


def load_module(location: str) -> ModuleType:
    """Import a module from the path of a `.py` file or by its dotted name."""
    try:
        return _import_file(Path(location)) if location.endswith(".py") else _import_package(location)
    except NncovError:
        raise
    except (Exception, SystemExit) as error:
        raise NncovError(
            f"Importing {location} failed: {type(error).__name__}: {describe_error(error)}. "
            "Check that Python can import it."
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package of one of nncov's extras, or say how to install that extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NncovError(
            f"This needs {module}, which failed to import ({describe_error(error)}). "
            f"Install nncov with its extra '{extra}'. In a clone, run: pip install '.[{extra}]'"
        ) from error


def _import_package(name: str) -> ModuleType:
    _add_to_search_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    first_bytes(path)
    path = path.resolve()
    # The module gets a unique name, so that a file called model.py or data.py hides no other module.
    name = f"_nncov_{xxhash.xxh3_64_hexdigest(bytes(path) + path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        _add_to_search_path(path.parent)
        _add_to_search_path(Path.cwd())
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_search_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
