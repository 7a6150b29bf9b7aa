"""Image folders, label tables and class files."""

import numpy as np
import pytest
from PIL import Image

import nncov
from nncov.data.classes import read_classes
from nncov.data.images import open_image, to_pixels
from tests.support.awkward import small_cnn


def folder(root, *names, size=(6, 6)):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (20 * number, 0, 0)).save(root / name)
    return root


def labels(root, classes=3, **options):
    table = nncov.measure(
        small_cnn(classes=classes), root, criteria="nc", classes=options.pop("names", None), **options
    ).table
    return dict(zip(table.names, table.label.tolist(), strict=True))


def test_class_folders_are_numbered_alphabetically_and_clutter_is_ignored(tmp_path):
    folder(tmp_path, "dog/a.PNG", "cat/deep/b.jpg", "eel/c.png", ".ipynb_checkpoints/d.png", "__MACOSX/cat/e.png")
    for stray in (".DS_Store", "cat/._b.jpg", "dog/Thumbs.db", "README.txt"):
        (tmp_path / stray).write_text("x")
    assert labels(tmp_path) == {"cat/deep/b.jpg": 0, "dog/a.PNG": 1, "eel/c.png": 2}
    assert nncov.measure(small_cnn(), tmp_path).class_names == {0: "cat", 1: "dog", 2: "eel"}


def test_numbered_folders_are_their_numbers(tmp_path):
    assert labels(folder(tmp_path, "2/a.png", "10/b.png"), classes=11) == {"10/b.png": 10, "2/a.png": 2}


def test_too_few_folders_are_not_numbered_wrongly(tmp_path):
    run = nncov.measure(small_cnn(), folder(tmp_path, "cat/a.png", "eel/b.png"))
    assert run.accuracy is None and "classes=" in run.warnings[0]
    assert labels(tmp_path, names={"cat": 0, "dog": 1, "eel": 2}) == {"cat/a.png": 0, "eel/b.png": 2}
    with pytest.raises(nncov.NncovError, match="does not list, or lists twice: 'eel'"):
        labels(tmp_path, names=["cat", "dog"])


def test_no_labels(tmp_path):
    run = nncov.measure(small_cnn(), folder(tmp_path, "a.png", "b.png"))
    assert (run.inputs, run.accuracy, run.warnings) == (2, None, ())


@pytest.mark.parametrize(
    "table",
    [
        b"file,label\na.png,2\n\xc3\xa9.png,0\n",
        b"\xef\xbb\xbfLabel;File Name\r\n2;A.PNG\r\n;\r\n0;\xc3\xa9.png\r\n",
        b"My labels,\n\nimage_id,target\n\xe9,0.0\na,2.0\n",
        b'sep=|\n"a.png" | 2\n./e\xcc\x81.png|0',
        b",path,width,class\n0,C:\\data\\a.png,6,2\n1,C:\\data\\\xc3\xa9.png,6,0\n",
        b"Datei,Klasse\ra.png,2\r\xc3\xa9.png,0\r",
        "file\tlabel\na.png\t2\né.png\t0\n".encode("utf-16"),
    ],
)
def test_label_tables_as_people_save_them(tmp_path, table):
    (folder(tmp_path, "a.png", "é.png") / "Labels.CSV").write_bytes(table)
    assert labels(tmp_path) == {"a.png": 2, "é.png": 0}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\na.png,1\nz.png,0\n", "line 3: 'z.png' is not an image"),
        ("file,label\na.png,1\na.png,0\n", "line 3: a.png is labelled '0'"),
        ("file,width,kind\na.png,1,2\n", "which column"),
        ("file,label\nq,1\n", "No column"),
        ("file,label\na.png,1\nb.png,2\nc.png,n/a\n", "not class indices"),
        ('file,label\n"a.png,1\nb.png,2\nc.png,0\n', "quote"),
    ],
)
def test_unclear_label_tables_are_refused(tmp_path, table, message):
    (folder(tmp_path, "a.png", "b.png", "c.png") / "labels.csv").write_text(table)
    with pytest.raises(nncov.NncovError, match=message):
        labels(tmp_path)


