"""What every public function does before its work and after it."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from nncov.config.coverage_options import RunOutputOptions
from nncov.config.declarations import Options, declarations
from nncov.config.options import TABLE_OPTIONS, GateOptions, HtmlOptions, JsonOptions, PluginOptions
from nncov.config.value_types import is_stream
from nncov.data.formats.findings_folder import MANIFEST
from nncov.errors import NncovError, ResultWarning, option
from nncov.findings.folder import CHECKPOINT
from nncov.io.files import PathLike, check_document, check_writable, write_text
from nncov.io.locks import lock_outputs
from nncov.io.storage import check_replaceable
from nncov.io.user_code import load_module
from nncov.reports.text import format_json
from nncov.results import BaseResult
from nncov.runs.compact import save_compact
from nncov.runs.comparison import Diff
from nncov.runs.gates import fail_under_gates
from nncov.runs.run import Run

ResultT = TypeVar("ResultT")

# The files that hold the work in a result folder.
_FOLDER_FILES = (MANIFEST, CHECKPOINT, "study.json", "results.csv")
# A longer list holds inputs rather than paths.
_MAX_PATHS = 1000
_FILE_LAYOUT_OPTIONS = frozenset({"encoding", "separator", "header", "sheet"})
_DATA_OPTIONS = ("test", "train", "extra", "originals", "data", "new", "table", "metadata", "plan")


def start_call(options: Options) -> None:
    """Check that the outputs can be written, so that a slip fails before the work, lock them, and load the plug-ins."""
    documents = _values_of_kind(options, "document")
    check_named_once(options, documents)
    for path in _paths_in(documents.values()):
        check_document(path)
    files = _values_of_kind(options, "output")
    for path in _paths_in(files.values()):
        check_writable(path)
    if isinstance(options, RunOutputOptions) and options.compact_out is not None:
        check_named_once(options, {"compact_out": options.compact_out})
        check_replaceable(options.compact_out, "run")
    # The profile of `measure` is not locked, because shards that are given the same training data all write it alike.
    keywords = options.keywords()
    lock_outputs(_paths_in([keywords.get("out"), keywords.get("csv"), *files.values(), *documents.values()]))
    if isinstance(options, PluginOptions):
        for plugin in options.plugins or ():
            load_module(os.fspath(plugin))


def finish_call(result: ResultT, options: JsonOptions, page: Callable[[ResultT], str] | None = None) -> ResultT:
    """Return the result with warnings about unused options, having written its JSON and the HTML that `page` makes."""
    finished = add_warnings(result, unused_option_warnings(options))
    if page is not None and isinstance(options, HtmlOptions) and options.html is not None:
        write_document(options.html, page(finished))
    if options.json_file is not None:
        write_document(options.json_file, format_json(cast(BaseResult, finished).to_dict()))
    return finished


def finish_run(run: Run, options: RunOutputOptions) -> Run:
    """Return the run with its gates and warnings about unused options, having written its reports."""
    if options.compact_out is not None:
        save_compact(run, options.compact_out)
    run = add_warnings(run, unused_option_warnings(options))
    run = replace(run, gates=fail_under_gates(run, options.fail_under))
    write_reports(run, options)
    return run


def write_reports(result: Run | Diff, options: GateOptions) -> None:
    """Write a run or a diff in each format that has a destination."""
    destinations = _values_of_kind(options, "document")
    if not destinations:
        return
    # The templates take time to load, and most calls from Python write nothing.
    from nncov.reports.report import Report, render_documents

    shown = Report(result, result.gates) if isinstance(result, Run) else result
    for name, text in render_documents(shown, destinations).items():
        write_document(destinations[name], text)


def write_document(destination: Any, text: str) -> None:
    """Write text to a path, atomically, or to an open file."""
    if is_stream(destination):
        destination.write(text)
    else:
        write_text(destination, text)


def add_warnings(result: ResultT, warnings: list[ResultWarning]) -> ResultT:
    """Return a copy of a result with more warnings."""
    if not warnings:
        return result
    untyped: Any = result
    # A run derives most of its warnings from its content, and stores only the others.
    field = "_warnings" if isinstance(result, Run) else "warnings"
    extended: ResultT = replace(untyped, **{field: (*getattr(result, field), *warnings)})
    return extended


def unused_option_warnings(options: Options) -> list[ResultWarning]:
    """Return a warning for each option that the caller chose and that does not apply."""
    chosen = options.chosen()
    reasons = options.unused()
    if TABLE_OPTIONS.intersection(chosen):
        keywords = options.keywords()
        data = [keywords[name] for name in ("test", "train", "extra", "originals", "data", "new") if name in keywords]
        if not any(map(_may_be_table, data)):
            reasons = dict.fromkeys(TABLE_OPTIONS, "the data is not a table") | reasons
    if _FILE_LAYOUT_OPTIONS.intersection(chosen) and not _may_read_table_file(options):
        reasons = dict.fromkeys(_FILE_LAYOUT_OPTIONS, "no table or text is read from a file") | reasons
    return [
        ResultWarning("unused-option", f"{option(name)} has no effect, because {reasons[name]}.")
        for name in chosen
        if name in reasons
    ]


def check_named_once(options: Options, outputs: dict[str, Any]) -> None:
    """Refuse `outputs`, which are some of the options, if they would overwrite each other or another option's file."""
    destinations = list(_paths_in(outputs.values()))
    if not destinations:
        return
    taken = set()
    for name, value in options.keywords().items():
        kind = declarations(type(options))[name].notation.path_kind
        if kind is not None and name not in outputs:
            taken |= _files_behind(value, is_result_folder=kind == "folder")
    for destination in destinations:
        path = Path(destination).resolve()
        if path in taken:
            raise NncovError(
                f"{destination} is named twice, and writing it would lose what it holds. Choose another name."
            )
        taken.add(path)


