"""Parses IP addresses, each only once: every snapshot asks about the same few."""

import ipaddress
from functools import lru_cache
from typing import NamedTuple

MOST_REMEMBERED = 1024


class Address(NamedTuple):
    ip: str
    subnet: str
    is_loopback: bool


@lru_cache(MOST_REMEMBERED)
def parse(with_prefix: str) -> Address:
    parsed = ipaddress.ip_interface(with_prefix)
    return Address(str(parsed.ip), str(parsed.network), parsed.ip.is_loopback)


@lru_cache(MOST_REMEMBERED)
def within(address: str, subnet: str) -> bool:
    return ipaddress.ip_address(address) in ipaddress.ip_network(subnet, strict=False)
