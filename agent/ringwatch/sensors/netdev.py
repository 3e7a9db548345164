"""The interface sensor. It asks only for the links that it reports, however many pods there are."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ringwatch.blocking import Offloader
from ringwatch.model.ethtool import ALLOWED
from ringwatch.model.netdev import Interface, NetdevReading, Qos
from ringwatch.sensors import netlink
from ringwatch.sensors.base import SensorError
from ringwatch.sensors.dcb import read_qos
from ringwatch.sensors.detours import PATIENCE_SHARE, Detours
from ringwatch.sensors.ethtool import read_statistics
from ringwatch.sensors.link_details import LinkDetails
from ringwatch.sensors.link_selection import LinkSelection
from ringwatch.sensors.link_table import LinkTable

READINGS_PER_QOS = 20  # It seldom changes, and reading it takes many firmware commands.


class NetdevSensor:
    def __init__(
        self,
        sysfs: Path,
        timeout: float,
        *,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        virtual_functions: bool = False,
    ) -> None:
        self._folder = sysfs / "class/net"
        self._timeout = timeout
        self._offloader = Offloader()
        self._detours = Detours("read drivers' statistics", timeout * PATIENCE_SHARE)
        self._selection = LinkSelection(include, exclude, virtual_functions=virtual_functions)
        self._table: LinkTable | None = None
        self._chosen: list[netlink.Link] = []
        self._qos: dict[int, Qos | None] = {}  # by index
        self._qos_due: dict[int, int] = {}  # in how many readings

    async def read(self) -> NetdevReading:
        deadline = asyncio.get_running_loop().time() + self._timeout
        interfaces, to_ask = await self._read_links()
        statistics: dict[int, dict[str, int]] = {}
        self._qos = {each.index: self._qos.get(each.index) for each in to_ask}
        # A port may be set up only as it comes up.
        self._qos_due = {each.index: self._qos_due.get(each.index, 0) - 1 for each in to_ask if each.up}
        with contextlib.suppress(TimeoutError):
            await self._detours.run(partial(self._ask_drivers, to_ask, statistics), deadline)
        return NetdevReading(
            interfaces=tuple(
                replace(each, ethtool=statistics.get(each.index, {}), qos=self._qos.get(each.index))
                for each in interfaces
            ),
            # The oldest alone: it may hold the kernel's network lock, and the others then wait for that.
            stalled=next(iter(self._detours.blocked), ""),
        )

    async def close(self) -> None:
        if self._table:
            self._table.close()
            self._table = None

    async def _read_links(self) -> tuple[list[Interface], list[Interface]]:
        try:
            self._table = self._table or LinkTable()
            return await self._offloader.run(
                "read interfaces", partial(self._ask_kernel, self._table), self._timeout
            )
        except TimeoutError:
            raise SensorError(f"the kernel did not list its interfaces within {self._timeout:g} s") from None
        except OSError as error:
            await self.close()  # The table may have missed events, so the next reading starts afresh.
            raise SensorError(f"cannot read interfaces through netlink: {error.strerror}") from error

    def _ask_kernel(self, table: LinkTable) -> tuple[list[Interface], list[Interface]]:
        """The interfaces, and those of them whose drivers are worth asking for more."""
        if table.refresh():
            global_addresses = partial(table.addresses, global_only=True)
            self._chosen = sorted(self._selection.choose(table.links, global_addresses))
        messages = filter(None, (netlink.get_link(link.number) for link in self._chosen))
        details = {each.link.number: each for each in map(LinkDetails, messages)}
        interfaces = [each.interface(table, details, self._folder) for each in details.values()]
        if spares := self._selection.spares(interfaces):
            self._chosen = [link for link in self._chosen if link.number not in spares]
            interfaces = [each for each in interfaces if each.index not in spares]
        # InfiniBand has its counters in sysfs, and a virtual function has none of the physical port's.
        return interfaces, [
            each for each in interfaces if details[each.index].is_ethernet and not each.virtual_function
        ]

    def _ask_drivers(self, interfaces: list[Interface], statistics: dict[int, dict[str, int]]) -> None:
        """Fills in `statistics` as it goes, so that what came before a timeout is kept."""
        for interface in interfaces:
            with contextlib.suppress(OSError):  # Many drivers have none, and the link may be gone by now.
                values = self._detours.call(interface.name, partial(read_statistics, wanted=ALLOWED))
                # Drivers are asked by name, which may have passed to another link.
                if socket.if_nametoindex(interface.name) == interface.index:
                    statistics[interface.index] = values
            if interface.pci_address and self._qos_due.get(interface.index, 1) <= 0:
                self._qos_due[interface.index] = READINGS_PER_QOS
                with contextlib.suppress(OSError):
                    self._qos[interface.index] = self._detours.call(interface.name, read_qos)