def binary_outputs(options: Options) -> dict[str, Any]:
    """Return the run, profile or weights files that a call will write, by option name."""
    outputs = _values_of_kind(options, "output")
    keywords = options.keywords()
    if "train" in keywords and "profile" in keywords:
        outputs["profile"] = keywords["profile"]
    return outputs


def _values_of_kind(options: Options, path_kind: str) -> dict[str, Any]:
    declared = declarations(type(options))
    return {name: value for name, value in options.keywords().items() if declared[name].notation.path_kind == path_kind}


def _paths_in(values: Iterable[Any]) -> Iterator[PathLike]:
    return (value for value in values if isinstance(value, str | os.PathLike))


def _files_behind(value: Any, is_result_folder: bool) -> set[Path]:
    """Return the files that an option's value stands for, such as net.py for net.py:build."""
    items = value[:_MAX_PATHS] if isinstance(value, list | tuple) else [value]
    files = set()
    for item in [os.fspath(path) for path in _paths_in(items)]:
        if "\0" in item:  # This is a text to run through the model.
            continue
        path = Path(os.path.realpath(item))
        files |= {path, Path(os.path.realpath(item.rpartition(":")[0] or item))}
        if is_result_folder:
            files |= {path / name for name in _FOLDER_FILES}
        elif os.path.isdir(path):  # noqa: PTH112  # Path.is_dir raises for a text that is too long for a name.
            from nncov.data.formats.image_folder import (
                LABEL_FILE_NAMES,  # This imports torch, which stored runs do not need.
            )

            files |= {sheet for sheet in path.glob("*.[ct]sv") if sheet.name.lower() in LABEL_FILE_NAMES}
    return files


def _may_read_table_file(options: Options) -> bool:
    """Return whether any data, labels or classes are named by a path that is not that of an array file."""
    for name in (*_DATA_OPTIONS, "labels", "train_labels", "classes"):
        value = options.keywords().get(name)
        parts = value[:_MAX_PATHS] if isinstance(value, list | tuple) else [value]
        if any(not os.fspath(path).lower().endswith((".npz", ".npy")) for path in _paths_in(parts)):
            return True
    return False


def _may_be_table(data: Any) -> bool:
    """Return False only for data that is certain to have no named columns: arrays, tensors and image folders."""
    if isinstance(data, str | os.PathLike):
        holds_arrays = os.fspath(data).lower().endswith((".npz", ".npy", "-ubyte", "-ubyte.gz"))
        return not (holds_arrays or os.path.isdir(data))  # noqa: PTH112
    if isinstance(data, list | tuple):
        return any(map(_may_be_table, data[:2]))
    if hasattr(getattr(data, "dataset", data), "tensors"):  # This is a TensorDataset, or its loader.
        return False
    return not hasattr(data, "dtype") or getattr(data.dtype, "kind", "f") in "OSUV"
