"""Read a folder of audio files, with transcripts or classes from a table, from its sub-folders, or none."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from nncov.data.audio_files import CHANNELS_ASSUMPTION, Clip, UnusableClip, read_clip
from nncov.data.audio_table import AudioTable, find_audio_table
from nncov.data.batch import Batch
from nncov.data.formats.image_folder import list_files, map_ahead
from nncov.data.images import is_image_name
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import LabelKind, Labels, labels_from_names
from nncov.data.source import CHUNK_BYTES, MAX_CHUNK_INPUTS, ReadOptions, Source
from nncov.data.waveforms import is_audio_name, pad_clips, resample
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import Assumption

_CLIPS_AHEAD = 4
_OTHER_AUDIO_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4", ".sph")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet", ".txt")


def holds_audio(folder: Path) -> bool:
    """Tell whether a folder has audio files and no images."""
    return not any(list_files(folder, is_image_name)) and any(list_files(folder, _is_any_audio_name))


class AudioFolderSource(Source):
    """This source decodes the clips below a folder in the order of their paths, those that a table lists, or one."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(str(path), None)
        self._options = options
        self._rate = options.sampling_rate
        self._first_file = ""
        self.root = path if path.is_dir() else path.parent
        self.files = [path.name] if path.is_file() and is_audio_name(path.name) else self._list_clips(path)
        self.label_title = "transcription" if options.takes_transcripts else "label"
        """The title under which a table of these labels is read without any option."""
        self.table: AudioTable | None = None
        """The table that has the labels, and whatever else is known of the clips."""
        table_path = find_audio_table(path, options.labels)
        if table_path is not None:
            self.table = AudioTable(table_path, self.files, options, must_all_exist=not is_audio_name(path.name))
            self.warnings += self.table.warnings
            self.assumptions += self.table.assumptions
            if table_path == path:
                self.files = self.table.listed_files
        self.length = len(self.files)
        self.estimate = self.length
        self._read_labels(path)

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        rows = self.clip(rows)
        clips: dict[int, np.ndarray] = {}
        longest = 0
        skipped_files = []
        rates = set()
        has_channels = False
        with closing(map_ahead(self._decode, rows, _CLIPS_AHEAD)) as decoded:
            for row, clip in zip(rows, decoded, strict=True):
                if clip is None:
                    skipped_files.append(self.files[row])
                    continue
                rates.add(clip.rate)
                has_channels |= clip.channels > 1
                samples = resample(clip.samples, clip.rate, self._choose_rate(row, clip))
                longest = max(longest, samples.nbytes)
                if clips and (len(clips) >= (size or MAX_CHUNK_INPUTS) or longest * (len(clips) + 1) > CHUNK_BYTES):
                    yield self._make_batch(clips)
                    clips = {}
                    longest = samples.nbytes
                clips[row] = samples
        if clips:
            yield self._make_batch(clips)
        self._report_reading(rates, has_channels, skipped_files)

    def _list_clips(self, path: Path) -> list[str]:
        """Return the files that can be read, and name those in other audio formats."""
        files = sorted(list_files(self.root, _is_any_audio_name), key=lambda file: file.split("/"))
        readable = [file for file in files if is_audio_name(file)]
        others = [file for file in files if not is_audio_name(file)]
        remedy = "Convert them to WAV, FLAC, OGG or MP3."
        if others and not readable:
            raise NncovError(f"{self.root} holds audio only in other formats: {format_list(others, 3)}. {remedy}")
        if not readable:
            raise NncovError(f"The model takes audio, and {self.root} holds no WAV, FLAC, OGG or MP3 files.")
        if others and path.is_dir():
            count = format_count(len(others), "file")
            message = f"Left out {count} of {path} in other audio formats: {format_list(others)}. {remedy}"
            self.warnings.append(ResultWarning("audio-format-not-read", message))
        return readable

    def _read_labels(self, path: Path) -> None:
        """Take the labels from the user, from the table, or else from the names of the sub-folders."""
        options = self._options
        names = None
        if options.labels is not None and self.table is None:
            if not options.takes_transcripts:
                self.labels = read_separate_labels(options, len(self.files), self.name)
                return
            names = self._list_given_transcripts()
        elif self.table is not None:
            names = self.table.labels(self.files)
        are_folders = names is None and not options.keeps_targets and options.label is None
        if are_folders:
            names = [file.partition("/")[0] if "/" in file else "" for file in self.files]
        if names is None or (are_folders and not any(names)):
            self._warn_of_unread_tables(path)
            return
        unlabelled = [file for file, name in zip(self.files, names, strict=True) if not name]
        if unlabelled:
            kind = "transcript" if options.takes_transcripts else "label"
            message = f"{path} has {format_count(len(unlabelled), 'clip')} without a {kind}: {format_list(unlabelled)}."
            self.warnings.append(ResultWarning("unlabelled-clips", message))
        if not any(names):
            return
        if options.keeps_targets:
            self.labels = Labels(None, has_other_targets=True, targets=[name or None for name in names])
            return
        self.labels = labels_from_names(names, self.name if are_folders or not self.table else self.table.name)
        if self.labels.kind is LabelKind.NUMERALS and are_folders:
            self.labels.kind = LabelKind.NUMBERED_FOLDERS
        elif self.labels.kind is LabelKind.NUMERALS and self.table is not None and self.table.is_from_nncov:
            self.labels.kind = LabelKind.INDICES

    def _list_given_transcripts(self) -> list[str]:
        texts = list(self._options.labels)
        if len(texts) != len(self.files) or not all(text is None or isinstance(text, str) for text in texts):
            raise NncovError(
                f"{self.name} has {format_count(len(self.files), 'clip')}. "
                f"Give {option('labels')} one text for each, in the order of their paths."
            )
        return [text or "" for text in texts]

    def _warn_of_unread_tables(self, path: Path) -> None:
        self.labels = Labels(None)
        if self.table is not None or not path.is_dir() or self._options.role != "test" or self._options.label == "none":
            return
        tables = sorted(file.name for file in path.iterdir() if file.suffix.lower() in _TABLE_SUFFIXES)
        if tables:
            message = (
                f"{path} is read without labels. If {format_list(tables)} has a row for each clip, with its file name "
                f"and its label, name it with {option('labels')}."
            )
            self.warnings.append(ResultWarning("labels-not-found", message))

    def _decode(self, row: int) -> Clip | None:
        """Return a clip, or None if it is unusable and may be skipped."""
        try:
            return read_clip(self.root / self.files[row], self._options.max_seconds)
        except UnusableClip:
            if self._options.skip_unreadable:
                return None
            raise

    def _choose_rate(self, row: int, clip: Clip) -> int:
        """Return the rate that the model takes. If nothing states it, that is the one rate of all the files."""
        if self._rate is None:
            self._rate = clip.rate
            self._first_file = self.files[row]
        if self._first_file and clip.rate != self._rate:
            raise NncovError(
                f"The clips in {self.name} differ in sampling rate: {self._first_file} has {self._rate:,} Hz, and "
                f"{self.files[row]} {clip.rate:,} Hz. Give the model's rate with {option('sampling_rate')}."
            )
        return self._rate

    def _make_batch(self, clips: dict[int, np.ndarray]) -> Batch:
        rows = list(clips)
        inputs = torch.from_numpy(pad_clips(list(clips.values())))
        batch = Batch(inputs, torch.tensor(rows), names=[self.files[row] for row in rows], sampling_rate=self._rate)
        return self.labels.attach(batch, rows)

    def _report_reading(self, rates: set[int], has_channels: bool, skipped_files: list[str]) -> None:
        """Say what was done to the clips, and which were left out."""
        guesses = []
        if self._first_file:
            message = f"The model takes audio at {self._rate:,} Hz, as the files of {self.name} have it."
            guesses.append(Assumption("sampling-rate", message, "sampling_rate"))
        for rate in sorted(rates - {self._rate}):
            message = f"Clips of {rate:,} Hz were resampled to the model's {self._rate:,} Hz."
            guesses.append(Assumption("sampling-rate", message, "model"))
        if has_channels:
            guesses.append(Assumption("audio-channels", CHANNELS_ASSUMPTION, self._options.role))
        self.assumptions += [guess for guess in guesses if guess not in self.assumptions]
        if skipped_files:
            count = format_count(len(skipped_files), "clip")
            message = f"Skipped {count} in {self.name} as damaged, empty or too long: {format_list(skipped_files, 20)}."
            self.warnings.append(ResultWarning("unreadable-clips-skipped", message))


def _is_any_audio_name(name: str) -> bool:
    return is_audio_name(name) or name.lower().endswith(_OTHER_AUDIO_SUFFIXES)
