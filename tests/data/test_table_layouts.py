"""Tables are read plainly. Each guess about a header, a separator, an encoding or a sheet is stated or refused."""

import json

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.data.cells import typed_column
from nncov.data.classes import read_classes
from nncov.data.formats.registry import read_table_file
from nncov.data.table import TableOptions, table_from_frame
from tests.support.workbooks import write_workbook


def read(folder, text, wanted=(), name="data.csv", saved_as="utf-8", **options):
    (folder / name).write_bytes(text.encode(saved_as))
    return read_table_file(folder / name, list(wanted), TableOptions(**options))


def rows_of(table):
    return ["|".join(table.columns), *("|".join(map(str, row)) for row in zip(*table.columns.values(), strict=True))]


def guesses(table):
    return [assumption.option for assumption in table.assumptions]


def measure_texts(data, **options):
    """Returns the run, and the texts that the model got."""
    seen = set()

    def encode(texts):
        seen.update(texts)
        return torch.tensor([[float(len(text))] for text in texts])

    return nncov.measure(nn.Linear(1, 2), data, text="text", encode=encode, criteria="nc", **options), seen


@pytest.mark.parametrize(
    ("text", "expected_guesses"),
    [
        ("body,label\nhi,greeting\nwhy,question\nok,comment\n", []),
        ("body,kind\nhi,greeting\nwhy,question\nok,comment\n", ["header"]),
        ("age,2019,2020\n1,2,3\n4,5,6\n", ["header"]),
        ("country,2019,2020\nPeru,2,3\nChad,5,6\n", ["header"]),
        ("2019,2020\n1,2\n4,5\n", ["header"]),
        ("0,1,2\n0,1,2\n3,4,5\n", ["header"]),
        ("text,label\nInvoice number,0\nDue date,1\nTotal,1\n", []),
        ("text,words,label\nDue date,2,0\nSum,1,1\n", []),
        ("text\nsome\ntext\nTotal\n", []),
        ("a,b\n1,2\n3,4\n", []),
    ],
)
def test_the_first_row_is_the_header_and_the_last_is_data(tmp_path, text, expected_guesses):
    table = read(tmp_path, text)
    assert rows_of(table) == text.replace(",", "|").splitlines()
    assert guesses(table) == expected_guesses and not table.warnings


@pytest.mark.parametrize("title", ["Survey\n", "Exported,today\n", "Survey,,\n\n# by hand, twice\n"])
@pytest.mark.parametrize("footer", ["", "Total,4,6\n", "\nSource: us,,\n"])
def test_titles_and_footers_are_left_out_and_named(tmp_path, title, footer):
    table = read(tmp_path, f"{title}text,size,label\na,1,2\nb,3,4\n{footer}")
    assert rows_of(table) == ["text|size|label", "a|1|2", "b|3|4"]
    assert guesses(table) == ["header"] and len(table.warnings) == bool(footer)


def test_options_override_the_header_and_the_separator(tmp_path):
    assert rows_of(read(tmp_path, "400,410\n1,2\n")) == ["0|1", "400|410", "1|2"]
    assert rows_of(read(tmp_path, "400,410\n1,2\n", header=1)) == ["400|410", "1|2"]
    assert rows_of(read(tmp_path, "good,pos\nbad,neg\n", header=0)) == ["0|1", "good|pos", "bad|neg"]
    assert rows_of(read(tmp_path, "good,pos\nbad,neg\n", wanted=["0", "1"])) == ["0|1", "good|pos", "bad|neg"]
    assert guesses(read(tmp_path, "a;b\n1;2\n")) == ["separator"]
    table = read(tmp_path, "x:y\na:b\n1:2\n", separator=":", header=2)
    assert rows_of(table) == ["a|b", "1|2"] and not table.assumptions
    for bad in ({"header": 0}, {"separator": "ab"}, {"encoding": "hex"}):
        with pytest.raises(nncov.UsageError):
            measure_texts(tmp_path / "data.csv", **bad)


TEXTS = st.lists(st.text('ab ,;|"\n\t', min_size=1, max_size=8).map(str.strip).filter(bool), min_size=1, max_size=6)


@given(TEXTS, st.sampled_from(["text", "body"]), st.booleans())
def test_one_column_from_pandas_comes_back(tmp_path, texts, title, index):
    table = read(tmp_path, pandas.DataFrame({title: texts}).to_csv(index=index), wanted=[title])
    assert table.columns == {title: texts}


