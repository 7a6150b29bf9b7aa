"""Derives a global upper bound on a model's Lipschitz constant in the L-infinity norm from its weights.

One batch is run, and a bound is carried along torch's elementary operations, so the graph is followed however the
model's code is written. Bounds are kept as log10, because they outgrow any float.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nncov.adversarial.gradients import LogitsFunction
from nncov.adversarial.results import LipschitzBound
from nncov.data.tensors import tensors_in

_Bound = float | str
"""The log10 of a tensor's bound, or the name of the operation that makes it undefined."""

# These operations never make the largest change of a value larger.
_NON_EXPANSIVE = (
    "relu tanh abs neg clamp clamp_min clamp_max hardtanh threshold softplus log_sigmoid_forward sin cos "
    "mean amax amin max min maximum minimum max_pool2d_with_indices max_pool3d_with_indices max_pool2d "
    "adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "clone _to_copy _unsafe_view cat stack repeat roll flip index index_select gather im2col "
    "pixel_shuffle pixel_unshuffle channel_shuffle"
)
_LIPSCHITZ_CONSTANTS = {
    **dict.fromkeys(_NON_EXPANSIVE.split(), 1.0),
    "sigmoid": 1 / 4,
    "hardsigmoid": 1 / 6,
    "hardswish": 1.5,
    "gelu": 1.129,
    "silu": 1.1,
    "mish": 1.089,
    "_softmax": 1 / 2,
    "_log_softmax": 2.0,
}
# These operations use only the shape of their argument.
_SHAPE_ONLY = ("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full")


def lipschitz_bound(logits_of: LogitsFunction, x: Tensor) -> LipschitzBound:
    """Run the function on `x`, and return a bound that holds for every input, or the reason why there is none."""
    with _BoundPropagator(x) as propagator:
        logits = logits_of(x)
    bound = propagator.bound_of(logits)
    if propagator.saw_branch:
        bound = "a branch on the input's values"
    elif bound is None:
        bound = "a step outside torch"
    if isinstance(bound, str):
        return LipschitzBound(None, f"there is no rule for {bound}")
    return LipschitzBound(bound)


