from pathlib import Path
from typing import Annotated, Any

import typer

import nncov
from nncov.cli import flags
from nncov.errors import NncovError, UsageError, counted

STUDY = "Study"


@flags.with_options(*flags.OF_LAYERS, "weights", "task", "samples", "batch_size")
def command(
    options: dict[str, Any],
    name: Annotated[str, typer.Argument(metavar="NAME", help="depth", show_default=False)],
    out: Annotated[Path, flags.flag("The study's folder. What it holds is not computed again.", flags.OUTPUT, "DIR")],
    preset: Annotated[str, flags.flag("cpu (default), or smoke, which needs no data.", STUDY, "NAME")] = "cpu",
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
    resume: Annotated[bool, flags.flag("A study always goes on where it stopped.", flags.RUNNING)] = False,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Run a paper's experiment, on the reference networks or on your own."""
    from nncov.cli.output import Output
    from nncov.studies.driver import own_plan

    output = Output(json, quiet, [html], [plan, models, model_weights, train, test, options, out / "study.json"])
    device, seed = options.pop("device", None), options.pop("seed", None)
    own: Any = plan if seed is None else {"seed": seed}
    if plan and (models or model_weights or train or test or options or seed is not None):
        raise UsageError("With --plan, the models, the data and the seed belong in that file. Drop their flags.")
    if models or model_weights or train or test or options:
        own = own_plan(models or [], model_weights or [], {"train": train, "test": test, **options}, seed)
    with output.working() as progress:
        result = nncov.study(name, out, preset=preset, data=data, plan=own, device=device, progress=progress)
    if html:
        output.text(html, result._page())
    output.result(result.to_dict(), result._outline(), result.warnings)
    if result.failures:
        task, error = next(iter(result.failures.items()))
        raise NncovError(
            f"{counted(len(result.failures), 'task')} failed, and will be tried again next time. {task}: {error}"
        )
    output.say("")
    output.say(f"For the plots, open {out / 'report.html'}")
