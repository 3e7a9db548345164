"""Driver statistics, DCB and devlink.

No software device has DCB or devlink, so the kernel checks those requests, and not the replies.
"""

import ctypes
import errno
import fcntl
import socket
import struct

import pytest

from ringwatch.collectors import ethtool
from ringwatch.collectors.ethtool import read_statistics
from ringwatch.model.network import HealthReporter, Qos
from tests.labs.own_namespace import own_namespace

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


@pytest.mark.lab
def test_only_what_is_wanted_is_kept_and_the_set_may_grow():
    assert read_statistics("eth0", WANTED) == {
        "peer_ifindex": socket.if_nametoindex("switch0"),
        "rx_queue_0_drops": 0,
    }
    set_queues(64)
    assert read_statistics("eth0", WANTED).keys() == WANTED - {"rx_crc_errors_phy"}


@pytest.mark.lab
def test_values_are_dropped_if_the_set_grows_after_the_names_were_read(monkeypatch):
    positions = ethtool._positions
    monkeypatch.setattr(ethtool, "_positions", lambda *arguments: set_queues(64) or positions(*arguments))
    assert read_statistics("eth0", WANTED) == {}


@pytest.mark.lab
@pytest.mark.parametrize(("name", "error"), [("lo", "not supported"), ("gone0", "No such device")])
def test_a_link_without_statistics_and_one_that_is_gone(name, error):
    with pytest.raises(OSError, match=error):
        read_statistics(name, WANTED)


def attribute(kind, value):
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def decoded(message_class, payload):
    message = message_class(struct.pack("I12x", 16 + len(payload)) + payload)
    message.decode()
    return message


def ieee_answer(*parts):
    """As dcbnl_ieee_fill lays it out."""
    return decoded(
        ethtool.DcbMessage,
        bytes([0, 21, 0, 0])
        + attribute(1, b"eth0\0")
        + attribute(13, b"".join(parts))
        + attribute(14, b"\x09"),
    )


def test_pfc_and_the_dscp_table_are_picked_out():
    pfc = attribute(2, struct.pack("BBBH16Q", 8, 0b101000, 0, 7, *range(16)))
    entries = [(5, 3, 26), (5, 6, 48), (3, 3, 4791)]  # The last is a UDP port's.
    table = attribute(3, b"".join(attribute(1, struct.pack("BBH", *each)) for each in entries))
    assert ethtool.parse_qos(ieee_answer(pfc, table)) == Qos(pfc=(3, 5), dscp_priorities={26: 3, 48: 6})
    assert ethtool.parse_qos(ieee_answer(pfc, attribute(3, b""))).trust == "pcp"
    assert ethtool.parse_qos(ieee_answer(table)) is None


def test_the_kernel_finds_the_interface_in_a_request_for_its_settings():
    with pytest.raises(OSError, match="not supported"):
        ethtool.read_qos("lo")
    with pytest.raises(OSError, match=r"No such device|not supported") as raised:
        ethtool.read_qos("absent0")
    if raised.value.errno != errno.ENODEV:
        pytest.skip("this kernel has no DCB")


def test_a_reporter_is_picked_out():
    fields = {115: b"fw_fatal\0", 116: b"\1", 117: struct.pack("Q", 3), 118: struct.pack("Q", 2)}
    reporter = b"".join(attribute(*each) for each in fields.items())
    answer = attribute(1, b"pci\0") + attribute(2, b"0000:18:00.0\0") + attribute(114, reporter)
    expected = HealthReporter(pci_address="0000:18:00.0", name="fw_fatal", healthy=False, errors=3)
    assert ethtool.parse_reporter(decoded(ethtool.DevlinkMessage, bytes(4) + answer)) == expected


def test_the_kernel_names_a_family():
    assert ethtool.family_id("nlctrl") == ethtool.GENL_ID_CTRL
    with pytest.raises(FileNotFoundError):
        ethtool.family_id("absent")
