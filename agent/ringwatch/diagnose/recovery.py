"""Drops the matches that a job recovered from: earlier launches and attempts, and retries that succeeded."""

import math
import re
from collections.abc import Sequence

from ringwatch.diagnose.excerpt import REACH
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker
from ringwatch.diagnose.signatures.markers import FINALIZER, FINISHED, LOSS
from ringwatch.model.catalogue import job
from ringwatch.model.findings import Cause

FEW_RETRIES = 2  # ranks never start at the same moment
_RAISED = re.compile(r"\wError: (?:\[Errno \d+\] )?[\w ]{,30}\Z")
# c10d tries each address of a name, and logs an error only when all have failed.
_ONE_ADDRESS = re.compile(
    r"\[W[^]]*\] \[c10d\] The client socket has failed to connect to \S+ \(errno: \d+ - \Z"
)
_LINK_TROUBLE = (job.IB_RETRY_EXCEEDED, job.IB_QP_SETUP_FAILED, job.COLLECTIVE_TIMEOUT, job.PEER_DIED)
_OUTCOMES = (Marker.PROGRESS, Marker.EXCEPTION, Marker.VAGUE_ERROR, Marker.SEGFAULT)
GOT_GOING = (Marker.RAN, Marker.CONNECTED, Marker.PROGRESS)
RECOVERIES = {
    Marker.PROGRESS: (Marker.PROGRESS,),
    Marker.RAN: GOT_GOING,
    Marker.LAUNCHED: (*GOT_GOING, Marker.LAUNCHED, Marker.NCCL_STARTED, Marker.GPU_OPENED),
    # A requeued job appends to its log. Progress proves nothing, as it may be from the ended run.
    Marker.NCCL_STARTED: (Marker.NCCL_STARTED, Marker.CONNECTED, Marker.LAUNCHED),
}
_OF_ASSEMBLY = (job.HOST_NOT_RESOLVED, job.RANK_NEVER_JOINED, job.LAUNCHER_SSH_FAILED)
_OF_THE_HOST = (job.HOST_OUT_OF_MEMORY, job.DISK_FULL, job.OPEN_FILES_LIMIT)
TRACEBACK_BYTES = 8192
FRAME_BYTES = 320  # from a traceback's head to the end of its first frame
BUFFERED_BYTES = 32_768  # more than a rank that has died leaves in its buffers


_WORKER_LOG = re.compile(r"(?P<directory>.*/|)workerlog\.\d+(?:\.\w+)?")
# A rank prints these as it joins a job, and its helper processes do not.
_JOINING = ("Retry to connect to ", "Successfully connected to ", "init nccl context nranks")


def outstanding(matches: Sequence[LogMatch]) -> LogMatches:
    """Drop earlier launches and attempts, retries that ended well, and ports that came back."""
    seen = _last_attempts(_last_launch(matches))
    elsewhere = _overcome_in_other_files(seen)
    return LogMatches(each for each in seen if each not in elsewhere and not _recovered(each, seen))


def _overcome_in_other_files(seen: LogMatches) -> set[LogMatch]:
    """Find the retries and warnings that another file's progress disproves. Often only rank 0 prints any."""
    signs = [each for each in seen.of(Marker.PROGRESS) if each.signature in (LOSS, FINISHED)]
    if not signs:
        return set()
    last = {each.file: each for each in signs}
    latest = max(math.inf if each.origin.time is None else each.origin.time for each in last.values())
    has_failed = seen.of(job.SILENT_EXIT, Marker.TRACEBACK)
    ended_well = any(each.signature is FINISHED for each in signs) and not has_failed

    def is_overcome(match: LogMatch) -> bool:
        meaning, until = match.signature.meaning, match.signature.until
        # A job that trains has assembled.
        is_wait = meaning is Marker.NAME_RETRIED or (meaning in _OF_ASSEMBLY and until is not None)
        return (
            (is_wait or (ended_well and until in (Marker.RAN, Marker.PROGRESS)))
            and not _RAISED.search(match.excerpt.before)
            and (match.origin.time or 0) <= latest
        )

    return {each for each in seen if each.file not in last and is_overcome(each)}


def _last_attempts(matches: Sequence[LogMatch]) -> LogMatches:
    """Keep each file's last attempt, or the one before it if the last has shown nothing yet."""
    restarts: dict[str, int] = {}
    starts: dict[str, int] = {}
    for each in matches:
        meaning = each.signature.meaning
        if meaning is Marker.RESTART:
            restarts[each.file] = each.offset
        elif isinstance(meaning, Cause) or meaning in _OUTCOMES:
            starts[each.file] = restarts.get(each.file, 0)
    return LogMatches(each for each in matches if each.offset >= starts.get(each.file, 0))


def _recovered(match: LogMatch, seen: LogMatches) -> bool:
    if match.signature.meaning in (Marker.TRACEBACK, Marker.EXCEPTION):
        return _is_ignored(match, seen)
    if match.signature.meaning in _OF_THE_HOST and _ran_on_for_long(match, seen):
        return True  # it hit a logger, a thread or a task that was tried again
    if _RAISED.search(match.excerpt.before):
        return False  # whatever follows is another rank's, or was buffered
    if _ONE_ADDRESS.search(match.excerpt.before):
        return bool(seen.after(match, Marker.CONNECTED, Marker.PROGRESS))
    match match.signature.until:
        case Marker.CONNECTED:
            return _connected(match, seen)
        case Marker.PORT_UP:
            return _port_did_no_harm(match, seen)
        case Marker() as recovery:
            return bool(seen.after(match, *RECOVERIES[recovery]))
    return False


