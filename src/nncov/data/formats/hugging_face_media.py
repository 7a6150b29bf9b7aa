"""Read the images or the audio of a Hugging Face data set, with their classes, masks, boxes or transcripts."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from nncov.data.audio_files import CHANNELS_ASSUMPTION, Clip, UnusableClip, read_clip
from nncov.data.audio_table import TRANSCRIPT_COLUMNS
from nncov.data.batch import Batch
from nncov.data.formats.image_folder import CHUNK_IMAGES
from nncov.data.images import PixelScaleLog, UnreadableImage, is_greyscale, open_image, to_pixels
from nncov.data.label_columns import unread_labels_warning
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import LabelKind, Labels, read_labels
from nncov.data.source import CHUNK_BYTES, ReadOptions, Source
from nncov.data.table import LABEL_COLUMN_NAMES, normalise_column_name
from nncov.data.waveforms import pad_clips, resample
from nncov.errors import NncovError, ResultWarning, UsageError, describe_error, format_count, format_list, option
from nncov.results import Assumption

Row = dict[str, Any]

_MASK_COLUMNS = ("mask", "annotation", "segmentation", "segmentationmask", "labelmap", *LABEL_COLUMN_NAMES)
_OBJECT_COLUMNS = ("objects", "annotations")
_NO_LABEL_COLUMNS = ("id", "idx", "index", "imageid", "path", "file", "filename", "width", "height")


class _Decoded(NamedTuple):
    row: int
    name: str
    values: np.ndarray
    size: tuple[int, int] | None
    label: Any


def find_media_columns(row: Row, features: Mapping[str, Any]) -> dict[str, str]:
    """Return "Image" or "Audio" for each such column. Without features, the first row's values tell."""
    kinds = {key: type(features.get(key)).__name__ for key in row}
    kinds |= {key: "Image" for key, cell in row.items() if isinstance(cell, Image.Image)}
    kinds |= {key: "Audio" for key, cell in row.items() if isinstance(cell, dict) and "sampling_rate" in cell}
    return {key: kind for key, kind in kinds.items() if kind in ("Image", "Audio")}


