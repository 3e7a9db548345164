"""Nodes for `ringwatch accept`, and the command itself."""

import contextlib
import json
import subprocess

from tests.labs.agent import RINGWATCH, TOKEN, clean_environment
from tests.labs.cluster import routed_cluster
from tests.labs.dcgm import DcgmLab
from tests.labs.local_ring import LocalRingLab
from tests.labs.support import wait_for
from tests.labs.sysfs import SysfsTree

JOB = (4242, 500)


class Acceptance:
    """The command, while it runs."""

    def __init__(self, agent, *arguments, duration="1s"):
        self.report = agent.folder / "report.html"
        flags = ["--agent", agent.address, "--duration", duration, "--report", self.report, "--json"]
        token = {"RINGWATCH_TOKEN": TOKEN} if "RINGWATCH_TOKEN" in agent.environment else {}
        self.process = subprocess.Popen(
            [RINGWATCH, "accept", *flags, *arguments],
            env=clean_environment(**token),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def end(self):
        output, self.progress = self.process.communicate(timeout=240)
        assert output, self.progress
        self.status, self.document = self.process.returncode, json.loads(output)
        self.parts = {
            (node["node"], part["name"]): part for node in self.document["nodes"] for part in node["parts"]
        }
        self.found = {(each["node"], each["cause"]) for each in self.document["findings"]}
        return self

    def kill(self):
        self.process.kill()
        self.process.communicate()


def add_gpus(agent):
    agent.gpus, agent.dcgm = LocalRingLab(agent.folder / "gpus", gpus=2), DcgmLab(agent.folder / "dcgm")
    agent.environment |= agent.gpus.environment | agent.dcgm.environment
    return agent.dcgm


@contextlib.contextmanager
def delivery(folder, leaves, **settings):
    """Nodes with two GPUs, DCGM and a RoCE card each, whose rails carry TCP. It is not started yet."""
    cables = folder / "cables.csv"
    rows = (
        f"node{node},mlx5_0,r0leaf{leaf},node{node}\n" for leaf, nodes in enumerate(leaves) for node in nodes
    )
    cables.write_text("node,device,switch,switch_port\n" + "".join(rows))
    settings = {"backend": "tcp", "interval": "2s", "probe_timeout": "20s", "cabling_file": cables} | settings
    with routed_cluster(folder, leaves, **settings) as cluster, contextlib.ExitStack() as engines:
        cluster.network.announce()
        for number, agent in cluster.agents.items():
            engines.enter_context(add_gpus(agent))
            agent.sysfs, address = SysfsTree(agent.folder / "sys"), cluster.network.rail_address(number)
            card = {
                "pci_address": "0000:18:00.0",
                "link_layer": "Ethernet",
                "netdev": "rail0",
                "ipv4": address,
            }
            agent.sysfs.add_rdma_device("mlx5_0", **card)
            agent.settings["sysfs"] = agent.sysfs.root
            cluster.network.limit_port(number, sends=200, receives=200)
        yield cluster


def spoil(agent):
    agent.sysfs.set_port_file("mlx5_0", "rate", "200 Gb/sec (2X NDR)")
    for index in range(2):
        agent.gpus.nvml.change(index, power_limit_milliwatts=400_000, vbios_version="96.00.30.00.01")


def wait_until_settled(cluster):
    def rail_names(agent):
        return frozenset(lane["rail"] for lane in agent.status()["lanes"])

    cluster.wait_until_healthy()
    # Each node names its rail after its leaf's subnet, until it has met another leaf.
    wait_for(lambda: len(set(map(rail_names, cluster))) == 1, cluster.logs, timeout=90)
    cluster.wait_until_healthy()
    for agent in cluster:
        agent.wait_for(lambda metrics: metrics.series("neighbor_info"), "its switch")
