"""Scores suite after suite with criteria that are fitted once, as the studies of Yuan et al. need."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.base import Criterion
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning
from nncov.runs.reference_fit import build_profile, fit_criteria
from nncov.selection.geometric_diversity import GeometricDiversity
from nncov.studies.common.model_setup import count_failures, load_criteria
from nncov.studies.common.perturbations import placeholder_suite
from nncov.studies.common.plan_schema import Count, StudyParameters

# The paper starts these criteria from the state that the training set leaves, and compares their increase.
WARM_STARTED_CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "nlc")
BATCH_SIZE = 256


class CriteriaParameters(StudyParameters):
    """Holds the parameters that the diversity, faults and fuzzing studies share."""

    repeats: Count
    criteria: list[str]
    extra_criteria: list[str]

    def criterion_specs(self) -> list[str]:
        """Return each criterion's spec once. They are checked here, so that a wrong one does not wait for training."""
        specs = list(dict.fromkeys([*self.criteria, *self.extra_criteria]))
        load_criteria(specs)
        return specs


@dataclass(frozen=True)
class SuiteScore:
    """This is what one pass over a suite has shown."""

    inputs: int
    failures: int
    diversity: GeometricDiversity
    rows: list[dict[str, Any]]
    """The `criterion`, its `start` and its `value`. From the start "reference", the value is the increase."""


class SuiteScorer:
    """Scores each suite in one pass, from an empty state and, where the paper does so, from the reference's state.

    Make it and use it while the extractor is running.
    """

    def __init__(self, extractor: ActivationExtractor, reference: Suite, specs: Sequence[str]) -> None:
        self._extractor = extractor
        self._cold = {criterion.label: criterion for criterion in load_criteria(specs)}
        self._warm = {
            label: _make_warm_copy(criterion)
            for label, criterion in self._cold.items()
            if criterion.name in WARM_STARTED_CRITERIA and not criterion.needs_prior
        }
        criteria = [*self._cold.values(), *self._warm.values()]
        reasons = fit_criteria(extractor, build_profile(extractor, reference, criteria), criteria, strict=False)
        self._unfitted = {label: reasons[index] for index, label in enumerate(self._cold) if index in reasons}
        self._undefined_reasons = dict(self._unfitted)
        self._undefined_on_suite: set[str] = set()
        self._warm_up(reference)
        self._initial_states = [
            (criterion, copy.deepcopy(criterion.state()))
            for index, criterion in enumerate(criteria)
            if index not in reasons
        ]
        self._reference_values = {label: criterion.value() or 0.0 for label, criterion in self._warm.items()}
        self._extractor_warnings = extractor.warnings()

    def score(self, batches: Iterable[Batch]) -> SuiteScore:
        """Run the batches of one suite through the model, and return every criterion's value for it."""
        for criterion, state in self._initial_states:
            criterion.load_state(state)
        self._undefined_on_suite = set(self._unfitted)
        # A warm criterion that can be merged takes the cold one's state afterwards, which saves its updates.
        updated = [*self._cold.items()]
        updated += [(label, criterion) for label, criterion in self._warm.items() if not criterion.order_free]
        diversity = GeometricDiversity()
        inputs = 0
        failures = 0
        for block in iter_blocks(self._extractor, placeholder_suite(), "Suite", iter(batches)):
            inputs += len(block)
            failures += count_failures(self._extractor.task, block)
            diversity.add(block.activations)
            for label, criterion in updated:
                self._try_call(label, criterion.update, block.activations)
        rows = []
        for label, criterion in self._cold.items():
            rows.append({"criterion": label, "start": "empty", "value": self._try_call(label, criterion.value)})
            if label in self._warm:
                rows.append({"criterion": label, "start": "reference", "value": self._increase_over_reference(label)})
        return SuiteScore(inputs, failures, diversity, rows)

    def warnings(self) -> list[ResultWarning]:
        """Return the warnings about the model and the data, and why any criterion had no value."""
        undefined = [undefined_criterion_warning(label, reason) for label, reason in self._undefined_reasons.items()]
        return [*self._extractor_warnings, *undefined]

    def _warm_up(self, reference: Suite) -> None:
        mergeable = [criterion for criterion in self._warm.values() if criterion.order_free]
        if not mergeable:
            return
        for block in iter_blocks(self._extractor, reference, "Reference"):
            for criterion in mergeable:
                criterion.update(block.activations)

    def _increase_over_reference(self, label: str) -> float | None:
        warm = self._warm[label]
        if warm.order_free:
            self._try_call(label, warm.merge, self._cold[label])
        value = self._try_call(label, warm.value)
        return None if value is None else value - self._reference_values[label]

    def _try_call(self, label: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a criterion's method, or return None. A criterion that passes a limit must not stop the others."""
        if label in self._undefined_on_suite:
            return None
        try:
            return method(*arguments)
        except NncovError as error:
            self._undefined_on_suite.add(label)
            self._undefined_reasons[label] = str(error)
            return None


def undefined_criterion_warning(label: str, reason: str) -> ResultWarning:
    """Say why a criterion has no value."""
    return ResultWarning("criterion-undefined", f"{label} is undefined: {reason.removesuffix('.')}.")


def _make_warm_copy(criterion: Criterion) -> Criterion:
    if criterion.order_free:
        return criterion.fresh()
    # The greedy NLC cannot be merged, and has its own way to start from the reference.
    return type(criterion)(**{**criterion.params, "prior": True})
