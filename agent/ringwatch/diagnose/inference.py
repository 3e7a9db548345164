"""Turns matches into symptoms: gives each match its cause, and adds the causes that no single line names."""

import itertools
import re
import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ringwatch.diagnose.excerpt import rank_in_group
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker, Tier
from ringwatch.diagnose.recovery import FEW_RETRIES, GOT_GOING, RECOVERIES, TRACEBACK_BYTES
from ringwatch.diagnose.signatures.exits import signal_of
from ringwatch.diagnose.signatures.ranks import NCCL_CLOSED, STORE_TIMEOUT, WATCHDOG
from ringwatch.diagnose.signatures.tcp import CONNECT_TIMEOUT, PADDLE_STORE_RETRY
from ringwatch.model.catalogue import job
from ringwatch.model.catalogue.ring import SOCKET_FALLBACK
from ringwatch.model.findings import Cause, Severity

# Every other cause is local to a node.
_TIERS = {
    job.IB_QP_SETUP_FAILED: Tier.SETUP,
    job.COLLECTIVE_MISMATCH: Tier.SETUP,
    job.INIT_CRASH: Tier.SETUP,
    job.HOST_NOT_RESOLVED: Tier.SETUP,
    job.IB_RETRY_EXCEEDED: Tier.NETWORK,
    job.PEER_UNREACHABLE: Tier.NETWORK,
    job.BOOTSTRAP_REFUSED: Tier.NETWORK,
    job.UNRECOGNISED_FAILURE: Tier.APPLICATION,
    job.RANK_NEVER_JOINED: Tier.ABSENCE,
    job.PEER_DIED: Tier.PEER,
    job.COLLECTIVE_TIMEOUT: Tier.TIMEOUT,
    job.SILENT_EXIT: Tier.EXIT,
    SOCKET_FALLBACK: Tier.SLOW,
}

NO_FAULTS = (job.JOB_TIME_LIMIT, job.JOB_PREEMPTED, job.JOB_EVICTED, job.JOB_CANCELLED)
_WITHOUT_A_NAME = (job.HOST_NOT_RESOLVED, job.PEER_UNREACHABLE, job.SILENT_EXIT, *NO_FAULTS)

STACK_BYTES = 16_384  # from a crash's banner to its frames, which Paddle prints first
SYN_TIMEOUT = 60  # seconds; a refusal comes at once, and the kernel gives up after about 130
LOOPBACK = re.compile(r"\(?\[?(?:127\.|localhost|::1\b)")
_BY_SIGNAL: dict[int | None, Cause] = {signal.SIGSEGV: job.INIT_CRASH, signal.SIGBUS: job.SHM_EXHAUSTED}
_RDMA_INTERFACE = re.compile(r"\[\d+\](?:ib|rdma|roce)")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")


class LogSymptom(NamedTuple):
    """A match that counts as evidence, with its cause."""

    cause: Cause
    tier: Tier
    match: LogMatch
    support: tuple[LogMatch, ...] = ()  # other lines that the conclusion rests on
    severity: Severity = Severity.CRITICAL


def symptom(cause: Cause, match: LogMatch, *support: LogMatch, tier: Tier | None = None) -> LogSymptom:
    severity = Severity.WARNING if cause in NO_FAULTS else Severity.CRITICAL
    return LogSymptom(cause, tier or _TIERS.get(cause, Tier.LOCAL), match, support, severity)


def symptoms_in(seen: LogMatches) -> list[LogSymptom]:
    rules = (
        _named_causes,
        _crashes,
        _signals_in_setup,
        _different_collectives,
        _different_versions,
        _lost_store,
        _still_joining,
        _unresolved_names,
        _refused_handles,
        _sockets,
    )
    return [each for rule in rules for each in rule(seen)]


def _named_causes(seen: LogMatches) -> Iterator[LogSymptom]:
    unanswered = _slow_retries(seen)
    for each in seen:
        signature = each.signature
        if not isinstance(signature.meaning, Cause) or (signature is NCCL_CLOSED and _names_own_host(each)):
            continue
        if signature is PADDLE_STORE_RETRY and each.details["peer"] in unanswered:
            yield symptom(job.PEER_UNREACHABLE, each)
        elif signature is CONNECT_TIMEOUT and LOOPBACK.match(each.details.get("peer", "")):
            yield symptom(job.BOOTSTRAP_REFUSED, each, tier=signature.tier)  # loopback always answers
        elif signature is STORE_TIMEOUT and _is_in_rendezvous(each, seen):
            yield symptom(job.RANK_NEVER_JOINED, each)
        else:
            yield symptom(signature.meaning, each, tier=signature.tier)


