"""Reduces the sites of one forward pass as they are produced."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.axes import Layout, Unplaced, arrange, by_shape
from nncov.capture.padding import Evidence, Mask, Padding, argument_names
from nncov.capture.plan import CapturePlan
from nncov.capture.reduction import reduce
from nncov.capture.sites import Site, SiteView


class ActivationCollector:
    """A listener. If it ends with `mixed` or `padding.late` set, its values must not be used."""

    def __init__(self, plan: CapturePlan, inputs: int, real: Tensor | None) -> None:
        self.padding = Padding(inputs)
        self.mixed = self._entered = False
        self._plan, self._inputs = plan, inputs
        self._values: dict[str | None, Tensor] = {}  # The trace is under None.
        self._waiting: dict[str | None, tuple[Tensor, bool]] = {}
        self._unmasked: set[str] = set()
        self._memory: tuple[Tensor, Mask | None] | None = None  # What a decoder attends to.
        if real is not None:
            self.padding.declare(real, Evidence.USER)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._entered and len(args) == 1 and not kwargs:
            return  # Masks and memories come as further arguments.
        names, self._entered = argument_names(module), True
        if {"tgt", "memory"} <= set(names):
            self._reduce_waiting()
            self.padding.start_decoder()
        memory = {**dict(zip(names, args, strict=False)), **kwargs}.get("encoder_hidden_states")
        if isinstance(memory, Tensor) and memory.ndim == 3 and not (self._memory and self._memory[0] is memory):
            self._reduce_waiting()
            self._memory = memory, self.padding.known(memory.shape[1])
            self.padding.start_decoder()
        self.padding.read_arguments(module, args, kwargs)

    def site(self, site: Site) -> None:
        plan, output = self._plan, site.output
        known = plan.shapes.layouts.get(site.key)
        if known is Unplaced.CONSTANT or not output.tensor.numel():
            return
        if output.lengths is not None and len(output.lengths) == self._inputs and self._in_order(known):
            self.padding.declare_lengths(output.lengths.to(output.tensor.device), Evidence.STATED)
        if site.window and site.source and _is_sequence(output):
            before, after = (view.tensor.shape[view.feature_axis + 1] for view in (site.source, output))
            self.padding.follow_convolution(before, after, *site.window)
        trace = plan.trace if plan.trace and plan.trace.key == site.key else None
        selected = site.key in plan.selection
        if not (selected or trace or site.role == "tokens"):
            return
        layout = self._layout(known, output)
        if layout is None and self._inputs > 1:
            if site.role != "tokens":
                self.mixed = True
                plan.mixed.add(site.name)
            return
        if site.role == "tokens":
            real = arrange(output, layout, self._inputs).flatten(1) > 0
            if output.tensor.ndim == 3:
                self.padding.declare(real, Evidence.TOKENS)
        if selected:
            plan.kinds[site.name] = site.kind
            if self._memory and site.source and site.source.tensor is self._memory[0]:
                self._take_from_memory(site.name, output, layout, self._memory[1])
            else:
                self._take(site.name, output, layout)
        if trace:
            # A weighted layer's input has the batch where its output has it.
            self._take(None, site.source if trace.source and site.source else output, layout)

    def values(self) -> list[Tensor]:
        return list(self._values.values())

    def finish(self) -> tuple[dict[str, Tensor], Tensor | None]:
        """The layers' values and the trace."""
        self._reduce_waiting()
        if self._unmasked and not self.padding.late:
            if self.padding.any:
                self._plan.unmasked |= self._unmasked
            self._plan.unclear |= self.padding.unclear
        return {name: v for name, v in self._values.items() if name is not None}, self._values.get(None)

    def _in_order(self, known: Layout | Unplaced | None) -> bool:
        return self._inputs == 1 or known is not Unplaced.MIXED

    def _layout(self, known: Layout | Unplaced | None, view: SiteView) -> Layout | None:
        if self._inputs == 1 or known is Unplaced.MIXED:
            return None
        layout = known if isinstance(known, Layout) else by_shape(view, self._inputs, not self._plan.shapes.compared)
        return layout if layout and layout.fits(view.tensor, self._inputs) else None

    def _take(self, name: str | None, view: SiteView, layout: Layout | None) -> None:
        values = arrange(replace(view, tensor=view.tensor.detach()), layout, self._inputs)
        channels_first = view.feature_axis not in (-1, view.tensor.ndim - 1)
        if not _is_sequence(view):
            self._values[name] = reduce(values, self._plan.reduce, None, channels_first)
            return
        masks = [self.padding.known(steps) for steps in values.shape[1:-1]]
        if self._plan.wait_for_masks and not any(mask and mask.evidence >= Evidence.STATED for mask in masks):
            self._values[name] = values  # Holds the layer's place in the running order.
            self._waiting[name] = values.clone(), channels_first
        else:
            self._reduce_sequence(name, values, channels_first)

    def _take_from_memory(self, name: str, view: SiteView, layout: Layout | None, mask: Mask | None) -> None:
        """Cross-attention's keys and values have the encoder's padding, whatever the decoder's length."""
        values = arrange(replace(view, tensor=view.tensor.detach()), layout, self._inputs)
        real = None if mask is None else mask.real.to(values.device).reshape(values.shape[:-1])
        self._values[name] = reduce(values, self._plan.reduce, real, False)

    def _reduce_waiting(self) -> None:
        for name, (values, channels_first) in self._waiting.items():
            self._reduce_sequence(name, values, channels_first)
        self._waiting.clear()

    def _reduce_sequence(self, name: str | None, values: Tensor, channels_first: bool) -> None:
        axes = [axis for axis in range(1, values.ndim - 1) if values.shape[axis] > 1]
        masks = [(axis, mask) for axis in axes if (mask := self.padding.use(values.shape[axis]))]
        real = None
        if masks:
            axis, mask = masks[-1]
            shape = [size if at in (0, axis) else 1 for at, size in enumerate(values.shape[:-1])]
            real = None if torch.all(mask.real) else mask.real.to(values.device).reshape(shape)
        elif axes and name is not None:
            self._unmasked.add(name)
        self._values[name] = reduce(values, self._plan.reduce, real, channels_first)


def _is_sequence(view: SiteView) -> bool:
    """False for a feature map, whose height may equal some text's length by chance."""
    after = view.tensor.shape[view.feature_axis % view.tensor.ndim + 1 :]
    return all(size == 1 for size in after[1:])
