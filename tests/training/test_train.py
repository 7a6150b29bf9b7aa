import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nncov
from nncov.training import loop
from nncov.training.training_set import augment_images
from tests.fixtures import stored
from tests.support.awkward import mlp


def test_the_command_learns_and_its_seed_decides_the_weights(cli, demo):
    job = [
        "train",
        "--model",
        "zoo:digits-cnn",
        "--train",
        demo / "train.npz",
        "--test",
        demo / "full.npz",
        "--epochs",
        4,
    ]
    state = torch.get_rng_state()
    results = [
        json.loads(cli(*job, "--out", name, "--seed", seed, "--json", "-")[1]) for name, seed in ["a0", "b0", "c1"]
    ]
    assert Path("a").read_bytes() == Path("b").read_bytes() != Path("c").read_bytes()
    measured = nncov.measure("zoo:digits-cnn", demo / "full.npz", weights="a", criteria="nc").accuracy
    assert results[0]["accuracy"] == measured > 0.85 and torch.equal(state, torch.get_rng_state())


def test_a_zoo_network_takes_the_channels_and_classes_of_its_data(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 256, (9, 28, 28), dtype=np.uint8), np.arange(9) % 3
    result = nncov.train(
        "zoo:resnet18:width=2", (x, y), epochs=1, batch_size=4, out=tmp_path / "w", augment=["shift", "flip"]
    )
    module = nncov.load_model("zoo:resnet18", weights=tmp_path / "w").module
    assert (module.conv1.in_channels, module.linear.out_features, result.warnings) == (1, 3, ())
    assert module.bn1.num_batches_tracked == 3
    assert result.to_frame().to_dict("list") == {"epoch": [1], "loss": list(result.losses)}


@pytest.mark.parametrize("stop", [3, 8])
def test_resuming_ends_as_a_whole_run_does(stop, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    x, y = torch.rand(40, 4), torch.arange(40) % 3

    def run(out, progress=None, epochs=3, **more):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3), nn.Softmax(1))
        job = {"batch_size": 10, "adversarial": "pgd:eps=0.1,steps=2", "progress": progress, **more}
        return nncov.train(model, zip(x.split(7), y.split(7), strict=True), epochs=epochs, out=tmp_path / out, **job)

    def interrupt(stage, done, total):
        if done == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("a", interrupt)
    for more, message in [({}, "resume=True"), ({"resume": True, "epochs": 4}, r"differ in epochs= \(3 and 4\)")]:
        with pytest.raises(nncov.NncovError, match=message):
            run("a", **more)
    steps = []
    assert run("a", lambda _, done, total: steps.append(done), resume=True).losses == run("b").losses
    assert steps[0] == stop + 1 and (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copy(Path(stored.__file__).with_name("training-1.checkpoint"), tmp_path / "a.checkpoint")
    steps = []
    resumed = stored.training(tmp_path / "a", lambda _, done, total: steps.append(done))
    assert steps == [3, 4] and resumed.losses == pytest.approx(stored.training(tmp_path / "b").losses)


def test_adversarial_training_and_findings_make_a_model_harder_to_break(demo, digits, tmp_path):
    job, spec = {"train": digits[1], "epochs": 8}, "pgd:eps=0.12,steps=5,step=0.04"
    plain, hardened = (nncov.train("zoo:digits-cnn", adversarial=each, **job).model for each in (None, spec))
    result = nncov.defence(plain, digits[2], defended=hardened, attacks=spec)
    assert result.defended.robust_accuracy > result.original.robust_accuracy + 0.05
    found = nncov.attack(plain, digits[1], attacks=spec, round=False, out=tmp_path / "found")
    retrained = nncov.train("zoo:digits-cnn", extra=tmp_path / "found", **job)
    assert retrained.inputs == 1200 + len(found.findings)
    assert nncov.replay(tmp_path / "found", retrained.model).still_failing < len(found.findings) / 2


def test_augmenting_only_shifts_and_mirrors():
    x = torch.zeros(400, 2, 16, 16)
    x[:, 1, 8, 4] = 1
    places = {tuple(place[1:]) for place in augment_images(x, ["shift", "flip"]).nonzero().tolist()}
    assert places == {(1, row, column) for row in range(6, 11) for column in (*range(2, 7), *range(9, 14))}


def test_bad_input(tmp_path):
    x, y = torch.rand(6, 4), torch.arange(6) % 3
    (tmp_path / "data").write_text("mine")
    for arguments, message in [
        ({"train": x}, "needs class labels"),
        ({"train": (x, y + (y == 2))}, "the label 3"),
        ({"train": (x * torch.inf, y)}, "loss became"),
        ({"epochs": 0}, "epochs="),
        ({"augment": "flip"}, "for images"),
        ({"augment": "flop"}, "Did you mean 'flip'"),
        ({"adversarial": "pgd"}, "one budget"),
        ({"model": mlp().requires_grad_(False)}, "nothing to train"),
        ({"out": tmp_path / "data"}, "so it is kept"),
        ({"weights": tmp_path / "out"}, "to start from"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.train(**{"model": mlp(), "train": (x, y), "out": tmp_path / "out", **arguments})
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_learning_rate_rises_for_15_percent_and_falls_along_a_cosine():
    schedule = loop.Schedule(inputs=40, epochs=5, batch_size=2, peak_learning_rate=2.0, seed=0)
    # Each of the 100 steps is taken at its middle, so step 7 is halfway up, and step 57 halfway down.
    assert [schedule.learning_rate_at(step) for step in (7, 57)] == pytest.approx([1, 1])
    assert max(range(100), key=schedule.learning_rate_at) == 15
