"""Ranks that disagree, die or keep others waiting."""

from ringwatch.diagnose.match import PEER, Marker, Tier, message
from ringwatch.model.catalogue.job import COLLECTIVE_MISMATCH, COLLECTIVE_TIMEOUT, DUPLICATE_GPU, PEER_DIED

# The text before the reason when a program of a job loses a connection.
_TALKING = (
    "(?:"
    rf"(?:Call to (?:recv|send|write)(?: from| to)?|Read error|writev?|read) ?{PEER}?(?: failed)? ?:"
    r"|got error:|(?:Runtime|DistNetwork|DistStore)Error:"
    ") "
)

WATCHDOG = message(
    COLLECTIVE_TIMEOUT,
    "Watchdog caught collective operation timeout",
    after=r"(?:: WorkNCCL\((?:SeqNum=(?P<sequence>\d{1,18}), )?OpType=(?P<operation>\w+))?",
    per_rank=True,
)
NCCL_CLOSED = message(PEER_DIED, "Connection closed by remote peer", after=rf"(?: (?=\S+<){PEER})?")

SIGNATURES = (
    message(
        DUPLICATE_GPU,
        "Duplicate GPU detected",
        "Multiple Ranks are using the same GPU",
        "Multiple ranks detected using the same GPU",
    ),
    message(
        COLLECTIVE_MISMATCH,
        "Detected mismatch between collectives",
        "Mismatched collective detected",
        "collective mismatch error",
        "message truncated : receiving",
        "message truncated: receiving",
        "ranks have different collective operation counts",
        "appears not to match sizes of the same param",
        "appears not to match strides of the same param",
        "op.preamble.length",
        "SIZE_OR_SYNTAX_MISMATCH",  # PyTorch's flight recorder
        "COLLECTIVE_TYPE_MISMATCH",
        "Cannot apply desired operation due to shape mismatches",
        "Forward order differs across ranks",  # FSDP
        "disagreement between rank0 and rank",  # DeepSpeed
        "Detected a disagreement on list",
        "Shape mismatch in the collective instance",  # TensorFlow
    ),
    message(COLLECTIVE_MISMATCH, ": One rank ", before=r"Mismatched [\w ]{,40}"),  # Horovod
    message(COLLECTIVE_MISMATCH, "may be caused by a collective mismatch", until=Marker.PROGRESS),
    message(
        COLLECTIVE_MISMATCH,
        "mismatch in rank count from procs",
        "mismatch in info from procs",
        "ranks has already checked in",
        fix="The ranks disagree on who is in the job. Give every node the same world size, and each "
        "process a rank of its own.",
    ),
    message(COLLECTIVE_MISMATCH, "MISMATCH", before=r"(?:RUNNING|#\d+-\d+ \(\w+\)) ", tier=Tier.AMBIGUOUS),
    # After a timeout PyTorch reads the buffer of the aborted collective, and finds nonsense there.
    message(
        COLLECTIVE_MISMATCH,
        "DDP expects same model across all ranks",
        "Tried to allocate more than 1EB",
        tier=Tier.AFTERMATH,
    ),
    NCCL_CLOSED,
    message(PEER_DIED, "Connection closed by peer", after=rf"(?: (?=\[){PEER})?", before=r"(?:\]|Error:) "),
    message(PEER_DIED, "Connection reset by peer", "Broken pipe", before=_TALKING),
    # Paddle's fork of Gloo words a closed connection as it does a timeout. Only the source line differs.
    message(
        PEER_DIED, "tcp/pair.cc:584] TIMEOUT self_rank = ", after=rf"\d+ pair_rank = \d+ peer_str = {PEER}"
    ),
    message(
        PEER_DIED,
        "TCP receive error",
        "TCP send error",
        "TCP connection reset by peer. Details",
        "Socket closed [",
        "Socket unexpectedly closed",
    ),
    message(PEER_DIED, "Horovod has been shut down. This was caused by", tier=Tier.AFTERMATH),
    message(
        PEER_DIED,
        "failed to recv, got 0 bytes",
        "Failed to recv, got 0 bytes",
        before=r"(?:Error|got error): ",
        unless_before=r"with error: ",
        tier=Tier.AFTERMATH,
    ),
    message(
        Marker.STORE_LOST,
        " flag on TCPStore",
        before=r'Failed to check the "should dump"',
        until=Marker.PROGRESS,
    ),
    WATCHDOG,
    message(
        COLLECTIVE_TIMEOUT,
        "Timeout at NCCL work",
        "Timeout at collective",
        "Exception raised from checkTimeout",
        "Timed out initializing process group",
        "failed to pass monitoredBarrier",
        "watchdog got stuck for",
        "Heartbeat monitor timed out",
        "Caught collective operation timeout",
        "Wait timeout for key(s)",
        "TCPStore timeouted",
        unless_before=r"FLAGS_\w+",
    ),
    # Horovod and Paddle warn of a stall, and keep waiting.
    message(
        COLLECTIVE_TIMEOUT,
        "One or more tensors were submitted to be reduced",
        "Find timeout task",
        "Find timeout start but not finish",
        "Find timeout init but not start",
        until=Marker.PROGRESS,
    ),
    message(COLLECTIVE_TIMEOUT, "Read timeout [", "Write timeout [", before=r"pair\.cc:\d+\] "),
    message(
        COLLECTIVE_TIMEOUT,
        "waitForInput: socket ",
        after=r".{,200}timed out after",
        tier=Tier.AFTERMATH,
        until=Marker.RAN,
    ),
    message(COLLECTIVE_TIMEOUT, "Timed out waiting ", after=r"\d+ ?ms for (?:send|recv) operation"),
    message(COLLECTIVE_TIMEOUT, "TIMEOUT self_rank = ", before=r"tcp/\w*buffer\.cc:\d+\] "),
    message(
        COLLECTIVE_TIMEOUT,
        "Socket Timeout",
        "wait timeout after",
        before=r"(?:Error|got error): ",
    ),
    message(
        COLLECTIVE_TIMEOUT,
        "seconds waiting for clients",
        "RendezvousTimeoutError",
        unless_before=r"due to an error of type ",  # one heartbeat was late
        fix="Some ranks never joined. Read their logs, and check that every node has the same master "
        "address, world size and rendezvous ID.",
    ),
    message(
        COLLECTIVE_TIMEOUT,
        "dump signal due to a collective timeout",
        "Application timeout caused pair closure",
        "TimeoutError: RPC call to ",  # vLLM, whose workers hang
        tier=Tier.AFTERMATH,
    ),
    message(Marker.ENDPOINTS, "PADDLE_TRAINER_ENDPOINTS", after=r"['\":= ]+(?P<endpoints>[\w.:,-]+)"),
)
