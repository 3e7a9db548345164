"""Keeps probes off GPUs that a scheduler has given away, however idle they look."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Protocol

from ringwatch.model.owners import Owner, OwnersReading, SchedulerAnswer
from ringwatch.model.rings import Waiver
from ringwatch.sensors.base import SensorError

ReadOwners = Callable[[], Awaitable[OwnersReading]]

POLL_INTERVAL = 0.2  # the kubelet has no watch, and one rate limit for all of its clients
POLL_TIMEOUT = 0.75
REFUSAL_TIME = 2  # for which the scheduler's answer turns away a requested probe without a new request


class SchedulerView(Protocol):
    """The latest answer of Slurm's controller and the API server. Asking them again is costly."""

    @property
    def answer(self) -> SchedulerAnswer: ...

    @property
    def age(self) -> float: ...

    async def refresh(self, *, may_reuse: bool = True) -> None: ...


class Allocations:
    """Joins two sources for `GpuAdmission`.

    The node's own (the kubelet and Slurm's cgroups) is cheap to poll, and misses some allocations.
    The scheduler misses none, and is asked once before a probe.
    """

    def __init__(
        self, read: ReadOwners, now: Callable[[], float], scheduler: SchedulerView | None = None
    ) -> None:
        self._read = read
        self._now = now
        self._scheduler = scheduler
        self._latest_reading: OwnersReading | None = None
        self._owners: Sequence[Owner] = ()
        self._doubt: str | None = "the GPUs' owners have not been read yet"
        self._was_taken = True
        self.free_since = 0.0

    def owner(self, waiver: Waiver | None = None) -> str | None:
        """Says why the GPUs are not free. The allocation of the waiver's job does not count."""
        # A prolog runs moments after the last job ended, so an older answer must not turn it away.
        is_outdated = waiver and self._scheduler and self._scheduler.age > REFUSAL_TIME
        return self._owner_on_node(waiver) or (None if is_outdated else self._owner_in_answer(waiver))

    def observe(self, reading: OwnersReading | None) -> None:
        """Take in the collector's reading. One that was seen before says nothing about the present."""
        if reading is None:
            self._note(doubt="the GPUs' owners cannot be read")
        elif reading is not self._latest_reading:
            self._note(reading.owners)
        self._latest_reading = reading
        self._note_release()

    async def ask_scheduler(self, waiver: Waiver | None = None) -> str | None:
        """Says why the scheduler's current answer forbids a probe."""
        if self._scheduler:
            await self._scheduler.refresh(may_reuse=not self._owner_in_answer(waiver))
            self._note_release()
        return self._owner_in_answer(waiver)

    async def look(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                self._note((await self._read()).owners)
        except TimeoutError:
            self._note(doubt=f"the GPUs' owners could not be read within {timeout:g} s")
        except SensorError as error:
            self._note(doubt=f"the GPUs' owners cannot be read: {error}")

    async def watch(self, waiver: Waiver | None = None) -> str:
        """Return as soon as there is an owner."""
        while True:
            await self.look(POLL_TIMEOUT)
            if owner := self.owner(waiver):
                return owner
            await asyncio.sleep(POLL_INTERVAL)

    @property
    def _answer(self) -> SchedulerAnswer:
        return self._scheduler.answer if self._scheduler else SchedulerAnswer()

    def _owner_on_node(self, waiver: Waiver | None) -> str | None:
        finished = self._answer.finished
        return self._doubt or _first((each for each in self._owners if each.name not in finished), waiver)

    def _owner_in_answer(self, waiver: Waiver | None) -> str | None:
        return self._answer.error or _first(self._answer.owners, waiver)

    def _note(self, owners: Sequence[Owner] = (), doubt: str | None = None) -> None:
        self._owners, self._doubt = owners, doubt
        self._note_release()

    def _note_release(self) -> None:
        is_taken = bool(self._owner_on_node(None) or self._answer.owners)
        if self._was_taken and not is_taken:
            self.free_since = self._now()
        self._was_taken = is_taken


def _first(owners: Iterable[Owner], waiver: Waiver | None) -> str | None:
    others = (each for each in owners if not waiver or each.name != waiver.job)
    return next((f"{each} has {each.uuid or 'an allocation here'}" for each in others), None)
