"""Signatures, which describe the messages of programs, and their matches in a job's logs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property

from msgspec import Struct

from ringwatch.diagnose.excerpt import Excerpt, Origin, origin_of
from ringwatch.model.findings import Cause

# 10.0.0.1<4711> as NCCL writes it, [10.0.0.1]:4711 as Gloo does, c10d's (host, 4711), or host:4711.
PEER = r"(?P<peer>\([^\s,()]+, ?\d+\)|[^\s,()'\"]*[\w>])"


class Tier(IntEnum):
    """How near a symptom is to the root cause. It counts before the order of lines, as ranks interleave."""

    LOCAL = auto()  # wrong on one node, whatever its peers do
    SETUP = auto()
    NETWORK = auto()
    AMBIGUOUS = auto()  # fits more than one cause, so a clearer message wins
    APPLICATION = auto()
    ABSENCE = auto()  # the rank that never joined may have given its own reason
    PEER = auto()
    TIMEOUT = auto()
    AFTERMATH = auto()  # more often follows a failure than starts one
    EXIT = auto()
    TEARDOWN = auto()
    SLOW = auto()


class Marker(Enum):
    """The meaning of a message that names no cause."""

    NOISE = auto()  # a common near miss, which is cheaper to find than to rule out
    NCCL_STARTED = auto()
    NCCL_VERSION = auto()
    PADDLE_PATH = auto()
    NODE_COUNT = auto()
    GPU_OPENED = auto()
    CONNECTED = auto()
    PROGRESS = auto()
    RAN = auto()  # got as far as a communicator, perhaps only to fail
    JOINING = auto()
    LAUNCHED = auto()  # the launchers have met, and start their ranks
    RESTART = auto()
    PORT_UP = auto()
    ENDPOINTS = auto()
    STORE_LOST = auto()  # PyTorch warns of it, whether rank 0 died or only finished first

    NAME_RETRIED = auto()
    NAME_UNKNOWN = auto()
    DOWNLOAD_FAILED = auto()

    JOB_NODE = auto()
    LAUNCHER_HOST = auto()  # of the rank that torchrun names next
    WORLD_SIZE = auto()
    RANK_PLACE = auto()
    RANK_POSITION = auto()  # its last collectives
    ABSENT = auto()  # ranks that a program says it has waited for
    RAS_SECTION = auto()
    RAS_COUNT = auto()
    RAS_RANK = auto()
    RAS_PROCESS = auto()

    USES_MNNVL = auto()
    HANDLE_REFUSED = auto()
    USES_SOCKETS = auto()
    SOCKET_CHANNEL = auto()
    USES_RDMA = auto()
    HAS_RDMA = auto()  # found devices, whether or not it went on to use them
    NO_RDMA = auto()
    RDMA_EXPECTED = auto()

    IGNORED = auto()  # Python prints the next traceback, and goes on
    TRACEBACK = auto()
    EXCEPTION = auto()
    REASON = auto()  # any other error that says what is wrong
    START_FAILED = auto()  # a shell's or a launcher's error, which a script may well survive
    TERMINATED = auto()
    KERNEL_FAULT = auto()  # in a CUDA kernel, which is usually the application's
    VAGUE_ERROR = auto()  # says that something failed, and not what
    GARBLED_BOOTSTRAP = auto()
    SEGFAULT = auto()
    BUS_ERROR = auto()
    STACK = auto()
    RENDEZVOUS_FRAME = auto()
    INIT_FRAME = auto()
    NCCL_FRAME = auto()


class Signature(Struct, frozen=True, eq=False):
    """One message of a program. A literal keyword finds it, and the text on either side confirms it.

    Patterns must not rely on the start or the end of a line, which prefixes and pastes destroy.
    They see each run of blanks as one blank. Their named groups become the match's `details`.
    """

    meaning: Cause | Marker
    # A keyword belongs to one signature. Of two that overlap, the earlier or longer wins.
    keywords: tuple[str, ...]
    before: str = ""  # must end where the keyword starts
    after: str = ""  # must start where the keyword ends
    unless_before: str = ""
    tier: Tier | None = None  # if not the cause's usual one
    until: Marker | None = None  # a later message with this marker shows that the program recovered
    fix: str = ""  # replaces the cause's general fix
    per_rank: bool = False  # it matters which ranks print it, so many are kept


def message(
    meaning: Cause | Marker,
    *keywords: str,
    before: str = "",
    after: str = "",
    unless_before: str = "",
    tier: Tier | None = None,
    until: Marker | None = None,
    fix: str = "",
    per_rank: bool = False,
) -> Signature:
    return Signature(meaning, keywords, before, after, unless_before, tier, until, fix, per_rank)


@dataclass(frozen=True, eq=False)
class LogMatch:
    """A signature, found at one place in a log."""

    signature: Signature
    file: str
    line: int
    offset: int  # distances are in bytes, so that they mean the same without line breaks
    excerpt: Excerpt
    details: Mapping[str, str]
    is_sample: bool = False  # there were too many to keep, so others like it are left out

    @cached_property
    def origin(self) -> Origin:
        return origin_of(self.excerpt.before)

    def follows(self, other: "LogMatch") -> bool:
        return self.file == other.file and self.offset > other.offset

    def is_near(self, other: "LogMatch", distance: int) -> bool:
        return self.file == other.file and abs(self.offset - other.offset) <= distance

    def __str__(self) -> str:
        origin = self.origin
        rank = f"rank {origin.rank}" if origin.rank else origin.task and f"task {origin.task}"
        place = ", ".join(
            filter(None, [f"{self.file}:{self.line}", origin.host and f"host {origin.host}", rank])
        )
        return f"{place}: {self.excerpt.quote()}"


class LogMatches:
    """All matches in a job's logs, in order, and indexed by meaning and file."""

    def __init__(self, matches: Iterable[LogMatch]) -> None:
        self._all = list(matches)
        self._index: dict[tuple[Cause | Marker, str | None], list[LogMatch]] = {}
        self._files: dict[str, list[LogMatch]] = {}
        for each in self._all:
            self._files.setdefault(each.file, []).append(each)
            for file in (each.file, None):
                self._index.setdefault((each.signature.meaning, file), []).append(each)

    def __iter__(self) -> Iterator[LogMatch]:
        return iter(self._all)

    def in_file(self, file: str) -> list[LogMatch]:
        return self._files.get(file, [])

    def of(self, *meanings: Cause | Marker, file: str | None = None) -> list[LogMatch]:
        """Return the matches with these meanings, in the order of the meanings."""
        return [each for meaning in meanings for each in self._index.get((meaning, file), ())]

    def after(self, match: LogMatch, *meanings: Cause | Marker) -> list[LogMatch]:
        return [each for each in self.of(*meanings, file=match.file) if each.follows(match)]

    def before(self, match: LogMatch, *meanings: Cause | Marker) -> list[LogMatch]:
        return [each for each in self.of(*meanings, file=match.file) if match.follows(each)]

    def near(self, match: LogMatch, distance: int, *meanings: Cause | Marker) -> list[LogMatch]:
        return [each for each in self.of(*meanings, file=match.file) if each.is_near(match, distance)]

    def detail(self, name: str, *meanings: Cause | Marker) -> str:
        return next((each.details[name] for each in self.of(*meanings) if name in each.details), "")