def _ran_on_for_long(error: LogMatch, seen: LogMatches) -> bool:
    """Whether progress comes long after this error, and after any traceback, with no exit between."""
    later = seen.after(error, Marker.PROGRESS, Marker.TRACEBACK, job.SILENT_EXIT)
    since = error.offset
    for each in sorted(later, key=lambda each: each.offset):
        if each.signature.meaning is job.SILENT_EXIT:
            break
        if each.signature.meaning is Marker.TRACEBACK:
            since = each.offset
        elif each.offset - since > BUFFERED_BYTES:
            return True
    return False


def _is_ignored(part: LogMatch, seen: LogMatches) -> bool:
    """Whether the match is part of a traceback that Python printed and ignored."""
    if part.signature.meaning is Marker.TRACEBACK and any(
        each.signature is FINALIZER and each.follows(part)
        for each in seen.near(part, FRAME_BYTES, Marker.IGNORED)
    ):
        return True
    # Of a report that repeats many times, only the last is sure to be kept whole.
    if part.is_sample and seen.after(part, part.signature.meaning):
        return any(each.is_sample for each in seen.near(part, TRACEBACK_BYTES, Marker.IGNORED))
    notices = seen.before(part, Marker.IGNORED)
    if not notices or any(each.follows(notices[-1]) for each in seen.before(part, Marker.EXCEPTION)):
        return False
    # The notice's own exception may not have been kept, so its traceback must start by the notice.
    reach = 0 if notices[-1].signature is FINALIZER else REACH
    tracebacks = seen.after(notices[-1], Marker.TRACEBACK)
    return not any(notices[-1].offset + reach < each.offset <= part.offset for each in tracebacks)


def _connected(retry: LogMatch, seen: LogMatches) -> bool:
    peer = retry.details.get("peer", "")
    if any(each.details.get("peer", "") in peer or not peer for each in seen.after(retry, Marker.CONNECTED)):
        return True
    # Paddle does not always log that it connected. A process that opens its GPU has connected.
    opened = seen.after(retry, Marker.GPU_OPENED)
    if any(retry.origin.process in ("", each.origin.process) for each in opened):
        return True
    # So has a process that fails in Python after only a few retries.
    retries = [
        each
        for each in seen.of(retry.signature.meaning, file=retry.file)
        if each.signature is retry.signature
    ]
    went_on = len(retries) <= FEW_RETRIES and seen.after(retry, Marker.EXCEPTION, Marker.SEGFAULT)
    return bool(went_on or seen.after(retry, Marker.PROGRESS))


def _port_did_no_harm(event: LogMatch, seen: LogMatches) -> bool:
    device = event.details.get("device")
    is_back = any(each.details.get("device") == device for each in seen.after(event, Marker.PORT_UP))
    trouble = (each for each in seen.of(*_LINK_TROUBLE) if not event.follows(each))
    return bool(is_back or seen.after(event, Marker.PROGRESS)) and not any(trouble)


def _last_launch(matches: Sequence[LogMatch]) -> list[LogMatch]:
    """Drop the matches of earlier launches. Paddle's launcher appends each launch to `workerlog.N`."""
    joins = _last_joins(matches)
    starts = _starts(matches, joins)
    unused = {file for file, join in joins.items() if _was_left_out(join, joins)}
    return [each for each in matches if each.file not in unused and each.offset >= starts.get(each.file, 0)]


def _last_joins(matches: Sequence[LogMatch]) -> dict[str, LogMatch]:
    """Find where the last process in each worker's log began to join the job."""
    joins: dict[str, LogMatch] = {}
    for each in filter(_is_join, matches):
        if each.file not in joins or joins[each.file].origin.process != each.origin.process:
            joins[each.file] = each
    return joins


def _starts(matches: Sequence[LogMatch], joins: dict[str, LogMatch]) -> dict[str, int]:
    """Find where each last launch starts: at its join, if an earlier process joined or raised there."""
    return {
        each.file: join.offset
        for each in matches
        if (join := joins.get(each.file))
        and join.follows(each)
        and (_is_join(each) or each.signature.meaning is Marker.TRACEBACK)
    }


def _is_join(match: LogMatch) -> bool:
    return bool(
        match.excerpt.keyword in _JOINING and _WORKER_LOG.fullmatch(match.file) and match.origin.process
    )


def _was_left_out(join: LogMatch, joins: dict[str, LogMatch]) -> bool:
    """Whether the log is from an earlier launch on more GPUs: rank 0 has since joined another store."""
    first = joins.get(_WORKER_LOG.sub(r"\g<directory>workerlog.0", join.file))
    if not first or first.origin.time is None or join.origin.time is None:
        return False
    ports = {each.details.get("peer", "").rpartition(":")[2] for each in (first, join)} - {""}
    return len(ports) > 1 and join.origin.time < first.origin.time
