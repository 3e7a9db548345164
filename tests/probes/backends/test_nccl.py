"""What the lab's libnccl cannot show: GPUDirect, bypasses and old releases. The lines follow its source."""

import pytest

from ringwatch.probes.backends import nccl
from ringwatch.probes.backends.nccl import probe_environment
from tests.topology.nodes import infiniband, rails_after, readings


def log(using="[0]mlx5_3:1/RoCE [RO]", channels=("NET/IB/0/GDRDMA/Shared", "NET/IB/0/GDRDMA"), warnings=()):
    lines = [
        f"INFO NET/IB : Using {using}; OOB eth0:10.0.0.1<0>",
        "INFO GPU Direct RDMA Enabled for HCA 0 'mlx5_3'",
        "INFO Using network IB",
        "INFO Channel 00/01 : 0 1",
        *(f"INFO Channel 00/1 : 0[0] -> 1[0] [send] via {channel}" for channel in channels),
        *(f"WARN {warning}" for warning in warnings),
    ]
    return nccl.parse_log("".join(f"node1:7:7 [0] NCCL {line}\n" for line in lines))


def test_gpudirect_needs_the_mark_on_every_channel():
    assert log().gpudirect is True
    assert log(channels=["NET/IB/0/GDRDMA", "NET/IB/0"]).gpudirect is False
    assert log(channels=[]).gpudirect is None


@pytest.mark.parametrize("using", ["[0]mlx5_3:1/IB [RO]", "[0]mlx5_3:1/IB [1]mlx5_3_dma:1/IB [RO]"])
def test_the_right_port_on_every_channel_is_proof(using):
    assert log(using).doubt("mlx5_3:1") is None


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (log(channels=["P2P/MNNVL"]), "via P2P/MNNVL"),
        (log(channels=["NET/IB/0", "SHM/direct/direct"]), "via SHM"),
        (log(channels=[]), "does not say"),
        (log(using="[0]mlx5_30:1/IB [RO]"), "used mlx5_30:1"),
        (log(using="[0]mlx5_3:1/IB [1]mlx5_4:1/IB [RO]"), "mlx5_3:1, mlx5_4:1"),
    ],
)
def test_anything_else_proves_nothing(seen, words):
    assert words in seen.doubt("mlx5_3:1")


def test_the_error_is_the_completions_status_or_else_the_earliest_real_warning():
    completion = "NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0"
    explained = f"{completion} [likely cause: ib_retry_exceeded]"
    assert log(warnings=["NET/IB: Got CQE with error", completion]).error == explained
    assert log(warnings=["Could not find real path of /sys/x", "first", "second"]).error == "first"


def test_a_site_sets_its_fabric_but_cannot_move_the_probe_off_its_port():
    (rail,) = rails_after(readings(infiniband("mlx5_1", 0x10))).values()
    site = {
        "NCCL_IB_TC": "106",
        "NCCL_SOCKET_IFNAME": "bond0",
        "NCCL_IB_HCA": "mlx5",
        "NCCL_IB_DISABLE": "1",
        "NCCL_COMM_ID": "10.0.0.1:1",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    environment = probe_environment(rail, gpu_uuid="GPU-1", host_id="node1", management="eth0", site=site)
    assert {name: environment[name] for name in site} == {
        "NCCL_IB_TC": "106",
        "NCCL_SOCKET_IFNAME": "bond0",
        "NCCL_IB_HCA": "=mlx5_1:1",
        "NCCL_IB_DISABLE": "0",
        "NCCL_COMM_ID": None,
        "CUDA_VISIBLE_DEVICES": "GPU-1",
    }
