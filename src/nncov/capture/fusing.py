"""Runs a convolution on a CPU as one kernel with the batch norm, sum and ReLU that follow it.

What follows, and whether the model keeps the values in between, shows only after a call has returned. So each of these
calls gives a stand-in, and the work is put off until the next call of another kind. Every stand-in that is still alive
then gets its values. The model's own code runs as it always does.

Code that bypasses torch's function modes, such as TorchScript, would read NaN from a stand-in. Capture compares a trial
pass with a plain one, looks for NaN after every pass, and gives up fusing if either shows a difference.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.capture import steps
from nncov.capture.kernels import Convolution, Folded, Geometry, Norm, halved
from nncov.capture.steps import Kind, Step
from nncov.data.tensors import tensors_in

# With fewer values for each input, putting a convolution off costs more than it saves.
SMALLEST = 2**11
# The mean window is a saving only if it is well smaller than the map.
POSITIONS_A_TAP = 4
# Folded weights are copies.
MAX_WEIGHTS = 2**27
FOLDS_EACH = 4

_BLIND = {Tensor.dim, Tensor.size, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device"))}
# What a shortcut does to its input between a block's last convolution and its sum. These change nothing in place.
_SHORTCUTS = {Tensor.__getitem__, F.pad, F.avg_pool2d}
# A change made through `data` leaves the tensor's version as it was.
_UNTRACKED = {getattr(vars(torch._C.TensorBase)["data"], way) for way in ("__get__", "__set__")}


@dataclass(eq=False)
class _Chain:
    convolution: Convolution
    x: Tensor
    stand_ins: list[weakref.ref[Tensor] | None]
    """For the convolution, and then for each step. None for one that the next step overwrote."""
    steps: list[Step] = field(default_factory=list)

    def alive(self) -> list[Tensor | None]:
        return [None if reference is None else reference() for reference in self.stand_ins]


class Fuser:
    """Makes the calls of one pass after another. End each pass with `settle`, and then ask `in_doubt`."""

    def __init__(self) -> None:
        self.means: Tensor | None = None
        """If the latest call was a convolution that was put off, its channels' means."""
        self._chain: _Chain | None = None
        self._nan = torch.empty(0, dtype=torch.float32, device="cpu")
        self._convolutions: dict[object, Convolution] = {}
        self._folded: dict[object, Folded] = {}
        self._copied: dict[int, tuple[Tensor, int]] = {}  # By id, each tensor that was copied, and its version then.
        self._room, self._doubtful = MAX_WEIGHTS, False
        self._sums: list[Tensor] = []  # Between them, they hold any NaN that a kernel's ReLU would hide.
        self._summed: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.means, output = None, None
        if func in _BLIND or (func in _SHORTCUTS and not self._is_waiting(tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        if func in steps.FOLLOWING and (output := self._extend(func, args, kwargs)) is not None:
            return output
        self.settle()
        if func is torch.conv2d and (read := steps.convolution(*args, **kwargs)):
            output = self._start(*read)
        elif func is F.max_pool2d and (x := steps.halving(*args, **kwargs)) is not None:
            output = halved(x)
        elif func in _UNTRACKED and id(args[0]) in self._copied:
            self._doubtful = True
        return func(*args, **kwargs) if output is None else output

    def settle(self) -> None:
        """The kernel goes as far as the first values that the model still holds. Later steps run one by one."""
        if (chain := self._chain) is None:
            return
        self._chain, self.means, alive = None, None, chain.alive()
        first = next((at for at, stand_in in enumerate(alive) if stand_in is not None), len(chain.steps))
        fused = {step.kind: step.operand for step in chain.steps[:first]}
        with torch.no_grad():
            values = self._kernel(chain, fused.get(Kind.NORM))(chain.x, fused.get(Kind.SUM), Kind.RELU in fused)
            for step, stand_in in zip([None, *chain.steps[first:]], alive[first:], strict=True):
                values = values if step is None else step(values)
                if stand_in is not None:
                    stand_in.data = values

    def in_doubt(self) -> bool:
        """Whether any pass so far may have differed from a plain one by more than rounding."""
        sums, self._sums = self._sums, []
        self._doubtful |= bool(sums) and not torch.cat([x.view(-1) for x in sums]).sum().isfinite()
        self._doubtful |= any(_version(x) != version for x, version in self._copied.values())
        return self._doubtful

    def _start(self, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor | None:
        key = id(weight), id(bias), geometry
        convolution = self._convolutions.get(key) or Convolution(weight, bias, geometry)
        _, channels, height, width = shape = convolution.output_shape(x)
        # An axis of length one leaves the memory format open, and a map of one column counts as a sequence.
        if channels * height * width < SMALLEST or min(channels, height, width) <= 1:
            return None
        if height * width < POSITIONS_A_TAP * weight.shape[2] * weight.shape[3]:
            return None
        if key not in self._convolutions:
            if weight.numel() > self._room:
                return None
            self._convolutions[key], self._room = convolution, self._room - weight.numel()
            self._note_copies(weight, bias)
        self.means = convolution.means(x)
        self._sums.append(self.means)
        self._summed[id(x), _version(x)] = x
        stand_in = self._stand_in(shape)
        self._chain = _Chain(convolution, x, [weakref.ref(stand_in)])
        return stand_in

    def _extend(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if (chain := self._chain) is None or (latest := chain.alive()[-1]) is None:
            return None
        step = steps.FOLLOWING[func](latest, *args, **kwargs)
        if step is None or (chain.steps and step.kind <= chain.steps[-1].kind):
            return None
        if step.kind is Kind.SUM:
            if self._is_waiting([step.operand]):
                return None
            if (id(step.operand), _version(step.operand)) not in self._summed:
                self._sums.append(step.operand.sum())
        if step.in_place:
            chain.stand_ins[-1] = None
        output = latest if step.in_place else self._stand_in(latest.shape)
        chain.steps.append(step)
        chain.stand_ins.append(weakref.ref(output))
        return output

    def _kernel(self, chain: _Chain, norm: Norm | None) -> Folded:
        key = chain.convolution, norm and (*map(id, norm[:4]), norm.eps)
        if key not in self._folded:
            folded = self._folded[key] = chain.convolution.folded(norm, chain.x)
            self._note_copies(*(norm[:4] if norm else ()))
            # A norm that is made anew in each pass would be folded without end.
            self._doubtful |= not folded.finite or len(self._folded) > FOLDS_EACH * len(self._convolutions)
        return self._folded[key]

    def _stand_in(self, shape: tuple[int, ...]) -> Tensor:
        inputs, channels, height, width = shape
        if len(self._nan) < (count := inputs * channels * height * width):
            self._nan = self._nan.new_full([count], torch.nan)
        return self._nan.as_strided(shape, (count // inputs, 1, width * channels, channels)).data

    def _is_waiting(self, tensors: list[Tensor]) -> bool:
        return self._chain is not None and any(x is stand_in for stand_in in self._chain.alive() for x in tensors)

    def _note_copies(self, *tensors: Tensor | None) -> None:
        for x in tensors:
            if x is not None:
                self._copied.setdefault(id(x), (x, _version(x)))


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
