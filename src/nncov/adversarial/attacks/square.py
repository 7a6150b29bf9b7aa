"""Implements the Square attack (Andriushchenko et al. 2020), a random search that needs only the model's scores."""

import math
from bisect import bisect_left
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.search import BallSearch
from nncov.adversarial.gradients import LogitsFunction, compute_logits
from nncov.adversarial.norms import MIN_DIVISOR, broadcast_rows, row_norms
from nncov.data.input_range import InputRange

# The share of the pixels that a square covers is halved after each of these queries.
_HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# Each input's random numbers are drawn for this many queries at a time.
_QUERIES_PER_DRAW = 100
# A query's random numbers place two windows and turn the pattern. The rest give a sign to each channel.
_FIRST_WINDOW = slice(0, 2)
_SECOND_WINDOW = slice(2, 4)
_TURN = 4
_SIGNS = slice(5, None)
# In L2, the start is a grid of this many patterns along each side, and a pattern needs a side of at least three.
_L2_TILES = 5
_L2_MIN_SIDE = 3


class Square(BallSearch):
    """This changes one random square of the input in each query, and keeps the change if the margin falls.

    In an input that has one row, such as a vector of features, the square is a run of neighbouring values.

    Args:
        eps: The radius of the ball, in input units.
        queries: The most passes of the model for an input.
        share: The share of the pixels that the first squares cover.
        norm: "inf" or "2".
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do.
    """

    name = "square"
    needs_gradients = False
    searches_without_gradients = True

    def __init__(
        self, eps: float, queries: int = 5000, share: float = 0.8, norm: str = "inf", target: str | None = None
    ) -> None:
        super().__init__(eps, norm, target)
        self.queries = queries
        self.share = share
        self._check("queries", 1, 1_000_000)
        self._check("share", 0, 1)

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        channels, height, width = _image_shape(x)
        sampler_class = _LinfSampler if self.norm == "inf" else _L2Sampler
        sampler = sampler_class(height, width, self._usable_ball(goal.input_range).radius, goal.input_range)
        generators = goal.random_generators(self.name)
        adversarial = x.clone()
        succeeded = x.new_zeros(len(x), dtype=torch.bool)
        # Finished inputs are dropped from `goal` and from the tensors below. These rows are the remaining ones.
        rows = torch.arange(len(x), device=x.device)
        clean = x.reshape(len(x), channels, height * width)
        best = sampler.start(clean, generators)
        best_loss = x.new_full((len(x),), torch.inf)
        for query in range(self.queries):
            if query % _QUERIES_PER_DRAW == 0:
                shape = (_QUERIES_PER_DRAW, _SIGNS.start + channels)
                draws = _draw_integers([generators[row] for row in rows.tolist()], shape, x.device)
            candidates = best
            if query:
                share = self.share / 2 ** bisect_left(_HALVING_QUERIES, query - 1)
                candidates = sampler.change(best, clean, share, draws[:, query % _QUERIES_PER_DRAW])
            points = candidates.view(-1, *x.shape[1:])
            logits = compute_logits(logits_of, points, batch_size)
            margin = goal.margin_loss(logits)
            # Towards a target, the margin would let the search lower one rival only to raise another.
            loss = margin if goal.targets is None else -goal.log_odds_loss(logits, slice(None))
            is_better = loss < best_loss
            best = torch.where(broadcast_rows(is_better, best), candidates, best)
            best_loss = torch.where(is_better, loss, best_loss)
            if not (margin < 0).any():
                continue
            finished = self._confirm(logits_of, points, logits, clean.view_as(points), goal, batch_size)
            adversarial[rows[finished]] = points[finished]
            succeeded[rows[finished]] = True
            rows, clean, best, best_loss, draws = (part[~finished] for part in (rows, clean, best, best_loss, draws))
            goal = goal.take(~finished)
            if not len(rows):
                break
        adversarial[rows] = best.view(len(rows), *x.shape[1:])
        return adversarial, succeeded


def _image_shape(x: Tensor) -> tuple[int, int, int]:
    """Return the channels, height and width as which inputs of any shape are searched."""
    channels = x.shape[1] if x.ndim > 3 else 1
    width = x.shape[-1] if x.ndim > 1 else 1
    return channels, x[0].numel() // (channels * width), width


