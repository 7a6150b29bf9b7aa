"""The version of each stored format, and the migrations that bring old files up to it.

To change a format, raise its number in `FORMATS`, change its schema in `schemas.py`, add a function to `_MIGRATIONS`,
and write new fixtures beside the old ones. A migration describes files that already exist, so it spells out their
keys and rules, and calls no code that may change.
"""

from collections.abc import Callable, Mapping
from typing import Any

from nncov.errors import NncovError

Tree = dict[str, Any]
"""A stored file holds nested dicts and lists, whose leaves are JSON values and NumPy arrays."""

FORMATS = {
    "run": 2,
    "profile": 2,
    "measuring": 2,  # The checkpoint of `measure`.
    "checkpoint": 1,  # The checkpoint of `fuzz`.
    "training": 1,  # The checkpoint of `train`.
    "sweeping": 1,  # The checkpoint of a sweep.
    "findings": 1,
    "sweep": 1,
    "study": 1,
}


def check_format(header: Mapping[str, Any], path: object, kind: str) -> None:
    """Raise an error if a file's header shows that a newer release wrote it."""
    if int(header["format"]) > FORMATS[kind]:
        raise NncovError(
            f"{path} was written by a newer nncov ({header.get('version')}, {kind} format {header['format']}); "
            f"this one reads up to format {FORMATS[kind]}. Upgrade nncov."
        )


def migrate(tree: Tree, kind: str, version: int) -> None:
    """Bring a tree of format `version` up to the current format, in place."""
    for old_version in range(version, FORMATS[kind]):
        _MIGRATIONS[kind, old_version](tree)


# Format 1 has only the wording of the reason for skipping a layer.
_SKIP_CODES_OF_FORMAT_1 = {
    "never ran": "never-ran",
    "its weights are used in an operation that is not a known layer": "unknown-operation",
    "TorchScript hides its layers": "torchscript",
    "its weights are measured as ": "shared-weights",
    "does not depend on the input": "constant",
    "not selected": "not-selected",
    "gave no floating-point output": "no-float-output",
    "no weights": "no-weights",
    "no weight matrix": "no-weight-matrix",
    "activation": "activation",
    "normalisation": "normalisation",
    "embedding": "embedding",
    "dropout": "dropout",
    "pooling": "pooling",
    "reshape": "reshape",
    "identity": "identity",
}

# Format 1 may have been measured with batch norms folded into convolutions. That moves the values of every later
# layer by up to 2e-5 of the layer's largest value. This allows for twice as much.
_FUSED_TOLERANCE = 4e-5
_TYPES_THAT_WERE_NEVER_FUSED = {"Linear", "RNN", "LSTM", "GRU"}


def _migrate_run_1(run: Tree) -> None:
    _add_warning_codes(run)
    for result in run["criteria"]:
        _add_warning_codes(result)
    for layer in run["skipped"]:
        codes = (code for start, code in _SKIP_CODES_OF_FORMAT_1.items() if layer["reason"].startswith(start))
        layer["code"] = next(codes, "unclassified")
    for samples in (run["samples"], run["reference_samples"]):
        samples["thumbnails"] = samples.pop("pictures")
    table = run["table"]
    _add_failed_column(table)
    run["task"] = run["origin"]["settings"]["task"]
    run["metrics"] = {}
    if run["task"] == "classification":
        labelled = int((table["label"] >= 0).sum())
        correct = labelled - int(table["failed"].sum())
        run["metrics"]["accuracy"] = correct / labelled if labelled else None


def _migrate_profile_1(profile: Tree) -> None:
    _add_warning_codes(profile)
    profile["samples"]["thumbnails"] = profile["samples"].pop("pictures")
    reference = profile["reference"]
    reference["layer_tolerances"] = {}
    if _may_be_fused(profile["origin"]["settings"], profile["types"]):
        reference["layer_tolerances"] = dict.fromkeys(reference["layers"], _FUSED_TOLERANCE)


def _migrate_measuring_1(checkpoint: Tree) -> None:
    for name, stage in checkpoint["stages"].items():
        extractor = stage["extractor"] = stage.pop("instrument")
        for key, messages in zip(("data_warnings", "input_warnings"), extractor.pop("warnings"), strict=True):
            extractor[key] = {"warnings": messages}
            _add_warning_codes(extractor[key])
        builder = stage["builder"] = stage.pop("work")
        builder["thumbnails"] = builder.pop("album")
        if name == "Reference":
            builder["thumbnail_reservoir"] = builder.pop("shown")
            builder["non_finite"] = builder.pop("left_out")
            builder["layer_tolerances"] = {}
            if _may_be_fused(checkpoint["origin"]["settings"], extractor["capture"]["kinds"]):
                builder["layer_tolerances"] = dict.fromkeys(builder["reference"]["layers"], _FUSED_TOLERANCE)
        else:
            builder["thumbnail_rows"] = builder.pop("pictured")
            _add_failed_column(builder["table"])
            _add_failed_column(builder["thumbnail_rows"])


def _add_warning_codes(tree: Tree) -> None:
    tree["warning_codes"] = ["unclassified"] * len(tree["warnings"])


def _add_failed_column(table: Tree) -> None:
    """Apply the one rule of format 1, in which only classifiers had labels."""
    table["failed"] = (table["label"] >= 0) & (table["label"] != table["predicted"])


def _may_be_fused(settings: Mapping[str, Any], layer_types: Mapping[str, str]) -> bool:
    """Return whether the model may have had a convolution, which a choice of layers can hide."""
    if settings["layers"] or settings["activations"]:
        return True
    return not set(layer_types.values()) <= _TYPES_THAT_WERE_NEVER_FUSED


# Each function turns the format of this number into the next.
_MIGRATIONS: dict[tuple[str, int], Callable[[Tree], None]] = {
    ("run", 1): _migrate_run_1,
    ("profile", 1): _migrate_profile_1,
    ("measuring", 1): _migrate_measuring_1,
}
