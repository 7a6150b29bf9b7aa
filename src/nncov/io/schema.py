"""Checks what was read from a file against the annotations of the dataclasses that it was put into."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def check_fields(instance: Any) -> None:
    """Raises TypeError. Dataclasses within are checked too."""
    hints = _hints(type(instance))
    for field in dataclasses.fields(instance):
        if not _fits(getattr(instance, field.name), hints[field.name]):
            raise TypeError(f"'{field.name.lstrip('_')}' of {type(instance).__name__} has the wrong type")


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return isinstance(value, type(parts[0]))
    if origin in (int, float):
        # Python lets a user's criterion give either for the other.
        return isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64)
    if origin in (Mapping, dict):
        return isinstance(value, dict) and (not parts or (_all(value, parts[0]) and _all(value.values(), parts[1])))
    if origin in (Sequence, list, tuple):
        if not isinstance(value, list | tuple):
            return False
        if origin is tuple and parts and parts[-1] is not ...:
            return len(value) == len(parts) and all(map(_fits, value, parts))
        return not parts or _all(value, parts[0])
    if origin is Any or not isinstance(origin, type):
        return True
    if isinstance(value, origin) and dataclasses.is_dataclass(origin):
        check_fields(value)
    return isinstance(value, origin)


def _all(values: Any, hint: Any) -> bool:
    # A run may hold millions of names, and one text stands for all.
    text = next((value for value in values if type(value) is str), None)
    return all(_fits(value, hint) for value in values if type(value) is not str or value is text)
