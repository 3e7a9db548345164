"""What `rdma` probes take from the jobs' NCCL variables, and which GID they send from."""

import pytest

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.config import nccl
from ringwatch.config.settings import Settings
from ringwatch.model.node import Nic
from ringwatch.probes.backends.rdma import RdmaBackend
from ringwatch.topology.rails import Rail
from tests.labs.sysfs import SysfsTree


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(nccl, "SYSTEM_FILE", tmp_path / "nccl.conf")
    tree = SysfsTree(tmp_path)
    tree.add_rdma_device("roce", pci_address="0000:18:00.0", link_layer="Ethernet", netdev="ens1")
    return tree


async def probe_on(tree, *, known_subnet="", subnet=None, **settings):
    """The lane, and the worker's settings."""
    settings = Settings(sysfs=tree.root, **settings)
    (port,) = (await RdmaCollector(tree.root, 30, traffic=nccl.job_traffic(settings)).read()).ports
    nic = Nic(device="roce", port=1, netdev=port.netdev, subnet=known_subnet)
    rail, driver = (
        Rail(name="r", matched_by="setting", nic=nic, port=port, subnet=subnet),
        RdmaBackend(settings),
    )
    return driver.lane(rail), driver.launch([rail]).lanes["r"]


async def test_settings_win_over_the_environment_and_that_over_the_files(tree, monkeypatch):
    (tree.root / "nccl.conf").write_text("NCCL_IB_TC=1\nNCCL_IB_SL=1\nNCCL_IB_PKEY=1\n")
    (tree.root / ".nccl.conf").write_text("NCCL_IB_TC=2\nNCCL_IB_SL=2\n")
    monkeypatch.setenv("NCCL_IB_TC", "0x29")
    for settings, traffic_class in (
        ({}, 41),
        ({"nccl_env": {"NCCL_IB_TC": "106"}}, 106),
        ({"nccl_env": {"NCCL_IB_TC": "106"}, "traffic_class": 0}, 0),
        ({"nccl_env": {"NCCL_IB_TC": "999"}}, 0),
    ):
        _, worker = await probe_on(tree, **settings)
        assert (worker["traffic_class"], worker["service_level"], worker["pkey_index"]) == (
            traffic_class,
            2,
            1,
        )


@pytest.mark.parametrize(
    ("options", "address", "fabric"),
    [
        ({}, "10.1.0.5", "Ethernet"),
        ({"subnet": "10.2.0.0/16"}, "10.2.0.5", "Ethernet"),
        ({"nccl_env": {"NCCL_IB_GID_INDEX": "11"}}, "10.2.0.5", "Ethernet"),
        ({"nccl_env": {"NCCL_IB_ADDR_RANGE": "10.2.0.0/16"}}, "10.2.0.5", "Ethernet"),
        ({"nccl_env": {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}}, "fd00::5", "Ethernet IPv6"),
    ],
)
async def test_the_gid_is_the_one_that_jobs_would_take_on_the_host(tree, options, address, fabric):
    tree.add_pod_gids("roce", "10.2.0.99")
    for slot, each in {7: "fd00::5", 9: "10.1.0.5", 11: "10.2.0.5"}.items():
        tree.set_gid("roce", slot, each, netdev="ens1")
    lane, worker = await probe_on(tree, **options)
    assert (worker["gid"]["address"], lane.fabric) == (address, fabric)


async def test_a_port_that_never_had_an_address_is_on_a_link_local_fabric(tree):
    tree.add_pod_gids("roce", "10.2.0.99")
    lane, worker = await probe_on(tree)
    assert (lane.fabric, worker["gid"]["netdev"]) == ("Ethernet link-local", "ens1")
    assert worker["gid"]["address"].startswith("fe80::a288:")
    lane, _ = await probe_on(tree, known_subnet="10.1.0.0/24")
    assert lane.fabric == "Ethernet"
