"""The data, a chunk at a time, checked and made ready for a `Classifier`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nncov.adversarial.classifier import Classifier
from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.input_range import InputRange
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list


@dataclass(frozen=True, eq=False)
class Originals:
    batch: Batch
    scale: InputRange
    x: Tensor
    """As the classifier takes them."""


@contextmanager
def originals(
    extractor: ActivationExtractor, suite: Suite, stage: str
) -> Iterator[tuple[Classifier, Iterator[Originals]]]:
    name = format_list(suite.names)
    suite.check_order()
    suite, first = suite.peek()
    if first is None:
        raise NncovError(f"There are no inputs in {name}. Give at least one.")
    first = extractor.runner.encode(first)
    if (
        not isinstance(first.inputs, Tensor)
        or first.time_first
        or extractor.runner.preprocessor.takes_tokens(first.inputs)
    ):
        raise NncovError(
            f"Gradients need one array of real values or pixels, and {name} holds tokens, or several arrays. "
            "Wrap the model so that it takes the one input to be changed."
        )
    with extractor.running():
        first = extractor.runner.resize_to_model(first)
    classifier = Classifier(extractor, first.take(slice(32)) if extractor.options.batch_size is None else first)

    def chunks() -> Iterator[Originals]:
        done = 0
        extractor.report_progress(stage, 0, suite.estimate)
        for read in suite.batches(None):
            batch = extractor.runner.resize_to_model(read)
            x = batch.inputs.detach().cpu()
            if x.shape[1:] != first.inputs.shape[1:] or x.dtype != first.inputs.dtype:
                raise NncovError(f"The inputs in {name} differ in size or type. Take each kind on its own.")
            scale = InputRange.of(x, extractor.options.bounds)
            scale.check(x, name)
            units = classifier.floats(scale.to_units(x)).clamp(scale.low, scale.high)
            yield Originals(replace(batch, inputs=x), scale, units.clone(memory_format=torch.contiguous_format))
            extractor.report_progress(stage, done := done + len(batch), suite.estimate)
        extractor.reader.collect_warnings(suite)

    with classifier.ready():
        yield classifier, chunks()
