"""Runs the heartbeats and the uplink tests on each of the node's rails, and answers the peers' sweeps."""

import asyncio
import logging
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol, cast

from msgspec.structs import replace

from ringwatch.collectors.ib_switches import InfinibandSwitches
from ringwatch.fabric import udp
from ringwatch.fabric.flows import FabricClient, FlowEnd
from ringwatch.fabric.heartbeat import MIN_PEERS, PEERS, Heartbeat, HeartbeatListener, keep_beating
from ringwatch.fabric.infiniband import InfinibandUplinks
from ringwatch.fabric.partners import Election, PortDirectory, RingPeers
from ringwatch.fabric.responder import Responder, SharedLimits
from ringwatch.fabric.sweep import LeafSweep
from ringwatch.model.catalogue import fabric as causes
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, Limit, PortProfile, UplinkState
from ringwatch.model.findings import Finding
from ringwatch.model.jobs import MAX_FINDINGS, JobFinding, OwnTraffic
from ringwatch.model.node import Location
from ringwatch.model.protocol import FabricRequest, Locate, PeerError, Reply
from ringwatch.model.rings import Member, Result
from ringwatch.model.snapshot import LaneStatus, State
from ringwatch.model.text import first_few, rail_and_device
from ringwatch.topology.rails import Rail

log = logging.getLogger(__name__)

START_WITHIN = 2  # seconds
PHASES = (0.55, 0.75)  # of a round; its rings are over by then
BLOCKED_ROUNDS = 4
RAILS_SHOWN = 8


class Rings(RingPeers, HeartbeatListener, Protocol):
    """What the fabric needs from the rings."""


class UplinkTest(Protocol):
    """Tests one leaf's uplinks."""

    async def round(self) -> LeafStatus: ...

    def restore(self, saved: LeafStatus) -> None: ...

    def clear(self) -> None: ...


class FabricPort(NamedTuple):
    """One of this node's ports, as the fabric's tests need it."""

    device: str
    number: int | None
    leaf: str
    binding: udp.Binding | None  # None without Ethernet and an address
    mtu: int
    is_usable: bool  # it is up, and no ring has found a fault of its own
    rings_pass: bool


def ports_of(
    rails: Iterable[Rail],
    lanes: Iterable[LaneStatus],
    place: Location,
    own_address: str,
    traffic_class: int,
) -> dict[str, FabricPort]:
    """Describe the ports that rings run on, by rail."""
    lanes, ports = list(lanes), {}
    for rail in rails:
        if own := [lane for lane in lanes if lane.rail == rail.name]:
            link = rail.port if rail.is_rdma else rail.interface
            faults = (fault for lane in own for fault in lane.faults)
            states = {lane.state for lane in own}
            ports[rail.name] = FabricPort(
                device=rail.nic.device,
                number=rail.nic.port,
                leaf=place.domain(rail.name),
                binding=_binding(rail, own_address, traffic_class),
                mtu=(rail.interface.mtu_bytes if rail.interface else None) or PortProfile().mtu,
                is_usable=bool(link and link.up) and not any(fault.is_own for fault in faults),
                # A lane with a long interval still reads `ok` for minutes after the rail has failed.
                rings_pass=any(map(_passes, own)) and states <= {State.OK, State.UNKNOWN},
            )
    return ports


def _passes(lane: LaneStatus) -> bool:
    """Whether the lane's latest ring passed. Its state stays `ok` after a failure with no retests."""
    results = (each.result for each in lane.history if each.result is not Result.SKIPPED)
    return lane.state is State.OK and next(results, Result.OK) in (Result.OK, Result.SLOW)


def _binding(rail: Rail, own_address: str, traffic_class: int) -> udp.Binding | None:
    address = rail.address(own_address)
    if rail.nic.link_layer != "Ethernet" or not rail.interface or not address or rail.nic.away:
        return None
    return udp.Binding(
        rail.interface.name, address, traffic_class if rail.is_rdma else 0, rail.interface.index
    )


class _Sockets(NamedTuple):
    responder: Responder
    heartbeat: Heartbeat


