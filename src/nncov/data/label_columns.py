"""Read a label that is spread over several columns of a table, and warn of columns that may hold unread labels."""

from collections.abc import Sequence
from dataclasses import replace

from nncov.config.specs import split_column_names
from nncov.data.cells import typed_column
from nncov.data.source import ReadOptions
from nncov.data.table import DataTable
from nncov.errors import ResultWarning, UsageError, format_list, option


def merge_label_columns(table: DataTable, options: ReadOptions) -> DataTable:
    """Return the table with one column in place of those that the option `label` lists, with a dict in each cell."""
    label = options.label
    if label is None or "," not in label or table.match_columns(label):
        return table
    names = [table.find_column(name, "label") for name in split_column_names([label])]
    if not options.keeps_targets:
        raise UsageError(
            f"{option('label')} names {len(names)} columns. Say what they mean, with {option('task', 'multilabel')} "
            f"or {option('task', 'regression')}."
        )
    rows = zip(*(typed_column(table, name) for name in names), strict=True)
    cells = [None if all(value is None for value in row) else dict(zip(names, row, strict=True)) for row in rows]
    others = {name: column for name, column in table.columns.items() if name not in names}
    return replace(table, columns={**others, label: cells})


def unread_labels_warning(source: str, columns: Sequence[str], kind: str = "labels") -> ResultWarning:
    """Return the warning for data that is read without labels, although one of `columns` could hold them."""
    return ResultWarning(
        "labels-not-found",
        f"{source} is read without {kind}. If one of {format_list(columns)} holds them, name it with "
        f"{option('label')}; if none does, pass {option('label', 'none')}.",
    )
