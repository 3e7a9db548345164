"""Lets the user's browser reach the agents, which are in namespaces that the host has no route to.

A socket stays in the namespace that it was made in. So a relay listens on the host's loopback, which
the demo then leaves, and calls its agent from the switches' namespace.
"""

import contextlib
import ctypes
import errno
import http.client
import os
import signal
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from ringwatch.config.values import DEFAULT_PORT, Address

NAMES = ("node1", "node2", "node3", "node4")

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)

MANAGEMENT, SWITCH = "management", "switch"
RAIL = "rail0"
NO_BRIDGE = 0

TIMEOUT = 5
STOP_POLL = 0.1
OWN_HEADERS = {"connection", "content-length", "date", "server"}


# MERGED: Where the demo's agents run.


class DemoNode(NamedTuple):
    name: str
    listen: Address
    rail: str  # the interface that its rings use
    namespace: int | None = None


def on_loopback() -> list[DemoNode]:
    """Nodes that share this machine's own network, each on a free port."""
    with contextlib.ExitStack() as stack:  # all are held at once, so that the ports differ
        listeners = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in NAMES}
        return [DemoNode(name, Address(*each.getsockname()), "lo") for name, each in listeners.items()]


# MERGED: The system calls for namespaces and orphans, which Python 3.11 lacks.


def leave_host_network() -> None:
    """Move this process, for good, into an empty network namespace. It must have no other thread yet."""
    try:
        _call("unshare", CLONE_NEWNET)
    except PermissionError:
        _become_root_of_user_namespace()
        _call("unshare", CLONE_NEWNET)


def new_network_namespace() -> int:
    """Return a descriptor. The namespace has no name on disk, so it ends with its last process."""
    with _coming_back():
        _call("unshare", CLONE_NEWNET)
        return _open_current_namespace()


@contextlib.contextmanager
def inside(namespace: int) -> Iterator[None]:
    with _coming_back():
        join(namespace)
        yield


def join(namespace: int) -> None:
    _call("setns", namespace, CLONE_NEWNET)


def die_with(parent: int) -> None:
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the call
        os._exit(1)


def _become_root_of_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _call("unshare", CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    home = _open_current_namespace()
    try:
        yield
    finally:
        join(home)
        os.close(home)


def _open_current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _call(function: str, *arguments: int) -> None:
    if getattr(_libc, function)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


# MERGED: A network namespace for each node, and one for the switches and the demo itself.
# MERGED:
# MERGED: node1 eth0  10.76.0.1 - node1-eth0  - management (bridge), where the demo is 10.76.0.254
# MERGED:       rail0 10.80.0.1 - node1-rail0 - switch (bridge)


class DemoNetwork:
    def __init__(self) -> None:
        leave_host_network()  # first, so that nothing below can reach the host's interfaces
        with IPRoute() as netlink:
            for bridge in (MANAGEMENT, SWITCH):
                netlink.link("add", ifname=bridge, kind="bridge", state="up")
        _bring_up(MANAGEMENT, "10.76.0.254")
        self.nodes = [_add_node(name, number) for number, name in enumerate(NAMES, start=1)]

    def cut(self, node: DemoNode) -> None:
        """The switch stops forwarding for the node's port, whose link stays up."""
        _attach(_port(node, node.rail), None)

    def repair(self, node: DemoNode) -> None:
        _attach(_port(node, node.rail), SWITCH)


def refusal() -> str:
    """Why a fabric cannot be built here, or nothing if it can.

    A child builds a whole one, since there is no way back out of a user namespace, and Ubuntu's
    AppArmor grants that namespace only to refuse all that follows.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.write(writer, _try_to_build().encode())
            status = 0
        finally:
            os._exit(status)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        reason = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"a trial ended with status {exit_code}" if exit_code else reason  # as when seccomp kills it


def _try_to_build() -> str:
    try:
        DemoNetwork()
    except NetlinkError as error:
        return f"netlink: {os.strerror(error.code)}"
    except OSError as error:
        # The kernel's words for it, "No space left on device", would send people to their disks.
        return "a limit under /proc/sys/user is reached" if error.errno == errno.ENOSPC else str(error)
    return ""


def _add_node(name: str, number: int) -> DemoNode:
    namespace = new_network_namespace()
    node = DemoNode(name, Address(f"10.76.0.{number}", DEFAULT_PORT), RAIL, namespace)
    _add_cable(node, "eth0", MANAGEMENT)
    _add_cable(node, RAIL, SWITCH)
    with inside(namespace):
        _bring_up("lo", "127.0.0.1")
        _bring_up("eth0", node.listen.host)
        _bring_up(RAIL, f"10.80.0.{number}")
    return node


def _add_cable(node: DemoNode, interface: str, bridge: str) -> None:
    far_end = {"ifname": interface, "net_ns_fd": node.namespace}
    with IPRoute() as netlink:
        netlink.link("add", ifname=_port(node, interface), kind="veth", peer=far_end)
    _attach(_port(node, interface), bridge)


def _port(node: DemoNode, interface: str) -> str:
    return f"{node.name}-{interface}"


def _attach(port: str, bridge: str | None) -> None:
    with IPRoute() as netlink:
        master = socket.if_nametoindex(bridge) if bridge else NO_BRIDGE
        netlink.link("set", index=socket.if_nametoindex(port), master=master, state="up")


def _bring_up(interface: str, address: str) -> None:
    index = socket.if_nametoindex(interface)
    with IPRoute() as netlink:
        netlink.addr("add", index=index, address=address, prefixlen=24)
        netlink.link("set", index=index, state="up")


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    agent: Address
    links: Mapping[str, str]  # where each agent's page is inside, and where the browser finds it

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.page = page_at(Address(*self.socket.getsockname()))


class _Handler(BaseHTTPRequestHandler):
    """Only GET, so that nothing on the host can make an agent act."""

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
        """The terminal belongs to the story."""

    def _ask_agent(self) -> tuple[http.client.HTTPResponse, bytes]:
        with contextlib.closing(http.client.HTTPConnection(*self.server.agent, timeout=TIMEOUT)) as agent:
            agent.request("GET", self.path)
            with agent.getresponse() as response:
                return response, response.read()


def page_at(address: Address) -> str:
    return f"http://{address}/"


@contextlib.contextmanager
def listening() -> Iterator[list[Relay]]:
    """One for each node, or none on a machine without loopback. They start no thread yet."""
    with contextlib.ExitStack() as stack:
        try:
            relays = [stack.enter_context(Relay()) for _ in NAMES]
        except OSError:
            relays = []
        yield relays


@contextlib.contextmanager
def serving(relays: Sequence[Relay], nodes: Sequence[DemoNode]) -> Iterator[dict[str, str]]:
    """Yields the address of each node's page."""
    pairs = list(zip(relays, nodes, strict=False))
    links = {page_at(node.listen): relay.page for relay, node in pairs}
    with contextlib.ExitStack() as stack:
        for relay, node in pairs:
            relay.agent, relay.links = node.listen, links
            threading.Thread(target=relay.serve_forever, args=(STOP_POLL,)).start()
            stack.callback(relay.shutdown)
        yield {node.name: relay.page for relay, node in pairs}
