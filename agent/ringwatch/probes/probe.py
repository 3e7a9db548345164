"""One probe: starts a backend's worker, collects its offers and reports, and stops it."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec import Struct

from ringwatch.isolation import Worker, WorkerError, WorkerStarvedError, receive
from ringwatch.model.backends import STARVED_SHARE, Timing
from ringwatch.model.rings import (
    AdmissionOverride,
    End,
    Obstacle,
    Offer,
    Offers,
    Plan,
    Report,
    Reports,
    SkipReason,
)
from ringwatch.probes.backends.base import Backend, Launch
from ringwatch.probes.backends.nccl import explained
from ringwatch.topology.rails import Rail

Message = TypeVar("Message")

CALLED_OFF = Obstacle(SkipReason.PARTNER_LEFT, "the ring was called off")
CLOSING_TIME = 2  # for a clean exit; aborting a communicator takes longer than a forced stop allows
DYING_TIME = 5
LOADED_PROBES = 6  # a port that carries this many probes' bytes during one is busy with a job


class _Offered(Struct):
    offers: dict[str, Offer]
    errors: dict[str, str]
    skips: dict[str, Obstacle] = {}  # for those errors that are not the worker's


class LaneReport(Struct):
    sent: End
    received: End
    local_error: str
    elapsed: float
    lost: float  # seconds for which the worker was kept off the CPU
    port_bytes: int | None
    log: str
    skip: Obstacle | None = None
    own_bytes: int = 0  # of the payloads that it sent and received
    link_rate: float | None = None
    may_slow_trains: bool = False


class _Reported(Struct):
    reports: dict[str, LaneReport]


class _EndedError(Exception):
    """The worker has ended, so no lane gets an offer or a report."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class WorkerProbe:
    """One worker process, for one or more rails.

    The participant calls `offer`, then `run`, and then has the prober close it.
    """

    def __init__(
        self, backend: Backend, rails: Sequence[Rail], timing: Timing, override: AdmissionOverride | None
    ) -> None:
        self._backend = backend
        self._rails = {rail.name: rail for rail in rails}
        self._timing = timing
        self._override = override
        self._starting = asyncio.Lock()
        self._guard: asyncio.Task[None] | None = None
        self._ended: Obstacle | None = None
        self._reported = False
        self.worker: Worker | None = None

    async def offer(self) -> Offers:
        try:
            worker = await self._start()
            offered = await self._receive(worker, _Offered, self._timing.offer)
        except _EndedError as ended:
            return Offers(obstacles=dict.fromkeys(self._rails, ended.obstacle))
        errors = {
            rail: Obstacle(SkipReason.WORKER_FAILED, explained(error))
            for rail, error in offered.errors.items()
        }
        return Offers(offered.offers, errors | offered.skips)

    async def run(self, plans: Mapping[str, Plan]) -> Reports:
        assert self.worker, "offers come first"
        self.worker.send({"plans": plans})
        try:
            reported = await self._receive(self.worker, _Reported, self._timing.run)
        except _EndedError as ended:
            return Reports(obstacles=dict.fromkeys(plans, ended.obstacle))
        self._reported = True
        reviewed = {rail: self._review(self._rails[rail], raw) for rail, raw in reported.reports.items()}
        obstacles = {rail: each for rail, each in reviewed.items() if isinstance(each, Obstacle)}
        loaded = {
            rail: reported.reports[rail] for rail, why in obstacles.items() if why.reason is SkipReason.LOADED
        }
        return Reports(
            {rail: each for rail, each in reviewed.items() if isinstance(each, Report)},
            obstacles,
            {rail: raw.sent for rail, raw in loaded.items() if not self._was_starved(raw)},
        )

    async def finish(self) -> None:
        """Let the worker exit cleanly, and wait while the driver frees its resources."""
        if self.worker and self._reported and not self._ended:
            self.worker.send({})
            await self.worker.wait(CLOSING_TIME)
        await self.end(CALLED_OFF)
        if self.worker and self.worker.alive:
            await self.worker.wait(DYING_TIME)

    async def end(self, reason: Obstacle) -> None:
        """Stop the worker, or keep it from starting. A running `offer` or `run` returns `reason`."""
        self._ended = self._ended or reason
        async with self._starting:
            pass
        if self.worker:
            await self.worker.stop()
        if self._guard and self._guard is not asyncio.current_task():
            self._guard.cancel()

    async def _start(self) -> Worker:
        refusal = await self._backend.admit(self._override)
        rails = list(self._rails.values())
        async with self._starting:
            if obstacle := self._ended or refusal:
                raise _EndedError(obstacle)
            launch = self._launch()
            try:
                self.worker = await Worker.start(launch.argv, launch.pinned)
            except WorkerError as error:
                raise _EndedError(Obstacle(SkipReason.WORKER_FAILED, str(error))) from error
            self._guard = asyncio.create_task(self._give_way(launch, self.worker))
        lanes = {
            rail.name: {
                "settings": launch.lanes[rail.name],
                "traffic_counters": self._backend.traffic_counters(rail),
            }
            for rail in rails
        }
        spec = self._backend.spec
        limits = {"timeout": self._timing.timeout, "timing_noise": spec.timing_noise}
        self.worker.send({**limits, "payload_bytes": spec.payload_bytes, "lanes": lanes})
        return self.worker

    def _launch(self) -> Launch:
        return self._backend.launch(list(self._rails.values()))

    async def _give_way(self, launch: Launch, worker: Worker) -> None:
        if obstacle := await self._backend.guard(launch, worker, self._override):
            await self.end(obstacle)

    async def _receive(self, worker: Worker, kind: type[Message], timeout: float) -> Message:
        try:
            message = await receive(worker, kind, timeout, STARVED_SHARE)
        except WorkerError as error:
            starved = isinstance(error, WorkerStarvedError)
            await self.end(Obstacle(SkipReason.STARVED if starved else SkipReason.WORKER_FAILED, str(error)))
        # A worker that is being stopped may still report, and would report a failure.
        if self._ended:
            raise _EndedError(self._ended)
        return message

    def _review(self, rail: Rail, raw: LaneReport) -> Report | Obstacle:
        if raw.skip:
            return raw.skip
        if raw.local_error:
            return Obstacle(SkipReason.WORKER_FAILED, explained(raw.local_error, raw.log))
        own_bytes = 2 * self._backend.spec.bytes_per_probe  # in and out
        ran_out_of_time = any(end.phase == "hop" and end.ran_out_of_time for end in (raw.sent, raw.received))
        if ran_out_of_time and (raw.port_bytes or 0) > LOADED_PROBES * own_bytes:
            return Obstacle(
                SkipReason.LOADED, f"a hop timed out while {rail.nic.device} carried a job's traffic"
            )
        report = Report(
            sent=raw.sent,
            received=raw.received,
            elapsed=raw.elapsed,
            starved=self._was_starved(raw),
            # To slow a probe several times, other traffic must be several times the probe's.
            quiet=raw.port_bytes is not None and raw.port_bytes <= 2 * own_bytes,
            undisturbed=self._was_undisturbed(rail, raw),
            link_rate=raw.link_rate or (rail.port.rate_bytes_per_second if rail.port else None) or None,
        )
        return self._backend.review(rail, report, raw.log)

    def _was_undisturbed(self, rail: Rail, raw: LaneReport) -> bool:
        if raw.sent.train is None or raw.may_slow_trains:
            return False
        load = self._backend.loads[rail.nic.slot]
        return load.was_light(raw.sent.train.rate, raw.port_bytes, raw.own_bytes, raw.elapsed)

    def _was_starved(self, raw: LaneReport) -> bool:
        return raw.lost > self._timing.timeout * STARVED_SHARE
