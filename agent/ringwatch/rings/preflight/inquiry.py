"""Puts a hop that failed in a ring on request to the blame rules, at once."""

import dataclasses
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.backends import Backend
from ringwatch.model.faults import Fault, LaneMemory, Scope
from ringwatch.model.rings import Result, Ring, Waiver
from ringwatch.rings.blame.case import acquaintances, case_of
from ringwatch.rings.blame.check import Conclusion, NoFault
from ringwatch.rings.blame.evidence import fault_of
from ringwatch.rings.blame.peers import Peers
from ringwatch.rings.blame.suspicion import MOST_PARTNERS, Suspicion
from ringwatch.rings.investigator import Investigator
from ringwatch.rings.judge import bandwidth, is_slow
from ringwatch.rings.lanes import Lanes
from ringwatch.rings.record import LaneRecord, OwnRing

CHECKS = 3  # that may end without a verdict


class Answer(NamedTuple):
    """With neither, the rules cannot tell."""

    faults: tuple[Fault, ...] = ()
    acquittal: OwnRing | None = None  # a trial that shows that this lane works


async def inquire(
    investigator: Investigator, lanes: Lanes, record: LaneRecord, waiver: Waiver, failed: OwnRing | None
) -> Answer:
    """Without a ring that `failed`, the lane's port is down."""
    suspicion, spoilers = _suspicion(failed), list[str]()
    for _ in range(CHECKS):
        lane = lanes.shown(waiver).get(record.lane.rail, record.lane)
        memory = replace(record.standing.memory, lane=lane)
        peers = await investigator.ask_around(lane, [*acquaintances(memory, suspicion), *spoilers])
        case = case_of(memory, suspicion, peers, lanes.backend)
        # As partners, witnesses that it failed with are tried with others, and may prove to be the cause.
        partners = dict.fromkeys(name for name in [*spoilers, *case.partners] if name in peers.free)
        case = dataclasses.replace(case, partners=list(partners)[:MOST_PARTNERS])
        conclusion, rings = await investigator.check(case, record)
        if case.port_down and lanes.shown(waiver).get(lane.rail) != lane:
            continue  # a card goes down on its way into a pod, too
        if conclusion.verdict is Scope.NODE:
            record.standing.convict(conclusion, peers, lanes.wall())
        if faults := _faults(conclusion, memory, peers):
            return Answer(faults)
        trials = [OwnRing(_timed_against(failed, ring, lanes.backend), peers.me) for ring in rings]
        spoilers = [name for trial in trials for name in _failed_with(trial)]
        passes = [trial for trial in trials if trial.result is Result.OK]
        if not all(
            map(peers.is_leaf_mate, spoilers)
        ):  # a pass within its leaf does not show that it reaches any other
            passes = [each for each in passes if not all(map(peers.is_leaf_mate, _partners_in(each)))]
        is_explained = (
            conclusion.verdict is NoFault.MIXED and set(spoilers) <= peers.faulted and not case.timed
        )
        if passes and (conclusion.verdict is NoFault.CLEAN or is_explained):
            return Answer(acquittal=max(passes, key=lambda own: bandwidth(own.hops, lanes.backend) or 0))
    return Answer()


def _suspicion(failed: OwnRing | None) -> Suspicion:
    suspicion = Suspicion()
    if failed:
        for name in _failed_with(failed):
            suspicion = suspicion.with_failure(name, again=False, slow=failed.result is Result.SLOW)
    return suspicion


def _timed_against(failed: OwnRing | None, trial: Ring, backend: Backend) -> Ring:
    """With a witness that is slow too, a check finds nothing amiss. The slow ring knows better."""
    if failed is None or failed.result is not Result.SLOW:
        return trial
    fastest = min((hop.seconds for hop in failed.ring.hops if hop.seconds), default=None)
    hops = (replace(hop, result=Result.SLOW) if is_slow(hop, fastest, backend) else hop for hop in trial.hops)
    return replace(trial, hops=tuple(hops))


def _partners_in(own: OwnRing) -> list[str]:
    return [hop.receiver for hop in own.hops if hop.sender == own.me]


def _failed_with(own: OwnRing) -> list[str]:
    return [hop.receiver if hop.sender == own.me else hop.sender for hop in own.hops if hop.result.failed]


def _faults(conclusion: Conclusion, memory: LaneMemory, peers: Peers) -> tuple[Fault, ...]:
    return tuple(
        fault_of(each.verdict, each, memory, peers)
        for each in (conclusion, *conclusion.paths.values())
        if isinstance(each.verdict, Scope)
    )
