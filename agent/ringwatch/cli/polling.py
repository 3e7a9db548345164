"""Follows a run that takes longer than one request may: starts it, polls it, and shows its progress."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import click

from ringwatch.api.client import AgentClient, UnreachableError
from ringwatch.api.messages import AcceptReply, ProbeId, ProbeReply
from ringwatch.cli.agent import TIMEOUT, talk_to_agent
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.output import printable
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import Address
from ringwatch.model.protocol import PeerError, Progress
from ringwatch.model.rings import Member

Reply = TypeVar("Reply", ProbeReply, AcceptReply)

CANCEL_TIMEOUT = 2
ADDRESSES_TRIED = 4
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_on_agent(
    agent: AgentConnection,
    path: str,
    request: object,
    kind: type[Reply],
    verb: Callable[[Progress], str],
    *,
    probe_token: bool = True,
) -> Reply:
    """Start a run, show its progress with `verb`, and return its last reply. SIGINT and SIGTERM cancel it."""
    reply = talk_to_agent(
        agent,
        lambda client: _follow(client, agent.address, path, request, kind, _ProgressLine(verb)),
        probe_token=probe_token,
    )
    if reply.nodes is None:
        raise SettingsError(printable(reply.refusal))
    return reply


async def _follow(
    client: AgentClient, agent: Address, path: str, request: object, kind: type[Reply], line: "_ProgressLine"
) -> Reply:
    async def poll_until_done() -> Reply:
        chosen, reply = await _begin(client, agent, path, request, kind)
        run = ProbeId(reply.id)
        try:
            while reply.nodes is None and not reply.refusal:
                reply = await client.post(chosen, f"{path}/poll", run, kind, TIMEOUT)
                line.show(reply.progress)
        except asyncio.CancelledError:
            with contextlib.suppress(PeerError):  # if this fails, the run ends when its lease expires
                await client.post(chosen, f"{path}/cancel", run, type(None), CANCEL_TIMEOUT)
            raise
        return reply

    polling = asyncio.create_task(poll_until_done())
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, polling.cancel)
    await asyncio.wait([polling])
    line.erase()
    if polling.cancelled():
        raise PeerError(f"interrupted; the {'probe' if kind is ProbeReply else 'test'} is called off")
    return polling.result()


async def _begin(
    client: AgentClient, agent: Address, path: str, request: object, kind: type[Reply]
) -> tuple[Member, Reply]:
    """Start the run, and return the address that took it.

    The name may resolve to many agents, as a headless Service's does, and only this one can be polled.
    """
    try:
        found = await asyncio.get_running_loop().getaddrinfo(agent.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnreachableError(f"cannot look up the agent at {agent}: {error.args[-1]}") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))[:ADDRESSES_TRIED]
    *others, last = (Member(str(agent), address, agent.port) for address in addresses)
    for member in others:
        with contextlib.suppress(UnreachableError):
            return member, await client.post(member, path, request, kind, TIMEOUT)
    return last, await client.post(last, path, request, kind, TIMEOUT)


PLAIN_PAUSE = 2  # between lines that differ
PLAIN_REMINDER = 60
ERASE_LINE = "\r\x1b[K"


class _ProgressLine:
    """Shows progress on standard error: one line rewritten on a terminal, or a few plain ones in a log."""

    def __init__(self, verb: Callable[[Progress], str]) -> None:
        self._verb = verb
        self._on_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._shown, self._shown_at = Progress(), -math.inf

    def show(self, progress: Progress) -> None:
        if not progress.nodes:
            return
        elapsed = time.monotonic() - self._start
        text = f"{self._verb(progress)}: {progress.done} of {progress.nodes} done after {minutes(elapsed)}"
        pause = PLAIN_REMINDER if progress == self._shown else PLAIN_PAUSE
        if self._on_terminal:
            _write(ERASE_LINE + text)
        elif progress.stage != self._shown.stage or elapsed - self._shown_at >= pause:
            self._shown, self._shown_at = progress, elapsed
            _write(text + "\n")

    def erase(self) -> None:
        if self._on_terminal:
            _write(ERASE_LINE)


def minutes(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60):02}"


def _write(text: str) -> None:
    try:
        click.echo(text, err=True, nl=False)
    except OSError:  # a closed log must not end the run, or fail Python's last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
