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
    quiet: flags.Quiet = False,
) -> None:
    """Merge shards, or runs on different suites, into one run."""
    from nncov.cli.output import Output
    from nncov.storage import check_replaceable

    output = Output(json, quiet, [out, html, markdown, junit], [runs, plugins])
    if out:
        check_replaceable(out, "run")
    with output.working(plugins):
        run = nncov.combine(*runs)
    if out:
        run.save(out)
    output.documents(nncov.report(run, fail_under=fail_under), html=html, markdown=markdown, junit=junit)
