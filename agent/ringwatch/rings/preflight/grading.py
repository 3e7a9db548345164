"""Grades this node's lanes of one backend, for one errand."""

import asyncio
import dataclasses
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.faults import Fault, Kind, LaneState, Scope
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.protocol import Grade, LaneResult
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Result, Ring, SkipReason
from ringwatch.rings.blame.check import MAX_PARTNERS, Conclusion, NoFault, Suspicion, case_of, recent_partners
from ringwatch.rings.blame.judge import bandwidth, is_slow
from ringwatch.rings.blame.state import fault_of, finding_of
from ringwatch.rings.blame.witnesses import Peers
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.interfaces import Cluster
from ringwatch.rings.lane import LaneRecord, Lanes, OwnRing, why_skipped
from ringwatch.rings.peers import PartnerFinder
from ringwatch.rings.retest import PATIENCE, Retester
from ringwatch.rings.scheduler import NOBODY_FREE

PARTNERS = 2  # the hop between them shows what a healthy one takes
TRIES = 3  # besides those that only found a member busy
GONE = Obstacle(SkipReason.NO_DEVICE, "the rail has gone")

Meetings = dict[str, OwnRing | Obstacle]  # by rail

CHECKS = 3  # that may end without a verdict

STILL_STANDS = "It passed just now, but the fault stands until its retests or a soak have passed"
NO_YARDSTICK = Obstacle(
    SkipReason.NO_PARTNER, "it has been slow, and it takes two partners to tell if it still is"
)


# MERGED: Gets this node into a ring with whichever members are free.


class PartnerSearch:
    def __init__(
        self,
        lanes: Lanes,
        override: AdmissionOverride,
        cluster: Cluster,
        coordinator: Coordinator,
        finder: PartnerFinder,
        rng: random.Random,
    ) -> None:
        self._lanes = lanes
        self._override = override
        self._cluster = cluster
        self._coordinator = coordinator
        self._finder = finder
        self._rng = rng
        self._dropouts: set[str] = set()

    async def meet(self, rails: Sequence[str]) -> Meetings:
        earlier = {rail: record.requested for rail, record in self._lanes.records().items()}
        met: Meetings = {}
        for batch in self._coordinator.batches(rails):
            met |= await self._keep_trying(batch, earlier)
        return met

    async def enlarge(self, rings: Mapping[str, OwnRing]) -> dict[str, OwnRing]:
        """Follow each ring that may hide a slow port with one of three, where two partners are free."""
        best = dict(rings)
        for _ in range(TRIES):  # a partner that is busy makes it a ring of two again
            lanes = self._lanes.shown(self._override)
            wanted = [lanes[rail] for rail, own in best.items() if own.may_hide_slowness and rail in lanes]
            chosen = await self._choose(wanted)
            if not (rails := [rail for names, each in chosen.items() if len(names) > 1 for rail in each]):
                break
            best |= {
                rail: each for rail, each in (await self.meet(rails)).items() if isinstance(each, OwnRing)
            }
        return best

    async def _keep_trying(self, rails: Sequence[str], earlier: Mapping[str, OwnRing | None]) -> Meetings:
        loop, timing = asyncio.get_running_loop(), self._lanes.timing
        give_up = loop.time() + PATIENCE * (timing.offer + timing.run)
        met: Meetings = {}
        setbacks = 0
        while True:
            met |= self._settled(rails, earlier)
            wanted = [rail for rail in rails if rail not in met]
            tried, was_busy = await self._try(wanted)
            met |= {rail: each for rail, each in tried.items() if isinstance(each, OwnRing)}
            setbacks += not was_busy or loop.time() > give_up
            if len(met) == len(rails) or setbacks == TRIES:
                return tried | met
            await asyncio.sleep(self._rng.uniform(0.05, 0.5) * timing.control)

    def _settled(self, rails: Sequence[str], earlier: Mapping[str, OwnRing | None]) -> Meetings:
        """The lanes that cannot ring, and those that somebody else's probe has rung with meanwhile."""
        records, lanes = self._lanes.records(), self._lanes.shown(self._override)
        settled: Meetings = {}
        for rail in rails:
            if rail not in records:
                settled[rail] = GONE
            elif (latest := records[rail].requested) and latest is not earlier.get(rail):
                settled[rail] = latest
            elif obstacle := lanes[rail].obstacle:
                settled[rail] = obstacle
        return settled

    async def _try(self, rails: Sequence[str]) -> tuple[Meetings, bool]:
        """Also return whether a member was busy."""
        me, members, lanes = self._cluster.me, self._cluster.members, self._lanes.shown(self._override)
        met: Meetings = dict.fromkeys(rails, NOBODY_FREE)
        was_busy = False
        for names, shared in (await self._choose([lanes[rail] for rail in rails])).items():
            partners = [members[name] for name in names if name in members]
            for rail, ring in (await self._coordinator.run([me, *partners], shared, needs=me.name)).items():
                own = OwnRing(ring, me.name)
                met[rail] = why_skipped(ring, me.name) if own.result is Result.SKIPPED else own
                was_busy |= any(each.reason is SkipReason.BUSY for each in ring.left_out.values())
                self._dropouts |= {
                    name for name, why in ring.left_out.items() if why.reason is not SkipReason.BUSY
                }
        return met, was_busy

    async def _choose(self, lanes: Sequence[Lane]) -> dict[tuple[str, ...], list[str]]:
        """The rails by their partners: as far as can be the same for all, who then share a worker."""
        survey, lots = self._finder.survey(), defaultdict[str, float](self._rng.random)
        rails = defaultdict(list)
        for lane in lanes:
            free = await survey.free_members(lane, wanted=PARTNERS)
            sound = [name for name, theirs in free.items() if not theirs.faulted]
            reliable = [name for name in sound if name not in self._dropouts]
            # Partners on other leaves test the uplinks too.
            order = {
                name: (self._finder.shares_leaf(name, lane.rail), lots[name])
                for name in reliable or sound or free
            }
            if names := sorted(order, key=order.__getitem__)[:PARTNERS]:
                rails[tuple(names)].append(lane.rail)
        return rails


