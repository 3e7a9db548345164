"""Asks every member for its report, in rounds, for `ringwatch ui`.

Viewers read the latest round, so an agent's load does not depend on how many they are.
"""

import asyncio
import contextlib
import logging
import random
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.api.client import AgentClient, RefusedError, StatusClient
from ringwatch.api.messages import (
    ACTIVITY_PATH,
    MEMBERS_PATH,
    REPORT_PATH,
    STATUS_PATH,
    EmptyRequest,
    Members,
    NodeActivity,
    NodeReport,
)
from ringwatch.blocking import wait_for_event
from ringwatch.config.values import Address
from ringwatch.model.protocol import PeerError
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import host_of

log = logging.getLogger(__name__)

# Times are in seconds.
PAUSE, IDLE_PAUSE = 3, 300  # between rounds, with and without a viewer
MEMBERS_PER_SECOND = 400  # a larger cluster gets a longer pause
VIEWER_STAYS = 30  # how long a viewer counts after its last request
MAX_AGE, SLOWEST_MEMBERS_PER_SECOND = 30, 50  # a round is stale after both times together
TIMEOUT, SHORT_TIMEOUT = 5, 3
MAX_CONCURRENT = 256
MAX_REPLY_BYTES = 8 << 20
LISTERS_TRIED = 2  # of the members, and of the first agent's addresses
UNLISTED_KEPT = 3600
REFUSAL_KEPT = 60
SNAPSHOT_KEPT = 2

NEEDS_TOKEN = (
    "their agents want a token. Give `ringwatch ui` the status token, the probe token or the peers' token"
)
NO_ANSWER = "their agents did not answer in time"


class Node(Struct, frozen=True, kw_only=True):
    """What is known of one member. A silent one keeps its name and its last report."""

    member: Member
    name: str
    report: NodeReport | None = None
    heard: float | None = None  # when that report came
    why_silent: str = ""  # empty if the report is of this round
    is_refused: bool = False  # it answers, and does not take the status token
    unlisted_at: float | None = None
    activity: NodeActivity | None = None
    activity_asked: float = 0
    why_no_activity: str = ""  # why `activity` is absent or old

    @property
    def current(self) -> NodeReport | None:
        return None if self.why_silent else self.report


class Fleet(Struct, frozen=True):
    """The result of one round."""

    nodes: Sequence[Node]
    time: float


class StaleError(Exception):
    """There is no round that is recent enough to show. The message says why."""


