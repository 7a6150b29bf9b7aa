"""Causes are planted in models whose failures can be worked out by hand, and have to be found and no others."""

import itertools
import json
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.fuzzing.cause_trials import TriggerTrial
from nncov.reports.campaigns import campaign_page, campaign_summary
from nncov.reports.terminal import as_text
from tests.fixtures import stored
from tests.support.hostile import HOSTILE
from tests.support.pictures import brightness_classifier, textured

FIXTURES = Path(stored.__file__).parent
# The classifier's boundary is at 127.5, so the first seeds fail when 16 levels are added, and the last when one is.
MEANS = [112] * 70 + [200] * 47 + [127] * 3


def distinct_images(means):
    """Return images that have exactly these means, and of which no two are equal."""
    images = textured(*means)
    for number, image in enumerate(images):
        image.flat[number + 1] += 1
        image.flat[0] -= 1
    return images


@pytest.fixture(scope="module")
def brightened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes") / "findings"
    job = {"mutators": ["brightness", "noise", "blur"], "classes": [HOSTILE, "light"], "budget": 1200, "out": folder}
    return nncov.fuzz(brightness_classifier(0.5), distinct_images(MEANS), **job), folder


def test_the_planted_threshold_and_class_are_named(brightened):
    campaign, _ = brightened
    (cause,) = [cause for cause in campaign.causes if cause.confirmed]
    pattern = rf"higher brightness by (\d+)/255 or more breaks \d+% of seeds, mostly of class {re.escape(HOSTILE)}"
    assert 16 <= int(re.fullmatch(pattern, cause.description)[1]) <= 19
    assert (cause.mutators, cause.oracle, cause.seeds) == (("brightness",), "label", 70)
    assert cause.test.seeds == 58  # This is half of the 117 seeds that are not near the boundary.
    assert cause.test.interval[0] < 70 / 117 < cause.test.interval[1]
    assert (cause.test.control, cause.test.control_rate < 0.05) == ("random", True)
    assert 0 < campaign.cause_evaluations <= campaign.evaluations


def test_seeds_near_the_boundary_are_set_apart_and_every_other_finding_has_one_cause(brightened):
    campaign, _ = brightened
    assert campaign.seeds_near_boundary == 3
    assert {finding.source for finding in campaign.findings if finding.near_boundary} == {117, 118, 119}
    rows = sorted(row for cause in campaign.causes for row in cause.rows)
    assert rows == [row for row, finding in enumerate(campaign.findings) if finding.source < 117]
    frame = campaign.to_frame()
    assert frame.cause.isna().tolist() == frame.near_boundary.tolist()


def test_examples_have_the_confidences_of_the_closed_form(brightened):
    campaign, _ = brightened
    examples = campaign.causes[0].examples
    assert len({campaign.findings[example.row].source for example in examples}) == 4
    for example in examples:
        light_after = 1 / (1 + np.exp(-50 * (campaign.inputs.x[example.row].mean() / 255 - 0.5)))
        assert example.confidence_before == pytest.approx(1 / (1 + np.exp(50 * (112 / 255 - 0.5))), abs=1e-4)
        assert example.confidence_after == pytest.approx(light_after, abs=1e-4)
        assert example.expected_after == pytest.approx(1 - light_after, abs=1e-4)


def test_causes_are_stored_and_summarised(brightened):
    campaign, folder = brightened
    loaded = nncov.Campaign.load(folder)
    assert (loaded.causes, loaded.findings) == (campaign.causes, campaign.findings)
    first = loaded.to_dict()["causes"][0]
    assert (first["description"], first["seeds"], first["findings"]) == (campaign.causes[0].description, 70, 70)
    summary = as_text(campaign_summary(loaded))
    assert "1. Higher brightness by" in summary and "3 findings on 3 seeds near the decision boundary" in summary


