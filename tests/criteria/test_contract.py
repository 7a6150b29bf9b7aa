"""What every registered criterion, and a user's own, must do."""

import json

import pytest
import torch

from examples.own_criterion import SignCoverage
from nncov import Activations, NncovError
from nncov.criteria.registry import create_criterion, registered_criteria
from nncov.data.tensors import to_arrays, to_tensors
from nncov.io.storage import read_tree, write_tree
from tests.support.batches import fitted, random_batch

VARIANTS = [
    "nc:threshold=2,scaled=false",
    "tknp:k=3",
    "cc:radius=1.5",
    "nlc:greedy=true,step=7",
    "nlc:prior=true",
    "nlc:greedy=true,prior=true,step=7",
    "region:k=2,anchors=50",
]
REFERENCE, SUITE, CANDIDATES = random_batch(1, 200), random_batch(2, 90, 1.2), random_batch(3, 12, 2.0)

pytestmark = pytest.mark.parametrize("spec", [*registered_criteria(), *VARIANTS])


def measured(spec, *batches):
    criterion = fitted(spec, REFERENCE)
    for batch in batches:
        criterion.update(batch)
    return criterion


def assert_alike(first, second):
    a, b = first.result(), second.result()
    assert a.value == pytest.approx(b.value, rel=1e-9)
    assert (a.covered, a.total, a.params, a.warnings) == (b.covered, b.total, b.params, b.warnings)
    assert {n: x.value for n, x in a.layers.items()} == pytest.approx({n: x.value for n, x in b.layers.items()})
    assert a.details.get("by_class") == b.details.get("by_class")
    assert a.details.get("growth") == b.details.get("growth")


def test_result_is_complete(spec):
    assert SignCoverage.name in registered_criteria()
    result = measured(spec, SUITE).result()
    assert result.value > 0 and result.layers and result.title and result.means and result.caveat
    assert create_criterion(result.label).params == create_criterion(spec).params
    if result.kind == "share":
        assert result.value == result.covered / result.total <= 1
        assert result.covered == sum(layer.covered for layer in result.layers.values())
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["value"] == result.value


@pytest.mark.parametrize("size", [1, 13])
def test_batch_size_changes_nothing(spec, size):
    pieces = [SUITE.take(slice(start, start + size)) for start in range(0, len(SUITE), size)]
    assert_alike(measured(spec, *pieces), measured(spec, SUITE))


def test_order_matters_only_where_declared(spec):
    crowded = Activations.join([SUITE, random_batch(5, 60, 0.5)])
    shuffles = [measured(spec, crowded.take(torch.randperm(len(crowded)))) for _ in range(4)]
    if create_criterion(spec).order_free:
        for shuffled in shuffles:
            assert_alike(shuffled, measured(spec, crowded))
    else:
        assert len({shuffled.result().value for shuffled in shuffles}) > 1


def test_merge_equals_one_run_or_is_refused(spec):
    first, second = measured(spec, SUITE.take(slice(31))), measured(spec, SUITE.take(slice(31, None)))
    if not first.order_free:
        with pytest.raises(NncovError, match="depends on the order"):
            first.merge(second)
        return
    empty = measured(spec)
    empty.merge(first)
    empty.merge(second)
    empty.merge(measured(spec))
    assert_alike(empty, measured(spec, SUITE))
    assert_alike(first, measured(spec, SUITE.take(slice(31))))


def test_merge_refuses_another_criterion(spec):
    with pytest.raises(NncovError, match="Cannot merge"):
        measured(spec).merge(create_criterion("tknc:k=7"))


def test_saved_state_scores_unfitted_and_goes_on_when_fitted(spec, tmp_path):
    half = measured(spec, SUITE.take(slice(40)))
    write_tree(tmp_path / "state", "run", to_arrays(half.state()))
    state = to_tensors(read_tree(tmp_path / "state", "run"))
    resumed, bare = measured(spec), create_criterion(spec)
    resumed.load_state(state)
    resumed.update(SUITE.take(slice(40, None)))
    bare.load_state(state)
    assert_alike(resumed, measured(spec, SUITE))
    assert_alike(bare, half)


