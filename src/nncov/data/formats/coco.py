"""Read the boxes in a JSON file of COCO's format, and find the images that it names."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.data.annotations import AnnotationFile, parse_category, read_annotation
from nncov.data.boxes import ImageSize
from nncov.data.label_files import FileIndex
from nncov.errors import NncovError, ResultWarning, describe_error, format_count, format_list, option
from nncov.io.files import first_bytes, read_text

_OBJECT_KEYS = ("bbox", "category_id", "iscrowd", "area")
_SAMPLE_IMAGES = 100


def load_coco(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """Return the content of a COCO file, or None if the file is anything else."""
    if path.suffix.lower() != ".json" or not path.is_file() or b"{" not in first_bytes(path, 256):
        return None
    text = read_text(path, encoding)
    try:
        # Outlines are most of a file, and are dropped as they are parsed.
        content = json.loads(text, object_hook=_drop_outline)
    except (ValueError, RecursionError) as error:
        if '"bbox"' in text and '"image_id"' in text and '"images"' in text:
            raise NncovError(f"{path} is not valid JSON: {describe_error(error)}. Export it again.") from error
        return None
    is_coco = (
        isinstance(content, dict) and "images" in content and ("annotations" in content or "categories" in content)
    )
    return content if is_coco else None


def find_image_folder(path: Path, content: dict[str, Any]) -> Path:
    """Return the folder near a COCO file that holds the images that it names."""
    files = [str(image["file_name"]) for image in _list_entries(path, content, "images", "id", "file_name")]
    sample = [file.replace("\\", "/") for file in files[:: max(1, len(files) // _SAMPLE_IMAGES)]]
    split = path.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017.
    bases = [path.parent, path.parent.resolve().parent]
    folders = [base / name for base in bases for name in (f"images/{split}", split, "images", "data", "")]
    for names in (sample, [file.rpartition("/")[2] for file in sample]):
        for folder in folders:
            if any(not name.startswith("/") and _exists(folder / name) for name in names):
                return folder
    raise NncovError(
        f"Cannot find the images of {path} near it, such as {format_list(files, 1) or 'any'}. Give their folder as "
        f"the data, and this file as {option('labels')}."
    )


def read_coco(path: Path, content: dict[str, Any], image_files: Sequence[str]) -> AnnotationFile:
    """Return the annotations of those of `image_files` that a COCO file lists, and warn of all others in it."""
    images: dict[str, dict[str, Any]] = {}
    for image in _list_entries(path, content, "images", "id", "file_name"):
        if images.setdefault(str(image["id"]), image) != image:
            raise NncovError(f"{path} has two images with the id {image['id']}. Give each its own.")
    objects: dict[str, list[dict[str, Any]]] = {image_id: [] for image_id in images}
    for entry in _list_entries(path, content, "annotations", "image_id", "bbox", "category_id"):
        objects.setdefault(str(entry["image_id"]), []).append({key: entry.get(key) for key in _OBJECT_KEYS})
    categories = _list_entries(path, content, "categories", "id", "name")
    ids = [parse_category(category["id"], str(path)) for category in categories]
    names = {key: str(category["name"]) for key, category in zip(ids, categories, strict=True) if isinstance(key, int)}

    result = AnnotationFile(str(path), {}, names)
    file_index = FileIndex(image_files)
    missing: dict[str, int] = {}
    for image_id, image in images.items():
        name = str(image["file_name"])
        matches = file_index.find(name)
        if not matches:
            missing[name] = len(objects[image_id])
            continue
        file = min(matches)
        if len(matches) > 1 or file in result.by_image:
            problem = f"could be {format_list(sorted(matches), 2)}" if len(matches) > 1 else "is listed twice"
            raise NncovError(f"{path}: the image {name} {problem}. Correct its file_name.")
        annotation = read_annotation(objects[image_id], f"{name} in {path}")
        result.by_image[file] = replace(annotation, image_size=_stated_size(image))
    if not result.by_image:
        raise NncovError(
            f"{path} names no image of the folder. It has {format_list(missing, 2) or 'none'}, and the folder has "
            f"{format_list(image_files, 2)}. Check that they belong together."
        )
    missing |= {f"id {key}": len(entries) for key, entries in objects.items() if key not in images}
    if missing:
        message = (
            f"Left out {format_count(len(missing), 'image')} with {format_count(sum(missing.values()), 'object')} "
            f"that {path} has and the folder lacks: {format_list(missing)}."
        )
        result.warnings.append(ResultWarning("annotated-images-missing", message))
    return result


def _drop_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def _list_entries(path: Path, content: dict[str, Any], section: str, *keys: str) -> list[dict[str, Any]]:
    """Return the entries of one section, each of which must have `keys`."""
    entries = content.get(section) or []
    if not isinstance(entries, list):
        raise NncovError(f"'{section}' in {path} is not a list. Export the file again in COCO's format.")
    for number, entry in enumerate(entries, 1):
        lacking = [key for key in keys if not isinstance(entry, dict) or entry.get(key) is None]
        if lacking:
            raise NncovError(f"{path}: entry {number:,} of '{section}' has no '{lacking[0]}'. Correct or remove it.")
    return entries


def _stated_size(image: dict[str, Any]) -> ImageSize | None:
    try:
        size = (int(image["width"]), int(image["height"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None
