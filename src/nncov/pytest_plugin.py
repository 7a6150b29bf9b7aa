"""The pytest plugin. Without --nncov it does nothing, and imports neither torch nor numpy."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from nncov.errors import NncovError

if TYPE_CHECKING:
    from nncov.reports.report import Report
    from nncov.runs.recording_session import Recorders
    from nncov.runs.run import Run

_PLUGIN = "nncov-session"
_OUTPUTS = {
    "out": "the run file",
    "html": "an HTML report",
    "json": "JSON",
    "markdown": "Markdown",
    "junit": "JUnit XML",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nncov", "neural network coverage")
    group.addoption("--nncov", action="store_true", help="Record the models given to the nncov_record fixture.")
    group.addoption("--nncov-fail-under", action="append", metavar="NAME=VALUE", help="Fail below this. Repeatable.")
    for name, what in _OUTPUTS.items():
        group.addoption(f"--nncov-{name}", metavar="FILE", help=f"Write {what}.")


def pytest_configure(config: pytest.Config) -> None:
    flags = {name: value for name in ("fail_under", *_OUTPUTS) if (value := config.getoption(f"nncov_{name}"))}
    if config.getoption("nncov") or flags:
        from nncov.config.settings import find_settings
        from nncov.runs.gates import parse_limits

        try:
            settings = {**find_settings(config.rootpath).for_command("pytest"), **flags}
            parse_limits(settings.get("fail_under"), "--nncov-fail-under")
        except NncovError as error:
            raise pytest.UsageError(str(error)) from None
        for name in _OUTPUTS.keys() & settings.keys():  # Tests may change the working folder.
            settings[name] = config.invocation_params.dir / settings[name]
        config.pluginmanager.register(CoverageSession(settings), _PLUGIN)


class _Off:
    """What `nncov_record` returns without --nncov."""

    def label(self, labels: Any) -> None:
        pass


@pytest.fixture(scope="session")
def nncov_record(pytestconfig: pytest.Config) -> Callable[..., Any]:
    """`nncov_record(model, name=None, **options)` records the model's calls to the end of the session.

    The options are those of `nncov.record`. It returns the recorder, whose `label` method is always safe to call.
    """
    session = pytestconfig.pluginmanager.get_plugin(_PLUGIN)

    def start(model: Any, name: str | None = None, **options: Any) -> Any:
        return _Off() if session is None else session.recorders().start(model, name, options)

    return start


class CoverageSession:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._recorders: Recorders | None = None
        self._runs: list[tuple[str, Run]] = []
        self._reports: dict[str, Report] = {}
        self._problem: str | None = None

    def recorders(self) -> "Recorders":
        from nncov.runs.recording_session import Recorders

        self._recorders = self._recorders or Recorders(self._settings)
        return self._recorders

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist, each worker sends its runs when it ends."""
        from nncov.runs.run import Run

        output = getattr(node, "workeroutput", {"nncov_problem": "A worker crashed, and its coverage is lost."})
        self._problem = self._problem or output.get("nncov_problem")
        for name, content in output.get("nncov_runs", ()):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "run").write_bytes(content)
                self._runs.append((name, Run.load(Path(folder, "run"))))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        output = getattr(session.config, "workeroutput", None)
        try:
            self._runs += self._recorders.finish() if self._recorders else ()
            if output is None and not session.config.getoption("collectonly"):
                self._conclude()
        except NncovError as error:
            self._problem = str(error)
        if output is not None:
            output["nncov_problem"] = self._problem
            output["nncov_runs"] = [(name, _content(run)) for name, run in self._runs]
        elif session.exitstatus == pytest.ExitCode.OK and (
            self._problem or not all(report.passed for report in self._reports.values())
        ):
            # pytest reserves 3, nncov's code for a failed gate, for its own crashes.
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from nncov.errors import escape_control_characters
        from nncov.reports.report import outline
        from nncov.reports.terminal import as_text

        for name, report in self._reports.items():
            terminalreporter.section(f"nncov: {escape_control_characters(name)}")
            terminalreporter.write(as_text(outline(report)))
            for warning in report.run.warnings:
                terminalreporter.line(f"Warning: {escape_control_characters(warning)}", yellow=True)
            if not report.passed:
                terminalreporter.line("A coverage gate failed.", red=True, bold=True)
        if self._problem or not self._reports:
            terminalreporter.section("nncov")
            terminalreporter.line(
                escape_control_characters(self._problem or "No model was recorded."), red=bool(self._problem)
            )

    def _conclude(self) -> None:
        from nncov.io.storage import check_replaceable
        from nncov.reports.report import report
        from nncov.runs.combination import combine_repeats

        if not self._runs and self._settings.get("fail_under"):
            raise NncovError("No model was recorded, so the gate fails. Pass one to the nncov_record fixture.")
        groups: dict[str, dict[str, list[Run]]] = {}
        for name, run in self._runs:
            groups.setdefault(name, {}).setdefault(run.origin.weights, []).append(run)
        named = {
            name if len(versions) == 1 else f"{name}-{weights[:8]}": runs
            for name, versions in groups.items()
            for weights, runs in versions.items()
        }
        for name, runs in named.items():
            paths = {key: self._settings[key] for key in _OUTPUTS if key in self._settings}
            if len(named) > 1:
                paths = {
                    key: path.with_stem(f"{path.stem}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}")
                    for key, path in paths.items()
                }
            run = combine_repeats(runs)
            if out := paths.pop("out", None):
                check_replaceable(out, "run")
                run.save(out)
            self._reports[name] = report(run, fail_under=self._settings.get("fail_under"), **paths)


def _content(run: "Run") -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        run.save(Path(folder, "run"))
        return Path(folder, "run").read_bytes()
