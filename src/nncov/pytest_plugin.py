"""The pytest plug-in. pytest loads it in every project, so it imports the rest of nncov only once it is asked for."""

# pytest 6 does not export the classes in the annotations, so they must not be evaluated.
from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from nncov.errors import NncovError, escape_control_characters, option, use_option_formatter

if TYPE_CHECKING:
    from nncov.reports.report import Report
    from nncov.runs.recorder import Recorder
    from nncov.runs.run import Run

_PLUGIN_NAME = "nncov-session"
_OUTPUTS = {
    "out": "the run file",
    "html": "an HTML report",
    "json": "JSON",
    "markdown": "Markdown",
    "junit": "JUnit XML",
}
_FLAGS = ("fail_under", "fail_on", "diagnose", *_OUTPUTS)


def format_pytest_option(name: str, value: object) -> str:
    """Write an option as the plug-in's flag if it has one, and otherwise as a keyword of the fixture."""
    if name not in _FLAGS:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = "--nncov-" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nncov", "neural network coverage")
    group.addoption("--nncov", action="store_true", help="Record the models given to the nncov_record fixture.")
    group.addoption("--nncov-fail-under", action="append", metavar="NAME=VALUE", help="Fail below this. Repeatable.")
    group.addoption("--nncov-diagnose", action="store_true", help="Also report the findings of nncov check.")
    group.addoption("--nncov-fail-on", action="append", metavar="KIND,...", help="Fail on slices, gaps or leaks.")
    for name, description in _OUTPUTS.items():
        group.addoption(f"--nncov-{name}", metavar="FILE", help=f"Write {description}.")


def pytest_configure(config: pytest.Config) -> None:
    flags = {name: config.getoption(f"nncov_{name}") for name in _FLAGS}
    flags = {name: value for name, value in flags.items() if value}
    if not (config.getoption("nncov") or flags):
        return

    from nncov.config.settings import find_settings
    from nncov.runs.gates import parse_limits

    try:
        with use_option_formatter(format_pytest_option):
            settings = find_settings(config.rootpath).for_command("pytest") | flags
            parse_limits(settings.get("fail_under"), "fail_under")
            fail_on = _parse_fail_on(settings.pop("fail_on", None))
    except NncovError as error:
        raise pytest.UsageError(str(error)) from None
    # Tests may change the working folder, so the paths are fixed now.
    outputs = {name: config.invocation_params.dir / settings.pop(name) for name in _OUTPUTS if name in settings}
    fail_under = settings.pop("fail_under", None)
    if fail_on:
        settings["diagnose"] = True
    config.pluginmanager.register(CoverageSession(settings, outputs, fail_under, fail_on), _PLUGIN_NAME)


def _parse_fail_on(setting: Any) -> list[str]:
    """Return the kinds of finding that fail the session."""
    if setting is None:
        return []
    from nncov.config.coverage_options import FindingGateOptions
    from nncov.diagnosis.gates import parse_fail_on

    kinds = parse_fail_on(FindingGateOptions(fail_on=setting).fail_on)
    if "shift" in kinds:
        raise NncovError(f"{option('fail_on', 'shift')} needs new data, which only 'nncov check' takes. Leave it out.")
    return kinds


@pytest.fixture(scope="session")
def nncov_record(pytestconfig: pytest.Config) -> Callable[..., Any]:
    """`nncov_record(model, name=None, **options)` records the model's calls to the end of the session.

    The options are those of `nncov.record`. It returns the recorder, whose `label` method is always safe to call.
    """
    session = pytestconfig.pluginmanager.get_plugin(_PLUGIN_NAME)

    def start(model: Any, name: str | None = None, **options: Any) -> Any:
        return _IdleRecorder() if session is None else session.start_recording(model, name, options)

    return start


class _IdleRecorder:
    """Stands in for the recorder when pytest is run without --nncov."""

    def label(self, labels: Any) -> None:
        pass


@dataclass(frozen=True)
class _Recording:
    model: Any
    """It is kept alive, so that no other model can get its id."""
    name: str
    recorder: Recorder


