"""Nodes that run the production `JobService` on a virtual clock, over a model of ranks, GPUs and ports."""

import asyncio
import contextlib
import random
from collections import Counter
from enum import Enum
from typing import NamedTuple

import msgspec

from benchmarks.simulator import clock, durations
from ringwatch.api.client import MAX_BODY_BYTES
from ringwatch.config.settings import Settings
from ringwatch.jobs.procfs import TICKS_PER_SECOND, Identity, ProcessDetail, ProcessSummary, Stat, Thread
from ringwatch.jobs.service import JobDependencies, JobService
from ringwatch.model.gpu import Gpu, GpuProcess, GpuReading, GpuUse
from ringwatch.model.jobs import JobState, OwnTraffic
from ringwatch.model.network import BYTES_PER_WORD, RdmaPort, RdmaReading
from ringwatch.model.protocol import JobRequest, PeerError
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Readings

REQUESTS = msgspec.json.Decoder(JobRequest)
COLLECT_INTERVAL = 15
TRAINING_RATE = 10**9  # bytes a second
THREADS, PROXY = 40, 1


class Habits(NamedTuple):
    main_cpu: float = 0  # of a core; at 1 the thread never sleeps
    proxy_spins: bool = False
    io_rate: int = 0
    gpu_busy: float = 0
    gpu_memory: float = 0
    threads: int = THREADS
    state: str = "S"


class Doing(Enum):
    # A framework launches ahead, so its threads look the same whether it trains or waits.
    TRAINS = Habits(main_cpu=1, proxy_spins=True, gpu_busy=1, gpu_memory=0.5)
    WAITS = Habits(main_cpu=1, proxy_spins=True, gpu_busy=1)
    WAITS_ON_NVLINK = Habits(main_cpu=1, gpu_busy=1)
    GAVE_UP = Habits(main_cpu=0.03, threads=THREADS - 1)
    LOST_THREADS = Habits(main_cpu=0.03, threads=THREADS - 4)
    SLEEPS = Habits()
    SAVES = Habits(io_rate=10**8)
    EVALUATES = Habits(main_cpu=1)
    EVALUATES_ON_GPU = Habits(gpu_busy=1, gpu_memory=0.5)
    STOPPED = Habits(state="T")
    GONE = Habits(state="Z")


class Integral:
    """A counter that rises at a rate which can change."""

    def __init__(self):
        self._total, self._rate, self._since = 1, 0, clock.now()

    def set_rate(self, rate):
        self._total, self._rate, self._since = self.read(), rate, clock.now()

    def read(self):
        return int(self._total + self._rate * (clock.now() - self._since))


class ModelRank:
    def __init__(self, pid, gpu, variables, serves):
        self.pid, self.gpu = pid, gpu
        self.identity = Identity(pid, (1,), 0, {key: str(value) for key, value in variables.items()}, serves)
        self._ticks, self._sleeps, self._proxy_ticks, self._proxy_sleeps, self._io = (
            Integral() for _ in range(5)
        )
        self.do(Doing.TRAINS)

    def do(self, doing):
        self.doing, self.habits = doing, doing.value
        self._ticks.set_rate(self.habits.main_cpu * TICKS_PER_SECOND)
        self._sleeps.set_rate(0 if self.habits.main_cpu == 1 else 10)
        self._proxy_ticks.set_rate(self.habits.proxy_spins * TICKS_PER_SECOND)
        self._proxy_sleeps.set_rate(0 if self.habits.proxy_spins else 10)
        self._io.set_rate(self.habits.io_rate)

    def summary(self):
        if self.doing is Doing.GONE:
            return None
        # Each call of a non-blocking communicator has a thread of its own.
        threads = *range(self.habits.threads), *[THREADS + self._ticks.read()] * (self.doing is Doing.TRAINS)
        return ProcessSummary(Stat(self.habits.state, 1, self._ticks.read(), 0, self.pid), threads)

    def detail(self):
        if (summary := self.summary()) is None:
            return None
        proxy = Thread(
            self._proxy_sleeps.read(), self._proxy_ticks.read() // 2, self._proxy_ticks.read() // 2
        )
        return ProcessDetail(
            summary=summary,
            main_ticks=summary.stat.ticks,
            main=Thread(self._sleeps.read(), summary.stat.ticks, 0) if self.habits.main_cpu == 1 else None,
            running={PROXY: proxy} if self.habits.proxy_spins else {},
            is_in_io=False,
            io_bytes=self._io.read(),
            children_ticks=0,
        )


