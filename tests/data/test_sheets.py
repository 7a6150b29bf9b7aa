"""CSV, TSV, JSON Lines, Parquet and plain text."""

import csv
import json

import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import nncov
from nncov.data.batch import Batch
from nncov.data.classes import read_classes
from nncov.data.source import ReadOptions
from nncov.data.suite import open_suite
from tests.support.awkward import mlp

CLEAN = "age,share,town,label\n39,0.5,Alt Berg,yes\n1200,-1.25,Örby,no\n7,3,Alt Berg,yes\n"
ROWS = [(39, 0.5, "Alt Berg"), (1200, -1.25, "Örby"), (7, 3.0, "Alt Berg")]
TEXTS = ["fine, really", 'a "good" one', "=no formula"]


def read(data, **options):
    batch = Batch.join(list(open_suite(data, ReadOptions(**options)).batches(None)))
    return list(batch.records.rows), None if batch.labels is None else batch.labels.tolist()


def saved(folder, text, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": (CLEAN,),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"),),
    "ansi": (CLEAN, "DATA.CSV", "cp1252"),
    "unicode text": (CLEAN.replace(",", "\t"), "data.txt", "utf-16"),
    "decimal commas": ("sep=;\n" + SEMICOLONS,),
    "accounting": (CLEAN.replace("-1.25", "(1.25)").replace("39", "\uff13\uff19"),),
    "grouped": (SEMICOLONS.replace("1200", "1.200,0"),),
    "title and footer": ("People,,,\n,,,\n" + CLEAN + ",,,\nTotal,1246,,\n",),
    "spaces": (CLEAN.replace(",", " , ").replace("label", "Label"),),
    "row counter": ("".join(f"{n},{line}\n" for n, line in zip(["", 0, 1, 2], CLEAN.splitlines(), strict=True)),),
    "twice": (CLEAN.replace("7,3", "age,share,town,label\n\n7,3"),),
    "quoted": ("".join('"' + line.replace(",", '","') + '",\n' for line in CLEAN.splitlines()),),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it(variant, tmp_path):
    rows, labels = read(saved(tmp_path, *VARIANTS[variant]))
    assert (rows, labels) == (ROWS, [1, 0, 1]) and [type(cell) for cell in rows[2]] == [int, float, str]


def test_every_format_gives_the_same(tmp_path):
    frame = pandas.DataFrame({"idx": [5, 6, 7], "sentence": TEXTS, "label": [1, 0, 1]}, index=[3, 1, 2])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv", sep="\t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json", orient="records", indent=1)
    frame.to_parquet(tmp_path / "a.parquet")
    samples = list(zip(TEXTS, [1, 0, 1], strict=True))
    loaders = [DataLoader(items, batch_size=2) for items in (samples, frame.to_dict("records"))]
    for data in [
        *tmp_path.iterdir(),
        frame,
        (TEXTS, [1, 0, 1]),
        (frame["sentence"], frame["label"]),
        samples,
        *loaders,
    ]:
        assert read(data, takes_text=True) == ([(text,) for text in TEXTS], [1, 0, 1]), data
    for plain in (saved(tmp_path, "\n\n".join(TEXTS), "a.txt"), saved(tmp_path, "\n".join(["text", *TEXTS])), TEXTS):
        assert read(plain, takes_text=True) == ([(text,) for text in TEXTS], None)


SENTENCES = st.lists(st.text('ab ,;"#', min_size=1, max_size=8).map(str.strip).filter(bool), min_size=1, max_size=6)


@given(SENTENCES)
def test_a_quote_mark_in_a_tsv_never_swallows_rows(tmp_path, texts):
    texts = ['"open', *texts, 'close"']
    path = saved(tmp_path, "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv")
    assert read(path, takes_text=True)[0] == [(text,) for text in texts]


@given(SENTENCES, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_a_csv_writer_quotes_comes_back(tmp_path, texts, separator, quoting):
    texts = [*texts, "two\nlines"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("text", "label"), *((t, 0) for t in texts)])
    assert read(tmp_path / "a.csv", takes_text=True)[0] == [(text,) for text in texts]


def test_a_column_of_words_with_many_gaps_stays_words(tmp_path):
    text = "age,note,label\n" + "30,,yes\n" * 9 + "40,late,no\n"
    assert read(saved(tmp_path, text), takes_missing_values=True)[0][-1] == (40, "late")


