"""Makes a profile from reference data, and fits criteria on a profile."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.base import Criterion
from nncov.criteria.defaults import DEFAULTS, DEFAULTS_WITHOUT_REFERENCE
from nncov.criteria.nlc import NeuralCoverage
from nncov.criteria.reference import Reference
from nncov.criteria.registry import CriterionLike, create_criteria
from nncov.data.suite import Suite
from nncov.errors import CannotFit, NncovError, UsageError, format_list
from nncov.io.files import PathLike
from nncov.io.storage import check_replaceable
from nncov.models.loader import ModelLike
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.profile_builder import ProfileBuilder
from nncov.runs.resume import MeasureCheckpoint
from nncov.tasks.registry import create_task

CriteriaLike = CriterionLike | Iterable[CriterionLike]


def fit(model: ModelLike, train: Any, *, criteria: CriteriaLike | None = None, **options: Any) -> Profile:
    """Summarise the reference data once, for any number of later calls of `measure(..., profile=...)`.

    `criteria` matters only for those that start from the reference's own state, as `nlc:prior=true` does.
    """
    wanted = [] if criteria is None else create_criteria(criteria)
    extractor = ActivationExtractor(model, ModelOptions.parse(options), thumbnails=True)
    suite = extractor.reader.open(train, "train")
    guard_limits(extractor, wanted)
    with extractor.running():
        return build_profile(extractor, suite, wanted)


def choose_criteria(criteria: CriteriaLike | None, has_reference: bool) -> list[Criterion]:
    if criteria is None:
        return create_criteria(DEFAULTS if has_reference else DEFAULTS_WITHOUT_REFERENCE)
    chosen = create_criteria(criteria)
    if not has_reference and (needy := [criterion.label for criterion in chosen if criterion.needs_reference]):
        raise NncovError(
            f"Reference data is needed for {format_list(needy, 12)}. Give it with --train, or a --profile."
        )
    return chosen


def guard_limits(
    extractor: ActivationExtractor, criteria: Sequence[Criterion], named: bool = True, inputs: int | None = None
) -> None:
    """Has what is too large refused after the trial passes. `named` is false for the default set."""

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
    """Checks what was given at once, and gives a function to call while the extractor is running.

    A new profile is saved only once all has gone well.
    """
    if extractor.check_widths is None:
        guard_limits(extractor, criteria)
    if train is None:
        adopted = None if profile is None else adopt_profile(extractor, profile)
        yield lambda: adopted
        return
    if isinstance(profile, Profile):
        raise UsageError("Both train and a fitted profile were given. Keep one.")
    suite = extractor.reader.open(train, "train")
    if profile is not None:
        check_replaceable(profile, "profile")
    fit = cache(lambda: build_profile(extractor, suite, criteria, checkpoint))
    yield fit
    if profile is not None:
        fit().save(profile)


def build_profile(
    extractor: ActivationExtractor,
    suite: Suite,
    criteria: Sequence[Criterion],
    checkpoint: MeasureCheckpoint | None = None,
) -> Profile:
    builder = ProfileBuilder(extractor, criteria)
    for block in (checkpoint or MeasureCheckpoint()).blocks(extractor, suite, "Reference", builder):
        builder.add(block)
    return builder.finish(suite.names)


def adopt_profile(extractor: ActivationExtractor, source: Profile | PathLike) -> Profile:
    """Check that the profile is of this model, and make the extractor measure as it did."""
    profile = source if isinstance(source, Profile) else Profile.load(source)
    if differences := profile.origin.differences(Origin.of(extractor), reference=False):
        name = "The profile" if source is profile else str(source)
        raise NncovError(
            f"{name} and this run differ in {'; '.join(differences)}. Use the same, or fit it again with --train."
        )
    extractor.trace = profile._trace
    extractor.task = create_task(profile.origin.settings["task"])
    extractor.widths |= profile._reference.widths
    extractor.reader.class_names = extractor.reader.class_names or dict(profile._class_names)
    return profile


def fit_criteria(
    extractor: ActivationExtractor, profile: Profile, criteria: Sequence[Criterion], strict: bool
) -> dict[int, str]:
    """Returns, by position, why criteria could not be fitted. With `strict` that is an error."""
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
