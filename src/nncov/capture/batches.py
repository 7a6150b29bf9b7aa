"""Decides which inputs run together: how many make a fast batch, and how texts are grouped by length."""

from collections.abc import Iterator, Sequence

import torch

from nncov.capture.activations import Activations
from nncov.capture.plan import CapturePlan
from nncov.data.batch import Batch

# These bound the values in a batch's largest layer. A CPU is fastest when they stay in its cache.
CPU_BATCH_VALUES = 5 * 2**18
DEVICE_BATCH_VALUES = 2**26
MAX_BATCH_SIZE = 256
# This bounds neurons times inputs. Only reduce="none" comes near it.
KEPT_BATCH_VALUES = 2**25

# These bound the tokens in a batch of texts, padding included.
CPU_BATCH_TOKENS = 1024
DEVICE_BATCH_TOKENS = 8192
_VALUES_PER_PART = 2**22
# This bounds the samples in a batch of clips. It is about half a minute of speech.
_BATCH_SAMPLES = 2**19


def choose_batch_size(plan: CapturePlan, device: torch.device, hidden_values: int) -> int:
    """Return the largest power of two at which the model's largest layer suits the device.

    `hidden_values` stands in for the size of one input's layers where the tracer cannot see it, as in an ONNX graph.
    """
    budget = CPU_BATCH_VALUES if device.type == "cpu" else DEVICE_BATCH_VALUES
    size_for_model = max(4, budget // max(plan.shapes.largest_output, hidden_values))
    neurons = max(1, sum(plan.widths().values()))
    size = min(size_for_model, max(1, KEPT_BATCH_VALUES // neurons), MAX_BATCH_SIZE)
    return 1 << (size.bit_length() - 1)


def group_by_length(
    lengths: Sequence[int], batch_size: int | None, device: torch.device, may_pad: bool
) -> Iterator[list[int]]:
    """Yield the rows of each batch, shortest texts first, so that little of a batch is padding.

    Without `batch_size`, a batch has as many texts as fit a budget of tokens once they are padded. Without
    `may_pad`, the texts of a batch all have one length.
    """
    budget = CPU_BATCH_TOKENS if device.type == "cpu" else DEVICE_BATCH_TOKENS
    rows: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: lengths[row]):
        padded_tokens = (len(rows) + 1) * lengths[row]
        is_full = len(rows) == batch_size if batch_size else padded_tokens > budget
        if rows and (is_full or (not may_pad and lengths[row] != lengths[rows[0]])):
            yield rows
            rows = []
        rows.append(row)
    yield rows


def group_clips(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """Yield the rows of each batch. Only clips of one length share a batch, because padding changes most audio models.

    Long clips come in smaller batches, whatever `batch_size` allows.
    """
    rows_by_length: dict[int, list[int]] = {}
    for row, length in enumerate(lengths):
        rows_by_length.setdefault(length, []).append(row)
    for length, rows in rows_by_length.items():
        size = max(1, min(batch_size, _BATCH_SAMPLES // max(1, length)))
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def restore_order(chunk: Batch, order: list[int], parts: list[Activations]) -> Iterator[tuple[Batch, Activations]]:
    """Yield a chunk's inputs in their original order with their activations, a bounded number of values at a time.

    `parts` hold the rows `order` of the chunk. The list may be emptied, to free its memory.
    """
    positions = torch.tensor(order).argsort()
    if not all(parts[0].fits(part) for part in parts):
        singles = [part.take(slice(row, row + 1)) for part in parts for row in range(len(part))]
        for row, position in enumerate(positions.tolist()):
            yield chunk.take([row]), singles[position]
        return
    joined = Activations.join(parts)
    parts.clear()
    step = max(1, _VALUES_PER_PART // max(1, sum(joined.widths.values())))
    for start in range(0, len(chunk), step):
        rows = slice(start, start + step)
        yield chunk.take(rows), joined.take(positions[rows].to(joined.device))
