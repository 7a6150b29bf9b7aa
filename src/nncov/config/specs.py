"""Reads and writes the notations of flags and settings: `name:key=value,...`, and numbers such as 8/255."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.errors import UsageError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def split_spec(text: str) -> tuple[str, dict[str, str]]:
    """Split text such as "kmnc:k=10" into its name and the texts of its parameters."""
    name, _, listed = text.strip().partition(":")
    params: dict[str, str] = {}
    for item in filter(str.strip, listed.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise UsageError(f"Cannot read '{item}' in '{text}'. Write NAME:key=value,key=value.")
        if key.lower() in params:
            raise UsageError(f"'{text}' gives {key} twice. Keep one.")
        params[key.lower()] = value
    return name.strip().lower(), params


def join_spec(name: str, params: Mapping[str, Any]) -> str:
    """Write a name and its parameters as `split_spec` reads them."""
    listed = ",".join(f"{key}={format_value(value)}" for key, value in params.items())
    return f"{name}:{listed}" if listed else name


def format_value(value: Any) -> str:
    """Write a value as a user would type it: true, 3 rather than 3.0, and 8/255 rather than its many digits."""
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if len(str(value)) > 12 and round(value * 255) / 255 == value:
        return f"{round(value * 255)}/255"
    return str(value).removesuffix(".0")


def parse_number(text: str) -> float:
    """Read a finite number, which may be a fraction such as 8/255. Anything else raises ValueError."""
    numerator, slash, denominator = text.partition("/")
    divisor = float(denominator) if slash else 1.0
    value = float(numerator) / divisor if divisor else math.nan
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def parse_value(text: str, kind: type | None) -> Any:
    """Read `text` as a `kind`, or as whatever it looks like if `kind` is None. A mismatch raises ValueError."""
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(text)
        return _BOOLEANS[text.lower()]
    if kind is str:
        return text
    if kind is None:
        try:
            number = parse_number(text)
        except ValueError:
            return {"true": True, "false": False}.get(text.lower(), text)
        return int(number) if number.is_integer() else number
    number = parse_number(text)
    if kind is int and not number.is_integer():
        raise ValueError(text)
    return kind(number)


def same_value(text: str, value: Any) -> bool:
    """Return whether `text` is a way to write `value`."""
    kind = type(value) if isinstance(value, bool | str) else None
    try:
        return bool(parse_value(text, kind) == value)
    except ValueError:
        return False


def split_column_names(names: str | Sequence[str] | None) -> list[str]:
    """Return a flat list of column names. Each item may itself list several, with commas between."""
    if isinstance(names, str):
        names = [names]
    return [name.strip() for item in names or () for name in item.split(",")]
