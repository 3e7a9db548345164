"""Lets the user's browser reach the agents, which are in namespaces that the host has no route to.

A socket stays in the namespace that it was made in. So each relay listens on the host's loopback before the
demo leaves the host's network, and then calls its agent from the switches' namespace.
"""

import contextlib
import http.client
import socketserver
import threading
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from ringwatch.cli.demo.network import NAMES, DemoNode
from ringwatch.config.values import Address

TIMEOUT = 5
STOP_POLL = 0.1
OWN_HEADERS = {"connection", "content-length", "date", "server"}


class Relay(socketserver.ThreadingTCPServer):
    """An HTTP server on the host's loopback that forwards to one agent. `serving` starts its thread."""

    daemon_threads = True
    agent: Address
    links: Mapping[str, str]  # where each agent's page is inside, and where the browser finds it

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.page = page_at(Address(*self.socket.getsockname()))


class _Handler(BaseHTTPRequestHandler):
    """Forwards only GET, so that nothing on the host can make an agent act."""

    server: Relay
    timeout = TIMEOUT

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the browser has moved on
            super().handle()

    def do_GET(self) -> None:
        try:
            response, body = self._ask_agent()
        except (OSError, ValueError, http.client.HTTPException):
            self.send_error(HTTPStatus.BAD_GATEWAY)
            return
        for inside, outside in self.server.links.items():
            body = body.replace(inside.encode(), outside.encode())
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() not in OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log nothing, since the demo's screen has the terminal."""

    def _ask_agent(self) -> tuple[http.client.HTTPResponse, bytes]:
        with contextlib.closing(http.client.HTTPConnection(*self.server.agent, timeout=TIMEOUT)) as agent:
            agent.request("GET", self.path)
            with agent.getresponse() as response:
                return response, response.read()


def page_at(address: Address) -> str:
    return f"http://{address}/"


@contextlib.contextmanager
def listening() -> Iterator[list[Relay]]:
    """Bind a relay for each node, or none on a machine without loopback. No thread starts yet."""
    with contextlib.ExitStack() as stack:
        try:
            relays = [stack.enter_context(Relay()) for _ in NAMES]
        except OSError:
            relays = []
        yield relays


@contextlib.contextmanager
def serving(relays: Sequence[Relay], nodes: Sequence[DemoNode]) -> Iterator[dict[str, str]]:
    """Run the relays, and yield the URL of each node's page."""
    pairs = list(zip(relays, nodes, strict=False))
    links = {page_at(node.listen): relay.page for relay, node in pairs}
    with contextlib.ExitStack() as stack:
        for relay, node in pairs:
            relay.agent, relay.links = node.listen, links
            threading.Thread(target=relay.serve_forever, args=(STOP_POLL,)).start()
            stack.callback(relay.shutdown)
        yield {node.name: relay.page for relay, node in pairs}
