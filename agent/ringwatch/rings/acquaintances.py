"""The traits of the nodes met lately. Partners are drawn by lot, so they are a fair sample of the cluster."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ringwatch.model.rings import Profile
from ringwatch.model.traits import Traits
from ringwatch.rings.surroundings import Cluster

MOST = 32
ENOUGH = 12
LIFETIME = 3600


def enough_to_compare(members: int) -> int:
    """How many peers it takes to stand for a cluster of this size."""
    return min(ENOUGH, (members + 1) // 2)


class _Met(NamedTuple):
    time: float
    group: str | None
    traits: Traits
    cut_off: frozenset[str]  # the rails on which it is down through no fault of its own


class Acquaintances:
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
            self._met[profile.node] = _Met(self._wall(), profile.group, profile.traits, cut_off)
            if len(self._met) > MOST:
                del self._met[next(iter(self._met))]

    def note_own(self, traits: Traits) -> None:
        values = _values(traits)
        changed = (name for name, value in values.items() if self._own.get(name, value) != value)
        self._changed_at |= dict.fromkeys(changed, self._wall())
        self._own |= values

    def recent(self) -> dict[str, Traits]:
        oldest = self._wall() - LIFETIME
        return {
            node: met.traits
            for node, met in self._met.items()
            if met.time > oldest and self._cluster.place.is_in(met.group)
        }

    def mostly_cut_off(self) -> set[str]:
        """The rails on which most peers are down through no fault of their own."""
        nodes = self.recent()
        counts = Counter(rail for node in nodes for rail in self._met[node].cut_off)
        is_enough = len(nodes) >= enough_to_compare(len(self._cluster.members))
        return {rail for rail, count in counts.items() if is_enough and 2 * count > len(nodes)}

    def sample(self) -> dict[str, Traits]:
        """The peers to compare this node with. Empty until they are enough to stand for the cluster."""
        current = {node: traits for node, traits in self.recent().items() if not self._is_outdated(node)}
        return current if len(current) >= enough_to_compare(len(self._cluster.members)) else {}

    def _is_outdated(self, node: str) -> bool:
        """Whether it differs in what has changed here since. The change may have been made everywhere."""
        when, _, traits, _ = self._met[node]
        names = [name for name, changed_at in self._changed_at.items() if when < changed_at + self._lag]
        theirs = _values(traits) if names else {}
        return any(name in theirs and theirs[name] != self._own[name] for name in names)


def _values(traits: Traits) -> dict[str, object]:
    """The known values that the drift rules compare."""
    values: dict[str, object] = {"gpus": traits.gpus, "driver": traits.driver, "nccl": traits.nccl}
    if traits.rails is not None:
        values["rails"] = frozenset(traits.rails)
        for name, rail in traits.rails.items():
            fields = ("up", "mtu", "firmware", "fabric", "qos")
            values |= {f"{name} {field}": getattr(rail, field) for field in fields}
    return {name: value for name, value in values.items() if value not in (None, "")}
