"""Decides from a lane's trains when its port is slow, and when it no longer is. It does no I/O.

Scheduled rings only raise a suspicion, since their hops cross uplinks. Trials inside the leaf confirm it.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from ringwatch.model.faults import Fault, Kind, LaneState, Scope
from ringwatch.model.rings import Direction, Hop, LaneProfile, Report, Ring, TrainRate
from ringwatch.model.text import first_few

SLOW_SHARE = 0.85  # of its peers' rate
ENOUGH_TRAINS = 6  # of the peers, to know their rate
PEERS_TRAINS = 32
OWN_TRAINS = 5
NAMES_SHOWN = 4

# A slow train adds one to a count, and a fast one takes several away. So a healthy port is no suspect even
# if every second train is slow, and one stray fast train does not clear a slow port.
SUSPECT_AT = 8  # in scheduled rings
CONFIRMED_AT = 10  # in trials
FAST_WEIGHT = 4
CLEARED_AT = 8  # fast trains, less the slow ones


class Pace(Enum):
    FAST = auto()
    SLOW = auto()
    UNSURE = auto()  # it was slow, but a job, a host or the partner's card explains that


def scaled(train: TrainRate, link_rate: float | None) -> float:
    """Return the least that the train would have reached between ports of this rate.

    A slower card reaches as large a share of its rate as a faster one. A faster card need not reach more.
    """
    if train.link_rate and link_rate:
        return train.rate * min(link_rate / train.link_rate, 1)
    return train.rate


def usual_rate(trains: Collection[TrainRate], link_rate: float | None) -> float | None:
    """Return what a port of this rate should reach, going by others' trains, or None if they are too few."""
    # A port that reports no rate may be a slower one by design.
    known = [each for each in trains if link_rate or not each.link_rate]
    alike = [each for each in known if (each.link_rate or 0) >= (link_rate or 0)]
    chosen = alike if len(alike) >= ENOUGH_TRAINS else known
    if len(chosen) < ENOUGH_TRAINS:
        return None
    # The upper quartile, since congestion and slow uplinks may hold back most hops.
    return sorted(scaled(each, link_rate) for each in chosen)[(len(chosen) - 1) * 3 // 4]


def grade(train: TrainRate, usual: float, link_rate: float | None) -> Pace:
    """Grade a train of a port with this rate. A fast train counts even if other traffic disturbed it."""
    if train.rate >= SLOW_SHARE * usual:
        return Pace.FAST
    if link_rate and train.link_rate:
        usual *= min(train.link_rate / link_rate, 1)  # the partner's card may be the slower one
    is_the_link = train.link_bound and train.undisturbed and train.rate < SLOW_SHARE * usual
    return Pace.SLOW if is_the_link else Pace.UNSURE


@dataclass
class _DirectionCounts:
    """The recent trains of one direction."""

    suspicion: int = 0
    confirmations: int = 0
    passes: int = 0
    latest: Pace = Pace.UNSURE
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=OWN_TRAINS))  # in scheduled rings
    # Each slow trial's partner, its rate, and the partner's rate with another member.
    trials: deque[tuple[str, float, float]] = field(default_factory=lambda: deque(maxlen=CONFIRMED_AT))

    def count(self, result: Pace) -> None:
        if result is Pace.FAST:
            self.suspicion = max(self.suspicion - FAST_WEIGHT, 0)
            self.confirmations = max(self.confirmations - FAST_WEIGHT, 0)
            self.passes += 1
        elif result is Pace.SLOW:
            self.suspicion = min(self.suspicion + 1, SUSPECT_AT)
            self.passes = max(self.passes - 1, 0)
        self.latest = self.latest if result is Pace.UNSURE else result

    def start_again(self) -> None:
        self.suspicion = self.confirmations = self.passes = 0


