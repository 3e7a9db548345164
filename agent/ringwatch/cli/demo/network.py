"""The demo's network: a namespace for each node, and one for the switches and the demo itself.

    node1 eth0  10.76.0.1 - node1-eth0  - management (bridge), where the demo is 10.76.0.254
          rail0 10.80.0.1 - node1-rail0 - switch (bridge)

Python 3.11 lacks `unshare`, `setns` and `prctl`, so they are called through ctypes.
"""

import contextlib
import ctypes
import errno
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from ringwatch.config.values import DEFAULT_PORT, Address

NAMES = ("node1", "node2", "node3", "node4")


class DemoNode(NamedTuple):
    name: str
    listen: Address
    rail: str  # the interface that its rings use
    namespace: int | None = None


def on_loopback() -> list[DemoNode]:
    """Make nodes that share this machine's own network, each on a free port."""
    with contextlib.ExitStack() as stack:  # all are held at once, so that the ports differ
        listeners = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in NAMES}
        return [DemoNode(name, Address(*each.getsockname()), "lo") for name, each in listeners.items()]


CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _leave_host_network() -> None:
    """Move this process, for good, into an empty network namespace. It must have no other thread yet."""
    try:
        _call("unshare", CLONE_NEWNET)
    except PermissionError:
        _become_root_of_user_namespace()
        _call("unshare", CLONE_NEWNET)


def _new_network_namespace() -> int:
    """Make a namespace and return its descriptor. It has no name, so it ends with its last process."""
    with _restoring_namespace():
        _call("unshare", CLONE_NEWNET)
        return _open_current_namespace()


@contextlib.contextmanager
def _inside(namespace: int) -> Iterator[None]:
    with _restoring_namespace():
        join(namespace)
        yield


def join(namespace: int) -> None:
    _call("setns", namespace, CLONE_NEWNET)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies."""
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
def _restoring_namespace() -> Iterator[None]:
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


MANAGEMENT, SWITCH = "management", "switch"
RAIL = "rail0"
NO_BRIDGE = 0


class DemoNetwork:
    """The virtual switches and the nodes on them. The demo builds it, and cuts and repairs one rail."""

    def __init__(self) -> None:
        _leave_host_network()  # first, so that nothing below can reach the host's interfaces
        with IPRoute() as netlink:
            for bridge in (MANAGEMENT, SWITCH):
                netlink.link("add", ifname=bridge, kind="bridge", state="up")
        _bring_up(MANAGEMENT, "10.76.0.254")
        self.nodes = [_add_node(name, number) for number, name in enumerate(NAMES, start=1)]

    def cut(self, node: DemoNode) -> None:
        """Make the switch stop forwarding for the node's port. The link stays up."""
        _attach(_port(node, node.rail), None)

    def repair(self, node: DemoNode) -> None:
        _attach(_port(node, node.rail), SWITCH)


def why_unavailable() -> str:
    """Return why the network cannot be built here, or "" if it can.

    A child process builds a whole network as a trial. There is no way back out of a user namespace, and
    Ubuntu's AppArmor grants that namespace but then refuses every later step.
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
    namespace = _new_network_namespace()
    node = DemoNode(name, Address(f"10.76.0.{number}", DEFAULT_PORT), RAIL, namespace)
    _add_cable(node, "eth0", MANAGEMENT)
    _add_cable(node, RAIL, SWITCH)
    with _inside(namespace):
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