class _Leaf:
    """This node's part in testing its leaf on one rail."""

    def __init__(self, election: Election, port: FabricPort, status: LeafStatus | None) -> None:
        self.election = election
        self.key = _leaf_key(port)
        self.test: UplinkTest | None = None
        self.status = status
        self.task: asyncio.Task[None] | None = None

    def own_faults(self) -> tuple[JobFinding, ...]:
        """Return the faults that this node has found."""
        status = self.status
        found = [JobFinding.of(finding_of(each, status)) for each in status.faults] if status else []
        return tuple(found[:MAX_FINDINGS])


def _leaf_key(port: FabricPort) -> object:
    """What a leaf's test depends on. If it changes, the test starts anew."""
    return port.device, port.leaf, port.binding, port.mtu


class FabricService:
    """The fabric as the rest of the agent sees it.

    The daemon runs it, updates its ports and reads its leaves for each snapshot. The server passes it the
    peers' requests.
    """

    def __init__(
        self,
        *,
        peers: Rings,
        network: FabricClient,
        interval: Callable[[], float],
        remembered: Iterable[LeafStatus],
        wall: Callable[[], float],
        rng: random.Random,
        changed: Callable[[], None],
        infiniband: InfinibandSwitches,
        own_traffic: OwnTraffic,
    ) -> None:
        """`interval` returns the shortest ring interval."""
        self._infiniband = infiniband
        self._peers, self._network = peers, network
        self._interval, self._wall, self._rng, self._changed = interval, wall, rng, changed
        self._directory = PortDirectory(peers, self, rng)
        self._limits = SharedLimits(own_traffic)
        self._ports: Mapping[str, FabricPort] = {}
        self._held_rails: Collection[str] = ()
        self._sockets: dict[str, _Sockets] = {}
        self._errors: dict[str, str] = {}  # by rail: why its UDP port cannot be opened
        self._leaves: dict[str, _Leaf] = {}
        self._inactive = {each.rail: each for each in remembered}  # faulty leaves of unused rails

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(keep_beating(lambda: [each.heartbeat for each in self._sockets.values()]))
                await asyncio.sleep(self._rng.uniform(START_WITHIN / 2, START_WITHIN))
                phase = self._rng.uniform(*PHASES)
                while True:
                    await self._round(tasks)
                    interval = self._interval()
                    await asyncio.sleep((phase * interval - self._wall()) % interval)
        finally:
            self.update({})

    def update(self, ports: Mapping[str, FabricPort], *, is_held: bool = False) -> None:
        """Follow the node's ports. A hold stops all traffic, and leaves the faults that were found."""
        self._ports = {} if is_held else ports
        self._held_rails = ports.keys() if is_held else ()
        self._update_sockets(self._ports)
        self._update_leaves(self._ports)

    async def answer(self, request: FabricRequest) -> object:
        """Answer a peer's request, or raise PeerError."""
        if isinstance(request, Locate):
            return {rail: self._profile(rail) for rail, port in self._ports.items() if port.is_usable}
        if request.rail not in self._sockets:
            raise PeerError("it has no UDP port on that rail")
        return await self._sockets[request.rail].responder.answer(request)

    async def call(self, member: Member, request: FabricRequest, reply: type[Reply], timeout: float) -> Reply:
        """Call a member. A call to this agent itself skips the network."""
        if member.name == self._peers.cluster.me.name:
            return cast(Reply, await self.answer(request))
        return await self._network.call(member, request, reply, timeout)

    def statuses(self) -> tuple[LeafStatus, ...]:
        """Return the leaves whose uplinks this node tests."""
        tested = (leaf.status for _, leaf in sorted(self._leaves.items()) if leaf.status)
        held = (_faults_only(each) for rail, each in self._inactive.items() if rail in self._held_rails)
        return *tested, *held

    def saved_states(self) -> tuple[LeafStatus, ...]:
        tested = (leaf.status for leaf in self._leaves.values() if leaf.status and leaf.status.faults)
        return *tested, *self._inactive.values()

    def findings(self) -> list[Finding]:
        return [
            *(finding_of(fault, leaf) for leaf in self.statuses() for fault in leaf.faults),
            *self._blocked(),
        ]

    def leaves_faults(self, *, ask_again: bool) -> list[JobFinding]:
        """Return the faults of this node's leaves, whoever tests them. `ask_again` refreshes them soon."""
        for leaf in self._leaves.values() if ask_again else ():
            leaf.election.ask_again()
        return [
            each for leaf in self._leaves.values() for each in (*leaf.own_faults(), *leaf.election.faults)
        ]

    def clear(self, finding: Finding) -> None:
        def has_it(status: LeafStatus) -> bool:
            found = (finding_of(fault, status) for fault in status.faults)
            return any((each.cause, each.device) == (finding.cause, finding.device) for each in found)

        self._inactive = {rail: each for rail, each in self._inactive.items() if not has_it(each)}
        for leaf in self._leaves.values():
            if leaf.status and has_it(leaf.status):
                leaf.status = None
                if leaf.test:
                    leaf.test.clear()

    def _update_sockets(self, ports: Mapping[str, FabricPort]) -> None:
        for rail, sockets in list(self._sockets.items()):
            if rail not in ports or ports[rail].binding != sockets.responder.listener.binding:
                del self._sockets[rail]
                sockets.responder.close()
                sockets.heartbeat.close()
        self._errors = {}
        for rail, port in ports.items():
            if port.binding and rail not in self._sockets:
                self._open(rail, port.binding)

    def _update_leaves(self, ports: Mapping[str, FabricPort]) -> None:
        for rail, leaf in list(self._leaves.items()):
            if rail not in ports or _leaf_key(ports[rail]) != leaf.key:
                del self._leaves[rail]
                if leaf.task:
                    leaf.task.cancel()
                if leaf.status and leaf.status.faults:
                    self._inactive[rail] = leaf.status
        for rail, port in ports.items():
            if port.leaf and rail not in self._leaves:
                saved = self._inactive.pop(rail, None)
                status = saved if saved and saved.switch == port.leaf else None
                self._leaves[rail] = _Leaf(Election(rail, port.leaf, self._directory), port, status)

    def _open(self, rail: str, binding: udp.Binding) -> None:
        try:
            listener = udp.Listener(binding, self._peers.cluster.me.port)
            try:
                heartbeat = Heartbeat(rail, binding, self._peers)
            except OSError:
                listener.close()
                raise
        except OSError as error:
            self._errors[rail] = error.strerror or str(error)
        else:
            self._sockets[rail] = _Sockets(Responder(listener, self._limits, self._interval()), heartbeat)

    def _profile(self, rail: str) -> PortProfile:
        port = self._ports[rail]
        address = port.binding.address if port.binding and rail in self._sockets else ""
        gets = self._infiniband.mad_port(port.device, port.number)
        return PortProfile(
            address=address,
            mtu=port.mtu,
            leaf=port.leaf,
            tests_leaf=self._can_test(rail) and not (gets and gets.is_refused),
            faults=self._leaves[rail].own_faults() if rail in self._leaves else (),
        )

    def _can_test(self, rail: str) -> bool:
        port, sockets = self._ports[rail], self._sockets.get(rail)
        is_heard = sockets is not None and sockets.heartbeat.mute_rounds < BLOCKED_ROUNDS
        is_infiniband = self._infiniband.mad_port(port.device, port.number) is not None
        return bool(port.leaf) and port.is_usable and (is_heard or is_infiniband)

    def _new_test(self, rail: str) -> UplinkTest:
        port = self._ports[rail]
        if port.binding is None:
            return InfinibandUplinks(
                rail, port.leaf, lambda: self._infiniband.mad_port(port.device, port.number), self._wall
            )
        return LeafSweep(
            rail,
            FlowEnd(self._peers.cluster.me, self._profile(rail)),
            directory=self._directory,
            client=self,
            interval=self._interval(),
            wall=self._wall,
            rng=self._rng,
        )

    async def _round(self, tasks: asyncio.TaskGroup) -> None:
        self._directory.begin_round()
        for rail, leaf in self._leaves.items():
            if leaf.task is None or leaf.task.done():
                leaf.task = tasks.create_task(self._test_leaf(rail, leaf))
        await asyncio.gather(*(self._find_peers(rail, each) for rail, each in self._sockets.items()))

    async def _test_leaf(self, rail: str, leaf: _Leaf) -> None:
        before = leaf.status
        try:
            # A node that has found a fault keeps it, since its successor could not trace a dead uplink.
            is_mine = await leaf.election.is_mine() or bool(before and before.faults)
            if is_mine and self._can_test(rail):
                if leaf.test is None:
                    leaf.test = self._new_test(rail)
                    if before:
                        leaf.test.restore(before)
                leaf.status = await leaf.test.round()
            else:
                leaf.status = self._unreadable_status(rail, before) if is_mine else None
                leaf.test = leaf.test if is_mine else None
        except Exception:
            log.exception("internal error in the test of the uplinks on rail %s", rail)
        if leaf.status != before:
            self._changed()

    def _unreadable_status(self, rail: str, before: LeafStatus | None) -> LeafStatus | None:
        """Return why an InfiniBand leaf cannot be read, as a status, or `before` until it is tried."""
        port = self._ports[rail]
        if (why := self._infiniband.why_unasked(port.device, port.number)) is None:
            return None
        if not why:
            return before
        limit = f"the leaf cannot be read: {why}"
        return LeafStatus(rail=rail, switch=port.leaf, reason=Limit.UNREADABLE, limit=limit)

    async def _find_peers(self, rail: str, sockets: _Sockets) -> None:
        """Give the heartbeat its peers. One is on the same leaf, so that a bad uplink silences no port."""
        if self._sockets.get(rail) is not sockets:  # the rail went away before this task began
            return
        heartbeat, group = sockets.heartbeat, self._peers.cluster.members
        heartbeat.end_round(group)
        if len(heartbeat.peers) >= min(PEERS, len(group) - 1) or not self._ports[rail].is_usable:
            return
        mates = self._peers.leaf_mates(rail)
        names = [self._rng.choice(mates)] if mates and heartbeat.peers.keys().isdisjoint(mates) else []
        names += [name for name in self._directory.sample() if name not in heartbeat.peers]
        wanted = names[: PEERS - len(heartbeat.peers)]
        for end in await self._directory.ip_ends(wanted, rail, sockets.responder.listener.binding.address):
            heartbeat.add(end.member.name, (end.port.address, end.member.port))

    def _blocked(self) -> Iterator[Finding]:
        """Yield one warning for all the ports whose rings pass, and whose UDP does not."""
        reasons = {rail: f"it cannot be opened ({error})" for rail, error in self._errors.items()}
        for rail, (_, heartbeat) in self._sockets.items():
            if heartbeat.mute_rounds >= BLOCKED_ROUNDS and len(self._peers.cluster.members) >= MIN_PEERS:
                reasons[rail] = "no peer answers on it, although rings pass"
        if rails := [rail for rail in reasons if self._ports[rail].rings_pass]:
            names = [rail_and_device(rail, self._ports[rail].device) for rail in rails]
            where = f"UDP port {self._peers.cluster.me.port} on {first_few(names, RAILS_SHOWN)}"
            yield causes.UDP_BLOCKED.found(f"{where}: {reasons[rails[0]]}")


def _faults_only(leaf: LeafStatus) -> LeafStatus:
    """Drop the uplinks that passed, since nothing tests them here any more."""
    bad = (each for each in leaf.uplinks if each.state in (UplinkState.DOWN, UplinkState.LOSSY))
    return replace(leaf, uplinks=tuple(bad))


def finding_of(fault: FabricFault, leaf: LeafStatus) -> Finding:
    """Make a fault's finding. Its device is the switch or uplink, since nothing on this node is at fault."""
    if fault.scope is FabricScope.SPINE:
        what = f"the spine at {fault.link} is {fault.kind}, seen from the uplink of {leaf.switch}"
        return causes.SPINE_FAULT.found(f"{what}: {fault.evidence}", fault.link)
    uplink = f"the uplink from {leaf.switch} to {fault.link}" if fault.link else f"an uplink of {leaf.switch}"
    device = f"{leaf.switch} {fault.link}".strip()
    return causes.UPLINK_FAULT.found(f"{uplink} is {fault.kind}: {fault.evidence}", device)
