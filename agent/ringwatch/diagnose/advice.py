"""What the logs add to a cause's general fix: the endpoint, the rank, the log to read, the link to make."""

import re
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from ringwatch.diagnose.inference import LOOPBACK
from ringwatch.diagnose.match import LogMatch, LogMatches, Marker
from ringwatch.diagnose.signatures.exits import first_signals
from ringwatch.diagnose.signatures.tcp import PADDLE_STORE_RETRY
from ringwatch.model.catalogue import job
from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.network import CHECK_CABLE, IB_PORT_DOWN
from ringwatch.model.catalogue.ring import NCCL_LIBRARY_MISSING, SOCKET_FALLBACK
from ringwatch.model.findings import Cause
from ringwatch.model.text import first_few

MAX_NAMED = 8
SYSTEM_LIBRARIES = "/usr/lib/x86_64-linux-gnu"
_SIGNALS: dict[int | None, str] = {
    signal.SIGKILL: "Signal 9 suggests the host's OOM killer.",
    signal.SIGBUS: "Signal 7 suggests that `/dev/shm` is too small.",
    signal.SIGSEGV: "Signal 11 is a crash in native code.",
    signal.SIGTERM: "Signal 15 means that something outside stopped the job.",
    signal.SIGHUP: "Signal 1 means that the job's terminal closed.",
}
# The catalogue's texts for these causes are about the agent, and these are about a job.
MEANINGS = {
    NCCL_LIBRARY_MISSING.name: "The job cannot load NCCL.",
    SOCKET_FALLBACK.name: "NCCL does not use RDMA. TCP, where it is allowed, is many times slower.",
    IB_PORT_DOWN.name: "An InfiniBand or RoCE port, or its whole card, dropped out.",
    FABRIC_MANAGER_DOWN.name: "An NVSwitch system has no working Fabric Manager.",
}
_FIXES = {
    NCCL_LIBRARY_MISSING: "Install NCCL where the job runs, and put its directory on `LD_LIBRARY_PATH`. "
    "`ringwatch doctor --python` there lists every copy.",
    SOCKET_FALLBACK: "If the nodes have InfiniBand or RoCE: install rdma-core, give the container "
    "`/dev/infiniband`, unset `NCCL_IB_DISABLE`, and check that `NCCL_IB_HCA` names active ports. "
    "`NCCL_NET=IB` makes the job fail rather than crawl.",
    IB_PORT_DOWN: f"Drain the node. {CHECK_CABLE}",
}


class AdviceContext(NamedTuple):
    matches: Sequence[LogMatch]  # those of the cause
    seen: LogMatches
    nccl_directory: str  # where this machine has libnccl.so.2 and no libnccl.so


def fix_for(cause: Cause, context: AdviceContext) -> str:
    specific = _ADVISERS[cause](context) if cause in _ADVISERS else ()
    own = next((each.signature.fix for each in context.matches if each.signature.fix), "")
    return " ".join([*specific, own or _FIXES.get(cause, cause.fix)])


def _listed(items: Iterable[object]) -> str:
    return first_few(list(dict.fromkeys(map(str, items))), MAX_NAMED)


def peers_in(matches: Sequence[LogMatch]) -> list[str]:
    """Return the peers that the matches name, as host:port."""
    lists = (
        re.sub(r"^\((.*), ?(\d+)\)$|^(.*)<(\d+)>$", r"\1\3:\2\4", each.details.get("peer", ""))
        for each in matches
    )
    return [peer for each in lists for peer in re.findall(r"[^\s,'\"]+", each)]


def _refused(context: AdviceContext) -> Iterator[str]:
    # Paddle's list of endpoints shrinks as they come up.
    last = [each for each in context.matches if "peer" in each.details][-1:]
    if not (peers := peers_in(last)):
        return
    yield f"Nothing listened on {_listed(peers)}."
    endpoints = context.seen.detail("endpoints", Marker.ENDPOINTS).split(",")
    host = peers[0].rpartition(":")[0]
    if last[0].signature is PADDLE_STORE_RETRY:
        yield f"That is rank 0's store: read {_workerlog(0, context)} on {host}."
    elif peers[0] in endpoints:
        neighbours = [each for each in endpoints if each.startswith(f"{host}:")]
        log = _workerlog(neighbours.index(peers[0]), context)
        yield f"That is rank {endpoints.index(peers[0])}: read {log} on {host}."
    elif "reason" in last[0].excerpt.keyword or "endpoints" in last[0].excerpt.keyword:
        yield from _log_to_read(context) or [f"Read the `workerlog.N` of that endpoint's rank on {host}."]
    if LOOPBACK.match(peers[0]):
        yield "No other node can reach a loopback address."


