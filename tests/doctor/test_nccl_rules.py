"""What the lab's one NCCL cannot judge: older releases, InfiniBand, pods and plugins."""

from ipaddress import ip_interface

import pytest

from ringwatch.config import nccl
from ringwatch.config.nccl import NEWEST
from ringwatch.doctor.check import CheckStatus
from ringwatch.doctor.nccl.interfaces import SocketAddress
from ringwatch.doctor.nccl.network import NcclNetwork, network_checks
from ringwatch.doctor.nccl.ports import read_ports
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.doctor.rendezvous import endpoints_of, is_multi_node
from ringwatch.doctor.software import NetworkLibraries
from tests.labs.sysfs import H100_INFINIBAND, SysfsTree

ETH0 = SocketAddress("eth0", ip_interface("10.0.0.1/24"))


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "SYSTEM_FILE", tmp_path / "nccl.conf")
    return SysfsTree(tmp_path / "sys")


def network_of(tree, version=NEWEST, *, addresses=(ETH0,), libraries=None, **environment):
    ports = read_ports(tree.root)
    libraries = libraries or NetworkLibraries(opened=tuple(port.device for port in ports))
    return NcclNetwork(Variables(environment, version), list(addresses), None, ports, libraries)


def checks_of(network, gpus=8):
    checks = network_checks(network, {}, {}, gpus=gpus, gpu_job=True)
    return {check.name: check for check in checks if check.name != "Locked memory"}


def findings_of(network, gpus=8):
    return [finding for check in checks_of(network, gpus).values() for finding in check.findings]


def add_roce(tree, number=0, ipv4="10.1.0.1", **options):
    address = f"0000:1{number}:00.0"
    tree.add_rdma_device(f"mlx5_{number}", pci_address=address, link_layer="Ethernet", ipv4=ipv4, **options)


def test_before_2_21_nccl_takes_gid_0_and_must_be_told_better(tree):
    add_roce(tree)
    assert findings_of(network_of(tree, (2, 21, 5))) == []
    (finding,) = findings_of(network_of(tree, (2, 20, 5)))
    assert finding.cause == "ib_qp_setup_failed"
    assert finding.fix.endswith("export NCCL_IB_GID_INDEX=3")


def test_a_roce_port_without_an_address_is_left_out(tree):
    add_roce(tree)
    add_roce(tree, 1, ipv4=None)
    (finding,) = findings_of(network_of(tree))
    assert finding.device == "mlx5_1"
    assert finding.fix.endswith("export NCCL_IB_HCA='=mlx5_0:1'")


def test_before_2_28_nccl_takes_an_interface_that_is_down(tree):
    addresses = [SocketAddress("ib0", ip_interface("10.2.0.1/24"), running=False), ETH0]
    assert network_of(tree, (2, 28, 3), addresses=addresses).plan.bootstrap == ETH0
    (finding,) = findings_of(network_of(tree, (2, 27, 7), addresses=addresses))
    assert "ib0 (10.2.0.1), which is down" in finding.evidence


def test_before_2_30_7_a_windows_line_end_is_part_of_the_value(tree):
    nccl.SYSTEM_FILE.write_bytes(b"NCCL_SOCKET_IFNAME=eth0\r\n")
    assert findings_of(network_of(tree)) == []
    findings = findings_of(network_of(tree, (2, 27, 7)))
    assert {each.cause for each in findings} == {"nccl_setting_wrong", "no_socket_interface"}
    assert all("nccl.conf, line 1" in each.evidence for each in findings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", None])
def test_a_file_that_nccl_cannot_make_out_is_named(tree, tmp_path, encoding):
    chosen = tmp_path / "chosen.conf"
    if encoding:
        chosen.write_text("NCCL_SOCKET_IFNAME=ens3\n", encoding)
    (finding,) = findings_of(network_of(tree, NCCL_CONF_FILE=str(chosen)))
    assert finding.evidence.startswith("NCCL ignores")
    assert str(chosen) in finding.evidence


def test_infiniband_ignores_the_gid_index_and_a_storage_bond_is_only_a_note(tree):
    tree.h100_node()
    assert findings_of(network_of(tree, NCCL_IB_GID_INDEX="7", NCCL_IB_HCA="^mlx5_bond")) == []
    (finding,) = findings_of(network_of(tree))
    assert finding.severity == "info"
    assert finding.fix.endswith("='=" + ",".join(f"{name}:1" for name in H100_INFINIBAND) + "'")
    assert findings_of(network_of(tree), gpus=16)[0].severity == "warning"


def test_a_pod_uses_the_devices_that_it_was_given(tree):
    add_roce(tree)
    add_roce(tree, 1)
    given = NetworkLibraries(opened=("mlx5_1",))
    assert findings_of(network_of(tree, libraries=given)) == []
    (finding,) = findings_of(network_of(tree, libraries=given, NCCL_IB_HCA="mlx5_0"))
    assert finding.cause == "socket_fallback"
    assert "only mlx5_1 can be opened" in finding.evidence


def test_sockets_are_no_fallback_where_nobody_meant_rdma(tree):
    add_roce(tree, driver="ice")
    add_roce(tree, 1, up=False)
    without_verbs = NetworkLibraries(error="libibverbs.so.1: cannot open shared object file")
    assert findings_of(network_of(tree, libraries=without_verbs)) == []
    (finding,) = findings_of(network_of(tree, libraries=without_verbs, NCCL_IB_HCA="mlx5_0"))
    assert "libibverbs1" in finding.fix


def test_naming_a_card_in_a_container_that_has_none_is_a_fallback(tree):
    assert [each.cause for each in findings_of(network_of(tree, NCCL_IB_HCA="mlx5"))] == ["socket_fallback"]
    assert findings_of(network_of(tree, NCCL_IB_HCA="mlx5", NCCL_IB_DISABLE="1")) == []


def test_a_plugins_choice_is_not_guessed(tree):
    network = network_of(tree, libraries=NetworkLibraries(plugin="/opt/libnccl-net.so"), NCCL_NET="OFI")
    assert checks_of(network)["NCCL transport"].status is CheckStatus.NOT_CHECKED
    assert findings_of(network) == []


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"WORLD_SIZE": "8"}, False),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8", "NNODES": "many"}, False),
        ({"PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:1,10.0.0.1:2"}, False),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, True),
        ({"PADDLE_NNODES": "1:4"}, True),
        ({"PADDLE_TRAINERS": "10.0.0.1,10.0.0.2", "PADDLE_PORT": "6170"}, True),
        ({"NODE_RANK": "1"}, True),
    ],
)
def test_whether_a_job_has_several_nodes(environment, expected):
    assert is_multi_node(environment) is expected


def test_an_etcd_on_this_machine_is_not_in_the_jobs_way():
    assert [each.ours for each in endpoints_of({"PADDLE_MASTER": "etcd://10.0.0.1:2379"})] == [False]


def test_endpoints_in_each_spelling():
    environment = {
        "MASTER_ADDR": "fd00::1",
        "PADDLE_MASTER": "etcd://a:2379",
        "PADDLE_TRAINER_ENDPOINTS": "[::1]:7,",
    }
    assert list(map(str, endpoints_of(environment))) == ["[fd00::1]:29500", "a:2379", "[::1]:7"]
