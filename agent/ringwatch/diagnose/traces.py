"""Reads the files that say how far each rank got: Flight Recorder dumps, and NCCL's RAS report as JSON."""

import io
import pickle
import re
import resource
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Annotated, NoReturn

import msgspec
from msgspec import Meta, Struct

from ringwatch.diagnose.files import SAMPLE, UnreadableError
from ringwatch.diagnose.waiting import Position, RankTrace

MAX_BYTES = 128 << 20
MAX_MEMORY, MAX_CPU_SECONDS = 2 << 30, 20  # for unpickling one dump
_PICKLED_DUMP = re.compile(rb"(?s)\x80[\x02-\x05].{,64}?(?:version|entries|pg_config)")
_OF_A_DUMP = re.compile(rb"pg_config|pg_status|collective_seq_id|profiling_name")
_JSON_DUMP = re.compile(rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|pg_config|version)"')
_JSON_REPORT = re.compile(rb'(?s)\s*\{\s*"nccl_version".{,400}"communicators_count"')
_RANK_IN_NAME = re.compile(r"(\d{1,7})\D*\Z")

Reader = Callable[[str, bytes], list[RankTrace]]


def reader_for(start: bytes) -> Reader | None:
    """Return the reader for a file that starts so, or None for a log."""
    if _JSON_REPORT.match(start):
        return _ras_report
    if not _OF_A_DUMP.search(start, 0, SAMPLE):
        return None
    return _pickled_dump if _PICKLED_DUMP.match(start) else _json_dump if _JSON_DUMP.match(start) else None


def read_traces(reader: Reader, file: str, blocks: Iterable[bytes]) -> list[RankTrace]:
    whole = bytearray()
    for block in blocks:
        whole += block
        if len(whole) > MAX_BYTES:
            raise UnreadableError(f"is a dump of more than {MAX_BYTES >> 20} MiB")
    try:
        return reader(file, bytes(whole))
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise UnreadableError(f"is a damaged dump: {error}") from None


class _DumpEntry(Struct):
    profiling_name: str = ""
    process_group: tuple[str, str] = ("0", "default_pg")  # its name and description
    collective_seq_id: int | None = None
    seq_id: int = 0  # before PyTorch 2.4
    record_id: int = 0
    state: str = ""
    is_p2p: bool = False

    @property
    def sequence(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id


class _ProcessGroup(Struct):
    ranks: str | list[Annotated[int, Meta(ge=0, lt=10**7)]] = "[]"

    @property
    def members(self) -> tuple[int, ...]:
        ranks = self.ranks
        return tuple(map(int, re.findall(r"\d{1,7}", ranks)) if isinstance(ranks, str) else ranks)


class _Dump(Struct):
    entries: list[_DumpEntry] = []
    pg_config: dict[str, _ProcessGroup] = {}


def _json_dump(file: str, data: bytes) -> list[RankTrace]:
    return [_trace_of(file, msgspec.json.decode(data, type=_Dump))]


def _pickled_dump(file: str, data: bytes) -> list[RankTrace]:
    """Unpickle in a child, since a few bytes of a pickle can ask for any amount of memory or time."""
    with ProcessPoolExecutor(1, get_context("fork"), _confine) as child:
        try:
            return [child.submit(_unpickled, file, data).result()]
        except BrokenExecutor:
            raise UnreadableError("is a damaged dump: it takes too much to read") from None


def _confine() -> None:
    for limit, cap in (
        (resource.RLIMIT_DATA, MAX_MEMORY),
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (cap if hard == resource.RLIM_INFINITY else min(cap, hard), hard))


class _PlainData(pickle.Unpickler):
    """An unpickler that runs no code. A pickle can call only what `find_class` returns."""

    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise UnreadableError(f"is a pickle that holds code ({module}.{name}), which a dump does not")


def _unpickled(file: str, data: bytes) -> RankTrace:
    try:
        loaded = _PlainData(io.BytesIO(data)).load()
    except UnreadableError:
        raise
    except Exception as error:  # noqa: BLE001 - pickle documents no list of its errors
        raise UnreadableError(f"is a damaged dump: {str(error) or type(error).__name__}") from None
    return _trace_of(file, msgspec.convert(loaded, _Dump))


def _trace_of(file: str, dump: _Dump) -> RankTrace:
    if not (number := _RANK_IN_NAME.search(re.sub(r"\.bz2\Z", "", file.rpartition("/")[2]))):
        raise UnreadableError("is a Flight Recorder dump whose name does not end in its rank")
    by_group = defaultdict(list)
    for entry in dump.entries:
        if not entry.is_p2p:
            by_group[entry.process_group].append(entry)
    positions = [
        _position(dump, name, description, entries) for (name, description), entries in by_group.items()
    ]
    return RankTrace(
        file=file,
        rank=int(number[1]),
        positions=tuple(positions),
        highest_rank=max((rank for each in dump.pg_config.values() for rank in each.members), default=0),
        is_whole=not dump.entries or dump.entries[0].record_id == 0,
    )


def _position(dump: _Dump, name: str, description: str, entries: list[_DumpEntry]) -> Position:
    done = max((each.sequence for each in entries if each.state == "completed"), default=0)
    pending = [each for each in entries if each.sequence > done]
    # Gloo marks nothing as completed. Its calls block, so only the last can be under way.
    waits_in = (pending[-1:] if entries[-1].profiling_name.startswith("gloo") else pending)[:1]
    return Position(
        group=name,
        members=None if description == "default_pg" else dump.pg_config.get(name, _ProcessGroup()).members,
        last=entries[-1].sequence,
        waits_in=waits_in[0].sequence if waits_in else None,
        operation=waits_in[0].profiling_name.rpartition(":")[2] if waits_in else "",
    )


class _RasRank(Struct):
    rank: int
    host: str = ""
    pid: int = 0
    nvml_dev: int = 0
    collective_counts: dict[str, int] | None = None  # None for a rank that did not answer


class _Communicator(Struct):
    ranks: list[_RasRank] = []
    missing_ranks: list[_RasRank] = []


class _RasReport(Struct):
    communicators: list[_Communicator]


def _ras_report(file: str, data: bytes) -> list[RankTrace]:
    """Read a RAS report. Each communicator numbers its own ranks, so use the largest one's numbers."""
    report = msgspec.json.decode(data, type=_RasReport)
    groups = sorted(([*each.ranks, *each.missing_ranks] for each in report.communicators), key=len)
    numbers = {(each.host, each.pid, each.nvml_dev): each.rank for group in groups for each in group}
    positions: dict[tuple[str, int, int], list[Position]] = {process: [] for process in numbers}
    for index, group in enumerate(groups):
        members = tuple(numbers[each.host, each.pid, each.nvml_dev] for each in group)
        for each in group:
            if each.collective_counts is not None:
                last = sum(each.collective_counts.values())
                position = Position(group=str(index), members=members, last=last, waits_in=last)
                positions[each.host, each.pid, each.nvml_dev].append(position)
    return [
        RankTrace(file=file, rank=rank, host=process[0], positions=tuple(positions[process]))
        for process, rank in numbers.items()
    ]
