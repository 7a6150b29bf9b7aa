"""Finds the embedding that a model returns, which is then its trace.

The input of the last weighted layer suits a model with a head. In a model without one, it is only the inside of the
last block, and not the vector that the model is used for.
"""

from typing import Any

import torch
from torch import Tensor

from nncov.capture.plan import TraceLayer
from nncov.capture.shape_probe import ShapeProbe
from nncov.errors import NncovError, option
from nncov.models.outputs import name_tensors, scores_in

WHOLE_OUTPUT = "output"
"""What the option `trace` calls a model's only output."""

_EMBEDDING_NAMES = ("sentence_embedding", "embedding", "embeddings", "image_embeds", "text_embeds", "pooler_output")


def find_embedding(output: Any, inputs: int, shapes: ShapeProbe) -> TraceLayer | None:
    """Return where the output of a model that predicts nothing holds an embedding, or None if nothing shows one."""
    tensors = name_tensors(output)
    rows = _rows_by_name(output, inputs)
    if any("logit" in name for name in tensors):
        return None
    name = next((name for name in _EMBEDDING_NAMES if name in rows), None)
    if name is None and len(tensors) == len(rows) == 1:
        ((only_name, row),) = rows.items()
        if row.shape[1] > 1 and (_has_unit_length(row) or _ends_with_positions(shapes)):
            name = only_name
    return None if name is None else _trace_at(name)


def find_named_output(choice: str, output: Any, inputs: int, shapes: ShapeProbe) -> TraceLayer | None:
    """Return the output that the user's `trace` names, or None if it names a layer or nothing that is returned."""
    if any(name == choice for _, name in shapes.keys):
        return None
    rows = _rows_by_name(output, inputs)
    if choice in rows:
        return _trace_at(choice)
    return _trace_at(next(iter(rows))) if choice == WHOLE_OUTPUT and len(rows) == 1 else None


def read_embedding(output: Any, inputs: int, trace: TraceLayer) -> Tensor:
    """Return a copy of the (inputs, features) output at which the trace is taken."""
    tensors = name_tensors(output)
    name = trace.key[1]
    tensor = tensors.get(name, tensors.get("") if name == WHOLE_OUTPUT else None)
    row = None if tensor is None else scores_in(tensor, inputs)
    if row is None:
        raise NncovError(
            f"The model's {name} is not one row of numbers for each input, as it was at first. "
            f"Name a layer with {option('trace')}."
        )
    return row.detach().to(torch.promote_types(row.dtype, torch.float32), copy=True)


def _trace_at(name: str) -> TraceLayer:
    return TraceLayer(("output", name or WHOLE_OUTPUT), is_input=False)


def _rows_by_name(output: Any, inputs: int) -> dict[str, Tensor]:
    rows = {name: scores_in(tensor, inputs) for name, tensor in name_tensors(output).items()}
    return {name: row for name, row in rows.items() if row is not None and row.numel()}


def _has_unit_length(rows: Tensor) -> bool:
    """Tell normalised rows from a saturated softmax, which has the same length."""
    return bool(((rows.float().norm(dim=1) - 1).abs() < 1e-2).all() and rows.abs().max() < 0.98)


def _ends_with_positions(shapes: ShapeProbe) -> bool:
    """Return whether the last weighted layer has pixels or tokens, so that a row after it has been pooled."""
    sizes = [size for (role, _), size in shapes.sizes.items() if role == "weighted"]
    return bool(sizes) and sizes[-1][1] > sizes[-1][0]