def _is_workerlog(file: str) -> bool:
    return PurePath(file).name.startswith("workerlog.")


def _workerlog(number: int | str, context: AdviceContext) -> str:
    name = f"workerlog.{number}"
    file = context.matches[0].file
    return f"`{PurePath(file).with_name(name) if _is_workerlog(file) else name}`"


def _log_to_read(context: AdviceContext) -> list[str]:
    if log := context.seen.detail("log", job.SILENT_EXIT):
        return _logs_besides_victim(log, context) or [f"Read `{log}`."]
    for each in context.seen.of(job.SILENT_EXIT):
        if rank := each.details.get("failed_rank"):
            if "code" in each.details:
                return [f"Local rank {rank} ended first."]
            return [
                f"Rank {rank} ended first: read {_workerlog(rank, context)} (numbered from 0 on each node)."
            ]
    return []


def _logs_besides_victim(log: str, context: AdviceContext) -> list[str]:
    """Name other logs if Paddle's launcher names a victim's. It names the lowest dead rank, not the first."""
    victims = {each.file for each in context.seen.of(job.PEER_DIED)}
    if not any(PurePath(file).name == PurePath(log).name for file in victims):
        return []
    others = [
        f"`{each.file}`" for each in context.seen if each.file not in victims and _is_workerlog(each.file)
    ]
    advice = [f"The launcher names `{log}`, but that rank only lost a peer."]
    return [*advice, f"Read {_listed(others)}."] if others else advice


def _exited(context: AdviceContext) -> Iterator[str]:
    yield from _log_to_read(context)
    signals = first_signals(context.matches)
    yield from [hint for number, hint in _SIGNALS.items() if number in signals][:1]


def _naming_peers(sentence: str) -> Callable[[AdviceContext], Iterable[str]]:
    return lambda context: [sentence.format(_listed(peers))] if (peers := peers_in(context.matches)) else []


def _never_joined(context: AdviceContext) -> Iterator[str]:
    for details in [each.details for each in context.matches if "joined" in each.details][:1]:
        yield f"Only {details['joined']} of {details['size']} joined."


def _failed_node(context: AdviceContext) -> Iterator[str]:
    if nodes := [each.details["device"] for each in context.matches if "device" in each.details]:
        yield f"The node was {_listed(nodes)}."
    elif reporter := context.seen.detail("node", Marker.JOB_NODE):
        yield (
            f"The log does not say which: {reporter} is the job's first node, and only reports it. "
            "`sacct -j JOB -o FailedNode` or `sinfo -R` names it."
        )


def _link_to_make(context: AdviceContext) -> Iterator[str]:
    if not any(re.search(r"libnccl\.so(?!\.\d)|nccl2", each.excerpt.quote()) for each in context.matches):
        return
    directory = context.nccl_directory or SYSTEM_LIBRARIES
    where = "On this machine it is in" if context.nccl_directory else "A system package puts it in"
    yield f"The job opens `libnccl.so`, and often only `libnccl.so.2` is there. {where} {directory}:"
    link = shlex.quote(f"{directory}/libnccl.so")
    yield f"`ln -s libnccl.so.2 {link}`."
    if not context.nccl_directory:
        packages = context.seen.detail("packages", Marker.PADDLE_PATH) or "site"
        yield f"NVIDIA's wheel puts it in {packages}-packages/nvidia/nccl/lib; then make the link there."
    yield "Otherwise:"


_ADVISERS: dict[Cause, Callable[[AdviceContext], Iterable[str]]] = {
    job.BOOTSTRAP_REFUSED: _refused,
    job.SILENT_EXIT: _exited,
    job.RANK_NEVER_JOINED: _never_joined,
    job.NODE_FAILURE: _failed_node,
    job.HOST_NOT_RESOLVED: _naming_peers("The name was {}."),
    job.LAUNCHER_SSH_FAILED: _naming_peers("The node was {}."),
    job.PEER_UNREACHABLE: _naming_peers("No answer came from {}."),
    job.PEER_DIED: _naming_peers("The peer was {}."),
    job.IB_RETRY_EXCEEDED: _naming_peers("No answer came from {}, by bootstrap address."),
    NCCL_LIBRARY_MISSING: _link_to_make,
}
