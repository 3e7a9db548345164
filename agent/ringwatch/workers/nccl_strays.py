"""Hangs up on silent connections to NCCL's ports, such as a scanner's.

NCCL accepts one connection at a time, and waits without end for its first eight bytes. It drops one that
closes, so shutting the socket down from this side lets the setup go on.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Collection, Iterator

import ring

MAGIC_BYTES = 8
SILENT_SECONDS = 1  # a member speaks at once; this leaves it time for two resends
PAUSE_SECONDS = 0.1
ESTABLISHED, LISTENING = 1, 10
# Of struct tcp_info: the state, the milliseconds since the last data or the handshake, the bytes received.
TCP_INFO = struct.Struct("=B51xI72xQ")


def keep_out(seat: ring.Seat, other_ports: Collection[int] = ()) -> None:
    """Close silent connections while the ring runs. `other_ports` are this process's, but not NCCL's."""
    end = seat.receiving
    while not end.settled.is_set() and not seat.stopping.is_set():
        if end.phase != "hop":  # NCCL connects nothing then, and a search would add to the times
            _hang_up_on_silent(end, other_ports)
        end.settled.wait(PAUSE_SECONDS)


def _hang_up_on_silent(end: ring.End, other_ports: Collection[int]) -> None:
    listening, silent = set(), []
    with contextlib.ExitStack() as copies:
        for connection in map(copies.enter_context, _sockets()):
            with contextlib.suppress(OSError, struct.error):  # it is not TCP
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
                state, quiet_milliseconds, received = TCP_INFO.unpack(info)
                port = connection.getsockname()[1]
                if state == LISTENING and port not in other_ports:
                    listening.add(port)
                elif (
                    state == ESTABLISHED
                    and received < MAGIC_BYTES
                    and quiet_milliseconds > SILENT_SECONDS * 1000
                ):
                    silent.append((port, connection))
        for port, connection in silent:
            if port in listening:
                end.note_stray()
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _sockets() -> Iterator[socket.socket]:
    """Duplicate this process's sockets, so that they stay valid whatever NCCL closes meanwhile."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            copy = os.dup(descriptor)
        except OSError:
            continue
        try:
            yield socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
