"""Read a label that is spread over several columns of a table, such as one column of 0 and 1 for each class."""

from dataclasses import replace

from nncov.config.specs import split_column_names
from nncov.data.cells import typed_column
from nncov.data.source import ReadOptions
from nncov.data.table import DataTable
from nncov.errors import UsageError, option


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
