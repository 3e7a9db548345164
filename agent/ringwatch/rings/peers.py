"""What this agent knows about the other members.

That is: which are in its group, where they are in the fabric, which are free for a ring, how they are
configured, and which refuse its calls.
"""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.catalogue.ring import BY_MISMATCH
from ringwatch.model.findings import Finding
from ringwatch.model.node import EVERY, Location, NodeConfig
from ringwatch.model.protocol import Hello, PeerError
from ringwatch.model.rings import Lane, LaneProfile, Member, Profile
from ringwatch.model.text import first_few, natural_key
from ringwatch.rings.blame.witnesses import Topology, nearest
from ringwatch.rings.interfaces import Cluster, PeerClient

SECOND_CHANCES = 4  # members of other groups that are asked again in each round
INTRODUCTIONS = 16  # members with unknown domains that are asked in each round


class Group:
    """The `Cluster` that rings use: all members, except those that have named another group."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listed = self._members = cluster.members
        self._name = cluster.place.group
        self.leaves: dict[str, str] = {}  # by rail
        self._outsiders: dict[str, None] = {}  # the one that has not been asked for longest comes first

    @property
    def me(self) -> Member:
        return self._cluster.me

    @property
    def place(self) -> Location:
        """This agent's location. A `domain` setting overrides the leaves that were inferred from subnets."""
        place = self._cluster.place
        if not self.leaves or place.domains.get(EVERY):
            return place
        return replace(
            place, domains=self.leaves | {rail: each for rail, each in place.domains.items() if each}
        )

    @property
    def members(self) -> dict[str, Member]:
        self._follow_cluster()
        return self._members

    def admits(self, name: str, profile: Profile) -> bool:
        """Record the group that a member's profile names, and return whether it is this agent's."""
        self._follow_cluster()
        belongs = self.place.is_in(profile.group)
        # A member whose group is None has not read its label yet, so it stays in the list.
        is_outsider = not belongs and profile.group is not None and name in self._listed
        if is_outsider and name not in self._outsiders:
            self._outsiders[name] = None
            self._rebuild()
        elif belongs and name in self._outsiders:
            del self._outsiders[name]
            self._rebuild()
        return belongs

    def second_chances(self) -> list[Member]:
        """Return the next few members of other groups to ask again, since they may have changed group."""
        self._follow_cluster()
        names = list(itertools.islice(self._outsiders, SECOND_CHANCES))
        for name in names:
            self._outsiders[name] = self._outsiders.pop(name)
        return [self._listed[name] for name in names]

    def _follow_cluster(self) -> None:
        listed, name = self._cluster.members, self.place.group
        if listed is not self._listed or name != self._name:
            kept = self._outsiders if name == self._name else {}
            self._listed, self._name = listed, name
            self._outsiders = {each: None for each in kept if each in listed}
            self._rebuild()

    def _rebuild(self) -> None:
        self._members = {name: each for name, each in self._listed.items() if name not in self._outsiders}


class PeerTable:
    """Keeps each member's domains, and the topology of each rail. `RingService` feeds it every profile."""

    def __init__(self, cluster: Group, network: PeerClient) -> None:
        self.cluster = cluster
        self._network = network
        self._own_domains = cluster.place.domains
        self._domains: dict[str, Mapping[str, str]] = {}  # by member, then rail
        self._topologies: dict[str, Topology] = {}
        self._to_meet: list[str] = []
        self._members_seen: Mapping[str, Member] = {}

    def learn(self, name: str, profile: Profile) -> bool:
        """Record a member's domains, and return whether it is in this agent's group."""
        if not self.cluster.admits(name, profile):
            return False
        if name in self._members() and self._domains.get(name) != profile.domains:
            self._domains[name] = profile.domains
            if self._own_domains or profile.domains:
                self._topologies = {}
        return True

    def topology(self, rail: str) -> Topology:
        members = self._members()
        domains = {**self._domains, self.cluster.me.name: self._own_domains}
        # All rails without labels of their own share one topology.
        key = rail if any(rail in each for each in domains.values()) else EVERY
        if key not in self._topologies:
            labels = {name: domains.get(name, {}) for name in members}
            self._topologies[key] = Topology(
                {name: own.get(key) or own.get(EVERY, "") for name, own in labels.items()}
            )
        return self._topologies[key]

    async def ask(self, name: str, timeout: float, network: PeerClient | None = None) -> Profile | None:
        """Fetch a member's profile. Return None if it does not answer or is in another group."""
        member = self.cluster.members.get(name)
        return await self._greet(member, timeout, network) if member else None

    async def greet_unknown_peers(self, timeout: float) -> None:
        """Ask a few more members for their domains, so that a check seldom has to ask first."""
        chosen = self.cluster.second_chances()
        if self.cluster.place.domains or self.cluster.place.group:
            members = self._members()
            unknown = [name for name in self._to_meet if name not in self._domains] or self.unknown_peers()
            self._to_meet = unknown[INTRODUCTIONS:]
            chosen += [members[name] for name in unknown[:INTRODUCTIONS]]
        await asyncio.gather(*(self._greet(member, timeout) for member in chosen))

    def unknown_peers(self) -> list[str]:
        """Return the members whose domains are unknown.

        The nearest by name, the likeliest neighbours, come first.
        """
        members = self._members()
        if len(self._domains) >= len(members) - 1:
            return []
        circle = sorted(members, key=natural_key)
        others = nearest(circle, circle.index(self.cluster.me.name), len(circle))
        return [name for name in others if name not in self._domains]

    def lacks_neighbours(self, rail: str) -> bool:
        return self.topology(rail).lacks_neighbours(self.cluster.me.name)

    async def _greet(
        self, member: Member, timeout: float, network: PeerClient | None = None
    ) -> Profile | None:
        try:
            profile = await (network or self._network).call(member, Hello(), Profile, timeout)
        except PeerError:
            return None
        return profile if self.learn(member.name, profile) else None

    def _members(self) -> Mapping[str, Member]:
        if self.cluster.place.domains != self._own_domains:
            self._own_domains, self._topologies = self.cluster.place.domains, {}
        members = self.cluster.members
        if members is not self._members_seen:
            self._members_seen, self._topologies = members, {}
            self._to_meet = [name for name in self._to_meet if name in members]
            self._domains = {name: domains for name, domains in self._domains.items() if name in members}
        return members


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
        return self.peer_table.topology(rail).share_leaf(self.peer_table.cluster.me.name, name)

    def _candidates(self) -> list[str]:
        """Return whom to ask, in order: a random few, those that were free lately, then more at random."""
        members = self.peer_table.cluster.members
        sample = self.rng.sample(list(members), min(len(members), MAX_ASKED))
        names = [*sample[:ASKED_AT_ONCE], *self.lately_free, *sample[ASKED_AT_ONCE:]]
        return [name for name in dict.fromkeys(names) if name != self.peer_table.cluster.me.name]


