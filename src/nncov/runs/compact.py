"""Makes a run small by dropping what only `combine` and `witness` need, such as NLC's covariance matrices."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nncov.errors import NncovError, option
from nncov.io.files import PathLike
from nncov.runs.run import Run


def save_compact(run: Run, path: PathLike) -> None:
    """Write a run that `report`, `diff`, `check` and `rank` read as they read the full one."""
    states = tuple(
        None if stored is None else {"params": stored["params"], "state": _compared_part(stored["state"])}
        for stored in run._states
    )
    replace(run, _states=states, _is_compact=True).save(path)


def require_full(run: Run, purpose: str) -> None:
    """Refuse a compact run. `purpose` completes the sentence "It cannot ..."."""
    if run._is_compact:
        raise NncovError(
            f"{run._file} is a compact run, which can be reported and compared but cannot {purpose}. "
            f"Use a run that was written with {option('out')}, not with {option('compact_out')}."
        )


def _compared_part(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `diff` reads of a criterion's state: which cells, patterns and anchors are covered."""
    kept = {key: state[key] for key in ("patterns", "anchors") if key in state}
    if isinstance(state.get("counts"), Mapping):
        kept["counts"] = {layer: np.asarray(counts) > 0 for layer, counts in state["counts"].items()}
    return kept
