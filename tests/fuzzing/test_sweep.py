"""Sweeps of models so simple that every value can be worked out by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import nncov
from nncov.data.mutators.text import Case, Typo
from nncov.fuzzing.sweep.conditions import edit_share
from nncov.fuzzing.sweep.intervals import agresti_min_interval
from tests.fixtures import stored
from tests.fuzzing.test_tasks import Threshold
from tests.support.detectors import ColourDetector, make_scenes
from tests.support.pictures import brightness_classifier, textured
from tests.support.tones import RATE, VOCABULARY, ToneReader, speak

FIXTURES = Path(stored.__file__).parent
# The edge between the classes is 127.5, and `Darken` takes 10 levels at each strength. So 4 more inputs fail at each.
MEANS = np.array([133, 143, 153, 163, 173] * 4)
BRIGHT = textured(*MEANS), np.ones(20, int)


class Darken(nncov.Mutator):
    name = "darken"

    def apply(self, images, strength, draws):
        return images - strength * 50 / 255


def sweep(model=None, data=BRIGHT, **options):
    return nncov.fuzz(model or brightness_classifier(0.5), data, sweep=True, **{"mutators": Darken, **options})


def values(result):
    return [point.score.value for point in result.points]


def mean_regressor():
    layer = nn.Linear(144, 1, bias=False)
    nn.init.constant_(layer.weight, 255 / 144)
    return nn.Sequential(nn.Flatten(), layer)


def test_accuracy_intervals_and_tests_against_scipy():
    frame = sweep().to_frame()
    assert frame.value.tolist() == frame.accuracy.tolist() == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0])
    for row, lost in zip(frame[1:].itertuples(), [4, 8, 12, 16, 20], strict=True):
        assert (row.low, row.high) == pytest.approx(stats.binomtest(20 - lost, 20).proportion_ci(method="wilson"))
        assert (row.newly_failing, row.changed_predictions, row.change) == pytest.approx((lost, lost, -lost / 20))
        # Holm's method multiplies the smallest of the five p-values by 5, and the largest by 1.
        assert row.change_p == pytest.approx(stats.binomtest(0, lost).pvalue * lost / 4)


def test_the_paired_interval_covers_the_true_difference():
    draws = np.random.default_rng(0).multinomial(60, [0.03, 0.13, 0.84], 2000)
    intervals = np.array([agresti_min_interval(gained, lost, 60) for gained, lost, _ in draws.tolist()])
    assert 0.94 < ((intervals[:, 0] < -0.1) & (intervals[:, 1] > -0.1)).mean() < 0.975


def test_a_mean_error_on_twenty_inputs_gets_students_interval_and_test():
    targets = MEANS + np.random.default_rng(0).normal(0, 8, 20)
    point = sweep(mean_regressor(), (BRIGHT[0], targets), mutators=[Darken], task="regression").points[0]
    clean, darker = np.abs(MEANS - targets), np.abs(MEANS - 10 - targets)
    assert point.score.metrics["rmse"] == pytest.approx(np.sqrt((darker**2).mean()), rel=1e-4)
    assert point.score.interval == pytest.approx(stats.ttest_1samp(darker, 0).confidence_interval(), rel=1e-3)
    test = stats.ttest_rel(darker, clean)
    assert point.score.change.interval == pytest.approx(test.confidence_interval(), rel=1e-3)
    assert point.score.change.p == pytest.approx(test.pvalue, rel=1e-2)
    assert point.score.change.newly_failing is None


def test_without_labels_the_clean_outputs_take_their_place():
    assert values(sweep(data=textured(133, 100))) == [0.5] * 5
    for task in ("other", "regression"):
        moved = sweep(mean_regressor(), BRIGHT[0], task=task)
        assert moved.metric.name == "output_change" and values(moved) == pytest.approx([10, 20, 30, 40, 50], rel=1e-4)
        kept = sweep(mean_regressor(), BRIGHT[0], task=task, tolerance=25)
        assert (kept.metric.name, values(kept), kept.warnings) == ("agreement", [1, 1, 0, 0, 0], ())
    partly = sweep(data=(textured(133, 100, 100), [1, 0, -1]))
    assert (partly.scored_inputs, values(partly)) == (2, [0.5] * 5)


def test_two_models_get_the_same_mutants_whatever_the_batch_and_the_other_mutators():
    both = sweep(against=brightness_classifier(117.5 / 255), mutators=[Darken, "snow", "shift"])
    alone = sweep(brightness_classifier(117.5 / 255), mutators=["snow"], batch_size=3)
    pairs = [(point.fingerprint, point.against.value) for point in both.series["snow"]]
    assert pairs == [(point.fingerprint, point.score.value) for point in alone.points]
    assert sweep(mutators="snow", seed=1).points[0].fingerprint != pairs[0][0]
    differences = [(point.difference.value, point.difference.newly_failing) for point in both.series["darken"]]
    assert differences == [(pytest.approx(-0.2), 4)] * 5
    with pytest.raises(nncov.NncovError, match="with 3 classes"):
        sweep(against=brightness_classifier(0.3, 0.6))


@pytest.mark.parametrize(
    ("limits", "passed"),
    [
        ({"fail_under": "darken@0.4=60%"}, True),
        ({"fail_under": "darken@0.4=61%"}, False),
        ({"fail_under": ["darken=0", "accuracy=0.9"]}, True),
        ({"fail_under": "colour_cast=0"}, False),  # It cannot change a grey image, so nothing was tested.
        ({"max_drop": "@0.2=0.2"}, True),
        ({"max_drop": 0.99}, False),
        ({"max_regression": 0.2, "against": brightness_classifier(117.5 / 255)}, True),
        ({"max_regression": 0.19, "against": brightness_classifier(117.5 / 255)}, False),
    ],
)
def test_gates(limits, passed):
    assert sweep(mutators=[Darken, "colour_cast"], **limits).passed is passed


def test_gates_on_an_error_are_upper_limits_and_may_be_relative():
    data = BRIGHT[0], MEANS + 10.0
    result = sweep(mean_regressor(), data, task="regression", fail_under="rmse=59", max_drop="@0.2=101%")
    assert [(gate.name, round(gate.value, 2), gate.passed) for gate in result.gates] == [
        ("clean rmse", 10, True),
        ("rmse under darken", 60, False),
        ("mae under darken up to 0.2", 1, True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_under": "fog=0.5"}, "names 'fog', which this sweep does not have"),
        ({"fail_under": "darken@0.5=0.5"}, "names no strength"),
        ({"max_drop": 5}, "Write 0.05 or 5%"),
        ({"max_regression": 0.1}, "Name the second"),
        ({"mutators": "colour_cast"}, "No input was changed by colour_cast"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(nncov.NncovError, match=message):
        sweep(**options)


def test_options_of_the_other_mode():
    assert [warning.code for warning in sweep(budget=5).warnings] == ["unused-option"]
    with pytest.raises(nncov.UsageError, match="gate on a sweep"):
        nncov.fuzz(brightness_classifier(0.5), BRIGHT, max_drop=0.1)


def test_masks_and_boxes_move_with_their_images():
    images = np.full((3, 20, 24), 20, np.uint8)
    images[:, 8:14, 6:12] = 230
    masks = (images > 128).astype(np.uint8)
    options = {"task": "segmentation", "mutators": "shift:most=0.25"}
    assert values(sweep(Threshold(), (images, masks), **options)) == [1] * 5
    assert min(values(sweep(Threshold(6), (images.repeat(3, 0), masks.repeat(3, 0)), **options))) < 1
    unmoved = sweep(Threshold(), images, task="other", mutators="shift")
    assert "outputs-not-moved" in [warning.code for warning in unmoved.warnings]
    boxes = sweep(ColourDetector(), make_scenes(3, level=160), task="detection", mutators=["shift", Darken])
    assert boxes.metric.name == "map" and values(boxes) == pytest.approx([1] * 8 + [0] * 2)
    assert not boxes.warnings


def test_word_errors_of_clips():
    class Mute(nncov.AudioMutator):
        name = "mute"
        graded = False

        def apply(self, samples, rate, strength, draws):
            return 0 * samples

    data = [(speak(text), text) for text in ("ab", "ba")]
    result = sweep(ToneReader(), data, mutators=Mute, task="transcription", classes=VOCABULARY, sampling_rate=RATE)
    assert (result.metric.name, result.clean.score.value, values(result)) == ("wer", 0, [1])
    # Two inputs that fare alike give no interval, and move the same way by chance half of the time.
    assert (result.points[0].score.interval, result.points[0].score.change.p) == (None, 0.5)


def test_every_category_is_tried_on_all_rows(tmp_path):
    def score(rows):
        return rows.age - 40 + 10 * (rows.sex == "m") + 5 * (rows.town == "<b>")

    def encode(rows):
        return torch.tensor(score(rows).to_numpy(float), dtype=torch.float32)[:, None]

    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])
    table = pd.DataFrame({"age": np.arange(20, 50) + 0.5, "sex": list("fm") * 15, "town": ["a", "<b>", "c"] * 10})
    labels = table.age > 35
    options = {"encode": encode, "label": "label", "free": "sex,town", "mutators": None}
    result = sweep(layer, table.assign(label=labels.astype(int)), out=tmp_path, **options)

    clean = score(table) > 0
    for point in [*result.series["category in sex"], *result.series["category in town"]]:
        answers = score(table.assign(**{point.column: point.category})) > 0
        expected = (answers == labels).mean(), (answers != clean).sum(), answers.mean()
        assert (point.score.value, point.score.changed_predictions, point.score.mean_prediction) == expected
    answers = np.array([score(table.assign(sex=sex, town=town)) > 0 for sex in "fm" for town in ("a", "<b>")])
    (worst,) = result.series["any category in sex, town"]
    assert worst.score.value == (answers == labels.to_numpy()).all(0).mean()
    assert worst.score.changed_predictions == (answers.any(0) & ~answers.all(0)).sum()
    assert (len(result.points), len(result.series["step in age"])) == (11, 5)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;" in page and "town <b>" not in page


def test_texts_count_only_real_changes_and_pairs_stay_consistent():
    seen = []

    def encode(rows):
        seen.extend(zip(rows.a, rows.b, strict=True))
        return torch.tensor([[float("Anna" in text)] for text in rows.a])

    layer = nn.Linear(1, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0], [2.0]]), torch.tensor([1.0, 0.0])
    pairs = pd.DataFrame({"a": ["Anna sings.", "It rains."], "b": ["Anna is heard.", "It is wet."], "label": [1, 0]})
    result = sweep(layer, pairs, encode=encode, text=["a", "b"], mutators=["name", "place"])
    assert [(point.changed_inputs, point.score.value) for point in result.points] == [(1, 0.5)] * 5 + [(0, 1)] * 5
    swapped = [pair for pair in seen if "sings" in pair[0] and "Anna" not in pair[0]]
    assert len(swapped) == 1 and swapped[0][0].split()[0] == swapped[0][1].split()[0]


@given(st.integers(1, 12), st.tuples(*[st.floats(0, 0.9999)] * 4))
def test_a_strength_is_the_share_of_places_that_are_edited(count, draws):
    words = ["wonderful"] * count + ["never", "17"]
    for edit in (Typo(), Case()):
        edited = set()
        for fifths in range(1, 6):
            now = set(enumerate(edit_share(edit, " ".join(words), fifths / 5, draws).split())) - set(enumerate(words))
            assert edited <= now and len(now) == -(-fifths * count // 5)
            edited = now


def test_the_stored_sweep_opens_and_its_checkpoint_resumes(tmp_path):
    old = nncov.Sweep.load(FIXTURES / "sweep-1")
    # The images of means 140 and 130 fall below the edge at once, and that of 120 rises above it.
    assert values(old)[:6] == [0.5] * 5 + [0.75] and not old.passed
    shutil.copytree(FIXTURES / "sweeping-1", tmp_path / "out")
    done = []
    resumed = stored.sweep(tmp_path / "out", lambda stage, count, total: done.append((stage, count)))
    assert min(count for stage, count in done if stage == "Sweep") > 20
    assert values(resumed) == values(old) and resumed.gates == old.gates and len(resumed.examples) == 2
    assert nncov.Sweep.load(tmp_path / "out").to_dict() == resumed.to_dict()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "sweep.json", "sweep.svg"]

    shutil.copytree(FIXTURES / "sweeping-1", tmp_path / "other")
    with pytest.raises(nncov.NncovError, match=r"differ in .*the mutators"):
        sweep(out=tmp_path / "other", resume=True)
    for content, message in [({**old.to_dict(), "format": 2}, "newer nncov"), ({"format": 1}, "damaged")]:
        (tmp_path / "bad.json").write_text(json.dumps(content))
        with pytest.raises(nncov.NncovError, match=message):
            nncov.Sweep.load(tmp_path / "bad.json")


def test_the_command(cli):
    np.savez("test.npz", x=BRIGHT[0], y=BRIGHT[1])
    Path("net.py").write_text("from tests.support.pictures import brightness_classifier as b\nnet = b(0.5)\n")
    Path("nncov.toml").write_text("max-drop = 0.0\n")  # At the top level, this is meant for diff.
    command = ["fuzz", "--sweep", "--model", "net.py:net", "--test", "test.npz", "--mutator", "low_light:sd=0"]
    code, out, err = cli(*command, "--fail-under", "50%", "--junit", "gates.xml", "--no-samples")
    assert code == 3 and "Clean accuracy 100.0% (83.9 to 100.0%) on 20 inputs" in out
    assert "accuracy under low_light is 0%, below the required 50%" in err
    assert 'failures="1"' in Path("gates.xml").read_text() and "<img" not in Path("nncov-sweep/report.html").read_text()
    code, out, _ = cli(*command, "--json", "-")
    assert code == 0 and [point["strength"] for point in json.loads(out)["sweep"]] == [0.2, 0.4, 0.6, 0.8, 1]
    assert Path("nncov-sweep/report.html").read_text().count("<img") == 6
    code, _, err = cli(*command, "--out", ".")
    assert code == 1 and "already holds" in err


def test_a_multilabel_model_gets_its_own_metric():
    labels = np.tile([0, 1], (20, 1))
    model = brightness_classifier(0.5)
    model[1].bias.data[0] = -1
    result = sweep(model, (BRIGHT[0], labels), task="multilabel")
    assert result.metric.name == "f1" and values(result) == pytest.approx([2 * n / (20 + n) for n in (16, 12, 8, 4, 0)])


def test_tags_follow_their_words_when_a_sentence_is_added():
    def encode(texts):
        flags = [torch.tensor([float(word in ("Bobbie", "Tuesday")) for word in text.split()]) for text in texts]
        return nn.utils.rnn.pad_sequence(flags, batch_first=True)[..., None]

    layer = nn.Linear(1, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0], [2.0]]), torch.tensor([1.0, 0.0])
    data = [("we met Bobbie there", ["O", "O", "B-PER", "O"])]
    result = sweep(layer, data, encode=encode, task="tokens", classes=["O", "B-PER"], mutators=["sentence", "typo"])
    assert values(result) == [0] * 5 + [1] * 5
