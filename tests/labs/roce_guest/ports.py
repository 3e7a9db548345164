"""Runs in the guest, and prints the RDMA collector's ports by device."""

import asyncio
import json
import sys
from pathlib import Path

import msgspec

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.collectors.rdma_layout import netdevs_by_port

ports = msgspec.to_builtins(asyncio.run(RdmaCollector(Path("/sys"), timeout=100).read()).ports)
json.dump(
    {port["device"]: port | {"by_netlink": netdevs_by_port(port["device"])[port["port"]]} for port in ports},
    sys.stdout,
)
