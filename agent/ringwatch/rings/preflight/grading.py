"""Grades this node's lanes for one preflight task: finds partners, and checks each failed hop at once."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.faults import Fault, Kind, LaneState, LeafState, Scope
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.protocol import Grade, LaneResult
from ringwatch.model.rings import AdmissionOverride, Lane, Obstacle, Result, Ring, SkipReason
from ringwatch.rings.blame.case import MAX_PARTNERS, Suspicion, case_of, recent_partners
from ringwatch.rings.blame.check import Conclusion, NoFault
from ringwatch.rings.blame.judge import bandwidth, fastest_seconds, with_slow_hops
from ringwatch.rings.blame.state import fault_of, finding_of
from ringwatch.rings.blame.witnesses import PeerAnswers
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.lane import GONE, LaneRecord, Lanes, OwnRing, why_skipped
from ringwatch.rings.peers import PartnerFinder
from ringwatch.rings.retest import Retester
from ringwatch.rings.scheduler import NOBODY_FREE

PARTNERS = 2  # the hop between the two shows how long a healthy one takes
TRIES = 3  # not counting those that only found a member busy
CHECKS = 3  # the most for one failed hop

STILL_OPEN = "It passed just now, but the fault stays until its retests or a soak have passed"
TOO_FEW_PARTNERS = Obstacle(
    SkipReason.NO_PARTNER, "it has been slow, and it takes two partners to see if it still is"
)

RingsByRail = dict[str, OwnRing | Obstacle]  # by rail: this node's ring, or why it had none


@dataclasses.dataclass
class PartnerSearch:
    """Gets this node's lanes into rings with whichever members are free. A `LaneGrader` calls it."""

    lanes: Lanes
    override: AdmissionOverride
    coordinator: Coordinator
    finder: PartnerFinder
    _dropouts: set[str] = dataclasses.field(default_factory=set)

    async def run_rings(self, rails: Sequence[str]) -> RingsByRail:
        """Run a ring on each rail, with a few retries."""
        earlier = {rail: record.requested for rail, record in self.lanes.records().items()}
        met: RingsByRail = {}
        for batch in self.coordinator.batches(rails):
            met |= await self._keep_trying(batch, earlier)
        return met

    async def enlarge(self, rings: Mapping[str, OwnRing]) -> dict[str, OwnRing]:
        """Repeat each passed ring of two as a ring of three, which would show a slow port."""
        best = dict(rings)
        for _ in range(TRIES):  # a partner that is busy makes it a ring of two again
            lanes = self.lanes.shown(self.override)
            wanted = [lanes[rail] for rail, own in best.items() if own.may_hide_slowness and rail in lanes]
            chosen = await self._choose(wanted)
            if not (rails := [rail for names, each in chosen.items() if len(names) > 1 for rail in each]):
                break
            best |= {
                rail: each
                for rail, each in (await self.run_rings(rails)).items()
                if isinstance(each, OwnRing)
            }
        return best

    async def _keep_trying(self, rails: Sequence[str], earlier: Mapping[str, OwnRing | None]) -> RingsByRail:
        loop = asyncio.get_running_loop()
        give_up = loop.time() + self.coordinator.busy_timeout
        met: RingsByRail = {}
        failed_tries = 0
        while True:
            met |= self._settled(rails, earlier)
            wanted = [rail for rail in rails if rail not in met]
            tried, was_busy = await self._try(wanted)
            met |= {rail: each for rail, each in tried.items() if isinstance(each, OwnRing)}
            failed_tries += not was_busy or loop.time() > give_up
            if len(met) == len(rails) or failed_tries == TRIES:
                return tried | met
            await self.coordinator.back_off()

    def _settled(self, rails: Sequence[str], earlier: Mapping[str, OwnRing | None]) -> RingsByRail:
        """Return the lanes that need no ring: they are blocked, or another request has just probed them."""
        records, lanes = self.lanes.records(), self.lanes.shown(self.override)
        settled: RingsByRail = {}
        for rail in rails:
            if rail not in records:
                settled[rail] = GONE
            elif (latest := records[rail].requested) and latest is not earlier.get(rail):
                settled[rail] = latest
            elif obstacle := lanes[rail].obstacle:
                settled[rail] = obstacle
        return settled

    async def _try(self, rails: Sequence[str]) -> tuple[RingsByRail, bool]:
        """Try one ring on each rail. Return the results, and whether a member was busy."""
        cluster, lanes = self.coordinator.cluster, self.lanes.shown(self.override)
        me, members = cluster.me, cluster.members
        met: RingsByRail = dict.fromkeys(rails, NOBODY_FREE)
        was_busy = False
        for names, shared in (await self._choose([lanes[rail] for rail in rails])).items():
            partners = [members[name] for name in names if name in members]
            for rail, ring in (await self.coordinator.run([me, *partners], shared, needs=me.name)).items():
                own = OwnRing(ring, me.name)
                met[rail] = why_skipped(ring, me.name) if own.result is Result.SKIPPED else own
                was_busy |= any(each.reason is SkipReason.BUSY for each in ring.left_out.values())
                self._dropouts |= {
                    name for name, why in ring.left_out.items() if why.reason is not SkipReason.BUSY
                }
        return met, was_busy

    async def _choose(self, lanes: Sequence[Lane]) -> dict[tuple[str, ...], list[str]]:
        """Choose partners, and return the rails by them.

        Rails get the same partners where possible, so that they share a worker.
        """
        query, random_order = self.finder.query(), defaultdict[str, float](self.coordinator.rng.random)
        rails = defaultdict(list)
        for lane in lanes:
            free = await query.free_members(lane, wanted=PARTNERS)
            sound = [name for name, theirs in free.items() if not theirs.faulted]
            reliable = [name for name in sound if name not in self._dropouts]
            # Partners on other leaves test the uplinks too.
            order = {
                name: (self.finder.shares_leaf(name, lane.rail), random_order[name])
                for name in reliable or sound or free
            }
            if names := sorted(order, key=order.__getitem__)[:PARTNERS]:
                rails[tuple(names)].append(lane.rail)
        return rails


