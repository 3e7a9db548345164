"""Asks a bounded part of the cluster who is free to ring."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterable

from ringwatch.model.rings import Lane, LaneProfile, Profile
from ringwatch.rings.directory import Directory
from ringwatch.rings.surroundings import Cluster

Ask = Callable[[str, float], Coroutine[None, None, Profile | None]]  # a member's name, and a timeout

MOST_ASKED = 64  # with nine nodes in ten busy, that finds two idle ones 99 times in 100
ASKED_AT_ONCE = 8
REMEMBERED_FREE = 8
SHARED_FOR = 0.25  # of the timeout


class Surveyor:
    """Starts one backend's surveys."""

    def __init__(
        self,
        cluster: Cluster,
        directory: Directory,
        timeout: float,
        rng: random.Random,
        ask: Ask | None = None,
    ) -> None:
        self._ask = ask
        self._cluster = cluster
        self._directory = directory
        self._timeout = timeout
        self._rng = rng
        self._lately_free: list[str] = []
        self._latest: Survey | None = None

    def survey(self) -> "Survey":
        """A fresh survey, or one begun a moment ago for another lane."""
        now = asyncio.get_running_loop().time()
        if self._latest is None or now - self._latest.started > self._timeout * SHARED_FOR:
            self._latest = Survey(
                self._directory, self._candidates(), self._lately_free, self._timeout, self._ask
            )
        return self._latest

    def shares_leaf(self, name: str, rail: str) -> bool:
        return self._directory.topology(rail).share_leaf(self._cluster.me.name, name)

    def _candidates(self) -> list[str]:
        """Whom to ask, in order: a random few, then those that were free lately, then more at random."""
        members = self._cluster.members
        sample = self._rng.sample(list(members), min(len(members), MOST_ASKED))
        names = [*sample[:ASKED_AT_ONCE], *self._lately_free, *sample[ASKED_AT_ONCE:]]
        return [name for name in dict.fromkeys(names) if name != self._cluster.me.name]


class Survey:
    """One look at the cluster. Each member is asked once, however many lanes ask."""

    def __init__(
        self,
        directory: Directory,
        candidates: list[str],
        lately_free: list[str],
        timeout: float,
        ask: Ask | None = None,
    ) -> None:
        self.started = asyncio.get_running_loop().time()
        self._directory = directory
        self._ask = ask or directory.ask
        self._candidates = candidates
        self._lately_free = lately_free
        self._timeout = timeout
        self._answers: dict[str, asyncio.Task[Profile | None]] = {}

    async def find_neighbours(self, rail: str) -> None:
        """Ask around until the neighbours are known. Without them, a cut leaf would look like a dead port."""
        strangers = self._directory.strangers() if self._directory.lacks_neighbours(rail) else []
        while strangers and self._directory.lacks_neighbours(rail):
            await asyncio.wait([self._answer_of(name) for name in strangers[:MOST_ASKED]])
            del strangers[:MOST_ASKED]

    async def free_members(self, lane: Lane, wanted: int) -> dict[str, LaneProfile]:
        """At least `wanted` members that could ring on the lane now, if that many can be found."""
        free: dict[str, LaneProfile] = {}
        for start in range(0, len(self._candidates), ASKED_AT_ONCE):
            answered = await self.lanes_of(self._candidates[start : start + ASKED_AT_ONCE], lane)
            free |= {name: theirs for name, theirs in answered.items() if theirs.obstacle is None}
            if sum(not theirs.sidelined for theirs in free.values()) >= wanted:
                break
        self._lately_free[:] = list(dict.fromkeys([*free, *self._lately_free]))[:REMEMBERED_FREE]
        return free

    async def lanes_of(self, names: Iterable[str], lane: Lane) -> dict[str, LaneProfile]:
        """The matching lane of each of these members that answers and has one."""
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
            self._answers[name] = asyncio.create_task(self._ask(name, self._timeout))
        return self._answers[name]
