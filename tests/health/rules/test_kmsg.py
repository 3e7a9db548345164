"""From lines in the kernel log to findings, through the real collector."""

import time

import msgspec
import pytest

from ringwatch.collectors.kmsg import KmsgCollector
from ringwatch.model.catalogue.kernel import WARNING_SECONDS
from ringwatch.model.gpu import Gpu, GpuCheckpoint, GpuReading
from ringwatch.model.network import Interface, NetdevReading, RdmaPort, RdmaReading
from ringwatch.model.pci import CardState, PciCard, PciDevice, PciReading
from tests.health.support import KMSG_RULES, Bench
from tests.labs import support
from tests.labs.kmsg import KernelLog, aer, mlx5, sxid, xid

GPU, OTHER_GPU, CARD = "0000:9b:00.0", "0000:ab:00.0", "0000:9c:00.0"
ROOT, SWITCH, GPU_PORT, CARD_PORT = "0000:97:01.0", "0000:98:00.0", "0000:99:00.0", "0000:99:01.0"
STILLBORN, EXCLUDED, VF = "0000:c1:00.0", "0000:d1:00.0", "0000:9c:00.2"
NODE = {
    "rdma": RdmaReading(ports=(RdmaPort(device="mlx5_0", port=1, pci_address=CARD),)),
    "netdev": NetdevReading(
        interfaces=(
            Interface(name="ib0", index=2, up=True, mtu_bytes=4092, pci_address=CARD),
            Interface(name="ib0v0", index=3, up=False, mtu_bytes=4092, pci_address=VF, virtual_function=True),
        )
    ),
    "pci": PciReading(
        gpus=(PciDevice(address=GPU, bridges=(ROOT, SWITCH, GPU_PORT)),),
        cards=(
            PciCard(address=CARD, bridges=(ROOT, SWITCH, CARD_PORT), state=CardState.PRESENT),
            PciCard(address=STILLBORN, state=CardState.NOT_STARTED),
            PciCard(address=EXCLUDED, state=CardState.EXCLUDED),
        ),
    ),
}
DRIVER_LOADED = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  595.45.04"
FIRMWARE_DIED = "device's health compromised - reached miss count"
COMMAND_TIMED_OUT = "ACCESS_REG(0x805) timeout. Will cause a leak of a command resource"
TX_TIMEOUT = f"mlx5_core {CARD} ib0: TX timeout detected"


def action_changed(before, after):
    names = ["None", "GPU Reset Required", "Node Reboot Required", "Drain P2P", "Drain and Reset"]
    old, new = (f"{n:#x} ({[*names, 'Recover IMEX Domain'][n]})" for n in (before, after))
    return xid(GPU, 154, f"GPU recovery action changed from {old} to {new}")


def teardown(cause):
    return xid(GPU, 45, f"pid=5120, name=python3, Ch 00000001 caused by previous Xid {cause}")


def dpc(address):
    return f"pcieport {address}: DPC: containment event, status:0x1f01 source:0x0000"


def aer_status(bits, mask=0):
    return f"nvidia {GPU}: AER: aer_status: {bits:#010x}, aer_mask: {mask:#010x}"


