"""Names the ranks that the others waited for, and their hosts.

The best source wins: the ranks' dumps, a RAS report, a program's own statement, and then who timed out.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from ringwatch.diagnose.excerpt import rank_in_group
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker
from ringwatch.diagnose.signatures.ranks import GLOO_TIMEOUT, RAS_MISSING, WATCHDOG
from ringwatch.model.catalogue import job
from ringwatch.model.findings import Cause
from ringwatch.model.text import counted, first_few

MAX_NAMED = 8
SUMMARY_BYTES = 400  # from a host to its rank, in torchrun's summary
_GROUP = re.compile(r"\[PG (?:ID )?(\d+)(?: PG GUID (\w+))?")


class Position(Struct, frozen=True, kw_only=True):
    """How far one rank got in one process group."""

    group: str
    members: tuple[int, ...] | None  # None for the whole job, and empty if the file does not say
    last: int  # the number of the last collective that it has started
    waits_in: int | None  # the first that has not completed
    operation: str = ""


class RankTrace(Struct, frozen=True, kw_only=True):
    """What a dump or a report says of one rank."""

    file: str
    rank: int
    positions: tuple[Position, ...]
    host: str = ""
    highest_rank: int = 0  # of its groups' members
    is_whole: bool = True  # the recorder has dropped no old entries


class Awaited(NamedTuple):
    """The ranks that the others waited for. A dump that shows a hang and no such rank gives none."""

    ranks: tuple[int, ...]
    why: str
    hosts: Mapping[int, str] = {}
    cause: Cause = job.COLLECTIVE_TIMEOUT
    source: str = ""  # a dump, if no line of a log shows the hang

    def __str__(self) -> str:
        if not self.ranks:
            return f"No rank is behind: {self.why}."
        names = [f"{rank} on {self.hosts[rank]}" if rank in self.hosts else str(rank) for rank in self.ranks]
        subject = f"rank{'s' * (len(names) > 1)} {first_few(names, MAX_NAMED)}"
        return f"The others waited for {subject}: {self.why}."


def awaited(seen: LogMatches, traces: Sequence[RankTrace]) -> Awaited | None:
    found = _by_traces(traces) or _by_ras(seen) or _by_statement(seen) or _by_last_collectives(seen)
    if found is None:
        return None
    hosts = _hosts_of_ranks(seen) | {each.rank: each.host for each in traces if each.host}
    return found._replace(hosts={**hosts, **found.hosts})


def _hosts_of_ranks(seen: LogMatches) -> dict[int, str]:
    """Return each rank's host, where the logs agree on one."""
    hosts = defaultdict(set)
    size = _world_size(seen)
    for each in seen.of(Marker.RANK_PLACE):
        # In a smaller communicator, NCCL's rank is not the job's.
        if each.details.get("size") == str(size) and each.origin.host:
            hosts[int(each.details["rank"])].add(each.origin.host)
    summary = (each for each in seen if each.signature.meaning in (Marker.LAUNCHER_HOST, Marker.RANK_PLACE))
    for above, each in itertools.pairwise(summary):
        if "node" in above.details and "rank" in each.details and each.is_near(above, SUMMARY_BYTES):
            hosts.setdefault(int(each.details["rank"]), {above.details["node"]})
    for each in seen:
        if each.origin.host and each.origin.rank and not hosts.get(int(each.origin.rank)):
            hosts[int(each.origin.rank)].add(each.origin.host)
    return {rank: next(iter(names)) for rank, names in hosts.items() if len(names) == 1}


def _world_size(seen: LogMatches) -> int:
    sizes = (each.details.get("size") for each in seen.of(Marker.RANK_PLACE, Marker.WORLD_SIZE))
    return max(map(int, filter(None, sizes)), default=0)


class _Stuck(NamedTuple):
    """One process group in which some ranks wait."""

    waiting: Mapping[int, Position]
    awaited: Awaited


