"""Read a folder of images, with labels from its sub-folders, from a table, or none."""

import contextvars
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from nncov.data.batch import Batch
from nncov.data.grid import list_lookup_assumptions
from nncov.data.images import PixelScaleLog, UnreadableImage, is_greyscale, is_image_name, open_image, to_pixels
from nncov.data.label_files import read_image_labels, read_separate_labels
from nncov.data.labels import LabelKind, Labels, labels_from_names
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.stored_array import MAX_INPUT_BYTES
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option

CHUNK_IMAGES = 64
MAX_DEPTH = 32
# A file with one of these names holds the labels of its folder.
LABEL_FILE_NAMES = ("labels.csv", "labels.tsv", "metadata.csv")
_SUBSET_HEADER = b"file,label,source"
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_SYSTEM_FOLDERS = ("__macosx", "__pycache__", "$recycle.bin", "#recycle", "system volume information")

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_THREADS = 8


class ImageFolderSource(Source):
    """This source decodes the images below a folder in the order of their paths, or one image file."""

    def __init__(self, path: Path, options: ReadOptions, files: Iterable[str] | None = None) -> None:
        """`files` are the images of the folder that are to be read. By default, all are."""
        if path.is_dir():
            self.root = path
            files = list_files(path, is_image_name) if files is None else files
            self.files = sorted(files, key=lambda file: file.split("/"))
        else:
            self.root = path.parent
            self.files = [path.name]
        if not self.files:
            raise NncovError(f"{path} holds no images. For arrays, name the .npz, .npy or IDX file itself.")
        super().__init__(str(path), len(self.files))
        self._options = options
        self._channels = options.channels
        self._first_image: tuple[str, tuple[int, ...]] | None = None
        """The file name and shape of the first image that was read. Without `mixed_sizes`, all have that shape."""
        self._scale_log = PixelScaleLog()
        self._sizes = np.zeros((len(self.files), 2), dtype=np.int32)
        self.labels = self._read_labels(path)
        if path.is_dir():
            self._warn_of_broken_links()

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        rows = self.clip(rows)
        skipped_files: list[str] = []
        # The first image is decoded alone. It settles the channels and the size, and so how many fit in memory.
        for position, row in enumerate(rows):
            first_image = self._decode(row)
            if first_image is not None:
                yield from self._read_batches(rows[position:], first_image, size, skipped_files)
                break
            skipped_files.append(self.files[row])
        self.assumptions += [new for new in self._scale_log.assumptions(self.name) if new not in self.assumptions]
        self.warnings += [new for new in self._scale_log.warnings(self.name) if new not in self.warnings]
        if skipped_files:
            count = format_count(len(skipped_files), "unreadable image")
            message = f"Skipped {count} in {self.name}: {format_list(skipped_files, 20)}."
            self.warnings.append(ResultWarning("unreadable-images-skipped", message))

    def _read_batches(
        self, rows: range, first_image: np.ndarray, size: int | None, skipped_files: list[str]
    ) -> Iterator[Batch]:
        """Yield the images at `rows`, whose first is decoded already, and add unreadable ones to `skipped_files`."""
        if self._first_image is None:
            self._first_image = (self.files[rows[0]], first_image.shape)
        size = size or min(CHUNK_IMAGES, default_chunk_size(first_image.nbytes))
        # A whole batch is decoded ahead, so that it is ready when the model has finished the one before.
        with closing(map_ahead(self._decode, rows[1:], size)) as other_images:
            all_images = itertools.chain([first_image], other_images)
            for chunk in chunks(rows, size):
                images = {row: image for row, image in zip(chunk, all_images, strict=False) if image is not None}
                skipped_files += [self.files[row] for row in chunk if row not in images]
                for _, same_size in itertools.groupby(images.items(), lambda item: item[1].shape):
                    yield self._make_batch(dict(same_size))

    def _make_batch(self, images: dict[int, np.ndarray]) -> Batch:
        rows = list(images)
        inputs = torch.from_numpy(np.stack(list(images.values())))
        names = [self.files[row] for row in rows]
        batch = Batch(inputs, torch.tensor(rows), names=names, channels="last", image_sizes=self._sizes[rows])
        return self.labels.attach(batch, rows)

    def _read_labels(self, path: Path) -> Labels:
        """Take the labels from a label file if there is one, and else from the names of the sub-folders."""
        label_file = self._options.labels
        if label_file is not None and (not isinstance(label_file, Path) or label_file.suffix.lower() == ".npy"):
            return read_separate_labels(self._options, len(self.files), self.name)
        if label_file is None and path.is_dir():
            label_file = next((file for file in sorted(path.iterdir()) if file.name.lower() in LABEL_FILE_NAMES), None)
            self.assumptions += list_lookup_assumptions(label_file, self._options.table)
        if label_file is not None:
            names_by_file = read_image_labels(label_file, self.files, self._options.table)
            names = [names_by_file.get(file, "") for file in self.files]
        else:
            names = [file.partition("/")[0] if "/" in file else "" for file in self.files]
        if not any(names):
            self._warn_of_unread_tables(path, label_file)
            return Labels(None)
        unlabelled = [file for file, name in zip(self.files, names, strict=True) if not name]
        if unlabelled:
            message = f"{path} has {format_count(len(unlabelled), 'image')} without a label: {format_list(unlabelled)}."
            self.warnings.append(ResultWarning("unlabelled-images", message))
        labels = labels_from_names(names, str(label_file or path))
        if labels.kind is LabelKind.NUMERALS and label_file is None:
            labels.kind = LabelKind.NUMBERED_FOLDERS
        elif labels.kind is LabelKind.NUMERALS and label_file and _is_subset_table(label_file):
            labels.kind = LabelKind.INDICES
        return labels

    def _warn_of_unread_tables(self, path: Path, label_file: Path | None) -> None:
        """Warn if a folder without labels holds a table that may have them."""
        if label_file is not None or not path.is_dir() or self._options.role != "test":
            return
        tables = sorted(file.name for file in path.iterdir() if file.suffix.lower() in _TABLE_SUFFIXES)
        if tables:
            message = (
                f"{path} is read without labels. If {format_list(tables)} holds them, name it with {option('labels')}."
            )
            self.warnings.append(ResultWarning("labels-not-found", message))

    def _warn_of_broken_links(self) -> None:
        """Warn of links that may have been class folders. A broken link to an image fails when it is decoded."""
        with os.scandir(self.root) as entries:
            links = [entry.name for entry in entries if entry.is_symlink() and not is_image_name(entry.name)]
        broken = sorted(name for name in links if not name.startswith(".") and not (self.root / name).exists())
        if broken:
            message = (
                f"{self.name} has links that lead nowhere, so any images of theirs are missing: {format_list(broken)}. "
                "Mend or remove them."
            )
            self.warnings.append(ResultWarning("broken-links", message))

    def _decode(self, row: int) -> np.ndarray | None:
        """Return an image as (height, width, channels), or None if it is unreadable and may be skipped."""
        file = self.files[row]
        try:
            image = open_image(self.root / file)
        except UnreadableImage:
            if self._options.skip_unreadable:
                return None
            raise
        self._sizes[row] = image.size
        if not self._channels:
            self._channels = 1 if is_greyscale(image) else 3
        if self._options.resize is None and image.width * image.height * self._channels > MAX_INPUT_BYTES:
            raise NncovError(
                f"{self.root / file} is {image.height}x{image.width}, over the limit of {MAX_INPUT_BYTES // 2**20} MiB "
                f"for one input. Give the model's size with {option('image_size')}."
            )
        pixels = to_pixels(image, self._channels, self._options.resize, self._options.pixel_range)
        if self._options.pixel_range is None:
            self._scale_log.add(image, pixels)
        first_file, shape = self._first_image or (file, pixels.shape)
        if pixels.shape != shape and not self._options.mixed_sizes:
            raise NncovError(
                f"The images in {self.name} differ in size: {first_file} is {shape[0]}x{shape[1]}, {file} is "
                f"{pixels.shape[0]}x{pixels.shape[1]}. Give the model's size with {option('image_size')}."
            )
        return pixels


