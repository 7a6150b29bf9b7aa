"""These test what `attack` and `defence` count and measure, on awkward models and bad input too."""

import copy
import io
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import jensenshannon
from skimage.metrics import structural_similarity
from torch import nn

import nncov
from nncov.adversarial import stats
from tests.fixtures import stored
from tests.support.awkward import Wired, mlp
from tests.support.hostile import HOSTILE
from tests.support.pictures import brightness_classifier, textured

EDGE = 127.5 / 255


def test_robust_accuracy_success_and_the_worst_case():
    x, y = textured(*[125] * 18, *[110] * 7, *[60] * 65, *[200] * 10), np.zeros(100, int)

    def darkest_only(model, x, y):
        return x + 0.3 * (x.mean((1, 2, 3), keepdim=True) < 0.3)

    result = nncov.attack(brightness_classifier(EDGE), (x, y), attacks=["fgsm:eps=4/255", darkest_only])
    first = result.attacks[0]
    assert (result.correct, first.robust_accuracy, first.metrics["mr"]) == (90, 72 / 100, 18 / 90)
    assert (result.attacks[1].robust_correct, result.robust_correct) == (25, 7)
    assert result.curves["inf"] == {"budgets": [0, 4 / 255], "accuracy": [0.9, 0.72]}
    targeted = nncov.attack(brightness_classifier(EDGE), x, attacks="bim:eps=20/255,target=1").attacks[0]
    assert (targeted.attacked, targeted.successes, targeted.robust_correct) == (90, 25, 75)


def test_several_budgets_make_one_curve_at_any_batch_size(digits):
    state, job = torch.get_rng_state(), {"attacks": "pgd:steps=5", "eps": [0.2, 0.05, 0.1], "limit": 270}
    first, second = (nncov.attack(digits[0], digits[2], batch_size=size, **job) for size in (None, 37))
    assert np.array_equal(first.examples.x, second.examples.x) and torch.equal(state, torch.get_rng_state())
    assert first.curves["inf"]["budgets"] == [0, 0.05, 0.1, 0.2] and first.inputs == 270
    assert first.curves["inf"]["accuracy"][1:] == pytest.approx(
        sorted(a.robust_accuracy for a in first.attacks)[::-1], abs=0.01
    )
    change = np.abs(first.examples.x.astype(int) - digits[2][0][first.examples.source]).max((1, 2))
    assert set(change.tolist()) == {12, 25, 51} and all(
        p.requires_grad and p.grad is None for p in digits[0].module.parameters()
    )


def test_every_metric_against_its_definition():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 3)).eval()
    pixels = np.random.default_rng(0).integers(0, 256, (30, 12, 12, 3), dtype=np.uint8)
    pixels[:, :4] = 90
    result = nncov.attack(model, pixels, attacks="fgsm:eps=5/255")
    found, examples = result.attacks[0].metrics, result.examples

    def answers(images):
        return model(torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255).softmax(1).detach().numpy()

    def compressed(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=90)
        return np.asarray(Image.open(file))

    p, new, old = answers(examples.x), examples.x / 255, pixels[examples.source] / 255
    blurred = (
        ndimage.gaussian_filter(examples.x.astype(float), (0, 0.5, 0.5, 0), mode="nearest").round().astype(np.uint8)
    )
    spread = ndimage.generic_filter(old, np.nanstd, (1, 3, 3, 1), mode="constant", cval=np.nan)
    expected = {
        "acac": p.max(1),
        "actc": p[np.arange(len(p)), examples.y],
        "nte": np.diff(np.sort(p))[:, -1],
        "ass": [structural_similarity(a, b, data_range=1, channel_axis=2) for a, b in zip(old, new, strict=True)],
        "psd": (abs(new - old) / np.maximum(spread, 1 / 255)).sum((1, 2, 3)),
        "rgb": answers(blurred).argmax(1) != examples.y,
        "ric": answers([compressed(image) for image in examples.x]).argmax(1) != examples.y,
    }
    assert {key: found[key] for key in expected} == pytest.approx(
        {k: np.mean(v) for k, v in expected.items()}, rel=1e-4
    )
    assert 0 < found["rgb"] < 1 and 0 < found["ric"] < 1 and found["cc"] > 0
    for name, order in {"0": 0, "1": 1, "2": 2, "inf": math.inf}.items():
        change, size = (np.linalg.norm(v.reshape(len(v), -1), order, axis=1) for v in (new - old, old))
        assert (found["distance"][name], found["ald"][name]) == pytest.approx(
            (change.mean(), (change / size).mean()), rel=1e-4
        )


