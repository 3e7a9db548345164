"""Runs a lane's checks: at once when it becomes a suspect, then each round while a fault is open.

`blame.check` decides which trials to run. This module finds the peers, runs the trials and sets the pace.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from ringwatch.model.faults import Scope
from ringwatch.model.rings import Lane, Obstacle, Ring, SkipReason
from ringwatch.rings.blame.check import Case, Conclusion, NoFault, check
from ringwatch.rings.blame.judge import Trial
from ringwatch.rings.blame.witnesses import WITNESS_PAIRS, Peers
from ringwatch.rings.coordinator import Coordinator
from ringwatch.rings.lane import LaneRecord, Lanes
from ringwatch.rings.peers import PartnerFinder

log = logging.getLogger(__name__)

# A dead switch or node makes suspects on many rails at once. Trials that start this close share a worker.
GATHER_SECONDS = 0.01
# How long to keep trying a busy member, in probe deadlines. Giving up wastes the check's earlier trials.
BUSY_DEADLINES = 4
LEAF_GRACE = 5  # seconds; a switch that fails does not drop all of its ports in the same instant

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
        self._timing = coordinator.timing
        # Half of the workers stay free for the checks of others, which may be waiting for this node.
        self._slots = asyncio.Semaphore(max(coordinator.spec.max_workers // 2, 1))
        self._forming: dict[tuple[str, str], _Batch] = {}

    async def run(self, trial: Trial, rail: str) -> Ring:
        loop = asyncio.get_running_loop()
        give_up = loop.time() + BUSY_DEADLINES * (self._timing.offer + self._timing.run)
        while True:
            ring = await self._run_once(trial, rail)
            reasons = {obstacle.reason for obstacle in ring.left_out.values()}
            if reasons != {SkipReason.BUSY} or loop.time() > give_up:
                return ring
            # A random pause keeps two suspects that want each other from declining each other for ever.
            await asyncio.sleep(self._coordinator.rng.uniform(0.05, 0.5) * self._timing.control)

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
                batch.outcomes.set_result(await self._ring(pair, batch))
        finally:
            if not batch.outcomes.done():
                batch.outcomes.set_result(dict.fromkeys(batch.flow_labels, Ring()))
        return batch.outcomes.result()[rail]

    async def _ring(self, pair: tuple[str, str], batch: _Batch) -> dict[str, Ring]:
        members = self._coordinator.cluster.members
        if gone := [name for name in pair if name not in members]:
            left_out = dict.fromkeys(gone, Obstacle(SkipReason.SILENT, "it has left the cluster"))
            return dict.fromkeys(batch.flow_labels, Ring(left_out=left_out))
        return await self._coordinator.run_trial([members[name] for name in pair], batch.flow_labels)


class Retester:
    """Does the network side of a check, for `RetestScheduler` and for preflight."""

    def __init__(self, coordinator: Coordinator, finder: PartnerFinder) -> None:
        self._cluster = coordinator.cluster
        self._finder = finder
        self._trials = TrialRunner(coordinator)

    async def ask_around(self, lane: Lane, recent_partners: Sequence[str]) -> Peers:
        """Ask the neighbours, the recent partners and a few free members for their lanes.

        If this port is down, wait a moment and ask again, in case the whole leaf is going down.
        """
        peers = await self._ask(lane, recent_partners)
        if lane.is_down and len(peers.leaf_mates) > 1 and not peers.domain_dark:
            await asyncio.sleep(LEAF_GRACE)
            return await self._ask(lane, recent_partners)
        return peers

    async def _ask(self, lane: Lane, recent_partners: Iterable[str]) -> Peers:
        query = self._finder.query()
        await query.find_neighbours(lane.rail)
        neighbours = self._finder.peer_table.topology(lane.rail).neighbours(self._cluster.me.name)
        nearby, free = await asyncio.gather(
            query.lanes_of([*neighbours, *recent_partners], lane),
            query.free_members(lane, wanted=2 * WITNESS_PAIRS),
        )
        # The answers have given more members' domains, and some of those members may be nearer.
        me, topology = self._cluster.me.name, self._finder.peer_table.topology(lane.rail)
        nearby |= await query.lanes_of(topology.neighbours(me), lane)
        return Peers(me, topology, free | nearby)

    async def check(self, case: Case, record: LaneRecord) -> tuple[Conclusion, list[Ring]]:
        """Run the check's trials. Return its conclusion, and the trials that this node was in."""
        steps, own = check(case), []
        try:
            trials = next(steps)
            while True:
                rings = await asyncio.gather(*(self._trials.run(trial, record.lane.rail) for trial in trials))
                for trial, ring in zip(trials, rings, strict=True):
                    if trial.one == case.me:
                        record.count(ring, case.me)
                        own.append(ring)
                trials = steps.send(rings)
        except StopIteration as stop:
            return stop.value, own


class RetestScheduler:
    """Starts a check for each of one backend's lanes that needs one. `RingService` runs and wakes it."""

    def __init__(self, lanes: Lanes, retester: Retester, changed: Callable[[], None]) -> None:
        self._lanes = lanes
        self._retester = retester
        self._changed = changed
        self._checking: set[LaneRecord] = set()
        self._wakened = asyncio.Event()

    def wake(self) -> None:
        """Look for due checks now. Call it when a lane may have become a suspect, or free to probe again."""
        self._wakened.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wakened.clear()
                for record in self._lanes.records().values():
                    if record not in self._checking and _is_due(record):
                        self._checking.add(record)
                        tasks.create_task(self._check_and_pause(record))
                await self._wakened.wait()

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
        await asyncio.sleep(start + pause * self._lanes.timing.interval - loop.time())
        self._checking.remove(record)
        self.wake()

    async def _check(self, record: LaneRecord) -> Conclusion:
        peers = await self._retester.ask_around(record.lane, record.fault_state.recent_partners)
        case = record.fault_state.begin_check(peers)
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
