"""Small helpers for text: counts, short lists, sort keys, host names and a throttled warning."""

import hashlib
import logging
import re
import time
from collections.abc import Sequence

WARNING_INTERVAL = 60  # seconds


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int, *, sentences: bool = False) -> str:
    """Join names as `a, b and 3 more`. With `sentences`, which may hold commas, as `a; b; and 3 more`."""
    between, before_rest = ("; ", "; ") if sentences else (", ", " ")
    rest = f"{before_rest}and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


class ThrottledWarning:
    """Logs at most one warning a minute, so that a client that can cause one at will cannot fill the log."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until = 0.0

    def __call__(self, message: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARNING_INTERVAL
            self._log.warning("%s", message)


def rail_name(rail: str) -> str:
    """Name a rail in a sentence: `rail1`, or `rail storage`."""
    return rail if rail.startswith("rail") else f"rail {rail}"


def rail_and_device(rail: str, device: str) -> str:
    """Name a rail and its device, without repeats: `rail1`, `rail1 (mlx5_1)` or `rail storage (eth2)`."""
    name = rail_name(rail)
    return name if device == rail else f"{name} ({device})"


def natural_key(name: str) -> list[str]:
    """Return a sort key that puts gpu9 before gpu10, and 10.0.0.9 before 10.0.0.10."""
    return [part.zfill(8) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def hash_key(salt: str, name: str) -> bytes:
    """Return a sort key that shuffles names in the same way on every agent, and anew for each salt."""
    return hashlib.blake2b(f"{salt}/{name}".encode(errors="replace"), digest_size=8).digest()


def host_of(member: str) -> str:
    """Return the host of a member's HOST:PORT name."""
    host, _, port = member.rpartition(":")
    return host.strip("[]") if host and port.isdecimal() else member
