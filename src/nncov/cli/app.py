"""The `nncov` program: its commands, and how errors become exit codes."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from nncov.cli import config
from nncov.config.settings import COMMANDS
from nncov.errors import NncovError, UsageError, describe_error
from nncov.version import __version__

NAMES = ("demo", *COMMANDS)


def program(words: Sequence[str]) -> typer.Typer:
    """As much of the program as these words need. Declaring every flag and loading rich would double the start-up."""
    overview = list(words) in ([], ["--help"], ["--version"])
    app = typer.Typer(
        callback=_program,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None if overview else "rich",
    )
    for name in [name for name in NAMES if name in words[:1]] or NAMES:
        command = importlib.import_module(f"nncov.cli.{name}").command
        if overview:
            app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(lambda: None)
        else:
            app.command(name)(config.configurable(command) if name in COMMANDS else command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nncov {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of an error. Works after any command.")
    ] = False,
) -> None:
    """Measure what a test set exercises in a neural network, and act on it."""


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    words = [word for word in given if word != "--debug"]
    try:
        with warnings.catch_warnings():
            # Pillow remarks on odd metadata and on large photos. Filters are global, so the library sets none.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            program(words)(words, prog_name="nncov")
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Exception as error:
        if "--debug" in given:
            raise
        from nncov.cli.output import complain

        unexpected = f"Unexpected {type(error).__name__}: {describe_error(error)}. Run again with --debug to see where."
        complain("Error", str(error) if isinstance(error, NncovError) else unexpected, "red")
        return 2 if isinstance(error, UsageError) else 1
    return 0
