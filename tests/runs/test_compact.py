"""A compact run is reported and compared as the full one is."""

from pathlib import Path

import pytest
import torch
from torch import nn

import nncov
from nncov.criteria.registry import registered_criteria
from tests.support.planted import sides, sides_classifier


@pytest.fixture(scope="module")
def saved(digits, tmp_path_factory):
    """Return a folder with two suites' runs of all criteria, each in full and compact."""
    folder = tmp_path_factory.mktemp("compact")
    model, train, (x, y) = digits[:3]
    profile = nncov.fit(model, train)
    for name, rows in (("a", slice(60)), ("b", slice(60, 100))):
        outputs = {"out": folder / f"{name}.nncov", "compact_out": folder / f"{name}-compact.nncov"}
        nncov.measure(model, (x[rows], y[rows]), profile=profile, criteria=list(registered_criteria()), **outputs)
    return folder


def test_reports_and_differences_are_those_of_the_full_run(saved):
    assert nncov.report(saved / "a-compact.nncov").to_dict() == nncov.report(saved / "a.nncov").to_dict()
    pages = []
    for suffix in ("", "-compact"):
        difference = nncov.diff(saved / f"a{suffix}.nncov", saved / f"b{suffix}.nncov", html=saved / "diff.html")
        assert difference.lost_anchors
        assert sum(change.only_a or 0 for change in difference.criteria)
        pages.append(str(difference.to_dict()).replace("-compact", ""))
    assert pages[0] == pages[1]


def test_what_needs_the_full_run_says_so(saved):
    with pytest.raises(nncov.NncovError, match=r"a-compact\.nncov is a compact run.* cannot be combined"):
        nncov.combine(saved / "a-compact.nncov", saved / "b.nncov")
    with pytest.raises(nncov.NncovError, match="cannot name a witness"):
        nncov.witness(saved / "a-compact.nncov", "ss", "hidden", 0, 0)


def test_the_full_run_is_never_replaced_by_its_compact_form(saved):
    with pytest.raises(nncov.NncovError, match="named twice"):
        nncov.report(saved / "a.nncov", compact_out=saved / "a.nncov")


def test_the_size_does_not_grow_with_the_square_of_the_width(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, 2))
    nncov.measure(model, torch.randn(20, 4), out=tmp_path / "full.nncov")
    nncov.report(tmp_path / "full.nncov", compact_out=tmp_path / "compact.nncov")
    assert (tmp_path / "full.nncov").stat().st_size > 8 * 1024**2 / 2
    assert (tmp_path / "compact.nncov").stat().st_size < 50 * 1024


def test_a_compact_check_keeps_its_findings(tmp_path):
    diagnosis = nncov.check(sides_classifier(), sides(600, 0, dark=150), compact_out=tmp_path / "compact.nncov")
    assert diagnosis.slices
    again = nncov.check(tmp_path / "compact.nncov")
    assert [found.inputs.tolist() for found in again.slices] == [found.inputs.tolist() for found in diagnosis.slices]


def test_a_stored_compact_run_opens_and_compares():
    fixtures = Path(__file__).parents[1] / "fixtures"
    difference = nncov.diff(fixtures / "compact-2.nncov", fixtures / "format-2.nncov")
    by_label = {change.label: change for change in difference.criteria}
    assert by_label["nlc"].a == pytest.approx(by_label["nlc"].b)
    assert (by_label["kmnc:k=5"].only_a, by_label["kmnc:k=5"].only_b) == (0, 0)
