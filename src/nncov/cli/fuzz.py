from pathlib import Path
from typing import Annotated, Any

import typer

import nncov
from nncov.cli import flags

SEARCH = "Search"
_GUIDE = "auto (default), none, margin, a criterion, or margin+CRITERION."
_MUTATOR = "Only these: NAME[:k=v,...], file.py:Class, or all. Repeatable."


@flags.with_options()
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    guide: Annotated[str | None, flags.flag(_GUIDE, SEARCH, "NAME")] = None,
    budget: Annotated[int | None, flags.flag("Mutants to judge. 20,000 unless --time is given.", SEARCH, "N")] = None,
    time: Annotated[float | None, flags.flag("Seconds to search for.", SEARCH, "S")] = None,
    control: Annotated[bool, flags.flag("Also run the unguided fuzzer at the same budget.", SEARCH)] = False,
    preset: Annotated[str, flags.flag("default, or nlc-paper for the authors' settings.", SEARCH, "NAME")] = "default",
    mutators: Annotated[list[str] | None, flags.flag(_MUTATOR, SEARCH, "NAME", "--mutator")] = None,
    validity: Annotated[str | None, flags.flag("Other bounds, such as rms=0.05,steps=2.", SEARCH, "K=V,...")] = None,
    free: Annotated[list[str] | None, flags.flag("Columns whose category may be swapped.", SEARCH, "A,B,...")] = None,
    freeze: Annotated[
        list[str] | None, flags.flag("Columns of numbers that must not change.", SEARCH, "A,B,...")
    ] = None,
    shrink: Annotated[bool, flags.flag("--no-shrink stores findings as they were found.", SEARCH)] = True,
    oracles: flags.Oracles = None,
    tolerance: Annotated[
        str | None, flags.flag("An output that moves by more than this fails.", flags.FAILURES, "X")
    ] = None,
    against: flags.Against = None,
    against_weights: flags.AgainstWeights = None,
    judge: Annotated[
        str | None, flags.flag("A second model that rates how natural the findings are.", flags.FAILURES, "SPEC")
    ] = None,
    judge_weights: Annotated[Path | None, flags.flag("Its weights.", flags.FAILURES, "FILE")] = None,
    train: flags.Train = None,
    profile: flags.ProfileFile = None,
    plugins: flags.Plugins = None,
    out: flags.FindingsFolder = Path("nncov-findings"),
    resume: flags.Resume = False,
    html: flags.HtmlFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Mutate images, texts or rows in search of failures, and store them for replay."""
    from nncov.cli.output import INTERRUPTED, Output
    from nncov.config.specs import parse_flag_number
    from nncov.findings.folder import REPORT
    from nncov.reports.campaigns import campaign_page, campaign_summary, status_line

    reads = [model, test, train, profile, options, plugins, against, against_weights, judge, judge_weights]
    output = Output(json, quiet, [html], [*reads, mutators, oracles], folder=out)
    with output.working(plugins) as progress:
        campaign = nncov.fuzz(
            model,
            test,
            guide=guide,
            budget=budget,
            time=time,
            control=control,
            preset=preset,
            mutators=mutators or None,
            validity=validity,
            free=free,
            freeze=freeze,
            oracles=oracles or None,
            tolerance=parse_flag_number("tolerance", tolerance),
            against=against,
            against_weights=against_weights,
            judge=judge,
            judge_weights=judge_weights,
            train=train or None,
            profile=profile,
            shrink=shrink,
            out=out,
            resume=resume,
            watch=lambda status: output.remark(status_line(status)),
            progress=progress,
            **options,
        )
    if html:
        output.text(html, campaign_page(campaign))
    output.result(campaign.to_dict(), campaign_summary(campaign), campaign.warnings)
    output.say("")
    output.say(f"To see the findings, open {out / REPORT}")
    if campaign.stop_reason == "interrupted":
        raise typer.Exit(INTERRUPTED)
