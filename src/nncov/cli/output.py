"""Where a command's words go: results to standard output, progress and warnings to standard error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from nncov.data.findings_folder import MANIFEST
from nncov.errors import NncovError, UsageError, describe_error
from nncov.findings.folder import CHECKPOINT
from nncov.io.files import PathLike, check_document, check_writable, write_text
from nncov.io.user_code import load_module
from nncov.reports.summary import Summary
from nncov.reports.terminal import LOG_WIDTH, plain, renderable
from nncov.reports.text import json_text

if TYPE_CHECKING:
    from nncov.reports.report import Report
    from nncov.runs.comparison import Diff

STANDARD_OUTPUT = "-"
GATE_FAILED, INTERRUPTED = 3, 130


class Output:
    """Checks every destination when it is made, before any work is done."""

    def __init__(
        self,
        json: str | None,
        quiet: bool,
        writes: Iterable[PathLike | None] = (),
        reads: Iterable[Any] = (),
        folder: Path | None = None,
    ) -> None:
        """Of `writes`, those given as text are documents, and those given as paths are binary files.

        The files of a findings `folder` count as taken.
        """
        self._json, self._remark = json, ""
        reads = [*reads, *(folder / name for name in (MANIFEST, CHECKPOINT) if folder)]
        named = [path for path in (json, *writes) if path is not None]
        if named.count(STANDARD_OUTPUT) > 1:
            raise UsageError("Only one output can go to standard output. Give the others file names.")
        self._quiet, self._piped = quiet, STANDARD_OUTPUT in named
        taken = {Path(path).resolve() for path in _paths(reads)}
        taken |= {sheet for folder in taken if folder.is_dir() for sheet in folder.glob("*.[ct]sv") if _is_sheet(sheet)}
        for name in (name for name in named if name != STANDARD_OUTPUT):
            path = Path(name)
            if path.resolve() in taken:
                raise NncovError(
                    f"{path} is named twice, and writing it would lose what it holds. Choose another name."
                )
            taken.add(path.resolve())
            (check_document if isinstance(name, str) else check_writable)(path)

    @contextmanager
    def working(self, plugins: Iterable[str] | None = None) -> Iterator[Callable[[str, int, int | None], None]]:
        """Gives a progress callback. What the user's own code prints goes to standard error."""
        columns = (
            TextColumn("{task.description:<9}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[remark]}", markup=False),
        )
        silent = self._quiet or not sys.stderr.isatty()
        bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=silent)
        tasks: dict[str, TaskID] = {}

        def report(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                bar.start()
                tasks[stage], self._remark = bar.add_task(stage, total=total, completed=done, remark=""), ""
            bar.update(tasks[stage], completed=done, total=total, remark=self._remark)

        with redirect_stdout(sys.stderr):
            for plugin in plugins or ():
                load_module(plugin)
            try:
                yield report
            finally:
                if not silent:
                    bar.stop()

    def remark(self, text: str) -> None:
        """Shown beside the current progress bar."""
        self._remark = text

    def text(self, destination: PathLike, text: str) -> None:
        if str(destination) == STANDARD_OUTPUT:
            with _printing():
                sys.stdout.write(text)
        else:
            write_text(destination, text)

    def result(self, values: Mapping[str, Any], summary: Summary | str, warnings: Iterable[str] = ()) -> None:
        if self._json is not None:
            self.text(self._json, json_text(values))
        self.say(summary)
        for warning in warnings:
            complain("Warning", warning, "yellow")

    def documents(self, result: "Report | Diff", **destinations: str | None) -> None:
        """Write the result in each form that has a destination, show it, and exit with 3 if a gate failed."""
        from nncov.reports.report import documents, outline
        from nncov.reports.text import gate_text

        for form, text in documents(result, [form for form, path in destinations.items() if path]).items():
            self.text(destinations[form] or "", text)
        shown = outline(result)
        self.result(result.to_dict(), shown, shown.warnings)
        for gate in result.gates:
            if not gate.passed:
                complain("Gate failed", gate_text(gate), "red")
        if not result.passed:
            raise typer.Exit(GATE_FAILED)

    def say(self, what: Summary | str) -> None:
        if not (self._quiet or self._piped):
            console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH, highlight=False)
            with _printing():
                console.print(
                    plain(what) if isinstance(what, str) else renderable(what), soft_wrap=isinstance(what, str)
                )


@contextmanager
def _printing() -> Iterator[None]:
    """Standard output may be a file on a full disk."""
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


def complain(word: str, message: str, colour: str) -> None:
    Console(stderr=True).print(plain(f"{word}: ", f"bold {colour}") + plain(message), soft_wrap=True)


def _is_sheet(path: Path) -> bool:
    from nncov.data.folder import SHEETS

    return path.name.lower() in SHEETS


def _paths(values: Iterable[Any]) -> Iterator[PathLike]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _paths(value)
        elif isinstance(value, Mapping):
            yield from _paths(item for item in value.values() if isinstance(item, Path | list))
        elif isinstance(value, str | Path):
            yield from (value, str(value).rpartition(":")[0] or value)
