"""Runs a lane's checks: at once when it becomes a suspect, then each round while a fault is open.

`blame.check` decides which trials to run. This module finds the peers, runs the trials and sets the pace.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence

from ringwatch.model.faults import LeafState, Scope
from ringwatch.model.protocol import PeerError, ReportFailure
from ringwatch.model.rings import Lane, LaneProfile, Member, Profile, Ring, SkipReason
from ringwatch.rings.blame import failing_peers, flaky
from ringwatch.rings.blame.case import Case
from ringwatch.rings.blame.check import Conclusion, NoFault, Steps, check, with_cheaper_lane
from ringwatch.rings.blame.judge import Trial
from ringwatch.rings.blame.witnesses import NEIGHBOURS, WITNESS_PAIRS, PeerAnswers, is_sound
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.lane import LaneRecord, Lanes
from ringwatch.rings.peers import PartnerFinder, PartnerQuery, is_alike

log = logging.getLogger(__name__)

# A dead switch or node makes suspects on many rails at once. Trials that start this close share a worker.
GATHER_SECONDS = 0.01
FAILURE_KEEPERS = 3
DOWN, LOSSY = "down", "lossy"  # the kinds of failure that members report

# In intervals, from the start of one check to the start of the next.
PAUSE_WHEN_OPEN = 1
PAUSE_WHEN_UNSURE = 0.25
PAUSE_WHEN_CLOSED = 0.05


class _Batch:
    """Trials of one pair on different rails."""

    def __init__(self) -> None:
        self.flow_labels: dict[str, int | None] = {}
        self.outcomes: asyncio.Future[dict[str, Ring]] = asyncio.Future()


class TrialRunner:
    """Runs the trials of one backend's checks. It never holds a worker while it waits for another."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        # Half of the workers stay free for the checks of others, which may be waiting for this node.
        self._slots = asyncio.Semaphore(max(coordinator.spec.max_workers // 2, 1))
        self._forming: dict[tuple[str, str], _Batch] = {}

    async def run(self, trial: Trial, rail: str) -> Ring:
        loop = asyncio.get_running_loop()
        give_up = loop.time() + self._coordinator.busy_timeout
        while True:
            ring = await self._run_once(trial, rail)
            reasons = {obstacle.reason for obstacle in ring.left_out.values()}
            if reasons != {SkipReason.BUSY} or loop.time() > give_up:
                return ring
            await self._coordinator.back_off()

    async def _run_once(self, trial: Trial, rail: str) -> Ring:
        pair = (trial.one, trial.other)
        batch = self._forming.get(pair)
        if batch and rail not in batch.flow_labels and not self._coordinator.spec.one_lane_per_worker:
            batch.flow_labels[rail] = trial.flow_label
            return (await batch.outcomes)[rail]
        batch = self._forming[pair] = _Batch()
        batch.flow_labels[rail] = trial.flow_label
        try:
            await asyncio.sleep(GATHER_SECONDS)
            async with self._slots:
                if self._forming.get(pair) is batch:
                    del self._forming[pair]
                batch.outcomes.set_result(await self._coordinator.run_trial(pair, batch.flow_labels))
        finally:
            if not batch.outcomes.done():
                batch.outcomes.set_result(dict.fromkeys(batch.flow_labels, Ring()))
        return batch.outcomes.result()[rail]


class Retester:
    """Does the network side of a check, for `RetestScheduler` and for preflight."""

    def __init__(self, lanes: Lanes, coordinator: Coordinator, finder: PartnerFinder) -> None:
        self._lanes = lanes
        self._cluster = coordinator.cluster
        self._profile = coordinator.profile
        self._finder = finder
        self._trials = TrialRunner(coordinator)
        self._silent_keepers: dict[str, float] = {}  # when each last gave no answer

    async def ask_around(self, lane: Lane, recent_partners: Sequence[str]) -> PeerAnswers:
        """Ask the neighbours, the recent partners and a few free members for their lanes.

        If this port is down, wait a moment and ask again, in case the whole leaf is going down.
        """
        peers = await self._ask(lane, recent_partners)
        if lane.is_down and not peers.domain_dark and self._may_share_leaf(lane, peers):
            await asyncio.sleep(failing_peers.TOGETHER_SECONDS)
            return await self._ask(lane, recent_partners)
        return peers

    def _may_share_leaf(self, lane: Lane, peers: PeerAnswers) -> bool:
        is_large = len(peers.topology) >= failing_peers.SMALLEST_CLUSTER
        return peers.has_mates or is_large or bool(_block_of(self._profile(), lane.rail))

    async def _ask(self, lane: Lane, recent_partners: Iterable[str]) -> PeerAnswers:
        query, table, me = self._finder.query(), self._finder.peer_table, self._cluster.me.name
        await query.find_neighbours(lane.rail)
        nearby, free = await asyncio.gather(
            query.lanes_of([*table.topology(lane.rail).neighbours(me), *recent_partners], lane),
            query.free_members(lane, wanted=2 * WITNESS_PAIRS),
        )
        # The answers have given more members' domains, and some of those members may be nearer.
        neighbours = (topology := table.topology(lane.rail)).neighbours(me)
        nearby |= await query.lanes_of(neighbours, lane)
        if sum(name in nearby and is_sound(nearby[name]) for name in neighbours) < NEIGHBOURS / 2:
            nearby |= await query.lanes_of(topology.mates(me), lane)
            topology = table.topology(lane.rail)
        unlike = [name for name, theirs in query.profiles().items() if not is_alike(lane, theirs)]
        return PeerAnswers(me, topology, free | nearby, unlike)

    async def report(self, record: LaneRecord, kind: str = DOWN) -> list[str]:
        """Report the lane's failure to the rail's keepers. Return the other members that have reported."""
        lane, table, loop = record.lane, self._finder.peer_table, asyncio.get_running_loop()
        age = record.fault_state.outage.age(self._lanes.wall()) if kind == DOWN else 0
        # Lanes of all backends report together, since only the cheapest may have noticed.
        request = ReportFailure(self._cluster.me.name, f"{kind} {lane.rail}", age)
        since = loop.time() - 4 * self._lanes.timing.interval
        self._silent_keepers = {name: time for name, time in self._silent_keepers.items() if time > since}

        async def tell(keeper: Member) -> list[str]:
            try:
                return await table.network.call(keeper, request, list[str], self._finder.timeout)
            except PeerError:
                self._silent_keepers[keeper.name] = loop.time()
                return []

        keepers = (each for each in table.keepers(request.topic) if each.name not in self._silent_keepers)
        answers = await asyncio.gather(*map(tell, list(itertools.islice(keepers, FAILURE_KEEPERS))))
        names = dict.fromkeys(name for rank in itertools.zip_longest(*answers) for name in rank if name)
        return [name for name in names if name != self._cluster.me.name][: failing_peers.MAX_PEERS]

    async def find_failing_peers(
        self, record: LaneRecord, kind: str
    ) -> tuple[dict[str, LaneProfile], list[str]]:
        """Return the lanes of failing peers that may share the leaf, and the peers in its address block."""
        lane, query, me = record.lane, PartnerQuery(self._finder), self._cluster.me.name
        lanes = await query.lanes_of(await self.report(record, kind), lane)
        topology, block = self._finder.peer_table.topology(lane.rail), _block_of(self._profile(), lane.rail)
        near = {name: each for name, each in lanes.items() if not topology.are_apart(me, name)}
        blocks = {name: _block_of(each, lane.rail) for name, each in query.profiles().items()}
        return near, [name for name, theirs in blocks.items() if block and theirs == block]

    async def check(self, case: Case, record: LaneRecord) -> tuple[Conclusion, list[Ring]]:
        """Run the check's trials. Return its conclusion, and the trials that this node was in."""
        own: list[Ring] = []
        lanes, outage = self._lanes, record.fault_state.outage
        conclusion = await self._run(check(case), record, own)
        if (leaf := lanes.leaf_by_cheaper_lanes(record.lane.rail)) is not LeafState.UNKNOWN:
            return with_cheaper_lane(conclusion, leaf), own
        if failing_peers.could_be_the_leaf(case, conclusion, lanes.wall(), lanes.timing.interval):
            outage.note_sign(lanes.wall())
            outage.is_unreported = False
            found, same_block = await self.find_failing_peers(record, DOWN)
            dark_for = outage.dark_for(lanes.wall())
            steps = failing_peers.check_with_peers(case, conclusion, found, dark_for, same_block)
            conclusion = await self._run(steps, record, own)
        return conclusion, own

    async def _run(self, steps: Steps[Conclusion], record: LaneRecord, own: list[Ring]) -> Conclusion:
        me = self._cluster.me.name
        try:
            trials = next(steps)
            while True:
                rings = await asyncio.gather(*(self._trials.run(trial, record.lane.rail) for trial in trials))
                for trial, ring in zip(trials, rings, strict=True):
                    if trial.one == me:
                        record.count(ring, me)
                        own.append(ring)
                trials = steps.send(rings)
        except StopIteration as stop:
            conclusion: Conclusion = stop.value
            return conclusion


def _block_of(profile: Profile, rail: str) -> str:
    config = (profile.config.rails or {}).get(rail)
    return failing_peers.address_block(config.subnet) if config else ""


class RetestScheduler:
    """Starts a check for each of one backend's lanes that needs one. `RingService` runs and wakes it."""

    def __init__(self, lanes: Lanes, retester: Retester, changed: Callable[[], None]) -> None:
        self._lanes = lanes
        self._retester = retester
        self._changed = changed
        self._checking: dict[LaneRecord, asyncio.Event] = {}  # each with the event that ends its pause
        self._wakened = asyncio.Event()

    def wake(self) -> None:
        """Look for due checks now. Call it when a lane may have become a suspect, or free to probe again."""
        self._wakened.set()

    def hurry(self, record: LaneRecord) -> None:
        """Start the lane's next check without the usual pause after its last."""
        if record in self._checking:
            self._checking[record].set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wakened.clear()
                for record in self._lanes.records().values():
                    if record.fault_state.outage.is_unreported:
                        record.fault_state.outage.is_unreported = False
                        tasks.create_task(self._report(record))
                    if record not in self._checking and _is_due(record):
                        self._checking[record] = asyncio.Event()
                        tasks.create_task(self._check_and_pause(record))
                await self._wakened.wait()

    async def _report(self, record: LaneRecord) -> None:
        try:
            await self._retester.report(record)
        except Exception:
            log.exception("internal error in reporting %s", record.lane)

    async def _check_and_pause(self, record: LaneRecord) -> None:
        loop = asyncio.get_running_loop()
        start, verdict = loop.time(), None
        try:
            verdict = (await self._check(record)).verdict
        except Exception:
            log.exception("internal error in the check of %s", record.lane)
        self._changed()
        pause = PAUSE_WHEN_UNSURE if verdict is NoFault.UNSURE else PAUSE_WHEN_CLOSED
        if record.fault_state.is_open or verdict is None:
            pause = PAUSE_WHEN_OPEN
        if verdict is Scope.NODE and self._lanes.spec.max_workers == 1:
            start = loop.time()  # suspects that still wait for a verdict need the workers more
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(start + pause * self._lanes.timing.interval):
                await self._checking[record].wait()
        del self._checking[record]
        self.wake()

    async def _check(self, record: LaneRecord) -> Conclusion:
        peers = await self._retester.ask_around(record.lane, record.fault_state.recent_partners)
        lossy = None
        if not peers.has_mates and flaky.is_suspect(record.fault_state.saved, peers):
            lossy, _ = await self._retester.find_failing_peers(record, LOSSY)
        self._checking[record].clear()
        case = record.fault_state.begin_check(peers, self._lanes.wall(), lossy)
        conclusion, _ = await self._retester.check(case, record)
        # A NIC's port also goes down while the NIC moves into a pod.
        if case.port_down and not record.lane.is_down:
            conclusion = Conclusion(NoFault.UNSURE)
        record.fault_state.conclude(conclusion, peers, self._lanes.wall())
        log.debug("the check of %s ended %s", record.lane, conclusion.verdict.name.lower())
        return conclusion


def _is_due(record: LaneRecord) -> bool:
    """Whether the lane needs a check. A port that is down needs one without a failed ring."""
    return record.lane.is_down or (record.fault_state.wants_check and record.lane.obstacle is None)
