"""The detection task: metrics against pycocotools, TIDE's error kinds by hand, and the models that it takes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import nncov
from nncov.data.boxes import make_objects
from nncov.data.mutators.geometry import Motion
from nncov.errors import NncovError
from nncov.tasks.box_matching import MatchKind, match_boxes
from nncov.tasks.detection import Detection
from tests.support.detectors import (
    COLOURS,
    ColourDetector,
    make_scenes,
    plain_map,
    save_hub_detector,
    save_scenes,
    to_coco,
)


def output(*rows, size=(200, 200)):
    """Make an output of rows of x1, y1, x2, y2, class and score."""
    table = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
    return {"boxes": table[:, :4], "labels": table[:, 4].long(), "scores": table[:, 5], "image_size": size}


def objects(*rows):
    """Make a label of rows of x1, y1, x2, y2, class and whether it is a crowd."""
    table = np.array(rows, float).reshape(-1, 6)
    return make_objects(table[:, :4], table[:, 4], table[:, 5])


def measure(model, data, **options):
    return nncov.measure(model, data, criteria="nc", **options)


@given(st.integers(0, 2**32))
def test_map_equals_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    labels, outputs = [], []
    for count in [3, *rng.integers(0, 6, 3)]:
        corners = rng.integers(0, 40, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(10, 50, (count, 2))])
        is_crowd = (rng.random(count) < 0.2) & (np.arange(count) > 0)
        labels.append(objects(*np.column_stack([boxes, rng.integers(0, 2, count), is_crowd])))
        # Some images have more boxes than COCO counts, and scores tie.
        guesses = np.repeat([*boxes, [5, 5, 30, 30]], rng.choice([1, 3, 90], p=[0.5, 0.45, 0.05]), axis=0)
        guesses += rng.integers(-4, 5, guesses.shape)
        columns = [guesses, rng.integers(0, 3, len(guesses)), rng.random(len(guesses)).round(1)]
        outputs.append(output(*np.column_stack(columns).tolist()))
    sizes = [(200, 200)] * len(labels)
    expected = plain_map(to_coco(sizes, labels), to_coco(sizes, outputs)["annotations"])
    task = Detection()
    assert task.summarise(task.judge_batch(outputs, labels)) == pytest.approx(expected, abs=1e-12)


def test_errors_are_sorted_as_tide_sorts_them():
    label = objects(
        (0, 0, 20, 20, 0, 0), (30, 0, 70, 40, 0, 0), (0, 100, 100, 200, 1, 0), (150, 0, 160, 10, 1, 0),
        (120, 120, 200, 200, 0, 1),
    )  # fmt: skip
    boxes = [
        ((0, 0, 20, 20, 0, 0.99), MatchKind.FOUND),
        ((1, 0, 20, 20, 0, 0.98), MatchKind.DUPLICATE),
        ((30, 0, 70, 40, 1, 0.97), MatchKind.WRONG_CLASS),
        ((0, 100, 30, 200, 1, 0.96), MatchKind.POOR_BOX),
        ((0, 100, 30, 200, 0, 0.95), MatchKind.BOTH),
        ((100, 50, 110, 60, 0, 0.94), MatchKind.BACKGROUND),
        ((130, 130, 140, 140, 0, 0.93), MatchKind.IGNORED),
    ]
    predicted = output(*(row for row, _ in boxes))
    matching = match_boxes({key: np.asarray(value) for key, value in predicted.items()}, label)
    assert matching.boxes.tolist() == [verdict for _, verdict in boxes]

    task = Detection()
    task.class_names = {0: "cat", 1: "dog"}
    outcomes = task.judge_batch([output(*(row for row, _ in boxes), (150, 0, 160, 10, 1, 0.4))], [label])
    assert outcomes.error[0] == pytest.approx(8 / 10)  # One object is found, three are lost, and five boxes are false.
    by_size, by_class = task.tabulate(outcomes)
    assert by_size.columns[1:] == (
        "Objects", "Found", "Wrong class", "Poor box", "Both", "Duplicate", "Background", "Missed"
    )  # fmt: skip
    assert [row[1:] for row in by_size.rows] == [
        [2, 1, 0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 0, 0, 0], [1, 0, 0, 1, 1, 0, 0, 0], [4, 1, 1, 1, 1, 1, 1, 1]
    ]  # fmt: skip
    assert {row[0]: row[3:] for row in by_class.rows} == {
        "cat": [2, 1, 0, 0, 1, 1, 1, 0], "dog": [2, 0, 1, 1, 0, 0, 0, 1]
    }  # fmt: skip


def test_empty_images_and_boxes_that_are_not_finite():
    task = Detection()
    outputs = [output(), output((0, 0, 9, 9, 0, 0.9)), output((0, 0, np.nan, 9, 0, 0.9))]
    outcomes = task.judge_batch(outputs, [objects()] * 3)
    assert outcomes.failed.tolist() == [False, True, True]
    assert task.summarise(outcomes) == {"map": None, "map50": None}


def test_only_clear_changes_are_failures():
    task = Detection()
    task.class_names = {0: "cat", 1: "dog"}
    cat, tiny, doubtful = (20, 20, 80, 80), (100, 100, 104, 104), (120, 20, 180, 80)
    label = objects((*cat, 0, 0), (*tiny, 0, 0), (*doubtful, 1, 0))
    seed = output((*cat, 0, 0.99), (*tiny, 0, 0.99), (*doubtful, 1, 0.55))
    target = task.fuzz_target(label, seed)

    def failures(*rows, target=target):
        return list(task.compare(target, output(*rows)).failures.values())

    assert not task.compare(target, seed).failures
    assert failures((30, 30, 85, 85, 0, 0.45), (*doubtful, 0, 0.99)) == []
    assert failures((*cat, 0, 0.1)) == ["missed the cat"]
    assert failures((*cat, 1, 0.8)) == ["labelled the cat as dog"]
    assert failures((*cat, 0, 0.9), (20, 130, 80, 190, 1, 0.99)) == ["found dog on the background"]
    assert failures((*cat, 0, 0.9), (20, 130, 30, 140, 1, 0.99)) == []
    half_out_of_view = task.move_label(target, Motion((1, 0, 50, 0, 1, 0), (200, 200)))
    assert failures((155, 100, 200, 160, 1, 0.99), target=half_out_of_view) == []
    assert task.fuzz_target(label, output((*doubtful, 1, 0.55))) is None
    labelled_twice = objects((*cat, 0, 0), (*cat, 1, 0), (*doubtful, 1, 0))
    found = output((*cat, 0, 0.99), (*cat, 1, 0.99), (*doubtful, 1, 0.99))
    assert task.fuzz_target(labelled_twice, found)["boxes"].tolist() == [list(doubtful)]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([], 1), ([1, 1], 1), ([0.1], 0.9), ([1, 0.6, 0.4], 3.2 / 4), ([0.5], 1.5 / 2)],
)
def test_confidence_is_the_expected_f1_score(scores, expected):
    boxes = output(*((20, 20, 80, 80, 0, score) for score in scores))
    assert Detection().judge(boxes, None).scores["confidence"] == pytest.approx(expected)


def test_a_hub_detector_equals_plain_transformers(tmp_path):
    model, processor = save_hub_detector(tmp_path / "model")
    scenes = []
    results = []
    for image, _ in make_scenes(5):
        with torch.no_grad():
            raw = model(**processor(image, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(raw, threshold=0, target_sizes=[image.size[::-1]])
        results.append(result)
        scenes.append((image, {"boxes": result["boxes"][:3].double().numpy() + 0.7, "labels": result["labels"][:3]}))
    truth = save_scenes(tmp_path, scenes)
    expected = plain_map(truth, to_coco([image.size for image, _ in scenes], results)["annotations"])
    assert 0.05 < expected["map"] < 0.95
    loaded = nncov.load_model(f"hf:{tmp_path / 'model'}")
    runs = [measure(loaded, tmp_path / "instances.json", batch_size=size, box_format="xywh") for size in (1, 4)]
    assert runs[0].task == "detection" and runs[0]["nc"].value == runs[1]["nc"].value
    assert runs[0].metrics == runs[1].metrics == pytest.approx(expected)
    # A training loader has run the processor, which writes boxes as shares of the image.
    batches = [
        dict(
            processor(
                image,
                annotations={"image_id": index, "annotations": truth["annotations"][3 * index :][:3]},
                return_tensors="pt",
            )
        )
        for index, (image, _) in enumerate(scenes)
    ]
    assert measure(loaded, batches).metrics["map50"] > 0.5 * expected["map50"]
    with pytest.raises(NncovError, match="hf:NAME"):
        measure(model, torch.rand(2, 3, 32, 32), task="detection")


@pytest.mark.parametrize("form", ["samples", "pair", "labels", "loader", "stacked", "coco", "names", "tv_tensors"])
def test_labels_from_python(form):
    scenes = make_scenes(2 if form == "stacked" else 4)
    images = [torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255 for image, _ in scenes]
    targets = [target for _, target in scenes]
    options = {"classes": COLOURS} if form == "names" else {}
    if form == "coco":
        entries = to_coco([(0, 0)] * 4, targets)["annotations"]
        targets = [entries[3 * index : 3 * index + 3] for index in range(4)]
    elif form == "names":
        targets = [target | {"labels": ["Red", "green", "blue"]} for target in targets]
    elif form == "tv_tensors":
        from torchvision import ops, tv_tensors

        for image, target in zip(images, targets, strict=True):
            centred = ops.box_convert(torch.tensor(target["boxes"]), "xyxy", "cxcywh")
            target["boxes"] = tv_tensors.BoundingBoxes(centred, format="CXCYWH", canvas_size=image.shape[1:])
    data = list(zip(images, targets, strict=True))
    if form == "pair":
        data = (images, targets)
    elif form == "labels":
        data, options = images, {"labels": targets}
    elif form == "loader":
        data = DataLoader(data, 3, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    elif form == "stacked":
        data = DataLoader(data, 2)
    run = measure(ColourDetector(), data, **options)
    assert (run.task, run.inputs, run.warnings) == ("detection", len(scenes), ())
    assert run.metrics == pytest.approx({"map": 1, "map50": 1})


def test_a_resized_image_keeps_all_its_objects():
    run = measure(ColourDetector(), make_scenes(4), image_size=(128, 96), task="detection")
    assert run.metrics["map50"] == pytest.approx(1) and run.metrics["map"] > 0.8


def test_classes_in_another_order_are_pointed_out():
    run = measure(ColourDetector(labels=(1, 2, 3)), make_scenes(8))
    assert run.metrics["map"] < 0.1 and [warning.code for warning in run.warnings] == ["category-ids-doubtful"]


def test_commands(cli, tmp_path):
    save_scenes(tmp_path, make_scenes(8, level=140))
    (tmp_path / "models.py").write_text(
        "from tests.support.detectors import ColourDetector as good\nswapped = good(labels=(1, 0, 2))"
    )
    flags = ["--test", "instances.json", "-c", "nc"]
    for shard in (0, 1):
        assert cli("measure", "--model", "models.py:good", *flags, "--shard", f"{shard}/2", "--out", shard)[0] == 0
    assert cli("combine", 0, 1, "--out", "good.nncov", "--fail-under", "map=0.99")[0] == 0
    gate = ["--fail-under", "map50=0.9", "--out", "bad.nncov", "--html", "bad.html"]
    assert cli("measure", "--model", "models.py:swapped", *flags, *gate)[0] == 3
    assert nncov.Run.load("bad.nncov").metrics["map50"] == pytest.approx(1 / 3, abs=0.1)
    assert "wrong class: red, green" in (tmp_path / "bad.html").read_text()
    assert cli("diff", "good.nncov", "bad.nncov", "--max-drop", "map=0.1")[0] == 3
    assert cli("diff", "bad.nncov", "good.nncov", "--max-drop", "map=0.1")[0] == 0


def test_fuzzing_moves_boxes_and_finds_lost_objects(tmp_path):
    scenes = make_scenes(4, level=135)
    shifted = nncov.fuzz(ColourDetector(), scenes, mutators="shift:most=0.3", budget=60, guide="none")
    assert (shifted.seeds, shifted.seeds_broken) == (4, 0)
    darker = nncov.fuzz(ColourDetector(), scenes, mutators="brightness", budget=60, guide="none", out=tmp_path / "out")
    assert darker.seeds_broken == 4
    replayed = nncov.replay(tmp_path / "out", model=ColourDetector())
    assert replayed.still_failing == replayed.findings > 0
    assert nncov.replay(tmp_path / "out", model=ColourDetector(level=0.2)).still_failing == 0


def test_a_torchvision_detector_equals_its_plain_output(tmp_path):
    from safetensors.torch import save_file
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3).eval()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    loaded = nncov.load_model("torchvision:ssdlite320_mobilenet_v3_large", weights=tmp_path / "weights.safetensors")
    images = [torch.rand(3, 40, 60), torch.rand(3, 50, 30)]
    with torch.no_grad():
        results = [model([image])[0] for image in images]
    targets = [{key: result[key][:40:8] for key in ("boxes", "labels")} for result in results]
    sizes = [(60, 40), (30, 50)]
    expected = plain_map(to_coco(sizes, targets), to_coco(sizes, results)["annotations"])
    run = measure(loaded, images, labels=targets, box_format="xyxy")
    assert expected["map"] > 0 and run.metrics == pytest.approx(expected)
