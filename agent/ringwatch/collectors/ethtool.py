"""Asks a NIC's driver for what `ethtool -S`, `dcb` and `devlink health` show.

The calls need no privilege. Any of them may wait for firmware.
"""

# pyroute2 has no type annotations, and its message classes are subclassed here.
# mypy: allow-subclassing-any

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import socket
import struct
from collections.abc import Iterable

from pyroute2.netlink import CTRL_CMD_GETFAMILY, GENL_ID_CTRL, NETLINK_GENERIC, ctrlmsg, genlmsg, nla, nlmsg

from ringwatch.collectors.netlink import Message, build, request, text
from ringwatch.model.network import PRIORITIES, HealthReporter, Qos

# From linux/sockios.h and linux/ethtool.h.
SIOCETHTOOL = 0x8946
ETHTOOL_GSTRINGS, ETHTOOL_GSTATS, ETH_SS_STATS = 0x1B, 0x1D, 1
NAME_BYTES = 32

REQUEST = struct.Struct("@16sP16x")  # interface, address of the command
NAMES_HEADER = struct.Struct("=III")  # command, set, count
VALUES_HEADER = struct.Struct("=II")  # command, count
VALUE = struct.Struct("=Q")

# Room for half a million names, where a port with hundreds of queues has some ten thousand.
# Only the pages that the kernel writes to cost memory.
REPLY_BYTES = 16 << 20


def read_statistics(interface: str, wanted: frozenset[str]) -> dict[str, int]:
    """Read the wanted statistics. Return none if the driver's set of them changed during the call.

    Raises OSError if the driver has none, or the link is gone.

    pyroute2 has this ioctl too, but sizes its buffer by an earlier count. Most kernels write as many values
    as the driver has at that moment, so more queues or a newly enabled PFC would overrun that buffer.
    """
    with (
        socket.socket(type=socket.SOCK_DGRAM) as kernel,
        mmap.mmap(-1, REPLY_BYTES, mmap.MAP_PRIVATE) as reply,
    ):
        ifreq = REQUEST.pack(os.fsencode(interface), ctypes.addressof(ctypes.c_char.from_buffer(reply)))

        # The names are fetched each time: moving PFC to another priority changes them, but not their count.
        NAMES_HEADER.pack_into(reply, 0, ETHTOOL_GSTRINGS, ETH_SS_STATS, 0)
        fcntl.ioctl(kernel, SIOCETHTOOL, ifreq)
        *_, count = NAMES_HEADER.unpack_from(reply)
        positions = _positions(reply[NAMES_HEADER.size : NAMES_HEADER.size + count * NAME_BYTES], wanted)
        if not positions:
            return {}  # Only the request for the values makes the firmware work.

        VALUES_HEADER.pack_into(reply, 0, ETHTOOL_GSTATS, count)
        fcntl.ioctl(kernel, SIOCETHTOOL, ifreq)
        if VALUES_HEADER.unpack_from(reply)[1] != count:
            return {}
        return {
            name: VALUE.unpack_from(reply, VALUES_HEADER.size + position * VALUE.size)[0]
            for name, position in positions.items()
        }


@functools.lru_cache(maxsize=16)
def _positions(names: bytes, wanted: frozenset[str]) -> dict[str, int]:
    fields = struct.iter_unpack(f"{NAME_BYTES}s", names)
    decoded = (field.partition(b"\0")[0].decode(errors="replace") for (field,) in fields)
    return {name: position for position, name in enumerate(decoded) if name in wanted}


# From linux/rtnetlink.h and linux/dcbnl.h.
RTM_GETDCB, DCB_CMD_IEEE_GET, SELECTOR_DSCP = 78, 21, 5


class DcbMessage(nlmsg):
    fields = (("family", "B"), ("cmd", "B"), ("pad", "H"))
    nla_map = ((1, "IFNAME", "asciiz"), (13, "IEEE", "Ieee"))

    class Ieee(nla):
        nla_map = ((2, "PFC", "Pfc"), (3, "APP_TABLE", "AppTable"))

        class Pfc(nla):
            fields = (("capacity", "B"), ("enabled", "B"))  # `enabled` has a bit for each priority

        class AppTable(nla):
            nla_map = ((1, "APP", "App"),)

            class App(nla):
                fields = (("selector", "B"), ("priority", "B"), ("protocol", "H"))


def read_qos(interface: str) -> Qos | None:
    """Read the PFC and trust settings, as `dcb pfc` and `dcb app` do. Raises OSError without DCB."""
    (reply,) = request(build(DcbMessage, cmd=DCB_CMD_IEEE_GET, IFNAME=interface), RTM_GETDCB)
    return parse_qos(reply)


def parse_qos(reply: Message) -> Qos | None:
    """Return None if the firmware did not answer. The kernel then just leaves PFC out."""
    if (enabled := reply.get(("ieee", "pfc", "enabled"))) is None:
        return None
    table = reply.get(("ieee", "app_table"))
    apps = (app for app in (table.get_attrs("APP") if table else ()) if app["selector"] == SELECTOR_DSCP)
    return Qos(
        pfc=tuple(priority for priority in PRIORITIES if enabled >> priority & 1),
        dscp_priorities={app["protocol"]: app["priority"] for app in apps},
    )


# From linux/devlink.h.
CMD_HEALTH_REPORTER_GET, STATE_HEALTHY = 52, 0
REPORTERS = ("fw", "fw_fatal")  # mlx5 reports a new firmware syndrome nowhere else.


class DevlinkMessage(genlmsg):
    nla_map = (
        (1, "BUS", "asciiz"),
        (2, "DEVICE", "asciiz"),
        (114, "REPORTER", "Reporter"),
        (115, "NAME", "asciiz"),
    )

    class Reporter(nla):
        nla_map = ((115, "NAME", "asciiz"), (116, "STATE", "uint8"), (117, "ERRORS", "uint64"))


def read_reporters(pci_addresses: Iterable[str]) -> tuple[HealthReporter, ...]:
    """Read the firmware's health reporters, as `devlink health` does.

    This blocks while a NIC is being reset or flashed. Raises OSError if the kernel has no devlink.
    """
    family = family_id("devlink")
    found = []
    # One by one: a dump would also go through every virtual function.
    for address in pci_addresses:
        for name in REPORTERS:
            with contextlib.suppress(OSError):  # Not every driver has these.
                reply = _ask(
                    family, DevlinkMessage, CMD_HEALTH_REPORTER_GET, BUS="pci", DEVICE=address, NAME=name
                )
                found.append(parse_reporter(reply))
    return tuple(found)


def family_id(name: str) -> int:
    reply = _ask(GENL_ID_CTRL, ctrlmsg, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_NAME=name)
    return int(reply.get("CTRL_ATTR_FAMILY_ID"))


def parse_reporter(reply: Message) -> HealthReporter:
    reporter = reply.get("reporter")
    return HealthReporter(
        pci_address=text(reply.get("device")),
        name=text(reporter.get("name")),
        healthy=reporter.get("state") == STATE_HEALTHY,
        errors=reporter.get("errors"),
    )


def _ask(family: int, message_class: type, command: int, **attributes: str) -> Message:
    (reply,) = request(
        build(message_class, cmd=command, version=1, **attributes), family, protocol=NETLINK_GENERIC
    )
    return reply
