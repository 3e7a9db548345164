"""One job on this node: its ranks, this node's digest of them, and the verdict that comes back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ringwatch.jobs.ranks import RankWatch, started_its_peers
from ringwatch.jobs.registry import Membership
from ringwatch.jobs.stragglers import GpuPace
from ringwatch.jobs.traffic import Traffic
from ringwatch.model.catalogue.job import JOB_STALLED
from ringwatch.model.findings import Finding
from ringwatch.model.gpu import Gpu
from ringwatch.model.jobs import (
    IN_COLLECTIVE,
    LOST,
    Digest,
    JobFinding,
    JobId,
    JobState,
    JobStatus,
    JobVerdict,
    Rank,
    RankState,
    Stall,
    least,
    merged,
)

AT_REST = RankState.IDLE, *LOST
STRAGGLER_WINDOW = 5  # in stall times
WENT_ON_AFTER = 0.5  # in stall times; a job that is torn down also works for a moment


class LocalJob:
    """One job's ranks on this node, and its latest verdict. `JobService` keeps one for each job."""

    def __init__(self, job: JobId, node: str, membership: Membership, stall_time: float, now: float) -> None:
        self.id, self.membership = job, membership
        self._node, self._stall_time, self._seen_at = node, stall_time, now
        self.processes: list[RankWatch] = []
        self.verdict = JobVerdict()
        self.last_stall: Stall | None = None
        self._paces: dict[str, GpuPace] = {}  # by UUID

    @property
    def live(self) -> list[RankWatch]:
        return [each for each in self.processes if each.state is not RankState.GONE]

    @property
    def is_solitary(self) -> bool:
        """Whether it is one process, which nobody can wait for."""
        ranks = self._ranks()
        return len(ranks) == 1 and ranks[0].size <= 1 and len(self.membership.nodes) <= 1

    def note_gpus(self, gpus: Iterable[Gpu], now: float) -> None:
        pids, window = {each.pid for each in self.live}, STRAGGLER_WINDOW * self._stall_time
        own = [gpu for gpu in gpus if any(each.pid in pids for each in gpu.use.processes or ())]
        self._paces = {gpu.uuid: self._paces.get(gpu.uuid) or GpuPace(window) for gpu in own}
        for gpu in own:
            self._paces[gpu.uuid].note(gpu, now)

    def digest(
        self, traffic: Traffic | None, findings: Sequence[JobFinding], now: float, *, is_moving: bool
    ) -> Digest:
        """Sum up the ranks for the registrar. `traffic` is None if other jobs share the node's ports."""
        ranks = self._ranks()
        # Ranks that one task forks all have its number, which then says nothing.
        is_numbered = len({each.number for each in ranks}) == len(ranks)
        waiting = [each for each in ranks if each.state in IN_COLLECTIVE]
        sees_traffic = traffic and (traffic.moved_on_rails_at or 0) > self._seen_at
        of_ranks = Digest(
            ranks=dict(Counter(each.state for each in ranks)),
            size=max((each.size for each in ranks), default=0) if is_numbered else 0,
            not_waiting=tuple(
                Rank(
                    node=self._node,
                    rank=each.number if is_numbered else None,
                    pid=each.pid,
                    gpu=each.gpu.index,
                    state=each.state,
                )
                for each in ranks
                if each.state not in (*IN_COLLECTIVE, RankState.UNREAD)
            ),
            waited=now - min((each.since for each in waiting), default=now),
            last_work=least(_ago(each.worked_at, now) for each in ranks),
            is_blind=not sees_traffic and not all(each.spins_on_gpu for each in waiting),
            serves=any(each.identity.serves for each in ranks),
            findings=tuple(findings),
        )
        parts = [
            Digest(gpus=each, idle_gpus=int(not each)) for each in map(GpuPace.counts, self._paces.values())
        ]
        if traffic and self.live:
            of_ports = Digest(
                moving_nodes=int(is_moving),
                quiet_nodes=int(not is_moving),
                quiet_for=now - max(traffic.moved_at or 0, self._seen_at),
                last_traffic=_ago(traffic.lasted_at, now),
            )
            parts.append(of_ports)
        return merged([of_ranks, *parts])

    def accept(self, verdict: JobVerdict, wall: float) -> None:
        self.verdict, stall = verdict, self.last_stall
        if verdict.state is JobState.STALLED:
            is_open = stall is not None and stall.until is None
            # Keep the ranks that an earlier verdict named, if a silent node now hides them.
            if not (stall and is_open and stall.waiting_for and not verdict.waiting_for):
                self.last_stall = Stall(
                    since=stall.since if stall and is_open else wall,
                    evidence=verdict.detail,
                    waiting_for=verdict.waiting_for,
                    findings=verdict.findings,
                )
        elif stall:
            until = stall.until or wall
            runs_on = verdict.state is JobState.RUNNING and wall - until >= WENT_ON_AFTER * self._stall_time
            self.last_stall = replace(stall, until=until, went_on=stall.went_on or runs_on)
        for pace in self._paces.values():
            pace.judge(self.id, verdict.norms)

    def status(self) -> JobStatus:
        return JobStatus(
            job=self.id.name,
            namespace=self.id.namespace,
            nodes=self.membership.nodes or (self._node,),
            state=self.verdict.state,
            detail=self.verdict.detail,
            waiting_for=self.verdict.waiting_for,
            findings=self.verdict.findings,
            last_stall=self.last_stall,
        )

    def findings(self) -> list[Finding]:
        found = [each.finding for each in self._paces.values() if each.finding]
        if self.verdict.state is JobState.STALLED:
            found.append(JOB_STALLED.found(f"job {self.id} has stalled: {self.verdict.detail}", str(self.id)))
        return found

    def _ranks(self) -> list[RankWatch]:
        """Leave out the other processes that use a GPU: a launcher, a rank's data loaders, and bystanders."""
        children = defaultdict(list)
        for each in self.processes:
            children[each.identity.parent].append(each)
        left_out = set()
        for parent in self.processes:
            own = children[parent.pid]
            has_own_numbers = any(each.number != parent.number for each in own)
            if has_own_numbers or not started_its_peers(parent, own):
                is_launcher = has_own_numbers or len({each.gpu.uuid for each in own}) > 1
                left_out |= {parent.pid} if is_launcher else {each.pid for each in own}
        ranks = [each for each in self.processes if each.pid not in left_out]
        if all(each.number is None for each in ranks):
            return ranks
        # A process without a rank number, such as an MPS server, counts while it works.
        # Ranks may be waiting for it.
        return [each for each in ranks if each.number is not None or each.state not in AT_REST]


def _ago(time: float | None, now: float) -> float | None:
    return None if time is None else now - time
