"""Decides whether the node's ports and NVLinks carry more than the agent's own probes."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ringwatch.blocking import ThreadRunner
from ringwatch.model.jobs import OwnTraffic
from ringwatch.model.network import BYTES_PER_WORD, receive_bytes, transmit_bytes
from ringwatch.model.snapshot import Readings
from ringwatch.topology.rails import Rail, management_interface

# Bytes a second. Other interfaces than the rails' also carry logs and metrics.
ON_RAILS, ELSEWHERE = 256 << 10, 5 << 20
WITHOUT_PROBES = 32 << 10  # received on one rail while no probe runs; heartbeats take far less
OWN_MARGIN = 4  # for headers, and resends on a lossy link
WINDOW, WINDOWS, POLL, TIMEOUT = 0.4, 4, 0.1, 3
WINDOWS_WITH_TRAFFIC = 2  # a card that counts late can show a probe's bytes in one
INTERFACES = Path("/proc/net/dev")


class _Totals(NamedTuple):
    time: float
    own: int
    counters: dict[str, int]


@dataclass
class _Source:
    """One kind of counter, over its last readings."""

    min_rate: int
    carries_probes: bool = True
    reading: object = None
    history: list[_Totals] = field(default_factory=list)
    moving_since: float | None = None


class Traffic:
    """The node's traffic. `JobService` gives it each reading, and has it sample the rails when in doubt."""

    def __init__(self, own: OwnTraffic, sysfs: Path, burst: float) -> None:
        """Traffic shorter than `burst` seconds may not be the job's: a file system could have caused it."""
        self._own, self._sysfs, self._burst = own, sysfs, burst
        self._threads = ThreadRunner()
        self._ports, self._nvlinks = _Source(ON_RAILS), _Source(ON_RAILS, carries_probes=False)
        self._on_rails, self._elsewhere = _Source(ON_RAILS), _Source(ELSEWHERE)
        self._rails: Sequence[Rail] = ()
        self._interfaces: Collection[str] = ()  # of the rails, without the one for management
        self.moved_at: float | None = None
        self.moved_on_rails_at: float | None = None
        self.lasted_at: float | None = None  # on the rails, for longer than a burst

    @property
    def is_evident(self) -> bool:
        """Whether the regular readings show traffic, so that nothing else need be read."""
        sources = self._ports, self._nvlinks, self._on_rails, self._elsewhere
        return any(each.moving_since is not None for each in sources)

    def note(self, readings: Readings, rails: Sequence[Rail], own_address: str, now: float) -> None:
        def of_interfaces(*, on_rails: bool) -> dict[str, int]:
            chosen = (each for each in readings.interfaces if (each.name in self._interfaces) == on_rails)
            return {each.name: _sum(each.receive_bytes, each.transmit_bytes) for each in chosen}

        def of_ports() -> dict[str, int]:
            ports = readings.ports
            return {f"{p.device}:{p.port}": _sum(receive_bytes(p), transmit_bytes(p)) for p in ports}

        def of_nvlinks() -> dict[str, int]:
            links = {gpu.uuid: gpu.nvlinks for gpu in readings.gpus}
            return {
                uuid: _sum(each.receive_bytes, each.transmit_bytes) for uuid, each in links.items() if each
            }

        if readings.netdev is not self._on_rails.reading:
            management = management_interface(readings, own_address)
            self._rails = rails
            self._interfaces = {rail.nic.netdev for rail in rails} - {management.name if management else ""}
        self._follow(self._ports, readings.rdma, of_ports, now)
        self._follow(self._nvlinks, readings.gpu, of_nvlinks, now)
        self._follow(self._on_rails, readings.netdev, lambda: of_interfaces(on_rails=True), now)
        self._follow(self._elsewhere, readings.netdev, lambda: of_interfaces(on_rails=False), now)

    async def sample(self, max_wait: float) -> None:
        """Read the rails while no probe runs. That shows a job that sends less than the probes do."""
        folder = self._sysfs / "class" / "infiniband"
        nics = [rail.nic for rail in self._rails if rail.is_rdma]
        files = [folder / f"{nic.device}/ports/{nic.port}/counters/port_rcv_data" for nic in nics]
        if not (files or self._interfaces):
            return
        read, loop = functools.partial(_received, files, self._interfaces), asyncio.get_running_loop()
        give_up, hits, misses = loop.time() + max_wait, 0, 0
        with contextlib.suppress(OSError):
            while loop.time() < give_up and misses <= WINDOWS - WINDOWS_WITH_TRAFFIC:
                if self._own.under_way:
                    await asyncio.sleep(POLL)
                    continue
                own, start = self._own.ended, loop.time()
                before = await self._threads.run("rails' traffic", read, TIMEOUT)
                await asyncio.sleep(WINDOW)
                rises = _rises(before, await self._threads.run("rails' traffic", read, TIMEOUT))
                if own == self._own.ended and not self._own.under_way:
                    has_moved = max(rises, default=0) > WITHOUT_PROBES * (loop.time() - start)
                    hits, misses = hits + has_moved, misses + (not has_moved)
                if hits == WINDOWS_WITH_TRAFFIC:
                    self.moved_at = self.moved_on_rails_at = loop.time()
                    return

    def _follow(
        self, source: _Source, reading: object, count: Callable[[], dict[str, int]], now: float
    ) -> None:
        if reading is source.reading:
            return
        source.reading = reading
        source.history = history = [*source.history[-2:], _Totals(now, self._own.ended, count())]
        before = history[-2:][0]
        # A reading reaches us late, so a probe may show in the interval after its own.
        own = self._own.ended + self._own.under_way - history[0].own
        allowed = OWN_MARGIN * own * source.carries_probes + source.min_rate * max(now - before.time, 1)
        if sum(_rises(before.counters, history[-1].counters)) <= allowed:
            source.moving_since = None
            return
        self.moved_at, source.moving_since = now, source.moving_since or now
        if source is not self._elsewhere or not self._interfaces:
            self.moved_on_rails_at = now
        if source is not self._elsewhere and now - source.moving_since > self._burst:
            self.lasted_at = now


def _sum(*counts: int | None) -> int:
    return sum(filter(None, counts))


def _rises(before: Mapping[str, int], now: Mapping[str, int]) -> list[int]:
    """Return each counter's increase. One that was missing before, and so read as 0, is left out."""
    return [max(count - before[name], 0) for name, count in now.items() if before.get(name)]


def _received(ports: Sequence[Path], interfaces: Collection[str]) -> dict[str, int]:
    """Read the bytes that have arrived. Those that leave may be resends into a dead link. This blocks."""
    lines = INTERFACES.read_text(errors="surrogateescape").splitlines() if interfaces else []
    rows = ((name.strip(), numbers) for name, _, numbers in (line.partition(":") for line in lines))
    counts = {name: int(numbers.split()[0]) for name, numbers in rows if name in interfaces}
    for file in ports:
        with contextlib.suppress(OSError, ValueError):
            counts[str(file)] = int(file.read_text()) * BYTES_PER_WORD
    return counts
