"""A node's side of `ringwatch accept`: runs the tasks that the leading agent sends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ringwatch.acceptance import dcgm, gpu_load, inventory
from ringwatch.acceptance.turn import TurnKeeper
from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.settings import Settings
from ringwatch.health.monitor import HealthMonitor
from ringwatch.health.soak import LinkWatch
from ringwatch.model.acceptance import (
    AcceptanceTask,
    AskTurn,
    Conclude,
    Diagnose,
    Inspect,
    LoadEnd,
    LoadGpus,
    OfferLoad,
    Outcome,
    Part,
    PartName,
    Ports,
    RailPort,
    RunLoad,
    Survey,
    graded,
    not_tested,
    worst,
)
from ringwatch.model.backends import RDMA, TCP
from ringwatch.model.catalogue import drift
from ringwatch.model.findings import Cause, Finding, Severity
from ringwatch.model.gpu import GpuReading
from ringwatch.model.health import Fitness
from ringwatch.model.history import Event, EventKind
from ringwatch.model.protocol import TaskStatus
from ringwatch.model.rings import Obstacle, Offers, SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.probes.manager import ProbeManager
from ringwatch.probes.probe import CALLED_OFF
from ringwatch.probes.stress.dcgm import Diagnostic
from ringwatch.probes.stress.gpus import GpuLoad
from ringwatch.probes.stress.rail import RailLoad
from ringwatch.rings.service import RingService

log = logging.getLogger(__name__)

MATES_NAMED = 4
RUNS_KEPT = 4
READING_TIMEOUT = 30
POLL_INTERVAL = 0.05
SAMPLES, MAX_SAMPLES = 4, 120
# inventory and cabling report these
OF_DRIFT = {each.name for each in vars(drift).values() if isinstance(each, Cause)}
# These parts' findings still lack their devices' details, which `_conclude` adds.
UNPREPARED = (PartName.INVENTORY, PartName.BANDWIDTH, PartName.GPU_LOAD, PartName.DCGM)


@dataclass(kw_only=True)
class NodeTester:
    """Runs this node's acceptance tasks. The rings' `TaskRunner` calls it, and keeps the tasks' leases."""

    settings: Settings
    rings: RingService
    probes: ProbeManager
    collectors: CollectorManager
    health: HealthMonitor
    assess: Callable[[], Awaitable[Fitness]]
    record: Callable[[Event], object]
    _link_watches: dict[str, LinkWatch] = field(default_factory=dict)  # by run
    _rail_loads: dict[str, RailLoad] = field(default_factory=dict)
    _turn: TurnKeeper = field(default_factory=TurnKeeper)

    async def run(self, task: AcceptanceTask) -> TaskStatus:
        match task:
            case Survey():
                return TaskStatus(ports=self._survey())
            case Inspect():
                return TaskStatus(parts=await self._inspect(task))
            case AskTurn():
                return TaskStatus(has_turn=self._turn.answer(task))
            case OfferLoad():
                return TaskStatus(offers=await self._offer(task))
            case RunLoad():
                load = self._rail_loads.pop(task.load, None)
                return TaskStatus(load=await load.run(task.plan) if load else LoadEnd(obstacle=CALLED_OFF))
            case LoadGpus():
                return TaskStatus(parts=(await self._load_gpus(task.seconds),))
            case Diagnose():
                return TaskStatus(parts=(await self._diagnose(task.level),))
            case Conclude():
                return TaskStatus(parts=await self._conclude(task))

    def _survey(self) -> Ports:
        rails = {
            rail.name: RailPort(rail.device, rail.port, tuple(self.rings.leaf_mates(rail.name)[:MATES_NAMED]))
            for rail in self.health.facts.rails
        }
        return Ports(rails=rails, has_gpus=self.probes.loads.has_gpus, obstacle=self.probes.loads.obstacle())

    async def _inspect(self, task: Inspect) -> tuple[Part, ...]:
        log.info("an acceptance test begins")
        watch = LinkWatch(self.health, self.settings, during="the acceptance test")
        self._link_watches = dict([*self._link_watches.items(), (task.run, watch)][-RUNS_KEPT:])
        peers, *_ = await asyncio.gather(self.rings.ask(task.peers), watch.look(), self._read_now())
        await self.assess()  # which runs the rules on the new readings
        facts = replace(self.health.facts, peers={each.node: each.config for each in peers if each})
        return (
            inventory.compare(facts, has_gpus=self.probes.loads.has_gpus),
            inventory.check_cabling(facts, self.health.symptoms()),
        )

    async def _offer(self, task: OfferLoad) -> Offers:
        prober = next((each for each in self.probes.probers if each.spec.name == task.backend), None)
        if not prober or task.backend not in (RDMA.name, TCP.name):
            obstacle = Obstacle(SkipReason.NO_DEVICE, f"it cannot load a rail with {task.backend}")
            return Offers(obstacles={task.rail: obstacle})
        if isinstance(load := prober.load(task.rail, task.seconds, self.probes.loads), Obstacle):
            return Offers(obstacles={task.rail: load})
        self._rail_loads = {name: each for name, each in self._rail_loads.items() if not each.task.done()}
        self._rail_loads[task.load] = load
        return await load.offer()

    async def _load_gpus(self, seconds: float) -> Part:
        before = await self._read_now("gpu", "kmsg")
        if not (reading := before.gpu) or not reading.gpus:
            return not_tested(PartName.GPU_LOAD, self.probes.loads.obstacle() or "its GPUs cannot be read")
        load = GpuLoad(self.settings, self.probes.loads, seconds)
        samples: list[GpuReading] = []
        # A full NVML reading delays the detection of a new job, so a long load adds no extra readings.
        pause = max(min(seconds / SAMPLES, self.settings.collect_interval), seconds / MAX_SAMPLES)
        sampling = asyncio.create_task(self._keep_sampling(load.is_loading, pause, samples))
        try:
            result = await self.probes.loads.run(lambda: load.examine(reading.gpus))
        finally:
            sampling.cancel()
        return gpu_load.judge(result, before, samples, await self._read_now("gpu", "kmsg"), seconds)

    async def _keep_sampling(
        self, is_loading: asyncio.Event, pause: float, samples: list[GpuReading]
    ) -> None:
        while await is_loading.wait():
            await asyncio.sleep(pause)
            if (reading := (await self._read_now("gpu")).gpu) and is_loading.is_set():
                samples.append(reading)

    async def _diagnose(self, level: int) -> Part:
        gpus, loads = self.collectors.known_gpus().gpus, self.probes.loads
        ran = await loads.run(lambda: Diagnostic(loads, level).run(gpus))
        return not_tested(PartName.DCGM, ran) if isinstance(ran, Obstacle) else dcgm.judge(ran, level, gpus)

    async def _conclude(self, task: Conclude) -> tuple[Part, ...]:
        parts = [
            each.with_findings(self.health.prepared(each.findings)) if each.name in UNPREPARED else each
            for each in task.parts
        ]
        parts.append(await self._check_health(self._link_watches.pop(task.run, None)))
        outcome, text = worst(parts), _in_words(parts)
        log.info("%s", text)
        passed = None if outcome is Outcome.NOT_TESTED else outcome is Outcome.PASSED
        self.record(Event(kind=EventKind.ACCEPTANCE, text=text, passed=passed))
        return tuple(parts)

    async def _check_health(self, watch: LinkWatch | None) -> Part:
        """Report the links' errors since the test began, and what the agent's rules find after it."""
        errors: Sequence[Finding] = ()
        gaps = ["its agent did not see the test begin, so it has not counted the links' errors"]
        if watch:
            changes, _ = await asyncio.gather(watch.look(), self._read_now())
            errors, gaps = self.health.prepared(changes.errors), list(changes.doubts)
        fitness = await self.assess()
        shared, raised = {(each.cause, each.place) for each in fitness.shared}, self.health.findings(())
        findings = [each for each in raised if _fails_health(each) and (each.cause, each.place) not in shared]
        seen = {(each.cause, each.place) for each in raised}
        findings += [each for each in fitness.own if (each.cause, each.place) not in seen]
        findings += [replace(each, severity=Severity.INFO) for each in fitness.shared]
        gaps += [
            f"other nodes have {each.cause} too, so it may not be this node's" for each in fitness.shared
        ]
        gaps += [
            f"{each.cause} has only just appeared, and may pass; run the test again"
            for each in self.health.symptoms()
            if _fails_health(each) and (each.cause, each.place) not in seen
        ]
        summary = "ran the agent's rules after the load"
        return graded(PartName.HEALTH, summary, [*errors, *findings], [*gaps, *fitness.doubts])

    async def _read_now(self, *names: str) -> Readings:
        """Have these collectors, or all, read again. One that fails or is late gives no reading."""
        start = time.time()
        self.collectors.read_soon(names)

        def late() -> list[str]:
            working = (each for each in self.collectors.statuses() if each.success)
            return [
                each.name
                for each in working
                if (each.name in names or not names) and (each.last_success or 0) < start
            ]

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(READING_TIMEOUT):
                while late():  # noqa: ASYNC110 - the collectors have no common event
                    await asyncio.sleep(POLL_INTERVAL)
        return replace(self.collectors.readings(), **dict.fromkeys(late()))


def _fails_health(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO and finding.cause not in OF_DRIFT


def _in_words(parts: Sequence[Part]) -> str:
    causes = {each.cause for part in parts for each in part.findings if each.severity is not Severity.INFO}
    untested = ", ".join(part.name for part in parts if part.outcome is Outcome.NOT_TESTED)
    if causes:
        return f"the acceptance test failed: {', '.join(sorted(causes))}"
    if untested:
        return f"the acceptance test found nothing, but did not test: {untested}"
    return "the acceptance test passed"
