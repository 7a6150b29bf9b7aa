"""Gathers batches into blocks, because small batches suit the model and large ones suit the criteria."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.judging import Judge, Judgement
from nncov.data.batch import Batch, content_hashes
from nncov.data.image_ops import make_thumbnails
from nncov.data.properties import InputProperties
from nncov.data.property_extraction import compute_properties
from nncov.data.suite import Suite
from nncov.data.tensors import upload
from nncov.data.waveforms import make_preview
from nncov.tasks.outcomes import Outcomes

# A block is complete once it has this many inputs, or this many neuron values.
BLOCK_INPUTS = 1024
BLOCK_VALUES = 2**22
# A layer with this many values for one input is large enough for the gaps that it leaves in the heap to matter.
LARGE_LAYER_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class ActivationBlock:
    """Holds the activations of consecutive inputs, with what a run stores about each input."""

    activations: Activations
    indices: Tensor
    labels: Tensor
    """The class of each input on the CPU, or -1 where it is unknown."""
    hashes: np.ndarray
    """A hash of each input's content, which recognises the same input in another data set."""
    names: list[str | None]
    thumbnails: list[np.ndarray | None]
    properties: InputProperties | None = None
    """The plain properties that describe groups of inputs. They are only there for `check` and `rank`."""
    judgement: Judgement | None = None
    """What the task made of each input, if it judges them one by one and was asked to."""

    def __len__(self) -> int:
        return len(self.indices)


class BlockBuffer:
    """Collects small blocks, and joins them once they are large enough."""

    def __init__(self) -> None:
        self._parts: list[ActivationBlock] = []
        self._input_count = 0

    def add(self, part: ActivationBlock) -> Iterator[ActivationBlock]:
        """Add a part, and yield the blocks that it completes. Parts that ran different layers are never joined."""
        if self._parts and not self._parts[0].activations.fits(part.activations):
            yield from self.flush()
        self._parts.append(part)
        self._input_count += len(part)
        if (
            self._input_count >= BLOCK_INPUTS
            or self._input_count * sum(part.activations.widths.values()) >= BLOCK_VALUES
        ):
            yield from self.flush()

    def consolidate(self) -> None:
        """Join the parts so far into one, which stays in the buffer.

        A part's many small tensors lie between the large ones of its pass. While they are kept, the gaps cannot
        merge, and the next pass on an image of another size has to take new memory.
        """
        if len(self._parts) > 1:
            input_count = self._input_count
            self._parts = list(self.flush())
            self._input_count = input_count

    def flush(self) -> Iterator[ActivationBlock]:
        """Yield what is left as one block, if anything is."""
        parts = self._parts
        self._parts = []
        self._input_count = 0
        properties = [part.properties for part in parts if part.properties is not None]
        if parts:
            yield ActivationBlock(
                Activations.join([part.activations for part in parts]),
                torch.cat([part.indices for part in parts]),
                torch.cat([part.labels for part in parts]),
                np.concatenate([part.hashes for part in parts]),
                [name for part in parts for name in part.names],
                [thumbnail for part in parts for thumbnail in part.thumbnails],
                InputProperties.join(properties) if properties else None,
                _join_judgements([part.judgement for part in parts if part.judgement is not None]),
            )


def _join_judgements(parts: list[Judgement]) -> Judgement | None:
    if not parts:
        return None
    drawings = {index: drawing for part in parts for index, drawing in part.drawings.items()}
    return Judgement(Outcomes.join([part.outcomes for part in parts]), drawings)


def make_block(
    extractor: ActivationExtractor, batch: Batch, activations: Activations, judge: Judge | None = None
) -> ActivationBlock:
    """Join a batch's activations with the labels, hashes, names and thumbnails of its inputs."""
    missing: list[Any] = [None] * len(batch)
    labels = torch.full_like(batch.indices, -1)
    if activations.labels is not None:
        # The batch's own copy spares a wait for the device. A recorded call has none.
        labels = (activations.labels if batch.labels is None else batch.labels).cpu()
    names = batch.names if extractor.options.samples and batch.names else missing
    images = extractor.runner.as_images(batch) if extractor.keeps_thumbnails or extractor.describes_inputs else None
    bounds = extractor.options.bounds
    thumbnails = (
        make_thumbnails(images, bounds).numpy() if images is not None and extractor.keeps_thumbnails else missing
    )
    if batch.sampling_rate and extractor.keeps_thumbnails:
        thumbnails = [make_preview(clip, batch.sampling_rate) for clip in batch.clips()]
    properties = compute_properties(batch, images, bounds) if extractor.describes_inputs else None
    hashes = content_hashes(batch)
    judgement = None
    if judge is not None and extractor.task.has_outcomes:
        judgement = judge.judge(extractor.task, batch, activations.decoded, hashes)
    numbered = replace(activations, indices=upload(batch.indices, activations.device), decoded=None)
    return ActivationBlock(numbered, batch.indices, labels, hashes, [*names], [*thumbnails], properties, judgement)


def iter_blocks(
    extractor: ActivationExtractor,
    suite: Suite,
    stage: str,
    batches: Iterator[Batch] | None = None,
    done: int = 0,
    judges: bool = False,
) -> Iterator[ActivationBlock]:
    """Run a suite through the model, and yield its activations in blocks.

    `stage` names the work in progress reports. To go on from the middle of the suite, give the remaining `batches`
    and the number of inputs that are `done`. With `judges`, the task judges each input.
    """
    buffer = BlockBuffer()
    judge = Judge(extractor.options.samples) if judges else None

    def on_progress(done_in_chunk: int) -> None:
        extractor.report_progress(stage, done + done_in_chunk, suite.estimate)

    on_progress(0)
    if batches is None:
        batches = extractor.batches(suite)
    with extractor.judging() if judges else nullcontext():
        for chunk in batches:
            for batch, activations in extractor.extract(chunk, on_progress):
                if not extractor.labels_are_usable(suite):
                    activations = replace(activations, labels=None)
                yield from buffer.add(make_block(extractor, batch, activations, judge))
                if extractor.plan.shapes.largest_output >= LARGE_LAYER_VALUES:
                    buffer.consolidate()
            done += len(chunk)
    yield from buffer.flush()
    extractor.reader.collect_warnings(suite)
    if done:
        extractor.require_layers()
