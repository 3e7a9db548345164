"""What a suspect has heard from other members, just before it checks itself."""

from collections.abc import Mapping

from ringwatch.model.rings import LaneProfile, Skip
from ringwatch.rings.blame.witnesses import Topology


class Peers:
    def __init__(self, me: str, topology: Topology, answers: Mapping[str, LaneProfile]) -> None:
        """`answers` holds the matching lane of each member that answered."""
        self.me = me
        self.topology = topology
        self.neighbours = {name: answers[name] for name in topology.neighbours(me) if name in answers}
        self.free = {name: lane for name, lane in answers.items() if not lane.obstacle and name in topology}
        self.faulted = {name for name, lane in self.free.items() if lane.faulted}
        self.mtus = [lane.mtu for lane in self.free.values() if lane.mtu]

    @property
    def leaf_mates(self) -> list[LaneProfile]:
        """The neighbours that are known to share its switch."""
        return [lane for name, lane in self.neighbours.items() if self.is_leaf_mate(name)]

    def is_leaf_mate(self, name: str) -> bool:
        return self.topology.share_leaf(self.me, name)

    @property
    def domain_dark(self) -> bool:
        """Whether the ports of all neighbours in its domain are down, as when their switch has no power."""
        mates = [
            name for name in self.topology.neighbours(self.me) if self.topology.share_domain(self.me, name)
        ]
        dark = [name for name, lane in self.neighbours.items() if lane.obstacle is Skip.PORT_DOWN]
        return self.topology.has_domain(self.me) and len(mates) > 1 and mates == dark
