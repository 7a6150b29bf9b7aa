"""Read a folder of images with the boxes of their objects, from a COCO file or from YOLO's text files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.annotations import Annotation, AnnotationFile, AnnotationReader, ImageLabel, has_boxes, read_annotation
from nncov.data.batch import Batch
from nncov.data.boxes import ImageSize, Objects
from nncov.data.formats import coco, yolo
from nncov.data.formats.image_folder import ImageFolderSource, list_files
from nncov.data.images import UnreadableImage, is_image_name, open_image
from nncov.data.labels import Labels
from nncov.data.source import ReadOptions
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option

# Boxes that are shares of an image are checked at this size, so that no image has to be opened beforehand.
_NOMINAL_SIZE = (10_000, 10_000)
_ASPECT_TOLERANCE = 0.01


def open_annotated_images(path: Path, options: ReadOptions) -> "AnnotatedImageSource | None":
    """Open a COCO file, or a folder of images that has boxes or is for a detector. Return None for other data."""
    encoding = options.table.encoding
    labels = options.labels
    content = coco.load_coco(path, encoding)
    if content is not None:
        if labels is not None:
            raise NncovError(f"{path} holds its own labels. Leave out {option('labels')}, or give a folder of images.")
        folder = coco.find_image_folder(path, content)
        annotations = coco.read_coco(path, content, _list_images(folder))
        source = AnnotatedImageSource(folder, list(annotations.by_image), annotations, options)
        source.name = str(path)
        return source
    if path.is_dir() and isinstance(labels, list | tuple) and any(map(has_boxes, labels)):
        return _open_with_listed_objects(path, labels, options)
    if not path.is_dir() or not (isinstance(labels, Path) or (labels is None and options.task == "detection")):
        return None
    content = None if labels is None else coco.load_coco(labels, encoding)
    if labels is not None and content is None and not (labels.is_dir() and yolo.list_label_files(labels)):
        if options.task != "detection":
            return None
        raise NncovError(
            f"Cannot read boxes from {labels}. Give {option('labels')} a JSON file in COCO's format, or a folder of "
            "YOLO's text files."
        )
    files = _list_images(path)
    if not files:
        return None
    if labels is None:
        annotations_or_none = _find_annotations(path, files, encoding) if options.role == "test" else None
        return AnnotatedImageSource(path, files, annotations_or_none, options)
    annotations = yolo.read_yolo(labels, files, encoding) if content is None else coco.read_coco(labels, content, files)
    return AnnotatedImageSource(path, files, annotations, options)


class AnnotatedImageSource(ImageFolderSource):
    """This source gives images of any size, each with its objects. All boxes are checked before any image is read."""

    def __init__(
        self, folder: Path, files: list[str], annotations: AnnotationFile | None, options: ReadOptions
    ) -> None:
        super().__init__(folder, replace(options, mixed_sizes=True), files)
        self._objects: dict[str, tuple[Objects, ImageSize]] = {}
        """Each labelled image's objects, and the size of the image that their boxes are for."""
        self._class_names: dict[int, str] = {}
        if annotations is not None:
            self.warnings += annotations.warnings
            if options.role == "test":
                self._convert(annotations)

    def _read_labels(self, path: Path) -> Labels:
        return Labels(None)  # The names of sub-folders are no labels here.

    def _convert(self, annotations: AnnotationFile) -> None:
        options = self._options
        classes = options.classes or options.model_classes
        reader = AnnotationReader(annotations.origin, classes, options.box_format, annotations.names)
        categories = (category for annotation in annotations.by_image.values() for category in annotation.categories)
        reader.match_categories(dict.fromkeys(categories))
        for file, annotation in annotations.by_image.items():
            size = self._annotated_size(file, annotation)
            self._objects[file] = (reader.to_objects(annotation, size, file), size)
        reader.boxes.check()
        self._class_names = {} if classes else annotations.names
        self.labels = Labels(None, origin=annotations.origin, has_other_targets=True)
        self.warnings += reader.warnings()
        self.assumptions += reader.assumptions
        unlabelled = [file for file in self.files if file not in self._objects]
        if unlabelled:
            count = format_count(len(unlabelled), "image")
            message = f"{self.name} has {count} that {annotations.origin} does not list: {format_list(unlabelled)}."
            self.warnings.append(ResultWarning("unlabelled-images", message))

    def _annotated_size(self, file: str, annotation: Annotation) -> ImageSize:
        if annotation.image_size is not None:
            return annotation.image_size
        if (self._options.box_format or annotation.box_format).endswith("n"):
            return _NOMINAL_SIZE
        try:
            return open_image(self.root / file).size
        except UnreadableImage:
            return _NOMINAL_SIZE  # The image is reported or skipped when its turn comes.

    def _make_batch(self, images: dict[int, np.ndarray]) -> Batch:
        batch = super()._make_batch(images)
        if not self._objects:
            return batch
        return replace(batch, targets=[self._label_of(row) for row in images])

    def _label_of(self, row: int) -> ImageLabel | None:
        """Return an image's objects in the pixels of its file."""
        file = self.files[row]
        if file not in self._objects:
            return None
        objects, annotated_size = self._objects[file]
        scale = self._sizes[row] / annotated_size
        if annotated_size != _NOMINAL_SIZE and (scale != 1).any():
            self._check_resized(file, annotated_size, scale)
        scaled = {"boxes": objects["boxes"] * np.tile(scale, 2), "area": objects["area"] * scale.prod()}
        return ImageLabel(objects | scaled, self._class_names)

    def _check_resized(self, file: str, annotated_size: ImageSize, scale: np.ndarray) -> None:
        """Warn of an image that was scaled after it was annotated, and refuse one whose shape has changed."""
        width, height = np.round(annotated_size * scale).astype(int)
        sizes = f"{file} is {width}x{height}, and {self.labels.origin} says {annotated_size[0]}x{annotated_size[1]}"
        if abs(scale[0] / scale[1] - 1) > _ASPECT_TOLERANCE:
            cause = "It may have been cropped or stretched since it was annotated"
            if (height, width) == annotated_size:
                cause = "Images are turned upright as their EXIF data says, and the boxes may be for the unturned one"
            raise NncovError(f"{sizes}. {cause}. Correct the image or its entry.")
        if all(warning.code != "boxes-rescaled" for warning in self.warnings):
            message = f"{sizes}. The boxes of this and any other such image are scaled with it."
            self.warnings.append(ResultWarning("boxes-rescaled", message))


