"""Aligns stored masks with the images that a segmenter sees, and with its classes."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from nncov.config.specs import split_column_names
from nncov.data.batch import Batch
from nncov.data.crop_window import Window, find_crop_window
from nncov.data.images import UnreadableImage
from nncov.data.masks import WHITE, as_mask, open_mask, read_palette
from nncov.errors import NncovError, format_list, option
from nncov.results import Assumption
from nncov.tasks.base import Task
from nncov.tasks.score_maps import Size

IGNORED = -1
"""Marks the pixels that do not count, once a mask has been matched with the model's classes."""
MAX_CLASSES = 2**15 - 1


class StoredMask(TypedDict):
    """This is a mask with the values that it was stored with."""

    values: np.ndarray
    origin: str


class MaskReader:
    """Reads the masks of one task. It reports its guesses to that task."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._colours = split_column_names(task.options.mask_colours)
        self._ignore_index = task.options.ignore_index
        self._windows: dict[Size, Window] = {}
        self._white_mask: str | None = None
        """The first mask of a two-class model in which 255 was taken as class 1."""
        self._has_seen_ones = False
        self._palette_indices: dict[tuple[int, ...], int] = {}
        """The index under which each colour of a palette was first used."""
        self.reduces_labels = bool(task.options.reduce_labels)
        processor = getattr(task.runner.model.resize or task.runner.model.processor, "processor", None)
        if task.options.reduce_labels is None and getattr(processor, "do_reduce_labels", False):
            self.reduces_labels = True
            message = "As in the model's processor, 0 in a mask is ignored and 1 is the model's first class."
            task.assume(Assumption("labels", message, "reduce_labels"))

    def read(self, batch: Batch, image_size: Size) -> list[StoredMask | None]:
        """Return the part of each input's mask that the model sees. `image_size` is that of the batch's images."""
        if batch.targets is None:
            return [None] * len(batch)
        masks: list[StoredMask | None] = []
        for row, (index, target) in enumerate(zip(batch.indices.tolist(), batch.targets, strict=True)):
            if target is None:
                masks.append(None)
                continue
            origin = str(target) if isinstance(target, Path) else f"The mask of input {index}"
            try:
                values = self._decode(target, origin)
            except UnreadableImage:
                if not self._task.options.skip_unreadable:
                    raise
                self._task.warn(
                    "unlabelled-images", f"{origin} cannot be read, so its image is left out of the metrics."
                )
                masks.append(None)
                continue
            size = image_size
            is_resized = self._task.runner.model.image_size not in (None, image_size)
            if batch.image_sizes is not None:
                size = (int(batch.image_sizes[row][1]), int(batch.image_sizes[row][0]))
                is_resized = True
            self._check_size(values, size, origin)
            masks.append({"values": self._crop(values, size) if is_resized else values, "origin": origin})
        return masks

    def to_indices(self, mask: StoredMask, classes: int | None) -> np.ndarray:
        """Return a mask as the model's class indices, with `IGNORED` for the pixels that do not count."""
        values = mask["values"]
        if self._ignore_index is None and not self.reduces_labels and self._is_black_and_white(mask, classes):
            return np.asarray(values == WHITE, np.int16)
        limit = classes or MAX_CLASSES
        if (
            not self.reduces_labels
            and self._ignore_index is None
            and 0 <= values.min() <= values.max() < min(limit, WHITE)
        ):
            return values.astype(np.int16)
        indices = values.astype(np.int64)
        is_ignored = self._find_ignored(indices, classes)
        if self.reduces_labels:
            is_ignored |= indices == 0
            indices -= 1
        unknown = values[~is_ignored & ((indices < 0) | (indices >= limit))]
        if unknown.size:
            raise NncovError(
                f"{mask['origin']} holds {format_list(np.unique(unknown))}, and the model's classes run from 0 to "
                f"{limit - 1}. Name a value that marks unlabelled pixels with {option('ignore_index')}, use "
                f"{option('reduce_labels', True)} if the classes count from 1, or list the colour of each class with "
                f"{option('mask_colours')}."
            )
        indices[is_ignored] = IGNORED
        return indices.astype(np.int16)

    def _decode(self, target: Any, origin: str) -> np.ndarray:
        label = open_mask(target) if isinstance(target, Path) else target
        values = as_mask(label, origin, self._colours)
        palette = [] if self._colours else read_palette(label)
        if palette:
            self._check_palette(palette, values)
        return values

    def _check_palette(self, palette: list[tuple[int, ...]], values: np.ndarray) -> None:
        """Warn if masks number their colours differently, as they do once a program has shrunk the files."""
        self._task.assume(Assumption("labels", "The indices of the masks' palettes are the classes.", "mask_colours"))
        for index in np.flatnonzero(np.bincount(values.ravel())[: len(palette)]).tolist():
            first = self._palette_indices.setdefault(palette[index], index)
            # One palette may give a colour to several classes.
            if first >= len(palette) or palette[first] != palette[index]:
                message = (
                    "The masks' palettes give one colour different indices, so the indices may not be the classes. "
                    f"If the colours are, list them in the model's order with {option('mask_colours')}."
                )
                self._task.warn("mask-palettes-differ", message)

    def _check_size(self, mask: np.ndarray, image_size: Size, origin: str) -> None:
        """Accept a mask that is its image scaled by one factor, to within the rounding of each side."""
        if mask.shape == image_size:
            return
        (height, width), (image_height, image_width) = mask.shape, image_size
        if abs(height * image_width - width * image_height) > max(height, width, image_height, image_width):
            raise NncovError(
                f"{origin} is {height}x{width}, and its image is {image_height}x{image_width}, which is another shape. "
                "Check that they belong together, and that neither was turned or cropped."
            )
        message = "Some masks differ in size from their images. Each is taken to cover its whole image."
        self._task.warn("mask-size-differs", message)

    def _crop(self, mask: np.ndarray, image_size: Size) -> np.ndarray:
        """Cut off what the model's resizing cuts off the image."""
        runner = self._task.runner
        if runner.model.resize is None:
            return mask
        if image_size not in self._windows:
            mode = "L" if runner.preprocessor.channels == 1 else "RGB"
            self._windows[image_size] = find_crop_window(runner.model.resize, *image_size, mode)
        rows, columns = (
            slice(round(span.start * length / image_length), round(span.stop * length / image_length))
            for span, length, image_length in zip(self._windows[image_size], mask.shape, image_size, strict=True)
        )
        cropped = mask[rows, columns]
        if cropped.shape != mask.shape:
            message = "Resizing crops the images, so their masks are cropped alike, and the rest is not scored."
            self._task.warn("masks-cropped", message)
        return cropped

    def _is_black_and_white(self, mask: StoredMask, classes: int | None) -> bool:
        """Tell whether 255 is the second of two classes. It marks unlabelled pixels in data that also has ones."""
        if classes != 2 or self._has_seen_ones:
            return False
        values = mask["values"]
        self._has_seen_ones = bool((values == 1).any())
        if self._has_seen_ones and self._white_mask is not None:
            raise NncovError(
                f"{self._white_mask} holds only 0 and 255, and a later mask holds 1. If 255 marks unlabelled pixels, "
                f"pass {option('ignore_index', WHITE)}. Otherwise save all masks in one way."
            )
        if values.max() != WHITE or not ((values == 0) | (values == WHITE)).all():
            return False
        self._white_mask = self._white_mask or mask["origin"]
        self._task.assume(Assumption("labels", "The masks are black and white, so 255 is class 1.", "ignore_index"))
        return True

    def _find_ignored(self, values: np.ndarray, classes: int | None) -> np.ndarray:
        if self._ignore_index is not None:
            return np.asarray(values == self._ignore_index)
        is_ignored = np.zeros(values.shape, bool)
        for marker in (WHITE, -1, -100):
            is_marker = values == marker
            if not 0 <= marker < (classes or 0) and is_marker.any():
                is_ignored |= is_marker
                self._task.assume(Assumption("labels", f"Pixels marked {marker} are ignored.", "ignore_index"))
        return is_ignored
