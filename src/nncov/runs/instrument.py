"""A model set up for measuring: what turns data into blocks of activations."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nncov.capture.activations import Activations
from nncov.capture.capture import Capture
from nncov.capture.selection import CaptureSettings
from nncov.criteria.reference import FLOAT32_TOLERANCE
from nncov.data.batch import Batch, content_hashes
from nncov.data.suite import Suite
from nncov.errors import NncovError, format_count
from nncov.models.eval_mode import eval_mode, choose_device
from nncov.models.runner import ModelRunner
from nncov.models.loader import ModelLike, load_model
from nncov.models.outputs import Head
from nncov.models.wrappers import fingerprint
from nncov.capture.blocks import BLOCK_VALUES, ActivationBlock, BlockBuffer
from nncov.runs.grouping import Part, by_length, in_order
from nncov.runs.intake import Intake
from nncov.config.options import Options, check_options
from nncov.runs.origin import Origin
from nncov.runs.thumbnails import thumbnails_of


class Instrument(Intake):
    def __init__(self, model: ModelLike, options: Options, pictures: bool = True, initial_seed: bool = False) -> None:
        """With `initial_seed`, the seed also decides the weights of a model that has none saved."""
        check_options(options)
        self.seed = options.get("seed", 0)
        self._pictures = pictures
        patterns = options.get("layers") or ()
        settings = CaptureSettings(
            (patterns,) if isinstance(patterns, str) else tuple(patterns),
            options.get("activations", False),
            options.get("reduce", "mean"),
            options.get("trace"),
        )
        head = Head(options.get("task", "auto"))
        self.model = load_model(
            model,
            weights=options.get("weights"),
            mean=options.get("mean"),
            std=options.get("std"),
            image_size=options.get("image_size"),
            encode=options.get("encode"),
            seed=self.seed * initial_seed,
        )
        head.task = self.model.task if head.task == "auto" else head.task
        self._truncated: set[int] = set()
        self.device = choose_device(self.model, options.get("device"))
        self.feeder = ModelRunner(self.model, self.device, options.get("channels"), options.get("bounds"))
        self.capture = Capture(self.feeder, head, settings, options.get("mask"))
        super().__init__(options, self.feeder, head)

    @property
    def tolerance(self) -> float:
        return max(FLOAT32_TOLERANCE, 4 * torch.finfo(self.feeder.dtype).eps)

    def move(self, device: torch.device) -> None:
        self.device = self.feeder.device = device

    def origin(self) -> Origin:
        settings = {
            **vars(self.capture.settings),
            "layers": sorted(self.capture.settings.layers),
            **{key: (value := getattr(self.model, key)) and list(value) for key in ("mean", "std", "image_size")},
            "task": self.capture.head.task,
            **({"columns": self._columns} if self._columns else {}),
        }
        return Origin(self.model.name, fingerprint(self.model.module), settings)

    @contextmanager
    def running(self) -> Iterator[None]:
        with eval_mode(self.model.module, self.device, self.seed), self.capture.installed():
            yield

    def start(self, suite: Suite) -> Iterator[Batch]:
        """The suite's batches. The first is tried at once, so that wrong data fails before any long work."""
        batches = suite.batches(self.options.get("batch_size"))
        first = next(batches, None)
        if first is None:
            return batches
        self.feeder.prepare(first.take(slice(2)) if first.inputs is None else first)
        return itertools.chain([first], batches)

    def blocks(
        self, suite: Suite, stage: str, batches: Iterator[Batch] | None = None, done: int = 0
    ) -> Iterator[ActivationBlock]:
        """`done` inputs of the suite came before `batches`."""
        gatherer = BlockBuffer()

        def advance(start: int, count: int) -> None:
            self.report(stage, start + count, suite.estimate)

        advance(done, 0)
        for chunk in batches or self.start(suite):
            for part, activations in self.run(chunk, partial(advance, done)):
                if not self.labels_hold(suite):
                    activations = replace(activations, labels=None)
                yield from gatherer.add(self.block(part, activations))
            done += len(chunk)
        yield from gatherer.flush()
        self.note_warnings(suite)
        if done:
            self.check_layers()

    def state(self) -> dict[str, Any]:
        """What the inputs so far have shown, as JSON values."""
        return {
            "capture": self.capture.state(),
            "truncated": sorted(self._truncated),
            "warnings": [list(self._warnings), list(self.feeder.warnings)],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.capture.load_state(state["capture"])
        self._truncated.update(state["truncated"])
        self._warnings, self.feeder.warnings = map(list, state["warnings"])

    def report(self, stage: str, done: int, total: int | None) -> None:
        if progress := self.options.get("progress"):
            progress(stage, done, total)

    def run(
        self, chunk: Batch, advance: Callable[[int], None] = lambda _: None, size: int | None = None
    ) -> Iterator[Part]:
        """The chunk's parts in order, with their activations. `advance` is told how many inputs have run."""
        self.capture.prepare(chunk)
        size = self.model.fixed_batch or size or self.options.get("batch_size")
        if chunk.records is None or not chunk.records.is_text or chunk.inputs is not None:
            done = 0
            for batch in self.feeder.encoded(chunk).split(size or self.capture.batch_size(own_passes=True)):
                yield from self.capture.run(batch)
                advance(done := done + len(batch))
            return
        lengths, most = self.model.encoder.lengths(chunk.records), self.model.encoder.max_length or sys.maxsize
        self._truncated.update(content_hashes(chunk.take([at for at, n in enumerate(lengths) if n > most])).tolist())
        order, parts = list[int](), list[Activations]()
        for rows in by_length([min(length, most) for length in lengths], size, self.device):
            parts += [activations for _, activations in self.capture.run(chunk.take(rows))]
            order += rows
            advance(len(order))
        yield from in_order(chunk, order, parts, BLOCK_VALUES)

    def block(self, batch: Batch, activations: Activations) -> ActivationBlock:
        samples = self.options.get("samples", True)
        pictures = self.feeder.pictures(batch) if samples and self._pictures else None
        small = None if pictures is None else thumbnails_of(pictures, self.options.get("bounds"))
        return ActivationBlock.of(batch, activations, small, samples)

    def check_layers(self) -> None:
        if not self.capture.widths:
            what = "non-linearity" if self.capture.settings.activations else "convolution, linear or recurrent layer"
            problem = "No selected layer ran" if self.capture.settings.layers else f"The model ran no {what}"
            raise NncovError(f"{problem} on these inputs. See 'nncov layers', and choose modules with --layers.")

    def warnings(self) -> list[str]:
        found = [
            *self._warnings,
            *self.feeder.warnings,
            *(self.capture.warnings() if self.capture.ready else ()),
        ]
        if self._truncated:
            found.append(
                f"{format_count(len(self._truncated), 'text')} truncated to {self.model.encoder.max_length:,} tokens."
            )
        outputs, given = self.capture.head.classes, self.classes
        if outputs and given and given.names and max(given.names) >= outputs:
            found.append(
                f"{given.origin} lists classes up to {max(given.names):,}, and the model's end at {outputs - 1:,}. "
                "If its first line is a title, remove it: every index is off by one."
            )
        return list(dict.fromkeys(found))
