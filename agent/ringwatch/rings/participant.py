"""A member's side of the protocol. It never waits for a free worker: it has one now, or it declines."""

import asyncio
import math
from collections.abc import Callable, Mapping

from ringwatch.model.rings import Lane, Obstacle, Offers, Profile, Reports, Result, Ring, Skip, Waiver
from ringwatch.rings import protocol
from ringwatch.rings.budget import Budget
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.protocol import Answer, Finish, Hello, Invite, Prepare, RingRequest, Run
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.surroundings import PeerError, Probe

CLOSE_TIMEOUT = 1.2  # the agent exits on time even if a worker cannot
SHARE_OF_ONE_PEER = 2 / 3  # of the workers, so that one that invites without end cannot stop all rings
COORDINATOR_SILENT = Obstacle(Skip.PARTNER_LEFT, "the coordinator fell silent")


class _Seat:
    """This node's part in one ring, from the invitation to the end of its worker."""

    def __init__(self, invite: Invite, lanes: Lanes, rails: list[str]) -> None:
        self.ring = invite.ring
        self.my_name = invite.guest
        self.inviter = invite.profile.node
        self.trial = invite.trial
        self.waiver = invite.waiver
        self.lanes = lanes
        self.rails = rails
        self.probe: Probe | None = None
        self.offers: Offers | None = None
        self.running = False
        self.reports = Reports()
        self.lease: asyncio.TimerHandle | None = None
        self.closing: asyncio.Task[None] | None = None


