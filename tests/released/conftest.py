"""These tests hold nncov to the names, files and results of its first release. generate.py says how they were made."""

import json
import shutil
import sys
from functools import cache

import pytest

from tests.released.support import EXPECTED, STORED, differences, expectation, plain, types


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Runs each test among copies of the inputs, with the files that the released code wrote under released/."""
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "released", tmp_path / "released")
    (tmp_path / ".git").mkdir()  # The search for a settings file ends here.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@cache
def _expected(subject):
    return json.loads((EXPECTED / f"{subject}.json").read_text(encoding="utf-8"))


def _without(value, corrected):
    """Leaves out the criteria whose released values were wrong, and have been corrected."""
    if not corrected:
        return value
    return {**value, "criteria": [item for item in value["criteria"] if item["label"] not in corrected]}


@pytest.fixture
def as_released(request):
    """Asserts that a value holds all that the released code gave at the same place. Additions are allowed.

    Values are filed under the test's name, so a test cannot be renamed without its entry in expected/.
    """
    subject = request.path.stem.removeprefix("test_")
    recorder = request.config.pluginmanager.get_plugin("released-recorder")

    def check(value, part=None, *, tolerance=1e-3, only_types=False, corrected=()):
        key = request.node.name if part is None else f"{request.node.name}: {part}"
        value = plain(value)
        if recorder is not None:
            recorder.keep(subject, key, types(value) if only_types else expectation(value))
            return
        found = list(differences(_without(_expected(subject)[key], corrected), _without(value, corrected), tolerance))
        assert not found, "\n".join([f"{key} differs from the release in {len(found)} places:", *found[:20]])

    return check
