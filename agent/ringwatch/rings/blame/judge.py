"""Turns the members' reports into a result for each hop, and a trial's hops into a pass or a failure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import BackendSpec
from ringwatch.model.rings import End, Hop, Report, Result, Ring, SkipReason, TrainRate

SLOW_FACTOR = 5  # a 25G card among 100G ones is not slow

# Skips that may not recur a moment later. Any other means that the member is not free to be probed.
TRANSIENT_REASONS = (SkipReason.BUSY, SkipReason.STARVED, SkipReason.LOADED, SkipReason.OVER_BUDGET)


def judge(
    members: Sequence[str],
    reports: Mapping[str, Report],
    spec: BackendSpec,
    sent_under_load: Mapping[str, End] | None = None,
) -> tuple[Hop, ...]:
    """Give each hop of a ring its result.

    A failure counts only if every member reported and none was starved of CPU, since any member can make a
    hop fail. A member whose port carried a job's traffic reports only the hop that it sent.
    """
    trusted = all(name in reports and not reports[name].starved for name in members)
    sent = {name: each.sent for name, each in reports.items() if not each.starved}
    sent.update(sent_under_load or {})
    # With a backend whose hops fail together, a member that gives up causes its partners' errors.
    only_loaded = not trusted and not spec.fails_as_one and all(name in sent for name in members)
    # Members that got past the setup wait in vain for one that did not.
    setup_failed = any(each.sent.error and each.sent.phase == "setup" for each in reports.values())
    hops = []
    for sender, receiver in zip(members, [*members[1:], members[0]], strict=True):
        hop = _hop(sender, receiver, reports)
        if only_loaded and (end := sent[sender]).error and not end.ran_out_of_time:
            # Only the sender sees that its NIC gave up on a send. The receiver just times out.
            hop = Hop(sender=sender, receiver=receiver, result=Result.DOWN, phase=end.phase, error=end.error)
        elif hop.result.failed and not trusted:
            hop = Hop(sender=sender, receiver=receiver, result=Result.SKIPPED)
        elif hop.result is Result.DOWN and setup_failed:
            hop = replace(hop, result=Result.SETUP)
        hops.append(hop)
    return with_slow_hops(hops, fastest_seconds(hops), spec)


def fastest_seconds(hops: Iterable[Hop]) -> float | None:
    return min((hop.seconds for hop in hops if hop.seconds), default=None)


def with_slow_hops(hops: Iterable[Hop], reference: float | None, spec: BackendSpec) -> tuple[Hop, ...]:
    """Mark as slow the hops that took far longer than `reference` seconds."""
    return tuple(replace(hop, result=Result.SLOW) if is_slow(hop, reference, spec) else hop for hop in hops)


def bandwidth(hops: Iterable[Hop], spec: BackendSpec) -> float | None:
    """Return the slowest hop's bandwidth, in bytes a second."""
    slowest = max((hop.seconds for hop in hops if hop.seconds), default=None)
    return spec.payload_bytes / slowest if slowest else None


def is_slow(hop: Hop, reference_seconds: float | None, spec: BackendSpec) -> bool:
    """Whether a hop took far longer than a healthy one, and neither the CPU nor a job explains it."""
    if hop.least_seconds is None or reference_seconds is None:
        return False
    return hop.least_seconds > slow_threshold(reference_seconds, spec)


def slow_threshold(reference_seconds: float, spec: BackendSpec) -> float:
    return reference_seconds * SLOW_FACTOR + spec.timing_noise


def _hop(sender: str, receiver: str, reports: Mapping[str, Report]) -> Hop:
    if sender not in reports or receiver not in reports:
        return Hop(sender=sender, receiver=receiver, result=Result.SKIPPED)
    sent, received = reports[sender].sent, reports[receiver].received
    if failures := [end for end in (sent, received) if end.error]:
        # Prefer corruption, then the longest error: a library's own message says more than a timeout.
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
        train=train_between(reports[sender], reports[receiver]),
    )


def train_between(sender: Report, receiver: Report) -> TrainRate | None:
    """Return a hop's train, with what both ends know of their ports."""
    if (train := sender.sent.train) is None:
        return None
    link_rate = min(filter(None, [sender.link_rate, receiver.link_rate]), default=None)
    return replace(
        train,
        rate=min(train.rate, link_rate or train.rate),  # a higher rate can only come from a late timestamp
        link_rate=link_rate,
        undisturbed=sender.undisturbed and receiver.undisturbed,
    )


class Trial(NamedTuple):
    """A ring of two that a check asks for."""

    one: str
    other: str
    flow_label: int | None = None  # None takes a fresh one


class TrialResult(Enum):
    PASSED = auto()
    FAILED = auto()
    UNSURE = auto()
    ABSENT = auto()  # the other member is not free to be probed


class TrialOutcome(NamedTuple):
    trial: Trial
    answer: TrialResult
    ring: Ring
    failed_hops: tuple[Hop, ...] = ()


def directions_always_failed(outcomes: Sequence[TrialOutcome]) -> tuple[bool, bool]:
    """Whether the hop from the trial's first member failed every time, and whether the hop to it did."""
    outward = all(any(hop.sender == each.trial.one for hop in each.failed_hops) for each in outcomes)
    inward = all(any(hop.receiver == each.trial.one for hop in each.failed_hops) for each in outcomes)
    return outward, inward


def read_trial(trial: Trial, ring: Ring, spec: BackendSpec, reference_seconds: float | None) -> TrialOutcome:
    """Grade a trial's ring. It can be slow only against `reference_seconds`, the witnesses' own time."""
    failed = [hop for hop in ring.hops if hop.result.failed and hop.result is not Result.SLOW]
    slow = [replace(hop, result=Result.SLOW) for hop in ring.hops if is_slow(hop, reference_seconds, spec)]
    if failed or slow:
        return TrialOutcome(trial, TrialResult.FAILED, ring, tuple(failed or slow))
    if ring.hops and all(hop.result is not Result.SKIPPED for hop in ring.hops):
        # A hop that a job's traffic or a busy CPU has slowed is no failure, but no pass either.
        limit = slow_threshold(reference_seconds, spec) if reference_seconds else math.inf
        is_late = any((hop.seconds or 0) > limit for hop in ring.hops)
        return TrialOutcome(trial, TrialResult.UNSURE if is_late else TrialResult.PASSED, ring)
    theirs = ring.left_out.get(trial.other)
    absent = theirs.reason not in TRANSIENT_REASONS if theirs else not ring.left_out
    return TrialOutcome(trial, TrialResult.ABSENT if absent else TrialResult.UNSURE, ring)
