"""Implements the L2 attack of Carlini and Wagner."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.gradients import LogitsFunction, compute_gradients
from nncov.adversarial.norms import project_to_valid
from nncov.data.input_range import InputRange

# Values at a bound start this far into tanh's range, where they can still move.
_MAX_INITIAL_TANH = 0.9
# Progress is checked this many times in a search, but never at shorter intervals than the one below.
_CHECKS_PER_SEARCH = 20
_MIN_CHECK_INTERVAL = 10
# A search ends when its loss has fallen by less than this share since the last check.
_MIN_LOSS_GAIN = 0.003
# An input is finished when a successful search has cut its distance by less than this share.
_MIN_DISTANCE_GAIN = 0.002
# After a success, the learning rate is halved if one step is more than this share of the distance.
_MAX_STEP_SHARE = 0.2
_ADAM_BETA1 = 0.9
_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-12


@dataclass
class _SearchState:
    """Every tensor here has a row for each input that is still under attack.

    Inputs move from one search to the next independently, so each has its own `c`, learning rate and step count.
    That is also why torch's Adam cannot be used.
    """

    rows: Tensor
    """The inputs' positions among all that are attacked."""
    x: Tensor
    """The clean inputs, flattened."""
    initial_tanh: Tensor
    w: Tensor
    """The variable that Adam optimises. The perturbation is proportional to tanh(w) - `initial_tanh`."""
    first_moment: Tensor
    second_moment: Tensor
    adam_steps: Tensor
    """The number of steps since Adam's moments were reset."""
    learning_rate: Tensor
    c: Tensor
    lower_c: Tensor
    """The largest `c` that has failed."""
    upper_c: Tensor
    """The smallest `c` that has succeeded."""
    finished_searches: Tensor
    search_steps: Tensor
    search_succeeded: Tensor
    search_loss: Tensor
    """The lowest loss of the current search."""
    loss_at_last_check: Tensor
    best_distance: Tensor
    """The squared L2 distance of the closest success."""
    distance_after_last_search: Tensor

    def take(self, rows: Tensor) -> "_SearchState":
        """Return the state of some of the inputs."""
        return _SearchState(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def adam_step(self, gradient: Tensor) -> None:
        """Move `w` against its gradient, which is overwritten."""
        self.adam_steps += 1
        self.first_moment.lerp_(gradient, 1 - _ADAM_BETA1)
        self.second_moment.lerp_(gradient.square_(), 1 - _ADAM_BETA2)
        rate = self.learning_rate * (1 - _ADAM_BETA2**self.adam_steps).sqrt() / (1 - _ADAM_BETA1**self.adam_steps)
        self.w.addcdiv_(self.first_moment * rate[:, None], self.second_moment.sqrt().add_(_ADAM_EPSILON), value=-1)

    def reset_adam(self, rows: Tensor) -> None:
        self.first_moment[rows] = 0
        self.second_moment[rows] = 0
        self.adam_steps[rows] = 0


class CarliniWagner(Attack):
    """This minimises |x' - x|^2 + c max(margin, -kappa) with Adam in tanh space, and keeps the closest success.

    A search is a run of Adam at one value of `c`. For each input, `c` grows tenfold until a search succeeds, and is
    then bisected. A search ends when its loss stalls, and the next goes on from the same point. An input is finished
    when a whole search has brought it no closer.

    Args:
        steps: The most steps in a search.
        searches: The most searches for an input.
        c: The first weight of the margin.
        rate: Adam's first learning rate.
        kappa: The lead in logits that a success needs.
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do.
    """

    name = "cw"

    def __init__(
        self,
        steps: int = 200,
        searches: int = 9,
        c: float = 0.1,
        rate: float = 0.01,
        kappa: float = 0.0,
        target: str | None = None,
    ) -> None:
        self.steps = steps
        self.searches = searches
        self.c = c
        self.rate = rate
        self.kappa = kappa
        self.target = target
        self._check("steps", 1, 1_000_000)
        self._check("searches", 1, 30)
        self._check("c", 1e-9, 1e9)
        self._check("rate", 1e-9, 10)
        self._check("kappa", 0)
        self._check_target()

    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        input_range = goal.input_range
        half_span = input_range.span / 2
        check_interval = min(self.steps, max(_MIN_CHECK_INTERVAL, self.steps // _CHECKS_PER_SEARCH))
        best = x.flatten(1).clone()
        state = self._initial_state(x.flatten(1), input_range)
        while len(state.rows):
            for _ in range(check_interval):
                tanh = state.w.tanh()
                perturbation = (tanh - state.initial_tanh).mul_(half_span)
                # The model sees the rounded candidate, and its gradient is passed straight through the rounding.
                candidates = project_to_valid(state.x + perturbation, state.x, input_range)
                logits, (margin_gradient,) = compute_gradients(
                    logits_of, candidates.view(-1, *x.shape[1:]), [goal.margin_loss], batch_size
                )

                succeeded = goal.is_firmly_reached(logits, self.kappa)
                distance = (candidates - state.x).square_().sum(1)
                is_closer = succeeded & (distance < state.best_distance)
                best[state.rows[is_closer]] = candidates[is_closer]
                state.best_distance = torch.where(is_closer, distance, state.best_distance)
                state.search_succeeded |= succeeded
                loss = perturbation.square().sum(1) + state.c * (goal.margin_loss(logits) + self.kappa).clamp(min=0)
                state.search_loss = state.search_loss.minimum(loss)

                # This is the loss's gradient by the chain rule, up to a constant factor, which Adam ignores.
                margin_weight = state.c * ~succeeded
                gradient = margin_gradient.flatten(1).mul_(margin_weight[:, None]).add_(perturbation, alpha=2)
                tanh_derivative = tanh.square_().neg_().add_(1)
                state.adam_step(gradient.mul_(tanh_derivative))
            state.search_steps += check_interval
            remaining = self._check_progress(state, half_span)
            if not remaining.all():
                state = state.take(remaining)
                goal = goal.take(remaining)
        return best.view_as(x)

    def _initial_state(self, x: Tensor, input_range: InputRange) -> _SearchState:
        def per_input(value: float) -> Tensor:
            return x.new_full((len(x),), value)

        initial_tanh = (x - input_range.low) * (2 / input_range.span) - 1
        initial_tanh = initial_tanh.clamp(-_MAX_INITIAL_TANH, _MAX_INITIAL_TANH)
        return _SearchState(
            rows=torch.arange(len(x), device=x.device),
            x=x,
            initial_tanh=initial_tanh,
            w=initial_tanh.atanh(),
            first_moment=torch.zeros_like(x),
            second_moment=torch.zeros_like(x),
            adam_steps=per_input(0),
            learning_rate=per_input(self.rate),
            c=per_input(self.c),
            lower_c=per_input(0),
            upper_c=per_input(torch.inf),
            finished_searches=per_input(0),
            search_steps=per_input(0),
            search_succeeded=per_input(0).bool(),
            search_loss=per_input(torch.inf),
            loss_at_last_check=per_input(torch.inf),
            best_distance=per_input(torch.inf),
            distance_after_last_search=per_input(torch.inf),
        )

    def _check_progress(self, state: _SearchState, half_span: float) -> Tensor:
        """Start the next search wherever one has ended, and return which inputs are still to be attacked."""
        is_improving = state.search_loss < (1 - _MIN_LOSS_GAIN) * state.loss_at_last_check
        ended = (state.search_steps >= self.steps) | ~is_improving
        succeeded = ended & state.search_succeeded
        failed = ended & ~state.search_succeeded

        # The distances are squared, which doubles a small relative gain.
        converged = succeeded & (state.best_distance > (1 - 2 * _MIN_DISTANCE_GAIN) * state.distance_after_last_search)
        state.distance_after_last_search = torch.where(succeeded, state.best_distance, state.distance_after_last_search)

        state.upper_c = torch.where(succeeded, state.c, state.upper_c)
        state.lower_c = torch.where(failed, state.c, state.lower_c)
        never_succeeded = state.upper_c.isinf()
        next_c = torch.where(never_succeeded, 10 * state.c, (state.lower_c + state.upper_c) / 2)
        state.c = torch.where(ended, next_c, state.c)
        state.reset_adam(failed & never_succeeded)

        step_length = state.learning_rate * half_span * state.x.shape[1] ** 0.5
        is_coarse = step_length > _MAX_STEP_SHARE * state.best_distance.sqrt()
        state.learning_rate = torch.where(succeeded & is_coarse, state.learning_rate / 2, state.learning_rate)

        state.finished_searches += ended
        state.search_steps[ended] = 0
        state.search_succeeded[ended] = False
        state.search_loss[ended] = torch.inf
        state.loss_at_last_check = state.search_loss.clone()
        return ~converged & (state.finished_searches < self.searches)
