"""Reads one sensor on a clock of its own, so that a sensor that hangs delays no other."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ringwatch.model.snapshot import CollectorStatus
from ringwatch.sensors.base import Sensor, SensorError, SensorHungError

log = logging.getLogger(__name__)

Reading = TypeVar("Reading")

STALE_INTERVALS = 3
LEAST_PAUSE = 0.1  # between readings, however often they are asked for


class Collector(Generic[Reading]):
    def __init__(
        self, name: str, sensor: Sensor[Reading], interval: float, changed: Callable[[], None]
    ) -> None:
        self.name = name
        self._sensor = sensor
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
        """The latest reading, unless the sensor has failed since or is overdue."""
        return self.last_good if time.monotonic() < self._fresh_until and not self.paused else None

    def status(self) -> CollectorStatus | None:
        """None while paused, which is neither a success nor a failure."""
        if self.paused:
            return None
        success = self.reading is not None
        return CollectorStatus(
            name=self.name,
            success=success,
            error="" if success else self._error or "waiting for the sensor to answer",
            hung=self._hung,
            duration_seconds=self._duration,
            last_success=self._last_success,
        )

    def read_soon(self) -> None:
        self._wanted.set()

    async def pause(self) -> None:
        """Let go of the device, and leave it alone until `resume`."""
        self.paused, self._hung, self._fresh_until = True, False, 0
        await self._sensor.close()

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
                await asyncio.sleep(LEAST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._until_next_beat()):
                        await self._wanted.wait()
        finally:
            await self._sensor.close()

    def _until_next_beat(self) -> float:
        """Collectors keep the same beat, so that one snapshot takes in all of their readings."""
        return -asyncio.get_running_loop().time() % self._interval

    async def _collect(self) -> None:
        start = time.monotonic()
        try:
            self.last_good = await self._sensor.read()
        except SensorError as error:
            self._fail(str(error), hung=isinstance(error, SensorHungError))
        except Exception as error:  # noqa: BLE001 - a bug in one sensor must not end the others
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
