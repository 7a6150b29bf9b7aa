"""Measure what a test set exercises in a neural network.

Names load on first use, so that importing nncov does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nncov.errors import CannotFit, NncovError, UsageError
from nncov.version import __version__

if TYPE_CHECKING:
    from nncov.activations import Activations
    from nncov.criteria.base import Criterion
    from nncov.criteria.reference import Reference
    from nncov.criteria.registry import register
    from nncov.criteria.share import Hits, ShareCriterion
    from nncov.demonstration import demo
    from nncov.models.loading import load_model
    from nncov.results import LayerResult, Result
    from nncov.runs.combining import combine
    from nncov.runs.fitting import fit
    from nncov.runs.measuring import layers, measure
    from nncov.runs.profile import Profile
    from nncov.runs.run import Run

_HOMES = {
    "Activations": "activations",
    "Criterion": "criteria.base",
    "Hits": "criteria.share",
    "LayerResult": "results",
    "Profile": "runs.profile",
    "Reference": "criteria.reference",
    "Result": "results",
    "Run": "runs.run",
    "ShareCriterion": "criteria.share",
    "combine": "runs.combining",
    "demo": "demonstration",
    "fit": "runs.fitting",
    "layers": "runs.measuring",
    "load_model": "models.loading",
    "measure": "runs.measuring",
    "register": "criteria.registry",
}

__all__ = [
    "Activations",
    "CannotFit",
    "Criterion",
    "Hits",
    "LayerResult",
    "NncovError",
    "Profile",
    "Reference",
    "Result",
    "Run",
    "ShareCriterion",
    "UsageError",
    "__version__",
    "combine",
    "demo",
    "fit",
    "layers",
    "load_model",
    "measure",
    "register",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nncov' has no attribute '{name}'")
    return getattr(importlib.import_module(f"nncov.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
