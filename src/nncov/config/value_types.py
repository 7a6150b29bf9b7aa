"""The types that options are declared with.

Each type says what Python callers may pass, and its `Notation` says how a flag or a settings file writes the value.
Models, data and other objects of the user's are typed `Any`, so that pydantic neither reads nor copies them.
"""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from nncov.config.specs import parse_number

Progress = Callable[[str, int, int | None], None]
"""Is called with the stage, the number of inputs that are done, and the total or None."""

PathKind = Literal["file", "folder", "location", "module", "code", "output", "document"]
"""How a value names a path.

A "location" may also be a name such as zoo:lenet, a "module" may be an importable one, and "code" is a path only as
file.py:name. An "output" is a binary file to write, and a "document" is a text file to write.
"""


@dataclass(frozen=True)
class Notation:
    """A notation says how values of one type are written outside Python."""

    expected: str
    """What a valid value is, as the end of the sentence "It must be ..."."""
    metavar: str | None = None
    flag_type: type | None = str
    """What the command line reads each value as. With None there is no flag and no setting."""
    toml_type: Any = str
    repeatable: bool = False
    path_kind: PathKind | None = None


def _read_number(value: Any) -> Any:
    return parse_number(value) if isinstance(value, str) else value


def _read_numbers(value: Any) -> tuple[float, ...]:
    """Flatten a number, text such as "0.5,8/255", a sequence, an array or a tensor into a tuple."""
    if isinstance(value, str):
        return tuple(parse_number(part) for part in value.strip("()[] ").split(","))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Iterable):
        return tuple(number for item in value for number in _read_numbers(item))
    if not isinstance(value, int | float):
        raise ValueError(value)
    return (value,)


def _read_range(value: Any) -> tuple[float, float]:
    low, high = _read_numbers(value)
    if not low < high:
        raise ValueError(value)
    return low, high


def _read_image_size(value: Any) -> tuple[float, float]:
    if isinstance(value, str):
        value = re.sub("[xX]", ",", value)
    sides = _read_numbers(value)
    if len(sides) == 1:
        return sides[0], sides[0]
    height, width = sides
    return height, width


def _wrap_text_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _exhaust_iterator(value: Any) -> Any:
    """Turn a generator of names into a list, because names are read more than once."""
    return list(value) if isinstance(value, Iterator) else value


def _require_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(value)
    return value


def is_stream(destination: object) -> bool:
    """Return whether a document's destination is an open file rather than a path."""
    return hasattr(destination, "write")


def _require_path_or_stream(value: Any) -> Any:
    return value if is_stream(value) else _require_path(value)


_Path = Annotated[str | os.PathLike[str], PlainValidator(_require_path)]
_Texts = str | list[str]
_Number = float | str
_Numbers = _Number | list[_Number]

Switch = Annotated[bool, Notation("true or false", None, bool, bool)]
Integer = Annotated[int, Notation("a whole number", "N", int, int)]
Number = Annotated[
    float, BeforeValidator(_read_number), Notation("a number, such as 0.03 or 8/255", "X", toml_type=_Number)
]
Numbers = Annotated[
    tuple[float, ...],
    BeforeValidator(_read_numbers),
    Notation("one or more numbers, such as 0.5,0.4", "A,B,...", toml_type=_Numbers),
]
Range = Annotated[
    tuple[float, float],
    PlainValidator(_read_range),
    Notation("two numbers, the lower first, such as -1,1", "LO,HI", toml_type=_Numbers),
]
ImageSize = Annotated[
    tuple[int, int],
    BeforeValidator(_read_image_size),
    Notation("a size in pixels, such as 224 or 120x160", "N|HxW", toml_type=_Numbers),
]
Text = Annotated[str, Notation("text", "NAME")]
Names = Annotated[
    list[str],
    BeforeValidator(_wrap_text_in_list),
    Notation("text or a list of texts", "NAME", toml_type=_Texts, repeatable=True),
]

File = Annotated[_Path, Notation("a path", "FILE", Path, path_kind="file")]
Folder = Annotated[_Path, Notation("a path", "DIR", Path, path_kind="folder")]
OutputFile = Annotated[_Path, Notation("a path", "FILE", Path, path_kind="output")]
Document = Annotated[
    str | os.PathLike[str] | io.TextIOBase,
    PlainValidator(_require_path_or_stream),
    Notation("a path or an open text file", "FILE", path_kind="document"),
]
Modules = Annotated[
    list[_Path],
    BeforeValidator(_wrap_text_in_list),
    Notation("a file or module, or a list of them", "FILE", toml_type=_Texts, repeatable=True, path_kind="module"),
]
Locations = Annotated[
    list[str],
    BeforeValidator(_wrap_text_in_list),
    Notation("text or a list of texts", "SPEC", toml_type=_Texts, repeatable=True, path_kind="location"),
]
Files = Annotated[
    list[_Path],
    BeforeValidator(_wrap_text_in_list),
    Notation("a path or a list of paths", "FILE", Path, _Texts, repeatable=True, path_kind="file"),
]

# In Python, the following may also be objects, which the code that uses them checks.
TextOrObject = Annotated[Any, Notation("text", "NAME")]
NumberOrText = Annotated[Any, Notation("a number", "X", toml_type=_Number)]
FileOrObject = Annotated[Any, Notation("a path", "FILE", Path, path_kind="file")]
FilesOrObjects = Annotated[Any, Notation("a path or a list of paths", "FILE", Path, _Texts, True, "file")]
ModelSpec = Annotated[Any, Notation("text", "SPEC", path_kind="location")]
Data = Annotated[Any, Notation("text or a list of texts", "DATA", str, _Texts, True, "location")]
Spec = Annotated[Any, Notation("text", "NAME[:k=v,...]", path_kind="code")]
Specs = Annotated[
    Any,
    BeforeValidator(_exhaust_iterator),
    Notation("text or a list of texts", "NAME[:k=v,...]", str, _Texts, True, "code"),
]
GateLimits = Annotated[
    Any,
    BeforeValidator(_exhaust_iterator),
    Notation("a table of numbers", "NAME=VALUE", toml_type=_Numbers | dict[str, _Number], repeatable=True),
]

# These exist in Python only.
Function = Annotated[Callable[..., Any], Notation("a function", flag_type=None)]
Axis = Annotated[int, Notation("a whole number", flag_type=None)]
