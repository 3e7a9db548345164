"""Joins a job's logs with the nodes' histories: did a GPU, a link or a switch fail when the job did?"""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ringwatch.diagnose.advice import peers_in
from ringwatch.diagnose.excerpt import Stamp, stamp_in
from ringwatch.diagnose.match import LogMatch
from ringwatch.diagnose.ranking import LogFinding
from ringwatch.diagnose.waiting import RankTrace
from ringwatch.model.catalogue import CATALOGUE, job
from ringwatch.model.catalogue.fabric import SPINE_FAULT, UPLINK_FAULT
from ringwatch.model.catalogue.network import IB_PORT_DOWN
from ringwatch.model.catalogue.ring import DOMAIN_FAULT, LINK_FLAKY, PATH_FAULT
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.history import Event, EventKind
from ringwatch.model.text import host_of

BEFORE, AFTER = 300, 300  # seconds; an agent may name a fault, or be back from a reboot, after the job's end
DEFAULT_TIMEOUT = 1800  # PyTorch's and Paddle's
LONGEST_TIMEOUT = 86_400
MAX_INCIDENTS = 8
_TIMEOUT = re.compile(r"Timeout\(ms\)=(\d{1,12})")
_OF_SWITCHES = {each.name for each in (UPLINK_FAULT, SPINE_FAULT, DOMAIN_FAULT)}
_WARNINGS_THAT_END_JOBS = {LINK_FLAKY.name, PATH_FAULT.name, *_OF_SWITCHES}
# A fault of the cluster can be behind these. It is not behind a missing library, say.
_SYMPTOMS = {
    each.name
    for each in (
        job.COLLECTIVE_TIMEOUT,
        job.PEER_DIED,
        job.PEER_UNREACHABLE,
        job.IB_RETRY_EXCEEDED,
        job.IB_QP_SETUP_FAILED,
        job.RANK_NEVER_JOINED,
        job.SILENT_EXIT,
        job.NODE_FAILURE,
        job.GPU_HARDWARE_FAULT,
        IB_PORT_DOWN,
    )
}


class Period(NamedTuple):
    since: float
    until: float
    running: float  # the earliest time at which the job is known to have run

    def holds(self, event: Event) -> bool:
        if event.kind == EventKind.BOOT:  # a cloud's nodes boot just before their job
            return max(self.since, self.running) < event.time <= self.until
        end = self.until if event.is_open else event.until or event.time
        return event.time <= self.until and end >= self.since


class NodeHistory(NamedTuple):
    node: str
    names: Collection[str]  # all that a log may call it
    leaves: Collection[str]
    events: Sequence[Event]


def hosts_in(matches: Sequence[LogMatch], traces: Iterable[RankTrace]) -> set[str]:
    """Return every name and address that may be of one of the job's nodes."""
    hosts = {each.origin.host for each in matches} | {each.host for each in traces}
    hosts |= {each.details.get("node", "") for each in matches} | set(map(host_of, peers_in(matches)))
    failed = (each for each in matches if each.signature.meaning is job.NODE_FAILURE)
    return (hosts | {each.details.get("device", "") for each in failed}) - {"", "localhost", "127.0.0.1"}


def periods_of(first: LogMatch | None, matches: Sequence[LogMatch], written: float) -> list[Period]:
    """Return when the job failed: by its root cause's line, or the last dated one, or when the log ended.

    A time without a zone is read both as this machine's and as UTC, which containers use.
    """
    lines = [first, *reversed(matches)] if first else reversed(matches)
    stamp = next(filter(None, (stamp_in("".join(each.excerpt)) for each in lines)), None)
    times = [each.origin.time for each in matches if each.origin.time is not None]
    ran_for = max(stamp.ordinal - min(times), 0) if stamp and times else 0
    moments = set(_moments(stamp, written)) if stamp else set()
    waited = 0.0
    if first and first.signature.meaning in (job.COLLECTIVE_TIMEOUT, job.RANK_NEVER_JOINED):
        stated = _TIMEOUT.search(first.excerpt.after)
        waited = min(int(stated[1]) / 1000, LONGEST_TIMEOUT) if stated else DEFAULT_TIMEOUT
    return [
        Period(each - waited - BEFORE, each + AFTER, each - ran_for) for each in sorted(moments or {written})
    ]


