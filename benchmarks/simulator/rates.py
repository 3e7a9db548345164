"""The model of how fast a hop's train is: the ports' real rates, and all else that can slow one."""

import functools
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from benchmarks.simulator.defects import SPINES, leaf_of
from ringwatch.model.rings import Direction, TrainRate

GIGABIT = 1e9 / 8
PAYLOAD_SHARE = 0.93  # of a link's rate; the rest is headers
JITTER = 0.02
LATE_STAMPS = 0.02  # the share of trains that read up to a third too fast
JOB_SECONDS = 600
BOTH_WAYS = frozenset(Direction)


@dataclass(frozen=True, kw_only=True)
class Rates:
    """A cluster's rates. Nodes go by their place in the cabling, and shares are of a port's own rate."""

    gigabits: float = 400
    cards: Mapping[int, float] = field(default_factory=dict)  # the nodes with another rate by design
    # The faults, all on the first rail. Each port has its share, and the directions in which that holds.
    slow_ports: Mapping[int, tuple[float, frozenset]] = field(default_factory=dict)
    # What must name nobody.
    everyone: float = 1
    slow_leaves: Mapping[int, int] = field(default_factory=dict)  # how many uplinks of each carry half
    congestion: float = 0  # the share of hops between leaves that others' traffic slows
    jobs: float = 0  # the share of nodes whose ports carry a job's traffic
    busy_hosts: frozenset[int] = frozenset()  # their workers know that they set the pace
    stalled_hosts: frozenset[int] = frozenset()  # a third of their trains are slow, and nothing shows why
    slow_hosts: frozenset[int] = frozenset()  # their memory carries 60% on every rail
    far_socket: float = 0  # the share of all trains that cross a slower link between sockets

    def link_rate(self, node):
        return self.cards.get(node, self.gigabits) * GIGABIT


class TimedFabric:
    """Adds trains to the reports of a `Fabric`. The slow ports are slow from `since` to `until`."""

    def __init__(self, fabric, rates, seed, since, until):
        self._plain_ring = fabric.ring
        self._rates = rates
        self._rng = random.Random(seed)
        self.since, self.until = since, until
        fabric.ring = self.ring

    def ring(self, nodes, rail, flow_label, time, absent=()):
        reports = self._plain_ring(nodes, rail, flow_label, time, absent)
        receivers = [*nodes[1:], nodes[0]]
        return [
            replace(
                report,
                sent=replace(report.sent, train=self._train(sender, receiver, rail, time)),
                undisturbed=not self._has_job(sender, time),
                link_rate=self._rates.link_rate(sender),
            )
            for report, sender, receiver in zip(reports, nodes, receivers, strict=True)
        ]

    def _train(self, sender, receiver, rail, time):
        rates, rng, ends = self._rates, self._rng, {sender, receiver}
        limits = [self._carries(sender, Direction.SEND, rail, time)]
        limits += [self._carries(receiver, Direction.RECEIVE, rail, time)]
        full = rates.gigabits * GIGABIT * rates.everyone
        if leaf_of(sender) != leaf_of(receiver):
            spine = rng.randrange(SPINES)
            limits += [full / 2 for node in ends if spine < rates.slow_leaves.get(leaf_of(node), 0)]
            limits += [full * rng.uniform(0.2, 0.9)] * (rng.random() < rates.congestion)
        limits += [full * 0.6] * bool(ends & rates.slow_hosts)
        limits += [full * 0.7] * (rng.random() < rates.far_socket)
        rate, is_busy = min(limits), bool(ends & rates.busy_hosts)
        is_stalled = bool(ends & rates.stalled_hosts) and rng.random() < 1 / 3
        if is_busy or is_stalled or any(self._has_job(node, time) for node in ends):
            rate *= rng.uniform(0.1, 0.8)
        if rng.random() < LATE_STAMPS:
            rate *= rng.uniform(1, 4 / 3)
        return TrainRate(rate=rate * PAYLOAD_SHARE * rng.gauss(1, JITTER), link_bound=not is_busy)

    def _carries(self, node, direction, rail, time):
        share, directions = self._rates.slow_ports.get(node, (1, ()))
        is_slow = direction in directions and rail == "rail0" and self.since <= time < self.until
        return self._rates.link_rate(node) * self._rates.everyone * (share if is_slow else 1)

    def _has_job(self, node, time):
        """A slow port is left idle, since it cannot be judged beside a job."""
        return node not in self._rates.slow_ports and _luck(node, time // JOB_SECONDS) < self._rates.jobs


@functools.cache
def _luck(node, period):
    return random.Random(f"{node}/{period}").random()