def _open_with_listed_objects(folder: Path, targets: Sequence[Any], options: ReadOptions) -> AnnotatedImageSource:
    """Open a folder with a dict of objects for each of its images, in the order of their paths."""
    files = _list_images(folder)
    if len(targets) != len(files):
        raise NncovError(f"There are {len(targets):,} labels for the {len(files):,} images of {folder}. Give one each.")
    pairs = zip(files, targets, strict=True)
    by_image = {file: read_annotation(target, f"The label of {file}") for file, target in pairs if target is not None}
    return AnnotatedImageSource(folder, files, AnnotationFile("the labels", by_image), options)


def _find_annotations(folder: Path, files: list[str], encoding: str | None) -> AnnotationFile | None:
    """Read the COCO file in a folder, or else the text files that YOLO would look for."""
    paths = sorted(file for parent in (folder, folder / "annotations") for file in parent.glob("*.json"))
    contents = {path: content for path in paths if (content := coco.load_coco(path, encoding)) is not None}
    if len(contents) > 1:
        raise NncovError(f"{folder} has several COCO files: {format_list(contents)}. Give one of them as the data.")
    for path, content in contents.items():
        return coco.read_coco(path, content, files)
    label_folder = yolo.find_label_folder(folder, files)
    return None if label_folder is None else yolo.read_yolo(label_folder, files, encoding)


def _list_images(folder: Path) -> list[str]:
    return sorted(list_files(folder, is_image_name), key=lambda file: file.split("/"))
