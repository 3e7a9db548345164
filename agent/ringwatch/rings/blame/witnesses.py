"""Chooses the members that a suspect checks itself with, and decides whether a failure proves a fault."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ringwatch.model.faults import Kind, LaneState, Scope
from ringwatch.model.rings import LaneProfile, Result, Ring, SkipReason
from ringwatch.model.text import natural_key

Pair = tuple[str, str]

NEIGHBOURS = 4
MATES_ASKED = 16  # if too few of the neighbours are free and sound
WITNESS_PAIRS = 3
FAR_SHARE = 0.25  # of the way round the list
MIN_FOR_DISTANCE = 9  # in a smaller cluster, names say nothing about the cabling
FAR, NEAR, SAME_DOMAIN = 0, 1, 3  # one member of the same domain is worse than two that are near


class NameCircle:
    """The members in a circle by name, which is a guess at the cabling where the leaves are unknown."""

    def __init__(self, names: Iterable[str]) -> None:
        self.order = sorted(names, key=natural_key)
        self.places = {name: place for place, name in enumerate(self.order)}

    def nearest(self, name: str, count: int) -> list[str]:
        return nearest(self.order, self.places[name], count)


class Topology:
    """What is known of the members' leaves on one rail. `PeerTable` builds it for a check."""

    def __init__(self, domains: Mapping[str, str], circle: NameCircle | None = None) -> None:
        """`circle` has all members, if `domains` has only some."""
        self._circle = circle or NameCircle(domains)
        self._domains = {name: domain for name, domain in domains.items() if domain and name in self}
        self._by_domain = defaultdict(list)
        for name in sorted(self._domains, key=self._circle.places.__getitem__):
            self._by_domain[domains[name]].append(name)

    def __len__(self) -> int:
        return len(self._circle.order)

    def __contains__(self, name: object) -> bool:
        return name in self._circle.places

    def domain(self, name: str) -> str:
        return self._domains.get(name, "")

    def share_leaf(self, one: str, other: str) -> bool:
        """Whether both are known to be in the same domain."""
        return bool(self.domain(one)) and self.domain(one) == self.domain(other)

    def are_apart(self, one: str, other: str) -> bool:
        """Whether both are known to be in different domains."""
        return bool(self.domain(one) and self.domain(other)) and not self.share_leaf(one, other)

    def closeness(self, one: str, other: str) -> int:
        """Estimate how much cabling the two share."""
        if self.domain(one) and self.domain(other):
            return SAME_DOMAIN if self.share_leaf(one, other) else FAR
        size, steps = len(self), abs(self._circle.places[one] - self._circle.places[other])
        return NEAR if size >= MIN_FOR_DISTANCE and min(steps, size - steps) < size * FAR_SHARE else FAR

    def mates(self, name: str, count: int = MATES_ASKED) -> list[str]:
        """Return the nearest other members of its domain."""
        same = self._by_domain.get(self.domain(name), [])
        return nearest(same, same.index(name), count) if same else []

    def neighbours(self, name: str) -> list[str]:
        """Return the nearest members, from the same domain if it has others."""
        return self.mates(name, NEIGHBOURS) or self._circle.nearest(name, NEIGHBOURS)


