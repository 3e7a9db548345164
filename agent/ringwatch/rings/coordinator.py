"""Runs one ring: invites the members, relays their offers, judges their reports and sends the result."""

import asyncio
import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ringwatch.model import protocol
from ringwatch.model.backends import BackendSpec, Timing
from ringwatch.model.protocol import Answer, Finish, Invite, PeerError, Prepare, Reply, Request, Run
from ringwatch.model.rings import (
    End,
    Member,
    Obstacle,
    Offer,
    Offers,
    Plan,
    Profile,
    Report,
    Reports,
    Ring,
    SkipReason,
)
from ringwatch.rings.blame.judge import judge
from ringwatch.rings.interfaces import Cluster, PeerClient

# How long to keep trying a busy member, in probe deadlines. Giving up wastes a check's earlier trials.
BUSY_DEADLINES = 4
CALL_OFF_WAIT = 0.5  # seconds; the agent exits on time even if a member hangs
LATE_SHARE = 0.5  # of a deadline; a member that starts later than this makes its partners miss theirs


@dataclass
class Coordinator:
    """Runs one backend's rings for the scheduler, retests and preflight.

    It need not be a member of a ring that it runs.
    """

    network: PeerClient
    cluster: Cluster
    spec: BackendSpec
    timing: Timing
    profile: Callable[[], Profile]
    rng: random.Random

    async def run(self, members: Sequence[Member], rails: Sequence[str], needs: str = "") -> dict[str, Ring]:
        """Run a ring on each rail among the members that can take part, and return the outcomes by rail.

        If `needs` names a member, no ring runs without that member.
        """
        outcomes: dict[str, Ring] = {}
        for batch in self.batches(rails):
            session = _RingSession(self, members, dict.fromkeys(batch), trial=False, needs=needs)
            outcomes |= await session.run()
        return outcomes

    def batches(self, rails: Sequence[str]) -> list[Sequence[str]]:
        """Split the rails into batches that can each share a worker."""
        return [[rail] for rail in rails] if self.spec.one_lane_per_worker else [rails]

    async def run_trial(self, pair: Sequence[str], flow_labels: Mapping[str, int | None]) -> dict[str, Ring]:
        """Run a check's ring of two on each rail. A flow label of None picks a fresh one."""
        members = self.cluster.members
        if gone := [name for name in pair if name not in members]:
            left_out = dict.fromkeys(gone, Obstacle(SkipReason.SILENT, "it has left the cluster"))
            return dict.fromkeys(flow_labels, Ring(left_out=left_out))
        return await _RingSession(self, [members[name] for name in pair], flow_labels, trial=True).run()

    @property
    def busy_timeout(self) -> float:
        """For how many seconds a caller should try again with a member that is busy."""
        return BUSY_DEADLINES * (self.timing.offer + self.timing.run)

    async def back_off(self) -> None:
        """Pause at random, so that two nodes that invite each other do not decline each other for ever."""
        await asyncio.sleep(self.rng.uniform(0.05, 0.5) * self.timing.control)


class _RailRing:
    """What a session has gathered so far for one rail's ring."""

    def __init__(self, flow_label: int) -> None:
        self.flow_label = flow_label
        self.members: list[str] = []
        self.faulted: list[str] = []
        self.left_out: dict[str, Obstacle] = {}
        self.offers: dict[str, Offer] = {}
        self.reports: dict[str, Report] = {}
        self.sent_under_load: dict[str, End] = {}

    def keep(self, names: Sequence[str]) -> None:
        self.members = list(names) if len(names) >= protocol.SMALLEST_RING else []


