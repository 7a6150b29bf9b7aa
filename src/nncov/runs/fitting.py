"""Makes a profile from reference data, and fits criteria on a profile."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import xxhash

from nncov.criteria.base import Criterion
from nncov.criteria.reference import Reference, ReferenceBuilder
from nncov.criteria.registry import DEFAULTS, DEFAULTS_WITHOUT_REFERENCE, CriterionLike, create, create_all
from nncov.criteria.sampling import Reservoir, priorities
from nncov.data.suite import Suite
from nncov.errors import CannotFit, NncovError, UsageError, counted, listed
from nncov.files import PathLike
from nncov.models.loading import ModelLike
from nncov.runs.album import Album
from nncov.runs.instrument import Instrument
from nncov.runs.options import Options
from nncov.runs.profile import Profile
from nncov.runs.samples import REFERENCE_SAMPLES
from nncov.storage import check_replaceable

if TYPE_CHECKING:
    from typing_extensions import Unpack

CriteriaLike = CriterionLike | Iterable[CriterionLike]

# Up to so many covariance entries, a profile holds NLC's prior even if nobody has asked for it yet.
CHEAP_PRIOR = 2**21


def fit(model: ModelLike, train: Any, *, criteria: CriteriaLike | None = None, **options: "Unpack[Options]") -> Profile:
    """Summarise the reference data once, for any number of later calls of `measure(..., profile=...)`.

    `criteria` matters only for those that start from the reference's own state, as `nlc:prior=true` does.
    """
    wanted = [] if criteria is None else create_all(criteria)
    instrument = Instrument(model, options)
    suite = instrument.open(train, "train")
    with instrument.running():
        return build_profile(instrument, suite, wanted)


def choose_criteria(criteria: CriteriaLike | None, has_reference: bool) -> list[Criterion]:
    if criteria is None:
        return create_all(DEFAULTS if has_reference else DEFAULTS_WITHOUT_REFERENCE)
    chosen = create_all(criteria)
    if not has_reference and (needy := [criterion.label for criterion in chosen if criterion.needs_reference]):
        raise NncovError(f"Reference data is needed for {listed(needy, 12)}. Give it with --train, or a --profile.")
    return chosen


@contextmanager
def reference_for(
    instrument: Instrument, train: Any, profile: Profile | PathLike | None, criteria: Sequence[Criterion]
) -> Iterator[Callable[[], Profile | None]]:
    """Checks what was given at once, and gives a function to call while the instrument is running.

    A new profile is saved only once all has gone well.
    """
    if train is None:
        adopted = None if profile is None else adopt_profile(instrument, profile)
        yield lambda: adopted
        return
    if isinstance(profile, Profile):
        raise UsageError("Both train and a fitted profile were given. Keep one.")
    suite = instrument.open(train, "train")
    if profile is not None:
        check_replaceable(profile, "profile")
    fit = cache(lambda: build_profile(instrument, suite, criteria))
    yield fit
    if profile is not None:
        fit().save(profile)


def build_profile(instrument: Instrument, suite: Suite, criteria: Sequence[Criterion]) -> Profile:
    builder, album, shown = ReferenceBuilder(instrument.seed), Album(), Reservoir(REFERENCE_SAMPLES)
    priors = {prior.label: prior for c in criteria if c.needs_prior for prior in [c.new_prior()]}
    digest, seen, left_out = xxhash.xxh3_128(), 0, []
    for block in instrument.blocks(suite, "Reference"):
        activations = block.activations
        if not seen and sum(width**2 for width in activations.widths.values()) <= CHEAP_PRIOR:
            priors.setdefault("nlc", create("nlc"))
        seen += len(block)
        digest.update(block.hashes.astype("<u8").tobytes())
        builder.add(activations, block.indices)
        for prior in priors.values():
            prior.update(activations)
        finite = activations.finite.cpu()
        left_out += [block.names[row] or f"#{block.indices[row]}" for row in (~finite).nonzero()[:, 0].tolist()]
        # The same priorities choose the anchors of region coverage, so every picture is of an anchor.
        shown.add(priorities(block.indices[finite], instrument.seed), block.indices[finite])
        album.keep(shown.columns()[0].tolist(), block)
    if not builder.count:
        problem = "gives NaN or infinity for every input" if seen else "is empty"
        raise NncovError(f"The reference data ({listed(suite.names)}) {problem}. Check it, and the model.")
    warnings = instrument.warnings()
    if left_out:
        warnings.append(f"{counted(len(left_out), 'reference input')} gave NaN or infinity: {listed(left_out, 10)}.")
    capture = instrument.capture
    identity = {
        "fingerprint": digest.hexdigest(),
        "inputs": seen,
        "sources": suite.names,
        "seed": instrument.seed,
    }
    return Profile(
        replace(instrument.origin(), reference=identity),
        tuple(warnings),
        builder.finish(str(capture.trace), instrument.tolerance),
        {label: prior.state() for label, prior in priors.items()},
        dict(capture.plan.kinds),
        capture.trace,
        album.samples(),
        instrument.class_names,
    )


def adopt_profile(instrument: Instrument, source: Profile | PathLike) -> Profile:
    """Check that the profile is of this model, and make the instrument measure as it did."""
    profile = source if isinstance(source, Profile) else Profile.load(source)
    if differences := profile.origin.differences(instrument.origin(), reference=False):
        name = "The profile" if source is profile else str(source)
        raise NncovError(
            f"{name} and this run differ in {'; '.join(differences)}. Use the same, or fit it again with --train."
        )
    capture = instrument.capture
    capture.trace, capture.head.task = profile._trace, profile.origin.settings["task"]
    capture.widths |= profile._reference.widths
    instrument.class_names = instrument.class_names or dict(profile._class_names)
    return profile


def fit_criteria(
    instrument: Instrument, profile: Profile, criteria: Sequence[Criterion], strict: bool
) -> dict[int, str]:
    """Returns, by position, why criteria could not be fitted. With `strict` that is an error."""
    reference = Reference.from_tree(profile._reference.to_tree(), instrument.device)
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
