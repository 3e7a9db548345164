"""A member's side of a ring: answers the coordinator's calls, and records the outcome in its lanes.

A member never waits for a free worker. If it has none, it declines the invitation.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ringwatch.model import protocol
from ringwatch.model.protocol import Answer, Finish, Hello, Invite, PeerError, Prepare, RingRequest, Run
from ringwatch.model.rings import (
    AdmissionOverride,
    Lane,
    Obstacle,
    Offers,
    Profile,
    Reports,
    Result,
    Ring,
    SkipReason,
)
from ringwatch.model.text import rail_name
from ringwatch.rings.interfaces import Probe
from ringwatch.rings.lane import GONE, LaneRecord, Lanes

CLOSE_TIMEOUT = 1.2  # the agent exits on time even if a worker cannot
SHARE_OF_ONE_PEER = 2 / 3  # of the workers, so that a peer that keeps inviting cannot take them all
COORDINATOR_SILENT = Obstacle(SkipReason.PARTNER_LEFT, "the coordinator fell silent")


class Budget:
    """Limits the probes that each lane sends in one interval, whoever asks for them."""

    def __init__(self, probes_per_round: int, interval: float) -> None:
        self._interval = interval
        self._most = probes_per_round
        self._times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=probes_per_round))

    def allows(self, rail: str, reserved: int) -> bool:
        """Whether the rail has room for one more probe, besides `reserved` that have not run yet."""
        since = asyncio.get_running_loop().time() - self._interval
        return sum(time > since for time in self._times[rail]) + reserved < self._most

    def spend(self, rail: str) -> None:
        self._times[rail].append(asyncio.get_running_loop().time())


@dataclass
class _Reservation:
    """This node's part in one ring, from the invitation to the end of its worker."""

    invite: Invite
    lanes: Lanes
    rails: list[str]  # those that it accepted
    probe: Probe | None = None
    offers: Offers | None = None
    running: bool = False
    reports: Reports = field(default_factory=Reports)
    lease: asyncio.TimerHandle | None = None
    closing: asyncio.Task[None] | None = None


