"""What a person sees of `check`: the page in a real browser, the terminal, Markdown, JUnit and notebooks."""

import base64
import csv
import gzip
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

import nncov
from nncov.diagnosis.findings import SuspectLabel
from nncov.diagnosis.headlines import add_headlines
from nncov.reports import diagnosis_tables
from nncov.reports.diagnosis_summary import format_rate
from nncov.reports.diagnosis_tables import build_confusion_matrix, split_row
from nncov.reports.text import describe_gate
from nncov.runs.gates import Gate
from tests.reports.test_pages import CONTRAST
from tests.support.awkward import mlp
from tests.support.hostile import HOSTILE
from tests.support.planted import sides, sides_classifier

JARGON = re.compile(r"coverage|criteri|neuron|activation|\blayers?\b|\bslices?\b|\bsuite\b|reference|AUROC", re.I)
FORMATS = ("html", "markdown", "junit")


def file_name(index):
    return f"={index:03}.png"


def paths_in(folder):
    return {form: folder / f"check.{form}" for form in FORMATS}


def save_list(page, button):
    with page.expect_download() as download:
        button.click()
    with open(download.value.path(), encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of 400 image files, 80 are dark, 100 to 119 are training inputs, and 201 is 200 with the other label."""
    folder = tmp_path_factory.mktemp("check")
    train = sides(300, 3)
    images, labels = sides(400, 2, dark=80)
    images[100:120] = train[0][:20]
    labels[100:120] = train[1][:20]
    images[201] = images[200]
    labels[201] = 1 - labels[200]
    (folder / "test").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / "test" / file_name(index))
    (folder / "test/labels.csv").write_text("".join(f"{file_name(i)},{label}\n" for i, label in enumerate(labels)))
    new = sides(200, 4)[0]
    new[:80] = 255 - new[:80] // 4
    nncov.check(
        sides_classifier(),
        folder / "test",
        train=train,
        new=new,
        classes=["left", HOSTILE],
        metadata=pd.DataFrame({"camera": [HOSTILE] * 80 + ["day"] * 320}),
        criteria="nc",
        fail_on="slices,leaks",
        out=folder / "check.nncov",
        **paths_in(folder),
    )
    return folder


@pytest.fixture(scope="module")
def diagnosis(folder):
    return nncov.check(folder / "check.nncov")


def test_the_demo_finds_the_washed_out_images_and_the_missing_sevens(visit, demo):
    diagnosis = nncov.check(demo / "check.nncov")
    members = diagnosis.slices[0].inputs
    assert (members % 5 == 0).mean() > 0.9 and len(members) > 0.7 * diagnosis.inputs / 5
    assert (np.load(demo / "train.npz")["y"][diagnosis.gaps[0].inputs] == 7).mean() > 0.9
    page = visit(demo / "check.html")
    weakness, gap = page.locator(".finding").all()[:2]
    assert weakness.locator("h3").inner_text() == "The model fails more often on inputs that are brighter."
    assert gap.locator("h3").inner_text() == "The test set lacks inputs that are labelled 7."
    assert "Brightening" in weakness.inner_text()
    assert "classes" not in [headline.kind for headline in diagnosis.headlines]
    assert gap.locator("figure").first.locator("li span").all_inner_texts() == ["label: 7"] * 5
    assert weakness.locator("img").count() == 10 and weakness.locator("img").first.bounding_box()["width"] >= 90
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth === 8)")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_is_readable_on_a_phone(visit, folder, scheme):
    page = visit(folder / "check.html", 360, scheme)
    page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    background, contrast = page.evaluate(CONTRAST)
    assert (background < 0.2) == (scheme == "dark") and contrast >= 4.5


def test_the_page_leads_with_the_verdict_in_plain_words(visit, folder, diagnosis):
    page = visit(folder / "check.html")
    right = 400 - diagnosis.table.failed.sum()
    assert page.inner_text("h1").startswith(f"Accuracy {right / 400:.1%} on 400 test inputs (95% interval: ")
    sections = page.evaluate("[...document.querySelectorAll('main > section')].map((section) => section.id)")
    assert sections == ["findings", "slices", "gaps", "groups", "health", "new", "classes", "assumptions", "technical"]
    findings = page.locator(".finding").all_inner_texts()
    assert 3 <= len(findings) <= 5 and all("Next step:" in text for text in findings)
    assert not JARGON.search(page.inner_text("header") + page.inner_text("#findings"))
    blind_spot = page.locator(".finding", has_text="Blind spot").first
    assert "Errors elsewhere" in blind_spot.inner_text() and blind_spot.locator("figure").count() == 2
    assert not page.locator(".criteria").is_visible()
    page.click("#technical summary")
    assert page.locator(".criteria").is_visible()


def test_the_details_show_pairs_the_estimate_and_the_confusion_matrix(visit, folder, diagnosis):
    page = visit(folder / "check.html")
    assert page.locator("#leaks figure").first.locator("img").count() == 2
    assert "20 test inputs are also in the training data" in page.inner_text("#leaks")
    assert page.locator("#duplicates small").all_inner_texts() == [file_name(200), file_name(201)]
    assert "labels disagree" in page.inner_text("#duplicates")
    assert "not a measurement" in page.inner_text("#new .warning")
    counts = np.bincount(2 * diagnosis.table.label + diagnosis.table.predicted, minlength=4)
    assert [int(text or 0) for text in page.locator(".matrix tbody td").all_inner_texts()] == counts.tolist()


def test_every_list_is_saved_with_file_names_that_are_no_formulas(visit, folder, diagnosis):
    page = visit(folder / "check.html")
    page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")
    expected = {
        "slice-1": diagnosis.slices[0].inputs.tolist(),
        "group-1": list(range(80)),
        "leaks": list(range(100, 120)),
        "duplicates": [200, 201],
        "errors": np.flatnonzero(diagnosis.table.failed).tolist(),
    }
    for name, indices in expected.items():
        rows = save_list(page, page.locator(f"[data-csv={name}]").last)
        assert sorted(row["name"] for row in rows) == [f"'{file_name(index)}" for index in indices]
        assert {row["label"] for row in rows} <= {"left", f"'{HOSTILE}"}
    gap_rows = save_list(page, page.locator("[data-csv=gap-1]").last)
    assert [int(row["index"]) for row in gap_rows] == diagnosis.gaps[0].inputs.tolist()


def test_a_slice_that_repeats_a_description_gets_no_second_headline(diagnosis):
    repeated = add_headlines(replace(diagnosis, slices=diagnosis.slices[:1] * 2))
    headlines = [headline for headline in repeated.headlines if headline.kind == "slice"]
    assert [headline.position for headline in headlines] == [0]
    assert headlines[0].sentence.startswith(f"The model fails more often on inputs whose camera is {HOSTILE}")


def test_suspect_labels_inside_a_slice_are_blamed_on_the_model(diagnosis):
    def list_headlines(indices):
        suspects = tuple(SuspectLabel(index, 0, 1, 1.0) for index in indices)
        only_suspects = replace(diagnosis, suspect_labels=suspects, gaps=(), leaks=(), groups=(), new=None)
        return [headline for headline in add_headlines(only_suspects).headlines if headline.kind == "suspect_labels"]

    member = int(diagnosis.slices[0].inputs[0])
    (headline,) = list_headlines([member, 300])
    assert "for 2 test inputs. But 1 of them lies in a weak spot" in headline.sentence
    assert [example.index for example in headline.examples] == [300] and not list_headlines([member])


def test_a_notebook_shows_the_page_and_saves_from_it(visit, diagnosis, tmp_path):
    (tmp_path / "cell.html").write_text(diagnosis._repr_html_(), encoding="utf-8")
    page = visit(tmp_path / "cell.html")
    frame = page.frame_locator("iframe")
    frame.locator(".finding >> text=Details").first.click()
    assert len(save_list(page, frame.locator("#leaks .save"))) == 20


def test_names_stay_text(visit, folder):
    page = visit(folder / "check.html")
    assert f"camera = {HOSTILE}" in page.inner_text("#groups") and HOSTILE in page.inner_text(".matrix")
    assert page.locator("u, img[onerror]").count() == 0
    rendered = MarkdownIt().enable("table").render((folder / "check.markdown").read_text("utf-8"))
    assert "&lt;u&gt;" in rendered and not re.search("<(u|img|a|em|code)[ >]", rendered)


def test_report_shows_what_check_showed(folder, tmp_path):
    nncov.report(folder / "check.nncov", **paths_in(tmp_path))
    gate_lines = re.compile(r'<p class="alert bad">.*\n')
    first_page = gate_lines.sub("", (folder / "check.html").read_text("utf-8"))
    assert (tmp_path / "check.html").read_text("utf-8") == first_page
    assert (folder / "check.markdown").read_text("utf-8").startswith((tmp_path / "check.markdown").read_text("utf-8"))


def test_the_json_of_report_keeps_the_figures_of_each_class(diagnosis):
    assert nncov.report(diagnosis).to_dict()["classes"] == diagnosis.to_dict()["classes"]


def test_without_samples_the_page_has_no_image_and_no_file_name(visit, folder, tmp_path):
    nncov.report(folder / "check.nncov", samples=False, **paths_in(tmp_path))
    assert not any(re.search(r"image/jpeg|\d\.png", path.read_text("utf-8")) for path in paths_in(tmp_path).values())
    page = visit(tmp_path / "check.html")
    assert "Blind spot" in page.inner_text("#findings")
    assert {row["name"] for row in save_list(page, page.locator("[data-csv=slice-1]").first)} == {""}


def test_the_terminal_starts_with_the_findings_and_ends_with_the_gates(cli, folder, diagnosis):
    code, out, err = cli("check", folder / "check.nncov", "--fail-on", "leaks")
    text = " ".join(out.split())
    assert out.splitlines()[1].startswith("Accuracy ") and out.splitlines()[3].startswith("1. ")
    assert all(" ".join(headline.next_step.split()[:4]) in text for headline in diagnosis.headlines)
    assert text.endswith("FAILED: found 20 test inputs that are in the training data (leaks)")
    assert code == 3 and "Gate failed" in err


def test_junit_has_a_test_for_each_gate(folder):
    cases = ElementTree.parse(folder / "check.junit").findall(".//testcase[@classname='nncov.fail-on']")
    assert [(case.get("name"), case[0].tag) for case in cases] == [("slices", "failure"), ("leaks", "failure")]


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("slices", 1, "found 1 group on which the model fails more often (slices)"),
        ("gaps", 0, "found no kinds of input that the test set lacks (gaps)"),
        ("shift", 1, "the new data differs from the test set (shift)"),
        ("shift", 0, "no shift was found in the new data"),
        ("gaps", None, "gaps could not be looked for in this data, so the gate cannot pass"),
    ],
)
def test_a_gate_on_findings_is_put_into_words(name, value, text):
    assert describe_gate(Gate(name, "fail-on", "count", 0, value)) == text


def test_when_nothing_is_found_it_says_what_could_have_been(visit, tmp_path):
    nncov.check(sides_classifier(), sides(400, 1), train=sides(300, 3), criteria="nc", **paths_in(tmp_path))
    for text in (visit(tmp_path / "check.html").inner_text("#findings"), (tmp_path / "check.markdown").read_text()):
        assert "No problem was found" in text and re.search(r"about \d+ or more", text)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nncov.check(mlp(), torch.randn(1, 4)),
        lambda: nncov.check(mlp(), [], train=torch.randn(50, 4)),
        lambda: nncov.check(mlp(classes=1), torch.randn(200, 4), new=torch.randn(200, 4) + 3, criteria="nc"),
        lambda: nncov.check(mlp(), (torch.full((3, 4), torch.nan), [0, 1, 7]), train=torch.randn(3, 4)),
        lambda: nncov.check(nncov.measure(mlp(), (torch.randn(9, 4), [0, 1, 7] * 3), criteria="nc")),
    ],
    ids=["one input", "empty", "regression", "all NaN", "a run of measure"],
)
def test_sparse_diagnoses_still_give_every_document(visit, tmp_path, make):
    nncov.report(make(), **paths_in(tmp_path))
    page = visit(tmp_path / "check.html")
    assert page.inner_text("h1").startswith("Accuracy") and "could not be checked" in page.inner_text("#slices")
    assert "No problem was found" not in page.inner_text("#findings")


def test_a_page_of_a_thousand_classes_is_small(visit, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1000))
    inputs = torch.randn(3000, 16, generator=torch.Generator().manual_seed(0))
    nncov.check(model, (inputs, torch.arange(3000) // 4), criteria="nc", **paths_in(tmp_path))
    assert (tmp_path / "check.html").stat().st_size < 600_000 and (tmp_path / "check.markdown").stat().st_size < 5000
    page = visit(tmp_path / "check.html")
    assert page.locator("#classes .sortable tbody tr").count() == 1000
    assert page.locator(".matrix tbody tr").count() <= 20 and "250 classes have no test" in page.inner_text("#untested")
    assert page.evaluate("document.documentElement.scrollHeight") < 5000


def test_the_matrix_of_many_classes_keeps_the_commonest_mistakes(diagnosis):
    cells = [(index, index, 50) for index in range(2, 60)] + [(40, 7, 9), (7, 30, 2), (3, 4, 1)]
    matrix = build_confusion_matrix(replace(diagnosis, confusions=tuple(cells)))
    assert matrix.names == ["7", "30", "40"] and matrix.counts == [[50, 2, 0], [0, 50, 0], [9, 0, 50]]
    assert matrix.common_mistakes == ["40 taken for 7 (9 times)", "7 taken for 30 (2 times)"]


def test_rows_of_a_table_are_shown_in_columns_with_the_named_one_first(visit, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)).round(3), columns=["a1", "b1"])
    frame["town"] = [HOSTILE] * 100 + ["Oslo"] * 200
    frame["label"] = [1] * 100 + [0] * 200
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
    model[2].bias.data[0] = 50

    def encode(rows):
        return rows[["a1", "b1"]].to_numpy("float32")

    nncov.check(model, frame, encode=encode, slice_by="town", criteria="nc", html=tmp_path / "check.html")
    table = visit(tmp_path / "check.html").locator(".finding", has_text="town is").locator(".rows").first
    assert table.locator("th").all_inner_texts() == ["input", "label", "model", "town", "a1", "b1"]
    assert table.locator(".named").all_inner_texts() == [HOSTILE] * 5 + ["Oslo"] * 5


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("age=39, town=Oslo, Norway, job=", {"age": "39", "town": "Oslo, Norway", "job": ""}),
        ("age=39, town=Os…", {"age": "39", "town": "Os…"}),
        ("a review", {}),
    ],
)
def test_a_stored_row_is_split_into_its_cells(text, cells):
    assert split_row(text, ["age", "town", "job"]) == cells


def test_a_list_that_is_too_long_is_cut_and_counted(monkeypatch):
    monkeypatch.setattr(diagnosis_tables, "MAX_PAGE_CHARACTERS", 150)
    monkeypatch.setattr(diagnosis_tables, "MAX_FILE_CHARACTERS", 100)
    monkeypatch.setattr(diagnosis_tables, "MIN_FILE_CHARACTERS", 20)
    packer = diagnosis_tables.CsvPacker()
    for name in "abc":
        packer.add(name, [{"name": "123456789"}] * 50, 50)
    packer.add("empty", [], 0)
    assert [(file.rows, file.all_rows) for file in packer.files.values()] == [(10, 50), (5, 50), (2, 50)]
    text = gzip.decompress(base64.b64decode(packer.files["c"].packed)).decode()
    assert list(csv.reader(io.StringIO(text))) == [["name"], ["123456789"], ["123456789"]]


@pytest.mark.parametrize(("rate", "text"), [(0, "0%"), (0.004, "0.4%"), (0.384, "38%"), (0.996, "99.6%"), (1, "100%")])
def test_a_rate_is_never_rounded_to_all_or_nothing(rate, text):
    assert format_rate(rate) == text


def test_help_lists_check_first(cli):
    assert re.search(r"Find where a model fails:\W+(\w+)", cli("--help")[1])[1] == "check"
