"""A check's legwork: asks who is free, and runs the trials that the rules want."""

import asyncio
from collections.abc import Iterable

from ringwatch.model.rings import Lane, Ring
from ringwatch.rings.blame.case import Case
from ringwatch.rings.blame.check import Conclusion, check
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.witnesses import WITNESS_PAIRS
from ringwatch.rings.directory import Directory
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.surroundings import Cluster
from ringwatch.rings.survey import Surveyor
from ringwatch.rings.trial_runner import TrialRunner


class Investigator:
    def __init__(
        self, cluster: Cluster, directory: Directory, surveyor: Surveyor, trials: TrialRunner
    ) -> None:
        self._cluster = cluster
        self._directory = directory
        self._surveyor = surveyor
        self._trials = trials

    async def ask_around(self, lane: Lane, acquaintances: Iterable[str]) -> Peers:
        survey = self._surveyor.survey()
        await survey.find_neighbours(lane.rail)
        neighbours = self._directory.topology(lane.rail).neighbours(self._cluster.me.name)
        nearby, free = await asyncio.gather(
            survey.lanes_of([*neighbours, *acquaintances], lane),
            survey.free_members(lane, wanted=2 * WITNESS_PAIRS),
        )
        # The answers have placed more members, and some of those may be nearer.
        me, topology = self._cluster.me.name, self._directory.topology(lane.rail)
        nearby |= await survey.lanes_of(topology.neighbours(me), lane)
        return Peers(me, topology, free | nearby)

    async def check(self, case: Case, record: LaneRecord) -> tuple[Conclusion, list[Ring]]:
        """Return the conclusion, and the trials that this node was in."""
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
