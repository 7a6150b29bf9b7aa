"""What starting costs, judged by the modules that get loaded."""

import subprocess
import sys

import pytest

from nncov.cli.app import COMMANDS
from tests.support.outside import ROOT

RUN = str(ROOT / "tests/fixtures/format-1.nncov")
MODELS = {"torch", "scipy", "sklearn", "pandas", "dask", "nncov.models", "nncov.capture.extractor"}


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (None, {*MODELS, "numpy", "rich", "typer"}),
        (["--help"], {*MODELS, "numpy", "rich", "PIL", "jinja2", "pydantic"}),
        (
            ["report", RUN, "--html", "a", "--markdown", "b", "--junit", "c", "--json", "d"],
            {*MODELS, "nncov.api.search"},
        ),
    ],
    ids=["import", "help", "report"],
)
def test_only_what_is_needed_is_loaded(words, unwanted, tmp_path):
    work = f"from nncov.cli.app import main; assert main({words}) == 0" if words else "import nncov"
    script = f"{work}; import sys; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert unwanted & set(done.stderr.split()) == set()


def test_the_overview_describes_every_command_and_a_slip_gets_a_hint(cli):
    code, said, _ = cli("--help")
    assert code == 0 and all(f"\n  {name} " in said for name in COMMANDS)
    assert "Needs no download." in " ".join(said.split())
    assert cli("measur")[0] == cli()[0] == 2
    assert cli("--", "report", RUN)[1] == cli("report", RUN)[1] != ""


@pytest.mark.parametrize("command", ["measure", "diff", "fuzz"])
def test_help_is_plain_ascii(cli, command):
    code, text, _ = cli(command, "--help")
    assert code == 0 and text.isascii() and "<bool>" not in text and "Output:" in text
