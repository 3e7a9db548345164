"""A soak: run rings for a long time, and clear the latched link findings only if nothing went wrong."""

import asyncio
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ringwatch.blocking import wait_for_event
from ringwatch.model.faults import Fault
from ringwatch.model.findings import Finding
from ringwatch.model.protocol import Grade, LaneResult, NodeResult
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.rings.blame.state import finding_of
from ringwatch.rings.interfaces import Health
from ringwatch.rings.lane import LaneRecord
from ringwatch.rings.preflight.grading import LaneGrader

RINGS_PER_INTERVAL = 8  # with its partners soaking too, that stays within the default `max_probe_bytes`
SPEEDS_KEPT = 500


class _LaneSoak:
    """One lane's results so far. Its size is bounded, since a soak may last a day."""

    def __init__(self, record: LaneRecord) -> None:
        self.record = record
        self._failure_before = record.failure
        self._failed: LaneResult | None = None
        self._latest: dict[bool, LaneResult] = {}  # by whether it passed
        self._counts = Counter[bool]()
        self._speeds: deque[float] = deque(maxlen=SPEEDS_KEPT)

    @property
    def has_failed(self) -> bool:
        """Whether any hop has failed, also in a scheduled ring, a check or another node's soak."""
        return self._failed is not None or self.record.failure is not self._failure_before

    def add(self, result: LaneResult) -> None:
        has_passed = result.grade is Grade.PASSED
        self._latest[has_passed] = result
        self._counts[has_passed] += 1
        if result.failed_hop:
            self._failed = result
        if result.bandwidth_bytes_per_second:
            self._speeds.append(result.bandwidth_bytes_per_second)

    def summary(self) -> LaneResult:
        """Grade the lane. It passes if no hop failed, and if it could be probed most of the time."""
        if self._failed and self._failed.grade is Grade.FAULTY:
            return self._failed
        result = self._latest[self._counts[True] > self._counts[False]]
        if self.has_failed:
            elsewhere = self.record.failure.describe() if self.record.failure else ""
            hop = self._failed.failed_hop if self._failed else elsewhere
            return replace(
                result, grade=Grade.FAILED, failed_hop=hop, bandwidth_bytes_per_second=None, obstacle=None
            )
        if result.grade is Grade.PASSED and self._speeds:
            return replace(result, bandwidth_bytes_per_second=statistics.median(self._speeds))
        return result


class Soaker:
    """Runs one Soak task on this node, for `TaskRunner`."""

    def __init__(self, node: str, graders: Sequence[LaneGrader], health: Health) -> None:
        self._node = node
        self._graders = graders
        self._health = health
        self._watch = health.watch_links()
        self._lanes: dict[tuple[str, str], _LaneSoak] = {}  # by backend and rail
        self._findings: list[Finding] = []
        self._cannot_pass = asyncio.Event()

    async def run(self, seconds: float) -> NodeResult:
        """Soak for `seconds`, but stop as soon as the soak can no longer pass."""
        changes = await self._watch.look()
        if changes.doubts or any(grader.is_blocked() for grader in self._graders):
            self._cannot_pass.set()
        end = asyncio.get_running_loop().time() + seconds
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._keep_watching())
            await asyncio.wait([tasks.create_task(self._keep_probing(each, end)) for each in self._graders])
            watching.cancel()
        changes = await self._watch.look()
        result = NodeResult(
            node=self._node,
            lanes=tuple(lane.summary() for lane in self._lanes.values()),
            findings=self._health.prepared([*self._findings, *changes.errors]),
            obstacles=tuple(Obstacle(SkipReason.NO_READINGS, doubt) for doubt in changes.doubts),
        )
        if not result.has_passed or result.findings:
            return result
        # The error's rule may be turned off, or what stopped the soak may be over by now.
        if changes.errors or self._cannot_pass.is_set():
            why = changes.errors[0].evidence if changes.errors else "the soak was cut short; run it again"
            return replace(result, obstacles=(Obstacle(SkipReason.OTHER, why),))
        return await self._cleared(result)

    async def _keep_probing(self, grader: LaneGrader, end: float) -> None:
        loop, pause = asyncio.get_running_loop(), grader.lanes.timing.interval / RINGS_PER_INTERVAL
        while True:
            fresh = {rail: _LaneSoak(record) for rail, record in grader.lanes.in_use().items()}
            for result, findings in await grader.grade_lanes({}, ""):
                lane = self._lanes.setdefault((result.backend, result.rail), fresh[result.rail])
                lane.add(result)
                self._findings += findings
                if lane.has_failed:
                    self._cannot_pass.set()
            is_last = loop.time() >= end
            await wait_for_event(self._cannot_pass, min(pause, end - loop.time()))
            if is_last or self._cannot_pass.is_set():
                return

    async def _keep_watching(self) -> None:
        while not (await self._watch.look()).errors:
            pass
        self._cannot_pass.set()

    async def _cleared(self, result: NodeResult) -> NodeResult:
        soaked = [lane.record for lane in self._lanes.values()]
        before = [finding for record in soaked for finding in record.findings()]
        # A port that is only a little slow passes every ring. Keep its fault if its last train was slow.
        still_slow = []
        for record in soaked:
            kept = [each for each in record.fault_state.faults if record.speed.is_still_slow(each)]
            record.fault_state.forget(partial(_is_not_among, kept))
            still_slow += [finding_of(each, record.lane) for each in kept]
        after = [finding for record in soaked for finding in record.findings()]
        lifted = self._health.prepared(finding for finding in before if finding not in after)
        cleared, remaining = await self._health.clear_links()
        return replace(
            result, findings=(*self._health.prepared(still_slow), *remaining), cleared=(*lifted, *cleared)
        )


def _is_not_among(kept: Sequence[Fault], fault: Fault) -> bool:
    return fault not in kept
