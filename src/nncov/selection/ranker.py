"""Runs a suite through a model in order to rank its inputs."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from tempfile import SpooledTemporaryFile

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import RankOptions
from nncov.criteria.base import Criterion
from nncov.criteria.registry import create_criteria, create_criterion
from nncov.data.image_ops import encode_thumbnails
from nncov.data.properties import InputProperties
from nncov.data.table_source import TableSource
from nncov.errors import NncovError, UsageError, command, option
from nncov.io.files import PathLike
from nncov.runs.extraction import require_inputs
from nncov.runs.measurement import run_suite
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import choose_criteria, follow_reference
from nncov.selection.cover import GreedyCover, share_criteria
from nncov.selection.geometric_diversity import GeometricDiversity
from nncov.selection.priority import SURPRISES, UNCERTAINTIES, build_ranking, fit_method, parse_method
from nncov.selection.results import Ranking, count_shown_inputs

_THUMBNAIL_BYTES_IN_MEMORY = 2**25


def rank_suite(options: RankOptions) -> Ranking:
    """Measure what the chosen method needs, and order the inputs by it."""
    method = parse_method(options.by)
    criteria = _criteria_for(method, options)
    needs_reference = method == "gaps" or any(criterion.needs_reference for criterion in criteria)
    extractor = ActivationExtractor(options.model, options, options.html is not None, diagnose=method == "gaps")
    if not options.keep_copies:
        extractor.describes_inputs = True
    suite = extractor.reader.open(options.test)
    suite.check_order()
    if not needs_reference:
        follow_reference(extractor, options.train, options.profile)
    if method == "gaps" and options.train is None:
        _require_labelled_inputs(options.profile)
    cover = GreedyCover(share_criteria(criteria))
    diversity = GeometricDiversity()
    properties: list[InputProperties] = []

    def on_block(block: ActivationBlock) -> None:
        if method in UNCERTAINTIES and block.activations.outputs is None:
            scores = [name for name in UNCERTAINTIES if block.judgement and name in block.judgement.outcomes.scores]
            if fit_method(method, options, scores) not in scores:
                choices = ", ".join([*scores, "lsa", "mdsa"])
                raise NncovError(
                    f"{option('by', method)} needs a classifier. For this model, use {choices} or coverage."
                )
        diversity.add(block.activations)
        if method == "coverage":
            cover.add(block)
        if block.properties is not None:
            properties.append(block.properties)
        thumbnails.add(block)

    with closing(_ThumbnailSpool()) as thumbnails:
        run = run_suite(
            extractor,
            suite,
            criteria,
            train=options.train if needs_reference else None,
            profile=options.profile if needs_reference else None,
            on_block=on_block,
        )
        require_inputs(run.inputs)
        method = fit_method(method, options, run.table.scores)
        from_table = any(isinstance(source, TableSource) for source in suite.sources)
        joined = InputProperties.join(properties) if properties else None
        ranking = build_ranking(run, method, options, from_table, cover.greedy(), joined)
        shown = thumbnails.read(ranking.order[: count_shown_inputs(options.top)])
    return replace(ranking, diversity=diversity.value(), _thumbnails=shown)


class _ThumbnailSpool:
    """Keeps every input's thumbnail until the order is known. Beyond a size, they go to a temporary file."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_THUMBNAIL_BYTES_IN_MEMORY)  # noqa: SIM115  # `close` closes it.
        self._spans: dict[int, tuple[int, int]] = {}

    def add(self, block: ActivationBlock) -> None:
        """Store the thumbnails of a block, if it has any."""
        for index, jpeg in zip(block.indices.tolist(), encode_thumbnails(block.thumbnails), strict=True):
            if jpeg is not None:
                self._spans[index] = (self._file.tell(), len(jpeg))
                self._file.write(jpeg)

    def read(self, indices: Iterable[int]) -> dict[int, bytes]:
        """Return the JPEG files of those of the inputs that have one. Call this after the last `add`."""
        jpegs = {}
        for index in indices:
            if index in self._spans:
                start, size = self._spans[index]
                self._file.seek(start)
                jpegs[index] = self._file.read(size)
        return jpegs

    def close(self) -> None:
        self._file.close()


def _require_labelled_inputs(profile: Profile | PathLike | None) -> None:
    """Raise an error unless a profile holds the features of its inputs, against which gaps are found."""
    remedy = f"Give the data that has labels already as {option('train')}, and the inputs to rank as {option('test')}."
    if profile is None:
        raise NncovError(f"Gaps are found against labelled data. {remedy}")
    loaded = profile if isinstance(profile, Profile) else Profile.load(profile)
    if loaded._input_set is None:
        raise NncovError(f"Only a profile that {command('check')} wrote holds what finding gaps needs. {remedy}")


def _criteria_for(method: str, options: RankOptions) -> list[Criterion]:
    """Return the criteria that a method gets its scores from."""
    if method == "coverage":
        default = ["kmnc"] if options.has_reference else ["nc", "tknc"]
        criteria = create_criteria(default if options.criteria is None else options.criteria)
        return choose_criteria(share_criteria(criteria), options.has_reference)
    if options.criteria is not None:
        raise UsageError(f"Criteria matter only to the coverage order. Add {option('by', 'coverage')}.")
    if method not in SURPRISES:
        return []
    if not options.has_reference:
        raise NncovError(
            f"Reference data is needed to rank by {method}. "
            f"Give it with {option('train')}, or give a fitted one with {option('profile')}."
        )
    return [create_criterion(SURPRISES[method])]
