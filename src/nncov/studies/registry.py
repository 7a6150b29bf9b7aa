"""Lists the studies by their command names. A new study needs an entry here, and a TOML file in presets/."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nncov.errors import UsageError, suggest_choice
from nncov.studies import depth, diversity, faults, fuzzing, suite_orderings
from nncov.studies.common.folder import Row
from nncov.studies.common.jobs import Job
from nncov.studies.common.plan import PlanLike, StudyPlan, load_plan
from nncov.studies.common.plan_schema import StudyParameters
from nncov.studies.common.presentation import Presentation
from nncov.studies.correlation import analyses, grid


@dataclass(frozen=True)
class StudyDefinition:
    """A definition says what a study's plan holds, which jobs the plan leads to, and how their rows are shown."""

    name: str
    title: str
    parameters: type[StudyParameters]
    build_jobs: Callable[[StudyPlan[Any]], list[Job]]
    present: Callable[[Sequence[Row], str], Presentation]
    """Derives the tables and figures from the rows alone, with a method of correlation."""
    unique_column: str
    """A column that only this study's table has."""

    def load_plan(self, preset: str, data_folder: Path | None, user_plan: PlanLike | None = None) -> StudyPlan[Any]:
        """Read one of this study's presets, and apply the user's plan to it."""
        return load_plan(self.name, self.parameters, preset, data_folder, user_plan)


STUDIES = (
    StudyDefinition(
        name="depth",
        title="Coverage against depth",
        parameters=depth.DepthParameters,
        build_jobs=depth.build_jobs,
        present=lambda rows, _: depth.present(rows),
        unique_column="sweep",
    ),
    StudyDefinition(
        name="diversity",
        title="Coverage against diversity",
        parameters=diversity.DiversityParameters,
        build_jobs=diversity.build_jobs,
        present=suite_orderings.present_diversity,
        unique_column="sources",
    ),
    StudyDefinition(
        name="faults",
        title="Coverage against faults",
        parameters=faults.FaultsParameters,
        build_jobs=faults.build_jobs,
        present=lambda rows, _: suite_orderings.present_faults(rows),
        unique_column="wrong",
    ),
    StudyDefinition(
        name="fuzzing",
        title="Coverage as a fuzzer's guide",
        parameters=fuzzing.FuzzingParameters,
        build_jobs=fuzzing.build_jobs,
        present=lambda rows, _: fuzzing.present(rows),
        unique_column="guide",
    ),
    StudyDefinition(
        name="correlation",
        title="Coverage against robustness",
        parameters=grid.CorrelationParameters,
        build_jobs=grid.build_jobs,
        present=analyses.present,
        unique_column="variant",
    ),
)


def find_study(name: str) -> StudyDefinition:
    """Return the study that has this command name."""
    by_name = {study.name: study for study in STUDIES}
    if name not in by_name:
        raise UsageError(f"Unknown study '{name}'. {suggest_choice(name, by_name)}")
    return by_name[name]
