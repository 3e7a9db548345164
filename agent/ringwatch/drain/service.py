"""Runs the decisions of `decision` against a scheduler, for the agent and for its prolog."""

import asyncio
import dataclasses
import logging
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from msgspec.structs import replace

from ringwatch.collectors.base import CollectorError, CollectorLoop
from ringwatch.config.settings import Settings
from ringwatch.drain import decision
from ringwatch.drain.decision import NodeHealth, SchedulerView
from ringwatch.history.store import History
from ringwatch.model.catalogue import node as causes
from ringwatch.model.drain import DrainCause, DrainState, Write
from ringwatch.model.findings import Finding
from ringwatch.model.history import Event, EventKind
from ringwatch.model.snapshot import CollectorStatus
from ringwatch.model.text import counted, first_few, natural_key

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT = 20  # for each call to the scheduler
MAX_WRITES = 8  # in one pass, counting attempts at slots that other nodes win
FIRST_READS_PER_SECOND, READS_PER_SECOND = 100, 10  # by all agents together
FIRST_RETRY_INTERVALS = 4  # after a soak that did not pass; the pause then doubles
MAX_RETRY = 3600
SOAKS_BEFORE_WARNING = 5
NODES_SHOWN = 5


class NoSchedulerError(CollectorError):
    """The agent finds no scheduler on this node."""


class DrainBackend(Protocol):
    """A scheduler. A write returns False if it was not made, and raises CollectorError if that is unknown."""

    name: str

    async def read_view(self, *, with_jobs: bool) -> SchedulerView: ...

    async def take_slot(self, number: int) -> bool:
        """Take the slot, unless any node has it. This is atomic."""

    async def free_slot(self, number: int) -> bool: ...

    async def drain(self, reason: str) -> bool:
        """Drain the node, unless it is out of service already."""

    async def resume(self, reason: str) -> bool:
        """Resume the node, if it still has this reason."""

    def reason_for(self, cause: DrainCause, *, needs_person: bool) -> str: ...

    def resume_command(self) -> str: ...


class LocalNode(Protocol):
    """This node, as the rest of the agent knows it."""

    def health(self) -> NodeHealth | None:
        """Return None until the agent has judged the node once."""

    def members(self) -> int: ...

    async def due(self) -> Sequence[DrainCause]:
        """Return the node's own faults that have lasted long enough for a drain."""

    async def still_own(self, due: Sequence[DrainCause]) -> Sequence[DrainCause]:
        """Ask the peers again, and leave out the faults that they share."""

    async def examine(self, drained_for: Sequence[DrainCause]) -> str:
        """Run the tests that come before a resume. Return why they did not pass, or ""."""


