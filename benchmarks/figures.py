"""Timing, and figures beside their targets."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    ratio: float
    detail: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        target = f"at most {self.at_most}" if self.at_most else f"at least {self.at_least}" if self.at_least else ""
        verdict = f" (target {target}: {'met' if self.met else 'MISSED'})" if target else ""
        return f"{self.name}: {self.ratio:.2f}x{verdict}; {self.detail}"


def median_seconds(*jobs: Callable[[], object], rounds: int = 3) -> list[float]:
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