def _by_traces(traces: Sequence[RankTrace]) -> Awaited | None:
    by_rank = {each.rank: each for each in traces}
    groups: dict[tuple[str, tuple[int, ...] | None], dict[int, Position]] = defaultdict(dict)
    for trace in by_rank.values():
        for position in trace.positions:
            groups[position.group, position.members][trace.rank] = position
    stuck = [each for positions in groups.values() if (each := _stuck_in(positions, by_rank))]
    behind = [each for each in stuck if each.awaited.ranks]
    if mismatch := next((each for each in behind if each.awaited.cause is job.COLLECTIVE_MISMATCH), None):
        return mismatch.awaited
    # A rank that is itself waiting, in another group, only passes the delay on.
    waiting = {rank for each in behind for rank in each.waiting}
    for each in sorted(behind, key=lambda each: -len(each.waiting)):
        if first := tuple(rank for rank in each.awaited.ranks if rank not in waiting):
            return each.awaited._replace(ranks=first)
    if behind:
        why = "they wait for each other in different process groups"
        return behind[0].awaited._replace(why=why, cause=job.COLLECTIVE_MISMATCH)
    return stuck[0].awaited._replace(source="") if stuck else None


def _stuck_in(positions: Mapping[int, Position], traces: Mapping[int, RankTrace]) -> _Stuck | None:
    sequence = max((each.waits_in or 0 for each in positions.values()), default=0)
    waiting = {rank: each for rank, each in positions.items() if each.waits_in == sequence}
    if not sequence:
        return None
    rank, example = next(iter(waiting.items()))
    members: Collection[int] = example.members or positions
    if example.members is None:
        members = range(max(max(each.rank, each.highest_rank) for each in traces.values()) + 1)
    operations = Counter(each.operation for each in waiting.values())
    usual = operations.most_common(1)[0][0]
    what = f"collective {sequence}" + (f" ({usual})" if usual else "")
    others = f"{len(waiting):,} of {counted(len(members), 'rank')}"

    def found(ranks: Iterable[int], why: str, cause: Cause = job.COLLECTIVE_TIMEOUT) -> _Stuck:
        return _Stuck(waiting, Awaited(tuple(sorted(ranks)), why, cause=cause, source=traces[rank].file))

    if len(operations) > 1:
        (_, most), (other, fewer) = operations.most_common(2)
        # With no majority, either side may be the wrong one.
        odd = [rank for rank, each in waiting.items() if each.operation != usual or most == fewer]
        return found(odd, f"in place of {what} came {other}", job.COLLECTIVE_MISMATCH)

    def is_behind(member: int) -> bool:
        if member in positions:
            return positions[member].last < sequence
        return member in traces and traces[member].is_whole

    behind = list(filter(is_behind, members))
    if behind:
        return found(behind, f"{others} started {what} without {_them(behind)}")
    silent = [rank for rank in members if rank not in traces]
    if silent and len(silent) <= len(waiting) and len(traces) > 1:
        return found(silent, f"{others} are in {what}, and there is no dump from {_them(silent)}")
    if silent or len(waiting) < len(members):
        return None
    return found((), f"all {len(members)} started {what}, so suspect the network or a GPU")


def _them(ranks: Collection[int]) -> str:
    return "it" if len(ranks) == 1 else "them"


@dataclass
class _RasSection:
    """One warning or error of a RAS report. It lists only the ranks of small groups."""

    is_of_missing: bool
    counts: list[int] = field(default_factory=list)  # of operations, in the order of the lines
    ranks: list[tuple[int, str, int | None]] = field(default_factory=list)  # with the host and the count


def _by_ras(seen: LogMatches) -> Awaited | None:
    sections = _ras_sections(seen)
    if missing := {rank: host for each in sections if each.is_of_missing for rank, host, _ in each.ranks}:
        why = f"NCCL's RAS report has no data from {_them(missing)}"
        return Awaited(tuple(sorted(missing)), why, missing)
    for section in sections:
        lowest, highest = min(section.counts, default=0), max(section.counts, default=0)
        behind = {rank: host for rank, host, count in section.ranks if count == lowest < highest}
        if behind:
            why = f"NCCL's RAS report has {_them(behind)} at operation {lowest}, and others at {highest}"
            return Awaited(tuple(sorted(behind)), why, behind)
    return None


def _ras_sections(seen: LogMatches) -> list[_RasSection]:
    sections = [_RasSection(is_of_missing=False)]
    for each in seen:
        meaning, section = each.signature.meaning, sections[-1]
        if meaning is Marker.RAS_COUNT:
            section.counts.append(int(each.details.get("count", 0)))
        elif meaning is Marker.RAS_RANK:
            count = section.counts[-1] if section.counts else None
            section.ranks.append((int(each.details["rank"]), each.details["node"], count))
        elif meaning is Marker.RAS_SECTION or isinstance(meaning, Cause):
            sections.append(_RasSection(is_of_missing=each.signature is RAS_MISSING))
    return sections


