"""Watches a forward pass, and reports each layer's output to a listener as soon as it exists.

Two mechanisms of torch work together. A `TorchFunctionMode` sees every function call, so linear maps and
convolutions are caught in one way, whether they come from a module, a subclass or a bare `F.conv2d`. Module hooks
keep track of which module is running, and report the few layers that are best measured as a whole module.

An active function mode also makes torch's transformer modules leave their fast path, inside which nothing can be seen.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from nncov.capture import layer_types
from nncov.capture.layer_names import LayerNamer
from nncov.capture.layer_output import (
    ConvolutionWindow,
    FeatureShape,
    LayerListener,
    LayerOutput,
    LayerRole,
    LayerTensor,
)
from nncov.capture.layer_types import FeatureAxisTracker
from nncov.capture.plan import CaptureSettings
from nncov.models.onnx.module import OnnxModule
from nncov.models.wrappers import named_modules

_BILINEAR_ARGUMENTS = ("input1", "input2", "weight")
_CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation")
_NO_LAYER_YET = FeatureShape(ndim=-1, feature_axis=-1, width=0)


class ForwardTracer(TorchFunctionMode):
    """Reports the layers of a model to a listener, and never changes a value.

    Example:
        with tracer.installed(), tracer.listening(listener):
            model(x)
    """

    def __init__(self, root: nn.Module, settings: CaptureSettings) -> None:
        super().__init__()
        self.names = LayerNamer(root)
        self.ended_in_sigmoid = False
        """Whether the latest pass ran a sigmoid after its last weighted layer, and no other non-linearity since."""
        self._root = root
        self._settings = settings
        self._modules = [module for _, module in named_modules(root)]

        # Hooks run for every module of every pass, so these questions are answered once, as sets of ids.
        def ids_of(condition: Callable[[nn.Module], bool]) -> set[int]:
            return {id(module) for module in self._modules if condition(module)}

        self._whole_modules = ids_of(layer_types.is_measured_as_module)
        self._activations = ids_of(layer_types.is_activation) if settings.activations else set()
        self._requested = ids_of(lambda module: settings.wants_module(self.names.paths[id(module)]))
        self._reported = self._whole_modules | self._activations | self._requested
        self._muted_inside = self._whole_modules | ids_of(lambda module: isinstance(module, ParametrizationList))

        # A weighted layer knows its own feature axis, so this only costs time if other outputs are measured.
        self._feature_axes = FeatureAxisTracker() if settings.activations or self._requested else None

        self._listener: LayerListener | None = None
        self._mute_depth = 0  # While this is positive, calls are not reported.
        self._latest_shape = _NO_LAYER_YET
        self._product_without_bias: LayerOutput | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the module hooks on the model inside the block. They do nothing outside `listening`."""
        self.names.find_parameters()
        always_hooked = {id(self._root), *self._activations, *self._requested}
        before = _for_this_thread(self._before_module)
        after = _for_this_thread(self._after_module)
        with ExitStack() as hooks:
            for module in self._modules:
                if isinstance(module, torch.jit.ScriptModule):
                    continue
                if id(module) in always_hooked or layer_types.needs_hooks(module):
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after, with_kwargs=True, always_call=True))
            yield

    @contextmanager
    def listening(self, listener: LayerListener) -> Iterator[None]:
        """Report the one forward pass inside the block to `listener`."""
        self.names.start_pass()
        self._mute_depth = 0
        self._latest_shape = _NO_LAYER_YET
        with ExitStack() as stack:
            # A compiled graph would hide its calls. Nothing is compiled unless dynamo was imported.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            self._listener = listener
            try:
                yield
            finally:
                self._listener = None
                self._product_without_bias = None

    def watch(self, listener: LayerListener, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the root module's `forward` directly, and stand in for the root's hooks, which that bypasses."""
        with self.listening(listener):
            self._before_module(self._root, args, kwargs)
            output = forward(*args, **kwargs)
            self._after_module(self._root, args, kwargs, output)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function unchanged, and report it if it is a layer."""
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self._listener is None or self._mute_depth or not isinstance(output, Tensor):
            return output
        function = getattr(func, "__name__", "").partition(".")[0]  # Exported graphs call "conv2d.default".
        if self._feature_axes is not None:
            self._feature_axes.follow(function, args, output)
        if function in layer_types.WEIGHTED_FUNCTIONS:
            self._report_weighted_function(function, args, kwargs, output)
        elif function in layer_types.MATRIX_PRODUCTS:
            self._report_product(function, args[layer_types.MATRIX_PRODUCTS[function] :], output)
        elif function in layer_types.UNMEASURED_PRODUCTS:
            self.names.note_unmeasured_product(args)
        elif function in layer_types.ADDITIONS and self._product_without_bias is not None:
            self._report_added_bias(self._product_without_bias, args, output)
        elif function in layer_types.NON_LINEARITIES:
            self.ended_in_sigmoid = function.startswith("sigmoid")
            if self._settings.activations:
                self._report_non_linearity(function.strip("_"), output)
        return output

    def _report_weighted_function(self, function: str, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        argument_names = _BILINEAR_ARGUMENTS if function == "bilinear" else _CONVOLUTION_ARGUMENTS
        arguments = dict(zip(argument_names, args, strict=False)) | kwargs
        weight = arguments["weight"]
        # The axis counts from the end, because a convolution also takes an input without a batch axis.
        feature_axis = 1 - weight.ndim if function.startswith("conv") else -1
        window = ConvolutionWindow.from_arguments(arguments) if function in ("conv1d", "conv2d") else None
        name, type_name = self.names.name_weighted_call(function, weight)
        layer_input = LayerTensor(arguments[argument_names[0]], feature_axis)
        self._report(LayerOutput("weighted", name, type_name, LayerTensor(output, feature_axis), layer_input, window))

    def _report_product(self, function: str, factors: Any, output: Tensor) -> None:
        """Report `x @ W` as a layer if W is a parameter matrix and x is not a parameter."""
        if len(factors) != 2 or not all(isinstance(factor, Tensor) for factor in factors):
            return
        left, right = factors
        linear = self.names.find_linear(left)
        if linear is not None and function != "addmm" and right.ndim > 1 and not self.names.parameter_name(right):
            self._report_transposed_linear(linear, right, output)
            return
        if right.ndim != 2 or not self.names.parameter_name(right) or self.names.parameter_name(left):
            self.names.note_unmeasured_product(factors)
            return
        name, type_name = self.names.name_weighted_call(function.strip("_"), right)
        layer = LayerOutput("weighted", name, type_name, LayerTensor(output, -1), LayerTensor(left, -1))
        self._report(layer)
        if function != "addmm":
            self._product_without_bias = layer

    def _report_transposed_linear(self, linear: nn.Linear, x: Tensor, product: Tensor) -> None:
        """Report `linear.weight @ x` as that module's output. Mamba applies `dt_proj` so, and adds its bias later."""
        if self._feature_axes is not None:
            self._feature_axes.set(product, -2)
        output = product if linear.bias is None else product + linear.bias[:, None]
        name = self.names.name_linear(linear)
        self._report(LayerOutput("weighted", name, type(linear).__name__, LayerTensor(output, -2), LayerTensor(x, -2)))

    def _report_added_bias(self, product: LayerOutput, terms: Any, output: Tensor) -> None:
        """Report the sum in `x @ W + b` under the product's name, so that it replaces the product."""
        other_terms = [term for term in terms if term is not product.output.tensor]
        if len(terms) != 2 or len(other_terms) != 1:
            return
        bias = other_terms[0]
        if self.names.parameter_name(bias) and bias.squeeze().ndim <= 1:
            self._report(replace(product, output=LayerTensor(output, -1)))

    def _report_non_linearity(self, function: str, output: Tensor) -> None:
        if self.names.stack and id(self.names.stack[-1]) in self._activations:
            return  # The module's hook reports it.
        name = self.names.name_function("activation", function)
        self._report(LayerOutput("activation", name, f"{function}()", self._find_features(output)))

    def _find_features(self, output: Tensor, axis_by_type: int | None = None) -> LayerTensor:
        """Find the feature axis of an unweighted output: where it was followed to, or else by the module's type."""
        axis = None if self._feature_axes is None else self._feature_axes.get(output)
        return self._latest_shape.apply_to(output, axis_by_type if axis is None else axis)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listener is None:
            return
        if not self._mute_depth:
            self.names.called.add(self.names.paths[id(module)])
            self._listener.on_module_call(module, args, kwargs)
            if isinstance(module, OnnxModule):
                module.request_layers(self._settings.reduce, self._settings.activations)
        self.names.stack.append(module)
        if id(module) in self._muted_inside:
            self._mute_depth += 1

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._listener is None or not self.names.stack or self.names.stack[-1] is not module:
            return
        self.names.stack.pop()
        if id(module) in self._muted_inside:
            self._mute_depth -= 1
        if self._mute_depth or output is None:  # The output is None if the module raised an error.
            return
        if isinstance(module, OnnxModule):
            self._report_onnx_layers(module)
        if isinstance(module, nn.Embedding):
            self._report_real_tokens(module, _first_argument(args, kwargs))
        if id(module) in self._reported:
            self._report_module(module, _first_argument(args, kwargs), output)

    def _report_real_tokens(self, embedding: nn.Embedding, token_ids: Any) -> None:
        if embedding.padding_idx is not None and isinstance(token_ids, Tensor):
            is_real = LayerTensor((token_ids != embedding.padding_idx)[..., None].float(), -1)
            name = self.names.name_module("tokens", embedding)
            self._report(LayerOutput("tokens", name, type(embedding).__name__, is_real))

    def _report_module(self, module: nn.Module, first_argument: Any, output: Any) -> None:
        """Report a module's output once for each role that the module has."""

        def report(role: LayerRole, layer_output: LayerTensor, layer_input: LayerTensor | None = None) -> None:
            name = self.names.name_module(role, module)
            self._report(LayerOutput(role, name, type(module).__name__, layer_output, layer_input))

        result = LayerTensor.find(module, output)
        if result is None:
            return
        if id(module) in self._whole_modules:
            report("weighted", result, LayerTensor.find(module, first_argument))
        elif result.lengths is None:
            result = self._find_features(result.tensor, layer_types.known_feature_axis(module))
        if id(module) in self._activations:
            report("activation", result)
        if id(module) in self._requested:
            report("module", result)

    def _report_onnx_layers(self, module: OnnxModule) -> None:
        """Report the layers of an ONNX graph, which onnxruntime ran out of torch's sight."""
        for layer, output, graph_input in module.take_layer_values():
            if not layer.is_weighted:
                self._report(LayerOutput("activation", layer.name, layer.operator, self._latest_shape.apply_to(output)))
                continue
            layer_output = LayerTensor(output, layer.feature_axis)
            layer_input = None if graph_input is None else LayerTensor(graph_input, layer.feature_axis)
            self._report(LayerOutput("weighted", layer.name, layer.operator, layer_output, layer_input))
        self.ended_in_sigmoid = module.ends_in_sigmoid

    def _report(self, layer: LayerOutput) -> None:
        assert self._listener is not None
        self._mute_depth += 1  # The listener's own arithmetic is no part of the model.
        try:
            if layer.role == "weighted":
                tensor = layer.output.tensor
                feature_axis = layer.output.feature_axis
                self._latest_shape = FeatureShape(tensor.ndim, feature_axis, tensor.shape[feature_axis])
                if self._feature_axes is not None:
                    self._feature_axes.set(tensor, feature_axis)
                self._product_without_bias = None
                self.ended_in_sigmoid = False
            self._listener.on_layer_output(layer)
        finally:
            self._mute_depth -= 1


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def _for_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
    """Make a hook ignore other threads, which may call the same model during a pass."""
    thread = threading.get_ident()

    def guarded_hook(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            hook(*arguments)

    return guarded_hook
