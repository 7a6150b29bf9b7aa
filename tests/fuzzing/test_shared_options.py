"""The options for one model hold for a second model, for resumed work, and for replay."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import nncov
from nncov.data.classes import Classes
from nncov.training import loop

COLOURS = ["red", "green", "blue"]
LABELS = np.arange(12) % 3
IMAGES = (np.random.default_rng(0).integers(40, 60, (12, 8, 8, 3)) + 20 * np.eye(3)[LABELS, None, None]).astype("uint8")
ATTACK = {"attacks": "fgsm", "eps": 0.1}


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class BrightestChannel(nn.Module):
    """This model predicts the brightest channel of an image of one size."""

    def __init__(self, size=8, gain=20.0, end=None):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, size, bias=False)
        self.conv.weight.data = gain * torch.eye(3)[:, :, None, None].repeat(1, 1, size, size) / size**2
        self.end = end or nn.Identity()

    def forward(self, x):
        return self.end(self.conv(x).flatten(1))


def with_processor(classes=COLOURS, gain=20.0):
    """Return a model that crops and has class names, as one from a hub does."""
    return replace(
        nncov.load_model(BrightestChannel(gain=gain)),
        image_size=(8, 8),
        resize=lambda image: ImageOps.crop(image.resize((12, 12)), 2),
        classes=Classes.from_names(classes, "the model"),
    )


def image_folder():
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Path("images", COLOURS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{COLOURS[label]}/{index}.png")
    return "images"


def codes(result):
    return [warning.code for warning in result.warnings]


def test_both_models_of_a_defence_are_attacked_on_the_same_data():
    models = {"model": BrightestChannel(4), "defended": BrightestChannel(4), "image_size": 4, **ATTACK}
    for data in ({"test": IMAGES, "labels": LABELS}, {"test": image_folder(), "classes": COLOURS}):
        result = nncov.defence(**models, **data, limit=9)
        assert (result.defended.inputs, result.defended.correct) == (9, 9)
        assert result.defended.robust_accuracy == result.original.robust_accuracy


def test_a_defended_copy_has_the_same_kind_of_scores():
    first, second = (BrightestChannel(end=nn.Sigmoid()) for _ in range(2))
    assert nncov.defence(first, (IMAGES, LABELS), defended=second, scores="probabilities").ccv == 0


def test_images_that_were_cropped_once_give_no_warning():
    assert not nncov.defence(with_processor(), image_folder(), defended=with_processor()).warnings
    assert nncov.attack(with_processor(), "images", out="findings", **ATTACK).findings
    assert not nncov.replay("findings", with_processor()).warnings
    assert "processor-not-run" not in codes(nncov.measure(with_processor(), "findings", criteria="nc"))


def test_replay_keeps_the_order_of_the_channels():
    takes_bgr = replace(nncov.load_model(BrightestChannel()), reverses_channels=True)
    report = nncov.attack(takes_bgr, (IMAGES, 2 - LABELS), out="findings", **ATTACK)
    replay = nncov.replay("findings", BrightestChannel())
    assert (report.correct, replay.originals_wrong, replay.still_failing) == (12, 0, len(report.findings))


def test_a_model_with_its_classes_in_another_order_is_refused():
    other = with_processor(COLOURS[::-1], gain=10.0)
    nncov.attack(with_processor(), image_folder(), out="findings", **ATTACK)
    with pytest.raises(nncov.NncovError, match="in the order blue, green, red"):
        nncov.replay("findings", other)
    with pytest.raises(nncov.NncovError, match="in the order blue, green, red"):
        nncov.fuzz(with_processor(), "images", against=other, budget=10)


def test_the_warnings_of_a_second_model_are_shown():
    images = IMAGES[:, :, :, 0]
    untrained = nncov.load_model("zoo:digits-cnn")
    first = replace(nncov.load_model("zoo:digits-cnn"), warnings=())
    assert "model-untrained" in codes(nncov.fuzz(first, images, against=untrained, budget=10))


def test_a_campaign_is_not_resumed_with_a_further_option():
    job = {"model": BrightestChannel(end=nn.Softmax(1)), "test": (IMAGES, LABELS), "out": "findings"}
    nncov.fuzz(**job, budget=10)
    with pytest.raises(nncov.NncovError, match=r"scores= \(none and logits\)"):
        nncov.fuzz(**job, budget=20, resume=True, scores="logits")


def test_training_is_not_resumed_with_a_further_option(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)

    def interrupt(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    job = {"train": (IMAGES, LABELS), "epochs": 4, "out": "weights"}
    with pytest.raises(KeyboardInterrupt):
        nncov.train(BrightestChannel(end=nn.Softmax(1)), **job, progress=interrupt)
    with pytest.raises(nncov.NncovError, match=r"scores= \(none and logits\)"):
        nncov.train(BrightestChannel(end=nn.Softmax(1)), **job, resume=True, scores="logits")


def test_training_keeps_the_file_that_its_weights_were_chosen_from():
    job = {"train": (IMAGES, LABELS), "epochs": 1, "out": "weights"}
    nncov.train(BrightestChannel(), **job)
    with pytest.raises(nncov.NncovError, match="weights to start from"):
        nncov.train(BrightestChannel(), **job, weights="weights:.")


def test_findings_remember_their_encoder():
    def encode(frame):
        return frame.to_numpy() * 2

    model = nn.Linear(3, 3)
    table = pd.DataFrame(torch.randn(30, 3).numpy(), columns=list("abc"))
    job = {"model": model, "test": table, "out": "findings", "mutators": "step:sd=2", "validity": "sd=2"}
    nncov.fuzz(**job, budget=100, encode=encode)
    campaign = nncov.fuzz(**job, budget=200, encode=encode, resume=True)
    with pytest.raises(nncov.NncovError, match="differ in encode="):
        nncov.fuzz(**job, budget=300, encode=lambda frame: frame.to_numpy(), resume=True)
    assert codes(nncov.replay("findings", model)) == ["encoder-missing"]
    replay = nncov.replay("findings", model, encode=encode)
    assert (replay.still_failing, replay.warnings) == (len(campaign.findings), ())
