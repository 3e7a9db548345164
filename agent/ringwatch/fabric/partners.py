"""Finds the members that a port works with, and the one member of each leaf that tests its uplinks."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Iterable, Sequence
from typing import Protocol

from ringwatch.fabric.flows import FabricClient, FlowEnd, FlowRunner
from ringwatch.fabric.responder import is_host_address
from ringwatch.fabric.routes import SPINE_PATH, Flow
from ringwatch.jobs.registry import MemberList
from ringwatch.model.fabric import SOURCE_PORTS, PortProfile
from ringwatch.model.jobs import JobFinding
from ringwatch.model.protocol import Locate, PeerError
from ringwatch.model.rings import Member
from ringwatch.model.text import hash_key, natural_key

TIMEOUT = 2
SAMPLE = 8
NEARBY = 256  # members on either side by name, which are likely to be under the same spines


class RingPeers(Protocol):
    """What the rings know of the other members."""

    @property
    def cluster(self) -> MemberList: ...

    def leaf_mates(self, rail: str) -> list[str]: ...


class PortDirectory:
    """Asks members for their ports. Within a round the rails share the answers, and a random sample."""

    def __init__(self, peers: RingPeers, client: FabricClient, rng: random.Random) -> None:
        self.peers = peers
        self._client = client
        self._rng = rng
        self._answers: dict[str, asyncio.Task[dict[str, PortProfile]]] = {}
        self._sample: list[str] | None = None
        self._nearby: tuple[object, list[str]] = None, []

    def begin_round(self) -> None:
        self._answers, self._sample = {}, None

    def sample(self) -> list[str]:
        if self._sample is None:
            self._sample = self._some_of(list(self.peers.cluster.members))
        return self._sample

    def nearby_sample(self) -> list[str]:
        group = self.peers.cluster.members
        if self._nearby[0] is not group:
            names = sorted(group, key=natural_key)
            place = names.index(self.peers.cluster.me.name)
            self._nearby = group, names[max(place - NEARBY, 0) : place + NEARBY]
        return self._some_of(self._nearby[1])

    async def end(self, name: str, rail: str) -> FlowEnd | None:
        """Return a member's port, or None if it does not answer or the port is not usable."""
        if (member := self.peers.cluster.members.get(name)) is None:
            return None
        if name not in self._answers:
            self._answers[name] = asyncio.create_task(self._ask(member))
        port = (await asyncio.shield(self._answers[name])).get(rail)
        return FlowEnd(member, port) if port else None

    async def ip_ends(self, names: Iterable[str], rail: str, own_address: str) -> list[FlowEnd]:
        """Return those of the members' ports that have an address of the same family."""
        ends = await asyncio.gather(*(self.end(name, rail) for name in dict.fromkeys(names)))
        return [
            end
            for end in ends
            if end and is_host_address(end.port.address) and (":" in end.port.address) == (":" in own_address)
        ]

    def _some_of(self, names: Sequence[str]) -> list[str]:
        chosen = self._rng.sample(names, min(len(names), SAMPLE + 1))
        return [name for name in chosen if name != self.peers.cluster.me.name][:SAMPLE]

    async def _ask(self, member: Member) -> dict[str, PortProfile]:
        with contextlib.suppress(PeerError):
            return await self._client.call(member, Locate(), dict[str, PortProfile], TIMEOUT)
        return {}


ROUNDS_PER_RANK, MAX_ROUNDS_UNCHECKED = 4, 40


def election_rank(rail: str, member: str) -> bytes:
    """Of a leaf's nodes, the one with the lowest rank sweeps it."""
    return hash_key(rail, member)


class Election:
    """Decides whether this node tests its leaf's uplinks on one rail: it does if no mate ahead of it can.

    The order is a hash, so it needs no agreement. Two nodes that both test a leaf do no harm.
    """

    def __init__(self, rail: str, leaf: str, directory: PortDirectory) -> None:
        self._rail, self._leaf = rail, leaf
        self._directory = directory
        self._ahead: list[str] | None = None
        self._rounds_left = 0
        self._is_mine = False
        self.faults: tuple[JobFinding, ...] = ()  # of the leaf, as the mate that tests it last reported them

    def ask_again(self) -> None:
        self._rounds_left = 0

    async def is_mine(self) -> bool:
        """Return whether this node tests the leaf. Call it once in each round.

        The node that is next in line asks those ahead of it often, and nodes further back ask seldom.
        """
        peers = self._directory.peers
        rank = functools.partial(election_rank, self._rail)
        own_rank = rank(peers.cluster.me.name)
        ahead = sorted((each for each in peers.leaf_mates(self._rail) if rank(each) < own_rank), key=rank)
        self._rounds_left -= 1
        if self._ahead is None:  # a node that has just learnt its leaf does not know its mates yet
            self._ahead = []
        elif (
            self._rounds_left <= 0 or ahead[:1] != self._ahead[:1] or (self._is_mine and ahead != self._ahead)
        ):
            self._ahead, self._is_mine = ahead, not await self._any_can_test(ahead)
            self._rounds_left = (
                ROUNDS_PER_RANK if self._is_mine else min(ROUNDS_PER_RANK * len(ahead), MAX_ROUNDS_UNCHECKED)
            )
        return self._is_mine

    async def _any_can_test(self, names: Sequence[str]) -> bool:
        for batch in (names[:1], names[1:]):
            ends = await asyncio.gather(*(self._directory.end(name, self._rail) for name in batch))
            ports = [end.port for end in ends if end and end.port.tests_leaf and end.port.leaf == self._leaf]
            self.faults = tuple(fault for port in ports for fault in port.faults)
            if ports:
                return True
        return False


