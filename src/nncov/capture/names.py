"""Names the layers of a pass by where the pass is and by the weights that they use."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.sites import Key, Role
from nncov.data.tensors import leaves
from nncov.models.wrappers import named_modules, named_parameters


class Names:
    def __init__(self, root: nn.Module) -> None:
        self.paths = {id(module): name for name, module in named_modules(root)}
        self.used_weights: dict[str, str] = {}
        """For each parameter that a layer used, that layer's name."""
        self.multiplied: set[str] = set()
        """Parameters that were a factor of a product that is no layer."""
        self.called: set[str] = set()
        self._root = root

    def find_parameters(self) -> None:
        self._parameters = list(named_parameters(self._root))

    def start_pass(self) -> None:
        self._weights = {
            weight.data_ptr(): name
            for name, weight in self._parameters
            if type(weight) is nn.Parameter and weight.numel()
        }
        self.stack: list[nn.Module] = []
        """The modules that are running, outermost first."""
        self._calls: Counter[Key] = Counter()

    def name_call(self, operation: str, weight: Tensor, owner: nn.Module | None) -> tuple[str, str]:
        module = self.stack[-1] if self.stack else self._root
        parameter = self.parameter(weight)
        prefix = self.paths[id(module)] + "." if self.paths[id(module)] else ""
        if owner is not None or (prefix and parameter == prefix + "weight" and not any(module.children())):
            name, kind = self.number("weighted", self.path(module)), type(module).__name__
        elif isinstance(module, torch.fx.GraphModule) and parameter and parameter.endswith(".weight"):
            name, kind = self.number("weighted", parameter.removesuffix(".weight")), f"{operation}()"
        else:
            # Numbers alone would give one name to the calls in two arms of an `if`.
            using = f"({parameter.removeprefix(prefix)})" if parameter else ""
            name, kind = (
                self.number("weighted", self.inside(operation + using), always=True),
                f"{operation}()",
            )
        if parameter:
            self.used_weights.setdefault(parameter, name)
        return name, kind

    def parameter(self, value: Any) -> str | None:
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        return self._weights.get(value.data_ptr()) if plain else None

    def note_factors(self, factors: Any) -> None:
        self.multiplied.update(filter(None, map(self.parameter, leaves(factors))))

    def path(self, module: nn.Module) -> str:
        return self.paths[id(module)] or type(module).__name__.lower()

    def inside(self, operation: str) -> str:
        path = self.paths[id(self.stack[-1])] if self.stack else ""
        return f"{path}.{operation}" if path else operation

    def number(self, role: Role, name: str, always: bool = False) -> str:
        self._calls[role, name] += 1
        count = self._calls[role, name]
        return f"{name}#{count}" if always or count > 1 else name
