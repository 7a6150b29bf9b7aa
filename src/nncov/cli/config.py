"""Makes the settings file the defaults of a command's flags."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nncov.cli import flags
from nncov.errors import UsageError, suggest_choice


def configurable(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(context: typer.Context, config: str | None = None, **given: Any) -> None:
        stated = {key for key in given if getattr(context.get_parameter_source(key), "name", "") == "COMMANDLINE"}
        if "profile" in stated and "train" not in stated and context.info_name != "fit" and given["profile"].exists():
            given["train"] = None  # Flags win: the settings' training data must not replace this profile.
        command(**given)

    text = "Settings; by default the nearest nncov.toml or pyproject.toml. 'none' reads none."
    option = typer.Option(help=text, metavar="FILE", show_default=False, is_eager=True, callback=_load)
    flags.declare(wrapper, command, {"context": typer.Context, "config": Annotated[str | None, option]})
    return wrapper


def _load(context: typer.Context, file: str | None) -> str | None:
    from nncov.config.settings import find_settings, read_settings

    if file != "none":
        settings = find_settings(Path()) if file is None else read_settings(Path(file))
        name, known = context.info_name or "", [parameter.name or "" for parameter in context.command.params]
        for key in settings.sections.get(name, {}):
            if key not in known:
                raise UsageError(f"{settings.path}: '{key}' is not a setting of {name}. {suggest_choice(key, known)}")
        context.default_map = settings.for_command(name)
    return file
