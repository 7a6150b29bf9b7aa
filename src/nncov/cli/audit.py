from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags

AUDIT = "Audit"


@flags.with_options("samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: Annotated[list[str], flags.flag("Labelled data to draw suites from. Repeatable.", flags.DATA, "DATA")],
    train: flags.Train = None,
    profile: flags.ProfileFile = None,
    criteria: flags.Criteria = None,
    plugins: flags.Plugins = None,
    suites: Annotated[int, flags.flag("How many suites to draw. 200 by default.", AUDIT, "N")] = 200,
    size: Annotated[int | None, flags.flag("Inputs in each: 500, or a quarter of the data.", AUDIT, "N")] = None,
    out: Annotated[Path | None, flags.flag("A folder for the report and the tables.", flags.OUTPUT, "DIR")] = None,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Find out which criterion, if any, follows your model's failures."""
    from nncov.cli.output import Output

    written, read = ([profile], []) if train else ([], [profile])
    output = Output(json, quiet, [html, *written], [model, test, train, options, plugins, *read])
    with output.working(plugins) as progress:
        result = nncov.audit(
            model,
            test,
            train=train or None,
            profile=profile,
            criteria=criteria or None,
            suites=suites,
            size=size,
            out=out,
            progress=progress,
            **options,
        )
    if html:
        output.text(html, result._page())
    output.result(result.to_dict(), result._outline(), result.warnings)
