"""Decides which layers every pass measures, from the user's settings and what the trial passes showed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from nncov.capture import layer_types
from nncov.capture.layer_output import LayerKey, LayerRole
from nncov.capture.shape_probe import BatchAxis, NoBatchAxis, ShapeProbe
from nncov.errors import NncovError, ResultWarning, UsageError, command, format_list, option, suggest_choice
from nncov.models.wrappers import named_modules

REDUCTIONS = ("mean", "max", "last", "none")

# The command line cannot pass a function, so this names the Python argument for every caller.
_MASK_REMEDY = "Pass mask=, a function from the inputs to an (inputs, steps) tensor that is true at real tokens."


@dataclass(frozen=True)
class CaptureSettings:
    """Holds the user's options that decide what a neuron is. Each has the meaning of the option of its name."""

    layers: tuple[str, ...] = ()
    activations: bool = False
    reduce: str = "mean"
    trace: str | None = None

    def __post_init__(self) -> None:
        if self.reduce not in REDUCTIONS:
            raise UsageError(f"Unknown reduction '{self.reduce}'. {suggest_choice(self.reduce, REDUCTIONS)}")

    @property
    def role(self) -> LayerRole:
        """The role of the layers that are measured by default."""
        return "activation" if self.activations else "weighted"

    def wants_module(self, path: str) -> bool:
        """Return whether `layers` or `trace` may ask for the output of the module with this path."""
        if not path:
            return False
        if self.trace is not None and _without_call_number(self.trace) == path:
            return True
        return any(_matches(path, _without_call_number(pattern)) for pattern in self.layers)

    def no_layer_error(self) -> NncovError:
        """Return the error for inputs on which no layer was measured."""
        if self.layers:
            problem = "No selected layer ran"
        elif self.activations:
            problem = "The model ran no non-linearity"
        else:
            problem = "The model ran no convolution, linear or recurrent layer"
        return NncovError(
            f"{problem} on these inputs. See {command('layers')}, and choose modules with {option('layers')}."
        )


class LayerSelection:
    """Says, through `key in selection`, whether a layer is measured.

    A pattern that matches some of the default layers selects those. Any other pattern selects modules.
    """

    def __init__(self, settings: CaptureSettings, default_layers: list[str]) -> None:
        layer_patterns = [pattern for pattern in settings.layers if _matches_any(default_layers, pattern)]
        self.module_patterns = [pattern for pattern in settings.layers if pattern not in layer_patterns]
        self._patterns: dict[LayerRole, list[str]] = {
            settings.role: layer_patterns if settings.layers else ["*"],
            "module": self.module_patterns,
        }
        self._cache: dict[LayerKey, bool] = {}

    def __contains__(self, key: LayerKey) -> bool:
        if key not in self._cache:
            role, name = key
            self._cache[key] = any(_matches(name, pattern) for pattern in self._patterns.get(role, ()))
        return self._cache[key]


@dataclass(frozen=True)
class TraceLayer:
    """Says which layer gives the trace, the vector by which surprise and region coverage compare inputs."""

    key: LayerKey
    is_input: bool
    """Whether the trace is the layer's input rather than its output."""

    @property
    def is_model_output(self) -> bool:
        """Whether the trace is something that the model returns, such as an embedding."""
        return self.key[0] == "output"

    def __str__(self) -> str:
        name = self.key[1]
        return f"{name} (input)" if self.is_input else name