PARTNERS = 3
CANDIDATE_FLOWS = 3  # flows that are traced to a candidate
MATES_TRIED = 3
EAGER_SEARCHES, SEARCH_ROUNDS = 8, 20
MAX_MISSES = 3


class SweepPartners:
    """A sweeper's partners: one node on each of a few other leaves, under the same spines if possible."""

    def __init__(
        self, rail: str, me: FlowEnd, directory: PortDirectory, runner: FlowRunner, rng: random.Random
    ) -> None:
        self._rail, self._me = rail, me
        self._directory, self._runner, self._rng = directory, runner, rng
        self._hops: dict[str, int] = {}  # by partner
        self._misses: dict[str, int] = {}
        self._searches = 0
        self.has_other_leaves = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._hops)

    def note(self, name: str, *, worked: bool) -> None:
        self._misses[name] = 0 if worked else self._misses.get(name, 0) + 1
        if self._misses[name] == MAX_MISSES:
            self._searches = 0

    def is_failing(self, name: str) -> bool:
        return self._misses.get(name, 0) > 0

    async def update(self) -> None:
        """Look for more or better partners: in each round at first, and later seldom."""
        if len(self._hops) == PARTNERS and all(self._rank(*each) == (0, 0) for each in self._hops.items()):
            return
        self._searches += 1
        if self._searches > EAGER_SEARCHES and self._searches % SEARCH_ROUNDS:
            return
        reached = await self._trace_candidates()
        # If nobody is in reach, the fault is at this end. Keep the partners, and so the map.
        if not reached and all(map(self.is_failing, self._hops)):
            return
        kept = {name: hops for name, hops in self._hops.items() if self._misses.get(name, 0) < MAX_MISSES}
        by_leaf: dict[str, tuple[str, int]] = {}
        for name, hops in sorted((kept | reached).items(), key=lambda each: self._rank(*each)):
            by_leaf.setdefault(self._runner.ends[name].port.leaf, (name, hops))
        self._hops = dict(sorted(list(by_leaf.values())[:PARTNERS]))
        self._misses = {name: count for name, count in self._misses.items() if name in self._hops}
        self._runner.ends = {name: self._runner.ends[name] for name in (self._me.member.name, *self._hops)}

    async def mate(self) -> str:
        """Return another node of the sweeper's own leaf, or "" if none answers."""
        mates = self._directory.peers.leaf_mates(self._rail)
        for end in await self._ends(self._rng.sample(mates, min(len(mates), MATES_TRIED))):
            self._runner.ends[end.member.name] = end
            return end.member.name
        return ""

    async def _trace_candidates(self) -> dict[str, int]:
        """Trace a few flows to members on other leaves, and return the hops to each that they reach."""
        directory, me = self._directory, self._me
        failing = [name for name in self._hops if self.is_failing(name)]
        mates = directory.peers.leaf_mates(self._rail)
        names = [
            name for name in (*failing, *directory.nearby_sample(), *directory.sample()) if name not in mates
        ]
        good = {
            self._runner.ends[name].port.leaf
            for name, hops in self._hops.items()
            if name not in failing and hops == SPINE_PATH
        }
        by_leaf: dict[str, FlowEnd] = {}
        # Switches limit their ICMP errors by host, so leaves' own sweepers, which need theirs, come last.
        names.sort(key=functools.partial(election_rank, self._rail), reverse=True)
        for end in await self._ends(names):
            if end.port.leaf not in ("", me.port.leaf, *good):
                by_leaf.setdefault(end.member.name if end.member.name in failing else end.port.leaf, end)
        self.has_other_leaves |= bool(by_leaf)
        ends = {end.member.name: end for end in by_leaf.values()}
        self._runner.ends |= ends
        flows = (
            Flow(me.member.name, name, source)
            for name in ends
            for source in self._rng.sample(SOURCE_PORTS, CANDIDATE_FLOWS)
        )
        paths = await self._runner.trace(flows)
        return {flow.receiver: len(path.hops) for flow, path in paths.items() if path.arrived}

    async def _ends(self, names: Iterable[str]) -> list[FlowEnd]:
        return await self._directory.ip_ends(names, self._rail, self._me.port.address)

    def _rank(self, name: str, hops: int) -> tuple[int, int]:
        """Return a sort key, the best partner first.

        One with no router in between may be on the same switch.
        """
        return self._misses.get(name, 0) >= MAX_MISSES, 0 if hops == SPINE_PATH else 1 if hops else 2
