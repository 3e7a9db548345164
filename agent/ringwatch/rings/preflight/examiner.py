"""Grades this node's lanes of one backend, for one errand."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.faults import Fault, Kind
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.preflight import Grade, LaneResult
from ringwatch.model.rings import Lane, Obstacle, Result, Ring, Skip, Waiver
from ringwatch.rings.blame.evidence import finding_of
from ringwatch.rings.investigator import Investigator
from ringwatch.rings.judge import bandwidth
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.preflight.inquiry import inquire
from ringwatch.rings.preflight.partners import PartnerSearch
from ringwatch.rings.record import LaneRecord, OwnRing

STILL_STANDS = "It passed just now, but the fault stands until its retests or a soak have passed"
NO_YARDSTICK = Obstacle(Skip.NO_PARTNER, "it has been slow, and it takes two partners to tell if it still is")


class Graded(NamedTuple):
    result: LaneResult
    findings: tuple[Finding, ...] = ()


class Examiner:
    def __init__(
        self, lanes: Lanes, waiver: Waiver, partners: PartnerSearch, investigator: Investigator
    ) -> None:
        self.lanes = lanes
        self._waiver = waiver
        self._partners = partners
        self._investigator = investigator

    def is_blocked(self) -> bool:
        """Whether any lane cannot ring now, with whomever."""
        shown = self.lanes.shown(self._waiver)
        return any(shown[rail].obstacle for rail in self.lanes.in_use())

    async def examine(self, rings: Mapping[str, Ring], me: str) -> list[Graded]:
        """By what the lanes do now. Those that `rings` have not reached get one."""
        records = self.lanes.in_use()
        given = {rail: OwnRing(ring, me) for rail, ring in rings.items() if rail in records}
        met = {rail: own for rail, own in given.items() if own.result is not Result.SKIPPED}
        met = await self._partners.enlarge(met)
        meetings = met | await self._partners.meet([rail for rail in records if rail not in met])
        async with asyncio.TaskGroup() as tasks:
            graded = [tasks.create_task(self._grade(each, meetings[rail])) for rail, each in records.items()]
        return [task.result() for task in graded]

    def with_standing_faults(self, graded: Graded) -> Graded:
        """One good ring does not lift a fault: a flaky port gives many."""
        result, causes = graded.result, {finding.cause for finding in graded.findings}
        if (record := self.lanes.records().get(result.rail)) is None:
            return graded
        faults = [
            each for each in record.standing.faults if finding_of(each, record.lane).cause not in causes
        ]
        if result.grade is Grade.PASSED:
            faults = [replace(each, evidence=f"{each.evidence}. {STILL_STANDS}") for each in faults]
        grade = min([result.grade, *map(_grade_of_standing, faults)], key=list(Grade).index)
        findings = tuple(_finding(fault, record.lane) for fault in faults)
        return Graded(replace(result, grade=grade), graded.findings + findings)

    async def _grade(self, record: LaneRecord, meeting: OwnRing | Obstacle) -> Graded:
        lane = record.lane
        blank = LaneResult(backend=lane.backend, rail=lane.rail, device=lane.device, grade=Grade.NOT_PROBED)
        if isinstance(meeting, Obstacle):
            if meeting.reason is not Skip.PORT_DOWN:
                return Graded(replace(blank, obstacle=meeting))
            failed, failed_hop = None, meeting.detail
        elif meeting.result is Result.OK:
            if meeting.may_hide_slowness and _is_slow(record):
                return Graded(replace(blank, obstacle=NO_YARDSTICK))
            return Graded(self._passed(blank, meeting))
        else:
            failed, failed_hop = meeting, meeting.describe()
        blank = replace(blank, failed_hop=failed_hop)
        faults, acquittal = await inquire(self._investigator, self.lanes, record, self._waiver, failed)
        if acquittal:
            return Graded(self._passed(blank, acquittal))
        grade = Grade.FAULTY if any(fault.is_own for fault in faults) else Grade.FAILED
        return Graded(replace(blank, grade=grade), tuple(_finding(fault, lane) for fault in faults))

    def _passed(self, blank: LaneResult, own: OwnRing) -> LaneResult:
        speed = bandwidth(own.hops, self.lanes.backend)
        return replace(blank, grade=Grade.PASSED, bandwidth_bytes_per_second=speed)


def _is_slow(record: LaneRecord) -> bool:
    return any(fault.kind is Kind.SLOW for fault in record.standing.faults)


def _grade_of_standing(fault: Fault) -> Grade:
    return Grade.FAULTY if fault.is_own else Grade.FAILED


def _finding(fault: Fault, lane: Lane) -> Finding:
    """A warning gives exit status 1, on which prologs drain. So only the node's own fault may be one."""
    finding = finding_of(fault, lane)
    return finding if fault.is_own else replace(finding, severity=Severity.INFO)
