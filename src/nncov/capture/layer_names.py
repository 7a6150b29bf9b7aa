"""Names the layers of a forward pass, so that a layer has the same name in every pass.

| Layer                             | Name                        |
|-----------------------------------|-----------------------------|
| A module                          | `layer1.0.conv2`            |
| Its later calls in the same pass  | `cell#2`                    |
| A function call inside a module   | `block.conv2d(kernel)#1`    |
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture import layer_types
from nncov.capture.layer_output import LayerKey, LayerRole
from nncov.data.tensors import leaves
from nncov.models.wrappers import named_modules, named_parameters


class LayerNamer:
    """Names each layer after the module that is running, and remembers which modules and weights were used."""

    def __init__(self, root: nn.Module) -> None:
        self.paths = {id(module): path for path, module in named_modules(root)}
        """The dotted path of each module, by its `id`. The root's is empty."""
        self.stack: list[nn.Module] = []
        """The modules that are running, outermost first. The tracer keeps it up to date."""
        self.called: set[str] = set()
        """The paths of the modules that have run."""
        self.used_weights: dict[str, str] = {}
        """For each parameter that a layer has used, the name of the first such layer."""
        self.multiplied: set[str] = set()
        """The parameters that were a factor in a product that is not measured."""
        self._root = root
        self._linear_modules = {
            f"{path}.weight": module for path, module in named_modules(root) if isinstance(module, nn.Linear)
        }
        self._parameters: list[tuple[str, nn.Parameter]] = []
        self._parameter_by_address: dict[int, str] = {}
        self._call_counts: Counter[LayerKey] = Counter()

    def find_parameters(self) -> None:
        """List the model's parameters again, because moving or loading it can replace them."""
        self._parameters = list(named_parameters(self._root))

    def start_pass(self) -> None:
        """Forget the calls of the previous pass."""
        # Addresses also recognise a view such as `weight.T`. They change with the memory format of the weights.
        self._parameter_by_address = {
            parameter.data_ptr(): name
            for name, parameter in self._parameters
            if type(parameter) is nn.Parameter and parameter.numel()
        }
        self.stack = []
        self._call_counts = Counter()

    def parameter_name(self, value: Any) -> str | None:
        """Return the name of the parameter that `value` is or views, or None if there is none."""
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            return None
        return self._parameter_by_address.get(value.data_ptr())

    def find_linear(self, value: Tensor) -> nn.Linear | None:
        """Return the linear module whose weight `value` is, or None if there is none."""
        linear = self._linear_modules.get(self.parameter_name(value) or "")
        if linear is None or value is not linear.weight:
            return None
        return linear

    def name_linear(self, linear: nn.Linear) -> str:
        """Name a use of a linear module's weight as a call of that module."""
        path = self.paths[id(linear)]
        name = self.name_module("weighted", linear)
        self.called.add(path)
        self.used_weights.setdefault(f"{path}.weight", name)
        return name

    def note_unmeasured_product(self, factors: Any) -> None:
        """Remember the parameters among these factors, so that their modules can be listed as skipped."""
        self.multiplied.update(filter(None, map(self.parameter_name, leaves(factors))))

    def name_module(self, role: LayerRole, module: nn.Module) -> str:
        """Name this call of a module. The root module has no path, so it takes the name of its class."""
        return self._number_repeats(role, self.paths[id(module)] or type(module).__name__.lower())

    def name_function(self, role: LayerRole, function: str) -> str:
        """Name this call of a function inside the running module."""
        path = self.paths[id(self.stack[-1])] if self.stack else ""
        name = f"{path}.{function}" if path else function
        return f"{name}#{self._count_call(role, name)}"

    def name_weighted_call(self, function: str, weight: Tensor) -> tuple[str, str]:
        """Return the layer name and the type name for a call of a convolution, a linear map or a matrix product."""
        module = self.stack[-1] if self.stack else self._root
        parameter = self.parameter_name(weight)
        path = self.paths[id(module)]
        type_name = f"{function}()"
        is_torch_layer = (
            bool(self.stack)
            and function in layer_types.WEIGHTED_FUNCTIONS
            and layer_types.is_linear_or_convolution(module)
        )
        # A leaf that applies its own `weight`, such as GPT-2's Conv1D, is named like torch's layers.
        if is_torch_layer or (path and parameter == f"{path}.weight" and not any(module.children())):
            name = self.name_module("weighted", module)
            type_name = type(module).__name__
        elif parameter is None:
            name = self.name_function("weighted", function)
        elif isinstance(module, torch.fx.GraphModule) and parameter.endswith(".weight"):
            # An exported graph calls functions only, but its parameters keep the paths of their modules.
            name = self._number_repeats("weighted", parameter.removesuffix(".weight"))
        else:
            # Call numbers alone would give one name to the calls in two branches of an `if`.
            name = self.name_function("weighted", f"{function}({parameter.removeprefix(path + '.')})")
        if parameter:
            self.used_weights.setdefault(parameter, name)
        return name, type_name

    def _number_repeats(self, role: LayerRole, name: str) -> str:
        count = self._count_call(role, name)
        return f"{name}#{count}" if count > 1 else name

    def _count_call(self, role: LayerRole, name: str) -> int:
        self._call_counts[role, name] += 1
        return self._call_counts[role, name]
