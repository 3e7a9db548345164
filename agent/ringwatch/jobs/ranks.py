"""One rank on this node: which job it belongs to, and whether it works, waits or does nothing.

A hung rank reads 100% busy on its GPU, so utilization is no sign of progress. These rules are pure.
"""

import hashlib
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Mapping

from ringwatch.cluster.discovery import is_loopback
from ringwatch.jobs.procfs import (
    RANK_AND_SIZE,
    TICKS_PER_SECOND,
    Identity,
    ProcessDetail,
    ProcessSummary,
    Thread,
)
from ringwatch.model.gpu import Gpu
from ringwatch.model.jobs import IN_COLLECTIVE, LOST, JobId, RankState
from ringwatch.model.node import Owner

log = logging.getLogger(__name__)


def job_of(identity: Identity, owner: Owner | None, workload: str, node: str) -> JobId:
    """Name a rank's job: by Slurm, by its pod's workload, by its launcher, or else by its pod or parent."""
    variables, namespace = identity.variables, owner.namespace if owner else ""
    if slurm_job := (owner and owner.job) or variables.get("SLURM_JOB_ID"):
        return JobId(slurm_job)
    if workload:
        return JobId(workload, namespace)
    rendezvous = _rendezvous(variables)
    if rendezvous and not _is_on_one_node(rendezvous):
        return JobId(rendezvous, namespace)
    if owner:
        return JobId(owner.pod, namespace, is_local=True)
    # The name is shown without a token, so it must not be the parent's ID.
    parent = _hashed(f"{identity.parent} {identity.parent_started}", 3)
    return JobId(f"{node}/{rendezvous or parent}", is_local=True)


def _hashed(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def _rendezvous(variables: Mapping[str, str]) -> str:
    if address := variables.get("MASTER_ADDR"):
        return f"{address}:{variables.get('MASTER_PORT', '')[: len('65535')]}"
    for name in ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "JAX_COORDINATOR_ADDRESS"):
        if name in variables:
            return variables[name]
    # Open MPI puts mpirun's process ID in it.
    return f"mpi-{_hashed(variables['PMIX_NAMESPACE'], 6)}" if "PMIX_NAMESPACE" in variables else ""


def _is_on_one_node(rendezvous: str) -> bool:
    host = rendezvous.rpartition(":")[0].strip("[]")
    return is_loopback(host) or host in ("0.0.0.0", "::", "localhost.localdomain")


def number_of(variables: Mapping[str, str]) -> tuple[int | None, int]:
    """Return the rank's number and the job's size, which is 0 if the launcher does not say."""
    for rank, size in RANK_AND_SIZE:
        if (number := _number(variables.get(rank))) is not None:
            return number, _number(variables.get(size)) or 0
    return None, 0


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= len("1000000") else None


# Bytes a second. A rank in a collective may log a little, and any less than this is no checkpoint.
HEAVY_IO, LIGHT_IO = 256 << 10, 16 << 10
# Shares of a core.
MAIN_THREAD_CPU, CHILDREN_CPU, OTHER_THREADS_CPU = 0.01, 0.02, 0.1
POLLING_CPU = 0.25  # a main thread that polls for the end of a failed collective takes less
MIN_TICKS = 3
YIELDING_SHARE = 0.1  # of a yielding thread's time is the kernel's; a computing thread has far less
TICKS_FOR_A_SHARE = 20
SECONDS_PER_STRAY_SLEEP = 3  # a spinning thread may still sleep this often, as for a page fault
MAX_FAILED_THREADS = 2  # more ended threads mean a normal finish, unless the rank or its job waited
THREAD_LISTS = 8  # one for each reading; a pause is detected within fewer
# A thread counts only if this many readings list it. A non-blocking communicator starts a short-lived one for
# each call.
LASTING_READS = 2

GPU_IN_USE, GPU_FULLY_BUSY = 0.05, 0.95
MEMORY_AT_WORK, MEMORY_AT_REST = 0.1, 0.02
POWER_AT_REST = 0.5  # of the limit