@dataclass
class Participant:
    """Answers the ring requests of every coordinator, this agent's own included. `RingService` calls it."""

    lanes: Mapping[str, Lanes]
    profile: Callable[[AdmissionOverride | None], Profile]
    meet: Callable[[Profile], None]
    max_bytes: int
    changed: Callable[[], None]

    def __post_init__(self) -> None:
        self._budgets = {
            name: Budget(max(self.max_bytes // each.spec.bytes_per_probe, 1), each.timing.interval)
            for name, each in self.lanes.items()
        }
        self._reservations: dict[str, _Reservation] = {}
        self._closed = False

    async def answer(self, request: RingRequest) -> Profile | Answer | Offers | Reports | None:
        """Answer one request. Raise PeerError if it is out of order or invalid."""
        match request:
            case Hello():
                return self.profile(request.override)
            case Invite():
                self.meet(request.profile)
                return self._invite(request)
            case Prepare():
                return await self._prepare(request)
            case Run():
                return await self._run(request)
            case Finish():
                if reservation := self._reservations.get(request.ring):
                    await asyncio.shield(self._leave(reservation, request.outcomes))
                return None

    async def close(self) -> None:
        self._closed = True
        if self._reservations:
            await asyncio.wait(
                [self._leave(each, {}) for each in self._reservations.values()], timeout=CLOSE_TIMEOUT
            )

    def _invite(self, invite: Invite) -> Answer:
        if refusal := self._refusal(invite):
            return Answer(self.profile(None), declined=dict.fromkeys(invite.rails, refusal))
        lanes = self.lanes[invite.backend]
        records, shown = lanes.records(), lanes.prober.lanes(invite.override)
        accepted, declined = [], {}
        for rail in dict.fromkeys(invite.rails):
            if obstacle := self._obstacle(invite, records.get(rail), shown.get(rail)):
                declined[rail] = obstacle
            else:
                accepted.append(rail)
                records[rail].reached |= invite.is_scheduled
        if accepted:
            reservation = self._reservations[invite.ring] = _Reservation(invite, lanes, accepted)
            self._renew(reservation, lanes.timing.control)
        return Answer(self.profile(None), accepted, declined)

    def _refusal(self, invite: Invite) -> Obstacle | None:
        if (lanes := self.lanes.get(invite.backend)) is None:
            return Obstacle(SkipReason.NO_DEVICE, f"it does not run {invite.backend} rings")
        if invite.protocol != protocol.VERSION:
            return Obstacle(
                SkipReason.PROTOCOL, f"it speaks protocol {protocol.VERSION}, not {invite.protocol}"
            )
        if invite.profile.group is None or invite.profile.group != self.profile(None).group:
            return Obstacle(SkipReason.NO_PARTNER, "it is not known to be of the same group")
        if lanes.spec.one_lane_per_worker and len(invite.rails) > 1:
            return Obstacle(SkipReason.PROTOCOL, f"{invite.backend} takes one rail at a time")
        if invite.ring in self._reservations:
            return Obstacle(SkipReason.BUSY, "it is in this ring already, under another name")
        inviters = [each.invite.profile.node for each in self._reservations.values() if each.lanes is lanes]
        if self._closed or len(inviters) >= lanes.spec.max_workers:
            return Obstacle(SkipReason.BUSY, "it has no free worker")
        share = math.ceil(lanes.spec.max_workers * SHARE_OF_ONE_PEER)
        if inviters.count(invite.profile.node) >= share and invite.profile.node != self.profile(None).node:
            return Obstacle(SkipReason.BUSY, "it keeps its other workers for other nodes")
        if lanes.spec.on_gpus and any(each.lanes.spec.on_gpus for each in self._reservations.values()):
            return Obstacle(SkipReason.BUSY, "it is in a ring of another backend")
        return None

    def _obstacle(self, invite: Invite, record: LaneRecord | None, lane: Lane | None) -> Obstacle | None:
        if record is None:
            return Obstacle(SkipReason.NO_DEVICE, "it has no such rail")
        if obstacle := (lane or record.lane).obstacle:
            return obstacle
        if record.fault_state.quarantined and invite.is_scheduled:
            return Obstacle(SkipReason.FAULTED, "it has a fault on this rail")
        rail, lanes = record.lane.rail, self.lanes[invite.backend]
        reserved = sum(
            reservation.lanes is lanes and rail in reservation.rails and not reservation.running
            for reservation in self._reservations.values()
        )
        if not self._budgets[invite.backend].allows(rail, reserved):
            return Obstacle(SkipReason.OVER_BUDGET, "it has sent all that it may in this round")
        return None

    async def _prepare(self, request: Prepare) -> Offers:
        reservation = self._reservation(request.ring)
        if reservation.probe or not request.rails or not set(request.rails) <= set(reservation.rails):
            raise PeerError("it did not accept these rails, or has made its offers already")
        self._renew(reservation, reservation.lanes.timing.offer)
        # A port may have dropped, or a job have started, since the invitation.
        lanes = reservation.lanes.prober.lanes(reservation.invite.override)
        obstacles = {rail: lanes[rail].obstacle if rail in lanes else GONE for rail in request.rails}
        blocked = {rail: obstacle for rail, obstacle in obstacles.items() if obstacle}
        offers = Offers()
        if free := [rail for rail in obstacles if rail not in blocked]:
            reservation.probe = reservation.lanes.prober.open(free, reservation.invite.override)
            offers = await reservation.probe.offer()
        reservation.offers = Offers(offers.offers, offers.obstacles | blocked)
        return reservation.offers

    async def _run(self, request: Run) -> Reports:
        reservation = self._reservation(request.ring)
        if not reservation.probe or not reservation.offers or reservation.running or not request.plans:
            raise PeerError("it has made no offers, or has run already")
        for rail, plan in request.plans.items():
            sized = protocol.SMALLEST_RING <= len(plan.offers) <= protocol.LARGEST_RING
            if not sized or rail not in reservation.offers.offers or not 0 <= plan.rank < len(plan.offers):
                raise PeerError(f"the plan for {rail_name(rail)} is not a ring that it offered to join")
        reservation.running = True
        for rail in request.plans:
            self._budgets[reservation.lanes.spec.name].spend(rail)
        self._renew(reservation, reservation.lanes.timing.run)
        brief = reservation.invite.is_scheduled  # such a ring stops after its first fast try
        plans = {rail: replace(plan, brief=brief) for rail, plan in request.plans.items()}
        reservation.reports = await reservation.probe.run(plans)
        return reservation.reports

    def _reservation(self, ring: str) -> _Reservation:
        reservation = self._reservations.get(ring)
        if reservation is None or reservation.closing:
            raise PeerError("it is not in this ring, or no longer")
        return reservation

    def _renew(self, reservation: _Reservation, step_seconds: float) -> None:
        """Renew the lease for one step. If the coordinator dies, the lease runs out and stops the worker."""
        if reservation.lease:
            reservation.lease.cancel()
        seconds = step_seconds + 2 * reservation.lanes.timing.control
        reservation.lease = asyncio.get_running_loop().call_later(seconds, self._leave, reservation, {})

    def _leave(self, reservation: _Reservation, outcomes: Mapping[str, Ring]) -> asyncio.Task[None]:
        reservation.closing = reservation.closing or asyncio.create_task(
            self._close_reservation(reservation, outcomes)
        )
        return reservation.closing

    async def _close_reservation(self, reservation: _Reservation, outcomes: Mapping[str, Ring]) -> None:
        if reservation.lease:
            reservation.lease.cancel()
        # Any outcome but a scheduled pass can start another ring at once, so free the worker before
        # reporting.
        results = {ring.result_of(reservation.invite.guest) for ring in outcomes.values()}
        is_scheduled_pass = results == {Result.OK} and not reservation.invite.override
        try:
            if is_scheduled_pass:
                self._report(reservation, outcomes)
        finally:
            await self._release(reservation)
        if not is_scheduled_pass:
            self._report(reservation, outcomes)

    async def _release(self, reservation: _Reservation) -> None:
        try:
            if reservation.probe:
                await reservation.lanes.prober.close(reservation.probe)
        finally:
            del self._reservations[reservation.invite.ring]

    def _report(self, reservation: _Reservation, outcomes: Mapping[str, Ring]) -> None:
        # Only the suspect that asked for a trial records it.
        if not self._closed and not reservation.invite.trial:
            self._record(reservation, outcomes)
            self.changed()

    def _record(self, reservation: _Reservation, outcomes: Mapping[str, Ring]) -> None:
        me = reservation.invite.guest
        for rail, record in reservation.lanes.records().items():
            if rail not in reservation.rails:
                continue
            ring = outcomes.get(rail) or Ring(left_out={me: COORDINATOR_SILENT})
            if reservation.invite.override:
                record.add_requested(ring, me, reservation.reports.reports.get(rail))
                continue
            if reservation.probe:
                record.add_scheduled(ring, me, reservation.reports.reports.get(rail))
            # The scheduler makes up for a skipped ring, unless this node caused the skip.
            record.reached = ring.result_of(me) is not Result.SKIPPED or (
                rail in outcomes and me in ring.left_out
            )
