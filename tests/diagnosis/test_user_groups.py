"""Matching metadata with the inputs, and the error rates of the user's groups."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import fisher_exact

from nncov.diagnosis.metadata import load_metadata, read_other_columns
from nncov.diagnosis.user_groups import compare_user_groups
from nncov.errors import UsageError

INDEX = np.arange(3)
FILES = ["cat/a.png", "cat/b.png", "dog/c.png"]


def codes(warnings):
    return [warning.code for warning in warnings]


@pytest.mark.parametrize(
    ("text", "names", "cameras", "warnings"),
    [
        ("file,camera\nC.PNG,z\n/data/cat/a.png,x\nb,y", FILES, ["x", "y", "z"], []),
        ("photo,camera\nc.png,z\na.png,x", FILES, ["x", None, "z"], ["metadata-incomplete"]),
        ("file,camera\nd.png,x\ne.png,y\nf.png,z", FILES, None, ["metadata-matches-nothing"]),
        ("file,camera\na.png,x\nb.png,y\nc.png,z\na.png,w", FILES, ["x", "y", "z"], ["metadata-rows-repeated"]),
        ("index,camera\n2,z\n0,x\n1,y", None, ["x", "y", "z"], []),
        ("id,camera\n3,z\n1,x\n2,y", None, ["x", "y", "z"], []),
        ("index,camera\n7,z\n8,x\n9,y", None, None, ["metadata-matches-nothing"]),
        ("text,camera\ncc,z\naa,x\nbb,y", ["aa", "bb", "cc"], ["x", "y", "z"], []),
        ("site,camera\nn,x\nn,y\ns,z", None, ["x", "y", "z"], []),
        ("site,camera\nn,x\nn,y", None, None, ["metadata-matches-nothing"]),
        ("site,camera\nn,x\nn,y\ns,z\ns,w", None, ["x", "y", "z"], ["metadata-matched-by-order"]),
    ],
)
def test_metadata_is_matched_with_the_inputs(tmp_path, text, names, cameras, warnings):
    (tmp_path / "metadata.csv").write_text(text + "\n")
    metadata = load_metadata(tmp_path / "metadata.csv", INDEX, names)
    assert codes(metadata.warnings) == warnings
    if cameras is None:
        assert pd.isna(metadata.columns["camera"]).all()
    else:
        assert metadata.columns["camera"].tolist() == cameras


@pytest.mark.parametrize(
    ("text", "column", "warnings"),
    [
        ("camera\nx\ny\nx", "camera", []),
        ("Camera model\nx\ny\nx", "Camera model", []),
        ("x\ny\nx", "0", ["table-without-header"]),
    ],
)
def test_a_lone_column_of_metadata_has_a_title_unless_its_first_cell_recurs(tmp_path, text, column, warnings):
    (tmp_path / "metadata.csv").write_text(text + "\n")
    metadata = load_metadata(tmp_path / "metadata.csv", INDEX, None)
    assert {name: cells.tolist() for name, cells in metadata.columns.items()} == {column: ["x", "y", "x"]}
    assert codes(metadata.warnings) == warnings
    assert not any("text" in warning.replace(str(tmp_path), "") for warning in metadata.warnings)


def test_a_data_frame_is_matched_by_its_index_or_by_a_shared_id():
    frame = pd.DataFrame({"lux": [3, 1, 2]}, index=["c.png", "a.png", "b.png"])
    assert load_metadata(frame, INDEX, FILES).columns["lux"].tolist() == [1, 2, 3]
    frame = pd.DataFrame({"ID": [20, 30, 10], "lux": [2, 3, 1]})
    test = pd.DataFrame({"id": [10, 20, 30]})
    assert load_metadata(frame, INDEX, None, test=test).columns["lux"].tolist() == [1, 2, 3]


def test_other_columns_come_from_a_table_or_from_a_datasets_dicts(tmp_path):
    (tmp_path / "test.csv").write_text("text,Site\naa,1\nbb,2\ncc,3\n")
    dataset = [{"x": torch.zeros(2), "Site": torch.tensor(site)} for site in (1, 2, 3)]
    for test in (tmp_path / "test.csv", dataset, pd.DataFrame({"Site": [1, 2, 3]})):
        columns = read_other_columns(test, np.array([0, 2]), ["site", "absent"]).columns
        assert {name: values.tolist() for name, values in columns.items()} == {"Site": [1, 3]}
    for test in (np.zeros((3, 2)), (np.zeros((3, 2)), INDEX), tmp_path, [tmp_path], iter(dataset)):
        assert not read_other_columns(test, np.array([0, 2]), ["site"]).columns


def test_a_group_is_compared_with_the_rest_by_a_corrected_exact_test():
    time = np.array(["night"] * 21 + ["day"] * 70 + [None] * 10, dtype=object)
    failed = np.isin(np.arange(101), [*range(10), 30, 31, 32, 33])
    groups, warnings = compare_user_groups({"time": time}, failed, np.arange(101) != 20)
    night = groups[0]
    assert (night.value, night.size, night.error_rate, night.rest_error_rate) == ("night", 21, 0.5, 0.05)
    assert night.p == pytest.approx(3 * fisher_exact([[10, 10], [4, 76]], alternative="greater").pvalue)
    assert [group.value for group in groups[1:]] == ["day", "(missing)"]
    assert not warnings


def test_numbers_are_binned_and_a_common_value_stands_alone():
    columns = {"age": np.arange(100) // 2 * 1.0, "gain": np.maximum(np.arange(100.0) - 89, 0) ** 2}
    columns["gain"][:5] = [0.1, 0.2, 0.3, 0.4, 0.5]
    groups, _ = compare_user_groups(columns, np.zeros(100, dtype=bool), np.ones(100, dtype=bool))
    ages = [(f"{start} to {start + 9}", 20) for start in range(0, 50, 10)]
    assert [(group.value, group.size) for group in groups] == [*ages, ("0", 85), ("0.1 to 100", 15)]


def test_a_column_with_a_value_for_each_input_gets_a_warning():
    columns = {"uuid": np.array(list("abcdef"), dtype=object), "number": np.arange(6.0)}
    groups, warnings = compare_user_groups(columns, np.zeros(6, dtype=bool), np.ones(6, dtype=bool))
    assert not groups
    assert codes(warnings) == ["column-forms-no-groups"] * 2


def test_groups_without_labels_have_only_a_size():
    nothing = np.zeros(4, dtype=bool)
    groups, _ = compare_user_groups({"site": np.array([1.0, 1, 2, 2])}, nothing, nothing, ["SITE"])
    assert [(group.size, group.error_rate, group.p) for group in groups] == [(2, None, 1), (2, None, 1)]


def test_an_unknown_column_is_an_error_that_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"no column 'cam'.*slice_by= one of: site"):
        compare_user_groups({"site": np.ones(2)}, np.zeros(2, dtype=bool), np.ones(2, dtype=bool), ["cam"])
