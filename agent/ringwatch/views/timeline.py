"""The recent history of all nodes, as one timeline."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ringwatch.fleet.poll import Node
from ringwatch.model.findings import Level, place_of
from ringwatch.model.history import Event, EventKind
from ringwatch.views.history import described, happened
from ringwatch.views.rows import worst

SPAN, BARS = 24 * 3600, 96
MAX_AHEAD = 300  # seconds by which a node's clock may be ahead
TOGETHER = 120  # seconds within which similar events form one moment
FAULTS = EventKind.FINDING, EventKind.XID, EventKind.KERNEL


class Moment(NamedTuple):
    """Similar events on one or more nodes. `event` is the latest of them."""

    time: float
    event: Event
    nodes: dict[str, Node]  # by member

    @property
    def level(self) -> Level:
        return _level(self.event)

    @property
    def title(self) -> str:
        event = self.event
        place = place_of(event.device, event.port)
        is_short = place and not place.startswith("GPU-") and len(self.nodes) == 1
        subject = event.cause + (f" on {place}" if is_short else "")
        if event.kind in FAULTS:
            return subject
        return f"{subject} ended" if event.kind == EventKind.FINDING_ENDED else described(event)

    @property
    def detail(self) -> str:
        return self.event.text if self.event.kind in FAULTS else ""


class Bar(NamedTuple):
    slot: int  # 0 is the oldest
    level: Level
    events: int


def _level(event: Event) -> Level:
    return Level(event.severity) if event.kind in FAULTS and event.severity else Level.INFO


def recent_events(nodes: Iterable[Node], now: float) -> list[tuple[Node, Event]]:
    """Return the events of the last day, the latest first."""
    every = ((node, event) for node in nodes if node.activity for event in node.activity.events)
    recent = (each for each in every if now - SPAN < happened(each[1]) < now + MAX_AHEAD)
    return sorted(recent, key=lambda each: -happened(each[1]))


def moments(events: Iterable[tuple[Node, Event]], most: int) -> list[Moment]:
    found: list[Moment] = []
    growing: dict[tuple[str, str], tuple[Moment, float]] = {}  # with the time of its earliest event
    for node, event in events:
        key, time = (event.kind, event.cause or event.text), happened(event)
        if key in growing and growing[key][1] - time < TOGETHER:
            moment = growing[key][0]
        elif len(found) < most:
            found.append(moment := Moment(time, event, {}))
        else:
            continue
        moment.nodes[node.member.name] = node
        growing[key] = moment, time
    return found


def bars(events: Sequence[tuple[Node, Event]], now: float) -> list[Bar]:
    """Count the events of each quarter of an hour."""
    slots = (min(int((happened(event) - now + SPAN) * BARS / SPAN), BARS - 1) for _, event in events)
    counts = Counter(zip(slots, (_level(event) for _, event in events), strict=True))
    return [
        Bar(slot, worst(each for each in Level if counts[slot, each]), total)
        for slot in range(BARS)
        if (total := sum(counts[slot, each] for each in Level))
    ]
