"""Read Parquet files. This needs the `parquet` extra."""

import json
from pathlib import Path
from typing import Any

from nncov.data.table import MAX_CELLS, DataTable, TableOptions, table_from_frame
from nncov.errors import NncovError, describe_error
from nncov.io.user_code import import_extra

MAX_PARQUET_BYTES = 2**30
_ROWS_PER_BATCH = 256


def read_parquet(path: Path, wanted: list[str], options: TableOptions) -> DataTable:
    """Read a Parquet file in batches, and stop as soon as it grows past the limits."""
    import pandas

    parquet = import_extra("pyarrow.parquet", "parquet")
    arrow = import_extra("pyarrow", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            metadata = file.metadata
            cells = metadata.num_rows * metadata.num_columns
            stated_bytes = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            _check_size(path, cells, stated_bytes)
            # A value that repeats is stored once, so the true size shows only as the rows are unpacked.
            batches = []
            unpacked_bytes = 0
            for batch in file.iter_batches(batch_size=_ROWS_PER_BATCH):
                unpacked_bytes += batch.nbytes
                _check_size(path, cells, unpacked_bytes)
                batches.append(batch)
            arrow_table = arrow.Table.from_batches(batches, file.schema_arrow)
            columns = arrow_table.to_pydict()
            categories = _read_categories(arrow_table)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise NncovError(
            f"{path} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error
    # pandas stores an index that has no name as such a column.
    columns = {name: values for name, values in columns.items() if not name.startswith("__index_level_")}
    # As objects, integers stay integers in a column with gaps.
    table = table_from_frame(pandas.DataFrame(columns, dtype=object), str(path))
    table.categories = categories
    return table


def _read_categories(arrow_table: Any) -> dict[str, list[str]]:
    """Return the class names of each column that pandas saved as a category, or Hugging Face as a ClassLabel."""
    schema = arrow_table.schema
    categories = {}
    # Without the metadata of pandas, a dictionary is in the order of first appearance, which means nothing.
    pandas_columns = (schema.pandas_metadata or {}).get("columns", [])
    saved_as_category = {column.get("name") for column in pandas_columns if column.get("pandas_type") == "categorical"}
    for field, column in zip(schema, arrow_table.columns, strict=True):
        is_dictionary = hasattr(field.type, "ordered")
        if is_dictionary and (field.name in saved_as_category or field.type.ordered):
            dictionary = column.combine_chunks().dictionary
            categories[field.name] = [str(name) for name in dictionary.to_pylist()]
    hub_metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = hub_metadata.get("info", {}).get("features") or {}
    for name, feature in features.items():
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)  # A list of tags has the names of its items.
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            categories[name] = [str(class_name) for class_name in feature["names"]]
    return categories


def _check_size(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_PARQUET_BYTES:
        raise NncovError(
            f"{path} is over the limit of {MAX_CELLS:,} cells or {MAX_PARQUET_BYTES // 2**30} GiB. Split it."
        )
