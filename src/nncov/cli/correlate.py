from pathlib import Path
from typing import Annotated

import typer

import nncov
from nncov.cli import flags

_CLUSTER = "Rows that share this column's value are resampled together."


def command(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="CSV, TSV, JSON Lines or Parquet.", show_default=False)
    ],
    by: Annotated[str | None, flags.flag("One matrix for each value of this column.", None, "COLUMN")] = None,
    method: flags.Method = "kendall",
    columns: Annotated[
        list[str] | None, flags.flag("Only these. All with numbers by default.", None, "A,B,...")
    ] = None,
    rows: Annotated[list[str] | None, flags.flag("Set only these against the rest.", None, "A,B,...")] = None,
    cluster: Annotated[str | None, flags.flag(_CLUSTER, None, "COLUMN")] = None,
    correction: Annotated[str, flags.flag("For many tests: holm (default), bh or none.", None, "NAME")] = "holm",
    resamples: Annotated[int, flags.flag("For the intervals: 1,000 by default, 0 for none.", None, "N")] = 1000,
    seed: Annotated[int, flags.flag("For the resamples. 0 by default.", None, "N")] = 0,
    out: Annotated[Path | None, flags.flag("A folder for pairs, heat maps and report.", flags.OUTPUT, "DIR")] = None,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Correlate the columns of a table, with corrected p-values and intervals."""
    from nncov.cli.output import Output

    output = Output(json, quiet, [html], [table])
    with output.working() as progress:
        result = nncov.correlate(
            table,
            by=by,
            method=method,
            columns=columns,
            rows=rows,
            cluster=cluster,
            correction=correction,
            resamples=resamples,
            seed=seed,
            out=out,
            progress=progress,
        )
    if html:
        output.text(html, result._page())
    output.result(result.to_dict(), result._outline(), result.warnings)
