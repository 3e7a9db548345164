"""Runs a lane's checks: at once when it becomes a suspect, and then each round until the matter is closed."""

import asyncio
import logging
from collections.abc import Callable

from ringwatch.model.faults import Scope
from ringwatch.model.rings import Skip
from ringwatch.rings.blame.check import Conclusion, NoFault
from ringwatch.rings.investigator import Investigator
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.record import LaneRecord

log = logging.getLogger(__name__)

# In intervals, from the start of one check to the start of the next.
PAUSE_WHEN_OPEN = 1
PAUSE_WHEN_UNSURE = 0.25
PAUSE_WHEN_CLOSED = 0.05


class Checker:
    def __init__(self, lanes: Lanes, investigator: Investigator, changed: Callable[[], None]) -> None:
        self._lanes = lanes
        self._investigator = investigator
        self._changed = changed
        self._checking: set[LaneRecord] = set()
        self._wakened = asyncio.Event()

    def wake(self) -> None:
        """Call this when a lane may have become a suspect, or able to ring again."""
        self._wakened.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wakened.clear()
                for record in self._lanes.records().values():
                    if record not in self._checking and _is_due(record):
                        self._checking.add(record)
                        tasks.create_task(self._check_and_pause(record))
                await self._wakened.wait()

    async def _check_and_pause(self, record: LaneRecord) -> None:
        loop = asyncio.get_running_loop()
        start, verdict = loop.time(), None
        try:
            verdict = (await self._check(record)).verdict
        except Exception:
            log.exception("internal error in the check of %s", record.lane)
        self._changed()
        pause = PAUSE_WHEN_UNSURE if verdict is NoFault.UNSURE else PAUSE_WHEN_CLOSED
        if record.standing.is_open or verdict is None:
            pause = PAUSE_WHEN_OPEN
        if verdict is Scope.NODE and self._lanes.backend.max_workers == 1:
            start = loop.time()  # suspects that still wait for a verdict need the workers more
        await asyncio.sleep(start + pause * self._lanes.timing.interval - loop.time())
        self._checking.remove(record)
        self.wake()

    async def _check(self, record: LaneRecord) -> Conclusion:
        peers = await self._investigator.ask_around(record.lane, record.standing.acquaintances)
        case = record.standing.begin_check(peers)
        conclusion, _ = await self._investigator.check(case, record)
        # A card goes down on its way into a pod, too.
        if case.port_down and not _port_is_down(record):
            conclusion = Conclusion(NoFault.UNSURE)
        record.standing.conclude(conclusion, peers, self._lanes.wall())
        log.debug("the check of %s ended %s", record.lane, conclusion.verdict.name.lower())
        return conclusion


def _is_due(record: LaneRecord) -> bool:
    """For a port that is down, no ring has to fail first."""
    return _port_is_down(record) or (record.standing.wants_check and record.lane.obstacle is None)


def _port_is_down(record: LaneRecord) -> bool:
    return record.lane.obstacle is not None and record.lane.obstacle.reason is Skip.PORT_DOWN
