"""Reads what `devlink health` says of a card's firmware. mlx5 reports a new syndrome nowhere else."""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import socket
import struct
import sys
from collections.abc import Iterable

from ringwatch.collectors.links import attribute, attributes, each_attribute, request, text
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

# From linux/rtnetlink.h and linux/dcbnl.h.
RTM_GETDCB, DCB_CMD_IEEE_GET = 78, 21
ATTR_IFNAME, ATTR_IEEE = 1, 13
ATTR_IEEE_PFC, ATTR_IEEE_APP_TABLE = 2, 3
SELECTOR_DSCP = 5
HEADER = struct.Struct("=BB2x")  # family, command
PFC = struct.Struct("=xB")  # a bit for each priority that has it on
APP = struct.Struct("=BBH")  # selector, priority, and the DSCP or whatever else the selector names

# From linux/genetlink.h and linux/devlink.h.
NETLINK_GENERIC, GENL_ID_CTRL = 16, 16
CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME = 3, 1, 2
CMD_HEALTH_REPORTER_GET = 52
ATTR_BUS_NAME, ATTR_DEV_NAME = 1, 2
ATTR_REPORTER, ATTR_REPORTER_NAME, ATTR_REPORTER_STATE, ATTR_REPORTER_ERRORS = 114, 115, 116, 117
STATE_HEALTHY = b"\0"

REPORTERS = ("fw", "fw_fatal")


# MERGED: A driver's statistics, as `ethtool -S` shows them. The calls need no privilege, and may wait for firmware.
# MERGED:
# MERGED: pyroute2 has them too, but sizes its buffer by an earlier count. Most kernels write as many values as
# MERGED: the driver has at that moment, so more queues or a newly enabled PFC would overrun its heap.


def read_statistics(interface: str, wanted: frozenset[str]) -> dict[str, int]:
    """Empty if the driver's set changed meanwhile. Raises OSError if it has none, or the link is gone."""
    with (
        socket.socket(type=socket.SOCK_DGRAM) as kernel,
        mmap.mmap(-1, REPLY_BYTES, mmap.MAP_PRIVATE) as reply,
    ):
        request = REQUEST.pack(os.fsencode(interface), ctypes.addressof(ctypes.c_char.from_buffer(reply)))

        # The names are fetched each time: moving PFC to another priority changes them, but not their count.
        NAMES_HEADER.pack_into(reply, 0, ETHTOOL_GSTRINGS, ETH_SS_STATS, 0)
        fcntl.ioctl(kernel, SIOCETHTOOL, request)
        *_, count = NAMES_HEADER.unpack_from(reply)
        positions = _positions(reply[NAMES_HEADER.size : NAMES_HEADER.size + count * NAME_BYTES], wanted)
        if not positions:
            return {}  # It is asking for the values that costs the firmware work.

        VALUES_HEADER.pack_into(reply, 0, ETHTOOL_GSTATS, count)
        fcntl.ioctl(kernel, SIOCETHTOOL, request)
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


# MERGED: Reads a card's PFC and trust settings, as `dcb pfc show` and `dcb app show` give them.


def read_qos(interface: str) -> Qos | None:
    """This waits for firmware. Raises OSError if the driver has no such settings."""
    question = attribute(ATTR_IFNAME, interface.encode() + b"\0")
    (answer,) = request(RTM_GETDCB, 0, HEADER.pack(socket.AF_UNSPEC, DCB_CMD_IEEE_GET) + question)
    return parse_qos(answer.payload)


def parse_qos(payload: bytes) -> Qos | None:
    """None if the firmware did not tell, for which the kernel just leaves PFC out."""
    ieee = attributes(attributes(payload[HEADER.size :]).get(ATTR_IEEE, b""))
    if ATTR_IEEE_PFC not in ieee:
        return None
    (enabled,) = PFC.unpack_from(ieee[ATTR_IEEE_PFC])
    apps = (APP.unpack_from(value) for _, value in each_attribute(ieee.get(ATTR_IEEE_APP_TABLE, b"")))
    return Qos(
        pfc=tuple(priority for priority in PRIORITIES if enabled >> priority & 1),
        dscp_priorities={dscp: priority for selector, priority, dscp in apps if selector == SELECTOR_DSCP},
    )


def read_reporters(pci_addresses: Iterable[str]) -> tuple[HealthReporter, ...]:
    """This waits while a card is being reset or flashed. Raises OSError if the kernel has no devlink."""
    family = family_id("devlink")
    found = []
    # One by one: a dump would also go through every virtual function.
    for address in pci_addresses:
        for name in REPORTERS:
            names = {ATTR_BUS_NAME: "pci", ATTR_DEV_NAME: address, ATTR_REPORTER_NAME: name}
            with contextlib.suppress(OSError):  # Not every driver has these.
                found.append(parse_reporter(_ask(family, CMD_HEALTH_REPORTER_GET, names)))
    return tuple(found)


def family_id(name: str) -> int:
    answer = _ask(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, {CTRL_ATTR_FAMILY_NAME: name})
    return int.from_bytes(answer[CTRL_ATTR_FAMILY_ID], sys.byteorder)


def parse_reporter(answer: dict[int, bytes]) -> HealthReporter:
    reporter = attributes(answer[ATTR_REPORTER])
    return HealthReporter(
        pci_address=text(answer[ATTR_DEV_NAME]),
        name=text(reporter[ATTR_REPORTER_NAME]),
        healthy=reporter[ATTR_REPORTER_STATE] == STATE_HEALTHY,
        errors=int.from_bytes(reporter[ATTR_REPORTER_ERRORS], sys.byteorder),
    )


def _ask(family: int, command: int, names: dict[int, str]) -> dict[int, bytes]:
    question = b"".join(attribute(kind, name.encode() + b"\0") for kind, name in names.items())
    (answer,) = request(family, 0, HEADER.pack(command, 1) + question, NETLINK_GENERIC)
    return attributes(answer.payload[HEADER.size :])
