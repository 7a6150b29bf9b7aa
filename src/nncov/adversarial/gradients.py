"""Turns a model into a differentiable function from inputs to logits, and takes gradients through that function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import ChannelAxis, from_channels_first
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, command, describe_error, option
from nncov.models.outputs import as_logits, scores_in
from nncov.models.placement import DeviceError, raise_if_device_error
from nncov.models.runner import ModelRunner
from nncov.tasks.classification import Classification

LogitsFunction = Callable[[Tensor], Tensor]
"""Maps floats in input units, with the channels of images first, to (inputs, classes) logits."""

LossFunction = Callable[[Tensor, slice], Tensor]
"""Maps one batch's logits to a loss for each input. The slice says which rows of all the inputs the batch holds."""

# This many inputs are enough to find out how a model runs.
SAMPLE_SIZE = 32

_FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
# Probabilities in half precision agree only within this.
_PROBABILITY_TOLERANCE = 5e-3


@dataclass(frozen=True)
class GradientSetup:
    """This holds a model's logits function, and what a trial pass showed about how to call it."""

    logits_of: LogitsFunction
    batch_size: int
    """The number of inputs to give `logits_of` at a time."""
    channel_axis: ChannelAxis | None
    """Where the data keeps its channels, or None if the inputs are not images."""
    final_activation: str | None
    """The function that the model ends in, such as "softmax". Its input is taken as the logits."""


def set_up_gradients(extractor: ActivationExtractor, sample: Batch) -> GradientSetup:
    """Run the model on a sample of the data, and return its logits function for inputs like those.

    Call the function inside `ModelRunner.input_gradients()`, unless the model is being trained.
    """
    runner = extractor.runner
    sample = runner.encode(sample)
    with extractor.running():
        outputs = extractor.predict(sample).outputs
    channel_axis = runner.channel_axis(sample)
    batch_size = _choose_batch_size(extractor, len(sample))
    forward = runner.differentiable(sample)
    final_activation = None
    if extractor.task.classes:
        with runner.input_gradients():
            final_activation = _find_final_activation(runner, sample, outputs, batch_size)

    def logits_of(x: Tensor) -> Tensor:
        inputs = from_channels_first(runner.pad_tensor_to_fixed_size(x), channel_axis)
        return _read_logits(extractor, lambda: forward(inputs), len(inputs), final_activation)[: len(x)]

    return GradientSetup(logits_of, batch_size, channel_axis, final_activation)


def logits_of_records(extractor: ActivationExtractor, batch: Batch, final_activation: str | None) -> Tensor:
    """Return the logits for texts or rows, which the model's encoder has to turn into tensors first."""
    runner = extractor.runner
    batch = runner.encode(batch)
    inputs = runner.prepare(batch)
    return _read_logits(extractor, lambda: runner.call(inputs, batch), len(batch), final_activation)


def to_input_units(runner: ModelRunner, x: Tensor) -> Tensor:
    """Move inputs to the model's device, as floats in input units. Token ids stay integers."""
    if runner.preprocessor.takes_tokens(x):
        return x.to(runner.device)
    dtype = torch.float64 if runner.dtype == torch.float64 else torch.float32
    return InputRange.to_units(x).to(dtype).to(runner.device)


def compute_logits(logits_of: LogitsFunction, x: Tensor, batch_size: int) -> Tensor:
    """Return the logits of any number of inputs, without gradients."""
    with torch.no_grad():
        return torch.cat([logits_of(batch) for batch in x.split(batch_size)])


def compute_gradients(
    logits_of: LogitsFunction, x: Tensor, losses: Sequence[LossFunction], batch_size: int
) -> tuple[Tensor, list[Tensor]]:
    """Return the logits of `x`, and the gradient of each loss with respect to `x`.

    One forward pass serves all the losses. An entry of a gradient that is not finite becomes zero.
    """
    all_logits = []
    gradients: list[list[Tensor]] = [[] for _ in losses]
    for start in range(0, len(x), batch_size):
        rows = slice(start, start + batch_size)
        with torch.enable_grad():
            batch = x[rows].detach().requires_grad_()
            logits = logits_of(batch)
            for position, loss in enumerate(losses):
                is_last = position == len(losses) - 1
                try:
                    (gradient,) = torch.autograd.grad(loss(logits, rows).sum(), batch, retain_graph=not is_last)
                except RuntimeError as error:
                    raise_if_device_error(error, batch.device, len(batch))
                    raise
                gradients[position].append(gradient.nan_to_num_(0, 0, 0))
        all_logits.append(logits.detach())
    return torch.cat(all_logits), [torch.cat(parts) for parts in gradients]


