"""Helpers for the tests of studies."""

import json

import nncov
from nncov.studies.registry import find_study
from tests.support import outside


def tasks_run(*arguments, **options):
    """Run a study, and return how many tasks it had to run with its result."""
    totals = [0]

    def progress(stage, done, total):
        if stage == "Tasks":
            totals.append(total)

    result = nncov.study(*arguments, progress=progress, **options)
    return totals[-1], result


def preset_jobs(name, preset):
    """Return the jobs of a preset that needs the public data."""
    study = find_study(name)
    return study.build_jobs(study.load_plan(preset, outside.shared("data")))


def file_of(folder, task, suffix):
    """Return the path of the file that the task of this name made."""
    keys = {json.loads(file.read_text()).get("name"): file.stem for file in (folder / "tasks").glob("*.json")}
    return folder / "files" / f"{keys[task]}{suffix}"


def timeless(rows):
    """Drop the one metric that is a time."""
    return [row for row in rows if (row.get("kind"), row.get("metric")) != ("attack", "cc")]
