from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags

_OUT = "Write the subset: an .npz file, or for image folders a new folder."


@flags.with_options("samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    train: flags.Train = None,
    profile: flags.ProfileFile = None,
    criteria: flags.Criteria = None,
    plugins: flags.Plugins = None,
    keep_failures: Annotated[bool, flags.flag("Also keep every misclassified input.")] = False,
    out: Annotated[Path | None, flags.flag(_OUT, flags.OUTPUT, "PATH")] = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Find a small part of the suite that covers all that the whole does."""
    from nncov.cli.output import Output
    from nncov.reports.summaries import subset_summary

    output = Output(json, quiet, reads=[model, test, train, profile, options, plugins, out])
    with output.working(plugins) as progress:
        subset = nncov.minimize(
            model,
            test,
            train=train or None,
            profile=profile,
            criteria=criteria or None,
            keep_failures=keep_failures,
            out=out,
            progress=progress,
            **options,
        )
    output.result(subset.to_dict(), subset_summary(subset), subset.warnings)
