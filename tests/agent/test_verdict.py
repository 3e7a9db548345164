"""A broken node never passes: not `probe`, not the prolog, and not after a reboot."""

import json
import subprocess

import pytest

from tests.labs.agent import RINGWATCH, TOKEN, Agent, ringwatch
from tests.labs.cluster import loopback_cluster
from tests.labs.kmsg import KernelLog, xid
from tests.labs.nvml import NvmlLab, h100
from tests.labs.support import REPOSITORY, wait_for
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab


def give_gpus(agent, count):
    agent.nvml = NvmlLab(agent.folder / "nvml")
    agent.nvml.set_gpus([h100(index) for index in range(count)])
    agent.environment |= agent.nvml.environment | {"LD_LIBRARY_PATH": agent.nvml.library_dir}


def command(agent, *words):
    return ringwatch(*words, "--agent", agent.address, RINGWATCH_TOKEN=TOKEN)


def prolog(agent):
    (agent.folder / "token").write_text(TOKEN)
    variables = {
        "SLURMD_NODENAME": agent.name,
        "SLURM_JOB_ID": "7",
        "RINGWATCH": RINGWATCH,
        "RINGWATCH_AGENT": agent.address,
        "RINGWATCH_PROBE_TOKEN_FILE": agent.folder / "token",
        "LOG": agent.folder / "prolog.log",
    }
    return subprocess.run([REPOSITORY / "deploy/slurm/prolog.sh"], env=variables, check=False).returncode


def fall_off_the_bus(agent):
    KernelLog(agent.folder / "kmsg").print(
        xid(agent.nvml.gpus[0].pci_address, 79, "GPU has fallen off the bus.")
    )
    wait_for(lambda: agent.findings("xid_fatal") or agent.findings("gpu_lost"), lambda: agent.log)


def test_a_gpus_fault_fails_its_node_unless_most_peers_have_it_too(tmp_path):
    cluster = loopback_cluster(tmp_path, 3, max_probe_bytes="64GiB")
    for agent in cluster:
        give_gpus(agent, 1)
    with cluster:
        cluster.wait_until_healthy()
        fall_off_the_bus(cluster[2])
        result = command(cluster[1], "probe")
        assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "2 of 3 nodes passed, 1 faulty.")
        assert [prolog(cluster[number]) for number in (1, 2)] == [0, 1]
        wait_for(lambda: "This node is unfit for jobs" in command(cluster[2], "status").stdout, cluster.logs)

        for number in (1, 3):
            fall_off_the_bus(cluster[number])
        result = command(cluster[1], "probe")
        assert (result.returncode, result.stdout.splitlines()[-1]) == (3, "0 of 3 nodes passed, 3 unknown.")
        assert prolog(cluster[2]) == 0


def reboot(agent):
    """To the agent, a boot is the ID in its state file."""
    agent.stop()
    file = agent.settings["state_dir"] / "state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"boot_id": "an earlier boot"}))


def test_a_node_without_peers_misses_what_it_had_before_a_reboot(tmp_path):
    agent = Agent(tmp_path, environment={"RINGWATCH_TOKEN": TOKEN}, backend="none")
    give_gpus(agent, 3)
    sysfs, (first, second, third) = SysfsTree(tmp_path / "sys"), agent.nvml.gpus
    sysfs.add_rdma_device("mlx5_0", pci_address="0000:0c:00.0")
    with agent:
        agent.wait_for(lambda m: len(m.series("gpu_info")) == 3 and m.value("rdma_port_up"), "its parts")
        reboot(agent)
        agent.nvml.set_gpus([first, second])
        sysfs.set_port_state("mlx5_0", up=False)
        agent.start()
        wait_for(lambda: set(agent.status()["awaited"]) == {third.uuid, "mlx5_0"}, lambda: agent.log)
        assert command(agent, "status").returncode == 3

        (finding,) = wait_for(lambda: agent.findings("gpu_lost"), lambda: agent.log, timeout=3 * 60)
        assert (finding["severity"], finding["device"]) == ("critical", third.uuid)
        assert command(agent, "probe").returncode == 1
        reboot(agent)
        assert agent.start().findings("gpu_lost")

        sysfs.set_port_state("mlx5_0", up=True)
        assert command(agent, "clear", "gpu_lost").returncode == 0
        reboot(agent)
        agent.start()
        wait_for(lambda: agent.status()["fitness"]["fit"], lambda: agent.log)
