"""The HTML report, in a real browser."""

import numpy as np
import pytest
import torch

import nncov
from tests.support.awkward import mlp
from tests.support.hostile import HOSTILE, hostile_runs

CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => ((c / 255 + .055) / 1.055) ** 2.4)
    .reduce((sum, c, at) => sum + c * [.2126, .7152, .0722][at], .05);
  const page = light(getComputedStyle(document.body).backgroundColor);
  const texts = [...document.querySelectorAll("h1, p, small, a, td, button")]
    .map((e) => light(getComputedStyle(e).color));
  return [page, Math.min(...texts.map((text) => Math.max(text / page, page / text)))];
}"""


def column(page, number):
    return page.locator(f"#heat > tbody > tr > :nth-child({number})").all_inner_texts()


def test_the_demo_report_shows_the_gap_and_everything_else(visit, demo):
    page, run = visit(demo / "report.html"), nncov.Run.load(demo / "run.nncov")
    gap = page.locator("#gaps > .gap")
    assert gap.locator("h3").all_inner_texts() == ["class 7"]
    shown = [int(text[1:]) for text in gap.locator("li b").all_inner_texts()]
    assert np.load(demo / "train.npz")["y"][shown].tolist() == [7] * 12
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth === 8)")
    assert page.locator(".criteria li").count() == 12 and page.locator("#growth svg").count() == 11
    assert page.locator("#classes tbody tr").nth(7).inner_text().split()[:3] == ["class", "7", "0"]
    assert page.locator("#failures img").count() == run.table.failed.sum() > 0
    assert page.locator("#surprises li b").first.inner_text() == f"#{run.table.scores['dsa'].argmax()}"


def test_the_heat_map_sorts_and_opens_down_to_neurons(visit, demo):
    page, run = visit(demo / "report.html"), nncov.Run.load(demo / "run.nncov")
    page.click("#heat >> text=hidden")
    (hidden,) = (layer for layer in run.layers if layer.name == "hidden")
    assert page.locator(".grid i").count() == 32
    assert page.locator(".grid i.never").count() == len(hidden.never_active) > 0
    page.select_option(".neurons select", "tknc")
    page.locator(".grid i").nth(3).hover()
    assert f"tknc {run['tknc'].layers['hidden'].neurons[3]:.0%}" in page.inner_text(".neurons")
    by_nlc = sorted(run["nlc"].layers, key=lambda name: run["nlc"].layers[name].value)
    for order in (by_nlc, by_nlc[::-1]):
        page.click("#heat thead >> text=nlc")
        assert column(page, 1) == order


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("kind", ["report", "diff"])
def test_readable_on_a_phone(visit, demo, full_run, tmp_path, scheme, kind):
    nncov.diff(full_run, demo / "run.nncov", max_drop=0.05, html=tmp_path / "diff.html")
    page = visit(demo / "report.html" if kind == "report" else tmp_path / "diff.html", 360, scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    background, contrast = page.evaluate(CONTRAST)
    assert (background < 0.2) == (scheme == "dark") and contrast >= 4.5


def test_names_stay_text(visit, tmp_path):
    first, second = hostile_runs(tmp_path)
    nncov.report(second, html=tmp_path / "report.html")
    nncov.diff(first, second, html=tmp_path / "diff.html")
    (tmp_path / "cell.html").write_text(second._repr_html_() + nncov.diff(first, second)._repr_html_())
    for name in ("report", "diff", "cell"):
        page = visit(tmp_path / f"{name}.html")
        if name == "report":
            page.locator("[data-layer]").first.click()
            assert page.locator("[data-layer]").first.inner_text() == HOSTILE
        assert HOSTILE in page.inner_text("body") and page.locator("u, img[onerror]").count() == 0


def test_a_notebook_shows_the_working_report(visit, demo, tmp_path):
    (tmp_path / "cell.html").write_text(nncov.report(demo / "run.nncov")._repr_html_())
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    frame.locator("nav >> text=Layers").click()
    frame.locator("#heat >> text=conv1").click()
    assert frame.locator(".grid i").count() == 16


@pytest.mark.parametrize(
    "make",
    [
        lambda: nncov.measure(mlp(), torch.randn(1, 4)),
        lambda: nncov.measure(mlp(), [], train=torch.randn(50, 4)),
        lambda: nncov.measure(mlp(classes=1), torch.randn(200, 4) + 3, train=torch.randn(200, 4)),
        lambda: nncov.measure(mlp(), (torch.full((3, 4), torch.nan), [0, 1, 7]), train=torch.randn(3, 4)),
    ],
    ids=["one input", "empty", "regression", "all NaN"],
)
def test_sparse_runs_still_give_every_document(visit, tmp_path, make):
    run, paths = make(), {form: tmp_path / f"r.{form}" for form in ("html", "markdown", "junit", "json")}
    nncov.diff(run, run, **paths)
    nncov.report(run, **paths)
    assert visit(paths["html"]).locator(".criteria li").count() == len(run.criteria)


def test_a_resnet50_report_is_small(visit, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (80, 64, 64, 3), dtype=np.uint8)
    import torchvision

    run = nncov.measure(torchvision.models.resnet50(), (noise[:50], np.arange(50)), train=noise[50:])
    nncov.report(run, html=tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    page = visit(tmp_path / "report.html")
    page.click("#heat >> text=layer4.2.conv3")
    assert page.locator(".grid i").count() == 2048 and page.locator("#classes tbody tr").count() == 1000


def test_a_report_can_leave_out_the_samples_of_a_run(demo, tmp_path):
    nncov.report(demo / "run.nncov", html=tmp_path / "r.html", samples=False)
    assert "image/jpeg" not in (tmp_path / "r.html").read_text() and "class 7" in (tmp_path / "r.html").read_text()
