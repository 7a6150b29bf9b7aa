"""Why each module that was not measured was not."""

import torch
from torch import nn

from nncov.capture import kinds
from nncov.capture.axes import Unplaced
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.layer_list import NEVER_RAN, SCRIPTED, UNRECOGNISED, SkippedLayer
from nncov.models.wrappers import named_modules

_UNWEIGHTED = {
    "Norm": "normalisation",
    "Embed": "embedding",
    "Dropout": "dropout",
    "Pool": "pooling",
    "Flatten": "reshape",
    "Identity": "identity",
}


def skipped_layers(extractor: ActivationExtractor) -> list[SkippedLayer]:
    measured = {name.partition("#")[0] for name in extractor.widths}
    plan, skipped = extractor.plan, []
    sealed: list[str] = []
    ran = {key[1]: key for key in plan.shapes.keys if key[0] == extractor.settings.role}
    for name, module in named_modules(extractor.runner.module):
        if any(name.startswith(prefix) for prefix in sealed) or ".parametrizations" in f".{name}":
            continue
        shown = name or type(module).__name__.lower()
        if kinds.is_opaque(module) or isinstance(module, torch.jit.ScriptModule):
            sealed.append(f"{name}." if name else "")
        if shown not in measured and (reason := _reason(extractor, name, shown, module)):
            skipped.append(SkippedLayer(shown, type(module).__name__, reason))
        ran.pop(shown, None)
    for name, key in ran.items():
        if name not in extractor.widths and name.partition("#")[0] not in {layer.name for layer in skipped}:
            constant = plan.shapes.layouts.get(key) is Unplaced.CONSTANT
            skipped.append(SkippedLayer(name, "call", "does not depend on the input" if constant else "not selected"))
    return skipped


def _reason(extractor: ActivationExtractor, path: str, name: str, module: nn.Module) -> str | None:
    """None for a container, whose parts speak for it."""
    plan, tracer, kind = extractor.plan, extractor.tracer, type(module).__name__
    if type(module).__name__ == "GuardsFn":
        return None  # An exported program's check of its inputs.
    if isinstance(module, torch.jit.ScriptModule):
        return SCRIPTED if next(module.parameters(), None) is not None else "no weights"
    weights = [f"{path}.{own}".lstrip(".") for own, p in module.named_parameters(recurse=False) if _is_matrix(p)]
    users = [tracer.names.used_weights[weight] for weight in weights if weight in tracer.names.used_weights]
    weighted = kinds.is_plain(module) or kinds.is_opaque(module) or name in users
    chosen = any((role, name) in plan.selection for role in (extractor.settings.role, "module"))
    usual = kinds.is_activation(module) if extractor.settings.activations else weighted
    if plan.shapes.layouts.get(("weighted", name)) is Unplaced.CONSTANT:
        return "does not depend on the input"
    if usual or ("module", name) in plan.selection:
        if users and users[0] != name and users[0] in extractor.widths:
            return f"its weights are measured as {users[0]}"
        if not chosen:
            return "not selected"
        return NEVER_RAN if path not in tracer.names.called else "gave no floating-point output"
    if weighted:
        return "not selected"
    plain = next((reason for word, reason in _UNWEIGHTED.items() if word in kind), None)
    if next(module.children(), None) is not None:
        # Its own matrices may be mere tables, such as position embeddings.
        unseen = any(
            weight in tracer.names.multiplied and weight not in tracer.names.used_weights for weight in weights
        )
        return UNRECOGNISED if unseen and not extractor.settings.layers else None
    if weights and not users and plain is None and not extractor.settings.layers:
        return UNRECOGNISED
    if users or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict) or not path:
        return None
    return "activation; see --activations" if kinds.is_activation(module) else plain or "no weight matrix"


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
