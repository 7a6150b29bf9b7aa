import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import nncov
from nncov.capture import blocks
from tests.support import naive
from tests.support.awkward import mlp, small_cnn


def test_a_real_network_against_the_naive_criteria(digits, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 100)
    model, train, test = digits
    net = model.module

    @torch.no_grad()
    def by_hand(pixels):
        first = net.conv1(torch.from_numpy(pixels)[:, None] / 255)
        second = net.conv2(first.relu())
        hidden = net.hidden(torch.max_pool2d(second.relu(), 2).flatten(1))
        values = [first.mean((2, 3)), second.mean((2, 3)), hidden, net.linear(hidden.relu())]
        return {number: v.double().numpy() for number, v in enumerate(values)}

    known, suite = by_hand(train[0]), by_hand(test[0])
    run = nncov.measure(model, test, train=train, batch_size=50)
    assert [r.name for r in run.criteria] == [
        "nc",
        "kmnc",
        "nbc",
        "snac",
        "tknc",
        "tknp",
        "lsc",
        "dsc",
        "mdsc",
        "nlc",
        "region",
        "lrc",
    ]
    assert run.accuracy == (suite[3].argmax(1) == test[1]).mean() > 0.95
    assert (run["nc"].covered, run["tknc"].covered) == (naive.nc(suite), naive.tknc(suite, 2))
    assert (run["tknp"].value, run["nbc"].covered) == (naive.tknp(suite, 1), sum(naive.corners(suite, known, 0)))
    assert run["kmnc"].covered == pytest.approx(naive.kmnc(suite, known, 100), abs=3)
    assert run["nlc"].value == pytest.approx(naive.nlc(suite), rel=1e-5)
    assert run["region"].covered == pytest.approx(naive.region(suite[2].clip(0), known[2].clip(0), 5), abs=1)


def test_the_default_set_without_a_reference(digits):
    model, _, test = digits
    assert [result.name for result in nncov.measure(model, test).criteria] == ["nc", "tknc", "tknp", "nlc"]
    with pytest.raises(nncov.NncovError, match=r"needed for kmnc, cc, nlc:prior=true.*train="):
        nncov.measure(model, test, criteria=["nc", "kmnc", "cc", "cc:radius=1", "nlc:prior=true"])


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_the_reference_as_a_suite_passes_no_bound(digits, batch_size):
    model, train, _ = digits
    run = nncov.measure(model, train, profile=nncov.fit(model, train), batch_size=batch_size)
    assert (run["nbc"].covered, run["region"].value) == (0, 1)


def test_looking_up_results(digits):
    model, _, test = digits
    run = nncov.measure(model, test, criteria=["tknc:k=1", "tknc", "nc:threshold=0.5", "nc:threshold=0.1"])
    assert run["tknc"] is run["tknc:k=2"] is run.criteria[1] and run["TKNC:k=1"] is run.criteria[0]
    assert "nc" in run and "nlc" not in run
    with pytest.raises(KeyError, match="could be"):
        run["nc"]
    with pytest.raises(KeyError, match="was not measured"):
        run["tknc:k=3"]


def test_inputs_that_give_nan_are_counted_named_and_left_out():
    model, x, reference = mlp(), torch.randn(30, 4), torch.randn(90, 4)
    y = model(x).argmax(1)
    dirty, dirty_reference = x.clone(), torch.cat([reference, torch.full((1, 4), torch.nan)])
    dirty[3, 0], dirty[7, 1] = torch.nan, torch.inf
    run = nncov.measure(model, (dirty, y), train=dirty_reference)
    clean = nncov.measure(model, x[dirty.isfinite().all(1)], train=reference)
    assert [r.value for r in run.criteria] == pytest.approx([r.value for r in clean.criteria])
    assert (run.inputs, run.accuracy, run.to_dict()["non_finite"]) == (30, 28 / 30, [3, 7])
    assert "1 reference input gave NaN or infinity: #90" in run.warnings[0] and "#3, #7" in run.warnings[1]
    assert nncov.measure(model, dirty * torch.nan)["nc"].value == 0


