"""Picks the error to quote when no known cause explains a failure: the earliest that says what is wrong."""

import math
import signal
from collections.abc import Iterable, Iterator, Sequence

from ringwatch.diagnose.inference import LogSymptom, symptom
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker, Tier
from ringwatch.diagnose.recovery import GOT_GOING
from ringwatch.diagnose.signatures.exits import first_signals, signal_of
from ringwatch.model.catalogue import job
from ringwatch.model.findings import Cause, Severity

MESSAGE_BYTES = 160  # from an exception's name to the words that tell its cause
LAST_WORDS_BYTES = 32_768  # from a rank's exception to its launcher's report
# The most informative first.
_LAST_RESORTS = (
    Marker.KERNEL_FAULT,
    Marker.EXCEPTION,
    Marker.START_FAILED,
    Marker.GARBLED_BOOTSTRAP,
    Marker.VAGUE_ERROR,
)
_SIGNS_OF_FAILURE = (
    *(each for each in _LAST_RESORTS if each is not Marker.START_FAILED),
    Marker.TERMINATED,
    Marker.SEGFAULT,
    Marker.BUS_ERROR,
    job.PEER_DIED,
    Marker.TRACEBACK,
)
_OVERCOME_BY: dict[Cause | Marker, tuple[Marker, ...]] = {
    # Without a traceback, an exception may only be quoted in a warning.
    Marker.EXCEPTION: (Marker.PROGRESS, Marker.CONNECTED),
    Marker.START_FAILED: (*GOT_GOING, Marker.NCCL_STARTED, Marker.LAUNCHED),
    Marker.SEGFAULT: (),
    Marker.BUS_ERROR: (),
}


def with_unrecognised(symptoms: list[LogSymptom], seen: LogMatches) -> list[LogSymptom]:
    """Add the failure that fits no cause, unless a known one accounts for it."""
    # Once a rank has given a reason, the exit is not silent.
    others = [each for each in symptoms if each.cause is not job.SILENT_EXIT]
    known = [each for each in others if each.severity is Severity.CRITICAL]
    if any(each.tier < Tier.APPLICATION and each.cause is not job.BOOTSTRAP_REFUSED for each in known):
        return others
    exceptions = list(_unexplained(_fatal_exceptions(seen), known))
    reasons = list(_unexplained(_reasons(seen), known))
    if exceptions or (known and reasons):
        # A library's warning explains a lost peer, but may have nothing to do with a timeout.
        explains = exceptions or all(each.cause is job.PEER_DIED for each in known)
        quoted = _earliest_first([*exceptions[:1], *reasons])
        return [*others, _unrecognised(quoted, is_root=bool(known and explains))]
    exits = seen.of(job.SILENT_EXIT)
    was_killed = bool(first_signals(exits) - {None, signal.SIGABRT})
    if known:
        # A rank that timed out has given its reason. One whose peers lost it has not.
        only_timeouts = all(each.cause is job.COLLECTIVE_TIMEOUT for each in known)
        return others if only_timeouts and not was_killed else symptoms
    if was_killed and not reasons:
        return symptoms  # the signal says more than what the other ranks made of it
    signs = list(_not_overcome(seen, _LAST_RESORTS if exits else _SIGNS_OF_FAILURE))
    if not (exits or signs):
        # A job that got going may well complain as it ends.
        reasons = [] if seen.of(*GOT_GOING) else reasons or list(_not_overcome(seen, [Marker.START_FAILED]))
    quoted = _earliest_first(reasons) or signs[:1]
    return [*others, _unrecognised(quoted, is_root=False)] if quoted else symptoms


def _unrecognised(quoted: Sequence[LogMatch], *, is_root: bool) -> LogSymptom:
    distinct = {(each.excerpt.keyword, each.excerpt.after): each for each in reversed(quoted)}
    first, *support = (each for each in quoted if each in distinct.values())
    found = symptom(job.UNRECOGNISED_FAILURE, first, *support)
    return found if is_root else found._replace(severity=Severity.INFO)


def _fatal_exceptions(seen: LogMatches) -> Iterator[LogMatch]:
    """Yield the application's own exceptions that ended a rank."""
    raised = [each for each in seen.of(Marker.EXCEPTION) if seen.before(each, Marker.TRACEBACK)]
    for exception in _earliest_first(raised + seen.of(Marker.KERNEL_FAULT)):
        exits = seen.after(exception, job.SILENT_EXIT)
        if any(signal_of(each.details) == signal.SIGKILL for each in exits):
            continue
        # Buffered output can come after a traceback, so progress alone does not clear it.
        reported = any(each.is_near(exception, LAST_WORDS_BYTES) for each in exits)
        if reported or not seen.after(exception, Marker.PROGRESS):
            yield exception


def _reasons(seen: LogMatches) -> Iterator[LogMatch]:
    """Yield the libraries' errors that their process did not get over. Other ranks may still connect."""
    for reason in seen.of(Marker.REASON):
        connected = seen.after(reason, Marker.CONNECTED, Marker.RAN)
        if not seen.after(reason, Marker.PROGRESS) and not any(
            not reason.origin.process or each.origin.same_process(reason.origin) for each in connected
        ):
            yield reason


def _unexplained(errors: Iterable[LogMatch], known: Sequence[LogSymptom]) -> Iterator[LogMatch]:
    """Leave out an error that is a known symptom, or comes after one."""
    firsts = {each.match.file: each.match for each in sorted(known, key=lambda each: -each.match.offset)}
    for error in errors:
        first = firsts.get(error.file)
        if not first or first.offset >= error.offset + _length(error, first):
            yield error


def _length(error: LogMatch, known: LogMatch) -> int:
    """Return how far an error's message may reach. Another rank's line is no part of it."""
    ranks = {error.origin.rank, known.origin.rank} - {""}
    return 0 if len(ranks) > 1 else max(MESSAGE_BYTES, len(error.excerpt.after))


def _not_overcome(seen: LogMatches, meanings: Iterable[Cause | Marker]) -> Iterator[LogMatch]:
    for meaning in meanings:
        recovery = _OVERCOME_BY.get(meaning, (Marker.PROGRESS,))
        yield from _earliest_first(each for each in seen.of(meaning) if not seen.after(each, *recovery))


def _earliest_first(matches: Iterable[LogMatch]) -> list[LogMatch]:
    """Sort by the order of lines within a file, and by the first timestamps between files."""
    matches = list(matches)
    files = {file: number for number, file in enumerate(dict.fromkeys(each.file for each in matches))}
    matches.sort(key=lambda each: each.offset)
    began: dict[str, float] = {}
    for each in matches:
        began.setdefault(each.file, math.inf if each.origin.time is None else each.origin.time)
    return sorted(matches, key=lambda each: (began[each.file], files[each.file]))
