"""`replay`: stored findings as a regression test."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.batch import Batch, index_range
from nncov.data.items import as_tensor
from nncov.data.records import Records
from nncov.data.source import chunks, default_chunk_size
from nncov.errors import NncovError, UsageError, format_list
from nncov.findings.folder import FindingInputs, read_folder
from nncov.findings.models import second_model
from nncov.findings.oracles import (
    BUILT_IN,
    PASSED,
    Oracle,
    OracleInput,
    OracleLike,
    apply_oracles,
    check_oracles,
    choose_oracles,
)
from nncov.io.files import PathLike
from nncov.io.storage import damaged_file_error
from nncov.models.loader import ModelLike, load_model
from nncov.results import to_json_dict
from nncov.runs.origin import Origin


@dataclass(frozen=True)
class Replay:
    findings: int
    failing: tuple[int, ...] = field(repr=False)
    """Rows of findings.npz that still fail."""
    sources: tuple[int, ...] = field(repr=False)
    """The original of each of those."""
    originals_wrong: int | None
    """How many of the findings' originals this model gets wrong unchanged; None without classes."""
    same_weights: bool
    warnings: tuple[str, ...]

    @property
    def still_failing(self) -> int:
        return len(self.failing)

    @property
    def passed(self) -> bool:
        return not self.failing

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return to_json_dict({"format": 1, "still_failing": self.still_failing, "passed": self.passed, **vars(self)})


def replay(
    folder: PathLike,
    model: ModelLike,
    *,
    against: ModelLike | None = None,
    against_weights: PathLike | None = None,
    oracles: OracleLike | Iterable[OracleLike] | None = None,
    **options: Any,
) -> Replay:
    """Run the findings of `fuzz` or `attack` through a model, and say which still fail.

    The preprocessing is the stored one, unless it is given or the model brings its own. The folder never runs
    code, so findings of `against` or of your own oracle need that to be given again.
    """
    ModelOptions.parse(options)
    manifest, inputs = read_folder(folder)
    if inputs is None:
        raise NncovError(f"{folder} was made with --no-samples, so it holds no inputs. Make it again without.")
    try:
        settings, kinds = manifest["settings"], [finding["oracle"] for finding in manifest["findings"]]
        extractor = _subject(model, settings, options)
        tolerance, classes, weights = settings.get("tolerance"), manifest["classes"], settings["weights"]
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged_file_error(folder, "findings folder", error) from error
    second = None if against is None else second_model(extractor, against, against_weights)
    if "against" in kinds and second is None:
        raise UsageError(f"{folder} holds disagreements with a second model. Give that model with --against.")
    own = [oracles] if isinstance(oracles, str) or callable(oracles) else list(oracles or ())
    judges = choose_oracles(["finite", *own, *(kind for kind in BUILT_IN if kind in kinds)], second, tolerance)
    if missing := set(kinds) - {judge.name for judge in judges}:
        raise UsageError(
            f"{folder} holds findings of {format_list(sorted(missing))}. Give each with --oracle file.py:name."
        )
    with ExitStack() as stack:
        for each in filter(None, (extractor, second)):
            stack.enter_context(each.running())
        failing, wrong = _judged(extractor, judges, inputs, np.array(kinds), settings, classes)
    return Replay(
        len(kinds),
        tuple(failing),
        tuple(inputs.source[failing].tolist()),
        None if classes is None else wrong,
        Origin.of(extractor).weights == weights,
        tuple(extractor.warnings()),
    )


def _subject(model: ModelLike, settings: Mapping[str, Any], options: Mapping[str, Any]) -> ActivationExtractor:
    loaded = load_model(model, weights=options.get("weights"))
    stored: dict[str, Any] = {key: settings[key] for key in ("task", "bounds", "channels")}
    if loaded.mean is None and loaded.std is None:
        stored |= {key: settings[key] for key in ("mean", "std")}
    if loaded.image_size is None and settings["image_size"]:
        stored["image_size"] = settings["image_size"]
    given = {**stored, **{key: value for key, value in options.items() if value is not None}, "weights": None}
    return ActivationExtractor(loaded, ModelOptions.parse(given))


def _batch(x: np.ndarray, settings: Mapping[str, Any]) -> Batch:
    indices = index_range(range(len(x)))
    if form := settings.get("records"):
        return Batch.of_records(Records.from_schema(form).with_json_rows(x), indices)
    return Batch(as_tensor(x), indices, made_for_model=settings["made_for_model"])


def _judged(
    extractor: ActivationExtractor,
    judges: list[Oracle],
    inputs: FindingInputs,
    kinds: np.ndarray,
    settings: Mapping[str, Any],
    classes: int | None,
) -> tuple[list[int], int]:
    """The rows that fail their own oracle or are not finite, and the number of originals that are wrong."""
    failing: list[int] = []
    wrong: set[int] = set()
    for rows in chunks(range(len(kinds)), default_chunk_size(inputs.x[:1].nbytes)):
        at = slice(rows.start, rows.stop)
        batch = _batch(inputs.x[at], settings)
        outputs = extractor.predict(batch).outputs
        check_oracles(judges, extractor)
        if classes != extractor.task.classes:
            raise NncovError(
                f"The findings are of a model with {classes} classes, and this has {extractor.task.classes}."
            )
        unique, back = np.unique(inputs.source[at], return_index=True, return_inverse=True)[1:]
        originals = _batch(inputs.originals(unique + rows.start), settings)
        before = extractor.predict(originals).outputs[back]
        expected = torch.full((len(batch),), -1) if classes is None else as_tensor(inputs.y[at])
        wrong.update(inputs.source[at][(before.argmax(1) != expected).numpy()].tolist())
        failed = np.zeros(len(batch), bool)
        for judge, verdict in zip(
            judges, apply_oracles(judges, OracleInput(batch, outputs, expected, before)), strict=True
        ):
            failed |= (verdict.way != PASSED).numpy() & ((kinds[at] == judge.name) | (judge.name == "finite"))
        failing += (np.flatnonzero(failed) + rows.start).tolist()
        extractor.report_progress("Replaying", rows.stop, len(kinds))
    return failing, len(wrong)
