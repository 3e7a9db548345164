"""Watches the jobs on this node's GPUs, and touches none of them. Start here to follow a stall."""

import asyncio
import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from ringwatch.config.settings import Settings
from ringwatch.jobs.local import LocalJob
from ringwatch.jobs.procfs import Processes
from ringwatch.jobs.ranks import RankWatch, job_of, started_its_peers
from ringwatch.jobs.registry import (
    Gatherer,
    JobClient,
    MemberList,
    Membership,
    Registry,
    gathering_period,
    joined,
)
from ringwatch.jobs.traffic import Traffic
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.model.jobs import (
    Digest,
    JobFinding,
    JobId,
    JobState,
    JobStatus,
    JobVerdict,
    OwnTraffic,
    RankState,
    Stall,
)
from ringwatch.model.node import Owner
from ringwatch.model.protocol import Gather, Gathered, JobRequest, Join, Reply
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Readings
from ringwatch.model.text import ThrottledWarning
from ringwatch.topology.rails import Rail

log = logging.getLogger(__name__)

MAX_SCAN_PERIOD, MIN_SCAN_PERIOD = 15, 1  # seconds between two scans of the ranks
MIN_SAMPLE_WAIT = 1.5  # seconds for which a scan may wait for the probes to pause
MAX_PROCESSES = 128
UNLISTED_SCANS = 3  # NVML drops a dying process before it has ended
STALE_PERIODS, STALE_SECONDS = 6, 20  # a verdict expires after these two together
GONE_SECONDS = 60  # plus the stall time: then a job that is not paused forgets a rank that ended
STARTING_SECONDS = 60
ENDED_SECONDS, MAX_ENDED = 7 * 24 * 3600, 16  # how long, and how many, ended jobs with a stall are kept


class JobDependencies(NamedTuple):
    """What `JobService` needs from the rest of the agent. The daemon and the simulator each provide it."""

    cluster: MemberList
    network: JobClient
    processes: Processes
    own_traffic: OwnTraffic
    workloads: Callable[[Iterable[str]], Mapping[str, str]]  # of these pods, as far as they are known
    findings: Callable[[bool], Sequence[JobFinding]]  # of this node and its leaves; True refreshes
    wall: Callable[[], float]
    changed: Callable[[], None]