def _is_in_rendezvous(timeout: LogMatch, seen: LogMatches) -> bool:
    frames = seen.near(timeout, TRACEBACK_BYTES, Marker.RENDEZVOUS_FRAME)
    return any(map(timeout.follows, frames)) and not seen.before(timeout, Marker.PROGRESS)


def _still_joining(seen: LogMatches) -> Iterator[LogSymptom]:
    """Find a log that ends while rank 0 waits for the rest. Lightning says nothing more for half an hour."""
    joining = seen.of(Marker.JOINING)
    ranks = {each.details["rank"] for each in joining}
    if "0" in ranks and len(ranks) < int(joining[0].details["size"]):
        later = [each for each in seen.in_file(joining[-1].file) if each.follows(joining[-1])]
        if not seen.of(*GOT_GOING) and all(each.signature.meaning in NO_FAULTS for each in later[:1]):
            yield symptom(job.RANK_NEVER_JOINED, joining[-1])


def _unresolved_names(seen: LogMatches) -> Iterator[LogSymptom]:
    """Find the names that c10d or Python gave up on. A pod's name often resolves only after a while."""
    retries = defaultdict(list)
    for each in seen.of(Marker.NAME_RETRIED):
        retries[each.file].append(each)
    for series in retries.values():
        later = {each.signature.meaning for each in seen.in_file(series[0].file) if each.follows(series[-1])}
        went_on = not later.isdisjoint((*RECOVERIES[Marker.LAUNCHED], Marker.EXCEPTION)) or any(
            isinstance(each, Cause) and each not in _WITHOUT_A_NAME for each in later
        )
        if not went_on and (len(series) > FEW_RETRIES or job.PEER_UNREACHABLE in later):
            yield symptom(job.HOST_NOT_RESOLVED, series[-1])
    for each in seen.of(Marker.NAME_UNKNOWN):
        if not seen.near(each, TRACEBACK_BYTES, Marker.DOWNLOAD_FAILED) and not seen.after(each, *GOT_GOING):
            yield symptom(job.HOST_NOT_RESOLVED, each)


def _refused_handles(seen: LogMatches) -> Iterator[LogSymptom]:
    """Find a GPU that may not import another node's memory, which only IMEX can allow."""
    for sign in seen.of(Marker.USES_MNNVL)[:1]:
        for each in seen.of(Marker.HANDLE_REFUSED):
            if not seen.after(each, Marker.PROGRESS):
                yield symptom(job.IMEX_CHANNEL_MISSING, each, sign, tier=Tier.SETUP)


def _slow_retries(seen: LogMatches) -> set[str]:
    """Return the peers whose connections time out. Paddle logs a timeout as it does a refusal."""
    times = defaultdict(list)
    for each in seen.of(job.BOOTSTRAP_REFUSED):
        if each.signature is PADDLE_STORE_RETRY and each.origin.time is not None:
            times[each.details["peer"], each.file, each.origin.process].append(each.origin.time)
    gaps: defaultdict[str, list[float]] = defaultdict(list)
    for (peer, _, _), series in times.items():
        gaps[peer] += [later - earlier for earlier, later in itertools.pairwise(series) if later != earlier]
    return {peer for peer, series in gaps.items() if series and min(series) > SYN_TIMEOUT}


def _names_own_host(closed: LogMatch) -> bool:
    """Whether the closed peer is the rank's own host, which means that its proxy thread failed first."""
    host = closed.origin.host
    return bool(host and re.match(rf"{re.escape(host)}(?:[.<]|-\D)", closed.details.get("peer", "")))


def _crashes(seen: LogMatches) -> Iterator[LogSymptom]:
    for crash in seen.of(Marker.SEGFAULT, Marker.BUS_ERROR):
        got_going = seen.before(crash, Marker.CONNECTED, Marker.PROGRESS)
        signs = seen.near(crash, STACK_BYTES, Marker.INIT_FRAME)
        is_bus_error = crash.signature.meaning is Marker.BUS_ERROR
        if is_bus_error or not got_going:
            signs += seen.near(crash, STACK_BYTES, Marker.NCCL_FRAME)
        if not got_going and (is_bus_error or not seen.near(crash, STACK_BYTES, Marker.STACK)):
            signs += seen.before(crash, Marker.NCCL_STARTED)
        if signs:
            # Some releases map shared memory without reserving it, and fault on the first touch.
            yield symptom(job.SHM_EXHAUSTED if is_bus_error else job.INIT_CRASH, crash, signs[0])


