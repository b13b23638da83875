"""Checks of plain Python arguments."""

import operator
from collections.abc import Collection
from typing import Any


def check_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return ``value`` as an ``int`` of at least ``minimum``, or raise an error naming it."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an integer") from None
    if count < minimum:
        raise ValueError(f"{name} is {count}, expected at least {minimum}")
    return count


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``, or raise an error naming it."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return value
