"""Fuzzing texts and tables."""

import json
import re

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.data.mutators.text import TEXT_MUTATORS
from nncov.fuzzing.validity import TextValidity
from tests.support import outside

KINDS = {kind.name: kind() for kind in TEXT_MUTATORS}
KEPT = ["never", "nothing", "don't", "doesn 't", "n't", "1,200", "3.5", "thirteen", "Not", "without"]


def test_each_slip_by_hand():
    text = "It is a lovely film , never dull"
    expected = {
        "typo": "It is a locely film , never dull",
        "swap": "It is a loevly film , never dull",
        "drop": "It is a loely film , never dull",
        "case": "it is a lovely film , never dull",
        "punctuation": "It is a lovely film never dull",
        "spacing": "It  is a lovely film , never dull",
        "contraction": "It's a lovely film , never dull",
    }
    assert {name: mutator.apply(text, 1, [0] * 4) for name, mutator in KINDS.items()} == expected


@given(
    st.lists(
        st.sampled_from([*KEPT, "wonderful", "it 's", ",", "!", "ÉCLAIRS", "映画が面白かった", "a"]), min_size=1
    ).map(" ".join),
    st.sampled_from(list(KINDS)),
    st.lists(st.floats(0, 0.9999), min_size=4, max_size=4),
)
def test_negations_and_numbers_are_left_alone(text, name, draws):
    changed = KINDS[name].apply(text, 1, draws)
    assert all(changed.count(word) == text.count(word) for word in KEPT if " " not in word)
    assert abs(len(changed) - len(text)) <= 2


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("not wonedrful at 5", 1),
        ("NOT wondeful at 5.", 1),
        ("wonderful at 5", 0),
        ("not wonderful at 6", 0),
        ("not wodnrful at 5", 0),
        ("not fine in 5", 0),
    ],
)
def test_text_validity(text, valid):
    assert TextValidity().holds(text, "not wonderful at 5") == valid


def keyword_model():
    """Positive just if it finds the word 'wonderful'."""
    layer = nn.Linear(1, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0], [2]]), torch.tensor([1.0, 0])
    return nncov.load_model(
        layer, encode=lambda texts: np.array([["wonderful" in text.lower()] for text in texts], float)
    )


def test_text_findings_are_shrunk_shown_replayed_and_measured(tmp_path, visit):
    texts = ["a truly wonderful <b>picture</b> , all told", "plainly awful stuff", "wonderful"]
    found = nncov.fuzz(keyword_model(), (texts, [1, 0, 0]), budget=300, control=True, out=(out := tmp_path / "out"))
    (finding,), (row,) = found.findings, map(json.loads, (out / "findings.jsonl").read_text().splitlines())
    assert (finding.source, len(finding.steps), found.seeds, row["label"]) == (0, 1, 2, 1)
    assert re.fullmatch(r"a truly wo\w{5,6}l <b>picture</b> , all told", row["text"]) and "wonderful" not in row["text"]
    page = visit(out / "report.html")
    assert (
        page.inner_text("del") == "wonderful"
        and page.inner_text("ins") in row["text"]
        and "<b>" in page.inner_text(".pairs p")
    )
    assert nncov.replay(out, keyword_model()).still_failing == 1
    assert nncov.measure(keyword_model(), out, text="text", criteria="nc").accuracy == 0


def test_your_own_text_mutator_and_oracle():
    class Shout(nncov.TextMutator):
        name = "shout"

        def apply(self, text, strength, draws):
            return text + "!" * int(9 * strength)

    found = nncov.fuzz(
        keyword_model(), ["so so"], mutators=Shout, oracles=lambda texts, *_: ["!!!" in t for t in texts], budget=50
    )
    assert re.fullmatch("so so!{3,4}", json.loads(found.inputs.x[0])[0])
    for arguments, message in [
        ({"mutators": "rotate"}, "Unknown mutator"),
        ({"free": "a"}, "columns of a table"),
        ({"preset": "nlc-paper"}, "for images"),
    ]:
        with pytest.raises(nncov.UsageError, match=message):
            nncov.fuzz(keyword_model(), ["so so"], **arguments)


def test_rows_keep_to_their_range_type_and_frozen_columns(tmp_path, visit):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"age": rng.integers(18, 80, 200), "pay": rng.random(200), "rent": rng.random(200)})
    frame = frame.assign(sex=rng.choice(["f", "m"], 200), town=rng.choice(["a", "b"], 200))
    layer = nn.Linear(5, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0.0] * 5, [0.02, 1, 1, 0.3, 0.3]]), torch.tensor([2.3, 0])
    model = nncov.load_model(layer, encode=lambda rows: rows.assign(sex=rows.sex == "m", town=rows.town == "a"))
    found = nncov.fuzz(model, frame, free="sex", freeze="rent", budget=3000, out=(out := tmp_path / "out"))
    new = pandas.read_json(out / "findings.jsonl", lines=True, precise_float=True)
    old = frame.iloc[new["nncov_source"]].reset_index(drop=True)
    assert (
        new["age"].dtype == np.int64 and new[["rent", "town"]].values.tolist() == old[["rent", "town"]].values.tolist()
    )
    for column in ("age", "pay"):
        moved = (new[column] - old[column]).abs()
        assert (
            0 < moved.max() <= 0.2 * frame[column].std()
            and new[column].between(frame[column].min(), frame[column].max()).all()
        )
    assert (new["sex"] != old["sex"]).any() and nncov.replay(out, model).still_failing == found.distinct_failures
    assert re.match("(age|pay|sex) ", visit(out / "report.html").inner_text(".pairs p"))
    for arguments, message in [
        ({"free": "Sex"}, "no input column 'Sex'"),
        ({"freeze": "age,pay,rent"}, "No column may change"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.fuzz(model, frame, **arguments)


def test_a_matrix_is_a_table_whose_findings_are_a_matrix(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(100, 3)
    found = nncov.fuzz(model, x, freeze="1", budget=1000, out=tmp_path / "out").inputs
    assert found.x.dtype == np.float32 and (found.x[:, 1] == x[found.source, 1].numpy()).all() and len(found.x)
    assert (model(torch.from_numpy(found.x)).argmax(1).numpy() != found.y).all()


def test_distilberts_findings_replay(tmp_path):
    model = outside.hub_model(outside.DISTILBERT)
    found = nncov.fuzz(model, outside.shared("data/sst2/dev.tsv"), limit=10, budget=50, out=tmp_path / "out")
    assert nncov.replay(tmp_path / "out", model).still_failing == found.distinct_failures > 0
