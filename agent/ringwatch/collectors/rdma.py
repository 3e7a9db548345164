"""The RDMA collector: chooses the devices to read, and keeps a stuck one from delaying the others."""

import asyncio
import logging
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from ringwatch.blocking import Deadline, NoThreadError, ThreadRunner
from ringwatch.collectors.base import GRACE_SHARE, CollectorError
from ringwatch.collectors.ethtool import read_reporters
from ringwatch.collectors.rdma_device import DeviceReader
from ringwatch.collectors.rdma_layout import is_sub_device
from ringwatch.collectors.sysfs import is_virtual_function, pci_address
from ringwatch.config.nccl import JobTraffic
from ringwatch.model.network import HealthReporter, RdmaPort, RdmaReading, WhyUnread

log = logging.getLogger(__name__)

STAGGER_SHARE = 0.25  # Reads start within this share of the timeout, so the last has the rest.


class RdmaCollector:
    """Keeps a DeviceReader for each device in /sys/class/infiniband, and reads each on its own thread."""

    def __init__(
        self,
        sysfs: Path,
        timeout: float,
        *,
        exclude: Sequence[str] = (),
        virtual_functions: bool = False,
        traffic: JobTraffic | None = None,
    ) -> None:
        self._folder = sysfs / "class/infiniband"
        self._timeout = timeout
        self._exclude = exclude
        self._virtual_functions = virtual_functions
        self._traffic = traffic or JobTraffic()
        self._threads = ThreadRunner()
        self._readers: dict[str, DeviceReader] = {}
        self._has_listed = False
        self._has_missed_counters = False

    async def read(self) -> RdmaReading:
        deadline = Deadline(self._timeout)
        try:
            self._readers, skipped = await self._threads.run(
                "list RDMA devices", self._list_devices, deadline
            )
        except TimeoutError:
            raise CollectorError(f"{self._folder} could not be listed within {self._timeout:g} s") from None
        except OSError as error:
            raise CollectorError(f"cannot read {error.filename}: {error.strerror}") from error

        self._has_listed = True
        readers = list(self._readers.values())
        answers = await self._read_in_turn(readers, deadline)
        ports: list[RdmaPort] = []
        stalled: list[str] = []
        for reader, answer in zip(readers, answers, strict=True):
            if self._is_management(reader):
                skipped[reader.name] = "management"
            elif answer is None:
                stalled.append(reader.name)
            else:
                ports += answer
        self._note_missing_counters(ports)
        read_errors = {reader.name: reader.errors for reader in readers if reader.name not in skipped}
        return RdmaReading(
            ports=tuple(ports),
            stalled=tuple(stalled),
            blocked={reader.name: files for reader in readers if (files := reader.blocked_files)},
            skipped=skipped,
            reporters=await self._read_reporters(ports),
            read_errors=read_errors,
        )

    async def close(self) -> None:
        """Nothing stays open between readings."""

    async def _read_reporters(self, ports: Sequence[RdmaPort]) -> tuple[HealthReporter, ...] | None:
        addresses = sorted({port.pci_address for port in ports if not port.virtual_function} - {""})
        if not addresses:
            return ()
        try:
            read = partial(read_reporters, addresses)
            return await self._threads.run("read devlink health", read, self._timeout * GRACE_SHARE)
        except FileNotFoundError:  # The kernel has no devlink.
            return ()
        except OSError:
            return None

    def _note_missing_counters(self, ports: Sequence[RdmaPort]) -> None:
        bare = [port.device for port in ports if port.state and not port.counters and not port.hw_counters]
        if bare and not self._has_missed_counters:
            self._has_missed_counters = True
            log.warning(
                "no counters under %s for %s. A container with a network of its own sees none: "
                "mount the host's /sys, and name it with --sysfs",
                self._folder,
                ", ".join(bare),
            )

    def _list_devices(self) -> tuple[dict[str, DeviceReader], dict[str, WhyUnread]]:
        """Choose the devices to read by their names and symlinks alone, which needs no firmware."""
        readers: dict[str, DeviceReader] = {}
        skipped: dict[str, WhyUnread] = {}
        entries = os.scandir(self._folder) if self._folder.exists() else ()
        for folder in sorted(entries, key=lambda entry: entry.name):
            if any(fnmatchcase(folder.name, pattern) for pattern in self._exclude):
                skipped[folder.name] = "excluded"
            elif is_sub_device(folder.path):
                skipped[folder.name] = "sub_device"
            elif not self._virtual_functions and is_virtual_function(folder.path):
                skipped[folder.name] = "virtual_function"
            else:
                readers[folder.name] = self._reader_for(folder)
        return readers, skipped

    def _reader_for(self, folder: os.DirEntry[str]) -> DeviceReader:
        address = pci_address(folder.path)
        known = self._readers.get(folder.name)
        # A driver reload creates a new entry, and may give its name to another card.
        if known and (known.pci_address, known.inode) == (address, folder.inode()):
            return known
        return DeviceReader(
            folder, address, self._timeout * GRACE_SHARE, self._traffic, is_new=self._has_listed
        )

    async def _read_in_turn(
        self, readers: list[DeviceReader], deadline: Deadline
    ) -> list[list[RdmaPort] | None]:
        """Start each read when the previous one is done or slow. All at once would contend for the GIL."""
        reads = []
        try:
            async with asyncio.TaskGroup() as group:
                for reader in readers:
                    reads.append(group.create_task(self._read_device(reader, deadline)))
                    await asyncio.wait(reads[-1:], timeout=self._timeout * STAGGER_SHARE / len(readers))
        except ExceptionGroup as errors:
            if isinstance(first := errors.exceptions[0], CollectorError | NoThreadError):
                raise CollectorError(str(first)) from first
            raise
        return [read.result() for read in reads]

    async def _read_device(self, reader: DeviceReader, deadline: Deadline) -> list[RdmaPort] | None:
        """Return the device's ports, or None if it did not answer in time."""
        try:
            for function in self._functions_of_card(reader):
                if function.vpd is None:
                    await self._threads.run(f"read the VPD of {function.name}", function.read_vpd, deadline)
            if self._is_management(reader):
                return []
            return await reader.read(deadline)
        except TimeoutError:
            return None

    def _functions_of_card(self, reader: DeviceReader) -> list[DeviceReader]:
        """Return the devices on all PCI functions of this device's card, itself included."""
        card = reader.pci_address.partition(".")[0]
        return [other for other in self._readers.values() if card and other.pci_address.startswith(card)]

    def _is_management(self, reader: DeviceReader) -> bool:
        # Only some functions of the card carry the mark.
        return any(function.vpd and function.vpd.management for function in self._functions_of_card(reader))
