"""Opens data in the way that a model and the user's options ask for."""

from typing import Any

from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import Shard, Suite, open_suite
from nncov.data.table import normalise_column_name
from nncov.errors import NncovError, format_count, format_list
from nncov.models.signatures import arity
from nncov.models.encoders import NumericEncoder
from nncov.models.runner import ModelRunner
from nncov.models.outputs import Head
from nncov.config.options import Options
from nncov.config.specs import split_column_names


class Intake:
    def __init__(self, options: Options, feeder: ModelRunner, head: Head) -> None:
        self.options, self.model, self.feeder, self._head = options, feeder.model, feeder, head
        self.arity = arity(feeder.module)
        self._columns: list[str] | None = None
        self.classes = None if (classes := options.get("classes")) is None else read_classes(classes)
        known = self.classes or self.model.classes
        self.class_names: dict[int, str] = dict(known.names) if known else {}
        self._warnings = list(self.model.warnings)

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
        for source in suite.sources if isinstance(self.model.encoder, NumericEncoder) else ():
            columns = source.columns and [normalise_column_name(title) or title for title in source.columns]
            self._columns = self._columns or columns
            if columns and self._columns and columns != self._columns:
                raise NncovError(
                    f"{source.name} has the input columns {format_list(columns, 20)}, and the other data "
                    f"{format_list(self._columns, 20)}. Give the model's order with --columns."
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
            text=split_column_names(self.options.get("text")),
            columns=split_column_names(self.options.get("columns")),
            takes_text=self.model.encoder.takes_text,
            takes_gaps=self.model.encoder.takes_gaps,
        )

    def note_warnings(self, suite: Suite) -> None:
        self._warnings += [warning for source in suite.sources for warning in source.warnings]

    def labels_hold(self, suite: Suite) -> bool:
        """Numbering names alphabetically can only be right if every class is there."""
        classes = self._head.classes
        for source in suite.sources:
            names = source.guessed_classes
            if names is None or classes is None:
                continue
            if len(names) == classes:
                self.class_names = self.class_names or dict(enumerate(names))
                continue
            warning = (
                f"Labels are ignored: {source.name} names {format_count(len(names), 'class', 'classes')} and the model "
                f"has {classes:,}, so the label order is unknown. Map the names to indices with --classes FILE."
            )
            self._warnings += [warning] * (warning not in self._warnings)
            return False
        return True
