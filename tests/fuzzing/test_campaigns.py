import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nncov
from nncov.criteria.registry import registered_criteria
from nncov.fuzzing import search
from tests.support import outside
from tests.support.awkward import Wired
from tests.support.pictures import brightness_classifier, textured
from tests.support.spy import Spy

EDGE = 127.5 / 255


def lit(means, model=None, **arguments):
    """Only brightness changes, by up to 25.5 levels, so what can fail is known."""
    arguments = {"mutators": "brightness", "budget": 600, **arguments}
    return nncov.fuzz(model or brightness_classifier(EDGE), textured(*means), **arguments)


def pairs(campaign):
    return [(finding.source, finding.wrong) for finding in campaign.findings]


@pytest.fixture(scope="module")
def campaign(digits):
    return nncov.fuzz(digits[0], digits[2], limit=150, budget=1500, control=True)


def test_exactly_the_failures_within_reach_are_found_and_shrunk():
    model = brightness_classifier(EDGE, 137.5 / 255)
    x, y = textured(120, 60, 132, 200, 150), np.array([0, 0, 1, 0, 2])
    found = nncov.fuzz(model, (x, y), mutators="brightness", budget=1000)
    assert pairs(found) == [(0, 1), (0, 2), (2, 0), (2, 2), (4, 0), (4, 1)]
    assert (found.seeds, found.seeds_set_aside, found.seeds_broken, found.evaluations) == (4, 1, 3, 1000)
    moved = found.inputs.x.mean((1, 2)) - x[found.inputs.source].mean((1, 2))
    assert (abs(moved - np.array([8, 18, -5, 6, -23, -13])) <= 3).all()
    assert found.class_entropy == pytest.approx(1) and found.by_mutator[0]["alone"] == 6
    assert [(row["from"], row["to"]) for row in found.by_class] == [(2, 2)] * 3
    frame = found.to_frame()
    assert frame[["source", "expected", "wrong"]].values.tolist()[:3] == [[0, 0, 1], [0, 0, 2], [2, 1, 0]]
    assert len(frame) == 6 and frame["steps"].str.fullmatch(r"brightness [+-]\d+/255").all()


def test_findings_fail_in_plain_torch_and_keep_within_bounds(campaign, digits):
    (model, _, (x, y)), inputs = digits, campaign.inputs
    predicted = model.module(torch.from_numpy(inputs.x)[:, None] / 255).argmax(1).numpy()
    assert inputs.x.dtype == np.uint8 and inputs.x.shape[1:] == (8, 8) and len(predicted) > 20
    assert (
        (predicted == inputs.predicted).all() and (predicted != inputs.y).all() and (inputs.y == y[inputs.source]).all()
    )
    assert len(set(pairs(campaign))) == campaign.distinct_failures <= campaign.failures
    toned = nncov.fuzz(model, x, mutators=["noise:sd=0.3", "gamma:most=3", "blur:sigma=2"], budget=1500, shrink=False)
    change = (toned.inputs.x / 255 - x[toned.inputs.source] / 255) ** 2
    assert 0.08 < np.sqrt(change.mean((1, 2))).max() <= 0.1
    assert sum(len(f.steps) for f in campaign.findings) < sum(f.steps_found for f in campaign.findings)


def test_the_control_is_the_unguided_fuzzer_and_auto_beats_it(campaign, digits):
    alone = nncov.fuzz(digits[0], digits[2], limit=150, budget=1500, guide="none", shrink=False)
    assert campaign.control["curve"] == alone.curve and alone.distinct_failures < campaign.distinct_failures


def test_the_same_seed_gives_the_same_findings_at_any_batch_size(campaign, digits):
    state = torch.get_rng_state()
    same, other = (nncov.fuzz(digits[0], digits[2], limit=150, budget=1500, batch_size=37, seed=s) for s in (0, 1))
    assert np.array_equal(same.inputs.x, campaign.inputs.x) and pairs(other) != pairs(campaign)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "guide", [*(name for name in registered_criteria() if name != "signs"), "margin+tknp", "margin"]
)
@pytest.mark.parametrize("reference", [False, True])
def test_any_criterion_guides(guide, reference, digits, demo):
    profile = demo / "train.profile" if reference else None
    found = nncov.fuzz(digits[0], digits[2], guide=guide, profile=profile, limit=200, budget=150, shrink=False)
    assert found.curve["coverage"] == sorted(found.curve["coverage"]) and found.evaluations == 150
    if reference and guide not in ("nlc", "margin"):
        label = guide.removeprefix("margin+")
        usable = nncov.measure(digits[0], digits[2], limit=200, criteria="nc").table.correct.nonzero()
        seeds = nncov.measure(digits[0], digits[2][0][usable], profile=profile, criteria=label)
        assert found.coverage["before"] == pytest.approx(seeds[label].value)


def test_rejected_mutants_are_never_run():
    seen = []

    class Watcher(Spy):
        def _gain(self, batch):
            seen.append(batch.trace.mean(1))
            return super()._gain(batch)

    found = lit([100], guide=Watcher, validity="rms=0.05")
    means = torch.cat(seen) - 100 / 255
    assert len(means) == 600 and found.rejected > 600 and 0 < means.abs().min() <= means.abs().max() <= 0.05


