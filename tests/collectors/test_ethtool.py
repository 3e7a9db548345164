"""The statistics of the real kernel's veth driver, which has several for each queue."""

import ctypes
import fcntl
import socket
import struct

import pytest

from ringwatch.collectors import ethtool
from ringwatch.collectors.ethtool import read_statistics
from tests.labs.own_namespace import own_namespace

pytestmark = pytest.mark.lab

ETHTOOL_SCHANNELS = 0x3D
WANTED = frozenset({"peer_ifindex", "rx_queue_0_drops", "rx_queue_63_drops", "rx_crc_errors_phy"})


@pytest.fixture(autouse=True)
def veth():
    with own_namespace() as ip:
        ip("link add eth0 numrxqueues 64 numtxqueues 64 type veth peer name switch0")
        set_queues(1)
        yield


def set_queues(count):
    command = ctypes.create_string_buffer(
        struct.pack("=9I", ETHTOOL_SCHANNELS, 0, 0, 0, 0, count, count, 0, 0)
    )
    with socket.socket(type=socket.SOCK_DGRAM) as kernel:
        fcntl.ioctl(kernel, ethtool.SIOCETHTOOL, ethtool.REQUEST.pack(b"eth0", ctypes.addressof(command)))


def test_only_what_is_wanted_is_kept_and_the_set_may_grow():
    assert read_statistics("eth0", WANTED) == {
        "peer_ifindex": socket.if_nametoindex("switch0"),
        "rx_queue_0_drops": 0,
    }
    set_queues(64)
    assert read_statistics("eth0", WANTED).keys() == WANTED - {"rx_crc_errors_phy"}


def test_values_are_dropped_if_the_set_grows_after_the_names_were_read(monkeypatch):
    positions = ethtool._positions
    monkeypatch.setattr(ethtool, "_positions", lambda *arguments: set_queues(64) or positions(*arguments))
    assert read_statistics("eth0", WANTED) == {}


@pytest.mark.parametrize(("name", "error"), [("lo", "not supported"), ("gone0", "No such device")])
def test_a_link_without_statistics_and_one_that_is_gone(name, error):
    with pytest.raises(OSError, match=error):
        read_statistics(name, WANTED)
