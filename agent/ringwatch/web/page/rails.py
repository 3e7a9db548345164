"""The table of lanes. Each one's strip of rounds opens into a list of them."""

from ringwatch.model.rings import Result
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.wording import counted
from ringwatch.web.overview import Overview
from ringwatch.web.overview.lanes import LaneRow, Round
from ringwatch.web.overview.status import Level
from ringwatch.web.overview.units import ABSENT
from ringwatch.web.page.markup import Content, Html, tag
from ringwatch.web.page.parts import Column, badge, nothing, section, sign, table

NOTE = "Oldest round first. A round can fail through a partner's fault: only the state blames this node."
LEVELS = {Result.OK: Level.OK, Result.SKIPPED: Level.UNKNOWN, Result.SLOW: Level.WARNING}
COLUMNS: list[Column[LaneRow]] = [
    Column("Rail", lambda lane: lane.rail),
    Column("State", lambda lane: badge(lane.status), "state"),
    Column("Backend", lambda lane: lane.backend),
    Column("Device", lambda lane: lane.device),
    Column("Bandwidth", lambda lane: lane.bandwidth, "number"),
    Column("Latency", lambda lane: lane.latency.replace(" us", " \N{MICRO SIGN}s"), "number"),
    Column("Recent rounds", lambda lane: _rounds(lane) if lane.rounds else ABSENT, "rounds"),
]


def rails_section(snapshot: Snapshot, view: Overview) -> Html:
    has_rounds = any(lane.rounds for lane in view.lanes)
    if snapshot.members <= 1 and not has_rounds and not any(lane.faults for lane in view.lanes):
        return section("rails", "Rails", nothing("Rings need a peer, so no link is probed."))
    if not view.lanes:
        return section("rails", "Rails", nothing("No backend has a rail to probe on this node."))
    rows = table(COLUMNS, view.lanes, lambda lane: f"{lane.backend} {lane.rail}")
    return section("rails", "Rails", rows, note=NOTE if has_rounds else None)


def _rounds(lane: LaneRow) -> Html:
    passed = sum(each.result is Result.OK for each in lane.rounds)
    strip = tag(
        "span",
        map(_sign, lane.rounds),
        class_="strip",
        role="img",
        aria_label=f"{passed} of {counted(len(lane.rounds), 'round')} passed",
    )
    summary = tag("summary", strip, tag("small", f"last {_with(lane.partners)}"))
    return tag("details", summary, tag("ol", map(_entry, reversed(lane.rounds)), aria_label="Newest first"))


def _entry(ring: Round) -> Html:
    told: Content = tag("b", ring.result), f" {_with(ring.partners)}, {ring.age}"
    notes = (tag("small", note) for note in ring.notes)
    return tag("li", _sign(ring), tag("span", told, notes), data_key=str(ring.time))


def _sign(ring: Round) -> Html:
    return sign(LEVELS.get(ring.result, Level.CRITICAL))


def _with(partners: tuple[str, ...]) -> str:
    return f"with {' and '.join(partners) or 'no partner'}"
