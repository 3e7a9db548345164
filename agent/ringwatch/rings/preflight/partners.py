"""Gets this node into a ring with whichever members are free."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ringwatch.model.rings import Lane, Obstacle, Result, Skip, Waiver
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.record import OwnRing
from ringwatch.rings.rounds import NOBODY_FREE
from ringwatch.rings.surroundings import Cluster
from ringwatch.rings.survey import Surveyor
from ringwatch.rings.tally import why_skipped
from ringwatch.rings.trial_runner import PATIENCE

PARTNERS = 2  # the hop between them shows what a healthy one takes
TRIES = 3  # besides those that only found a member busy
GONE = Obstacle(Skip.NO_DEVICE, "the rail has gone")

Meetings = dict[str, OwnRing | Obstacle]  # by rail


class PartnerSearch:
    def __init__(
        self,
        lanes: Lanes,
        waiver: Waiver,
        cluster: Cluster,
        coordinator: Coordinator,
        surveyor: Surveyor,
        rng: random.Random,
    ) -> None:
        self._lanes = lanes
        self._waiver = waiver
        self._cluster = cluster
        self._coordinator = coordinator
        self._surveyor = surveyor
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
            lanes = self._lanes.shown(self._waiver)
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
        records, lanes = self._lanes.records(), self._lanes.shown(self._waiver)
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
        me, members, lanes = self._cluster.me, self._cluster.members, self._lanes.shown(self._waiver)
        met: Meetings = dict.fromkeys(rails, NOBODY_FREE)
        was_busy = False
        for names, shared in (await self._choose([lanes[rail] for rail in rails])).items():
            partners = [members[name] for name in names if name in members]
            for rail, ring in (await self._coordinator.run([me, *partners], shared, needs=me.name)).items():
                own = OwnRing(ring, me.name)
                met[rail] = why_skipped(ring, me.name) if own.result is Result.SKIPPED else own
                was_busy |= any(each.reason is Skip.BUSY for each in ring.left_out.values())
                self._dropouts |= {name for name, why in ring.left_out.items() if why.reason is not Skip.BUSY}
        return met, was_busy

    async def _choose(self, lanes: Sequence[Lane]) -> dict[tuple[str, ...], list[str]]:
        """The rails by their partners: as far as can be the same for all, who then share a worker."""
        survey, lots = self._surveyor.survey(), defaultdict[str, float](self._rng.random)
        rails = defaultdict(list)
        for lane in lanes:
            free = await survey.free_members(lane, wanted=PARTNERS)
            sound = [name for name, theirs in free.items() if not theirs.faulted]
            reliable = [name for name in sound if name not in self._dropouts]
            # Partners on other leaves test the uplinks too.
            order = {
                name: (self._surveyor.shares_leaf(name, lane.rail), lots[name])
                for name in reliable or sound or free
            }
            if names := sorted(order, key=order.__getitem__)[:PARTNERS]:
                rails[tuple(names)].append(lane.rail)
        return rails
