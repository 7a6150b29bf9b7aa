"""Opens data in the way that a model and the user's options ask for."""

from typing import Any

from nncov.config.options import ModelOptions
from nncov.config.specs import split_column_names
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import Shard, Suite, open_suite
from nncov.data.table import normalise_column_name
from nncov.errors import NncovError, ResultWarning, format_count, format_list
from nncov.models.encoders import NumericEncoder
from nncov.models.runner import ModelRunner
from nncov.models.signatures import arity


class SuiteReader:
    """Opens data sets with the image size, channels, class names and columns that a model needs."""

    def __init__(self, runner: ModelRunner, options: ModelOptions) -> None:
        self.options = options
        self.model = runner.model
        self._channels = runner.preprocessor.channels
        self.arity = arity(runner.module)
        self.columns: list[str] | None = None
        """The input columns of the first table that was opened."""
        self.classes = None if options.classes is None else read_classes(options.classes)
        known = self.classes or self.model.classes
        self.class_names: dict[int, str] = dict(known.names) if known else {}
        self.warnings = [ResultWarning.of(warning) for warning in self.model.warnings]

    def open(self, data: Any, role: str = "test", shard: str | Shard | None = None) -> Suite:
        options, reading = self.options, self.read_options(role)
        if role == "train":
            return self._checked(open_suite(data, reading, options.train_labels, options.train_limit))
        return self._checked(open_suite(data, reading, options.labels, options.limit, shard))

    def open_other(self, data: Any, limit: int | None = None, shard: str | Shard | None = None) -> Suite:
        """Data that the options for the suite and the reference do not apply to."""
        return self._checked(open_suite(data, self.read_options("test"), None, limit, shard))

    def _checked(self, suite: Suite) -> Suite:
        """Without an encoder a table's columns go to the model in their order, so all tables need the same."""
        for source in suite.sources if isinstance(self.model.encoder, NumericEncoder) else ():
            columns = source.columns and [normalise_column_name(title) or title for title in source.columns]
            self.columns = self.columns or columns
            if columns and self.columns and columns != self.columns:
                raise NncovError(
                    f"{source.name} has the input columns {format_list(columns, 20)}, and the other data "
                    f"{format_list(self.columns, 20)}. Give the model's order with --columns."
                )
        return suite

    def read_options(self, role: str) -> ReadOptions:
        return ReadOptions(
            role=role,
            classes=self.classes,
            model_classes=self.model.classes,
            skip_unreadable=self.options.skip_unreadable,
            resize=self.model.resize,
            colours=self._channels if self._channels in (1, 3, 4) else None,
            arity=self.arity,
            batch_axis=self.options.batch_axis,
            label=self.options.label,
            text=split_column_names(self.options.text),
            columns=split_column_names(self.options.columns),
            takes_text=self.model.encoder.takes_text,
            takes_gaps=self.model.encoder.takes_gaps,
        )

    def collect_warnings(self, suite: Suite) -> None:
        self.warnings += [ResultWarning.of(warning) for source in suite.sources for warning in source.warnings]

    def labels_are_usable(self, suite: Suite, classes: int | None) -> bool:
        """Numbering names alphabetically can only be right if every class is there."""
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
            if warning not in self.warnings:
                self.warnings.append(ResultWarning("labels-ignored", warning))
            return False
        return True

    def class_list_warnings(self, classes: int | None) -> list[ResultWarning]:
        """Warn if the user's list of classes is longer than the model's output."""
        given = self.classes
        if not (classes and given and given.names) or max(given.names) < classes:
            return []
        message = (
            f"{given.origin} lists classes up to {max(given.names):,}, and the model's end at {classes - 1:,}. "
            "If its first line is a title, remove it: every index is off by one."
        )
        return [ResultWarning("class-list-too-long", message)]
