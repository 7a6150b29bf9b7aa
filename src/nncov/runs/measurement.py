"""Measures a suite: the path of a batch from the data to the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import CheckOptions, MeasureOptions
from nncov.criteria.base import Criterion
from nncov.data.formats.findings_folder import findings_folder, originals_of
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, option
from nncov.io.files import PathLike
from nncov.results import merge_assumptions
from nncov.runs.input_set_builder import InputSetBuilder
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import choose_criteria, guard_limits, reference_for
from nncov.runs.resume import MeasureCheckpoint
from nncov.runs.run import Run
from nncov.runs.run_builder import RunBuilder


def run_suite(
    extractor: ActivationExtractor,
    suite: Suite,
    criteria: Sequence[Criterion],
    *,
    train: Any = None,
    profile: Profile | PathLike | None = None,
    strict: bool = True,
    originals: Suite | None = None,
    checkpoint: MeasureCheckpoint | None = None,
    on_fitted: Callable[[Sequence[Criterion]], None] | None = None,
    on_block: Callable[[ActivationBlock], None] | None = None,
) -> Run:
    """Fit the criteria, pass the suite through the model once, and return the run.

    Args:
        extractor: Runs the model and captures its layers.
        suite: The opened test data.
        criteria: The criteria to fit and update.
        train: The reference data.
        profile: The fitted reference. A path is written if there is `train`, and read otherwise.
        strict: Whether a criterion that cannot be fitted is an error. Otherwise its value is undefined.
        originals: What the suite's inputs were derived from, for MC/DC with given pairs.
        checkpoint: Saves the work at intervals, and skips what an interrupted call has done.
        on_fitted: Is called once, with the criteria that could be fitted.
        on_block: Is called with every block of activations.
    """
    checkpoint = checkpoint or MeasureCheckpoint()
    guard_limits(extractor, criteria, strict, known_length(suite))
    with reference_for(extractor, train, profile, criteria, checkpoint) as fit_reference, extractor.running():
        stored_profile = fit_reference() if train is None else None
        checkpoint.identify(
            extractor,
            _checkpoint_settings(criteria, suite, has_train=train is not None),
            stored_profile.origin.reference if stored_profile else None,
        )

        # The dataset yields batches. The first is tried at once, so that wrong data fails before the long fit.
        batches = extractor.batches(suite)
        builder = RunBuilder(extractor, criteria, fit_reference(), strict)
        if on_fitted is not None:
            on_fitted(builder.defined)

        # The extractor preprocesses each batch and runs the model under capture. Batches are gathered into blocks.
        for block in checkpoint.blocks(extractor, suite, "Suite", builder, batches):
            # The task turns the outputs into predictions, and every criterion is updated with the activations.
            builder.add(block)
            if on_block is not None:
                on_block(block)

        if originals is not None:
            for block in checkpoint.blocks(extractor, originals, "Originals", builder):
                builder.add_originals(block)
            _require_one_original_each(builder.without_originals)
        return builder.finish(suite.names, suite.shard)


def measure_suite(options: MeasureOptions, extractor: ActivationExtractor | None = None) -> Run:
    """Measure a suite in this process, and save the run if the options name a file for it.

    With the options of `check`, the run also holds what diagnosis needs.
    """
    criteria = choose_criteria(options.criteria, options.has_reference)
    checkpoint = MeasureCheckpoint(options.out, options.resume)
    extractor = extractor or create_extractor(options)
    originals = _open_originals(extractor, options, criteria)
    run = run_suite(
        extractor,
        extractor.reader.open(options.test, shard=options.shard),
        criteria,
        train=options.train,
        profile=options.profile,
        strict=options.criteria is not None,
        originals=originals,
        checkpoint=checkpoint,
    )
    if isinstance(options, CheckOptions) and options.new is not None:
        run = _add_new_data(run, extractor, options, checkpoint)
    if options.out is not None:
        run.save(options.out)
        checkpoint.remove()
    return run


def create_extractor(options: MeasureOptions) -> ActivationExtractor:
    """Load the model, and prepare to capture what `measure` or `check` needs."""
    return ActivationExtractor(options.model, options, thumbnails=True, diagnose=isinstance(options, CheckOptions))


def known_length(suite: Suite) -> int | None:
    """Return the number of inputs in a suite, or None if that shows only when it has been read."""
    if all(source.length is not None for source in suite.sources):
        return suite.estimate
    return None


def _add_new_data(
    run: Run, extractor: ActivationExtractor, options: CheckOptions, checkpoint: MeasureCheckpoint
) -> Run:
    """Pass the new data through the model. If the model cannot take it, the run gets a warning instead."""
    data = run._diagnosis_data
    assert data is not None
    with extractor.running():
        try:
            new, first_batch = extractor.reader.open_new(options.new, options.shard).peek(options.batch_size)
            if first_batch:
                extractor.runner.prepare(first_batch.take(slice(2)) if first_batch.inputs is None else first_batch)
                extractor.extract_batch(first_batch.take(slice(extractor.runner.model.fixed_batch or 2)))
            elif options.shard is None:
                raise NncovError(f"It has no inputs. Give some with {option('new')}.")
        except NncovError as error:
            message = f"The new data was left out, because it cannot be used as the test set is. {error}"
            return replace(run, _warnings=(*run._warnings, ResultWarning("new-data-unusable", message)))
        builder = InputSetBuilder(extractor, data.test.layout if run.inputs else None)
        for block in checkpoint.blocks(extractor, new, "New data", builder):
            builder.add(block)
    input_set = builder.finish()
    warnings = [*run._warnings, *extractor.warnings()]
    non_finite = int((~input_set.table.finite).sum())
    if non_finite:
        message = f"{format_count(non_finite, 'new input')} gave NaN or infinity, and could not be compared."
        warnings.append(ResultWarning("non-finite-new-data", message))
    return replace(
        run,
        assumptions=merge_assumptions(run.assumptions, extractor.assumptions()),
        _warnings=tuple(dict.fromkeys(warnings)),
        _diagnosis_data=replace(data, new=input_set),
    )


def _checkpoint_settings(criteria: Sequence[Criterion], suite: Suite, has_train: bool) -> dict[str, Any]:
    """Return what a resumed call must have in common with the interrupted one. The keys are stored."""
    return {
        "criterion": [criterion.label for criterion in criteria],
        "shard": None if suite.shard is None else "{}/{}".format(*suite.shard),
        "train": has_train,
    }


def _open_originals(
    extractor: ActivationExtractor, options: MeasureOptions, criteria: Sequence[Criterion]
) -> Suite | None:
    """Open the originals if a criterion needs them. A findings folder brings its own."""
    paired = [criterion for criterion in criteria if criterion.needs_originals]
    originals = options.originals
    if not paired:
        if originals is not None:
            raise UsageError(
                f"Originals are for MC/DC on given pairs. Ask for that, as in {option('criteria', 'ss:pairs=given')}."
            )
        return None
    if originals is None:
        folder = findings_folder(options.test)
        if folder is None:
            raise UsageError(
                f"{paired[0].label} needs the original of each input. Give them with {option('originals')}, "
                f"or give a findings folder as {option('test')}."
            )
        originals = originals_of(folder)
    return extractor.reader.open_other(originals, options.limit, options.shard)


def _require_one_original_each(missing: int) -> None:
    if missing:
        comparison = "fewer" if missing > 0 else "more"
        raise NncovError(f"There are {abs(missing):,} {comparison} originals than inputs. Give one for each, in order.")
