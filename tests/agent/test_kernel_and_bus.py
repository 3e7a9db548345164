"""Findings from the kernel log and the PCI bus, as an operator sees them across restarts of the agent."""

import json
import signal

import pytest

from ringwatch.model.catalogue.bus import NIC_DEAD
from tests.labs import roce
from tests.labs.agent import Agent, ringwatch
from tests.labs.kmsg import USER_PRIORITY, KernelLog, mlx5, xid
from tests.labs.pci import PciLab
from tests.labs.roce_cluster import GuestAgent
from tests.labs.sysfs import SysfsTree

pytestmark = pytest.mark.lab

GPU, UUID = "0000:9b:00.0", "GPU-5ca1ab1e-0000-4000-8000-000000000003"
CARD = "0000:5c:00.0"


def findings_once(agent, condition, what):
    metrics = agent.wait_for(lambda metrics: condition(metrics) and metrics, what)
    return metrics.labels("finding", "cause", "severity", "device")


def findings_after_a_restart(agent):
    agent.restart()
    return findings_once(agent, lambda m: m.value("collector_success", collector="kmsg"), "the log")


def let_time_pass(state_file, cause):
    """Spares the test the cause's patience."""
    state = json.loads(state_file.read_text())
    for symptom in state["rules"][cause.name]["symptoms"].values():
        symptom["since"] -= cause.grace_period
    state_file.write_text(json.dumps(state))


def test_a_fatal_event_outlasts_the_agent_and_the_ring_until_it_is_cleared(tmp_path):
    SysfsTree(tmp_path / "sys").add_rdma_device("mlx5_0", pci_address=CARD)
    log = KernelLog(tmp_path / "kmsg")
    with Agent(tmp_path, disable_collectors="gpu") as agent:
        agent.wait_for(lambda metrics: metrics.value("rdma_port_up"), "the card")
        log.print(mlx5(CARD, "Fatal error 1 detected"), priority=USER_PRIORITY)
        log.print(f"NVRM: GPU at PCI:0000:9b:00: {UUID}", xid(GPU, 13), xid(GPU, 79))
        found = findings_once(agent, lambda m: m.value("gpu_xid_errors_total", xid="79"), "the Xid")
        assert found == {("xid_fatal", "critical", UUID)}

        log.overwrite()
        assert findings_after_a_restart(agent) == found
        assert "Xid 79 (the GPU fell off the bus), at " in agent.findings()[0]["evidence"]

        log.print(mlx5(CARD, "Fatal error 1 detected"))
        agent.wait_for(lambda m: m.value("finding", cause="nic_firmware_fault", device="mlx5_0"), "the fault")
        for cause in ("xid_fatal", "nic_firmware_fault"):
            assert ringwatch("clear", cause, "--agent", agent.address).returncode == 0
        assert findings_after_a_restart(agent) == set()


def test_a_card_that_is_dead_on_the_bus(tmp_path):
    bus = PciLab(SysfsTree(tmp_path / "sys"))
    bus.tree.add_rdma_device("mlx5_0", pci_address=CARD)
    bus.remove_devices(CARD)
    with Agent(tmp_path, disable_collectors="gpu") as agent:
        agent.wait_for(lambda metrics: metrics.value("pci_card_info", state="not_started"), "the symptom")
        agent.stop()
        let_time_pass(tmp_path / "state/state.json", NIC_DEAD)
        agent.start().wait_for(lambda metrics: metrics.value("finding", cause="nic_dead"), "the finding")
        assert CARD in agent.findings("nic_dead")[0]["evidence"]
        bus.tree.add_rdma_device("mlx5_0", pci_address=CARD)
        assert findings_once(agent, lambda m: m.value("pci_card_info", state="present"), "the card") == set()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_real_kernels_log_is_overrun_but_not_forged(tmp_path):
    flood = f'for line in $(seq 3000); do echo "<7>{"x" * 500}"; done > /dev/kmsg'
    forge = f'echo "<2>{xid(GPU, 79)}" > /dev/kmsg'
    with roce.boot(tmp_path, devices=0) as guest:
        guest.run("echo on > /proc/sys/kernel/printk_devkmsg")
        with GuestAgent(guest, "node", kmsg="/dev/kmsg", collect_interval="2s") as agent:
            agent.wait_for(lambda metrics: metrics.value("kmsg_missed_records_total") == 0, "the log")
            agent.process.send_signal(signal.SIGSTOP)
            guest.run(f"{flood}; {forge}")
            agent.process.send_signal(signal.SIGCONT)
            agent.wait_for(lambda metrics: metrics.value("kmsg_missed_records_total") > 1000, "the overrun")
            metrics = agent.metrics()
            assert metrics.value("collector_success", collector="kmsg") == 1
            assert metrics.value("collector_success", collector="pci") == 1
            assert metrics.value("gpu_xid_errors_total") is None
            assert "Xid" in guest.run("dmesg | tail")
