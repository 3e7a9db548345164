"""`ringwatch ui`: serves the cluster's page."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Sequence

import click

from ringwatch.api.client import AgentClient, StatusClient, Transport
from ringwatch.cli.agent import signing_tokens, status_tokens, tls_trust
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.members import GC_THRESHOLD
from ringwatch.cli.options import parsed, private_options
from ringwatch.cli.output import echo
from ringwatch.cluster.discovery import is_loopback
from ringwatch.config import values
from ringwatch.config.secrets import STATUS, Token, Trust
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import WILDCARDS, Address
from ringwatch.fleet.poll import MAX_REPLY_BYTES, Poller
from ringwatch.server.app import LOOPBACK, listening
from ringwatch.server.auth import MUST_DIFFER
from ringwatch.server.cluster_page import ClusterPage

EXAMPLES = """\b
Examples:
  ringwatch ui                 # on a node; then open http://127.0.0.1:19477/
  ringwatch ui --agent gpu01   # anywhere that can reach the agents
  ringwatch ui --listen 0.0.0.0 --status-token-file token --allow-host ringwatch.example.com
"""

PORT = 19477
RELOAD_INTERVAL = 5


def _listen_address(raw: str) -> Address:
    address = values.address(raw)
    return address if raw.endswith(f":{address.port}") else Address(address.host, PORT)


def _host_names(context: click.Context, parameter: click.Parameter, names: Sequence[str]) -> list[object]:
    return [parsed(values.server_name)(context, parameter, name) for name in names]


@click.command(epilog=EXAMPLES)
@click.option(
    "--listen", metavar="HOST:PORT", default=f"{LOOPBACK}:{PORT}", show_default=True,
    callback=parsed(_listen_address),
    help="Where to serve the page. Beyond loopback it asks for the status token.",
)  # fmt: skip
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, callback=_host_names,
    help="Another DNS name by which browsers reach the page. May be repeated.",
)  # fmt: skip
@private_options
def ui(listen: Address, hosts: list[str], agent: AgentConnection) -> None:
    """Serve one page about the whole cluster: what is wrong, where, and what to do.

    It learns the members from one agent, and then asks each of them. It only reads, and no agent needs it.
    """
    token, signing, trust = _status_token(agent), signing_tokens(agent), tls_trust(agent)
    is_public = not is_loopback(listen.host)
    if is_public and not token.current:
        raise SettingsError(
            f"beyond loopback the page asks for the status token, and there is none: set {STATUS} or "
            "--status-token-file, or leave --listen out and forward the port"
        )
    if is_public and not set(signing).isdisjoint(token.current):
        raise SettingsError(MUST_DIFFER)
    hosts += [listen.host, socket.gethostname(), socket.getfqdn()] if is_public else []
    logging.basicConfig(format="ringwatch: %(message)s")
    gc.set_threshold(GC_THRESHOLD)

    async def serve(listeners: Sequence[socket.socket]) -> None:
        async with contextlib.aclosing(Transport(trust, MAX_REPLY_BYTES)) as transport:
            signer = AgentClient(transport, lambda: signing) if signing else None
            poller = Poller(agent.address, StatusClient(transport, lambda: token.current), signer)
            page = ClusterPage(poller, hosts, (lambda: token.current) if is_public else None)
            await _until_stopped(page, listeners, token, trust)

    with listening(listen, on_loopback=is_public) as listeners:
        shown = Address(socket.gethostname(), listen.port) if listen.host in WILDCARDS else listen
        echo(f"The cluster's page is at http://{shown}/" + ". Its password is the status token." * is_public)
        asyncio.run(serve(listeners))


def _status_token(agent: AgentConnection) -> Token:
    """Return the status token that other commands would use, set up to reload its file after a rotation."""
    found, file = status_tokens(agent), agent.status_token_file
    if found and not file and not os.environ.get(STATUS):
        file = agent.settings.get("status_token_file")
    token = Token(STATUS, file)
    token.current = found
    return token


async def _until_stopped(
    page: ClusterPage, listeners: Sequence[socket.socket], token: Token, trust: Trust | None
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(page.serve(listeners)), group.create_task(token.follow(RELOAD_INTERVAL))]
        if trust:
            tasks.append(group.create_task(trust.authorities.follow(RELOAD_INTERVAL)))
        await stop.wait()
        for task in tasks:
            task.cancel()
