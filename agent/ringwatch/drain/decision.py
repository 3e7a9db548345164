"""Decides when to drain and resume this node. Every function is pure.

The cap is a set of numbered slots in the scheduler, which gives each to one node only. A node takes a slot
before it is drained, and frees it after it is back. Nobody frees another node's slot. So the cap holds
whichever agent dies, and whenever.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.drain import DrainCause, DrainState, Write
from ringwatch.model.findings import Component
from ringwatch.model.history import Event, EventKind

WEEK = 7 * 24 * 3600
# A request that got no answer may still be in the scheduler's queue. Munge's credentials expire after this.
LATE_WRITE = 300
TOWARDS_DRAIN = (Write.TAKE_SLOT, Write.DRAIN)


class OwnReason(NamedTuple):
    """A drain reason that ringwatch wrote, parsed."""

    cause: str
    place: str
    needs_person: bool


@dataclass(frozen=True, kw_only=True)
class SchedulerView:
    """What the scheduler says of this node, and of the cap."""

    node: str  # the scheduler's name for it
    is_out: bool = False  # drained, down or tainted, by anybody
    reason: str = ""
    own_reason: OwnReason | None = None
    busy: str = ""  # why the node must not be soaked or resumed now, such as a job
    size: int  # of the cluster, as far as this agent is sure
    slots: Mapping[int, str] = field(default_factory=dict)  # the node that has each
    drained: frozenset[str] = frozenset()  # the nodes with one of ringwatch's reasons, with a slot or not

    @property
    def own_slots(self) -> list[int]:
        return [number for number, node in self.slots.items() if node == self.node]

    @property
    def counted(self) -> set[str]:
        """The other nodes that count against the cap."""
        return {*self.slots.values(), *self.drained} - {self.node}


@dataclass(frozen=True, kw_only=True)
class NodeHealth:
    """What the agent says of this node."""

    fit: bool | None
    findings: frozenset[DrainCause] = frozenset()  # every warning and critical finding
    own: tuple[DrainCause, ...] = ()  # those that make it unfit
    is_silenced: bool = False


def cap(size: int, percent: int) -> int:
    return max(1, size * percent // 100)


def free_slots(view: SchedulerView, percent: int) -> list[int]:
    """Return the slots that this node may try to take.

    It returns only as many as the cap has room for, and the lowest. Agents that race then compete for the
    same slots.
    """
    limit = cap(view.size, percent)
    room = limit - len(view.slots) - len(view.counted - set(view.slots.values()))
    return [number for number in range(1, limit + 1) if number not in view.slots][: max(room, 0)]


def after_health(state: DrainState, health: NodeHealth) -> DrainState:
    """Add the faults that a drained node gains, and end an override once its fault is seen to be gone."""
    causes = tuple(dict.fromkeys((*state.causes, *health.own))) if state.is_drained else state.causes
    overridden = tuple(each for each in state.overridden if each in health.findings or not health.fit)
    return replace(state, causes=causes, overridden=overridden)


def after_view(
    state: DrainState, view: SchedulerView, health: NodeHealth, now: float
) -> tuple[DrainState, Event | None]:
    """Update the state from the scheduler, where a person or a late request may have changed the node."""
    event = None
    if view.is_out and state.reason and view.reason == state.reason:
        if not state.is_drained:
            state, event = _drained(state, now)
    elif state.is_drained and state.unanswered is Write.RESUME and not view.is_out:
        state, event = _resumed(state)
    elif state.is_drained:
        uncleared = [each for each in state.causes if each in health.findings]
        overridden = tuple(dict.fromkeys((*state.overridden, *uncleared)))
        state = replace(_without_drain(state), overridden=overridden)
        event = (
            Event(kind=EventKind.DRAIN, text=f"somebody else has taken over the drain: {view.reason}")
            if view.is_out
            else Event(kind=EventKind.RESUME, text="somebody else has resumed the node")
        )
    elif view.is_out and view.own_reason and view.own_slots and not state.has_slot:
        # The state file was lost. A person could type the reason, but would not take a slot too.
        cause = DrainCause(view.own_reason.cause, view.own_reason.place, Component.NODE)
        state = replace(state, reason=view.reason, causes=(cause,), needs_person=view.own_reason.needs_person)
        state, event = _drained(state, now)
    if state.unanswered and abs(now - state.unanswered_at) >= LATE_WRITE:
        state = replace(state, unanswered=None, unanswered_at=0)
    if not state.is_drained and not state.unanswered:
        state = _without_drain(state)
    return replace(state, has_slot=bool(view.own_slots)), event


def next_write(
    state: DrainState, view: SchedulerView, percent: int, *, is_due: bool, has_passed: bool
) -> Write | None:
    """Choose the next request. `is_due` says that a fault calls for a drain, `has_passed` that a soak has."""
    wanted = None
    if state.is_drained:
        if has_passed and not view.busy:
            wanted = Write.RESUME
        elif not view.own_slots and free_slots(view, percent):  # somebody has deleted it
            wanted = Write.TAKE_SLOT
    elif is_due and not view.is_out:
        wanted = Write.DRAIN if view.own_slots else Write.TAKE_SLOT if free_slots(view, percent) else None
    elif view.own_slots:
        wanted = Write.FREE_SLOT
    # A late drain must find its slot still taken, and a late release must find no drain that relies on it.
    is_safe = not state.unanswered or (state.unanswered in TOWARDS_DRAIN and wanted in TOWARDS_DRAIN)
    return wanted if is_safe else None


def is_second_drain(state: DrainState, earlier: Iterable[Event], now: float) -> bool:
    """Whether the node was drained in the last week, by the state file or the history. Either may be lost."""
    times = (state.last_drain, *(each.time for each in earlier if each.cause))
    return any(each is not None and now - each < WEEK for each in times)


def before_write(state: DrainState, write: Write, now: float) -> DrainState:
    """Return what to save before the request, in case the agent never learns its outcome."""
    return replace(state, unanswered=write, unanswered_at=now)


def after_write(state: DrainState, write: Write, now: float) -> tuple[DrainState, Event | None]:
    """Return the state, and any event, after the scheduler has carried out the request."""
    if write is Write.DRAIN:
        return _drained(state, now)
    if write is Write.RESUME:
        return _resumed(state)
    return replace(state, has_slot=write is Write.TAKE_SLOT), None


def not_ready(state: DrainState, health: NodeHealth) -> str:
    """Return why the drained node may not start its soak yet, or "" if it may."""
    if state.needs_person:
        return "it is the second drain in a week"
    if health.is_silenced:
        return "the node is silenced"
    if uncleared := [each for each in state.causes if each in health.findings]:
        return f"{'that' if uncleared[0] == state.causes[0] else uncleared[0]} has not cleared"
    return "" if health.fit else "the node is not known to be fit"


def _drained(state: DrainState, now: float) -> tuple[DrainState, Event]:
    first = state.causes[0]
    text = f"drained for {first}"
    if state.needs_person:
        text += "; as the second in a week, it waits for a person"
    event = Event(kind=EventKind.DRAIN, text=text, cause=first.cause, device=first.place)
    return replace(state, is_drained=True, last_drain=now), event


def _resumed(state: DrainState) -> tuple[DrainState, Event]:
    event = Event(kind=EventKind.RESUME, text="resumed: the fault has gone, and a soak has passed")
    return _without_drain(state), event


def _without_drain(state: DrainState) -> DrainState:
    return replace(state, reason="", is_drained=False, causes=(), needs_person=False)
