"""Segmentation: equality with torchmetrics, the gate, shifts, the time that measuring adds, and memory."""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import nncov
from benchmarks import material, pasted_digits
from benchmarks.figures import Figure
from benchmarks.memory import peak_megabytes
from benchmarks.task_timing import Stopwatch, overhead_figure, run_in_process

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COCO_CLASSES = 91


def reference(count: int = 1000) -> Iterator[Figure | str]:
    """Compare the metrics with torchmetrics, and the model with a copy that has two classes swapped."""
    from torchmetrics.functional.classification import multiclass_accuracy, multiclass_jaccard_index

    network = pasted_digits.segmenter()
    images, masks = pasted_digits.scenes("test", count)
    run = nncov.measure(network, (images, masks))
    with torch.inference_mode():
        predicted = torch.cat([network(x.movedim(3, 1) / 255).argmax(1) for x in torch.from_numpy(images).split(50)])
    arguments = predicted, torch.from_numpy(masks).long(), len(pasted_digits.CLASSES)
    expected = [
        multiclass_jaccard_index(*arguments),
        multiclass_accuracy(*arguments, average="micro"),
        *multiclass_jaccard_index(*arguments, average=None),
    ]
    ours = {**run.metrics, **{f"IoU of class {row[0]}": row[1] for row in run.metric_tables[0].rows}}
    for (name, value), plain in zip(ours.items(), map(float, expected), strict=True):
        detail = f"{value:.6f} against {plain:.6f}"
        yield Figure(f"Segmenter, {name} against torchmetrics", value / plain, detail, 1.00001, 0.99999)

    swapped = copy.deepcopy(network)
    for values in (swapped.head.weight.data, swapped.head.bias.data):
        values[[2, 3]] = values[[3, 2]]
    changed = nncov.measure(swapped, (images, masks))
    failed = not nncov.diff(run, changed, max_drop="miou=1%").passed
    detail = f"mIoU {run.metrics['miou']:.3f} becomes {changed.metrics['miou']:.3f}"
    yield Figure("Segmenter, diffs that fail after two classes are swapped", failed, detail, at_least=1)


def shifts(budget: int = 3000) -> Iterator[Figure | str]:
    """Shift images for a network without strides, and for the trained one, whose strides make it not equivariant."""
    data = pasted_digits.scenes("test", 100)
    for name, network in (("without strides", pasted_digits.ink_finder()), ("with strides", pasted_digits.segmenter())):
        masks = data[1] if name == "with strides" else np.minimum(data[1], 1)
        campaign = nncov.fuzz(network, (data[0], masks), mutators="shift:most=0.25", budget=budget)
        detail = f"{campaign.seeds_broken} of {campaign.seeds} seeds broken by {campaign.evaluations:,} shifts"
        if name == "with strides":
            yield f"Segmenter {name}: {detail}"
        else:
            yield Figure(
                f"Segmenter {name}, seeds kept", 1 - campaign.seeds_broken / campaign.seeds, detail, at_least=1
            )


def overhead(photos: int = 24, scenes: int = 5000) -> Iterator[Figure]:
    """Each side runs in a process of its own, and counts its confusion matrix within its time."""
    pasted_digits.segmenter()
    with tempfile.TemporaryDirectory() as scratch:
        _save_segformer_and_photos(Path(scratch), photos)
        np.savez(Path(scratch) / "scenes.npz", **dict(zip("xy", pasted_digits.scenes("test", scenes), strict=True)))
        for case, name, count in (("photos", "SegFormer-B0", photos), ("scenes", "The small segmenter", scenes)):
            plain, ours = (run_in_process(__name__, side, case, scratch) for side in ("plain", "nncov"))
            yield overhead_figure(name, f"{count:,} {case} on {DEVICE}", plain, ours)
            detail = f"{ours['miou']:.6f} against {plain['miou']:.6f}"
            yield Figure(f"{name}, mIoU against the plain one", ours["miou"] / plain["miou"], detail, 1.001, 0.999)