class Participant:
    def __init__(
        self,
        lanes: Mapping[str, Lanes],
        profile: Callable[[Waiver | None], Profile],
        meet: Callable[[Profile], None],
        max_bytes: int,
        changed: Callable[[], None],
    ) -> None:
        self._lanes = lanes
        self._profile = profile
        self._meet = meet
        self._changed = changed
        self._budgets = {
            name: Budget(max(max_bytes // each.backend.bytes_per_probe, 1), each.timing.interval)
            for name, each in lanes.items()
        }
        self._seats: dict[str, _Seat] = {}
        self._closed = False

    async def answer(self, request: RingRequest) -> Profile | Answer | Offers | Reports | None:
        """Raises PeerError for a request that is out of turn or makes no sense."""
        match request:
            case Hello():
                return self._profile(request.waiver)
            case Invite():
                self._meet(request.profile)
                return self._invite(request)
            case Prepare():
                return await self._prepare(request)
            case Run():
                return await self._run(request)
            case Finish():
                if seat := self._seats.get(request.ring):
                    await asyncio.shield(self._leave(seat, request.outcomes))
                return None

    async def close(self) -> None:
        self._closed = True
        if self._seats:
            await asyncio.wait(
                [self._leave(seat, {}) for seat in self._seats.values()], timeout=CLOSE_TIMEOUT
            )

    def _invite(self, invite: Invite) -> Answer:
        lanes = self._lanes.get(invite.backend)
        if lanes is None:
            return self._decline(invite, Obstacle(Skip.NO_DEVICE, f"it does not run {invite.backend} rings"))
        if refusal := self._refusal(invite, lanes):
            return self._decline(invite, refusal)
        records, shown = lanes.records(), lanes.prober.lanes(invite.waiver)
        accepted, declined = [], {}
        for rail in dict.fromkeys(invite.rails):
            if obstacle := self._obstacle(invite, records.get(rail), shown.get(rail)):
                declined[rail] = obstacle
            else:
                accepted.append(rail)
                records[rail].reached |= invite.is_scheduled
        if accepted:
            seat = self._seats[invite.ring] = _Seat(invite, lanes, accepted)
            self._renew(seat, lanes.timing.control)
        return Answer(self._profile(None), accepted, declined)

    def _decline(self, invite: Invite, reason: Obstacle) -> Answer:
        return Answer(self._profile(None), declined=dict.fromkeys(invite.rails, reason))

    def _refusal(self, invite: Invite, lanes: Lanes) -> Obstacle | None:
        if invite.protocol != protocol.VERSION:
            return Obstacle(Skip.PROTOCOL, f"it speaks protocol {protocol.VERSION}, not {invite.protocol}")
        if invite.profile.group is None or invite.profile.group != self._profile(None).group:
            return Obstacle(Skip.NO_PARTNER, "it is not known to be of the same group")
        if lanes.backend.one_lane_per_worker and len(invite.rails) > 1:
            return Obstacle(Skip.PROTOCOL, f"{invite.backend} takes one rail at a time")
        if invite.ring in self._seats:
            return Obstacle(Skip.BUSY, "it is in this ring already, under another name")
        inviters = [seat.inviter for seat in self._seats.values() if seat.lanes is lanes]
        if self._closed or len(inviters) >= lanes.backend.max_workers:
            return Obstacle(Skip.BUSY, "it has no free worker")
        share = math.ceil(lanes.backend.max_workers * SHARE_OF_ONE_PEER)
        if inviters.count(invite.profile.node) >= share and invite.profile.node != self._profile(None).node:
            return Obstacle(Skip.BUSY, "it keeps its other workers for other nodes")
        if lanes.backend.on_gpus and any(seat.lanes.backend.on_gpus for seat in self._seats.values()):
            return Obstacle(Skip.BUSY, "it is in a ring of another backend")
        return None

    def _obstacle(self, invite: Invite, record: LaneRecord | None, lane: Lane | None) -> Obstacle | None:
        if record is None:
            return Obstacle(Skip.NO_DEVICE, "it has no such rail")
        if obstacle := (lane or record.lane).obstacle:
            return obstacle
        if record.standing.sidelined and invite.is_scheduled:
            return Obstacle(Skip.FAULTED, "it has a fault on this rail")
        rail, lanes = record.lane.rail, self._lanes[invite.backend]
        reserved = sum(
            seat.lanes is lanes and rail in seat.rails and not seat.running for seat in self._seats.values()
        )
        if not self._budgets[invite.backend].allows(rail, reserved):
            return Obstacle(Skip.OVER_BUDGET, "it has sent all that it may in this round")
        return None

    async def _prepare(self, request: Prepare) -> Offers:
        seat = self._seat(request.ring)
        if seat.probe or not request.rails or not set(request.rails) <= set(seat.rails):
            raise PeerError("it did not accept these rails, or has made its offers already")
        self._renew(seat, seat.lanes.timing.offer)
        # A port may have dropped, or a job have started, since the invitation.
        lanes = seat.lanes.prober.lanes(seat.waiver)
        gone = Obstacle(Skip.NO_DEVICE, "the rail has gone")
        obstacles = {rail: lanes[rail].obstacle if rail in lanes else gone for rail in request.rails}
        blocked = {rail: obstacle for rail, obstacle in obstacles.items() if obstacle}
        offers = Offers()
        if free := [rail for rail in obstacles if rail not in blocked]:
            seat.probe = seat.lanes.prober.open(free, seat.waiver)
            offers = await seat.probe.offer()
        seat.offers = Offers(offers.offers, offers.obstacles | blocked)
        return seat.offers

    async def _run(self, request: Run) -> Reports:
        seat = self._seat(request.ring)
        if not seat.probe or not seat.offers or seat.running or not request.plans:
            raise PeerError("it has made no offers, or has run already")
        for rail, plan in request.plans.items():
            sized = protocol.SMALLEST_RING <= len(plan.offers) <= protocol.LARGEST_RING
            if not sized or rail not in seat.offers.offers or not 0 <= plan.rank < len(plan.offers):
                raise PeerError(f"the plan for rail {rail} is not a ring that it offered to join")
        seat.running = True
        for rail in request.plans:
            self._budgets[seat.lanes.backend.name].spend(rail)
        self._renew(seat, seat.lanes.timing.run)
        seat.reports = await seat.probe.run(request.plans)
        return seat.reports

    def _seat(self, ring: str) -> _Seat:
        seat = self._seats.get(ring)
        if seat is None or seat.closing:
            raise PeerError("it is not in this ring, or no longer")
        return seat

    def _renew(self, seat: _Seat, step_seconds: float) -> None:
        """Give the coordinator the time of one step, so that its death leaves no worker behind."""
        if seat.lease:
            seat.lease.cancel()
        seconds = step_seconds + 2 * seat.lanes.timing.control
        seat.lease = asyncio.get_running_loop().call_later(seconds, self._leave, seat, {})

    def _leave(self, seat: _Seat, outcomes: Mapping[str, Ring]) -> asyncio.Task[None]:
        seat.closing = seat.closing or asyncio.create_task(self._close_seat(seat, outcomes))
        return seat.closing

    async def _close_seat(self, seat: _Seat, outcomes: Mapping[str, Ring]) -> None:
        if seat.lease:
            seat.lease.cancel()
        # All but a scheduled pass can lead to another ring at once, which would find this worker in its way.
        results = {ring.result_of(seat.my_name) for ring in outcomes.values()}
        is_settled = results == {Result.OK} and not seat.waiver
        try:
            if is_settled:
                self._report(seat, outcomes)
        finally:
            await self._release(seat)
        if not is_settled:
            self._report(seat, outcomes)

    async def _release(self, seat: _Seat) -> None:
        try:
            if seat.probe:
                await seat.lanes.prober.close(seat.probe)
        finally:
            del self._seats[seat.ring]

    def _report(self, seat: _Seat, outcomes: Mapping[str, Ring]) -> None:
        # A trial's outcome is for the suspect that asked for it.
        if not self._closed and not seat.trial:
            self._record(seat, outcomes)
            self._changed()

    def _record(self, seat: _Seat, outcomes: Mapping[str, Ring]) -> None:
        me = seat.my_name
        for rail, record in seat.lanes.records().items():
            if rail not in seat.rails:
                continue
            ring = outcomes.get(rail) or Ring(left_out={me: COORDINATOR_SILENT})
            if seat.waiver:
                record.add_requested(ring, me, seat.reports.reports.get(rail))
                continue
            if seat.probe:
                record.add_scheduled(ring, me, seat.reports.reports.get(rail))
            # A ring that fell through is made up for, unless this node was the cause.
            record.reached = ring.result_of(me) is not Result.SKIPPED or (
                rail in outcomes and me in ring.left_out
            )
