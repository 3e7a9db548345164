"""Writes a conclusion up as a fault, and a fault as a finding."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from ringwatch.model.catalogue import ring as causes
from ringwatch.model.faults import Fault, Kind, LaneMemory, Scope
from ringwatch.model.findings import Finding
from ringwatch.model.rings import Hop, Lane, Result
from ringwatch.rings.blame import reach
from ringwatch.rings.blame.check import Conclusion
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.trials import Answer, Outcome

CAUSES_BY_SCOPE = {
    Scope.DOMAIN: causes.DOMAIN_FAULT,
    Scope.PATH: causes.PATH_FAULT,
    Scope.UNRESOLVED: causes.UNRESOLVED_FAULT,
}
CAUSES_BY_KIND = {
    Kind.DOWN: causes.LINK_DOWN,
    Kind.SLOW: causes.LINK_SLOW,
    Kind.CORRUPT: causes.LINK_CORRUPT,
    Kind.FLAKY: causes.LINK_FLAKY,
    Kind.SETUP: causes.RING_SETUP_FAILED,
}


def own_failed_hops(conclusion: Conclusion, me: str) -> list[Hop]:
    return [hop for each in conclusion.outcomes if each.trial.one == me for hop in each.failed_hops]


def fault_of(scope: Scope, conclusion: Conclusion, memory: LaneMemory, peers: Peers) -> Fault:
    hops = own_failed_hops(conclusion, peers.me)
    results = Counter(hop.result for hop in hops)
    # Result lists the worst first, which settles a tie. With no hop at all, the port is down.
    result = max(Result, key=lambda each: results[each]) if hops else Result.DOWN
    sentences = [*_local_readings(memory.lane, hops, peers.mtus), *_story(conclusion.outcomes)]
    first = conclusion.outcomes[0] if scope is Scope.PATH else None
    # Beside a leaf that is cut off, a mate may fail for reasons of its own.
    failed_with = conclusion.witnesses if scope is Scope.DOMAIN else conclusion.failed_with
    return Fault(
        scope=scope,
        kind=Kind(result),
        evidence="; ".join(sentences),
        peer=first.ring.node(first.trial.other) if first else "",
        witnesses=tuple(conclusion.witnesses),
        never_worked=not reach.is_proven(scope, Kind(result), failed_with, memory, peers),
    )


def finding_of(fault: Fault, lane: Lane) -> Finding:
    if fault.never_worked:
        evidence = f"{lane} has never passed with these nodes: {fault.evidence}"
        return causes.RAIL_NEVER_PASSED.found(evidence, lane.device, port=lane.port)
    by_kind = fault.scope is Scope.NODE or fault.kind is Kind.SETUP
    cause = CAUSES_BY_KIND[fault.kind] if by_kind else CAUSES_BY_SCOPE[fault.scope]
    return cause.found(f"{lane} is {fault.kind}: {fault.evidence}", lane.device, port=lane.port)


def _local_readings(lane: Lane, hops: Sequence[Hop], peers_mtus: Sequence[int]) -> Iterator[str]:
    if lane.obstacle:
        yield lane.obstacle.detail
    if lane.mtu and peers_mtus and (usual := statistics.mode(peers_mtus)) != lane.mtu:
        yield f"the MTU is {lane.mtu} here and {usual} on its peers"
    elif hops and all(hop.result is Result.DOWN and hop.phase == "hop" for hop in hops):
        yield "small packets pass and full-sized ones do not, as when the switch port's MTU is too small"
    if lane.caveat:
        yield lane.caveat


def _story(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Who tried what, in order. Each error is told once."""
    told = set()
    ran = (each for each in outcomes if each.ring.hops and each.answer in (Answer.PASSED, Answer.FAILED))
    for (_, answer), group in itertools.groupby(ran, key=lambda each: (each.trial.one, each.answer)):
        alike = list(group)
        first = alike[0]
        others = ", ".join(dict.fromkeys(each.ring.node(each.trial.other) for each in alike))
        sentence = f"{first.ring.node(first.trial.one)} {answer.name.lower()} with {others}"
        hop = max(first.failed_hops or first.ring.hops, key=lambda hop: len(hop.error))
        if (kind := (hop.result, hop.phase)) not in told:
            told.add(kind)
            sentence += f" ({first.ring.describe(hop)})"
        yield sentence
