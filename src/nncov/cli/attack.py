from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags


@flags.with_options(*flags.OF_REFERENCE, *flags.OF_LAYERS)
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    attacks: flags.Attacks = None,
    eps: flags.Budgets = None,
    round: flags.Round = True,
    out: Annotated[Path | None, flags.flag("A new folder for the examples and a report.", flags.OUTPUT, "DIR")] = None,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Attack a classifier, and give its robust accuracy and the attack metrics."""
    from nncov.cli.output import Output
    from nncov.config.specs import parse_numbers
    from nncov.reports.attacks import assessment_page, assessment_summary

    output = Output(json, quiet, [html], [model, test, options, attacks], folder=out)
    budgets = None if eps is None else parse_numbers("eps", eps)
    with output.working() as progress:
        result = nncov.attack(
            model, test, attacks=attacks or None, eps=budgets, round=round, out=out, progress=progress, **options
        )
    if html:
        output.text(html, assessment_page(result))
    output.result(result.to_dict(), assessment_summary(result), result.warnings)
