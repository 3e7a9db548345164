"""Where a device sits on the PCI bus. These reads never reach firmware, so they cannot stall."""

import functools
from pathlib import Path
from typing import NamedTuple

from ringwatch.sensors.base import SensorError
from ringwatch.sensors.sysfs import FileReader


class Place(NamedTuple):
    path: tuple[str, ...]  # from the root complex down to the function
    numa_node: str


def place_of(sysfs: Path, address: str) -> Place:
    try:
        return _place_of(sysfs, address)
    except (SensorError, FileNotFoundError):
        return Place((), "")


@functools.cache
def _place_of(sysfs: Path, address: str) -> Place:
    """Raises for a device that is absent, which keeps that answer out of the cache."""
    folder = sysfs / "bus/pci/devices" / address
    if not address or not folder.is_symlink():
        raise FileNotFoundError(folder)
    return Place(folder.resolve().parts, FileReader().text(f"{folder}/numa_node"))


def is_in_a_pod(sysfs: Path, address: str) -> bool:
    """A device in another network namespace is hidden here, but the folder that holds it is not."""
    folders = (sysfs / "bus/pci/devices" / address / name for name in ("net", "infiniband"))
    try:
        return bool(address) and any(
            folder.is_dir() and not FileReader().names(str(folder)) for folder in folders
        )
    except SensorError:
        return True  # it may be
