"""A simulated cluster for the cluster's page: snapshots, and the reports that real agents make of them."""

import asyncio
import contextlib
import ipaddress
import time
from collections import Counter

import msgspec
from aiohttp import web
from msgspec.structs import replace

from ringwatch.api.messages import (
    ACTIVITY_PATH,
    MEMBERS_PATH,
    REPORT_PATH,
    STATUS_PATH,
    Members,
)
from ringwatch.config.values import Address
from ringwatch.fleet.poll import Fleet, Node
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, Uplink, UplinkState
from ringwatch.model.findings import Component
from ringwatch.model.gpu import Gpu
from ringwatch.model.health import Cable, DeviceIdentity, Fitness
from ringwatch.model.history import Event, EventKind, Silence
from ringwatch.model.jobs import JobState, JobStatus
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import RailStatus
from ringwatch.server.auth import offers_token
from ringwatch.views.report import node_activity, node_report
from tests.labs.snapshots import lane, snapshot

FIRST, PORT = ipaddress.ip_address("127.1.0.1"), 19476
GPUS = 8


class Simulated:
    """Node `n` is `gpu000n`. On rail `r` it is on the leaf `leaf-B-r`, where B counts blocks of nodes."""

    def __init__(self, size, on_a_leaf=8, rails=8, port=PORT):
        self.now, self.on_a_leaf, self.rails = time.time(), on_a_leaf, rails
        self.members = [Member(f"{FIRST + n}:{port}", str(FIRST + n), port) for n in range(size)]
        self.snapshots = [self._healthy(n) for n in range(size)]
        self.events = [[] for _ in range(size)]
        self.silent = set()

    def _healthy(self, n):
        block, place = divmod(n, self.on_a_leaf)
        rails = [
            RailStatus(
                name=f"rail{r}", matched_by="name", device=f"mlx5_{r}", port=1, domain=f"leaf-{block}-{r}"
            )
            for r in range(self.rails)
        ]
        gpus = [
            Gpu(index=g, uuid=f"GPU-{n:08x}-{g}", model="H100", serial=f"165{n:07}{g}") for g in range(GPUS)
        ]
        uplinks = tuple(
            Uplink(f"10.9.{block}.{u}", UplinkState.OK) for u in range(min(self.on_a_leaf // 2, 16))
        )
        return snapshot(
            node=f"gpu{n:04}",
            member=self.members[n].name,
            time=self.now,
            gpus=gpus,
            rails=tuple(rails),
            lanes=tuple(lane(rail=each.name, device=each.device) for each in rails),
            neighbors=tuple(
                Cable(device=r.device, switch=r.domain, switch_port=f"swp{place + 1}") for r in rails
            ),
            leaves=tuple(
                LeafStatus(rail=r.name, switch=r.domain, uplinks=uplinks) for r in rails if not place
            ),
            parts=(
                *(DeviceIdentity(device=g.uuid, component=Component.GPU, serial=g.serial) for g in gpus),
                *(
                    DeviceIdentity(device=r.device, component=Component.RDMA, serial=f"MT{n:05}X{r.name[4:]}")
                    for r in rails
                ),
            ),
        )

    def change(self, n, **fields):
        self.snapshots[n] = replace(self.snapshots[n], **fields)

    def find(self, n, cause, evidence="evidence", device="", *, age=300, shared=False):
        found = replace(CATALOGUE[cause].found(evidence, device), since=self.now - age)
        self.change(n, findings=(*self.snapshots[n].findings, found))
        if shared:
            self.change(n, fitness=Fitness(shared=(*self.snapshots[n].fitness.shared, found)))
        self.record(n, EventKind.FINDING, evidence, age, cause=cause, severity=found.severity, device=device)

    def record(self, n, kind, text, age, **fields):
        self.events[n].append(Event(kind=kind, text=text, time=self.now - age, **fields))

    def run_job(self, name, numbers, state=JobState.RUNNING, detail=""):
        job = JobStatus(job=name, nodes=tuple(f"gpu{n:04}" for n in numbers), state=state, detail=detail)
        for n in numbers:
            self.change(n, jobs=(*self.snapshots[n].jobs, job))
            if state is JobState.STALLED:
                self.find(n, "job_stalled", f"job {name} has stalled: {detail}", name, age=140)

    def silence(self, n, reason):
        self.change(n, silence=Silence(reason=reason, since=self.now - 7200, until=self.now + 79200))
        self.record(n, EventKind.SILENCE, reason, 7200, until=self.now + 79200)

    def break_uplink(self, n):
        first, *others = self.snapshots[n].leaves
        link = first.uplinks[1].link
        fault = FabricFault(scope=FabricScope.UPLINK, kind=UplinkState.DOWN, link=link, evidence="")
        self.change(n, leaves=(replace(first, faults=(fault,)), *others))
        evidence = f"the uplink from {first.switch} to {link} is down: 6 of 6 flows over it lost every packet"
        self.find(n, "uplink_fault", evidence, f"{first.switch} {link}", age=9000)

    def troubled(self):
        """One of each kind of trouble. It needs four blocks."""
        block = self.on_a_leaf
        self.find(2, "link_down", "rdma on rail3 is down: gpu0002 failed with gpu0011 and gpu0019", "mlx5_3")
        for n in range(2 * block, 3 * block):
            evidence = "rdma on rail5 is down: other nodes on leaf-2-5 fail too"
            self.find(n, "domain_fault", evidence, "mlx5_5", age=1500, shared=True)
        self.break_uplink(block)
        self.find(5, "xid_fatal", "Xid 79: GPU has fallen off the bus", "GPU-00000005-6", age=20000)
        self.find(5, "node_drained", "ringwatch has drained the node for xid_fatal; it is unfit", age=19900)
        self.find(block + 3, "link_flaky", "4 of its last 30 hops failed", "mlx5_1", age=50000)
        self.silence(block + 3, "new transceiver, ticket 4711")
        self.silent.add(3 * block + 1)
        self.run_job(
            "88213", range(4), JobState.STALLED, "31 ranks have waited for 4 min for rank 19 on gpu0002"
        )
        self.run_job("88190", range(block + 4, 2 * block))
        return self

    def activity(self, n):
        return node_activity(self.snapshots[n], self.events[n])

    def report(self, n):
        return node_report(self.snapshots[n], hash(self.activity(n)))

    def fleet(self):
        """What a poller would have, had it heard the silent nodes earlier."""
        nodes = [
            Node(
                member=member,
                name=self.snapshots[n].node,
                report=self.report(n),
                heard=self.now - 240 * (n in self.silent),
                why_silent=f"the agent at {member.name} did not answer within 5 s" * (n in self.silent),
                activity=self.activity(n),
            )
            for n, member in enumerate(self.members)
        ]
        return Fleet(nodes, self.now)

    def application(self, token=None):
        """One server for all nodes, which knows each by the address that was called. It counts `calls`."""
        self.calls, self.hung, self.unlisted = Counter(), set(), set()
        self.apart = []  # the members of other groups

        def members(n):
            listed = [each for number, each in enumerate(self.members) if number not in self.unlisted]
            own = [each for each in listed if each not in self.apart]
            return Members(self.members[n].name, own, {}, self.apart)

        replies = {
            MEMBERS_PATH: members,
            REPORT_PATH: self.report,
            ACTIVITY_PATH: self.activity,
            STATUS_PATH: lambda n: self.snapshots[n],
        }

        async def handle(request):
            n = int(ipaddress.ip_address(request.transport.get_extra_info("sockname")[0])) - int(FIRST)
            self.calls[n, request.path] += 1
            if n in self.hung:
                await asyncio.Future()
            if n in self.silent:
                request.transport.abort()
            if token and request.path == ACTIVITY_PATH and not offers_token(request, [token]):
                raise web.HTTPUnauthorized
            return web.Response(body=msgspec.json.encode(replies[request.path](n)))

        app = web.Application()
        app.add_routes(web.get(path, handle) for path in replies)
        return app

    @contextlib.asynccontextmanager
    async def serving(self, token=None):
        """Each node listens on a loopback address of its own. Beyond a few, use a namespace of your own."""
        runner = web.AppRunner(
            self.application(token), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            for host in [each.address for each in self.members] if len(self.members) < 64 else ["0.0.0.0"]:
                await web.TCPSite(runner, host, self.members[0].port, backlog=1024).start()
            yield Address(str(FIRST), self.members[0].port)
        finally:
            await runner.cleanup()