def test_images_that_the_table_omits_are_named(tmp_path):
    (folder(tmp_path, "a.png", "b.png") / "labels.csv").write_text("a.png,1\n")
    assert "without a label: b.png" in nncov.measure(small_cnn(), tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "cat\nhot dog\n\n"),
        ("c.txt", "0 cat\n1 hot dog\n"),
        ("c.csv", "name\ncat\nhot dog\n"),
        ("c.csv", "index,wnid,name\n1,n2,hot dog\n0,n1,cat\n"),
        ("c.csv", "\ufeffClasses;\n;\nName;Index\ncat;0\nhot dog;1\n"),
        ("c.csv", "cat,0\nhot dog,1\n"),
        ("c.csv", ",name,index,count\n0,hot dog,1,50\n1,cat,0,70\n"),
        ("c.json", '["cat", "hot dog"]'),
        ("c.json", '{"hot dog": 1, "cat": 0}'),
        ("c.json", '{"0": ["n1", "cat"], "1": ["n2", "hot dog"]}'),
    ],
)
def test_class_files(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    classes = read_classes(tmp_path / name)
    assert classes.names == {0: "cat", 1: "hot dog"}
    assert (classes.index("Hot_Dog"), classes.index("eel")) == (1, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "1,cat\n2,dog\n", "from 1"),
        ("c.csv", "a,b,name\n0,1,cat\n1,0,dog\n", "several columns"),
        ("c.csv", "index,name\n0,cat\nx,dog\n2,eel\n3,fox\n", "line 3"),
        ("c.json", "[" * 100_000, "not valid JSON"),
        ("c.json", "{}", "needs classes"),
    ],
    ids=["from one", "two numbers", "no number", "deep", "empty"],
)
def test_unclear_class_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(nncov.NncovError, match=message):
        read_classes(tmp_path / name)


def test_a_name_that_two_classes_have_finds_neither():
    assert read_classes(["crane", "cat", "crane"]).index("crane") is None


def test_an_unreadable_image_is_named_and_skipped_only_on_request(tmp_path):
    folder(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:45])
    with pytest.raises(nncov.NncovError, match=r"b\.png.*skip_unreadable=True"):
        nncov.measure(small_cnn(), tmp_path)
    run = nncov.measure(small_cnn(), tmp_path, skip_unreadable=True)
    assert run.table.index.tolist() == [0, 2] and "b.png" in run.warnings[0]


def test_images_of_several_sizes_need_a_size(tmp_path):
    folder(folder(tmp_path, "a.png"), "b.png", size=(9, 7))
    with pytest.raises(nncov.NncovError, match=r"a.png is 6x6, b.png is 7x9.*image_size="):
        nncov.measure(small_cnn(), tmp_path)
    assert nncov.measure(small_cnn(), tmp_path, image_size=5).inputs == 2


def test_a_folder_without_images(tmp_path):
    with pytest.raises(nncov.NncovError, match="no images"):
        nncov.measure(small_cnn(), tmp_path)


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "a.tif", [255, 0, 0]),
        (Image.new("RGB", (2, 2), (0, 0, 255)).convert("P"), "a.gif", [0, 0, 255]),
        (Image.new("RGBA", (2, 2), (1, 2, 3, 100)), "a.png", [1, 2, 3]),
        (Image.fromarray(np.full((2, 2), 257 * 100, np.uint16)), "a.png", [100] * 3),
    ],
)
def test_colour_modes(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert to_pixels(open_image(tmp_path / name), 3, None)[0, 0].tolist() == colour


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned a quarter clockwise.
    Image.fromarray(np.array([[1, 2, 3]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert to_pixels(open_image(tmp_path / "a.png"), 1, None).tolist() == [[[1]], [[2]], [[3]]]


@pytest.mark.parametrize(
    "sheet",
    [",file,label\n0,2.png,1\n1,0.png,1\n2,1.png,0", ",id,label\n0,2,1\n1,0,1\n2,1,0", "label,photo\n1,2\n1,0\n0,1"],
)
def test_numbers_in_other_columns_are_not_taken_for_files(tmp_path, sheet):
    (folder(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text(sheet)
    assert labels(tmp_path) == {"0.png": 1, "1.png": 0, "2.png": 1}


def test_class_files_that_would_be_misread(tmp_path):
    (counts := tmp_path / "counts.csv").write_text("name,count\ncat,5\ndog,2\n")
    with pytest.raises(nncov.NncovError, match="column 'count'"):
        read_classes(counts)
    (titled := tmp_path / "titled.txt").write_text("Our animals\ncat\ndog\n")
    run = nncov.measure(small_cnn(classes=2), folder(tmp_path, "cat/a.png"), criteria="nc", classes=titled)
    assert "off by one" in run.warnings[0]


def test_rank_keeps_the_label_sheet_of_its_suite(cli, model_flags, tmp_path):
    (sheet := folder(tmp_path / "pictures", "a.png", size=(8, 8)) / "labels.csv").write_text("a.png,1")
    assert cli("rank", *model_flags, "--test", "pictures", "--out", sheet)[0] == 1 and sheet.read_text() == "a.png,1"
