"""Reads a card's PFC and trust settings, as `dcb pfc show` and `dcb app show` give them."""

import socket
import struct

from ringwatch.model.ethtool import PRIORITIES
from ringwatch.model.netdev import Qos
from ringwatch.sensors import netlink

# From linux/rtnetlink.h and linux/dcbnl.h.
RTM_GETDCB, DCB_CMD_IEEE_GET = 78, 21
ATTR_IFNAME, ATTR_IEEE = 1, 13
ATTR_IEEE_PFC, ATTR_IEEE_APP_TABLE = 2, 3
SELECTOR_DSCP = 5
HEADER = struct.Struct("=BB2x")  # family, command
PFC = struct.Struct("=xB")  # a bit for each priority that has it on
APP = struct.Struct("=BBH")  # selector, priority, and the DSCP or whatever else the selector names


def read_qos(interface: str) -> Qos | None:
    """This waits for firmware. Raises OSError if the driver has no such settings."""
    question = netlink.attribute(ATTR_IFNAME, interface.encode() + b"\0")
    (answer,) = netlink.request(RTM_GETDCB, 0, HEADER.pack(socket.AF_UNSPEC, DCB_CMD_IEEE_GET) + question)
    return parse_qos(answer.payload)


def parse_qos(payload: bytes) -> Qos | None:
    """None if the firmware did not tell, for which the kernel just leaves PFC out."""
    ieee = netlink.attributes(netlink.attributes(payload[HEADER.size :]).get(ATTR_IEEE, b""))
    if ATTR_IEEE_PFC not in ieee:
        return None
    (enabled,) = PFC.unpack_from(ieee[ATTR_IEEE_PFC])
    apps = (APP.unpack_from(value) for _, value in netlink.each_attribute(ieee.get(ATTR_IEEE_APP_TABLE, b"")))
    return Qos(
        pfc=tuple(priority for priority in PRIORITIES if enabled >> priority & 1),
        dscp_priorities={dscp: priority for selector, priority, dscp in apps if selector == SELECTOR_DSCP},
    )