class Localization(NamedTuple):
    """What the checks of a failed hop found. If both fields are empty, they could not decide."""

    faults: tuple[Fault, ...] = ()
    passing_trial: OwnRing | None = None  # a trial that shows that this lane works


async def localize_failure(
    retester: Retester, lanes: Lanes, record: LaneRecord, override: AdmissionOverride, failed: OwnRing | None
) -> Localization:
    """Check a lane whose ring `failed`, or whose port is down if `failed` is None."""
    suspicion, failed_with = _suspicion(failed), list[str]()
    for _ in range(CHECKS):
        lane = lanes.shown(override).get(record.lane.rail, record.lane)
        saved = replace(record.fault_state.saved, lane=lane)
        peers = await retester.ask_around(lane, [*recent_partners(saved, suspicion), *failed_with])
        case = case_of(saved, suspicion, peers, lanes.spec)
        # Retest the witnesses that it failed with as partners, since one of them may be the cause.
        partners = dict.fromkeys(name for name in [*failed_with, *case.partners] if name in peers.free)
        case = dataclasses.replace(case, partners=list(partners)[:MAX_PARTNERS])
        conclusion, rings = await retester.check(case, record)
        if case.port_down and lanes.shown(override).get(lane.rail) != lane:
            continue  # a NIC's port also goes down while the NIC moves into a pod
        if conclusion.verdict is Scope.NODE:
            record.fault_state.record_node_fault(conclusion, peers, lanes.wall())
            if record.fault_state.leaf in (LeafState.FAILED, LeafState.DOUBTED):
                # Its leaf has only just come back.
                conclusion = dataclasses.replace(conclusion, verdict=Scope.DOMAIN)
        if faults := _faults(conclusion, saved, peers):
            return Localization(faults)
        trials = [OwnRing(_timed_against(failed, ring, lanes.spec), peers.me) for ring in rings]
        failed_with = [name for trial in trials for name in _failed_with(trial)]
        passes = [trial for trial in trials if trial.result is Result.OK]
        # A pass within its leaf does not show that the lane reaches other leaves.
        if not all(map(peers.is_leaf_mate, failed_with)):
            passes = [each for each in passes if not all(map(peers.is_leaf_mate, _partners_in(each)))]
        is_explained = (
            conclusion.verdict is NoFault.MIXED and set(failed_with) <= peers.faulted and not case.timed
        )
        if passes and (conclusion.verdict is NoFault.CLEAN or is_explained):
            return Localization(
                passing_trial=max(passes, key=lambda own: bandwidth(own.hops, lanes.spec) or 0)
            )
    return Localization()


def _suspicion(failed: OwnRing | None) -> Suspicion:
    suspicion = Suspicion()
    if failed:
        for name in _failed_with(failed):
            suspicion = suspicion.with_failure(name, again=False, slow=failed.result is Result.SLOW)
    return suspicion


def _timed_against(failed: OwnRing | None, trial: Ring, spec: BackendSpec) -> Ring:
    """Time a trial against the slow ring's fastest hop, since a slow witness would hide slowness."""
    if failed is None or failed.result is not Result.SLOW:
        return trial
    return replace(trial, hops=with_slow_hops(trial.hops, fastest_seconds(failed.ring.hops), spec))


def _partners_in(own: OwnRing) -> list[str]:
    return [hop.receiver for hop in own.hops if hop.sender == own.me]


