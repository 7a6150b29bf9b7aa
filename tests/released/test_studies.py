"""Folders that the released code wrote for the smoke preset of each study. No task is run here."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import nncov
from tests.released.support import STORED, STUDIES, cli_json


def unpack(name):
    with zipfile.ZipFile(STORED / "studies" / f"{name}.zip") as archive:
        archive.extractall("study")


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def refuse_to_work(stage, done, total):
    if stage == "Tasks" and total:
        pytest.fail(f"{total} finished tasks would run again.")


@pytest.mark.parametrize("name", STUDIES)
def test_finished_tasks_do_not_run_again(name, as_released):
    """A task's key hashes the name of its function and its arguments, among them the bytes of the preset's data."""
    unpack(name)
    before = read_rows("study/results.csv")
    Path("study/results.csv").unlink()
    study = nncov.study(name, "study", preset="smoke", device="cpu", progress=refuse_to_work)
    assert not study.failures
    after = read_rows("study/results.csv")
    assert len(study.rows) == len(after) == len(before)
    assert [row["task"] for row in after] == [row["task"] for row in before]
    assert [float(row["value"] or 0) for row in after] == pytest.approx([float(row["value"] or 0) for row in before])
    tables = {path.name: read_rows(path) for path in Path("study").glob("*.csv")}
    as_released(
        {file: {f"column {title}": True for title in rows[0]} for file, rows in tables.items() if rows}, "columns"
    )
    as_released({table: len(rows) for table, rows in study.tables.items()}, "lengths")
    as_released(json.loads(Path("study/results.json").read_text(encoding="utf-8")), "JSON", only_types=True)
    assert Path("study/report.html").exists()


def test_table_alone_is_enough_to_go_on():
    unpack("faults")
    shutil.rmtree("study/tasks")
    Path("study/study.json").unlink()
    rows = read_rows("study/results.csv")
    assert len(nncov.study("faults", "study", preset="smoke", progress=refuse_to_work).rows) == len(rows)


@pytest.mark.parametrize("name", ["depth", "fuzzing"])
def test_redraw(name, as_released):
    unpack(name)
    shutil.rmtree("study/tasks")
    found = cli_json("study", name, "--redraw", "--out", "study")
    as_released({"rows": found["rows"][:10], "tables": {key: rows[:10] for key, rows in found["tables"].items()}})
    assert any(Path("study/figures").iterdir())
