"""A model set up for measuring: what turns data into blocks of activations."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nncov.activations import Activations
from nncov.capture.capture import Capture
from nncov.capture.selection import CaptureSettings
from nncov.criteria.reference import FLOAT32_TOLERANCE
from nncov.data.batch import Batch, content_hashes
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import Shard, Suite, open_suite
from nncov.data.table import heading
from nncov.errors import NncovError, counted, listed
from nncov.models.borrowing import borrowed, choose_device
from nncov.models.calling import arity
from nncov.models.encoding import Numbers
from nncov.models.feeding import Feeder
from nncov.models.loading import ModelLike, load_model
from nncov.models.outputs import Head
from nncov.models.unwrapping import fingerprint
from nncov.runs.blocks import BLOCK_VALUES, Block, Gatherer
from nncov.runs.grouping import Part, by_length, in_order
from nncov.runs.options import Options, check_options
from nncov.runs.origin import Origin
from nncov.runs.thumbnails import thumbnails_of
from nncov.specs import titles


class Instrument:
    def __init__(self, model: ModelLike, options: Options, pictures: bool = True, initial_seed: bool = False) -> None:
        """With `initial_seed`, the seed also decides the weights of a model that has none saved."""
        check_options(options)
        self.options, self.seed = options, options.get("seed", 0)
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
        self._columns: list[str] | None = None
        self.device = choose_device(self.model, options.get("device"))
        self.feeder = Feeder(self.model, self.device, options.get("channels"), options.get("bounds"))
        self.arity = arity(self.feeder.module)
        self.capture = Capture(self.feeder, head, settings, options.get("mask"))
        self.classes = None if (classes := options.get("classes")) is None else read_classes(classes)
        known = self.classes or self.model.classes
        self.class_names: dict[int, str] = dict(known.names) if known else {}
        self._warnings = list(self.model.warnings)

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

    def open(self, data: Any, role: str = "test", shard: str | Shard | None = None) -> Suite:
        options, reading = self.options, self.reading(role)
        if role == "train":
            return self._checked(open_suite(data, reading, options.get("train_labels"), options.get("train_limit")))
        return self._checked(open_suite(data, reading, options.get("labels"), options.get("limit"), shard))

    def open_other(self, data: Any, limit: int | None = None, shard: str | Shard | None = None) -> Suite:
        """Data that the options for the suite and the reference do not apply to."""
        return self._checked(open_suite(data, self.reading("test"), None, limit, shard))

    def _checked(self, suite: Suite) -> Suite:
        """Without an encoder a table's columns go to the model in their order, so all tables need the same."""
        for source in suite.sources if isinstance(self.model.encoder, Numbers) else ():
            columns = source.columns and [heading(title) or title for title in source.columns]
            self._columns = self._columns or columns
            if columns and self._columns and columns != self._columns:
                raise NncovError(
                    f"{source.name} has the input columns {listed(columns, 20)}, and the other data "
                    f"{listed(self._columns, 20)}. Give the model's order with --columns."
                )
        return suite

    def reading(self, role: str) -> ReadOptions:
        return ReadOptions(
            role=role,
            classes=self.classes,
            model_classes=self.model.classes,
            skip_unreadable=self.options.get("skip_unreadable", False),
            resize=self.model.resize,
            colours=self.feeder.channels if self.feeder.channels in (1, 3, 4) else None,
            arity=self.arity,
            batch_axis=self.options.get("batch_axis"),
            label=self.options.get("label"),
            text=titles(self.options.get("text")),
            columns=titles(self.options.get("columns")),
            takes_text=self.model.encoder.takes_text,
            takes_gaps=self.model.encoder.takes_gaps,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        with borrowed(self.model.module, self.device, self.seed), self.capture.installed():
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
    ) -> Iterator[Block]:
        """`done` inputs of the suite came before `batches`."""
        gatherer = Gatherer()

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

    def note_warnings(self, suite: Suite) -> None:
        self._warnings += [warning for source in suite.sources for warning in source.warnings]

    def block(self, batch: Batch, activations: Activations) -> Block:
        samples = self.options.get("samples", True)
        pictures = self.feeder.pictures(batch) if samples and self._pictures else None
        small = None if pictures is None else thumbnails_of(pictures, self.options.get("bounds"))
        return Block.of(batch, activations, small, samples)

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
                f"{counted(len(self._truncated), 'text')} truncated to {self.model.encoder.max_length:,} tokens."
            )
        outputs, given = self.capture.head.classes, self.classes
        if outputs and given and given.names and max(given.names) >= outputs:
            found.append(
                f"{given.origin} lists classes up to {max(given.names):,}, and the model's end at {outputs - 1:,}. "
                "If its first line is a title, remove it: every index is off by one."
            )
        return list(dict.fromkeys(found))

    def labels_hold(self, suite: Suite) -> bool:
        """Numbering names alphabetically can only be right if every class is there."""
        classes = self.capture.head.classes
        for source in suite.sources:
            names = source.guessed_classes
            if names is None or classes is None:
                continue
            if len(names) == classes:
                self.class_names = self.class_names or dict(enumerate(names))
                continue
            warning = (
                f"Labels are ignored: {source.name} names {counted(len(names), 'class', 'classes')} and the model "
                f"has {classes:,}, so the label order is unknown. Map the names to indices with --classes FILE."
            )
            self._warnings += [warning] * (warning not in self._warnings)
            return False
        return True
