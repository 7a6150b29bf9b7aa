"""Runs a command: calls the public function of the same name, and prints its result."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

import nncov
from nncov.api.calls import binary_outputs, check_named_once
from nncov.cli.terminal import Terminal, print_document, print_problem
from nncov.config.commands import COMMAND_OPTIONS
from nncov.config.declarations import Options, SharedSetting, declarations
from nncov.diagnosis.results import Diagnosis
from nncov.errors import NncovError, UsageError, format_count
from nncov.findings.folder import REPORT
from nncov.reports.attacks import attack_summary, defence_summary
from nncov.reports.campaigns import campaign_summary, replay_summary, status_line
from nncov.reports.diagnosis_summary import diagnosis_summary
from nncov.reports.report import Report, summarize
from nncov.reports.robustness import robustness_summary
from nncov.reports.summaries import layer_summary, ranking_summary, subset_summary
from nncov.reports.summary import Summary, assumption_section
from nncov.reports.sweeps import sweep_summary
from nncov.reports.text import describe_gate, format_percent
from nncov.results import Assumption
from nncov.runs.run import Run

STANDARD_OUTPUT = "-"
EXIT_GATE_FAILED = 3
EXIT_INTERRUPTED = 130

Printer = Callable[[Terminal, Any, Any], None]
"""Prints a command's result, given the terminal, the result and the options. It may exit with a code."""


def run_command(command: str, keywords: dict[str, Any]) -> None:
    """Call a command's function with the keywords that its flags and settings stand for, and print the result."""
    options_class = COMMAND_OPTIONS[command]
    piped = _capture_standard_output(options_class, keywords)
    options: Any = options_class.parse(keywords)
    # A Python caller may mean to replace an input with the result. In a shell that is nearly always a slip.
    check_named_once(options, binary_outputs(options))

    terminal = Terminal(show_progress=not options.quiet, show_summary=not options.quiet and piped is None)
    if "progress" in declarations(options_class):
        keywords["progress"] = terminal.report_progress
    if "watch" in declarations(options_class) and not options.sweep:
        keywords["watch"] = lambda counts: terminal.set_status(status_line(counts))
    keep_freed_memory()
    with terminal.working():
        result = _call_function(command, keywords)
    if piped is not None:
        print_document(piped.getvalue())
    _PRINTERS[command](terminal, result, options)


def _capture_standard_output(options_class: type[Options], keywords: dict[str, Any]) -> io.StringIO | None:
    """Replace the destination "-" with a buffer, and return that, because the library never prints."""
    names = [
        name
        for name, value in keywords.items()
        if declarations(options_class)[name].notation.path_kind == "document"
        and value in (STANDARD_OUTPUT, SharedSetting(STANDARD_OUTPUT))
    ]
    if len(names) > 1:
        raise UsageError("Only one output can go to standard output. Give the others file names.")
    if not names:
        return None
    buffer = io.StringIO()
    keywords[names[0]] = buffer
    return buffer


def keep_freed_memory() -> None:
    """Make glibc keep large blocks, instead of handing them back for every forward pass to fault in again.

    It raises its mmap and trim thresholds to the largest block that it has seen freed, up to 32 MiB. This block is
    never touched, so it costs nothing. The change is process-wide, which is why the library does not make it.
    """
    bytes(31 * 2**20)


def _call_function(command: str, keywords: dict[str, Any]) -> Any:
    function = getattr(nncov, command)
    if command == "combine":
        return function(*keywords.pop("runs"), **keywords)
    if command == "rank":
        if ("run" in keywords) == ("model" in keywords) or ("model" in keywords) != ("test" in keywords):
            raise UsageError("Give both --model and --test, or a run file in place of both.")
        if "run" in keywords:
            return function(keywords.pop("run"), **keywords)
    return function(**keywords)


def _summary_printer(make_summary: Callable[[Any], Summary]) -> Printer:
    """Return a printer that shows a result's summary and warnings, and nothing else."""
    return lambda terminal, result, options: terminal.show(make_summary(result), result.warnings)


def _print_gated(terminal: Terminal, result: Any, options: Any) -> None:
    summary = summarize(Report(result, result.gates) if isinstance(result, Run) else result)
    terminal.show(summary, summary.warnings)
    _exit_if_gates_failed(result)


def _exit_if_gates_failed(result: Any) -> None:
    for gate in result.gates:
        if not gate.passed:
            print_problem("Gate failed", describe_gate(gate), "red")
    if not result.passed:
        raise typer.Exit(EXIT_GATE_FAILED)