def memory(count: int = 1000) -> Iterator[Figure]:
    pasted_digits.segmenter()
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for images in (count, 10 * count):
            np.savez(folder / "suite.npz", **dict(zip("xy", pasted_digits.scenes("test", images), strict=True)))
            files = ["--test", folder / "suite.npz", "--out", folder / "run.nncov"]
            peaks.append(peak_megabytes("measure", "--model", "benchmarks.pasted_digits:segmenter", *files))
    detail = f"{peaks[1]:.0f} MB for {10 * count:,} masks against {peaks[0]:.0f} MB for {count:,}"
    yield Figure("Segmentation, peak memory at ten times the masks", peaks[1] / peaks[0], detail, at_most=1.10)


def _save_segformer_and_photos(folder: Path, count: int) -> None:
    """Save SegFormer-B0 with random weights, which take as long as trained ones, and COCO photos with their masks."""
    import transformers
    from pycocotools.coco import COCO

    torch.manual_seed(0)
    network = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=COCO_CLASSES))
    network.save_pretrained(folder / "model")
    transformers.SegformerImageProcessor().save_pretrained(folder / "model")
    coco = COCO(material.data_path("coco-sample/instances.json"))
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for entry in list(coco.imgs.values())[:count]:
        mask = np.zeros((entry["height"], entry["width"]), np.uint8)
        for annotation in coco.imgToAnns[entry["id"]]:
            mask[coco.annToMask(annotation) > 0] = 255 if annotation["iscrowd"] else annotation["category_id"]
        photo = material.data_path("coco-sample/images") / entry["file_name"]
        (folder / "images" / photo.name).write_bytes(photo.read_bytes())
        Image.fromarray(mask).save(folder / "masks" / f"{photo.stem}.png")


def _measure(case: str, folder: Path) -> dict[str, float]:
    model = nncov.load_model(f"hf:{folder / 'model'}" if case == "photos" else pasted_digits.segmenter())
    measure = nncov.measure
    watch = Stopwatch()
    run = measure(model, folder if case == "photos" else folder / "scenes.npz", device=DEVICE)
    return {**watch.read(), **run.metrics}


def _plain(case: str, folder: Path) -> dict[str, float]:
    """Run in channels-last memory, and take classes with `max`, both of which are faster."""
    if case == "photos":
        import transformers

        network = transformers.AutoModelForSemanticSegmentation.from_pretrained(folder / "model")
        results = _segment_photos(network, transformers.AutoImageProcessor.from_pretrained(folder / "model"), folder)
    else:
        network = pasted_digits.segmenter()
        results = _segment_scenes(network, folder)
    network.eval().to(DEVICE, memory_format=torch.channels_last)
    watch = Stopwatch()
    cells = np.zeros(256 * COCO_CLASSES)
    with torch.inference_mode():
        for masks, predicted in results:
            cells += np.bincount((masks.astype(int) * COCO_CLASSES + predicted.cpu().numpy()).ravel(), None, len(cells))
    matrix = cells.reshape(256, COCO_CLASSES)[:COCO_CLASSES]
    union = matrix.sum(0) + matrix.sum(1) - matrix.diagonal()
    miou = np.mean(matrix.diagonal()[union > 0] / union[union > 0])
    return {**watch.read(), "miou": float(miou)}


def _segment_photos(network: nn.Module, processor, folder: Path) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    for file in sorted((folder / "images").iterdir()):
        mask = np.asarray(Image.open(folder / "masks" / f"{file.stem}.png"))
        pixels = processor(Image.open(file).convert("RGB"), return_tensors="pt")["pixel_values"]
        logits = network(pixels.to(DEVICE, memory_format=torch.channels_last)).logits
        yield mask, nn.functional.interpolate(logits, mask.shape, mode="bilinear")[0].max(0).indices


def _segment_scenes(network: nn.Module, folder: Path) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    with np.load(folder / "scenes.npz") as arrays:
        images, masks = torch.from_numpy(arrays["x"]), arrays["y"]
    for start in range(0, len(images), 32):
        x = images[start : start + 32].to(DEVICE).movedim(3, 1) / 255
        yield masks[start : start + 32], network(x).max(1).indices


if __name__ == "__main__":
    job = _plain if sys.argv[1] == "plain" else _measure
    print(json.dumps(job(sys.argv[2], Path(sys.argv[3]))))
