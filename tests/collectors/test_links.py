import asyncio
from pathlib import Path

import pytest

from ringwatch.collectors.links import ALL_LINKS, watch_links
from tests.labs.own_namespace import event_flood, own_namespace

pytestmark = pytest.mark.lab

ETH0, SWITCH0 = 50, 51


@pytest.fixture
def ip():
    with own_namespace() as ip:
        ip(
            f"link add eth0 index {ETH0} up type veth peer name switch0 index {SWITCH0}",
            "link set switch0 up",
        )
        yield ip


@pytest.fixture
async def changes(ip):
    queue = asyncio.Queue()
    watcher = asyncio.create_task(watch_links(queue.put_nowait))
    await asyncio.sleep(0)  # It subscribes in its first step.
    yield queue
    watcher.cancel()
    with pytest.raises(asyncio.CancelledError):
        await watcher


async def indexes_up_to(last, changes):
    indexes = []
    async with asyncio.timeout(30):
        while last not in indexes:
            indexes.append(await changes.get())
    return indexes


@pytest.mark.parametrize("command", ["link set switch0 down", "link delete eth0", "link set eth0 mtu 1400"])
async def test_a_change_is_reported_by_index(ip, changes, command):
    ip(command)
    assert set(await indexes_up_to(ETH0, changes)) <= {ETH0, SWITCH0}


async def test_a_flood_is_reported_as_a_loss_and_watching_goes_on(ip, changes):
    ip(*event_flood("switch0"))  # The loop stands still meanwhile, so the queue overflows.
    assert await changes.get() == ALL_LINKS
    ip("link set eth0 mtu 1400")
    assert set(await indexes_up_to(ETH0, changes)) <= {ETH0, SWITCH0}


async def test_cancelling_closes_the_socket(ip):
    def open_files():
        return len(list(Path("/proc/self/fd").iterdir()))

    before = open_files()
    watcher = asyncio.create_task(watch_links(print))
    await asyncio.sleep(0)
    assert open_files() == before + 1
    watcher.cancel()
    await asyncio.wait([watcher])
    assert open_files() == before
