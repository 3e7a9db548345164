"""Connects a job's nodes without a server.

A hash of the job's name picks one member as its registrar, and each node of the job joins that member. The
registrar gathers the nodes' digests through a tree, so no agent makes more than a few calls for any job. The
same calls hand out its last verdict. If it dies, the nodes join the next member in the hash's order.
"""

import asyncio
import contextlib
import heapq
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Protocol

from msgspec.structs import replace

from ringwatch.blocking import wait_for_event
from ringwatch.jobs.stalls import StallJudge
from ringwatch.model.jobs import JobId, JobVerdict, RankState, merged
from ringwatch.model.protocol import Gather, Gathered, JobRequest, Join, PeerError, Reply
from ringwatch.model.rings import Member
from ringwatch.model.text import hash_key, natural_key

log = logging.getLogger(__name__)

FAN_OUT = 8
LEVEL_TIMEOUT = 2  # seconds, for each level of the tree
MAX_PERIOD, MIN_PERIOD = 30, 0.5
CANDIDATES = 4  # registrars that a node tries, in order
LOST_PERIODS = 2  # without a word from the registrar
MAX_JOBS = 256  # of which one agent is the registrar
SILENT_ASKED = 16  # in each gathering
MAX_LIST_BYTES = 128 << 10  # of a job's nodes; with the rest of a request, that fits a peer's limit


class JobClient(Protocol):
    async def call(self, member: Member, request: JobRequest, reply: type[Reply], timeout: float) -> Reply:
        """Return the reply of a member, which may be this agent, or raise PeerError."""


class MemberList(Protocol):
    @property
    def me(self) -> Member: ...

    @property
    def members(self) -> Mapping[str, Member]: ...


def gathering_period(stall_time: float) -> float:
    return min(max(stall_time / 4, MIN_PERIOD), MAX_PERIOD)


def registrars_of(job: JobId, cluster: MemberList) -> list[str]:
    if job.is_local:
        return [cluster.me.name]

    def rank(name: str) -> bytes:
        return hash_key(str(job), name)

    return heapq.nsmallest(CANDIDATES, {*cluster.members, cluster.me.name}, key=rank)


class Gatherer:
    """Passes a `Gather` down the tree, and merges the answers."""

    def __init__(self, cluster: MemberList, client: JobClient) -> None:
        self._cluster, self._client = cluster, client

    async def gather(self, request: Gather, alone: Sequence[str] = ()) -> Gathered:
        """Ask `request.members` through a tree, and the members in `alone` directly."""
        size = max(math.ceil(len(request.members) / FAN_OUT), 1)
        branches = [request.members[start : start + size] for start in range(0, len(request.members), size)]
        branches += [[name] for name in alone]
        return joined(await asyncio.gather(*(self._ask(request, *each) for each in branches)))

    async def _ask(self, request: Gather, head: str, *rest: str) -> Gathered:
        cluster, levels = self._cluster, 1 + math.ceil(math.log(len(rest) + 1, FAN_OUT))
        if member := cluster.me if head == cluster.me.name else cluster.members.get(head):
            with contextlib.suppress(PeerError):
                branch = replace(request, members=list(rest))
                return await self._client.call(member, branch, Gathered, levels * LEVEL_TIMEOUT)
        return Gathered(silent=[head], is_partial=bool(rest))


def joined(parts: Sequence[Gathered]) -> Gathered:
    return Gathered(
        digest=merged(each.digest for each in parts),
        silent=[name for each in parts for name in each.silent],
        left=[name for each in parts for name in each.left],
        followers=sum(each.followers for each in parts),
        is_partial=any(each.is_partial for each in parts),
        lacks_nodes=any(each.lacks_nodes for each in parts),
    )


class Registry:
    """The jobs of which this agent is the registrar. `JobService` passes it each `Join`."""

    def __init__(self, cluster: MemberList, gatherer: Gatherer, stall_time: float) -> None:
        self._cluster, self._gatherer, self._stall_time = cluster, gatherer, stall_time
        self._jobs: dict[JobId, _Registration] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def join(self, request: Join) -> None:
        if request.job not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:
                raise PeerError(f"it is the registrar of {MAX_JOBS} jobs already")
            me = self._cluster.me.name
            self._jobs[request.job] = _Registration(request.job, me, self._gatherer, self._stall_time)
            self._tasks.add(task := asyncio.create_task(self._follow(request.job)))
            task.add_done_callback(self._tasks.discard)
        self._jobs[request.job].add(request)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, job: JobId) -> None:
        try:
            await self._jobs[job].run()
        except Exception:
            log.exception("internal error in following job %s", job)
        finally:
            del self._jobs[job]


