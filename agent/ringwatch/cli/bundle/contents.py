"""What goes into a bundle."""

import contextlib
import io
import json
import os
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from ringwatch import __version__
from ringwatch.cli.agent_calls import TIMEOUT
from ringwatch.cli.report import printable
from ringwatch.cli.status.node import node_lines
from ringwatch.config import tokens
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address
from ringwatch.model.snapshot import Probe, Snapshot
from ringwatch.web.status_client import StatusClient
from ringwatch.web.status_messages import STATUS_PATH

REMOVED = "[token removed]"
SHORTEST_SECRET = 8  # a shorter token is found in innocent words, and the gaps would give it away


class Evidence(NamedTuple):
    snapshot: Snapshot
    status: bytes  # as the agent sent it, with whatever a newer release has added
    metrics: bytes


async def gather(client: StatusClient, agent: Address) -> Evidence:
    status = await client.get(agent, STATUS_PATH, TIMEOUT)
    snapshot = status.decoded(Snapshot)
    return Evidence(snapshot, status.body(), (await client.get(agent, "/metrics", TIMEOUT)).body())


def known_tokens(status_token_file: Path | None) -> set[str]:
    """The agent serves no token. But it quotes logs, where anybody may have written one."""
    found: set[bytes] = set()
    for variable in (tokens.PEER, tokens.PROBE, tokens.STATUS):
        named = os.environ.get(f"{variable}_FILE")
        for file in (None, Path(named) if named else None, status_token_file):
            with contextlib.suppress(SettingsError):
                found.update(tokens.read_token(variable, file))
    return {token.decode(errors="replace") for token in found if len(token) >= SHORTEST_SECRET}


def archive(folder: str, evidence: Evidence, secrets: Collection[str]) -> bytes:
    # The snapshot is cleaned before it is laid out, which could break a token across lines.
    status = _without(secrets, evidence.status.decode())
    try:
        snapshot = msgspec.json.decode(status, type=Snapshot)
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
        "metrics.txt": _without(secrets, evidence.metrics.decode(errors="replace")),
        **dict(_logs(snapshot)),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            entry, content = tarfile.TarInfo(f"{folder}/{name}"), text.encode()
            entry.size, entry.mtime = len(content), int(snapshot.time)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _without(secrets: Collection[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(json.dumps(secret, ensure_ascii=False)[1:-1], REMOVED)
    return text


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _versions(snapshot: Snapshot) -> Iterator[str]:
    gpus, rdma = snapshot.known_gpus, snapshot.readings.rdma
    versions = {
        "node": snapshot.node,
        "time": _time(snapshot.time),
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
    for port in rdma.ports if rdma else ():
        facts = {"model": port.model, "PCI": port.pci_address, "serial": port.serial, "driver": port.driver}
        yield f"{port.device} port {port.port}: {_listed({**facts, 'firmware': port.firmware})}"


def _probes(snapshot: Snapshot) -> Iterator[str]:
    for lane in snapshot.lanes:
        yield f"{lane.backend} on rail {lane.rail} ({lane.device}): {lane.state}"
        for probe in lane.history:
            ring = probe.ring
            yield f"  {_time(probe.time)} {probe.result}"
            yield from (f"    {ring.describe(hop)}" for hop in ring.hops)
            for name, why in ring.left_out.items():
                yield f"    {ring.node(name)} was left out: {why.detail or why.reason}"


def _logs(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    def stamp(probe: Probe) -> str:
        return f"{datetime.fromtimestamp(probe.time, UTC):%Y%m%dT%H%M%S.%fZ}"

    for lane in snapshot.lanes:
        for probe in (*lane.history, lane.last_logged_failure):
            if probe and probe.report and probe.report.log_tail:
                name = f"{lane.backend}-{lane.device}-{stamp(probe)}-{probe.result}"
                yield f"logs/{file_name(name)}.log", _text(probe.report.log_tail.splitlines())


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)[:128]


def _listed(facts: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
