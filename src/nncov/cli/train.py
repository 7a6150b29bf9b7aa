from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags

LEARNING = "Training"
_RATE = "The peak of the schedule: 0.005 by default, or 0.0003 from given weights."
_ATTACK = "Train on this attack's examples, such as pgd:eps=8/255,steps=7."


@flags.with_options(*flags.OF_LAYERS, "samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    train: Annotated[list[str], flags.flag("Labelled data to learn from. Repeatable.", flags.DATA, "DATA")],
    out: Annotated[Path, flags.flag("The weights to write, as safetensors.", flags.OUTPUT, "FILE")],
    test: Annotated[list[str] | None, flags.flag("Data to give the accuracy on.", flags.DATA, "DATA")] = None,
    extra: Annotated[
        list[str] | None, flags.flag("More data, such as a findings folder. Repeatable.", flags.DATA, "DATA")
    ] = None,
    epochs: Annotated[int, flags.flag("5 by default.", LEARNING, "N")] = 5,
    learning_rate: Annotated[float | None, flags.flag(_RATE, LEARNING, "X")] = None,
    augment: Annotated[list[str] | None, flags.flag("shift or flip. Repeatable.", LEARNING, "HOW")] = None,
    adversarial: Annotated[str | None, flags.flag(_ATTACK, LEARNING, "ATTACK")] = None,
    resume: flags.Resume = False,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Train a classifier, from the zoo or your own, and write its weights."""
    from nncov.cli.output import Output
    from nncov.errors import format_count
    from nncov.reports.text import percent

    output = Output(json, quiet, [out], [model, train, test, extra, options])
    with output.working() as progress:
        result = nncov.train(
            model,
            train,
            test=test or None,
            extra=extra or None,
            epochs=epochs,
            learning_rate=learning_rate,
            augment=augment,
            adversarial=adversarial,
            out=out,
            resume=resume,
            progress=progress,
            **options,
        )
    work = f"Trained {result.model.name} on {format_count(result.inputs, 'input')} for {format_count(result.epochs, 'epoch')}"
    score = (
        "" if result.accuracy is None else f": accuracy {percent(result.accuracy, 2)} on the {result.accuracy_on} data"
    )
    summary = f"{work}{score}. Wrote {out}"
    output.result(result.to_dict(), summary, result.warnings)