def _print_demo(terminal: Terminal, diagnosis: Diagnosis, options: Any) -> None:
    from nncov.api.demo import CHECK_PAGE  # The demo imports torch, which commands on stored runs do not need.

    folder = Path(options.out)
    failures = nncov.Campaign.load(folder / "findings").distinct_failures
    terminal.show(diagnosis_summary(diagnosis), diagnosis.warnings)
    terminal.show("")
    terminal.show("The demo washed out a fifth of the test images and left out the sevens, without telling check.")
    terminal.show(f"To see what it found, open {folder / CHECK_PAGE}")
    terminal.show(f"A short fuzzing campaign found {failures} distinct failures: {folder / 'findings' / REPORT}")


def _print_profile(terminal: Terminal, profile: Any, options: Any) -> None:
    terminal.show(f"Wrote {options.profile}, fitted on {profile.inputs:,} inputs.", profile.warnings)
    _print_assumptions(terminal, profile.assumptions)


def _print_assumptions(terminal: Terminal, assumptions: Sequence[Assumption]) -> None:
    """Print the assumptions of a result whose summary is a single line."""
    for line in assumption_section(assumptions).lines:
        terminal.show(f"Assumption: {line}")


def _print_witness(terminal: Terminal, pair: tuple[int, int] | None, options: Any) -> None:
    if pair is None:
        terminal.show("No pair of inputs meets it.")
    elif pair[0] == pair[1]:
        terminal.show(f"Input {pair[0]} and its original.")
    else:
        terminal.show(f"Inputs {pair[0]} and {pair[1]}.")


def _print_sweep(terminal: Terminal, sweep: Any, options: Any) -> None:
    terminal.show(sweep_summary(sweep), sweep.warnings)
    terminal.show("")
    terminal.show(f"For the plots and examples, open {Path(options.out, REPORT)}")
    _exit_if_gates_failed(sweep)


def _print_campaign(terminal: Terminal, campaign: Any, options: Any) -> None:
    if options.sweep:
        _print_sweep(terminal, campaign, options)
        return
    terminal.show(campaign_summary(campaign), campaign.warnings)
    terminal.show("")
    terminal.show(f"To see the findings, open {Path(options.out, REPORT)}")
    if campaign.stop_reason == "interrupted":
        raise typer.Exit(EXIT_INTERRUPTED)


def _print_replay(terminal: Terminal, replay: Any, options: Any) -> None:
    terminal.show(replay_summary(replay), replay.warnings)
    if not replay.passed:
        raise typer.Exit(EXIT_GATE_FAILED)


def _print_training(terminal: Terminal, training: Any, options: Any) -> None:
    inputs = format_count(training.inputs, "input")
    summary = f"Trained {training.model.name} on {inputs} for {format_count(training.epochs, 'epoch')}"
    if training.accuracy is not None:
        summary += f": accuracy {format_percent(training.accuracy, 2)} on the {training.accuracy_on} data"
    terminal.show(f"{summary}. Wrote {options.out}", training.warnings)
    _print_assumptions(terminal, training.assumptions)


def _print_study(terminal: Terminal, study: Any, options: Any) -> None:
    terminal.show(study._summary(), study.warnings)
    if study.failures:
        task, error = next(iter(study.failures.items()))
        tasks = format_count(len(study.failures), "task")
        raise NncovError(f"{tasks} failed, and will be tried again next time. {task}: {error}")
    terminal.show("")
    terminal.show(f"For the plots, open {Path(options.out, REPORT)}")


_PRINTERS: dict[str, Printer] = {
    "demo": _print_demo,
    "layers": _summary_printer(layer_summary),
    "check": _print_gated,
    "fit": _print_profile,
    "measure": _print_gated,
    "combine": _print_gated,
    "report": _print_gated,
    "diff": _print_gated,
    "witness": _print_witness,
    "rank": _summary_printer(ranking_summary),
    "minimize": _summary_printer(subset_summary),
    "fuzz": _print_campaign,
    "replay": _print_replay,
    "attack": _summary_printer(attack_summary),
    "robustness": _summary_printer(robustness_summary),
    "defence": _summary_printer(defence_summary),
    "train": _print_training,
    "study": _print_study,
    "audit": _summary_printer(lambda audit: audit._summary()),
    "correlate": _summary_printer(lambda correlations: correlations._summary()),
}
