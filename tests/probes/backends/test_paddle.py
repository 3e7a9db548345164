"""What the agent decides about Paddle's lanes. The GPU build's side cannot run in the lab."""

import itertools

import pytest
from msgspec.structs import replace

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.model.gpu import Gpu, GpuProcess, GpuReading, GpuUse
from ringwatch.model.node import OwnersReading
from ringwatch.model.rings import End, Report, SkipReason
from ringwatch.probes.admission import GpuAdmission, Holds
from ringwatch.probes.backends import library as library_module
from ringwatch.probes.backends.base import NodeView
from ringwatch.probes.backends.library import Found, PaddleLibrary
from ringwatch.probes.backends.paddle import PaddleBackend
from ringwatch.probes.manager import WorkerProber
from tests.labs.support import shell_script
from tests.probes.libraries import inspected
from tests.topology.nodes import OWN_ADDRESS, interface, rails_after, readings, roce

CPU_BUILD = Found(paddle="3.3.1")
GPU_BUILD = Found(paddle="2.6.2", cuda=True, version=21605)
IDLE = GpuUse(mig=False, shareable=True, processes=(), memory_used_bytes=0)
BUSY = replace(IDLE, processes=(GpuProcess(4242),))
PASSED = Report(sent=End(phase="allreduce"), received=End(phase="allreduce"))


class Bench:
    """A node with one RoCE card, and a GPU unless `use` is None."""

    def __init__(self, found, use=IDLE, backend=("paddle",), address=OWN_ADDRESS):
        async def read_use():
            return {"GPU-a": use}

        async def read_owners():
            return OwnersReading()

        settings = Settings(backend=backend)
        self.library = PaddleLibrary(settings, lambda: None)
        self.library.found = found
        self.admission = GpuAdmission(read_use, read_owners, idle_time=0)
        self.admission.allocations.observe(OwnersReading())
        self.backend = PaddleBackend(settings, self.admission, self.library)
        self.prober = WorkerProber(self.backend, Holds({}, lambda: 0))
        node = readings(roce("mlx5_0", 0x10, "rail0"), interface("rail0", "10.80.0.1/24"))
        node = replace(node, gpu=GpuReading(gpus=(Gpu(index=0, uuid="GPU-a", use=use),) if use else ()))
        (self.rail,) = rails_after(node).values()
        self.prober.update(NodeView(rails=[self.rail], readings=node, address=address))

    @property
    def lane(self):
        return self.prober.lanes()[self.rail.name]


def test_auto_never_picks_it_nor_imports_paddle():
    bench = Bench(GPU_BUILD, backend=("auto",))
    assert not bench.prober.lanes()
    assert not bench.library.wanted.is_set()
    assert Bench(GPU_BUILD, backend=("auto", "paddle")).lane.obstacle is None


def test_ranks_meet_only_with_the_same_build_and_nccl():
    builds = [CPU_BUILD, GPU_BUILD, replace(GPU_BUILD, version=23007), replace(GPU_BUILD, paddle="3.3.1")]
    assert len({Bench(build).lane.fabric for build in builds}) == len(builds)


@pytest.mark.parametrize(
    ("bench", "reason", "causes"),
    [
        ({"found": Found()}, SkipReason.NO_LIBRARY, []),
        ({"found": Found(error="the worker died of signal 4")}, SkipReason.NO_LIBRARY, ["paddle_unusable"]),
        (
            {"found": replace(GPU_BUILD, version=0, error="no .so")},
            SkipReason.NO_LIBRARY,
            ["nccl_library_missing"],
        ),
        ({"found": replace(GPU_BUILD, version=2708)}, SkipReason.NO_LIBRARY, ["nccl_library_missing"]),
        ({"found": GPU_BUILD, "use": None}, SkipReason.NO_GPU, []),
        ({"found": GPU_BUILD, "use": BUSY}, SkipReason.GPU_OWNED, []),
        ({"found": CPU_BUILD, "address": "fd00::1"}, SkipReason.UNSUPPORTED, []),
    ],
)
def test_what_keeps_a_lane_from_being_probed(bench, reason, causes):
    bench = Bench(**bench)
    assert bench.lane.obstacle.reason is reason
    assert [finding.cause for finding in bench.prober.findings()] == causes


async def test_the_gpu_build_takes_the_one_turn_and_is_pinned_to_its_port(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "10.0.0.9")
    monkeypatch.setenv("PADDLE_XCCL_BACKEND", "npu")
    bench = Bench(GPU_BUILD)
    assert await bench.backend.admit() is None
    assert (await bench.admission.admit()).reason is SkipReason.BUSY
    launch = bench.backend.launch([bench.rail])
    expected = {
        "PADDLE_DISTRI_BACKEND": "nccl",
        "CUDA_VISIBLE_DEVICES": "GPU-a",
        "NCCL_NET": "IB",
        "NCCL_IB_HCA": "=mlx5_0:1",
        "NCCL_COMM_BLOCKING": "1",
        "MASTER_ADDR": None,
        "PADDLE_XCCL_BACKEND": None,
    }
    assert expected.items() <= launch.pinned.items()
    assert launch.gpu_uuid == "GPU-a"


async def test_the_gpu_build_passes_only_on_the_word_of_nccls_log():
    bench = Bench(GPU_BUILD)
    await bench.backend.admit()
    bench.library.found = CPU_BUILD  # replaced while the probe runs
    assert bench.backend.review(bench.rail, PASSED, "").reason is SkipReason.UNPROVEN
    on_sockets = "node:1:1 [0] NCCL INFO Using network Socket"
    assert bench.backend.review(bench.rail, PASSED, on_sockets).reason is SkipReason.SOCKET_FALLBACK


async def test_the_cpu_build_runs_beside_a_job_and_sees_no_gpu():
    bench = Bench(CPU_BUILD, use=BUSY)
    assert bench.lane.obstacle is None
    assert await bench.backend.admit() is None
    pinned = bench.backend.launch([bench.rail]).pinned
    assert (pinned["CUDA_VISIBLE_DEVICES"], pinned["GLOO_SOCKET_IFNAME"]) == ("", "rail0")
    assert bench.backend.review(bench.rail, PASSED, "").transport == "gloo"


@pytest.mark.parametrize(("starved", "found"), [(True, CPU_BUILD), (False, None)])
async def test_a_late_import_is_awaited_only_if_it_lacks_a_cpu(tmp_path, monkeypatch, starved, found):
    release = tmp_path / "release"
    python = shell_script(
        tmp_path / "python", f"""until [ -e {release} ]; do sleep 0.05; done; echo '{{"paddle": "3.3.1"}}'"""
    )
    looks = itertools.count()

    def threads_of(_pid):  # only a loaded machine could make the kernel's figure rise
        if (look := next(looks)) > 3 * isolation.SAMPLES:
            release.touch()
        return {"1": isolation._Thread(waited=look if starved else 0)}

    monkeypatch.setattr(library_module, "TIMEOUT", 0.05)
    monkeypatch.setattr(isolation, "threads_of", threads_of)
    library = await inspected(python)
    assert library.found == (found or Found(error="the worker did not answer within 0.05 s"))
