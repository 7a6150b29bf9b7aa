"""Measure what a test set exercises in a neural network.

Names load on first use, so that importing nncov does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nncov.errors import CannotFit, NncovError, UsageError
from nncov.version import __version__

if TYPE_CHECKING:
    from nncov.activations import Activations
    from nncov.adversarial.attacking import attack
    from nncov.adversarial.defending import defence
    from nncov.adversarial.estimating import robustness
    from nncov.criteria.base import Criterion
    from nncov.criteria.hits import Hits
    from nncov.criteria.reference import Reference
    from nncov.criteria.registry import register
    from nncov.criteria.share import ShareCriterion
    from nncov.demonstration import demo
    from nncov.findings.campaign import Campaign
    from nncov.findings.replaying import replay
    from nncov.fuzzing.driver import fuzz
    from nncov.fuzzing.mutators.base import Mutator
    from nncov.fuzzing.mutators.rows import RowMutator
    from nncov.fuzzing.mutators.text import TextMutator
    from nncov.models.loading import load_model
    from nncov.recording.recorder import record
    from nncov.reports.report import diff, report
    from nncov.results import LayerResult, Result
    from nncov.runs.combining import combine
    from nncov.runs.fitting import fit
    from nncov.runs.measuring import layers, measure
    from nncov.runs.profile import Profile
    from nncov.runs.run import Run
    from nncov.runs.witnessing import witness
    from nncov.selection.minimizing import minimize
    from nncov.selection.ranking import diversity, rank
    from nncov.studies.auditing.driver import audit
    from nncov.studies.correlating import correlate
    from nncov.studies.driver import study
    from nncov.training.driver import train

_HOMES = {
    "Activations": "activations",
    "Campaign": "findings.campaign",
    "Criterion": "criteria.base",
    "Hits": "criteria.hits",
    "LayerResult": "results",
    "Mutator": "fuzzing.mutators.base",
    "Profile": "runs.profile",
    "Reference": "criteria.reference",
    "Result": "results",
    "RowMutator": "fuzzing.mutators.rows",
    "Run": "runs.run",
    "ShareCriterion": "criteria.share",
    "TextMutator": "fuzzing.mutators.text",
    "attack": "adversarial.attacking",
    "audit": "studies.auditing.driver",
    "combine": "runs.combining",
    "correlate": "studies.correlating",
    "defence": "adversarial.defending",
    "demo": "demonstration",
    "diff": "reports.report",
    "diversity": "selection.ranking",
    "fit": "runs.fitting",
    "fuzz": "fuzzing.driver",
    "layers": "runs.measuring",
    "load_model": "models.loading",
    "measure": "runs.measuring",
    "minimize": "selection.minimizing",
    "rank": "selection.ranking",
    "record": "recording.recorder",
    "register": "criteria.registry",
    "replay": "findings.replaying",
    "report": "reports.report",
    "robustness": "adversarial.estimating",
    "study": "studies.driver",
    "train": "training.driver",
    "witness": "runs.witnessing",
}

__all__ = [
    "Activations",
    "Campaign",
    "CannotFit",
    "Criterion",
    "Hits",
    "LayerResult",
    "Mutator",
    "NncovError",
    "Profile",
    "Reference",
    "Result",
    "RowMutator",
    "Run",
    "ShareCriterion",
    "TextMutator",
    "UsageError",
    "__version__",
    "attack",
    "audit",
    "combine",
    "correlate",
    "defence",
    "demo",
    "diff",
    "diversity",
    "fit",
    "fuzz",
    "layers",
    "load_model",
    "measure",
    "minimize",
    "rank",
    "record",
    "register",
    "replay",
    "report",
    "robustness",
    "study",
    "train",
    "witness",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nncov' has no attribute '{name}'")
    return getattr(importlib.import_module(f"nncov.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