def _by_statement(seen: LogMatches) -> Awaited | None:
    stated = [each for each in seen.of(Marker.ABSENT, job.COLLECTIVE_TIMEOUT) if "absent" in each.details]
    if not stated:
        return None
    ranks = sorted({int(rank) for each in stated for rank in each.details["absent"].split(",")})
    nodes = {each.details["node"] for each in seen.of(Marker.RAS_PROCESS)}
    hosts = dict.fromkeys(ranks, nodes.pop()) if len(nodes) == 1 else {}
    return Awaited(tuple(ranks), f"{stated[0].file}:{stated[0].line} says so", hosts)


def _by_last_collectives(seen: LogMatches) -> Awaited | None:
    """Read what PyTorch's ranks print of their last collectives when one of them times out."""
    groups: dict[str, dict[int, LogMatch]] = defaultdict(dict)
    for each in seen.of(Marker.RANK_POSITION):
        if each.origin.rank:
            groups[_group_of(each)].setdefault(int(each.origin.rank), each)
    busy = {rank for each in groups.values() for rank, match in each.items() if not _is_idle(match)}
    behind = (_idle_and_behind(each, busy) for each in groups.values())
    return next(filter(None, behind), None) or _by_timeouts(seen, busy)


def _group_of(position: LogMatch) -> str:
    """Identify the process group. Each rank numbers its own, so only a GUID or ID 0 is the same on all."""
    number, guid = [("0", ""), *_GROUP.findall(position.excerpt.before)][-1]
    return guid or (number if number == "0" else f"{number} of rank {position.origin.rank}")


def _by_timeouts(seen: LogMatches, busy: Collection[int]) -> Awaited | None:
    """Infer the ranks from who timed out.

    `busy` has those that were in a collective, even if killed first.
    """
    timeouts: dict[int, int] = {}
    has_subgroups = False
    for each in seen.of(job.COLLECTIVE_TIMEOUT):
        if each.origin.rank and each.signature in (WATCHDOG, GLOO_TIMEOUT):
            timeouts.setdefault(int(each.origin.rank), int(each.details.get("sequence", 0)))
            has_subgroups |= rank_in_group(each.excerpt.before) not in ("", each.origin.rank)
    if not timeouts:
        return None
    sequence, agreeing = Counter(timeouts.values()).most_common(1)[0]
    what = f"collective {sequence}" if sequence else "a collective"
    size = max(_world_size(seen), max(timeouts) + 1)
    others = f"{agreeing:,} of {counted(size, 'rank')} timed out in {what}"
    lowest = min(timeouts.values())
    behind = sorted(rank for rank, each in timeouts.items() if each == lowest < sequence)
    # Each group counts for itself, and the ranks of one are never far apart.
    if lowest and lowest == sequence - 1 and not has_subgroups:
        return Awaited(tuple(behind), f"{others}, and {counted(len(behind), 'rank')} in collective {lowest}")
    # With the logs of only some nodes, or once the launcher has ended the rest, many ranks are silent.
    waiting = {*timeouts, *busy}
    is_whole = not any(each.is_sample for each in seen.of(job.COLLECTIVE_TIMEOUT) if each.signature.per_rank)
    if not (is_whole and 0 < size - len(waiting) <= max(size // 4, 1)):
        return None
    absent = [rank for rank in range(size) if rank not in waiting]
    if agreeing == 1 and not any(each.origin.rank == str(absent[0]) for each in seen):
        return None
    return Awaited(tuple(absent), f"{others}, and these logs have no timeout from {_them(absent)}")


def _is_idle(position: LogMatch) -> bool:
    return position.details["enqueued"] == position.details["completed"]


def _idle_and_behind(positions: Mapping[int, LogMatch], busy: Collection[int]) -> Awaited | None:
    """Find the ranks that have started less than the others, and do not wait in any group themselves."""
    waiting = [int(each.details["completed"]) + 1 for each in positions.values() if not _is_idle(each)]
    behind = sorted(
        rank
        for rank, each in positions.items()
        if rank not in busy and waiting and int(each.details["enqueued"]) < min(waiting)
    )
    if not behind:
        return None
    why = f"{counted(len(waiting), 'rank')} started collective {min(waiting)} without {_them(behind)}"
    return Awaited(tuple(behind), why)