@pytest.mark.parametrize(("width", "least_side"), [(1200, 240), (375, 150)])
def test_the_page_leads_with_large_examples(brightened, visit, width, least_side):
    page = visit(brightened[1] / "report.html", width)
    assert HOSTILE in page.locator("#causes h3").first.inner_text() and page.locator("u").count() == 0
    assert page.locator("#causes figcaption").first.inner_text() == f"seed: 95% {HOSTILE}"
    assert page.locator("#causes img").first.bounding_box()["width"] >= least_side
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("change", [{"rows": [10_000]}, {"test": {"seeds": 0}}, {"test": {"broken": 10_000}}])
def test_a_damaged_cause_is_refused(brightened, tmp_path, change):
    path = shutil.copytree(brightened[1], tmp_path / "copy") / "findings.json"
    manifest = json.loads(path.read_text("utf-8"))
    cause = manifest["causes"][0]
    cause.update({**change, "test": {**cause["test"], **change.get("test", {})}})
    path.write_text(json.dumps(manifest))
    with pytest.raises(nncov.NncovError, match="damaged"):
        nncov.Campaign.load(path.parent)


def test_a_folder_without_causes_opens():
    campaign = nncov.Campaign.load(FIXTURES / "campaign-1")
    assert campaign.causes == () and campaign.to_frame().cause.isna().all() and len(campaign.findings) == 2
    assert 'id="causes"' not in campaign_page(campaign)


def test_stored_details_open_and_replay():
    folder = FIXTURES / "segmentation-campaign-1"
    campaign = nncov.Campaign.load(folder)
    details = campaign.inputs.details
    assert (len(details.targets), set(details.drawings)) == (2, {0, 1})
    for x, motion in zip(campaign.inputs.x, details.motions, strict=True):
        top, left = np.argwhere(x > 128)[0]
        assert tuple(motion["inverse"]) == (1, 0, 6 - left, 0, 1, 8 - top)
    assert [(cause.trigger, cause.rows) for cause in campaign.causes] == [("a shift", (0, 1))]
    assert 'alt="predicted"' in campaign_page(campaign).partition('id="findings"')[0]
    assert nncov.replay(folder, stored.BrightPixels(7)).still_failing == 2
    assert nncov.replay(folder, stored.BrightPixels(0)).passed


class Mark(nncov.Mutator):
    """Brightens one pixel of the last row by up to 40 levels, which the tests' oracles look for."""

    def __init__(self, column=0):
        self.column = column
        self.name = f"mark{column}"

    def apply(self, images, strength, draws):
        images[:, :, -1, self.column] += strength[:, :, 0, 0] * 40 / 255
        return images


def fuzz_marks(oracle, images, **options):
    mutators = [Mark(column) for column in range(6)]
    return nncov.fuzz(brightness_classifier(0.9), images, mutators=mutators, oracles=oracle, budget=600, **options)


def marks(inputs):
    """Return by how many levels each marked pixel has risen. The seeds repeat after six columns."""
    return inputs[:, -1, :6].int() - inputs[:, -1, 6:].int()


def test_two_steps_that_fail_only_together_are_one_cause():
    def both(inputs, outputs, seed_outputs):
        return (marks(inputs)[:, [1, 4]] > 10).all(1)

    (cause,) = fuzz_marks(both, distinct_images([100] * 60)).causes
    assert (cause.trigger, cause.mutators, cause.confirmed) == ("mark1 with mark4", ("mark1", "mark4"), True)
    assert (cause.test.rate, cause.test.control, cause.test.control_rate) == (1, "parts", 0)
    assert cause.description.endswith("fails the oracle both on 100% of seeds")


def test_a_fault_of_one_seed_is_not_confirmed_by_that_seed_or_its_copies():
    def one_seed(inputs, outputs, seed_outputs):
        return (marks(inputs)[:, 2] > 10) & (inputs[:, 6, 6] > 100)

    images = np.concatenate([distinct_images([100] * 30), textured(*[160] * 30)])
    (cause,) = fuzz_marks(one_seed, images).causes
    assert (cause.trigger, cause.confirmed, cause.test.broken) == ("mark2", False, 0) and cause.seeds > 20


