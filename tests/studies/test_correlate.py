import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import nncov
from tests.support import outside
from tests.support.hostile import HOSTILE

CLEAN = "name,a,b,c\np,1.5,2,9\nq,2.5,1,7\nr,3.25,4,8\ns,4,3,5\nt,5.5,6,1\nu,6,5,2\n"


def taus(table, **options):
    return {(p["a"], p["b"]): p["statistic"] for p in nncov.correlate(table, resamples=0, **options).pairs}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def test_the_published_table(cli):
    table = outside.shared("reference/dong2019-100-models.csv")
    result = json.loads(cli("correlate", table, "--by", "dataset", "--cluster", "arch", "--json", "-")[1])
    pairs = {(pair["group"], pair["a"], pair["b"]): pair for pair in result["pairs"]}
    mnist, cifar = dict.fromkeys(key[0] for key in pairs)
    for group, a, b, tau, p in [
        (mnist, "NC", "KNC", 0.4890, 1.5e-7),
        (cifar, "NC", "KNC", 0.3471, 9.1e-4),
        (mnist, "KNC", "CL1", -0.1838, 0.045),
        (cifar, "KNC", "CL1", -0.4397, 2.6e-5),
        (mnist, "LSA", "Lipz", -0.5257, None),
        (cifar, "LSA", "Lipz", -0.4505, None),
        (mnist, "TKNP", "Lipz", 0.5992, None),
    ]:
        found = pairs[group, a, b]
        assert found["statistic"] == pytest.approx(tau, abs=5e-5) and found["n"] == {mnist: 56, cifar: 44}[group]
        assert found["low"] < tau < found["high"] and (p is None or found["p"] == pytest.approx(p, rel=0.04))
    assert pairs[cifar, "TKNP", "Lipz"]["statistic"] is None and len(pairs) == 2 * 66
    assert not pairs[mnist, "KNC", "CL1"]["significant"] and result["skipped"] == ["variant"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        ("Results of May\n\n" + CLEAN.replace("\nr", "\n,,,\nr"), "utf-8"),
        (
            CLEAN.replace("1.5", '"1,5"').replace("2.5", '"2,5"').replace("3.25", '"3,25"').replace("5.5", '"5,5"'),
            "utf-8",
        ),
        (CLEAN.replace(",9\n", ",9e120\n"), "utf-8"),
        (CLEAN.replace("\n", "%\n").replace("c%", "c"), "utf-8"),
    ],
)
def test_tables_as_people_save_them(saved, text, encoding):
    # Of the 15 pairs of rows, a and b order 12 alike, a and c 2, and b and c 3.
    expected = {("a", "b"): 9 / 15, ("a", "c"): -11 / 15, ("b", "c"): -9 / 15}
    assert taus(saved(text, encoding=encoding)) == pytest.approx(expected)


def test_gaps_words_and_constants(saved):
    result = nncov.correlate(saved("a,b,flat\n1,1,7\n2,failed,7\n3,,7\n4,2,7\n5,NA,7\n6,3,7\n"))
    found = {(p["a"], p["b"]): (p["statistic"], p["n"]) for p in result.pairs}
    assert found == {("a", "b"): (1, 3), ("a", "flat"): (None, 6), ("b", "flat"): (None, 3)}
    assert all(
        any(part in text for text in result.warnings) for part in ("'failed' (line 3)", "b (3)", "undefined: flat")
    )


def test_spellings_of_a_group_count_as_one(saved):
    result = nncov.correlate(saved("set,a,b\nMnist,1,1\nMNIST,2,\uff12\uff0e\uff15\n\uff4dnist,3,3\n"), by="set")
    assert [(p["group"], p["n"], p["statistic"]) for p in result.pairs] == [("Mnist", 3, 1)]
    assert result.warnings == ("set has both 'Mnist' and 'MNIST'. Such spellings count as one.",)


def test_choosing_columns_and_methods(saved):
    table = saved(CLEAN)
    assert list(taus(table, rows="C")) == [("c", "a"), ("c", "b")] and list(taus(table, columns="b,a")) == [("b", "a")]
    assert list(taus(table, rows=["a", "b"], columns=["b", "a"])) == [("a", "b")]
    # The ranks of a and b differ by 1 in every row: 1 - 6 * 6 / (6 * 35).
    assert taus(table, method="Spearman")["a", "b"] == pytest.approx(29 / 35)
    rows = [{"x": x, "y": 3 - 2 * x} for x in (0, 1, 5)]
    assert taus(rows, method="pearson") == {("x", "y"): pytest.approx(-1)}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\nx,1\ny,2\nz,3\n", {}, "two columns of numbers"),
        ("a,b\n", {}, "no rows"),
        (CLEAN, {"by": "nmae"}, "Did you mean 'name'"),
        (CLEAN, {"columns": "name,a"}, "holds text"),
        (CLEAN, {"method": "kendal"}, "Did you mean 'kendall'"),
        (CLEAN.replace("q,", ","), {"by": "name"}, "line 3 has no name"),
        ("a;b\n1.234;1\n2.345;2\n3.456;3\n", {}, "thousands separator"),
        ("a,b\n1%,1\n0.02,2\n3%,3\n", {}, "percentages"),
        (",".join(f"c{n}" for n in range(500)) + ("\n" + "1," * 499 + "1") * 3, {}, "limit is 100,000"),
        ("a,b\n" + "1,2\n2,1\n" * 30_000, {"resamples": 100_000}, "resamples=83333"),
    ],
    ids=range(10),
)
def test_refusals(saved, text, options, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.correlate(saved(text), **options)


def test_titles_stay_text_and_other_files_are_kept(cli, saved, visit, tmp_path):
    table = saved(CLEAN.replace("name,a", 'name,"{}"'.format(HOSTILE.replace('"', '""'))))
    assert [cli("correlate", table, "--out", "out")[0] for _ in range(2)] == [0, 0]
    assert HOSTILE in "".join(ElementTree.parse("out/figures/matrix-1.svg").getroot().itertext())
    page = visit(tmp_path / "out" / "report.html", 375)
    assert HOSTILE in page.inner_text("tbody") and page.evaluate("document.documentElement.scrollWidth") <= 375
    with Path("out/pairs.csv").open() as file:
        assert next(csv.DictReader(file))["a"] == f"'{HOSTILE}"
    assert "is kept" in cli("correlate", table, "--out", tmp_path)[2]
    assert "named twice" in cli("correlate", table, "--json", table)[2]