def test_the_papers_preset(digits):
    found = nncov.fuzz(digits[0], digits[2], preset="nlc-paper", train=digits[1], limit=50, budget=400)
    assert found.settings["guide"] == "nlc" and found.settings["validity"]["alpha"] == 0.4
    assert found.coverage["label"] == "nlc:prior=true" and found.coverage["after"] > found.coverage["before"]
    assert found.distinct_failures > 10


def test_a_regression_output_that_moves(tmp_path):
    layer = nn.Linear(144, 1)
    layer.weight.data.fill_(255 / 144)
    model = nn.Sequential(nn.Flatten(), layer)
    with pytest.raises(nncov.NncovError, match="no classes"):
        lit([100], model)
    assert lit([100], model, tolerance=27).distinct_failures == 0
    found = lit([100, 150], model, tolerance=20, out=tmp_path / "out")
    moved = abs(found.inputs.predicted - found.inputs.y)
    assert pairs(found) == [(0, None), (1, None)] and moved.min() > 20 and moved.max() < 25
    assert nncov.replay(tmp_path / "out", model).still_failing == 2
    layer.weight.data /= 2
    assert nncov.replay(tmp_path / "out", model).passed


def test_a_second_model_that_disagrees(tmp_path):
    second = brightness_classifier(131.5 / 255)
    found = lit([120, 130, 60, 140], against=second, out=tmp_path / "out")
    assert pairs(found) == [(0, 1), (3, 0)] and found.seeds_set_aside == 1
    assert all(127.5 < mean < 131.5 for mean in found.inputs.x.mean((1, 2)))
    model = brightness_classifier(EDGE)
    with pytest.raises(nncov.UsageError, match="against="):
        nncov.replay(tmp_path / "out", model)
    assert nncov.replay(tmp_path / "out", model, against=second).still_failing == 2
    assert nncov.replay(tmp_path / "out", model, against=copy.deepcopy(model)).passed


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_run_one_input_at_a_time_so_that_findings_replay(digits, tmp_path):
    small = torch.ao.quantization.quantize_dynamic(copy.deepcopy(digits[0].module))
    found = nncov.fuzz(small, digits[2], limit=60, budget=300, out=tmp_path / "out")
    assert found.warnings == (
        "The outputs of DigitsNet depend on the rest of the batch, so it ran one input at a time.",
    )
    assert nncov.replay(tmp_path / "out", small).still_failing == found.distinct_failures > 0


def test_outputs_that_are_not_finite_and_a_users_oracle_and_mutator(tmp_path):
    class Lamp(nncov.Mutator):
        name = "lamp"

        def apply(self, images, strength, draws):
            return images + strength * 0.09

    def too_sure(inputs, outputs, seed_outputs):
        assert inputs.dtype == torch.uint8 and inputs.shape[1:] == (12, 12)
        return outputs[:, 1] > seed_outputs[:, 1] + 50 * 20.5 / 255

    inner = brightness_classifier(EDGE)
    model = Wired(lambda m, x: m.inner(x) + 0 * (205 / 255 - x.mean((1, 2, 3)))[:, None].sqrt(), inner=inner)
    found = lit([200, 120, 210], model, mutators=[Lamp], oracles=too_sure, out=tmp_path / "out")
    assert [(f.source, f.oracle, f.predicted) for f in found.findings] == [(0, "finite", None), (1, "too_sure", 1)]
    assert found.findings[0].steps[0]["text"].startswith("lamp at") and found.seeds_set_aside == 1
    with pytest.raises(nncov.UsageError, match="too_sure"):
        nncov.replay(tmp_path / "out", model)
    assert nncov.replay(tmp_path / "out", inner, oracles=too_sure).failing == (1,)


@pytest.mark.parametrize("form", ["last", "first", "loader", "own range", "whole numbers", "folder"])
def test_findings_are_laid_out_and_typed_like_the_seeds(form, tmp_path):
    pixels, options = np.repeat(textured(120, 135)[..., None], 3, axis=3), {}
    first = pixels.transpose(0, 3, 1, 2)
    x = {"first": first, "loader": first / np.float32(255), "own range": first / 127.5 - 1}.get(form, pixels)
    data = x
    if form == "loader":
        data = DataLoader(TensorDataset(torch.from_numpy(x)))
    elif form == "own range":
        options = {"bounds": (-1, 1), "mean": -1, "std": 2}
    elif form == "whole numbers":
        data = x = first.astype(np.int64)
        options = {"bounds": (0, 255), "std": 255}
    elif form == "folder":
        (data := tmp_path / "seeds").mkdir()
        for number, picture in enumerate(pixels):
            Image.fromarray(picture).save(data / f"{number}.png")
    grey = nn.Conv2d(3, 1, 1, bias=False)
    grey.weight.data.fill_(1 / 3)
    model = nn.Sequential(grey, brightness_classifier(EDGE))
    found = nncov.fuzz(model, data, budget=400, out=tmp_path / "out", **options)
    stored = np.load(tmp_path / "out" / "findings.npz")
    assert pairs(found) == [(0, 1), (1, 0)] and (stored["x"].shape, stored["x"].dtype) == (x.shape, x.dtype)
    levels = {"loader": stored["x"] * 255, "own range": (stored["x"] + 1) * 127.5}.get(form, stored["x"])
    assert abs(levels - levels.round()).max() < 1e-4
    assert nncov.replay(tmp_path / "out", model).still_failing == 2
    assert nncov.measure(model, tmp_path / "out" / "findings.npz", **options).accuracy == 0


