"""What all attacks together have done to each input: the worst case, its curve, and the findings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.base import ROUNDING_LEAD
from nncov.adversarial.norms import NORMS, lengths
from nncov.adversarial.originals import Originals
from nncov.adversarial.scoring import Examples
from nncov.data.input_range import InputRange
from nncov.findings.folder import MAX_BYTES, FindingInputs

CURVE_POINTS = 100


class AttackStats:
    def __init__(self, samples: bool) -> None:
        self.inputs = self.correct = self.broken = self.undecided = self.left_out = 0
        self.sure = 0
        """Unbroken inputs whose probability float32 rounds to 1."""
        self._findings: list[dict[str, Any]] = []
        self._samples, self._bytes = samples, 0
        self._x: list[np.ndarray] = []
        self._originals: list[np.ndarray] = []
        self._original_sources: list[np.ndarray] = []
        self._closest: dict[str, list[np.ndarray]] = {name: [] for name in NORMS}

    def add(
        self,
        chunk: Originals,
        scale: InputRange,
        right: Tensor,
        clean: Tensor,
        blind: Tensor,
        made: list[Examples | None],
    ) -> None:
        """`right` are the rows that the model gets right; the `clean` logits and the rest count within them."""
        batch, labels = chunk.batch, clean.argmax(1)
        closest = {name: torch.full((len(right),), torch.inf) for name in NORMS}
        kept = torch.zeros(len(right), dtype=torch.bool)
        for number, examples in enumerate(made):
            if examples is None:
                continue
            distances = {name: lengths(examples.change, order).float() for name, order in NORMS.items()}
            for name, values in distances.items():
                closest[name].scatter_reduce_(0, examples.rows, values, "amin")
            self._bytes += examples.stored.nbytes
            if self._bytes > MAX_BYTES:
                self.left_out += len(examples.rows)
                continue
            kept[examples.rows] = True
            self._x += [examples.stored.numpy()] * self._samples
            confidence, predicted = examples.logits.softmax(1).max(1)
            columns = {
                "source": batch.indices[right[examples.rows]],
                "expected": labels[examples.rows],
                "predicted": predicted.masked_fill(confidence.isnan(), -1),
                "confidence": confidence,
                **{f"l{name}": values for name, values in distances.items()},
            }
            for row in zip(*(column.tolist() for column in columns.values()), strict=True):
                self._findings.append({"oracle": "label", "attack": number, **dict(zip(columns, row, strict=True))})
        broken = closest["2"].isfinite()
        for name, values in closest.items():
            self._closest[name].append(values[broken].numpy())
        rows = batch.inputs[right[kept]]
        self._originals += [(rows if rows.dtype == scale.dtype else scale.to_units(rows).to(scale.dtype)).numpy()]
        self._originals = self._originals if self._samples else self._originals[:1]
        self._original_sources.append(batch.indices[right[kept]].numpy())
        self.inputs += len(batch)
        self.correct += len(right)
        self.sure += int(((clean.topk(2).values.diff()[:, 0] < -ROUNDING_LEAD) & ~broken).sum())
        self.broken += int(broken.sum())
        self.undecided += int((blind & ~broken).sum())

    def curve(self, norm: str, budgets: list[float]) -> dict[str, list[float]]:
        """The share of inputs that no example of any attack breaks within each budget."""
        closest = np.sort(np.concatenate(self._closest[norm]))
        if not budgets and len(closest):
            budgets = np.linspace(0, closest[-1], CURVE_POINTS).tolist()
        budgets = sorted({0.0, *budgets})
        broken = np.searchsorted(closest, np.array(budgets) * (1 + 1e-4), side="right")
        return {"budgets": budgets, "accuracy": ((self.correct - self.undecided - broken) / self.inputs).tolist()}

    def findings(self) -> tuple[tuple[dict[str, Any], ...], FindingInputs | None]:
        """By source, then by attack."""
        order = sorted(range(len(self._findings)), key=lambda row: self._findings[row]["source"])
        findings = tuple(self._findings[row] for row in order)
        if not self._samples:
            return findings, None
        y, predicted, source = (
            np.array([f[key] for f in findings], np.int64) for key in ("expected", "predicted", "source")
        )
        originals = np.concatenate(self._originals)
        x = np.concatenate([originals[:0], *self._x])[order]
        return findings, FindingInputs(x, y, predicted, source, originals, np.concatenate(self._original_sources))