# MERGED: Puts a hop that failed in a ring on request to the blame rules, at once.


class Localization(NamedTuple):
    """With neither, the rules cannot tell."""

    faults: tuple[Fault, ...] = ()
    passing_trial: OwnRing | None = None  # a trial that shows that this lane works


async def localize_failure(
    retester: Retester, lanes: Lanes, record: LaneRecord, override: AdmissionOverride, failed: OwnRing | None
) -> Localization:
    """Without a ring that `failed`, the lane's port is down."""
    suspicion, spoilers = _suspicion(failed), list[str]()
    for _ in range(CHECKS):
        lane = lanes.shown(override).get(record.lane.rail, record.lane)
        memory = replace(record.standing.memory, lane=lane)
        peers = await retester.ask_around(lane, [*recent_partners(memory, suspicion), *spoilers])
        case = case_of(memory, suspicion, peers, lanes.backend)
        # As partners, witnesses that it failed with are tried with others, and may prove to be the cause.
        partners = dict.fromkeys(name for name in [*spoilers, *case.partners] if name in peers.free)
        case = dataclasses.replace(case, partners=list(partners)[:MAX_PARTNERS])
        conclusion, rings = await retester.check(case, record)
        if case.port_down and lanes.shown(override).get(lane.rail) != lane:
            continue  # a card goes down on its way into a pod, too
        if conclusion.verdict is Scope.NODE:
            record.standing.convict(conclusion, peers, lanes.wall())
        if faults := _faults(conclusion, memory, peers):
            return Localization(faults)
        trials = [OwnRing(_timed_against(failed, ring, lanes.backend), peers.me) for ring in rings]
        spoilers = [name for trial in trials for name in _failed_with(trial)]
        passes = [trial for trial in trials if trial.result is Result.OK]
        if not all(
            map(peers.is_leaf_mate, spoilers)
        ):  # a pass within its leaf does not show that it reaches any other
            passes = [each for each in passes if not all(map(peers.is_leaf_mate, _partners_in(each)))]
        is_explained = (
            conclusion.verdict is NoFault.MIXED and set(spoilers) <= peers.faulted and not case.timed
        )
        if passes and (conclusion.verdict is NoFault.CLEAN or is_explained):
            return Localization(
                passing_trial=max(passes, key=lambda own: bandwidth(own.hops, lanes.backend) or 0)
            )
    return Localization()


def _suspicion(failed: OwnRing | None) -> Suspicion:
    suspicion = Suspicion()
    if failed:
        for name in _failed_with(failed):
            suspicion = suspicion.with_failure(name, again=False, slow=failed.result is Result.SLOW)
    return suspicion


def _timed_against(failed: OwnRing | None, trial: Ring, backend: BackendSpec) -> Ring:
    """With a witness that is slow too, a check finds nothing amiss. The slow ring knows better."""
    if failed is None or failed.result is not Result.SLOW:
        return trial
    fastest = min((hop.seconds for hop in failed.ring.hops if hop.seconds), default=None)
    hops = (replace(hop, result=Result.SLOW) if is_slow(hop, fastest, backend) else hop for hop in trial.hops)
    return replace(trial, hops=tuple(hops))


def _partners_in(own: OwnRing) -> list[str]:
    return [hop.receiver for hop in own.hops if hop.sender == own.me]


def _failed_with(own: OwnRing) -> list[str]:
    return [hop.receiver if hop.sender == own.me else hop.sender for hop in own.hops if hop.result.failed]


def _faults(conclusion: Conclusion, memory: LaneState, peers: Peers) -> tuple[Fault, ...]:
    return tuple(
        fault_of(each.verdict, each, memory, peers)
        for each in (conclusion, *conclusion.paths.values())
        if isinstance(each.verdict, Scope)
    )


class Graded(NamedTuple):
    result: LaneResult
    findings: tuple[Finding, ...] = ()


class LaneGrader:
    def __init__(
        self, lanes: Lanes, override: AdmissionOverride, partners: PartnerSearch, retester: Retester
    ) -> None:
        self.lanes = lanes
        self._override = override
        self._partners = partners
        self._retester = retester

    def is_blocked(self) -> bool:
        """Whether any lane cannot ring now, with whomever."""
        shown = self.lanes.shown(self._override)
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
            if meeting.reason is not SkipReason.PORT_DOWN:
                return Graded(replace(blank, obstacle=meeting))
            failed, failed_hop = None, meeting.detail
        elif meeting.result is Result.OK:
            if meeting.may_hide_slowness and _is_slow(record):
                return Graded(replace(blank, obstacle=NO_YARDSTICK))
            return Graded(self._passed(blank, meeting))
        else:
            failed, failed_hop = meeting, meeting.describe()
        blank = replace(blank, failed_hop=failed_hop)
        faults, passing_trial = await localize_failure(
            self._retester, self.lanes, record, self._override, failed
        )
        if passing_trial:
            return Graded(self._passed(blank, passing_trial))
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