def test_bad_input_is_named(tmp_path):
    model, x = brightness_classifier(EDGE), textured(100, 150)
    noisy = Wired(lambda m, x: m.inner(F.dropout(x)), inner=model)
    below = x / 255
    below[0, 0, 0] = -3e-8
    assert nncov.fuzz(model, below, budget=10).seeds == 2
    below[0, 0, 0] = -0.1

    class Cropping(nncov.Mutator):
        name = "crop"

        def apply(self, images, strength, draws):
            return images[..., 1:]

    for arguments, message in [
        ({"test": (x, [1, 0])}, "no seed to fuzz: 2 of 2 are misclassified"),
        ({"test": below}, r"range from -0.1 to 0.7451.*bounds="),
        ({"test": below * math.nan}, "NaN"),
        ({"test": x.reshape(2, -1)}, "for images, texts and tables"),
        ({"model": noisy}, "different answers to the same input"),
        ({"mutators": "brightness:most=0"}, "All 2,048 mutants were rejected"),
        ({"mutators": "rotat"}, "Did you mean 'rotate'"),
        ({"mutators": "rotate:degree=1"}, "Did you mean 'degrees'"),
        ({"mutators": Cropping()}, "crop turned"),
        ({"oracles": lambda *_: True}, "one boolean for each"),
        ({"oracles": "lable"}, "Did you mean 'label'"),
        ({"guide": "auot"}, "Did you mean 'auto'"),
        ({"validity": "rms=2"}, "rms must be from 0 to 1"),
        ({"budget": 0}, "more than 0"),
        ({"against": model}, "the same object"),
        ({"against": brightness_classifier(0.2, 0.4)}, "gives 3 outputs"),
        ({"guide": "region"}, "on the seeds"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.fuzz(**{"model": model, "test": x, "budget": 200, "out": tmp_path / "out", **arguments})
        assert not (tmp_path / "out").exists(), arguments


def test_a_mutator_that_is_nearly_always_rejected_is_named():
    found = lit([100], mutators=["gamma", "noise:sd=1"], validity="steps=1")
    assert len(found.warnings) == 1 and "after noise (" in found.warnings[0] and "gamma" not in found.warnings[0]
    assert found.to_dict()["warning_codes"] == ["mutator-mostly-rejected"]


def test_warning_codes_are_stored_and_an_empty_campaign_has_an_empty_frame(tmp_path):
    nncov.fuzz(brightness_classifier(EDGE), (textured(50, 60, 70), [0, 1, 1]), budget=20, out=tmp_path / "out")
    stored = nncov.Campaign.load(tmp_path / "out")
    assert [warning.code for warning in stored.warnings] == ["few-seeds-pass"]
    assert stored.to_frame().empty and "source" in stored.to_frame()


def test_the_judges_agreement_is_undefined_for_a_model_without_classes():
    layer = nn.Linear(144, 1)
    layer.weight.data.fill_(255 / 144)
    found = lit([100], nn.Sequential(nn.Flatten(), layer), tolerance=5, judge=brightness_classifier(EDGE), budget=50)
    assert found.distinct_failures == 1 and found.naturalness["agreement"] is None


def test_other_reasons_to_stop(monkeypatch):
    timed = lit([120], budget=None, time=1e-9)
    assert timed.stop_reason == "time" and 0 < timed.evaluations <= 128
    monkeypatch.setattr(search, "MAX_FINDINGS", 2)
    full = lit([120, 121, 122, 123])
    assert (full.stop_reason, full.distinct_failures) == ("full", 2)
    assert [warning.code for warning in full.warnings] == ["findings-limit-reached"]


def test_resnet20_with_resnet32_as_judge(resnet20):
    weights = outside.shared("data/weights/cifar10-resnet32.safetensors")
    job = {"limit": 30, "budget": 400, "judge": "zoo:cifar-resnet32", "judge_weights": weights}
    found = nncov.fuzz(resnet20, outside.shared("data/cifar10/test.npz"), **job)
    judge = nncov.load_model("zoo:cifar-resnet32", weights=weights, mean=outside.MEAN, std=outside.STD)
    new, old = (
        nncov.measure(judge, (x, found.inputs.y), criteria="nc").table.correct
        for x in (found.inputs.x, found.inputs.originals(slice(None)))
    )
    assert found.naturalness["agreement"] == pytest.approx(new[old].mean()) and found.naturalness["ssim"] > 0.9
