"""Picks whom a suspect checks itself with."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

Pair = tuple[str, str]

NEIGHBOURS = 4
WITNESS_PAIRS = 3
FAR_SHARE = 0.25  # of the way round the list
LEAST_FOR_DISTANCE = 9  # in a smaller cluster, names say nothing about the cabling
FAR, NEAR, SAME_DOMAIN = 0, 1, 3  # one member of the same domain is worse than two that are near


class Topology:
    """The members in a circle, by domain and then by name, so that near in it is near in the cabling."""

    def __init__(self, domains: Mapping[str, str]) -> None:
        self._domains = domains
        self._order = sorted(domains, key=lambda name: (domains[name], natural_key(name)))
        self._places = {name: place for place, name in enumerate(self._order)}
        self._by_domain = defaultdict(list)
        for name in self._order:
            self._by_domain[domains[name]].append(name)

    def __len__(self) -> int:
        return len(self._order)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def has_domain(self, name: str) -> bool:
        return bool(self._domains[name])

    def share_domain(self, one: str, other: str) -> bool:
        """Members without a label count as one domain."""
        return self._domains[one] == self._domains[other]

    def share_leaf(self, one: str, other: str) -> bool:
        """Whether they are known to."""
        return other in self and self.has_domain(one) and self.share_domain(one, other)

    def lacks_neighbours(self, name: str) -> bool:
        """Whether it has a label that too few other members are known to share."""
        return self.has_domain(name) and len(self._by_domain[self._domains[name]]) <= NEIGHBOURS

    def closeness(self, one: str, other: str) -> int:
        """How much cabling the two may share."""
        if self.share_leaf(one, other):
            return SAME_DOMAIN
        size, steps = len(self._order), abs(self._places[one] - self._places[other])
        return NEAR if size >= LEAST_FOR_DISTANCE and min(steps, size - steps) < size * FAR_SHARE else FAR

    def neighbours(self, name: str) -> list[str]:
        """The nearest members, from the same domain if it has others."""
        mates = self._by_domain[self._domains[name]]
        if self.has_domain(name) and len(mates) > 1:
            return nearest(mates, mates.index(name), NEIGHBOURS)
        return nearest(self._order, self._places[name], NEIGHBOURS)


def nearest(circle: Sequence[str], place: int, count: int) -> list[str]:
    steps = (sign * distance for distance in range(1, len(circle) // 2 + 1) for sign in (1, -1))
    others = (circle[(place + step) % len(circle)] for step in itertools.islice(steps, count))
    return list(dict.fromkeys(others))


def natural_key(name: str) -> list[str]:
    """Sorts gpu9 before gpu10, and 10.0.0.9 before 10.0.0.10."""
    return [part.zfill(8) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def witness_pairs(
    suspect: str,
    free: Iterable[str],
    doubted: Collection[str],
    topology: Topology,
    retest: Sequence[str] = (),
    suits: Callable[[Pair], bool] = bool,
) -> list[Pair]:
    """The best few pairs: of members not in doubt, far from the suspect and from each other.

    The pair that it failed with before comes first. The others share as few members as they can, so
    that one dead witness does not spoil them all.
    """
    members = list(free)
    near = {name: topology.closeness(suspect, name) for name in members}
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
