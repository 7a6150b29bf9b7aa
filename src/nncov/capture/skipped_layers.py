"""Lists the modules of a model that were not measured, and says why."""

import torch
from torch import nn

from nncov.capture import layer_types
from nncov.capture.extractor import ActivationExtractor
from nncov.capture.layer_list import SkippedLayer
from nncov.capture.shape_probe import NoBatchAxis
from nncov.errors import option
from nncov.models.wrappers import named_modules

Reason = tuple[str, str]
"""A reason is a stable code and its wording."""

_CONSTANT = ("constant", "does not depend on the input")
_NOT_SELECTED = ("not-selected", "not selected")
# A word in the name of a module's class shows what it does. The value is both the code and the wording.
_PURPOSES = {
    "Norm": "normalisation",
    "Embed": "embedding",
    "Dropout": "dropout",
    "Pool": "pooling",
    "Flatten": "reshape",
    "Identity": "identity",
}


def skipped_layers(extractor: ActivationExtractor) -> list[SkippedLayer]:
    """Return the modules that the extractor did not measure, followed by the calls that it did not."""
    shapes = extractor.plan.shapes
    measured = {name.partition("#")[0] for name in extractor.widths}
    calls = {key[1]: key for key in shapes.keys if key[0] == extractor.settings.role}
    skipped = []
    opaque_prefixes: list[str] = []  # The parts of these modules are not listed.
    for path, module in named_modules(extractor.runner.module):
        if path.startswith(tuple(opaque_prefixes)) or ".parametrizations" in f".{path}":
            continue
        name = path or type(module).__name__.lower()
        calls.pop(name, None)
        if layer_types.is_measured_as_module(module) or isinstance(module, torch.jit.ScriptModule):
            opaque_prefixes.append(f"{path}." if path else "")
        reason = None if name in measured else _find_reason(extractor, path, name, module)
        if reason is not None:
            code, wording = reason
            skipped.append(SkippedLayer(name, type(module).__name__, wording, code))
    for name, key in calls.items():
        if name not in extractor.widths and name.partition("#")[0] not in {layer.name for layer in skipped}:
            code, wording = _CONSTANT if shapes.layouts.get(key) is NoBatchAxis.CONSTANT else _NOT_SELECTED
            skipped.append(SkippedLayer(name, "call", wording, code))
    return skipped


def _find_reason(extractor: ActivationExtractor, path: str, name: str, module: nn.Module) -> Reason | None:
    """Return why a module was not measured, or None for a container, whose parts are listed instead."""
    if type(module).__name__ == "GuardsFn":
        return None  # This is an exported program's check of its inputs.
    if isinstance(module, torch.jit.ScriptModule):
        if next(module.parameters(), None) is None:
            return "no-weights", "no weights"
        return "torchscript", "TorchScript hides its layers; use the module it was made from"
    plan = extractor.plan
    if plan.shapes.layouts.get(("weighted", name)) is NoBatchAxis.CONSTANT:
        return _CONSTANT
    used_weights = extractor.tracer.names.used_weights
    matrices = _weight_matrix_names(path, module)
    using_layers = [used_weights[matrix] for matrix in matrices if matrix in used_weights]
    has_weights = (
        layer_types.is_linear_or_convolution(module)
        or layer_types.is_measured_as_module(module)
        or name in using_layers
    )
    is_measured_kind = layer_types.is_activation(module) if extractor.settings.activations else has_weights
    if is_measured_kind or ("module", name) in plan.selection:
        return _reason_for_layer(extractor, path, name, using_layers)
    if has_weights:
        return _NOT_SELECTED
    return _reason_for_other_module(extractor, path, module, matrices)


def _reason_for_layer(extractor: ActivationExtractor, path: str, name: str, using_layers: list[str]) -> Reason:
    """Explain a module of a kind that is measured. `using_layers` are the layers that used its weights."""
    if using_layers and using_layers[0] != name and using_layers[0] in extractor.widths:
        return "shared-weights", f"its weights are measured as {using_layers[0]}"
    if not any((role, name) in extractor.plan.selection for role in (extractor.settings.role, "module")):
        return _NOT_SELECTED
    if f"{path}.weight" in extractor.tracer.names.multiplied and path not in extractor.tracer.names.called:
        return "unknown-operation", "its weights are used in an operation that is not a known layer"
    if path not in extractor.tracer.names.called:
        return "never-ran", "never ran"
    return "no-float-output", "gave no floating-point output"


def _reason_for_other_module(
    extractor: ActivationExtractor, path: str, module: nn.Module, matrices: list[str]
) -> Reason | None:
    """Explain a module that is no known layer with weights. `matrices` are the names of its own weight matrices."""
    names = extractor.tracer.names
    unknown_operation = (
        "unknown-operation",
        f"its weights are used in an operation that is not a known layer; select it with {option('layers')}",
    )
    if next(module.children(), None) is not None:
        # A container's own matrices may be mere tables, such as position embeddings.
        missed = any(matrix in names.multiplied and matrix not in names.used_weights for matrix in matrices)
        return unknown_operation if missed and not extractor.settings.layers else None
    if any(matrix in names.used_weights for matrix in matrices):
        return None
    purpose = next((purpose for word, purpose in _PURPOSES.items() if word in type(module).__name__), None)
    if matrices and purpose is None and not extractor.settings.layers:
        return unknown_operation
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict) or not path:
        return None
    if layer_types.is_activation(module):
        return "activation", f"activation; see {option('activations')}"
    if purpose is not None:
        return purpose, purpose
    return "no-weight-matrix", "no weight matrix"


def _weight_matrix_names(path: str, module: nn.Module) -> list[str]:
    """Return the full names of the module's own parameters that have at least two axes longer than 1."""
    return [
        f"{path}.{name}".lstrip(".")
        for name, parameter in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
    ]
