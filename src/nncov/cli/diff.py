from pathlib import Path
from typing import Annotated

import typer

import nncov
from nncov.cli import flags

_DROP = "Exit with 3 if a value falls by more than this. Without a name, any share or accuracy. Repeatable."


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline run.", show_default=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help="The new run.", show_default=False)],
    max_drop: Annotated[list[str] | None, flags.flag(_DROP, flags.OUTPUT, "[NAME=]VALUE")] = None,
    max_new_failures: Annotated[
        int | None, flags.flag("Exit with 3 if more inputs newly fail.", flags.OUTPUT, "N")
    ] = None,
    fail_under: flags.FailUnder = None,
    html: flags.HtmlFile = None,
    markdown: flags.MarkdownFile = None,
    junit: flags.JunitFile = None,
    json: flags.JsonFile = None,
    samples: flags.Samples = None,
    quiet: flags.Quiet = False,
) -> None:
    """Compare two suites on one model, or two versions of a model on one suite."""
    from nncov.cli.output import Output

    output = Output(json, quiet, [html, markdown, junit], [a, b])
    result = nncov.diff(
        a, b, fail_under=fail_under, max_drop=max_drop, max_new_failures=max_new_failures, samples=samples is not False
    )
    output.documents(result, html=html, markdown=markdown, junit=junit)
