"""Puts the root cause above its consequences, and makes a finding of each cause."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ringwatch.diagnose.advice import AdviceContext, fix_for
from ringwatch.diagnose.excerpt import origin_of
from ringwatch.diagnose.inference import NO_FAULTS, LogSymptom, symptoms_in
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker, Tier
from ringwatch.diagnose.recovery import GOT_GOING, TRACEBACK_BYTES, outstanding
from ringwatch.diagnose.search import Search, find_plainly
from ringwatch.diagnose.signatures.exits import signal_of
from ringwatch.diagnose.unrecognised import with_unrecognised
from ringwatch.diagnose.waiting import Awaited, RankTrace, awaited
from ringwatch.model.catalogue import job
from ringwatch.model.catalogue.job import UNRECOGNISED_FAILURE
from ringwatch.model.catalogue.ring import SOCKET_FALLBACK
from ringwatch.model.findings import Cause, Component, Finding, Severity

_CAN_BE_FALLOUT = (job.GPU_OUT_OF_MEMORY, job.INIT_CRASH, job.PEER_DIED, job.BOOTSTRAP_REFUSED)
# The ranks that print these are not at fault.
_OF_WAITING = (job.COLLECTIVE_TIMEOUT, job.COLLECTIVE_MISMATCH, job.RANK_NEVER_JOINED, job.PEER_DIED)
_OF_VICTIMS = (*_OF_WAITING, *NO_FAULTS, job.NODE_FAILURE, job.SILENT_EXIT, SOCKET_FALLBACK)
MAX_QUOTED = 3


def ranked(symptoms: Sequence[LogSymptom], seen: LogMatches) -> list[LogSymptom]:
    symptoms = [_demoted(each, seen) for each in symptoms]
    symptoms = with_unrecognised(symptoms, seen)
    for end in [each for each in symptoms if each.cause in NO_FAULTS][:1]:
        symptoms = [each for each in symptoms if not _follows_from(end.match, each)]
    # Within a file the order of lines holds. Between files, the timestamps decide.
    symptoms.sort(key=lambda each: each.match.offset)
    began: dict[tuple[Tier, str], float] = {}
    for each in symptoms:
        time = each.match.origin.time
        began.setdefault((each.tier, each.match.file), float("inf") if time is None else time)
    files = {file: number for number, file in enumerate(dict.fromkeys(each.file for each in seen))}
    severities = list(Severity)
    return sorted(
        symptoms,
        key=lambda each: (
            severities.index(each.severity),
            each.tier,
            began[each.tier, each.match.file],
            files[each.match.file],
        ),
    )


def _demoted(found: LogSymptom, seen: LogMatches) -> LogSymptom:
    """Demote an error that follows a timeout in the same process: the timeout's abort caused it."""
    timeouts = seen.before(found.match, job.COLLECTIVE_TIMEOUT) if found.cause in _CAN_BE_FALLOUT else []
    if not timeouts:
        return found
    # Where line breaks were lost, the prefixes before a timeout's words are its own.
    origin = origin_of(found.match.excerpt.before.rpartition(timeouts[-1].excerpt.keyword)[2])
    is_fallout = any(each.origin.same_process(origin) for each in timeouts)
    return found._replace(tier=Tier.TEARDOWN) if is_fallout else found


def _follows_from(end: LogMatch, found: LogSymptom) -> bool:
    """Whether a symptom is only how the ranks saw the scheduler end the job."""
    if found.match.follows(end):
        return found.tier >= Tier.NETWORK
    is_elsewhere = found.match.file != end.file
    if found.cause is job.SILENT_EXIT:
        details = found.match.details
        is_a_kill = signal_of(details) in (signal.SIGTERM, signal.SIGKILL)
        return is_elsewhere or is_a_kill or "code" not in details
    if found.cause is job.PEER_DIED:
        return is_elsewhere or found.match.is_near(end, TRACEBACK_BYTES)
    return False


class LogFinding(Finding, frozen=True, kw_only=True):
    ranks: tuple[int, ...]  # those that it names
    node: str = ""  # for a finding from a node's history