def test_the_keys_of_the_state_are_those_of_stored_files(spec):
    share = {"inputs", "counts", "by_class"}
    families = {
        ("nc", "tknc", "signs"): share,
        ("kmnc", "nbc", "snac"): share | {"rangeless"},
        ("lsc", "dsc", "mdsc"): share | {"bounds", "bounds_are_uncertain", "notes", "missed"},
        ("region", "lrc"): share | {"anchors"},
        ("tknp",): {"patterns", "layers"},
        ("cc",): {"radii", "centres", "radiusless"},
        ("nlc",): {"layers", "priors", "waiting", "too_wide"},
        ("ss", "sv", "vs", "vv"): {"chunks", "originals", "counts"},
    }
    criterion = measured(spec, SUITE)
    for names, keys in families.items():
        if criterion.name in names:
            assert set(criterion.state()) == keys


def test_empty_suite_scores_zero(spec):
    criterion = measured(spec, SUITE.take(slice(0)))
    result = criterion.result()
    assert result.details.get("increase", result.value) == pytest.approx(0, abs=1e-12)
    assert criterion.gain(SUITE.take(slice(0))).shape == (0,)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_inputs_are_left_out(spec, poison):
    dirty = Activations.join([CANDIDATES.take(slice(3)), SUITE])
    dirty.layers["a"][0, 0] = dirty.trace[1, 0] = dirty.outputs[2, 0] = poison
    assert_alike(measured(spec, dirty), measured(spec, SUITE))
    assert measured(spec).gain(dirty)[:3].tolist() == [0, 0, 0]


def test_gain_is_what_the_candidate_alone_adds(spec):
    seen = SUITE.take((SUITE.layers["a"][:, 0] > 0).nonzero()[: 14 if "nlc" in spec else 6, 0])
    criterion, before = measured(spec, seen), measured(spec, seen).result()
    gains = criterion.gain(CANDIDATES)
    assert_alike(criterion, measured(spec, seen))
    assert gains.max() > 0
    for row, gain in enumerate(gains.tolist()):
        after = measured(spec, seen, CANDIDATES.take(slice(row, row + 1))).result()
        raised = sum(max(0, after.layers[name].value - layer.value) for name, layer in before.layers.items())
        assert gain == pytest.approx(raised if before.name == "nlc" else after.value - before.value, abs=1e-9)


def test_admitting_credits_each_gain_once(spec):
    criterion = measured(spec, SUITE.take(slice(7)))
    before, alone = criterion.result().value, criterion.gain(CANDIDATES)
    credits = criterion.admit(Activations.join([CANDIDATES, CANDIDATES]))
    assert credits.sum() > 0 and criterion.value() == criterion.result().value
    if spec in ("nlc", "nlc:prior=true"):  # Its credits are lower bounds, and what it holds is exact.
        taken = Activations.join([CANDIDATES, CANDIDATES]).take(credits > 0)
        assert_alike(criterion, measured(spec, SUITE.take(slice(7)), taken))
        assert credits.sum() <= criterion.value() - before
    elif not spec.startswith("nlc"):
        assert credits.sum() == pytest.approx(criterion.value() - before) and not credits[12:].any()
        # Under MC/DC, candidates also make pairs with one another.
        assert credits[0] == alone[0] and ((credits[:12] <= alone).all() or spec in ("ss", "sv", "vs", "vv"))


def test_monotone_criteria_never_fall(spec):
    criterion, values = measured(spec), []
    for batch in [SUITE.take(slice(14)), random_batch(4, 70, 0.1), SUITE.take(slice(14, 28))]:
        criterion.update(batch)
        values.append(criterion.result().value)
    assert (values == sorted(values)) == criterion.monotone


def test_no_tensor_is_made_on_the_default_device(spec):
    """On a GPU such a tensor would be on the wrong device. Here it would be a meta tensor, and fail."""
    with torch.device("meta"):
        criterion = measured(spec, SUITE.take(slice(50)), SUITE.take(slice(50, None)))
        gains, value = criterion.gain(CANDIDATES.take(slice(None))), criterion.result().value
    assert value == pytest.approx(measured(spec, SUITE).result().value)
    assert gains.tolist() == pytest.approx(measured(spec, SUITE).gain(CANDIDATES).tolist())
