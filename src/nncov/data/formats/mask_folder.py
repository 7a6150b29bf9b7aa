"""Read a folder of images whose labels are the files in a folder of masks."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from nncov.data.formats.image_folder import ImageFolderSource, list_files
from nncov.data.images import is_image_name
from nncov.data.labels import Labels
from nncov.data.source import ReadOptions
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import Assumption

_WORD_BREAK = re.compile(r"[\W_]+")
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "segmentationclass", "annotations", "labels")


class MaskFolderSource(ImageFolderSource):
    """This source gives each image the path of its mask as a target. The task decodes it when it is needed."""

    def __init__(self, images: Path, masks: Path | None, options: ReadOptions) -> None:
        self._masks = masks
        super().__init__(images, replace(options, mixed_sizes=True))

    def _read_labels(self, path: Path) -> Labels:
        folder = self._masks
        if folder is None:
            return Labels(None)  # The names of sub-folders are no labels for a segmenter.
        if folder.resolve() == self.root.resolve():
            raise NncovError(f"{folder} holds both the images and the masks. Move the masks to a folder of their own.")
        if self.root.resolve() in folder.resolve().parents:
            prefix = f"{folder.resolve().relative_to(self.root.resolve()).as_posix()}/"
            self.files = [file for file in self.files if not file.startswith(prefix)]
            self.length = self.estimate = len(self.files)
        masks = sorted(list_files(folder, is_mask_name))
        if not masks or not self.files:
            problem = f"{path} holds no images" if masks else f"{folder} holds no masks, as image or .npy files"
            raise NncovError(f"{problem}. Check {option('test')} and {option('labels')}.")
        if self._options.labels is None:
            self.assumptions.append(Assumption("labels", f"{folder} holds the masks of the images.", "labels"))
        paired, warnings = pair_masks(self.files, masks, folder)
        self.warnings += warnings
        targets = [None if mask is None else folder / mask for mask in paired]
        return Labels(None, origin=str(folder), has_other_targets=True, targets=targets)


def open_mask_folder(path: Path, options: ReadOptions) -> MaskFolderSource | None:
    """Open images with masks, or return None if the data is something else.

    The masks are in the folder that the user named, or else in a folder such as masks/ beside images/ within `path`.
    """
    is_stated = options.task == "segmentation"
    if options.task not in ("auto", "other", "segmentation") or not (path.is_dir() or is_image_name(path.name)):
        return None
    if options.labels is not None:
        is_folder = isinstance(options.labels, Path) and options.labels.is_dir()
        has_masks = is_folder and (is_stated or _holds_masks(options.labels))
        return MaskFolderSource(path, options.labels, options) if has_masks else None
    folders = {entry.name.lower(): entry for entry in path.iterdir() if entry.is_dir()} if path.is_dir() else {}
    images = next((folders[name] for name in _IMAGE_FOLDERS if name in folders), None)
    masks = next((folders[name] for name in _MASK_FOLDERS if name in folders and _holds_masks(folders[name])), None)
    if images and masks:
        return MaskFolderSource(images, masks, options)
    return MaskFolderSource(path, None, options) if is_stated else None


def _holds_masks(folder: Path) -> bool:
    """Tell masks from YOLO's text files, which may lie among their images."""
    texts = list(list_files(folder, lambda name: name.lower().endswith(".txt")))
    masks = list(list_files(folder, is_mask_name))
    return bool(masks) and {file.rpartition(".")[0] for file in texts}.isdisjoint(m.rpartition(".")[0] for m in masks)


def is_mask_name(name: str) -> bool:
    """Tell whether a file name has the suffix of an image or of a NumPy array."""
    return is_image_name(name) or name.lower().endswith(".npy")


def pair_masks(
    images: Sequence[str], masks: Sequence[str], folder: Path
) -> tuple[list[str | None], list[ResultWarning]]:
    """Return the mask of each image, or None, and warnings of files without a partner. Paths are relative.

    Files are paired by name, in any letter case and with any suffix. Words such as "mask", which all the names on
    one side have and none on the other, do not count. Sub-folders count only where names alone would be ambiguous.
    """
    image_keys, mask_keys = _make_keys(images, masks, with_folders=False)
    if len(set(image_keys)) < len(images) or len(set(mask_keys)) < len(masks):
        image_keys, mask_keys = _make_keys(images, masks, with_folders=True)
    candidates: dict[tuple[str, ...], list[str]] = {}
    for key, mask in zip(mask_keys, masks, strict=True):
        candidates.setdefault(key, []).append(mask)
    paired: list[str | None] = []
    for key, image in zip(image_keys, images, strict=True):
        found = candidates.get(key, []) if key else []
        if len(found) > 1:
            raise NncovError(f"{folder} has several masks for {image}: {format_list(found)}. Keep one.")
        paired.append(found[0] if found else None)
    if not any(paired):
        raise NncovError(
            f"No mask in {folder} is named like an image: the masks are {format_list(masks, 3)}, and the images "
            f"{format_list(images, 3)}. Keep one mask for each image, under the name of the image."
        )
    warnings = []
    unlabelled = [image for image, mask in zip(images, paired, strict=True) if mask is None]
    if unlabelled:
        message = f"{folder} has no mask for {format_count(len(unlabelled), 'image')}: {format_list(unlabelled)}."
        warnings.append(ResultWarning("unlabelled-images", f"{message} Such images are left out of the metrics."))
    unused = sorted(set(masks).difference(paired))
    if unused:
        message = f"{folder} has {format_count(len(unused), 'mask')} without an image: {format_list(unused)}."
        warnings.append(ResultWarning("masks-unused", message))
    return paired, warnings


def _make_keys(
    images: Sequence[str], masks: Sequence[str], with_folders: bool
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    image_words = [_split_words(file, with_folders) for file in images]
    mask_words = [_split_words(file, with_folders) for file in masks]
    return _drop_markers(image_words, mask_words), _drop_markers(mask_words, image_words)


def _split_words(file: str, with_folders: bool) -> list[str]:
    path = PurePosixPath(unicodedata.normalize("NFC", file).casefold()).with_suffix("")
    # The mask of cat.jpg may be called cat.jpg.png.
    path = path.with_suffix("") if is_image_name(path.name) else path
    return _WORD_BREAK.split(str(path) if with_folders else path.name)


def _drop_markers(names: list[list[str]], others: list[list[str]]) -> list[tuple[str, ...]]:
    """Remove the words that all of `names` have and none of `others`. A number always tells files apart."""
    shared = set(names[0]).intersection(*names).difference(*others)
    markers = {word for word in shared if not word.isdigit()}
    return [tuple(word for word in words if word not in markers) for words in names]