class RankWatch:
    """Follows one process that NVML lists. `JobService` gives it the readings of its GPU and of /proc."""

    def __init__(self, pid: int, identity: Identity, gpu: Gpu, now: float) -> None:
        self.pid, self.identity, self.gpu = pid, identity, gpu
        self.number, self.size = number_of(identity.variables)
        self.owner: Owner | None = None
        self.state = RankState.UNREAD
        self.since = now  # in this state
        self.worked_at: float | None = None
        self.unlisted = 0  # readings in a row in which NVML has not listed it
        self.gpu_works = False  # by the latest reading
        self._gpu_has_worked = False
        self._gpu_is_read = True  # or else `gpu` is an old reading
        self._last: tuple[ProcessDetail, float] | None = None
        self._thread_lists: deque[tuple[int, ...]] = deque(maxlen=THREAD_LISTS)

    @property
    def spins_on_gpu(self) -> bool:
        """Whether a kernel runs, touches no memory and draws little power, as a collective that waits."""
        gpu = self.gpu
        return (
            self._gpu_has_worked
            and self._gpu_is_read
            and (gpu.use.utilization_ratio or 0) >= GPU_FULLY_BUSY
            and gpu.memory_utilization_ratio is not None
            and gpu.memory_utilization_ratio <= MEMORY_AT_REST
            and (gpu.power_watts or 0) <= POWER_AT_REST * (gpu.power_limit_watts or 0)
        )

    @property
    def uses_gpu(self) -> bool:
        return (self.gpu.use.utilization_ratio or 0) >= GPU_IN_USE

    def note_gpu(self, gpu: Gpu | None) -> None:
        """Record a GPU reading, or None. Figures that have not changed may be stuck, so they show no work."""
        self._gpu_is_read = gpu is not None
        if gpu is None:
            self.gpu_works = False
        elif gpu is not self.gpu:
            before, self.gpu = (self.gpu.memory_utilization_ratio, self.gpu.power_watts), gpu
            has_changed = before != (gpu.memory_utilization_ratio, gpu.power_watts)
            self.gpu_works = has_changed and (gpu.memory_utilization_ratio or 0) >= MEMORY_AT_WORK
            self._gpu_has_worked |= self.gpu_works

    def note_summary(self, summary: ProcessSummary | None, worked_at: float | None, now: float) -> None:
        """Record the cheap reading, for a rank whose GPU or traffic already shows when it last worked."""
        self._last = None
        if summary is None or summary.stat.state in "Tt":
            self._enter(RankState.STOPPED if summary else RankState.GONE, now)
            return
        self._thread_lists.append(summary.threads)
        self._enter(RankState.IDLE if worked_at is None else RankState.WORKING, worked_at or now)

    def note_detail(self, detail: ProcessDetail | None, now: float, *, is_paused: bool) -> None:
        """Record the full reading. `is_paused` is whether the job is known to wait."""
        if detail is None or detail.summary.stat.state in "Tt":
            self.note_summary(detail.summary if detail else None, None, now)
            return
        last, self._last = self._last, (detail, now)
        if not is_paused or len(self._thread_lists) < LASTING_READS:
            self._thread_lists.append(detail.summary.threads)
        if last is None:
            if self.state is not RankState.WORKING:
                self.state = RankState.UNREAD
            return
        state = self._state_between(last[0], detail, now - last[1], is_paused=is_paused)
        if self.state is RankState.WAITING and state is RankState.IDLE:
            state = RankState.WORKING  # its collective has ended, so the job moves, however slowly
        # A wait began when the rank last worked, which may be before its threads were first read.
        began = self.worked_at if self.state is RankState.WORKING else None
        self._enter(state, now if state is RankState.WORKING else began or last[1])

    def note_failure(self) -> None:
        """Record that /proc could not be read."""
        if self.state is not RankState.GONE:
            self._last, self.state = None, RankState.UNREAD

    def _enter(self, state: RankState, time: float) -> None:
        # The stall time restarts when a rank is lost, as the job may be ending or being suspended.
        if state is RankState.WORKING or (state in LOST and self.state not in (state, RankState.UNREAD)):
            self.worked_at = time
        if state is not self.state and not (state in IN_COLLECTIVE and self.state in IN_COLLECTIVE):
            self.since = time
        if state is not self.state:
            log.debug("process %d, rank %s, is %s", self.pid, self.number, state)
        self.state = state

    def _state_between(
        self, before: ProcessDetail, detail: ProcessDetail, seconds: float, *, is_paused: bool
    ) -> RankState:
        if self.gpu_works or (detail.io_bytes or 0) - (before.io_bytes or 0) > HEAVY_IO * seconds:
            return RankState.WORKING
        threads = ((before.running.get(number), each) for number, each in detail.running.items())
        if self.spins_on_gpu or any(_only_yields(old, new, seconds) for old, new in threads):
            return RankState.WAITING
        first, *later = itertools.islice(self._thread_lists, LASTING_READS)
        ended = set(first).intersection(*later).difference(detail.summary.threads)
        # If a thread has ended since the last reading, the CPU time may be from the wait before that.
        is_current = ended.isdisjoint(before.summary.threads)
        if is_current and _is_busy(before, detail, seconds, may_poll=bool(ended)):
            return RankState.WORKING
        has_failed = ended and (is_paused or self.state in IN_COLLECTIVE or len(ended) <= MAX_FAILED_THREADS)
        return RankState.GAVE_UP if has_failed else RankState.IDLE


def started_its_peers(parent: RankWatch, children: Iterable[RankWatch]) -> bool:
    """Whether it has a GPU to itself and children on several others, as PyTorch Lightning's first rank."""
    gpus = {each.gpu.uuid for each in children}
    return len(gpus) > 1 and parent.gpu.uuid not in gpus


def _never_slept(before: Thread | None, thread: Thread | None, seconds: float) -> bool:
    return bool(before and thread and thread.sleeps - before.sleeps <= seconds // SECONDS_PER_STRAY_SLEEP)


def _only_yields(before: Thread | None, thread: Thread, seconds: float) -> bool:
    """Whether it spins in the kernel's yield, as NCCL's proxy does while a network operation is open."""
    if before is None or not _never_slept(before, thread, seconds):
        return False
    user, system = thread.user_ticks - before.user_ticks, thread.system_ticks - before.system_ticks
    if user + system < TICKS_FOR_A_SHARE:
        user, system = thread.user_ticks, thread.system_ticks
    return system >= YIELDING_SHARE * (user + system)


def _is_busy(before: ProcessDetail, detail: ProcessDetail, seconds: float, *, may_poll: bool) -> bool:
    def exceeds(ticks: int, share: float) -> bool:
        return ticks >= max(share * seconds * TICKS_PER_SECOND, MIN_TICKS)

    if detail.io_bytes is None or before.io_bytes is None:
        return True  # a checkpoint could not be seen
    return (
        (detail.is_in_io and before.is_in_io)
        or _never_slept(before.main, detail.main, seconds)  # on a full machine it may get little time
        or abs(detail.io_bytes - before.io_bytes) > LIGHT_IO * seconds
        or exceeds(detail.main_ticks - before.main_ticks, POLLING_CPU if may_poll else MAIN_THREAD_CPU)
        or exceeds(abs(detail.children_ticks - before.children_ticks), CHILDREN_CPU)
        or (
            not may_poll
            and exceeds(detail.summary.stat.user_ticks - before.summary.stat.user_ticks, OTHER_THREADS_CPU)
        )
    )