class _BoundPropagator(TorchDispatchMode):
    """This gives a bound to every tensor that is computed from the input inside its block.

    A bound belongs to a tensor's storage, so that views share it and a change in place reaches every view.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_branch = False
        """Whether a value that depends on the input was taken out of torch, as an `if` does."""
        # Each tensor is held, so that its address cannot be used again.
        self._bounds: dict[int, tuple[_Bound, Tensor]] = {}
        self._set_bound(x, 0.0)

    def bound_of(self, value: Any) -> _Bound | None:
        """Return a value's bound, or None if it does not depend on the input."""
        if not isinstance(value, Tensor):
            return None
        entry = self._bounds.get(_storage_address(value))
        return None if entry is None else entry[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        input_bounds = [bound for bound in map(self.bound_of, tensors_in((args, kwargs))) if bound is not None]
        if not input_bounds or func.is_view or name in _SHAPE_ONLY:
            return output
        results = tensors_in(output)
        if not results:
            self.saw_branch = True
            return output
        arguments = _bind_arguments(func, args, kwargs)
        self._set_bound(results[0], self._propagate(name, arguments, results[0], input_bounds))
        for further_result in results[1:]:  # No rule covers these, such as the indices of a maximum.
            self._set_bound(further_result, name.strip("_"))
        return output

    def _set_bound(self, tensor: Tensor, bound: _Bound) -> None:
        previous = self.bound_of(tensor)
        if previous is not None and tensor.nbytes < tensor.untyped_storage().nbytes():
            # Only a part of the storage was written, and the rest keeps its bound.
            bound = _weaker_bound(previous, bound)
        if tensor.numel():
            self._bounds[_storage_address(tensor)] = (bound, tensor)

    def _propagate(self, name: str, arguments: dict[str, Any], output: Tensor, input_bounds: list[_Bound]) -> _Bound:
        """Return the bound of an operation's output. Once a bound is undefined, so are all that follow from it."""
        defined_bounds = []
        for input_bound in input_bounds:
            if isinstance(input_bound, str):
                return input_bound
            defined_bounds.append(input_bound)
        bound = self._apply_rule(name, arguments, output, defined_bounds)
        if bound is None or not output.is_floating_point():
            return name.strip("_")
        return bound

    def _apply_rule(self, name: str, arguments: dict[str, Any], output: Tensor, bounds: list[float]) -> float | None:
        """Return the bound of an operation's output from the `bounds` of its inputs, or None if there is no rule."""
        values = iter(arguments.values())
        first = next(values)
        second: Any = next(values, None)
        if name in ("add", "sub"):
            return _bound_of_sum((self.bound_of(first), 1), (self.bound_of(second), arguments["alpha"]))
        if name == "rsub":
            return _bound_of_sum((self.bound_of(second), 1), (self.bound_of(first), arguments["alpha"]))
        if name == "copy":
            return -math.inf if self.bound_of(second) is None else max(bounds)
        if name == "addmm":
            product = self._bound_of_product(arguments["mat1"], arguments["mat2"])
            if product is None:
                return None
            return _bound_of_sum((product, arguments["alpha"]), (self.bound_of(first), arguments["beta"]))
        if name in ("mm", "bmm"):
            return self._bound_of_product(first, second)
        if name in _LIPSCHITZ_CONSTANTS:
            has_jump = name == "threshold" and arguments["threshold"] != arguments["value"]
            if has_jump or arguments.get("divisor_override"):
                return None
            return max(bounds) + math.log10(_LIPSCHITZ_CONSTANTS[name])
        if len(bounds) > 1:  # The rules below need every other argument to be a constant.
            return None
        if name == "mul":
            constant = first if self.bound_of(first) is None else second
            return _scale_bound(bounds[0], constant)
        if self.bound_of(first) is None:
            return None
        factors = _expansion_factors(name, arguments, first, second, output)
        return None if factors is None else _scale_bound(bounds[0], factors)

    def _bound_of_product(self, left: Tensor, right: Tensor) -> float | None:
        """Return the bound of a matrix product, or None if both sides depend on the input."""
        left_bound = self.bound_of(left)
        right_bound = self.bound_of(right)
        if left_bound is not None and right_bound is not None:
            return None
        if isinstance(left_bound, float):
            return _scale_bound(left_bound, _magnitudes(right).sum(-2))
        if isinstance(right_bound, float):
            return _scale_bound(right_bound, _magnitudes(left).sum(-1))
        return -math.inf


def _bind_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of an operation's arguments by name, in the order of its signature and with their defaults."""
    arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
    arguments.update(zip(list(arguments), args, strict=False))
    return arguments | kwargs


def _expansion_factors(name: str, arguments: dict[str, Any], x: Tensor, constant: Any, output: Tensor) -> Any:
    """Return by how much an operation on `x` can stretch a change, for each channel or for all, or None if unknown.

    `constant` is the operation's second argument, such as a weight, a divisor or a slope.
    """
    if name == "convolution":
        if arguments["transposed"]:
            return _magnitudes(constant).unflatten(0, (arguments["groups"], -1)).flatten(3).sum((1, 3))
        return _magnitudes(constant).flatten(1).sum(1)
    if "batch_norm" in name and arguments.get("running_var") is not None and not arguments.get("training"):
        gamma = 1 if constant is None else _magnitudes(constant)
        eps = arguments["eps"] if "eps" in arguments else arguments["epsilon"]  # cuDNN's kernel has the longer name.
        return gamma / (_magnitudes(arguments["running_var"]) + eps).sqrt()
    if name == "div" and arguments.get("rounding_mode") is None:
        return 1 / _magnitudes(constant)
    if name in ("leaky_relu", "_prelu_kernel"):
        return _magnitudes(constant).clamp(min=1)
    if name == "elu":
        return arguments["scale"] * max(1, abs(arguments["alpha"] * arguments["input_scale"]))
    if name == "sum":
        return x.numel() / output.numel()
    return None


def _magnitudes(constant: Any) -> Tensor:
    if isinstance(constant, Tensor):
        constant = constant.detach().cpu()  # A copy that also converts would need float64 on the device.
    return torch.as_tensor(constant, dtype=torch.float64, device="cpu").abs()


def _scale_bound(bound: float, factors: Any) -> float:
    """Return the bound after a multiplication by the largest of the factors."""
    return bound + float(_magnitudes(factors).max().log10())


def _bound_of_sum(*terms: tuple[Any, Any]) -> float:
    """Return the bound of a weighted sum. A term is a bound, which is None for a constant, and its factor."""
    natural_logs = [_scale_bound(bound, factor) * math.log(10) for bound, factor in terms if bound is not None]
    return float(np.logaddexp.reduce(natural_logs)) / math.log(10)


def _weaker_bound(first: _Bound, second: _Bound) -> _Bound:
    if isinstance(first, str):
        return first
    if isinstance(second, str):
        return second
    return max(first, second)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
