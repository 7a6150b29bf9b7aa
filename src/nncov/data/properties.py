"""Hold the plain properties of inputs, such as brightness or length, and the signatures that recognise copies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

InputKind = Literal["image", "text", "table", "audio", "other"]

SIGNATURE_SIDE = 11
"""An image's signature is a grey thumbnail with this many values a side."""


@dataclass(frozen=True, eq=False)
class InputProperties:
    """These are the properties of some inputs. `property_extraction.compute_properties` makes them for a batch.

    Attributes:
        kind: What the inputs are.
        count: The number of inputs.
        columns: By name, a value for each input. A column holds floats with NaN, or else strings with None.
        signatures: A row of int8 for each image, or a uint64 hash of each text or table row in its normal form.
    """

    kind: InputKind
    count: int
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    signatures: np.ndarray | None = None

    def __len__(self) -> int:
        return self.count

    def take(self, rows: np.ndarray | slice) -> "InputProperties":
        """Select inputs by their positions, by a mask or by a slice."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        signatures = None if self.signatures is None else self.signatures[rows]
        return InputProperties(self.kind, len(np.arange(self.count)[rows]), columns, signatures)

    @staticmethod
    def join(parts: Sequence["InputProperties"]) -> "InputProperties":
        """Concatenate the properties of several batches. Only what all of them have is kept."""
        parts = [part for part in parts if len(part)]
        count = sum(map(len, parts))
        if len({part.kind for part in parts}) != 1:
            return InputProperties("other", count)
        columns = {
            name: _join_column([part.columns[name] for part in parts])
            for name in parts[0].columns
            if all(name in part.columns for part in parts)
        }
        signatures = [part.signatures for part in parts if part.signatures is not None]
        if len(signatures) < len(parts):
            return InputProperties(parts[0].kind, count, columns)
        return InputProperties(parts[0].kind, count, columns, np.concatenate(signatures))

    def without_samples(self) -> "InputProperties":
        """Drop whatever shows the inputs themselves: the signatures of images, and the values of a table."""
        if self.kind == "image":
            return replace(self, signatures=None)
        if self.kind == "table":
            return replace(self, columns={})
        return self

    def to_tree(self) -> dict[str, Any]:
        """Return the values to store. A column of strings becomes its distinct strings and a code for each input."""
        columns: list[dict[str, Any]] = []
        for name, values in self.columns.items():
            if is_numeric(values):
                columns.append({"name": name, "values": values, "categories": None})
            else:
                categories, codes = encode_categories(values)
                columns.append({"name": name, "values": codes, "categories": categories})
        return {"kind": self.kind, "count": self.count, "columns": columns, "signatures": self.signatures}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "InputProperties":
        """Read what `to_tree` returned. Arrays of the wrong size, as in a damaged file, raise a ValueError."""
        columns = {}
        for column in tree["columns"]:
            values = column["values"]
            if column["categories"] is not None:
                # The code of a missing value is -1, which picks the last item.
                values = np.array([*column["categories"], None], dtype=object)[values]
            columns[column["name"]] = values
        count = tree["count"]
        signatures = tree["signatures"]
        signature_shape = (count, SIGNATURE_SIDE**2) if tree["kind"] == "image" else (count,)
        has_wrong_signatures = signatures is not None and signatures.shape != signature_shape
        if has_wrong_signatures or any(values.shape != (count,) for values in columns.values()):
            raise ValueError("the properties do not have one value for each input")
        return cls(tree["kind"], count, columns, signatures)


def is_numeric(column: np.ndarray) -> bool:
    """Tell whether a column holds numbers rather than strings."""
    return column.dtype.kind in "fiu"


def make_column(cells: Sequence[Any], float_type: type[np.floating] = np.float64) -> np.ndarray:
    """Convert plain cells to floats if all of them are numbers or None, and else to strings."""
    if all(cell is None or type(cell) in (int, float) for cell in cells):
        with np.errstate(over="ignore"):
            return np.array(cells, dtype=float_type)
    return np.array([format_cell(cell) for cell in cells], dtype=object)


def format_cell(cell: Any) -> str | None:
    """Write a cell as text, with 3.0 as "3". A missing value, which may be NaN, gives None."""
    if isinstance(cell, float | np.floating):
        if np.isnan(cell):
            return None
        return str(int(cell)) if float(cell).is_integer() else f"{cell:.6g}"
    return None if cell is None else str(cell)


def encode_categories(column: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct values as sorted text, and the position of each cell among them, or -1."""
    cells = [format_cell(cell) for cell in column.tolist()]
    categories = sorted({cell for cell in cells if cell is not None})
    codes: dict[str | None, int] = {category: code for code, category in enumerate(categories)}
    return categories, np.array([codes.get(cell, -1) for cell in cells], dtype=np.int32)


def _join_column(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate a column. It looks numeric in a batch where it happens to be empty, so strings take precedence."""
    if len({is_numeric(part) for part in parts}) == 1:
        return np.concatenate(parts)
    return np.array([format_cell(cell) for part in parts for cell in part.tolist()], dtype=object)
