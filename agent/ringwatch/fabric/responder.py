"""Answers a sweeper's requests on one port: traces, sends and counts flows."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Iterable, Iterator

from ringwatch.fabric import udp
from ringwatch.model.fabric import MAX_ROUND_BYTES, Path, Train
from ringwatch.model.jobs import OwnTraffic
from ringwatch.model.protocol import Collect, Exchange, PeerError, Trace

LEASE = 20  # seconds until counters that nobody collects are closed
MAX_COUNTERS = 384  # on all ports together; each is a file descriptor
HEADERS = 128  # bytes of each packet, and of the ICMP message that a traced one brings
MAX_BUSY = 4  # sends and traces at once, on all ports together

Counters = list[udp.Counter | None]  # None for a flow that cannot be counted


class SharedLimits:
    """Limits that a node's responders share, so that many sweepers cannot use up its file descriptors."""

    def __init__(self, traffic: OwnTraffic) -> None:
        self._traffic = traffic
        self.counted: set[tuple[str, int]] = set()  # each flow's sender and source port
        self.concurrency = asyncio.Semaphore(MAX_BUSY)

    @contextlib.contextmanager
    def own_traffic(self, packets: int, size: int) -> Iterator[None]:
        """Declare these packets as the agent's own, so that they are not taken for a job's."""
        total = packets * (size + HEADERS)
        self._traffic.begin(total)
        try:
            yield
        finally:
            self._traffic.end(total)


class ByteBudget:
    """Caps what one port sends for sweeps in a round, whoever asks."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._left, self._refill_at = 0, 0.0

    def spend(self, request: Exchange) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._refill_at:
            self._left, self._refill_at = MAX_ROUND_BYTES, now + self._interval
        if (size := _packets(request.send) * request.size) > self._left:
            raise PeerError("the port has sent as much for sweeps as it may in a round")
        self._left -= size


class Responder:
    """One port's answers to `Trace`, `Exchange` and `Collect`. `FabricService` has one for each IP rail."""

    def __init__(self, listener: udp.Listener, limits: SharedLimits, interval: float) -> None:
        self.listener = listener
        self._limits = limits
        self._budget = ByteBudget(interval)
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, tuple[Counters, contextlib.ExitStack]] = {}  # by ticket

    def close(self) -> None:
        for ticket in list(self._open):
            self._release(ticket)
        self.listener.close()

    async def answer(self, request: Trace | Exchange | Collect) -> list[Path] | list[int] | list[int | None]:
        match request:
            case Trace():
                _check_addresses(request.flows)
                async with self._limits.concurrency:
                    with self._limits.own_traffic(2 * len(request.flows) * request.last_hop, 0):
                        return await udp.trace(self.listener.binding, request.flows, request.last_hop)
            case Exchange():
                _check_addresses([*request.expect, *request.send])
                self._budget.spend(request)
                if request.expect:
                    self._expect(request)
                async with self._limits.concurrency:
                    with self._limits.own_traffic(_packets(request.send), request.size):
                        return await udp.send(self.listener.binding, request.send, request.size)
            case Collect():
                return await self._collect(request.ticket)

    def _expect(self, request: Exchange) -> None:
        ticket, trains = request.ticket, request.expect
        self._release(ticket)
        stack = contextlib.ExitStack()
        stack.enter_context(self._limits.own_traffic(_packets(trains), request.size))
        self._open[ticket] = [self._counter(train, stack) for train in trains], stack
        stack.callback(self._loop.call_later(LEASE, self._release, ticket).cancel)

    def _counter(self, train: Train, stack: contextlib.ExitStack) -> udp.Counter | None:
        flow, counted = (train.address, train.source), self._limits.counted
        # Of two counters for one flow, one would see nothing.
        if flow in counted or len(counted) >= MAX_COUNTERS:
            return None
        try:
            counter = self.listener.counter(train)
        except OSError:
            return None
        counted.add(flow)
        stack.callback(counted.remove, flow)
        stack.callback(counter.close)
        return counter

    async def _collect(self, ticket: str) -> list[int | None]:
        if ticket not in self._open:
            raise PeerError("the port is counting no such flows")
        counters, stack = self._open.pop(ticket)
        with stack:
            try:
                counts = iter(await udp.await_counts([each for each in counters if each]))
            except TimeoutError:
                raise PeerError("packets are still arriving") from None
        return [next(counts) if each else None for each in counters]

    def _release(self, ticket: str) -> None:
        if ticket in self._open:
            self._open.pop(ticket)[1].close()


def is_host_address(text: str) -> bool:
    """Whether a peer sent one host's IP address. A host name would block the agent while it resolves."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_multicast or address.is_unspecified or "%" in text)


def _packets(trains: Iterable[Train]) -> int:
    return sum(train.packets for train in trains)


def _check_addresses(trains: Iterable[Train]) -> None:
    if not all(map(is_host_address, {train.address for train in trains})):
        raise PeerError("a flow's address is not a host's")
