"""The fuzzer asks the task. These tasks are the tests' own, so that what can fail is known exactly."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import nncov
from nncov.data.mutators.geometry import Rotate, Scale, Shear, Shift
from nncov.data.ragged import pack_inputs, ragged_array, unpack_inputs
from nncov.findings.targets import target_from_stored, target_to_stored
from nncov.tasks.drawings import Drawing, Panel
from nncov.tasks.fuzzing import Change

IGNORED = 255
MIXED_SIZES = [(20, 24), (30, 20), (20, 24), (26, 26)]


class Masks(nncov.Task):
    """Each class with a wrong pixel is a failure of its own."""

    option_names = ()
    fuzz_mutators = ("shift:most=0.2",)

    def decode(self, output):
        return list(output.value[:, 0] > 0)

    def fuzz_target(self, label, output):
        return output.numpy().astype(np.uint8)

    def move_label(self, label, motion):
        return motion.move_mask(label, IGNORED)

    def compare(self, target, output):
        wrong = target[(target != IGNORED) & (target != output.numpy())]
        return Change({int(index): f"lost pixels of <class {index}>" for index in set(wrong)})

    def describe_label(self, label):
        return f"{(label == 1).sum()} pixels"

    def describe_output(self, output):
        return f"{output.sum()} pixels"

    def draw(self, batch, output, label):
        return Drawing(Panel.of_image(Image.fromarray(label)), Panel.of_image(Image.fromarray(output.numpy())))


class Threshold(nn.Module):
    """Marks the bright pixels, except in the first `blind_columns`."""

    def __init__(self, blind_columns=0):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 1)
        nn.init.ones_(self.layer.weight)
        nn.init.constant_(self.layer.bias, -0.5)
        self.blind_columns = blind_columns

    def forward(self, x):
        return self.layer(x).masked_fill(torch.arange(x.shape[3]) < self.blind_columns, -1)


def write_squares(folder, sizes):
    """Write images with a bright square whose left edge is column 4."""
    folder.mkdir()
    for number, size in enumerate(sizes):
        pixels = np.full(size, 20 + number, np.uint8)
        pixels[8:14, 4:10] = 230
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("tasks") / "images", MIXED_SIZES)


@pytest.fixture(scope="module")
def found(squares):
    folder = squares.parent / "findings"
    return nncov.fuzz(Threshold(3), squares, task=Masks, budget=80, out=folder), folder


def test_a_shift_equivariant_model_has_no_finding_under_shifts(squares):
    campaign = nncov.fuzz(Threshold(), squares, task=Masks, budget=80)
    assert (campaign.evaluations, campaign.failures, list(campaign.mutators)) == (80, 0, ["shift"])


def test_findings_of_mixed_sizes_are_stored_drawn_and_replayed(found):
    campaign, folder = found
    loaded = nncov.Campaign.load(folder)
    assert loaded.findings == campaign.findings
    assert [finding.source for finding in loaded.findings] == [0, 1, 2, 3]
    assert [x.shape[:2] for x in loaded.inputs.x] == MIXED_SIZES
    for finding, x in zip(loaded.findings, loaded.inputs.x, strict=True):
        hidden = (x[:, :3] > 128).sum()
        assert hidden and "left" in finding.steps[0]["text"] and finding.failure == "lost pixels of <class 1>"
        assert (finding.expected_text, finding.predicted_text) == ("36 pixels", f"{36 - hidden} pixels")
    page = (folder / "report.html").read_text()
    assert "Finding 0 (shifted " in page and page.partition('id="findings"')[2].count('alt="finding"') == 4
    assert (
        page.partition('id="findings"')[2].count('alt="predicted"') == 4
        and "&lt;class 1&gt;" in page
        and "<class 1>" not in page
    )

    replay = nncov.replay(folder, Threshold(3), task=Masks)
    assert (replay.still_failing, replay.originals_wrong) == (4, 0)
    assert nncov.replay(folder, Threshold(), task=Masks).passed
    assert nncov.replay(folder, Threshold(6), task=Masks).originals_wrong == 4


def test_findings_of_mixed_sizes_can_be_read_as_data(found):
    run = nncov.measure(Threshold(3), found[1], task="other", criteria=["nc"])
    assert run.inputs == 4


def test_a_folder_never_runs_code_and_needs_its_own_task(found, tmp_path):
    with pytest.raises(nncov.NncovError, match="made with the task Masks"):
        nncov.replay(found[1], Threshold())
    for file in found[1].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    manifest = json.loads((tmp_path / "findings.json").read_text())
    manifest["settings"]["task_options"] = {"match": "rules.py:same"}
    (tmp_path / "findings.json").write_text(json.dumps(manifest))
    with pytest.raises(nncov.NncovError, match="Give it again with"):
        nncov.replay(tmp_path, Threshold(), task=Masks)


def test_a_campaign_of_a_task_resumes_as_if_it_had_not_stopped(squares, tmp_path):
    arguments = {"task": Masks, "mutators": ["all", "style", "noise"], "shrink": False}
    whole = nncov.fuzz(Threshold(3), squares, budget=70, **arguments)

    def interrupt(status):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nncov.fuzz(Threshold(3), squares, budget=70, out=tmp_path, watch=interrupt, **arguments)
    resumed = nncov.fuzz(Threshold(3), squares, budget=70, out=tmp_path, resume=True, **arguments)
    assert resumed.findings == whole.findings != () and resumed.curve == whole.curve


def test_a_second_model_is_compared_through_the_task(squares):
    campaign = nncov.fuzz(Threshold(), squares, task=Masks, against=Threshold(3), budget=60, shrink=False)
    assert {finding.oracle for finding in campaign.findings} == {"against"}
    assert all((x[:, :3] > 128).any() for x in campaign.inputs.x)


def test_private_findings_keep_neither_inputs_nor_the_words_of_the_task(squares, tmp_path):
    campaign = nncov.fuzz(Threshold(3), squares, task=Masks, budget=40, shrink=False, samples=False, out=tmp_path)
    assert campaign.findings and {file.name for file in tmp_path.iterdir()} == {
        "checkpoint",
        "findings.json",
        "report.html",
    }
    assert "pixels" not in (tmp_path / "findings.json").read_text()


def test_a_geometric_mutator_that_cannot_move_labels_is_refused(squares):
    class Flip(nncov.Mutator):
        name = "flip"
        geometric = True

        def apply(self, images, strength, draws):
            return images.flip(3)

    with pytest.raises(nncov.NncovError, match="does not say where masks and boxes go"):
        nncov.fuzz(Threshold(), squares, task=Masks, mutators=Flip)


class Mean(nn.Module):
    def __init__(self, wrap=lambda means, maps: means):
        super().__init__()
        self.layer = Threshold().layer
        self.wrap = wrap

    def forward(self, x):
        maps = self.layer(x) + 0.5
        return self.wrap(255 * maps.mean((1, 2, 3)), maps)


def flat_images(*levels):
    return np.array(levels, np.uint8)[:, None, None] + np.tile(np.uint8([0, 40]), (len(levels), 8, 4))


def test_a_task_that_only_gives_an_error_is_fuzzed_against_its_labels():
    class Level(nncov.Task):
        def error(self, output, label):
            return abs(float(output) - label)

    # The means are 100, 120 and 140. The second label is 8 off, and the third fails unchanged.
    data = flat_images(80, 100, 120), np.array([100.0, 128.0, 200.0])
    campaign = nncov.fuzz(Mean(), data, task=Level, tolerance=30, mutators="brightness", budget=200)
    assert (campaign.seeds_set_aside, [finding.source for finding in campaign.findings]) == (1, [1])
    assert campaign.inputs.x[0].mean() < 128 - 30
    with pytest.raises(nncov.NncovError, match="to limit the error"):
        nncov.fuzz(Mean(), data, task=Level, budget=10)


@pytest.mark.parametrize(
    "oracle",
    [
        lambda inputs, outputs, seeds: outputs["maps"][0].mean((1, 2, 3)) > seeds["mean"] / 255 + 0.05,
        lambda inputs, outputs, seeds: outputs[:, 0] > seeds[:, 0] + 12.75,  # This is how nncov 0.1 called it.
    ],
)
def test_an_oracle_gets_outputs_in_their_own_structure(oracle):
    model = Mean(lambda means, maps: {"mean": means, "note": "text", "maps": (maps,)})
    campaign = nncov.fuzz(model, flat_images(80, 100), task="other", oracles=oracle, mutators="brightness", budget=60)
    assert [13 <= x.mean() - mean <= 16 for x, mean in zip(campaign.inputs.x, (100, 120), strict=True)] == [True] * 2


@pytest.mark.parametrize(("mutator", "warns"), [("shift:most=0.3", True), ("brightness", False)])
def test_maps_that_do_not_move_with_the_image_get_a_warning(mutator, warns):
    campaign = nncov.fuzz(Threshold(), flat_images(80), task="other", tolerance=0.1, mutators=mutator, budget=5)
    assert ("outputs-not-moved" in campaign.to_dict()["warning_codes"]) == warns


def test_a_multi_label_model_keeps_each_decision_and_a_tolerance_applies_to_its_logits():
    # The logits are 0.2 * (mean - 110) and 0.2 * (300 - mean), and the seeds' means are 100 and 160.
    model = Mean(lambda means, maps: 0.2 * torch.stack([means - 110, 300 - means], 1))
    data = flat_images(80, 140), np.array([[0, 1], [1, 1]])
    campaign = nncov.fuzz(model, data, mutators="brightness", budget=100)
    assert [(finding.source, finding.failure) for finding in campaign.findings] == [(0, "added 0")]
    moved = nncov.fuzz(model, data, tolerance=3, mutators="brightness", budget=100)
    assert [15 < abs(x.mean() - mean) < 19 for x, mean in zip(moved.inputs.x, (100, 160), strict=True)] == [True] * 2


def test_a_regressor_with_labels_fails_where_its_output_moves(tmp_path):
    data = flat_images(80, 140), np.array([100.5, 30.5])
    campaign = nncov.fuzz(Mean(), data, tolerance=12.5, mutators="brightness", budget=100, out=tmp_path)
    assert (campaign.settings["task"], campaign.seeds_broken) == ("regression", 2)
    assert campaign.inputs.y[:, 0] == pytest.approx([100, 160])
    assert (abs(campaign.inputs.predicted - campaign.inputs.y) > 12.5).all()
    assert nncov.replay(tmp_path, Mean()).still_failing == 2 and nncov.replay(tmp_path, Mean(), tolerance=30).passed


def test_a_campaign_that_was_started_without_a_task_is_resumed_without_it(tmp_path):
    data = flat_images(80, 140), np.array([100.5, 30.5])
    arguments = {"tolerance": 12.5, "mutators": "brightness", "out": tmp_path}
    nncov.fuzz(Mean(), data, task="other", budget=20, **arguments)
    resumed = nncov.fuzz(Mean(), data, budget=40, resume=True, **arguments)
    assert (resumed.settings["task"], resumed.evaluations) == ("other", 40)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([Shift(0.3), Scale(0.3), Rotate(40), Shear(20)]), st.floats(0, 1), st.floats(0, 0.99))
def test_masks_and_boxes_go_where_the_image_goes(mutator, strength, draw):
    size = (60, 90)
    rows, columns = np.indices(size) + 0.5
    ellipse = ((columns - 40) / 15) ** 2 + ((rows - 28) / 8) ** 2 <= 1
    draws = [float(np.float32(draw))] * 4
    strength = float(np.float32(strength))
    image = mutator.apply(torch.tensor(ellipse)[None, None].float(), torch.tensor([strength]), torch.tensor([draws]))
    image = image[0, 0].numpy()
    motion = mutator.motion(strength, draws, size)
    mask = motion.move_mask(ellipse.astype(np.uint8), IGNORED)
    assert (mask[image > 0.8] == 1).all() and (mask[image < 0.2] != 1).all()
    inside_rows, inside_columns = np.nonzero(image > 0.5)
    corners = [inside_columns.min(), inside_rows.min(), inside_columns.max() + 1, inside_rows.max() + 1]
    boxes, shares = motion.move_boxes(np.array([[25.0, 20, 55, 36]]))
    assert boxes[0] == pytest.approx(corners, abs=1.2) and shares[0] == pytest.approx(1)


def test_targets_and_ragged_inputs_come_back_as_they_were():
    target = {"boxes": torch.ones(2, 4), 3: [("dog", 0.5), None], "tensor": np.arange(3)}
    assert repr(target_from_stored(target_to_stored(target))) == repr(target)
    with pytest.raises(nncov.NncovError, match="gave a set"):
        target_to_stored([{1}])
    items = [np.arange(6).reshape(2, 3), np.arange(2).reshape(2, 1)]
    assert [x.tolist() for x in unpack_inputs(pack_inputs(ragged_array(items)))] == [x.tolist() for x in items]
