"""Judges the ports at which the job's ranks will meet."""

import asyncio
import functools
from collections import Counter
from collections.abc import Iterator, Mapping

from ringwatch.blocking import Offloader
from ringwatch.doctor.check import Check, judged, not_checked
from ringwatch.doctor.dialling import DIAL_TIMEOUT, Attempt, Result, attempt
from ringwatch.doctor.endpoints import CURRENT, TRAINERS, Endpoint, endpoints_of, is_multi_node, split
from ringwatch.model.catalogue.job import BOOTSTRAP_REFUSED, PEER_UNREACHABLE, PORT_IN_USE
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.wording import first_few

PORTS = "Ports"
MOST_ENDPOINTS = 64  # every node of a large job may run this at once
MOST_NAMED = 4
WORDS = {Result.FREE: "on this machine", Result.ANSWERS: "answering", Result.REFUSES: "not listening yet"}

Attempts = Mapping[Endpoint, Attempt]


async def try_endpoints(environment: Mapping[str, str], timeout: float) -> Attempts:
    offloader = Offloader()

    async def one(endpoint: Endpoint) -> Attempt:
        try:
            return await offloader.run(
                str(endpoint), functools.partial(attempt, endpoint), timeout + DIAL_TIMEOUT
            )
        except TimeoutError:
            return Attempt(Result.UNKNOWN_NAME, "the name server did not answer")

    endpoints = [each for each in endpoints_of(environment) if each.port][:MOST_ENDPOINTS]
    return dict(zip(endpoints, await asyncio.gather(*map(one, endpoints)), strict=True))


def ports_check(environment: Mapping[str, str], attempts: Attempts) -> Check:
    endpoints = endpoints_of(environment)
    if not endpoints:
        return not_checked(PORTS, "the environment has no MASTER_ADDR, PADDLE_MASTER or Paddle endpoints")
    if len(attempts) <= MOST_NAMED:
        seen = [f"{each} {_word(each, tried)}" for each, tried in attempts.items()]
    else:
        words = Counter(_word(each, tried) for each, tried in attempts.items())
        seen = [f"of {len(endpoints)} endpoints", *(f"{count} {word}" for word, count in words.items())]
    findings = [*_misnamed(environment, endpoints, attempts), *_failures(attempts)]
    return judged(PORTS, ", ".join(seen) or "none is valid", findings)


def _word(endpoint: Endpoint, tried: Attempt) -> str:
    return "free" if tried.result is Result.FREE and endpoint.ours else WORDS.get(tried.result, "failing")


def _misnamed(
    environment: Mapping[str, str], endpoints: list[Endpoint], attempts: Attempts
) -> Iterator[Finding]:
    for each in endpoints:
        if not each.port:
            yield BOOTSTRAP_REFUSED.found(f"{each.source}: {each} has no port from 1 to 65535")
    loopback = next((each for each in endpoints if each.is_loopback), None)
    if loopback and is_multi_node(environment):
        yield BOOTSTRAP_REFUSED.found(
            f"{loopback} ({loopback.source}) is loopback, so each of the job's nodes would dial itself",
            fix="Use an address that the other nodes can reach, and the same one on all of them.",
        )
    if not (current := environment.get(CURRENT)):
        return
    trainers = environment.get(TRAINERS)
    if trainers and split(current) not in map(split, trainers.split(",")):
        yield BOOTSTRAP_REFUSED.found(f"{CURRENT}={current} is not in {TRAINERS}, so no rank will dial it")
    for each, tried in attempts.items():
        if each.source == CURRENT and tried.source:
            evidence = f"{CURRENT}={current} is not an address of this machine"
            yield BOOTSTRAP_REFUSED.found(evidence, severity=Severity.WARNING)  # NAT may lead it here


def _failures(attempts: Attempts) -> Iterator[Finding]:
    def listed(*results: Result) -> str:
        found = [(each, tried) for each, tried in attempts.items() if tried.result in results]
        named = [
            f"{each} ({each.source}){': ' if tried.detail else ''}{tried.detail}" for each, tried in found
        ]
        return first_few(named, MOST_NAMED, sentences=True)

    if taken := listed(Result.TAKEN):
        yield PORT_IN_USE.found(f"the job cannot listen on {taken}")
    # The other nodes may be starting too, so neither of these is sure to last.
    if silent := listed(Result.UNREACHABLE, Result.UNKNOWN_NAME):
        yield PEER_UNREACHABLE.found(f"cannot reach {silent}", severity=Severity.WARNING)
    if refusing := listed(Result.REFUSES):
        yield BOOTSTRAP_REFUSED.found(
            f"nothing listens yet on {refusing}",
            severity=Severity.INFO,
            fix="Before the job starts, that is normal. If ranks retry `Connection refused`, read the "
            "log of the rank that should listen there.",
        )
