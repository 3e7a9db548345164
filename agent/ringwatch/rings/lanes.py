"""One backend's lanes on this node, each with its record."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ringwatch.model.faults import LaneMemory
from ringwatch.model.rings import Lane, Obstacle, Skip, Waiver
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.surroundings import Prober

# A restarted agent may take a while to see its GPUs, and a fault must not blink meanwhile.
# A lane that stays away for longer has been taken out of the settings.
UNLISTED_SECONDS = 300
UNLISTED = Obstacle(Skip.NO_READINGS, "the lane has not shown up since the agent started")


class Lanes:
    def __init__(self, prober: Prober, remembered: Iterable[LaneMemory], wall: Callable[[], float]) -> None:
        self.prober = prober
        self.backend = prober.backend
        self.timing = prober.timing
        self.wall = wall
        own = (memory for memory in remembered if memory.lane.backend == self.backend.name)
        self._records = {memory.lane.rail: self._record(memory) for memory in own}
        self._forget_at = wall() + UNLISTED_SECONDS

    def records(self) -> dict[str, LaneRecord]:
        """By rail, in step with the prober's lanes."""
        lanes = self.prober.lanes()
        for rail, lane in lanes.items():
            if rail not in self._records:
                self._records[rail] = self._record(LaneMemory(lane=lane))
            self._records[rail].lane = lane
        for rail in self._records.keys() - lanes.keys():
            record = self._records[rail]
            record.lane = replace(record.lane, obstacle=UNLISTED)
            if self.wall() > self._forget_at:
                del self._records[rail]
        return {rail: each for rail, each in self._records.items() if rail in lanes or each.standing.faults}

    def shown(self, waiver: Waiver) -> dict[str, Lane]:
        """Each record's lane as it is under the waiver."""
        waived = self.prober.lanes(waiver)
        return {rail: waived.get(rail, record.lane) for rail, record in self.records().items()}

    def memories(self) -> list[LaneMemory]:
        return [record.standing.memory for record in self._records.values()]

    def _record(self, memory: LaneMemory) -> LaneRecord:
        return LaneRecord(memory, self.backend, self.timing, self.wall)
