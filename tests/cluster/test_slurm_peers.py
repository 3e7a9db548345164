"""`peers: slurm`, on a real controller and on a virtual clock."""

import asyncio

import pytest

from benchmarks.simulator.clock import VirtualLoop
from ringwatch.cluster.discovery import SLURM_REFRESH, Discovery
from ringwatch.collectors.base import CollectorError
from ringwatch.config import values
from ringwatch.config.values import PeerSource
from ringwatch.jobs.slurm import SlurmController, list_peers, peers_in
from ringwatch.model.node import Location
from tests.labs.agent import TOKEN, Agent
from tests.labs.network import network
from tests.labs.slurm import slurm
from tests.labs.support import wait_for

LISTED = """\
cpu1|cpu1|idle|(null)
gpu1|10.0.0.1|down*|gpu:h100:8(S:0-1)
gpu2|gpu2|alloc|shard:8,gpu:8
gpu3|gpu3|idle~|gpu:8
"""


@pytest.mark.parametrize(
    ("listed", "only_gpus", "names"),
    [(LISTED, True, "gpu1 gpu2"), (LISTED, False, "cpu1 gpu1 gpu2"), (LISTED.splitlines()[0], True, "cpu1")],
)
def test_a_node_that_is_down_stays_and_one_that_saves_power_does_not(listed, only_gpus, names):
    assert [each.name for each in peers_in(listed, only_gpus=only_gpus)] == names.split()


def test_the_last_list_is_kept_while_slurm_hangs_or_fails(caplog):
    sizes = []

    async def ask(_partitions):
        sizes.append(len(discovery.members))
        if len(sizes) == 2:
            await asyncio.Event().wait()
        if len(sizes) == 3:
            raise CollectorError("down")
        return [
            PeerSource(f"127.0.0.{each}", None, name=f"n{each}") for each in range(1, 3 + (len(sizes) > 1))
        ]

    async def watch():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(discovery.run(), 4 * SLURM_REFRESH)

    discovery = Discovery(
        values.peers("slurm"), values.address("127.0.0.1:1"), "127.0.0.1", 15, Location(), ask
    )
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(watch())
    assert sizes[:5] == [1, 2, 2, 2, 3]
    assert list(discovery.members) == ["n1:1", "n2:1", "n3:1"]
    assert caplog.text.count("cannot get the peers from Slurm: no answer") == 1


@pytest.mark.lab
def test_an_agent_gets_its_peers_from_a_real_controller(tmp_path):
    others = [
        "NodeName=cpu1 NodeAddr=10.76.0.8 Port=7001",
        "NodeName=far[1-2] NodeAddr=10.76.0.[5-6] Port=7002 Gres=gpu:4",
    ]
    environment = {"RINGWATCH_TOKEN": TOKEN}
    agent = Agent(tmp_path, peers="slurm", backend="none", environment=environment)
    agent.settings["listen"] = f"0.0.0.0:{agent.port}"
    with network(1), slurm({"gpu1": ("127.0.0.1", ())}, lines=others), agent:
        wait_for(lambda: agent.status()["members"] > 1, lambda: agent.log, 120)
        members = agent.get("/api/v1/members")
        assert len(asyncio.run(list_peers(SlurmController("gpu1"), ["hidden"]))) == 4
        with pytest.raises(CollectorError, match="--partition=typo lists no node"):
            asyncio.run(list_peers(SlurmController("gpu1"), ["typo"]))
    assert all(f'"{name}:{agent.port}"' in members for name in ("gpu1", "far1", "far2"))
    assert "10.76.0.6" in members
    assert "cpu1" not in members