def test_columns_labels_and_gaps(tmp_path):
    path = saved(tmp_path, CLEAN.replace("7,3", ",3").replace("no", ""))
    assert read(path, label="town", columns=["Share", "age"], takes_missing_values=True) == (
        [(0.5, 39), (-1.25, 1200), (3, None)],
        [0, 1, 0],
    )
    assert read(path, skip_unreadable=True, classes=read_classes(["no", "maybe", "yes"])) == (ROWS[:2], [2, -1])
    assert read(saved(tmp_path, "1.5,2,1\n3,4,0\n"), label="2") == ([(1.5, 2), (3, 4)], [1, 0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"label": "income"}, "no column 'income'. Give label= one of: age, share, town, label"),
        (CLEAN.replace("share", "target"), {}, "could be in target, label"),
        ("a,b\nx y,z\n", {"takes_text": True}, "Give text= one of: a, b"),
        (CLEAN.replace("share", "age"), {}, "two columns called 'age'"),
        (CLEAN.replace("Örby", ""), {}, "line 3: town has no value"),
        (CLEAN.replace("Örby", "Ör,by"), {}, "line 3 has more cells"),
        (CLEAN.replace("Örby", '"Örby'), {}, "line 3.*quote marks"),
        (CLEAN.replace("1200", '"1,200"'), {}, "line 3: cannot tell whether '1,200'"),
        ("a,b\n" + "1,2\n" * 20 + "1,2x\n", {}, "line 22: '2x' is not a number"),
        ("age,label\n", {}, "no rows"),
        (
            CLEAN,
            {"model_classes": read_classes(["NO", "MAYBE"])},
            "line 2 has the label 'yes', and the model has NO, MAYBE",
        ),
        ("a,y\n1,2\n", {"model_classes": read_classes(["no", "yes"])}, "the label '2'"),
    ],
)
def test_bad_tables(tmp_path, text, options, message):
    with pytest.raises(nncov.NncovError, match=message):
        read(saved(tmp_path, text), **options)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_damaged_files(tmp_path, name):
    with pytest.raises(nncov.NncovError, match=name):
        read(saved(tmp_path, '{"a": 1}\n{"a": ', name))


def test_a_table_of_numbers_is_a_matrix_and_others_need_an_encoder(tmp_path, cli):
    x, model = torch.rand(30, 4).double(), mlp().double()
    frame = pandas.DataFrame(x.numpy(), columns=list("abcd")).assign(y=model(x).argmax(1).numpy())
    frame.to_csv(tmp_path / "a.csv", index=False)
    run = nncov.measure(model, tmp_path / "a.csv")
    assert run.accuracy == 1 and run["nlc"].value == pytest.approx(nncov.measure(model, x)["nlc"].value)
    for reference in ({"train": frame}, {"profile": nncov.fit(model, frame)}):
        with pytest.raises(nncov.NncovError, match="columns="):
            nncov.measure(model, frame.rename(columns={"a": "e"}), **reference)
        assert nncov.measure(model, frame[list("bacdy")], **reference)["nbc"].value == 0
        assert nncov.measure(model, frame[list("bacdy")], columns="a,b,c,d", **reference)["nbc"].value == 0
    assert nncov.measure(mlp(classes=1), frame.assign(y=x[:, 0].numpy())).classes is None
    code = "from torch import nn\nnet = nn.Linear(2, 2)\ndef rows(frame):\n    return frame[['age', 'share']]\n"
    job = ["measure", "--model", f"{saved(tmp_path, code, 'm.py')}:net", "--test", saved(tmp_path, CLEAN)]
    assert "these columns hold text: town" in cli(*job)[2]
    assert json.loads(cli(*job, "--encode", "m.py:rows", "--json", "-")[1])["labelled"] == 3


@pytest.mark.parametrize("name", ["small.csv", "small.tsv", "small.jsonl"])
def test_a_subset_of_texts_reads_back(tmp_path, name):
    texts = [*TEXTS, "two\nlines", "- a dash", "fine, really"]
    subset = nncov.minimize("zoo:lstm", (texts, [0, 1] * 3), criteria="tknc:k=20", out=tmp_path / name)
    assert read(tmp_path / name, takes_text=True) == (
        [(texts[at],) for at in subset.kept],
        [at % 2 for at in subset.kept],
    )
    assert {1, 2, 3} <= set(subset.kept) and (name.endswith("jsonl") or "'=no" in (tmp_path / name).read_text())


def test_json_numbers_may_be_quoted_among_numbers(tmp_path):
    rows = [{"a": 1, "code": "01"}, {"a": " 2.5", "code": "2"}, {"a": "n/a", "code": "3"}]
    path = saved(tmp_path, json.dumps(rows), "a.json")
    assert read(path, takes_missing_values=True)[0] == [(1, "01"), (2.5, "2"), (None, "3")]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ('{"a": 1, "label": 0}\n{"a": 1, "label": 1e999}', "a.jsonl", "row 2: label is infinite"),
        ("a,label\n1,0\n2,\x001\n", "a.csv", "line 3 holds a NUL byte"),
    ],
)
def test_a_stray_value_is_named_by_its_place(tmp_path, text, name, message):
    with pytest.raises(nncov.NncovError, match=message):
        read(saved(tmp_path, text, name))


def test_no_cell_is_changed_by_the_habits_of_pandas(tmp_path):
    texts = ["NA", "null", "007", "1e3", "True"]
    assert read(saved(tmp_path, "\n".join(["text", *texts])), takes_text=True)[0] == [(text,) for text in texts]
    rows = [(2**53 + 1, 0.1 + 0.2), (None, 1 / 3)]
    frame = pandas.DataFrame(rows, columns=["a", "b"], dtype=object)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    saved(tmp_path, json.dumps([{"a": a, "b": b} for a, b in rows]), "a.json")
    for name in ("a.csv", "a.parquet", "a.json"):
        assert repr(read(tmp_path / name, takes_missing_values=True)[0]) == repr(rows), name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nx,1,2\ny,3,4\nz,5,6,7\n", "line 2 has more cells"),
        ('text,label\n"two\nlines",1\n\nx,1,2\n', "line 5 has more cells"),
        ('text,label\n"open,1\nx,0\n"quoted",1\n', "line 2.*quote marks"),
    ],
)
def test_rows_are_never_shifted_or_joined(tmp_path, text, message):
    with pytest.raises(nncov.NncovError, match=message):
        read(saved(tmp_path, text))