# A line, its cause and device, and a line that shows the repair.
FATAL = [
    (xid(GPU, 79), "xid_fatal", "GPU-a", DRIVER_LOADED),
    (f"NVRM: GPU {GPU}: GPU has fallen off the bus.", "xid_fatal", "GPU-a", DRIVER_LOADED),
    (action_changed(0, 1), "xid_fatal", "GPU-a", action_changed(1, 0)),
    (teardown(149), "xid_fatal", "GPU-a", DRIVER_LOADED),
    (dpc(GPU_PORT), "pcie_errors", "GPU-a", f"pcieport {GPU_PORT}: AER: device recovery successful"),
    (sxid(20034, "Fatal, Link 30 LTSSM Fault Up"), "sxid_fatal", "", DRIVER_LOADED),
    (mlx5(CARD, FIRMWARE_DIED), "nic_firmware_fault", "mlx5_0", mlx5(CARD, "health recovery succeeded")),
    (
        mlx5(STILLBORN, FIRMWARE_DIED),
        "nic_firmware_fault",
        "",
        mlx5(STILLBORN, "firmware version: 28.41.1000"),
    ),
    (
        mlx5(CARD, COMMAND_TIMED_OUT),
        "nic_firmware_fault",
        "mlx5_0",
        mlx5(CARD, "Command completion arrived after timeout (entry idx = 0)."),
    ),
    (
        aer(CARD, "Uncorrected (Fatal)"),
        "pcie_errors",
        "mlx5_0",
        f"pcieport {CARD_PORT}: AER: device recovery successful",
    ),
]
WARNINGS = [
    (xid(GPU, 94), "xid_warning", "GPU-a"),
    (xid(GPU, 999), "xid_warning", "GPU-a"),
    (sxid(20009, "Non-fatal, Link 04 RX Short Error Rate"), "sxid_warning", ""),
    (mlx5(CARD, "Port module event[error]: module 0, Cable error, Bus stuck"), "nic_module_fault", "mlx5_0"),
    (teardown(145), "xid_warning", "GPU-a"),
    (mlx5(CARD, "ACCESS_REG(0x805) canceled on out of queue timeout."), "nic_firmware_fault", "mlx5_0"),
    (f"pcieport {GPU_PORT}: AER: device recovery failed", "pcie_errors", "GPU-a"),
    (TX_TIMEOUT, "nic_tx_timeout", "ib0"),
    (aer(GPU_PORT, "Uncorrected (Non-Fatal)"), "pcie_errors", "GPU-a"),
    (aer(ROOT, "Uncorrected (Non-Fatal)"), "pcie_errors", ""),
]
each_fatal = pytest.mark.parametrize(("line", "cause", "device", "repair"), FATAL, ids=[x[1] for x in FATAL])
each_warning = pytest.mark.parametrize(("line", "cause", "device"), WARNINGS, ids=[x[1] for x in WARNINGS])


def gpus(other_joules=9e6, **first):
    one = Gpu(index=0, uuid="GPU-a", pci_address=GPU, **{"energy_joules": 9e6, **first})
    return GpuReading(
        gpus=(one, Gpu(index=1, uuid="GPU-b", pci_address=OTHER_GPU, energy_joules=other_joules))
    )


class Node:
    def __init__(self, log):
        self.log = log
        self.gpus = gpus()
        self.bench = Bench(KMSG_RULES, **NODE)
        self.collector = KmsgCollector(log.path, lambda: self.gpus)

    async def look(self, *lines, later=0):
        """Log the lines, and return each finding's cause, device and severity."""
        self.log.print(*lines, uptime=time.monotonic())
        self.bench.uptime += later
        self.bench.look(kmsg=await self.collector.read(), gpu=self.gpus, time=time.time() + later)
        return {(each.cause, each.device, each.severity) for each in self.bench.engine.findings()}

    async def restart(self):
        await self.collector.close()
        saved = msgspec.json.encode(self.collector.checkpoints())
        self.collector = KmsgCollector(self.log.path, lambda: self.gpus)
        self.collector.restore(msgspec.json.decode(saved, type=dict[str, GpuCheckpoint]))
        self.bench.restart()

    @property
    def evidence(self):
        [finding] = self.bench.engine.findings()
        return finding.evidence


@pytest.fixture
async def node(tmp_path, caplog):
    node = Node(KernelLog(tmp_path / "kmsg"))
    yield node
    await node.collector.close()
    assert not caplog.get_records("call")  # the engine logs a rule that raises


