"""Leaks and suspect labels, planted over three seeds, beside cleanlab.

docs/how-to/test-set-health.md has the figures.
"""

import csv
import io
import time
import tracemalloc
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from benchmarks import material
from benchmarks.figures import Figure
from nncov.data.batch import Batch, content_hashes
from nncov.data.properties import InputProperties
from nncov.data.property_extraction import compute_properties
from nncov.data.records import Records
from nncov.diagnosis.confidence import find_suspect_labels
from nncov.diagnosis.copies import NO_COPY, find_copies

SEEDS = (0, 1, 2)
LEAKS_PER_CHANGE = 100
WRONG_LABEL_SHARE = 0.03


def save_as_jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def resize_and_back(image, side):
    small = Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(small.resize(image.shape[:2], Image.Resampling.BILINEAR))


def shift(image, down, right):
    """Move an image, and fill the border that it leaves with black."""
    moved = np.roll(image, (down, right), axis=(0, 1))
    moved[:down] = 0
    moved[:, :right] = 0
    return moved


IMAGE_CHANGES = {
    "exact": lambda image: image,
    "JPEG 90": lambda image: save_as_jpeg(image, 90),
    "JPEG 75": lambda image: save_as_jpeg(image, 75),
    "JPEG 50": lambda image: save_as_jpeg(image, 50),
    "rolled": lambda image: np.roll(image, -1, axis=0),
    "shifted": lambda image: shift(image, 0, 1),
    "shifted diagonally": lambda image: shift(image, 1, 1),
    "shifted, JPEG 75": lambda image: save_as_jpeg(shift(image, 1, 0), 75),
    "resized to 48": lambda image: resize_and_back(image, 48),
    "resized to 24": lambda image: resize_and_back(image, 24),
    "resized to 16": lambda image: resize_and_back(image, 16),
}
TEXT_CHANGES = {
    "exact": lambda text: text,
    "upper case": str.upper,
    "spacing": lambda text: text.replace(" ,", ",").replace(" ", "  "),
    "punctuation": lambda text: text.replace(",", "").rstrip(" .") + "!",
}


def summarise_inputs(inputs):
    """Return the properties and the hashes of images or of texts."""
    indices = torch.arange(len(inputs))
    if isinstance(inputs[0], str):
        batch = Batch.of_records(Records.of_texts(inputs), indices)
        return compute_properties(batch, None, None), content_hashes(batch)
    pixels = torch.from_numpy(np.array(inputs))
    images = pixels[:, None] if pixels.ndim == 3 else pixels.movedim(-1, 1)
    batch = Batch(pixels, indices)
    return compute_properties(batch, images, None), content_hashes(batch)


def read_sentences(name):
    lines = material.data_path(f"sst2/{name}.tsv").read_text(encoding="utf-8").splitlines()
    return [line.split("\t")[0] for line in lines[1:]]


def leaks() -> Iterator[Figure]:
    yield from _find_planted_leaks("CIFAR-10", material.cifar("train-0")[0], material.cifar("test")[0], IMAGE_CHANGES)
    yield from _find_planted_leaks("MNIST", material.mnist("train")[0], material.mnist("t10k")[0], IMAGE_CHANGES)
    yield from _find_planted_leaks("SST-2", read_sentences("train"), read_sentences("dev"), TEXT_CHANGES)


def _find_planted_leaks(name, train, test, changes) -> Iterator[Figure]:
    """Add changed training inputs to the test set. One counts as found only if its own original is named."""
    train_summary = summarise_inputs(train)
    test_properties, test_hashes = summarise_inputs(test)
    recalls = []
    unplanted = []
    for seed in SEEDS:
        originals = np.random.default_rng(seed).choice(len(train), (len(changes), LEAKS_PER_CHANGE), replace=False)
        planted = [change(train[row]) for change, rows in zip(changes.values(), originals, strict=True) for row in rows]
        properties, hashes = summarise_inputs(planted)
        properties = InputProperties.join([test_properties, properties])
        copies = find_copies(properties, np.concatenate([test_hashes, hashes]), *train_summary)
        recalls.append((copies[len(test) :].reshape(originals.shape) == originals).mean(axis=1))
        unplanted.append(int((copies[: len(test)] != NO_COPY).sum()))
    by_change = ", ".join(f"{change} {recall:.1%}" for change, recall in zip(changes, np.mean(recalls, 0), strict=True))
    detail = f"{np.mean(recalls):.1%} ({by_change}); also matched {unplanted} of {len(test):,} real test inputs"
    yield Figure(f"{name}, planted leaks found", float(np.mean(recalls)), detail, at_least=0.95)


