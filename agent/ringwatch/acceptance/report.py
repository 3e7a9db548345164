"""The report of `ringwatch accept`: one HTML file that loads nothing and runs no script."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from ringwatch import __version__
from ringwatch.model.acceptance import Measurement, NodeAcceptance, Outcome, PartName, Quantity, Spread
from ringwatch.model.findings import Severity
from ringwatch.model.network import BYTES_PER_GIGABIT
from ringwatch.model.text import counted, natural_key
from ringwatch.views import units

NODES_OPENED = 8
MIN_SPAN = 0.3  # of a plot's highest value, so that noise does not fill the plot
MARGIN = 0.04
TITLES = {
    PartName.INVENTORY: "Inventory",
    PartName.CABLING: "Cabling",
    PartName.RINGS: "Rings",
    PartName.BANDWIDTH: "Bandwidth",
    PartName.GPU_LOAD: "GPU load",
    PartName.DCGM: "DCGM",
    PartName.HEALTH: "Health",
}
WORDS = {Outcome.FAILED: "✕ failed", Outcome.NOT_TESTED: "? not tested", Outcome.PASSED: "✓ passed"}


class Scale(NamedTuple):
    title: str
    unit: str
    size: float  # of the unit
    is_high_bad: bool = False

    def number(self, value: float) -> str:
        value /= self.size
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    def text(self, low: float, high: float) -> str:
        return f"{' to '.join(dict.fromkeys(map(self.number, (low, high))))} {self.unit}"


SCALES = {
    Quantity.LINK_RATES: Scale("Link rates, summed", "Gb/s", BYTES_PER_GIGABIT),
    Quantity.POWER_LIMIT: Scale("Power limit", "W", 1),
    Quantity.RAIL: Scale("Rail bandwidth", "Gb/s", BYTES_PER_GIGABIT),
    Quantity.ALL_REDUCE: Scale("All-reduce bandwidth", "GB/s", 1e9),
    Quantity.CLOCK: Scale("Clock under load", "MHz", 1e6),
    Quantity.TEMPERATURE: Scale("Temperature under load", "°C", 1, is_high_bad=True),
    Quantity.POWER: Scale("Power under load", "W", 1, is_high_bad=True),
}


class Axis(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        high = max(values) or 1
        return cls(min(*values, high * (1 - MIN_SPAN)), high)

    def at(self, value: float) -> float:
        """Return a value's place on the axis, in per cent."""
        return round(100 * (MARGIN + (1 - 2 * MARGIN) * (value - self.low) / (self.high - self.low)), 1)


class Strip(NamedTuple):
    """One node's values of one quantity, on a line with its peers'."""

    title: str
    text: str
    peers_text: str
    axis: Axis
    values: list[tuple[str, float, bool]]  # each one's label, and whether it is too low
    peers: Spread | None
    least: float | None


class Chart(NamedTuple):
    """One quantity on all nodes of a kind, with a dot for each node's worst value."""

    scale: Scale
    axis: Axis
    # Worst first: the node's number in the report, the node, its value, and whether that part failed.
    dots: list[tuple[int, NodeAcceptance, float, bool]]
    median: float


def worst_first(nodes: Iterable[NodeAcceptance]) -> list[NodeAcceptance]:
    def rank(node: NodeAcceptance) -> tuple[object, ...]:
        outcomes = Counter(part.outcome for part in node.parts)
        is_critical = any(each.severity is Severity.CRITICAL for each in node.findings)
        return (
            not is_critical,
            -outcomes[Outcome.FAILED],
            -outcomes[Outcome.NOT_TESTED],
            natural_key(node.node),
        )

    return sorted(nodes, key=rank)


def in_words(nodes: Sequence[NodeAcceptance]) -> str:
    counts = Counter(node.outcome for node in nodes)
    words = [f"{counts[Outcome.PASSED]:,} of {counted(len(nodes), 'node')} passed"]
    words += [f"{failed:,} failed"] if (failed := counts[Outcome.FAILED]) else []
    words += [f"{unsure:,} not fully tested"] if (unsure := counts[Outcome.NOT_TESTED]) else []
    return ", ".join(words) + "."