@each_fatal
async def test_a_fatal_event_is_critical_at_once_and_until_its_repair(node, line, cause, device, repair):
    found = {(cause, device, "critical")}
    assert await node.look(line) == found
    assert await node.look(later=10 * WARNING_SECONDS) == found
    assert await node.look(repair) == set()
    await node.restart()
    assert await node.look() == set()
    assert await node.look(line) == found


@each_fatal
async def test_a_fatal_event_outlasts_a_restart_and_the_ring(node, line, cause, device, repair):
    found = await node.look(line)
    node.log.overwrite()
    await node.restart()
    assert await node.look() == found == {(cause, device, "critical")}
    assert await node.look(repair) == set()


@each_fatal
async def test_a_cleared_event_stays_cleared_until_it_happens_again(node, line, cause, device, repair):
    found = await node.look(line)
    node.bench.clear(cause, device)
    assert await node.look() == set()
    await node.restart()
    assert await node.look() == set()
    assert await node.look(line) == found
    assert await node.look(repair) == set()


@each_fatal
async def test_a_first_start_finds_only_what_is_unrepaired(node, line, cause, device, repair):
    node.log.print(line, repair, xid(OTHER_GPU, 48), uptime=0)
    assert await node.look(later=10 * WARNING_SECONDS) == {("xid_fatal", "GPU-b", "critical")}


@each_warning
async def test_a_warning_lasts_an_hour_and_a_restart_does_not_renew_it(node, line, cause, device):
    found = {(cause, device, "warning")}
    assert await node.look(line) == found
    assert await node.look(later=WARNING_SECONDS / 2) == found
    assert await node.look(later=WARNING_SECONDS + 1) == set()
    await node.restart()
    assert await node.look(later=WARNING_SECONDS + 1) == set()


