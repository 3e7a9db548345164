"""Distinguishes a slow port from a slow uplink, by one trial each round with a neighbour on the leaf."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ringwatch.model.rings import LaneProfile, Profile, Ring
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.lane import LaneRecord, Lanes
from ringwatch.rings.peers import MAX_ASKED, PartnerFinder
from ringwatch.rings.speed.rule import SLOW_SHARE, Pace, is_host_bound

log = logging.getLogger(__name__)

TRIAL_WINDOW = (0.25, 0.45)  # of a round: after its rings, and before the sweep
SAMPLED = 4  # neighbours to ask, and as many other members, since a leaf may have only one other node

# Where the leaf is unknown, any member that is no faster than this node may be behind the same uplinks.
MAX_DOUBTFUL = 8
SLOW_TRIALS = 2  # slow trials that are needed with each of those, out of three
REST_ROUNDS = 240  # a large cluster waits this long after a search of all members has raised no fault


@dataclass
class SpeedChecker:
    """Checks one backend's lanes that look slow, or have been found slow. `RingService` runs it."""

    lanes: Lanes
    coordinator: Coordinator
    finder: PartnerFinder
    changed: Callable[[], None]
    _resting: dict[str, int] = field(default_factory=dict)  # rounds left, by rail

    async def run(self) -> None:
        interval = self.lanes.timing.interval
        while True:
            moment = self.coordinator.rng.uniform(*TRIAL_WINDOW) * interval
            await asyncio.sleep(interval - self.lanes.wall() % interval + moment)
            try:
                await self.check_lanes()
            except Exception:
                log.exception("internal error in a check of %s ports' speed", self.lanes.spec.name)

    async def check_lanes(self) -> None:
        """Run this round's trials."""
        self._resting = {rail: left - 1 for rail, left in self._resting.items() if left > 1}
        records = self.lanes.records()
        is_host = is_host_bound([record.speed for record in records.values()])
        for rail, record in records.items():
            is_free = not (record.lane.obstacle or record.fault_state.faulted or rail in self._resting)
            if is_free and record.speed.wants_trial and not is_host:
                before = dict(record.fault_state.saved.slow)
                await self._check(record)
                if record.fault_state.saved.slow != before:
                    self.changed()

    async def _check(self, record: LaneRecord) -> None:
        rail, me, rng = record.lane.rail, self._me, self.coordinator.rng
        await self.finder.query().find_neighbours(rail)
        topology = self.finder.peer_table.topology(rail)
        knows_leaf = bool(topology.domain(me))
        near = topology.mates(me) if knows_leaf else topology.neighbours(me)
        near = rng.sample(near, min(len(near), SAMPLED))
        members = list(self.coordinator.cluster.members)
        others = [name for name in rng.sample(members, min(len(members), SAMPLED)) if name != me]
        answers = await self._ask([*near, *others], record)
        names = _fast_first({name: lane for name, (_, lane) in answers.items()}, near, record.speed.link_rate)
        product = self.coordinator.profile().config.product
        # Another model of server may reach more by design.
        neighbour = next((n for n in names if n in near and answers[n][0].config.product == product), None)
        third = next((name for name in names if name != neighbour), None)
        if neighbour is None or third is None:
            return
        ring = await self._trial(me, neighbour, rail)
        record.speed.note_trial(ring, me, control=await self._trial(neighbour, third, rail))
        if record.speed.confirmed and (knows_leaf or await self._is_slow_alone(record)):
            record.speed.raise_fault(self.lanes.wall())

    async def _is_slow_alone(self, record: LaneRecord) -> bool:
        """Whether the port is also slow with every member that could share its unknown leaf.

        Behind slow uplinks, the leaf's nodes are all slow with the rest and fast with each other.
        """
        speed, rail = record.speed, record.lane.rail
        others = [name for name in self.coordinator.cluster.members if name != self._me]
        doubtful: list[str] = []
        while others and len(doubtful) <= MAX_DOUBTFUL:
            answers = await self._ask(others[:MAX_ASKED], record)
            doubtful += [name for name, (_, lane) in answers.items() if not speed.is_unhindered(lane)]
            del others[:MAX_ASKED]
        is_alone = len(doubtful) <= MAX_DOUBTFUL
        for name in doubtful:
            is_alone = is_alone and await self._is_slow_with(name, record)
        if not is_alone:
            speed.drop_suspicion()
            if len(self.coordinator.cluster.members) > MAX_ASKED:
                self._resting[rail] = REST_ROUNDS
        return is_alone and bool(speed.confirmed)

    async def _is_slow_with(self, name: str, record: LaneRecord) -> bool:
        slow = 0
        for _ in range(SLOW_TRIALS + 1):
            ring = await self._trial(self._me, name, record.lane.rail)
            slow += record.speed.grade_trial(ring, self._me) is Pace.SLOW
            if slow == SLOW_TRIALS:
                return True
        return False

    async def _ask(self, names: Sequence[str], record: LaneRecord) -> dict[str, tuple[Profile, LaneProfile]]:
        """Return the profile and the lane of each of these members that could be in a ring with this lane."""
        lane, names = record.lane, list(dict.fromkeys(names))
        asks = (self.finder.peer_table.ask(name, self.finder.timeout) for name in names)
        free = {}
        for name, profile in zip(names, await asyncio.gather(*asks), strict=True):
            if not profile or not (theirs := profile.lane(lane.backend, lane.rail)):
                continue
            if theirs.fabric == lane.fabric and not (theirs.obstacle or theirs.faulted):
                free[name] = profile, theirs
        return free

    async def _trial(self, one: str, other: str, rail: str) -> Ring:
        return (await self.coordinator.run_trial([one, other], {rail: None}))[rail]

    @property
    def _me(self) -> str:
        return self.coordinator.cluster.me.name


def _fast_first(lanes: Mapping[str, LaneProfile], near: Sequence[str], link_rate: float | None) -> list[str]:
    """Put last the members that cannot show how fast this port should be: slower cards and slow ports."""
    rates = {name: min(lane.rates.values(), default=0) for name, lane in lanes.items()}
    enough = SLOW_SHARE * max((rates.get(name, 0) for name in near), default=0)
    return sorted(
        lanes, key=lambda name: ((lanes[name].link_rate or 0) < (link_rate or 0), rates[name] < enough)
    )
