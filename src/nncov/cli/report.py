from pathlib import Path
from typing import Annotated

import typer

import nncov
from nncov.cli import flags


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run file.", show_default=False)],
    fail_under: flags.FailUnder = None,
    html: flags.HtmlFile = None,
    markdown: flags.MarkdownFile = None,
    junit: flags.JunitFile = None,
    json: flags.JsonFile = None,
    samples: flags.Samples = None,
    quiet: flags.Quiet = False,
) -> None:
    """Show a stored run, write its reports and check gates. Needs no model."""
    from nncov.cli.output import Output

    output = Output(json, quiet, [html, markdown, junit], [run])
    result = nncov.report(run, fail_under=fail_under, samples=samples is not False)
    output.documents(result, html=html, markdown=markdown, junit=junit)
