"""The docs run as written, and the code is laid out as they say."""

import ast
import graphlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter

import grimp
import pytest

import nncov
from tests.support.outside import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml|csv)([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_commands_of_a_page_run(page, demo, cli, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / "nncov-demo")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    variables = {"__name__": "page"}
    for language, options, body in BLOCK.findall(page.read_text("utf-8")):
        if title := re.search(r'title="(.+)"', options):
            (tmp_path / title[1]).write_text(body)
        elif language == "python":
            exec(compile(body, page.name, "exec"), variables)
        else:
            for line in body.replace("\\\n", " ").splitlines():
                command = shlex.split(line, comments=True)
                stated = re.search(r"# This exits with (\d)\.", line)
                expected = int(stated[1]) if stated else 0
                if command[0] == "nncov":
                    code, *said = cli(*command[1:])
                else:
                    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
                    code, said = done.returncode, [done.stdout, done.stderr]
                assert code == expected, (command, said)


def test_the_notebook_finds_what_it_plants():
    variables = {}
    for cell in json.loads((ROOT / "docs/tutorials/first-check.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    assert len(variables["washed_out"]) > 0.8 * len(variables["weak_spot"].inputs)
    assert any("7" in gap.description for gap in variables["diagnosis"].gaps)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text("utf-8")
    assert [name for name in nncov.__all__ if f"`{name}" not in text] == ["__version__"]


def source_nodes(kind):
    for file in sorted((ROOT / "src").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, kind):
                yield node


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("nncov", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_no_class_name_is_used_twice():
    counts = Counter(node.name.lstrip("_") for node in source_nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_warnings_page_lists_exactly_the_codes_in_use():
    functions = ("ResultWarning", "self.warn", "self._task.warn")
    calls = [node for node in source_nodes(ast.Call) if ast.unparse(node.func) in functions]
    in_use = {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}
    page = (ROOT / "docs/reference/warnings.md").read_text("utf-8")
    listed = re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)
    assert sorted(listed) == sorted(in_use)