class MediaSource(Source):
    """This source decodes one row after another, so that a stream is read only once."""

    def __init__(
        self,
        dataset: Any,
        name: str,
        options: ReadOptions,
        media: dict[str, str],
        columns: list[str],
        stream: Callable[[], Iterator[Row]],
    ) -> None:
        super().__init__(name, len(dataset) if hasattr(dataset, "__len__") else None)
        self._dataset = dataset
        self._stream = stream
        self._options = options
        self._features = dict(dataset.features or {})
        self._media = media
        self._input_column = self._choose_input_column()
        self._is_audio = media[self._input_column] == "Audio"
        self._label_column = self._choose_label_column([key for key in columns if key != self._input_column])
        self._channels = options.channels
        self._rate = options.sampling_rate or getattr(self._features.get(self._input_column), "sampling_rate", None)
        self._has_stated_rate = self._rate is not None
        self._scale_log = PixelScaleLog()
        self._knows_all_labels = options.labels is not None
        self._read_known_labels()

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        skipped: list[int] = []
        pending: list[_Decoded] = []
        largest = 0
        for position, row in self._select_rows(rows):
            try:
                item = self._decode(position, row)
            except (UnreadableImage, UnusableClip):
                if not self._options.skip_unreadable:
                    raise
                skipped.append(position)
                continue
            largest = max(largest, item.values.nbytes)
            is_full = len(pending) >= (size or CHUNK_IMAGES) or (not size and largest * len(pending) >= CHUNK_BYTES)
            if pending and (is_full or (not self._is_audio and item.values.shape != pending[0].values.shape)):
                yield self._make_batch(pending)
                pending = []
                largest = item.values.nbytes
            pending.append(item)
        if pending:
            yield self._make_batch(pending)
        self.assumptions += [new for new in self._scale_log.assumptions(self.name) if new not in self.assumptions]
        self.warnings += [new for new in self._scale_log.warnings(self.name) if new not in self.warnings]
        if skipped:
            code = "unreadable-clips-skipped" if self._is_audio else "unreadable-images-skipped"
            count = format_count(len(skipped), "unreadable row")
            self.warnings.append(ResultWarning(code, f"Skipped {count} of {self.name}: {format_list(skipped, 20)}."))

    def _select_rows(self, rows: range) -> Iterator[tuple[int, Row]]:
        if hasattr(self._dataset, "__len__"):
            yield from ((position, self._dataset[position]) for position in self.clip(rows))
            return
        seen = 0
        for seen, row in enumerate(itertools.islice(self._stream(), rows.stop), 1):
            if seen - 1 in rows:
                yield seen - 1, row
        self.length = seen

    def _find(self, name: str, columns: list[str], option_name: str) -> str:
        matches = [key for key in columns if normalise_column_name(key) == normalise_column_name(name)]
        if not matches:
            choices = format_list(columns, 30)
            raise NncovError(f"{self.name} has no such column '{name}'. Give {option(option_name)} one of: {choices}.")
        return name if name in matches else matches[0]

    def _choose_input_column(self) -> str:
        if self._options.columns:
            if len(self._options.columns) > 1:
                raise UsageError(f"Give {option('columns')} the one column of {self.name} with the inputs.")
            return self._find(self._options.columns[0], list(self._media), "columns")
        labels = (*_MASK_COLUMNS, normalise_column_name(self._options.label or ""))
        inputs = [key for key in self._media if normalise_column_name(key) not in labels]
        if self._options.takes_audio or self._options.channels in (1, 3):
            kind = "Audio" if self._options.takes_audio else "Image"
            inputs = [key for key in inputs if self._media[key] == kind] or inputs
        if len(inputs) != 1:
            raise NncovError(
                f"Cannot tell which column of {self.name} holds the inputs. "
                f"Give {option('columns')} one of: {format_list(self._media)}."
            )
        return inputs[0]

    def _choose_label_column(self, columns: list[str]) -> str | None:
        """Return the user's column, else the first with a title that is usual for the task, else the one ClassLabel."""
        options = self._options
        if options.labels is not None or options.role == "new" or (options.label or "").lower() == "none":
            return None
        if options.label is not None:
            return self._find(options.label, columns, "label")
        titles = {"transcription": TRANSCRIPT_COLUMNS, "segmentation": _MASK_COLUMNS, "detection": _OBJECT_COLUMNS}
        usual = titles.get(options.task, LABEL_COLUMN_NAMES)
        if options.task == "auto" and not self._is_audio:
            masks = [title for title in _MASK_COLUMNS if title in map(normalise_column_name, self._media)]
            usual = (*usual, *masks, *_OBJECT_COLUMNS)
        matches = [key for title in usual for key in columns if normalise_column_name(key) == title]
        if not matches and options.task not in titles:
            matches = [key for key in columns if hasattr(self._features.get(key), "names")]
            matches = matches if len(matches) == 1 else []
        others = [key for key in columns if normalise_column_name(key) not in _NO_LABEL_COLUMNS]
        if matches and (len(set(matches)) > 1 or normalise_column_name(matches[0]) not in usual[:3]):
            self._assume(Assumption("label-column", f"The column '{matches[0]}' holds the labels.", "label"))
        if not matches and others and options.role == "test":
            self.warnings.append(unread_labels_warning(self.name, others))
        return matches[0] if matches else None

    def _read_known_labels(self) -> None:
        """Read the user's own labels, or a whole column of classes, and take over the names of a ClassLabel."""
        if self._options.labels is not None:
            if self.length is None:
                raise UsageError(f"{option('labels')} needs data of a known length. Add a column to {self.name}.")
            self.labels = read_separate_labels(self._options, self.length, self.name)
            return
        if self._label_column is None or self._options.keeps_targets:
            return
        feature = self._features.get(self._label_column)
        if self.length is not None and type(feature).__name__ in ("ClassLabel", "Value"):
            cells = self._dataset.select_columns([self._label_column])[:][self._label_column]
            self.labels = read_labels(cells, self.length, self.name, self._options.is_classifier)
            self._knows_all_labels = True
        if hasattr(feature, "names"):
            self.labels.kind = LabelKind.CODES
            self.labels.names = list(getattr(feature, "names", ()))

    def _decode(self, position: int, row: Row) -> _Decoded:
        cell = row[self._input_column]
        path = cell.get("path") if isinstance(cell, dict) else getattr(cell, "filename", None)
        name = Path(path).name if path else f"row {position}"
        where = Path(f"{self.name}, row {position}")
        label = None if self._label_column is None else self._decode_label(row[self._label_column], where)
        if self._is_audio:
            return _Decoded(position, name, self._decode_clip(cell, where), None, label)
        image = _decode_image(cell, where)
        self._channels = self._channels or (1 if is_greyscale(image) else 3)
        pixels = to_pixels(image, self._channels, self._options.resize, self._options.pixel_range)
        if self._options.pixel_range is None:
            self._scale_log.add(image, pixels)
        return _Decoded(position, name, pixels, image.size, label)

    def _decode_clip(self, cell: Any, where: Path) -> np.ndarray:
        if cell is None:
            raise UnusableClip(where, "has no audio")
        if "array" in cell:
            samples = np.atleast_2d(np.asarray(cell["array"], np.float32))
            if not samples.size or not np.isfinite(samples).all():
                raise UnusableClip(where, "holds no samples, or NaN or infinity")
            channel_axis = int(np.argmin(samples.shape))
            clip = Clip(samples.mean(channel_axis), int(cell["sampling_rate"]), samples.shape[channel_axis])
        else:
            try:
                content = _read_file(cell)
            except OSError as error:
                raise UnusableClip(where, f"cannot be read ({describe_error(error)})") from error
            clip = read_clip(where, self._options.max_seconds, data=content)
        self._rate = self._rate or clip.rate
        if not self._has_stated_rate and clip.rate != self._rate:
            raise NncovError(
                f"{where} has {clip.rate:,} Hz, and the clips before it {self._rate:,} Hz. "
                f"Give the model's rate with {option('sampling_rate')}."
            )
        if self._options.sampling_rate is None:
            message = f"The model takes audio at {self._rate:,} Hz, as {self.name} has it."
            self._assume(Assumption("sampling-rate", message, "sampling_rate"))
        elif clip.rate != self._rate:
            message = f"Clips of {clip.rate:,} Hz were resampled to the model's {self._rate:,} Hz."
            self._assume(Assumption("sampling-rate", message, "model"))
        if clip.channels > 1:
            self._assume(Assumption("audio-channels", CHANNELS_ASSUMPTION, self._options.role))
        return resample(clip.samples, clip.rate, self._rate)

    def _decode_label(self, cell: Any, where: Path) -> Any:
        if cell is not None and self._label_column in self._media:
            return _decode_image(cell, where)
        feature = self._features.get(self._label_column or "")
        has_class_names = self._options.classes or self._options.model_classes
        is_single_class = hasattr(feature, "names") and self._options.task != "transcription"
        is_wanted_as_name = has_class_names or self._options.task == "transcription"
        return name_classes(cell, feature) if is_wanted_as_name and not is_single_class else cell

    def _make_batch(self, items: list[_Decoded]) -> Batch:
        rows = [item.row for item in items]
        values = [item.values for item in items]
        inputs = torch.from_numpy(pad_clips(values) if self._is_audio else np.stack(values))
        batch = Batch(inputs, torch.tensor(rows), names=[item.name for item in items])
        if self._is_audio:
            batch = replace(batch, sampling_rate=self._rate)
        else:
            batch = replace(batch, channels="last", image_sizes=np.array([item.size for item in items], np.int32))
        if self._knows_all_labels:
            return self.labels.attach(batch, rows)
        cells = [item.label for item in items]
        if all(cell is None for cell in cells):
            return batch
        if self._options.keeps_targets or any(isinstance(cell, list | dict | Image.Image) for cell in cells):
            return replace(batch, targets=cells, has_other_targets=True)
        labels: Labels = self.labels.absorb(read_labels(cells, len(cells), self.name, self._options.is_classifier))
        return labels.attach(batch, slice(None))

    def _assume(self, assumption: Assumption) -> None:
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)


