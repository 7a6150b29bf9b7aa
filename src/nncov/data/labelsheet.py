"""A table that gives each image file its label."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from nncov.data.images import EXTENSIONS
from nncov.data.table import Row, normalise_column_name, read_rows
from nncov.errors import NncovError, format_list

_LABEL_TITLES = ("label", "labels", "class", "target", "y", "category", "classname", "classid", "labelid")
_FILE_TITLES = ("file", "filename", "path", "filepath", "image", "imagename", "imageid", "img", "id", "name")


class _Files:
    """Finds a file by its path, name or stem, in any letter case and with either slash."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: name for name in names}
        self._loose: dict[str, set[str]] = {}
        for name in names:
            path = PurePosixPath(_spelling(name))
            for key in (str(path), path.name, path.stem, str(path.with_suffix(""))):
                self._loose.setdefault(key, set()).add(name)

    def find(self, cell: str) -> set[str]:
        if cell in self._exact:
            return {cell}
        parts = _spelling(cell).split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._loose[tail] for tail in tails if tail in self._loose), set())


def read_label_sheet(path: Path, names: Sequence[str]) -> dict[str, str]:
    """The label of each of `names` that the table lists."""
    rows, files = read_rows(path), _Files(names)
    header = next((row for row in rows[:20] if _is_header(row)), None)
    titles = [normalise_column_name(cell) for cell in header.cells] if header else []
    body = [row for row in rows if not header or (row.line > header.line and row.cells != header.cells)]
    columns = range(len(rows[0].cells))
    titled = [titles.index(title) for title in _FILE_TITLES if title in titles]
    found = {column: [row[column] for row in body[:1000] if files.find(row[column])] for column in columns}

    def likelihood(column: int) -> tuple[int, ...]:
        # Beside files called 0.png, 1.png..., a row counter and the labels find files too.
        cells, of_labels = found[column], bool(titles) and titles[column] in _LABEL_TITLES
        return bool(cells), sum(map(_is_picture, cells)), not of_labels, column in titled, len(set(cells))

    file_column = max([*titled, *columns], key=likelihood)
    if not found[file_column]:
        raise NncovError(f"No column of {path} names images of the folder, such as {names[0]}. Check the table.")
    others = [column for column in columns if column != file_column]
    labelled = [titles.index(title) for title in _LABEL_TITLES if title in titles and titles.index(title) in others]
    if not labelled and len(others) != 1:
        raise NncovError(
            f"Cannot tell which column of {path} holds the labels: its first row is {format_list(rows[0].cells, 8)}. "
            "Give that column the title 'label'."
        )
    label_column = (labelled or others)[0]
    labels: dict[str, str] = {}
    for row in body:
        cell, label, matching = row[file_column], row[label_column], files.find(row[file_column])
        where = f"{path}, line {row.line}"
        if not matching and not _is_picture(cell):
            above = not labels and header is None
            if above or (row is body[-1] and not (cell and label)):
                continue  # A title, a header in other words, or a footer.
        if len(matching) != 1:
            problem = f"could be {format_list(sorted(matching), 2)}" if matching else "is not an image in the folder"
            raise NncovError(f"{where}: '{cell}' {problem}. Correct or remove the row.")
        (name,) = matching
        if labels.setdefault(name, label) != label:
            raise NncovError(f"{where}: {name} is labelled '{label}', and '{labels[name]}' above. Keep one.")
    return labels


def _is_header(row: Row) -> bool:
    titles = {normalise_column_name(cell) for cell in row.cells}
    return bool(titles & set(_LABEL_TITLES)) and len(titles - {""}) > 1 and not any(map(_is_picture, row.cells))


def _is_picture(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in EXTENSIONS


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