def _is_subset_table(path: Path) -> bool:
    """Tell whether nncov wrote this table of labels beside a subset of images."""
    with path.open("rb") as file:
        return file.read(len(_SUBSET_HEADER)) == _SUBSET_HEADER


def list_files(root: Path, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Yield the relative paths of the wanted files, except in hidden folders and those of archivers and servers."""

    def raise_error(error: OSError) -> None:
        raise NncovError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    for folder, subfolders, files in os.walk(root, onerror=raise_error, followlinks=True):
        relative = Path(folder).relative_to(root)
        if len(relative.parts) > MAX_DEPTH:
            raise NncovError(f"{root} is nested more than {MAX_DEPTH} deep. Look for a link to a parent folder.")
        subfolders[:] = [
            name for name in subfolders if not name.startswith((".", "@")) and name.lower() not in _SYSTEM_FOLDERS
        ]
        for name in files:
            if not name.startswith(".") and is_wanted(name):
                yield (relative / name).as_posix()


def map_ahead(function: Callable[[Item], Output], items: Iterable[Item], ahead: int) -> Generator[Output, None, None]:
    """Work like `map`, with results and errors in the same order, but start up to `ahead` items early."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, ahead, MAX_THREADS), thread_name_prefix="nncov-ahead")
    # Each call runs in a copy of the caller's context, so that its errors name options in the caller's terms.
    futures = (pool.submit(contextvars.copy_context().run, function, item) for item in items)
    try:
        pending = deque(itertools.islice(futures, ahead))
        while pending:
            output = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            yield output
    finally:
        # This must not wait: the garbage collector may close an abandoned reader from one of these very threads.
        pool.shutdown(wait=False, cancel_futures=True)
