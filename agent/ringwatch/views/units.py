"""Sorts names as people do: mlx5_2 before mlx5_10."""

import re

from ringwatch.model.network import BYTES_PER_GIGABIT

ABSENT = "-"
GIB = 1 << 30

DIGITS = re.compile(r"[0-9]+")


# MERGED: Numbers with their units, in ASCII. What was not measured is a dash, never a zero.


def gigabits(bytes_per_second: float) -> str:
    """A number of three digits or so."""
    value = bytes_per_second / BYTES_PER_GIGABIT
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def bandwidth(bytes_per_second: float | None) -> str:
    """What a probe reached, in the unit of the link's rate."""
    return ABSENT if bytes_per_second is None else f"{gigabits(bytes_per_second)} Gb/s"


def link_rate(bytes_per_second: float | None) -> str:
    """In bits, as links are sold."""
    return ABSENT if bytes_per_second is None else f"{bytes_per_second / BYTES_PER_GIGABIT:g} Gb/s"


def latency(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(time: float | None, now: float) -> str:
    return ABSENT if time is None else f"{duration(now - time)} ago"


def celsius(degrees: float | None) -> str:
    return ABSENT if degrees is None else f"{degrees:.0f} C"


def percent(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:.0%}"


def watts(drawn: float | None, limit: float | None) -> str:
    return _share(drawn, limit, 1, "W")


def memory(used_bytes: int | None, total_bytes: int | None) -> str:
    return _share(used_bytes, total_bytes, GIB, "GiB")


def _share(part: float | None, whole: float | None, size: int, unit: str) -> str:
    if part is None:
        return ABSENT
    return f"{part / size:.0f}/{whole / size:.0f} {unit}" if whole else f"{part / size:.0f} {unit}"


def naturally(name: str) -> str:
    return DIGITS.sub(lambda number: number[0].zfill(12), name)
