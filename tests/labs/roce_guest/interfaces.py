"""Runs in the guest, and prints a reading of the interface collector for each line that it reads."""

import asyncio
import sys
from pathlib import Path

import msgspec

from ringwatch.collectors.netdev import NetdevCollector


async def serve():
    collector = NetdevCollector(Path("/sys"), timeout=100)
    for _ in sys.stdin:
        sys.stdout.buffer.write(msgspec.json.encode(await collector.read()) + b"\n")
        sys.stdout.flush()


asyncio.run(serve())
