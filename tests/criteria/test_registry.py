import pytest

import nncov
from nncov.criteria.registry import UnknownCriterion, create_criterion


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("kmnc", "kmnc"),
        (" KMNC : K = 1e3 ", "kmnc:k=1000"),
        ("kmnc:k=100", "kmnc"),
        ("nc:scaled=No,threshold=1/4", "nc:threshold=0.25,scaled=false"),
        ("lsc:upper=150,lower=-50", "lsc:lower=-50,upper=150"),
    ],
)
def test_one_label_for_every_spelling(text, label):
    assert create_criterion(text).label == label


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kmcn", "Did you mean 'kmnc'"),
        ("zzz", "Choose from: .*kmnc"),
        ("nc:treshold=1", "Did you mean 'threshold'"),
        ("kmnc:100", "key=value"),
        ("kmnc:k=2,k=3", "twice"),
        ("kmnc:k=2.5", "whole number"),
        ("kmnc:k=0", "from 1 to"),
        ("kmnc:k=1e9", "from 1 to"),
        ("nbc:sigma=nan", "a number"),
        ("nbc:sigma=1/0", "a number"),
        ("nlc:greedy=maybe", "true or false"),
        ("nc:threshold=2", "scaled=false"),
        ("lsc:lower=3,upper=3", "less than"),
    ],
)
def test_bad_specifications(text, message):
    with pytest.raises(nncov.UsageError, match=message):
        create_criterion(text)


def test_an_unknown_name_has_its_own_error():
    with pytest.raises(UnknownCriterion):
        create_criterion("zzz")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(nncov.UsageError, match="built-in"):
        nncov.register(type("Mine", (nncov.ShareCriterion,), {"name": "nc", "__module__": "mine"}))


def test_an_installed_package_can_bring_a_criterion(tmp_path, monkeypatch):
    (tmp_path / "brought.py").write_text(
        "from nncov.criteria.topk import TopKCoverage as T\nclass C(T): name = 'brought'"
    )
    (info := tmp_path / "brought-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: brought\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[nncov.criteria]\nbrought = brought:C\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert create_criterion("brought:k=3").params == {"k": 3}
