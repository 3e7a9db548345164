"""Keeps a warning that others can cause at will from filling the log."""

import logging
import re
import time
from collections.abc import Sequence

INTERVAL = 60


# MERGED: Counts and lists, as messages give them.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int, *, sentences: bool = False) -> str:
    """`a, b and 3 more`, or with `sentences`, which may hold commas, `a; b; and 3 more`."""
    between, before_rest = ("; ", "; ") if sentences else (", ", " ")
    rest = f"{before_rest}and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


class ThrottledWarning:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until = 0.0

    def __call__(self, message: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + INTERVAL
            self._log.warning("%s", message)


def natural_key(name: str) -> list[str]:
    """Sorts gpu9 before gpu10, and 10.0.0.9 before 10.0.0.10."""
    return [part.zfill(8) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def host_of(member: str) -> str:
    host, _, port = member.rpartition(":")
    return host.strip("[]") if host and port.isdecimal() else member
