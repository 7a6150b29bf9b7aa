"""All criteria, fitted once, scoring one suite after another in a single pass each."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.base import Criterion
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError
from nncov.runs.reference_fit import build_profile, fit_criteria
from nncov.selection.geometric_diversity import GeometricDiversity
from nncov.studies.plan import Plan
from nncov.studies.steps import criteria_of
from nncov.studies.variation import made_up

# The paper starts these from the state that the training set leaves, and compares their increase.
FROM_REFERENCE = ("nc", "kmnc", "nbc", "snac", "tknc", "nlc")


def specs_of(plan: Plan) -> list[str]:
    specs = list(dict.fromkeys([*plan.parameters["criteria"], *plan.parameters["extra_criteria"]]))
    criteria_of(specs)  # A wrong name should not wait for the training.
    return specs


class Panel:
    """Make and use it while the extractor is running."""

    def __init__(self, extractor: ActivationExtractor, reference: Suite, specs: Sequence[str]) -> None:
        self._extractor = extractor
        self._empty = list({criterion.label: criterion for criterion in criteria_of(specs)}.values())
        self._primed = {c.label: _twin(c) for c in self._empty if c.name in FROM_REFERENCE and not c.needs_prior}
        everyone = [*self._empty, *self._primed.values()]
        reasons = fit_criteria(extractor, build_profile(extractor, reference, everyone), everyone, strict=False)
        self._unfitted = {self._empty[at].label: reason for at, reason in reasons.items() if at < len(self._empty)}
        self._problems = dict(self._unfitted)
        merging = [twin for twin in self._primed.values() if twin.order_free]
        for block in iter_blocks(extractor, reference, "Reference") if merging else ():
            for twin in merging:
                twin.update(block.activations)
        self._starts = [(c, copy.deepcopy(c.state())) for at, c in enumerate(everyone) if at not in reasons]
        self._before = {label: twin.value() or 0.0 for label, twin in self._primed.items()}
        self.warnings = extractor.warnings()

    def problems(self) -> list[str]:
        return [f"{label} is undefined: {reason}" for label, reason in self._problems.items()]

    def rows(self, batches: Iterable[Batch], **about: Any) -> Iterator[dict[str, Any]]:
        """One for each criterion and start. From the reference, the value is the increase."""
        for criterion, state in self._starts:
            criterion.load_state(state)
        spread, inputs, wrong, failed = GeometricDiversity(), 0, 0, set(self._unfitted)

        def attempt(label: str, action: Callable[..., Any], *arguments: Any) -> Any:
            """A criterion that passes one of its limits should not cost the others their values."""
            try:
                return None if label in failed else action(*arguments)
            except NncovError as error:
                failed.add(label)
                self._problems[label] = str(error)
                return None

        updated = [(c.label, c) for c in self._empty] + [p for p in self._primed.items() if not p[1].order_free]
        for block in iter_blocks(self._extractor, made_up(), "Suite", iter(batches)):
            inputs += len(block)
            wrong += int(((block.labels >= 0) & (block.labels != block.activations.predicted.cpu())).sum())
            spread.add(block.activations)
            for label, criterion in updated:
                attempt(label, criterion.update, block.activations)
        facts = {"inputs": inputs, **about}
        facts |= {"diversity": spread.value()} if "sources" in about else {"wrong": wrong}
        for criterion in self._empty:
            label, twin = criterion.label, self._primed.get(criterion.label)
            yield {**facts, "criterion": label, "start": "empty", "value": attempt(label, criterion.value)}
            if twin is not None:
                if twin.order_free:
                    attempt(label, twin.merge, criterion)
                after = attempt(label, twin.value)
                increase = None if after is None else after - self._before[label]
                yield {**facts, "criterion": label, "start": "reference", "value": increase}


def _twin(criterion: Criterion) -> Criterion:
    """The greedy NLC cannot be merged, and has its own way to start from the reference."""
    return criterion.fresh() if criterion.order_free else type(criterion)(**{**criterion.params, "prior": True})
