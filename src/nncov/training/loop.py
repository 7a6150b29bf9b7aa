"""AdamW under a one-cycle schedule. Each step is seeded on its own, so a resumed run ends as a whole one does."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError
from nncov.io.scratch import remove_abandoned
from nncov.io.storage import damaged_file_error, read_tree, write_tree

CHECKPOINT_SECONDS = 20.0
WARM_UP, WEIGHT_DECAY = 0.15, 0.05

Loss = Callable[[Tensor, int, float], Tensor]
"""From the rows of a batch, a seed for it and the share of the training that is done."""


@dataclass(frozen=True)
class Schedule:
    inputs: int
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int

    @property
    def batches(self) -> int:
        """In an epoch. They are of nearly one size, because batch norm cannot take a single input."""
        return max(1, min(math.ceil(self.inputs / self.batch_size), self.inputs // 2))

    def rate(self, step: int) -> float:
        done = (step + 0.5) / (self.epochs * self.batches)
        cooled = (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
        return self.learning_rate * (done / WARM_UP if done < WARM_UP else cooled)


def optimise(
    module: nn.Module,
    loss_of: Loss,
    schedule: Schedule,
    checkpoint: Path | None,
    settings: Mapping[str, Any],
    report: Callable[[int, int], None],
) -> list[float]:
    """Each epoch's mean loss. A checkpoint that exists is gone on from."""
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not learning:
        raise NncovError("The model has no parameter that requires gradients, so there is nothing to train.")
    optimiser = torch.optim.AdamW(learning, weight_decay=WEIGHT_DECAY, foreach=True)
    if checkpoint:
        remove_abandoned(checkpoint)  # What is left of the training may be too short to write another.
    start, losses = 0, [0.0] * schedule.epochs
    if checkpoint and checkpoint.exists():
        start, losses = _restore(checkpoint, settings, module, optimiser)
    total, due = schedule.epochs * schedule.batches, time.monotonic() + CHECKPOINT_SECONDS
    for step in range(start, total):
        epoch, number = divmod(step, schedule.batches)
        if number == 0 or step == start:
            order = np.array_split(
                np.random.default_rng([schedule.seed, epoch]).permutation(schedule.inputs), schedule.batches
            )
        seed = int(np.random.default_rng([schedule.seed, epoch, number]).integers(2**31))
        torch.default_generator.manual_seed(seed)
        if learning[0].device.type != "cpu":
            torch.get_device_module(learning[0].device).manual_seed(seed)
        optimiser.param_groups[0]["lr"] = schedule.rate(step)
        with torch.enable_grad():
            loss = loss_of(torch.from_numpy(order[number]), seed, step / total)
            loss.backward()
        if not loss.isfinite():
            raise NncovError(
                f"The loss became {loss.item()} in epoch {epoch + 1}. Lower --learning-rate, or check the data."
            )
        optimiser.step()
        optimiser.zero_grad()
        losses[epoch] += loss.item() / schedule.batches
        if checkpoint and time.monotonic() >= due:
            state = {"weights": module.state_dict(), "moments": list(optimiser.state_dict()["state"].items())}
            write_tree(
                checkpoint, "training", {**to_arrays(state), "step": step + 1, "losses": losses, "settings": settings}
            )
            due = time.monotonic() + CHECKPOINT_SECONDS
        report(step + 1, total)
    return losses


def _restore(
    path: Path, settings: Mapping[str, Any], module: nn.Module, optimiser: torch.optim.Optimizer
) -> tuple[int, list[float]]:
    stored = to_tensors(read_tree(path, "training"))
    try:
        if other := [key for key, value in stored["settings"].items() if settings.get(key) != value]:
            raise NncovError(
                f"{path} is from other training: it differs in {', '.join(other)}. Use the same, or delete it."
            )
        module.load_state_dict(stored["weights"])
        optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(stored["moments"])})
        return stored["step"], stored["losses"]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise damaged_file_error(path, "training checkpoint", error) from error
