"""The `nncov` program: its commands, and how errors become exit codes."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from nncov.cli import config, demo
from nncov.errors import NncovError, UsageError, cause
from nncov.settings import COMMANDS
from nncov.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("demo")(demo.command)
for name in COMMANDS:
    app.command(name)(config.configurable(importlib.import_module(f"nncov.cli.{name}").command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nncov {__version__}")
        raise typer.Exit


@app.callback()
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
    try:
        with warnings.catch_warnings():
            # Pillow remarks on odd metadata and on large photos. Filters are global, so the library sets none.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            app([word for word in given if word != "--debug"], prog_name="nncov")
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Exception as error:
        if "--debug" in given:
            raise
        from nncov.cli.output import complain

        unexpected = f"Unexpected {type(error).__name__}: {cause(error)}. Run again with --debug to see where."
        complain("Error", str(error) if isinstance(error, NncovError) else unexpected, "red")
        return 2 if isinstance(error, UsageError) else 1
    return 0
