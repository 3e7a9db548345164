"""One backend's lanes on this node, each with its record."""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from ringwatch.model.faults import LaneMemory
from ringwatch.model.rings import Lane, Obstacle, Skip, Waiver
from ringwatch.rings.record import LaneRecord
from ringwatch.rings.surroundings import Prober

# A restarted agent may take a while to see its GPUs, and a fault must not blink meanwhile.
# A lane that stays away for longer loses its faults, and keeps what it has reached.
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
        if any(
            rail not in self._records or self._records[rail].lane.slot != lanes[rail].slot for rail in lanes
        ):
            self._follow_cards(lanes)
        for rail, lane in lanes.items():
            self._records[rail].lane = lane
        for rail in self._records.keys() - lanes.keys():
            record = self._records[rail]
            record.lane = replace(record.lane, obstacle=UNLISTED)
            if self.wall() > self._forget_at:
                record.standing.forget(lambda _fault: True)
        return {rail: each for rail, each in self._records.items() if rail in lanes or each.standing.faults}

    def in_use(self) -> dict[str, LaneRecord]:
        """The records that operators get to see."""
        return {rail: each for rail, each in self.records().items() if not each.is_unused}

    def shown(self, waiver: Waiver) -> dict[str, Lane]:
        """Each record's lane as it is under the waiver."""
        waived = self.prober.lanes(waiver)
        return {rail: waived.get(rail, record.lane) for rail, record in self.records().items()}

    def start_afresh(self) -> None:
        self._records = {}

    def memories(self) -> list[LaneMemory]:
        return [record.standing.memory for record in self._records.values()]

    def _follow_cards(self, lanes: Mapping[str, Lane]) -> None:
        """Give each lane its card's record, so that a rail that is renamed keeps its faults and its past."""
        left, given = dict(self._records), dict[str, LaneRecord]()
        for is_same in (_is_same_card, _is_same_rail):
            for rail in lanes.keys() - given.keys():
                if old := next(
                    (name for name, each in left.items() if is_same(each.lane, lanes[rail])), None
                ):
                    given[rail] = left.pop(old)
        fresh = {rail: self._record(LaneMemory(lane=lanes[rail])) for rail in lanes if rail not in given}
        self._records = left | {rail: given.get(rail) or fresh[rail] for rail in lanes}

    def _record(self, memory: LaneMemory) -> LaneRecord:
        return LaneRecord(memory, self.backend, self.timing, self.wall)


def _is_same_card(old: Lane, new: Lane) -> bool:
    """A state file from before lanes had slots names only the device."""
    return old.slot == new.slot if old.slot else old.device == new.device


def _is_same_rail(old: Lane, new: Lane) -> bool:
    """The card has moved to another slot, or been replaced."""
    return old.rail == new.rail
