from pathlib import Path
from typing import Annotated, Any

import nncov
from nncov.cli import flags


@flags.with_options("labels", "limit")
def command(
    options: dict[str, Any],
    model: flags.Model,
    train: Annotated[list[str], flags.flag("The reference data. Repeatable.", flags.DATA, "DATA")],
    profile: Annotated[Path, flags.flag("The file to write.", flags.OUTPUT, "FILE")],
    criteria: flags.Criteria = None,
    plugins: flags.Plugins = None,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """Summarise the training data in a profile, so that later runs need not read it."""
    from nncov.cli.output import Output
    from nncov.io.storage import check_replaceable

    output = Output(json, quiet, [profile], [model, train, options, plugins])
    check_replaceable(profile, "profile")
    with output.working(plugins) as progress:
        fitted = nncov.fit(model, train, criteria=criteria or None, progress=progress, **options)
    fitted.save(profile)
    output.result(fitted.to_dict(), f"Wrote {profile}, fitted on {fitted.inputs:,} inputs.", fitted.warnings)
