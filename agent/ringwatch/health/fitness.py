"""Decides whether the node is fit for a job.

It is unfit while it has a critical finding of its own. A finding that other nodes have too, as from a dead
leaf switch or a hot room, is shared and not its own. So the node asks its neighbours and a sample of its
peers what they have.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ringwatch.blocking import wait_for_event
from ringwatch.model.catalogue import drift, network, ring
from ringwatch.model.faults import LeafState
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.health import Fitness
from ringwatch.model.node import NodeConfig
from ringwatch.model.rings import Profile
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted

Key = tuple[str, str]  # a finding's cause and place
Profiles = Sequence[Profile | None]  # None is a member that does not answer

# While the node has one of these findings, links that a job would use are untested.
UNTESTED = {
    ring.RAIL_NEVER_PASSED.name,
    drift.RAIL_SPLIT.name,
    drift.RAIL_DIFFERS.name,
    *(cause.name for cause in ring.BY_MISMATCH.values()),
}

# A switch can cause these. So the rings' checks of the leaf decide whether they are the node's own.
FROM_A_LEAF = {network.IB_PORT_DOWN.name, network.NETDEV_DOWN.name, ring.LINK_DOWN.name}
LEAF_FIX = "Do not drain the node. Other nodes on its leaf fail too, so check that switch first."


def with_leaf_fixes(snapshot: Snapshot, leaves: Mapping[str, LeafState]) -> Snapshot:
    """Replace the advice to drain the node in each finding that a failed leaf explains."""

    def advised(finding: Finding) -> Finding:
        is_the_leafs = finding.cause in FROM_A_LEAF and (
            {leaves.get(rail) for rail in snapshot.rails_of(finding)} == {LeafState.FAILED}
        )
        return replace(finding, fix=LEAF_FIX) if is_the_leafs else finding

    return replace(snapshot, findings=tuple(map(advised, snapshot.findings)))


def fitness(snapshot: Snapshot, shared: Mapping[Key, bool], peers_met: Sequence[NodeConfig]) -> Fitness:
    """Decide the node's fitness: False with a fault of its own, None with a shared fault or a doubt.

    `shared` says whether other nodes have each critical finding too. It lacks a finding until they have
    answered.
    """
    critical = _critical(snapshot)
    own = tuple(each for each in critical if shared.get(_key(each)) is False)
    doubts = (*snapshot.blind_spots(), *_untested(snapshot, peers_met))
    unless_own = None if critical or doubts else True
    return Fitness(
        fit=False if own else unless_own,
        own=own,
        shared=tuple(each for each in critical if shared.get(_key(each))),
        doubts=doubts,
    )


def is_shared(
    finding: Finding, rails: Sequence[str], sample: Profiles, neighbours: Mapping[str, Profiles]
) -> bool:
    """Return whether other nodes have this finding too.

    `rails` are those of the finding's port, and `neighbours` has the nearest members on each. A port's
    finding is shared if each of its rails fails on its leaf or on most of the sample. Any other finding is
    shared if most of the sample has its cause.
    """
    if finding.cause == ring.DOMAIN_FAULT.name:
        return True
    if rails:
        return all(
            _fails_on_leaf(rail, neighbours[rail]) or _is_majority(_votes(rail, sample)) for rail in rails
        )
    answers = [each for each in sample if each]
    if finding.component is Component.GPU:  # A node without GPUs has no vote.
        answers = [each for each in answers if each.config.gpus != 0 or finding.cause in each.critical]
    return _is_majority([finding.cause in each.critical for each in answers])


class FitnessKeeper:
    """Gives the agent the node's fitness, and keeps asking the peers while there is a critical finding."""

    def __init__(
        self,
        ask_sample: Callable[[], Awaitable[Profiles]],
        ask_neighbours: Callable[[str], Awaitable[Profiles]],
        interval: float,
        changed: Callable[[], None],
    ) -> None:
        self._ask_sample = ask_sample
        self._ask_neighbours = ask_neighbours
        self._interval = interval
        self._changed = changed
        self._snapshot: Snapshot | None = None
        self._peers_met: Sequence[NodeConfig] = ()
        self._leaves: Mapping[str, LeafState] = {}
        self._shared: dict[Key, bool] = {}
        self._is_due = asyncio.Event()

    def judge(
        self,
        snapshot: Snapshot,
        peers_met: Sequence[NodeConfig],
        leaves: Mapping[str, LeafState] | None = None,
    ) -> Fitness:
        """Return the fitness by the latest answers. For a new finding, wake `run` to ask the peers.

        `leaves` is what the rings say of each rail's leaf.
        """
        is_changed = self._leaves != (leaves or {})
        self._snapshot, self._peers_met, self._leaves = snapshot, peers_met, leaves or {}
        keys = set(map(_key, _critical(snapshot)))
        self._shared = {key: each for key, each in self._shared.items() if key in keys}
        if keys - self._shared.keys() or (keys and is_changed):
            self._is_due.set()
        return fitness(snapshot, self._by_leaves(snapshot, self._shared), peers_met)

    async def run(self) -> None:
        while True:
            await wait_for_event(self._is_due, self._interval)
            leaves = self._leaves
            await self.ask_now()
            if leaves == self._leaves:
                self._is_due.clear()

    async def ask_now(self) -> Fitness:
        """Ask the peers now, and return the fitness of the latest snapshot."""
        if (snapshot := self._snapshot) is None:
            return Fitness(doubts=("its agent has only just started",))
        shared = await self._compare(snapshot) if _critical(snapshot) else {}
        if not shared.items() <= self._shared.items():
            self._shared |= shared
            self._changed()
        return fitness(snapshot, self._by_leaves(snapshot, shared), self._peers_met)

    def _by_leaves(self, snapshot: Snapshot, shared: Mapping[Key, bool]) -> dict[Key, bool]:
        """Overrule the peers' answers where the rings' checks have tested the leaf itself."""
        result = dict(shared)
        for finding in _critical(snapshot):
            leaves = {self._leaves.get(rail) for rail in snapshot.rails_of(finding)}
            if finding.cause not in FROM_A_LEAF or not leaves:
                continue
            if leaves <= {LeafState.FAILED, LeafState.DOUBTED}:
                result[_key(finding)] = True
            elif LeafState.CHECKING in leaves and not result.get(_key(finding)):
                result.pop(_key(finding), None)
        return result

    async def _compare(self, snapshot: Snapshot) -> dict[Key, bool]:
        """Ask the peers, and return whether each critical finding is shared."""
        rails = {each: snapshot.rails_of(each) for each in _critical(snapshot)}
        names = sorted({name for each in rails.values() for name in each})
        sample, *nearest = await asyncio.gather(self._ask_sample(), *map(self._ask_neighbours, names))
        # On a leaf that is seen to work, neighbours that fail too have faults of their own.
        neighbours = {
            name: () if self._leaves.get(name) is LeafState.WORKS else each
            for name, each in zip(names, nearest, strict=True)
        }
        return {_key(each): is_shared(each, rails[each], sample, neighbours) for each in rails}