def what_passed(nodes: Sequence[NodeAcceptance]) -> str:
    """Say which parts the nodes that were not fully tested have passed, and which are left."""
    if not (unsure := [node for node in nodes if node.outcome is Outcome.NOT_TESTED]):
        return ""
    outcomes = defaultdict(set)
    for part in (part for node in unsure for part in node.parts):
        outcomes[part.name].add(part.outcome)
    passed = [name for name in PartName if outcomes[name] == {Outcome.PASSED}]
    left = [name for name in PartName if Outcome.NOT_TESTED in outcomes[name]]
    who = unsure[0].node if len(unsure) == 1 else f"Those {len(unsure):,}"
    also = f", and passed {', '.join(passed)}" if passed else ""
    return f"{who} failed nothing{also}. Still to test: {', '.join(left)}."


def gaps_of(node: NodeAcceptance) -> dict[str, str]:
    """Return each reason why something was not tested, with the parts that it concerns."""
    parts = defaultdict(list)
    for part in node.parts:
        for gap in part.gaps:
            parts[gap].append(part.name)
    return {gap: ", ".join(names) for gap, names in parts.items()}


def render(nodes: Sequence[NodeAcceptance], *, started: float, ended: float, duration: float) -> str:
    """Render the report of nodes that are sorted by `worst_first`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, utc=units.utc, duration=units.duration)
    present = {part.name for node in nodes for part in node.parts}
    return environment.get_template("report.html").render(
        nodes=nodes,
        verdict=in_words(nodes),
        what_passed=what_passed(nodes),
        started=started,
        ended=ended,
        duration=duration,
        version=__version__,
        titles={name: title for name, title in TITLES.items() if name in present},
        charts=_charts(nodes),
        strips=_strips,
        gaps_of=gaps_of,
        WORDS=WORDS,
        NODES_OPENED=NODES_OPENED,
    )


def _strips(node: NodeAcceptance) -> Iterator[Strip]:
    return (_strip(each) for part in node.parts for each in part.measurements if each.values)


def _strip(measurement: Measurement) -> Strip:
    scale = SCALES[measurement.quantity]
    values, peers, least = measurement.values, measurement.peers, measurement.least
    marks = [*values.values(), *((peers.low, peers.high) if peers else ()), *([least] if least else ())]
    peers_text = f"peers: {scale.text(peers.low, peers.high)}" if peers else "no peers"
    return Strip(
        title=measurement.rail or scale.title,
        text=scale.text(min(values.values()), max(values.values())),
        peers_text="set by the CPU; not judged" if measurement.is_host_bound else peers_text,
        axis=Axis.around(marks),
        values=[
            (f"{device} {scale.text(value, value)}".strip(), value, value < (least or 0))
            for device, value in values.items()
        ],
        peers=peers,
        least=least,
    )


def _share_of_peers(measurement: Measurement) -> float:
    median = measurement.peers.median if measurement.peers else None
    return min(measurement.values.values()) / (median or 1)


def _charts(nodes: Sequence[NodeAcceptance]) -> dict[str, list[Chart]]:
    """Chart each quantity for each kind of node. A rail's worst value is the one furthest below its peers."""
    dots = defaultdict(list)
    for number, node in enumerate(nodes, 1):
        for part in node.parts:
            for quantity in dict.fromkeys(each.quantity for each in part.measurements if each.values):
                alike = [each for each in part.measurements if each.quantity is quantity and each.values]
                worst = min(alike, key=_share_of_peers)
                value = (max if SCALES[quantity].is_high_bad else min)(worst.values.values())
                dots[node.kind, quantity].append((number, node, value, part.outcome is Outcome.FAILED))
    charts = defaultdict(list)
    for (kind, quantity), each in sorted(dots.items(), key=lambda item: list(Quantity).index(item[0][1])):
        if len(each) > 1:
            each.sort(key=lambda dot: dot[2], reverse=SCALES[quantity].is_high_bad)
            values = [dot[2] for dot in each]
            charts[kind].append(Chart(SCALES[quantity], Axis.around(values), each, values[len(values) // 2]))
    return charts
