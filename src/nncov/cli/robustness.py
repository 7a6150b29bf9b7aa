from typing import Annotated, Any

import nncov
from nncov.cli import flags

CLEVER = "CLEVER"
_RADIUS = "Of the ball. By default 40, 2 or 0.1 times the input range, for the norms 1, 2 and inf."


@flags.with_options(*flags.OF_REFERENCE, *flags.OF_LAYERS, "samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    norm: Annotated[str, flags.flag("2 by default.", CLEVER, "1|2|inf")] = "2",
    radius: Annotated[str | None, flags.flag(_RADIUS, CLEVER, "R")] = None,
    batches: Annotated[int, flags.flag("Sets of points for each input. 20 by default.", CLEVER, "N")] = 20,
    samples_per_batch: Annotated[
        int, flags.flag("Points in a set. 16 by default.", CLEVER, "N", "--samples", "--samples-per-batch")
    ] = 16,
    rivals: Annotated[int, flags.flag("The other classes to look at. The top 9 by default.", CLEVER, "N")] = 9,
    target: Annotated[int | None, flags.flag("Look at this class only.", CLEVER, "CLASS")] = None,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Estimate each input's distance to another class (CLEVER), and bound the Lipschitz constant."""
    from nncov.cli.output import Output
    from nncov.config.specs import parse_flag_number
    from nncov.reports.robustness import robustness_page, robustness_summary

    output = Output(json, quiet, [html], [model, test, options])
    with output.working() as progress:
        result = nncov.robustness(
            model,
            test,
            norm=norm,
            radius=parse_flag_number("radius", radius),
            batches=batches,
            samples_per_batch=samples_per_batch,
            rivals=rivals,
            target=target,
            progress=progress,
            **options,
        )
    if html:
        output.text(html, robustness_page(result))
    output.result(result.to_dict(), robustness_summary(result), result.warnings)
