"""Finds the uplink, spine or leaf that explains the flows' losses, if any. These rules are pure.

A sweeper blames only its own leaf's uplinks, and the spines that they end on.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.fabric.routes import Flow, Link, Pair, RouteMap
from ringwatch.model.fabric import FabricFault, FabricScope, UplinkState
from ringwatch.model.text import natural_key

MIN_PARTNERS = 2  # the flows with one partner also cross that partner's uplink
MIN_LOST = 2  # packets, with each partner
MIN_LOSS = 0.003
MAX_CONTROL_LOSS = 0.1  # beyond this, the trouble is the partner's or the sweeper's own
WORSE_THAN_CONTROLS = 8
# A spine is cleared only by flows that would have lost this many packets if it were bad.
MIN_EXPECTED_LOSSES = 4


class Sample(NamedTuple):
    sent: int = 0
    lost: int = 0

    @property
    def loss(self) -> float:
        return self.lost / self.sent if self.sent else 0

    @property
    def is_dead(self) -> bool:
        return 0 < self.sent == self.lost


Samples = Mapping[Flow, Sample]


def total(samples: Iterable[Sample]) -> Sample:
    return Sample(*map(sum, zip(*samples, strict=True)))


class Unblamed(Enum):
    """The outcome of a test that names no fault."""

    CLEAN = auto()
    UNSURE = auto()
    UNLOCATED = auto()  # packets are lost, but the flows do not show where


Outcome = FabricFault | Unblamed


class Suspect(NamedTuple):
    """One direction of an uplink."""

    link: str
    is_outward: bool

    def pairs(self, routes: RouteMap) -> list[Pair]:
        return routes.outward if self.is_outward else routes.inward


def judge_uplink(
    suspect: Suspect, routes: RouteMap, samples: Samples, suspected: Collection[str], answering: set[Link]
) -> Outcome:
    """Judge an uplink by its flows with each partner, beside control flows over links not in `suspected`.

    `answering` has the links whose spines have just answered a trace.
    """
    comparable = _comparable_pairs(suspect, routes, samples, suspected)
    compared = [each for each in comparable.values() if each.crossing]
    totals = [total(each.crossing) for each in compared]
    whole, control = total(totals), total(each.control for each in compared)
    if not compared:
        return Unblamed.UNSURE
    min_loss = max(WORSE_THAN_CONTROLS * control.loss, MIN_LOSS)
    if not all(each.lost for each in totals) or whole.loss < min_loss:
        return Unblamed.CLEAN
    if any(each.lost < MIN_LOST for each in totals) or len(totals) < min(MIN_PARTNERS, len(routes.partners)):
        return Unblamed.UNSURE
    flows = [sample for each in compared for sample in each.crossing]
    if any(each.is_dead for each in flows) and not all(each.lost for each in flows):
        return Unblamed.UNLOCATED  # several cables share the address
    if routes.bypasses:
        members = {member for pair in comparable for member in pair}
        bypassing = {flow: samples[flow] for flow in routes.bypassing(suspect.link) if flow in samples}
        by_pair = _by_pair(bypassing, (pair for pair in routes.bypasses if set(pair) <= members))
        scope = _scope_by_bypass(
            whole, [total(each.values()) for each in by_pair.values()], len(routes.bypasses)
        )
    else:
        scope = _scope_by_traces(suspect.link, routes, answering) if whole.is_dead else None
    if scope is None:
        return Unblamed.UNLOCATED
    way = "to" if suspect.is_outward else "from"
    leaves = "one other leaf" if len(totals) == 1 else f"{len(totals)} other leaves"
    evidence = (
        f"{whole.lost} of {whole.sent} packets {way} {leaves} were lost on it, "
        f"and {control.lost} of {control.sent} on other uplinks"
    )
    kind = UplinkState.DOWN if whole.is_dead else UplinkState.LOSSY
    return _fault_at(scope, kind, suspect.link, routes.spine_of(suspect.link), evidence)


class _Comparison(NamedTuple):
    crossing: list[Sample]  # the flows over the suspect
    control: Sample  # the best flow over another uplink


def _comparable_pairs(
    suspect: Suspect, routes: RouteMap, samples: Samples, suspected: Collection[str]
) -> dict[Pair, _Comparison]:
    """Return the pairs whose control flows get through."""
    comparable = {}
    for pair, flows in _by_pair(samples, suspect.pairs(routes)).items():
        others = (each for flow, each in flows.items() if routes.own_link(flow) not in suspected)
        control = min(others, key=lambda each: each.loss, default=None)
        if control and control.loss <= MAX_CONTROL_LOSS:
            crossing = [each for flow, each in flows.items() if routes.own_link(flow) == suspect.link]
            comparable[pair] = _Comparison(crossing, control)
    return comparable


def _scope_by_bypass(own: Sample, bypasses: Sequence[Sample], pairs: int) -> FabricScope | None:
    """The uplink is at fault if other leaves pass through its spine, and the spine if they all fail too."""
    clean = total(each for each in bypasses if each.loss * WORSE_THAN_CONTROLS <= own.loss)
    if clean.sent * own.loss >= MIN_EXPECTED_LOSSES:
        return FabricScope.UPLINK
    # With a pair left out, one partner's own bad uplink could fail the rest.
    all_fail = all(each.lost >= MIN_LOST and 4 * each.loss >= own.loss for each in bypasses)
    if all_fail and len(bypasses) == pairs:
        return FabricScope.SPINE
    return None


def _scope_by_traces(link: str, routes: RouteMap, answering: set[Link]) -> FabricScope | None:
    """Locate a dead link by traces. With only two leaves, every flow crosses an uplink of each."""
    theirs = {each for each in routes.spine_of(link) if each[0] != routes.me}
    if (routes.me, link) in answering or not theirs:
        return None
    return FabricScope.UPLINK if theirs & answering else FabricScope.SPINE


def judge_withdrawn(
    link: str, spine: frozenset[Link], routes: RouteMap, crossed: set[Link], known_links: int
) -> Outcome:
    """Judge an uplink that traces used to cross and no longer do.

    `spine` is as it was known then, and `crossed` has the links that this round's traces have crossed.
    """
    if routes.hides_a_link or not routes.has_searched(routes.outward, known_links):
        return Unblamed.UNSURE
    witnesses = {member for member, _ in spine}.intersection(routes.partners)
    if len(witnesses) < MIN_PARTNERS:
        return Unblamed.UNSURE
    evidence = "no route crosses it any more"
    if spine & crossed:
        return _fault_at(FabricScope.UPLINK, UplinkState.DOWN, link, spine, evidence)
    was_seen = any(address in routes.uplinks(member) for member, address in spine)
    has_all_witnesses = len(witnesses) == len(routes.partners)
    if not was_seen and has_all_witnesses and routes.has_searched(routes.bypasses, known_links):
        return _fault_at(FabricScope.SPINE, UplinkState.DOWN, link, spine, evidence)
    return Unblamed.UNSURE


def _fault_at(
    scope: FabricScope, kind: UplinkState, link: str, spine: frozenset[Link], evidence: str
) -> FabricFault:
    if scope is FabricScope.UPLINK:
        return FabricFault(scope=scope, kind=kind, link=link, evidence=evidence)
    lowest, *aliases = sorted({address for _, address in spine}, key=natural_key)
    evidence += "; it fails between other leaves too"
    return FabricFault(scope=scope, kind=kind, link=lowest, evidence=evidence, aliases=tuple(aliases))


MIN_LOSSY_FLOWS = 5
WORSE_THAN_BYPASSES = 6
MAX_PAIR_LOSS = 0.75  # beyond this, a port or a whole leaf is out, which is for the rings to judge


def judge_leaf(routes: RouteMap, mate: str, samples: Samples) -> Outcome:
    """Judge the leaf's uplinks as a whole, by many flows whose paths are not known.

    They are at fault if flows with every partner lose packets, while those among the partners, and those
    with a node of the same leaf, do not.
    """

    def lossy_flows(pairs: Iterable[Pair]) -> list[list[Sample]]:
        each_pair = (flows.values() for flows in _by_pair(samples, pairs).values())
        usable = (flows for flows in each_pair if total(flows).loss <= MAX_PAIR_LOSS)
        return [[each for each in flows if each.lost] for flows in usable]

    def share(lossy: Sequence[Sequence[Sample]]) -> float:
        return sum(map(len, lossy)) / len(lossy) if lossy else 0

    own = max(lossy_flows(routes.outward), lossy_flows(routes.inward), key=share)
    bypasses, inside = lossy_flows(routes.bypasses), lossy_flows([(routes.me, mate), (mate, routes.me)])
    if len(own) < MIN_PARTNERS or not bypasses or not inside:
        return Unblamed.UNSURE
    if WORSE_THAN_BYPASSES * max(share(bypasses), *map(len, inside)) >= share(own):
        return Unblamed.CLEAN
    lossy = [each for flows in own for each in flows]
    if len(lossy) < MIN_LOSSY_FLOWS or not all(own):
        return Unblamed.UNSURE
    return FabricFault(
        scope=FabricScope.UPLINK,
        kind=UplinkState.DOWN if 2 * sum(each.is_dead for each in lossy) > len(lossy) else UplinkState.LOSSY,
        link="",
        evidence=f"{len(lossy)} flows with {len(own)} other leaves lost packets, while flows among those "
        "leaves and within this one did not; no trace shows which uplink it is",
    )


def _by_pair(samples: Samples, pairs: Iterable[Pair]) -> dict[Pair, dict[Flow, Sample]]:
    wanted, grouped = set(pairs), defaultdict[Pair, dict[Flow, Sample]](dict)
    for flow, sample in samples.items():
        if flow.pair in wanted:
            grouped[flow.pair][flow] = sample
    return grouped


# Rounds that must agree. Congestion loses some packets for a while, but never all.
CONFIRMATIONS = {UplinkState.DOWN: 2, UplinkState.LOSSY: 5}
LIGHT_LOSS, LIGHT_LOSS_CONFIRMATIONS = 0.03, 9  # that is likelier to be congestion, and less urgent
RETESTS = {UplinkState.DOWN: 2, UplinkState.LOSSY: 4}


@dataclass
class FaultTracker:
    """The progress of one fault towards being raised or cleared."""

    fault: FabricFault | None = None
    pending: FabricFault | None = None
    failures: int = 0
    needed: int = 0  # the most confirmations that any of those failures has asked for
    passes: int = 0

    @property
    def is_open(self) -> bool:
        return bool(self.fault or self.pending)

    def record(self, outcome: Outcome, now: float, confirmations: int = 0) -> None:
        """Record one round's outcome. `confirmations` overrides the usual number for its kind."""
        if isinstance(outcome, FabricFault):
            agrees = self.pending is not None and self.pending.scope is outcome.scope
            self.pending, self.failures, self.passes = outcome, self.failures + 1 if agrees else 1, 0
            so_far = self.needed if agrees and outcome.kind is UplinkState.LOSSY else 0
            self.needed = max(so_far, confirmations or CONFIRMATIONS[outcome.kind])
            if self.failures >= self.needed:
                self.fault = replace(outcome, since=self.fault.since if self.fault else now)
        elif outcome is Unblamed.CLEAN:
            self.pending, self.failures, self.passes = None, 0, self.passes + 1
            if self.fault and self.passes >= RETESTS[self.fault.kind]:
                self.fault = None
        elif outcome is Unblamed.UNLOCATED:
            self.pending, self.failures = None, 0
