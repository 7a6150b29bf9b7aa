"""The `nncov` program: its list of commands, and how errors become exit codes."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from nncov.errors import NncovError, UsageError, describe_error
from nncov.version import __version__

# Each command calls the public function of the same name. Its flags come from `config.commands.COMMAND_OPTIONS`.
COMMANDS_BY_JOB = {
    "Find where a model fails": {
        "check": "Find where a model fails, what its test set lacks, and whether that set can be trusted.",
        "demo": "Train a small network on handwritten digits, and check, measure and fuzz it. Needs no download.",
        "fuzz": "Mutate images, texts, rows or clips in search of failures, and store them for replay.",
        "replay": "Run stored findings through a model. Exits with 3 if any still fails.",
    },
    "Choose what to label, and train": {
        "rank": "Order inputs for labelling, those likeliest to fail first.",
        "minimize": "Find a small part of the suite that covers all that the suite does.",
        "train": "Train a classifier, from the zoo or your own, and write its weights.",
    },
    "Compare, report and gate": {
        "diff": "Compare two suites on one model, or two versions of a model on one suite.",
        "report": "Show a stored run, write its reports and check gates. Needs no model.",
    },
    "Measure coverage": {
        "measure": "Measure a suite's coverage, every criterion in one pass.",
        "fit": "Summarise the training data in a profile, so that later runs need not read it.",
        "layers": "List what is measured in a model, what is skipped, and why.",
        "combine": "Merge shards, or runs on different suites, into one run.",
        "witness": "Name two inputs that meet an MC/DC obligation. Needs no model.",
    },
    "Measure robustness": {
        "attack": "Attack a classifier, and give its robust accuracy and the attack metrics.",
        "robustness": "Estimate each input's distance to another class (CLEVER), and bound the Lipschitz constant.",
        "defence": "Compare a defended model with the original, on clean inputs and, with -a, under attack.",
    },
    "Compare criteria": {
        "audit": "Find out which criterion, if any, follows your model's failures.",
        "study": "Run a paper's experiment, on the reference networks or on your own.",
        "correlate": "Correlate the columns of a table, with corrected p-values and intervals.",
    },
}
COMMANDS = {name: summary for commands in COMMANDS_BY_JOB.values() for name, summary in commands.items()}
_EPILOG = "An output named - is standard output. A failed gate exits with 3, wrong usage with 2 and an error with 1."


class _CommandsByJobGroup(TyperGroup):
    """This group's help lists the commands under the jobs that they do."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(name) for name in COMMANDS)
        for job, commands in COMMANDS_BY_JOB.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])


def build_program(words: Sequence[str]) -> typer.Typer:
    """Build as much of the program as these words need. Declaring every flag would double the time to start."""
    is_overview = list(words) in ([], ["--help"], ["--version"])
    app = typer.Typer(
        cls=_CommandsByJobGroup,
        callback=_global_flags,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # The tables of rich cut long flags short, with a character that ASCII lacks.
    )
    if is_overview:
        for name, summary in COMMANDS.items():
            app.command(name, short_help=summary)(lambda: None)
        return app

    from nncov.cli.flags import GroupedHelpCommand, build_command

    names = [words[0]] if words[0] in COMMANDS else list(COMMANDS)
    for name in names:
        app.command(name, cls=GroupedHelpCommand, help=COMMANDS[name], epilog=_EPILOG)(build_command(name))
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if arguments is None:
        arguments = sys.argv[1:]
    words = [word for word in arguments if word != "--debug"]
    try:
        with warnings.catch_warnings():
            # Pillow remarks on odd metadata and on large photos. Filters are global, so the library sets none.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            build_program(words)(words, prog_name="nncov")
    except SystemExit as exit:
        if exit.code is None:
            return 0
        return exit.code if isinstance(exit.code, int) else 1
    except Exception as error:
        if "--debug" in arguments:
            raise
        from nncov.cli.terminal import print_problem

        unexpected = f"Unexpected {type(error).__name__}: {describe_error(error)}. Run again with --debug to see where."
        print_problem("Error", str(error) if isinstance(error, NncovError) else unexpected, "red")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nncov {__version__}")
        raise typer.Exit


def _global_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of an error. Works after any command.")
    ] = False,
) -> None:
    """Find where a neural network fails and what its test set lacks. Start with `nncov demo` or `nncov check`."""
