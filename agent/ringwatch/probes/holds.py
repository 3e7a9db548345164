"""Holds keep the agent off the GPUs and cards, for a driver upgrade or a job. Each one expires."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from ringwatch.model.memory import Hold
from ringwatch.model.rings import Obstacle, Skip

LEAST_STEP = 1  # seconds; less may be the time between reading two clocks


class Holds:
    def __init__(
        self,
        remembered: Mapping[str, Hold],
        wall: Callable[[], float],
        steady: Callable[[], float] | None = None,
    ) -> None:
        """`steady` is a clock that nobody sets. With it, a hold keeps its length if `wall` is stepped."""
        self._holds = dict(remembered)
        self._wall = wall
        self._steady = steady or wall
        self._offset = wall() - self._steady()

    def active(self) -> dict[str, Hold]:
        """By name. Two jobs on one node each place their own, and neither lifts the other's."""
        self._follow_step()
        self._holds = {name: hold for name, hold in self._holds.items() if hold.until > self._wall()}
        return dict(self._holds)

    def place(self, name: str, seconds: float, *, keep_readings: bool) -> None:
        self._follow_step()
        self._holds[name] = Hold(until=self._wall() + seconds, keep_readings=keep_readings)

    def release(self, name: str) -> None:
        self._holds.pop(name, None)

    @property
    def stop_readings(self) -> bool:
        return any(not hold.keep_readings for hold in self.active().values())

    def obstacle(self) -> Obstacle | None:
        if not (holds := self.active()):
            return None
        until = datetime.fromtimestamp(max(hold.until for hold in holds.values()), UTC)
        return Obstacle(Skip.HELD, f"held by {', '.join(holds)} until {until:%Y-%m-%d %H:%M:%S} UTC")

    def _follow_step(self) -> None:
        if abs(step := self._wall() - self._steady() - self._offset) >= LEAST_STEP:
            self._offset += step
            self._holds = {name: replace(hold, until=hold.until + step) for name, hold in self._holds.items()}