class DrainService:
    """Drains and resumes this node. With `drain: none` it drains only for the prolog, and never resumes."""

    def __init__(
        self,
        settings: Settings,
        backend: DrainBackend,
        node: LocalNode,
        saved: DrainState,
        *,
        save: Callable[[], Awaitable[None]],
        history: History,
        wall: Callable[[], float],
        rng: random.Random,
        changed: Callable[[], None],
    ) -> None:
        self._is_automatic = settings.drain != "none"
        self._percent = settings.drain_max_percent
        self._interval = settings.collect_interval
        self._backend = backend
        self._node = node
        self._save = save
        self._history = history
        self._wall = wall
        self._rng = rng
        self._changed = changed
        self.state = saved
        if saved.scheduler not in ("", backend.name):
            self.state = DrainState(last_drain=saved.last_drain)
        self._loop = CollectorLoop("drain", self, self._interval, changed)
        self._is_needed = asyncio.Event()
        if self._is_automatic or self._has_unfinished_work():
            self._is_needed.set()
        self._lock = asyncio.Lock()
        self._view: SchedulerView | None = None
        self._error = ""
        self._next_read: float | None = None  # on the loop's clock; None while no read is needed
        self._refused: Sequence[DrainCause] = ()  # the faults for which the cap had no room
        self._soak: asyncio.Task[str] | None = None
        self._failed_soaks: tuple[int, str] = (0, "")  # how many in a row, and why the last
        self._next_soak = -math.inf

    async def run(self) -> None:
        await self._is_needed.wait()
        await self._loop.run()

    def statuses(self) -> list[CollectorStatus]:
        status = self._loop.status()
        return [status] if status and self._loop.tried.is_set() else []

    async def close(self) -> None:
        """Stop the soak. The node stays drained, since its fault outlasts the agent."""
        await self._stop_soak()

    async def read(self) -> bool:
        """Run one pass for `CollectorLoop`. The scheduler is asked only during a fault, a drain or a slot."""
        async with self._lock:
            if not (health := self._node.health()):
                return False
            self.state = decision.after_health(self.state, health)
            if decision.not_ready(self.state, health):
                await self._stop_soak()
            self._refused = [each for each in self._refused if each in health.findings]
            due = self._not_overridden(await self._node.due()) if self._is_automatic else []
            if self._is_time_to_read(has_fault=bool(due or self._refused)):
                if due and not self.state.is_drained:
                    due = await self._node.still_own(due)
                await self._act(due)
            if self._error:
                raise CollectorError(self._error)
            return True

    async def drain_for_prolog(self, name: str, found: Sequence[DrainCause]) -> str:
        """Drain the node now. Return why it is still in service, or "". Raises NoSchedulerError."""
        async with self._lock:
            try:
                if (own_name := (await self._read_view()).node) != name:
                    return f"the agent is that of {own_name}, and not of {name}"
            except NoSchedulerError:
                raise
            except CollectorError as error:
                return str(error)
            self._is_needed.set()
            await self._act(due := self._not_overridden(found))
            self._changed()
            if self.state.is_drained or (self._view and self._view.is_out and not self._error):
                return ""
            if not due:
                return "a person has resumed it with this fault" if found else "it has no fault of its own"
            return self._error or self._at_the_cap() or "the scheduler has not confirmed the drain"

    def findings(self) -> list[Finding]:
        state = self.state
        found = []
        if at_the_cap := self._at_the_cap():
            evidence = f"the node stays in service with {self._refused[0]}: {at_the_cap}"
            found.append(causes.DRAIN_CAP_REACHED.found(evidence))
        if state.is_drained:
            found.append(self._drain_finding())
        elif state.overridden and self._is_automatic and self._view and not self._view.is_out:
            evidence = f"a person has resumed the node with {state.overridden[0]}"
            found.append(causes.DRAIN_OVERRIDDEN.found(evidence))
        return found

    def _drain_finding(self) -> Finding:
        state, (failures, failure) = self.state, self._failed_soaks
        drained = f"ringwatch has drained the node for {state.causes[0]}"
        by_hand = f"Repair and test the node, and then run `{self._backend.resume_command()}`."
        if not self._is_automatic:
            return causes.NODE_DRAINED.found(f"{drained}, from the prolog", fix=by_hand)
        if state.needs_person or failures >= SOAKS_BEFORE_WARNING:
            why = f"{failures} soaks have not passed: {failure}"
            why = "it is the second drain in a week" if state.needs_person else why
            return causes.DRAIN_NEEDS_PERSON.found(f"{drained}, and {why}", fix=by_hand)
        why = decision.not_ready(state, self._health()) or (self._view.busy if self._view else "")
        if not why and failure and not self._soak:
            why = f"its last soak did not pass: {failure}"
        return causes.NODE_DRAINED.found(f"{drained}; {why or 'it is being tested'}")

    def _health(self) -> NodeHealth:
        return self._node.health() or NodeHealth(fit=None)

    def _at_the_cap(self) -> str:
        if not (self._refused and (view := self._view)):
            return ""
        limit = counted(decision.cap(view.size, self._percent), "node")
        holders = first_few(sorted(view.counted, key=natural_key), NODES_SHOWN)
        return f"ringwatch drains at most {limit} of {view.size:,}, and has drained {holders}"

    def _not_overridden(self, faults: Sequence[DrainCause]) -> Sequence[DrainCause]:
        # With `drain: none`, the prolog fails for as long as the fault lasts.
        return [each for each in faults if not (self._is_automatic and each in self.state.overridden)]

    def _has_unfinished_work(self) -> bool:
        return bool(self.state.has_slot or self.state.reason or self.state.unanswered)

    def _is_time_to_read(self, *, has_fault: bool) -> bool:
        """Spread the scheduler reads over time, since all nodes may start or fail at once."""
        now = asyncio.get_running_loop().time()
        may_have_lost_state = self._is_automatic and not self._view
        if not (has_fault or may_have_lost_state or self._has_unfinished_work()):
            self._next_read, self._error = None, ""
            return False
        if self._next_read is None:
            spread = self._node.members() / FIRST_READS_PER_SECOND
            self._next_read = now + (self._rng.uniform(0, spread) if spread > self._interval else 0)
        has_result = self._soak is not None and self._soak.done() and not self._error
        if now < self._next_read and not has_result:
            return False
        self._next_read = now + self._node.members() / READS_PER_SECOND * self._rng.uniform(0.5, 1.5)
        return True

    async def _act(self, due: Sequence[DrainCause]) -> None:
        """Alternate between reading the scheduler and writing to it, until nothing is left to do."""
        try:
            for _ in range(MAX_WRITES):
                view = await self._read_view()
                await self._update_soak(view)
                due = self._not_overridden(due)
                has_passed = self._soak is not None and self._soak.done()
                write = decision.next_write(
                    self.state, view, self._percent, is_due=bool(due), has_passed=has_passed
                )
                has_room = view.is_out or view.own_slots or decision.free_slots(view, self._percent)
                self._refused = () if has_room else due or self._refused
                if not write:
                    break
                await self._write(write, view, due)
        except CollectorError as error:
            self._error = str(error)
        else:
            self._error = ""

    async def _read_view(self) -> SchedulerView:
        may_soak = self._is_automatic and not decision.not_ready(self.state, self._health())
        view = await self._with_timeout(self._backend.read_view(with_jobs=may_soak))
        self._view = view
        self._apply(*decision.after_view(self.state, view, self._health(), self._wall()))
        if not may_soak:  # The view has no jobs, so it must not start a soak.
            return dataclasses.replace(view, busy=view.busy or "its jobs have not been listed yet")
        return view

    async def _write(self, write: Write, view: SchedulerView, due: Sequence[DrainCause]) -> None:
        if write is Write.DRAIN and not self.state.reason:
            needs_person = decision.is_second_drain(
                self.state, self._history.events(EventKind.DRAIN), self._wall()
            )
            reason = self._backend.reason_for(due[0], needs_person=needs_person)
            self.state = replace(self.state, reason=reason, causes=tuple(due), needs_person=needs_person)
        before = replace(self.state, scheduler=self._backend.name)
        self.state = decision.before_write(before, write, self._wall())
        await self._save()
        match write:
            case Write.TAKE_SLOT:
                request = self._backend.take_slot(self._rng.choice(decision.free_slots(view, self._percent)))
            case Write.DRAIN:
                request = self._backend.drain(before.reason)
            case Write.RESUME:
                request = self._backend.resume(before.reason)
            case Write.FREE_SLOT:
                request = self._backend.free_slot(view.own_slots[0])
        is_done = await self._with_timeout(request)
        self._apply(*decision.after_write(before, write, self._wall()) if is_done else (before, None))
        await self._save()

    async def _with_timeout(self, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(TIMEOUT):
                return await call
        except TimeoutError:
            raise CollectorError(f"the scheduler did not answer within {TIMEOUT} s") from None

    def _apply(self, state: DrainState, event: Event | None) -> None:
        self.state = state
        if event:
            log.info("%s", event.text)
            self._history.record(event)
            self._failed_soaks, self._next_soak = (0, ""), -math.inf

    async def _update_soak(self, view: SchedulerView) -> None:
        """Start or stop the soak, and discard a failed one.

        So if `_soak` is done afterwards, it has passed.
        """
        now = asyncio.get_running_loop().time()
        if not self.state.is_drained or view.busy or decision.not_ready(self.state, self._health()):
            await self._stop_soak()
        elif not self._soak:
            if now >= self._next_soak:
                self._soak = asyncio.create_task(self._node.examine(self.state.causes))
        elif self._soak.done():
            soak, self._soak = self._soak, None
            if failure := soak.result():
                self._note_failure(failure)
            else:
                self._soak = soak

    def _note_failure(self, failure: str) -> None:
        log.info("the node stays drained: %s", failure)
        count = self._failed_soaks[0]
        pause = min(FIRST_RETRY_INTERVALS * self._interval * 2 ** min(count, 20), MAX_RETRY)
        self._failed_soaks, self._next_soak = (count + 1, failure), asyncio.get_running_loop().time() + pause

    async def _stop_soak(self) -> None:
        """Cancel the soak, or discard its pass. A cancelled soak counts as failed."""
        soak, self._soak = self._soak, None
        if not soak:
            return
        soak.cancel()
        await asyncio.wait([soak])
        if failure := "it was called off" if soak.cancelled() else soak.result():
            self._note_failure(failure)
