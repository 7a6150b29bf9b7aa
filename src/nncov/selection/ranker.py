"""Runs a suite through a model in order to rank its inputs."""

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import RankOptions
from nncov.criteria.base import Criterion
from nncov.criteria.registry import create_criteria, create_criterion
from nncov.data.table_source import TableSource
from nncov.errors import NncovError, UsageError, option
from nncov.runs.extraction import require_inputs
from nncov.runs.measurement import run_suite
from nncov.runs.reference_fit import choose_criteria, follow_reference
from nncov.selection.cover import GreedyCover, share_criteria
from nncov.selection.geometric_diversity import GeometricDiversity
from nncov.selection.priority import SURPRISES, UNCERTAINTIES, build_ranking, parse_method
from nncov.selection.results import Ranking


def rank_suite(options: RankOptions) -> Ranking:
    """Measure what the chosen method needs, and order the inputs by it."""
    method = parse_method(options.by)
    criteria = _criteria_for(method, options)
    needs_reference = any(criterion.needs_reference for criterion in criteria)
    extractor = ActivationExtractor(options.model, options)
    suite = extractor.reader.open(options.test)
    suite.check_order()
    if not needs_reference:
        follow_reference(extractor, options.train, options.profile)
    cover = GreedyCover(share_criteria(criteria))
    diversity = GeometricDiversity()

    def on_block(block: ActivationBlock) -> None:
        if method in UNCERTAINTIES and block.activations.outputs is None:
            raise NncovError(f"{option('by', method)} needs a classifier. For this model, use lsa, mdsa or coverage.")
        diversity.add(block.activations)
        if method == "coverage":
            cover.add(block)

    run = run_suite(
        extractor,
        suite,
        criteria,
        train=options.train if needs_reference else None,
        profile=options.profile if needs_reference else None,
        on_block=on_block,
    )
    require_inputs(run.inputs)
    from_table = any(isinstance(source, TableSource) for source in suite.sources)
    return build_ranking(run, method, options.seed, from_table, cover.greedy(), diversity.value())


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
