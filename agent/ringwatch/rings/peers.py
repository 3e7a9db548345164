"""What the other members answer: which are free, how they are configured, and which refuse calls."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.catalogue.ring import BY_MISMATCH
from ringwatch.model.findings import Finding
from ringwatch.model.node import NodeConfig
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Lane, LaneProfile, Profile, SkipReason
from ringwatch.model.text import first_few
from ringwatch.rings.blame.witnesses import NEIGHBOURS
from ringwatch.rings.interfaces import Cluster, PeerClient
from ringwatch.rings.members import PeerTable, put_last

MAX_ASKED = 64  # with nine nodes in ten busy, this finds two idle ones 99 times in 100
ASKED_AT_ONCE = 8
REMEMBERED_FREE = 8
SHARED_FOR = 0.25  # lanes share a query that is younger than this part of the timeout


@dataclass
class PartnerFinder:
    """Starts one backend's partner queries, and remembers which members were free lately."""

    peer_table: PeerTable
    timeout: float
    rng: random.Random
    network: PeerClient | None = None  # in place of the peer table's own
    lately_free: list[str] = field(default_factory=list)
    _latest: "PartnerQuery | None" = None

    def query(self) -> "PartnerQuery":
        """Return a new query, or one that another lane started a moment ago."""
        now = asyncio.get_running_loop().time()
        if self._latest is None or now - self._latest.started > self.timeout * SHARED_FOR:
            self._latest = PartnerQuery(self, self._candidates())
        return self._latest

    def shares_leaf(self, name: str, rail: str) -> bool:
        return name in self.peer_table.leaf_mates(rail)

    def _candidates(self) -> list[str]:
        """Return whom to ask, in order: a random few, those that were free lately, then more at random."""
        members = self.peer_table.cluster.members
        sample = self.rng.sample(list(members), min(len(members), MAX_ASKED))
        names = [*sample[:ASKED_AT_ONCE], *self.lately_free, *sample[ASKED_AT_ONCE:]]
        return [name for name in dict.fromkeys(names) if name != self.peer_table.cluster.me.name]


def is_alike(lane: Lane, profile: Profile) -> bool:
    """Whether the member has a lane that this one could share a ring with."""
    theirs = profile.lane(lane.backend, lane.rail)
    # A port that is down may no longer show which fabric it is on.
    return theirs is not None and bool(theirs.fabric == lane.fabric or theirs.obstacle or lane.obstacle)


def _with_port_state(lane: LaneProfile, profile: Profile, rail: str) -> LaneProfile:
    """Show a port that is down as such, although its lane names a job or a hold as the obstacle."""
    config = (profile.config.rails or {}).get(rail)
    is_masked = lane.obstacle in (SkipReason.GPU_OWNED, SkipReason.HELD) and config and config.up is False
    return replace(lane, obstacle=SkipReason.PORT_DOWN) if is_masked else lane


class PartnerQuery:
    """Asks a bounded number of members for their lanes: each once, however many lanes use the query."""

    def __init__(self, finder: PartnerFinder, candidates: Sequence[str] = ()) -> None:
        self.started = asyncio.get_running_loop().time()
        self._finder = finder
        self._peer_table = finder.peer_table
        self._candidates = candidates
        self._answers: dict[str, asyncio.Task[Profile | None]] = {}

    async def find_neighbours(self, rail: str) -> None:
        """Search for the leaf's other nodes, if none is known, as when its keepers do not answer."""
        table = self._peer_table
        if table.leaf_mates(rail) or not table.cluster.place.domain(rail):
            return
        unasked = table.unsearched()
        while unasked and len(table.leaf_mates(rail)) < NEIGHBOURS:
            answers = {name: self._answer_of(name) for name in unasked[:MAX_ASKED]}
            await asyncio.wait(answers.values())
            table.searched.update(name for name, answer in answers.items() if answer.result())
            del unasked[:MAX_ASKED]

    def profiles(self) -> dict[str, Profile]:
        """Return the answers so far."""
        done = {name: each for name, each in self._answers.items() if each.done() and not each.cancelled()}
        return {name: profile for name, answer in done.items() if (profile := answer.result())}

    async def free_members(self, lane: Lane, wanted: int) -> dict[str, LaneProfile]:
        """Return at least `wanted` members that are free on this lane, or as many as can be found."""
        free: dict[str, LaneProfile] = {}
        for start in range(0, len(self._candidates), ASKED_AT_ONCE):
            answered = await self.lanes_of(self._candidates[start : start + ASKED_AT_ONCE], lane)
            free |= {name: theirs for name, theirs in answered.items() if theirs.obstacle is None}
            if sum(not theirs.quarantined for theirs in free.values()) >= wanted:
                break
        self._finder.lately_free = list(dict.fromkeys([*free, *self._finder.lately_free]))[:REMEMBERED_FREE]
        return free

    async def lanes_of(self, names: Iterable[str], lane: Lane) -> dict[str, LaneProfile]:
        """Return the matching lane of each of these members that answers and has one."""
        asked = {name: self._answer_of(name) for name in names}
        found = {}
        for name, answer in asked.items():
            profile = await asyncio.shield(answer)
            if profile and is_alike(lane, profile) and (theirs := profile.lane(lane.backend, lane.rail)):
                found[name] = _with_port_state(theirs, profile, lane.rail)
        return found

    def _answer_of(self, name: str) -> asyncio.Task[Profile | None]:
        if name not in self._answers:
            answer = self._peer_table.ask(name, self._finder.timeout, self._finder.network)
            self._answers[name] = asyncio.create_task(answer)
        return self._answers[name]


