import json
import signal

import numpy as np
import pytest
import torch

import nncov
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.data.records import Records
from nncov.fuzzing.search import Search
from nncov.studies import fuzzing, suite_orderings
from nncov.studies.common.perturbations import choose_perturber
from nncov.studies.common.suite_scorer import SuiteScorer
from tests.support.awkward import mlp
from tests.support.studying import preset_jobs, tasks_run


@pytest.fixture(scope="module")
def diversity(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diversity")
    return folder, nncov.study("diversity", folder, preset="smoke")


def test_a_scorer_gives_what_measuring_gives(digits):
    model, (train, _), (x, _) = digits
    train, specs = train[:250], ["nc:threshold=0.99", "kmnc", "tknp", "cc", "dsc", "nlc", "nlc:greedy=true", "vv"]
    extractor = ActivationExtractor(model, ModelOptions.parse({}))
    with extractor.running():
        scorer = SuiteScorer(extractor, extractor.reader.open(train, "train"), specs)
        # The first suite must leave nothing behind.
        rows = [scorer.score(extractor.reader.open(part).batches(None)).rows for part in (x[200:], x[:150])][1]
    found = {(row["criterion"], row["start"]): row["value"] for row in rows}
    alone = nncov.measure(model, x[:150], train=train, criteria=[*specs, "nlc:greedy=true,prior=true"])
    assert [found[spec, "empty"] for spec in specs] == pytest.approx([r.value for r in alone.criteria[:-1]], rel=1e-5)
    before, after = (
        nncov.measure(model, suite, train=train, criteria=["kmnc", "nlc"]) for suite in (train, np.r_[train, x[:150]])
    )
    for name in ("kmnc", "nlc"):
        assert found[name, "reference"] == pytest.approx(after[name].value - before[name].value, abs=1e-4)
    assert found["nlc:greedy=true", "reference"] == pytest.approx(alone.criteria[-1].details["increase"], abs=1e-4)
    assert ("dsc", "reference") not in found and found["kmnc", "reference"] > 0.01


def test_the_papers_noise_is_clamped_after_normalisation():
    extractor = ActivationExtractor(
        "zoo:cifar-resnet20", ModelOptions.parse({"mean": 0.5, "std": (0.1, 0.2, 0.4), "device": "cpu"})
    )
    batch = Batch(torch.full((8, 32, 32, 3), 255, dtype=torch.uint8), torch.arange(8))
    with extractor.running():
        perturber, rng = choose_perturber(extractor, batch), np.random.default_rng(0)
        noise = extractor.runner.prepare(perturber.perturb_as_in_paper(batch, rng)) - extractor.runner.prepare(batch)
    # A standard normal value lies beyond 0.2 with probability 0.8415.
    assert noise.abs().amax((0, 2, 3)).tolist() == pytest.approx([0.2] * 3, abs=1e-4)
    assert (noise.abs() > 0.1999).float().mean() == pytest.approx(0.8415, abs=0.01)


def test_texts_and_rows_keep_what_they_should():
    rng, extractor = np.random.default_rng(0), ActivationExtractor(mlp(), ModelOptions.parse({}))
    texts = Batch.of_records(Records.of_texts(["alpha bravo charlie delta echo foxtrot"] * 20), torch.arange(20))
    words, perturber = texts.records.rows[0][0].split(), choose_perturber(extractor, texts)
    shuffled = [text.split() for (text,) in perturber.perturb_as_in_paper(texts, rng).records.rows]
    assert all(sorted(own) == words for own in shuffled) and len(set(map(tuple, shuffled))) > 15
    typed = [text for (text,) in perturber.corrupt(texts, rng).records.rows]
    assert {"".join(sorted(text)) for text in typed} == {"".join(sorted(" ".join(words)))} and len(set(typed)) > 5
    assert not {word for (text,) in perturber.make_invalid(texts, rng).records.rows for word in text.split()} & set(
        words
    )
    table = Batch.of_records(
        Records(("age", "job"), [(10 * n, f"job {n}") for n in range(20)], False), torch.arange(20)
    )
    ages, jobs = zip(*choose_perturber(extractor, table).perturb_as_in_paper(table, rng).records.rows, strict=True)
    # The ages have a standard deviation of 57.7.
    assert list(jobs) == table.records.column(1) and max(abs(age - 10 * n) for n, age in enumerate(ages)) == 12


def test_the_suites_of_the_diversity_study(diversity):
    result = diversity[1]
    suites = {(r["kind"], r["suite"]): (r["inputs"], r["sources"]) for r in result.rows if r["suite"] != "graded"}
    for kind in ("images", "text"):
        assert [suites[kind, name] for name in ("test", "x10", "x1")] == [(60, 60), (600, 6), (60, 6)]
    made = {r["suite"]: (r["inputs"], r["classes"]) for r in result.rows if r["kind"] == "generator"}
    assert (made["full"], made["classes/2"], made["classes/10"], made["inputs/10"][0]) == ((60, 10), (30, 5), (6, 1), 6)
    graded = [row for row in result.rows if row["suite"] == "graded"]
    assert {row["inputs"] for row in graded} == {30} and {2, 3, 10, 30} <= {row["sources"] for row in graded}
    verdicts = {(v["model"], v["criterion"], v["start"]): v["passes"] for v in result.tables["verdicts"]}
    assert verdicts["Generator", "dsc", "empty"] is None and not result.failures
    tau = {(r["model"], r["criterion"], r["against"]): r for r in result.tables["graded"] if r["start"] == "empty"}
    assert tau["LeNet-1", "region", "sources"]["low"] > 0.3


def test_verdicts_by_hand():
    values = {"right": [(3, 2, 1), (3, 2, 1)], "tied": [(3, 2, 1), (3, 2, 2)], "full": [(1, 1, 1), (1, 1, 1)]}
    values["fooled"] = [(2, 3, 1), (3, 1, 2)]
    rows = [
        {"model": "m", "kind": "images", "criterion": name, "start": "empty", "repeat": at, "suite": suite, "value": v}
        for name, repeats in values.items()
        for at, own in enumerate(repeats)
        for suite, v in zip(("test", "x10", "x1"), own, strict=True)
    ]
    verdicts = suite_orderings.present_diversity(rows, "kendall").tables["verdicts"]
    found = {v["criterion"]: (v["passes"], v["leads"]) for v in verdicts}
    assert found == {"right": (2, 2), "tied": (1, 2), "full": (None, None), "fooled": (0, 1)}


def test_faults(tmp_path):
    result = nncov.study("faults", tmp_path, preset="smoke")
    wrong = {(row["suite"], row["repeat"]): row["wrong"] for row in result.rows}
    assert {row["inputs"] for row in result.rows} == {40} and not result.failures
    assert all(wrong[attack, repeat] > wrong["clean", repeat] + 10 for attack in ("pgd", "cw") for repeat in (0, 1))
    assert {verdict["test"] for verdict in result.tables["verdicts"]} == {"pgd", "cw"}


def test_fuzzing_and_then_one_more_guide(tmp_path):
    result = nncov.study("fuzzing", tmp_path, preset="smoke")
    spent = {row["guide"]: row["value"] for row in result.rows if row["metric"] == "evaluations"}
    assert spent == dict.fromkeys(["none", "kmnc", "tknp", "dsc", "nlc:greedy=true", "vv", "margin"], 400)
    assert len({row["value"] for row in result.rows if (row["metric"], row["repeat"]) == ("failures", 0)}) > 2
    assert tasks_run("fuzzing", tmp_path, preset="smoke", plan={"extra-criteria": ["nbc"]})[0] == 2


def test_guides_are_compared_within_a_repeat():
    found = {"none": (10, 100), "nc": (20, 300)}
    rows = [
        {"model": "m", "guide": guide, "repeat": repeat, "metric": "distinct_failures", "value": value}
        for guide, own in found.items()
        for repeat, value in enumerate(own)
    ]
    assert [(row["mean"], row["ratio"]) for row in fuzzing.present(rows).tables["summary"]] == [(55, 1), (160, 2.5)]


def test_an_interrupted_campaign_is_no_finished_task(tmp_path, monkeypatch):
    play = Search.run_round

    def interrupted(self, *arguments):
        signal.raise_signal(signal.SIGINT)
        return play(self, *arguments)

    monkeypatch.setattr(Search, "run_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        nncov.study("fuzzing", tmp_path, preset="smoke")
    names = [json.loads(file.read_text())["name"] for file in tmp_path.glob("tasks/*.json")]
    assert sorted(name.split()[0] for name in names) == ["fit", "train"]


def test_your_own_model_and_what_is_refused(cli, demo, model_flags, tmp_path):
    job = ["study", "diversity", "--preset", "smoke", *model_flags, "--train", demo / "train.npz"]
    assert cli(*job, "--test", demo / "full.npz", "-c", "tknc:k=1", "--out", "a")[1].count("tknc:k=1") == 2
    code, _, err = cli(*job, "--test", demo / "full.npz", "--limit", 20, "--out", "b")
    assert code == 1 and "needs 40" in err
    plan = {"models": [{"model": "zoo:lstm:width=4", "data": "reviews"}]}
    (reviews := tmp_path / "reviews.txt").write_text("a good film\na bad film\n" * 9)
    plan["data"] = {"reviews": {"train": reviews, "test": reviews}}
    for name in ("faults", "fuzzing"):
        assert "these are texts" in str(nncov.study(name, tmp_path / name, preset="smoke", plan=plan).failures)


@pytest.mark.parametrize(("name", "count"), [("diversity", 7), ("faults", 4), ("fuzzing", 3 * (3 * 18 + 14))])
def test_the_full_presets_find_their_data(name, count):
    tasks = preset_jobs(name, "cpu")
    assert len({task.key for task in tasks}) == count


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (375, "dark")])
def test_the_report(diversity, visit, width, scheme):
    page = visit(diversity[0] / "report.html", width, scheme)
    assert page.locator("#verdicts svg").count() == 2 and page.locator("#graded-paper svg").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") <= width
