"""Summarises blocks of reference data as a profile."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.criteria.base import Criterion
from nncov.criteria.numerics.reservoir import ContentPriorities, Reservoir
from nncov.criteria.reference import ReferenceBuilder
from nncov.criteria.registry import create_criterion
from nncov.data.class_mapper import ClassOrder
from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError, ResultWarning, format_count, format_list
from nncov.runs.input_set_builder import InputSetBuilder
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.samples import REFERENCE_SAMPLES, ThumbnailStore

# Up to this many covariance entries, a profile holds the prior of NLC even if nobody has asked for it yet.
CHEAP_PRIOR = 2**21
_HASH_BYTES = 8


class ProfileBuilder:
    """Is given the blocks of the reference data with `add`, and makes the profile with `finish`."""

    def __init__(self, extractor: ActivationExtractor, criteria: Sequence[Criterion]) -> None:
        """Prepare a profile that also holds the priors that `criteria` need."""
        self._extractor = extractor
        self._reference = ReferenceBuilder(extractor.options.seed)
        self._priorities = ContentPriorities(extractor.options.seed)
        priors = [criterion.new_prior() for criterion in criteria if criterion.needs_prior]
        self._priors = {prior.label: prior for prior in priors}
        self._thumbnails = ThumbnailStore()
        self._thumbnail_reservoir = Reservoir(REFERENCE_SAMPLES)
        self._hashes = bytearray()
        self._non_finite: list[str] = []
        self._input_set = InputSetBuilder(extractor, is_training=True) if extractor.diagnoses else None
        # Only a checkpoint of format 1 brings these. See `nncov.io.formats`.
        self._layer_tolerances: Mapping[str, float] = {}

    def add(self, block: ActivationBlock) -> None:
        """Add a block of reference inputs."""
        activations = block.activations
        is_first_block = not self._hashes
        if is_first_block and sum(width**2 for width in activations.widths.values()) <= CHEAP_PRIOR:
            self._priors.setdefault("nlc", create_criterion("nlc"))
        self._hashes += block.hashes.astype("<u8").tobytes()
        priorities = self._priorities.draw(block.hashes)
        self._reference.add(activations, block.indices, priorities)
        for prior in self._priors.values():
            prior.update(activations)
        finite = activations.finite.cpu()
        for row in (~finite).nonzero()[:, 0].tolist():
            self._non_finite.append(block.names[row] or f"#{block.indices[row]}")
        # The same priorities choose the anchors of region coverage, so every thumbnail is of an anchor.
        self._thumbnail_reservoir.add(priorities[finite], block.indices[finite])
        self._thumbnails.keep(self._thumbnail_reservoir.columns()[0].tolist(), block)
        if self._input_set is not None:
            self._input_set.add(block)

    def state(self) -> dict[str, Any]:
        """Return all that has been gathered. The keys are part of the checkpoint format."""
        state = {
            "reference": to_arrays(self._reference.state()),
            "priors": {label: to_arrays(prior.state()) for label, prior in self._priors.items()},
            "thumbnails": self._thumbnails.state(),
            "thumbnail_reservoir": to_arrays(self._thumbnail_reservoir.state()),
            "hashes": np.frombuffer(bytes(self._hashes), np.uint8),
            "non_finite": self._non_finite,
            "layer_tolerances": self._layer_tolerances,
        }
        if self._input_set is not None:
            state["inputs"] = self._input_set.state()
        return state

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `state` returned."""
        self._reference.load_state(to_tensors(state["reference"]), self._extractor.runner.device)
        for label, prior_state in state["priors"].items():
            # The only prior that the criteria did not ask for is the one that `add` creates.
            self._priors.setdefault(label, create_criterion("nlc")).load_state(to_tensors(prior_state))
        self._thumbnails.load_state(state["thumbnails"])
        self._thumbnail_reservoir = Reservoir.from_state(to_tensors(state["thumbnail_reservoir"]), torch.device("cpu"))
        self._hashes = bytearray(state["hashes"].tobytes())
        # The copies of an input are numbered on from those that were seen already.
        self._priorities.draw(np.frombuffer(bytes(self._hashes), "<u8"))
        self._non_finite = state["non_finite"]
        self._layer_tolerances = state["layer_tolerances"]
        if self._input_set is not None:
            self._input_set.load_state(state["inputs"])

    def finish(self, sources: Sequence[str]) -> Profile:
        """Return the profile of the reference data, whose files or other sources have these names."""
        extractor = self._extractor
        if not self._reference.count:
            problem = "gives NaN or infinity for every input" if self._hashes else "is empty"
            raise NncovError(f"The reference data ({format_list(sources)}) {problem}. Check it, and the model.")
        warnings = extractor.warnings()
        if self._non_finite:
            inputs = format_count(len(self._non_finite), "reference input")
            message = f"{inputs} gave NaN or infinity: {format_list(self._non_finite, 10)}."
            warnings.append(ResultWarning("non-finite-reference", message))
        reference_data = {
            "fingerprint": xxhash.xxh3_128_hexdigest(self._hashes),
            "inputs": len(self._hashes) // _HASH_BYTES,
            "sources": sources,
            "seed": extractor.options.seed,
        }
        reference = self._reference.finish(str(extractor.trace), extractor.tolerance)
        return Profile(
            origin=replace(Origin.of(extractor), reference=reference_data),
            warnings=tuple(warnings),
            assumptions=tuple(extractor.assumptions()),
            _reference=replace(reference, layer_tolerances=self._layer_tolerances),
            _priors={label: prior.state() for label, prior in self._priors.items()},
            _types=dict(extractor.plan.type_names),
            _trace=extractor.trace,
            _input_set=None if self._input_set is None else self._input_set.finish(),
            _samples=self._thumbnails.samples(),
            _class_names=extractor.reader.class_names,
            _class_order=extractor.reader.mapper.training_order or ClassOrder(extractor.reader.classes),
            _columns=extractor.reader.table_columns,
        )
