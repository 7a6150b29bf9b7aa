from pathlib import Path
from typing import Annotated, Any

import typer

import nncov
from nncov.cli import flags


def _argument(name: str, text: str) -> Any:
    return typer.Argument(metavar=name, help=text, show_default=False)


def command(
    run: Annotated[Path, _argument("RUN", "A run file.")],
    criterion: Annotated[str, _argument("CRITERION", "ss, sv, vs or vv, as it was measured.")],
    layer: Annotated[str, _argument("LAYER", "The condition layer.")],
    condition: Annotated[int, _argument("I", "A neuron of it.")],
    decision: Annotated[int, _argument("J", "A neuron of the next layer.")],
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Name two inputs that meet an MC/DC obligation. Needs no model."""
    from nncov.cli.output import Output

    output, found = Output(json, quiet, reads=[run]), nncov.witness(run, criterion, layer, condition, decision)
    summary = "No pair of inputs meets it."
    if found:
        summary = (
            f"Input {found[0]} and its original." if found[0] == found[1] else f"Inputs {found[0]} and {found[1]}."
        )
    output.result({"format": 1, "witness": found, "warnings": []}, summary)
