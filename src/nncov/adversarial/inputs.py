"""Reads the clean inputs that attacks and CLEVER start from, and checks that gradients can change them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nncov.adversarial.gradients import SAMPLE_SIZE, GradientSetup, set_up_gradients, to_input_units
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list


@dataclass(frozen=True, eq=False)
class CleanChunk:
    """This is as many inputs as the data was read in, before any attack."""

    batch: Batch
    """The inputs in the data's own type and layout, at the model's image size, on the CPU."""
    input_range: InputRange
    x: Tensor
    """The same inputs as the logits function takes them."""


@contextmanager
def open_clean_inputs(
    extractor: ActivationExtractor, suite: Suite, stage: str
) -> Iterator[tuple[GradientSetup, Iterator[CleanChunk]]]:
    """Give the model's logits function and the suite's chunks. Inside the block, gradients reach the inputs.

    Progress is reported under the name `stage`.
    """
    runner = extractor.runner
    name = format_list(suite.names)
    suite.check_order()
    suite, first = suite.peek()
    if first is None:
        raise NncovError(f"There are no inputs in {name}. Give at least one.")
    first = runner.encode(first)
    if not isinstance(first.inputs, Tensor) or first.time_first or runner.preprocessor.takes_tokens(first.inputs):
        raise NncovError(
            f"Gradients need one array of real values or pixels, and {name} holds tokens or several arrays. "
            "Give a module that takes only the input to be changed, and calls the model with it."
        )
    _require_one_length(first, name)
    with extractor.running():
        first = runner.resize_to_model(first)
    # Some models take only the batch size that the user chose.
    sample = first.take(slice(SAMPLE_SIZE)) if extractor.options.batch_size is None else first
    setup = set_up_gradients(extractor, sample)
    with runner.input_gradients():
        yield setup, _read_chunks(extractor, suite, setup, first.inputs, stage)


def _read_chunks(
    extractor: ActivationExtractor, suite: Suite, setup: GradientSetup, first_inputs: Tensor, stage: str
) -> Iterator[CleanChunk]:
    """Yield the suite's chunks, each of which must be within the bounds, and shaped and typed like the first."""
    name = format_list(suite.names)
    done = 0
    extractor.report_progress(stage, done, suite.estimate)
    for chunk in suite.batches(None):
        batch = extractor.runner.resize_to_model(chunk)
        inputs = batch.inputs.detach().cpu()
        if inputs.shape[1:] != first_inputs.shape[1:] or inputs.dtype != first_inputs.dtype:
            raise NncovError(f"The inputs in {name} differ in size or type. Give each kind in a call of its own.")
        _require_one_length(batch, name)
        input_range = InputRange.of(inputs, extractor.options.bounds)
        input_range.check(inputs, name)
        x = to_input_units(extractor.runner, to_channels_first(inputs, setup.channel_axis))
        x = x.clamp(input_range.low, input_range.high).clone(memory_format=torch.contiguous_format)
        yield CleanChunk(replace(batch, inputs=inputs), input_range, x)
        done += len(batch)
        extractor.report_progress(stage, done, suite.estimate)
    extractor.reader.collect_warnings(suite)


def _require_one_length(batch: Batch, name: str) -> None:
    if batch.sampling_rate and batch.inputs.isnan().any():
        raise NncovError(f"The clips in {name} differ in length. Cut them all to one, so that they can be attacked.")
