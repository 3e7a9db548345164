"""Serves the cluster's page for the demo, whose agents are in namespaces that the host has no route to.

A socket stays in the namespace that it was made in. So the demo listens on the host's loopback before it
leaves the host's network, and then calls the agents from the switches' namespace.
"""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator

from ringwatch.api.client import AgentClient, StatusClient, Transport
from ringwatch.config.values import Address
from ringwatch.fleet import poll
from ringwatch.server.cluster_page import ClusterPage

PAUSE = 0.5  # seconds between polls; the whole demo takes only a few


@contextlib.contextmanager
def listening() -> Iterator[socket.socket | None]:
    """Bind the page's port, or yield None on a machine without loopback. No thread starts yet."""
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        except OSError:
            listener = None
        yield listener


@contextlib.contextmanager
def serving(listener: socket.socket, agent: Address, token: str) -> Iterator[str]:
    """Run what `ringwatch ui` runs, on a thread, and yield the page's URL."""
    poll.log.setLevel(logging.ERROR)  # the agents are still starting, and the screen has the terminal
    stop = threading.Event()

    async def serve() -> None:
        async with contextlib.aclosing(Transport(None, poll.MAX_REPLY_BYTES)) as transport:
            signer = AgentClient(transport, lambda: [token.encode()])
            poller = poll.Poller(agent, StatusClient(transport, lambda: ()), signer, pause=PAUSE)
            async with asyncio.TaskGroup() as tasks:
                server = tasks.create_task(ClusterPage(poller).serve([listener]))
                await asyncio.to_thread(stop.wait)
                server.cancel()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield f"http://{Address(*listener.getsockname())}/"
    finally:
        stop.set()
        thread.join()
