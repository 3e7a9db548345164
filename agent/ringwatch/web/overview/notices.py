"""What keeps the agent from seeing: collectors that fail, and holds."""

from typing import NamedTuple

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import units


class Notice(NamedTuple):
    name: str  # of the collector or the hold
    text: str


def failed_collectors(snapshot: Snapshot) -> list[Notice]:
    def last_read(time: float | None) -> str:
        return "" if time is None else f" (last read {units.ago(time, snapshot.time)})"

    return [
        Notice(each.name, (each.error or "it failed") + last_read(each.last_success))
        for each in snapshot.collectors
        if not each.success
    ]


def holds(snapshot: Snapshot) -> list[Notice]:
    return [
        Notice(
            name,
            f"no probes{'' if hold.keep_readings else ' and no GPU readings'} "
            f"for another {units.duration(hold.until - snapshot.time)}",
        )
        for name, hold in sorted(snapshot.holds.items())
    ]
