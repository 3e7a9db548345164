"""NVIDIA's libnccl is the judge: for each row of settings, its log must show what doctor predicted."""

import re
import sys
from pathlib import Path

import pytest

from ringwatch.probes.backends import nccl
from tests.doctor.support import node_in
from tests.labs.cluster import GpuHardware
from tests.labs.nccl import install_libnccl

pytestmark = pytest.mark.lab

RANKS = Path(__file__).with_name("nccl_ranks.py")
FOR_THE_STAND_IN = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,BOOTSTRAP",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_P2P_LL_THRESHOLD": "0",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_IB_MQP_RETRY_CNT": "0",
}
FALLBACK, WRONG, NO_INTERFACE = "socket_fallback", "nccl_setting_wrong", "no_socket_interface"
BAD_GID = "ib_qp_setup_failed"


def row(causes=(), *, quick=False, **settings):
    """`home`, `chosen` and `etc` are the texts of nccl.conf files. The other keys lack their NCCL_."""
    causes = {causes} if isinstance(causes, str) else set(causes)
    return pytest.param(settings, causes, id=repr(settings), marks=() if quick else pytest.mark.soak)


CHOICES = [
    row(quick=True),
    row(IB_HCA="mlx5_0"),
    row(WRONG, IB_HCA="mlx5_1", quick=True),
    row(WRONG, IB_HCA="mlx5_1:1"),
    row(IB_HCA="=mlx5_1"),
    row(IB_HCA="=mlx5_10:1,mlx5_0:1"),
    row(IB_HCA="mlx5"),
    row(IB_HCA=""),
    row(IB_HCA="=,mlx5_0,,"),
    row(IB_HCA="=mlx5_0:1:0:0"),
    row(IB_HCA="^=mlx5_1"),
    row(WRONG, IB_HCA="^mlx5_1"),
    row(WRONG, IB_HCA="^=mlx5_0,^=mlx5_1"),
    row(WRONG, IB_HCA="mlx5_0, mlx5_10"),
    row(WRONG, IB_HCA="=mlx5_0,mlx5_7"),
    row("ib_port_down", IB_HCA="=mlx5_0,mlx5_2"),
    row([FALLBACK, "ib_port_down"], IB_HCA="=mlx5_2"),
    row([FALLBACK, WRONG], IB_HCA="=^mlx5_0"),
    row(FALLBACK, IB_HCA="mlx5_0:2"),
    row(FALLBACK, IB_HCA="rail0", quick=True),
    row(FALLBACK, IB_HCA="^"),
    row(FALLBACK, IB_DISABLE="1"),
    row(FALLBACK, IB_DISABLE="0x1"),
    row(WRONG, IB_DISABLE="true"),
    row(FALLBACK, NET="socket"),
    row(NET="IB"),
    row(WRONG, NET="IB", IB_HCA="mlx4"),
    row(WRONG, NET="IB", IB_DISABLE="1"),
    row(WRONG, NET="OFI"),
    row(FALLBACK, IBVERBS_LIB=None),
    row(SOCKET_IFNAME="rail1"),
    row(FALLBACK, SOCKET_IFNAME="rail", IB_DISABLE="1"),
    row(FALLBACK, SOCKET_IFNAME="rail2,rail0", IB_DISABLE="1"),
    row(FALLBACK, SOCKET_IFNAME="^eth,lo", IB_DISABLE="1"),
    row(SOCKET_IFNAME="^docker"),
    row(SOCKET_IFNAME="x"),
    row(SOCKET_IFNAME="bond0,eth0"),
    row(NO_INTERFACE, SOCKET_IFNAME="ens3", quick=True),
    row(NO_INTERFACE, SOCKET_IFNAME="=rail"),
    row(NO_INTERFACE, SOCKET_IFNAME="unplugged"),
    row(NO_INTERFACE, SOCKET_IFNAME="docker0", SOCKET_FAMILY="AF_INET6"),
    row(WRONG, SOCKET_IFRAME="rail1"),
    row(COMM_ID="10.81.0.1:29600", SOCKET_IFNAME="eth0"),
    row(NO_INTERFACE, COMM_ID="10.99.0.1:29600"),
    row(home="# NCCL_IB_DISABLE=1\nNCCL_IB_HCA==mlx5_10\r\nNCCL_IB_HCA=mlx5_0"),
    row(home="NCCL_IB_HCA=mlx5_0", IB_HCA="=mlx5_1"),
    row(home="NCCL_IB_HCA=mlx5_0", etc="NCCL_IB_HCA=mlx5_10\nNCCL_SOCKET_IFNAME=rail2", quick=True),
    row(home="NCCL_IB_DISABLE=1", chosen="NCCL_IB_HCA=mlx5_10"),
    row(FALLBACK, etc="NCCL_IB_DISABLE=1"),
    row(WRONG, etc="export NCCL_IB_DISABLE=1"),
    row(WRONG, etc="NCCL_IB_HCA = mlx5_0"),
    row([FALLBACK, WRONG], etc='NCCL_IB_HCA="mlx5_0"'),
    row([NO_INTERFACE, WRONG], etc="NCCL_SOCKET_IFNAME=eth0 # management"),
]
GIDS = [
    row(),
    row(IB_GID_INDEX="3"),
    row(BAD_GID, IB_GID_INDEX="0", quick=True),
    row(BAD_GID, IB_GID_INDEX="2"),
    row(BAD_GID, IB_GID_INDEX="010"),
    row([BAD_GID, WRONG], etc='NCCL_IB_GID_INDEX="3"'),
    row(IB_ROCE_VERSION_NUM="1"),
    row(BAD_GID, IB_ADDR_FAMILY="AF_INET6"),
    row(IB_ADDR_RANGE="10.80.0.0/16"),
    row(BAD_GID, IB_ADDR_RANGE="10.99.0.0/16"),
]