def _key(finding: Finding) -> Key:
    return finding.cause, finding.place


def _critical(snapshot: Snapshot) -> list[Finding]:
    return [
        each
        for each in snapshot.findings
        if each.severity is Severity.CRITICAL and each.component is not Component.JOB
    ]


def _untested(snapshot: Snapshot, peers_met: Sequence[NodeConfig]) -> Iterator[str]:
    """Yield the reasons why some links are untested. A rail that no known peer has needs no test."""
    causes = dict.fromkeys(each.cause for each in snapshot.findings if each.cause in UNTESTED)
    yield from (f"it has {cause}" for cause in causes)
    never = {lane.rail for lane in snapshot.lanes} - {lane.rail for lane in snapshot.lanes if lane.has_passed}
    if peers_met:
        never = {rail for rail in never if any(rail in (peer.rails or ()) for peer in peers_met)}
    if never and snapshot.members > 1:
        yield f"no ring has passed yet on {counted(len(never), 'rail')}"


def _votes(rail: str, profiles: Profiles) -> list[bool]:
    """Return whether the rail fails, for each peer that answered and has that rail."""
    return [each.failing[rail] for each in profiles if each and rail in each.failing]


def _is_majority(votes: Sequence[bool]) -> bool:
    return 2 * sum(votes) > len(votes)


def _fails_on_leaf(rail: str, neighbours: Profiles) -> bool:
    """Return whether most neighbours fail on the rail, or exactly half and at least two.

    Half is enough: when neighbours are chosen by name, a leaf's first and last node have only two of their
    four neighbours on that leaf.
    """
    votes = _votes(rail, neighbours)
    return _is_majority(votes) or (sum(votes) > 1 and 2 * sum(votes) == len(votes))
