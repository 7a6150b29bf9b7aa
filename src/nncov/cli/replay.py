from pathlib import Path
from typing import Annotated, Any

import typer

import nncov
from nncov.cli import flags


@flags.with_options(*flags.OF_DATA, *flags.OF_LAYERS)
def command(
    options: dict[str, Any],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What fuzz or attack wrote.", show_default=False)],
    model: flags.Model,
    against: flags.Against = None,
    against_weights: flags.AgainstWeights = None,
    oracles: flags.Oracles = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Run stored findings through a model. Exits with 3 if any still fails."""
    from nncov.cli.output import GATE_FAILED, Output
    from nncov.reports.campaigns import replay_summary

    output = Output(json, quiet, reads=[model, options, against, against_weights, oracles], folder=folder)
    with output.working() as progress:
        replay = nncov.replay(
            folder,
            model,
            against=against,
            against_weights=against_weights,
            oracles=oracles or None,
            progress=progress,
            **options,
        )
    output.result(replay.to_dict(), replay_summary(replay), replay.warnings)
    if not replay.passed:
        raise typer.Exit(GATE_FAILED)
