import errno
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import nncov
from nncov.io import files
from nncov.studies.correlation import analyses
from nncov.studies.runner import write_smoke_data
from tests.fixtures import stored
from tests.support.studying import file_of, preset_jobs, tasks_run

PAPER = {
    "coverage": "nc kmnc nbc snac tknc tknp lsc dsc",
    "robustness": "lipschitz clever1 clever2 cleverinf",
    "attack": "mr acac actc ald0 ald2 aldinf ass psd nte rgb ric cc",
    "defence": "cav crr csr ccv cos",
}
OWN = """
import nncov

class Sign(nncov.ShareCriterion):
    name = "sign"

    def hits(self, batch):
        for name, values in batch.layers.items():
            yield name, nncov.Hits.where(values < 0)

def inverted(model, x, y):
    return nncov.measure(model, (255 - x, y), criteria="nc").accuracy
"""


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("correlation")
    return folder, nncov.study("correlation", folder, preset="smoke")


@pytest.fixture
def table_alone(smoke, tmp_path):
    (tmp_path / "moved").mkdir()
    return Path(shutil.copy(smoke[0] / "results.csv", tmp_path / "moved"))


def test_the_smoke_preset_fills_every_metric(smoke):
    result = smoke[1]
    assert not result.failures and len(result.tables["models"]) == 8 and len(result.tables["retrainings"]) == 6
    for kind, metrics in {**PAPER, "coverage": PAPER["coverage"] + " nlc region"}.items():
        rows = result.tables["models" if kind in ("coverage", "robustness") else "retrainings"]
        assert [metric for metric in metrics.split() for row in rows if row[f"{kind}.{metric}"] is None] == []


def test_the_values_are_what_the_commands_give(smoke, tmp_path):
    folder, data = smoke[0], write_smoke_data(tmp_path)
    base, tuned = (file_of(folder, name, ".safetensors") for name in ("train LeNet-5", "retrain LeNet-5 (fgsm)"))
    models = {row["variant"]: row for row in smoke[1].tables["models"] if row["model"] == "LeNet-5"}
    pair = next(row for row in smoke[1].tables["retrainings"] if (row["model"], row["variant"]) == ("LeNet-5", "fgsm"))
    x, y = (np.load(data / "full.npz")[key][:100] for key in "xy")
    job = {"train": data / "train.npz", "train_limit": 300, "criteria": ["kmnc:k=1000", "tknp:k=2"]}
    run = nncov.measure("zoo:lenet5", (x, y), weights=tuned, **job)
    assert [models["fgsm"][f"coverage.{r.name}"] for r in run.criteria] == pytest.approx(
        [r.value for r in run.criteria]
    )
    made = [
        nncov.attack("zoo:lenet5", (x[at:30:2], y[at:30:2]), weights=base, attacks=f"fgsm:eps={eps}")
        for at, eps in enumerate((0.2, 0.3))
    ]
    examples = np.concatenate([result.examples.x for result in made])
    assert pair["attack.mr"] == pytest.approx(len(examples) / sum(result.correct for result in made))
    grown = nncov.measure("zoo:lenet5", np.concatenate([x, examples]), weights=base, **job)["kmnc"].value
    assert pair["coverage_gain.kmnc"] == pytest.approx(grown - models["base"]["coverage.kmnc"], abs=1e-4)
    assert pair["defence.cav"] == pytest.approx(models["fgsm"]["model.accuracy"] - models["base"]["model.accuracy"])
    assert pair["robustness_gain.pgd"] == pytest.approx(
        models["fgsm"]["robustness.pgd"] - models["base"]["robustness.pgd"]
    )


def test_no_test_image_is_trained_on(smoke, tmp_path):
    sets = [np.load(write_smoke_data(tmp_path) / f"{name}.npz")["x"].astype(int) for name in ("train", "full")]
    examples = np.load(file_of(smoke[0], "make examples for LeNet-1 (fgsm)", ".npz"))["x"]
    train, test = (np.abs(examples[:, None] - own[:200]).max((2, 3)).min(1) for own in sets)
    assert len(examples) and train.max() <= 0.3 * 255 + 1 < np.median(test)


def test_the_analyses_leave_out_models_below_the_floor():
    rng, rows = np.random.default_rng(0), []
    for number in range(12):
        for variant in ("base", "fgsm"):
            about = {"model": f"m{number}", "family": "ab"[number % 2], "data": "d", "variant": variant}
            cover, accuracy = rng.random(), 0.5 if (number, variant) == (0, "base") else 0.99
            values = {("model", "accuracy"): accuracy, ("model", "floor"): 0.9, ("coverage", "nc"): cover}
            values |= {("coverage", "flat"): 1, ("robustness", "pgd"): cover if accuracy > 0.9 else 9}
            rows += [{**about, "kind": kind, "metric": key, "value": v} for (kind, key), v in values.items()]
    tables = analyses.present(rows, "kendall").tables
    found = {(p["family"], p["models"], p["a"]): p for p in tables["pairs"] if p["analysis"] == "coverage"}
    every, fit = (found[None, subset, "coverage.nc"] for subset in ("all", "above the floor"))
    columns = ([row[key] for row in tables["models"]] for key in ("coverage.nc", "robustness.pgd"))
    assert every["statistic"] == pytest.approx(stats.kendalltau(*columns)[0]) and every["statistic"] < 0.99
    assert (every["n"], fit["n"], fit["statistic"], fit["significant"]) == (24, 23, pytest.approx(1), True)
    assert found[None, "all", "coverage.flat"]["statistic"] is None and found["b", "all", "coverage.nc"]["n"] == 12
    assert [row["below_floor"] for row in tables["retrainings"]] == [True] + [False] * 11


