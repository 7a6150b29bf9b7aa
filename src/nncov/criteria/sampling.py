"""Seeded samples of a stream that do not depend on how the stream is cut into batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def scramble(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A well-mixed int64 for each number (the SplitMix64 function). Distinct numbers stay distinct."""
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64((seed + 1) * 0xD1B54A32D192ED03 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = (x ^ (x >> np.uint64(31))).view(np.int64)
    return mixed


def sampling_priorities(indices: Tensor, seed: int) -> Tensor:
    """The n inputs of lowest priority are a uniform sample of size n, for every n."""
    return torch.from_numpy(scramble(indices.cpu().numpy(), seed))


class Reservoir:
    """Keeps the rows of lowest priority of some parallel tensors."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._parts: list[list[Tensor]] = []
        self._held = 0
        self._bar: Tensor | None = None

    def add(self, priority: Tensor, *columns: Tensor) -> None:
        part = [priority, *columns]
        if self._bar is not None:
            rows = (priority < self._bar).nonzero()[:, 0]
            part = [column[rows.to(column.device)] for column in part]
        self._parts.append(part)
        self._held += len(part[0])
        if self._held > 1.5 * self.capacity:
            self.columns()

    def state(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "parts": self._parts}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], device: torch.device) -> "Reservoir":
        """Priorities stay on the CPU, and the columns go to `device`."""
        reservoir = cls(state["capacity"])
        for priority, *columns in state["parts"]:
            reservoir.add(priority, *(column.to(device) for column in columns))
        return reservoir

    def columns(self) -> list[Tensor]:
        """The kept rows of each column, lowest priority first."""
        joined = [torch.cat(pieces) for pieces in zip(*self._parts, strict=True)]
        order = joined[0].argsort(stable=True)[: self.capacity]
        kept = [column[order.to(column.device)] for column in joined]
        self._parts, self._held = [kept], len(order)
        self._bar = kept[0][-1] if len(order) == self.capacity else None
        return kept[1:]
