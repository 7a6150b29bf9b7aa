"""A folder of images: class sub-folders, a table of labels, or no labels."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from nncov.data.ahead import map_ahead
from nncov.data.batch import Batch
from nncov.data.images import EXTENSIONS, UnreadableImage, is_grey, open_image, to_pixels
from nncov.data.labels import labels_from_names
from nncov.data.labelsheet import read_label_sheet
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.stored import MAX_INPUT_BYTES
from nncov.errors import NncovError, format_count, format_list

CHUNK_IMAGES = 64
MAX_DEPTH = 32
SHEETS = ("labels.csv", "labels.tsv", "metadata.csv")
_CLUTTER = ("__macosx", "__pycache__", "$recycle.bin", "#recycle", "system volume information")


class FolderSource(Source):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.root, self._options = path if path.is_dir() else path.parent, options
        self.files = sorted(_images(path), key=lambda name: name.split("/")) if path.is_dir() else [path.name]
        if not self.files:
            raise NncovError(f"{path} holds no images. For arrays, name the .npz, .npy or IDX file itself.")
        super().__init__(str(path), len(self.files))
        self._colours = options.colours
        self._first: tuple[str, tuple[int, ...]] | None = None
        self._labels = None
        sheet = options.labels
        if sheet is None and path.is_dir():
            sheet = next((file for file in sorted(path.iterdir()) if file.name.lower() in SHEETS), None)
        if sheet is not None:
            table = read_label_sheet(sheet, self.files)
            names = [table.get(name, "") for name in self.files]
        else:
            names = [name.partition("/")[0] if "/" in name else "" for name in self.files]
        if any(names):
            labels = labels_from_names(names, str(sheet or path), options.classes, options.model_classes)
            self._labels, self.guessed_classes = labels.values, labels.guessed
            if bare := [name for name, label in zip(self.files, names, strict=True) if not label]:
                self.warnings.append(
                    f"{format_count(len(bare), 'image')} in {path} without a label: {format_list(bare)}."
                )

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        skipped: list[str] = []
        rest = self.clipped(rows)
        # The first picture settles the colours and the size, and so how many may be held at once.
        first = None
        while rest and (first := self._picture(rest[0])) is None:
            skipped.append(self.files[rest[0]])
            rest = rest[1:]
        if first is not None:
            self._first = self._first or (self.files[rest[0]], first.shape)
            handy = min(CHUNK_IMAGES, default_chunk_size(first.nbytes))
            # Whole batches are decoded ahead, so that the next is ready when the model has done with this one.
            with closing(map_ahead(self._picture, rest[1:], size or handy)) as others:
                decoded = itertools.chain([first], others)
                for part in chunks(rest, size or handy):
                    pictures = dict(zip(part, decoded, strict=False))
                    skipped += [self.files[row] for row in part if pictures[row] is None]
                    if readable := {row: pixels for row, pixels in pictures.items() if pixels is not None}:
                        yield self._batch(readable)
        if skipped:
            self.warnings.append(
                f"Skipped {format_count(len(skipped), 'unreadable image')} in {self.name}: {format_list(skipped, 20)}."
            )

    def _batch(self, pictures: dict[int, np.ndarray]) -> Batch:
        at, names = torch.tensor(list(pictures)), [self.files[row] for row in pictures]
        labels = None if self._labels is None else self._labels[at]
        return Batch(torch.from_numpy(np.stack(list(pictures.values()))), at, labels, names, channels="last")

    def _picture(self, row: int) -> np.ndarray | None:
        """None for one that is skipped."""
        name = self.files[row]
        try:
            image = open_image(self.root / name)
        except UnreadableImage:
            if self._options.skip_unreadable:
                return None
            raise
        self._colours = self._colours or (1 if is_grey(image) else 3)
        if self._options.resize is None and image.width * image.height * self._colours > MAX_INPUT_BYTES:
            raise NncovError(
                f"{self.root / name} is {image.height}x{image.width}, over the limit of {MAX_INPUT_BYTES // 2**20} MiB "
                "for one input. Give the model's size with --image-size."
            )
        pixels = to_pixels(image, self._colours, self._options.resize)
        first, shape = self._first or (name, pixels.shape)
        if pixels.shape != shape:
            raise NncovError(
                f"The images in {self.name} differ in size: {first} is {shape[0]}x{shape[1]}, {name} is "
                f"{pixels.shape[0]}x{pixels.shape[1]}. Give the model's size with --image-size."
            )
        return pixels


def _images(root: Path) -> Iterator[str]:
    """Relative paths. Hidden files, and the folders that archivers and file servers leave, do not count."""

    def refuse(error: OSError) -> None:
        raise NncovError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        relative = Path(folder).relative_to(root)
        if len(relative.parts) > MAX_DEPTH:
            raise NncovError(f"{root} is nested more than {MAX_DEPTH} deep. Look for a link to a parent folder.")
        folders[:] = [name for name in folders if not name.startswith((".", "@")) and name.lower() not in _CLUTTER]
        for name in files:
            if not name.startswith(".") and Path(name).suffix.lower() in EXTENSIONS:
                yield (relative / name).as_posix()
