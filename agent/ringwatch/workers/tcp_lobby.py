"""Picks a probe's sender out of whatever else connects to its port, such as a port scanner."""

from __future__ import annotations

import select
import socket

import ring

MAX_UNIDENTIFIED = 32  # connections that are kept until they send a key


def admit(listener: socket.socket, key: bytes, end: ring.End) -> socket.socket:
    """Wait for the connection that begins with the offer's key."""
    with _Lobby(listener) as lobby:
        try:
            return lobby.wait_for(key, end)
        except ring.LinkError as error:
            if lobby.arrivals <= MAX_UNIDENTIFIED:
                raise
            # The sender may have been among those that found no room, so the link is not to blame.
            end.note_stray()
            raise ring.LocalError(f"{lobby.arrivals} stray connections crowded the probe's port") from error


class _Lobby:
    """The connections to a listener that have not sent a key yet."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._waiting: dict[int, socket.socket] = {}  # by descriptor, the oldest first
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        self.arrivals = 0

    def __enter__(self) -> _Lobby:
        return self

    def __exit__(self, *_error: object) -> None:
        for connection in self._waiting.values():
            connection.close()

    def wait_for(self, key: bytes, end: ring.End) -> socket.socket:
        while True:
            ready = {descriptor for descriptor, _ in self._poll.poll(end.remaining() * 1000)}
            for descriptor in ready & self._waiting.keys():
                connection = self._take(descriptor)
                if _first_words(connection, len(key)) == key:
                    return connection
                connection.close()
            if self._listener.fileno() in ready:
                self._let_in()

    def _let_in(self) -> None:
        self.arrivals += 1
        if len(self._waiting) == MAX_UNIDENTIFIED:
            self._take(next(iter(self._waiting))).close()
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return  # it has left already, or descriptors have run out
        self._waiting[connection.fileno()] = connection
        self._poll.register(connection, select.POLLIN)

    def _take(self, descriptor: int) -> socket.socket:
        self._poll.unregister(descriptor)
        return self._waiting.pop(descriptor)


def _first_words(connection: socket.socket, size: int) -> bytes:
    try:
        return connection.recv(size, socket.MSG_DONTWAIT)
    except OSError:
        return b""
