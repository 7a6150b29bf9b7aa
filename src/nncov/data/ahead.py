"""Work done in threads while the caller is busy with earlier results."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

MAX_THREADS = 8


def map_ahead(function: Callable[[A], B], items: Iterable[A], ahead: int) -> Generator[B, None, None]:
    """As `map`, with results and errors in the same order, but up to `ahead` items are begun early."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, ahead, MAX_THREADS), thread_name_prefix="nncov-ahead")
    begun = (pool.submit(function, item) for item in items)
    try:
        waiting = deque(itertools.islice(begun, ahead))
        while waiting:
            result = waiting.popleft().result()
            waiting.extend(itertools.islice(begun, 1))
            yield result
    finally:
        # No waiting: the garbage collector may close an abandoned reader from one of these very threads.
        pool.shutdown(wait=False, cancel_futures=True)
