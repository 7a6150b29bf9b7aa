from typing import Any

import nncov
from nncov.cli import flags


@flags.with_options("train_labels", "train_limit", "samples")
def command(
    options: dict[str, Any],
    model: flags.Model,
    test: flags.Test,
    json: flags.JsonFile = None,
    quiet: flags.Quiet = False,
) -> None:
    """List what is measured in a model, what is skipped, and why."""
    from nncov.cli.output import Output
    from nncov.reports.summaries import layer_summary

    output = Output(json, quiet, reads=[model, test, options])
    with output.working():
        found = nncov.layers(model, test, **options)
    output.result(found.to_dict(), layer_summary(found), found.warnings)
