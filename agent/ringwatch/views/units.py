"""Formats numbers with their units, in ASCII. A value that was not measured is a dash, never a zero."""

from datetime import UTC, datetime

from ringwatch.model.network import BYTES_PER_GIGABIT

ABSENT = "-"
GIB = 1 << 30


def gigabits(bytes_per_second: float) -> str:
    """Format a rate in Gb/s, with about three digits and no unit."""
    value = bytes_per_second / BYTES_PER_GIGABIT
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def bandwidth(bytes_per_second: float | None) -> str:
    """Format a probe's bandwidth, in the same unit as the link's rate."""
    return ABSENT if bytes_per_second is None else f"{gigabits(bytes_per_second)} Gb/s"


def link_rate(bytes_per_second: float | None) -> str:
    """Format a link's nominal rate, as in `400 Gb/s`."""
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


def utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