def _draw_integers(generators: list[np.random.Generator], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Draw large random integers for each input. Their remainders serve as positions and as signs."""
    return torch.from_numpy(np.stack([rng.integers(2**62, size=shape) for rng in generators])).to(device)


def _to_signs(integers: Tensor, like: Tensor) -> Tensor:
    return (integers % 2).to(like).mul_(2).sub_(1)


class _Sampler:
    """A sampler draws the points that Square tries. Inputs have the shape (inputs, channels, height * width) here."""

    def __init__(self, height: int, width: int, radius: float, input_range: InputRange) -> None:
        self.height = height
        self.width = width
        self.radius = radius
        self.input_range = input_range

    def _window_size(self, side: int, share: float) -> tuple[int, int]:
        """Return the height and width of a square. In an input that is too narrow for it, it is longer instead."""
        area = share * self.height * self.width
        if side > self.height:
            return self.height, min(self.width, max(side, round(area / self.height)))
        if side > self.width:
            return min(self.height, max(side, round(area / self.width))), self.width
        return side, side

    def _window_indices(self, size: tuple[int, int], draws: Tensor, channels: int) -> Tensor:
        """Return the pixels of a window at each input's random position, as (inputs, channels, pixels)."""
        tops = draws[:, :1] % (self.height - size[0] + 1)
        lefts = draws[:, 1:] % (self.width - size[1] + 1)
        indices = lefts.add_(tops, alpha=self.width) + _window_offsets(*size, self.width, draws.device)
        return indices[:, None].expand(-1, channels, -1)

    def _clip(self, values: Tensor) -> Tensor:
        return values.clamp_(self.input_range.low, self.input_range.high)


@lru_cache(maxsize=16)
def _window_offsets(height: int, width: int, row_length: int, device: torch.device) -> Tensor:
    return (torch.arange(height)[:, None] * row_length + torch.arange(width)).flatten().to(device)


class _LinfSampler(_Sampler):
    """Every point is a corner of the ball, clipped to the bounds."""

    def start(self, clean: Tensor, generators: list[np.random.Generator]) -> Tensor:
        """Return the inputs with vertical stripes, each one pixel wide."""
        stripes = _to_signs(_draw_integers(generators, (clean.shape[1], self.width), clean.device), clean)
        return self._clip(clean.add(stripes.repeat(1, 1, self.height), alpha=self.radius))

    def change(self, current: Tensor, clean: Tensor, share: float, draws: Tensor) -> Tensor:
        """Return the points with one square moved to the top or the bottom of the budget, in each channel."""
        side = max(1, round(math.sqrt(share * self.height * self.width)))
        window = self._window_indices(self._window_size(side, share), draws[:, _FIRST_WINDOW], clean.shape[1])
        signs = _to_signs(draws[:, _SIGNS, None], clean)
        clean_values = clean.gather(2, window)
        values = self._clip(clean_values.add(signs, alpha=self.radius))
        # A square that changes nothing would waste the query, so it takes the opposite signs.
        is_unchanged = (values == current.gather(2, window)).flatten(1).all(1)
        opposite = self._clip(clean_values.sub_(signs, alpha=self.radius))
        return current.scatter(2, window, torch.where(broadcast_rows(is_unchanged, values), opposite, values))


class _L2Sampler(_Sampler):
    """Every point is on the surface of the ball, clipped to the bounds."""

    def start(self, clean: Tensor, generators: list[np.random.Generator]) -> Tensor:
        """Return the inputs with a centred grid of patterns, each with a random turn and random signs."""
        count, channels, _ = clean.shape
        height, width = max(1, self.height // _L2_TILES), max(1, self.width // _L2_TILES)
        down, across = self.height // height, self.width // width
        draws = _draw_integers(generators, (1 + channels, down, across), clean.device)
        patterns = _patterns(height, width).to(clean)[draws[:, :1] % 2]
        tiles = patterns * _to_signs(draws[:, 1:, ..., None], clean)
        grid = tiles.view(count, channels, down, across, height, width).transpose(3, 4).flatten(4).flatten(2, 3)
        top, left = (self.height - down * height) // 2, (self.width - across * width) // 2
        perturbation = clean.new_zeros(count, channels, self.height, self.width)
        perturbation[:, :, top : top + down * height, left : left + across * width] = grid
        perturbation = perturbation.flatten(2)
        return self._clip(clean + perturbation * broadcast_rows(self.radius / row_norms(perturbation, 2), clean))

    def change(self, current: Tensor, clean: Tensor, share: float, draws: Tensor) -> Tensor:
        """Return the points with the budget of a second window, and any unused budget, moved into a first window."""
        channels = clean.shape[1]
        side = max(_L2_MIN_SIDE, round(math.sqrt(share * self.height * self.width)))
        size = self._window_size(side + 1 - side % 2, share)  # An odd side gives the pattern a centre.
        first = self._window_indices(size, draws[:, _FIRST_WINDOW], channels)
        second = self._window_indices(size, draws[:, _SECOND_WINDOW], channels)
        perturbation = current - clean
        pattern = _patterns(*size).to(clean)[draws[:, _TURN, None] % 2] * _to_signs(draws[:, _SIGNS, None], clean)
        direction = _normalise_channels(pattern + _normalise_channels(perturbation.gather(2, first)))

        before = perturbation.square().sum(2, keepdim=True)
        unused = (self.radius**2 - before.sum(1, keepdim=True)).clamp_(min=0)
        perturbation.scatter_(2, first, 0).scatter_(2, second, 0)
        freed = (before - perturbation.square().sum(2, keepdim=True)).clamp_(min=0)
        perturbation.scatter_(2, first, direction * (freed + unused / channels).sqrt())
        # Rounding errors would otherwise add up over the queries, and carry the point out of the ball.
        factors = (self.radius / row_norms(perturbation, 2).clamp(min=MIN_DIVISOR)).clamp(max=1)
        return self._clip(clean.addcmul(perturbation, broadcast_rows(factors, clean)))


def _normalise_channels(values: Tensor) -> Tensor:
    return torch.nn.functional.normalize(values, dim=2)


@lru_cache(maxsize=16)
def _patterns(height: int, width: int) -> Tensor:
    """Return two flattened patterns of norm 1: a peak above a trough, and a peak beside a trough."""
    upright = torch.cat([_peak(height // 2, width), -_peak(height - height // 2, width)])
    sideways = torch.cat([_peak(height, width // 2), -_peak(height, width - width // 2)], 1)
    return torch.nn.functional.normalize(torch.stack([upright, sideways]).flatten(1))


def _peak(height: int, width: int) -> Tensor:
    """Return the sum of concentric squares, of which the k-th from the centre has the value 1 / k^2."""
    rings = torch.maximum((torch.arange(height) - height // 2).abs()[:, None], (torch.arange(width) - width // 2).abs())
    values = 1 / torch.arange(1, max(height, width) // 2 + 2) ** 2
    return values.flip(0).cumsum(0).flip(0)[rings]
