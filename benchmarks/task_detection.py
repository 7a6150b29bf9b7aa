"""Detection: equality with plain transformers and pycocotools, the time that measuring adds, and memory."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

import nncov
from benchmarks import material
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process
from tests.support.detectors import make_scenes, plain_map, save_hub_detector, save_scenes

DETR = "facebook/detr-resnet-50"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMED_IMAGES = 12
# Plain transformers and pycocotools 2.0.11 give these on all 50 photos, one at a time.
REFERENCE = {"map": 0.4659, "map50": 0.6609}


def reference() -> Iterator[Figure | str]:
    run = nncov.measure(f"hf:{DETR}", material.data_path("coco-sample/instances.json"))
    for name, expected in REFERENCE.items():
        detail = f"{run.metrics[name]:.4f} against {expected}"
        yield Figure(f"DETR, {name}", run.metrics[name] / expected, detail, at_least=0.9998, at_most=1.0002)


def overhead(count: int = TIMED_IMAGES, name: str = DETR) -> Iterator[Figure]:
    """Each side runs in a process of its own. Both decode and resize within their time, and neither loads in it."""
    plain, ours = (run_in_process(__name__, side, count, name) for side in ("plain", "nncov"))
    yield overhead_figure("DETR", f"{count} photos on {DEVICE}", plain, ours)
    for metric in REFERENCE:
        ratio = (1 + ours[metric]) / (1 + plain[metric])
        detail = f"{ours[metric]:.6f} against {plain[metric]:.6f}"
        yield Figure(f"DETR, 1 + {metric} against the plain one", ratio, detail, at_least=0.9999, at_most=1.0001)


def memory(count: int = 200) -> Iterator[Figure]:
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_hub_detector(folder / "model", boxes=100)
        for images in (count, 10 * count):
            save_scenes(folder / str(images), make_scenes(images))
            files = ["--test", folder / str(images) / "instances.json", "--out", folder / f"{images}.nncov"]
            peaks.append(peak_megabytes("measure", "--model", f"hf:{folder / 'model'}", *files))
    detail = f"{peaks[1]:.0f} MB for {1000 * count:,} boxes against {peaks[0]:.0f} MB for {100 * count:,}"
    yield Figure("Detection, peak memory at ten times the images", peaks[1] / peaks[0], detail, at_most=1.10)


def _measure(count: int, name: str) -> dict[str, float]:
    model = nncov.load_model(f"hf:{name}")
    measure = nncov.measure
    watch = Stopwatch()
    run = measure(model, material.data_path("coco-sample/instances.json"), limit=count)
    return {**watch.read(), **run.metrics}


def _plain(count: int, name: str) -> dict[str, float]:
    """Run one photo at a time, since padding changes the boxes, in channels-last memory, which is faster."""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForObjectDetection.from_pretrained(name).eval().to(DEVICE, memory_format=torch.channels_last)
    watch = Stopwatch()
    folder = material.data_path("coco-sample")
    truth = json.loads((folder / "instances.json").read_text())
    truth["images"] = sorted(truth["images"], key=lambda image: image["file_name"])[:count]
    results = []
    for entry in truth["images"]:
        image = Image.open(folder / "images" / entry["file_name"]).convert("RGB")
        inputs = processor(image, return_tensors="pt").to(DEVICE)
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        with torch.inference_mode():
            (found,) = processor.post_process_object_detection(model(**inputs), 0, [image.size[::-1]])
        for (left, top, right, bottom), score, label in zip(
            *(found[key].tolist() for key in ("boxes", "scores", "labels")), strict=True
        ):
            box = [left, top, right - left, bottom - top]
            results.append({"image_id": entry["id"], "category_id": label, "bbox": box, "score": score})
    times = watch.read()
    return {**times, **plain_map(truth, results)}


if __name__ == "__main__":
    job = _plain if sys.argv[1] == "plain" else _measure
    print(json.dumps(job(int(sys.argv[2]), sys.argv[3])))
