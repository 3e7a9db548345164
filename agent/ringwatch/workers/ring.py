"""The parts of every backend's worker: its place in a ring, and its ends of two hops."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable

import meters
import trains

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TRIES = 3
PATTERN_PERIOD = 4093  # a prime, so that a misplaced packet or page cannot line up with the pattern
PERIODS_IN_A_PIECE = 16  # small enough for the CPU's cache, and for malloc to reuse
STUCK_CALL_GRACE = 0.5  # seconds past a deadline after which a thread is taken to be stuck in a library


class LinkError(Exception):
    """The partner could not be reached, or did not do its part."""


class LocalError(Exception):
    """This node's own device or library failed. It says nothing about the link."""


class End:
    """This node's view of one hop: the one that it sends, or the one that it receives."""

    def __init__(self, timeout: float, stopping: threading.Event) -> None:
        self._timeout = timeout
        self._stopping = stopping
        self._times: list[float] = []
        self._cpu_waits: list[float] = []
        self._trains: list[trains.Train] = []
        self.tries = 0  # that have moved their bytes through this end
        self._phases_with_strays: set[str] = set()
        self.settled = threading.Event()
        self.error = ""
        self.awaited = ""  # the cause of a missed deadline, if it is known
        self.corrupt = False
        self.latency: float | None = None
        self.enter("connect")

    def enter(self, phase: str, extra: float = 0) -> None:
        """Begin a phase, with a fresh deadline that is `extra` seconds later than usual."""
        if not self.settled.is_set():
            self.phase = phase
        self.deadline = time.monotonic() + self._timeout + extra

    def remaining(self) -> float:
        """Return the seconds left in this phase. Raises when there are none."""
        left = self.deadline - time.monotonic()
        if left <= 0 or self._stopping.is_set():
            awaited = f", waiting for {self.awaited}" if self.awaited else ""
            raise LinkError(f"timed out after {self._timeout:g} s{awaited}")
        return left

    def transfer(self, move: Callable[[], object], *, timed: bool) -> None:
        """Run one try of the hop. Only one end of a hop is timed, but both note their wait for a CPU."""
        waited, start = meters.cpu_wait(), time.perf_counter()
        move()
        if timed:
            self._times.append(time.perf_counter() - start)
        self._cpu_waits.append(meters.cpu_wait() - waited)
        self.tries += 1

    @property
    def best_seconds(self) -> float | None:
        return min(self._times, default=None)

    def add_train(self, train: trains.Train | None) -> None:
        if train:
            self._trains.append(train)

    def check(self, received: bytes | bytearray, expected: list[bytes]) -> None:
        whole = memoryview(received)
        self.check_as_read(lambda start, size: whole[start : start + size], expected)

    def check_as_read(self, read: Callable[[int, int], memoryview], expected: list[bytes]) -> None:
        """Compare every byte with the pieces that were to be sent. `read` takes each one's start and size."""
        start = 0
        for piece in expected:
            received = read(start, len(piece))
            # `==` would go through a view byte by byte.
            if len(received) != len(piece) or not piece.startswith(received):
                offset = start + next(i for i, byte in enumerate(piece) if received[i] != byte)
                self.corrupt = True
                raise LinkError(f"byte {offset} of {sum(map(len, expected))} is wrong")
            start += len(piece)

    def note_stray(self) -> None:
        """Record that a connection from outside the ring has delayed this phase."""
        self._phases_with_strays.add(self.phase)

    @property
    def is_spoilt_by_strays(self) -> bool:
        return bool(self.error) and self.phase in self._phases_with_strays

    def settle(self, error: str) -> None:
        """Record a pass, or a failure with its error. Only the first call counts."""
        if not self.settled.is_set():
            self.error = error
            self.settled.set()

    def report(self) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "error": self.error,
            "corrupt": self.corrupt,
            "seconds": self.best_seconds,
            "train": trains.typical(self._trains),
            "latency": self.latency,
            "cpu_wait": sum(self._cpu_waits) / max(len(self._cpu_waits), 1),
        }


class Seat:
    """This node's place in the ring of one lane."""

    def __init__(self, request: dict[str, Any], plan: dict[str, Any], stopping: threading.Event) -> None:
        self.timeout: float = request["timeout"]
        self.payload_bytes: int = request["payload_bytes"]
        self.offers: list[dict[str, Any]] = plan["offers"]
        self.rank: int = plan["rank"]
        self.seed: int = plan["seed"]
        self.flow_label: int = plan["flow_label"]
        # A scheduled ring stops after a try that took less than this.
        self._sound_seconds: float = request.get("timing_noise", 0) if plan.get("brief") else 0
        self.size = len(self.offers)
        self.next = (self.rank + 1) % self.size
        self.previous = (self.rank - 1) % self.size
        self.stopping = stopping
        self.sending = End(self.timeout, stopping)
        self.receiving = End(self.timeout, stopping)
        self.local_error = ""
        self.cpu_waits = [0.0]  # of each task, in all
        self.may_slow_trains = False  # those that it receives

    def is_content_with(self, end: End) -> bool:
        """Whether the tries so far are enough."""
        return end.best_seconds is not None and end.best_seconds <= self._sound_seconds

    def pattern(self, sender: int, attempt: int) -> list[bytes]:
        """Make the bytes of one try. They differ by probe, sender and try, so stale data cannot pass.

        They come as one piece many times over, since fresh memory for all costs more than sending it.
        """
        block = random.Random((self.seed << 8) | (sender << 4) | attempt).randbytes(PATTERN_PERIOD)
        piece = block * PERIODS_IN_A_PIECE
        repeats, rest = divmod(self.payload_bytes, len(piece))
        return [piece] * repeats + [piece[:rest]]

    def await_turn(self) -> None:
        """Wait for the earlier hops, but not for long: a dead hop must not delay the healthy ones."""
        if self.rank:
            self.receiving.settled.wait(self.timeout / 8)
        self.sending.enter("connect")


class Endpoint:
    """One lane's device, opened. A backend's constructor takes the lane's settings and makes the offer."""

    offer: dict[str, Any]
    link_rate: float | None = None  # in bytes a second, if the worker reads it

    def tasks(self, seat: Seat) -> list[tuple[Callable[[], None], list[End]]]:
        """Return the functions to run side by side, each with the ends that pass or fail with it."""
        raise NotImplementedError

    def time_lost(self, seat: Seat) -> float:
        """Return the seconds by which waiting for a CPU has delayed the tasks."""
        return max(seat.cpu_waits)

    def log(self) -> str:
        """Return the library's log."""
        return ""

    def close(self) -> None:
        """Release what the end of the process would not release in good order."""
