from pathlib import Path
from typing import Annotated

import nncov
from nncov.cli import flags


def command(
    out: Annotated[Path, flags.flag("The folder to fill. nncov-demo by default.", flags.OUTPUT, "DIR")] = Path(
        "nncov-demo"
    ),
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Train a small network on handwritten digits and measure it. Needs no download."""
    from nncov.cli.output import Output
    from nncov.reports.terminal import run_summary

    output = Output(json, quiet, [out / "run.nncov"])
    with output.working() as progress:
        run = nncov.demo(out, progress=progress)
    output.result(run.to_dict(), run_summary(run), run.warnings)
    output.say(f"\nThe weights, the data, a profile and the run are in {out}.".strip())
