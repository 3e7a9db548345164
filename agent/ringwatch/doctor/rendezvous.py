"""Checks the addresses at which the job's environment says that its ranks will meet.

An endpoint on this machine is bound, to see that it is free. Any other is dialled.
"""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from ringwatch.blocking import ThreadRunner
from ringwatch.doctor.check import CheckResult, judged, not_checked
from ringwatch.doctor.nccl.interfaces import Ip
from ringwatch.model.catalogue.job import BOOTSTRAP_REFUSED, HOST_NOT_RESOLVED, PEER_UNREACHABLE, PORT_IN_USE
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.text import first_few

NODE_COUNTS = ("NNODES", "PADDLE_NNODES", "PET_NNODES", "SLURM_NNODES", "GROUP_WORLD_SIZE")
NODE_RANKS = ("NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "SLURM_NODEID")
RANKS = ("RANK", "PADDLE_TRAINER_ID", *NODE_RANKS)
CURRENT, TRAINERS = "PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"
HIGHEST_PORT = 65535


class JobEndpoint(NamedTuple):
    host: str
    port: int | None  # None if the variable has none that is valid
    source: str  # the variable that names it
    ours: bool  # if it is on this machine, the job that starts here will listen on it

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host


def endpoints_of(environment: Mapping[str, str]) -> list[JobEndpoint]:
    """List each endpoint once, the master first."""
    first_of_each: dict[tuple[str, int | None], JobEndpoint] = {}
    for endpoint in _named(environment):
        first_of_each.setdefault((endpoint.host, endpoint.port), endpoint)
    return list(first_of_each.values())


def is_multi_node(environment: Mapping[str, str]) -> bool:
    def number(name: str) -> int:
        return _number(environment.get(name, "").rpartition(":")[2])  # an elastic job has MIN:MAX

    trainers = (each for each in _named(environment) if each.source in (TRAINERS, "PADDLE_TRAINERS"))
    hosts = {each.host for each in trainers if not each.is_loopback}
    return (
        any(number(name) > 1 for name in NODE_COUNTS)
        or any(number(name) > 0 for name in NODE_RANKS)
        or number("WORLD_SIZE") > number("LOCAL_WORLD_SIZE") > 0
        or len(hosts) > 1
    )


def split(text: str) -> tuple[str, str]:
    """Return the host and the port of `host:port`, `[v6]:port` or `scheme://host:port`."""
    host, colon, port = text.strip().rpartition("://")[2].rpartition(":")
    return (host.strip("[]"), port) if colon else (port, "")


def _named(environment: Mapping[str, str]) -> Iterator[JobEndpoint]:
    # Under torchrun, and for any later rank, the master's port is rightly taken already.
    launched = (
        environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or "PADDLE_GLOBAL_RANK" in environment
    )
    is_first = not launched and not any(_number(environment.get(name, "")) for name in RANKS)
    if (host := environment.get("MASTER_ADDR", "").strip()) or environment.get("MASTER_PORT"):
        port = _port(environment.get("MASTER_PORT", "29500"))
        yield JobEndpoint(
            host.strip("[]") or "0.0.0.0", port, "MASTER_ADDR" if host else "MASTER_PORT", is_first
        )
    is_etcd = environment.get("PADDLE_MASTER", "").startswith("etcd://")
    yield from _listed(environment, "PADDLE_MASTER", ours=is_first and not is_etcd)
    yield from _listed(environment, CURRENT, ours=True)
    yield from _listed(environment, TRAINERS, ours=CURRENT not in environment)
    if first_port := environment.get("PADDLE_PORT"):  # a platform lists only hosts, and gives the port here
        for each in _listed(environment, "PADDLE_TRAINERS", ours=CURRENT not in environment):
            yield each._replace(port=each.port or _port(first_port))


def _listed(environment: Mapping[str, str], name: str, *, ours: bool) -> Iterator[JobEndpoint]:
    for text in filter(str.strip, environment.get(name, "").split(",")):
        host, port = split(text)
        yield JobEndpoint(host, _port(port), name, ours)


def _port(text: str) -> int | None:
    return number if 0 < (number := _number(text)) <= HIGHEST_PORT else None


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() and len(text) < 20 else 0


DIAL_TIMEOUT = 1.5  # long enough for a second SYN
LISTENING = "0A"
LOCAL_ADDRESS, STATE, INODE = 1, 3, 9  # columns of /proc/net/tcp


class DialResult(Enum):
    FREE = auto()
    TAKEN = auto()
    ANSWERS = auto()
    REFUSES = auto()
    UNREACHABLE = auto()
    UNKNOWN_NAME = auto()


class Attempt(NamedTuple):
    result: DialResult
    detail: str = ""
    source: str = ""  # this machine's address on the route to a remote one


def resolve(host: str) -> Ip:
    """Return the host's first address. This blocks, and raises OSError."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except UnicodeError:
        raise OSError(errno.EINVAL, "not a host name") from None


def _attempt(endpoint: JobEndpoint) -> Attempt:
    """Bind the endpoint if the job will listen there, or else dial it. This blocks."""
    try:
        address = resolve(endpoint.host)
    except OSError as error:
        return Attempt(DialResult.UNKNOWN_NAME, str(error.strerror))
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    target = (str(address), endpoint.port or 0)
    source = ""
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(target)  # sends nothing
            source = route.getsockname()[0]
        if address.is_loopback or address.is_unspecified or source == str(address):
            return _bind(family, target[1]) if endpoint.ours else Attempt(DialResult.FREE)
        socket.create_connection(target, DIAL_TIMEOUT).close()
    except ConnectionRefusedError:
        return Attempt(DialResult.REFUSES, source=source)
    except OSError as error:
        return Attempt(
            DialResult.UNREACHABLE, error.strerror or f"no answer in {DIAL_TIMEOUT} s", source=source
        )
    return Attempt(DialResult.ANSWERS, source=source)


def _bind(family: socket.AddressFamily, port: int) -> Attempt:
    """Bind on all addresses, as the frameworks do. This never listens, so a job can bind meanwhile."""
    with socket.socket(family) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("", port))
        except OSError as error:
            owner = _owner(port) if error.errno == errno.EADDRINUSE else None
            return Attempt(DialResult.TAKEN, owner or str(error.strerror))
    return Attempt(DialResult.FREE)


def _owner(port: int) -> str | None:
    """Name the process that listens on the port. Without root, only this user's processes can be found."""
    sockets = {f"socket:[{inode}]" for inode in _listening_inodes(port)}
    for process in Path("/proc").glob("[0-9]*") if sockets else ():
        with contextlib.suppress(OSError):
            if any(_target(descriptor) in sockets for descriptor in (process / "fd").iterdir()):
                name = (process / "comm").read_text(errors="replace").strip()
                return f"process {process.name}, {name}, listens there"
    return None


def _target(link: Path) -> str:
    try:
        return str(link.readlink())
    except OSError:
        return ""


def _listening_inodes(port: int) -> Iterator[str]:
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                if row[STATE] == LISTENING and row[LOCAL_ADDRESS].endswith(f":{port:04X}"):
                    yield row[INODE]


PORTS = "Ports"
MAX_ENDPOINTS = 64  # every node of a large job may run this at once
MAX_NAMED = 4


WORDS = {
    DialResult.FREE: "on this machine",
    DialResult.ANSWERS: "answering",
    DialResult.REFUSES: "not listening yet",
}

Attempts = Mapping[JobEndpoint, Attempt]


async def try_endpoints(environment: Mapping[str, str], timeout: float) -> Attempts:
    threads = ThreadRunner()

    async def one(endpoint: JobEndpoint) -> Attempt:
        try:
            return await threads.run(
                str(endpoint), functools.partial(_attempt, endpoint), timeout + DIAL_TIMEOUT
            )
        except TimeoutError:
            return Attempt(DialResult.UNKNOWN_NAME, "the name server did not answer")

    endpoints = [each for each in endpoints_of(environment) if each.port][:MAX_ENDPOINTS]
    return dict(zip(endpoints, await asyncio.gather(*map(one, endpoints)), strict=True))


def ports_check(environment: Mapping[str, str], attempts: Attempts) -> CheckResult:
    endpoints = endpoints_of(environment)
    if not endpoints:
        return not_checked(PORTS, "the environment has no MASTER_ADDR, PADDLE_MASTER or Paddle endpoints")
    if len(attempts) <= MAX_NAMED:
        seen = [f"{each} {_word(each, tried)}" for each, tried in attempts.items()]
    else:
        words = Counter(_word(each, tried) for each, tried in attempts.items())
        seen = [f"of {len(endpoints)} endpoints", *(f"{count} {word}" for word, count in words.items())]
    findings = [*_misnamed(environment, endpoints, attempts), *_failures(attempts)]
    return judged(PORTS, ", ".join(seen) or "none is valid", findings)


def _word(endpoint: JobEndpoint, tried: Attempt) -> str:
    return "free" if tried.result is DialResult.FREE and endpoint.ours else WORDS.get(tried.result, "failing")


def _misnamed(
    environment: Mapping[str, str], endpoints: list[JobEndpoint], attempts: Attempts
) -> Iterator[Finding]:
    for each in endpoints:
        if not each.port:
            yield BOOTSTRAP_REFUSED.found(f"{each.source}: {each} has no port from 1 to 65535")
    loopback = next((each for each in endpoints if each.is_loopback), None)
    if loopback and is_multi_node(environment):
        yield BOOTSTRAP_REFUSED.found(
            f"{loopback} ({loopback.source}) is loopback, so each of the job's nodes would dial itself",
            fix="Use an address that the other nodes can reach, and the same one on all of them.",
        )
    if not (current := environment.get(CURRENT)):
        return
    trainers = environment.get(TRAINERS)
    if trainers and split(current) not in map(split, trainers.split(",")):
        yield BOOTSTRAP_REFUSED.found(f"{CURRENT}={current} is not in {TRAINERS}, so no rank will dial it")
    for each, tried in attempts.items():
        if each.source == CURRENT and tried.source:
            evidence = f"{CURRENT}={current} is not an address of this machine"
            yield BOOTSTRAP_REFUSED.found(evidence, severity=Severity.WARNING)  # NAT may lead it here


def _failures(attempts: Attempts) -> Iterator[Finding]:
    def listed(*results: DialResult) -> str:
        found = [(each, tried) for each, tried in attempts.items() if tried.result in results]
        named = [
            f"{each} ({each.source}){': ' if tried.detail else ''}{tried.detail}" for each, tried in found
        ]
        return first_few(named, MAX_NAMED, sentences=True)

    if taken := listed(DialResult.TAKEN):
        yield PORT_IN_USE.found(f"the job cannot listen on {taken}")
    # The other nodes may be starting too, so none of these is sure to last.
    if unknown := listed(DialResult.UNKNOWN_NAME):
        yield HOST_NOT_RESOLVED.found(f"cannot resolve {unknown}", severity=Severity.WARNING)
    if silent := listed(DialResult.UNREACHABLE):
        yield PEER_UNREACHABLE.found(f"cannot reach {silent}", severity=Severity.WARNING)
    if refusing := listed(DialResult.REFUSES):
        yield BOOTSTRAP_REFUSED.found(
            f"nothing listens yet on {refusing}",
            severity=Severity.INFO,
            fix="Before the job starts, that is normal. If ranks retry `Connection refused`, read the "
            "log of the rank that should listen there.",
        )
