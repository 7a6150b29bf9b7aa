"""Watches a forward pass and reports each site as it is produced.

Module hooks only keep track of where the pass is. Linear maps and convolutions are caught as function
calls, so modules, their subclasses and bare calls all take one route. An active function mode also makes
torch's transformer modules leave their fused path, inside which nothing can be seen.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nncov.capture import kinds
from nncov.capture.names import Names
from nncov.capture.sites import Role, Site, SiteView
from nncov.capture.viewing import guess_axes, module_view, window_of
from nncov.models.onnx.module import OnnxModule
from nncov.models.wrappers import named_modules


class Listener(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def site(self, site: Site) -> None: ...


class ForwardTracer(TorchFunctionMode):
    """`wanted` says, by module path, which other modules' outputs are sites too."""

    def __init__(self, root: nn.Module, wanted: Callable[[str], bool], activations: bool, reduce: str) -> None:
        super().__init__()
        self.names = Names(root)
        self.ended_in_sigmoid = False
        self._root = root
        self._modules = [module for _, module in named_modules(root)]
        self._opaque = {id(m) for m in self._modules if kinds.is_opaque(m)}
        self._activations = {id(m) for m in self._modules if activations and kinds.is_activation(m)}
        self._wanted = {id(m) for m in self._modules if wanted(self.names.paths[id(m)])}
        self._emitting = self._opaque | self._activations | self._wanted
        self._emitting |= {id(m) for m in self._modules if isinstance(m, nn.Embedding)}
        self._sealing = self._opaque | {
            id(m) for m in self._modules if isinstance(m, nn.utils.parametrize.ParametrizationList)
        }
        self._report_activations, self._reduce = activations, reduce
        self._listener: Listener | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.names.find_parameters()
        needed = {id(self._root), *self._activations, *self._wanted}
        with ExitStack() as hooks:
            for module in self._modules:
                if not isinstance(module, torch.jit.ScriptModule) and (
                    id(module) in needed or not kinds.is_inert(module)
                ):
                    hooks.enter_context(module.register_forward_pre_hook(self._here(self._before), with_kwargs=True))
                    hooks.enter_context(
                        module.register_forward_hook(self._here(self._after), with_kwargs=True, always_call=True)
                    )
            yield

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """One forward pass."""
        self.names.start_pass()
        self._sealed = 0
        self._last = (-1, -1, 0)  # The rank, feature axis and width of the latest weighted layer.
        self._product: Site | None = None
        with ExitStack() as stack:
            # A compiled graph would hide its calls. Nothing is compiled unless dynamo was imported.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            self._listener = listener
            try:
                yield
            finally:
                self._listener = self._product = None

    def watch(self, listener: Listener, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A pass that enters at the root's `forward`, where the root's own hooks do not see it."""
        with self.listening(listener):
            self._before(self._root, args, kwargs)
            output = forward(*args, **kwargs)
            self._after(self._root, args, kwargs, output)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self._listener is None or self._sealed or not isinstance(output, Tensor):
            return output
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in kinds.WEIGHTED_FUNCTIONS:
            self._weighted_call(name, args, kwargs, output)
        elif name in kinds.PRODUCTS:
            self._product_call(name, args[kinds.PRODUCTS[name] :], output)
        elif name in kinds.OTHER_PRODUCTS:
            self.names.note_factors(args)
        elif name in kinds.ADDITIONS and self._product is not None:
            self._add_bias(self._product, args, output)
        elif name in kinds.NON_LINEARITIES:
            self.ended_in_sigmoid = name.startswith("sigmoid")
            if self._report_activations and not (self.names.stack and id(self.names.stack[-1]) in self._activations):
                operation = name.strip("_")
                label = self.names.number("activation", self.names.inside(operation), always=True)
                self._emit(Site("activation", label, f"{operation}()", guess_axes(output, None, self._last)))
        return output

    @staticmethod
    def _here(hook: Callable[..., None]) -> Callable[..., None]:
        """Another thread may call the model meanwhile, and its calls are no part of this pass."""
        thread = threading.get_ident()
        return lambda *given: hook(*given) if threading.get_ident() == thread else None

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listener is None:
            return
        if not self._sealed:
            self.names.called.add(self.names.paths[id(module)])
            self._listener.enter(module, args, kwargs)
            if isinstance(module, OnnxModule):
                module.watch(self._reduce, self._report_activations)
        self.names.stack.append(module)
        self._sealed += id(module) in self._sealing

    def _after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._listener is None or not self.names.stack or self.names.stack[-1] is not module:
            return
        self.names.stack.pop()
        self._sealed -= id(module) in self._sealing
        if self._sealed or output is None:
            return
        if isinstance(module, OnnxModule):
            self._graph_sites(module)
        if id(module) not in self._emitting:
            return
        name, kind = self.names.path(module), type(module).__name__
        first = next(iter((*args, *kwargs.values())), None)
        if id(module) in self._opaque and (view := module_view(module, output)):
            self._emit(Site("weighted", self.names.number("weighted", name), kind, view, module_view(module, first)))
        elif isinstance(module, nn.Embedding) and module.padding_idx is not None and isinstance(first, Tensor):
            real = SiteView((first != module.padding_idx)[..., None].float(), -1)
            self._emit(Site("tokens", self.names.number("tokens", name), kind, real))
        roles: dict[Role, set[int]] = {"activation": self._activations, "module": self._wanted}
        for role, members in roles.items():
            if id(module) in members and (view := module_view(module, output)):
                if view.lengths is None and id(module) not in self._opaque:
                    view = guess_axes(view.tensor, kinds.usual_feature_axis(module), self._last)
                self._emit(Site(role, self.names.number(role, name), kind, view))

    def _graph_sites(self, module: OnnxModule) -> None:
        for layer, output, source in module.seen():
            if layer.role == "activation":
                self._emit(Site("activation", layer.name, layer.kind, guess_axes(output, None, self._last)))
            else:
                before = None if source is None else SiteView(source, layer.axis)
                self._emit(Site("weighted", layer.name, layer.kind, SiteView(output, layer.axis), before))
        self.ended_in_sigmoid = module.ends_in_sigmoid

    def _weighted_call(self, operation: str, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        keys = ["input", "weight", "bias", "stride", "padding", "dilation"]
        given = dict(zip(["input1", "input2", "weight"] if operation == "bilinear" else keys, args, strict=False))
        given |= kwargs
        source, weight = given["input1" if operation == "bilinear" else "input"], given["weight"]
        axis = 1 - weight.ndim if operation.startswith("conv") else -1
        view, window = SiteView(output, axis), None
        if operation in ("conv1d", "conv2d"):
            window = window_of(given)
        owner = self.names.stack[-1] if self.names.stack and kinds.is_plain(self.names.stack[-1]) else None
        name, kind = self.names.name_call(operation, weight, owner)
        self._emit(Site("weighted", name, kind, view, SiteView(source, axis), window))

    def _product_call(self, operation: str, factors: Any, output: Tensor) -> None:
        if len(factors) != 2 or not all(isinstance(factor, Tensor) for factor in factors):
            return
        source, weight = factors
        if weight.ndim == 2 and self.names.parameter(weight) and not self.names.parameter(source):
            name, kind = self.names.name_call(operation.strip("_"), weight, None)
            site = Site("weighted", name, kind, SiteView(output, -1), SiteView(source, -1))
            self._emit(site)
            self._product = None if operation == "addmm" else site
        else:
            self.names.note_factors(factors)

    def _add_bias(self, product: Site, terms: Any, output: Tensor) -> None:
        """In `x @ W + b` the layer is the sum, which replaces the product that was just reported."""
        others = [term for term in terms if term is not product.output.tensor]
        if len(terms) == 2 and len(others) == 1 and self.names.parameter(others[0]) and others[0].squeeze().ndim <= 1:
            self._emit(replace(product, output=SiteView(output, -1)))

    def _emit(self, site: Site) -> None:
        assert self._listener is not None
        self._sealed += 1  # The listener's own arithmetic is no part of the model.
        try:
            if site.role == "weighted":
                tensor, axis = site.output.tensor, site.output.feature_axis
                self._last = tensor.ndim, axis, tensor.shape[axis]
                self._product, self.ended_in_sigmoid = None, False
            self._listener.site(site)
        finally:
            self._sealed -= 1
