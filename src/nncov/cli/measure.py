from typing import Annotated, Any

import nncov
from nncov.cli import flags


@flags.with_options()
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    train: flags.Train = None,
    profile: flags.ProfileFile = None,
    criteria: flags.Criteria = None,
    plugins: flags.Plugins = None,
    shard: Annotated[str | None, flags.flag("Every N-th input, from input I (from 0).", flags.DATA, "I/N")] = None,
    originals: Annotated[
        list[str] | None, flags.flag("What each input came from, for MC/DC with pairs=given.", flags.DATA, "DATA")
    ] = None,
    out: flags.RunFile = None,
    resume: flags.Resume = False,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    fail_under: flags.FailUnder = None,
    html: flags.HtmlFile = None,
    markdown: flags.MarkdownFile = None,
    junit: flags.JunitFile = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Measure a suite's coverage, every criterion in one pass."""
    from nncov.cli.output import Output
    from nncov.runs.gates import check_fail_under
    from nncov.runs.reference_fit import choose_criteria

    written, read = ([profile], []) if train else ([], [profile])
    output = Output(
        json, quiet, [out, html, markdown, junit, *written], [model, test, train, originals, options, plugins, *read]
    )
    with output.working(plugins) as progress:
        check_fail_under(fail_under, choose_criteria(criteria or None, bool(train or profile)))
        run = nncov.measure(
            model,
            test,
            train=train or None,
            profile=profile,
            criteria=criteria or None,
            shard=shard,
            originals=originals or None,
            out=out,
            resume=resume,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
            **options,
        )
    output.documents(nncov.report(run, fail_under=fail_under), html=html, markdown=markdown, junit=junit)
