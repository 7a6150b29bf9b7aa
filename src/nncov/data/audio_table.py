"""Match the rows of a table, such as metadata.csv, with audio files, and choose its column of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nncov.data.formats.registry import TABLE_FORMATS, read_table_file
from nncov.data.label_columns import unread_labels_warning
from nncov.data.label_files import FileIndex
from nncov.data.properties import format_cell
from nncov.data.source import ReadOptions
from nncov.data.table import LABEL_COLUMN_NAMES, SUBSET_COLUMN, normalise_column_name
from nncov.data.waveforms import is_audio_name
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import Assumption

TABLE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "labels.csv", "labels.tsv")

# These are the titles that Hugging Face, Common Voice, NeMo, DeepSpeech and the usual sound data sets use.
_FILE_COLUMNS = ("filename", "file", "path", "filepath", "audio", "audiofilepath", "audiopath", "wavfilename", "id")
TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalizedtext", "label")
_CLASS_COLUMNS = (*LABEL_COLUMN_NAMES, "category", "classname", "classid")
_SAMPLE_ROWS = 1000


def find_audio_table(path: Path, labels: Any) -> Path | None:
    """Return the table of the clips at `path`: the file itself, the user's labels, or one with a usual name."""
    if path.is_file() and path.suffix.lower() in TABLE_FORMATS:
        if labels is not None:
            raise NncovError(f"{path} lists the clips with their labels. Leave out {option('labels')}.")
        return path
    if labels is not None:
        return labels if isinstance(labels, Path) and labels.suffix.lower() != ".npy" else None
    files = {file.name.lower(): file for file in path.iterdir()} if path.is_dir() else {}
    return next((files[name] for name in TABLE_NAMES if name in files), None)


class AudioTable:
    """This is a table with a row for each of some audio files."""

    def __init__(self, path: Path, files: Sequence[str], options: ReadOptions, must_all_exist: bool = True) -> None:
        self.name = str(path)
        self._options = options
        named_label = [options.label] if options.label else []
        wanted = [*named_label, *_FILE_COLUMNS, *TRANSCRIPT_COLUMNS, *_CLASS_COLUMNS]
        self.data = read_table_file(path, wanted, options.table)
        self.warnings = [ResultWarning.of(warning) for warning in self.data.warnings]
        self.assumptions = list(self.data.assumptions)
        self.is_from_nncov = SUBSET_COLUMN in self.data.columns
        file_index = FileIndex(files)
        self.file_column = self._choose_file_column(file_index, files[0])
        self.label_column = self._choose_label_column()
        self.rows_by_file: dict[str, int] = {}
        """The first row of each file that is listed."""
        self.listed_files: list[str] = []
        """The file of each row that has one."""
        self._match_rows(file_index, must_all_exist)

    def labels(self, files: Sequence[str]) -> list[str] | None:
        """Return each file's label, with "" for none, or None if the table has no column of labels."""
        if self.label_column is None:
            return None
        return [self._label(self.rows_by_file[file]) if file in self.rows_by_file else "" for file in files]

    def other_cells(self, file: str) -> dict[str, Any]:
        """Return what the table says of a file besides its name and its label."""
        row = self.rows_by_file.get(file)
        titles = [title for title in self.data.columns if title not in (self.file_column, self.label_column)]
        return {} if row is None else {title: self.data.columns[title][row] for title in titles}

    def _label(self, row: int) -> str:
        if self.label_column is None:
            return ""
        cell = self.data.columns[self.label_column][row]
        if isinstance(cell, list | dict):
            raise NncovError(f"{self.data.where(row)}: {self.label_column} holds a {type(cell).__name__}, not a text.")
        return (format_cell(cell) or "").strip()

    def _find_columns(self, usual_names: Sequence[str]) -> list[str]:
        return [title for name in usual_names for title in self.data.columns if normalise_column_name(title) == name]

    def _choose_file_column(self, file_index: FileIndex, example: str) -> str:
        titled = self._find_columns(_FILE_COLUMNS)

        def evidence(column: str) -> tuple[int, ...]:
            # Beside files called 0.wav, 1.wav and so on, a row counter and the labels match files too.
            cells = [str(cell) for cell in self.data.columns[column][:_SAMPLE_ROWS] if file_index.find(str(cell))]
            return bool(cells), sum(map(is_audio_name, cells)), column in titled, len(set(cells))

        best_column = max(self.data.columns, key=evidence, default=None)
        if best_column is None or not evidence(best_column)[0]:
            raise NncovError(
                f"No column of {self.name} names audio files of the folder, such as {example}. "
                "List them in a column 'file_name'."
            )
        return best_column

    def _choose_label_column(self) -> str | None:
        """Return the column that the user named, or else the first with a usual title."""
        options = self._options
        others = [title for title in self.data.columns if title != self.file_column]
        if options.role == "new" or (options.label or "").lower() == "none":
            return None
        if options.label is not None:
            matches = self.data.match_columns(options.label)
            if len(matches) != 1:
                raise NncovError(
                    f"{self.name} has no single column '{options.label}'. "
                    f"Give {option('label')} one of: {format_list(others, 30)}."
                )
            return matches[0]
        usual_names = TRANSCRIPT_COLUMNS if options.takes_transcripts else _CLASS_COLUMNS
        matches = [title for title in self._find_columns(usual_names) if title in others]
        kind = "transcripts" if options.takes_transcripts else "labels"
        if len(matches) > 1 or (matches and normalise_column_name(matches[0]) not in usual_names[:3]):
            self.assumptions.append(Assumption("label-column", f"The column '{matches[0]}' holds the {kind}.", "label"))
        if not matches and others and options.role == "test":
            self.warnings.append(unread_labels_warning(self.name, others, kind))
        return matches[0] if matches else None

    def _match_rows(self, file_index: FileIndex, must_all_exist: bool) -> None:
        missing = {}
        for row, cell in enumerate(self.data.columns[self.file_column]):
            name = format_cell(cell) or ""
            matches = file_index.find(name)
            if len(matches) > 1:
                raise NncovError(
                    f"{self.data.where(row)}: '{name}' could be {format_list(sorted(matches), 2)}. Give its whole path."
                )
            if not matches:
                missing[row] = name
                continue
            (file,) = matches
            self.listed_files.append(file)
            first_row = self.rows_by_file.setdefault(file, row)
            if self._label(first_row) != self._label(row):
                raise NncovError(
                    f"{self.data.where(row)}: {file} has the label '{self._label(row)}', and "
                    f"'{self._label(first_row)}' above. Keep one."
                )
        if not missing or not must_all_exist:
            return
        if not self._options.skip_unreadable:
            row = min(missing)
            more = f", nor are those of {format_count(len(missing) - 1, 'more row')}" if len(missing) > 1 else ""
            raise NncovError(
                f"{self.data.where(row)}: '{missing[row]}' is not an audio file in the folder{more}. "
                f"Correct the table, or pass {option('skip_unreadable', True)}."
            )
        count = format_count(len(missing), "row")
        message = f"Skipped {count} of {self.name} without an audio file: {format_list(missing.values(), 20)}."
        self.warnings.append(ResultWarning("clips-missing", message))