def test_changes_are_free_of_what_the_architecture_sets():
    """Larger networks have more of both, but whatever retraining adds to coverage it takes from robustness."""
    rows = []
    for size in range(1, 7):
        for variant, step in (("base", 0), ("fgsm", size * 3 % 7), ("cw", -size)):
            about = {"model": f"m{size}", "family": "f", "data": "d", "variant": variant}
            values = {("model", "neurons"): size, ("model", "floor"): 0.9, ("coverage", "nc"): 100 * size + step}
            values |= {("robustness", "pgd"): 100 * size - step, ("robustness", "lipschitz"): step - 100 * size}
            rows += [{**about, "kind": kind, "metric": key, "value": v} for (kind, key), v in values.items()]
    found = {(p["a"], p["b"]): p["statistic"] for p in analyses.present(rows, "kendall").tables["pairs"]}
    # Of the 153 pairs of models, the 18 that share an architecture disagree.
    assert found["coverage.nc", "robustness.pgd"] == pytest.approx((135 - 18) / 153)
    assert found["coverage_change.nc", "robustness_gain.pgd"] == pytest.approx(-1)
    assert found["coverage.nc", "model.neurons"] == pytest.approx(135 / (153 * 135) ** 0.5)
    assert found["robustness.pgd", "robustness.lipschitz"] == pytest.approx(-1)
    assert ("robustness.lipschitz", "robustness.pgd") not in found and ("coverage.nc", "model.floor") not in found


def test_gains_that_only_tell_the_attacks_apart():
    rows = []
    for size in range(1, 7):
        about = {"model": f"m{size}", "family": "f", "data": "d"}
        values = {("base", "coverage"): 0, ("base", "robustness"): 0}
        for attack, level in (("fgsm", 10), ("cw", 20)):
            values |= {("base", f"coverage with {attack}"): level + size, (attack, "robustness"): level - size}
        rows += [{**about, "variant": v, "kind": kind, "metric": "x", "value": n} for (v, kind), n in values.items()]
    pairs = [p for p in analyses.present(rows, "kendall").tables["pairs"] if p["a"] == "coverage_gain.x"]
    found = {(p["analysis"], p["variant"]): p["statistic"] for p in pairs}
    # 36 pairs across the attacks agree, and the 30 within them disagree.
    assert found == pytest.approx({("gains", None): 6 / 66, ("attacks", "fgsm"): -1, ("attacks", "cw"): -1})


def test_only_what_is_new_is_computed(smoke, tmp_path):
    folder = shutil.copytree(smoke[0], tmp_path / "study")
    (tmp_path / "own.py").write_text(OWN)
    plan = 'extra-criteria = ["own.py:Sign"]\nmetrics = ["own.py:inverted"]\n'
    (tmp_path / "plan.toml").write_text(plan)
    count, result = tasks_run("correlation", folder, preset="smoke", plan=tmp_path / "plan.toml")
    assert count == 2 * 8 and not result.failures and not result.warnings
    assert ("coverage.sign", "robustness.inverted") in {(pair["a"], pair["b"]) for pair in result.tables["pairs"]}
    assert all(row["coverage_gain.sign"] >= 0 for row in result.tables["retrainings"])
    (tmp_path / "plan.toml").write_text('[[extra-models]]\nmodel = "zoo:lenet1:width=2"\nepochs = 2\n')
    count, result = tasks_run("correlation", folder, preset="smoke", plan=tmp_path / "plan.toml")
    # Training; for each attack, examples twice, retraining and defence; three measurements of four models.
    assert count == 1 + 3 * 4 + 3 * 4 and len(result.tables["models"]) == 12


def test_a_study_resumes_from_its_table_alone(smoke, table_alone):
    count, result = tasks_run("correlation", table_alone.parent, preset="smoke")
    assert count == 0 and result.rows == smoke[1].rows


def test_a_task_that_lost_a_row_is_done_again(smoke, table_alone):
    lines = table_alone.read_text().splitlines(keepends=True)
    lost = next(line for line in lines if '"LeNet-1"' in line and '"base"' in line and '"lipschitz"' in line)
    table_alone.write_text("".join(line for line in lines if line is not lost))
    count, result = tasks_run("correlation", table_alone.parent, preset="smoke")
    assert count == 2 and "train LeNet-1" in result.warnings[0] and len(result.rows) == len(smoke[1].rows)


