from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags


@flags.with_options(*flags.OF_REFERENCE, *flags.OF_LAYERS, "samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    defended: Annotated[str | None, flags.flag("The defended model; --model by default.", flags.MODEL, "SPEC")] = None,
    defended_weights: Annotated[Path | None, flags.flag("Its weights.", flags.MODEL, "FILE")] = None,
    attacks: flags.Attacks = None,
    eps: flags.Budgets = None,
    round: flags.Round = True,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Compare a defended model with the original, on clean inputs and, with -a, under attack."""
    from nncov.cli.output import Output
    from nncov.config.specs import parse_numbers
    from nncov.reports.attacks import defence_summary
    from nncov.reports.pages import outline_page

    output = Output(json, quiet, [html], [model, test, options, defended, defended_weights, attacks])
    with output.working() as progress:
        result = nncov.defence(
            model,
            test,
            defended=defended,
            defended_weights=defended_weights,
            attacks=attacks or None,
            eps=None if eps is None else parse_numbers("eps", eps),
            round=round,
            progress=progress,
            **options,
        )
    if html:
        output.text(html, outline_page("defence", defence_summary(result)))
    output.result(result.to_dict(), defence_summary(result), result.warnings)
