"""Text files are read in every encoding that the manual promises, however short they are."""

import pytest

import nncov
from nncov.io.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["a°", "5€;ü\n", "aÀÉÎÕÜ", "x“y” ñ", "name;größe\nÄ;1,5\n"])
def test_a_short_file_is_read_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "file").write_bytes("Жук".encode("cp1251"))
    assert read_text(tmp_path / "file", "cp1251") == "Жук"
    with pytest.raises(nncov.NncovError, match="is not text in ascii"):
        read_text(tmp_path / "file", "ascii")
    with pytest.raises(nncov.UsageError, match="Unknown encoding"):
        read_text(tmp_path / "file", "nonsense")


def test_bytes_in_no_known_encoding_are_refused(tmp_path):
    (tmp_path / "file").write_bytes(b"\x81\xff\x81")
    with pytest.raises(nncov.NncovError, match="Save it as UTF-8"):
        read_text(tmp_path / "file")
