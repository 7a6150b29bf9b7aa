"""Prints for a command: results go to standard output, and progress and warnings to standard error."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from nncov.errors import NncovError, describe_error
from nncov.reports.summary import Summary
from nncov.reports.terminal import LOG_WIDTH, literal_text, render_summary


class Terminal:
    """Shows one command's progress, summary and warnings."""

    def __init__(self, show_progress: bool, show_summary: bool) -> None:
        self._show_summary = show_summary
        self._bars = Progress(
            TextColumn("{task.description:<9}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            disable=not (show_progress and sys.stderr.isatty()),
        )
        self._stages: dict[str, TaskID] = {}
        self._status = ""

    @contextmanager
    def working(self) -> Iterator[None]:
        """Send what the user's own code prints to standard error, and remove the progress bars afterwards."""
        with redirect_stdout(sys.stderr):
            try:
                yield
            finally:
                if not self._bars.disable:
                    self._bars.stop()

    def report_progress(self, stage: str, done: int, total: int | None) -> None:
        """Move a stage's progress bar. This is the `progress` callback of the public functions."""
        if stage not in self._stages:
            self._bars.start()
            self._stages[stage] = self._bars.add_task(stage, total=total, completed=done, status="")
            self._status = ""
        self._bars.update(self._stages[stage], completed=done, total=total, status=self._status)

    def set_status(self, text: str) -> None:
        """Show text beside the current progress bar."""
        self._status = text

    def show(self, summary: Summary | str, warnings: Iterable[str] = ()) -> None:
        """Print a summary, unless it was turned off, and then the warnings."""
        if self._show_summary:
            console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH, highlight=False)
            with _flush_standard_output():
                if isinstance(summary, str):
                    console.print(literal_text(summary), soft_wrap=True)
                else:
                    console.print(render_summary(summary))
        for warning in warnings:
            print_problem("Warning", warning, "yellow")


def print_document(text: str) -> None:
    """Write text to standard output exactly as it is."""
    with _flush_standard_output():
        sys.stdout.write(text)


def print_problem(kind: str, message: str, colour: str) -> None:
    """Print a line such as "Warning: ..." to standard error."""
    Console(stderr=True).print(literal_text(f"{kind}: ", f"bold {colour}") + literal_text(message), soft_wrap=True)


@contextmanager
def _flush_standard_output() -> Iterator[None]:
    """Flush standard output after the block, and explain a failure, because it may be a file on a full disk."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # What is still in the buffer would fail once more as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise NncovError(
            f"Cannot write to standard output: {describe_error(error)}. What it holds is incomplete."
        ) from error
