"""Trial passes that show what a model's sites are and how they are laid out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from nncov.capture.axes import REORDER, Layout, Unplaced, by_comparison, close
from nncov.capture.sites import Key, Site, SiteView
from nncov.capture.tracer import Listener
from nncov.data.batch import Batch
from nncov.errors import NncovError
from nncov.models.memory import OutOfMemory

Forward = Callable[[Batch, Listener], Any]
Layouts = dict[Key, Layout | Unplaced]


@dataclass
class ShapeProbe:
    sizes: dict[Key, tuple[int, int]]
    """In running order, each site's channels or units, and all its values for one input."""
    layouts: Layouts = field(default_factory=dict)
    compared: bool = True
    """False for a model that refuses other batch sizes."""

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
        self._inputs, self._values = inputs, values

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    def site(self, site: Site) -> None:
        tensor = site.output.tensor
        self.sizes[site.key] = tensor.shape[site.output.feature_axis], tensor.numel() // self._inputs
        if self._values:
            self.views[site.key] = replace(site.output, tensor=tensor.detach().clone())


def probe_shapes(forward: Forward, batch: Batch, may_compare: bool = True) -> ShapeProbe:
    rows = [0, len(batch) // 2, len(batch) - 1]

    def record(picks: list[int]) -> _Recording:
        recording = _Recording(len(picks), values=True)
        forward(batch.take([rows[pick] for pick in picks]), recording)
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
    return ShapeProbe(three.sizes, layouts)


def _check_declared_axis(name: str, view: SiteView, layout: Layout | Unplaced) -> None:
    if isinstance(layout, Layout) and layout.unsteady and view.batch_axis not in (None, layout.axis):
        raise NncovError(
            f"{name} reads the inputs of a batch as the steps of one sequence. If your data is laid out as "
            "(steps, batch, ...), pass batch_axis=1; if not, the model needs batch_first=True."
        )
