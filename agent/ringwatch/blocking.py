"""Deadlines, and threads for calls that may stall for ever, such as a sysfs read that waits for firmware."""

import asyncio
import contextlib
import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

T = TypeVar("T")

STEPS = 4  # of a Deadline


class NoThreadError(OSError):
    """No thread could be started. It replaces Python's RuntimeError, since callers catch OSError."""


def is_shortage(error: Exception) -> bool:
    """Return whether a call failed for lack of file descriptors, which says nothing about the file."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


async def wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Return when the event is set, or else after `timeout`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


class Deadline:
    """A timeout that does not mistake a pause of the whole agent, as by SIGSTOP or a frozen VM, for a hang.

    Whoever waits for it wakes once in each step. A longer gap was a pause, and counts as only one step.
    A thread must pass `now`, since the default is the running event loop's clock.
    """

    def __init__(self, seconds: float, steps: int = STEPS, now: Callable[[], float] | None = None) -> None:
        self._step = seconds / steps
        self._now = now or asyncio.get_running_loop().time
        self._last_wake = self._now()
        self._due = self._last_wake + seconds

    @property
    def has_passed(self) -> bool:
        return self._due <= self._now()

    def discount_pause(self) -> None:
        """Postpone the deadline by the time since the last call, less one step."""
        now = self._now()
        self._due += max(now - self._last_wake - self._step, 0)
        self._last_wake = now

    async def wait(self, event: asyncio.Event) -> None:
        """Wait until the event is set, or raise TimeoutError. Several tasks may wait under one deadline."""
        while not event.is_set():
            self.discount_pause()
            if self.has_passed:
                raise TimeoutError
            await wait_for_event(event, min(self._step, self._due - self._now()))


class _Call(NamedTuple):
    deadline: Deadline
    returned: asyncio.Event


class ThreadRunner:
    """Runs blocking calls for coroutines, each on a new daemon thread.

    A pool would not do: its threads are joined at exit, so a stuck one would hang the process.
    """

    def __init__(self) -> None:
        self._running: dict[str, _Call] = {}

    async def run(self, key: str, function: Callable[[], T], timeout: float | Deadline) -> T:
        """Return or raise what `function` does, or raise TimeoutError, or NoThreadError.

        Calls with the same key run one at a time. While one is past its deadline, the others fail at once.
        So a stuck device costs one thread and one timeout, however often it is read.
        """
        deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
        while earlier := self._running.get(key):
            if earlier.deadline.has_passed:
                raise TimeoutError(f"an earlier call for {key} is still stuck")
            await deadline.wait(earlier.returned)
        outcome = self._start(key, function)
        # Register the call only now: a thread that failed to start must not hold the key.
        call = self._running[key] = _Call(deadline, asyncio.Event())
        await deadline.wait(call.returned)
        return outcome.result()

    def _start(self, key: str, function: Callable[[], T]) -> Future[T]:
        loop = asyncio.get_running_loop()
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:  # noqa: BLE001 - raised again in the caller
                outcome.set_exception(error)
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(self._finish, key)

        try:
            threading.Thread(target=work, name=key, daemon=True).start()
        except RuntimeError:
            raise NoThreadError(errno.EAGAIN, "the system allows no more threads", key) from None
        return outcome

    def _finish(self, key: str) -> None:
        self._running.pop(key).returned.set()
