"""A profile is a summary of the reference data, which spares later runs from reading that data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch

from nncov.capture.layer_output import LayerKey
from nncov.capture.plan import TraceLayer
from nncov.criteria.numerics.statistics import NeuronStatistics
from nncov.criteria.reference import Reference
from nncov.data.class_mapper import TRAINING_DATA, ClassOrder
from nncov.data.classes import Classes
from nncov.data.tensors import to_arrays, to_tensors
from nncov.io.files import PathLike
from nncov.io.formats import Tree
from nncov.io.schemas import StoredProfile, StoredReference
from nncov.io.storage import read_tree, report_damage, write_tree
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_from_json,
    assumptions_to_json,
    data_frame,
    warnings_from_json,
    warnings_to_json,
)
from nncov.runs.input_set import InputSet
from nncov.runs.origin import Origin
from nncov.runs.samples import Samples, samples_from_stored, samples_to_tree

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Profile(BaseResult):
    """`fit` returns a profile. It serves any criteria later on, for the same weights and settings.

    Example:
        nncov.fit(model, train).save("model.profile")
        run = nncov.measure(model, test, profile="model.profile")
    """

    origin: Origin
    warnings: tuple[str, ...]
    _reference: Reference
    _priors: Mapping[str, Mapping[str, Any]]
    """By label, the state of each criterion that starts from the reference data, such as `nlc:prior=true`."""
    _types: Mapping[str, str]
    """The type of each layer, by its name."""
    _trace: TraceLayer | None
    _samples: Samples
    _class_names: Mapping[int, str]
    _class_order: ClassOrder
    _columns: list[str] | None
    """The input columns, if the reference data is a table."""
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""
    _input_set: InputSet | None = field(default=None, kw_only=True)
    """What `check` needs of the training inputs. A profile that `measure` wrote lacks it."""

    @property
    def inputs(self) -> int:
        """The number of reference inputs, less those that gave NaN or infinity."""
        return self._reference.count

    def __repr__(self) -> str:
        return f"<Profile of {self.origin.model} on {self.inputs:,} inputs>"

    def to_dict(self) -> dict[str, Any]:
        """Return the profile in brief, as `--json` writes it."""
        return {
            "format": JSON_FORMAT,
            "model": self.origin.model,
            "inputs": self.inputs,
            "neurons": sum(self._reference.widths.values()),
            "fingerprints": self.origin.fingerprints,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each neuron: its range, mean and spread on the reference data."""
        rows = []
        for name, layer in self._reference.layers.items():
            statistics = torch.stack([layer.lo, layer.hi, layer.mean, layer.sd], dim=1).tolist()
            rows += [(name, neuron, *values) for neuron, values in enumerate(statistics)]
        return data_frame(rows, ["layer", "neuron", "min", "max", "mean", "std"])

    def save(self, path: PathLike) -> None:
        """Write the profile file, atomically. `StoredProfile` is its schema."""
        tree = {
            "origin": self.origin.to_tree(),
            "reference": to_arrays(_reference_to_tree(self._reference)),
            "priors": to_arrays(self._priors),
            "types": self._types,
            "trace": None if self._trace is None else {"key": self._trace.key, "source": self._trace.is_input},
            "samples": samples_to_tree(self._samples),
            "class_names": list(self._class_names.items()),
            "class_order": _class_order_to_tree(self._class_order),
            "columns": self._columns,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        if self._input_set is not None:
            tree["inputs"] = self._input_set.to_tree()
        write_tree(path, "profile", tree)

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        """Read a profile file of this or any earlier release. No code is run."""
        tree = read_tree(path, "profile")
        with report_damage("profile", path):
            stored = StoredProfile.parse(tree)
            return cls(
                origin=Origin.from_stored(stored.origin),
                warnings=warnings_from_json(dict(stored)),
                assumptions=assumptions_from_json(dict(stored)),
                _reference=_reference_from_stored(stored.reference),
                _priors=to_tensors(stored.priors),
                _types=stored.types,
                _trace=None
                if stored.trace is None
                else TraceLayer(cast(LayerKey, stored.trace.key), stored.trace.source),
                _samples=samples_from_stored(stored.samples),
                _class_names=dict(stored.class_names),
                _input_set=InputSet.from_stored(stored.inputs) if stored.inputs else None,
                _class_order=_class_order_from_stored(stored),
                _columns=stored.columns or cast(list[str] | None, stored.origin.settings.get("columns")),
            )


def _class_order_to_tree(order: ClassOrder) -> Tree:
    return {
        "names": [] if order.names is None else list(order.names.names.items()),
        "is_alphabetical": order.is_alphabetical,
        "values": order.values,
        "starts_at_zero": order.starts_at_zero,
    }


def _class_order_from_stored(stored: StoredProfile) -> ClassOrder:
    """Rebuild the order of the classes. A profile of format 1 has only their names."""
    order = stored.class_order
    rows = {index: [name] for index, name in (stored.class_names if order is None else order.names)}
    names = Classes.from_rows(rows, TRAINING_DATA) if rows else None
    if order is None:
        return ClassOrder(names)
    return ClassOrder(names, order.is_alphabetical, order.values, order.starts_at_zero)


def _reference_to_tree(reference: Reference) -> Tree:
    """Return the values of a `StoredReference`, still as tensors."""
    layers = {
        name: {"count": layer.count, "lo": layer.lo, "hi": layer.hi, "mean": layer.mean, "squares": layer.squares}
        for name, layer in reference.layers.items()
    }
    return {
        "count": reference.count,
        "layers": layers,
        "sample": reference.sample,
        "traces": reference.traces,
        "classes": reference.classes,
        "indices": reference.indices,
        "has_classes": reference.has_classes,
        "traced": reference.traced,
        "trace_layer": reference.trace_layer,
        "tolerance": reference.tolerance,
        "layer_tolerances": reference.layer_tolerances,
        "leave_one_out": reference.leave_one_out,
    }


def _reference_from_stored(stored: StoredReference) -> Reference:
    layers = {
        name: NeuronStatistics(layer.count, *to_tensors([layer.lo, layer.hi, layer.mean, layer.squares]))
        for name, layer in stored.layers.items()
    }
    return Reference(
        count=stored.count,
        layers=layers,
        sample=to_tensors(stored.sample),
        traces=to_tensors(stored.traces),
        classes=to_tensors(stored.classes),
        indices=to_tensors(stored.indices),
        has_classes=stored.has_classes,
        traced=stored.traced,
        trace_layer=stored.trace_layer,
        tolerance=stored.tolerance,
        layer_tolerances=stored.layer_tolerances,
        leave_one_out=stored.leave_one_out,
    )
