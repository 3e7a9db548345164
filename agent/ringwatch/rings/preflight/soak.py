"""Return to service: ring for a long time, and lift what is latched only if nothing at all went wrong."""

import asyncio
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ringwatch.model.findings import Finding
from ringwatch.model.preflight import Grade, LaneResult, NodeResult
from ringwatch.model.rings import Obstacle, Skip
from ringwatch.rings.preflight.examiner import Examiner
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.surroundings import Health

RINGS_PER_INTERVAL = 8  # with its partners soaking too, that stays within the default `max_probe_bytes`


class _Bookmark:
    """The lane also rings on schedule and as others' partner, and those hops count too."""

    def __init__(self, record: LaneRecord) -> None:
        self.record = record
        self._rings = record.standing.memory.rings
        self._failure = record.requested_failure

    def failure_since(self) -> str | None:
        if (failure := self.record.requested_failure) and failure is not self._failure:
            return failure.describe()
        peers = [peer for ring, peer in self.record.standing.memory.losses if ring > self._rings]
        return f"a scheduled hop with {peers[0]} failed" if peers else None


class Soaker:
    def __init__(self, node: str, examiners: Sequence[Examiner], health: Health) -> None:
        self._node = node
        self._examiners = examiners
        self._health = health
        self._watch = health.watch_links()
        self._results: dict[tuple[str, str], list[LaneResult]] = defaultdict(list)  # by backend and rail
        self._findings: list[Finding] = []
        self._spoilt = asyncio.Event()

    async def run(self, seconds: float) -> NodeResult:
        """It ends as soon as it cannot pass any more."""
        changes = await self._watch.look()
        if changes.doubts or any(examiner.is_blocked() for examiner in self._examiners):
            self._spoilt.set()
        bookmarks = list(map(_Bookmark, self._records()))
        end = asyncio.get_running_loop().time() + seconds
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._keep_watching())
            await asyncio.wait([tasks.create_task(self._keep_ringing(each, end)) for each in self._examiners])
            watching.cancel()
        changes = await self._watch.look()
        self._add_other_failures(bookmarks)
        result = NodeResult(
            node=self._node,
            lanes=tuple(map(_summary, self._results.values())),
            findings=self._health.prepared([*self._findings, *changes.errors]),
            obstacles=tuple(Obstacle(Skip.NO_READINGS, doubt) for doubt in changes.doubts),
        )
        if not result.has_passed or result.findings:
            return result
        if changes.errors or self._spoilt.is_set():  # by a rule that is turned off, or by what has gone since
            why = changes.errors[0].evidence if changes.errors else "the soak was cut short; run it again"
            return replace(result, obstacles=(Obstacle(Skip.OTHER, why),))
        return await self._cleared(result)

    async def _keep_ringing(self, examiner: Examiner, end: float) -> None:
        loop, pause = asyncio.get_running_loop(), examiner.lanes.timing.interval / RINGS_PER_INTERVAL
        while True:
            for result, findings in await examiner.examine({}, ""):
                self._results[result.backend, result.rail].append(result)
                self._findings += findings
                if result.failed_hop:
                    self._spoilt.set()
            is_last = loop.time() >= end
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._spoilt.wait(), min(pause, end - loop.time()))
            if is_last or self._spoilt.is_set():
                return

    async def _keep_watching(self) -> None:
        while not (await self._watch.look()).errors:
            pass
        self._spoilt.set()

    def _add_other_failures(self, bookmarks: Iterable[_Bookmark]) -> None:
        for each in bookmarks:
            results = self._results.get((each.record.lane.backend, each.record.lane.rail))
            if results and (failed_hop := each.failure_since()):
                results.append(replace(results[-1], grade=Grade.FAILED, failed_hop=failed_hop))

    async def _cleared(self, result: NodeResult) -> NodeResult:
        soaked = [each for each in self._records() if (each.lane.backend, each.lane.rail) in self._results]
        before = [finding for record in soaked for finding in record.findings()]
        for record in soaked:
            record.standing.forget(lambda _fault: True)
        after = [finding for record in soaked for finding in record.findings()]
        lifted = self._health.prepared(finding for finding in before if finding not in after)
        cleared, standing = await self._health.clear_links()
        return replace(result, findings=tuple(standing), cleared=(*lifted, *cleared))

    def _records(self) -> list[LaneRecord]:
        return [record for examiner in self._examiners for record in examiner.lanes.records().values()]


def _summary(results: Sequence[LaneResult]) -> LaneResult:
    """A lane passes with no failed hop, and only if it could ring for most of the time."""
    if failures := [each for each in results if each.failed_hop]:
        own = next((each for each in failures if each.grade is Grade.FAULTY), None)
        return own or replace(failures[0], grade=Grade.FAILED, bandwidth_bytes_per_second=None)
    passes = [each for each in results if each.grade is Grade.PASSED]
    if len(passes) * 2 <= len(results):
        return next(each for each in reversed(results) if each.grade is not Grade.PASSED)
    speeds = [each.bandwidth_bytes_per_second for each in passes if each.bandwidth_bytes_per_second]
    return replace(passes[-1], bandwidth_bytes_per_second=statistics.median(speeds) if speeds else None)
