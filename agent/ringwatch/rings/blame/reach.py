"""What a lane has really reached, and whether a failure is therefore a fault or a matter of the set-up.

Equal rail names are only a guess that two nodes share a fabric. So a failure is a fault only with proof
that the link should work. Without proof it is `rail_never_passed`, which blames nobody.
"""

from collections.abc import Collection, Sequence

from ringwatch.model.faults import Kind, LaneMemory, Scope
from ringwatch.model.rings import Result, Ring, Skip
from ringwatch.rings.blame import witnesses
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.witnesses import Pair

KEPT = 32
ASKED = 8  # of those, before a check
ENOUGH = 16  # partners are drawn by lot, so this many show that the group is one fabric
ARRIVED = (Result.OK, Result.SLOW)


def note(memory: LaneMemory, ring: Ring, me: str) -> None:
    """Remember the members that a hop passed with."""
    for hop in ring.hops_of(me):
        if hop.result in ARRIVED:
            peer = hop.receiver if hop.sender == me else hop.sender
            memory.has_passed = True
            memory.reached = [*(name for name in memory.reached if name != peer), peer][-KEPT:]


def is_apart(memory: LaneMemory) -> bool:
    fault = memory.own.pending or memory.own.fault
    return fault is not None and fault.never_worked


def witness_pairs(
    memory: LaneMemory, peers: Peers, doubted: Collection[str], retest: Sequence[str]
) -> list[Pair]:
    """Put the pairs with a member that it has reached first, since only those can prove a fault."""
    known = peers.free.keys() & memory.reached

    def best(least_known: int) -> list[Pair]:
        def suits(pair: Pair) -> bool:
            return len(known.intersection(pair)) >= least_known

        return witnesses.witness_pairs(peers.me, peers.free, doubted, peers.topology, retest, suits)

    if known and is_apart(memory):  # failing with the others is no news
        return best(min(len(known), 2))
    return list(dict.fromkeys([*best(1)[:2], *best(0)]))[: witnesses.WITNESS_PAIRS + 1]


def strangers(memory: LaneMemory, peers: Peers) -> list[str]:
    """The sound members that it has never reached. None once it has reached most: the rest will speak up."""
    if not memory.reached or 2 * (_count(memory, peers) + 1) > len(peers.topology):
        return []
    return [name for name in peers.free if name not in memory.reached and name not in peers.faulted]


def is_proven(
    scope: Scope, kind: Kind, failed_with: Collection[str], memory: LaneMemory, peers: Peers
) -> bool:
    """Whether there is proof that the lane should work with the members that it has just failed with."""
    lane, standing = memory.lane, memory.own.fault
    if scope is Scope.UNRESOLVED and not memory.has_passed:
        return False
    return (
        scope is Scope.PATH  # both ends pass with one witness
        or kind is not Kind.DOWN  # the nodes did meet
        or lane.expected
        or (lane.obstacle is not None and lane.obstacle.reason is Skip.PORT_DOWN)  # it has been up
        or any(name in memory.reached for name in failed_with)
        or (
            standing is not None
            and standing.scope is scope
            and not standing.never_worked
            and memory.has_passed
        )
        or _works_on_its_leaf(scope, peers)
        or _has_worked_widely(memory, peers)
    )


def _works_on_its_leaf(scope: Scope, peers: Peers) -> bool:
    """A leaf's nodes may pass with each other and never beyond, so for a leaf only a mate's proof counts."""
    return any(mate.has_passed if scope is Scope.NODE else mate.cut_off for mate in peers.leaf_mates)


def _has_worked_widely(memory: LaneMemory, peers: Peers) -> bool:
    """For when none of the members that it has reached can be tried now."""
    if is_apart(memory) or peers.free.keys() & memory.reached:
        return False
    return is_wide(memory, peers)


def is_wide(memory: LaneMemory, peers: Peers) -> bool:
    """Whether it has passed with so many members that the group seems to be one fabric."""
    # None are left if they have all been replaced, or if the state file is from before they were kept.
    count = _count(memory, peers)
    return memory.has_passed and (count == 0 or count >= min(ENOUGH, len(peers.topology) / 2))


def _count(memory: LaneMemory, peers: Peers) -> int:
    return sum(name in peers.topology for name in memory.reached)