def test_without_a_success_the_metrics_are_undefined():
    result = nncov.attack(brightness_classifier(EDGE), (textured(60), [0]), attacks="fgsm:eps=0.5/255").to_dict()
    metrics = result["attacks"][0]["metrics"]
    assert metrics["mr"] == 0 and {metrics["acac"], metrics["ald"]["2"], result["attacks"][0]["median_l2"]} == {None}
    assert "round=False" in result["warnings"][0] and result["warning_codes"] == ["budget-too-small"]


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
@pytest.mark.parametrize("spec", ["fgsm:eps=0.2", "cw:steps=50", "jsma:gamma=1"])
def test_a_saturated_final_activation_changes_nothing(ending, spec):
    layer, x = nn.Linear(6, 1 if isinstance(ending, nn.Sigmoid) else 3), torch.rand(20, 6)
    layer.weight.data *= 5000
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    bare, ended = (
        nncov.attack(m, x, attacks=spec, task="classification") for m in (layer, nn.Sequential(layer, ending))
    )
    assert np.array_equal(bare.examples.x, ended.examples.x) and len(bare.findings) > 5


def test_zero_gradients_are_never_robust_and_missing_ones_are_named():
    inner, x = mlp(), torch.rand(10, 4)
    rounding = Wired(lambda m, x: m.inner((x * 8).round() / 8), inner=inner)
    result = nncov.attack(rounding, x, attacks="bim:eps=0.3")
    assert (result.robust_correct, result.attacks[0].robust_accuracy, result.attacks[0].metrics["mr"]) == (None,) * 3
    assert "gradient is zero at 10" in result.warnings[-1]
    assert [warning.code for warning in result.warnings] == ["no-labels", "zero-gradient"]
    assert nncov.robustness(rounding, x, limit=1).clever.scores == [None]
    detached = Wired(lambda m, x: m.inner(x.detach()), inner=inner)
    for command in (nncov.attack, nncov.robustness):
        with pytest.raises(nncov.NncovError, match="has no gradients"):
            command(detached, x)
    assert nncov.attack(detached, x, attacks=lambda model, x, y: 1 - x).attacks[0].attacked == 10


