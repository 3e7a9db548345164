"""Sends Gets to InfiniBand switches through a worker, and stops where an M_Key may forbid them.

A port at protection level 2 drops a Get without the key, sends a trap to the subnet manager, and starts the
timer after which the key is lost. So silence may be a refusal, and is never simply tried again.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from ringwatch.collectors import mad
from ringwatch.isolation import Worker, WorkerError, command

WORKER_TIMEOUT, GET_TIMEOUT = 10, 1.5
LINGER = 60
PROTECTED = 2
FREE_MISSES, LONGEST_PAUSE = 3, 600

Route = tuple[int, ...]  # the ports by which a Get leaves the leaf and each further switch


class MadError(Exception):
    """The port's switch cannot be asked now. The message is for the operator."""


class Get(NamedTuple):
    attribute: int
    route: Route = ()
    port: int = 0  # that PortInfo or PortCounters is about
    lid: int = 0  # in place of the route, for counters

    @property
    def target(self) -> Route | int:
        return self.lid or self.route


class _Reply(Struct):
    mads: list[str] = []
    error: str = ""


class MadWorker:
    """The worker that all ports share. It starts on demand, and stops when idle unless `linger` is called."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._is_ending = False
        self._lock = asyncio.Lock()
        self._wanted_until = 0.0

    @property
    def stuck_pid(self) -> int | None:
        return self._worker.pid if self._worker and self._is_ending and self._worker.alive else None

    def linger(self) -> None:
        self._wanted_until = time.monotonic() + LINGER

    async def exchange(self, device: str, port: int, gets: Sequence[object]) -> list[bytes]:
        """Return the replies, up to the first Get that has none."""
        async with self._lock:
            if pid := self.stuck_pid:
                raise MadError(f"its worker, process {pid}, is stuck in the driver")
            try:
                if self._worker is None or self._is_ending:
                    self._worker, self._is_ending = await Worker.start(command("mad")), False
                self._worker.send({"device": device, "port": port, "gets": gets})
                reply = await self._worker.receive(_Reply, WORKER_TIMEOUT + GET_TIMEOUT * len(gets))
            except WorkerError as error:
                await self.stop()
                raise MadError(str(error)) from error
            except asyncio.CancelledError:
                await self.stop()  # or the next caller would get this reply
                raise
        if reply.error:
            raise MadError(reply.error)
        return [bytes.fromhex(each) for each in reply.mads]

    async def stop_if_idle(self) -> None:
        if not self._lock.locked() and time.monotonic() >= self._wanted_until:
            async with self._lock:
                await self.stop()

    async def stop(self) -> None:
        if self._worker and not self._is_ending:
            self._is_ending = True
            await self._worker.stop()


class _Silence(NamedTuple):
    misses: int
    first: float
    last: float


class MadPort:
    """Sends Gets through one local port. It is replaced when the port's link comes up again.

    A silent target is asked only once if it has never answered. Otherwise it is asked three times, and then
    at growing intervals.
    """

    def __init__(self, worker: MadWorker, device: str, port: int) -> None:
        self.worker, self.device, self.port = worker, device, port
        self._refusal = ""
        self._answered: set[Route | int] = set()
        self._silent: dict[Route | int, _Silence] = {}

    @property
    def is_refused(self) -> bool:
        """Whether it will send nothing more until its link next comes up."""
        return bool(self._refusal)

    async def leaf(self) -> mad.NodeInfo:
        """Check that Gets are allowed, and identify the switch. Call this before `ask`. Raises MadError."""
        if self._refusal:
            raise MadError(self._refusal)
        own_port = {"attribute": mad.PORT_INFO, "path": (), "port": self.port, "lid": 0}
        replies = await self.worker.exchange(self.device, self.port, [own_port])
        own = mad.port_info(replies[0]) if replies else None
        if own is None or own.protection >= PROTECTED:
            self._refusal = "an M_Key protects the subnet, or the HCA refuses management datagrams"
            raise MadError(self._refusal)
        # The subnet manager sets the M_Key level. Until the port is active, the switch's level is unknown.
        if own.state != mad.ACTIVE:
            raise MadError("its port is not active")
        (reply,) = await self.ask([Get(mad.NODE_INFO)])
        if (leaf := mad.node_info(reply)) is None:
            raise MadError("the switch does not answer")
        if not leaf.is_switch:
            raise MadError("its cable leads to another host")
        return leaf

    async def ask(self, gets: Sequence[Get]) -> list[bytes | None]:
        """Return each Get's reply, or None. Raises MadError."""
        replies: list[bytes | None] = [None] * len(gets)
        waiting = [(place, get) for place, get in enumerate(gets) if self._may_ask(get.target)]
        while waiting:
            answers = await self.worker.exchange(
                self.device, self.port, [self._sent(get) for _, get in waiting]
            )
            for (place, get), answer in zip(waiting, answers, strict=False):
                replies[place] = answer
                self._answered.add(get.target)
                self._silent.pop(get.target, None)
            if waiting := waiting[len(answers) :]:
                missed, now = waiting[0][1].target, time.monotonic()
                before = self._silent.get(missed, _Silence(0, now, now))
                self._silent[missed] = _Silence(before.misses + 1, before.first, now)
                waiting = [(place, get) for place, get in waiting if get.target != missed]
        return replies

    def is_answering(self, route: Route) -> bool:
        return route not in self._silent

    def _may_ask(self, target: Route | int) -> bool:
        if (silence := self._silent.get(target)) is None:
            return True
        pause = min((silence.last - silence.first) / 2, LONGEST_PAUSE) if silence.misses >= FREE_MISSES else 0
        return target in self._answered and time.monotonic() >= silence.last + pause

    def trust(self, route: Route) -> None:
        """Note that the switch there is known to answer, so that its silence is no refusal."""
        self._answered.add(route)

    def link_went_down(self, route: Route) -> None:
        """Let the node at the end of this route be asked again when its link is back."""
        self._silent.pop(route, None)

    def _sent(self, get: Get) -> dict[str, object]:
        return {"attribute": get.attribute, "path": (self.port, *get.route), "port": get.port, "lid": get.lid}
