"""A trial is a ring of two that a check asks for. This reads its outcome."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.rings import End, Hop, Report, Result, Ring, SkipReason

SLOW_FACTOR = 5  # a 25G card among 100G ones is not slow


# Reasons that may not hold a moment later. Any other means that the member is not free to be probed.
PASSING_REASONS = (SkipReason.BUSY, SkipReason.STARVED, SkipReason.LOADED, SkipReason.OVER_BUDGET)


# MERGED: Turns the members' reports into a result for each hop.


def judge(
    members: Sequence[str],
    reports: Mapping[str, Report],
    backend: BackendSpec,
    sent_under_load: Mapping[str, End] | None = None,
) -> tuple[Hop, ...]:
    """A failure counts only if every member reported and none was starved: any of them can cause one.

    A member whose port a job was loading gives only the hop that it sent.
    """
    trusted = all(name in reports and not reports[name].starved for name in members)
    sent = {name: each.sent for name, each in reports.items() if not each.starved} | dict(
        sent_under_load or {}
    )
    # Where the ring fails as one, a member that gives up causes its partners' errors.
    only_loaded = not trusted and not backend.fails_as_one and all(name in sent for name in members)
    # Members that got past the setup wait in vain for one that did not.
    setup_failed = any(each.sent.error and each.sent.phase == "setup" for each in reports.values())
    hops = []
    for sender, receiver in zip(members, [*members[1:], members[0]], strict=True):
        hop = _hop(sender, receiver, reports)
        if only_loaded and (end := sent[sender]).error and not end.ran_out_of_time:
            # Only the sender sees a send that its card gave up on. The receiver just waits in vain.
            hop = Hop(sender=sender, receiver=receiver, result=Result.DOWN, phase=end.phase, error=end.error)
        elif hop.result.failed and not trusted:
            hop = Hop(sender=sender, receiver=receiver, result=Result.SKIPPED)
        elif hop.result is Result.DOWN and setup_failed:
            hop = replace(hop, result=Result.SETUP)
        hops.append(hop)
    fastest = min((hop.seconds for hop in hops if hop.seconds), default=None)
    return tuple(replace(hop, result=Result.SLOW) if is_slow(hop, fastest, backend) else hop for hop in hops)


def bandwidth(hops: Iterable[Hop], backend: BackendSpec) -> float | None:
    """Of the slowest hop, in bytes a second."""
    slowest = max((hop.seconds for hop in hops if hop.seconds), default=None)
    return backend.payload_bytes / slowest if slowest else None


def is_slow(hop: Hop, reference_seconds: float | None, backend: BackendSpec) -> bool:
    """Whether a hop took far longer than a healthy one, and neither the CPU nor a job explains it."""
    if hop.least_seconds is None or reference_seconds is None:
        return False
    return hop.least_seconds > slow_threshold(reference_seconds, backend)


def slow_threshold(reference_seconds: float, backend: BackendSpec) -> float:
    return reference_seconds * SLOW_FACTOR + backend.timing_noise


def _hop(sender: str, receiver: str, reports: Mapping[str, Report]) -> Hop:
    if sender not in reports or receiver not in reports:
        return Hop(sender=sender, receiver=receiver, result=Result.SKIPPED)
    sent, received = reports[sender].sent, reports[receiver].received
    if failures := [end for end in (sent, received) if end.error]:
        # A library's own error says more than a deadline, and wrong bytes say the most.
        end = max(failures, key=lambda end: (end.corrupt, len(end.error)))
        result = Result.CORRUPT if end.corrupt else Result.DOWN
        return Hop(sender=sender, receiver=receiver, result=result, phase=end.phase, error=end.error)
    seconds = received.seconds or sent.seconds
    quiet = reports[sender].quiet and reports[receiver].quiet
    return Hop(
        sender=sender,
        receiver=receiver,
        result=Result.OK,
        seconds=seconds,
        least_seconds=seconds - sent.cpu_wait - received.cpu_wait if seconds and quiet else None,
        latency=received.latency or sent.latency,
    )


class Trial(NamedTuple):
    one: str
    other: str
    flow_label: int | None = None  # None takes a fresh one


class TrialResult(Enum):
    PASSED = auto()
    FAILED = auto()
    UNSURE = auto()
    ABSENT = auto()  # the other member is not free to be probed


class Outcome(NamedTuple):
    trial: Trial
    answer: TrialResult
    ring: Ring
    failed_hops: tuple[Hop, ...] = ()

    @property
    def fastest_seconds(self) -> float | None:
        return min((hop.seconds for hop in self.ring.hops if hop.seconds), default=None)


def directions_always_failed(outcomes: Sequence[Outcome]) -> tuple[bool, bool]:
    """Whether the hop from the trial's first member failed every time, and whether the hop to it did."""
    outward = all(any(hop.sender == each.trial.one for hop in each.failed_hops) for each in outcomes)
    inward = all(any(hop.receiver == each.trial.one for hop in each.failed_hops) for each in outcomes)
    return outward, inward


def read_trial(trial: Trial, ring: Ring, backend: BackendSpec, reference_seconds: float | None) -> Outcome:
    """Speed counts only against a reference, which is what the witnesses reached."""
    failed = [hop for hop in ring.hops if hop.result.failed and hop.result is not Result.SLOW]
    slow = [replace(hop, result=Result.SLOW) for hop in ring.hops if is_slow(hop, reference_seconds, backend)]
    if failed or slow:
        return Outcome(trial, TrialResult.FAILED, ring, tuple(failed or slow))
    if ring.hops and all(hop.result is not Result.SKIPPED for hop in ring.hops):
        # A hop that a job's traffic or a busy CPU has slowed is no failure, but no pass either.
        limit = slow_threshold(reference_seconds, backend) if reference_seconds else math.inf
        return Outcome(
            trial,
            TrialResult.UNSURE
            if any((hop.seconds or 0) > limit for hop in ring.hops)
            else TrialResult.PASSED,
            ring,
        )
    theirs = ring.left_out.get(trial.other)
    absent = theirs.reason not in PASSING_REASONS if theirs else not ring.left_out
    return Outcome(trial, TrialResult.ABSENT if absent else TrialResult.UNSURE, ring)