def test_bad_input_is_named(tmp_path):
    x = torch.rand(5, 4)
    x[0, 0] = -3e-8
    assert nncov.attack(mlp(), x, attacks="fgsm:eps=0.1").inputs == 5
    for arguments, message in [
        ({"test": torch.tensor([[-0.1, 0, 0, 2.5]])}, "range from -0.1 to 2.5.*mean=.*bounds="),
        ({"attacks": "fgsm:eps=-1/255"}, "eps must be at least 0"),
        ({"eps": -0.1}, "eps must be at least 0"),
        ({"attacks": "cw:target=3"}, "outside the classes, 0 to 2"),
        ({"attacks": "cw:target=-1"}, "a class index or one of"),
        ({"attacks": "pdg"}, "Did you mean 'pgd'"),
        ({"attacks": "pgd:norm=3"}, "1, 2 or inf"),
        ({"attacks": "cw", "eps": 0.1}, "eps= is for"),
        ({"attacks": "jsma"}, "gamma allows 0 of 4"),
        ({"attacks": lambda model, x, y: x[:, :1]}, "gave shape"),
        ({"task": "other"}, "need a classifier"),
        ({"test": x[:0]}, "no inputs"),
        ({"model": nn.EmbeddingBag(9, 3), "test": torch.ones(2, 4, dtype=torch.long)}, "tokens"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.attack(**{"model": mlp(), "test": x, "out": tmp_path / "out", **arguments})
    assert not (tmp_path / "out").exists()


def test_other_ranges_and_inference_mode():
    x, model = textured(125, 60), nncov.load_model(brightness_classifier(EDGE), std=255)
    with torch.inference_mode():
        result = nncov.attack(model, x.astype(np.float32), attacks="fgsm:eps=3.5", bounds=(0, 255))
    assert np.array_equal(result.examples.x, x[:1] + 3)


def test_jsma_on_a_large_image_stays_small():
    script = """
import resource, torch, nncov
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 28 * 28, 10))
x = torch.rand(2, 3, 224, 224)
model[-1].bias.data -= model(x)[0].detach() - 0.01 * torch.arange(10)  # A few pairs change the first image's class.
result = nncov.attack(model, x, attacks="jsma:gamma=0.0002")
print(result.attacks[0].successes, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    successes, kilobytes = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True
    ).stdout.split()
    assert int(successes) > 0 and int(kilobytes) < 2e6


@pytest.mark.parametrize("rounding", ["--round", "--no-round"])
def test_examples_are_stored_for_replay_and_measure(cli, model_flags, demo, rounding):
    job = ["attack", *model_flags, "--test", demo / "full.npz", "--limit", 40, rounding, "--out", "out"]
    code, out, _ = cli(
        *job, "-a", "cw:steps=50", "-a", "jsma", "-a", "pgd:norm=2,stop=true", "--eps", "1", "--json", "-"
    )
    result, x = json.loads(out), np.load("out/findings.npz")["x"]
    assert code == 0 and [a["name"] for a in result["attacks"]] == ["cw", "jsma", "pgd"]
    assert len(x) == sum(a["successes"] for a in result["attacks"]) > 60
    assert x.dtype == (np.uint8 if rounding == "--round" else np.float32) and x.shape[1:] == (8, 8)
    code, out, _ = cli("replay", "out", *model_flags, "--json", "-")
    assert code == 3 and json.loads(out)["still_failing"] == len(x)
    assert json.loads(cli("measure", *model_flags, "--test", "out", "--json", "-")[1])["accuracy"] == 0
    assert "is kept" in cli(*job)[2] and Path("out/report.html").stat().st_size


def test_format_1_replays(tmp_path):
    folder = shutil.copytree(Path(stored.__file__).with_name("attack-1"), tmp_path / "a")
    assert nncov.replay(folder, brightness_classifier(0.5)).sources == (0, 2)
    with pytest.raises(nncov.NncovError, match="written by attack"):
        nncov.Campaign.load(folder)


def test_the_defence_metrics():
    first, second = brightness_classifier(EDGE), brightness_classifier(117.5 / 255)
    x, y = textured(110, 120, 121, 122, 135, 140, 90), np.array([0, 1, 1, 0, 1, 0, -1])
    result = nncov.defence(first, (x, y), defended=second, attacks="fgsm:eps=10/255")
    assert (result.inputs, result.crr, result.csr, result.cav) == (6, 2 / 6, 1 / 6, 1 / 6)
    p, q = (m(torch.from_numpy(x[[0, 4]]) / 255).softmax(1).detach().numpy() for m in (first, second))
    assert result.ccv == pytest.approx(abs(p - q)[[0, 1], [0, 1]].mean(), rel=1e-4)
    assert result.cos == pytest.approx((jensenshannon(p, q, axis=1) ** 2).mean(), rel=1e-4)
    assert (result.original.robust_correct, result.defended.robust_correct) == (2, 2)
    nothing = nncov.defence(first, (x[:1], [1]), defended=copy.deepcopy(first))
    assert (nothing.cav, nothing.ccv, nothing.cos) == (0, None, None)
    for data, other, message in [(x, second, "labelled"), ((x, y), brightness_classifier(0.1, 0.2), "2 and 3 classes")]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.defence(first, data, defended=other)


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (375, "dark")])
def test_the_pages(cli, model_flags, demo, visit, tmp_path, width, scheme):
    (tmp_path / "names.json").write_text(json.dumps([HOSTILE] * 10))
    job = [*model_flags, "--test", demo / "full.npz", "--limit", 8, "--classes", "names.json"]
    assert cli("attack", *job, "-a", "fgsm", "-a", "cw:steps=20", "--eps", "0.1,0.3", "--html", "attack.html")[0] == 0
    assert cli("robustness", *job, "--norm", "inf", "--samples", 4, "--html", "robustness.html")[0] == 0
    assert cli("defence", *job, "--defended-weights", model_flags[-1], "-a", "fgsm", "--html", "defence.html")[0] == 0
    pages = {name: visit(tmp_path / f"{name}.html", width, scheme) for name in ("attack", "robustness", "defence")}
    assert all(page.evaluate("document.documentElement.scrollWidth") <= width for page in pages.values())
    cards = pages["attack"].locator(".pairs li")
    assert pages["attack"].locator("img").count() == 3 * cards.count() > 0 and HOSTILE in cards.first.inner_text()
    assert pages["attack"].locator("svg .line").count() == 3 and pages["robustness"].locator("tbody tr").count() == 8
    assert "Robust accuracy" in pages["defence"].inner_text("main")


def test_results_as_data_frames():
    """The model's boundary is at 127.5, so 4/255 breaks the images of 125 and leaves that of 60."""
    model = brightness_classifier(EDGE)
    data = (textured(125, 125, 60, 200), np.zeros(4, int))
    frame = nncov.attack(model, data, attacks="fgsm", eps=[1 / 255, 4 / 255]).to_frame()
    assert frame["successes"].tolist() == [0, 2] and frame["robust_accuracy"].tolist() == [3 / 4, 1 / 4]
    assert frame["mr"].tolist() == [0, 2 / 3] and frame["distance_inf"][1] == pytest.approx(4 / 255, rel=1e-4)

    defence = nncov.defence(model, data, defended=brightness_classifier(0.9), attacks="fgsm:eps=4/255")
    (row,) = defence.to_frame().to_dict("records")
    assert (row["crr"], row["csr"], row["robust_accuracy"], row["defended_robust_accuracy"]) == (1 / 4, 0, 1 / 4, 1)


def test_a_users_attack_gets_a_module_without_parameters():
    models = []

    def remember(model, x, y):
        models.append(model)
        assert torch.equal(model(x).argmax(1), y)
        return x

    nncov.attack(mlp(), torch.rand(3, 4), attacks=remember)
    (model,) = models
    assert isinstance(model, nn.Module) and not model.training and not list(model.parameters())


def test_an_output_of_nan_is_broken_but_no_success():
    model = Wired(lambda m, x: m.inner(x) + 0 * (x[:, :1] - 0.1).sqrt(), inner=mlp())
    result = nncov.attack(model, 0.5 + torch.rand(4, 4) / 2, attacks=lambda model, x, y: 0 * x)
    assert (result.attacks[0].successes, result.robust_correct) == (0, 0)
    assert result.examples.predicted.tolist() == [-1] * 4


def test_examples_past_the_limit_are_counted_but_not_stored(monkeypatch):
    x = textured(125, 126)
    monkeypatch.setattr(stats, "MAX_BYTES", x.nbytes)
    result = nncov.attack(brightness_classifier(EDGE), (x, [0, 0]), attacks="fgsm", eps=[4 / 255, 8 / 255])
    assert [attack.successes for attack in result.attacks] == [2, 2] and len(result.examples.x) == 2
    assert [warning.code for warning in result.warnings] == ["examples-not-stored"]


def test_the_results_need_no_torch():
    script = "import sys, nncov.adversarial.results, nncov.training.results; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
