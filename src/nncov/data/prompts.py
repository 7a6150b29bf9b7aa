"""Finds the prompts and the expected answers in a table that is meant for a generating model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nncov.data.chats import Chat, Message, is_message, read_messages
from nncov.data.records import RESERVED_PREFIX
from nncov.data.source import ReadOptions
from nncov.data.table import (
    ANSWER_COLUMN_NAMES,
    CHAT_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    PROMPT_COLUMN_NAMES,
    DataTable,
    normalise_column_name,
    table_from_frame,
)
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import Assumption

_SAMPLE_ROWS = 200
# Alpaca and Dolly keep the text that an instruction is about in a second column.
_SECOND_COLUMN_NAMES = ("input", "context")


def table_of_prompts(data: Any, name: str) -> DataTable | None:
    """Make a table of a list of chats, of dicts, or of (prompt, answer) pairs. Return None for anything else."""
    if not isinstance(data, list | tuple) or not data or all(isinstance(item, str) for item in data):
        return None
    if all(map(is_message, data)):
        data = [data]
    rows = [_to_row(item) for item in data]
    if None in rows:
        return None
    import pandas

    return table_from_frame(pandas.DataFrame(rows, dtype=object), name)


def read_prompts(table: DataTable, options: ReadOptions) -> tuple[DataTable, ReadOptions]:
    """Return a table with a column of prompts and perhaps one of answers, and options that name these columns."""
    if table.is_plain or options.columns:
        return table, options
    if {"role", "content"} <= table.columns.keys() and not options.text:
        raise NncovError(
            f"Each row of {table.name} is one message, so its chats cannot be told apart. Write each chat as "
            f'{{"messages": [...]}}, or pass {option("text", "content")} to make a prompt of each message.'
        )
    table = replace(table, columns=dict(table.columns), warnings=[*table.warnings], assumptions=[*table.assumptions])
    answer_column = _choose_answer_column(table, options)
    prompt_columns = _choose_prompt_columns(table, options, answer_column)
    prompts, replies = zip(*(_read_prompt(table, prompt_columns, row) for row in range(len(table.lines))), strict=True)
    table.columns[prompt_columns[0]] = list(prompts)
    reply_count = sum(reply is not None for reply in replies)
    has_own_labels = answer_column is not None or options.labels is not None
    if answer_column is not None:
        cells = enumerate(table.columns[answer_column])
        table.columns[answer_column] = [
            _read_answer(cell, f"{table.where(row)}: {answer_column}") for row, cell in cells
        ]
    if reply_count and options.role == "test" and has_own_labels:
        message = (
            f"The assistant's last message is left out of {format_count(reply_count, 'chat')} of {table.name}, "
            "because the expected answers are given apart."
        )
        table.warn(ResultWarning("replies-unused", message))
    elif reply_count and options.role == "test" and options.label is None:
        answer_column = "expected"
        table.columns[answer_column] = list(replies)
        message = f"Where a chat of {table.name} ends with the assistant's message, that is the expected answer."
        table.assumptions.append(Assumption("label-column", message, "label"))
    is_label_decided = answer_column is not None or len(prompt_columns) > 1
    label = (answer_column or "none") if is_label_decided else options.label
    return table, replace(options, text=prompt_columns[:1], label=label)


def _to_row(item: Any) -> Mapping[str, Any] | None:
    if isinstance(item, Mapping):
        return None if "input_ids" in item else item
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | list):
        return {"prompt": item[0], "expected": item[1]}
    is_chat = isinstance(item, list) and any(map(is_message, item))
    return {"prompt": item} if is_chat or isinstance(item, str) else None


def _list_columns_named(table: DataTable, names: tuple[str, ...]) -> list[str]:
    """Return the table's columns that have one of these names, in the order of the names."""
    return [column for name in names for column in table.columns if normalise_column_name(column) == name]


