"""The model as attacks see it: floats in input units go in, colours first, and logits come out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import from_channels_first, to_channels_first
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, describe_error
from nncov.models.outputs import as_logits, scores_in
from nncov.tasks.classification import Classification

Loss = Callable[[Tensor, slice], Tensor]
"""From the logits of some rows of a batch, and which rows they are, to a value for each."""

_ENDINGS = ("softmax", "log_softmax", "sigmoid")


class Classifier(nn.Module):
    """Use inside `ready()`. It has no parameters of its own, so nothing done to it reaches the user's model."""

    def __init__(self, extractor: ActivationExtractor, sample: Batch) -> None:
        super().__init__()
        sample = extractor.runner.encode(sample)
        with extractor.running():
            expected = extractor.predict(sample).outputs
        self.extractor, self.device, self.classes = extractor, extractor.runner.device, extractor.task.classes
        self.colour_axis = extractor.runner.channel_axis(sample)
        size = (
            extractor.runner.model.fixed_batch
            or extractor.options.batch_size
            or extractor.fast_batch_size()
            or len(sample)
        )
        self.batch_size = 1 if extractor.one_at_a_time else size
        self.ending: str | None = None
        """The function, such as a softmax, that the model ends in, and whose input is taken instead."""
        self._call = extractor.runner.differentiable(sample)
        self._probabilities = isinstance(extractor.task, Classification) and extractor.task.returns_probabilities
        if self.classes:
            with self.ready():
                self._find_ending(extractor.runner.prepare, sample, expected)
        self.eval()

    @contextmanager
    def ready(self) -> Iterator[None]:
        module = self.extractor.runner.model.module
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.extractor.runner.running())
            for parameter in module.parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.requires_grad_, True)
                    parameter.requires_grad_(False)
            if any(isinstance(part, nn.RNNBase) for part in module.modules()):
                # cuDNN has no backward pass for recurrent layers in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

    def forward(self, x: Tensor) -> Tensor:
        count, size = len(x), self.extractor.runner.model.fixed_batch or 0
        filled = x if count >= size else x[torch.arange(size) % count]
        return self._logits_from(lambda: self._call(from_channels_first(filled, self.colour_axis)), len(filled))[:count]

    def answer(self, batch: Batch) -> Tensor:
        """The logits for any batch, such as one of texts."""
        runner = self.extractor.runner
        batch = runner.encode(batch)
        inputs = runner.prepare(batch)
        return self._logits_from(lambda: runner.call(inputs, batch), len(batch))

    def _logits_from(self, call: Callable[[], Any], count: int) -> Tensor:
        if self.ending:
            with _LastEnding() as last:
                call()
            return as_logits(_widened(last.source).reshape(count, -1), False)
        if (scores := scores_in(call(), count)) is None:
            raise NncovError(
                f"{self.extractor.runner.model.name} does not return one row of numbers for each input. Wrap it."
            )
        return as_logits(_widened(scores), self._probabilities) if self.classes else scores

    def logits(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self(part) for part in x.split(self.batch_size)])

    def gradients(self, x: Tensor, *losses: Loss) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each loss's gradient. One forward pass serves them all."""
        logits, found = [], []
        for start in range(0, len(x), self.batch_size):
            rows = slice(start, start + self.batch_size)
            with torch.enable_grad():
                part = x[rows].detach().requires_grad_()
                logits.append(self(part))
                found.append([_gradient(loss(logits[-1], rows), part, loss is not losses[-1]) for loss in losses])
        return torch.cat(logits).detach(), [torch.cat(parts) for parts in zip(*found, strict=True)]

    def check_gradients(self, x: Tensor) -> None:
        try:
            self.gradients(x[: self.batch_size], lambda logits, _: logits)
        except (RuntimeError, NncovError) as error:
            raise NncovError(
                f"{self.extractor.runner.model.name} has no gradients ({describe_error(error.__cause__ or error)}). It may be an ONNX file, "
                "quantised, or use no_grad, detach or NumPy. Use its float PyTorch version, or try 'nncov fuzz'."
            ) from error

    def _find_ending(self, prepare: Callable[[Batch], Any], sample: Batch, expected: Tensor) -> None:
        """Probabilities saturate, and their gradients vanish. The logits before them do not."""
        rows = [
            row % len(sample)
            for row in range(self.extractor.runner.model.fixed_batch or min(len(sample), self.batch_size))
        ]
        some, expected = sample.take(rows), expected[rows]
        with _LastEnding() as last:
            self.extractor.runner.call(prepare(some), some)
        if last.name and last.source.numel() in (len(some), expected.numel()):
            before = as_logits(_widened(last.source).reshape(len(some), -1), False).cpu()
            wanted = expected.softmax(1)
            same = before.shape == wanted.shape and before.softmax(1).allclose(wanted, atol=5e-3, equal_nan=True)
            self.ending = last.name if same else None

    def floats(self, units: Tensor) -> Tensor:
        """From the layout of the data, onto the model's device."""
        return self.placed(to_channels_first(units, self.colour_axis))

    def placed(self, x: Tensor) -> Tensor:
        """Inputs that have their colours first, in input units on the model's device."""
        runner = self.extractor.runner
        if runner.preprocessor.takes_tokens(x):
            return x.to(self.device)
        return InputRange.to_units(x).to(self.device, torch.float64 if runner.dtype == torch.float64 else torch.float32)


class _LastEnding(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.name: str | None = None
        self.source = torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ENDINGS:
            self.name, self.source = name, args[0] if args else kwargs["input"]
        return func(*args, **(kwargs or {}))


def _widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _gradient(values: Tensor, x: Tensor, again: bool) -> Tensor:
    return torch.autograd.grad(values.sum(), x, retain_graph=again)[0].nan_to_num_(0, 0, 0)
