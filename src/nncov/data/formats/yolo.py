"""Read YOLO's labels: a text file for each image, with a line of class, centre, width and height for each object."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from nncov.data.annotations import Annotation, AnnotationFile, parse_category
from nncov.data.classes import read_classes
from nncov.data.label_files import FileIndex
from nncov.data.table import TableOptions
from nncov.errors import NncovError, ResultWarning, describe_error, format_count, format_list
from nncov.io.files import read_text
from nncov.io.user_code import import_extra

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_OTHER_TEXT_FILES = ("classes", "readme", "license", "notes")
# In dataset/labels/val, the names are two folders up.
_NAME_FILE_LEVELS = 2


def list_label_files(folder: Path) -> list[str]:
    """List the relative paths of the text files below a folder that may hold labels."""
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() == ".txt")
    return sorted(
        file.as_posix()
        for file in files
        if file.name.lower().partition(".")[0] not in _OTHER_TEXT_FILES
        and not any(part.startswith((".", "__MACOSX")) for part in file.parts)
    )


def find_label_folder(images: Path, image_files: Sequence[str]) -> Path | None:
    """Return the folder with a text file for some of these images: "labels" in place of "images", or their own."""
    parts = images.resolve().parts
    folders = [images / "labels", images]
    if "images" in parts:
        position = len(parts) - 1 - parts[::-1].index("images")
        folders.insert(0, Path(*parts[:position], "labels", *parts[position + 1 :]))
    stems = {PurePosixPath(file).stem for file in image_files}
    for folder in folders:
        if folder.is_dir() and any(PurePosixPath(file).stem in stems for file in list_label_files(folder)):
            return folder
    return None


def read_yolo(folder: Path, image_files: Sequence[str], encoding: str | None) -> AnnotationFile:
    """Return the annotation of each of `image_files`. As in YOLO, an image without a text file has no objects."""
    result = AnnotationFile(str(folder), {}, _read_names(folder, encoding))
    # A data set's own folder has its images below "images".
    images_by_path = {file.removeprefix("images/"): file for file in image_files}
    file_index = FileIndex(list(images_by_path))
    without_image = []
    for label_file in list_label_files(folder):
        matches = file_index.find(label_file[: -len(".txt")])
        if not matches:
            without_image.append(label_file)
            continue
        file = images_by_path[min(matches)]
        if len(matches) > 1 or file in result.by_image:
            raise NncovError(
                f"Cannot tell which image {folder / label_file} belongs to, because names repeat: "
                f"{format_list(sorted(matches), 3)}. Give the folders of one split, or rename the files."
            )
        result.by_image[file] = _read_file(folder / label_file, encoding)
    if not result.by_image:
        raise NncovError(
            f"{folder} has no text file that is named like an image, such as {image_files[0]}. "
            "Check that the folders belong together."
        )
    if without_image:
        message = (
            f"Left out {format_count(len(without_image), 'text file')} of {folder} without an image: "
            f"{format_list(without_image)}."
        )
        result.warnings.append(ResultWarning("annotated-images-missing", message))
    without_labels = [file for file in image_files if file not in result.by_image]
    if without_labels:
        message = (
            f"{folder} has no text file for {format_count(len(without_labels), 'image')}, in which every box is "
            f"therefore false: {format_list(without_labels)}. An empty file confirms that an image has no objects."
        )
        result.warnings.append(ResultWarning("images-taken-as-empty", message))
        result.by_image |= dict.fromkeys(without_labels, Annotation(np.zeros((0, 4)), "cxcywhn", []))
    return result


def _read_file(path: Path, encoding: str | None) -> Annotation:
    boxes = []
    categories = []
    # An empty file is YOLO's way to say that an image has no objects.
    text = "" if path.is_file() and not path.stat().st_size else read_text(path, encoding)
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        # Between spaces, a comma can only be a decimal comma.
        cells = line.replace(",", ".").split() if len(line.split()) > 1 and ", " not in line else line.split(",")
        try:
            values = [float(cell) for cell in cells[1:]]
        except ValueError:
            values = []
        if len(values) >= 6 and len(values) % 2 == 0:  # This is the outline of an object.
            points = np.reshape(values, (-1, 2))
            values = [*(points.min(0) + points.max(0)) / 2, *(points.max(0) - points.min(0))]
        if len(values) != 4:
            hint = " A sixth value is a score, so these may be predictions." if len(values) == 5 else ""
            raise NncovError(
                f"{path}, line {number}: cannot read '{line.strip()[:60]}'. Write the class, the centre's x and y, "
                f"the width and the height, with spaces between them.{hint}"
            )
        boxes.append(values)
        categories.append(parse_category(cells[0].strip(), f"{path}, line {number},"))
    return Annotation(np.reshape(boxes, (-1, 4)).astype(np.float64), "cxcywhn", categories)


def _read_names(folder: Path, encoding: str | None) -> dict[int, str]:
    """Return the class names from the nearest list of them or data.yaml, if there is one."""
    folder = folder.resolve()
    for parent in (folder, *folder.parents[:_NAME_FILE_LEVELS]):
        for name in _NAME_FILES:
            if (parent / name).is_file():
                return dict(read_classes(parent / name, TableOptions(encoding=encoding)).names)
        for path in (parent / "data.yaml", parent / "dataset.yaml", parent / "data.yml"):
            names = _read_yaml_names(path, encoding) if path.is_file() else {}
            if names:
                return names
    return {}


def _read_yaml_names(path: Path, encoding: str | None) -> dict[int, str]:
    yaml = import_extra("yaml", "vision")
    try:
        # This loader builds only texts, lists and dicts, so a class called "no" stays a name.
        content = yaml.load(read_text(path, encoding), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise NncovError(f"{path} is not valid YAML: {describe_error(error)}. Fix it.") from error
    names = content.get("names") if isinstance(content, dict) else None
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
    return {int(index): name for index, name in pairs if str(index).isdecimal() and isinstance(name, str)}
