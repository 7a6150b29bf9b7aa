"""Makes a command's flags from its declared options, and merges what was typed with the settings file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nncov.config.commands import COMMAND_OPTIONS, format_flag
from nncov.config.declarations import REQUIRED, Declaration, command_line_declarations
from nncov.config.settings import NO_SETTINGS, SECTIONS, find_settings, read_settings
from nncov.errors import UsageError, option, use_option_formatter

_CONFIG_HELP = "The settings file. By default it is the nearest nncov.toml or pyproject.toml, and 'none' reads none."


class GroupedHelpCommand(TyperCommand):
    """This command's help is plain text, with the flags under the headings that their options declare."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_heading: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            default_heading = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or default_heading
            if row is not None:
                rows_by_heading.setdefault(heading, []).append(row)
        for heading, rows in rows_by_heading.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def build_command(command: str) -> Callable[..., None]:
    """Return the function that typer calls for a command. Its signature tells typer the flags."""
    declared = command_line_declarations(COMMAND_OPTIONS[command])

    def run(config: str | None = None, **flags: Any) -> None:
        # This loads the reports, which --help does not need.
        from nncov.cli.commands import run_command

        typed = {name: value for name, value in flags.items() if value is not None and value != []}
        with use_option_formatter(format_flag):
            keywords = _merge_with_settings(command, typed, config)
            if keywords.get("sweep"):  # A sweep would be refused the folder of an earlier campaign.
                keywords.setdefault("out", "nncov-sweep")
            _apply_command_defaults(keywords, declared)
            run_command(command, keywords)

    parameters = [_make_parameter(declaration) for declaration in declared.values()]
    if command in SECTIONS:
        annotation = Annotated[str | None, typer.Option(help=_CONFIG_HELP, metavar="FILE", show_default=False)]
        parameters.append(
            inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=None)
        )
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _make_parameter(declaration: Declaration) -> inspect.Parameter:
    """Describe one option to typer. Every flag defaults to None, so that the settings can fill it in."""
    value_type: Any = declaration.notation.flag_type
    if declaration.notation.repeatable:
        value_type = list[value_type]
    default: Any = None
    if declaration.argument:
        info = typer.Argument(metavar=declaration.placeholder, help=declaration.help, show_default=False)
        if declaration.default is REQUIRED:
            default = inspect.Parameter.empty
    else:
        long_name, *other_names = declaration.flag_names
        if value_type is bool:
            long_name = f"{long_name}/--no-{long_name.removeprefix('--')}"
        info = typer.Option(
            long_name,
            *other_names,
            help=declaration.describe(on_command_line=True),
            rich_help_panel=declaration.heading,
            metavar=declaration.placeholder,
            show_default=False,
        )
    annotation = Annotated[value_type | None, info]
    return inspect.Parameter(declaration.name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _merge_with_settings(command: str, typed: dict[str, Any], config: str | None) -> dict[str, Any]:
    """Return the settings of a command, overridden by the flags that were typed."""
    if command not in SECTIONS:
        return typed
    if config is None:
        settings = find_settings(Path())
    elif config == "none":
        settings = NO_SETTINGS
    else:
        settings = read_settings(Path(config))
    settings.check_section(command)
    keywords = settings.for_command(command)
    if command != "fit" and "profile" in typed and typed["profile"].exists():
        # The settings' training data would replace the profile that the flag asks to read.
        keywords.pop("train", None)
    if command == "rank" and "run" in typed:
        keywords.pop("model", None)
        keywords.pop("test", None)
    if command == "check" and "run" in typed and "model" not in typed and "test" not in typed:
        keywords.pop("model", None)
        keywords.pop("test", None)
    return keywords | typed


def _apply_command_defaults(keywords: dict[str, Any], declared: dict[str, Declaration]) -> None:
    """Fill in the defaults that only the command line has, and refuse a command that lacks a required flag."""
    for name, declaration in declared.items():
        if name in keywords:
            continue
        if declaration.default is REQUIRED or declaration.command_default is REQUIRED:
            raise UsageError(f"{option(name)} is required. Give it as a flag, or in nncov.toml.")
        if declaration.command_default is not None:
            keywords[name] = declaration.command_default
