"""The objects of Hugging Face datasets give what the same data gives in files or arrays."""

import io

import datasets
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import nncov
from nncov.data.classes import Classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from nncov.diagnosis.metadata import read_other_columns
from nncov.errors import NncovError

ANIMALS = datasets.ClassLabel(names=["dog", "cat"])
MODEL_CLASSES = Classes.from_names(["cat", "dog"], "the model")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), dtype=np.uint8)


@pytest.fixture(params=["Dataset", "IterableDataset", "torch"])
def make(request):
    """Makes a data set of each kind from columns and the features of some of them."""

    def make_dataset(columns, **features):
        dataset = datasets.Dataset.from_dict(columns)
        dataset = datasets.Dataset(dataset.data.cast(datasets.Features(dataset.features | features).arrow_schema))
        if request.param == "IterableDataset":
            return dataset.to_iterable_dataset()
        return dataset.with_format("torch") if request.param == "torch" else dataset

    return make_dataset


def read(data, limit=None, shard=None, **options):
    return list(open_suite(data, ReadOptions(**options), limit=limit, shard=shard).batches(None))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "a.png"}


def test_the_names_of_a_class_label_are_matched_with_the_models(make):
    data = make({"sentence": ["woof", "meow", "hm"], "animal": [0, 1, -1], "idx": [0, 1, 2]}, animal=ANIMALS)
    (batch,) = read(data, takes_text=True, model_classes=MODEL_CLASSES)
    assert batch.records.column(0) == ["woof", "meow", "hm"]
    assert batch.labels.tolist() == [1, 0, -1]
    assert read_other_columns(data, np.array([1, 0]), ["Animal"]).columns["animal"].tolist() == ["cat", "dog"]


def test_images_come_with_their_classes_in_any_shard(make):
    data = make({"img": list(map(png, PIXELS)), "label": [0, 1, 1, 0]}, img=datasets.Image(), label=ANIMALS)
    (batch,) = read(data, shard="1/2", model_classes=MODEL_CLASSES)
    assert batch.indices.tolist() == [1, 3]
    assert batch.labels.tolist() == [0, 1]
    assert np.array_equal(batch.inputs, PIXELS[1::2])


def test_masks_and_boxes_are_the_targets_of_their_tasks(make):
    mask = np.arange(30, dtype=np.uint8).reshape(6, 5)
    columns = {
        "image": [png(PIXELS[0])],
        "annotation": [png(mask)],
        "objects": [{"bbox": [[1, 1, 2, 3]], "category": [0]}],
    }
    objects = {
        "bbox": datasets.Sequence(datasets.Sequence(datasets.Value("int64"))),
        "category": datasets.Sequence(ANIMALS),
    }
    data = make(columns, image=datasets.Image(), annotation=datasets.Image(), objects=objects)
    assert np.array_equal(read(data, task="segmentation")[0].targets[0], mask)
    (batch,) = read(data, task="detection", model_classes=MODEL_CLASSES)
    assert batch.targets == [{"bbox": [[1, 1, 2, 3]], "category": ["dog"]}]


def test_audio_is_decoded_and_resampled(make):
    clips = []
    for samples in (800, 400):
        file = io.BytesIO()
        soundfile.write(file, np.full(samples, 0.25), 8000, format="WAV")
        clips.append({"bytes": file.getvalue(), "path": None})
    data = make({"audio": clips, "text": ["one", "two"]}, audio=datasets.Audio())
    (batch,) = read(data, task="transcription", takes_audio=True, sampling_rate=16_000)
    assert [len(clip) for clip in batch.clips()] == [1600, 800]
    assert batch.inputs[0, 800] == pytest.approx(0.25, abs=1e-3)
    assert (batch.targets, batch.sampling_rate) == (["one", "two"], 16_000)


def test_chats_are_prompts_with_their_answers(make):
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    (batch,) = read(make({"messages": [chat]}), task="generation", takes_text=True)
    assert batch.records.column(0)[0].messages == chat[:1]
    assert "4" in batch.targets[0]


def test_a_damaged_image_is_named_or_skipped(make):
    data = make({"image": [png(PIXELS[0]), {"bytes": b"junk", "path": "b.png"}]}, image=datasets.Image())
    with pytest.raises(NncovError, match="row 1: not a known image format"):
        read(data)
    assert len(read(data, skip_unreadable=True)[0]) == 1


def test_numbers_give_the_accuracy_of_plain_inference(make):
    model = nn.Linear(3, 2)
    x = torch.randn(30, 3)
    y = torch.randint(2, (30,))
    run = nncov.measure(model, make({"x": x.tolist(), "label": y.tolist()}), criteria=["nc"])
    assert run.accuracy == pytest.approx((model(x).argmax(1) == y).float().mean().item())


def count_forever():
    number = 0
    while True:
        yield {"text": f"text {number}", "label": number % 2}
        number += 1


def test_an_endless_stream_is_read_up_to_the_limit():
    (batch,) = read(datasets.IterableDataset.from_generator(count_forever), limit=3)
    assert (batch.records.column(0), batch.labels.tolist()) == (["text 0", "text 1", "text 2"], [0, 1, 0])


def test_a_transform_of_the_user_is_applied():
    data = datasets.Dataset.from_dict({"a": [1.0, 2.0]}).with_transform(
        lambda rows: {"x": 2 * torch.tensor(rows["a"])[:, None]}
    )
    assert read(data)[0].inputs["x"].tolist() == [[2], [4]]


def test_a_dict_of_splits_asks_for_one_and_a_saved_split_is_read(tmp_path):
    split = datasets.Dataset.from_dict({"text": ["a b", "c d"]})
    splits = datasets.DatasetDict(train=split, test=split)
    with pytest.raises(NncovError, match=r'as in data\["test"\]. It holds train, test'):
        read(splits)
    splits.save_to_disk(tmp_path)
    with pytest.raises(NncovError, match="several splits"):
        read(tmp_path)
    assert read(tmp_path / "test")[0].records.column(0) == ["a b", "c d"]
