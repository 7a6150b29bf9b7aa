"""From the user's settings and a survey to what every pass measures."""

from dataclasses import dataclass, field

import torch
from torch import nn

from nncov.capture import kinds
from nncov.capture.axes import Layout, Unplaced
from nncov.capture.probe import ShapeProbe
from nncov.capture.selection import CaptureSettings, Selection, matches
from nncov.capture.sites import Key
from nncov.errors import NncovError, ResultWarning, format_list, suggest_choice
from nncov.models.wrappers import named_modules

# Values in a batch's largest layer. A CPU is fastest when they stay in its cache.
CPU_BATCH_VALUES = 2**21
DEVICE_BATCH_VALUES = 2**26
MAX_BATCH = 256
# Neurons times inputs. Only --reduce none comes near it.
KEPT_BATCH_VALUES = 2**25


@dataclass(frozen=True)
class TraceSite:
    key: Key
    source: bool
    """The layer's input is meant, not its output."""

    def __str__(self) -> str:
        return f"{self.key[1]} (input)" if self.source else self.key[1]


@dataclass
class CapturePlan:
    """What every pass needs to know, and what passes find out for later ones."""

    shapes: ShapeProbe
    selection: Selection
    reduce: str
    trace: TraceSite | None
    wait_for_masks: bool = False
    kinds: dict[str, str] = field(default_factory=dict)
    """The type of each layer that was measured."""
    mixed: set[str] = field(default_factory=set)
    unmasked: set[str] = field(default_factory=set)
    unclear: set[str] = field(default_factory=set)

    def widths(self) -> dict[str, int]:
        """The neurons of each selected layer that the survey reached."""
        return {
            key[1]: values if self.reduce == "none" else units
            for key, (units, values) in self.shapes.sizes.items()
            if key in self.selection and self.shapes.layouts.get(key) is not Unplaced.CONSTANT
        }

    def known_to_mix(self) -> set[str]:
        return {
            key[1]
            for key, layout in self.shapes.layouts.items()
            if layout is Unplaced.MIXED and (key in self.selection or (self.trace and self.trace.key == key))
        }

    def warnings(self, include_unsteady: bool) -> list[ResultWarning]:
        """Return warnings on layers whose values cannot be trusted to describe one input alone."""
        found = []
        layouts = self.shapes.layouts
        unsteady = [key[1] for key, layout in layouts.items() if isinstance(layout, Layout) and layout.unsteady]
        if unsteady and include_unsteady:
            message = (
                f"From {unsteady[0]} on, an input's values are random or depend on the rest of its batch. "
                "Results will vary with the seed and the batch size."
            )
            found.append(ResultWarning("depends-on-batch", message))
        remedy = "Pass mask=, a function from the inputs to an (inputs, steps) tensor that is true at real tokens."
        if self.unmasked:
            message = f"Padding is counted in {format_list(sorted(self.unmasked))}: no mask has their length."
            found.append(ResultWarning("padding-counted", f"{message} {remedy}"))
        if self.unclear:
            arguments = format_list(sorted(self.unclear))
            message = f"Padding is counted, because the argument '{arguments}' does not show which value marks it."
            found.append(ResultWarning("padding-counted", f"{message} {remedy}"))
        return found

    def batch_size(self, device: torch.device, unseen: int) -> int:
        """`unseen` is the number of values for one input in a tensor that is no site."""
        budget = CPU_BATCH_VALUES if device.type == "cpu" else DEVICE_BATCH_VALUES
        fitting = max(4, budget // max(self.shapes.largest, unseen))
        fitting = min(fitting, max(1, KEPT_BATCH_VALUES // max(1, sum(self.widths().values()))))
        return min(MAX_BATCH, 1 << (fitting.bit_length() - 1))


def select(root: nn.Module, settings: CaptureSettings, found: ShapeProbe) -> Selection:
    modules = named_modules(root)
    tests = [kinds.is_activation] if settings.activations else [kinds.is_plain, kinds.is_opaque]
    usual = [name for role, name in found.keys if role == settings.role]
    usual += [name for name, module in modules if name and name not in usual and any(t(module) for t in tests)]
    selection = Selection(settings, usual)
    others = [name for name, _ in modules if name and name not in usual]
    for pattern in selection.module_patterns:
        if not any(matches(name, pattern.partition("#")[0]) for name in others + usual):
            raise NncovError(
                f"--layers '{pattern}' matches nothing. Layers: {format_list(usual, 12) or 'none'}. "
                f"Other modules: {format_list(others, 8) or 'none'}. 'nncov layers' lists them all."
            )
    return selection


def find_trace(root: nn.Module, settings: CaptureSettings, found: ShapeProbe) -> TraceSite | None:
    usable: list[Key] = [key for key in found.keys if found.layouts.get(key) is not Unplaced.CONSTANT]
    if (name := settings.trace) is None:
        weighted = [key for key in usable if key[0] == "weighted"]
        return TraceSite(weighted[-1], source=True) if weighted else None
    for key in usable:
        if key[1] == name and key[0] != "tokens":
            return TraceSite(key, source=False)
    known = dict.fromkeys([key[1] for key in usable] + [path for path, _ in named_modules(root)])
    raise NncovError(
        f"--trace '{name}' is not a layer or module that runs. {suggest_choice(name, filter(None, known))}"
    )
