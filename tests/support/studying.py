"""Helpers for the tests of studies."""

import json

import nncov


def tasks_run(*arguments, **more):
    """How many tasks a study had to run, and its result."""
    totals = [0]
    result = nncov.study(*arguments, progress=lambda stage, _, n: stage == "Tasks" and totals.append(n), **more)
    return totals[-1], result


def file_of(folder, task, suffix):
    keys = {json.loads(file.read_text()).get("name"): file.stem for file in (folder / "tasks").glob("*.json")}
    return folder / "files" / f"{keys[task]}{suffix}"


def timeless(rows):
    """Without the one metric that is a time."""
    return [row for row in rows if (row.get("kind"), row.get("metric")) != ("attack", "cc")]
