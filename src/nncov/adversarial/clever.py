"""CLEVER (Weng et al.): an estimate of the distance from an input to another class."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Goal, valid
from nncov.adversarial.attacks.gradient import Bim
from nncov.adversarial.balls import Ball, lengths
from nncov.adversarial.classifier import Classifier, Loss
from nncov.adversarial.weibull import fit_end
from nncov.findings.scale import Scale

# The attack gets a little less than the score, so that an exact score is not refuted by rounding.
CHALLENGE = 0.99


@dataclass(frozen=True)
class Clever:
    ball: Ball
    batches: int
    samples: int
    rivals: int
    target: int | None
    seed: int

    def estimate(self, model: Classifier, x: Tensor, index: int, scale: Scale) -> dict[str, Any]:
        """For one input, with a batch axis."""
        logits = model.logits(x)[0]
        own = int(logits.argmax())
        found: dict[str, Any] = {"index": index, "predicted": own, "score": None, "capped": False, "refuted": False}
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
            "refuted": self._refuted(model, x, scale, own, score),
            "rival": rivals[at],
            "margin": margins[at],
            "lipschitz": fit.end,
            "largest": float(maxima[at].max()),
            "shape": fit.shape,
            "ks_p": fit.p,
            "fallback": fit.fallback,
        }

    def _maxima(
        self, model: Classifier, x: Tensor, index: int, scale: Scale, own: int, rivals: list[int]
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

    def _refuted(self, model: Classifier, x: Tensor, scale: Scale, own: int, score: float) -> bool:
        """Whether an attack changes the class within less than the score."""
        labels, scale = torch.tensor([own], device=x.device), replace(scale, step=None)
        goal = Goal(labels, None if self.target is None else labels * 0 + self.target, scale, labels, self.seed)
        attack = Bim(CHALLENGE * score, steps=20, norm=self.ball.norm, stop=True, exact=True)
        return bool(goal.firmly_reached(model.logits(valid(attack.propose(model, x, goal), x, scale, attack.ball))))


def _margin(own: int, rival: int) -> Loss:
    return lambda logits, _: logits[:, own] - logits[:, rival]
