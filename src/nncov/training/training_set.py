"""Reads labelled data into memory, so that it can be shuffled, and augments its images."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, content_hashes
from nncov.data.image_ops import to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list, option
from nncov.models.input_layout import MAX_CHANNELS
from nncov.models.runner import ModelRunner

MAX_BYTES = 2**32
AUGMENTATIONS = ("shift", "flip")


def read_labelled_inputs(
    extractor: ActivationExtractor, suites: Sequence[Suite], classes: int, convert: Callable[[Batch], Batch]
) -> Batch:
    """Return all the suites' labelled inputs as one batch, after passing each chunk through `convert`."""
    parts = []
    total_bytes = 0
    for suite in suites:
        name = format_list(suite.names)
        for chunk in suite.batches(None):
            if chunk.labels is None or not extractor.labels_are_usable(suite):
                raise NncovError(
                    f"Training needs class labels, and {name} has none that fit the model. "
                    f"See {option('classes')} and {option('label')}."
                )
            largest_label = int(chunk.labels.max())
            if largest_label >= classes:
                raise NncovError(
                    f"{name} has the label {largest_label}, and the model's classes are 0 to {classes - 1}. "
                    "Use a model with more classes, or number the labels from 0."
                )
            converted = convert(chunk)
            labelled_rows = (chunk.labels >= 0).nonzero()[:, 0].tolist()
            parts.append(converted.take(labelled_rows))
            is_padded = bool(converted.sampling_rate and converted.inputs.isnan().any())
            if is_padded or converted.input_shape != parts[0].input_shape:
                raise NncovError(f"The inputs of {name} differ in shape from the rest. Give them all one size.")
            total_bytes += getattr(converted.inputs, "nbytes", 0)
            if total_bytes > MAX_BYTES:
                raise NncovError(
                    f"The data takes more than {MAX_BYTES // 2**30} GiB. Use less of it, with {option('train_limit')}."
                )
        extractor.reader.collect_warnings(suite)
    if sum(map(len, parts)) < 2:
        raise NncovError(
            f"There are fewer than two labelled inputs in {format_list(suites[0].names)}. Give labelled data."
        )
    dtypes = {getattr(part.inputs, "dtype", None) for part in parts}
    if len(dtypes) > 1:  # For example, 8-bit images come with unrounded adversarial examples.
        parts = [replace(part, inputs=InputRange.to_units(part.inputs).float()) for part in parts]
    return replace(Batch.join(parts), names=None)


def convert_for_classifier(runner: ModelRunner, chunk: Batch) -> Batch:
    """Turn a chunk into one tensor, with images at the model's size and their channels first.

    Texts, and rows that the model's encoder turns into several tensors, stay as they are.
    """
    if chunk.records is not None and chunk.records.is_text:
        return chunk
    batch = runner.resize_to_model(chunk)
    if not isinstance(batch.inputs, Tensor):
        return chunk
    x = to_channels_first(batch.inputs.detach().cpu(), runner.channel_axis(batch))
    return replace(batch, inputs=x, records=None)


def convert_for_generator(chunk: Batch) -> Batch:
    """Put the channels of images first. A generator does not take images, so only their shape can show the layout."""
    x = chunk.inputs
    if not isinstance(x, Tensor):
        x = torch.zeros(len(chunk))  # The caller refuses these, because they are not images.
    elif x.ndim == 3:
        x = to_channels_first(x, "none")
    elif x.ndim == 4 and x.shape[3] <= MAX_CHANNELS:
        x = to_channels_first(x, "last")
    return replace(chunk, inputs=x)


def labels_of(batch: Batch) -> Tensor:
    """Return the labels of a batch from `read_labelled_inputs`, which always has them."""
    assert batch.labels is not None
    return batch.labels


def data_fingerprint(training_set: Batch) -> str:
    """Return a hash of the inputs and their labels. Checkpoints store it."""
    return xxhash.xxh3_128_hexdigest(content_hashes(training_set).tobytes() + labels_of(training_set).numpy().tobytes())


def augment_images(x: Tensor, augmentations: Sequence[str]) -> Tensor:
    """Shift each image by up to an eighth of its side, and flip it, as torch's random state decides."""
    if "shift" in augmentations:
        count, _, height, width = x.shape
        max_shift = min(height, width) // 8
        padded = F.pad(x, (max_shift,) * 4, mode="replicate")
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * max_shift + 1, (2, count))
        x = crops[torch.arange(count), :, top, left]
    if "flip" in augmentations:
        is_flipped = torch.rand(len(x), 1, 1, 1).to(x.device) < 0.5
        x = torch.where(is_flipped, x.flip(3), x)
    return x
