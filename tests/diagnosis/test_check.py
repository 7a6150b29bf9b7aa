"""`check` finds what was planted, says what it could not answer, and gates on its findings."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import nncov
from nncov.diagnosis.analysis import diagnose
from tests.support import outside
from tests.support.planted import sides, sides_classifier

MODEL = sides_classifier()
CLEAN = sides(400, 1)
DARK = sides(400, 2, dark=80)
TRAIN = sides(300, 3)
DARK_ROWS = np.arange(80)


def check(test, **keywords):
    return nncov.check(MODEL, test, criteria="nc", **keywords)


def codes(diagnosis):
    return {warning.code for warning in diagnosis.warnings}


def f1(found, planted):
    return 2 * len(np.intersect1d(found, planted)) / (len(found) + len(planted))


@pytest.fixture(scope="module")
def weak():
    return check(DARK, train=TRAIN, new=sides(200, 4, dark=100)[0], fail_on="slices,leaks")


def test_dark_images_are_a_blind_spot_that_darkening_reproduces(weak):
    blind_spot = weak.slices[0]
    failures = np.flatnonzero(DARK[1][:80] == 1)
    assert np.isin(failures, blind_spot.inputs).mean() > 0.9 and np.isin(blind_spot.inputs, DARK_ROWS).mean() > 0.9
    assert blind_spot.is_blind_spot and blind_spot.error_rate > 0.4 and blind_spot.rest_error_rate < 0.02
    assert "darker" in blind_spot.description
    assert (blind_spot.cause.change, blind_spot.cause.reproduces, blind_spot.cause.accuracy_before) == (
        "darkening",
        True,
        1,
    )
    headline = weak.headlines[0]
    assert headline.kind == "slice" and len(weak.headlines) <= 5
    assert all(example.index < 80 and example.thumbnail for example in headline.examples)
    assert all(example.index not in blind_spot.inputs and example.thumbnail for example in headline.counterexamples)
    assert [(gate.name, gate.passed) for gate in weak.gates] == [("slices", False), ("leaks", True)]


def test_a_diagnosis_has_all_that_a_run_has(weak):
    run = nncov.measure(MODEL, DARK, train=TRAIN, criteria="nc")
    measured = nncov.report(run).to_dict()
    checked = json.loads(json.dumps(weak.to_dict(), allow_nan=False))
    assert weak["nc"].value == run["nc"].value and weak.accuracy == 1 - DARK[1][:80].sum() / 400
    assert measured.keys() <= checked.keys() and checked["criteria"] == measured["criteria"]
    assert {"inputs", "error_rate", "rest_error_rate", "p", "layers", "description"} <= checked["slices"][0].keys()
    assert (checked["new"]["inputs"], checked["new"]["differs"]) == (200, True)
    assert weak.to_frame().sentence.tolist() == [headline.sentence for headline in weak.headlines]
    assert run._diagnosis_data is None


def test_a_gap_in_new_data_gives_labelled_tests(tmp_path):
    diagnosis = check(CLEAN, new=DARK[0], tests_out=tmp_path / "tests.npz", fail_on=["gaps", "shift"])
    gap = diagnosis.gaps[0]
    assert gap.source == "new" and f1(gap.inputs, DARK_ROWS) > 0.95 and "darker" in gap.description
    assert not any(gate.passed for gate in diagnosis.gates)
    tests = np.load(tmp_path / "tests.npz")
    assert len(tests["x"]) > 100 and tests["x"].mean() == pytest.approx(DARK[0][:80].mean(), rel=0.2)
    assert tests["y"].tolist() == CLEAN[1][tests["source"]].tolist()


def test_a_gap_in_the_training_data_and_leaks_beyond_its_sample(monkeypatch):
    monkeypatch.setattr("nncov.runs.input_set_builder.TRAINING_SAMPLE", 250)
    test = tuple(np.concatenate([clean, dark[-30:]]) for clean, dark in zip(CLEAN, DARK, strict=True))
    diagnosis = check(test, train=DARK)
    assert [(leak.test, leak.train) for leak in diagnosis.leaks] == [(400 + at, 370 + at) for at in range(30)]
    assert diagnosis.headlines[0].kind == "leaks" and all(
        copy.thumbnail for copy in diagnosis.headlines[0].counterexamples
    )
    assert diagnosis.gaps[0].source == "train" and np.isin(diagnosis.gaps[0].inputs, DARK_ROWS).mean() > 0.9
    assert any("sample of 250" in limit for limit in diagnosis.limits)


def test_without_a_finding_it_says_what_could_have_been_found():
    diagnosis = check(CLEAN, train=TRAIN, new=sides(300, 5)[0], fail_on="slices,gaps,leaks,shift")
    assert diagnosis.passed and not diagnosis.headlines
    assert sum("would most likely have been" in limit for limit in diagnosis.limits) == 3
    assert "too-few-failures" in codes(diagnosis)


def test_duplicates_wrong_labels_and_the_users_groups():
    images, labels = (array.copy() for array in CLEAN)
    images[7], labels[7] = images[3], 1 - labels[3]
    cameras = pd.DataFrame({"camera": ["a"] * 100 + ["b"] * 300})
    values = check((images, labels), metadata=cameras, slice_by="camera").to_dict()
    assert values["duplicates"] == values["conflicting_duplicates"] == [[3, 7]]
    assert [(suspect["index"], suspect["proposed"]) for suspect in values["suspect_labels"]] == [(7, labels[3])]
    assert [(group["value"], group["size"], group["error_rate"]) for group in values["groups"]] == [
        ("a", 100, 0.01),
        ("b", 300, 0),
    ]


def test_the_command_writes_lists_with_file_names_and_exits_with_3(cli, tmp_path):
    names = [f"{label}/{at:03}.png" for at, label in enumerate(DARK[1])]
    for name, image in zip(names, DARK[0], strict=True):
        (tmp_path / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "test" / name)
    flags = ["--model", "tests.support.planted:sides_classifier", "--test", "test", "--out", "run", "--csv", "lists"]
    code, _, errors = cli("check", *flags, "--fail-on", "slices", "--junit", "junit.xml", "--json", "first.json")
    assert code == 3, errors
    assert 'type="fail-on"' in (tmp_path / "junit.xml").read_text()
    rows = list(csv.DictReader((tmp_path / "lists/slices.csv").open()))
    assert np.isin([row["name"] for row in rows if row["slice"] == "0"], names[:80]).mean() > 0.9
    first = json.loads((tmp_path / "first.json").read_text())
    assert first["slices"][0]["cause"]["reproduces"]
    pd.DataFrame({"file": names, "light": ["night"] * 80 + ["day"] * 320})[:-1].to_csv("light.csv", index=False)
    _, output, _ = cli("check", *flags[:4], "--metadata", "light.csv", "--no-samples", "--json", "-")
    assert ".png" not in output and json.loads(output)["groups"][0]["size"] == 80
    for command in ("check", "report"):
        code, output, _ = cli(command, "run", "--json", "-")
        assert code == 0 and json.loads(output)["slices"] == first["slices"]


def test_a_table_and_new_rows_without_the_label_column(tmp_path):
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2))
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(1200, 3)).round(4), columns=["a", "b", "c"])
    rows.loc[:119, "c"] += 8
    rows.loc[600:719, "a"] -= 8
    predicted = model(torch.tensor(rows.to_numpy()).float()).argmax(1).numpy()
    rows[:600].assign(outcome=predicted[:600] ^ (np.arange(600) < 120)).to_csv(tmp_path / "test.csv", index=False)
    rows[600:].to_csv(tmp_path / "new.csv", index=False)
    diagnosis = nncov.check(model, tmp_path / "test.csv", label="outcome", new=tmp_path / "new.csv", slice_by="c")
    assert f1(diagnosis.slices[0].inputs, np.arange(120)) > 0.9 and diagnosis.slices[0].description.startswith("c ")
    assert f1(diagnosis.gaps[0].inputs, np.arange(120)) > 0.9 and diagnosis.gaps[0].description.startswith("a ")
    assert diagnosis.groups[0].error_rate == 1 and any("only 2 measured layers" in limit for limit in diagnosis.limits)


def test_texts_with_a_negation_are_a_slice(tmp_path):
    words = ["", "good", "bad", "not", *(f"word{letter}" for letter in "abcdefghijklmnopqrst")]

    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding.from_pretrained(torch.eye(len(words)), padding_idx=0)
            self.hidden = nn.Linear(len(words), 24)
            self.output = nn.Linear(24, 2)

        def forward(self, tokens):
            counts = torch.stack([(tokens == 2).sum(1), (tokens == 1).sum(1)], 1)
            return 5 * counts + 0.01 * self.output(self.hidden(self.embedding(tokens))[:, 0])

    def encode(texts):
        tokens = [torch.tensor([words.index(word) for word in text.split()]) for text in texts]
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True)

    random = np.random.default_rng(0)
    is_good, is_negated = random.integers(2, size=600), np.arange(600) < 90
    fillers = [" ".join(random.choice(words[4:], random.integers(4, 8))) for _ in range(600)]
    texts = [
        f"{filler} {'not ' * bool(negated)}{words[2 - good]}"
        for filler, negated, good in zip(fillers, is_negated, is_good, strict=True)
    ]
    test = pd.DataFrame({"text": texts, "label": is_good ^ is_negated})
    found = nncov.check(Bag(), test, encode=encode, text="text").slices[0]
    assert f1(found.inputs, np.arange(90)) > 0.9 and ("negation" in found.description or "not" in found.description)
    assert all(" not " in example.name for example in found.examples)
    nncov.check(Bag(), test, encode=encode, text="text", samples=False, out=tmp_path / "run", json=tmp_path / "json")
    assert b"worda" not in (tmp_path / "run").read_bytes() + (tmp_path / "json").read_bytes()


def test_no_samples_keeps_no_pixels(tmp_path):
    profile = nncov.fit(MODEL, TRAIN)
    diagnosis = check(DARK, profile=profile, new=CLEAN[0], samples=False, out=tmp_path / "run")
    assert diagnosis.slices and b"JFIF" not in (tmp_path / "run").read_bytes()
    stored = nncov.Run.load(tmp_path / "run")._diagnosis_data
    assert [input_set.properties.signatures for input_set in stored.input_sets.values()] == [None] * 3


@pytest.mark.parametrize(
    ("test", "keywords", "code"),
    [
        (sides(25, 0, dark=5), {}, "too-few-inputs"),
        (sides(1, 0), {"train": sides(2, 1), "new": sides(1, 2)[0]}, "too-few-inputs"),
        (DARK[0], {}, "slices-need-labels"),
        (DARK[0], {"task": "other", "new": CLEAN[0]}, "slices-need-classes"),
        (CLEAN, {"new": CLEAN[0][:0]}, "new-data-unusable"),
        (CLEAN, {"new": np.zeros((50, 9, 9), np.uint8)}, "new-data-unusable"),
        (CLEAN, {"new": ["a text", "and another"]}, "new-data-unusable"),
    ],
)
def test_what_cannot_be_answered_is_said_and_the_rest_is_given(test, keywords, code, tmp_path):
    diagnosis = check(test, out=tmp_path / "run", html=tmp_path / "html", json=tmp_path / "json", **keywords)
    (message, *_) = [warning for warning in diagnosis.warnings if warning.code == code]
    assert message in diagnosis.limits and diagnosis["nc"].value is not None
    assert nncov.check(tmp_path / "run").limits == diagnosis.limits


def test_new_inputs_that_give_nan_are_counted():
    new = CLEAN[0][:, None].astype(np.float32) / 255
    new[:3] = np.nan
    assert "3 new inputs gave NaN" in " ".join(check(TRAIN, new=new).warnings)


def test_a_model_without_a_suite_is_not_taken_for_a_run():
    with pytest.raises(nncov.UsageError, match="Give both model= and test="):
        nncov.check("zoo:digits-cnn")


def test_a_gate_on_what_could_not_be_looked_for_fails():
    assert not check(DARK[0], fail_on="slices").passed
    assert not check(CLEAN, train=TRAIN, new=CLEAN[0][:0], fail_on="gaps").passed


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fail_on": "leak"}, "Did you mean 'leaks'"),
        ({"fail_on": "leaks"}, "train= or profile="),
        ({"fail_on": "shift"}, "Give new="),
        ({"new": "absent.npz"}, "absent.npz"),
        ({"metadata": "absent.csv"}, "absent.csv"),
        ({"tests_out": "tests.csv"}, ".npz"),
    ],
)
def test_a_slip_is_refused_before_the_model_runs(keywords, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.check(nn.Module(), CLEAN, **keywords)


def test_the_rule_of_a_slice_applies_to_another_run(weak):
    other = check(sides(100, 9, dark=50))
    members = np.flatnonzero(diagnose(weak).slices[0].rule.contains(other.data.test.features))
    assert len(members) > 15 and (members < 50).mean() > 0.9


def test_a_fifth_of_cifar_taken_at_night_is_one_blind_spot(resnet20):
    data = np.load(outside.shared("data/cifar10/test.npz"))
    images = data["x"][:2000]
    images[:400] //= 4
    diagnosis = nncov.check(resnet20, (images, data["y"][:2000]), criteria="nc")
    night = diagnosis.slices[0]
    assert f1(night.inputs, np.arange(400)) > 0.9 and night.is_blind_spot and night.cause.reproduces
    assert night.description.startswith("darker") and diagnosis.headlines[0].position == 0


def test_a_gap_has_its_true_share_of_new_data_that_contains_the_test_set():
    new = np.concatenate([CLEAN[0], sides(100, 5, dark=100)[0]])
    gap = check(CLEAN, new=new).gaps[0]
    assert f1(gap.inputs, np.arange(400, 500)) > 0.9
    assert gap.interval[0] < 100 / 500 < gap.interval[1]
