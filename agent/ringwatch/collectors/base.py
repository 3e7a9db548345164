"""What collectors share: their interface, the loop that runs each, and a guard against reads that hang."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

from ringwatch.blocking import STEPS, Deadline, ThreadRunner, is_shortage, wait_for_event
from ringwatch.model.snapshot import CollectorStatus

log = logging.getLogger(__name__)
Reading_co = TypeVar("Reading_co", covariant=True)
Reading = TypeVar("Reading")
T = TypeVar("T")


class CollectorError(Exception):
    """A collector has no reading. The message is for the operator."""


class CollectorHungError(CollectorError):
    """The driver or device did not answer in time."""


def raise_if_shortage(error: Exception) -> None:
    """Fail the reading if the agent is out of file descriptors, or healthy hardware would look absent."""
    if isinstance(error, OSError) and is_shortage(error):
        raise CollectorError(f"cannot open a file: {error.strerror}") from error


class Collector(Protocol[Reading_co]):
    async def read(self) -> Reading_co:
        """Return a fresh reading or raise CollectorError, within the collector's own deadline.

        Never blocks the event loop. Hardware that the node lacks gives an empty reading.
        """

    async def close(self) -> None:
        """Close every handle within a second. A later read opens them again."""


STALE_INTERVALS = 3  # A reading is dropped when it is this many intervals old.
MIN_PAUSE = 0.1  # between readings, however often they are asked for


class CollectorLoop(Generic[Reading]):
    """Runs one collector at an interval, and keeps its latest reading.

    Each collector has its own loop, so one that hangs delays no other.
    """

    def __init__(
        self, name: str, collector: Collector[Reading], interval: float, changed: Callable[[], None]
    ) -> None:
        self.name = name
        self._collector = collector
        self._interval = interval
        self._changed = changed
        self._wanted = asyncio.Event()
        self._error = ""
        self._hung = False
        self._duration: float | None = None
        self._last_success: float | None = None
        self._fresh_until = 0.0
        self.paused = False
        self.last_good: Reading | None = None
        self.tried = asyncio.Event()

    @property
    def reading(self) -> Reading | None:
        """The latest reading, unless the collector has failed since or is overdue."""
        return self.last_good if time.monotonic() < self._fresh_until and not self.paused else None

    def status(self) -> CollectorStatus | None:
        """Return None while paused, which is neither a success nor a failure."""
        if self.paused:
            return None
        success = self.reading is not None
        return CollectorStatus(
            name=self.name,
            success=success,
            error="" if success else self._error or "waiting for the collector to answer",
            hung=self._hung,
            duration_seconds=self._duration,
            last_success=self._last_success,
        )

    def read_soon(self) -> None:
        self._wanted.set()

    async def pause(self) -> None:
        """Close the device, and leave it alone until `resume`."""
        self.paused, self._hung, self._fresh_until = True, False, 0
        await self._collector.close()

    def resume(self) -> None:
        if self.paused:
            self.paused, self._duration = False, None
            self.read_soon()

    async def run(self) -> None:
        try:
            while True:
                self._wanted.clear()
                if not self.paused:
                    await self._collect()
                self.tried.set()
                await asyncio.sleep(MIN_PAUSE)
                await wait_for_event(self._wanted, self._until_next_beat())
        finally:
            await self._collector.close()

    def _until_next_beat(self) -> float:
        """Align all loops to the same instants, so that one snapshot takes in all of their readings."""
        return -asyncio.get_running_loop().time() % self._interval

    async def _collect(self) -> None:
        start = time.monotonic()
        try:
            self.last_good = await self._collector.read()
        except CollectorError as error:
            self._fail(str(error), hung=isinstance(error, CollectorHungError))
        except Exception as error:  # noqa: BLE001 - a bug in one collector must not end the others
            self._fail(f"internal error: {error!r}", error)
        else:
            if self._error:
                log.info("the %s collector works again", self.name)
            self._error, self._hung = "", False
            self._last_success = time.time()
            self._fresh_until = time.monotonic() + STALE_INTERVALS * self._interval
        self._duration = time.monotonic() - start
        self._changed()

    def _fail(self, error: str, bug: Exception | None = None, *, hung: bool = False) -> None:
        if self.paused:
            return  # the pause cut this reading short
        if error != self._error:
            log.warning("the %s collector failed: %s", self.name, error, exc_info=bug)
        self._error, self._hung = error, hung
        self._fresh_until = 0


# Each blocked call holds a thread, and a slot in the card's command queue that a job may need.
MAX_BLOCKED = 3
GRACE_SHARE = 0.25  # of a collector's timeout; the rest is left to repeat the job without the blocked call


class BlockedError(OSError):
    """An earlier call of the same name has not returned."""


class _SupersededError(Exception):
    """Ends a thread whose call returns after another thread has taken over its job."""


class HungReadGuard:
    """Lets a collector finish its reading although one read waits for firmware.

    It runs a job of many calls on a thread. When a call blocks, a new thread repeats the job without it.
    """

    def __init__(self, name: str, grace_period: float) -> None:
        self._name = name
        self._grace_period = grace_period
        self._threads = ThreadRunner()
        self._pending: dict[str, Deadline] = {}  # the calls under way, with their grace periods
        self._current = 0  # the thread that has the job

    @property
    def blocked(self) -> tuple[str, ...]:
        """The calls that have outlasted the grace period, oldest first."""
        return tuple(name for name, grace in self._pending.copy().items() if grace.has_passed)

    def is_pending(self, name: str) -> bool:
        return name in self._pending

    def call(self, name: str, function: Callable[[str], T]) -> T:
        """Make one of the job's calls that may block. Raises BlockedError if it is blocked already."""
        if name in self._pending:
            raise BlockedError(name)
        self._pending[name] = Deadline(self._grace_period, now=time.monotonic)
        try:
            return function(name)
        finally:
            del self._pending[name]
            if self._current != threading.get_ident():
                raise _SupersededError

    async def run(self, job: Callable[[], T], deadline: Deadline) -> T:
        """Run the job. Raises TimeoutError at the deadline, or if too many calls block."""
        while len(avoided := self.blocked) < MAX_BLOCKED:
            key = " without ".join([self._name, *avoided])
            attempt = asyncio.create_task(self._threads.run(key, partial(self._take_over, job), deadline))
            try:
                while set(self.blocked) <= set(avoided):
                    await asyncio.wait([attempt], timeout=self._grace_period / STEPS)
                    for name, grace in self._pending.copy().items():
                        if name not in avoided:
                            grace.discount_pause()
                    if attempt.done():
                        return attempt.result()
            finally:
                attempt.cancel()
        raise TimeoutError(f"{MAX_BLOCKED} calls to {self._name} are blocked")

    def _take_over(self, job: Callable[[], T]) -> T:
        self._current = threading.get_ident()
        return job()


TRAINING_SECONDS = 300  # for the cable, and then the subnet manager or LACP


class Training:
    """The time that a new link gets to come up, as after a driver reload or its return from a pod.

    The netdev and RDMA collectors keep one for each link. A link that was there before the agent gets no
    time.
    """

    def __init__(self, *, is_new: bool) -> None:
        self._ends = time.monotonic() + TRAINING_SECONDS if is_new else None

    def goes_on(self, *, up: bool, enabled: bool = True) -> bool:
        """Return whether the link may still be training. Its time starts when it is switched on."""
        if up or self._ends is None:
            self._ends = None
            return False
        if not enabled:
            self._ends = time.monotonic() + TRAINING_SECONDS
        return time.monotonic() < self._ends
