"""Paddle's rendezvous, kept to one address and to the probe's deadline.

Left to itself, rank 0's store takes connections on every address for as long as the process lives, and
each rank waits for the others in a loop that holds the interpreter's lock, so that no deadline could be
reported. But a process makes its store once: made here first, it is the one that `init_parallel_env` gets.
"""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import time

import ring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RETRY_SECONDS = 0.05

# Classic BPF, from linux/filter.h. An instruction is a code, two jumps and a constant.
SO_ATTACH_FILTER = 26
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
PROTOCOL, IPV4_DESTINATION = -0x1000, -0x100000 + 16
ETH_P_IP = 0x0800
ACCEPT, DROP = (RETURN, 0, 0, -1), (RETURN, 0, 0, 0)


class Store:
    """One rank's port and TCP store, which the Paddle endpoint opens before `init_parallel_env`."""

    def __init__(self, core: Any, address: str) -> None:
        self._core = core
        # Ranks are given out after the offers, so every member keeps a port free and rank 0's is used.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("0.0.0.0", 0))
        self.offer = {"address": address, "port": self._reservation.getsockname()[1]}

    def meet(self, seat: ring.Seat) -> None:
        """Return when every rank has reached the store, and leave the environment as a launcher would."""
        endpoints = [f"{ipaddress.IPv4Address(offer['address'])}:{offer['port']:d}" for offer in seat.offers]
        address, port = seat.offers[0]["address"], seat.offers[0]["port"]
        os.environ.update(
            PADDLE_MASTER=endpoints[0],
            PADDLE_TRAINER_ID=str(seat.rank),
            PADDLE_TRAINERS_NUM="0",  # for now, so that the store waits for nobody
            PADDLE_CURRENT_ENDPOINT=endpoints[seat.rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        )
        if seat.rank:
            _await_listener(address, port, seat.sending)
            _await_everyone(self._core.create_or_get_global_tcp_store(), seat)
        else:
            store = self._core.create_or_get_global_tcp_store()
            with _listener_on(port) as listener:
                _attach_filter(listener, _only_to(address))
                _await_everyone(store, seat)
                # Paddle aborts if its listener is closed. Connections keep the filter that they began with.
                _attach_filter(listener, [DROP])
        os.environ["PADDLE_TRAINERS_NUM"] = str(seat.size)


def _await_listener(address: str, port: int, end: ring.End) -> None:
    """Wait for rank 0's store until the deadline. Paddle would try every three seconds, for ever."""
    end.awaited = store = f"Paddle's store at {address}:{port}"
    while True:
        with socket.socket() as trial:
            trial.settimeout(end.remaining())
            try:
                trial.connect((address, port))
            except OSError as error:
                end.awaited = f"{store} ({error.strerror})" if error.strerror else end.awaited
            else:
                end.awaited = store
                return
        time.sleep(RETRY_SECONDS)


def _await_everyone(store: Any, seat: ring.Seat) -> None:
    store.set(f"ringwatch/{seat.rank}", "here")
    for rank, offer in enumerate(seat.offers):
        seat.sending.awaited = f"{offer['address']} to reach Paddle's store"
        store.wait(f"ringwatch/{rank}")
    seat.sending.awaited = ""


def _listener_on(port: int) -> socket.socket:
    """Duplicate the socket that Paddle listens on."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is no socket
            each = socket.socket(fileno=descriptor)
            try:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and each.getsockname()[1] == port:
                    return socket.socket(fileno=os.dup(descriptor))
            finally:
                each.detach()
    raise ring.LocalError("this release of Paddle does not open its store as expected")


def _only_to(address: str) -> list[tuple[int, int, int, int]]:
    """Filter connections as binding to the address would. Paddle has no way to ask for that."""
    return [
        (LOAD, 0, 0, PROTOCOL),
        (IF_EQUAL, 0, 3, ETH_P_IP),
        (LOAD, 0, 0, IPV4_DESTINATION),
        (IF_EQUAL, 0, 1, int(ipaddress.IPv4Address(address))),
        ACCEPT,
        DROP,
    ]


def _attach_filter(listener: socket.socket, program: list[tuple[int, int, int, int]]) -> None:
    code = b"".join(struct.pack("HBBI", *head, constant & 0xFFFFFFFF) for *head, constant in program)
    buffer = ctypes.create_string_buffer(code)
    listener.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(buffer))
    )