@pytest.fixture(scope="module")
def roce_node(tmp_path_factory):
    """mlx5_0, mlx5_1 and mlx5_10 are active, and mlx5_2 is down."""
    install_libnccl()  # before the test leaves the network that it can be downloaded from
    with node_in(tmp_path_factory.mktemp("node"), rails=3) as node:
        hardware = GpuHardware(node.folder, node.net, 1, rails=3)
        address = hardware.cards["mlx5_2"]
        node.sysfs.set_port_state("mlx5_2", up=False)
        node.sysfs.add_rdma_device("mlx5_10", pci_address="0000:70:00.0", link_layer="Ethernet", ipv4=address)
        hardware.nccl.set_devices(hardware.cards | {"mlx5_10": address}, down=["mlx5_2"])
        node.host.ip(
            "link add docker0 type veth peer name inner",
            *(f"link set {name} addrgenmode none" for name in ("docker0", "inner")),
            *(f"link set {name} up" for name in ("docker0", "inner")),
            "address add 172.17.0.1/16 dev docker0",
            "link add unplugged up type veth peer name loose",
            "address add 10.90.0.1/24 dev unplugged",
        )
        node.shadow("/etc")
        visible = {"CUDA_VISIBLE_DEVICES": hardware.nvml.gpus[0].uuid}
        node.environment |= hardware.environment | FOR_THE_STAND_IN | visible
        yield node


def arrange(node, settings):
    """Write the files, and return the variables."""
    (node.folder / ".nccl.conf").write_bytes(settings.get("home", "").encode())
    (node.folder / "chosen").write_text(settings.get("chosen", ""))
    (node.folder / "etc").write_text(settings.get("etc", ""))
    node.host.run(f"cp {node.folder}/etc /etc/nccl.conf")
    variables = {f"NCCL_{name}": value for name, value in settings.items() if name.isupper()}
    return variables | ({"NCCL_CONF_FILE": node.folder / "chosen"} if "chosen" in settings else {})


def choices_in(log):
    seen = nccl.parse_log(log)
    bootstrap = re.search(r"Bootstrap ?: Using (\w+):", log)
    sockets = re.findall(r"\[\d+\](\w+):", "".join(re.findall(r"NET/Socket : Using(.*)", log)))
    ports = sorted(":".join(each.split(":")[:2]) for each in seen.ib_ports)  # without rail and plane
    devices = {"IB": ports, "Socket": sockets}.get(seen.network, [])
    return {"transport": seen.network or None, "bootstrap": bootstrap and bootstrap[1], "devices": devices}


@pytest.mark.parametrize(("settings", "causes"), CHOICES)
def test_nccl_takes_the_transport_and_the_devices_that_doctor_predicts(roce_node, settings, causes):
    variables = arrange(roce_node, settings)
    verdict = roce_node.doctor(**variables)
    log = roce_node.run(sys.executable, RANKS, 1, **variables).stdout
    predicted = {key: verdict.nccl[key] for key in ("transport", "bootstrap", "devices")}
    if predicted["transport"] == "IB":
        predicted["devices"].sort()
    assert "NCCL " in log
    assert predicted == choices_in(log), log
    assert verdict.causes == causes, verdict


@pytest.mark.parametrize(("settings", "causes"), GIDS)
def test_nccl_takes_the_gid_that_doctor_predicts(roce_node, settings, causes):
    variables = arrange(roce_node, settings | {"IB_HCA": "=mlx5_0"})
    verdict = roce_node.doctor(**variables)
    log = roce_node.run(sys.executable, RANKS, 2, **variables).stdout
    used = {int(index) for index in re.findall(r"mtu \d+ GID (\d+) \(", log)}
    assert used == {verdict.nccl["gid_indexes"]["mlx5_0:1"]}, log
    assert verdict.causes == causes, verdict


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        row(FALLBACK, IB_HCA="rail0", quick=True),
        row(NO_INTERFACE, SOCKET_IFNAME="ens3"),
        row(WRONG, IB_HCA="^=mlx5_0,^=mlx5_1"),
        row(WRONG, IB_HCA="mlx5_1"),
        row(BAD_GID, IB_HCA="=mlx5_0", IB_GID_INDEX="7"),
    ],
)
def test_the_fix_can_be_pasted(roce_node, settings, causes):
    variables = arrange(roce_node, settings)
    fix = roce_node.doctor(**variables).commands(*causes)
    after = roce_node.doctor(after=fix, **variables)
    assert (after.status, after.nccl["transport"]) == (0, "IB"), after
