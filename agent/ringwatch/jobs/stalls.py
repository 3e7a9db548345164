"""Judges a whole job from its nodes' digests: whether it runs, and whom it waits for. The rules are pure."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ringwatch.jobs.stragglers import norms_of
from ringwatch.model.findings import Component, Severity
from ringwatch.model.jobs import (
    IN_COLLECTIVE,
    LOST,
    Digest,
    JobFinding,
    JobState,
    JobVerdict,
    Rank,
    RankState,
    least,
)
from ringwatch.model.text import counted, first_few

NAMES_SHOWN = 3
OF_LINKS = Component.RING, Component.RDMA, Component.NETDEV
STATE_WORDS = {
    RankState.GONE: "has ended",
    RankState.STOPPED: "is stopped",
    RankState.IDLE: "has not entered the collective, and does nothing",
    RankState.WORKING: "is working",
}


class StallJudge:
    """One job's verdicts over time. Its registrar calls `judge` after each gathering."""

    def __init__(self, stall_time: float) -> None:
        self._stall_time = stall_time
        self._worked_at = -math.inf  # remembered, since the node that worked may fall silent
        self._last = JobVerdict()
        self.due_in = math.inf  # seconds until the present pause is a stall

    def judge(self, digest: Digest, silent: Sequence[str], now: float) -> JobVerdict:
        """`silent` has the job's nodes that do not answer."""
        self.due_in = math.inf
        if digest.last_work is not None:
            self._worked_at = max(self._worked_at, now - digest.last_work)
        verdict = self._state(digest, silent, now)
        norms = {} if verdict.state.is_paused else norms_of(digest)
        self._last = replace(verdict, findings=digest.findings, norms=norms)
        return self._last

    def _state(self, digest: Digest, silent: Sequence[str], now: float) -> JobVerdict:
        if digest.moving_nodes > digest.quiet_nodes:
            return JobVerdict(state=JobState.RUNNING)
        if digest.count(RankState.UNREAD) and self._last.state is JobState.STALLED:
            return self._last  # an agent has restarted
        unseen = digest.size - digest.count()
        if silent and digest.size != digest.count():
            gap = f"no answer from {first_few(silent, NAMES_SHOWN)}"
        else:
            gap = f"no agent sees {unseen} of its {digest.size} ranks" if unseen > 0 else ""
        # Threads also end for harmless reasons, so a rank that gave up counts only beside a cause.
        has_cause = _lost(digest) or any(map(_is_fault, digest.findings))
        if not (digest.count(RankState.WAITING) or (has_cause and digest.count(RankState.GAVE_UP))):
            # A light job does not show its work at every look.
            return _without_waiting(digest, gap, has_worked=now - self._worked_at < self._stall_time / 2)
        if gap and not silent:
            return JobVerdict(state=JobState.UNKNOWN, detail=f"ranks wait, but {gap}")
        return self._waiting(digest, gap, now)

    def _waiting(self, digest: Digest, gap: str, now: float) -> JobVerdict:
        is_unsure = bool(digest.count(RankState.UNREAD))
        named = () if gap or is_unsure else _waited_for(digest)
        is_lost = any(each.state in LOST for each in named)
        is_working = bool(digest.count(RankState.WORKING))
        if digest.serves and not is_lost:
            return JobVerdict(state=JobState.RUNNING if is_working else JobState.IDLE)
        verdict = JobVerdict(
            state=JobState.WAITING, detail=_explanation(digest, named, gap), waiting_for=named
        )
        # Without a culprit, only the silence of ports that used to carry the job's traffic shows a stall.
        is_provable = named or any(map(_is_fault, digest.findings)) or not digest.is_blind
        if is_working or is_unsure or not is_provable:
            return verdict
        # Traffic on a few nodes may be a part of the job that goes on. That cannot bring back a lost rank.
        times = (
            digest.waited,
            digest.quiet_for,
            now - self._worked_at,
            None if is_lost else digest.last_traffic,
        )
        if (left := self._stall_time - (least(times) or 0)) > 0:
            self.due_in = left
            return verdict
        return replace(verdict, state=JobState.STALLED)


def _without_waiting(digest: Digest, gap: str, *, has_worked: bool) -> JobVerdict:
    if not gap and digest.count(RankState.STOPPED) == digest.count():
        return JobVerdict(state=JobState.IDLE, detail="it is suspended")
    if digest.count(RankState.WORKING) or digest.moving_nodes or has_worked:
        return JobVerdict(state=JobState.RUNNING)
    if gap or digest.count(RankState.UNREAD):
        return JobVerdict(state=JobState.UNKNOWN, detail=gap or "some of its ranks have not been read")
    return JobVerdict(state=JobState.IDLE)


def _is_fault(finding: JobFinding) -> bool:
    return finding.severity is Severity.CRITICAL


def _ranks_in(digest: Digest, *states: RankState) -> tuple[Rank, ...]:
    return tuple(each for each in digest.not_waiting if each.state in states)


def _lost(digest: Digest) -> tuple[Rank, ...]:
    """Return the ranks that have stopped or ended.

    If the job has all of its ranks, an ended process is from an earlier attempt, and does not count.
    """
    is_whole = 0 < digest.size <= digest.count() - digest.count(RankState.GONE)
    return _ranks_in(digest, RankState.STOPPED) if is_whole else _ranks_in(digest, *LOST)


def _waited_for(digest: Digest) -> tuple[Rank, ...]:
    if named := _lost(digest) or _ranks_in(digest, RankState.WORKING):
        return named
    # A rank that does nothing may be a dead link's victim, or belong to another step of the job.
    has_dead_link = any(_is_fault(each) and each.component in OF_LINKS for each in digest.findings)
    is_one_step = digest.size in (0, digest.count() - digest.count(RankState.GONE))
    return _ranks_in(digest, RankState.IDLE) if is_one_step and not has_dead_link else ()


def _explanation(digest: Digest, named: Sequence[Rank], gap: str) -> str:
    faults = [str(each) for each in digest.findings if _is_fault(each) or not each.node]
    size = max(digest.count(), digest.size)
    parts = [f"{digest.count(*IN_COLLECTIVE):,} of {counted(size, 'rank')} waiting"]
    if named:
        parts += map(_describe, named[:NAMES_SHOWN])
        if (more := digest.count(*{each.state for each in named}) - NAMES_SHOWN) > 0:
            parts.append(f"likewise {more:,} more")
    if faults:
        parts.append(f"its hardware has {first_few(faults, NAMES_SHOWN)}")
    if gap or not (named or faults):
        parts.append("cannot tell for whom" + (f": {gap}" if gap else ""))
    return "; ".join(parts)


def _describe(rank: Rank) -> str:
    who = "a rank" if rank.rank is None else f"rank {rank.rank}"
    return f"{who} on {rank.node}, GPU {rank.gpu}, {STATE_WORDS.get(rank.state, rank.state)}"