class CoverageSession:
    """Records models during a pytest session, and reports and gates them at its end."""

    def __init__(
        self, defaults: dict[str, Any], outputs: dict[str, Path], fail_under: list[str] | None, fail_on: list[str]
    ) -> None:
        """`defaults` are keywords for `nncov.record`, and `outputs` are the files to write, by option name."""
        self._defaults = defaults
        self._outputs = outputs
        self._fail_under = fail_under
        self._fail_on = fail_on
        self._recordings: dict[int, _Recording] = {}
        self._open_recorders = ExitStack()
        self._runs: list[tuple[str, Run]] = []
        self._reports: dict[str, Report] = {}
        self._problem: str | None = None

    def start_recording(self, model: Any, name: str | None, options: Mapping[str, Any]) -> Recorder:
        """Return the model's recorder, which lasts to the end of the session."""
        from nncov.api.coverage import record

        if id(model) not in self._recordings:
            defaults = dict(self._defaults)
            # `record` takes only one of the two. The fixture's arguments win, and then the fitted profile.
            if "train" in options or "profile" in options:
                defaults.pop("train", None)
                defaults.pop("profile", None)
            elif "profile" in defaults:
                defaults.pop("train", None)
            recorder = self._open_recorders.enter_context(record(model, **{**defaults, **options}))
            self._recordings[id(model)] = _Recording(model, name or type(model).__name__, recorder)
        return self._recordings[id(model)].recorder

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Receive the runs of a pytest-xdist worker that has ended."""
        output = getattr(node, "workeroutput", {"nncov_problem": "A worker crashed, and its coverage is lost."})
        self._problem = self._problem or output.get("nncov_problem")
        for name, content in output.get("nncov_runs", ()):
            self._runs.append((name, _run_from_bytes(content)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        worker_output = getattr(session.config, "workeroutput", None)
        self._open_recorders.close()
        try:
            with use_option_formatter(format_pytest_option):
                for recording in self._recordings.values():
                    self._runs.append((recording.name, recording.recorder.run))
                if worker_output is None and not session.config.getoption("collectonly"):
                    self._write_reports()
        except NncovError as error:
            self._problem = str(error)
        if worker_output is not None:
            worker_output["nncov_problem"] = self._problem
            worker_output["nncov_runs"] = [(name, _run_to_bytes(run)) for name, run in self._runs]
            return
        passed = not self._problem and all(report.passed for report in self._reports.values())
        if session.exitstatus == pytest.ExitCode.OK and not passed:
            # pytest reserves 3, nncov's code for a failed gate, for its own crashes.
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from nncov.reports.report import summarize
        from nncov.reports.terminal import as_text

        for name, report in self._reports.items():
            terminalreporter.section(f"nncov: {escape_control_characters(name)}")
            terminalreporter.write(as_text(summarize(report)))
            for warning in report.warnings:
                terminalreporter.line(f"Warning: {escape_control_characters(warning)}", yellow=True)
            if not report.passed:
                terminalreporter.line("A coverage gate failed.", red=True, bold=True)
        if self._problem or not self._reports:
            terminalreporter.section("nncov")
            message = escape_control_characters(self._problem or "No model was recorded.")
            terminalreporter.line(message, red=bool(self._problem))

    def _write_reports(self) -> None:
        """Combine the runs of each model, check its gates and write its outputs."""
        from nncov.api.stored_runs import report
        from nncov.io.storage import check_replaceable
        from nncov.runs.combination import combine_repeats

        if not self._runs and (self._fail_under or self._fail_on):
            raise NncovError("No model was recorded, so the gate fails. Pass one to the nncov_record fixture.")
        runs_by_model = _group_by_model(self._runs)
        for name, runs in runs_by_model.items():
            paths = dict(self._outputs)
            if len(runs_by_model) > 1:
                suffix = re.sub(r"[^A-Za-z0-9_-]", "_", name)
                paths = {key: path.with_stem(f"{path.stem}-{suffix}") for key, path in paths.items()}
            run = combine_repeats(runs)
            if self._fail_on or run._diagnosis_data is not None:
                self._reports[name] = self._check(run, paths)
                continue
            run_file = paths.pop("out", None)
            if run_file is not None:
                check_replaceable(run_file, "run")
                run.save(run_file)
            self._reports[name] = report(run, fail_under=self._fail_under, **paths)

    def _check(self, run: Run, paths: Mapping[str, Path]) -> Report:
        """Diagnose a recording, check all gates and write the outputs."""
        from nncov.api.diagnosis import check
        from nncov.reports.report import Report

        diagnosis = check(run, fail_on=self._fail_on, fail_under=self._fail_under, **paths)
        return Report(diagnosis, diagnosis.gates)


def _group_by_model(runs: list[tuple[str, Run]]) -> dict[str, list[Run]]:
    """Group runs by name. Models of one name with different weights get their fingerprint added to it."""
    groups: dict[str, list[Run]] = {}
    fingerprints: dict[str, set[str]] = {}
    for name, run in runs:
        fingerprints.setdefault(name, set()).add(run.origin.weights)
    for name, run in runs:
        key = name if len(fingerprints[name]) == 1 else f"{name}-{run.origin.weights[:8]}"
        groups.setdefault(key, []).append(run)
    return groups


def _run_to_bytes(run: Run) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        run.save(Path(folder, "run"))
        return Path(folder, "run").read_bytes()


def _run_from_bytes(content: bytes) -> Run:
    from nncov.runs.run import Run

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run").write_bytes(content)
        return Run.load(Path(folder, "run"))