@dataclass
class CapturePlan:
    """Holds what every pass needs to know, and what passes find out for later ones."""

    shapes: ShapeProbe
    selection: LayerSelection
    reduce: str
    trace: TraceLayer | None
    wait_for_masks: bool = False
    """The model shows its padding mask late, so sequences are kept unreduced until it has."""
    type_names: dict[str, str] = field(default_factory=dict)
    """The type name of each layer that was measured."""
    mixed_layers: set[str] = field(default_factory=set)
    """The layers in which a pass could not tell the inputs apart."""
    unmasked_layers: set[str] = field(default_factory=set)
    """The layers of padded batches that no mask fitted."""
    unclear_masks: set[str] = field(default_factory=set)
    """The arguments that looked like masks, but did not show which value marks padding."""

    def widths(self) -> dict[str, int]:
        """Return the number of neurons in each selected layer that the trial passes reached."""
        return {
            key[1]: value_count if self.reduce == "none" else unit_count
            for key, (unit_count, value_count) in self.shapes.sizes.items()
            if key in self.selection and self.shapes.layouts.get(key) is not NoBatchAxis.CONSTANT
        }

    def layers_with_positions(self) -> set[str]:
        """Return the layers in which a neuron stands for several pixels or tokens."""
        if self.reduce == "none":
            return set()
        sizes = self.shapes.sizes.items()
        return {key[1] for key, (units, values) in sizes if key in self.selection and values > units}

    def layers_known_to_mix(self) -> set[str]:
        """Return the needed layers that mixed their rows in the trial passes. They force batches of one."""
        return {
            key[1]
            for key, layout in self.shapes.layouts.items()
            if layout is NoBatchAxis.MIXED and (key in self.selection or self.is_trace(key))
        }

    def is_trace(self, key: LayerKey) -> bool:
        """Return whether this layer gives the trace."""
        return self.trace is not None and self.trace.key == key

    def warnings(self, include_unstable: bool) -> list[ResultWarning]:
        """Return warnings on layers whose values cannot be trusted to describe one input alone."""
        warnings = []
        layouts = self.shapes.layouts.items()
        unstable = [name for (_, name), layout in layouts if isinstance(layout, BatchAxis) and layout.unstable]
        if unstable and include_unstable:
            message = (
                f"From {unstable[0]} on, an input's values are random or depend on the rest of its batch. "
                "Results will vary with the seed and the batch size."
            )
            warnings.append(ResultWarning("depends-on-batch", message))
        if self.unmasked_layers:
            message = f"Padding is counted in {format_list(sorted(self.unmasked_layers))}: no mask has their length."
            warnings.append(ResultWarning("padding-counted", f"{message} {_MASK_REMEDY}"))
        if self.unclear_masks:
            arguments = format_list(sorted(self.unclear_masks))
            message = f"Padding is counted, because the argument '{arguments}' does not show which value marks it."
            warnings.append(ResultWarning("padding-counted", f"{message} {_MASK_REMEDY}"))
        return warnings

    def notes(self) -> list[str]:
        """Return a remark on the layers that forced batches of one, if there are any."""
        mixed_layers = self.mixed_layers or self.layers_known_to_mix()
        if not mixed_layers:
            return []
        layers = format_list(sorted(mixed_layers))
        return [f"Inputs were run one at a time, because the model routes or reorders rows in {layers}."]


def select_layers(root: nn.Module, settings: CaptureSettings, shapes: ShapeProbe) -> LayerSelection:
    """Apply the user's `layers` patterns to a model. A pattern that matches nothing is an error."""
    modules = {path: module for path, module in named_modules(root) if path}
    default_layers = [name for role, name in shapes.keys if role == settings.role]
    # A branch that the trial passes did not take has layers too.
    default_layers += [
        path for path, module in modules.items() if path not in default_layers and _is_default_layer(module, settings)
    ]
    other_modules = [path for path in modules if path not in default_layers]
    selection = LayerSelection(settings, default_layers)
    for pattern in selection.module_patterns:
        if not _matches_any(other_modules + default_layers, _without_call_number(pattern)):
            raise NncovError(
                f"{option('layers', pattern)} matches nothing. Layers: {format_list(default_layers, 12) or 'none'}. "
                f"Other modules: {format_list(other_modules, 8) or 'none'}. {command('layers')} lists them all."
            )
    return selection


def find_trace(root: nn.Module, settings: CaptureSettings, shapes: ShapeProbe) -> TraceLayer | None:
    """Return the output that the user's `trace` names, or else the input of the last weighted layer."""
    keys = [key for key in shapes.keys if shapes.layouts.get(key) is not NoBatchAxis.CONSTANT]
    if settings.trace is None:
        weighted = [key for key in keys if key[0] == "weighted"]
        return TraceLayer(weighted[-1], is_input=True) if weighted else None
    for role, name in keys:
        if name == settings.trace and role != "tokens":
            return TraceLayer((role, name), is_input=False)
    choices = dict.fromkeys([name for _, name in keys] + [path for path, _ in named_modules(root) if path])
    raise NncovError(
        f"{option('trace', settings.trace)} is not a layer or module that runs. "
        f"{suggest_choice(settings.trace, choices)}"
    )


def require_width(name: str, expected: int, actual: int) -> None:
    """Raise an error if the number of neurons in a layer has changed since an earlier batch."""
    if actual != expected:
        raise NncovError(
            f"{name} had {expected:,} neurons and now has {actual:,}. Use inputs of one size, another "
            f"{option('reduce')} than none, or leave the layer out with {option('layers')}."
        )


def _is_default_layer(module: nn.Module, settings: CaptureSettings) -> bool:
    if settings.activations:
        return layer_types.is_activation(module)
    return layer_types.is_linear_or_convolution(module) or layer_types.is_measured_as_module(module)


def _matches(name: str, pattern: str) -> bool:
    """Match a glob. A module's name also stands for its later calls, such as 'cell#2'."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(_without_call_number(name), pattern)


def _matches_any(names: Iterable[str], pattern: str) -> bool:
    return any(_matches(name, pattern) for name in names)


def _without_call_number(name: str) -> str:
    return name.partition("#")[0]
