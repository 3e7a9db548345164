"""A cluster of real RingService objects, joined by the model network and the model fabric."""

import asyncio
import contextlib
import random

import msgspec

from benchmarks.simulator import clock
from benchmarks.simulator.fabric import Fabric
from benchmarks.simulator.health import ModelHealth
from benchmarks.simulator.network import ModelNetwork
from benchmarks.simulator.prober import Exchanges, ModelProber
from ringwatch.model.faults import LaneState
from ringwatch.model.node import EVERY, Location
from ringwatch.model.rings import Member
from ringwatch.rings.blame import witnesses
from ringwatch.rings.service import RingService

MAX_PROBE_BYTES = 512 << 20  # the default setting


class Agent:
    """One simulated agent, and the `Cluster` that its service sees. Tests change its attributes."""

    def __init__(self, site, node, member):
        self.node = node
        self.me = member
        self.members = site.members
        self.place = Location(domains={EVERY: label} if (label := site.layout.label(node)) else {})
        self.clock_offset = 0
        self.frozen_until = 0
        self.max_bytes = MAX_PROBE_BYTES
        self.on_change = lambda _agent: None
        self.prober = ModelProber(node, site.layout.backend, site.layout.rails, site.exchanges)
        self.more_probers = []  # of other backends
        self.health = ModelHealth()
        self.service = None
        self._rng = random.Random(site.rng.random())
        self.network = ModelNetwork(self, site.by_name, self._rng)
        self._state_file = b"[]"
        self._task = None

    def start(self, *, rounds=True):
        """Start the agent. Without `rounds`, it only answers requests."""
        self.network.is_cut = False
        self.service = RingService(
            node=self.me.name,
            cluster=self,
            network=self.network,
            probers=[self.prober, *self.more_probers],
            health=self.health,
            assess=self.health.assess,
            remembered=msgspec.json.decode(self._state_file, type=list[LaneState]),
            max_bytes=self.max_bytes,
            wall=lambda: clock.now() + self.clock_offset,
            rng=self._rng,
            changed=lambda: self.service and self.on_change(self),
        )
        self._task = asyncio.create_task(self.service.run()) if rounds else None

    def remember_passes(self):
        """Give it the state file of an agent that has run for long, in a cluster that was healthy."""
        others = [name for name in self.members if name != self.me.name]
        reached = random.Random(self.node).sample(others, min(witnesses.MAX_REACHED, len(others)))
        lanes = self.prober.lanes().values()
        self._state_file = msgspec.json.encode(
            [LaneState(lane=lane, has_passed=True, reached=reached) for lane in lanes]
        )

    async def stop(self, *, in_order=False):
        """Stop the agent and its workers. Unless it stops `in_order`, no last message reaches its peers."""
        service, self.service = self.service, None
        if service is None:
            return
        self._state_file = msgspec.json.encode(service.saved_states())
        self.network.is_cut = not in_order
        if self._task:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task
        await service.close()

    def freeze(self, seconds):
        self.frozen_until = clock.now() + seconds


class Site:
    """A simulated cluster: its agents, and the fabric between them."""

    def __init__(self, layout, seed=0):
        self.layout = layout
        self.rng = random.Random(seed)
        self.fabric = Fabric(layout.backend, self.rng, layout.noise)
        self.exchanges = Exchanges(self.fabric)
        self.members = {name: Member(name, name, 0) for name in layout.names(seed)}
        self.by_name = {}
        self.agents = [Agent(self, node, member) for node, member in enumerate(self.members.values())]
        self.by_name.update((agent.me.name, agent) for agent in self.agents)

    @contextlib.asynccontextmanager
    async def running(self, *, rounds=True, without=()):
        for agent in self.agents:
            if agent not in without:
                agent.start(rounds=rounds)
        try:
            yield self
        finally:
            await asyncio.gather(*(agent.stop() for agent in self.agents))
