"""Texts run in batches of about one length, so that little is padding, and come back in their order."""

from collections.abc import Iterator, Sequence

import torch

from nncov.capture.activations import Activations
from nncov.data.batch import Batch

CPU_TOKENS, DEVICE_TOKENS = 1024, 8192

_VALUES_PER_PART = 2**22
Part = tuple[Batch, Activations]


def batches_by_length(lengths: Sequence[int], size: int | None, device: torch.device) -> Iterator[list[int]]:
    """Rows for each batch: `size` of them, or as many as fit a budget of tokens once padded."""
    budget, rows = CPU_TOKENS if device.type == "cpu" else DEVICE_TOKENS, list[int]()
    for row in sorted(range(len(lengths)), key=lambda row: lengths[row]):
        if rows and (len(rows) == size if size else (len(rows) + 1) * lengths[row] > budget):
            yield rows
            rows = []
        rows.append(row)
    yield rows


def restore_order(chunk: Batch, order: list[int], parts: list[Activations]) -> Iterator[Part]:
    """`parts` hold the rows `order` of the chunk. What comes back holds a bounded number of values."""
    places = torch.tensor(order).argsort()
    if not all(parts[0].fits(part) for part in parts):
        singles = [part.take(slice(row, row + 1)) for part in parts for row in range(len(part))]
        yield from ((chunk.take([row]), singles[at]) for row, at in enumerate(places.tolist()))
        return
    whole = Activations.join(parts)
    parts.clear()
    step = max(1, _VALUES_PER_PART // max(1, sum(whole.widths.values())))
    for start in range(0, len(chunk), step):
        yield chunk.take(slice(start, start + step)), whole.take(places[start : start + step].to(whole.device))
