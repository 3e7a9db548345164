"""The agent's process: its listener, its tokens and its signals."""

import asyncio
import contextlib
import logging
import signal
import socket

from ringwatch import __version__
from ringwatch.cluster.discovery import is_loopback
from ringwatch.config.settings import Settings, SettingsError
from ringwatch.config.tokens import Tokens
from ringwatch.daemon.agent import Agent
from ringwatch.state import StateKeeper
from ringwatch.web import server
from ringwatch.web.client import AgentClient
from ringwatch.web.status_access import StatusAccess
from ringwatch.web.status_routes import StatusRoutes

log = logging.getLogger(__name__)

MOST_TOKEN_INTERVAL = 5


def run(settings: Settings, tokens: Tokens) -> None:
    """Run until SIGTERM or SIGINT. Raises SettingsError if the agent cannot start with these settings."""
    remote = [source.host for source in settings.peers if not is_loopback(source.host)]
    if remote and tokens.peer.value is None:
        raise SettingsError(
            f"the peer {remote[0]} is beyond loopback, so the agents need a shared token: "
            "set RINGWATCH_TOKEN or --token-file"
        )
    access = StatusAccess(settings.status_access, tokens)
    with server.bind(settings.listen) as listener:
        # By address, since Debian gives a machine's own name a loopback one.
        if remote and is_loopback(bound := listener.getsockname()[0]):
            raise SettingsError(
                f"the peer {remote[0]} cannot reach an agent that listens on {bound}: "
                "set --listen to this node's management address"
            )
        asyncio.run(_serve(settings, tokens, access, listener))


async def _serve(settings: Settings, tokens: Tokens, access: StatusAccess, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with contextlib.aclosing(AgentClient(lambda: tokens.peer.value)) as client:
        state = StateKeeper(settings.state_dir)
        agent = Agent(settings, client, state, await state.load(), bound=listener.getsockname()[0])
        status = StatusRoutes(access, agent.pages.snapshot, agent.members)
        app = server.application(agent.pages, status, agent.desks, tokens)
        async with server.serving(app, listener), asyncio.TaskGroup() as tasks:
            log.info("ringwatch %s on %s listens at http://%s", __version__, settings.node, settings.listen)
            reread = min(settings.collect_interval, MOST_TOKEN_INTERVAL)
            jobs = agent.run(), *(token.follow(reread) for token in tokens)
            running = [tasks.create_task(job) for job in jobs]
            await stop.wait()
            log.info("stopping")
            for task in running:
                task.cancel()
