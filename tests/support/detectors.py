"""Small detectors, scenes of coloured rectangles for them, and pycocotools' plain evaluation."""

import contextlib
import io
import json

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = ["red", "green", "blue"]


class ColourDetector(nn.Module):
    """Gives the box around the pixels in which one channel passes `level`. It is exactly shift-equivariant."""

    def __init__(self, level=0.5, labels=(0, 1, 2)):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)
        self.conv.weight.data = torch.eye(3).view(3, 3, 1, 1)
        self.conv.bias.data.fill_(-level)
        self.labels = labels

    def forward(self, images):
        results = []
        for masks in self.conv(images) > 0:
            places = {
                label: mask.nonzero().flip(1) for label, mask in zip(self.labels, masks, strict=True) if mask.any()
            }
            boxes = [[*points.amin(0).tolist(), *(points.amax(0) + 1).tolist()] for points in places.values()]
            scores = torch.full((len(boxes),), 0.9)
            results.append(
                {"boxes": torch.tensor(boxes).view(-1, 4), "scores": scores, "labels": torch.tensor([*places])}
            )
        return results


def make_scenes(count, level=255, seed=0):
    """Return (image, objects) pairs of three sizes. Each image has a red, a green and a blue rectangle."""
    rng = np.random.default_rng(seed)
    scenes = []
    for index in range(count):
        width, height = [(60, 40), (60, 40), (48, 64), (72, 36)][index % 4]
        pixels = np.zeros((height, width, 3), np.uint8)
        corners = rng.integers(6, (width - 22, height - 20), (3, 2))
        boxes = np.hstack([corners, corners + rng.integers(8, 14, (3, 2))])
        for channel, (left, top, right, bottom) in enumerate(boxes):
            pixels[top:bottom, left:right, channel] = level
        scenes.append((Image.fromarray(pixels), {"boxes": boxes.astype(float), "labels": np.arange(3)}))
    return scenes


def to_coco(sizes, targets, ids=(0, 1, 2), names=COLOURS):
    """Return the content of a COCO file, in which the class `index` has the id `ids[index]`."""
    annotations = []
    for image_id, target in enumerate(targets):
        for row, (left, top, right, bottom) in enumerate(np.asarray(target["boxes"]).tolist()):
            entry = {"image_id": image_id, "category_id": ids[target["labels"][row]], "id": len(annotations) + 1}
            entry |= {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            entry["iscrowd"] = int(target["iscrowd"][row]) if "iscrowd" in target else 0
            annotations.append(entry | ({"score": float(target["scores"][row])} if "scores" in target else {}))
    images = [{"id": i, "file_name": f"{i:03}.png", "width": w, "height": h} for i, (w, h) in enumerate(sizes)]
    categories = [{"id": key, "name": name} for key, name in zip(ids, names, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories, "info": {}}


def save_scenes(folder, scenes, **options):
    """Write images/, labels/ in YOLO's format and instances.json, and return the content of that file."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index, (image, target) in enumerate(scenes):
        image.save(folder / "images" / f"{index:03}.png")
        shares = target["boxes"] / (image.size * 2)
        rows = np.column_stack([target["labels"], (shares[:, :2] + shares[:, 2:]) / 2, shares[:, 2:] - shares[:, :2]])
        np.savetxt(folder / "labels" / f"{index:03}.txt", rows, "%.8g")
    content = to_coco([image.size for image, _ in scenes], [target for _, target in scenes], **options)
    (folder / "instances.json").write_text(json.dumps(content))
    return content


def plain_map(truth, predicted):
    """Return pycocotools' mAP and mAP50 for the content of a COCO file and a list of results."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = truth
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(predicted), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {"map": evaluator.stats[0], "map50": evaluator.stats[1]}


def save_hub_detector(folder, side=32, boxes=12):
    """Save a tiny YOLOS with random weights, whose processor keeps the aspect ratio, and return both."""
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.YolosConfig(
        **sizes, image_size=[side, side], patch_size=8, num_detection_tokens=boxes, id2label=dict(enumerate(COLOURS))
    )
    config.initializer_range = 0.3
    model = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": side, "longest_edge": 3 * side})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
