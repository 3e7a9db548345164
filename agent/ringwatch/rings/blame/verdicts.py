"""When a fault is raised, and when it is lifted."""

from msgspec.structs import replace

from ringwatch.model.faults import Fault, Kind, Scope, Verdict

SIGHTINGS = 3  # checks running, for every scope but `node`
RETESTS = 2
CALM_RINGS = 30  # to clear `flaky`
MOST_RELAPSES = 4
RELAPSE_ROUNDS = 240  # a fault that stays away for longer than this starts afresh


def is_open(verdict: Verdict) -> bool:
    return verdict.fault is not None or verdict.pending is not None


def cleared_lately(verdict: Verdict, now: float, interval: float) -> bool:
    return verdict.cleared_at is not None and now - verdict.cleared_at < RELAPSE_ROUNDS * interval


def accuse(verdict: Verdict, fault: Fault, now: float, interval: float) -> None:
    verdict.passes = 0
    same_scope = verdict.pending is not None and verdict.pending.scope is fault.scope
    verdict.pending, verdict.sightings = fault, verdict.sightings + 1 if same_scope else 1
    standing = verdict.fault
    is_located = standing and standing.scope is not Scope.UNRESOLVED and not standing.never_worked
    if is_located and fault.scope is Scope.UNRESOLVED:
        return  # losing the witnesses takes nothing from what they showed
    if fault.scope is not Scope.NODE and fault.kind is not Kind.FLAKY and verdict.sightings < SIGHTINGS:
        return
    if standing is None:
        back_soon = cleared_lately(verdict, now, interval)
        verdict.relapses = min(verdict.relapses + 1, MOST_RELAPSES) if back_soon else 0
    verdict.fault = replace(fault, since=standing.since if standing else now)


def doubt(verdict: Verdict) -> None:
    """Neither a sighting nor a clean retest: both counts start again."""
    verdict.pending, verdict.sightings, verdict.passes = None, 0, 0
    if verdict.fault:  # one of its witnesses may be the broken one by now
        verdict.fault = replace(verdict.fault, witnesses=())


def acquit(verdict: Verdict, now: float) -> None:
    verdict.pending, verdict.sightings = None, 0
    if verdict.fault is None:
        return
    verdict.passes += 1
    needed = CALM_RINGS if verdict.fault.kind is Kind.FLAKY else RETESTS
    if verdict.passes >= needed << verdict.relapses:
        verdict.fault, verdict.passes, verdict.cleared_at = None, 0, now