class Poller:
    """Runs the rounds, and fetches single nodes' snapshots. The page's server calls `fleet` and `snapshot`.

    `first` is the agent that the user has named. After it has listed the members once, any member can list
    them.
    """

    def __init__(
        self,
        first: Address,
        status: StatusClient,
        signer: AgentClient | None = None,
        *,
        pause: float = PAUSE,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._first, self._status, self._signer = first, status, signer
        self._least_pause, self._clock = pause, clock
        self._nodes: dict[str, Node] = {}  # by member
        # The first agent's own entry may have a wildcard address, or one beyond a port forward.
        self._first_as: tuple[str, Member] | None = None
        self._list_error = ""
        self._latest: Fleet | None = None
        self._ended = self._looked = self._valid_from = float("-inf")
        self._has_viewer, self._published = asyncio.Event(), asyncio.Event()
        self._snapshots: dict[str, asyncio.Task[Snapshot | str]] = {}

    async def run(self) -> None:
        while True:
            try:
                await self.poll()
            except Exception:
                log.exception("internal error in asking the agents")  # if it lasts, the page says so
            await asyncio.sleep(self._pause)
            if self._is_idle:
                self._has_viewer.clear()
                await wait_for_event(self._has_viewer, IDLE_PAUSE)

    async def poll(self) -> None:
        """Do one round."""
        await self._list_members()
        waiting = [node for node in self._nodes.values() if node.unlisted_at is None]
        # `pop` takes the silent ones first, as they may hang
        waiting.sort(key=lambda node: bool(node.why_silent))

        async def work() -> None:
            while waiting:
                node = waiting.pop()
                self._nodes[node.member.name] = await self._ask(node)

        await asyncio.gather(*(work() for _ in waiting[:MAX_CONCURRENT]))
        if self._nodes:
            self._latest, self._ended = Fleet(tuple(self._nodes.values()), time.time()), self._clock()
        self._published.set()
        self._published = asyncio.Event()

    async def fleet(self, wait: float) -> Fleet:
        """Return the latest round, or wait that long for a fresh one. Raises StaleError."""
        if self._is_idle:
            self._valid_from = self._clock() - self._pause
        self._looked = self._clock()
        self._has_viewer.set()
        if not self._is_fresh():
            await wait_for_event(self._published, wait)
        if self._latest is None:
            raise StaleError(self._list_error or "the agents are being asked")
        if not self._is_fresh():
            age = time.time() - self._latest.time
            raise StaleError(f"the last answers are {age:.0f} s old, and the agents are being asked again")
        return self._latest

    async def snapshot(self, node: Node) -> Snapshot:
        """Fetch a member's whole snapshot, once for all who view it at about the same time."""
        name = node.member.name

        async def fetch() -> Snapshot | str:
            try:
                return await self._status.read(self._address(node), STATUS_PATH, Snapshot, SHORT_TIMEOUT)
            except PeerError as error:
                return str(error)
            finally:
                asyncio.get_running_loop().call_later(SNAPSHOT_KEPT, self._snapshots.pop, name)

        if node.unlisted_at is not None:
            raise PeerError(node.why_silent)
        if name not in self._snapshots:
            self._snapshots[name] = asyncio.create_task(fetch())
        if isinstance(fetched := await asyncio.shield(self._snapshots[name]), str):
            raise PeerError(fetched)
        return fetched

    @property
    def _pause(self) -> float:
        return max(self._least_pause, len(self._nodes) / MEMBERS_PER_SECOND)

    @property
    def _is_idle(self) -> bool:
        return self._clock() - self._looked > VIEWER_STAYS

    def _is_fresh(self) -> bool:
        if self._latest is None or self._ended < self._valid_from:
            return False
        # The monotonic clock stands still while a laptop sleeps.
        age = max(self._clock() - self._ended, time.time() - self._latest.time)
        return age <= MAX_AGE + len(self._nodes) / SLOWEST_MEMBERS_PER_SECOND

    def _address(self, node: Node) -> Member:
        return self._first_as[1] if self._first_as and self._first_as[0] == node.member.name else node.member

    async def _list_members(self) -> None:
        """Take the list of the first agent that gives one. If none does, the last list stays."""
        problem = ""
        async for lister, is_first in self._listers():
            try:
                listed = await self._status.read(lister, MEMBERS_PATH, Members, SHORT_TIMEOUT)
            except PeerError as error:
                is_refused = isinstance(error, RefusedError)
                advice = "RINGWATCH_STATUS_TOKEN or --status-token-file" if is_refused else "--agent"
                problem = f"{error}; check {advice}"
            else:
                self._first_as = (listed.me, lister) if is_first else self._first_as
                self._take_list(listed)
                self._list_error = ""
                return
        problem = problem or f"the name {self._first.host} has no address; check --agent"
        if not self._list_error:
            log.warning("no agent lists the members: %s", problem)
        self._list_error = problem

    async def _listers(self) -> AsyncIterator[tuple[Member, bool]]:
        """Yield the agents to ask for the member list, each with whether it is the first agent."""
        answering = [node.member for node in self._nodes.values() if node.current]
        if self._first_as and any(member.name == self._first_as[0] for member in answering):
            yield self._first_as[1], True
        for member in answering[:LISTERS_TRIED]:
            yield member, False
        # A name may resolve to every agent, as a headless Service's does.
        addresses: list[str] = []
        with contextlib.suppress(OSError, UnicodeError):
            async with asyncio.timeout(TIMEOUT):
                found = await asyncio.get_running_loop().getaddrinfo(*self._first, type=socket.SOCK_STREAM)
            addresses = list({str(each[4][0]) for each in found})
        for address in random.sample(addresses, min(len(addresses), LISTERS_TRIED)):
            yield Member(str(self._first), address, self._first.port), True

    def _take_list(self, listed: Members) -> None:
        before, self._nodes, now = self._nodes, {}, time.time()
        for member in (*listed.members, *listed.other_groups):
            node = before.pop(member.name, None) or Node(member=member, name="")
            name = node.name if node.report else listed.nodes.get(member.name) or node.name
            self._nodes[member.name] = replace(
                node, member=member, name=name or host_of(member.name), unlisted_at=None
            )
        # Kubernetes takes a dead node off the list, and that must not make the cluster look healthy.
        names = {node.name for node in self._nodes.values()}
        for key, node in before.items():
            since = node.unlisted_at or now
            if node.name not in names and now - since < UNLISTED_KEPT:
                why = "the agents no longer list it as a member"
                self._nodes[key] = replace(node, unlisted_at=since, why_silent=why, is_refused=False)

    async def _ask(self, node: Node) -> Node:
        try:
            report = await self._status.read(self._address(node), REPORT_PATH, NodeReport, TIMEOUT)
        except PeerError as error:
            return replace(node, why_silent=str(error), is_refused=isinstance(error, RefusedError))
        is_same = node.report is not None and node.report.activity == report.activity
        node = replace(
            node, name=report.node, report=report, heard=time.time(), why_silent="", is_refused=False
        )
        if node.why_no_activity == NEEDS_TOKEN:
            is_due = self._clock() - node.activity_asked > REFUSAL_KEPT
        else:
            is_due = not is_same or bool(node.why_no_activity)
        return await self._with_activity(node) if is_due else node

    async def _with_activity(self, node: Node) -> Node:
        """Fetch the jobs and events. A token that signs goes first, since it never crosses the network."""
        node, why = replace(node, activity_asked=self._clock()), NEEDS_TOKEN
        for read in [*([self._signer.post] if self._signer else []), self._status.query]:
            try:
                activity = await read(
                    self._address(node), ACTIVITY_PATH, EmptyRequest(), NodeActivity, SHORT_TIMEOUT
                )
            except RefusedError:
                why = NEEDS_TOKEN
            except PeerError:
                why = NO_ANSWER
            else:
                return replace(node, activity=activity, why_no_activity="")
        return replace(node, why_no_activity=why)
