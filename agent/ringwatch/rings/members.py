"""Which members are in this agent's group, and which share its leaves.

No agent knows where all the others are. Each leaf has a few *keepers*, members that a hash of the leaf's name
picks. An agent introduces itself to the keepers of its leaves, and they answer with the leaf's other nodes.
It then introduces itself to those. So its calls and its memory depend on its leaves, not on the cluster.
"""

import asyncio
import bisect
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from ringwatch.model.node import EVERY, Location, Switch
from ringwatch.model.protocol import Hello, Introduce, Introduction, PeerError
from ringwatch.model.rings import Member, Profile
from ringwatch.rings.blame.witnesses import NameCircle, Topology
from ringwatch.rings.interfaces import Cluster, PeerClient

OUTSIDERS_RECHECKED = 4  # members of other groups that are asked again in each round
GROUP_QUESTIONS = 16  # members whose group is unknown that are asked in each round

KEEPERS = 2
KEEPERS_TRIED = 8  # the next ones stand in for those that do not answer
INTRODUCTIONS = 64  # at once
# In rounds. Introductions are repeated, since a keeper or a mate forgets them when it restarts.
KEEPER_REFRESH, MATE_REFRESH, LONGEST_RETRY = 80, 240, 32

MAX_MATES, MAX_KEPT, MAX_RECENT = 256, 512, 128  # the members whose places are remembered
MAX_SEARCHED = 256

T = TypeVar("T")


class OwnGroup:
    """The `Cluster` that rings use: all members, except those that have named another group."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listed = self._members = cluster.members
        self._name = cluster.place.group
        self.leaves: dict[str, str] = {}  # by rail, from the subnets
        self.switches: dict[str, Switch] = {}  # by rail
        self._outsiders: dict[str, None] = {}  # the one that has not been asked for longest comes first

    @property
    def me(self) -> Member:
        return self._cluster.me

    @property
    def place(self) -> Location:
        """This agent's location. A `domain` setting overrides the leaves that were inferred from subnets."""
        place = self._cluster.place
        domains = place.domains
        if self.leaves and not domains.get(EVERY):
            domains = self.leaves | {rail: each for rail, each in domains.items() if each}
        return Location(domains=domains, switches=self.switches, group=place.group)

    @property
    def listed(self) -> dict[str, Member]:
        """The members of all groups."""
        return self._cluster.members

    @property
    def members(self) -> dict[str, Member]:
        self._follow_cluster()
        return self._members

    def admits(self, name: str, profile: Profile) -> bool:
        """Record the group that a member's profile names, and return whether it is this agent's."""
        self._follow_cluster()
        belongs = self._cluster.place.is_in(profile.group)
        # A member whose group is None has not read its label yet, so it stays in the list.
        is_outsider = not belongs and profile.group is not None and name in self._listed
        if is_outsider and name not in self._outsiders:
            self._outsiders[name] = None
            self._rebuild()
        elif belongs and name in self._outsiders:
            del self._outsiders[name]
            self._rebuild()
        return belongs

    def outsiders_to_recheck(self) -> list[Member]:
        """Return the next few members of other groups to ask again, since they may have changed group."""
        self._follow_cluster()
        names = list(itertools.islice(self._outsiders, OUTSIDERS_RECHECKED))
        for name in names:
            self._outsiders[name] = self._outsiders.pop(name)
        return [self._listed[name] for name in names]

    def _follow_cluster(self) -> None:
        listed, name = self._cluster.members, self._cluster.place.group
        if listed is not self._listed or name != self._name:
            kept = self._outsiders if name == self._name else {}
            self._listed, self._name = listed, name
            self._outsiders = {each: None for each in kept if each in listed}
            self._rebuild()

    def _rebuild(self) -> None:
        self._members = {name: each for name, each in self._listed.items() if name not in self._outsiders}


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())


# Both orders are cached by value, so that a new list with the same members is not sorted again.
@functools.lru_cache(maxsize=2)
def _hash_circle(names: tuple[str, ...]) -> list[str]:
    return sorted(names, key=lambda name: (_hash(name), name))


@functools.lru_cache(maxsize=2)
def _name_circle(names: tuple[str, ...]) -> NameCircle:
    return NameCircle(names)


def _leaf_keys(place: Location) -> set[str]:
    """Return every name and ID of the node's leaves. Without LLDP it knows only a label or a subnet."""
    seen = (key for switch in place.switches.values() for key in switch.ids or [switch.name])
    return {*seen, *place.domains.values()} - {""}


