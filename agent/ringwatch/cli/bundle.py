"""`ringwatch bundle`: packs an agent's status, metrics and history, with summaries, into an archive."""

import contextlib
import io
import json
import os
import re
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from ringwatch import __version__
from ringwatch.api.client import AgentClient, RefusedError, StatusClient
from ringwatch.api.messages import (
    HISTORY_PATH,
    MAX_EVENTS,
    NVIDIA_SMI_PATH,
    STATUS_PATH,
    EmptyRequest,
    HistoryReply,
    HistoryRequest,
    NvidiaSmiReply,
)
from ringwatch.cli.agent import TIMEOUT, PrivateReader, read_agent, signing_tokens
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.history import node_history_lines
from ringwatch.cli.options import private_options
from ringwatch.cli.output import echo, print_error, printable
from ringwatch.cli.status import node_lines
from ringwatch.config.secrets import PEER, PROBE, STATUS, read_token
from ringwatch.config.settings import SettingsError
from ringwatch.model.protocol import PeerError, Reply
from ringwatch.model.snapshot import ProbeRecord, Snapshot
from ringwatch.model.text import rail_and_device
from ringwatch.views.units import utc

EXAMPLES = """\b
Examples:
  ringwatch bundle
  ringwatch bundle --agent gpu07 --output ticket-4711.tar.gz
  kubectl exec POD -- ringwatch bundle --output - > gpu07.tar.gz
"""


@click.command(epilog=EXAMPLES)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, allow_dash=True, readable=False),
    help="A new file, a folder, or - for standard output.  [default: ringwatch-NODE-TIME.tar.gz]",
)
@private_options
def bundle(agent: AgentConnection, output: Path | None) -> None:
    """Save a node's findings, readings, versions, recent probes and history as one archive, for a vendor.

    It has no token, but it does have the names of nodes, pods and jobs, addresses and serial numbers.
    The history and `nvidia-smi -q` need any one of the tokens, and are left out without.
    """
    if output == Path("-") and sys.stdout.isatty():
        raise SettingsError("an archive is not for a terminal: send it to a file or a pipe")
    found = read_agent(agent, lambda client: _fetch(client, agent))
    node = _file_name(found.snapshot.node)
    name = f"ringwatch-{node}-{datetime.fromtimestamp(found.snapshot.time, UTC):%Y%m%dT%H%M%SZ}"
    archive = _build_archive(name, found, _known_tokens(agent))
    if output == Path("-"):
        click.echo(archive, nl=False)
    else:
        file = output or Path()
        if os.path.isdir(file):  # noqa: PTH112 - Path.is_dir raises PermissionError
            file /= f"{name}.tar.gz"
        _write_new(file, archive)
        echo(str(file))
    if isinstance(found.history, str):
        print_error(f"the history is left out: {found.history}")


def _write_new(file: Path, content: bytes) -> None:
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(content)
        except OSError:
            file.unlink()
            raise
    except OSError as error:
        raise SettingsError(f"cannot write {file}: {error.strerror}; name another with --output") from None


class Evidence(NamedTuple):
    snapshot: Snapshot
    status: bytes  # as the agent sent it, with whatever a newer release has added
    metrics: bytes
    history: HistoryReply | str  # or why it is missing
    nvidia_smi: NvidiaSmiReply


async def _fetch(client: StatusClient, agent: AgentConnection) -> Evidence:
    status = await client.get(agent.address, STATUS_PATH, TIMEOUT)
    snapshot = status.decoded(Snapshot)
    metrics = await client.get(agent.address, "/metrics", TIMEOUT)
    token = signing_tokens(agent)
    readers: list[PrivateReader] = [AgentClient(client.transport, lambda: token).post] if token else []

    async def read_if_allowed(path: str, request: object, reply: type[Reply]) -> Reply | str:
        """Return the reply to the first token that the agent accepts, or else why there is none."""
        for read in (*readers, client.query):
            try:
                return await read(agent.address, path, request, reply, TIMEOUT)
            except RefusedError:
                continue
            except PeerError as error:
                return str(error)
        return f"it needs a token that the agent accepts; set {PEER}, {PROBE} or {STATUS}"

    history = await read_if_allowed(HISTORY_PATH, HistoryRequest(limit=MAX_EVENTS), HistoryReply)
    smi = await read_if_allowed(NVIDIA_SMI_PATH, EmptyRequest(), NvidiaSmiReply)
    smi = NvidiaSmiReply(error=smi) if isinstance(smi, str) else smi
    return Evidence(snapshot, status.body(), metrics.body(), history, smi)


REMOVED = "[token removed]"
MIN_SECRET_LENGTH = 8  # a shorter token occurs in ordinary words, and the gaps would reveal it


