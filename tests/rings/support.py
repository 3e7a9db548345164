"""Builders that the tests of rings share."""

import functools
import itertools
import random

import msgspec

from benchmarks.simulator import clock
from benchmarks.simulator.agents import Site
from benchmarks.simulator.fabric import Fabric
from benchmarks.simulator.scenario import Layout
from ringwatch.model.backends import RDMA
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.faults import LaneState
from ringwatch.model.rings import Lane, LaneProfile, Ring
from ringwatch.rings.blame.check import check
from ringwatch.rings.blame.judge import judge
from ringwatch.rings.blame.state import FaultState
from ringwatch.rings.blame.witnesses import PeerAnswers, Topology

INTERVAL = 15
RAIL = "rail0"


def on_virtual_clock(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        clock.run(test(*args, **kwargs))

    return run


def site_of(nodes, rails=1, *, first_install=False, **layout):
    site = Site(Layout(nodes, rail_count=rails, **layout))
    for agent in () if first_install else site.agents:
        agent.remember_passes()
    return site


def clear(agent, cause, device="nic-rail0"):
    agent.service.clear(CATALOGUE[cause].found("", device))


def status_of(agent):
    return agent.service.statuses()[0]


class Suspect:
    """One member's FaultState, with rings and checks run by hand. Member n is named str(n)."""

    def __init__(self, size, defect=None, *, me=0, backend=RDMA, labelled=False, **lane):
        layout = Layout(size, labelled=labelled)
        self.me = str(me)
        self.topology = Topology({str(node): layout.label(node) for node in range(size)})
        self.answers = {str(node): LaneProfile() for node in range(size) if node != me}
        self.trials = []
        self.now = 0
        self._backend = backend
        self._flow_labels = itertools.count(1)
        self._fabric = Fabric(backend, random.Random(0))
        lane = Lane(backend=backend.name, rail=RAIL, device="mlx5_0", **lane)
        self.fault_state = FaultState(LaneState(lane=lane, has_passed=True), backend, INTERVAL)
        self.suffer(defect)

    @property
    def faults(self):
        return [(fault.scope, fault.kind) for fault in self.fault_state.faults]

    @property
    def peers(self):
        return PeerAnswers(self.me, self.topology, self.answers)

    def suffer(self, defect):
        self._fabric.damage({RAIL: defect} if defect else {})

    def ring_with(self, *others):
        ring = self._ring([self.me, *map(str, others)], None)
        self.fault_state.note_ring(ring, self.me, self.now)
        return ring

    def check(self, times=1, meanwhile=lambda: None):
        """`meanwhile` is called after each step."""
        for _ in range(times):
            self.now += INTERVAL
            peers, self.trials = self.peers, []
            conclusion = self._drive(check(self.fault_state.begin_check(peers)), meanwhile)
            self.fault_state.conclude(conclusion, peers, self.now)
        return conclusion

    def restart(self):
        memory = msgspec.json.decode(msgspec.json.encode(self.fault_state.saved), type=LaneState)
        self.fault_state = FaultState(memory, self._backend, INTERVAL)

    def _drive(self, steps, meanwhile):
        rings = None
        try:
            while True:
                trials = steps.send(rings)
                self.trials += trials
                rings = [self._ring([one, other], label) for one, other, label in trials]
                meanwhile()
        except StopIteration as stop:
            return stop.value

    def _ring(self, names, flow_label):
        flow_label = flow_label or next(self._flow_labels)
        reports = self._fabric.ring([int(name) for name in names], RAIL, flow_label, self.now)
        return Ring(
            hops=judge(names, dict(zip(names, reports, strict=True)), self._backend),
            faulted=tuple(name for name in names if name in self.answers and self.answers[name].faulted),
            flow_label=flow_label,
        )
