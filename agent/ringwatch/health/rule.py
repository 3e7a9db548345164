"""What a health rule is: a pure function from the node's facts, and its own past, to findings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct

from ringwatch.model.findings import Cause, Component, Finding
from ringwatch.model.health import DeviceIdentity, Expect
from ringwatch.model.node import Nic, NodeConfig
from ringwatch.model.snapshot import CollectorStatus, RailStatus, Readings

Key = tuple[str, str]  # a finding's device, and a name of the rule's choice


class Facts(Struct, frozen=True, kw_only=True):
    readings: Readings
    time: float = 0  # seconds since the epoch
    collect_interval: float = 15
    held: bool = False  # for maintenance, so parts may be missing
    collectors: tuple[CollectorStatus, ...] = ()  # without those that are turned off or held
    parts: tuple[DeviceIdentity, ...] = ()
    nics: tuple[Nic, ...] = ()
    rails: tuple[RailStatus, ...] = ()
    expect: Expect = Expect()
    config: NodeConfig = NodeConfig()
    peers: Mapping[str, NodeConfig] = {}  # of the nodes met lately, by name

    def parts_of(self, component: Component) -> list[DeviceIdentity]:
        return [part for part in self.parts if part.component is component]


class Increase(Struct, frozen=True):
    """By how much a counter rose within a rule's window. A step down, as at a reset or wrap, adds nothing."""

    amount: float
    seconds: float  # how much of the window was watched
    rising_seconds: float = 0  # how much of that lay between readings that differed


class RuleHistory(Struct, frozen=True, kw_only=True):
    """What is kept for one rule. It includes the present readings."""

    peaks: Mapping[Key, float] = {}  # the highest values in this boot, or since `ringwatch clear`
    dismissed: Mapping[Key, float] = {}  # what the peaks were at `ringwatch clear`
    increases: Mapping[Key, Increase] = {}  # absent until a counter has been read twice
    standing: Mapping[str, Finding] = {}  # what the rule found last time, by device


class Undecided(Struct, frozen=True):
    """The rule cannot tell, so what it found before stands. None is every device."""

    device: str | None = None


Verdicts = Iterable[Finding | Undecided]
Values = Iterable[tuple[Key, float | None]]


def _nothing(_facts: Facts) -> Values:
    return ()


@dataclass(frozen=True)
class Rule:
    """A device that `check` says nothing of is healthy. Findings for one device are merged."""

    cause: Cause
    check: Callable[[Facts, RuleHistory], Verdicts]
    peaks: Callable[[Facts], Values] = _nothing
    counters: Callable[[Facts], Values] = _nothing
    window: float = 0  # seconds over which the counters' rises are summed
    collector: str = ""  # the field of Readings that the counters come from