def _failed_with(own: OwnRing) -> list[str]:
    return [hop.partner_of(own.me) for hop in own.hops if hop.result.failed]


def _faults(conclusion: Conclusion, saved: LaneState, peers: PeerAnswers) -> tuple[Fault, ...]:
    return tuple(
        fault_of(each.verdict, each, saved, peers)
        for each in (conclusion, *conclusion.paths.values())
        if isinstance(each.verdict, Scope)
    )


class Graded(NamedTuple):
    result: LaneResult
    findings: tuple[Finding, ...] = ()


class LaneGrader:
    """Grades one backend's lanes. `TaskRunner` makes one for each Settle or Soak task."""

    def __init__(
        self, lanes: Lanes, override: AdmissionOverride, coordinator: Coordinator, finder: PartnerFinder
    ) -> None:
        self.lanes = lanes
        self._override = override
        self._partners = PartnerSearch(lanes, override, coordinator, finder)
        self._retester = Retester(lanes, coordinator, finder)

    def is_blocked(self) -> bool:
        """Whether any lane has an obstacle of its own."""
        shown = self.lanes.shown(self._override)
        return any(shown[rail].obstacle for rail in self.lanes.in_use())

    async def grade_lanes(self, rings: Mapping[str, Ring], me: str) -> list[Graded]:
        """Grade each lane by how it works now. A lane that is not in `rings` first gets a ring."""
        records = self.lanes.in_use()
        given = {rail: OwnRing(ring, me) for rail, ring in rings.items() if rail in records}
        met = {rail: own for rail, own in given.items() if own.result is not Result.SKIPPED}
        met = await self._partners.enlarge(met)
        outcomes = met | await self._partners.run_rings([rail for rail in records if rail not in met])
        async with asyncio.TaskGroup() as tasks:
            graded = [tasks.create_task(self._grade(each, outcomes[rail])) for rail, each in records.items()]
        return [task.result() for task in graded]

    def with_open_faults(self, graded: Graded) -> Graded:
        """Add the lane's open faults to its result. One good ring clears none: a flaky port often passes."""
        result, causes = graded.result, {finding.cause for finding in graded.findings}
        if (record := self.lanes.records().get(result.rail)) is None:
            return graded
        faults = [
            each for each in record.fault_state.faults if finding_of(each, record.lane).cause not in causes
        ]
        if result.grade is Grade.PASSED:
            faults = [replace(each, evidence=f"{each.evidence}. {STILL_OPEN}") for each in faults]
        grade = min([result.grade, *map(_grade_of, faults)], key=list(Grade).index)
        findings = tuple(_finding(fault, record.lane) for fault in faults)
        return Graded(replace(result, grade=grade), graded.findings + findings)

    async def _grade(self, record: LaneRecord, outcome: OwnRing | Obstacle) -> Graded:
        lane = record.lane
        blank = LaneResult(backend=lane.backend, rail=lane.rail, device=lane.device, grade=Grade.NOT_PROBED)
        if isinstance(outcome, Obstacle):
            if outcome.reason is not SkipReason.PORT_DOWN:
                return Graded(replace(blank, obstacle=outcome))
            failed, failed_hop = None, outcome.detail
        elif outcome.result is Result.OK:
            if outcome.may_hide_slowness and _is_slow(record):
                return Graded(replace(blank, obstacle=TOO_FEW_PARTNERS))
            return Graded(self._passed(blank, outcome))
        else:
            failed, failed_hop = outcome, outcome.describe()
        blank = replace(blank, failed_hop=failed_hop)
        faults, passing_trial = await localize_failure(
            self._retester, self.lanes, record, self._override, failed
        )
        if passing_trial:
            return Graded(self._passed(blank, passing_trial))
        grade = Grade.FAULTY if any(fault.is_own for fault in faults) else Grade.FAILED
        return Graded(replace(blank, grade=grade), tuple(_finding(fault, lane) for fault in faults))

    def _passed(self, blank: LaneResult, own: OwnRing) -> LaneResult:
        speed = bandwidth(own.hops, self.lanes.spec)
        return replace(blank, grade=Grade.PASSED, bandwidth_bytes_per_second=speed)


def _is_slow(record: LaneRecord) -> bool:
    return any(fault.kind is Kind.SLOW for fault in record.fault_state.faults)


def _grade_of(fault: Fault) -> Grade:
    return Grade.FAULTY if fault.is_own else Grade.FAILED


def _finding(fault: Fault, lane: Lane) -> Finding:
    """Return the fault's finding, as `info` unless this node is to blame.

    A warning gives exit status 1, on which prologs drain the node.
    """
    finding = finding_of(fault, lane)
    return finding if fault.is_own else replace(finding, severity=Severity.INFO)
