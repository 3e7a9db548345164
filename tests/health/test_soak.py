"""What a soak makes of InfiniBand counters."""

import asyncio

import pytest
from msgspec.structs import replace

from ringwatch.config.settings import Settings
from ringwatch.health.monitor import HealthMonitor
from ringwatch.health.soak import LinkHealth
from ringwatch.model.network import NetdevReading, RdmaPort, RdmaReading
from ringwatch.model.node import NodeConfig
from ringwatch.model.snapshot import Readings
from ringwatch.model.state import SavedState
from tests.rings.support import on_virtual_clock


class Node:
    def __init__(self):
        self.port = RdmaPort(device="mlx5_0", port=1, link_layer="InfiniBand", up=True, state="ACTIVE")
        self.count(symbol_error=500, link_downed=2)
        self.monitor = HealthMonitor(Settings(), SavedState())
        self.health = LinkHealth(self.monitor, Settings(), self.commit)
        self.watch = self.health.watch_links()
        self.read()

    def count(self, **counters):
        self.port = replace(self.port, counters=counters)

    def read(self):
        readings = Readings(rdma=RdmaReading(ports=(self.port,)), netdev=NetdevReading())
        self.monitor.look(readings, collectors=(), nics=(), rails=(), config=NodeConfig(), peers={})

    async def commit(self):
        self.read()

    async def look(self):
        asyncio.get_running_loop().call_later(15, self.read)
        return await self.watch.look()


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([(900, 3)], []),
        ([(0, 0)], []),
        ([(901, 3)], ["mlx5_0 port 1 has raised symbol_error by 1 in the soak"]),
        ([(0, 0), (0, 1), (0, 0)], ["mlx5_0 port 1 has raised link_downed by 1 in the soak"]),
    ],
    ids=["quiet", "reset", "one error", "a drop between two resets"],
)
@on_virtual_clock
async def test_any_rise_counts_but_not_that_of_plugging_in(steps, words):
    node = Node()
    for errors, drops in [(900, 3), *steps]:
        node.count(symbol_error=errors, link_downed=drops)
        changes = await node.look()
    assert ([each.evidence for each in changes.errors], changes.doubts) == (words, ())


@pytest.mark.parametrize(
    ("counters", "words"),
    [
        (
            {"symbol_error": 65535, "link_downed": 2},
            "symbol_error of mlx5_0 port 1 has stopped at its ceiling",
        ),
        ({"link_downed": 2}, "symbol_error of mlx5_0 port 1 can no longer be read"),
    ],
)
@on_virtual_clock
async def test_a_counter_that_would_not_show_an_error_is_a_doubt(counters, words):
    node = Node()
    node.count(symbol_error=65535, link_downed=2)
    await node.look()
    node.count(**counters)
    (doubt,) = (await node.look()).doubts
    assert doubt.startswith(words)


@on_virtual_clock
async def test_an_old_reading_proves_nothing():
    node = Node()
    await node.look()
    assert "the rdma collector gave no fresh reading" in (await node.watch.look()).doubts


@on_virtual_clock
async def test_a_soak_clears_flapping_but_does_not_accept_a_port_that_is_down():
    node = Node()
    node.count(link_downed=9)
    node.port = replace(node.port, up=False, state="DOWN")
    node.read()
    cleared, current = await node.health.clear_links()
    assert [[each.cause for each in found] for found in (cleared, current)] == [
        ["port_flapping"],
        ["ib_port_down"],
    ]