class PortSpeed:
    """One lane's trains, and its `slow` fault in `saved`.

    Its `LaneRecord` passes in the rings, and `SpeedChecker` the trials.
    """

    def __init__(self, saved: LaneState) -> None:
        self._saved = saved
        self._peers: deque[TrainRate] = deque(maxlen=PEERS_TRAINS)  # of the hops between other members
        self._shown: deque[float] = deque(maxlen=OWN_TRAINS)  # what its neighbours reached in trials
        self._counts = {direction: _DirectionCounts() for direction in Direction}
        self.link_rate: float | None = None

    @property
    def is_measured(self) -> bool:
        return any(counts.latest is not Pace.UNSURE for counts in self._counts.values())

    @property
    def lags(self) -> bool:
        """Whether the port has a fault, or at least half of the count that makes it a suspect."""
        return bool(self._saved.slow) or any(
            2 * counts.suspicion >= SUSPECT_AT for counts in self._counts.values()
        )

    @property
    def wants_trial(self) -> bool:
        """Whether it is a suspect, is on the way to being confirmed, or has a fault to retest."""
        return bool(self._saved.slow) or any(
            counts.suspicion >= SUSPECT_AT or counts.confirmations for counts in self._counts.values()
        )

    @property
    def confirmed(self) -> list[Direction]:
        """The directions that trials have shown to be slow, and that have no fault yet."""
        return [
            direction
            for direction, counts in self._counts.items()
            if direction not in self._saved.slow and counts.confirmations >= CONFIRMED_AT
        ]

    @property
    def usual_rates(self) -> dict[Direction, float]:
        """What it has lately reached in scheduled rings, whatever held it back."""
        return {
            direction: statistics.median_low(counts.rates)
            for direction, counts in self._counts.items()
            if counts.rates
        }

    def is_still_slow(self, fault: Fault) -> bool:
        """Whether this is the port's `slow` fault, and the latest train was slow too."""
        slow = self._saved.slow
        return fault in slow.values() and any(self._counts[each].latest is Pace.SLOW for each in slow)

    def is_unhindered(self, theirs: LaneProfile) -> bool:
        """Whether a member is clearly faster than this port, or as fast as its own card allows."""
        own, full = self.usual_rates, SLOW_SHARE * (theirs.link_rate or math.inf)
        return all(
            theirs.rates.get(each, 0) > min(own.get(each, 0) / SLOW_SHARE, full) for each in self.confirmed
        )

    def note_ring(self, ring: Ring, me: str, report: Report | None) -> None:
        """Count a scheduled or requested ring, for which this node gave `report`."""
        if report is None or not any(hop.train for hop in ring.hops_of(me)):
            return
        if report.link_rate != self.link_rate:
            self.link_rate = report.link_rate
            self._counts = {direction: _DirectionCounts() for direction in Direction}
        others = (hop.train for hop in ring.hops if me not in (hop.sender, hop.receiver))
        self._peers.extend(train for train in others if train and train.undisturbed)
        for direction, _, train in _own_trains(ring, me):
            counts = self._counts[direction]
            counts.rates.append(train.rate)
            counts.count(self._grade(direction, train))
        self._clear_if_fast()

    def note_trial(self, ring: Ring, me: str, control: Ring) -> None:
        """Count a trial with a neighbour. `control` is that neighbour's trial with a third member."""
        theirs = [hop.train for hop in control.hops if hop.train]
        if len(theirs) < len(Direction) or usual_rate(self._peers, self.link_rate) is None:
            return
        # The slower direction, so that the neighbour is known both to send and to receive that much.
        shown = min(scaled(each, self.link_rate) for each in theirs)
        self._shown.append(shown)
        for direction, hop, train in _own_trains(ring, me):
            counts, result = self._counts[direction], self._grade(direction, train)
            if result is Pace.FAST:
                counts.count(result)
                counts.passes += 1  # it must outweigh a scheduled ring that a slow uplink holds back
            elif result is Pace.SLOW and grade(train, shown, self.link_rate) is Pace.SLOW:
                counts.count(result)
                counts.passes = 0
                if direction not in self._saved.slow:  # or the fault would return right after `clear`
                    counts.confirmations = min(counts.confirmations + 1, CONFIRMED_AT)
                counts.trials.append((ring.node(hop.partner_of(me)), train.rate, shown))
            elif result is Pace.SLOW and all(each.undisturbed and each.link_bound for each in theirs):
                # The neighbour is just as slow with a third member, so this port is less of a suspect.
                counts.suspicion = max(counts.suspicion - FAST_WEIGHT, 0)
                counts.confirmations = max(counts.confirmations - 1, 0)
        self._clear_if_fast()

    def grade_trial(self, ring: Ring, me: str) -> Pace:
        """Return the best grade of a trial in the confirmed directions."""
        grades = {direction: self._grade(direction, train) for direction, _, train in _own_trains(ring, me)}
        confirmed = {grades.get(direction, Pace.UNSURE) for direction in self.confirmed}
        return next((each for each in (Pace.FAST, Pace.UNSURE) if each in confirmed), Pace.SLOW)

    def raise_fault(self, now: float) -> None:
        """Raise the fault for the confirmed directions. Both directions share one fault."""
        directions = [each for each in Direction if each in self._saved.slow or each in self.confirmed]
        since = min((fault.since for fault in self._saved.slow.values()), default=now)
        sentences = [self._evidence(each) for each in directions if self._counts[each].trials]
        if self.link_rate:
            sentences.append(f"the port reports {_in_bits(self.link_rate)}")
        fault = Fault(scope=Scope.NODE, kind=Kind.SLOW, evidence="; ".join(sentences), since=since)
        self._saved.slow = dict.fromkeys(directions, fault)
        self.drop_suspicion()

    def drop_suspicion(self) -> None:
        for counts in self._counts.values():
            counts.start_again()

    def _grade(self, direction: Direction, train: TrainRate) -> Pace:
        if (usual := usual_rate(self._peers, self.link_rate)) is None:
            return Pace.UNSURE
        # Congestion between the leaves lowers the peers' rate, and must not pass for a repair.
        if direction in self._saved.slow and self._shown:
            usual = max(usual, statistics.median_high(self._shown))
        return grade(train, usual, self.link_rate)

    def _evidence(self, direction: Direction) -> str:
        names, own, theirs = zip(*self._counts[direction].trials, strict=True)
        rate, usual = statistics.median(own), statistics.median(theirs)
        verb = "sends {} to" if direction is Direction.SEND else "receives {} from"
        partners = first_few(list(dict.fromkeys(names)), NAMES_SHOWN)
        return (
            f"it {verb.format(_in_bits(rate))} {partners}, "
            f"which is {rate / usual:.0%} of the {_in_bits(usual)} that they reach with others"
        )

    def _clear_if_fast(self) -> None:
        for direction in list(self._saved.slow):
            if (counts := self._counts[direction]).passes >= CLEARED_AT:
                del self._saved.slow[direction]
                counts.start_again()


def is_host_bound(ports: list[PortSpeed]) -> bool:
    """Whether so many of a node's ports lag that its memory, its bus or one of its sockets is the limit."""
    lagging = sum(port.lags for port in ports)
    return lagging > 1 and 2 * lagging >= sum(port.is_measured or port.lags for port in ports)


def _own_trains(ring: Ring, me: str) -> Iterator[tuple[Direction, Hop, TrainRate]]:
    for hop in ring.hops_of(me):
        if hop.train:
            yield Direction.SEND if hop.sender == me else Direction.RECEIVE, hop, hop.train


def _in_bits(bytes_per_second: float) -> str:
    megabits = bytes_per_second * 8 / 1e6
    return f"{megabits / 1000:.3g} Gbit/s" if megabits >= 999.5 else f"{megabits:.3g} Mbit/s"
