"""Trial passes that show what a model's sites are and how they are laid out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.axes import REORDER, Layout, Unplaced, by_comparison, close, largest
from nncov.capture.fusing import SMALLEST
from nncov.capture.sites import Key, Site, SiteView
from nncov.capture.tracer import Listener
from nncov.data.batch import Batch
from nncov.errors import NncovError
from nncov.models.memory import OutOfMemory
from nncov.data.tensors import copy_tree, tensors_in

# How far a fused pass may be from a plain one, relative to a layer's largest value.
FUSED_ROUNDING = 2e-5

Forward = Callable[[Batch, Listener], Any]
Layouts = dict[Key, Layout | Unplaced]


@dataclass
class ShapeProbe:
    sizes: dict[Key, tuple[int, int]]
    """In running order, each site's channels or units, and all its values for one input."""
    layouts: Layouts = field(default_factory=dict)
    compared: bool = True
    """False for a model that refuses other batch sizes."""
    fuses: bool = False
    """A fused pass gave the same values as a plain one."""

    @property
    def keys(self) -> list[Key]:
        return list(self.sizes)

    @property
    def largest(self) -> int:
        """The most values that any site holds for one input."""
        return max([1, *(values for _, values in self.sizes.values())])


class _Recording:
    def __init__(self, inputs: int, values: bool) -> None:
        self.views: dict[Key, SiteView] = {}
        self.sizes: dict[Key, tuple[int, int]] = {}
        self.outputs: list[Tensor] = []
        self._inputs, self._values = inputs, values

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    def site(self, site: Site) -> None:
        tensor = site.output.tensor
        self.sizes[site.key] = tensor.shape[site.output.feature_axis], tensor.numel() // self._inputs
        if self._values:
            self.views[site.key] = replace(site.output, tensor=tensor.detach().clone())

    def agrees_with(self, fused: "_Recording", layouts: Layouts) -> bool:
        if list(self.sizes) != list(fused.sizes) or len(self.outputs) != len(fused.outputs):
            return False
        for key, view in fused.views.items():
            own, layout = self.views[key].tensor, layouts.get(key)
            if view.averaged and isinstance(layout, Layout) and layout.axis != 0:
                return False
            if not _same(own.mean((2, 3), keepdim=True) if view.averaged else own, view.tensor):
                return False
        return all(map(_same, self.outputs, fused.outputs))


def probe_shapes(forward: Forward, batch: Batch, may_compare: bool = True, fused: Forward | None = None) -> ShapeProbe:
    rows = [0, len(batch) // 2, len(batch) - 1]

    def record(picks: list[int], run: Forward = forward) -> _Recording:
        recording = _Recording(len(picks), values=True)
        output = run(batch.take([rows[pick] for pick in picks]), recording)
        recording.outputs = copy_tree(tensors_in(output)) if fused else []
        return recording

    def uncompared() -> ShapeProbe:
        whole = _Recording(len(batch), values=False)
        forward(batch, whole)
        return ShapeProbe(whole.sizes, compared=False)

    if not may_compare:
        return uncompared()
    recorded = []
    try:
        recorded = [record([0, 1, 2]), record(REORDER)]
    except NncovError as error:
        batch = batch.take([0]) if isinstance(error, OutOfMemory) else batch
    if not recorded:
        return uncompared()
    three, four = recorded
    layouts = {key: by_comparison(view, four.views[key]) for key, view in three.views.items() if key in four.views}
    constant = [key for key, layout in layouts.items() if layout is Unplaced.CONSTANT]
    if constant:
        # A layer that only b or c is routed to looks constant too, until they are absent.
        alone = record([0, 0]).views
        for key in constant:
            if key not in alone or not close(three.views[key].tensor, alone[key].tensor):
                layouts[key] = Unplaced.MIXED
    for key, layout in layouts.items():
        _check_declared_axis(key[1], three.views[key], layout)
    found = ShapeProbe(three.sizes, layouts)
    if fused and found.largest >= SMALLEST:
        with suppress(NncovError, RuntimeError):
            found.fuses = three.agrees_with(record([0, 1, 2], fused), layouts)
    return found


def _same(plain: Tensor, fused: Tensor) -> bool:
    if (plain.shape, plain.dtype) != (fused.shape, fused.dtype):
        return False
    if not plain.is_floating_point() or not plain.numel():
        return torch.equal(plain, fused)
    return bool(largest(plain - fused) <= FUSED_ROUNDING * largest(plain))


def _check_declared_axis(name: str, view: SiteView, layout: Layout | Unplaced) -> None:
    if isinstance(layout, Layout) and layout.unsteady and view.batch_axis not in (None, layout.axis):
        raise NncovError(
            f"{name} reads the inputs of a batch as the steps of one sequence. If your data is laid out as "
            "(steps, batch, ...), pass batch_axis=1; if not, the model needs batch_first=True."
        )