class ModelNode:
    """One agent. It is its own `Processes`, `Cluster` and `JobClient`."""

    def __init__(self, world, number):
        self.world, self.name = world, f"gpu{number:04}"
        self.me = Member(f"{self.name}:19476", "", 19476)
        self.ranks = {}  # by process ID
        self.gpu_changes = {}  # by index: fields of its reading
        self.findings, self.owners, self.workloads = [], [], {}
        self.traffic, self.own_traffic = Integral(), OwnTraffic()
        self.costs = Counter()  # calls and bytes, made and answered; and ranks whose threads were read
        self.stalled_at = None
        self.service, self._task, self._saved = None, None, ()

    @property
    def members(self):
        return self.world.members

    def start(self):
        dependencies = JobDependencies(
            cluster=self,
            network=self,
            processes=self,
            own_traffic=self.own_traffic,
            workloads=lambda _: self.workloads,
            findings=lambda _: self.findings,
            wall=clock.now,
            changed=self._note_stall,
        )
        self.service = JobService(Settings(node_name=self.name), dependencies, self._saved)
        self._task = asyncio.gather(self.service.run(), self._keep_reading())

    async def stop(self):
        """Callers then wait for their whole timeout, as for a node that has lost power."""
        if self.service:
            self._saved, self.service = self.service.saved_states(), None
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    def jobs(self):
        return {each.name: each for each in self.service.statuses()}

    async def identify(self, pid):
        return self.ranks[pid].summary() and self.ranks[pid].identity

    async def summaries(self, started):
        return {pid: self.ranks[pid].summary() for pid in started}

    async def details(self, started):
        self.costs["looks"] += len(started)
        return {pid: self.ranks[pid].detail() for pid in started}

    async def call(self, member, request, reply, timeout):
        callee, body = self.world.by_member[member.name], msgspec.json.encode(request)
        assert len(body) <= MAX_BODY_BYTES
        self.costs.update(calls=1, bytes=len(body))
        try:
            async with asyncio.timeout(timeout):
                await asyncio.sleep(self.world.rng.uniform(*durations.MESSAGE))
                if callee.service is None:
                    await asyncio.Future()
                answer = msgspec.json.encode(await callee.service.answer(REQUESTS.decode(body)))
        except TimeoutError:
            raise PeerError(f"{member.name} did not answer in time") from None
        callee.costs.update(calls=1, bytes=len(body) + len(answer))
        self.costs.update(bytes=len(answer))
        return msgspec.json.decode(answer, type=reply)

    def _note_stall(self):
        if self.stalled_at is None and self.service:
            is_stalled = any(
                each.state is JobState.STALLED and not each.ended for each in self.service.statuses()
            )
            self.stalled_at = clock.now() if is_stalled else None

    async def _keep_reading(self):
        await asyncio.sleep(self.world.rng.uniform(0, COLLECT_INTERVAL))
        while True:
            port = RdmaPort(
                device="mlx5_0", port=1, counters={"port_rcv_data": self.traffic.read() // BYTES_PER_WORD + 1}
            )
            gpus = tuple(map(self._gpu, {rank.gpu: rank for rank in self.ranks.values()}.values()))
            readings = Readings(gpu=GpuReading(gpus=gpus), rdma=RdmaReading(ports=(port,)))
            self.service.update(readings, (), self.owners, "")
            await asyncio.sleep(COLLECT_INTERVAL)

    def _gpu(self, rank):
        habits = rank.habits
        fields = {
            "memory_utilization_ratio": habits.gpu_memory,
            "power_watts": (650 if habits.gpu_memory else 120) + self.world.rng.random(),
            "power_limit_watts": 700,
            "sm_clock_hertz": 1830e6,
        }
        if self.world.stuck_gpu_readings:
            fields |= self.world.stuck_gpu_readings
            habits = Doing.TRAINS.value
        processes = () if rank.doing is Doing.GONE else (GpuProcess(rank.pid),)
        return Gpu(
            index=rank.gpu,
            uuid=f"GPU-{self.name}-{rank.gpu}",
            model="H100",
            use=GpuUse(processes=processes, utilization_ratio=habits.gpu_busy),
            **fields | self.gpu_changes.get(rank.gpu, {}),
        )


class World:
    """A cluster whose agents run inside an `async with` block."""

    def __init__(self, nodes, seed=0, stuck_gpu_readings=None):
        self.rng, self.stuck_gpu_readings = random.Random(seed), stuck_gpu_readings
        self.nodes = [ModelNode(self, number) for number in range(nodes)]
        self.by_member = {node.me.name: node for node in self.nodes}
        self.members = {node.me.name: node.me for node in self.nodes}

    async def __aenter__(self):
        for node in self.nodes:
            node.start()
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(node.stop() for node in self.nodes))


class ModelJob:
    """A Slurm job with a rank on these GPUs of each node. It trains until `play` is called."""

    def __init__(self, nodes, name="4711", gpus=range(8), *, numbered=True, serves=False):
        self.nodes, self.name, self.ranks = nodes, name, []
        for node in nodes:
            node.traffic.set_rate(TRAINING_RATE)
            for gpu in gpus:
                numbers = {"RANK": len(self.ranks), "WORLD_SIZE": len(nodes) * len(gpus)} if numbered else {}
                rank = ModelRank(1000 + len(node.ranks), gpu, {"SLURM_JOB_ID": name, **numbers}, serves)
                node.ranks[rank.pid] = rank
                self.ranks.append(rank)

    def play(self, others=Doing.WAITS, exceptions=None):
        """`exceptions` says, by number, what some ranks do in place of `others`."""
        for node in self.nodes:
            node.traffic.set_rate(TRAINING_RATE if others is Doing.TRAINS else 0)
        for number, rank in enumerate(self.ranks):
            rank.do((exceptions or {}).get(number, others))

    def views(self):
        """The job as each of its nodes with a living agent has it."""
        return [node.jobs().get(self.name) for node in self.nodes if node.service]
