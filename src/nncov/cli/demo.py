from pathlib import Path
from typing import Annotated

import nncov
from nncov.cli import flags


def command(
    out: Annotated[Path, flags.flag("The folder to fill. nncov-demo by default.", flags.OUTPUT, "DIR")] = Path(
        "nncov-demo"
    ),
    seed: flags.Seed = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Train a small network on handwritten digits, measure it and fuzz it. Needs no download."""
    from nncov.cli.output import Output
    from nncov.config.options import ModelOptions
    from nncov.reports.summaries import run_summary

    ModelOptions.parse({"seed": seed or 0})
    output = Output(json, quiet, [out / "run.nncov"])
    with output.working() as progress:
        run = nncov.demo(out, seed=seed or 0, progress=progress)
    output.result(nncov.report(run).to_dict(), run_summary(run), run.warnings)
    output.say("")
    output.say(f"The suite was given no sevens on purpose. To see the gap, open {out / 'report.html'}")
    found = nncov.Campaign.load(out / "findings").distinct_failures
    output.say(f"A short fuzzing campaign found {found} distinct failures: {out / 'findings' / 'report.html'}")