class NoGradientsError(NncovError):
    """No gradient reaches the model's inputs."""


def require_gradients(setup: GradientSetup, x: Tensor, model_name: str) -> None:
    """Raise `NoGradientsError` if no gradient reaches the first inputs of `x`."""
    sample = x[: min(2, setup.batch_size)]
    try:
        compute_gradients(setup.logits_of, sample, [lambda logits, rows: logits], setup.batch_size)
    except DeviceError:
        raise
    except (RuntimeError, NncovError) as error:
        raise NoGradientsError(
            f"{model_name} has no gradients ({describe_error(error.__cause__ or error)}). It may be an ONNX file, be "
            f"quantised, or use no_grad, detach or NumPy. Use its float PyTorch version, or try {command('fuzz')}, "
            f"or {command('attack')} with {option('attacks', 'square')}, which needs no gradients."
        ) from error


def _choose_batch_size(extractor: ActivationExtractor, sample_size: int) -> int:
    if extractor.one_at_a_time:
        return 1
    required = extractor.runner.model.fixed_batch or extractor.options.batch_size
    size = required or extractor.fast_batch_size() or sample_size
    return min(size, extractor.runner.model.max_batch or size)


class _FinalActivationRecorder(TorchFunctionMode):
    """This remembers the last softmax, log-softmax or sigmoid that ran inside its block, and that function's input."""

    def __init__(self) -> None:
        super().__init__()
        self.name: str | None = None
        self.input = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _FINAL_ACTIVATIONS:
            self.name = name
            self.input = args[0] if args else kwargs["input"]
        return func(*args, **(kwargs or {}))

    def logits(self, count: int) -> Tensor:
        """Return the recorded input as the logits of `count` inputs."""
        return as_logits(_promote_to_float32(self.input).reshape(count, -1), probabilities=False)


def _find_final_activation(runner: ModelRunner, sample: Batch, outputs: Tensor, batch_size: int) -> str | None:
    """Return the name of the softmax or sigmoid that gives the model's `outputs` for the sample, if there is one.

    Probabilities saturate, and then their gradients vanish. The logits before them do not.
    """
    count = runner.model.fixed_batch or min(len(sample), batch_size)
    rows = [row % len(sample) for row in range(count)]
    batch = sample.take(rows)
    expected = outputs[rows].softmax(1)
    recorder = _FinalActivationRecorder()
    with recorder:
        runner.call(runner.prepare(batch), batch)
    if recorder.name is None or recorder.input.numel() not in (count, expected.numel()):
        return None
    probabilities = recorder.logits(count).cpu().softmax(1)
    if probabilities.shape != expected.shape:
        return None
    return recorder.name if probabilities.allclose(expected, atol=_PROBABILITY_TOLERANCE, equal_nan=True) else None


def _read_logits(
    extractor: ActivationExtractor, run_model: Callable[[], Any], count: int, final_activation: str | None
) -> Tensor:
    """Run the model on `count` inputs and return their logits. Unlike `Task.decode`, this keeps the gradient.

    A model without classes gives its output as it is.
    """
    if final_activation:
        recorder = _FinalActivationRecorder()
        with recorder:
            run_model()
        return recorder.logits(count)
    scores = scores_in(extractor.output_reader.select(run_model()), count)
    if scores is None:
        raise NncovError(
            f"{extractor.runner.model.name} does not return one row of numbers for each input. "
            "Give a module that calls it and returns an (inputs, scores) tensor."
        )
    if isinstance(extractor.task, Classification):
        return as_logits(_promote_to_float32(scores), extractor.task.returns_probabilities)
    return scores


def _promote_to_float32(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
