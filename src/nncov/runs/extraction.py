"""Runs a model without any criterion, to list its layers or to hand back their activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.capture.blocks import iter_blocks
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.layer_list import LayerList, MeasuredLayer
from nncov.capture.skipped_layers import skipped_layers
from nncov.config.coverage_options import ExtractOptions, LayersOptions
from nncov.errors import NncovError, ResultWarning, option
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)
from nncov.runs.measurement import known_length

if TYPE_CHECKING:
    import pandas as pd

LISTING_INPUTS = 32
# These take 2 GiB as float32.
MAX_EXTRACTED_VALUES = 2**29


@dataclass(frozen=True, eq=False, repr=False)
class LayerActivations(BaseResult, Mapping[str, np.ndarray]):
    """Maps each layer's name to an (inputs, neurons) array, as `nncov.extract` returns it."""

    _arrays: Mapping[str, np.ndarray]
    inputs: int
    warnings: tuple[str, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    def __getitem__(self, layer: str) -> np.ndarray:
        return self._arrays[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {values.shape}" for name, values in self.items())
        return f"<LayerActivations {shapes}>"

    def to_dict(self) -> dict[str, Any]:
        """Return the activations as nested lists, with None for NaN."""
        values = {"format": JSON_FORMAT, "inputs": self.inputs, "layers": self._arrays}
        return to_json_dict({**values, **warnings_to_json(self.warnings), **assumptions_to_json(self.assumptions)})

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each input, and a column such as `conv1[3]` for each neuron."""
        columns = [f"{name}[{neuron}]" for name, values in self.items() for neuron in range(values.shape[1])]
        return data_frame(np.hstack(list(self.values())), columns)


def list_layers(options: LayersOptions) -> LayerList:
    """Find what would be measured and what would be skipped, from the first few inputs."""
    limited = options.model_copy(update={"limit": options.limit or LISTING_INPUTS})
    extractor = ActivationExtractor(options.model, limited)
    suite = extractor.reader.open(options.test)
    with extractor.running():
        require_inputs(sum(len(block) for block in iter_blocks(extractor, suite, "Trying")))
        measured = [
            MeasuredLayer(name, extractor.plan.type_names[name], width) for name, width in extractor.widths.items()
        ]
        trace = str(extractor.trace) if extractor.trace else None
        notes = [ResultWarning("model-run-differently", note) for note in extractor.notes()]
        return LayerList(
            tuple(measured),
            tuple(skipped_layers(extractor)),
            trace,
            (*extractor.warnings(), *notes),
            assumptions=tuple(extractor.assumptions()),
        )


def extract_activations(options: ExtractOptions) -> LayerActivations:
    """Collect every measured layer's values for all inputs, in input order."""
    extractor = ActivationExtractor(options.model, options)
    suite = extractor.reader.open(options.data)
    suite.check_order()
    extractor.check_widths = lambda widths: _check_size(known_length(suite) or 0, widths)
    parts: dict[str, list[tuple[int, np.ndarray]]] = {}
    inputs = 0
    with extractor.running():
        for block in iter_blocks(extractor, suite, "Extracting"):
            _check_size(inputs + len(block), extractor.widths)
            for name, values in block.activations.layers.items():
                # NumPy has no bfloat16.
                widened = values.float() if values.element_size() < 4 else values
                parts.setdefault(name, []).append((inputs, widened.cpu().numpy()))
            inputs += len(block)
    require_inputs(inputs)
    arrays = {name: _join_rows(parts.pop(name), inputs) for name in list(parts)}
    return LayerActivations(arrays, inputs, tuple(extractor.warnings()), assumptions=tuple(extractor.assumptions()))


def require_inputs(count: int) -> None:
    """Raise an error if the data held no input."""
    if not count:
        raise NncovError("The data is empty. Give at least one input.")


def _join_rows(parts: list[tuple[int, np.ndarray]], inputs: int) -> np.ndarray:
    """Place each part at its first row. The rows of inputs that did not reach the layer stay NaN."""
    _, first_part = parts[0]
    joined = np.full((inputs, first_part.shape[1]), np.nan, first_part.dtype)
    for start, values in parts:
        joined[start : start + len(values)] = values
    return joined


def _check_size(inputs: int, widths: Mapping[str, int]) -> None:
    neurons = sum(widths.values())
    if inputs * neurons > MAX_EXTRACTED_VALUES:
        raise NncovError(
            f"{inputs:,} inputs and {neurons:,} neurons make more than the {MAX_EXTRACTED_VALUES:,} values that can be "
            f"extracted at once. Choose fewer with {option('layers')} or {option('limit')}."
        )
