"""Goes on with smaller batches when the device runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

import torch

from nncov.errors import NncovError

T = TypeVar("T")

# Only CUDA's allocator has an error type of its own.
_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "failed to allocate memory")


class OutOfMemory(NncovError):
    def __init__(self, inputs: int) -> None:
        remedy = "Lower --batch-size." if inputs > 1 else "Use a --device with more memory, or smaller inputs."
        super().__init__(f"Out of memory at {inputs} input{'s' * (inputs > 1)}. {remedy}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, NncovError):
        return isinstance(error, OutOfMemory)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error).lower() for p in _PHRASES)


class Halving:
    """Remembers the size that fits, so that the price of failing is paid once."""

    def __init__(self) -> None:
        self.most: int | None = None

    def __call__(self, work: Callable[[slice], T], count: int) -> list[T]:
        """What `work` gives for consecutive parts of `count` rows."""
        results, start = [], 0
        while start < count:
            size = min(self.most or count, count - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise OutOfMemory(1) from error
                # The next try comes after this block, once the error has let go of the failed pass's tensors.
                self.most = size // 2
        return results
