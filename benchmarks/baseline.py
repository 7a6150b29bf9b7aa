"""The fastest plain inference loop, which every speed target is measured against.

Each timing runs in a fresh process, on all cores. In one process, the earlier job would leave the allocator and the
thread pools in a state that speeds up or slows down the later one.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nncov.cli.commands import keep_freed_memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Job = Callable[[], float]
"""A top-level function, or a partial of one, that prepares its work and returns the seconds that the work took."""
Loader = Callable[[], tuple[nn.Module, Tensor]]
"""A top-level function that returns a module and its inputs, which are already normalised floats."""


@dataclass(frozen=True)
class PlainLoop:
    """Says how the fastest loop runs, and holds the job that times it over all inputs."""

    description: str
    job: Job


@dataclass(frozen=True)
class WithDefaultAllocator:
    """Wraps a job that runs as a call from Python does, where nncov leaves the allocator alone."""

    job: Job

    def __call__(self) -> float:
        return self.job()


def in_fresh_process(job: Callable[[], Any]) -> Any:
    """Run a job in a new interpreter, and return its result.

    The allocator is set as nncov's command line sets it, for the plain loop too, which is faster so.
    """
    initializer = None if isinstance(job, WithDefaultAllocator) else keep_freed_memory
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
        return pool.submit(job).result()


def fresh_median_seconds(*jobs: Job, rounds: int = 3) -> list[float]:
    """Return each job's median. The jobs take turns, so that a slow spell of the machine falls on all of them."""
    times = [[in_fresh_process(job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def choose_fastest(candidates: dict[str, Callable[..., float]], trial_inputs: int) -> PlainLoop:
    """Try each candidate on a few inputs. A candidate takes the number of inputs to run, or None for all."""
    seconds = {name: in_fresh_process(partial(job, trial_inputs)) for name, job in candidates.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    return PlainLoop(fastest, partial(candidates[fastest], None))


def fastest_image_loop(load: Loader, batch_sizes: Sequence[int], trial_inputs: int) -> PlainLoop:
    """Find the best batch size and memory format for a model of images."""
    candidates = {
        f"at batch {size}, {'channels last' if channels_last else 'channels first'}": partial(
            time_image_loop, load, size, channels_last
        )
        for size in batch_sizes
        for channels_last in (False, True)
    }
    return choose_fastest(candidates, trial_inputs)


def time_image_loop(load: Loader, batch_size: int, channels_last: bool, limit: int | None) -> float:
    """Time a loop that does nothing but predict, after one batch to warm up."""
    module, inputs = load()
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    module = module.eval().to(DEVICE, memory_format=memory_format)
    batches = inputs[:limit].contiguous(memory_format=memory_format).split(batch_size)
    with torch.inference_mode():
        module(batches[0].to(DEVICE))
        return seconds_of(lambda: [module(batch.to(DEVICE)).argmax(1).cpu() for batch in batches])