def test_accuracy_near_chance_is_warned_of(digits):
    model, _, (x, y) = digits
    assert nncov.measure(model, (x, y)).warnings == ()
    assert "label order" in nncov.measure(model, (x, (y + 1) % 10)).warnings[0]
    assert "label that the model lacks (10)" in nncov.measure(model, (x, y + (y == 9))).warnings[0]
    assert nncov.measure(model, (x, y + 1)).accuracy == nncov.measure(model, (x, y)).accuracy


def test_samples_are_capped_small_and_of_the_right_inputs(tmp_path):
    shades = np.arange(2500) % 251
    pixels = np.broadcast_to(shades[:, None, None, None], (2500, 6, 80, 3)).astype(np.uint8)
    run = nncov.measure(small_cnn(), (pixels, np.arange(2500) % 3), train=pixels, criteria="nc")
    assert len(run._reference_samples) == 2000 and 1000 <= len(run._samples) <= 1032
    for index, sample in [*run._samples.items(), *run._reference_samples.items()][::37]:
        picture = Image.open(io.BytesIO(sample.thumbnail))
        assert picture.size == (64, 5) and abs(picture.getpixel((9, 2))[0] - shades[index]) <= 2


def test_no_samples_keeps_no_pixels_and_no_names(tmp_path):
    (images := tmp_path / "images").mkdir()
    for number in range(3):
        Image.new("RGB", (6, 6), (number, 0, 0)).save(images / f"patient{number}.png")
    model = small_cnn()
    for samples in (False, True):
        nncov.measure(model, images, train=images, profile=tmp_path / "p", samples=samples).save(tmp_path / "r")
        for stored in ((tmp_path / name).read_bytes() for name in "pr"):
            assert (b"patient" in stored) == (b"JFIF" in stored) == samples
    nncov.measure(model, images, profile=tmp_path / "p", samples=False).save(tmp_path / "r")
    assert b"patient" not in (tmp_path / "r").read_bytes() and b"JFIF" not in (tmp_path / "r").read_bytes()


def test_progress_counts_up_to_the_total(digits):
    model, train, test = digits
    seen = []
    nncov.measure(model, test, train=train, batch_size=400, progress=lambda *report: seen.append(report))
    assert seen == [("Reference", n, 1200) for n in (0, 400, 800, 1200)] + [("Suite", n, 597) for n in (0, 400, 597)]


def test_a_wrong_suite_fails_before_the_reference_is_read():
    read = []
    with pytest.raises(nncov.NncovError, match="fails on inputs"):
        nncov.measure(mlp(), torch.randn(3, 9), train=(read.append(1) or torch.randn(3, 4) for _ in range(2)))
    assert read == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"batch_size": 0}, "at least 1"),
        ({"limit": 0}, "at least 1"),
        ({"reduce": "avg"}, "mean, max, last, none"),
        ({"std": [1, 0]}, "positive"),
        ({"device": "gpu"}, "Unknown device"),
        ({"criteria": []}, "empty"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(nncov.UsageError, match=message):
        nncov.measure(mlp(), torch.randn(3, 4), **options)


def test_the_library_prints_nothing(digits, capfd):
    nncov.measure(digits[0], digits[2], train=digits[1])
    assert capfd.readouterr() == ("", "")


def test_help_and_stored_runs_do_not_import_torch(demo):
    code = (
        "import sys, nncov, nncov.cli.app as app; app.main(['measure', '--help']);"
        "run = sys.argv[1];"
        "codes = [app.main([*words, '--html', '-']) for words in (['report', run], ['diff', run, run])];"
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, demo / "run.nncov"], capture_output=True).returncode == 0


def test_every_public_name_resolves():
    assert all(getattr(nncov, name) is not None for name in nncov.__all__)
    assert callable(nncov.layers) and callable(nncov.measure)


def test_a_criterion_is_found_with_its_default_spelt_out():
    x = torch.randn(6, 3)
    run = nncov.measure(torch.nn.Linear(3, 3), x, train=x, criteria="kmnc:k=100")
    assert "kmnc:k=100" in run and run["kmnc:k=100"].params["k"] == 100
