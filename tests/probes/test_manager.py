import os
import shutil
import signal

import pytest

from ringwatch.config.settings import Settings
from ringwatch.config.values import PeerSource
from ringwatch.model.backends import BACKENDS
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.probes.admission import Holds
from ringwatch.probes.manager import ProbeManager
from ringwatch.topology.rail_table import RailTable
from tests.labs.support import until
from tests.labs.sysfs import SysfsTree
from tests.topology.nodes import OWN_ADDRESS, infiniband, interface, readings


def make_manager(**settings):
    settings = Settings(peers=(PeerSource("127.0.0.2", None),), **settings)
    return ProbeManager(
        settings,
        RailTable(settings),
        Holds({}, lambda: 0),
        read_gpu_use=None,
        read_owners=None,
        changed=lambda: None,
    )


def update(manager, seen, address):
    manager.table.update(seen, address)
    manager.update(seen, address)


def test_a_named_card_is_missing_when_it_dies_but_not_when_a_pod_has_it(tmp_path):
    tree = SysfsTree(tmp_path)
    folder = tree.add_rdma_device("mlx5_0", pci_address="0000:10:00.0")
    manager = make_manager(rails={"a": "mlx5_0"}, sysfs=tmp_path)
    update(manager, readings(infiniband("mlx5_0", 0x10)), OWN_ADDRESS)
    assert manager.backends() == ("rdma",)

    tree.remove_device("mlx5_0")
    update(manager, readings(), OWN_ADDRESS)
    assert manager.findings() == []

    shutil.rmtree(folder.parent)
    assert [(each.cause, each.device) for each in manager.findings()] == [("rail_missing", "mlx5_0")]


@pytest.mark.lab
async def test_no_probe_starts_behind_a_worker_that_cannot_be_killed(monkeypatch):
    manager = make_manager()
    update(manager, readings(interface("lo", "127.0.0.1/8")), "127.0.0.1")
    (prober,) = (each for each in manager.probers if each.lanes())
    probe = prober.open(["management"])
    await probe.offer()
    # Only the kernel can put a process into state D. Stopped and spared all signals, it looks the same.
    os.kill(probe.worker.pid, signal.SIGSTOP)
    with monkeypatch.context() as state_d:
        state_d.setattr(os, "kill", lambda *_: None)
        state_d.setattr(os, "killpg", lambda *_: None)
        await manager.interrupt(Obstacle(SkipReason.HELD))
    try:
        assert manager.unkillable_workers() == {probe.worker.pid: "tcp"}
        assert prober.lanes()["management"].obstacle.reason is SkipReason.WORKER_STUCK
    finally:
        os.kill(probe.worker.pid, signal.SIGKILL)
    await until(lambda: prober.lanes()["management"].obstacle is None, "the lane to be free again")


def test_every_backend_that_the_settings_accept_has_a_prober():
    assert [prober.spec.name for prober in make_manager().probers] == list(BACKENDS)
