"""Opens data in the way that a model and the user's options ask for."""

from typing import Any

from nncov.config.options import ModelOptions
from nncov.config.specs import split_column_names
from nncov.data.classes import read_classes
from nncov.data.grid import list_lookup_assumptions
from nncov.data.source import ReadOptions
from nncov.data.suite import Shard, Suite, open_suite
from nncov.data.table import TableOptions, normalise_column_name
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.models.encoders import NumericEncoder
from nncov.models.input_layout import forward_arity
from nncov.models.runner import ModelRunner


class SuiteReader:
    """Opens data sets with the image size, channels, class names and columns that a model needs."""

    def __init__(self, runner: ModelRunner, options: ModelOptions) -> None:
        self.options = options
        self.model = runner.model
        self._channels = runner.preprocessor.channels
        self.arity = forward_arity(runner.module)
        """How many items of a tuple in the data can be inputs of the model. A further item is the label."""
        self.columns: list[str] | None = None
        """The input columns of the first table that was opened."""
        class_file_options = TableOptions.of(options, "classes")
        self.classes = None if options.classes is None else read_classes(options.classes, class_file_options)
        """The user's list of classes."""
        known_classes = self.classes or self.model.classes
        self.class_names: dict[int, str] = dict(known_classes.names) if known_classes else {}
        """The name of each class, from the user's list, the model, or else the data."""
        self.warnings = [ResultWarning.of(warning) for warning in self.model.warnings]
        self.assumptions = [*self.model.assumptions, *list_lookup_assumptions(options.classes, class_file_options)]

    def open(self, data: Any, role: str = "test", shard: str | Shard | None = None) -> Suite:
        """Open the test or the reference ("train") data, with the labels and the limit that the user gave for it."""
        options = self.options
        if role == "train":
            suite = open_suite(data, self.read_options(role), options.train_labels, options.train_limit)
        else:
            suite = open_suite(data, self.read_options(role), options.labels, options.limit, shard)
        self._check_columns(suite)
        return suite

    def open_other(self, data: Any, limit: int | None = None, shard: str | Shard | None = None) -> Suite:
        """Open further data, to which the user's labels and limits do not apply."""
        suite = open_suite(data, self.read_options("test"), None, limit, shard)
        self._check_columns(suite)
        return suite

    def _check_columns(self, suite: Suite) -> None:
        """Require the same columns in all tables, because without an encoder they reach the model in their order."""
        if not isinstance(self.model.encoder, NumericEncoder):
            return
        for source in suite.sources:
            if not source.columns:
                continue
            columns = [normalise_column_name(title) or title for title in source.columns]
            if not self.columns:
                self.columns = columns
            elif columns != self.columns:
                raise NncovError(
                    f"{source.name} has the input columns {format_list(columns, 20)}, and the other data "
                    f"{format_list(self.columns, 20)}. Give the model's order with {option('columns')}."
                )

    def read_options(self, role: str) -> ReadOptions:
        """Return what the readers of all file formats need to know of the model and of the user's options."""
        return ReadOptions(
            role=role,
            classes=self.classes,
            model_classes=self.model.classes,
            skip_unreadable=self.options.skip_unreadable,
            resize=self.model.resize,
            channels=self._channels if self._channels in (1, 3, 4) else None,
            arity=self.arity,
            batch_axis=self.options.batch_axis,
            label=self.options.label,
            text=split_column_names(self.options.text),
            columns=split_column_names(self.options.columns),
            table=TableOptions.of(self.options, role),
            pixel_range=self.options.pixel_range,
            takes_text=self.model.encoder.takes_text,
            takes_missing_values=self.model.encoder.takes_missing_values,
        )

    def collect_warnings(self, suite: Suite) -> None:
        """Keep the warnings and assumptions that came up while the suite was read."""
        self.warnings += [ResultWarning.of(warning) for source in suite.sources for warning in source.warnings]
        self.assumptions += [assumption for source in suite.sources for assumption in source.assumptions]

    def labels_are_usable(self, suite: Suite, classes: int | None) -> bool:
        """Return whether the suite's labels can be matched with a model's classes, and warn if not.

        Without a list of classes, names are numbered alphabetically, which can only be right if every class is there.
        """
        for source in suite.sources:
            names = source.guessed_classes
            if names is None or classes is None:
                continue
            if len(names) == classes:
                if not self.class_names:
                    self.class_names = dict(enumerate(names))
                continue
            warning = (
                f"Labels are ignored: {source.name} names {format_count(len(names), 'class', 'classes')} and the model "
                f"has {classes:,}, so the label order is unknown. "
                f"Map the names to indices with {option('classes')}."
            )
            if warning not in self.warnings:
                self.warnings.append(ResultWarning("labels-ignored", warning))
            return False
        return True

    def class_list_warnings(self, classes: int | None) -> list[ResultWarning]:
        """Warn if the user's list of classes is longer than the model's output."""
        listed = self.classes
        if not (classes and listed and listed.names) or max(listed.names) < classes:
            return []
        message = (
            f"{listed.origin} lists classes up to {max(listed.names):,}, and the model's end at {classes - 1:,}. "
            "If its first line is a title, remove it: every index is off by one."
        )
        return [ResultWarning("class-list-too-long", message)]
