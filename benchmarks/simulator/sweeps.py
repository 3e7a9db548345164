"""Plays faults of uplinks and spines against the production sweep, with one sweeper on each leaf."""

import asyncio
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from benchmarks.simulator import clock, goals
from benchmarks.simulator.goals import Row
from benchmarks.simulator.switches import RAIL, Shape, Switches
from ringwatch.fabric.flows import FlowEnd
from ringwatch.fabric.partners import PortDirectory
from ringwatch.fabric.sweep import LeafSweep
from ringwatch.model.backends import RDMA
from ringwatch.model.fabric import FabricScope, UplinkState

INTERVAL = RDMA.default_interval
MAX_SETTLING_ROUNDS = 60
# In each round: the share of cables that start to lose 2% for up to 45 s, of hosts that lose 30% or
# freeze, and of leaves whose flows all move.
CONGESTED, STALLED, REROUTED = 0.002, 0.01, 0.002
LONGEST_CONGESTION = 3


@dataclass
class Tally:
    due: int = 0
    seconds: list = field(default_factory=list)  # until each fault was named
    verdicts: int = 0
    wrong: list = field(default_factory=list)
    uncleared: int = 0

    def __add__(self, other):
        return Tally(**{name: getattr(self, name) + value for name, value in vars(other).items()})


