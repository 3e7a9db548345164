"""Runs NVIDIA's libnccl with no GPU and no RDMA card. standins/README.md explains how."""

import platform
import subprocess
import sys
from pathlib import Path

from tests.labs.native import STANDINS, build_library, cached_folder
from tests.labs.support import require

# The CUDA stand-in reads this release's private structures: see standins/cuda/nccl_layout.h.
NCCL_VERSION = "2.30.7"

TOPOLOGY = """\
<system version="1">
  <cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
{gpus}
  </cpu>
</system>
"""
TOPOLOGY_GPU = (
    '    <pci busid="{address}" class="0x030200" vendor="0x10de" device="0x2330" subsystem_vendor="0x10de"'
    ' subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe" link_width="16"/>'
)


def install_libnccl():
    """The directory that holds libnccl.so.2, from NVIDIA's wheel."""

    def download(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        result = subprocess.run(
            [*pip, f"nvidia-nccl-cu12=={NCCL_VERSION}"], capture_output=True, text=True, check=False
        )
        require(result.returncode == 0, f"NVIDIA's NCCL wheel, and pip said: {result.stderr}")

    return cached_folder(f"nvidia-nccl-{NCCL_VERSION}", download) / "nvidia" / "nccl" / "lib"


def build_standin(soname, folder_name):
    return build_library(soname, STANDINS / folder_name, ["-std=c++20", "-Wl,--version-script=exports.map"])


class NcclLab:
    """One node's GPUs and RDMA devices, as NCCL sees them.

    A process joins the node by taking `environment`, with `library_dirs` and a directory that holds
    libnvidia-ml.so.1 on its LD_LIBRARY_PATH. The node starts with no GPU and no device.
    """

    def __init__(self, folder):
        require(platform.machine() == "x86_64", "an x86-64 processor")
        require(Path("/usr/include/infiniband/verbs.h").exists(), "the package libibverbs-dev")
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.library_dirs = [build_standin("libcuda.so.1", "cuda").parent, install_libnccl()]
        self.environment = {
            "STANDIN_DIR": str(folder),
            "NCCL_TOPO_FILE": str(folder / "topology.xml"),
            "NCCL_IBVERBS_LIB": str(build_standin("libverbs-standin.so", "verbs")),
        }

    def set_gpus(self, addresses):
        """Give the node these GPUs: {uuid: PCI address as sysfs spells it}."""
        self._write("gpu-addresses", "".join(f"{uuid} {address}\n" for uuid, address in addresses.items()))
        # NCCL would otherwise look for each address in sysfs.
        gpus = "\n".join(TOPOLOGY_GPU.format(address=address) for address in addresses.values())
        self._write("topology.xml", TOPOLOGY.format(gpus=gpus))

    def set_devices(self, addresses, down=()):
        """Give the node these RoCE devices: {name: IPv4 address of one of its interfaces}."""
        lines = (
            f"{name} {address} {'down' if name in down else 'up'}\n" for name, address in addresses.items()
        )
        self._write("verbs-devices", "".join(lines))

    def fail_cuda(self, fault):
        """Make cuInit "segfault", "hang", write "garbage" or return an error number. None repairs it."""
        self._write("cuda-fault", None if fault is None else str(fault))

    def corrupt_sends(self, enabled):
        """Flip one byte in each RDMA write of 64 KiB or more that leaves this node."""
        self._write("verbs-corrupt", "" if enabled else None)

    def cuda_inits(self):
        """The (CUDA_VISIBLE_DEVICES, pid) of each process that has called cuInit, oldest first."""
        log = self.folder / "cuda-inits"
        lines = log.read_text().splitlines() if log.exists() else []
        return [(uuid, int(pid)) for uuid, pid in (line.rsplit(" ", 1) for line in lines)]

    def _write(self, name, text):
        """Replace a file in one step, since a worker may be reading it. None removes it."""
        path = self.folder / name
        if text is None:
            path.unlink(missing_ok=True)
            return
        draft = path.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(path)