class PartnerQuery:
    """Asks a bounded part of the cluster for its lanes.

    Each member is asked once, however many lanes use the query.
    """

    def __init__(self, finder: PartnerFinder, candidates: Sequence[str] = ()) -> None:
        self.started = asyncio.get_running_loop().time()
        self._finder = finder
        self._peer_table = finder.peer_table
        self._candidates = candidates
        self._answers: dict[str, asyncio.Task[Profile | None]] = {}

    async def find_neighbours(self, rail: str) -> None:
        """Ask members until the rail's neighbours are known.

        Without them, a leaf that is cut off would look like a dead port.
        """
        unknown = self._peer_table.unknown_peers() if self._peer_table.lacks_neighbours(rail) else []
        while unknown and self._peer_table.lacks_neighbours(rail):
            await asyncio.wait([self._answer_of(name) for name in unknown[:MAX_ASKED]])
            del unknown[:MAX_ASKED]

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
            theirs = profile.lane(lane.backend, lane.rail) if profile else None
            # A port that is down may no longer show which fabric it is on.
            if theirs and (theirs.fabric == lane.fabric or theirs.obstacle or lane.obstacle):
                found[name] = theirs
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


class _Met(NamedTuple):
    time: float
    group: str | None
    config: NodeConfig
    cut_off: frozenset[str]  # the rails on which it is down through no fault of its own


class PeerConfigSample:
    """The configs of the peers met lately, which the drift rules compare this node with.

    Partners are chosen at random, so they are a fair sample of the cluster.
    """

    def __init__(self, own_node: str, cluster: Cluster, wall: Callable[[], float], lag: float = 0) -> None:
        """`lag` is how many seconds a peer can take to notice a change on its own node."""
        self._own_node = own_node
        self._cluster = cluster
        self._wall = wall
        self._lag = lag
        self._met: dict[str, _Met] = {}  # by node, the latest last
        self._own: dict[str, object] = {}
        self._changed_at: dict[str, float] = {}  # by the name of one of this node's values

    def meet(self, profile: Profile) -> None:
        self._met.pop(profile.node, None)
        if profile.node != self._own_node and self._cluster.place.is_in(profile.group):
            lanes = (each for backend in profile.lanes.values() for each in backend.items())
            cut_off = frozenset(rail for rail, lane in lanes if lane.stranded and not lane.unused)
            self._met[profile.node] = _Met(self._wall(), profile.group, profile.config, cut_off)
            if len(self._met) > MAX_SAMPLE:
                del self._met[next(iter(self._met))]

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
    values: dict[str, object] = {"gpus": config.gpus, "driver": config.driver, "nccl": config.nccl}
    if config.rails is not None:
        values["rails"] = frozenset(config.rails)
        for name, rail in config.rails.items():
            fields = ("up", "mtu", "firmware", "fabric", "qos")
            values |= {f"{name} {each}": getattr(rail, each) for each in fields}
    return {name: value for name, value in values.items() if value not in (None, "")}


# The share of the agents, this one included, that must refuse for a finding. Both halves of a split cluster
# then report it, while a single misconfigured agent is the only one to report.
REFUSING_SHARE = 0.4
NAMES_SHOWN = 3


class Refusals:
    """Notices when many peers refuse this agent's calls, which would otherwise only look like a lack of
    partners.

    `RingService` notes here how each call ended.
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
