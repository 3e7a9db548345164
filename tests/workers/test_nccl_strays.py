"""Which of a process's connections are hung up on. The test takes NCCL's part."""

import contextlib
import importlib
import socket
import threading

import pytest

from ringwatch.isolation import WORKERS

pytestmark = pytest.mark.lab  # They wait on the wall clock.

REQUEST = {"timeout": 60, "payload_bytes": 1}
PLAN = {"rank": 0, "offers": [{}, {}], "seed": 0, "flow_label": 1}


@pytest.fixture
def connect():
    """Returns the connecting and the accepted end of a connection to a new port."""
    with contextlib.ExitStack() as sockets:

        def connect(first_words=b""):
            listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            client = sockets.enter_context(socket.create_connection(listener.getsockname(), 30))
            client.sendall(first_words)
            accepted = sockets.enter_context(listener.accept()[0])
            accepted.settimeout(30)
            accepted.recv(len(first_words))
            return client, accepted

        yield connect


def test_only_those_that_owe_nccl_their_first_words_are_dropped(connect, monkeypatch):
    monkeypatch.syspath_prepend(WORKERS)
    strays = importlib.import_module("nccl_strays")
    seat = strays.ring.Seat(REQUEST, PLAN, threading.Event())
    member, to_store = connect(b"8 bytes!"), connect()
    silent, curt = connect(), connect(b"\0")
    task = threading.Thread(target=strays.keep_out, args=(seat, [to_store[1].getsockname()[1]]))
    task.start()
    try:
        assert silent[1].recv(8) == curt[1].recv(8) == b""
    finally:
        seat.receiving.settle("timed out")
        task.join()
    assert seat.receiving.is_spoilt_by_strays
    for client, accepted in (member, to_store):
        client.sendall(b"x")
        assert accepted.recv(1) == b"x"


def test_a_stray_in_the_setup_does_not_excuse_a_dead_link(monkeypatch):
    monkeypatch.syspath_prepend(WORKERS)
    end = importlib.import_module("ring").End(60, threading.Event())
    end.enter("setup")
    end.note_stray()
    end.enter("hop")
    end.settle("timed out")
    assert not end.is_spoilt_by_strays