class Diagnosis(NamedTuple):
    findings: list[LogFinding]  # the root cause, and then what probably follows from it
    healthy: LogMatch | None  # the last sign that the job got going, if nothing failed
    first: LogMatch | None  # the line that shows the root cause


def diagnose(
    matches: Sequence[LogMatch], traces: Sequence[RankTrace] = (), *, nccl_directory: str = ""
) -> Diagnosis:
    seen = outstanding(matches)
    symptoms = ranked(symptoms_in(seen), seen)
    by_cause: dict[Cause, list[LogSymptom]] = {}
    for each in symptoms:
        by_cause.setdefault(each.cause, []).append(each)
    findings = [_finding(group, seen, nccl_directory) for group in by_cause.values()]
    if laggards := awaited(seen, traces):
        findings = _with_awaited_ranks(laggards, findings)
    signs = seen.of(*GOT_GOING)
    only_sockets = all(each.cause == SOCKET_FALLBACK.name for each in findings)
    is_only_slow = only_sockets and all(each.tier is Tier.SLOW for each in symptoms)
    healthy = signs[-1] if signs and is_only_slow else None
    return Diagnosis(findings, healthy, symptoms[0].match if symptoms else None)


def _with_awaited_ranks(laggards: Awaited, findings: list[LogFinding]) -> list[LogFinding]:
    """Name the awaited ranks in the first finding about a wait. Add that finding if only a dump shows it."""
    waits = {each.name for each in _OF_WAITING}
    if laggards.source:
        found = laggards.cause.found(
            f"{laggards.source}: this rank is in a collective that has not completed"
        )
        shown = waits if laggards.cause is job.COLLECTIVE_TIMEOUT else {found.cause}
        if shown.isdisjoint(each.cause for each in findings):
            weaker = {*waits, job.SILENT_EXIT.name}
            place = sum(each.severity is Severity.CRITICAL and each.cause not in weaker for each in findings)
            findings = [*findings[:place], LogFinding(**asdict(found), ranks=()), *findings[place:]]
    first = next((each for each in findings if each.cause in waits), None)
    return [
        replace(each, ranks=laggards.ranks, fix=f"{laggards} {each.fix}") if each is first else each
        for each in findings
    ]


def root_cause(text: str) -> Finding | None:
    """Return what ended the run that wrote a short log, such as a probe's."""
    findings = diagnose(Search("log", find_plainly).run([text.encode(errors="replace")])).findings
    fatal = (each for each in findings if each.severity is Severity.CRITICAL)
    return next((each for each in fatal if each.cause != UNRECOGNISED_FAILURE.name), None)


def _finding(symptoms: Sequence[LogSymptom], seen: LogMatches, nccl_directory: str) -> LogFinding:
    first = symptoms[0]
    matches = [each.match for each in symptoms]
    devices = (each.details["device"] for each in matches if "device" in each.details)
    found = first.cause.found(
        _evidence(first, matches),
        next(devices, ""),
        severity=first.severity,
        component=Component.JOB if first.cause.component is Component.RING else None,
        fix=fix_for(first.cause, AdviceContext(matches, seen, nccl_directory)),
    )
    is_vague = first.match.signature.meaning is Marker.VAGUE_ERROR  # as every rank says when one dies
    is_own = first.cause not in _OF_VICTIMS and first.tier is not Tier.NETWORK and not is_vague
    ranks = {int(each.origin.rank) for each in matches if each.origin.rank and is_own}
    return LogFinding(**asdict(found), ranks=tuple(sorted(ranks)))


def _evidence(first: LogSymptom, matches: Sequence[LogMatch]) -> str:
    """Quote the first line, the lines that support it, and then others with another keyword or place."""
    distinct: dict[tuple[str, str, str], LogMatch] = {}
    for each in matches:
        distinct.setdefault((each.excerpt.keyword, each.file, each.origin.host), each)
    quotes = list(dict.fromkeys(map(str, [first.match, *first.support, *distinct.values()])))
    return "\n".join(quotes[:MAX_QUOTED])
