"""A port that drops full-sized packets, among peers whose ports carry jobs. The review is the product's."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from benchmarks.simulator import fabric
from benchmarks.simulator.defects import bad_ports
from ringwatch.config.settings import Settings
from ringwatch.model.backends import RDMA
from ringwatch.model.node import Nic
from ringwatch.model.rings import End, Result
from ringwatch.probes.backends.rdma import RdmaBackend
from ringwatch.probes.probe import WorkerProbe
from ringwatch.topology.rails import Rail
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of

TIMED_OUT = End(phase="hop", error="timed out after 2 s")
GAVE_UP = End(phase="hop", error="completion status 12 (transport retry counter exceeded)")


def with_a_job(agent, send_error):
    """Pass the model's reports through the real probe, as a worker on a loaded port would give them."""
    rail = Rail(name=RAIL, matched_by="setting", nic=Nic(device="mlx5_0", port=1))
    opened = agent.prober.open

    def open_probe(*arguments):
        model = opened(*arguments)
        run = model.run

        async def reviewed(plans):
            reports = (await run(plans)).reports

            async def receive(kind, _timeout):
                return msgspec.convert(
                    {"reports": {name: as_raw(each) for name, each in reports.items()}}, kind
                )

            probe = WorkerProbe(RdmaBackend(Settings()), [rail], agent.prober.timing, None)
            probe.worker = SimpleNamespace(pid=0, send=lambda _message: None, receive=receive)
            return await probe.run(plans)

        model.run = reviewed
        return model

    def as_raw(report):
        sent = send_error if report.sent.error else report.sent
        ends = {"sent": sent, "received": report.received, "elapsed": report.elapsed}
        usual = {"local_error": "", "lost": 0, "port_bytes": 1000 * RDMA.bytes_per_probe, "log": ""}
        return msgspec.to_builtins(ends) | usual

    agent.prober.open = open_probe


@pytest.mark.parametrize(
    ("send_error", "found"), [(GAVE_UP, {(3, "link_down")}), (TIMED_OUT, set())], ids=["card", "deadline"]
)
@on_virtual_clock
async def test_only_a_cards_own_error_counts_under_load(monkeypatch, send_error, found):
    monkeypatch.setitem(fabric.ENDS, Result.DOWN, TIMED_OUT)
    site = site_of(8)
    for agent in site.agents:
        with_a_job(agent, send_error)
    site.fabric.damage({RAIL: bad_ports([3])}, INTERVAL)
    async with site.running():
        await asyncio.sleep(4 * INTERVAL)
        assert {
            (agent.node, each.cause) for agent in site.agents for each in agent.service.findings()
        } == found
