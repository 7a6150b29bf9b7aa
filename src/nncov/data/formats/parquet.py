"""Read Parquet files. This needs the `parquet` extra."""

from pathlib import Path

from nncov.data.table import MAX_CELLS, DataTable, table_from_frame
from nncov.errors import NncovError, describe_error
from nncov.io.user_code import import_extra

MAX_PARQUET_BYTES = 2**30
_ROWS_PER_BATCH = 256


def read_parquet(path: Path, wanted: list[str]) -> DataTable:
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
            columns = arrow.Table.from_batches(batches, file.schema_arrow).to_pydict()
    except (arrow.ArrowException, OSError) as error:
        raise NncovError(
            f"{path} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error
    # pandas stores an index that has no name as such a column.
    columns = {name: values for name, values in columns.items() if not name.startswith("__index_level_")}
    # As objects, integers stay integers in a column with gaps.
    return table_from_frame(pandas.DataFrame(columns, dtype=object), str(path))


def _check_size(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_PARQUET_BYTES:
        raise NncovError(
            f"{path} is over the limit of {MAX_CELLS:,} cells or {MAX_PARQUET_BYTES // 2**30} GiB. Split it."
        )
