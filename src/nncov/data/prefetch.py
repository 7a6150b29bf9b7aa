"""Prepare the next items in threads while the caller works on earlier ones."""

import contextvars
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_THREADS = 8


def map_ahead(function: Callable[[Item], Output], items: Iterable[Item], ahead: int) -> Generator[Output, None, None]:
    """Work like `map`, with results and errors in the same order, but start up to `ahead` items early."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, ahead, MAX_THREADS), thread_name_prefix="nncov-ahead")
    # Each call runs in a copy of the caller's context, so that its errors name options in the caller's terms.
    futures = (pool.submit(contextvars.copy_context().run, function, item) for item in items)
    try:
        pending = deque(itertools.islice(futures, ahead))
        while pending:
            output = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            yield output
    finally:
        # This must not wait: the garbage collector may close an abandoned reader from one of these very threads.
        pool.shutdown(wait=False, cancel_futures=True)
