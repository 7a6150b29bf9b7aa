"""CLEVER (Weng et al.): an estimate of the distance from an input to another class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.classifier import Classifier, Loss
from nncov.adversarial.norms import Ball, lengths, per_row
from nncov.adversarial.weibull import fit_end
from nncov.data.input_range import InputRange

# The attack gets a little less than the score, so that an exact score is not refuted by rounding.
CHALLENGE = 0.99
STEPS = 20

Estimate = dict[str, Any]


@dataclass(frozen=True)
class Clever:
    ball: Ball
    batches: int
    samples: int
    rivals: int
    target: int | None
    seed: int

    def estimate(self, model: Classifier, x: Tensor, index: int, scale: InputRange) -> Estimate:
        """For one input, with a batch axis."""
        logits = model.logits(x)[0]
        own = int(logits.argmax())
        found: Estimate = {"index": index, "predicted": own, "score": None, "capped": False, "refuted": False}
        if not logits.isfinite().all() or self.target == own:
            return found | {"reason": "it is of the target class" if self.target == own else "its output is not finite"}
        ranked = [rival for rival in logits.argsort(descending=True, stable=True).tolist() if rival != own]
        rivals = ranked[: self.rivals] if self.target is None else [self.target]
        maxima = self._maxima(model, x, index, scale, own, rivals)
        fits = [fit_end(own_maxima) for own_maxima in maxima]
        if not any(fit.end > 0 for fit in fits):
            return found | {"reason": "the gradient is zero all around it"}
        margins = [float(logits[own] - logits[rival]) for rival in rivals]
        distances = [margin / fit.end if fit.end else np.inf for margin, fit in zip(margins, fits, strict=True)]
        at = int(np.argmin(distances))
        score, fit = min(self.ball.radius, distances[at]), fits[at]
        return found | {
            "score": score,
            "capped": distances[at] >= self.ball.radius,
            "rival": rivals[at],
            "margin": margins[at],
            "lipschitz": fit.end,
            "largest": float(maxima[at].max()),
            "shape": fit.shape,
            "ks_p": fit.p,
            "fallback": fit.fallback,
        }

    def _maxima(
        self, model: Classifier, x: Tensor, index: int, scale: InputRange, own: int, rivals: list[int]
    ) -> np.ndarray:
        """(rivals, batches): each set's largest dual norm of the gradient of the margin."""
        rng, total = np.random.default_rng([self.seed, index]), self.batches * self.samples
        maxima = np.zeros((self.batches, len(rivals)))
        losses = [_margin(own, rival) for rival in rivals]
        for start in range(0, total, model.batch_size):
            count = min(model.batch_size, total - start)
            points = self.ball.sample(rng, count, x.numel()).to(x).view(count, *x.shape[1:]).add_(x)
            gradients = model.gradients(points.clamp_(scale.low, scale.high), *losses)[1]
            norms = torch.stack([lengths(gradient, self.ball.dual) for gradient in gradients], dim=1)
            np.maximum.at(maxima, np.arange(start, start + count) // self.samples, norms.cpu().numpy())
        return maxima.T

    def challenged(self, model: Classifier, x: Tensor, found: list[Estimate], scale: InputRange) -> list[Estimate]:
        """The estimates of the inputs `x`, each `refuted` if an attack changes the class within less than its score."""
        scored = [at for at, each in enumerate(found) if each["score"]]
        labels = torch.tensor([found[at]["predicted"] for at in scored], dtype=torch.long, device=x.device)
        goal = AttackGoal(labels, None if self.target is None else labels * 0 + self.target, scale, labels, self.seed)
        radii = x.new_tensor([CHALLENGE * found[at]["score"] for at in scored]).clamp(min=1e-37)
        broken = {scored[at] for at in _broken(model, x[scored], goal, Ball(self.ball.norm, 1), per_row(radii, x))}
        return [each | {"refuted": at in broken} for at, each in enumerate(found)]


def _broken(model: Classifier, x: Tensor, goal: AttackGoal, unit: Ball, radii: Tensor) -> Iterator[int]:
    """The rows on which BIM succeeds, each with a radius of its own. One by one, this would cost as much as CLEVER."""
    now, scale, rows = x, goal.scale, torch.arange(len(x), device=x.device)
    for _ in range(STEPS + 1):
        if not len(rows):
            return
        logits, (gradient,) = model.gradients(now, goal.exact_entropy)
        change = unit.project((now - x) / radii + unit.steepest(gradient, now, scale) / 4)
        now, going = (x + radii * change).clamp_(scale.low, scale.high), ~goal.firmly_reached(logits)
        yield from rows[~going].tolist()
        now, x, radii, rows, goal = now[going], x[going], radii[going], rows[going], goal.take(going)


def _margin(own: int, rival: int) -> Loss:
    return lambda logits, _: logits[:, own] - logits[:, rival]
