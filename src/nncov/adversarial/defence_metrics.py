"""Compares a defended model with the original on clean inputs, and attacks both if that is asked for."""

from dataclasses import dataclass, replace

from torch import Tensor

from nncov.adversarial.attacks import create_attacks
from nncov.adversarial.evaluation import evaluate_attacks
from nncov.adversarial.results import DefenceResult
from nncov.capture.extractor import ActivationExtractor
from nncov.config.search_options import DefenceOptions
from nncov.data.suite import Suite
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option
from nncov.findings.models import second_model
from nncov.results import merge_assumptions
from nncov.tasks.base import Task


def evaluate_defence(options: DefenceOptions) -> DefenceResult:
    """Do the work of `nncov.defence`."""
    defended_model = options.defended
    if defended_model is None:
        # Only a model that is given by name can be built a second time.
        if options.defended_weights is None or not isinstance(options.model, str):
            raise UsageError(
                f"There is no defended model. Give {option('defended')}, or only {option('defended_weights')} if it "
                f"is built from the same name as {option('model')}."
            )
        defended_model = options.model
    original = ActivationExtractor(options.model, options.model_copy(update={"samples": False}))
    attacks = []
    if options.attacks or options.eps:
        attacks = create_attacks(options.attacks, options.eps, options.bounds)
    defended = second_model(original, defended_model, options.defended_weights)

    suite = original.reader.open(options.test)
    with original.running(), defended.running():
        stats = _compare_on_clean_inputs(original, defended, suite)
    if not stats.labelled:
        raise NncovError(
            f"The defence metrics need labelled inputs, and {format_list(suite.names)} has none. "
            f"Give data with labels, or add {option('labels')}."
        )
    warnings = [*original.warnings(), *defended.warnings()]
    if stats.labelled < stats.inputs:
        unlabelled = format_count(stats.inputs - stats.labelled, "input")
        warnings.append(ResultWarning("unlabelled-inputs", f"The metrics leave out {unlabelled} without a label."))

    original_report = None
    defended_report = None
    if attacks:
        original_report = evaluate_attacks(original, original.reader.open(options.test), attacks, options.round)
        defended_report = evaluate_attacks(defended, original.reader.open(options.test), attacks, options.round)
        original_report = replace(original_report, quick_look=not options.attacks)
        defended_report = replace(defended_report, quick_look=not options.attacks)
        warnings += [*original_report.warnings, *defended_report.warnings]

    return DefenceResult(
        models=(original.runner.model.name, defended.runner.model.name),
        inputs=stats.labelled,
        correct=stats.original_correct,
        defended_correct=stats.defended_correct,
        cav=(stats.defended_correct - stats.original_correct) / stats.labelled,
        crr=(stats.defended_correct - stats.both_correct) / stats.labelled,
        csr=(stats.original_correct - stats.both_correct) / stats.labelled,
        ccv=stats.confidence_change / stats.compared if stats.compared else None,
        cos=stats.divergence / stats.compared if stats.compared else None,
        original=original_report,
        defended=defended_report,
        warnings=tuple(dict.fromkeys(warnings)),
        assumptions=merge_assumptions(original.assumptions(), defended.assumptions()),
    )


@dataclass
class _DefenceStats:
    """These are the counts and sums from which the defence metrics follow."""

    inputs: int = 0
    labelled: int = 0
    original_correct: int = 0
    defended_correct: int = 0
    both_correct: int = 0
    compared: int = 0
    """The number of inputs in the two sums below: both models get them right, with finite probabilities."""
    confidence_change: float = 0.0
    divergence: float = 0.0

    def update(self, task: Task, original_logits: Tensor, defended_logits: Tensor, labels: Tensor) -> None:
        """Add a batch that has labels, though some of its inputs may lack one."""
        labelled = labels >= 0
        original_correct = labelled & ~task.failed(task.predict(original_logits), labels)
        defended_correct = labelled & ~task.failed(task.predict(defended_logits), labels)
        both_correct = original_correct & defended_correct
        self.labelled += int(labelled.sum())
        self.original_correct += int(original_correct.sum())
        self.defended_correct += int(defended_correct.sum())
        self.both_correct += int(both_correct.sum())

        p = original_logits.double().softmax(1)
        q = defended_logits.double().softmax(1)
        compared = both_correct & (p + q).isfinite().all(1)
        self.compared += int(compared.sum())
        self.confidence_change += float((p - q)[compared].gather(1, labels[compared, None]).abs().sum())
        self.divergence += float(_jensen_shannon(p[compared], q[compared]).sum())


def _compare_on_clean_inputs(
    original: ActivationExtractor, defended: ActivationExtractor, suite: Suite
) -> _DefenceStats:
    stats = _DefenceStats()
    for batch in original.batches(suite):
        original_logits = original.predict(batch).outputs
        defended_logits = defended.predict(batch).outputs
        if original.task.classes is None or original.task.classes != defended.task.classes:
            raise NncovError(
                f"The models have {original.task.classes or 'no'} and {defended.task.classes or 'no'} classes. "
                "Give two classifiers with the same classes."
            )
        stats.inputs += len(batch)
        original.report_progress("Comparing", stats.inputs, suite.estimate)
        if batch.labels is not None and original.labels_are_usable(suite):
            stats.update(original.task, original_logits, defended_logits, batch.labels)
    original.reader.collect_warnings(suite)
    return stats


def _jensen_shannon(p: Tensor, q: Tensor) -> Tensor:
    """Return the divergence of each pair of rows, in nats."""
    mean = (p + q) / 2
    terms = (p.xlogy(p) + q.xlogy(q)) / 2 - mean.xlogy(mean)
    return terms.sum(1).clamp(min=0)  # Rounding can take the divergence of equal rows below zero.