def _signals_in_setup(seen: LogMatches) -> Iterator[LogSymptom]:
    """Find crashes that only the launcher reports: a rank without a signal handler prints nothing."""
    if seen.of(Marker.CONNECTED, Marker.PROGRESS, Marker.STACK):
        return
    for each in seen.of(job.SILENT_EXIT):
        cause = _BY_SIGNAL.get(signal_of(each.details))
        if cause and (started := seen.before(each, Marker.NCCL_STARTED)):
            yield symptom(cause, each, started[-1], tier=Tier.AFTERMATH)


def _different_collectives(seen: LogMatches) -> Iterator[LogSymptom]:
    firsts: dict[str, LogMatch] = {}
    for each in seen.of(job.COLLECTIVE_TIMEOUT):
        sequence, operation = each.details.get("sequence"), each.details.get("operation")
        if each.signature is not WATCHDOG or not sequence or operation in _POINT_TO_POINT:
            continue
        first = firsts.setdefault(sequence, each)
        # Each group counts for itself, so equal numbers of one rank are of different groups.
        ranks = {rank_in_group(timeout.excerpt.before) for timeout in (first, each)}
        if first.details["operation"] != operation and len(ranks) > 1:
            yield symptom(job.COLLECTIVE_MISMATCH, first, each)
            return


def _different_versions(seen: LogMatches) -> Iterator[LogSymptom]:
    """Find mixed NCCL versions. Before 2.23, NCCL did not check them, and failed with vague errors."""
    banners = {each.details["version"]: each for each in seen.of(Marker.NCCL_VERSION)}
    if len(banners) < 2:
        return
    if garbled := seen.of(Marker.GARBLED_BOOTSTRAP):
        yield symptom(job.NCCL_VERSION_MISMATCH, garbled[0], *banners.values())
    elif seen.of(Marker.VAGUE_ERROR, job.PEER_DIED) and not seen.of(Marker.PROGRESS):
        yield symptom(job.NCCL_VERSION_MISMATCH, *banners.values(), tier=Tier.AMBIGUOUS)


def _lost_store(seen: LogMatches) -> Iterator[LogSymptom]:
    for each in seen.of(Marker.STORE_LOST)[:1]:
        yield symptom(job.PEER_DIED, each, tier=Tier.AFTERMATH)._replace(severity=Severity.INFO)


def _sockets(seen: LogMatches) -> Iterator[LogSymptom]:
    uses = seen.of(Marker.SOCKET_CHANNEL, Marker.USES_SOCKETS)
    counts = {int(each.details["nodes"]) for each in seen.of(Marker.NODE_COUNT)}
    chose_sockets = [each for each in uses if "interfaces" not in each.details]
    absent = seen.of(Marker.NO_RDMA)
    # NCCL 2.4 and 2.5 list their TCP interfaces even when they go on to use RDMA.
    if counts == {1} or (seen.of(Marker.HAS_RDMA) and not chose_sockets and not absent):
        return
    if rdma := seen.of(Marker.USES_RDMA):
        if chose_sockets:
            # Ranks that chose different networks cannot connect at all.
            failed = seen.of(Marker.VAGUE_ERROR, job.PEER_DIED, job.COLLECTIVE_TIMEOUT)
            tier = Tier.AMBIGUOUS if failed else None
            found = symptom(SOCKET_FALLBACK, chose_sockets[0], rdma[0], tier=tier)
            yield found if failed else found._replace(severity=Severity.WARNING)
        return
    hosts = {each.origin.host for each in uses} - {""}
    spans_nodes = uses and (counts or seen.of(Marker.SOCKET_CHANNEL) or len(hosts) > 1)
    expected = seen.of(Marker.RDMA_EXPECTED, Marker.HAS_RDMA) + [
        each for each in uses if _RDMA_INTERFACE.search(each.details.get("interfaces", ""))
    ]
    if not uses and not (expected and absent):
        return
    # A log that ends before its channels are listed does not say whether the job spans nodes.
    if spans_nodes or ((expected or absent) and not seen.of(Marker.CONNECTED, Marker.PROGRESS)):
        # Without a sign of RDMA, TCP may be all that the cluster has.
        severity = Severity.WARNING if spans_nodes and expected else Severity.INFO
        found = symptom(SOCKET_FALLBACK, *uses[:1], *absent[:1], *expected[:1])
        yield found._replace(severity=severity)
