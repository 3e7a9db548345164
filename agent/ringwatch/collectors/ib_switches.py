"""Learns each InfiniBand port's switch with Gets that go one hop, and never asks the subnet manager."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringwatch.blocking import wait_for_event
from ringwatch.collectors import mad
from ringwatch.collectors.mad_client import LINGER, Get, MadError, MadPort, MadWorker
from ringwatch.model.network import RdmaPort
from ringwatch.model.switches import SwitchPort

log = logging.getLogger(__name__)

ASK_AGAIN_AFTER = 3600  # a cable cannot move while its link is up, but a switch can be renamed
FIRST_RETRY = 15


@dataclass
class _Link:
    """One stretch of time for which a port's link has been up."""

    port: RdmaPort
    gets: MadPort
    seen: SwitchPort | None = None
    error: str = ""
    due: float = 0
    pause: float = FIRST_RETRY


class InfinibandSwitches:
    """Asks each port's switch when its link comes up. The daemon runs it, and gives it the ports."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._worker = MadWorker()
        self._links: dict[tuple[str, int], _Link] = {}
        self._is_due = asyncio.Event()

    def watch(self, ports: Sequence[RdmaPort], stalled: Sequence[str] = ()) -> None:
        """Take in a reading. `stalled` names the devices that it lacks, whose links may well be up."""
        links = {key: link for key, link in self._links.items() if link.port.device in stalled}
        for port in ports:
            if port.link_layer == "InfiniBand" and port.up and not port.virtual_function:
                link = self._links.get((port.device, port.port))
                if link is None or _has_dropped(link.port, port):
                    link = _Link(port, MadPort(self._worker, port.device, port.port))
                    self._is_due.set()
                links[port.device, port.port], link.port = link, port
        self._links = links

    def switch_ports(self) -> list[SwitchPort]:
        return [link.seen for link in self._links.values() if link.seen]

    def mad_port(self, device: str, port: int | None) -> MadPort | None:
        """Return the port's `MadPort`, or None if the port is down or its leaf has not answered."""
        link = self._links.get((device, port or 0))
        return link.gets if link and link.seen else None

    def why_unasked(self, device: str, port: int | None) -> str | None:
        """Return why an active InfiniBand port has no `mad_port`, or "" before the first Get. Else None."""
        link = self._links.get((device, port or 0))
        return link.error if link and not link.seen else None

    def unkillable_workers(self) -> dict[int, str]:
        pid = self._worker.stuck_pid
        return {pid: "InfiniBand management"} if pid else {}

    async def run(self) -> None:
        try:
            while True:
                self._is_due.clear()
                for link in list(self._links.values()):
                    if link.due <= time.monotonic():
                        await self._ask(link)
                await self._worker.stop_if_idle()
                pause = min([LINGER, *(link.due - time.monotonic() for link in self._links.values())])
                await wait_for_event(self._is_due, pause)
        finally:
            await self._worker.stop()

    async def _ask(self, link: _Link) -> None:
        port = link.port
        try:
            leaf = await link.gets.leaf()
            (reply,) = await link.gets.ask([Get(mad.NODE_DESCRIPTION)])
            if (name := mad.node_name(reply)) is None:
                raise MadError("the switch does not answer")
        except MadError as error:
            if str(error) != link.error:
                log.info("cannot ask the switch of %s port %d: %s", port.device, port.port, error)
            link.error, link.due = str(error), time.monotonic() + link.pause
            link.pause = min(4 * link.pause, ASK_AGAIN_AFTER)
            return
        link.error, link.due = "", time.monotonic() + ASK_AGAIN_AFTER
        link.seen = SwitchPort(
            device=port.device,
            port=port.port,
            pci_address=port.pci_address,
            switch=name or leaf.guid,
            switch_id=leaf.guid,
            switch_port=str(leaf.port),
            name_repeats=mad.is_factory_name(name),
        )
        self._changed()


def _has_dropped(before: RdmaPort, now: RdmaPort) -> bool:
    """Whether the link went down and came back between two readings."""
    earlier, later = (each.counters.get("link_downed") for each in (before, now))
    return earlier is not None and later is not None and later > earlier
