"""A node with several GPUs, whose libnccl and libcuda are scripted. NVIDIA's libnccl takes no part."""

from tests.labs.native import STANDINS, build_library
from tests.labs.nvml import NvmlLab, h100

MULTICAST_BOUND = "NVLS rank 0 (dev 0) alloc done, ucptr 0xa02000000 ucgran 2097152 mcptr 0xa20000000"
BIND_FAILED = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error {} '{}'."


class LocalRingLab:
    """A process joins the node by taking `environment`. It starts with idle, healthy GPUs.

    `fail("segfault", least=3)` crashes ncclCommInitAll with three or more GPUs.
    `fail("corrupt", at="exchange", gpus=[2])` is one bad GPU, and `gpus=[1, 3]` a bad pair.
    """

    def __init__(self, folder, gpus=4):
        self.folder = folder
        self.nvml = NvmlLab(folder / "nvml")
        self.nvml.set_gpus(h100(index) for index in range(gpus))
        self.uuids = [gpu.uuid for gpu in self.nvml.gpus]
        self.library_dirs = [
            build_library("libnccl.so.2", STANDINS / "scripted_nccl").parent,
            build_library("libcuda.so.1", STANDINS / "scripted_cuda").parent,
            self.nvml.library_dir,
        ]
        self.environment = {
            **self.nvml.environment,
            "SCRIPTED_NCCL_DIR": str(folder),
            "LD_LIBRARY_PATH": ":".join(map(str, self.library_dirs)),
        }
        (folder / "trials").touch()

    def fail(self, behaviour, *, at="init", least=1, gpus=(), warning="a scripted failure"):
        """Strike each set of at least `least` GPUs that has all of `gpus`, until `repair`.

        `at` is init, exchange or allreduce. The call can "segfault", "hang", "spin" on the CPU, or give an
        "error" with `warning` in the log. After init, the GPUs can also "stall", or "corrupt" a byte.
        """
        words = [at, behaviour, str(least), *(self.uuids[index] for index in gpus)]
        draft = self.folder / "fault.draft"
        draft.write_text(f"{' '.join(words)}\n{warning}\n")
        draft.replace(self.folder / "fault")

    def fail_cuda(self, status):
        """Make cuInit return `status`, until `repair`."""
        (self.folder / "cuinit").write_text(str(status))

    def log_multicast(self, line=MULTICAST_BOUND):
        """Make an init that succeeds log this line about NVLink multicast."""
        (self.folder / "info").write_text(f"{line}\n")

    def repair(self):
        (self.folder / "cuinit").unlink(missing_ok=True)
        (self.folder / "fault").unlink(missing_ok=True)

    def trials(self):
        """The (pid, indices of GPUs) of each call of ncclCommInitAll, oldest first."""
        lines = map(str.split, (self.folder / "trials").read_text().splitlines())
        return [(int(pid), tuple(map(self.uuids.index, uuids.split(",")))) for pid, uuids in lines]