class Cluster:
    """The sweepers of one fabric. `broken` has the cables and spines that may be named."""

    def __init__(self, shape, seed=0, *, noisy=True):
        self.rng, self._is_noisy = random.Random(seed), noisy
        self.switches = Switches(shape, self.rng)
        self._tasks = [asyncio.create_task(self._keep_sweeping(leaf)) for leaf in self.switches.leaves]
        self.sweeps, self.statuses, self.tally = {}, {}, Tally()
        self.broken, self._named, self._claims, self._broken_at = set(), set(), set(), 0
        self._congestion, self._withdrawn = {}, set()

    def lose(self, part, loss, ways=(True, False)):
        """`part` is a cable or a spine. `ways` has True for the way up, and False for the way down."""
        directed = [part] if isinstance(part, str) else [(part, way) for way in ways]
        self.switches.losses |= dict.fromkeys(directed, loss)
        self._break(part)

    def unplug(self, part):
        self._withdrawn |= {cable for cable in self.switches.cables if part in (cable, cable[1])}
        self.switches.withdraw(self._withdrawn)
        self._break(part)

    async def repair(self, rounds=12):
        self.switches.losses, self._withdrawn = {}, set()
        self.switches.withdraw(())
        self._named = set(self.broken)  # a name that comes now is too late
        for _ in range(4):
            await self.run(rounds // 2)
            if not self.faults():
                break
        self.tally.uncleared += len(self.faults())
        self.broken, self._named, self._claims = set(), set(), set()

    def faults(self):
        return [(leaf, fault) for leaf, status in self.statuses.items() for fault in status.faults]

    async def settle(self):
        """Run until nearly every uplink has been tested."""
        for _ in range(MAX_SETTLING_ROUNDS):
            await self.run(1)
            states = [each.state for status in self.statuses.values() for each in status.uplinks]
            if (
                len(self.statuses) == len(self._tasks)
                and states.count(UplinkState.OK) >= 0.97 * len(states) > 0
            ):
                return

    async def run(self, rounds):
        for _ in range(rounds):
            if self._is_noisy:
                self._disturb()
            await asyncio.sleep(INTERVAL)
            for task in self._tasks:
                if task.done():
                    task.result()

    async def _keep_sweeping(self, leaf):
        switches, (name, *mates) = self.switches, self.switches.on[leaf]
        group = SimpleNamespace(me=switches.members[name], members=switches.members)
        directory = PortDirectory(
            SimpleNamespace(cluster=group, leaf_mates=lambda _: mates), switches, self.rng
        )
        me = FlowEnd(group.me, switches.ports[name])
        sweep = self.sweeps[leaf] = LeafSweep(
            RAIL, me, directory=directory, client=switches, interval=INTERVAL, wall=clock.now, rng=self.rng
        )
        phase = self.rng.uniform(0, INTERVAL)
        while True:
            await asyncio.sleep((phase - clock.now()) % INTERVAL)
            directory.begin_round()
            self.statuses[leaf] = await sweep.round()
            for fault in self.statuses[leaf].faults:
                self._score(leaf, fault)

    def _break(self, part):
        self.broken.add(part)
        self._broken_at = clock.now()
        self.tally.due += 1

    def _score(self, leaf, fault):
        if (claim := (leaf, fault.scope, fault.link)) in self._claims:
            return
        self._claims.add(claim)
        self.tally.verdicts += 1
        switches = self.switches
        if fault.scope is FabricScope.SPINE:
            addresses = {fault.link, *fault.aliases}
            spines = {
                cable[1] for cable in switches.uplinks[leaf] if switches.far_address(cable) in addresses
            }
            meant = spines if len(spines) == 1 else set()
        else:
            meant = {
                each for each in switches.uplinks[leaf] if fault.link in ("", switches.far_address(each))
            }
        if not meant & self.broken:
            self.tally.wrong.append((leaf, fault))
        for part in meant & self.broken - self._named:
            self._named.add(part)
            self.tally.seconds.append(clock.now() - self._broken_at)

    def _disturb(self):
        rng, switches = self.rng, self.switches

        def some(parts, share):
            return rng.sample(parts, int(len(parts) * share + rng.random()))

        self._congestion = {part: left - 1 for part, left in self._congestion.items() if left > 1}
        for cable in some(switches.cables, CONGESTED):
            self._congestion[cable, rng.random() < 0.5] = rng.randint(1, LONGEST_CONGESTION)
        hosts = list(switches.members)
        switches.passing_losses = dict.fromkeys(self._congestion, 0.02) | dict.fromkeys(
            some(hosts, STALLED), 0.3
        )
        switches.frozen = set(some(hosts, STALLED))
        for leaf in some(switches.leaves, REROUTED):
            switches.rehash(leaf)


def uplinks(loss, count=1):
    """Some uplinks of different leaves lose packets: on the way up, on the way down, or both."""

    def inject(cluster):
        rng, switches = cluster.rng, cluster.switches
        for leaf in rng.sample(switches.leaves, count):
            cable = rng.choice(switches.uplinks[leaf])
            if loss is None:
                cluster.unplug(cable)
            else:
                cluster.lose(cable, loss, rng.choice([(True,), (False,), (True, False)]))

    return inject


def spine(loss):
    def inject(cluster):
        part = cluster.rng.choice(cluster.switches.cables)[1]
        if loss is None:
            cluster.unplug(part)
        else:
            cluster.lose(part, loss)

    return inject


def bad_hosts(cluster):
    """Sweepers' ports lose packets for good, and one leaf is cut off. No uplink is at fault."""
    rng, switches = cluster.rng, cluster.switches
    for leaf in rng.sample(switches.leaves, len(switches.leaves) // 2):
        switches.losses[switches.on[leaf][0]] = rng.choice([0.005, 0.01, 0.05, 0.5, 1])
    switches.losses[rng.choice(switches.leaves)] = 1


def play(shape, faults, rounds, seed=0):
    """Inject each fault in turn, for so many rounds, and repair it."""

    async def story():
        cluster = Cluster(shape, seed)
        for inject in faults:
            await cluster.settle()
            inject(cluster)
            await cluster.run(rounds)
            await cluster.repair()
        return cluster.tally

    return clock.run(story())


SHAPES = {
    64: Shape(4, 16, 16),
    512: Shape(16, 32, 32),
    2048: Shape(64, 16, 32, parallel=2),
    4096: Shape(32, 32, 32, pods=4),
}
LINK_BITS_PER_SECOND = 400e9


def _named_within(subject, tally, seconds, share=1):
    in_time = sum(each <= seconds for each in tally.seconds)
    goal = f"named in {seconds // 60} min" + (f", {share:.0%} of them" if share < 1 else "")
    measured = f"{in_time} of {tally.due}, median {goals.median(tally.seconds, tally.due):.0f} s"
    return Row(subject, goal, measured, in_time >= share * tally.due)


def sweep(_bench):
    """With noise all the while: congestion, stalled hosts, and leaves that hash anew."""
    tallies = []
    for subject, fault, minutes, share in (
        ("a dead uplink", uplinks(1), 1, 1),
        ("an unplugged uplink", uplinks(None), 1, 1),
        ("a dead spine", spine(1), 1, 1),
        ("a spine without power", spine(None), 1, 1),
        ("5% loss on a spine", spine(0.05), 2, 1),
        ("5% loss on an uplink", uplinks(0.05), 2, 1),
        ("1% loss on one of 32 uplinks", uplinks(0.01), 5, 0.9),
    ):
        tallies.append(play(SHAPES[512], [fault] * 20, rounds=4 * minutes + 2))
        yield _named_within(f"{subject}: 512", tallies[-1], 60 * minutes, share)
    tallies.append(play(replace(SHAPES[64], icmp_rate=1), [uplinks(None)] * 20, rounds=6))
    yield _named_within("an unplugged uplink, with Linux's limit on ICMP: 64", tallies[-1], 60, 0.9)
    for nodes, shape in SHAPES.items():
        count = shape.leaves * shape.pods // 4
        faults = [uplinks(1, count), spine(1), uplinks(0.05, count), spine(0.02), uplinks(None, count)]
        faults += [spine(None), uplinks(0.01, count), bad_hosts]
        tallies.append(play(shape, faults * (3 if nodes == 4096 else 5), rounds=12, seed=nodes))
        yield goals.none_wrong(f"bad uplinks, spines and hosts: {nodes:,}", tallies[-1])
    whole = sum(tallies, Tally())
    yield goals.none_wrong("all uplinks and spines", whole, goals.MIN_VERDICTS)
    yield Row("", "all cleared after the repair", f"{whole.uncleared} left", not whole.uncleared)
    share = 8 * clock.run(_busiest_port(SHAPES[512])) / LINK_BITS_PER_SECOND
    yield Row("the busiest port's sweeps: 512", "under 0.01% of 400 Gbit/s", f"{share:.4%}", share < 1e-4)


async def _busiest_port(shape, rounds=20):
    """Its bytes a second, on a fabric with noise and no fault."""
    cluster = Cluster(shape)
    await cluster.settle()
    cluster.switches.bytes_sent.clear()
    await cluster.run(rounds)
    return max(cluster.switches.bytes_sent.values()) / (rounds * INTERVAL)
