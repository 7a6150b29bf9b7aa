"""Fits the reference: makes or adopts a profile, and fits criteria on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import FitOptions
from nncov.criteria.base import Criterion
from nncov.criteria.names import DEFAULTS, DEFAULTS_WITHOUT_REFERENCE
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.reference import Reference
from nncov.criteria.registry import CriterionLike, create_criteria
from nncov.data.suite import Suite
from nncov.errors import CannotFit, NncovError, UsageError, format_list, option
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.profile_builder import ProfileBuilder
from nncov.runs.resume import MeasureCheckpoint

CriteriaLike = CriterionLike | Iterable[CriterionLike]


def fit_profile(options: FitOptions, diagnose: bool = False) -> Profile:
    """Load the model, and summarise the reference data as a profile. With `diagnose`, it also serves `check`."""
    criteria = [] if options.criteria is None else create_criteria(options.criteria)
    extractor = ActivationExtractor(options.model, options, thumbnails=True, diagnose=diagnose)
    suite = extractor.reader.open(options.train, "train")
    guard_limits(extractor, criteria)
    with extractor.running():
        return build_profile(extractor, suite, criteria)


def choose_criteria(criteria: CriteriaLike | None, has_reference: bool) -> list[Criterion]:
    """Create the criteria that were asked for, or else the default set, and check that they can be fitted."""
    if criteria is None:
        return create_criteria(DEFAULTS if has_reference else DEFAULTS_WITHOUT_REFERENCE)
    chosen = create_criteria(criteria)
    labels = [criterion.label for criterion in chosen if criterion.needs_reference]
    if labels and not has_reference:
        raise NncovError(
            f"Reference data is needed for {format_list(labels, 12)}. "
            f"Give it with {option('train')}, or give a fitted one with {option('profile')}."
        )
    return chosen


def guard_limits(
    extractor: ActivationExtractor, criteria: Sequence[Criterion], named: bool = True, inputs: int | None = None
) -> None:
    """Make the extractor refuse layers that are too large for the criteria, as soon as it knows their widths.

    `named` is false for the default set of criteria.
    """

    def check(widths: Mapping[str, int]) -> None:
        for criterion in criteria:
            # Where each position is a neuron, leaving out the wide layers would leave little of what was asked for.
            if named and isinstance(criterion, NeuralCoverage) and extractor.settings.reduce == "none":
                criterion.require_room_for_each(widths)
            criterion.check_size(widths, inputs)

    extractor.check_widths = check


@contextmanager
def reference_for(
    extractor: ActivationExtractor,
    train: Any,
    profile: Profile | PathLike | None,
    criteria: Sequence[Criterion],
    checkpoint: MeasureCheckpoint | None = None,
) -> Iterator[Callable[[], Profile | None]]:
    """Check `train` and `profile` at once, and yield a function that returns the profile.

    Call that function while the extractor is running. A new profile is saved only if the block ends without an error.
    """
    if extractor.check_widths is None:
        guard_limits(extractor, criteria)
    if train is None:
        adopted = None if profile is None else adopt_profile(extractor, profile)
        yield lambda: adopted
        return
    destination = profile_destination(profile)
    suite = extractor.reader.open(train, "train")
    fit_once = cache(lambda: build_profile(extractor, suite, criteria, checkpoint))
    yield fit_once
    if destination is not None:
        fit_once().save(destination)


def profile_destination(profile: Profile | PathLike | None) -> PathLike | None:
    """Check that `profile`, given together with training data, is a path that may be written, and return it."""
    if isinstance(profile, Profile):
        raise UsageError(f"Both {option('train')} and a fitted profile were given. Keep one.")
    if profile is not None:
        check_replaceable(profile, "profile")
    return profile


def build_profile(
    extractor: ActivationExtractor,
    suite: Suite,
    criteria: Sequence[Criterion],
    checkpoint: MeasureCheckpoint | None = None,
) -> Profile:
    """Pass the reference data through a running extractor, and return its profile."""
    checkpoint = checkpoint or MeasureCheckpoint()
    builder = ProfileBuilder(extractor, criteria)
    for block in checkpoint.blocks(extractor, suite, "Reference", builder):
        builder.add(block)
    return builder.finish(suite.names)


def adopt_profile(extractor: ActivationExtractor, source: Profile | PathLike) -> Profile:
    """Check that a profile is of this model, and make the extractor measure in the same way as it was fitted."""
    profile = source if isinstance(source, Profile) else Profile.load(source)
    if profile.origin.settings["task"] == "other":
        extractor.stop_generating()
    extractor.reader.follow_profile(profile._class_order, profile._columns)
    differences = profile.origin.differences(Origin.of(extractor), reference=False)
    if differences:
        name = "The profile" if source is profile else str(source)
        raise NncovError(
            f"{name} and this run differ in {'; '.join(differences)}. "
            f"Use the same, or fit it again with {option('train')}."
        )
    extractor.runner.has_legacy_profile = not profile.assumptions  # Format 1 kept no assumptions.
    extractor.trace = profile._trace
    extractor.follow_task(profile.origin.settings["task"])
    extractor.widths |= profile._reference.widths
    extractor.reader.class_names = extractor.reader.class_names or dict(profile._class_names)
    return profile


def follow_reference(extractor: ActivationExtractor, train: Any, profile: Profile | PathLike | None) -> None:
    """Take only the order of classes and columns from the reference, for work that fits nothing on it."""
    if train is not None:
        extractor.reader.open(train, "train")
    elif profile is not None:
        loaded = profile if isinstance(profile, Profile) else Profile.load(profile)
        extractor.reader.follow_profile(loaded._class_order, loaded._columns)


def fit_criteria(
    extractor: ActivationExtractor, profile: Profile, criteria: Sequence[Criterion], strict: bool
) -> dict[int, str]:
    """Fit each criterion on a profile, and return by position why some could not be. With `strict` that is an error."""
    reference = Reference.from_tree(profile._reference.to_tree(), extractor.runner.device)
    reasons = {}
    for position, criterion in enumerate(criteria):
        try:
            criterion.fit(reference)
            if criterion.needs_prior:
                state = profile._priors.get(criterion.new_prior().label)
                if state is None:
                    raise CannotFit("the profile does not hold its prior; fit it again with this criterion named")
                criterion.start_from(state)
        except CannotFit as error:
            if strict:
                raise CannotFit(f"Cannot fit {criterion.label}: {error}.") from None
            reasons[position] = str(error)
    return reasons
