"""Raises a fault after enough failed checks, and clears it after enough clean ones.

A lane has a `FaultProgress` for its own fault, one for `flaky`, and one for the path to each member.
"""

from collections.abc import Container

from msgspec.structs import replace

from ringwatch.model.faults import Fault, FaultProgress, Kind, LaneState, Scope

CONFIRMATIONS = 3  # failed checks in a row that raise a fault; most `node` faults need only one
RETESTS = 2  # clean checks in a row that clear a fault; each relapse doubles it
CALM_RINGS = 30  # clean rings in a row that clear `flaky`
MAX_RELAPSES = 4
RELAPSE_ROUNDS = 240  # a fault that returns later than this is no relapse

# A restarting agent may be out of the list for a moment, and its own list may be empty at first.
UNLISTED_CHECKS = 20


def _cleared_lately(progress: FaultProgress, now: float, interval: float) -> bool:
    return progress.cleared_at is not None and now - progress.cleared_at < RELAPSE_ROUNDS * interval


def record_failure(progress: FaultProgress, fault: Fault, now: float, interval: float) -> None:
    progress.passes = 0
    # A leaf's ports do not all come back at once, and the last of them is not to blame.
    after_leaf = progress.has_proven(Scope.DOMAIN)
    is_held_back = progress.pending is not None and progress.pending.scope is Scope.NODE
    same_scope = progress.pending is not None and progress.pending.scope is fault.scope
    progress.pending, progress.failures = fault, progress.failures + 1 if same_scope else 1
    current = progress.fault
    is_located = current and current.scope is not Scope.UNRESOLVED and not current.never_worked
    if is_located and fault.scope is Scope.UNRESOLVED:
        return  # a check without witnesses does not undo what an earlier check showed
    was_node = current is not None and current.scope is Scope.NODE
    if fault.scope is Scope.NODE:
        at_once = was_node or not (after_leaf or is_held_back)
    else:  # stop blaming the node as soon as its mates fail too
        at_once = was_node and fault.scope is Scope.DOMAIN and not fault.never_worked
    if not at_once and fault.kind is not Kind.FLAKY and progress.failures < CONFIRMATIONS:
        return
    if current is None:
        back_soon = _cleared_lately(progress, now, interval)
        progress.relapses = min(progress.relapses + 1, MAX_RELAPSES) if back_soon else 0
    progress.fault = replace(fault, since=current.since if current else now)


def record_inconclusive(progress: FaultProgress) -> None:
    """Record a check that neither failed nor passed cleanly. Both counts start again."""
    progress.pending, progress.failures, progress.passes = None, 0, 0
    if progress.fault:  # one of its witnesses may be the broken one by now
        progress.fault = replace(progress.fault, witnesses=())


def record_pass(progress: FaultProgress, now: float) -> None:
    progress.pending, progress.failures = None, 0
    if progress.fault is None:
        return
    progress.passes += 1
    needed = CALM_RINGS if progress.fault.kind is Kind.FLAKY else RETESTS
    if progress.passes >= needed << progress.relapses:
        progress.fault, progress.passes, progress.cleared_at = None, 0, now


def open_paths(saved: LaneState) -> list[str]:
    return [name for name, path in saved.paths.items() if path.is_open]


def forget_old_paths(saved: LaneState, members: Container[str], now: float, interval: float) -> None:
    """Drop the paths that are settled, and those to members that have left and cannot be retested."""
    for name, path in list(saved.paths.items()):
        path.unlisted = 0 if name in members else path.unlisted + 1
        settled = not (path.is_open or _cleared_lately(path, now, interval))
        if settled or path.unlisted >= UNLISTED_CHECKS:
            del saved.paths[name]
