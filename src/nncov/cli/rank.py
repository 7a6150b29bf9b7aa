from typing import Annotated, Any

import nncov
from nncov.cli import flags
from nncov.errors import UsageError

_BY = "gini (default), margin, entropy, dsa (or surprise), lsa, mdsa, coverage or random."


@flags.with_options()
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    by: Annotated[str, flags.flag(_BY, None, "METHOD")] = "gini",
    train: flags.Train = None,
    profile: flags.ProfileFile = None,
    criteria: flags.Criteria = None,
    plugins: flags.Plugins = None,
    out: Annotated[
        str | None, flags.flag("Write the order as CSV; - is standard output.", flags.OUTPUT, "FILE")
    ] = None,
    top: Annotated[int | None, flags.flag("Only the first N rows of the CSV.", flags.OUTPUT, "N")] = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Order inputs for labelling, those likeliest to fail first."""
    from nncov.cli.output import Output
    from nncov.io.spreadsheet import as_csv
    from nncov.reports.summaries import ranking_summary

    if top is not None and top < 1:
        raise UsageError(f"--top must be at least 1, not {top}.")
    output = Output(json, quiet, [out], [model, test, train, profile, options, plugins])
    with output.working(plugins) as progress:
        ranking = nncov.rank(
            model,
            test,
            by=by,
            train=train or None,
            profile=profile,
            criteria=criteria or None,
            progress=progress,
            **options,
        )
    if out:
        output.text(out, as_csv(ranking.rows()[:top]))
    output.result(ranking.to_dict(), ranking_summary(ranking), ranking.warnings)
