"""What NVIDIA's libnccl itself writes under real faults, between two namespaces."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.diagnose.support import run
from tests.labs.agent import clean_environment
from tests.labs.cluster import GpuHardware
from tests.labs.nccl import install_libnccl
from tests.labs.network import network
from tests.labs.support import REPOSITORY, soak, wait_for

pytestmark = pytest.mark.lab

JOB = {
    "PYTHONPATH": str(REPOSITORY / "agent/ringwatch/workers"),
    "NCCL_DEBUG": "INFO",
    "NCCL_SOCKET_IFNAME": "eth0",
    "NCCL_IB_TIMEOUT": "16",
    "NCCL_SOCKET_RETRY_CNT": "2",
    "NCCL_IB_MQP_RETRY_CNT": "2",
    "NCCL_RAS_ENABLE": "0",
    # The one data path that the stand-in for CUDA has.
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_P2P_LL_THRESHOLD": "0",
    "NCCL_MAX_NCHANNELS": "1",
}


@pytest.fixture
def net():
    install_libnccl()  # before the test leaves the network that it can be downloaded from
    with network(2) as net:
        yield net


def first_cause(folder, net, *, ranks=(0, 1), victim=None, **variables):
    """Runs the job until a rank ends by itself, and then ends the other, as a launcher would."""
    (folder / "log").mkdir()
    with contextlib.ExitStack() as stack:
        unkillable_workers = []
        for rank in ranks:
            host = net.hosts[rank + 1]
            hardware = GpuHardware(folder / host.name, net, host.number, rails=1)
            own = {
                "NCCL_HOSTID": host.name,
                "NCCL_DEBUG_FILE": str(folder / f"log/workerlog.{rank}"),
                "CUDA_VISIBLE_DEVICES": hardware.nvml.gpus[0].uuid,
            }
            script = [Path(__file__).with_name("nccl_rank.py"), str(rank), folder / "id"]
            process = subprocess.Popen(
                [*host.wrapper, sys.executable, *script, *["die"] * (rank == victim)],
                env=clean_environment(**hardware.environment | JOB | own | variables),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            unkillable_workers += [process] * (rank != victim)
        wait_for(
            lambda: any(each.poll() is not None for each in unkillable_workers), "a rank to end", timeout=180
        )
    status, findings = run(folder / "log")
    assert status == (1 if findings else 0)
    return findings[0]["cause"] if findings else None


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, None),
        ({"NCCL_SOCKET_IFNAME": "eth7"}, "no_socket_interface"),
        ({"NCCL_IB_HCA": "mlx5_7"}, "socket_fallback"),
        ({"NCCL_IB_GID_INDEX": "7"}, "ib_qp_setup_failed"),
        soak({"NCCL_IB_DISABLE": "1"}, "socket_fallback"),
        soak({"NCCL_IB_HCA": "mlx5_7", "NCCL_NET": "IB"}, "socket_fallback"),
        soak({"NCCL_HOSTID": "shared"}, "duplicate_gpu"),
        soak({"NCCL_SOCKET_IFNAME": "lo"}, "bootstrap_refused"),
    ],
    ids=str,
)
def test_a_wrong_setting(tmp_path, net, variables, cause):
    assert first_cause(tmp_path, net, **variables) == cause


@pytest.mark.soak
def test_a_switch_that_drops_everything(tmp_path, net):
    net.blackhole(2)
    assert first_cause(tmp_path, net) == "ib_retry_exceeded"


@pytest.mark.soak
def test_a_missing_route(tmp_path, net):
    net.hosts[2].ip(f"route add unreachable {net.hosts[1].address}")
    assert first_cause(tmp_path, net) == "peer_unreachable"


@pytest.mark.soak
def test_a_rank_that_is_killed(tmp_path, net):
    assert first_cause(tmp_path, net, victim=1, NCCL_NET="Socket") == "peer_died"


@pytest.mark.soak
def test_a_port_that_is_taken(tmp_path, net):
    net.hosts[1].run("sysctl -qw net.ipv4.ip_local_port_range='40000 40001'")
    assert first_cause(tmp_path, net) == "port_in_use"
