"""Minimises an objective with AdamW under a one-cycle schedule, and keeps a checkpoint of the work.

Each step is seeded on its own, so a resumed run ends with the same weights as an uninterrupted one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError, option
from nncov.io.checkpoint import Checkpoint, checkpoint_beside
from nncov.io.files import PathLike
from nncov.models.module_state import seed_generators
from nncov.models.placement import module_devices, raise_if_device_error
from nncov.training.objectives import Objective

CHECKPOINT_SECONDS = 20.0
WARM_UP_SHARE = 0.15
WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Schedule:
    """A schedule gives each step of the training its batch, its learning rate and its seed."""

    inputs: int
    epochs: int
    batch_size: int
    peak_learning_rate: float
    seed: int

    @property
    def batches_per_epoch(self) -> int:
        """The batches are of nearly equal size and hold at least two inputs, because batch norm cannot take one."""
        return max(1, min(math.ceil(self.inputs / self.batch_size), self.inputs // 2))

    @property
    def steps(self) -> int:
        return self.epochs * self.batches_per_epoch

    def shuffle(self, epoch: int) -> list[np.ndarray]:
        """Return the rows of each batch of an epoch."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.inputs)
        return np.array_split(order, self.batches_per_epoch)

    def seed_at(self, epoch: int, batch_index: int) -> int:
        return int(np.random.default_rng([self.seed, epoch, batch_index]).integers(2**31))

    def learning_rate_at(self, step: int) -> float:
        """Return a rate that rises linearly to the peak, and then falls along a cosine."""
        progress = (step + 0.5) / self.steps
        if progress < WARM_UP_SHARE:
            share_of_peak = progress / WARM_UP_SHARE
        else:
            share_of_peak = (1 + math.cos(math.pi * (progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE))) / 2
        return self.peak_learning_rate * share_of_peak


def open_checkpoint(out: PathLike | None, resume: bool) -> Checkpoint:
    """Return the checkpoint that goes with the weights file `out`. Unfinished training is never overwritten."""
    path = checkpoint_beside(out)
    if path is not None and path.exists() and not resume:
        raise NncovError(f"{path} holds unfinished training. Go on with {option('resume', True)}, or delete it.")
    return Checkpoint(path, "training", resume=resume, seconds=CHECKPOINT_SECONDS, remedy="delete it")


def optimise(
    objective: Objective,
    schedule: Schedule,
    checkpoint: Checkpoint,
    saved_state: dict[str, Any],
    on_progress: Callable[[int, int], None],
) -> list[float]:
    """Train the objective's module in place, and return each epoch's mean loss.

    Training goes on from `saved_state`, which is what the checkpoint loaded, unless that is empty.
    """
    module = objective.module
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise NncovError("The model has no parameter that requires gradients, so there is nothing to train.")
    optimiser = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, foreach=True)
    devices = module_devices(module)
    first_step = 0
    losses = [0.0] * schedule.epochs
    if saved_state:
        with checkpoint.report_damage():
            first_step, losses = _restore_state(saved_state, module, optimiser)
        saved_state.clear()  # This frees the second copy of the weights.

    for step in range(first_step, schedule.steps):
        epoch, batch_index = divmod(step, schedule.batches_per_epoch)
        if batch_index == 0 or step == first_step:
            batches = schedule.shuffle(epoch)
        seed = schedule.seed_at(epoch, batch_index)
        seed_generators(devices, seed)  # The caller has forked the random state of just these devices.
        optimiser.param_groups[0]["lr"] = schedule.learning_rate_at(step)
        with torch.enable_grad():
            loss = objective.loss(torch.from_numpy(batches[batch_index]), seed, step / schedule.steps)
            try:
                loss.backward()
            except RuntimeError as error:
                raise_if_device_error(error, loss.device, len(batches[batch_index]))
                raise
        if not loss.isfinite():
            raise NncovError(
                f"The loss became {loss.item()} in epoch {epoch + 1}. "
                f"Lower {option('learning_rate')}, or check the data."
            )
        optimiser.step()
        optimiser.zero_grad()
        losses[epoch] += loss.item() / schedule.batches_per_epoch
        checkpoint.save_if_due(partial(_gather_state, module, optimiser, step + 1, losses))
        on_progress(step + 1, schedule.steps)
    return losses


def _gather_state(
    module: nn.Module, optimiser: torch.optim.Optimizer, steps_done: int, losses: list[float]
) -> dict[str, Any]:
    """Return what a checkpoint holds. The keys are a stored format."""
    # The moments are stored as pairs, because their keys are numbers, which JSON would turn into text.
    tensors = {"weights": module.state_dict(), "moments": list(optimiser.state_dict()["state"].items())}
    return {**to_arrays(tensors), "step": steps_done, "losses": losses}


def _restore_state(
    saved_state: dict[str, Any], module: nn.Module, optimiser: torch.optim.Optimizer
) -> tuple[int, list[float]]:
    """Load what `_gather_state` returned, and return the number of steps done and the losses so far."""
    state = to_tensors(saved_state)
    module.load_state_dict(state["weights"])
    optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(state["moments"])})
    return state["step"], state["losses"]
