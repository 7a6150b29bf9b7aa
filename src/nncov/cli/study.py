from pathlib import Path
from typing import Annotated, Any

import typer

import nncov
from nncov.cli import flags
from nncov.errors import NncovError, UsageError, format_count

STUDY = "Study"
_NAMES = "depth, diversity, faults, fuzzing or correlation."
_PRESET = "cpu (default); smoke, which needs no data; or for correlation, paper."
_CRITERION = "One more criterion: NAME[:k=v,...] or file.py:Class. Repeatable."
_METRIC = "One more robustness metric for correlation: file.py:function. Repeatable."


@flags.with_options(*flags.OF_LAYERS, "weights", "task", "samples", "batch_size")
def command(
    options: dict[str, Any],
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAMES, show_default=False)],
    out: Annotated[Path, flags.flag("The study's folder. What it holds is not computed again.", flags.OUTPUT, "DIR")],
    preset: Annotated[str, flags.flag(_PRESET, STUDY, "NAME")] = "cpu",
    data: Annotated[Path | None, flags.flag("The folder of the public data, for a preset.", STUDY, "DIR")] = None,
    plan: Annotated[Path | None, flags.flag("Your own data, models and parameters, in TOML.", STUDY, "FILE")] = None,
    models: Annotated[
        list[str] | None,
        flags.flag("Your own models, in place of the preset's. Repeatable.", flags.MODEL, "SPEC", "--model"),
    ] = None,
    model_weights: Annotated[
        list[Path] | None, flags.flag("One for each --model, in order.", flags.MODEL, "FILE", "--weights")
    ] = None,
    train: flags.Train = None,
    test: Annotated[
        list[str] | None, flags.flag("The suite for your own models. Repeatable.", flags.DATA, "DATA")
    ] = None,
    extra_criteria: Annotated[list[str] | None, flags.flag(_CRITERION, STUDY, "SPEC", "--criterion", "-c")] = None,
    metrics: Annotated[list[str] | None, flags.flag(_METRIC, STUDY, "SPEC", "--metric")] = None,
    only: Annotated[
        list[str] | None, flags.flag("Only models of this name, family or data. Repeatable.", STUDY, "GLOB")
    ] = None,
    method: flags.Method = "kendall",
    redraw: Annotated[bool, flags.flag("Run nothing: make the analyses and figures from results.csv.", STUDY)] = False,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    resume: Annotated[bool, flags.flag("A study always goes on where it stopped.", flags.RUNNING)] = False,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Run a paper's experiment, on the reference networks or on your own."""
    from nncov.cli.output import Output
    from nncov.studies.plan import own_plan

    output = Output(
        json,
        quiet,
        [html],
        [plan, models, model_weights, train, test, options, out / "study.json", out / "results.csv"],
    )
    device, seed = options.pop("device", None), options.pop("seed", None)
    own = {"seed": seed, "extra_criteria": extra_criteria or None, "metrics": metrics or None}
    own = {key: value for key, value in own.items() if value is not None}
    if plan and (models or model_weights or train or test or options or own):
        raise UsageError(
            "With --plan, models, data, criteria, metrics and the seed belong in that file. Drop the flags."
        )
    if models or model_weights or train or test or options:
        own |= own_plan(models or [], model_weights or [], {"train": train, "test": test, **options})
    with output.working() as progress:
        result = nncov.study(
            name,
            out,
            preset=preset,
            data=data,
            plan=plan or own,
            only=only,
            redraw=redraw,
            method=method,
            device=device,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    if html:
        output.text(html, result._page())
    output.result(result.to_dict(), result._outline(), result.warnings)
    if result.failures:
        task, error = next(iter(result.failures.items()))
        raise NncovError(
            f"{format_count(len(result.failures), 'task')} failed, and will be tried again next time. {task}: {error}"
        )
    output.say("")
    output.say(f"For the plots, open {out / 'report.html'}")
