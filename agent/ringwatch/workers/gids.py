"""Finds a port's address and partition in its sysfs tables. Indexes move, so every probe looks anew."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address

import ring

ROCE_V2 = "RoCE v2"
PARTITION_BITS = 0x7FFF  # The top bit of a P_Key only marks full membership.


def infiniband_gid(port: str) -> tuple[int, IPv6Address]:
    """Return the index and the GID that is made from the port's own GUID."""
    return 0, IPv6Address(_read(f"{port}/gids/0") or "::")


def roce_v2_gid(port: str, wanted: dict[str, str] | None) -> tuple[int, IPv6Address]:
    """Return the index and the GID of the `address` on the `netdev` that the agent has chosen.

    The table also lists pods' addresses, and only the agent knows which are the host's.
    """
    if not wanted:
        raise ring.LocalError(f"no RoCE v2 GID of this host's on the rail is in {port}/gids")
    address, netdev = ipaddress.ip_address(wanted["address"]), wanted["netdev"]
    for index, text in _table(f"{port}/gids"):
        gid = IPv6Address(text)
        if ip_address(gid) == address:
            kind, interface = (_read(f"{port}/gid_attrs/{name}/{index}") for name in ("types", "ndevs"))
            if (kind, interface) == (ROCE_V2, netdev):
                return index, gid
    raise ring.LocalError(f"no RoCE v2 GID for {address} on {netdev} in {port}/gids")


def ip_address(gid: IPv6Address) -> IPv4Address | IPv6Address:
    return gid.ipv4_mapped or gid


def pkey_index(port: str, pkey: int | None, otherwise: int = 0) -> int:
    if pkey is None:
        return otherwise
    for index, text in _table(f"{port}/pkeys"):
        partition = int(text, 16) & PARTITION_BITS
        if partition and partition == pkey & PARTITION_BITS:
            return index
    raise ring.LocalError(f"P_Key {pkey:#06x} is not in {port}/pkeys; the subnet manager assigns partitions")


def _table(folder: str) -> Iterator[tuple[int, str]]:
    """List the slots in use, in order. A table has holes, where a slot is all zeros or cannot be read."""
    try:
        indexes = sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except OSError as error:
        raise ring.LocalError(f"cannot read {folder}: {error.strerror}") from error
    for index in indexes:
        text = _read(f"{folder}/{index}")
        if text.strip("0:x"):
            yield index, text


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(64).decode().strip()
    except OSError:
        return ""