def _shared_part(own: Location, other: Location) -> Location | None:
    """Return the other node's place on the rails where the two share a leaf, or None if there is none."""
    rails = {*own.domains, *own.switches, *other.domains, *other.switches}
    shared = [rail for rail in rails if own.domain(rail) and own.domain_of(other, rail) == own.domain(rail)]
    if not shared:
        return None
    return Location(
        domains={rail: label for rail in shared if (label := other.label(rail))},
        switches={rail: other.switches[rail] for rail in shared if rail in other.switches},
        group=other.group,
    )


def put_last(store: dict[str, T], name: str, value: T, most: int) -> None:
    """Store the value as the newest, and drop the oldest if there are more than `most`."""
    store.pop(name, None)
    store[name] = value
    if len(store) > most:
        del store[next(iter(store))]


class PeerTable:
    """Knows the places of this agent's leaf mates, and of a few other members.

    `RingService` feeds it every profile, and calls `meet_leaves` once a round.
    """

    def __init__(self, cluster: OwnGroup, network: PeerClient, profile: Callable[[], Profile]) -> None:
        self.cluster = cluster
        self.network = network
        self.searched: set[str] = set()  # those of `unsearched` that have answered
        self._profile = profile
        self._place = cluster.place
        self._members_seen: Mapping[str, Member] = {}
        self._circle: Sequence[str] = ()
        self._mates: dict[str, Location] = {}
        self._kept: dict[str, Location] = {}  # for the nodes of other leaves, as their keeper
        self._recent: dict[str, Location] = {}
        self._mates_by_rail: dict[str, list[str]] = {}
        self._round = 0
        self._next_introduction: dict[str, int] = {}  # the round, by member
        self._unanswered: dict[str, int] = {}  # introductions in a row
        self._outdated: set[str] = set()  # the members that know an earlier place of this agent's
        self._group_known: set[str] = set()
        self._to_ask: list[str] = []

    def learn(self, name: str, profile: Profile) -> bool:
        """Record a member's place, and return whether it is in this agent's group."""
        if self._place.group and profile.group is not None:
            self._group_known.add(name)
        if not self.cluster.admits(name, profile):
            return False
        self._note(name, profile.place)
        return True

    def leaf_mates(self, rail: str) -> list[str]:
        """Return the other members that are known to share the leaf, sorted by name."""
        self._members()
        if rail not in self._mates_by_rail:
            place, own = self._place, self._place.domain(rail)
            mates = (name for name, theirs in self._mates.items() if place.domain_of(theirs, rail) == own)
            self._mates_by_rail[rail] = sorted(mates) if own else []
        return self._mates_by_rail[rail]

    def leaf_of(self, name: str, rail: str) -> str:
        self._members()
        theirs = self._place if name == self.cluster.me.name else self._place_of(name)
        return self._place.domain_of(theirs, rail) if theirs else ""

    def topology(self, rail: str) -> Topology:
        circle = _name_circle(tuple(self._members()))
        places = {**self._kept, **self._recent, **self._mates, self.cluster.me.name: self._place}
        return Topology({name: self._place.domain_of(each, rail) for name, each in places.items()}, circle)

    def keepers(self, key: str) -> Iterator[Member]:
        """Yield the members that keep the list for this key, and then those that stand in for them."""
        members = self._members()
        self._circle = circle = self._circle or _hash_circle(tuple(self.cluster.listed))
        start = bisect.bisect(circle, _hash(key), key=_hash)
        names = (circle[(start + step) % len(circle)] for step in range(len(circle)))
        return itertools.islice((members[name] for name in names if name in members), KEEPERS_TRIED)

    def unsearched(self) -> list[str]:
        """Return the members that a search for leaf mates has yet to hear from, the nearest by name first."""
        nearest = _name_circle(tuple(self._members())).nearest(self.cluster.me.name, MAX_SEARCHED)
        return [name for name in nearest if name not in self.searched]

    async def ask(self, name: str, timeout: float, network: PeerClient | None = None) -> Profile | None:
        """Fetch a member's profile. Return None if it does not answer or is in another group."""
        member = self.cluster.members.get(name)
        return await self._greet(member, timeout, network) if member else None

    async def sort_out_groups(self, timeout: float) -> None:
        """Ask a few more members for their group, if this agent is in one."""
        chosen, members = self.cluster.outsiders_to_recheck(), self._members()
        if self._place.group:
            self._to_ask = self._to_ask or self._of_unknown_group()
            names, self._to_ask = self._to_ask[:GROUP_QUESTIONS], self._to_ask[GROUP_QUESTIONS:]
            chosen += [members[name] for name in names if name in members]
        await asyncio.gather(*(self._greet(member, timeout) for member in chosen))

    async def meet_leaves(self, timeout: float) -> None:
        """Make the introductions that are due: to the keepers, and then to the mates that they name."""
        self._round += 1
        for _ in ("keepers", "mates"):
            if due := self._due_introductions():
                profile = self._profile()
                await asyncio.gather(*(self._introduce(each, profile, timeout) for each in due))

    def answer(self, request: Introduce) -> Introduction:
        """Remember the caller's place, and name the members that are known to share a leaf with it."""
        caller, place, found = request.member, request.profile.place, {}
        if (
            caller in self._members()
            and caller != self.cluster.me.name
            and self.learn(caller, request.profile)
        ):
            if caller in self._mates:  # this reply introduces this agent, so no call is needed
                self._next_introduction[caller] = self._round + MATE_REFRESH
                self._unanswered.pop(caller, None)
            else:
                put_last(self._kept, caller, place, MAX_KEPT)
            for name, theirs in (*self._kept.items(), *self._mates.items()):
                if name != caller and (shared := _shared_part(place, theirs)):
                    found[name] = shared
        return Introduction(self._profile(), dict(list(found.items())[-MAX_MATES:]))

    def _of_unknown_group(self) -> list[str]:
        """Return the members of unknown group. Each agent has its own order, to spread the calls."""
        me = self.cluster.me.name
        return sorted(self._members().keys() - self._group_known - {me}, key=lambda name: _hash(name + me))

    def _due_introductions(self) -> list[Member]:
        members, wanted = self._members(), {*self._mates, *self._outdated}
        for key in _leaf_keys(self._place):
            answering = 0
            for keeper in self.keepers(key):
                wanted.add(keeper.name)
                answering += keeper.name not in self._unanswered
                if answering == KEEPERS:
                    break
        wanted.discard(self.cluster.me.name)
        for store in (self._next_introduction, self._unanswered):
            for name in store.keys() - wanted:
                del store[name]
        due = (name for name in sorted(wanted) if self._next_introduction.get(name, 0) <= self._round)
        return [members[name] for name in due if name in members][:INTRODUCTIONS]

    async def _introduce(self, member: Member, profile: Profile, timeout: float) -> None:
        name, request = member.name, Introduce(self.cluster.me.name, profile)
        self._outdated.discard(name)
        try:
            reply = await self.network.call(member, request, Introduction, timeout)
        except PeerError:
            reply = None
        if reply and self.learn(name, reply.profile):
            self._unanswered.pop(name, None)
            rounds = MATE_REFRESH if name in self._mates else KEEPER_REFRESH
            for mate, place in reply.mates.items():
                if self._place_of(mate) is None:  # never overwrite a place with a second-hand one
                    self._note(mate, place)
                elif mate not in self._mates and len(self._mates) < MAX_MATES:
                    self._outdated.add(mate)  # the places disagree, so ask it
        else:
            self._unanswered[name] = self._unanswered.get(name, 0) + 1
            rounds = min(2 ** (self._unanswered[name] - 1), LONGEST_RETRY)
        if profile.place == self._place:
            self._next_introduction[name] = self._round + rounds

    async def _greet(
        self, member: Member, timeout: float, network: PeerClient | None = None
    ) -> Profile | None:
        try:
            profile = await (network or self.network).call(member, Hello(), Profile, timeout)
        except PeerError:
            return None
        return profile if self.learn(member.name, profile) else None

    def _place_of(self, name: str) -> Location | None:
        return self._mates.get(name) or self._recent.get(name) or self._kept.get(name)

    def _note(self, name: str, place: Location) -> None:
        if name not in self._members() or name == self.cluster.me.name or self._mates.get(name) == place:
            return
        if name in self._kept:
            self._kept[name] = place
        if self._mates.pop(name, None):
            self._mates_by_rail = {}
        if len(self._mates) < MAX_MATES and _shared_part(self._place, place):
            self._mates[name], self._mates_by_rail = place, {}
        else:
            put_last(self._recent, name, place, MAX_RECENT)

    def _members(self) -> Mapping[str, Member]:
        """Return the members, after following any change in them or in this agent's place."""
        members, place = self.cluster.members, self.cluster.place
        if members is not self._members_seen:
            self._members_seen, self._circle, self._mates_by_rail = members, (), {}
            self.searched.intersection_update(members)
            self._outdated.intersection_update(members)
            self._group_known.intersection_update(self.cluster.listed)
            for store in (self._mates, self._kept, self._recent):
                for name in [name for name in store if name not in members]:
                    del store[name]
        if place != self._place:
            known = {**self._recent, **self._kept, **self._mates}
            self._group_known = self._group_known if place.group == self._place.group else set()
            self._outdated |= self._next_introduction.keys() - self._unanswered.keys()
            self._place, self._mates, self._mates_by_rail = place, {}, {}
            self._next_introduction, self.searched = {}, set()
            for name, theirs in known.items():
                self._note(name, theirs)
        return members