def nearest(circle: Sequence[str], place: int, count: int) -> list[str]:
    steps = (sign * distance for distance in range(1, len(circle) // 2 + 1) for sign in (1, -1))
    others = (circle[(place + step) % len(circle)] for step in itertools.islice(steps, count))
    return list(dict.fromkeys(others))


def witness_pairs(
    suspect: str,
    free: Iterable[str],
    doubted: Collection[str],
    topology: Topology,
    retest: Sequence[str] = (),
    suits: Callable[[Pair], bool] = bool,
) -> list[Pair]:
    """Return the best few pairs: members not in `doubted`, far from the suspect and from each other.

    The pair in `retest` comes first. The others share as few members as they can, so that one dead witness
    does not spoil them all.
    """
    members = list(free)
    # A witness on its own leaf cannot show that the leaf is cut off, so two from one other leaf are better.
    near = {name: topology.closeness(suspect, name) + topology.share_leaf(suspect, name) for name in members}
    flaws = {
        (one, other): (
            (one in doubted) + (other in doubted),
            near[one] + near[other] + topology.closeness(one, other),
        )
        for one, other in itertools.combinations(members, 2)
        if suits((one, other))
    }
    pairs = [pair for pair in flaws if set(pair) == set(retest)]
    while len(pairs) < min(WITNESS_PAIRS, len(flaws)):
        uses = Counter(name for pair in pairs for name in pair)
        untried = (pair for pair in flaws if pair not in pairs)
        pairs.append(min(untried, key=lambda pair: (uses[pair[0]] + uses[pair[1]], *flaws[pair])))
    return pairs


# A member with one of these has no port to try on the leaf, and so says nothing about the leaf.
NO_PORT = (
    SkipReason.NO_DEVICE,
    SkipReason.NO_ADDRESS,
    SkipReason.NO_GID,
    SkipReason.NO_GPU,
    SkipReason.NO_LIBRARY,
    SkipReason.UNSUPPORTED,
)


def is_sound(lane: LaneProfile) -> bool:
    """Whether the lane is free, and shows no sign of failing."""
    return not (lane.obstacle or lane.faulted or lane.troubled)


class PeerAnswers:
    """What the other members answered a suspect, just before its check."""

    def __init__(
        self, me: str, topology: Topology, answers: Mapping[str, LaneProfile], unlike: Collection[str] = ()
    ) -> None:
        """`answers` holds the matching lane of each member that answered. Those in `unlike` have none."""
        self.me = me
        self.topology = topology
        self.neighbours = {name: answers[name] for name in topology.neighbours(me) if name in answers}
        self.free = {name: lane for name, lane in answers.items() if not lane.obstacle and name in topology}
        self.faulted = {name for name, lane in self.free.items() if lane.faulted}
        self.troubled = {name for name, lane in self.free.items() if lane.troubled}
        self.mtus = [lane.mtu for lane in self.free.values() if lane.mtu]
        portless = {*unlike, *(name for name, lane in answers.items() if lane.obstacle in NO_PORT)}
        known = [name for name in topology.mates(me) if name not in portless]
        self.has_mates = bool(known)  # even if none has answered
        self.mates = {name: answers[name] for name in known if name in answers}

    def is_leaf_mate(self, name: str) -> bool:
        return self.topology.share_leaf(self.me, name)

    @property
    def free_mates(self) -> list[str]:
        """The few mates to try, the likeliest to pass first."""
        free = (name for name in self.mates if name in self.free)
        return sorted(free, key=lambda name: (name in self.faulted, name in self.troubled))[:NEIGHBOURS]

    @property
    def domain_dark(self) -> bool:
        """Whether the ports of all mates that answered are down, as when their switch has no power."""
        return bool(self.mates) and all(lane.obstacle is SkipReason.PORT_DOWN for lane in self.mates.values())


# Equal rail names only suggest that two nodes share a fabric. So a failure is a fault only with proof that
# the link should work. Without proof it is `rail_never_passed`, which blames nobody.
MAX_REACHED = 32  # members that a lane remembers having passed with
REACHED_ASKED = 8  # of those, how many are asked before a check
ENOUGH_REACHED = 16  # partners are random, so this many show that the group is one fabric


def note_reached(saved: LaneState, ring: Ring, me: str) -> None:
    """Remember the members that a hop passed with."""
    for hop in ring.hops_of(me):
        if hop.result in (Result.OK, Result.SLOW):
            peer = hop.partner_of(me)
            saved.has_passed = True
            saved.reached = [*(name for name in saved.reached if name != peer), peer][-MAX_REACHED:]


def is_apart(saved: LaneState) -> bool:
    """Whether the lane's last checks failed with members that it has never reached."""
    fault = saved.own.latest
    return fault is not None and fault.never_worked


def known_pairs_first(
    saved: LaneState, peers: PeerAnswers, doubted: Collection[str], retest: Sequence[str]
) -> list[Pair]:
    """Return witness pairs. Members that the lane has reached come first, since only they prove a fault."""
    known = peers.free.keys() & saved.reached

    def best(min_known: int) -> list[Pair]:
        def suits(pair: Pair) -> bool:
            return len(known.intersection(pair)) >= min_known

        return witness_pairs(peers.me, peers.free, doubted, peers.topology, retest, suits)

    if known and is_apart(saved):  # it is already known to fail with the others
        return best(min(len(known), 2))
    return list(dict.fromkeys([*best(1)[:2], *best(0)]))[: WITNESS_PAIRS + 1]


def unreached_members(saved: LaneState, peers: PeerAnswers) -> list[str]:
    """Return the healthy members that the lane has never reached.

    Once it has reached most of the group, return none: the minority will report the split.
    """
    if not saved.reached or 2 * (_reached_members(saved, peers) + 1) > len(peers.topology):
        return []
    return [name for name in peers.free if name not in saved.reached and name not in peers.faulted]


def is_proven(
    scope: Scope, kind: Kind, failed_with: Collection[str], saved: LaneState, peers: PeerAnswers
) -> bool:
    """Whether there is proof that the lane should work with the members that it has just failed with."""
    lane = saved.lane
    if scope is Scope.UNRESOLVED and not saved.has_passed:
        return False
    return (
        scope is Scope.PATH  # both ends pass with one witness
        or kind is not Kind.DOWN  # the nodes did meet
        or lane.expected
        or lane.is_down  # it has been up
        or any(name in saved.reached for name in failed_with)
        or (saved.own.has_proven(scope) and saved.has_passed)  # an earlier check had other witnesses
        or _works_on_its_leaf(scope, peers)
        or _has_worked_widely(saved, peers)
    )


def _works_on_its_leaf(scope: Scope, peers: PeerAnswers) -> bool:
    """Whether a node on the same leaf proves that the link should work.

    For a `node` fault, any mate that has passed is proof. For another, a mate must be `cut_off`, since a
    leaf's nodes may have passed only with each other.
    """
    return any(mate.has_passed if scope is Scope.NODE else mate.cut_off for mate in peers.mates.values())


def _has_worked_widely(saved: LaneState, peers: PeerAnswers) -> bool:
    """Whether the lane has reached much of the group, although none of those members is free now."""
    if is_apart(saved) or peers.free.keys() & saved.reached:
        return False
    return has_reached_many(saved, peers)


def has_reached_many(saved: LaneState, peers: PeerAnswers) -> bool:
    """Whether it has passed with so many members that the group seems to be one fabric."""
    # The count is 0 if those members have all been replaced, or if the state file does not list them.
    count = _reached_members(saved, peers)
    return saved.has_passed and (count == 0 or count >= min(ENOUGH_REACHED, len(peers.topology) / 2))


def _reached_members(saved: LaneState, peers: PeerAnswers) -> int:
    return sum(name in peers.topology for name in saved.reached)
