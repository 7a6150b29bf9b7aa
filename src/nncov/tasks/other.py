"""Defines the task of a model whose output nncov does not interpret."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nncov.data.tensors import leaves, map_leaves
from nncov.tasks.base import ModelOutput, Task


class _Columns(NamedTuple):
    """Says which columns of the decoded outputs hold one tensor of the model's output."""

    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Other(Task):
    """There are no predictions, so only the fuzzer's oracles can say that an input fails."""

    name = "other"
    metric_kinds = ()
    option_names = ()
    has_outcomes = False

    def decode(self, output: ModelOutput) -> Tensor:
        """Return all the numbers that the model gave for each input, flattened and on the CPU."""
        count = len(output.batch)
        columns = [torch.zeros(count, 0)]
        self._layout: dict[int, _Columns] = {}
        for position, leaf in enumerate(leaves(output.value)):
            if isinstance(leaf, Tensor) and (count == 1 or leaf.shape[:1] == (count,)):
                start = sum(part.shape[1] for part in columns)
                columns.append(leaf.detach().reshape(count, -1).float().cpu())
                shape = leaf.shape[1:] if leaf.shape[:1] == (count,) else leaf.shape
                dtype = torch.float32 if leaf.is_floating_point() else leaf.dtype
                self._layout[position] = _Columns(start, start + columns[-1].shape[1], shape, dtype)
        self._structure = map_leaves(lambda leaf: None, output.value)
        return torch.cat(columns, dim=1)

    def unflatten(self, outputs: Tensor) -> Any:
        """Return decoded outputs in the structure of the model's last output. What has no row per input is None."""
        positions = itertools.count()

        def restore(leaf: None) -> Tensor | None:
            part = self._layout.get(next(positions))
            if part is None:
                return None
            return outputs[:, part.start : part.stop].reshape(len(outputs), *part.shape).to(part.dtype)

        return map_leaves(restore, self._structure)