@pytest.mark.parametrize("first", ["a fine film", "good", "well, yes"])
def test_one_column_without_a_header_keeps_its_first_text(tmp_path, first):
    texts = [first, "dull, slow", "two\nlines", "so; so"]
    table = read(tmp_path, pandas.Series(texts).to_csv(index=False, header=False), wanted=["text"])
    assert table.columns == {"text": texts} and guesses(table) == ["header"]


def test_a_lone_word_above_texts_is_a_header_with_a_warning(tmp_path):
    table = read(tmp_path, "good\nbad film\n")
    assert [warning.code for warning in table.warnings] == ["header-unclear"]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["хороший фильм", "да"]),
        ("koi8-r", ["хороший фильм", "скучный сюжет"]),
        ("shift_jis", ["これはよい", "テスト"]),
        ("gbk", ["猫", "很好的电影"]),
        ("big5", ["好", "很好的電影"]),
        ("euc-kr", ["좋은 영화", "지루한"]),
        ("cp1253", ["καλή ταινία", "βαρετή"]),
        ("cp1250", ["świetny film", "słaba fabuła"]),
        ("mac_roman", ["café crème", "süß"]),
    ],
)
def test_a_national_encoding_is_refused_until_it_is_named(tmp_path, encoding, texts):
    path = tmp_path / "test.csv"
    path.write_text(f"text,label\n{texts[0]},{texts[0]}\n{texts[1]},{texts[1]}\n", encoding=encoding)
    with pytest.raises(nncov.NncovError, match="encoding="):
        read_table_file(path, [])
    (tmp_path / "utf8.txt").write_text("\n".join(texts), encoding="utf-8")
    run, seen = measure_texts(path, encoding=encoding, classes=tmp_path / "utf8.txt")
    assert seen == set(texts) and run.table.label.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_windows_1252_is_an_assumption(tmp_path, name):
    table = read(tmp_path, '"« Créée à São João » für 5 m³, ¿no?"\n', name=name, saved_as="cp1252")
    assert "encoding" in guesses(table) and "Créée à São João" in table.columns["text"][0]


ROWS = [["text", "share", "label"], ["NA", 0.1 + 0.2, 1], ["007", 2, 0]]


@pytest.mark.parametrize("rows", [ROWS, [["Survey"], [], *ROWS], [[], *([None, *row] for row in ROWS)]])
def test_a_workbook_is_read_as_its_csv_export(tmp_path, rows):
    path = write_workbook(tmp_path / "a.xlsx", {"Sheet1": [], "Sheet2": rows})
    table = read_table_file(path, [])
    assert rows_of(table) == ["text|share|label", "NA|0.30000000000000004|1", "007|2|0"]
    assert table.lines == [len(rows) - 1, len(rows)]


def test_a_sheet_is_chosen_by_name_or_by_its_use(tmp_path):
    sheets = {"Notes": [["text"], ["note"]], "Test": ROWS, "Classes": [["index", "name"], [0, "no"], [1, "yes"]]}
    path = write_workbook(tmp_path / "a.xlsx", sheets)
    assert measure_texts(path, classes=path)[1] == {"NA", "007"}
    assert measure_texts(path, sheet="notes")[1] == {"note"}
    assert read_classes(path, TableOptions(sheet="Classes")).names == {0: "no", 1: "yes"}
    with pytest.raises(nncov.NncovError, match="Give sheet= one of: Notes, Test, Classes"):
        read_table_file(path, [])


def test_labels_in_a_workbook(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((2, 1), np.float32))
    labels = write_workbook(tmp_path / "y.xlsx", {"Sheet1": ROWS})
    assert nncov.measure(nn.Linear(1, 2), tmp_path / "x.npy", labels=labels).table.label.tolist() == [1, 0]


@pytest.mark.parametrize(
    "xml",
    [
        '<row r="1"><c r="A1"><v>1</v></c></row><row r="1048576"><c r="XFD1048576"><v>1</v></c></row>',
        '<row><c t="s"><v>0</v></c></row>' * 300,
    ],
    ids=["far corner", "long shared text"],
)
def test_a_small_workbook_cannot_ask_for_gigabytes(tmp_path, xml):
    path = write_workbook(tmp_path / "a.xlsx", {"Sheet1": xml}, ["x" * 2**20])
    with pytest.raises(nncov.NncovError, match="over the limit"):
        read_table_file(path, [])


