"""Reads sysfs, where any file may be absent, fail or hold nonsense.

Paths are plain strings: a reading opens some 500 files, and pathlib would cost more than the reads.
"""

# ruff: noqa: PTH115, PTH208

import os
import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ringwatch.collectors.base import HungReadGuard, raise_if_shortage

T = TypeVar("T")

PAGE_BYTES = 4096  # The kernel prints an attribute into one page.
NUMBER = re.compile(r"0|[1-9][0-9]*")
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")

# A file that keeps failing is seldom read: on mlx5 each failure can add a line to the kernel log.
FAILURES_BEFORE_BACKOFF = 5
READINGS_PER_RETRY = 20


class FileReader:
    """Reads sysfs files for a collector. A failed read gives None and is counted; a missing file is no error.

    Raises CollectorError when the agent is out of file descriptors, since healthy hardware would look absent.
    """

    def __init__(self, guard: HungReadGuard | None = None) -> None:
        self.errors = 0
        self._guard = guard
        self._read: Callable[[str], str] = partial(guard.call, function=_read) if guard else _read
        self._failures: dict[str, int] = {}

    def value(self, path: str, parse: Callable[[str], T]) -> T | None:
        """Read and parse a file. `parse` rejects the text by raising ValueError."""
        try:
            return parse(self._read(path))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise_if_shortage(error)
            self.errors += 1
            return None

    def text(self, path: str) -> str:
        return self.value(path, str) or ""

    def counter(self, path: str) -> int | None:
        """Read an unsigned number. A file that keeps failing is only tried now and then."""
        if self._guard and self._guard.is_pending(path):
            return None  # A blocked read is no failure, so it must not start the back-off.
        failures = self._failures.pop(path, 0)
        backing_off = failures >= FAILURES_BEFORE_BACKOFF and failures % READINGS_PER_RETRY != 0
        value = None if backing_off else self.value(path, _unsigned)
        if value is None:
            self._failures[path] = failures + 1
        return value

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise_if_shortage(error)
            self.errors += 1
            return []

    def numbered(self, folder: str) -> list[int]:
        """List a folder of numbered ports or slots, in order."""
        return sorted(int(name) for name in self.names(folder) if NUMBER.fullmatch(name))


def link_name(path: str) -> str:
    """Return the last part of a symlink's target, or "" if there is no symlink."""
    try:
        return os.readlink(path).rpartition("/")[2]
    except OSError:
        return ""


def pci_address(class_device: str) -> str:
    """Return the PCI function behind an entry of /sys/class, or "" for a software device."""
    link = f"{class_device}/device"
    parent = link_name(link)
    if not parent or PCI_ADDRESS.fullmatch(parent):
        return parent
    # Virtio devices and mlx5 subfunctions are children of the function.
    grandparent = os.path.realpath(link).split("/")[-2]
    return grandparent if PCI_ADDRESS.fullmatch(grandparent) else ""


def is_virtual_function(class_device: str) -> bool:
    """Return whether this is a virtual function or subfunction of one of this host's cards.

    In a virtual machine it has no such mark, and counts as the node's own card.
    """
    return any(os.path.lexists(f"{class_device}/device/{mark}") for mark in ("physfn", "sfnum"))


def _read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, PAGE_BYTES).decode().strip()
    finally:
        os.close(descriptor)


def _unsigned(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or (number := int(text)) >= 2**64:
        raise ValueError(f"{text} is not a counter's value")
    return number
