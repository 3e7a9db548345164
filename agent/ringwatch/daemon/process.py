"""The agent's process: it binds the listener, loads the saved state and runs until a signal."""

import asyncio
import contextlib
import ctypes
import logging
import signal
import socket
from collections.abc import Coroutine, Iterable

from ringwatch import __version__
from ringwatch.api.client import AgentClient, Transport
from ringwatch.cluster.discovery import is_loopback
from ringwatch.config.secrets import Tls, Tokens
from ringwatch.config.settings import Settings, SettingsError
from ringwatch.daemon.agent import Agent
from ringwatch.server.app import listening, serve_routes
from ringwatch.server.auth import StatusAccess
from ringwatch.server.routes import agent_routes
from ringwatch.state import StateInUseError, StateKeeper

log = logging.getLogger(__name__)

MAX_SECRET_RELOAD_INTERVAL = 5
TRIM_INTERVAL = 30
CANCEL_INTERVAL = 8  # seconds; longer than the last saves and the workers' ends take


def run(settings: Settings, tokens: Tokens, tls: Tls | None) -> None:
    """Run the agent until SIGTERM or SIGINT. Raises SettingsError if it cannot start."""
    remote = [source.host for source in settings.peers if not is_loopback(source.host)]
    if remote and tokens.peer.value is None:
        raise SettingsError(
            f"the peer {remote[0]} is beyond loopback, so the agents need a shared token: "
            "set RINGWATCH_TOKEN or --token-file"
        )
    access = StatusAccess(settings.status_access, tokens)
    with listening(settings.listen, on_loopback=settings.listen_on_loopback) as listeners:
        # Check the bound address, not the name: Debian resolves a machine's own name to loopback.
        if remote and is_loopback(bound := listeners[0].getsockname()[0]):
            raise SettingsError(
                f"the peer {remote[0]} cannot reach an agent that listens on {bound}: "
                "set --listen to this node's management address"
            )
        asyncio.run(_serve(settings, tokens, tls, access, listeners))


async def _serve(
    settings: Settings, tokens: Tokens, tls: Tls | None, access: StatusAccess, listeners: list[socket.socket]
) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with contextlib.aclosing(Transport(tls.trust if tls else None)) as transport:
        client = AgentClient(transport, lambda: tokens.peer.current)
        state = StateKeeper(settings.state_dir, settings.node, settings.sysfs)
        try:
            saved = await state.load()
        except StateInUseError as error:
            raise SettingsError(f"{error}: give each agent its own") from None
        agent = Agent(settings, client, state, saved, bound=listeners[0].getsockname()[0])
        secrets = (*tokens, tls.identity, tls.trust.authorities) if tls else tokens
        reload_interval = min(settings.collect_interval, MAX_SECRET_RELOAD_INTERVAL)
        jobs = (
            serve_routes(listeners, tls, agent_routes(agent.handlers, tokens, access)),
            agent.run(),
            keep_trimming(),
            *(each.follow(reload_interval) for each in secrets),
        )
        url = f"{'https' if tls else 'http'}://{settings.listen}"
        log.info("ringwatch %s on %s listens at %s", __version__, settings.node, url)
        await run_until(stop, jobs)


async def run_until(stop: asyncio.Event, jobs: Iterable[Coroutine[object, object, None]]) -> None:
    """Run the jobs until `stop` is set. Then cancel them repeatedly, as a library may swallow a cancel."""
    async with asyncio.TaskGroup() as tasks:
        running = {tasks.create_task(job) for job in jobs}
        await stop.wait()
        log.info("stopping")
        while running:
            for task in running:
                task.cancel()
            _, running = await asyncio.wait(running, timeout=CANCEL_INTERVAL)
            if running:
                log.warning("still stopping after %g s", CANCEL_INTERVAL)


async def keep_trimming() -> None:
    """Return free heap memory to the system.

    asyncio allocates 256 KiB for each read and keeps a few bytes of it, which leaves holes in the heap.
    By itself, glibc releases only what is free at the heap's end.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none
    while trim:
        await asyncio.sleep(TRIM_INTERVAL)
        trim(ctypes.c_size_t(0))
