"""Draws seeded samples from a stream, independently of its order and of how it is cut into batches."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A reservoir drops its surplus rows only when it is this many times too full, because dropping takes a sort.
OVERFILL = 1.5


def splitmix64(numbers: np.ndarray, seed: int) -> np.ndarray:
    """Hash each integer to an int64 with the SplitMix64 function. Distinct integers get distinct hashes."""
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64((seed + 1) * 0xD1B54A32D192ED03 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hashes: np.ndarray = (x ^ (x >> np.uint64(31))).view(np.int64)
    return hashes


def sampling_priorities(indices: Tensor, seed: int) -> Tensor:
    """Give each position a pseudo-random priority. For every n, the n of lowest priority are a uniform sample."""
    return torch.from_numpy(splitmix64(indices.cpu().numpy(), seed))


class ContentPriorities:
    """Gives each input of a stream a priority from a hash of its content, so that its position plays no part.

    The copies of an input are numbered and get unrelated priorities. Otherwise a sample would hold all or none of them.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        # The hashes so far, in a few sorted arrays. A dict would take ten times the memory.
        self._sorted_runs: list[np.ndarray] = []

    def draw(self, hashes: np.ndarray) -> Tensor:
        """Return the priorities of the next inputs, from their uint64 `hashes`."""
        order = hashes.argsort(kind="stable")
        new_run = hashes[order]
        earlier_copies = np.arange(len(hashes)) - new_run.searchsorted(new_run)
        for run in self._sorted_runs:
            earlier_copies += run.searchsorted(new_run, side="right") - run.searchsorted(new_run)
        priorities = np.empty(len(hashes), np.int64)
        priorities[order] = splitmix64(new_run + earlier_copies.astype(np.uint64), self._seed)

        while self._sorted_runs and len(self._sorted_runs[-1]) <= 2 * len(new_run):
            new_run = np.sort(np.concatenate([self._sorted_runs.pop(), new_run]), kind="stable")
        self._sorted_runs.append(new_run)
        return torch.from_numpy(priorities)


class Reservoir:
    """Keeps the `capacity` rows of lowest priority from a stream. A row has an entry in each of several columns."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._parts: list[list[Tensor]] = []  # Each part holds the priorities, and then the columns.
        self._num_rows = 0
        self._cutoff: Tensor | None = None  # Once the reservoir is full, only a lower priority can enter.

    def add(self, priorities: Tensor, *columns: Tensor) -> None:
        """Offer rows to the sample. Each column is a tensor with one entry for each priority."""
        part = [priorities, *columns]
        if self._cutoff is not None:
            rows = (priorities < self._cutoff).nonzero()[:, 0]
            part = [_take_rows(column, rows) for column in part]
        self._parts.append(part)
        self._num_rows += len(part[0])
        if self._num_rows > OVERFILL * self.capacity:
            self._drop_surplus()

    def columns(self) -> list[Tensor]:
        """Return the sampled rows of each column, lowest priority first."""
        self._drop_surplus()
        return self._parts[0][1:]

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint stores."""
        return {"capacity": self.capacity, "parts": self._parts}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], device: torch.device) -> "Reservoir":
        """Rebuild a reservoir, with the columns on `device`. The priorities stay on the CPU."""
        reservoir = cls(state["capacity"])
        for priorities, *columns in state["parts"]:
            reservoir.add(priorities, *(column.to(device) for column in columns))
        return reservoir

    def _drop_surplus(self) -> None:
        """Join the parts into one that is sorted by priority and has at most `capacity` rows."""
        joined = [torch.cat(pieces) for pieces in zip(*self._parts, strict=True)]
        order = joined[0].argsort(stable=True)[: self.capacity]
        part = [_take_rows(column, order) for column in joined]
        self._parts = [part]
        self._num_rows = len(order)
        self._cutoff = part[0][-1] if len(order) == self.capacity else None


def _take_rows(column: Tensor, rows: Tensor) -> Tensor:
    if column.is_cpu or not rows.is_cpu:
        return column[rows.to(column.device)]
    return column[_upload_rows(rows.numpy().tobytes(), column.device)]


@lru_cache(maxsize=2)
def _upload_rows(rows: bytes, device: torch.device) -> Tensor:
    """The reservoirs of all layers take the same rows one after another, and this copies them to the device once."""
    return torch.from_numpy(np.frombuffer(rows, np.int64).copy()).to(device)
