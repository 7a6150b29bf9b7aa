"""COCO files and YOLO folders as people have them, and images of mixed sizes."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nncov.data.boxes import BOX_FORMATS, to_corners
from nncov.data.classes import Classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.errors import NncovError
from tests.support.detectors import COLOURS, make_scenes, save_scenes

SCENES = make_scenes(4)


@pytest.fixture
def coco(tmp_path, monkeypatch):
    """The content of instances.json, in the working folder beside images/ and labels/."""
    monkeypatch.chdir(tmp_path)
    return save_scenes(tmp_path, SCENES, ids=(3, 7, 9))


def read(data="instances.json", labels=None, content=None, classes=COLOURS, **options):
    """Return each image's objects, and the warnings by their codes."""
    if content is not None:
        with open("instances.json", "w") as file:  # noqa: PTH123
            json.dump(content, file)
    model_classes = classes and Classes.from_names(classes, "the model")
    suite = open_suite(data, ReadOptions(task="detection", model_classes=model_classes, **options), labels)
    targets = [target and target.objects for batch in suite.batches(None) for target in batch.targets]
    return targets, {warning.code: warning for warning in suite.sources[0].warnings}


def assert_scenes(targets, scale=1):
    for target, (_, expected) in zip(targets, SCENES, strict=True):
        np.testing.assert_allclose(target["boxes"], expected["boxes"] * scale, atol=1e-4)
        assert target["labels"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "labels"),
    [("instances.json", None), (".", None), ("images", "instances.json"), ("images", "labels"), ("images", None)],
)
def test_every_way_to_name_the_data(coco, data, labels):
    targets, warnings = read(data, labels)
    assert_scenes(targets)
    assert not warnings


@given(st.sampled_from(list(BOX_FORMATS)), st.lists(st.floats(1, 50), min_size=4, max_size=4))
def test_formats_agree_with_torchvision(box_format, values):
    import torch
    from torchvision.ops import box_convert

    boxes = np.array([values])
    expected = box_convert(torch.tensor(boxes), box_format.removesuffix("n"), "xyxy").numpy()
    given_boxes = boxes / [200, 100, 200, 100] if box_format.endswith("n") else boxes
    np.testing.assert_allclose(to_corners(given_boxes, box_format, (200, 100)), expected, atol=1e-9)


def test_missing_and_unlisted_images(coco, tmp_path):
    (tmp_path / "images/001.png").rename(tmp_path / "images/extra.png")
    coco["annotations"].append(coco["annotations"][0] | {"image_id": 77})
    targets, warnings = read("images", "instances.json", coco)
    assert [target is None for target in targets] == [False, False, False, True]
    assert "2 images with 4 objects" in warnings["annotated-images-missing"]
    assert "001.png, id 77" in warnings["annotated-images-missing"] and "extra.png" in warnings["unlabelled-images"]
    targets, warnings = read("images", "labels")
    assert len(targets[3]["boxes"]) == 0
    assert "001.txt" in warnings["annotated-images-missing"] and "extra.png" in warnings["images-taken-as-empty"]


@pytest.mark.parametrize("box_format", ["xyxy", "xywhn"])
def test_another_format_is_named_and_can_be_chosen(coco, box_format):
    for entry in coco["annotations"]:
        x, y, width, height = entry["bbox"]
        size = SCENES[entry["image_id"]][0].size * 2
        entry["bbox"] = [x, y, x + width, y + height] if box_format == "xyxy" else list(np.divide(entry["bbox"], size))
    with pytest.raises(NncovError, match=f"do not fit their images.*box_format='{box_format}'"):
        read(content=coco)
    assert_scenes(read(box_format=box_format)[0])


def test_a_stray_box_is_named(coco):
    coco["annotations"][4]["bbox"] = [50, 30, 40, 40]
    assert "001.png" in read(content=coco)[1]["boxes-outside-image"]
    for box, message in [
        ([9, 9, -3, 4], "negative size"),
        ([1, 2, 3], "rows of one length"),
        ([1, 2, 3, None], "finite"),
    ]:
        coco["annotations"][4]["bbox"] = box
        with pytest.raises(NncovError, match=message):
            read(content=coco)


def test_categories_are_matched_by_name(coco):
    assert read(classes=["N/A", "Blue", "green", "red"])[0][0]["labels"].tolist() == [3, 2, 1]
    assert read(classes=None)[0][0]["labels"].tolist() == [3, 7, 9]
    targets, warnings = read(classes=["red", "lime", "blue"])
    assert_scenes(targets)
    assert "'green' as 'lime'" in warnings["categories-matched-by-order"]
    with pytest.raises(NncovError, match=r"not classes of the model: 'green' \(id 7\)"):
        read(classes=["blue", "lime", "red"])
    with pytest.raises(NncovError, match="not classes of the model: id 0"):
        read("images", "labels", classes=["N/A", *COLOURS])


@pytest.mark.parametrize(
    ("name", "text"), [("data.yaml", "names: [red, green, no]"), ("classes.txt", "red\ngreen\nno")]
)
def test_yolo_names(coco, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read("images", classes=["no", "red", "green"])[0][0]["labels"].tolist() == [1, 2, 0]


def test_yolo_lines_as_people_save_them(coco, tmp_path):
    path = tmp_path / "labels/000.txt"
    lines = ["0 0.5 0.5 0.5 0.25", "", "0.0\t0,5\t0,5\t0,5\t0,25 ", "0,0.5,0.5,0.5,0.25", "0 .25 .375 .75 .5 .5 .625"]
    path.write_text("\r\n".join(lines), "utf-8-sig")
    np.testing.assert_allclose(read("images")[0][0]["boxes"], [[15, 15, 45, 25]] * 4)
    for empty in ("", "\n"):
        path.write_text(empty)
        assert read("images")[0][0]["boxes"].shape == (0, 4)
    path.write_text("0 0.5 0.5 0.5 0.25 0.9")
    with pytest.raises(NncovError, match=r"000\.txt, line 1.*predictions"):
        read("images")


def test_images_that_changed_after_annotation(coco, tmp_path):
    for path in (tmp_path / "images").iterdir():
        image = Image.open(path)
        image.resize((2 * image.width, 2 * image.height)).save(path)
    targets, warnings = read()
    assert_scenes(targets, scale=2)
    assert "boxes-rescaled" in warnings
    Image.new("RGB", (40, 60)).save(tmp_path / "images/000.png")
    with pytest.raises(NncovError, match=r"000\.png is 40x60.*EXIF"):
        read()


def test_only_neighbours_of_one_size_share_a_batch(coco):
    batches = open_suite("images", ReadOptions(mixed_sizes=True)).batches(None)
    assert [tuple(batch.inputs.shape[:3]) for batch in batches] == [(2, 40, 60), (1, 64, 48), (1, 36, 72)]