def name_classes(cell: Any, feature: Any) -> Any:
    """Replace each value of a ClassLabel with its name, also inside lists and dicts. The value -1 becomes None."""
    item_feature = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    if isinstance(cell, list):
        return [name_classes(item, item_feature) for item in cell]
    if isinstance(cell, dict) and isinstance(item_feature, Mapping):
        return {key: name_classes(value, item_feature.get(key)) for key, value in cell.items()}
    names = getattr(item_feature, "names", None)
    if names is None or not isinstance(cell, int):
        return cell
    return names[cell] if 0 <= cell < len(names) else None


def _decode_image(cell: Any, where: Path) -> Image.Image:
    if isinstance(cell, Image.Image):
        return cell
    try:
        content = b"" if cell is None else _read_file(cell)
    except OSError as error:
        raise UnreadableImage(
            f"Cannot read the image of {where}: {describe_error(error)}. "
            f"Mend it, or pass {option('skip_unreadable', True)}."
        ) from error
    return open_image(where, content)


def _read_file(cell: dict[str, Any]) -> bytes:
    """Return the bytes that a cell holds, or those of its file, which may lie in an archive."""
    if cell.get("bytes") is not None:
        return bytes(cell["bytes"])
    from datasets.utils.file_utils import xopen

    with xopen(cell["path"], "rb") as file:
        return bytes(file.read())
