"""What a run knows of each layer's neurons, whatever the criteria."""

from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class LayerActivity:
    """A neuron is active when its value is above zero."""

    name: str
    type: str
    neurons: int
    inputs: int
    """How many inputs of the suite reached the layer."""
    range: np.ndarray | None = field(repr=False)
    """(2, neurons): each neuron's least and greatest value on the suite."""
    reference_range: np.ndarray | None = field(repr=False)

    @property
    def never_active(self) -> list[int]:
        """Neurons that neither the reference nor the suite activates. Empty without a reference."""
        if self.reference_range is None:
            return []
        return list(map(int, np.flatnonzero(~self._active & (self.reference_range[1] <= 0))))

    @property
    def missed(self) -> list[int]:
        """Neurons that the suite leaves inactive, although the reference, if there is one, does not."""
        return sorted(set(map(int, np.flatnonzero(~self._active))) - set(self.never_active))

    @property
    def _active(self) -> np.ndarray:
        return np.zeros(self.neurons, bool) if self.range is None else self.range[1] > 0

    def merged(self, other: "LayerActivity") -> "LayerActivity":
        if self.range is None or other.range is None:
            return other if self.range is None else self
        both = np.stack([np.minimum(self.range[0], other.range[0]), np.maximum(self.range[1], other.range[1])])
        return replace(self, inputs=self.inputs + other.inputs, range=both)
