import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import nncov
from nncov.data.digits import write_digits
from nncov.reports.plots import MAX_LABEL_LENGTH
from tests.fixtures import stored
from tests.support.awkward import mlp
from tests.support.hostile import HOSTILE
from tests.support.studying import file_of, preset_jobs, tasks_run


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, nncov.study("depth", folder, preset="smoke")


def test_the_rows_are_what_measuring_gives(smoke, tmp_path):
    folder, result = smoke
    weights, data = file_of(folder, "train LeNet-5", ".safetensors"), write_digits(tmp_path, enlarge=4)
    specs = ["vv", "nlc", "nc:threshold=0.5", "kmnc:k=10", "nbc:sigma=1", "tknc:k=3"]
    job = {"weights": weights, "train": data / "train.npz", "limit": 150, "train_limit": 400, "criteria": specs}
    run = nncov.measure("zoo:lenet5", data / "full.npz", **job)
    rows = [row for row in result.rows if row["model"] == "LeNet-5"]
    found = {(row["sweep"], row["criterion"], row["setting"] or row["layer"]): row["value"] for row in rows}
    keys = [("depth", "vv", None), ("depth", "nlc", None)]
    keys += [("parameter", name, setting) for name, setting in [("nc", 0.5), ("kmnc", 10), ("nbc", 1), ("tknc", 3)]]
    assert [found[key] for key in keys] == pytest.approx([r.value for r in run.criteria])
    assert found["position", "vv", "conv2"] == run["vv"].layers["conv2"].value and rows[0]["accuracy"] == run.accuracy
    sizes = [(row["inputs"], row["value"]) for row in rows if (row["sweep"], row["criterion"]) == ("size", "vv")]
    assert [size for size, _ in sizes] == [20, 20, 60, 60, 150] and sizes[0][1] < sizes[2][1] < sizes[4][1]
    with (folder / "results.csv").open() as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == [row["value"] for row in result.rows]


def test_only_what_is_missing_is_run(smoke, tmp_path):
    folder = shutil.copytree(smoke[0], tmp_path / "moved")
    files = {json.loads(file.read_text())["name"]: file for file in (folder / "tasks").iterdir()}
    files["measure LeNet-1"].write_text('{"name": "meas')
    (folder / "results.csv").unlink()
    assert tasks_run("depth", folder, preset="smoke")[0] == 1
    shutil.rmtree(folder / "files")
    assert tasks_run("depth", folder, preset="smoke")[0] == 0
    files["measure LeNet-1"].unlink()
    (folder / "results.csv").unlink()
    count, result = tasks_run("depth", folder, preset="smoke")
    assert count == 2 and result.rows == smoke[1].rows


def test_a_folder_made_with_other_settings_is_kept(smoke, cli, tmp_path):
    before = (smoke[0] / "study.json").read_bytes()
    code, _, err = cli("study", "depth", "--preset", "smoke", "--seed", 1, "--out", smoke[0])
    assert code == 1 and "differ in seed" in err and (smoke[0] / "study.json").read_bytes() == before
    (tmp_path / "mine.txt").write_text("x")
    assert "is kept" in cli("study", "depth", "--preset", "smoke", "--out", tmp_path)[2]


def test_a_plan_with_a_failing_task_and_then_another_model(cli, demo, visit, tmp_path):
    shutil.copytree(demo, tmp_path / "plans" / "demo")
    text = f"""sizes = [30]\n[data.d]\ntrain = "demo/train.npz"\ntest = "demo/full.npz"\nlimit = 60
[[models]]\nmodel = "zoo:lenet1"\nepochs = 1
[[models]]\nname = {json.dumps(HOSTILE)}\nfamily = {json.dumps(HOSTILE)}
model = "zoo:digits-cnn"\nweights = "demo/weights.safetensors"
"""
    (plan := tmp_path / "plans" / "plan.toml").write_text(text)
    code, _, err = cli("study", "depth", "--plan", plan, "--out", "out")
    result = json.loads(Path("out/results.json").read_text())
    assert (
        code == 1 and "2 tasks failed" in err and "needs 'train zoo:lenet1'" in result["failures"]["measure zoo:lenet1"]
    )
    assert {row["model"] for row in result["rows"]} == {HOSTILE} and f"\"'{HOSTILE[:5]}" in Path(
        "out/results.csv"
    ).read_text()
    legend_label = HOSTILE[: MAX_LABEL_LENGTH - 1] + "…"
    assert legend_label in "".join(ElementTree.parse("out/figures/depth.svg").getroot().itertext())
    assert HOSTILE in visit(tmp_path / "out" / "report.html").inner_text("tbody")
    plan.write_text(text.replace("lenet1", "digits-cnn"))
    count, result = tasks_run("depth", "out", plan=plan)
    assert count == 2 and not result.failures


def test_your_own_models_by_flags_or_as_objects(cli, demo, model_flags, tmp_path):
    job = ["--train", demo / "train.npz", "--test", demo / "full.npz", "--limit", 40, "--out", "a", "--json", "-"]
    assert json.loads(cli("study", "depth", *model_flags, *job)[1])["rows"][0]["layers"] == 4
    plan = {"data": {"d": {"train": torch.rand(50, 4), "test": torch.rand(20, 4)}}, "models": [{"model": mlp()}]}
    assert [tasks_run("depth", tmp_path / "b", plan=plan)[0] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "dpeth"}, "Did you mean 'depth'"),
        ({"preset": "cpu"}, "Give its folder with data="),
        ({"preset": "cpu", "data": "nowhere"}, "does not exist"),
        ({"plan": {"size": [1]}}, "Did you mean 'sizes'"),
        ({"plan": {"sizes": 5}}, "sizes: 5 is not allowed. Input should be a valid list"),
        ({"plan": {"sections": [0]}}, "k must be"),
        ({"plan": {"models": [{"name": "a"}]}}, "'model' is missing"),
        ({"plan": {"models": [{"model": "zoo:lenet1", "data": "other"}]}}, "needs `data`"),
    ],
)
def test_bad_plans(arguments, message, tmp_path):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.study(**{"name": "depth", "out": tmp_path / "out", "preset": "smoke", **arguments})
    assert not (tmp_path / "out").exists()


def test_the_full_preset_finds_its_data():
    tasks = preset_jobs("depth", "cpu")
    assert len({task.key for task in tasks if "depth" in task.settings["sweeps"]}) == 10


def test_a_folder_of_format_1_resumes(tmp_path):
    folder = shutil.copytree(Path(stored.__file__).with_name("study-1"), tmp_path / "old")
    count, old = tasks_run("depth", folder, preset="smoke", plan=stored.plan())
    fresh = nncov.study("depth", tmp_path / "new", preset="smoke", plan=stored.plan())
    assert count == 0 and [row["value"] for row in old.rows] == pytest.approx([row["value"] for row in fresh.rows])


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (375, "dark")])
def test_the_report(smoke, visit, width, scheme):
    page = visit(smoke[0] / "report.html", width, scheme)
    assert page.locator("#depth svg").count() == 12 and page.locator("#size-1 .band").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    label_colour = page.locator("#depth svg text").first.evaluate("text => getComputedStyle(text).fill")
    assert label_colour == page.locator(".lead").first.evaluate("text => getComputedStyle(text).color")
    assert (smoke[0] / "figures" / "depth.pdf").read_bytes().startswith(b"%PDF")
    assert smoke[1].to_frame().shape[0] == len(smoke[1].rows) and smoke[1]._repr_html_().startswith("<iframe")