class _RingSession:
    """One ring's four calls to each member, for rails that share a worker."""

    def __init__(
        self,
        coordinator: Coordinator,
        members: Sequence[Member],
        flow_labels: Mapping[str, int | None],
        *,
        trial: bool,
        needs: str = "",
    ) -> None:
        self._needs = needs
        self._coordinator = coordinator
        self._trial = trial
        self._timing = coordinator.timing
        self._rng = coordinator.rng
        self._id = f"{self._rng.getrandbits(64):016x}"
        self._members = {member.name: member for member in members}
        # A fresh label takes another of the fabric's equal-cost paths. Zero would mean "no label".
        self._rings = {
            rail: _RailRing(label or self._rng.randrange(1, protocol.FLOW_LABELS))
            for rail, label in flow_labels.items()
        }
        self._nodes: dict[str, str] = {}

    async def run(self) -> dict[str, Ring]:
        try:
            waiting = await self._invite()
            await self._prepare()
            await self._run()
            outcomes = {rail: self._outcome(ring) for rail, ring in self._rings.items()}
            await self._finish(waiting, outcomes)
        except (asyncio.CancelledError, Exception):
            # Call the ring off. Waiting for the leases would leave workers on GPUs for minutes.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CALL_OFF_WAIT):
                    await self._finish(self._members, {})
            raise
        return outcomes

    async def _finish(self, names: Iterable[str], outcomes: dict[str, Ring]) -> None:
        finish = Finish(self._id, outcomes)
        await self._call_each(dict.fromkeys(names, finish), type(None), self._timing.control + 1)

    async def _invite(self) -> list[str]:
        """Invite every member, and return those that have reserved a worker."""
        backend = self._coordinator.spec.name
        rails, profile = list(self._rings), self._coordinator.profile()
        invites = {
            name: Invite(
                protocol=protocol.VERSION,
                ring=self._id,
                backend=backend,
                rails=rails,
                guest=name,
                profile=profile,
                trial=self._trial,
            )
            for name in self._members
        }
        answers = await self._call_each(invites, Answer, self._timing.control)
        for rail, ring in self._rings.items():
            by_fabric = defaultdict(list)
            for name, answer in answers.items():
                if isinstance(answer, Obstacle):
                    ring.left_out[name] = answer
                elif rail in answer.accepted and (their_lane := answer.profile.lane(backend, rail)):
                    by_fabric[their_lane.fabric].append(name)
                    ring.faulted += [name] if their_lane.faulted else []
                else:
                    ring.left_out[name] = answer.declined.get(rail, Obstacle(SkipReason.OTHER))
            choices = (names for names in by_fabric.values() if not self._needs or self._needs in names)
            ring.keep(max(choices, key=len, default=[]))
        answered = {name: answer for name, answer in answers.items() if isinstance(answer, Answer)}
        self._nodes = {name: answer.profile.node for name, answer in answered.items()}
        return [name for name, answer in answered.items() if answer.accepted]

    async def _prepare(self) -> None:
        requests = {name: Prepare(self._id, rails) for name, rails in self._rails_by_member().items()}
        replies = await self._call_each(requests, Offers, self._timing.offer + self._timing.control)
        for rail, ring in self._rings.items():
            for name in ring.members:
                reply = replies[name]
                if isinstance(reply, Offers) and rail in reply.offers:
                    ring.offers[name] = reply.offers[rail]
                else:
                    ring.left_out[name] = _obstacle(reply, rail)
            ring.keep(list(ring.offers))

    async def _run(self) -> None:
        seed = self._rng.getrandbits(48)

        def plan(name: str, ring: _RailRing) -> Plan:
            offers = [ring.offers[each] for each in ring.members]
            return Plan(rank=ring.members.index(name), offers=offers, seed=seed, flow_label=ring.flow_label)

        loop = asyncio.get_running_loop()
        start = loop.time()

        async def run_member(name: str, rails: list[str]) -> None:
            request = Run(self._id, {rail: plan(name, self._rings[rail]) for rail in rails})
            reply = await self._call(name, request, Reports, self._timing.run + self._timing.control)
            for rail in rails:
                self._take_report(self._rings[rail], name, reply, rail, waited=loop.time() - start)

        await asyncio.gather(*(run_member(name, rails) for name, rails in self._rails_by_member().items()))

    def _take_report(
        self, ring: _RailRing, name: str, reply: Reports | Obstacle, rail: str, waited: float
    ) -> None:
        report = reply.reports.get(rail) if isinstance(reply, Reports) else None
        if report is None:
            ring.left_out[name] = _obstacle(reply, rail)
            if isinstance(reply, Reports) and rail in reply.sent_under_load:
                ring.sent_under_load[name] = reply.sent_under_load[rail]
            return
        # Time that the worker did not spend was lost before it started. This needs no common clock.
        if report.starved or waited - report.elapsed > self._timing.timeout * LATE_SHARE:
            ring.left_out[name] = Obstacle(SkipReason.STARVED, "its worker started late or was short of CPU")
            report = replace(report, starved=True)
        ring.reports[name] = report

    def _outcome(self, ring: _RailRing) -> Ring:
        spec = self._coordinator.spec
        hops = judge(ring.members, ring.reports, spec, ring.sent_under_load) if ring.members else ()
        faulted = tuple(name for name in ring.faulted if name in ring.members)
        return Ring(
            hops=hops, nodes=self._nodes, left_out=ring.left_out, faulted=faulted, flow_label=ring.flow_label
        )

    def _rails_by_member(self) -> dict[str, list[str]]:
        rails = defaultdict(list)
        for rail, ring in self._rings.items():
            for name in ring.members:
                rails[name].append(rail)
        return rails

    async def _call_each(
        self, requests: Mapping[str, Request], reply: type[Reply], timeout: float
    ) -> dict[str, Reply | Obstacle]:
        calls = (self._call(name, request, reply, timeout) for name, request in requests.items())
        return dict(zip(requests, await asyncio.gather(*calls), strict=True))

    async def _call(
        self, name: str, request: Request, reply: type[Reply], timeout: float
    ) -> Reply | Obstacle:
        try:
            return await self._coordinator.network.call(self._members[name], request, reply, timeout)
        except PeerError as error:
            return Obstacle(SkipReason.SILENT, str(error))


def _obstacle(reply: Offers | Reports | Obstacle, rail: str) -> Obstacle:
    return reply if isinstance(reply, Obstacle) else reply.obstacles.get(rail, Obstacle(SkipReason.OTHER))
