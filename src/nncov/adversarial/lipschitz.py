"""A global upper bound on the Lipschitz constant in the L-infinity norm, from the weights.

One input is run, and a bound is carried along torch's elementary operations. So the graph is followed however
the model's code is written. Bounds are kept as log10, because they outgrow any float.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nncov.data.tensors import tensors_in

Bound = float | str
"""log10 of a bound, or the name of the operation that makes it undefined."""

_UNIT = (
    "relu tanh abs neg clamp clamp_min clamp_max hardtanh threshold softplus log_sigmoid_forward sin cos "
    "mean amax amin max min maximum minimum max_pool2d_with_indices max_pool3d_with_indices max_pool2d "
    "adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "clone _to_copy _unsafe_view cat stack repeat roll flip index index_select gather im2col "
    "pixel_shuffle pixel_unshuffle channel_shuffle"
)
_SLOPES = dict.fromkeys(_UNIT.split(), 1.0)
_SLOPES |= {"sigmoid": 1 / 4, "hardsigmoid": 1 / 6, "hardswish": 1.5, "gelu": 1.129, "silu": 1.1, "mish": 1.089}
_SLOPES |= {"_softmax": 1 / 2, "_log_softmax": 2.0}
_OF_SHAPE = ("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full")


def lipschitz_bound(function: Callable[[Tensor], Tensor], x: Tensor) -> Bound:
    with _Tracker(x) as tracker:
        output = function(x)
    bound = tracker.bound(output)
    return tracker.branch or ("a step outside torch" if bound is None else bound)


class _Tracker(TorchDispatchMode):
    """Bounds belong to memory, so that views share them and changes in place reach every view."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.branch: str | None = None
        self._bounds: dict[int, tuple[Bound, Tensor]] = {}  # The tensor keeps its address from being reused.
        self._set(x, 0.0)

    def bound(self, value: Any) -> Bound | None:
        """None for what does not depend on the input."""
        known = self._bounds.get(_address(value)) if isinstance(value, Tensor) else None
        return known[0] if known else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output, name = func(*args, **kwargs), func.overloadpacket.__name__.removesuffix("_")
        bounds = [bound for bound in map(self.bound, tensors_in((args, kwargs))) if bound is not None]
        if not bounds or func.is_view or name in _OF_SHAPE:
            return output
        results = tensors_in(output)
        if not results:
            self.branch = "a branch on the input's values"
            return output
        if unknown := [bound for bound in bounds if isinstance(bound, str)]:
            bound: Bound = unknown[0]
        else:
            names = [argument.name for argument in func._schema.arguments]
            given = {argument.name: argument.default_value for argument in func._schema.arguments}
            found = self._rule(name, given | dict(zip(names, args, strict=False)) | kwargs, results[0], bounds)
            bound = name.strip("_") if found is None or not results[0].is_floating_point() else found
        self._set(results[0], bound)
        for other in results[1:]:
            self._set(other, name.strip("_"))
        return output

    def _set(self, tensor: Tensor, bound: Bound) -> None:
        old = self.bound(tensor)
        if old is not None and tensor.nbytes < tensor.untyped_storage().nbytes():  # The rest is as it was.
            bound = old if isinstance(old, str) else bound if isinstance(bound, str) else max(old, bound)
        if tensor.numel():
            self._bounds[_address(tensor)] = bound, tensor

    def _rule(self, name: str, given: dict[str, Any], output: Tensor, bounds: list[Any]) -> float | None:
        arguments: list[Any] = [*given.values(), None]
        first, second = arguments[:2]
        if name in ("add", "sub", "rsub"):
            plain, scaled = (second, first) if name == "rsub" else (first, second)
            return _sum((self.bound(plain), 1), (self.bound(scaled), given["alpha"]))
        if name == "copy":
            return max(bounds) if self.bound(second) is not None else -math.inf
        if name == "addmm":
            product = self._product(given["mat1"], given["mat2"])
            return None if product is None else _sum((product, given["alpha"]), (self.bound(first), given["beta"]))
        if name in ("mm", "bmm"):
            return self._product(first, second)
        if name in _SLOPES:
            broken = given.get("divisor_override") or (name == "threshold" and given["threshold"] != given["value"])
            return None if broken else max(bounds) + math.log10(_SLOPES[name])
        if name == "mul" and len(bounds) == 1:
            return _scaled(bounds[0], first if self.bound(first) is None else second)
        if len(bounds) > 1 or self.bound(first) is None:
            return None
        factor = _factor(name, given, first, second, output)
        return None if factor is None else _scaled(bounds[0], factor)

    def _product(self, left: Tensor, right: Tensor) -> float | None:
        a, b = self.bound(left), self.bound(right)
        if a is not None and b is not None:
            return None
        if isinstance(a, float):
            return _scaled(a, _sizes(right).sum(-2))
        return _scaled(b, _sizes(left).sum(-1)) if isinstance(b, float) else -math.inf


def _factor(name: str, given: dict[str, Any], x: Tensor, weight: Any, output: Tensor) -> Any:
    """By how much, at most, an operation on `x` with constants stretches a change."""
    if name == "convolution" and given["transposed"]:
        return _sizes(weight).unflatten(0, (given["groups"], -1)).flatten(3).sum((1, 3))
    if name == "convolution":
        return _sizes(weight).flatten(1).sum(1)
    if "batch_norm" in name and given.get("running_var") is not None and not given.get("training"):
        gamma = 1 if weight is None else _sizes(weight)
        return gamma / (_sizes(given["running_var"]) + given["eps" if "eps" in given else "epsilon"]).sqrt()
    if name == "div" and given.get("rounding_mode") is None:
        return 1 / _sizes(weight)
    if name in ("leaky_relu", "_prelu_kernel"):
        return _sizes(weight).clamp(min=1)
    if name == "elu":
        return given["scale"] * max(1, abs(given["alpha"] * given["input_scale"]))
    return x.numel() / output.numel() if name == "sum" else None


def _sizes(constant: Any) -> Tensor:
    return torch.as_tensor(constant, dtype=torch.float64, device="cpu").detach().abs()


def _scaled(bound: float, factors: Any) -> float:
    return bound + float(_sizes(factors).max().log10())


def _sum(*terms: tuple[Any, Any]) -> float:
    logs = [_scaled(bound, factor) * math.log(10) for bound, factor in terms if bound is not None]
    return float(np.logaddexp.reduce(logs)) / math.log(10)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
