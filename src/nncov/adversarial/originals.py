"""The data, a chunk at a time, checked and made ready for a `Classifier`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nncov.adversarial.classifier import Classifier
from nncov.data.batch import Batch
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_list
from nncov.data.input_range import InputRange
from nncov.findings.subject import Subject


@dataclass(frozen=True, eq=False)
class Originals:
    batch: Batch
    scale: InputRange
    x: Tensor
    """As the classifier takes them."""


@contextmanager
def originals(subject: Subject, suite: Suite, stage: str) -> Iterator[tuple[Classifier, Iterator[Originals]]]:
    instrument, name = subject.instrument, format_list(suite.names)
    suite.check_order()
    suite, first = suite.peeked()
    if first is None:
        raise NncovError(f"There are no inputs in {name}. Give at least one.")
    first = instrument.feeder.encoded(first)
    if not isinstance(first.inputs, Tensor) or first.time_first or instrument.feeder.takes_tokens(first.inputs):
        raise NncovError(
            f"Gradients need one array of real values or pixels, and {name} holds tokens, or several arrays. "
            "Wrap the model so that it takes the one input to be changed."
        )
    with subject.running():
        first = instrument.feeder.at_model_size(first)
    classifier = Classifier(subject, first.take(slice(32)) if instrument.options.get("batch_size") is None else first)

    def chunks() -> Iterator[Originals]:
        done = 0
        instrument.report(stage, 0, suite.estimate)
        for read in suite.batches(None):
            batch = instrument.feeder.at_model_size(read)
            x = batch.inputs.detach().cpu()
            if x.shape[1:] != first.inputs.shape[1:] or x.dtype != first.inputs.dtype:
                raise NncovError(f"The inputs in {name} differ in size or type. Take each kind on its own.")
            scale = InputRange.of(x, instrument.options.get("bounds"))
            scale.check(x, name)
            units = classifier.floats(scale.units(x)).clamp(scale.low, scale.high)
            yield Originals(replace(batch, inputs=x), scale, units.clone(memory_format=torch.contiguous_format))
            instrument.report(stage, done := done + len(batch), suite.estimate)
        instrument.note_warnings(suite)

    with classifier.ready():
        yield classifier, chunks()