async def test_a_healthy_node_is_quiet(node):
    lines = [
        *(xid(GPU, code) for code in (13, 31, 43, *[45] * 1000)),
        *(xid(GPU, code) for code in (39, 83, 106, 126)),
        teardown(31),
        dpc("0000:01:00.0"),  # a disk was pulled
        f"pcieport {GPU_PORT}: DPC: enabled with IRQ 34",
        f"pcieport {GPU_PORT}: DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+",
        xid(GPU, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 02"),
        sxid(22013, "Non-fatal, Link 12 Minion Link DLREQ interrupt"),
        mlx5(CARD, "Detected insufficient power on the PCIe slot (27W)."),
        mlx5(CARD, "Port module event: module 0, Cable unplugged"),
        mlx5(VF, FIRMWARE_DIED),  # as a pod is torn down
        mlx5(EXCLUDED, FIRMWARE_DIED),
        aer("0000:01:00.0", "Uncorrected (Fatal)"),  # a disk
        *[aer(GPU, "Corrected")] * 500,  # history
    ]
    assert await node.look(*lines) == set()
    assert await node.look(aer(GPU, "Corrected")) == set()


async def test_a_virtual_function_is_not_blamed_before_the_bus_is_read(node):
    node.bench = Bench(KMSG_RULES, **NODE | {"pci": None})
    found = await node.look(mlx5(VF, FIRMWARE_DIED), mlx5(CARD, FIRMWARE_DIED))
    assert found == {("nic_firmware_fault", "mlx5_0", "critical")}


async def test_real_logs(node):
    captures = support.third_party_data("gpu")
    node.log.append((captures / "kmsg-no-errors.log").read_text())
    assert await node.look() == set()
    lines = (captures / "dmesg-xid-119.log").read_text().splitlines()
    assert await node.look(*(line.partition("] ")[2] for line in lines)) == {
        ("xid_fatal", "GPU-a", "critical")
    }
    assert "Xid 119 (the GSP firmware did not answer), 5 times" in node.evidence


async def test_the_evidence_quotes_the_earliest_lines_and_counts_the_rest(node):
    await node.look(*(xid(GPU, code) for code in (62, 45, 119, 48, 79, 120)))
    assert node.evidence.startswith(f"{GPU}: Xid 62 (the management controller halted), at 20")
    assert node.evidence.endswith(f'UTC: "{xid(GPU, 48)}"; and 2 more')


async def test_an_xid_moves_to_its_gpu_once_nvml_names_it(node):
    node.gpus = None
    assert await node.look(xid(GPU, 79)) == {("xid_fatal", "", "critical")}
    node.gpus = gpus()
    assert await node.look() == {("xid_fatal", "GPU-a", "critical")}
    node.bench.clear("xid_fatal", "GPU-a")
    assert await node.look() == set()


async def test_a_finding_stands_while_the_log_is_unreadable(node):
    await node.look(xid(GPU, 79))
    assert [finding.cause for finding in node.bench.look()] == ["xid_fatal"]


@pytest.mark.parametrize(
    ("before", "after", "is_reset"),
    [
        ({}, {"energy_joules": 700}, True),
        ({"recovery_action": "reset"}, {"recovery_action": "none"}, True),
        ({"recovery_action": "none"}, {"recovery_action": "none", "energy_joules": 700}, True),
        ({"recovery_action": "none"}, {"recovery_action": "none"}, False),
        ({}, {"recovery_action": "reboot", "energy_joules": 700}, False),
        ({"recovery_action": "drain P2P"}, {"recovery_action": "none"}, False),
        ({"recovery_action": "IMEX recovery"}, {"recovery_action": "none"}, False),
        ({"recovery_action": "reset"}, {"recovery_action": "IMEX recovery"}, True),
        ({}, {"energy_joules": 8.9e6}, False),
        ({}, {"energy_joules": None}, False),
    ],
)
@pytest.mark.parametrize("agent_stops", [False, True])
async def test_a_reset_clears_the_xids_of_that_gpu_for_good(node, before, after, is_reset, agent_stops):
    node.gpus = gpus(**before)
    both = await node.look(xid(GPU, 48), xid(OTHER_GPU, 48))
    node.gpus = None  # a hold
    assert await node.look() == both
    if agent_stops:
        await node.restart()
    node.gpus = gpus(**after)
    expected = {("xid_fatal", "GPU-b", "critical")} if is_reset else both
    assert await node.look() == expected
    await node.restart()
    assert await node.look() == expected


@pytest.mark.parametrize(("action", "is_reset"), [("none", True), ("reset", False), (None, False)])
async def test_a_first_start_sees_that_the_reset_which_the_driver_asked_for_was_done(node, action, is_reset):
    node.log.print(xid(GPU, 119), action_changed(0, 1), xid(GPU, 119), uptime=0)
    node.gpus = gpus(recovery_action=action)
    assert await node.look() == (set() if is_reset else {("xid_fatal", "GPU-a", "critical")})


async def test_a_reading_from_before_the_driver_asked_for_a_reset_is_no_reset(node):
    node.gpus = None
    await node.look()
    node.gpus = gpus(recovery_action="none")
    assert await node.look(action_changed(0, 1)) == await node.look() == {("xid_fatal", "GPU-a", "critical")}


async def test_the_checkpoints_of_a_working_node_do_not_change_with_each_reading(node):
    await node.look("eth0: link up")
    saved = node.collector.checkpoints()
    node.gpus = gpus(energy_joules=9.5e6)
    await node.look("eth0: link down", xid(GPU, 13))
    assert node.collector.checkpoints() == saved != {}


async def test_an_xid_that_may_have_followed_the_reset_stays(node):
    await node.look()
    node.gpus = None
    found = await node.look(xid(GPU, 48))
    node.gpus = gpus(energy_joules=700)
    assert await node.look() == found != set()


async def test_a_switch_is_reset_with_all_of_the_gpus(node):
    found = await node.look(sxid(23001, "Fatal, egress DST-VC credit overflow"))
    node.gpus = gpus(energy_joules=700)
    assert await node.look() == found != set()
    node.gpus = gpus(energy_joules=800, other_joules=700)
    assert await node.look() == set()


async def test_a_late_answer_does_not_excuse_dead_firmware(node):
    late = "Command completion arrived after timeout (entry idx = 0)."
    await node.look(*(mlx5(CARD, text) for text in (FIRMWARE_DIED, COMMAND_TIMED_OUT, late)))
    assert FIRMWARE_DIED in node.evidence
    assert COMMAND_TIMED_OUT not in node.evidence


async def test_a_new_module_clears_the_fault_of_the_old_one(node):
    assert await node.look(mlx5(CARD, "Port module event[error]: module 0, Cable error, Bus stuck"))
    assert await node.look(mlx5(CARD, "Port module event: module 0, Cable plugged")) == set()


async def test_repeated_tx_timeouts_are_critical_while_they_repeat(node):
    severities = [{severity for *_, severity in await node.look(TX_TIMEOUT)} for _ in range(3)]
    assert severities == [{"warning"}, {"warning"}, {"critical"}]
    assert await node.look(later=1200) == {("nic_tx_timeout", "ib0", "warning")}


async def test_corrected_pcie_errors_warn_while_they_pour_in(node):
    assert await node.look(aer(CARD, "Corrected")) == set()
    assert await node.look(*[aer(CARD, "Corrected")] * 100) == {("pcie_errors", "mlx5_0", "warning")}
    assert node.evidence == f"{CARD}: 100 corrected PCIe errors in 15 s"
    assert await node.look(later=1200) == set()


async def test_corrected_errors_that_firmware_reports_count_too(node):
    assert await node.look(aer_status(0x1)) == set()
    assert await node.look(*[aer_status(0x1)] * 100) == {("pcie_errors", "GPU-a", "warning")}
    assert node.evidence == f"{GPU}: 100 corrected PCIe errors in 15 s"


@pytest.mark.parametrize(
    ("bits", "mask", "severity"), [(0x20, 0, "critical"), (0x4000, 0, "warning"), (0x4020, 0x20, "warning")]
)
async def test_an_uncorrected_error_that_firmware_reports_is_graded_by_its_bits(node, bits, mask, severity):
    found = await node.look(aer_status(bits, mask), f"nvidia {GPU}: AER: aer_uncor_severity: 0x00462030")
    assert found == {("pcie_errors", "GPU-a", severity)}
    assert [event.count for event in (await node.collector.read()).events] == [1]


@pytest.mark.parametrize("action", [3, 5], ids=["Drain P2P", "IMEX"])
async def test_an_action_that_needs_no_reset_warns_while_it_lasts_and_its_end_repairs_nothing(node, action):
    assert await node.look(action_changed(0, action)) == {("xid_warning", "GPU-a", "warning")}
    assert await node.look(action_changed(action, 0)) == set()
    fatal = xid(GPU, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x025001c6 0x00000000)")
    found = await node.look(fatal, action_changed(0, action), action_changed(action, 0))
    assert found == {("xid_fatal", "GPU-a", "critical")}


async def test_a_teardown_adds_nothing_to_an_xid_whose_own_line_is_in_the_log(node):
    ignored = xid(GPU, 149, "NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x026001c6 0x00000000)")
    assert await node.look(ignored, teardown(149)) == {("xid_warning", "GPU-a", "warning")}


async def test_a_load_of_the_driver_does_not_repair_what_it_found_itself(node):
    loading = "nvidia-nvlink: Nvlink Core is being initialized, major device number 510"
    fallen = f"NVRM: The NVIDIA GPU {GPU}\\x0aNVRM: fallen off the bus and is not responding to commands."
    found = await node.look(xid(OTHER_GPU, 48), loading, fallen, DRIVER_LOADED)
    assert found == {("xid_fatal", "GPU-a", "critical")}
    assert await node.look(loading, DRIVER_LOADED) == set()
