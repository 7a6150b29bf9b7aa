"""The ways to hand a tuple or a dict to a model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from nncov.data.batch import Arguments
from nncov.data.items import Arity

Call = Callable[[nn.Module, Any], Any]


def arity(module: nn.Module) -> Arity:
    declared = _parameters(module).values()
    positional = [p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    endless = any(p.kind is p.VAR_POSITIONAL for p in declared)
    return Arity(max(1, sum(p.default is p.empty for p in positional)), 99 if endless else max(1, len(positional)))


def conventions(module: nn.Module, inputs: Any) -> list[Call]:
    """Those that the model's signature allows, likeliest first."""
    if isinstance(inputs, Arguments):
        return [lambda model, x: model(*x.args, **x.kwargs)]
    if isinstance(inputs, Mapping):
        declared = _parameters(module)
        found: list[Call] = []
        if any(p.kind is p.VAR_KEYWORD for p in declared.values()):
            found.append(lambda model, x: model(**x))
        if declared.keys() & inputs.keys():
            found.append(lambda model, x: model(**{key: x[key] for key in x if key in declared}))
        found.append(_whole)
        # One input, perhaps beside ids or paths.
        main = list(inputs) if len(inputs) == 1 else [key for key in inputs if getattr(inputs[key], "ndim", 0) > 1]
        if len(main) == 1:
            found.append(lambda model, x: model(x[main[0]]))
        return found
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence) and arity(module).most > 1:
        return [lambda model, x: model(*x), _whole]
    return [_whole]


def _whole(model: nn.Module, inputs: Any) -> Any:
    return model(inputs)


def _parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}