def test_random_failures_rarely_have_a_confirmed_cause():
    """Each campaign may have one with a chance of 5%, so two of four would happen about once in 70 times."""

    def at_random(inputs, outputs, seed_outputs):
        is_unlucky = torch.tensor([zlib.crc32(image.numpy().tobytes()) % 97 < 25 for image in inputs])
        return is_unlucky & marks(inputs).any(1)

    campaigns = [fuzz_marks(at_random, distinct_images([100] * 60), seed=seed, shrink=False) for seed in range(4)]
    assert sum(any(cause.confirmed for cause in campaign.causes) for campaign in campaigns) <= 1
    for campaign in campaigns:
        sizes = [cause.seeds for cause in campaign.causes]
        assert campaign.seeds_broken > 30 and campaign.cause_evaluations and sizes == sorted(sizes, reverse=True)


def test_without_tests_the_findings_are_still_grouped():
    job = {"mutators": "brightness", "budget": 100, "test_causes": False}
    campaign = nncov.fuzz(brightness_classifier(0.5), textured(112, 113), **job)
    assert [(cause.trigger, cause.test) for cause in campaign.causes] == [("higher brightness", None)]
    assert campaign.cause_evaluations == 0 and "No cause was tested" in as_text(campaign_summary(campaign))


def linear(*weights):
    layer = nn.Linear(len(weights[0]), len(weights), bias=False)
    layer.weight.data = torch.tensor(weights)
    return layer


def test_a_text_model_that_fails_on_double_spaces():
    def encode(texts):
        return torch.tensor([[1.0, text.count("  ")] for text in texts])

    reviews = pd.DataFrame({"text": [f"a pleasant little picture, number {number}" for number in range(40)]})
    campaign = nncov.fuzz(linear([1.0, 0], [0, 2.0]), reviews, text="text", encode=encode, budget=300)
    (cause,) = campaign.causes
    assert cause.description.startswith("a change of spacing breaks") and cause.test.control_rate == 0
    assert "<ins> </ins>" in campaign_page(campaign).partition('id="findings"')[0]


def test_the_only_possible_change_of_a_table_is_compared_with_no_change():
    def encode(rows):
        return torch.tensor([[1.0, site == "north"] for site in rows["site"]])

    rows = pd.DataFrame({"site": ["north", "south"] * 20, "age": range(40)})
    job = {"encode": encode, "free": "site", "mutators": "category"}
    (cause,) = nncov.fuzz(linear([1.0, 0], [0, 2.0]), rows, **job).causes
    assert cause.description == "another site breaks 100% of seeds"
    assert (cause.test.control, cause.test.p) == ("unchanged", pytest.approx(0.5**cause.test.seeds))


def test_a_regressor_is_sensitive_to_one_column_in_both_directions():
    rows = torch.rand(80, 3, generator=torch.Generator().manual_seed(0))
    campaign = nncov.fuzz(linear([0.0, 100.0, 0.0]), rows, tolerance=3, budget=600)
    confirmed = {cause.trigger: cause for cause in campaign.causes if cause.confirmed}
    assert confirmed.keys() == {"higher column 1", "lower column 1"} and campaign.seeds_near_boundary == 0
    pattern = r"higher column 1 by ([\d.]+) or more moves the output too far on .*"
    assert 0.03 <= float(re.fullmatch(pattern, confirmed["higher column 1"].description)[1]) <= 0.04


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=4), min_size=1, max_size=5))
def test_the_p_value_is_that_of_every_permutation(outcomes):
    """The first outcome of each seed is the trigger's, and the others are the control's."""
    broken = [first for first, *_ in outcomes]
    runs = np.array([len(of_seed) - 1 for of_seed in outcomes])
    failures = np.array([sum(of_seed[1:]) for of_seed in outcomes])
    trial = TriggerTrial(np.arange(len(outcomes)), np.array(broken), "random", runs, failures)
    assert trial.p == pytest.approx(np.mean([sum(picks) >= sum(broken) for picks in itertools.product(*outcomes)]))
