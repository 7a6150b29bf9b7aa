import json

import numpy as np
import pytest
import torch
from scipy import stats

import nncov
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.criteria.registry import create_criteria
from nncov.runs.reference_fit import fit_criteria
from nncov.studies.audit.activation_cache import ActivationCache
from nncov.studies.audit.suite_sampler import describe_suite
from nncov.studies.audit.verdicts import measure_inflation
from tests.support.awkward import mlp


class Everything(nncov.ShareCriterion):
    name = "everything"

    def hits(self, batch):
        yield "all", nncov.Hits.where(torch.ones(len(batch), 1, dtype=torch.bool))


class Oracle(nncov.ShareCriterion):
    """Cheats: its cells are the kinds of failure."""

    name = "oracle"

    def hits(self, batch):
        kinds = torch.where(batch.labels != batch.predicted, 10 * batch.labels + batch.predicted, -1)
        yield "kinds", nncov.Hits.at(kinds[:, None], 100)


@pytest.fixture(scope="module")
def hard(digits):
    """The demo's suite, with enough failures: every fifth image has lost its top."""
    x, y = digits[2]
    x = x.copy()
    x[::5, :3] = 0
    return x, y


@pytest.fixture(scope="module")
def audited(digits, hard, tmp_path_factory):
    folder, criteria = tmp_path_factory.mktemp("audit"), ["kmnc", "nbc", "nlc", "region", "tknp", Everything, Oracle]
    return folder, nncov.audit(digits[0], hard, train=digits[1], criteria=criteria, suites=60, out=folder)


def test_a_suite_from_the_cache_is_the_suite_measured(digits, hard):
    model, (x, y) = digits[0], hard
    specs = ["nc", "kmnc", "nbc", "tknc", "tknp", "cc", "lsc", "dsc", "nlc", "nlc:greedy=true", "region", "ss"]
    extractor, criteria, profile = (
        ActivationExtractor(model, ModelOptions.parse({})),
        create_criteria(specs),
        nncov.fit(model, digits[1]),
    )
    with extractor.running():
        fit_criteria(extractor, profile, criteria, True)
        cache = ActivationCache(extractor, criteria)
        for part in (slice(300), slice(300, None)):
            cache.add(extractor.reader.open((x[part], y[part])), "")
    for seed in range(2):
        rows = np.random.default_rng(seed).choice(len(x), 230)
        run = nncov.measure(model, (x[rows], y[rows]), profile=profile, criteria=specs)
        assert cache.score(rows) == pytest.approx([result.value for result in run.criteria], rel=2e-3)
        wrong = {(row, a, b) for row, a, b in zip(rows, y[rows], run.table.predicted, strict=True) if a != b}
        found = describe_suite(cache, rows)
        assert (found["failures"], found["kinds"]) == (len(wrong), len({each[1:] for each in wrong}))


def test_the_taus_are_those_of_the_suites(audited):
    result = audited[1]
    columns = {key: np.array([suite[key] for suite in result.suites]) for key in result.suites[0]}
    for entry in (entry for entry in (*result.criteria, *result.controls) if entry["reason"] is None):
        for target in ("failures", "kinds"):
            expected = stats.kendalltau(columns[entry["label"]], columns[target])[0]
            assert entry[target]["value"] == pytest.approx(expected)
            assert entry[target]["low"] - 1e-9 <= expected <= entry[target]["high"] + 1e-9
    assert np.ptp(columns["distinct inputs"]) > result.size / 2 and np.ptp(columns["predicted classes"]) > 2


def test_known_criteria_get_their_verdicts(audited):
    found = {entry["label"]: entry for entry in audited[1].criteria}
    assert audited[1].criteria[0]["label"] == "oracle" and found["oracle"]["kinds"]["value"] == pytest.approx(1)
    # Noise is misclassified, which the oracle takes for failures.
    assert found["oracle"]["inflation"]["invalid"]["inflates"] and found["oracle"]["verdict"] == "inflatable"
    assert (found["everything"]["verdict"], found["everything"]["failures"]["value"]) == ("saturated", None)
    assert found["nbc"]["inflation"]["invalid"]["ratio"] > 2 and not found["region"]["inflation"]["invalid"]["inflates"]
    assert [entry["inflation"]["duplicates"]["gain"] for entry in found.values()] == pytest.approx([0] * 7, abs=1e-9)
    assert not any(entry["inflation"]["duplicates"]["inflates"] for entry in found.values())


def test_apfd_is_that_of_rank(audited, digits, hard):
    assert audited[1].apfd["gini"] == pytest.approx(nncov.rank(digits[0], hard).apfd, abs=1e-3)
    result = nncov.audit(digits[0], hard, train=digits[1], criteria="dsc", suites=20)
    assert result.criteria[0]["apfd"] == pytest.approx(
        nncov.rank(digits[0], hard, by="dsa", train=digits[1]).apfd, abs=1e-3
    )


def test_it_may_recommend_nothing(digits, hard):
    result = nncov.audit(digits[0], hard, criteria=[Everything], suites=20)
    assert result.recommended is None and result.recommendation[0].startswith("None of them")


def test_inflation_by_hand():
    found = measure_inflation({"fresh": [4, 4], "half": [2, 2], "little": [1, 1], "unsure": [-4, 12]})
    assert {kind: (own["ratio"], own["inflates"]) for kind, own in found.items()} == {
        "half": (0.5, True),
        "little": (0.25, False),
        "unsure": (1, False),
    }


def test_each_input_passes_through_the_model_once():
    model, seen = mlp(), []
    x = torch.randn(400, 4)
    model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    counts = []
    for suites in (20, 80):
        seen.clear()
        nncov.audit(model, (x, torch.arange(400) % 3), criteria=["nc", "nlc"], suites=suites, batch_size=50)
        counts.append(sum(seen))
    # The suite, half of it corrupted, 100 noisy and 100 invalid inputs, and the trial passes.
    assert all(800 <= count < 850 for count in counts)


def test_refusals(digits, hard):
    model, (x, y) = digits[0], hard
    right = nncov.measure(model, hard, criteria="nc").table.correct
    few = np.r_[np.flatnonzero(right)[:196], np.flatnonzero(~right)[:4]]
    for data, options, message in [
        (x, {}, "needs labels"),
        ((x[:60], y[:60]), {}, "needs 100 distinct labelled inputs, and there are 60"),
        ((x[:60].repeat(3, 0), y[:60].repeat(3)), {}, "there are 60"),
        (hard, {"size": 200}, "Suites of 200 need 800"),
        ((x[few], y[few]), {}, "needs 10 misclassified inputs, and there are 4 among 200. Give about 500"),
        (hard, {"suites": 5}, "from 20"),
        (hard, {"criteria": "kmnc"}, "train="),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.audit(model, data, **options)


def test_the_command_and_its_report(cli, model_flags, demo, hard, visit, tmp_path):
    np.savez(tmp_path / "hard.npz", x=hard[0], y=hard[1])
    job = ["--profile", demo / "train.profile", "--test", "hard.npz", "--suites", 20, "--out", "audit"]
    code, out, _ = cli("audit", *model_flags, *job)
    result = json.loads((tmp_path / "audit" / "audit.json").read_text())
    assert code == 0 and "Recommendation" in out and len(result["criteria"]) == 12 and len(result["suites"]) == 20
    page = visit(tmp_path / "audit" / "report.html", 375)
    assert result["recommendation"][0] in page.inner_text("main") and page.locator("#audit svg").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
