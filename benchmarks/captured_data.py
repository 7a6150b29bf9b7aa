"""Inputs that passed through nncov's capture once, and from which many test sets are then put together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

import nncov
from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.diagnosis.analysis import diagnose
from nncov.diagnosis.comparison import Comparison
from nncov.diagnosis.results import Diagnosis
from nncov.runs.features import FeatureLayout, LayerShape
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.input_set_builder import InputSetBuilder


@dataclass(frozen=True, eq=False)
class CapturedData:
    """What `check` stores of some inputs, with the traces and the class probabilities that the baselines need."""

    input_set: InputSet
    traces: np.ndarray
    probabilities: np.ndarray

    def __len__(self) -> int:
        return len(self.traces)

    def take(self, rows: np.ndarray) -> "CapturedData":
        """Return these rows, numbered from 0."""
        source = self.input_set
        input_set = InputSet(
            table=replace(source.table.take(rows), index=np.arange(len(rows))),
            layout=source.layout,
            has_features=source.has_features[rows],
            features=source.features[rows],
            properties=source.properties.take(rows),
            label_probability=source.label_probability[rows],
        )
        return CapturedData(input_set, self.traces[rows], self.probabilities[rows])

    def followed_by(self, other: "CapturedData") -> "CapturedData":
        """Return these inputs and then the others."""
        return CapturedData(
            InputSet.join([self.input_set, other.input_set.renumber(len(self))]),
            np.concatenate([self.traces, other.traces]),
            np.concatenate([self.probabilities, other.probabilities]),
        )

    def with_trace_alone(self) -> "CapturedData":
        """Return the inputs as if the trace were the model's only layer."""
        layout = FeatureLayout((LayerShape("trace", self.traces.shape[1]),))
        features = layout.encode({"trace": self.traces})
        return replace(self, input_set=replace(self.input_set, layout=layout, features=features))

    def with_failures(self, failed: np.ndarray) -> "CapturedData":
        """Return the inputs with other outcomes."""
        table = replace(self.input_set.table, failed=failed)
        return replace(self, input_set=replace(self.input_set, table=table))


class Checker:
    """Does the two steps of `nncov.check` apart for one model: capture, and the diagnosis of what was captured.

    Args:
        model: The model.
        sample: A few inputs. Their run lends the model's classes to each diagnosis.
    """

    def __init__(self, model, sample) -> None:
        self.model = model
        self._run = nncov.measure(model, sample, criteria=["nc"])

    def capture(self, data) -> CapturedData:
        """Pass inputs, or a pair of inputs and labels, through the model."""
        extractor = ActivationExtractor(self.model, ModelOptions.parse({}), diagnose=True)
        builder = InputSetBuilder(extractor)
        traces = []
        logits = []
        with extractor.running():
            for block in iter_blocks(extractor, extractor.reader.open(data), "Suite"):
                builder.add(block)
                traces.append(block.activations.trace)
                logits.append(block.activations.outputs)
        input_set = builder.finish()
        assert input_set.has_features.all(), "The rows of features must be those of the inputs."
        return CapturedData(input_set, torch.cat(traces).numpy(), torch.cat(logits).softmax(1).numpy())

    def find_slices(self, test: CapturedData, seed: int) -> list[np.ndarray]:
        """Return the members of each slice that `check` reports."""
        comparison = Comparison(self._run, DiagnosisData(test.input_set, seed=seed))
        return [group.inputs for group in comparison.slices()]

    def find_gaps(self, test: CapturedData, new: CapturedData, seed: int) -> list[np.ndarray]:
        """Return the members of each gap that `check` reports."""
        comparison = Comparison(self._run, DiagnosisData(test.input_set, new=new.input_set, seed=seed))
        return [group.inputs for group in comparison.gaps("new")]

    def diagnose(self, test: CapturedData, new: CapturedData, metadata: dict[str, np.ndarray], seed: int) -> Diagnosis:
        """Return all that `check` reports."""
        data = DiagnosisData(test.input_set, new=new.input_set, seed=seed, metadata=metadata)
        return diagnose(replace(self._run, table=test.input_set.table, _diagnosis_data=data))


def best_f1(groups: Sequence[np.ndarray], is_planted: np.ndarray) -> float:
    """Return the F1 of the group that best matches the planted inputs, or 0 if there is no group."""
    scores = [2 * is_planted[members].sum() / (len(members) + is_planted.sum()) for members in groups]
    return float(max(scores, default=0))
