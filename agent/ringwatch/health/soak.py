"""Watches the links' counters during a soak, and clears their latched findings when the soak passes."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ringwatch.collectors.base import STALE_INTERVALS
from ringwatch.config.settings import Settings
from ringwatch.health.monitor import HealthMonitor
from ringwatch.health.rule import Facts, Key
from ringwatch.health.rules.link_quality import error_counters
from ringwatch.health.rules.link_state import drop_counters
from ringwatch.health.rules.links import Link, Links
from ringwatch.model.catalogue import kernel, network
from ringwatch.model.findings import Cause, Finding
from ringwatch.model.history import Event, EventKind
from ringwatch.model.protocol import Grade, LinkChanges, NodeResult
from ringwatch.model.snapshot import Readings

log = logging.getLogger(__name__)

COLLECTORS = ("rdma", "netdev")
POLL_INTERVAL = 0.1
KERNEL_LOG_CAUSES = {kernel.NIC_MODULE_FAULT.name, kernel.NIC_TX_TIMEOUT.name}
# What a soak clears. A port that is down or slow is left out, since clearing that would accept its state.
LATCHED_CAUSES = {network.PORT_FLAPPING.name, network.PORT_ERRORS.name, *KERNEL_LOG_CAUSES}
SETUP_CAUSES = {network.PFC_MISMATCH.name}  # A repair does not end these, so they fail no soak.
LINK_CAUSES = (
    LATCHED_CAUSES | {each.name for each in vars(network).values() if isinstance(each, Cause)} - SETUP_CAUSES
)


@dataclass(frozen=True)
class LinkHealth:
    """What a soak needs of the health monitor. The agent gives it to the ring service."""

    monitor: HealthMonitor
    settings: Settings
    commit: Callable[[], Awaitable[None]]  # judges the node again, and then publishes and saves its state
    record: Callable[[Event], object] = lambda _: None  # adds to the node's history
    dated: Callable[[Iterable[Finding]], tuple[Finding, ...]] = tuple  # gives each its `since`

    def prepared(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return self.dated(self.monitor.prepared(findings))

    def watch_links(self) -> "LinkWatch":
        return LinkWatch(self.monitor, self.settings)

    def record_soak(self, seconds: float, result: NodeResult) -> None:
        reasons = [
            *(each.cause for each in result.findings),
            *(
                f"{each.backend} on {each.rail} is {each.grade}"
                for each in result.lanes
                if each.grade is not Grade.PASSED
            ),
            *(each.detail or each.reason for each in result.obstacles),
        ]
        passed = result.has_passed and not result.findings
        outcome = (
            "passed" if passed else f"did not pass: {'; '.join(dict.fromkeys(reasons)) or 'no ring ran'}"
        )
        has_failed = bool(result.findings) or any(each.failed_hop for each in result.lanes)
        text = f"a soak of {seconds:g} s {outcome}"
        self.record(Event(kind=EventKind.SOAK, text=text, passed=passed if passed or has_failed else None))

    async def clear_links(self) -> tuple[list[Finding], list[Finding]]:
        """Clear the latched link findings. Return those that are gone, and all that remain."""
        latched = self.dated(each for each in self.monitor.findings(()) if each.cause in LATCHED_CAUSES)
        for finding in latched:
            log.info("a soak has passed, and clears %s: %s", finding.cause, finding.evidence)
            self.monitor.engine.clear(finding.cause, finding.device, finding.port)
        await self.commit()
        remaining = list(self.dated(each for each in self.monitor.findings(()) if each.cause in LINK_CAUSES))
        back = {(finding.cause, finding.place) for finding in remaining}
        return [finding for finding in latched if (finding.cause, finding.place) not in back], remaining


class _LinkCounter(NamedTuple):
    link: Link
    cause: Cause
    name: str
    value: int


class LinkWatch:
    """Counts the link errors during one soak. It is stricter than the rules: one error or drop counts."""

    def __init__(self, monitor: HealthMonitor, settings: Settings, during: str = "the soak") -> None:
        self._monitor = monitor
        self._during = during
        self._collectors = [name for name in COLLECTORS if name not in settings.disable_collectors]
        self._grace_period = STALE_INTERVALS * settings.collect_interval
        self._logged_before: list[Finding] | None = None
        self._unread_at_first: list[str] = []
        self._latest: dict[Key, _LinkCounter] = {}
        self._increases = Counter[Key]()

    async def look(self) -> LinkChanges:
        unread = await self._wait_for_readings()
        now = dict(_counters(self._monitor.facts))
        for key, counter in now.items():
            self._increases[key] += max(counter.value - self._latest.get(key, counter).value, 0)
        self._latest |= now
        # The evidence has the time of the latest log line, so a new line makes a different finding.
        logged = [
            finding for finding in self._monitor.engine.findings() if finding.cause in KERNEL_LOG_CAUSES
        ]
        if self._logged_before is None:
            self._logged_before = logged
            self._unread_at_first = unread
        risen = ((self._latest[key], amount) for key, amount in self._increases.items() if amount)
        errors = [
            each.link.found(each.cause, f"has raised {each.name} by {by} in {self._during}")
            for each, by in risen
        ]
        doubts = [
            f"the {name} collector gave no fresh reading"
            for name in sorted({*self._unread_at_first, *unread})
        ]
        return LinkChanges(
            errors=(*errors, *(finding for finding in logged if finding not in self._logged_before)),
            doubts=tuple(doubts or self._blind_spots(now)),
        )

    def _blind_spots(self, now: dict[Key, _LinkCounter]) -> Iterator[str]:
        for key, (link, _, name, _) in self._latest.items():
            if key not in now:
                yield f"{name} of {link.title} can no longer be read"
            elif link.port and link.up and name in link.port.saturated_counters:
                yield f"{name} of {link.title} has stopped at its ceiling; reset it with `perfquery -R`"

    async def _wait_for_readings(self) -> list[str]:
        """Wait for new readings, and return the collectors that gave none.

        With an old reading, the errors from plugging a cable in would count against the soak.
        """
        old = self._monitor.facts.readings

        def is_due(name: str, readings: Readings) -> bool:
            return getattr(readings, name) is None or getattr(readings, name) is getattr(old, name)

        deadline = asyncio.get_running_loop().time() + self._grace_period
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            due = [name for name in self._collectors if is_due(name, self._monitor.facts.readings)]
            if not due or asyncio.get_running_loop().time() > deadline:
                return due


def _counters(facts: Facts) -> Iterator[tuple[Key, _LinkCounter]]:
    for link in Links(facts).cables():
        for each in error_counters(link):
            if each.value is not None:
                yield each.key, _LinkCounter(link, network.PORT_ERRORS, each.name, each.value)
        for key, value in drop_counters(link):
            if value is not None:
                name = "link_downed" if key == link.key("link_downed") else "its count of drops"
                yield key, _LinkCounter(link, network.PORT_FLAPPING, name, value)