def _moments(stamp: Stamp, written: float) -> Iterator[float]:
    latest = datetime.fromtimestamp(written, UTC) + timedelta(days=1)
    year = stamp.year or latest.year - ((stamp.month, stamp.day) > (latest.month, latest.day))
    with contextlib.suppress(ValueError, OverflowError):  # no such date
        zones: list[tzinfo | None] = (
            [datetime.strptime(stamp.zone, "%z").tzinfo] if stamp.zone else [None, UTC]
        )
        for zone in zones:
            midnight = datetime(year, stamp.month, stamp.day, tzinfo=zone)
            moment = (midnight + timedelta(seconds=stamp.seconds)).timestamp()
            if moment <= written + AFTER or zone is zones[-1]:  # a log is not written before its lines
                yield moment


def nodes_of_job(hosts: Collection[str], histories: Iterable[NodeHistory]) -> list[NodeHistory]:
    wanted = set(map(_short, hosts))
    return [each for each in histories if not wanted.isdisjoint(map(_short, each.names))]


def _short(host: str) -> str:
    return host.lower() if host[:1].isdigit() else host.lower().partition(".")[0]


def incidents(
    nodes: Sequence[NodeHistory], everyone: Iterable[NodeHistory], periods: Sequence[Period]
) -> list[LogFinding]:
    """Return the faults of the job's nodes and of their switches, those that began in the period first."""
    names, leaves = {each.node for each in nodes}, {leaf for each in nodes for leaf in each.leaves}
    found: dict[tuple[str, ...], tuple[str, Event]] = {}
    for history in everyone:
        for event in history.events:
            is_of_switch = event.cause in _OF_SWITCHES and bool(event.switch)
            concerns_job = event.switch in leaves if is_of_switch else history.node in names
            if concerns_job and _can_end_a_job(event) and any(each.holds(event) for each in periods):
                part = event.switch if event.cause == DOMAIN_FAULT.name and event.switch else event.device
                key = event.kind, event.cause, part, "" if is_of_switch else history.node
                found.setdefault(key, (history.node, event))

    def is_new(event: Event) -> bool:
        return any(each.since <= event.time <= each.until for each in periods)

    ordered = sorted(
        found.values(), key=lambda each: (not is_new(each[1]), each[1].kind == EventKind.BOOT, each[1].time)
    )
    return [_finding(node, event, is_new=is_new(event)) for node, event in ordered[:MAX_INCIDENTS]]


def _can_end_a_job(event: Event) -> bool:
    if event.kind == EventKind.BOOT:
        return True
    cause = CATALOGUE.get(event.cause)
    if event.kind != EventKind.FINDING or cause is None or cause.component is Component.JOB:
        return False
    return event.severity is Severity.CRITICAL or event.cause in _WARNINGS_THAT_END_JOBS


def _finding(node: str, event: Event, *, is_new: bool) -> LogFinding:
    """Make an event's finding. A fault that began well before the job failed is only `info`."""
    when = f"{datetime.fromtimestamp(event.time, UTC):%Y-%m-%d %H:%M:%S} UTC"
    evidence = f"the history of {node}, {'at' if is_new else 'since'} {when}: {event.text}"
    severity = (event.severity or Severity.CRITICAL) if is_new else Severity.INFO
    if event.kind == EventKind.BOOT:
        found = job.NODE_FAILURE.found(evidence, node)
    else:
        found = CATALOGUE[event.cause].found(evidence, event.device, port=event.port, severity=severity)
    return LogFinding(**asdict(replace(found, since=event.time)), ranks=(), node=node)


def joined(of_logs: Sequence[LogFinding], of_cluster: Sequence[LogFinding]) -> list[LogFinding]:
    """Put the cluster's new faults first, if the logs show only what such a fault leads to."""
    new = [each for each in of_cluster if each.severity is not Severity.INFO]
    old = [each for each in of_cluster if each not in new]
    return [*new, *of_logs, *old] if not of_logs or _is_symptom(of_logs[0]) else [*of_logs, *new, *old]


def _is_symptom(finding: Finding) -> bool:
    # An unrecognised CUDA or NCCL error is a symptom too. The application's own exception is not.
    is_of_gpus = finding.cause == job.UNRECOGNISED_FAILURE.name and re.search("CUDA|NCCL", finding.evidence)
    return finding.cause in _SYMPTOMS or bool(is_of_gpus)
