"""The form in which a program's message is described."""

from enum import Enum, IntEnum, auto

from msgspec import Struct

from ringwatch.model.findings import Cause

# 10.0.0.1<4711> as NCCL writes it, [10.0.0.1]:4711 as Gloo does, c10d's (host, 4711), or host:4711.
PEER = r"(?P<peer>\([^\s,()]+, ?\d+\)|[^\s,()'\"]*[\w>])"


class Tier(IntEnum):
    """How near a symptom is to the root. Ranks interleave, so the order of lines says less than this."""

    LOCAL = auto()  # wrong on one node, whatever its peers do
    SETUP = auto()
    NETWORK = auto()
    AMBIGUOUS = auto()  # fits more than one cause, so a clearer message wins
    APPLICATION = auto()
    PEER = auto()
    TIMEOUT = auto()
    AFTERMATH = auto()  # more often follows a failure than starts one
    EXIT = auto()
    TEARDOWN = auto()
    SLOW = auto()


class Mark(Enum):
    """What a message tells when it names no cause."""

    NOISE = auto()  # a common near miss, which is cheaper to find than to rule out
    NCCL_STARTED = auto()
    NCCL_VERSION = auto()
    PADDLE_PATH = auto()
    NODE_COUNT = auto()
    GPU_OPENED = auto()
    CONNECTED = auto()
    PROGRESS = auto()
    RAN = auto()  # got as far as a communicator, perhaps only to fail
    RESTART = auto()
    PORT_UP = auto()
    ENDPOINTS = auto()
    STORE_LOST = auto()  # PyTorch warns of it, whether rank 0 died or only finished first

    USES_SOCKETS = auto()
    SOCKET_CHANNEL = auto()
    USES_RDMA = auto()
    HAS_RDMA = auto()  # found devices, whether or not it went on to use them
    NO_RDMA = auto()
    RDMA_EXPECTED = auto()

    IGNORED = auto()  # Python prints the next traceback, and goes on
    TRACEBACK = auto()
    EXCEPTION = auto()
    KERNEL_FAULT = auto()  # in a CUDA kernel, which is usually the application's
    VAGUE_ERROR = auto()  # says that something failed, and not what
    GARBLED_BOOTSTRAP = auto()
    SEGFAULT = auto()
    BUS_ERROR = auto()
    STACK = auto()
    INIT_FRAME = auto()
    NCCL_FRAME = auto()


class Signature(Struct, frozen=True, eq=False):
    """A message is found by a literal keyword, and confirmed by the text on either side.

    No pattern may count on the start or the end of a line, which prefixes and pastes take away.
    Blanks are single by then, and named groups become the sighting's details.
    """

    meaning: Cause | Mark
    # Each belongs to one signature. Of two that overlap, the earlier or longer wins.
    keywords: tuple[str, ...]
    before: str = ""  # must end where the keyword starts
    after: str = ""  # must start where the keyword ends
    unless_before: str = ""
    tier: Tier | None = None  # if not the cause's usual one
    until: Mark | None = None  # a program can get over this, and then prints that
    fix: str = ""  # if the message tells more than its cause does
    per_rank: bool = False  # it matters which ranks print it, so many are kept


def message(
    meaning: Cause | Mark,
    *keywords: str,
    before: str = "",
    after: str = "",
    unless_before: str = "",
    tier: Tier | None = None,
    until: Mark | None = None,
    fix: str = "",
    per_rank: bool = False,
) -> Signature:
    return Signature(meaning, keywords, before, after, unless_before, tier, until, fix, per_rank)