class _Registration:
    """One job at its registrar."""

    def __init__(self, job: JobId, me: str, gatherer: Gatherer, stall_time: float) -> None:
        self._job, self._me, self._gatherer = job, me, gatherer
        self._period = gathering_period(stall_time)
        self._judge = StallJudge(stall_time)
        self._nodes: dict[str, str] = {}  # by member
        self._silent: dict[str, None] = {}  # the next to be asked first
        self._verdict: JobVerdict | None = None
        self._has_new_nodes = False
        self._joined = asyncio.Event()

    def add(self, request: Join) -> None:
        self._nodes |= request.others | {request.member: request.node}
        self._silent.pop(request.member, None)
        self._has_new_nodes = True
        self._joined.set()

    async def run(self) -> None:
        """Gather until the job has ended, or its nodes follow another registrar."""
        was_news = False
        while True:
            if self._joined.is_set():
                await asyncio.sleep(self._period / 5)  # for more nodes to join
                self._joined.clear()
            were_silent = len(self._silent)
            gathered = await self._gather()
            if gathered.is_partial:
                if len(self._silent) <= were_silent:  # no new silent node explains it, so pause
                    await asyncio.sleep(self._period / 5)
                continue  # the next tree leaves out the node that broke this one
            digest, before = gathered.digest, self._verdict
            if not gathered.followers or digest.count() == digest.count(RankState.GONE):
                if gathered.followers and not self._joined.is_set():
                    await self._gather(has_ended=True)
                if not self._joined.is_set():
                    return
                continue
            silent = sorted((self._nodes[name] for name in self._silent), key=natural_key)
            self._verdict = verdict = self._judge.judge(digest, silent, _now())
            is_news = not before or (before.state, before.waiting_for) != (verdict.state, verdict.waiting_for)
            # A new verdict goes out at once, but one that keeps changing must not keep the nodes busy.
            pause = (self._period / 5 if was_news else 0) if is_news else self._period
            was_news = is_news
            await wait_for_event(self._joined, min(pause, self._judge.due_in))

    async def _gather(self, *, has_ended: bool = False) -> Gathered:
        asked_again = list(self._silent)[:SILENT_ASKED]
        request = Gather(
            job=self._job,
            registrar=self._me,
            members=[name for name in self._nodes if name not in self._silent],
            verdict=self._verdict,
            nodes=_fitting(self._nodes) if self._has_new_nodes else None,
            has_ended=has_ended,
        )
        self._has_new_nodes = False
        gathered = await self._gatherer.gather(request, asked_again)
        for name in asked_again:
            self._silent.pop(name, None)
        if not self._joined.is_set():  # one that has left may have joined again meanwhile
            left = set(gathered.left)
            self._nodes = {name: node for name, node in self._nodes.items() if name not in left}
        self._silent |= dict.fromkeys(name for name in gathered.silent if name in self._nodes)
        is_undelivered = request.nodes is not None and gathered.is_partial
        self._has_new_nodes |= bool(gathered.left) or gathered.lacks_nodes or is_undelivered
        return gathered


def _fitting(nodes: Mapping[str, str]) -> dict[str, str]:
    sizes = itertools.accumulate(len(f'"{member}":"{node}",') for member, node in nodes.items())
    return dict(each for each, size in zip(nodes.items(), sizes, strict=True) if size <= MAX_LIST_BYTES)


def _now() -> float:
    return asyncio.get_running_loop().time()


class Membership:
    """This node's connection to one job's registrar. Each `LocalJob` has one."""

    def __init__(self, job: JobId, node: str, cluster: MemberList, client: JobClient, period: float) -> None:
        self._job, self._node, self._cluster, self._client = job, node, cluster, client
        self._period = period
        self._candidates: tuple[object, list[str]] = None, []
        self._tried_at = -math.inf
        self._registrar = ""
        self._others: dict[str, str] = {}  # the job's nodes by member, if this is one of the few to keep them
        self.heard_at = -math.inf
        self.nodes: tuple[str, ...] = ()

    def accepts(self, request: Gather) -> bool:
        """Return whether the request is from this node's registrar, and if so take its list of nodes."""
        if request.registrar != self._registrar:
            return False
        self.heard_at = _now()
        if request.nodes:
            self.nodes = tuple(sorted(set(request.nodes.values()), key=natural_key))
            # A few nodes tell a new registrar of the others, so that it knows of those that are silent.
            is_keeper = self._cluster.me.name in heapq.nsmallest(CANDIDATES, request.nodes)
            self._others = request.nodes if is_keeper else {}
        return True

    async def keep_up(self) -> None:
        """Join a registrar if none has been heard from. Return to the first choice when it is back."""
        cluster, now = self._cluster, _now()
        if self._candidates[0] is not cluster.members:
            self._candidates = cluster.members, registrars_of(self._job, cluster)
        candidates = self._candidates[1]
        is_heard = now - self.heard_at <= LOST_PERIODS * self._period + 2 * LEVEL_TIMEOUT
        if is_heard and self._registrar in candidates:
            candidates = candidates[: candidates.index(self._registrar)]
        if not candidates or now - self._tried_at < LOST_PERIODS * self._period:
            return
        self._tried_at, me = now, cluster.me
        for member in [cluster.members.get(name, me) for name in candidates]:
            with contextlib.suppress(PeerError):
                request = Join(self._job, me.name, self._node, self._others)
                await self._client.call(member, request, NoneType, LEVEL_TIMEOUT)
                self._registrar = member.name
                return
