"""Reads what `devlink health` says of a card's firmware. mlx5 reports a new syndrome nowhere else."""

import contextlib
import struct
import sys
from collections.abc import Iterable

from ringwatch.model.rdma import HealthReporter
from ringwatch.sensors import netlink

# From linux/genetlink.h and linux/devlink.h.
NETLINK_GENERIC, GENL_ID_CTRL = 16, 16
CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME = 3, 1, 2
CMD_HEALTH_REPORTER_GET = 52
ATTR_BUS_NAME, ATTR_DEV_NAME = 1, 2
ATTR_REPORTER, ATTR_REPORTER_NAME, ATTR_REPORTER_STATE, ATTR_REPORTER_ERRORS = 114, 115, 116, 117
STATE_HEALTHY = b"\0"
HEADER = struct.Struct("=BB2x")  # command, version

REPORTERS = ("fw", "fw_fatal")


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
    reporter = netlink.attributes(answer[ATTR_REPORTER])
    return HealthReporter(
        pci_address=netlink.text(answer[ATTR_DEV_NAME]),
        name=netlink.text(reporter[ATTR_REPORTER_NAME]),
        healthy=reporter[ATTR_REPORTER_STATE] == STATE_HEALTHY,
        errors=int.from_bytes(reporter[ATTR_REPORTER_ERRORS], sys.byteorder),
    )


def _ask(family: int, command: int, names: dict[int, str]) -> dict[int, bytes]:
    question = b"".join(netlink.attribute(kind, name.encode() + b"\0") for kind, name in names.items())
    (answer,) = netlink.request(family, 0, HEADER.pack(command, 1) + question, NETLINK_GENERIC)
    return netlink.attributes(answer.payload[HEADER.size :])
