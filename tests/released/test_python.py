"""The names, arguments, attributes and callbacks of the released Python interface."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import nncov
from tests.released.support import IMAGES, RANGES, TABLE, TEXT, attributes, load_run, own, run_summary

FUNCTIONS = """attack audit combine correlate defence demo diff diversity fit fuzz layers load_model measure minimize
rank record register replay report robustness study train witness""".split()  # noqa: SIM905

# Every shared option, with a value that suits the small picture model.
OPTIONS = {
    **{"weights": "images.safetensors", "mean": 0.5, "std": [0.25], "image_size": 12, "bounds": (0, 1)},
    **{"task": "classification", "encode": None, "label": None, "text": None, "columns": None},
    **{"layers": ["0", "4", "6"], "activations": False, "reduce": "max", "trace": "4", "mask": None},
    **{"classes": "classes.txt", "labels": None, "train_labels": None, "limit": 12, "train_limit": 40},
    **{"channels": None, "batch_axis": None, "skip_unreadable": True, "samples": False},
    **{"batch_size": 8, "device": "cpu", "seed": 1, "progress": None},
}

MEMBERS = {
    "Activations": "predicted finite device widths only_finite take join memo fits",
    "Campaign": "load to_dict class_name",
    "Criterion": """params label title means caveat needs_reference needs_prior needs_originals monotone order_free
        fresh check_size fit new_prior start_from add_originals renumber update gain admit value scores merge result
        state load_state undefined _update _gain _admit _merge _result""",
    "Hits": "where at",
    "Mutator": "params label geometric graded describe prepare apply",
    "Profile": "save load to_dict",
    "Reference": "widths require_traces cached",
    "Result": "to_dict",
    "RowMutator": "params label geometric graded describe apply",
    "Run": "save load to_dict class_name",
    "ShareCriterion": "kind cells_per_neuron hits fit check_size value result state load_state",
    "TextMutator": "params label geometric graded describe apply",
}


def signature(function):
    """Describes the arguments. A function that takes `**options` is described as taking each of them by keyword."""
    found = {}
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= {name: {"keyword": True} for name in OPTIONS if name not in found}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            found["*"] = {"position": at}
        else:
            entry = found[parameter.name] = {"keyword": parameter.kind is not parameter.POSITIONAL_ONLY}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                entry["position"] = at
            if parameter.default is not parameter.empty:
                entry["default"] = repr(parameter.default)
    return found


def test_names(as_released):
    as_released({name: getattr(nncov, name) is not None for name in nncov.__all__})


def test_kinds_of_error():
    assert issubclass(nncov.UsageError, nncov.NncovError)
    assert issubclass(nncov.CannotFit, nncov.NncovError)
    with pytest.raises(nncov.UsageError):
        nncov.measure(**IMAGES, test="test.npz", criteria="unknown")
    with pytest.raises(nncov.NncovError):
        nncov.measure(**IMAGES, test="missing.npz")


def test_the_network_that_the_docs_import(as_released):
    from nncov.models.zoo.digits import DigitsNet

    as_released({name: tuple(value.shape) for name, value in DigitsNet().state_dict().items()})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments(name, as_released):
    found = signature(getattr(nncov, name))
    as_released({f"argument {key}": value for key, value in found.items()})
    required = [key for key, entry in found.items() if "position" in entry and "default" not in entry]
    as_released(required, "required")


@pytest.mark.parametrize("name", MEMBERS)
def test_class_members(name, as_released):
    found = {}
    for member in MEMBERS[name].split():
        value = getattr(getattr(nncov, name), member)
        if inspect.isroutine(value):
            found[member] = {key: entry for key, entry in signature(value).items() if "position" in entry}
        else:
            found[member] = value if isinstance(value, bool | str) else {}
    as_released(found)


SUITE = {"test": "test.npz"}
CALLS = {
    "measure": ({**SUITE, "train": "train.npz", "criteria": RANGES}, "inputs neurons accuracy"),
    "fit": ({"train": "train.npz"}, "inputs"),
    "layers": (SUITE, "neurons trace"),
    "rank": (SUITE, "order scores apfd diversity"),
    "minimize": ({**SUITE, "criteria": "tknc"}, "kept"),
    "fuzz": ({**SUITE, "budget": 40, "guide": "none"}, "evaluations seeds stop_reason"),
    "replay": ({"folder": "released/attack"}, "findings still_failing failing passed"),
    "attack": ({**SUITE, "attacks": "fgsm", "eps": [4 / 255]}, "inputs correct robust_correct robust_accuracy"),
    "robustness": ({**SUITE, "batches": 3, "samples_per_batch": 2}, ""),
    "defence": ({**SUITE, "defended_weights": "retrained.safetensors"}, "inputs correct cav crr csr ccv cos"),
    "train": ({"train": "train.npz", "epochs": 1}, "accuracy losses"),
    "audit": (
        {"test": "many.npz", "limit": 150, "criteria": "tknc", "suites": 20, "size": 25},
        "inputs failures size",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_with_every_option(name, as_released):
    arguments, names = CALLS[name]
    stages = []
    options = {**OPTIONS, **arguments, "progress": lambda stage, done, total: stages.append(stage)}
    result = getattr(nncov, name)(model="own.py:images", **options)
    assert all(isinstance(warning, str) for warning in result.warnings)
    assert result.to_dict()["format"] == 1
    as_released({**attributes(result, names), "stages": dict.fromkeys(stages, True)})


def test_diversity_and_record_with_every_option(as_released):
    as_released(nncov.diversity("own.py:images", "test.npz", **OPTIONS), "diversity")
    model = nncov.load_model("own.py:images", weights="images.safetensors").module.eval()
    data = np.load("test.npz")
    options = {**OPTIONS, "weights": None, "limit": None}
    with nncov.record(model, train="train.npz", criteria=RANGES, **options) as recorder:
        model((torch.from_numpy(data["x"])[:, None] / 255 - 0.5) / 0.25)
        recorder.label(torch.from_numpy(data["y"]))
    as_released(run_summary(recorder.run), "record")


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({**TEXT, "test": "reviews.csv"}, id="text"),
        pytest.param({**TABLE, "test": "rows.csv", "columns": ["height", "width", "site"]}, id="columns"),
        pytest.param({**TABLE, "test": "rows.csv", "task": "other"}, id="task"),
        pytest.param({**IMAGES, "test": "test.npz", "labels": "test-labels.npy"}, id="labels"),
        pytest.param({**IMAGES, **SUITE, "train": "train.npz", "train_labels": "train-labels.npy"}, id="train_labels"),
        pytest.param({**IMAGES, "test": "test.npz", "activations": True}, id="activations"),
    ],
)
def test_options_for_other_data(job, as_released):
    as_released(run_summary(nncov.measure(**job, criteria=["nc", "nlc"])))


def test_options_for_arrays(as_released):
    x = np.load("test.npz")["x"][..., None]
    as_released(run_summary(nncov.measure(**IMAGES, test=x, channels="last", criteria="nlc")), "channels")
    model = nncov.load_model("own.py:table", weights="table.safetensors")
    steps = torch.linspace(-1, 1, 105).view(5, 7, 3)
    as_released(run_summary(nncov.measure(model, steps, batch_axis=1, criteria="nlc")), "batch_axis")
    masked = nncov.measure(model, steps, mask=lambda x: (torch.arange(7) < 3).expand(len(x), 7), criteria="nlc")
    as_released(run_summary(masked), "mask")


def test_attributes_of_a_run(as_released):
    run = load_run("all")
    assert isinstance(run, nncov.Run)
    assert "kmnc" in run
    result = run["kmnc"]
    assert isinstance(result, nncov.Result)
    assert all(isinstance(layer, nncov.LayerResult) for layer in result.layers.values())
    as_released(
        {
            **attributes(run, "inputs neurons accuracy warnings notes"),
            "layers": [attributes(layer, "name type neurons inputs never_active missed") for layer in run.layers],
            "skipped": [attributes(layer, "name type reason") for layer in run.skipped],
            "result": attributes(result, "name label params kind value covered total details notes warnings reason"),
            "by layer": {
                name: attributes(layer, "value covered total fraction neurons") for name, layer in result.layers.items()
            },
            "nlc": {name: layer.fraction for name, layer in run["nlc"].layers.items()},
        }
    )


def test_attributes_of_layers_report_and_diff(as_released):
    found = nncov.layers(**IMAGES, test="test.npz")
    as_released([attributes(layer, "name type neurons") for layer in found.measured], "measured")
    as_released([attributes(layer, "name type reason") for layer in found.skipped], "skipped")
    outputs = {"html": "r.html", "markdown": "r.md", "junit": "r.xml", "json": "r.json"}
    report = nncov.report("released/all.nncov", fail_under={"accuracy": 1}, **outputs)
    assert report.run.inputs == 30
    assert not report.passed
    assert all(Path(path).stat().st_size for path in outputs.values())
    as_released([attributes(gate, "name kind limit value passed") for gate in report.gates], "gates")
    diff = nncov.diff("released/shard-0.nncov", "released/shard-1.nncov", max_drop="nc=1%")
    assert all(hasattr(diff, name) for name in ("criteria", "accuracy", "classes", "gates"))
    as_released(attributes(diff, "compares newly_failing newly_passing passed"), "diff")


def test_json_keys_are_attributes(as_released):
    job = {**IMAGES, "test": "test.npz", "limit": 6}
    results = {
        "attack": nncov.attack(**job, attacks="fgsm:eps=0.1"),
        "robustness": nncov.robustness(**job, batches=3, samples_per_batch=2),
        "defence": nncov.defence(**job, defended_weights="retrained.safetensors"),
        "fuzz": nncov.fuzz(**job, budget=100),
        "rank": nncov.rank(**job),
        "minimize": nncov.minimize(**job),
        "replay": nncov.replay("released/attack", **IMAGES),
        "audit": nncov.audit(**IMAGES, test="many.npz", criteria="tknc", suites=20, size=25),
        "correlate": nncov.correlate("scores.csv", resamples=0),
    }
    found = {name: [key for key in result.to_dict() if hasattr(result, key)] for name, result in results.items()}
    as_released({name: {f"has {key}": True for key in keys} for name, keys in found.items()})
    for examples in (results["attack"].examples, results["fuzz"].inputs):
        assert len(examples.x) == len(examples.y) == len(examples.predicted) == len(examples.source)
    as_released(results["rank"].rows(), "rows")


def test_train_gives_its_model():
    trained = nncov.train(**IMAGES, train="train.npz", epochs=1)
    assert isinstance(trained.model.module, torch.nn.Module)
    assert nncov.measure(trained.model, "train.npz", criteria="nc").accuracy == trained.accuracy


def test_watch_and_progress_of_a_campaign(as_released):
    counts, stages = [], []
    job = {"budget": 200, "control": True, "watch": counts.append, "progress": lambda *step: stages.append(step[0])}
    nncov.fuzz(**IMAGES, test="test.npz", train="train.npz", **job)
    as_released(counts[-1], "watch", only_types=True)
    as_released(dict.fromkeys(stages, True), "stages")


def test_own_criteria(as_released):
    job = {**IMAGES, "test": "test.npz", "train": "train.npz"}
    criteria = [own("Signs")(margin=0.1), "released_signs:margin=1", own("AboveMean"), own("Largest")]
    run = nncov.measure(**job, criteria=criteria)
    as_released({**run_summary(run), "scores": run.table.scores["largest"]})

    shards = [nncov.measure(**job, criteria=own("Largest"), shard=f"{at}/2") for at in range(2)]
    assert nncov.combine(*shards)["released_largest"].value == pytest.approx(run["released_largest"].value, rel=1e-4)
    with pytest.raises(nncov.NncovError):
        nncov.measure(**job, criteria=own("Largest")(floor=-1))
    with pytest.raises(nncov.CannotFit):
        nncov.measure(**job, criteria=own("AboveMean"), train_limit=5)


def test_own_criterion_used_directly(as_released):
    first = nncov.Activations({"layer": torch.tensor([[1.0, -1.0], [1.0, 0.0]])})
    second = nncov.Activations({"layer": torch.tensor([[-1.0, -1.0], [-1.0, 1.0]])})
    criterion = own("Signs")(margin=0.5)
    criterion.update(first)
    copy = criterion.fresh()
    copy.load_state(criterion.state())
    found = {"before": copy.value(), "gain": criterion.gain(second), "admit": criterion.admit(second)}
    copy.merge(criterion)
    as_released({**found, "merged": copy.result().to_dict(), **attributes(criterion, "label params")})
