"""Opens data in the way that a model and the user's options ask for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nncov.config.coverage_options import ExtractOptions, LayersOptions
from nncov.config.options import ModelOptions
from nncov.config.specs import split_column_names
from nncov.data.batch import Batch
from nncov.data.class_mapper import ClassMapper, ClassOrder
from nncov.data.classes import read_classes
from nncov.data.formats.audio_folder import AudioFolderSource
from nncov.data.formats.findings_folder import findings_folder
from nncov.data.grid import list_lookup_assumptions
from nncov.data.labels import LabelKind
from nncov.data.source import ReadOptions, Source
from nncov.data.suite import Shard, Suite, open_suite
from nncov.data.table import TableOptions
from nncov.data.table_source import column_keys
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.models.encoders import NumericEncoder
from nncov.models.input_layout import forward_arity
from nncov.models.outputs import scores_in
from nncov.models.runner import ModelRunner
from nncov.results import Assumption

_TRIAL_INPUTS = 2


class SuiteReader:
    """Opens data sets with the image size, channels, class names and columns that a model needs."""

    def __init__(self, runner: ModelRunner, options: ModelOptions, select_output: Callable[[Any, Batch], Any]) -> None:
        """`select_output` is given the model's output for a batch, and returns the part that holds the scores."""
        self._select_output = select_output
        self.options = options
        self.model = runner.model
        self.task_name = "auto"
        """The built-in task that reads the labels, or the name of a user's own."""
        self._runner = runner
        self._channels = runner.preprocessor.channels
        self.arity = forward_arity(runner.module)
        """How many items of a tuple in the data can be inputs of the model. A further item is the label."""
        self.table_columns: list[str] | None = None
        """The input columns of the training data, or else of the first table. All tables get their order."""
        class_file_options = TableOptions.of(options, "classes")
        self.classes = None if options.classes is None else read_classes(options.classes, class_file_options)
        """The user's list of classes."""
        known_classes = self.classes or self.model.classes
        self.class_names: dict[int, str] = dict(known_classes.names) if known_classes else {}
        """The name of each class, from the user's list, the model, or else the data."""
        self.mapper = ClassMapper(self.classes, self.model.classes)
        """Makes class indices of the labels of all the data that is opened."""
        self.suites: list[Suite] = []
        """All the data that has been opened."""
        self._read_sources: list[Source] = []
        self._limit_warnings: list[ResultWarning] = []
        self._output_counts: list[int | None] = []
        self.warnings = [ResultWarning.of(warning) for warning in self.model.warnings]
        self.assumptions = [*self.model.assumptions, *list_lookup_assumptions(options.classes, class_file_options)]

    @property
    def columns(self) -> list[str] | None:
        """The input columns, if they reach the model in their order because it has no encoder."""
        return self.table_columns if isinstance(self.model.encoder, NumericEncoder) else None

    def open(self, data: Any, role: str = "test", shard: str | Shard | None = None) -> Suite:
        """Open the test or the reference ("train") data, with the labels and the limit that the user gave for it."""
        options = self.options
        if findings_folder(data) is not None:
            self._runner.preprocessor.has_resized = True  # Findings are stored after the model's resizing.
        if role == "train":
            suite = open_suite(data, self.read_options(role), options.train_labels, options.train_limit)
            self.mapper.training_labels = suite.labels
        else:
            suite = open_suite(data, self.read_options(role), options.labels, options.limit, shard)
        return self._share(suite, decides_columns=role == "train")

    def open_other(self, data: Any, limit: int | None = None, shard: str | Shard | None = None) -> Suite:
        """Open further data, to which the user's labels and limits do not apply."""
        suite = open_suite(data, self.read_options("test"), None, limit, shard)
        return self._share(suite, decides_columns=False)

    def open_new(self, data: Any, shard: str | Shard | None = None) -> Suite:
        """Open new data. Its labels are never read, and a table need not have the column of labels."""
        options = self.read_options("new")
        try:
            suite = open_suite(data, options, shard=shard)
        except NncovError:
            if options.label is None:
                raise
            suite = open_suite(data, replace(options, label="none"), shard=shard)
        try:
            return self._share(replace(suite, ignores_labels=True), decides_columns=False)
        except NncovError:
            self.suites.pop()  # Its columns would be refused again whenever other data is opened.
            raise

    def follow_profile(self, class_order: ClassOrder, columns: list[str] | None) -> None:
        """Number classes and order columns as the training data of a profile did. Call this before any reading."""
        self.mapper.training_order = class_order
        if columns:
            self.table_columns = columns
            self._align_columns()

    def _share(self, suite: Suite, decides_columns: bool) -> Suite:
        """Give a suite the classes and the order of columns that all data of this model has."""
        tables = [source for source in suite.sources if source.columns]
        suite = replace(
            suite,
            mapper=self.mapper,
            count_outputs=self._count_outputs,
            keeps_targets=self._keeps_targets,
            sampling_rate=self._array_rate(suite),
        )
        self.suites.append(suite)
        if tables and (decides_columns or self.table_columns is None):
            self.table_columns = column_keys(tables[0].columns or ())
        self._align_columns()
        return suite

    def _array_rate(self, suite: Suite) -> int | None:
        """Return the sampling rate of arrays, which do not state one, if they are to be read as waveforms."""
        audio = self.model.audio
        are_files = all(isinstance(source, AudioFolderSource) for source in suite.sources)
        if audio is not None and are_files and self.options.sampling_rate not in (None, audio.sampling_rate):
            message = (
                f"{option('sampling_rate')} has no effect on audio files here, because they state their own rate, "
                f"and the model takes {audio.sampling_rate:,} Hz."
            )
            self._warn(ResultWarning("unused-option", message))
        if self.options.sampling_rate is not None or audio is None:
            return self.options.sampling_rate
        message = f"Waveforms are sampled at {audio.sampling_rate:,} Hz, as the model's feature extractor expects."
        for source in suite.sources:
            if not isinstance(source, AudioFolderSource):
                source.assumptions.append(Assumption("sampling-rate", message, "sampling_rate"))
        return audio.sampling_rate

    def _keeps_targets(self) -> bool:
        return ReadOptions(task=self.task_name).keeps_targets

    def _align_columns(self) -> None:
        """Put the columns of all tables into one order. Without an encoder, they must also be the same columns."""
        expected = self.table_columns or []
        tables = [source for suite in self.suites for source in suite.sources if source.columns]
        for source in tables:
            # Columns that the user lists are in the model's order already.
            if not self.options.columns:
                source.order_columns(expected)
            columns = column_keys(source.columns or ())
            if columns == expected:
                continue
            message = (
                f"{source.name} has the input columns {format_list(columns, 20)}, and the other data "
                f"{format_list(expected, 20)}. Give the model's order with {option('columns')}."
            )
            if self.columns:
                raise NncovError(message)
            self._warn(ResultWarning("columns-differ", message))

    def _count_outputs(self, batch: Batch) -> int | None:
        """Run the model once on a few inputs, and return how many scores it gives for each."""
        if self._output_counts or self.options.task == "other":
            return next(iter(self._output_counts), None)
        runner = self._runner
        sample = replace(batch, labels=None).take(slice(self.model.fixed_batch or _TRIAL_INPUTS))
        try:
            with runner.running():
                if batch.inputs is not None:
                    runner.prepare(batch)  # The layout and the range of values are judged on the whole batch.
                sample = runner.pad_to_fixed_size(runner.encode(sample))
                output = runner.call(runner.prepare(sample), sample)
                scores = scores_in(self._select_output(output, sample), len(sample))
        except NncovError:
            scores = None  # The pass that measures reports this.
        self._output_counts.append(None if scores is None else scores.shape[1])
        return self._output_counts[0]

    def read_options(self, role: str) -> ReadOptions:
        """Return what the readers of all file formats need to know of the model and of the user's options."""
        audio = self.model.audio
        # Boxes stay in the pixels of the files, so a detector's images are resized only on their way into the model.
        keeps_size = self.model.resize is None or self.task_name == "detection"
        return ReadOptions(
            role=role,
            classes=self.classes,
            model_classes=self.model.classes,
            is_classifier=self.task_name == "classification",
            task=self.task_name,
            skip_unreadable=self.options.skip_unreadable,
            resize=None if keeps_size else self._runner.preprocessor.resize_image,
            mixed_sizes=self._takes_mixed_sizes(),
            channels=self._channels if self._channels in (1, 3, 4) else None,
            arity=self.arity,
            batch_axis=self.options.batch_axis,
            label=self.options.label,
            text=split_column_names(self.options.text),
            columns=split_column_names(self.options.columns),
            table=TableOptions.of(self.options, role),
            pixel_range=self.options.pixel_range,
            box_format=self.options.box_format,
            takes_text=self.model.encoder.takes_text,
            takes_missing_values=self.model.encoder.takes_missing_values,
            takes_audio=bool(audio or self.options.sampling_rate or self.options.task == "transcription"),
            sampling_rate=audio.sampling_rate if audio else self.options.sampling_rate,
            max_seconds=audio.max_seconds if audio and audio.tokenizer is not None else None,
        )

    def _takes_mixed_sizes(self) -> bool:
        """Return whether images of different sizes are to be expected. For a plain classifier they are a mistake."""
        tasks = {self.options.task, self.model.task} - {"auto", "classification", "other"}
        return bool(tasks) or self.model.resize is not None or self.model.processor is not None

    def collect_warnings(self, suite: Suite) -> None:
        """Keep the warnings and assumptions that came up while the suite was read."""
        self.warnings += [ResultWarning.of(warning) for source in suite.sources for warning in source.warnings]
        self.assumptions += [assumption for source in suite.sources for assumption in source.assumptions]
        self.collect_class_warnings()
        # These commands list layers or return activations, and have no use for labels.
        if isinstance(self.options, LayersOptions | ExtractOptions):
            return
        is_training = bool(suite.sources) and suite.labels[0] in self.mapper.training_labels
        if not is_training:
            self._read_sources += suite.sources
        left_out = [] if self._keeps_targets() else suite.classes_left_out()
        if left_out:
            message = (
                f"{option('train_limit' if is_training else 'limit', suite.limit)} leaves out "
                f"{format_count(len(left_out), 'class', 'classes')} of {format_list(suite.names)}: "
                f"{format_list(left_out, 20)}. It takes the first inputs, so raise it, or shuffle the data."
            )
            self._limit_warnings.append(ResultWarning("limit-leaves-out-classes", message))

    def collect_class_warnings(self) -> None:
        """Keep the warnings and assumptions that came up while labels were matched with classes."""
        self.warnings += [warning for warning in self.mapper.warnings if warning not in self.warnings]
        self.assumptions += [guess for guess in self.mapper.assumptions if guess not in self.assumptions]

    def labels_are_usable(self, suite: Suite, classes: int | None) -> bool:
        """Return whether the suite's labels can be matched with a model's classes, and warn if not.

        Without a list of classes, the data gives the order of names, which can only be right if every class is there.
        """
        if suite.ignores_labels:
            return False
        for source in suite.sources:
            order = self.mapper.own_order(source.labels)
            if order is None or order.names is None or classes is None:
                continue
            names = order.names.names
            if len(names) == classes:
                self.class_names = self.class_names or dict(names)
                self._assume_class_order(order)
                continue
            counts = (
                f"{order.names.origin} names {format_count(len(names), 'class', 'classes')} "
                f"and the model has {classes:,}"
            )
            remedy = f"Map the names to indices with {option('classes')}."
            if source.labels.kind is LabelKind.CODES:
                message = f"The labels are used as they are numbered, although {counts}. {remedy}"
                self._warn(ResultWarning("class-count-differs", message))
            else:
                message = f"Labels are ignored: {counts}, so the label order is unknown. {remedy}"
                self._warn(ResultWarning("labels-ignored", message))
                return False
        return True

    def _assume_class_order(self, order: ClassOrder) -> None:
        assert order.names is not None
        source = "alphabetical order" if order.is_alphabetical else f"the order of {order.names.origin}"
        message = f"The model's classes are in {source}: {format_list(order.names.names.values())}."
        assumption = Assumption("class-order", message, "classes")
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    def _warn(self, warning: ResultWarning) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def unused_label_warnings(self, classes: int | None) -> list[ResultWarning]:
        """Warn of test data whose labels or targets played no part, and of classes beyond a limit."""
        if forward_arity(self._runner.module).least == 2 and classes is None:
            return []  # The labels are the second input of a conditional generator.
        warnings = list(self._limit_warnings) if classes else []
        for source in self._read_sources:
            if source.gave_other_targets:
                message = (
                    f"The targets of {source.name} are not used, because they are not one class for each input. "
                    f"If they count the votes for each class, pass {option('task', 'classification')}, "
                    f"or else name the model's task, such as regression."
                )
                warnings.append(ResultWarning("labels-unused", message))
            elif source.gave_labels and classes is None:
                message = (
                    f"The labels of {source.name} are not used, because the model's output is not read as classes. "
                    f"If it is a classifier, pass {option('task', 'classification')}."
                )
                warnings.append(ResultWarning("labels-unused", message))
        return warnings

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
