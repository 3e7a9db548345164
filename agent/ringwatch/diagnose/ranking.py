"""Puts the root cause above its consequences, and makes a finding of each cause."""

import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringwatch.diagnose.advice import AdviceContext, fix_for
from ringwatch.diagnose.excerpt import origin_of
from ringwatch.diagnose.inference import LogSymptom, outstanding, symptom, symptoms_in
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker, Tier
from ringwatch.diagnose.search import Search, find_plainly
from ringwatch.diagnose.signatures.exits import signal_of
from ringwatch.model.catalogue import job
from ringwatch.model.catalogue.job import UNRECOGNISED_FAILURE
from ringwatch.model.findings import Cause, Component, Finding, Severity

MESSAGE_BYTES = 160  # from an exception's name to the words that tell its cause
LAST_WORDS_BYTES = 32_768  # from a rank's exception to its launcher's report
_CAN_BE_FALLOUT = (job.GPU_OUT_OF_MEMORY, job.INIT_CRASH, job.PEER_DIED, job.BOOTSTRAP_REFUSED)
_UNEXPLAINED = (
    Marker.KERNEL_FAULT,
    Marker.EXCEPTION,
    Marker.GARBLED_BOOTSTRAP,
    Marker.VAGUE_ERROR,
    Marker.SEGFAULT,
    Marker.BUS_ERROR,
)
_OVERCOME_BY: dict[Cause | Marker, tuple[Marker, ...]] = {
    # Without a traceback, an exception may only be quoted in a warning.
    Marker.EXCEPTION: (Marker.PROGRESS, Marker.CONNECTED),
    Marker.SEGFAULT: (),
    Marker.BUS_ERROR: (),
}

MAX_QUOTED = 3


def ranked(symptoms: Sequence[LogSymptom], seen: LogMatches) -> list[LogSymptom]:
    symptoms = [_demoted(each, seen) for each in symptoms]
    symptoms = _with_unrecognised(symptoms, seen)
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
    """Demotes an error that follows a timeout in the same process: the timeout's abort caused it."""
    timeouts = seen.before(found.match, job.COLLECTIVE_TIMEOUT) if found.cause in _CAN_BE_FALLOUT else []
    if not timeouts:
        return found
    # Where line breaks were lost, the prefixes before a timeout's words are its own.
    origin = origin_of(found.match.excerpt.before.rpartition(timeouts[-1].excerpt.keyword)[2])
    is_fallout = any(each.origin.same_process(origin) for each in timeouts)
    return found._replace(tier=Tier.TEARDOWN) if is_fallout else found


def _with_unrecognised(symptoms: list[LogSymptom], seen: LogMatches) -> list[LogSymptom]:
    """Adds the failure that fits no cause, unless a known one accounts for it."""
    failures = [each for each in symptoms if each.severity is Severity.CRITICAL]
    # Once a rank has given a reason, the exit is not silent.
    others = [each for each in symptoms if each.cause is not job.SILENT_EXIT]
    if any(each.tier < Tier.APPLICATION and each.cause is not job.BOOTSTRAP_REFUSED for each in failures):
        return others
    if exception := next(_own_exceptions(failures, seen), None):
        found = symptom(job.UNRECOGNISED_FAILURE, exception)
        hurt_peers = any(each.cause is not job.SILENT_EXIT for each in failures)
        return [*others, found if hurt_peers else found._replace(severity=Severity.INFO)]
    if failures:
        return symptoms
    last_words = (
        each
        for each in seen.of(*_UNEXPLAINED, job.PEER_DIED, Marker.TRACEBACK)
        if not seen.after(each, *_OVERCOME_BY.get(each.signature.meaning, (Marker.PROGRESS,)))
    )
    if vague := next(last_words, None):
        return [*symptoms, symptom(job.UNRECOGNISED_FAILURE, vague)._replace(severity=Severity.INFO)]
    return symptoms


def _own_exceptions(failures: Sequence[LogSymptom], seen: LogMatches) -> Iterator[LogMatch]:
    """Yields the application's own exceptions that ended a rank."""
    known = [each.match for each in failures if each.cause is not job.SILENT_EXIT]
    first_known = {each.file: each for each in sorted(known, key=lambda each: -each.offset)}
    raised = [each for each in seen.of(Marker.EXCEPTION) if seen.before(each, Marker.TRACEBACK)]
    for exception in raised + seen.of(Marker.KERNEL_FAULT):
        first = first_known.get(exception.file)
        if first and first.offset < exception.offset + MESSAGE_BYTES:
            continue  # it is that symptom, or comes after it
        exits = seen.after(exception, job.SILENT_EXIT)
        if any(signal_of(each.details) == signal.SIGKILL for each in exits):
            continue
        # Buffered output can come after a traceback, so progress alone does not clear it.
        reported = any(each.is_near(exception, LAST_WORDS_BYTES) for each in exits)
        if reported or not seen.after(exception, Marker.PROGRESS):
            yield exception


class Diagnosis(NamedTuple):
    findings: list[Finding]  # the root cause, and then what probably follows from it
    healthy: LogMatch | None  # the last sign that the job got going, if nothing failed


def diagnose(matches: Sequence[LogMatch], *, nccl_directory: str = "") -> Diagnosis:
    seen = outstanding(matches)
    symptoms = ranked(symptoms_in(seen), seen)
    by_cause: dict[Cause, list[LogSymptom]] = {}
    for each in symptoms:
        by_cause.setdefault(each.cause, []).append(each)
    findings = [_finding(group, seen, nccl_directory) for group in by_cause.values()]
    signs = seen.of(Marker.RAN, Marker.CONNECTED, Marker.PROGRESS)
    failed = any(each.tier is not Tier.SLOW for each in symptoms)
    return Diagnosis(findings, signs[-1] if signs and not failed else None)


def root_cause(text: str) -> Finding | None:
    """Returns what ended the run that wrote a short log, such as a probe's."""
    findings = diagnose(Search("log", find_plainly).run([text.encode(errors="replace")])).findings
    fatal = (each for each in findings if each.severity is Severity.CRITICAL)
    return next((each for each in fatal if each.cause != UNRECOGNISED_FAILURE.name), None)


def _finding(symptoms: Sequence[LogSymptom], seen: LogMatches, nccl_directory: str) -> Finding:
    first = symptoms[0]
    matches = [each.match for each in symptoms]
    return first.cause.found(
        _evidence(first, matches),
        first.match.details.get("device", ""),
        severity=first.severity,
        component=Component.JOB if first.cause.component is Component.RING else None,
        fix=fix_for(first.cause, AdviceContext(matches, seen, nccl_directory)),
    )


def _evidence(first: LogSymptom, matches: Sequence[LogMatch]) -> str:
    """Quotes the first line, the lines that support it, and then others with another keyword or place."""
    distinct: dict[tuple[str, str, str], LogMatch] = {}
    for each in matches:
        distinct.setdefault((each.excerpt.keyword, each.file, each.origin.host), each)
    quotes = list(dict.fromkeys(map(str, [first.match, *first.support, *distinct.values()])))
    return "\n".join(quotes[:MAX_QUOTED])