def _known_tokens(agent: AgentConnection) -> set[str]:
    """Collect the tokens to redact. The agent serves none, but it quotes logs, which may hold one."""
    found: set[bytes] = set()
    for variable in (PEER, PROBE, STATUS):
        found.update(agent.token(variable))
        named = os.environ.get(f"{variable}_FILE")
        for file in (None, Path(named) if named else None, agent.token_file, agent.status_token_file):
            with contextlib.suppress(SettingsError):
                found.update(read_token(variable, file))
    return {token.decode(errors="replace") for token in found if len(token) >= MIN_SECRET_LENGTH}


def _build_archive(folder: str, evidence: Evidence, secrets: Collection[str]) -> bytes:
    # The snapshot is redacted before it is laid out, since wrapping could split a token across lines.
    status = _redacted(secrets, evidence.status.decode(errors="replace"))
    try:
        snapshot = msgspec.json.decode(status, type=Snapshot)
        private = dict(_private_files(evidence, secrets))
    except msgspec.DecodeError:
        raise SettingsError(
            "a token is also a word or a number in the readings, so removing it would give it away; "
            "`openssl rand -hex 32` makes a better one"
        ) from None
    files = {
        "summary.txt": _text(line.text for line in node_lines(snapshot)),
        "versions.txt": _text(_versions(snapshot)),
        "probes.txt": _text(_probes(snapshot)),
        "status.json": msgspec.json.format(status) + "\n",
        "metrics.txt": _redacted(secrets, evidence.metrics.decode(errors="replace")),
        **private,
        **dict(_logs(snapshot)),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            entry, content = tarfile.TarInfo(f"{folder}/{name}"), text.encode()
            entry.size, entry.mtime = len(content), int(snapshot.time)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _private_files(evidence: Evidence, secrets: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the files that need a token, and a list of those that are missing."""

    def redacted(reply: Reply) -> Reply:
        return msgspec.json.decode(_redacted(secrets, msgspec.json.encode(reply).decode()), type=type(reply))

    missing = []
    if isinstance(evidence.history, str):
        missing.append(f"the history: {evidence.history}")
    else:
        history = redacted(evidence.history)
        yield "history.txt", _text(line.text for line in node_history_lines(history, kernel_lines=True))
        yield "history.json", msgspec.json.format(msgspec.json.encode(history).decode()) + "\n"
    if (smi := redacted(evidence.nvidia_smi)).error:
        missing.append(f"nvidia-smi -q: {smi.error}")
    else:
        yield "nvidia-smi.txt", _text(smi.output.splitlines())
    if missing:
        yield "left-out.txt", _text(missing)


def _redacted(secrets: Collection[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(json.dumps(secret, ensure_ascii=False)[1:-1], REMOVED)
    return text


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _versions(snapshot: Snapshot) -> Iterator[str]:
    gpus = snapshot.known_gpus
    versions = {
        "node": snapshot.node,
        "time": utc(snapshot.time),
        "ringwatch agent": snapshot.version,
        "ringwatch command": __version__,
        "server": snapshot.platform.product,
        "kernel": snapshot.platform.kernel,
        "NCCL": snapshot.platform.nccl,
        "NVIDIA driver": gpus.driver_version,
        "CUDA, at most": gpus.cuda_version,
    }
    yield from (f"{name}: {value or 'unknown'}" for name, value in versions.items())
    for gpu in gpus.gpus:
        facts = {"UUID": gpu.uuid, "PCI": gpu.pci_address, "serial": gpu.serial, "VBIOS": gpu.vbios_version}
        yield f"GPU {gpu.index}: {_listed({'model': gpu.model, **facts})}"
    for port in snapshot.readings.ports:
        facts = {"model": port.model, "PCI": port.pci_address, "serial": port.serial, "driver": port.driver}
        yield f"{port.device} port {port.port}: {_listed({**facts, 'firmware': port.firmware})}"


def _probes(snapshot: Snapshot) -> Iterator[str]:
    for lane in snapshot.lanes:
        yield f"{lane.backend} on {rail_and_device(lane.rail, lane.device)}: {lane.state}"
        for probe in lane.history:
            ring = probe.ring
            yield f"  {utc(probe.time)} {probe.result}"
            yield from (f"    {ring.describe(hop)}" for hop in ring.hops)
            for name, why in ring.left_out.items():
                yield f"    {ring.node(name)} was left out: {why.detail or why.reason}"


def _logs(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    def stamp(probe: ProbeRecord) -> str:
        return f"{datetime.fromtimestamp(probe.time, UTC):%Y%m%dT%H%M%S.%fZ}"

    for lane in snapshot.lanes:
        for probe in (*lane.history, lane.last_logged_failure):
            if probe and probe.report and probe.report.log_tail:
                name = f"{lane.backend}-{lane.device}-{stamp(probe)}-{probe.result}"
                yield f"logs/{_file_name(name)}.log", _text(probe.report.log_tail.splitlines())


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)[:128]


def _listed(facts: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)