class JobService:
    """Sorts the GPUs' processes into jobs, reads their ranks, and exchanges digests and verdicts with peers.

    The daemon runs it, gives it the readings, and takes its jobs for each snapshot.
    """

    def __init__(self, settings: Settings, dependencies: JobDependencies, ended: Iterable[JobStatus]) -> None:
        self._node, self._stall_time = settings.node, settings.stall_time
        self._deps = dependencies
        self._now = asyncio.get_running_loop().time
        self._scan_period = min(max(self._stall_time / 8, MIN_SCAN_PERIOD), MAX_SCAN_PERIOD)
        self._period = gathering_period(self._stall_time)
        burst = 1.5 * max(self._scan_period, settings.collect_interval)
        self._traffic = Traffic(dependencies.own_traffic, settings.sysfs, burst)
        self._gatherer = Gatherer(dependencies.cluster, self)
        self._registry = Registry(dependencies.cluster, self._gatherer, self._stall_time)
        self._warn = ThrottledWarning(log)
        self._gpus: GpuReading | None = None
        self._listed: dict[int, Gpu] = {}  # the processes that NVML last listed
        self._owners: Sequence[Owner] = ()
        self._processes: dict[int, RankWatch] = {}
        self._jobs: dict[JobId, LocalJob] = {}
        self._ended = list(ended)
        self._has_processes = asyncio.Event()
        self._starts_until = self._now() + STARTING_SECONDS

    async def run(self) -> None:
        try:
            while True:
                if not (self._listed or self._jobs):
                    self._has_processes.clear()
                    await self._has_processes.wait()
                due, before = self._now() + self._scan_period, self._shown()
                try:
                    await self._scan()
                except Exception:
                    log.exception("internal error in watching the jobs")
                if self._shown() != before:
                    self._deps.changed()
                await asyncio.sleep(max(due - self._now(), self._scan_period / 2))
        finally:
            await self._registry.close()

    def update(
        self, readings: Readings, rails: Sequence[Rail], owners: Sequence[Owner], own_address: str
    ) -> None:
        now, self._owners = self._now(), owners
        if readings.gpu is not self._gpus:
            self._note_gpus(readings.gpu, now)
        if self._listed or self._jobs:
            self._has_processes.set()
            self._traffic.note(readings, rails, own_address, now)

    def statuses(self) -> tuple[JobStatus, ...]:
        """Return the jobs that have ranks here, and then those that stalled and have ended."""
        oldest = self._deps.wall() - ENDED_SECONDS
        ended = (each for each in self._ended if (each.ended or 0) > oldest)
        return *(self._jobs[each].status() for each in sorted(self._jobs)), *ended

    def saved_states(self) -> tuple[JobStatus, ...]:
        """Return the jobs that have stalled. A reboot would end them, so they are saved as ended."""
        stalled = ((each, each.last_stall) for each in self.statuses() if each.last_stall)
        return tuple(_as_ended(job, stall, job.ended or stall.until or stall.since) for job, stall in stalled)

    def findings(self) -> list[Finding]:
        return [finding for job in self._jobs.values() for finding in job.findings()]

    async def answer(self, request: JobRequest) -> Gathered | None:
        """Answer a peer's request, or raise PeerError."""
        if isinstance(request, Join):
            self._registry.join(request)
            return None
        own = self._own_part(request)
        return joined([own, await self._gatherer.gather(request)]) if request.members else own

    async def call(self, member: Member, request: JobRequest, reply: type[Reply], timeout: float) -> Reply:
        """Call a member. A call to this agent itself skips the network."""
        if member.name == self._deps.cluster.me.name:
            return cast(Reply, await self.answer(request))
        return await self._deps.network.call(member, request, reply, timeout)

    def _shown(self) -> object:
        return self.statuses(), self.findings()

    def _note_gpus(self, reading: GpuReading | None, now: float) -> None:
        self._gpus = reading
        if reading:
            self._listed = _gpus_by_process(reading.gpus)
            if not self._listed:
                self._starts_until = 0
            for job in self._jobs.values():
                job.note_gpus(reading.gpus, now)
        for pid, process in self._processes.items():
            process.note_gpu(self._listed.get(pid) if reading else None)

    def _own_part(self, request: Gather) -> Gathered:
        job, now = self._jobs.get(request.job), self._now()
        if job is None:
            if now < self._starts_until:  # it has restarted, and has yet to find its ranks
                return Gathered(digest=Digest(ranks={RankState.UNREAD: 1}))
            return Gathered(left=[self._deps.cluster.me.name])
        before, follows = self._shown(), job.membership.accepts(request)
        if follows and request.has_ended:
            self._forget(each for each in job.processes if each.state is RankState.GONE)
        elif follows and request.verdict:
            job.accept(request.verdict, self._deps.wall())
        if self._shown() != before:
            self._deps.changed()
        moved_at = self._traffic.moved_at
        is_moving = self._traffic.is_evident or (
            moved_at is not None and now - moved_at < 2 * self._scan_period
        )
        traffic = self._traffic if len(self._live_jobs()) <= 1 else None
        findings = self._deps.findings(job.verdict.state.is_paused)
        return Gathered(
            digest=job.digest(traffic, findings, now, is_moving=is_moving),
            followers=int(follows),
            lacks_nodes=follows and not job.membership.nodes,
        )

    def _live_jobs(self) -> list[LocalJob]:
        return [job for job in self._jobs.values() if job.live]

    async def _scan(self) -> None:
        await self._find_processes()
        self._sort_into_jobs()
        self._starts_until = 0
        try:
            await self._read_processes()
        except OSError as error:
            self._warn(f"cannot read the jobs' processes: {str(error) or '/proc does not answer'}")
            for each in self._processes.values():
                each.note_failure()
        now = self._now()
        for job in self._jobs.values():
            if now - job.membership.heard_at > STALE_PERIODS * self._period + STALE_SECONDS:
                job.accept(JobVerdict(detail="no verdict has come from its registrar"), self._deps.wall())
        self._forget(self._outdated(now))
        await asyncio.gather(*(job.membership.keep_up() for job in self._jobs.values()))
        if len(live := self._live_jobs()) == 1 and not (self._traffic.is_evident or live[0].is_solitary):
            await self._traffic.sample(max(self._scan_period / 3, MIN_SAMPLE_WAIT))

    async def _find_processes(self) -> None:
        async def add(pid: int, gpu: Gpu) -> None:
            with contextlib.suppress(OSError):  # its job lacks a rank until the next scan
                identity = await self._deps.processes.identify(pid)
                if identity and os.getpid() not in identity.ancestors:  # that would be a probe
                    self._processes[pid] = RankWatch(pid, identity, gpu, self._now())

        new = sorted(self._listed.keys() - self._processes.keys())[: MAX_PROCESSES - len(self._processes)]
        await asyncio.gather(*(add(pid, self._listed[pid]) for pid in new))

    def _sort_into_jobs(self) -> None:
        for each in self._processes.values():
            # The GPU of one that has ended may have another owner by now. And the owners may be unreadable.
            if each.pid in self._listed and each.state is not RankState.GONE:
                each.owner = self._owner_of(each.gpu) or each.owner
        owners = filter(None, (each.owner for each in self._processes.values()))
        workloads = self._deps.workloads(each.name for each in owners if each.pod)
        names, by_job = {}, defaultdict(list)
        for each in self._processes.values():
            workload = workloads.get(each.owner.name, "") if each.owner else ""
            names[each] = job_of(each.identity, each.owner, workload, self._node)
        for each, name in names.items():
            # /proc does not show the variables that a rank sets before it starts the others.
            own = [child for child in names if child.identity.parent == each.pid]
            by_job[names[own[0]] if name.is_local and started_its_peers(each, own) else name].append(each)
        for name in by_job.keys() - self._jobs.keys():
            self._jobs[name] = self._new_job(name)
        for job in list(self._jobs.values()):
            self._set_processes(job, by_job[job.id])

    def _new_job(self, name: JobId) -> LocalJob:
        membership = Membership(name, self._node, self._deps.cluster, self, self._period)
        job = LocalJob(name, self._node, membership, self._stall_time, self._now())
        # The job, or this agent, has been restarted.
        job.last_stall = next((each.last_stall for each in self._ended if each.name == str(name)), None)
        self._ended = [each for each in self._ended if each.name != str(name)]
        return job

    def _owner_of(self, gpu: Gpu) -> Owner | None:
        """Return the GPU's owner, unless it has several."""
        owners = {each.name: each for each in self._owners if each.uuid == gpu.uuid}
        return next(iter(owners.values())) if len(owners) == 1 else None

    async def _read_processes(self) -> None:
        """Read every thread only where neither traffic nor the GPU shows that the rank works."""
        jobs, now = self._live_jobs(), self._now()
        worked_at: dict[RankWatch, float | None] = {}
        is_paused: dict[RankWatch, bool] = {}
        for job in jobs:
            evidently_runs = self._traffic.is_evident and len(jobs) == 1 and not job.verdict.state.is_paused
            is_solitary = job.is_solitary
            for each in job.live:
                if evidently_runs:
                    worked_at[each] = self._traffic.moved_at
                elif each.gpu_works or is_solitary:
                    worked_at[each] = now if each.gpu_works or each.uses_gpu else None
                else:
                    is_paused[each] = job.verdict.state.is_paused
        if worked_at:
            summaries = await self._deps.processes.summaries(_start_times(worked_at))
            for each, time in worked_at.items():
                each.note_summary(summaries[each.pid], time, self._now())
        if is_paused:
            details = await self._deps.processes.details(_start_times(is_paused))
            for each, paused in is_paused.items():
                each.note_detail(details[each.pid], self._now(), is_paused=paused)

    def _outdated(self, now: float) -> Iterator[RankWatch]:
        """Yield the processes that live but have left their GPU, and those whose end no longer matters."""
        for job in self._jobs.values():
            successors = {each.number for each in job.live} - {None}
            for each in job.processes:
                if each.state is not RankState.GONE:
                    each.unlisted = 0 if each.pid in self._listed else each.unlisted + 1
                    # NVML also drops the ranks of a GPU that is lost, and the others wait for those.
                    if each.unlisted > UNLISTED_SCANS and not job.verdict.state.is_paused:
                        yield each
                elif each.number in successors or (
                    not job.verdict.state.is_paused and now - each.since > self._stall_time + GONE_SECONDS
                ):
                    yield each

    def _forget(self, processes: Iterable[RankWatch]) -> None:
        for each in list(processes):
            self._processes.pop(each.pid, None)
        for job in list(self._jobs.values()):
            self._set_processes(job, [each for each in job.processes if each.pid in self._processes])

    def _set_processes(self, job: LocalJob, processes: list[RankWatch]) -> None:
        job.processes = processes
        if not processes:
            del self._jobs[job.id]
            if stall := job.last_stall:
                wall = self._deps.wall()
                stall = replace(stall, until=stall.until or wall)
                self._ended = [_as_ended(job.status(), stall, wall), *self._ended][:MAX_ENDED]


def _start_times(processes: Iterable[RankWatch]) -> dict[int, int]:
    return {each.pid: each.identity.started for each in processes}


def _gpus_by_process(gpus: Iterable[Gpu]) -> dict[int, Gpu]:
    """Return each process's GPU. Of several, that is the one on which it has most memory."""
    uses = ((each, gpu) for gpu in gpus for each in gpu.use.processes or ())
    return {
        each.pid: gpu for each, gpu in sorted(uses, key=lambda use: (use[0].memory_bytes or 0, -use[1].index))
    }


def _as_ended(job: JobStatus, stall: Stall, time: float) -> JobStatus:
    job = replace(job, last_stall=stall, ended=time)
    if stall.went_on:
        return replace(job, state=JobState.IDLE, detail="", waiting_for=(), findings=())
    return replace(
        job,
        state=JobState.STALLED,
        detail=stall.evidence,
        waiting_for=stall.waiting_for,
        findings=stall.findings,
    )
