"""Plays a scenario on one rail by calling the decisions directly: schedule, judge, fault state and check.

There are no messages and no caps on workers. A round's checks all start from what stood after its rings.
"""

import random

from msgspec.structs import replace

from benchmarks.simulator import durations
from benchmarks.simulator.fabric import Fabric
from benchmarks.simulator.pings import BEAT, Pings
from benchmarks.simulator.scenario import JOB, MAX_RECOVERY_ROUNDS, PORT_DOWN
from benchmarks.simulator.scoring import Referee
from ringwatch.model.faults import LaneState
from ringwatch.model.protocol import FLOW_LABELS, SMALLEST_RING
from ringwatch.model.rings import Lane, Ring
from ringwatch.rings.blame import failing_peers, flaky
from ringwatch.rings.blame.check import check
from ringwatch.rings.blame.judge import judge
from ringwatch.rings.blame.witnesses import NEIGHBOURS, WITNESS_PAIRS, PeerAnswers, Topology, is_sound
from ringwatch.rings.lane import LaneRecord
from ringwatch.rings.peers import ASKED_AT_ONCE, MAX_ASKED
from ringwatch.rings.scheduler import rings_of_round


def play(scenario, seed):
    return _Run(scenario, seed).play()


class _Run:
    def __init__(self, scenario, seed):
        layout = scenario.layout
        (self._rail,) = layout.rails
        self._backend = layout.backend
        self._timing = durations.default_timing(layout.backend)
        self._rng = random.Random(seed)
        self._names = layout.names(seed)
        self._nodes = {name: node for node, name in enumerate(self._names)}
        self._topology = Topology({name: layout.label(node) for name, node in self._nodes.items()})
        onset, self._repair = scenario.period(self._rng)
        self._fabric = Fabric(layout.backend, self._rng, layout.noise)
        self._fabric.damage(scenario.defects, onset, self._repair)
        self._referee = Referee(scenario, self._names, onset, self._repair)
        self._records = {name: self._record(busy=node in scenario.busy) for name, node in self._nodes.items()}
        self._onset, self._drops = onset, scenario.drops
        self._pings = Pings(layout.nodes, self._fabric, self._rng) if layout.heartbeats else None
        self._board = failing_peers.FailureReports()
        self._profiles = {}
        self._start = self._time = 0
        self._probes = 0

    def play(self):
        interval = self._timing.interval
        repaired = int(self._repair / interval) + 1
        for number in range(repaired + MAX_RECOVERY_ROUNDS):
            self._round(number)
            if number > repaired and not self._referee.claims:
                break
        statuses = {self._nodes[name]: [record.status()] for name, record in self._records.items()}
        return self._referee.final_score(statuses, self._probes, (number + 1) * interval)

    def _record(self, *, busy):
        lane = Lane(backend=self._backend.name, rail=self._rail, device="nic", obstacle=JOB if busy else None)
        return LaneRecord(LaneState(lane=lane), self._backend, self._timing, lambda: self._time)

    def _round(self, number):
        start = self._start = number * self._timing.interval
        self._profiles = {}
        self._sense(start)
        idle = {name: record for name, record in self._records.items() if record.lane.obstacle is not JOB}
        up = {name for name, record in idle.items() if not record.lane.is_down}
        ends = dict.fromkeys(idle, start)
        for names in self._rings(number, {name for name in up if not idle[name].fault_state.quarantined}):
            ring, self._time = self._ring(names, None, start)
            for name in names:
                idle[name].add_scheduled(ring, name, None)
                ends[name] = self._time
        for name, record in idle.items():
            if record.fault_state.outage.is_unreported:
                record.fault_state.outage.is_unreported = False
                self._board.report("down", name, 0, ends[name])
        self._profiles = {}
        checks = [
            (name, *self._check(name, ends[name]))
            for name in idle
            if idle[name].fault_state.wants_check or name not in up
        ]
        for name, conclusion, peers, end in checks:
            idle[name].fault_state.conclude(conclusion, peers, end)
            ends[name] = end
        claimants = [self._names[node] for node in self._referee.claims]
        for name in dict.fromkeys([*claimants, *(name for name, *_ in checks)]):
            self._referee.observe(self._nodes[name], {self._rail: idle[name].fault_state.faults}, ends[name])

    def _sense(self, time):
        """Tell the lanes of the ports that have dropped, and of their heartbeats, since the last round."""
        for node, seconds in self._drops.items():
            record, is_down = self._records[self._names[node]], self._onset <= time - seconds < self._repair
            self._time = min(time, self._onset + seconds)
            record.lane = replace(record.lane, obstacle=PORT_DOWN if is_down else None)
        self._time = time
        for node, record in enumerate(self._records.values()) if self._pings else ():
            is_silent, is_lossy = self._pings.missing(node, self._rail, time)
            noticed = min(time, self._onset + BEAT * (1 + self._rng.random()))
            record.fault_state.note_silence(noticed, is_silent=is_silent, checks=True)
            if is_lossy:
                record.fault_state.outage.note_sign(noticed)

    def _rings(self, number, willing):
        """The scheduled rings, and then one for each member that those left alone."""
        lonely = {}
        for names in rings_of_round(self._names, self._backend.name, number):
            seated = [name for name in names if name in willing]
            if len(seated) >= SMALLEST_RING:
                yield seated
            else:
                lonely |= dict.fromkeys(seated)
        while lonely:
            name, _ = lonely.popitem()
            if partners := [each for each in self._survey(name, wanted=1) if each in willing]:
                partner = self._rng.choice(partners)
                lonely.pop(partner, None)
                yield [name, partner]

    def _ring(self, names, flow_label, start):
        """Return the outcome, and the time at which it is known."""
        self._probes += len(names)
        flow_label = flow_label or self._rng.randrange(1, FLOW_LABELS)
        start += durations.WORKER_START[self._backend.name]
        reports = self._fabric.ring([self._nodes[name] for name in names], self._rail, flow_label, start)
        ring = Ring(
            hops=judge(names, dict(zip(names, reports, strict=True)), self._backend),
            faulted=tuple(name for name in names if self._records[name].fault_state.faulted),
            flow_label=flow_label,
        )
        return ring, start + max(
            durations.run_seconds(report, self._backend, len(reports)) for report in reports
        )

    def _check(self, me, time):
        fault_state = self._records[me].fault_state
        asked = [
            *self._survey(me, 2 * WITNESS_PAIRS),
            *self._topology.neighbours(me),
            *fault_state.recent_partners,
        ]
        if sum(is_sound(self._profile(name)) for name in self._topology.neighbours(me)) < NEIGHBOURS / 2:
            asked += self._topology.mates(me)
        peers = PeerAnswers(me, self._topology, {name: self._profile(name) for name in asked})
        is_lossy = not peers.has_mates and flaky.is_suspect(fault_state.saved, peers)
        case = fault_state.begin_check(
            peers, time, self._failing_peers("lossy", me, 0, time) if is_lossy else None
        )
        conclusion, time = self._drive(check(case), me, time)
        if failing_peers.could_be_the_leaf(case, conclusion, time, self._timing.interval):
            found = self._failing_peers("down", me, fault_state.outage.age(time), time)
            steps = failing_peers.check_with_peers(case, conclusion, found, self._profile(me).dark_for)
            conclusion, time = self._drive(steps, me, time)
        return conclusion, peers, time

    def _failing_peers(self, topic, me, age, time):
        return {name: self._profile(name) for name in self._board.report(topic, me, age, time)}

    def _drive(self, steps, me, time):
        try:
            trials = next(steps)
            while True:
                rings, time = self._run_trials(trials, me, time)
                trials = steps.send(rings)
        except StopIteration as stop:
            return stop.value, time

    def _run_trials(self, trials, me, start):
        rings, ends = zip(
            *(self._ring([one, other], label, start) for one, other, label in trials), strict=True
        )
        self._time = max(ends)
        for trial, ring in zip(trials, rings, strict=True):
            if trial.one == me:
                self._records[me].count(ring, me)
        return rings, self._time

    def _survey(self, me, wanted):
        """The free members among as many as an agent would ask."""
        free = {}
        for _ in range(MAX_ASKED // ASKED_AT_ONCE):
            asked = self._rng.sample(self._names, min(ASKED_AT_ONCE, len(self._names)))
            free |= {
                name: self._profile(name)
                for name in asked
                if name != me and not self._records[name].lane.obstacle
            }
            if sum(not each.quarantined for each in free.values()) >= wanted:
                break
        return list(free)

    def _profile(self, name):
        if name not in self._profiles:
            now, self._time = self._time, self._start  # the ages in a round's profiles must be comparable
            self._profiles[name] = self._records[name].profile(len(self._names))
            self._time = now
        return self._profiles[name]
