"""Runs the unchanged seeds before fuzzing, to set aside those that fail and to measure the coverage of the rest."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Predictions
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.judging import report_task_errors
from nncov.criteria.base import Criterion
from nncov.criteria.reference import ReferenceBuilder
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.data.tensors import leaves, tensors_in
from nncov.errors import CannotFit, NncovError, ResultWarning, command, format_count, option
from nncov.findings.models import low_accuracy_advice
from nncov.findings.oracles import Oracle, OracleInput, apply_oracles, check_oracles
from nncov.findings.rows import Rows, count_bytes, is_matrix, join_rows, take_rows
from nncov.findings.targets import make_targets, predicted_targets, target_to_stored
from nncov.fuzzing.chains import Mutant
from nncov.fuzzing.corpus import nearest_targets
from nncov.fuzzing.executor import Executor
from nncov.fuzzing.guide import Guide
from nncov.fuzzing.mutation_config import MutationConfig
from nncov.fuzzing.search import Search
from nncov.fuzzing.seeds import Seeds
from nncov.runs.profile import Profile
from nncov.runs.reference_fit import fit_criteria
from nncov.tasks.other import Other

# The outputs and targets of all seeds are held in memory.
MAX_OUTPUT_BYTES = 2**30
_MIN_MAP_SIDE = 4
_FAILURE_PHRASES = {"label": "misclassified", "finite": "given NaN or infinity"}


class DryRun:
    """Runs the seeds when it is created, and holds the starting point that the search and its control share.

    Args:
        extractor: The model under test, which has to be running.
        oracles: The oracles that define a failure.
        guide: The guide of the search.
        mutation: How seeds may be changed.
        suite: The data that the seeds were read from.
        all_seeds: The seeds, including any that fail unchanged.
        profile: The reference that the guide's criterion is fitted on. Without one, it is fitted on the seeds.
    """

    def __init__(
        self,
        extractor: ActivationExtractor,
        oracles: Sequence[Oracle],
        guide: Guide,
        mutation: MutationConfig,
        suite: Suite,
        all_seeds: Seeds,
        profile: Profile | None,
    ) -> None:
        self._extractor = extractor
        self._oracles = oracles
        self._guide = guide
        self._profile = profile
        self._seed_reference = None
        if profile is None and guide.criterion.needs_reference:
            self._seed_reference = ReferenceBuilder(extractor.options.seed)

        # This makes a wrong mutator or bound fail before any long work.
        mutation.for_task(extractor.task).create_engine(all_seeds, all_seeds)
        expected, outputs, passed = self._check_seeds(all_seeds, suite)
        rows = passed.nonzero()[:, 0].tolist()
        seeds = all_seeds.take(rows)
        engine = mutation.for_task(extractor.task).create_engine(all_seeds, seeds)
        self.executor = Executor(extractor, oracles, engine, take_rows(expected, rows), take_rows(outputs, rows))
        self._criterion_state, self._seed_targets, self.seed_margins = self._measure_seeds()

        self.seeds_set_aside = len(all_seeds) - len(seeds)
        self.evaluations = len(all_seeds) + len(seeds)
        self.warnings = [] if profile is None else list(map(ResultWarning.of, profile.warnings))
        self.profile_assumptions = () if profile is None else profile.assumptions
        if len(seeds) < len(all_seeds) / 2:
            message = f"Only {len(seeds):,} of the {format_count(len(all_seeds), 'seed')} pass unchanged."
            self.warnings.append(ResultWarning("few-seeds-pass", f"{message} {_advice(extractor)}"))
        if self._compares_unmoved_maps():
            message = (
                "The model's outputs look like maps of the image, and stay where they are when the image is moved, so "
                f"most findings will be false. Give {option('task', 'segmentation')} or a task that has `move_label`, "
                f"or leave out the geometric mutators with {option('mutators')}."
            )
            self.warnings.append(ResultWarning("outputs-not-moved", message))

    def create_search(self, control: bool) -> Search:
        """Create the guided search, or its control, starting from the coverage of the seeds."""
        guide = self._guide.as_control() if control else self._guide
        criterion = self._fit_new_criterion()
        criterion.load_state(copy.deepcopy(self._criterion_state))
        corpus = guide.create_corpus(self._seed_targets, self.seed_margins)
        return Search(self.executor, guide, corpus, criterion, self._extractor.options.seed)

    def _compares_unmoved_maps(self) -> bool:
        """Return whether a geometric step would fail even a perfect model, because its output has positions."""
        executor = self.executor
        task = executor.task
        oracles = {oracle.name for oracle in self._oracles}
        if not any(mutator.geometric for mutator in executor.engine.mutators) or not any(executor.engine.image_size(0)):
            return False
        if isinstance(task, Other) and "tolerance" in oracles:
            shapes = [tensor.shape[1:] for tensor in tensors_in(task.unflatten(executor.seed_outputs[:1]))]
        elif task.has_outcomes and "label" in oracles and not task.moves_labels:
            shapes = [leaf.shape for leaf in leaves(executor.expected[0]) if hasattr(leaf, "shape")]
        else:
            return False
        return any(len(shape) >= 2 and min(shape[-2:]) >= _MIN_MAP_SIDE for shape in shapes)

    def _check_seeds(self, seeds: Seeds, suite: Suite) -> tuple[Rows, Rows, Tensor]:
        """Return, for each seed, what the task expects, the model's output, and whether the seed passes."""
        extractor = self._extractor
        expected_parts = []
        output_parts = []
        passed_parts = []
        failure_counts: dict[str, int] = {}
        done = 0
        held_bytes = 0
        reads_originals = any(oracle.reads_originals for oracle in self._oracles)
        for chunk in seeds.chunks():
            predictions = extractor.predict(chunk)
            outputs = predictions.outputs
            check_oracles(self._oracles, extractor, outputs)
            expected = self._expect(chunk, outputs, suite)
            kept_outputs = outputs if is_matrix(outputs) or reads_originals else [None] * len(chunk)
            done += len(chunk)
            held_bytes += count_bytes([kept_outputs, expected])
            if held_bytes / done * len(seeds) > MAX_OUTPUT_BYTES:
                raise NncovError(
                    f"The outputs for {len(seeds):,} seeds would take over 1 GiB. Use fewer, with {option('limit')}."
                )
            passed = torch.ones(len(chunk), dtype=torch.bool)
            for name, failed in self._judge_seeds(chunk, outputs, expected).items():
                passed &= ~failed
                failure_counts[name] = failure_counts.get(name, 0) + int(failed.sum())
            expected_parts.append(expected)
            output_parts.append(kept_outputs)
            passed_parts.append(passed)
            self._add_to_seed_reference(chunk, predictions)
            extractor.report_progress("Seeds", done, len(seeds))
        if not any(part.any() for part in passed_parts):
            raise _no_seed_error(failure_counts, len(seeds), extractor)
        return join_rows(expected_parts), join_rows(output_parts), torch.cat(passed_parts)

    @property
    def _uses_labels(self) -> bool:
        return any(oracle.name == "label" for oracle in self._oracles)

    def _expect(self, seeds: Batch, outputs: Rows, suite: Suite) -> Rows:
        """Return each seed's class or target. Without the oracle `label`, a target serves only to draw findings."""
        task = self._extractor.task
        if not task.has_outcomes:
            return self._extractor.expected(seeds, outputs, suite)
        if self._uses_labels:
            with report_task_errors(task):
                targets = make_targets(task, task.read_labels(seeds), outputs)
        else:
            targets = predicted_targets(task, outputs)
        target_to_stored(targets)  # This makes a target that cannot be stored fail before the search.
        return targets

    def _judge_seeds(self, seeds: Batch, outputs: Rows, expected: Rows) -> dict[str, Tensor]:
        """Return which seeds fail, by the name of the oracle."""
        task = self._extractor.task
        if task.has_outcomes:
            failed = {"label": torch.tensor([self._uses_labels and target is None for target in expected])}
        else:  # A misclassified seed is set aside even if `label` is not among the oracles.
            failed = {"label": task.failed(task.predict(outputs), expected)}
        verdicts = apply_oracles(self._oracles, OracleInput(task, seeds, outputs, expected, outputs))
        for oracle, verdict in zip(self._oracles, verdicts, strict=True):
            has_no_target = failed["label"] & task.has_outcomes & (oracle.name == "label")
            failed[oracle.name] = verdict.failed | has_no_target
        return failed

    def _add_to_seed_reference(self, seeds: Batch, predictions: Predictions) -> None:
        if self._seed_reference is None:
            return
        indices = seeds.indices.split([len(part) for part in predictions.activations])
        for part, part_indices in zip(predictions.activations, indices, strict=True):
            self._seed_reference.add(part, part_indices)

    def _measure_seeds(self) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        """Return the criterion's state after the passing seeds, their nearest targets, and their margins to those."""
        seeds = self.executor.seeds
        criterion = self._fit_new_criterion()
        target_parts = []
        margin_parts = []
        start = 0
        for chunk in seeds.chunks():
            stop = start + len(chunk)
            execution = self.executor.run(seeds.values[start:stop], [Mutant(seed) for seed in range(start, stop)])
            for part in execution.predictions.activations:
                criterion.update(part)
            targets, margins = nearest_targets(execution.margins)
            target_parts.append(targets)
            margin_parts.append(margins)
            self._extractor.report_progress("Coverage", stop, len(seeds))
            start = stop
        return criterion.state(), np.concatenate(target_parts), np.concatenate(margin_parts)

    def _fit_new_criterion(self) -> Criterion:
        """Return an empty copy of the guide's criterion, fitted on the profile or else on the seeds."""
        extractor = self._extractor
        criterion = self._guide.criterion.fresh()
        if self._profile is not None:
            fit_criteria(extractor, self._profile, [criterion], strict=True)
        elif self._seed_reference is not None:
            try:
                criterion.fit(self._seed_reference.finish(str(extractor.trace), extractor.tolerance))
            except CannotFit as error:
                raise CannotFit(
                    f"Cannot fit {criterion.label} on the seeds: {error}. Give reference data with {option('train')}."
                ) from None
        return criterion


def _advice(extractor: ActivationExtractor) -> str:
    if not extractor.task.has_outcomes:
        return low_accuracy_advice()
    return f"Look at the predictions in the report of {command('measure')}, or leave the labels out."


def _no_seed_error(failure_counts: dict[str, int], seed_count: int, extractor: ActivationExtractor) -> NncovError:
    """Return the error for seeds that all fail. It names the commonest cause, and on a tie one other than `label`."""
    oracle = max(failure_counts, key=lambda name: (failure_counts[name], name != "label"))
    counts = f"{failure_counts[oracle]:,} of {seed_count:,}"
    phrase = _FAILURE_PHRASES.get(oracle, f"failed by the oracle {oracle}")
    cause = f"{counts} are {phrase} as they are"
    if oracle == "label" and extractor.task.has_outcomes:
        cause = f"on {counts}, the model gets nothing right that mutants could keep"
    return NncovError(f"There is no seed to fuzz: {cause}. {_advice(extractor)}")
