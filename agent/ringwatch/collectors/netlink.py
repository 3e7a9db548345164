"""Sends pyroute2's netlink messages to the kernel, and receives its replies and events.

pyroute2 encodes and decodes. Its own sockets are not used: each runs an event loop in the calling thread, and
the agent starts a new thread for each call that may stall.
"""

# pyroute2 has no type annotations, and its message classes are subclassed here.
# mypy: allow-subclassing-any

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from typing import Any, TypeAlias

from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, SOL_NETLINK, nlmsg
from pyroute2.netlink.marshal import Marshal

Message: TypeAlias = Any  # an instance of a pyroute2 message class; they have no type annotations

DATAGRAM_BYTES = 1 << 16
EVENT_QUEUE_BYTES = 1 << 20  # The kernel grants no more than net.core.rmem_max.
NETLINK_GET_STRICT_CHK = 12  # from linux/netlink.h


class _Status(nlmsg):
    """The message that ends a reply."""

    fields = (("error", "i"),)


def request(
    question: Message,
    message_type: int,
    *,
    protocol: int = socket.NETLINK_ROUTE,
    dump: bool = False,
    reply_class: type | None = None,
) -> Iterator[Message]:
    """Send a request and yield the replies, which by default have the request's class. Raises OSError.

    This blocks for as long as a driver holds the kernel's network lock.
    """
    question["header"].update(type=message_type, flags=NLM_F_REQUEST | (NLM_F_DUMP if dump else 0))
    question.encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        if dump:
            with contextlib.suppress(OSError):  # Before Linux 4.20, a dump ignores the request's filter.
                kernel.setsockopt(SOL_NETLINK, NETLINK_GET_STRICT_CHK, 1)
        kernel.send(question.data)
        while True:
            for reply in _parse(kernel.recv(DATAGRAM_BYTES), reply_class or type(question)):
                if isinstance(reply, _Status):
                    if code := -reply["error"]:
                        raise OSError(code, os.strerror(code))
                    return
                yield reply
                if not dump:
                    return


class Subscription:
    """A non-blocking socket on which the kernel queues the rtnetlink events of some groups."""

    def __init__(self, groups: int, event_class: type) -> None:
        self._event_class = event_class
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, EVENT_QUEUE_BYTES)
            self._socket.bind((0, groups))
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def take(self) -> Iterator[Message | None]:
        """Yield the queued events, or None if the queue overflowed and some were lost."""
        lost = False
        while True:
            try:
                datagram = self._socket.recv(DATAGRAM_BYTES)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost = True
            else:
                if not lost:
                    yield from _parse(datagram, self._event_class)
        # The kernel goes on dropping events until the queue is empty, so the loss ends only here.
        if lost:
            yield None


def build(message_class: type, **values: object) -> Message:
    """Make a request. Names in upper case are attributes, and the others are fields."""
    message = message_class()
    message.update({name: value for name, value in values.items() if not name.isupper()})
    message["attrs"] = [(name, value) for name, value in values.items() if name.isupper()]
    return message


def decode_as(message_class: type, message: Message) -> Message:
    """Decode a received message again, with another class."""
    decoded = message_class(message.data, offset=message.offset)
    decoded.decode()
    return decoded


def text(value: str | bytes | None) -> str:
    """Convert a string attribute. The kernel allows almost any bytes in a name, which pyroute2 passes on."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value or ""


def _parse(datagram: bytes, message_class: type) -> Iterator[Message]:
    marshal = Marshal()
    marshal.default_message_class = message_class
    marshal.msg_map, marshal.error_type = {NLMSG_DONE: _Status, NLMSG_ERROR: _Status}, None
    yield from marshal.parse(datagram)