def test_a_damaged_workbook_is_named(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {"Sheet1": "<row><c"})
    for content in (path.read_bytes(), path.read_bytes()[:200], b"a,b\n"):
        path.write_bytes(content)
        with pytest.raises(nncov.NncovError, match=r"a\.xlsx"):
            read_table_file(path, [])


def test_a_file_or_a_dtype_carries_its_class_order(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    order = ["low", "medium", "high"]
    frame = pandas.DataFrame({"label": pandas.Categorical(["high", "low"] * 300, order)})
    frame.to_parquet(tmp_path / "pandas.parquet")
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": order}}}}
    hub_table = arrow.table({"label": [2, 0]}, metadata={"huggingface": json.dumps(features)})
    parquet.write_table(hub_table, tmp_path / "hub.parquet")
    assert table_from_frame(frame, "frame").categories == {"label": order}
    for path in tmp_path.iterdir():
        assert read_table_file(path, []).categories == {"label": order}, path


@pytest.mark.parametrize("name", ["small.csv", "small.tsv"])
def test_a_subset_with_a_nul_reads_back(tmp_path, name):
    texts = ["a\0b\tc"]
    nncov.minimize("zoo:lstm", texts, criteria="tknc", out=tmp_path / name)
    assert read_table_file(tmp_path / name, []).columns["text"] == texts


def test_a_title_above_one_column_and_a_code_fence_are_left_out(tmp_path):
    assert rows_of(read(tmp_path, 'My report\n""\nbody\nfine\n')) == ["body", "fine"]
    assert rows_of(read(tmp_path, "```csv\na,b\n1,2\n```\n")) == ["a|b", "1|2"]


def test_a_point_beside_decimal_commas_may_separate_thousands(tmp_path):
    table = read(tmp_path, "a\tb\n0,5\t1.200\n", name="a.tsv")
    with pytest.raises(nncov.NncovError, match="cannot tell whether"):
        typed_column(table, "b")


def test_a_key_that_the_first_object_lacks_keeps_its_place(tmp_path):
    assert list(read(tmp_path, '{"b": 1}\n{"a": 2, "b": 3}', name="a.jsonl").columns) == ["a", "b"]


def test_a_sheet_of_notes_is_passed_over(tmp_path):
    table = read_table_file(write_workbook(tmp_path / "a.xlsx", {"Read me": [["Hello"]], "Sheet1": ROWS}), [])
    assert table.columns["text"] == ["NA", "007"] and guesses(table) == ["sheet"]


def test_correlate_reads_a_sheet_and_states_its_guesses(tmp_path):
    rows = [["Scores"], ["a", "b"], [1, 4], [2, 3], [3, 2], [4, 1]]
    path = write_workbook(tmp_path / "a.xlsx", {"First": ROWS, "Second": rows})
    result = nncov.correlate(path, sheet="Second", resamples=0)
    assert result.pairs[0]["statistic"] == pytest.approx(-1)
    assert [item["about"] for item in result.to_dict()["assumptions"]] == ["header"]


def test_the_header_that_numpy_writes_as_a_comment(tmp_path):
    np.savetxt(tmp_path / "data.csv", [[1, 0, 0], [0, 1, 1]], delimiter=",", header="a,b,label")
    assert nncov.measure(nn.Linear(2, 2), tmp_path / "data.csv", criteria="nc").table.label.tolist() == [0, 1]
    assert rows_of(read(tmp_path, "# by hand, twice\na,b\n1,2\n")) == ["a|b", "1|2"]


def test_dummy_columns_as_pandas_writes_them(tmp_path):
    frame = pandas.get_dummies(pandas.DataFrame({"size": [1.5, 2.0, 3.0], "colour": ["red", "blue", "red"]}))
    frame.to_csv(tmp_path / "data.csv", index=False)
    model = nn.Sequential(nn.Linear(3, 2))
    expected = model(torch.tensor(frame.to_numpy(np.float32))).detach()
    np.testing.assert_allclose(nncov.extract(model, tmp_path / "data.csv")["0"], expected, atol=1e-6)


def test_options_for_files_are_warned_of_without_a_file(tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    options = {"criteria": "nc", "encoding": "cp1251"}
    run = nncov.measure(nn.Linear(2, 2), torch.rand(3, 2), **options)
    assert [warning.code for warning in run.warnings] == ["unused-option"]
    assert not nncov.measure(nn.Linear(2, 2), torch.rand(3, 2), classes=tmp_path / "classes.txt", **options).warnings
