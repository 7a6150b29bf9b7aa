"""The notations of flags and settings: `name:key=value,...`, and numbers."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.errors import UsageError

NUMERIC_OPTIONS = ("mean", "std", "bounds", "image_size")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def split_spec(text: str) -> tuple[str, dict[str, str]]:
    name, _, rest = text.strip().partition(":")
    params: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise UsageError(f"Cannot read '{item}' in '{text}'. Write NAME:key=value,key=value.")
        if key.lower() in params:
            raise UsageError(f"'{text}' gives {key} twice. Keep one.")
        params[key.lower()] = value
    return name.strip().lower(), params


def join_spec(name: str, params: Mapping[str, Any]) -> str:
    listed = ",".join(f"{key}={format_value(value)}" for key, value in params.items())
    return f"{name}:{listed}" if listed else name


def format_value(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, float) and len(str(value)) > 12 and round(value * 255) / 255 == value:
        return f"{round(value * 255)}/255"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def parse_number(text: str) -> float:
    """A finite number, which may be a fraction such as 8/255. Raises ValueError."""
    top, slash, bottom = text.partition("/")
    divisor = float(bottom) if slash else 1.0
    value = float(top) / divisor if divisor else math.nan
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def parse_flag_number(flag: str, text: str | None) -> float | None:
    try:
        return None if text is None else parse_number(text)
    except ValueError:
        raise UsageError(f"Cannot read --{flag} '{text}'. Write a number, such as 0.03 or 8/255.") from None


def parse_value(text: str, kind: type | None) -> Any:
    """`text` as `kind`, or as whatever it looks like when `kind` is None. Raises ValueError."""
    if kind is bool:
        if text.lower() not in _TRUTH:
            raise ValueError(text)
        return _TRUTH[text.lower()]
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
    """Whether `text` spells `value`."""
    try:
        return bool(parse_value(text, type(value) if isinstance(value, bool | str) else None) == value)
    except ValueError:
        return False


def parse_numbers(option: str, text: str) -> tuple[float, ...]:
    """The value of mean, std, bounds or image_size."""
    try:
        if option == "image_size":
            sides = [int(part) for part in re.split("[x,]", text.lower(), maxsplit=1)]
            return sides[0], sides[-1]
        return tuple(parse_number(part) for part in text.strip("()[] ").split(","))
    except ValueError:
        example = "224 or 120x160" if option == "image_size" else "numbers with commas between, such as 0.5,0.4"
        raise UsageError(f"Cannot read --{option.replace('_', '-')} '{text}'. Write {example}.") from None


def split_column_names(given: str | Sequence[str] | None) -> list[str]:
    """Of columns. Each item may be a list with commas between."""
    return [title.strip() for item in ([given] if isinstance(given, str) else given or ()) for title in item.split(",")]
