"""What a run records of each layer's neurons, whichever criteria it measures."""

from dataclasses import dataclass, field, replace

import numpy as np

from nncov.io.formats import Tree
from nncov.io.schemas import StoredLayerActivity


@dataclass(frozen=True, eq=False)
class LayerActivity:
    """This holds the range of each neuron in a layer. A neuron is active when its value is above zero."""

    name: str
    type: str
    neurons: int
    inputs: int
    """How many inputs of the suite reached the layer."""
    range: np.ndarray | None = field(repr=False)
    """Each neuron's least and greatest value on the suite, as (2, neurons). It is None if no input reached it."""
    reference_range: np.ndarray | None = field(repr=False)
    """The same on the reference data."""

    @property
    def never_active(self) -> list[int]:
        """The neurons that neither the reference data nor the suite activates. It is empty without reference data."""
        if self.reference_range is None:
            return []
        return [int(neuron) for neuron in np.flatnonzero(~self._is_active & (self.reference_range[1] <= 0))]

    @property
    def missed(self) -> list[int]:
        """The neurons that the suite leaves inactive, apart from those that are `never_active`."""
        inactive = {int(neuron) for neuron in np.flatnonzero(~self._is_active)}
        return sorted(inactive - set(self.never_active))

    @property
    def _is_active(self) -> np.ndarray:
        return np.zeros(self.neurons, bool) if self.range is None else self.range[1] > 0

    def merge(self, other: "LayerActivity") -> "LayerActivity":
        """Return the layer's activity on the inputs of both."""
        if self.range is None:
            return other
        if other.range is None:
            return self
        bounds = np.stack([np.minimum(self.range[0], other.range[0]), np.maximum(self.range[1], other.range[1])])
        return replace(self, inputs=self.inputs + other.inputs, range=bounds)

    def to_tree(self) -> Tree:
        """Return the values of a `StoredLayerActivity`."""
        return {
            "name": self.name,
            "type": self.type,
            "neurons": self.neurons,
            "inputs": self.inputs,
            "range": self.range,
            "reference_range": self.reference_range,
        }

    @classmethod
    def from_stored(cls, stored: StoredLayerActivity) -> "LayerActivity":
        """Rebuild a layer's activity from a file."""
        return cls(stored.name, stored.type, stored.neurons, stored.inputs, stored.range, stored.reference_range)
