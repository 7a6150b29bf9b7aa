"""Labelled data, held in memory so that it can be shuffled."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list
from nncov.models.input_layout import MAX_CHANNELS

MAX_BYTES = 2**32
AUGMENTATIONS = ("shift", "flip")


def read_examples(
    extractor: ActivationExtractor, suites: list[Suite], classes: int, through_model: bool = True
) -> Batch:
    """The labelled inputs: texts as they are, and the rest as one tensor with colours first."""
    parts, held = list[Batch](), 0
    for suite in suites:
        name = format_list(suite.names)
        for batch in suite.batches(None):
            if batch.labels is None or not extractor.labels_are_usable(suite):
                raise NncovError(
                    f"Training needs class labels, and {name} has none that fit. See --classes and --label."
                )
            if (largest := int(batch.labels.max())) >= classes:
                raise NncovError(f"{name} has the label {largest}, and the model has {classes} classes, from 0.")
            part = _as_held(extractor, batch) if through_model else _as_pictures(batch)
            parts.append(part.take((batch.labels >= 0).nonzero()[:, 0].tolist()))
            if getattr(part.inputs, "shape", ())[1:] != getattr(parts[0].inputs, "shape", ())[1:]:
                raise NncovError(f"The inputs of {name} differ in shape from the rest. Give all one size.")
            if (held := held + getattr(part.inputs, "nbytes", 0)) > MAX_BYTES:
                raise NncovError(f"The data takes more than {MAX_BYTES // 2**30} GiB. Use less, with --train-limit.")
        extractor.reader.collect_warnings(suite)
    if sum(map(len, parts)) < 2:
        raise NncovError(f"There are under two labelled inputs in {format_list(suites[0].names)}. Give labelled data.")
    if len({getattr(part.inputs, "dtype", None) for part in parts}) > 1:
        parts = [replace(part, inputs=InputRange.to_units(part.inputs).float()) for part in parts]
    return replace(Batch.join(parts), names=None)


def _as_held(extractor: ActivationExtractor, read: Batch) -> Batch:
    if read.records is not None and read.records.is_text:
        return read
    batch = extractor.runner.resize_to_model(read)
    if not isinstance(batch.inputs, Tensor):
        return read
    x = to_channels_first(batch.inputs.detach().cpu(), extractor.runner.channel_axis(batch))
    return replace(batch, inputs=x, records=None)


def _as_pictures(batch: Batch) -> Batch:
    x = batch.inputs if isinstance(batch.inputs, Tensor) else torch.zeros(len(batch))
    return replace(
        batch,
        inputs=to_channels_first(
            x, "none" if x.ndim == 3 else "last" if x.ndim == 4 and x.shape[3] <= MAX_CHANNELS else None
        ),
    )


def augmented(x: Tensor, kinds: list[str]) -> Tensor:
    """Each picture shifted by up to an eighth of its side, or mirrored, by torch's random state."""
    if not kinds:
        return x
    count, _, height, width = x.shape
    if "shift" in kinds:
        reach = min(height, width) // 8
        windows = F.pad(x, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        down, right = torch.randint(2 * reach + 1, (2, count))
        x = windows[torch.arange(count), :, down, right]
    return torch.where(torch.rand(count, 1, 1, 1).to(x.device) < 0.5, x.flip(3), x) if "flip" in kinds else x