def leak_cost() -> Iterator[Figure]:
    """Time the search. The large sets are the small ones, turned, mirrored and rolled."""

    def enlarge(images):
        views = [np.rot90(view, turns, axes=(1, 2)) for view in (images, images[:, ::-1]) for turns in range(4)]
        views += [np.roll(images, 16, axis=axis) for axis in (1, 2)]
        parts = [summarise_inputs(view) for view in views]
        return InputProperties.join([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def measure_seconds(sides):
        start = time.process_time()
        find_copies(*sides)
        return time.process_time() - start

    test = material.cifar("test")[0]
    train = material.cifar("train-0")[0]
    start = time.process_time()
    small = (*summarise_inputs(test), *summarise_inputs(train))
    microseconds = (time.process_time() - start) / (len(test) + len(train)) * 1e6
    seconds = measure_seconds(small)
    detail = f"{seconds:.2f} s; the properties and hash of an image take {microseconds:.0f} microseconds"
    yield Figure("10,000 against 10,000, over 1 s", seconds, detail, at_most=1)
    large = (*enlarge(test), *enlarge(train))
    large_seconds = measure_seconds(large)
    tracemalloc.start()
    find_copies(*large)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    detail = f"{large_seconds:.1f} s and {megabytes:.0f} MB"
    yield Figure("100,000 against 100,000, over 10,000", large_seconds / seconds, detail, at_most=15)


def suspect_labels() -> Iterator[Figure]:
    images, labels = material.cifar("test")
    pixels = (torch.from_numpy(images) / 255 - torch.tensor(material.MEAN)) / torch.tensor(material.STD)
    yield from _find_wrong_labels("cifar10", _predict(material.resnet20(), pixels.movedim(-1, 1)), labels)
    images, labels = material.mnist("t10k")
    yield from _find_wrong_labels("mnist", _predict(material.lenet5(), torch.from_numpy(images)[:, None] / 255), labels)


def _predict(model, inputs):
    module = model.module.eval()
    with torch.inference_mode():
        return torch.cat([module(batch) for batch in inputs.split(50)]).double().softmax(1).numpy()


def _find_wrong_labels(name, probabilities, true_labels) -> Iterator[Figure]:
    scores = []
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        rows = generator.choice(len(true_labels), round(WRONG_LABEL_SHARE * len(true_labels)), replace=False)
        labels = true_labels.copy()
        labels[rows] = (labels[rows] + generator.integers(1, 10, len(rows))) % 10
        scores.append(_score_lists(probabilities, labels, rows))
    yield _compare(f"{name}, {len(rows)} planted wrong labels", np.mean(scores, axis=0))
    with material.data_path(f"{name}/test-label-votes.csv").open() as file:
        errors = [int(row["index"]) for row in csv.DictReader(file) if int(row["votes_given"]) < 3]
    yield _compare(f"{name}, {len(errors)} real errors", _score_lists(probabilities, true_labels, errors))


def _score_lists(probabilities, labels, errors):
    """For nncov and for cleanlab, return the F1, the list's length, the errors in it, and those at its top."""
    from cleanlab.filter import find_label_issues

    label_probability = probabilities[np.arange(len(labels)), labels]
    doubts = find_suspect_labels(labels, probabilities.argmax(1), probabilities.max(1), label_probability)
    cleanlab_rows = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    scores = []
    for rows in ([doubt.row for doubt in doubts], cleanlab_rows):
        is_error = np.isin(rows, errors)
        f1 = 2 * is_error.sum() / (len(rows) + len(errors))
        scores.append((f1, len(rows), is_error.sum(), is_error[: len(errors)].sum()))
    return np.array(scores)


def _compare(name, scores) -> Figure:
    details = [
        f"{tool} F1 {f1:.3f}, lists {listed:.0f} with {errors:.1f} errors, {at_top:.1f} among as many as there are"
        for tool, (f1, listed, errors, at_top) in zip(("nncov", "cleanlab"), scores, strict=True)
    ]
    return Figure(f"{name}, F1 over cleanlab's", scores[0, 0] / scores[1, 0], "; ".join(details), at_least=1)