MAX_SAMPLE = 32
MIN_SAMPLE = 12
SAMPLE_LIFETIME = 3600  # seconds


def enough_to_compare(members: int) -> int:
    """Return how many peers make a fair sample of a cluster of this size."""
    return min(MIN_SAMPLE, (members + 1) // 2)


class _SampledPeer(NamedTuple):
    time: float
    group: str | None
    config: NodeConfig
    cut_off: frozenset[str]  # the rails on which it is down through no fault of its own


class PeerConfigSample:
    """The configs of the peers met lately, which the drift rules compare this node with.

    Partners are chosen at random, so they are a fair sample of the cluster.
    """

    def __init__(self, own_node: str, cluster: Cluster, wall: Callable[[], float], lag: float) -> None:
        """`lag` is how many seconds a peer can take to notice a change on its own node."""
        self._own_node = own_node
        self._cluster = cluster
        self._wall = wall
        self._lag = lag
        self._met: dict[str, _SampledPeer] = {}  # by node, the latest last
        self._own: dict[str, object] = {}
        self._changed_at: dict[str, float] = {}  # by the name of one of this node's values

    def meet(self, profile: Profile) -> None:
        self._met.pop(profile.node, None)
        if profile.node != self._own_node and self._cluster.place.is_in(profile.group):
            lanes = (each for backend in profile.lanes.values() for each in backend.items())
            cut_off = frozenset(rail for rail, lane in lanes if lane.stranded and not lane.unused)
            met = _SampledPeer(self._wall(), profile.group, profile.config, cut_off)
            put_last(self._met, profile.node, met, MAX_SAMPLE)

    def note_own(self, config: NodeConfig) -> None:
        values = _values(config)
        changed = (name for name, value in values.items() if self._own.get(name, value) != value)
        self._changed_at |= dict.fromkeys(changed, self._wall())
        self._own |= values

    def recent(self) -> dict[str, NodeConfig]:
        oldest = self._wall() - SAMPLE_LIFETIME
        return {
            node: met.config
            for node, met in self._met.items()
            if met.time > oldest and self._cluster.place.is_in(met.group)
        }

    def mostly_cut_off(self) -> set[str]:
        """Return the rails on which most peers are down through no fault of their own."""
        nodes = self.recent()
        counts = Counter(rail for node in nodes for rail in self._met[node].cut_off)
        is_enough = len(nodes) >= enough_to_compare(len(self._cluster.members))
        return {rail for rail, count in counts.items() if is_enough and 2 * count > len(nodes)}

    def sample(self) -> dict[str, NodeConfig]:
        """Return the peers to compare this node with, or none until they make a fair sample."""
        current = {node: config for node, config in self.recent().items() if not self._is_outdated(node)}
        return current if len(current) >= enough_to_compare(len(self._cluster.members)) else {}

    def _is_outdated(self, node: str) -> bool:
        """Whether the peer's config predates a change here and differs in it.

        The same change may have been made on every node.
        """
        when, _, config, _ = self._met[node]
        names = [name for name, changed_at in self._changed_at.items() if when < changed_at + self._lag]
        theirs = _values(config) if names else {}
        return any(name in theirs and theirs[name] != self._own[name] for name in names)


def _values(config: NodeConfig) -> dict[str, object]:
    """Return the known values that the drift rules compare."""
    compared = ("gpus", "driver", "nccl", "vbios", "power_limit_watts")
    values: dict[str, object] = {each: getattr(config, each) for each in compared}
    if config.rails is not None:
        values["rails"] = frozenset(config.rails)
        for name, rail in config.rails.items():
            fields = ("up", "mtu", "firmware", "fabric", "qos", "gigabits")
            values |= {f"{name} {each}": getattr(rail, each) for each in fields}
    return {name: value for name, value in values.items() if value not in (None, "")}


# The share of the agents, this one included, that must refuse for a finding. Both halves of a split cluster
# then report it, while a single misconfigured agent is the only one to report.
REFUSING_SHARE = 0.4
NAMES_SHOWN = 3


class Refusals:
    """Reports when many peers refuse this agent's calls, because of a token, a clock or TLS.

    That would otherwise only look like a lack of partners. `RingService` notes here how each call ended.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._errors: dict[str, PeerError | None] = {}  # by member, in the order of the first call

    def note(self, member: str, error: PeerError | None) -> None:
        """Record how a call ended. A member that gave no answer counts neither way."""
        if error and not error.mismatch:
            self._errors.pop(member, None)
            return
        self._errors[member] = error.with_traceback(None) if error else None
        if len(self._errors) > MAX_SAMPLE:
            del self._errors[next(iter(self._errors))]

    def refusers(self) -> list[str]:
        return [name for name, error in self._errors.items() if error and name in self._cluster.members]

    def findings(self) -> list[Finding]:
        members = self._cluster.members
        errors = {name: error for name, error in self._errors.items() if name in members}
        if len(errors) < enough_to_compare(len(members)):
            return []
        found = []
        for mismatch, cause in BY_MISMATCH.items():
            names = [name for name, error in errors.items() if error and error.mismatch is mismatch]
            if len(names) >= REFUSING_SHARE * (len(errors) + 1):
                count = f"{len(names)} of the last {len(errors)} peers that it called"
                found.append(cause.found(f"{count} ({first_few(names, NAMES_SHOWN)}): {errors[names[0]]}"))
        return found