def test_tables_from_two_machines_can_be_joined(smoke, table_alone):
    head, *lines = table_alone.read_text().splitlines(keepends=True)
    table_alone.write_text("".join([head, *lines, head, *(line for line in lines if "LeNet-5" in line)]))
    count, result = tasks_run("correlation", table_alone.parent, preset="smoke", only="lenet-1")
    assert count == 0 and Counter(tuple(r.items()) for r in result.rows) == Counter(
        tuple(r.items()) for r in smoke[1].rows
    )


def test_a_table_that_was_edited(table_alone, cli):
    head, rest = table_alone.read_text().split("\n", 1)
    for titles, code, message in [
        (head.upper(), 0, ""),
        (head.replace("model", "net"), 1, "no column 'model'"),
        (head.replace("kind", "sort"), 1, "is damaged"),
    ]:
        table_alone.write_text(f"{titles}\n{rest}")
        found = cli("study", "correlation", "--redraw", "--out", table_alone.parent)
        assert found[0] == code and message in found[2]


def test_an_empty_plan_is_refused(cli, tmp_path):
    (tmp_path / "plan.toml").write_text("# nothing yet")
    code, _, err = cli("study", "correlation", "--preset", "smoke", "--plan", "plan.toml", "--out", "out")
    assert code == 2 and "sets nothing" in err


def test_redrawing_needs_only_the_table(smoke, table_alone, cli, visit):
    assert cli("study", "correlation", "--redraw", "--out", table_alone.parent)[0] == 0
    for name in ("pairs.csv", "figures/coverage-digits.svg", "figures/gains-digits.svg", "figures/defence-digits.svg"):
        assert (table_alone.parent / name).read_text() == (smoke[0] / name).read_text()
    page = visit(table_alone.parent / "report.html", 375, "dark")
    assert (
        page.locator("#gains-digits svg").count() == 3 and page.evaluate("document.documentElement.scrollWidth") <= 375
    )
    assert "not a table of the depth study" in cli("study", "depth", "--redraw", "--out", table_alone.parent)[2]


def test_a_table_of_other_settings_is_kept(table_alone):
    before = table_alone.read_bytes()
    with pytest.raises(nncov.NncovError, match="every task of its table"):
        nncov.study("correlation", table_alone.parent, preset="smoke", plan={"seed": 1})
    assert [path.read_bytes() for path in table_alone.parent.iterdir()] == [before]


def test_a_table_of_format_1_resumes(tmp_path):
    shutil.copy(Path(stored.__file__).with_name("study-table-1.csv"), tmp_path / "results.csv")
    count, old = tasks_run("depth", tmp_path, preset="smoke", plan=stored.plan())
    fresh = nncov.study("depth", tmp_path / "new", preset="smoke", plan=stored.plan())
    assert count == 0 and [row["value"] for row in old.rows] == pytest.approx([row["value"] for row in fresh.rows])


def test_a_full_disk_ends_the_study_and_costs_no_finished_task(tmp_path, monkeypatch):
    job, writes, fsync = {"preset": "smoke", "only": "LeNet-1"}, [], files.os.fsync

    def filling(descriptor):
        writes.append(descriptor)
        # The smoke data, the settings, the weights and their record, and two attacks with theirs.
        if len(writes) > 5 + 1 + 2 + 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(nncov.NncovError, match=r"no space left.*tasks are kept"):
        patch.setattr(files.os, "fsync", filling)
        nncov.study("correlation", tmp_path, **job)
    count, result = tasks_run("correlation", tmp_path, **job)
    assert count == 25 - 3 and not result.failures


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": {"attacks": {"digits": {"fgms": []}}}}, "Did you mean 'fgsm'"),
        ({"plan": {"attacks": {"digits": {"fgsm": ["fgsm"]}}}}, "one budget"),
        ({"plan": {"examples": {"cw": 0}}}, "examples.cw: 0 is not allowed.*greater than or equal to 3"),
        ({"plan": {"floors": {"digits": 95}}}, "floors.digits: 95 is not allowed.*less than or equal to 1"),
        ({"plan": {"metrics": ["accuracy"]}}, "file.py:function"),
        ({"plan": {"extra-criteria": ["kmcn"]}}, "Did you mean 'kmnc'"),
        ({"plan": {"models": [{"model": "zoo:lenet1", "parameters": {"suit": 5}}]}}, "Did you mean 'suite'"),
        ({"only": "vgg*"}, "matches no model"),
        ({"redraw": True}, "Run the study first"),
    ],
)
def test_bad_plans(arguments, message, tmp_path):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.study("correlation", tmp_path / "out", preset="smoke", **arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_the_full_presets_have_the_papers_models(preset):
    tasks = preset_jobs("correlation", preset)
    models = {(task.row_labels["data"], task.row_labels["model"], task.row_labels["variant"]) for task in tasks}
    assert [sum(data == name for data, *_ in models) for name in ("mnist", "cifar10")] == [56, 44]
    assert len({task.key for task in tasks}) == len(tasks)
