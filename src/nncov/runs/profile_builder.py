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
from nncov.criteria.reference import ReferenceBuilder
from nncov.criteria.registry import create_criterion
from nncov.criteria.sampling import Reservoir, sampling_priorities
from nncov.data.tensors import to_arrays, to_tensors
from nncov.errors import NncovError, format_count, format_list
from nncov.runs.origin import Origin
from nncov.runs.profile import Profile
from nncov.runs.samples import REFERENCE_SAMPLES
from nncov.runs.thumbnail_store import ThumbnailStore

# Up to so many covariance entries, a profile holds NLC's prior even if nobody has asked for it yet.
CHEAP_PRIOR = 2**21


class ProfileBuilder:
    def __init__(self, extractor: ActivationExtractor, criteria: Sequence[Criterion]) -> None:
        self._extractor = extractor
        self._reference, self._album = ReferenceBuilder(extractor.options.seed), ThumbnailStore()
        self._shown = Reservoir(REFERENCE_SAMPLES)
        self._priors = {prior.label: prior for c in criteria if c.needs_prior for prior in [c.new_prior()]}
        self._hashes = bytearray()
        self._left_out: list[str] = []

    def add(self, block: ActivationBlock) -> None:
        activations = block.activations
        if not self._hashes and sum(width**2 for width in activations.widths.values()) <= CHEAP_PRIOR:
            self._priors.setdefault("nlc", create_criterion("nlc"))
        self._hashes += block.hashes.astype("<u8").tobytes()
        self._reference.add(activations, block.indices)
        for prior in self._priors.values():
            prior.update(activations)
        finite = activations.finite.cpu()
        self._left_out += [block.names[row] or f"#{block.indices[row]}" for row in (~finite).nonzero()[:, 0].tolist()]
        # The same priorities choose the anchors of region coverage, so every picture is of an anchor.
        self._shown.add(sampling_priorities(block.indices[finite], self._extractor.options.seed), block.indices[finite])
        self._album.keep(self._shown.columns()[0].tolist(), block)

    def state(self) -> dict[str, Any]:
        return {
            "reference": to_arrays(self._reference.state()),
            "shown": to_arrays(self._shown.state()),
            "priors": {label: to_arrays(prior.state()) for label, prior in self._priors.items()},
            "album": self._album.state(),
            "hashes": np.frombuffer(bytes(self._hashes), np.uint8),
            "left_out": self._left_out,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._reference.load_state(to_tensors(state["reference"]), self._extractor.runner.device)
        self._shown = Reservoir.from_state(to_tensors(state["shown"]), torch.device("cpu"))
        for label, own in state["priors"].items():
            self._priors.setdefault(label, create_criterion("nlc")).load_state(to_tensors(own))
        self._album.load_state(state["album"])
        self._hashes, self._left_out = bytearray(state["hashes"].tobytes()), state["left_out"]

    def finish(self, sources: Sequence[str]) -> Profile:
        extractor, left_out = self._extractor, self._left_out
        if not self._reference.count:
            problem = "gives NaN or infinity for every input" if self._hashes else "is empty"
            raise NncovError(f"The reference data ({format_list(sources)}) {problem}. Check it, and the model.")
        warnings: list[str] = [*extractor.warnings()]
        if left_out:
            inputs = format_count(len(left_out), "reference input")
            warnings.append(f"{inputs} gave NaN or infinity: {format_list(left_out, 10)}.")
        identity = {
            "fingerprint": xxhash.xxh3_128_hexdigest(self._hashes),
            "inputs": len(self._hashes) // 8,
            "sources": sources,
            "seed": extractor.options.seed,
        }
        return Profile(
            replace(Origin.of(extractor), reference=identity),
            tuple(warnings),
            self._reference.finish(str(extractor.trace), extractor.tolerance),
            {label: prior.state() for label, prior in self._priors.items()},
            dict(extractor.plan.kinds),
            extractor.trace,
            self._album.samples(),
            extractor.reader.class_names,
        )
