"""The fitted reference, which spares later runs the training data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nncov.capture.plan import TraceSite
from nncov.criteria.reference import Reference
from nncov.data.tensors import to_arrays, to_tensors
from nncov.io.files import PathLike
from nncov.io.schema import check_fields
from nncov.io.storage import read_tree, report_damage, write_tree
from nncov.runs.origin import Origin
from nncov.runs.samples import Samples, samples_from_tree, samples_to_tree
from nncov.runs.soundness import MAX_CLASSES, check_origin, expect


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """What `fit` returns. It serves any criteria later on, for the same weights and settings."""

    origin: Origin
    warnings: tuple[str, ...]
    _reference: Reference
    _priors: Mapping[str, Mapping[str, Any]]
    """By label, the states that the reference data left in criteria."""
    _types: Mapping[str, str]
    _trace: TraceSite | None
    _samples: Samples
    _class_names: Mapping[int, str]

    @property
    def inputs(self) -> int:
        return self._reference.count

    def __repr__(self) -> str:
        return f"<Profile of {self.origin.model} on {self.inputs:,} inputs>"

    def to_dict(self) -> dict[str, Any]:
        """The profile in brief, as `--json` writes it."""
        return {
            "format": 1,
            "model": self.origin.model,
            "inputs": self.inputs,
            "neurons": sum(self._reference.widths.values()),
            "fingerprints": self.origin.fingerprints,
            "warnings": list(self.warnings),
        }

    def save(self, path: PathLike) -> None:
        """Write the profile file, atomically."""
        tree = {
            "origin": vars(self.origin),
            "warnings": self.warnings,
            "reference": to_arrays(self._reference.to_tree()),
            "priors": to_arrays(self._priors),
            "types": self._types,
            "trace": self._trace and vars(self._trace),
            "samples": samples_to_tree(self._samples),
            "class_names": list(self._class_names.items()),
        }
        write_tree(path, "profile", tree)

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        """Read a profile file. No code is run."""
        tree = read_tree(path, "profile")
        with report_damage("profile", path):
            trace = tree["trace"]
            profile = cls(
                Origin(**tree["origin"]),
                tuple(tree["warnings"]),
                Reference.from_tree(to_tensors(tree["reference"]), torch.device("cpu")),
                to_tensors(tree["priors"]),
                tree["types"],
                trace and TraceSite(tuple(trace["key"]), trace["source"]),
                samples_from_tree(tree["samples"]),
                dict(tree["class_names"]),
            )
            check_fields(profile)
            check_origin(profile.origin)
            _check_reference(profile._reference)
        return profile


def _check_reference(reference: Reference) -> None:
    for name, layer in reference.layers.items():
        shapes = {layer.lo.shape, layer.hi.shape, layer.mean.shape, layer.squares.shape}
        shapes |= {reference.sample[name].shape[1:]} if name in reference.sample else set()
        expect(shapes == {(layer.lo.numel(),)} and layer.count > 0, "layers")
    if (traces := reference.traces) is not None:
        expect(traces.ndim == 2 and reference.classes.shape == reference.indices.shape == traces.shape[:1], "traces")
        expect((reference.classes < MAX_CLASSES).all(), f"classes, up to {MAX_CLASSES:,},")