def _choose_answer_column(table: DataTable, options: ReadOptions) -> str | None:
    if options.label is not None:
        return None if options.label.lower() == "none" else table.find_column(options.label, "label")
    if options.labels is not None:
        return None
    prompt_columns = [column for name in options.text for column in table.match_columns(name)]
    for names in (ANSWER_COLUMN_NAMES, LABEL_COLUMN_NAMES):
        matches = [column for column in _list_columns_named(table, names) if column not in prompt_columns]
        if len(matches) > 1 and options.role == "test":
            raise NncovError(
                f"The expected answers of {table.name} could be in {format_list(matches)}. "
                f"Name one with {option('label')}."
            )
        if matches:
            if options.role == "test" and normalise_column_name(matches[0]) not in ("answer", "expected", "label"):
                message = f"The column '{matches[0]}' holds the expected answers."
                table.assumptions.append(Assumption("label-column", message, "label"))
            return matches[0]
    return None


def _choose_prompt_columns(table: DataTable, options: ReadOptions, answer_column: str | None) -> list[str]:
    """Return the columns that the user named, or the likeliest by its name, or the only one with words."""
    # Logs of traffic seldom have the columns of the test set.
    if options.text and (options.role != "new" or all(map(table.match_columns, options.text))):
        return [table.find_column(name, "text") for name in options.text]
    candidates = [name for name in table.columns if name != answer_column and not name.startswith(RESERVED_PREFIX)]
    with_words = [name for name in candidates if any(map(_has_words, table.columns[name][:_SAMPLE_ROWS]))]
    named = [name for name in _list_columns_named(table, PROMPT_COLUMN_NAMES) if name in candidates]
    if not named and len(with_words) != 1:
        raise NncovError(
            f"Cannot tell which column of {table.name} holds the prompts. "
            f"Give {option('text')} one of: {table.list_columns()}."
        )
    chosen = (named or with_words)[:1]
    if normalise_column_name(chosen[0]) == "instruction":
        chosen += [name for name in _list_columns_named(table, _SECOND_COLUMN_NAMES) if name in candidates][:1]
    left_out = [name for name in with_words if name not in chosen]
    if left_out or len(chosen) > 1 or not named:
        message = f"The prompts of {table.name} are in " + " followed by ".join(f"'{name}'" for name in chosen)
        message += f", and the model is not given {format_list(left_out)}." if left_out else "."
        table.assumptions.append(Assumption("text-column", message, "text"))
    return chosen


def _has_words(cell: Any) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and any(map(str.isalpha, cell)))


def _read_prompt(table: DataTable, columns: list[str], row: int) -> tuple[str | None, str | None]:
    """Return a row's prompt, or None if it is empty, and the reply with which its chat ends, if there is one."""
    cells = [table.columns[name][row] for name in columns]
    if len(cells) > 1:
        if any(isinstance(cell, list | dict) for cell in cells):
            raise NncovError(f"{table.where(row)}: only texts can be joined. Give {option('text')} one column.")
        return "\n\n".join(str(cell) for cell in cells if cell is not None and str(cell).strip()) or None, None
    cell = cells[0]
    if isinstance(cell, dict) and "messages" in cell:
        cell = cell["messages"]  # This is the body of a request.
    is_json = isinstance(cell, str) and cell.lstrip().startswith("[")
    if not (isinstance(cell, list | dict) or (is_json and normalise_column_name(columns[0]) in CHAT_COLUMN_NAMES)):
        return cell, None
    place = f"{table.where(row)}: {columns[0]}"
    return _split_reply(read_messages(cell, place), place)


def _split_reply(messages: list[Message], place: str) -> tuple[Chat | None, str | None]:
    if not messages:
        return None, None
    reply = None
    if messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"].strip() or None
    if not any(message["role"] == "user" for message in messages):
        raise NncovError(f"{place} has no message from the user, so there is nothing to answer. Add one.")
    return Chat.of(messages), reply


def _read_answer(cell: Any, place: str) -> Any:
    """Return an expected answer as it is written, unless it comes as a message or in the form of SQuAD."""
    if is_message(cell):
        cell = [cell]
    if isinstance(cell, list) and cell and all(map(is_message, cell)):
        return read_messages(cell, place)[-1]["content"]
    return cell["text"] if isinstance(cell, dict) and "text" in cell else cell
