"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int, *, sentences: bool = False) -> str:
    """`a, b and 3 more`, or with `sentences`, which may hold commas, `a; b; and 3 more`."""
    between, before_rest = ("; ", "; ") if sentences else (", ", " ")
    rest = f"{before_rest}and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest
