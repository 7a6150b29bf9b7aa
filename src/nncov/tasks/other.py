"""Defines the task of a model whose output nncov does not interpret."""

import torch
from torch import Tensor

from nncov.data.tensors import tensors_in
from nncov.tasks.base import ModelOutput, Task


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
        for tensor in tensors_in(output.value):
            if count == 1 or tensor.shape[:1] == (count,):
                columns.append(tensor.detach().reshape(count, -1).float().cpu())
        return torch.cat(columns, dim=1)
