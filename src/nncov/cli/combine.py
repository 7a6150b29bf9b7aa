from pathlib import Path
from typing import Annotated

import typer

import nncov
from nncov.cli import flags


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run files.", show_default=False)],
    plugins: flags.Plugins = None,
    out: flags.RunFile = None,
    fail_under: flags.FailUnder = None,
    html: flags.HtmlFile = None,
    markdown: flags.MarkdownFile = None,
    junit: flags.JunitFile = None,
    json: flags.JsonFile = None,
    samples: flags.Samples = None,
    quiet: flags.Quiet = False,
) -> None:
    """Merge shards, or runs on different suites, into one run."""
    from nncov.cli.output import Output

    output = Output(json, quiet, [out, html, markdown, junit], [runs, plugins])
    with output.working(plugins):
        run = nncov.combine(*runs, out=out, samples=samples is not False)
    output.documents(nncov.report(run, fail_under=fail_under), html=html, markdown=markdown, junit=junit)
