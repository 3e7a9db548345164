"""The metrics of a GPU's PCIe link, NVLinks and fabric."""

from ringwatch.model.gpu import Gpu
from ringwatch.web.metrics.family import Sample
from ringwatch.web.metrics.gpu_family import gpu_series, gpu_value


def _nvlink_errors(gpu: Gpu) -> int | None:
    if gpu.nvlinks is None:
        return None
    totals = gpu.nvlinks.errors
    whole = totals and all(link.errors.keys() <= totals.keys() for link in gpu.nvlinks.links)
    return sum(totals.values()) if whole else None


def _link_states(gpu: Gpu) -> list[Sample]:
    return [((str(n),), link.active) for n, link in enumerate(gpu.nvlinks.links if gpu.nvlinks else ())]


def _link_errors(gpu: Gpu) -> list[Sample]:
    links = enumerate(gpu.nvlinks.links if gpu.nvlinks else ())
    return [((str(n), kind), count) for n, link in links for kind, count in link.errors.items()]


def _clique(gpu: Gpu) -> list[Sample]:
    fabric = gpu.fabric
    return [((fabric.cluster_uuid, str(fabric.clique)), 1)] if fabric and fabric.cluster_uuid else []


PCIE_LINK_GENERATION = gpu_value(
    "gpu_pcie_link_generation",
    "The PCIe generation now. It drops on some idle GPUs.",
    lambda gpu: gpu.pcie.generation,
)
PCIE_LINK_WIDTH = gpu_value("gpu_pcie_link_width", "PCIe lanes in use.", lambda gpu: gpu.pcie.width)
PCIE_LINK_MAX_GENERATION = gpu_value(
    "gpu_pcie_link_max_generation",
    "The highest PCIe generation of card and slot.",
    lambda gpu: gpu.pcie.max_generation,
    detail="gpu",
)
PCIE_LINK_MAX_WIDTH = gpu_value(
    "gpu_pcie_link_max_width",
    "The most PCIe lanes of card and slot.",
    lambda gpu: gpu.pcie.max_width,
    detail="gpu",
)
PCIE_REPLAYS = gpu_value(
    "gpu_pcie_replays_total", "PCIe packets that were sent again.", lambda gpu: gpu.pcie.replays
)
PCIE_TRANSMIT = gpu_value(
    "gpu_pcie_transmit_bytes_per_second",
    "PCIe traffic from the GPU. Hopper and later.",
    lambda gpu: gpu.activity.pcie_transmit_bytes_per_second,
    detail="gpu",
)
PCIE_RECEIVE = gpu_value(
    "gpu_pcie_receive_bytes_per_second",
    "PCIe traffic to the GPU. Hopper and later.",
    lambda gpu: gpu.activity.pcie_receive_bytes_per_second,
    detail="gpu",
)
NVLINKS_ACTIVE = gpu_value(
    "gpu_nvlinks_active",
    "NVLinks that are up. Absent under MIG.",
    lambda gpu: gpu.nvlinks.active if gpu.nvlinks else None,
)
NVLINK_ERRORS = gpu_value("gpu_nvlink_errors_total", "Errors of every kind on all NVLinks.", _nvlink_errors)
NVLINK_TRANSMIT = gpu_value(
    "gpu_nvlink_transmit_bytes_total",
    "Payload sent on all NVLinks.",
    lambda gpu: gpu.nvlinks.transmit_bytes if gpu.nvlinks else None,
)
NVLINK_RECEIVE = gpu_value(
    "gpu_nvlink_receive_bytes_total",
    "Payload received on all NVLinks.",
    lambda gpu: gpu.nvlinks.receive_bytes if gpu.nvlinks else None,
)
NVLINK_LINK_UP = gpu_series(
    "gpu_nvlink_link_up", "1 if the NVLink is up.", ("link",), _link_states, detail="nvlink"
)
NVLINK_LINK_ERRORS = gpu_series(
    "gpu_nvlink_link_errors_total",
    "Errors on the NVLink: replay, recovery and crc; from Blackwell on recovery, failed_recovery and symbol.",
    ("link", "kind"),
    _link_errors,
    detail="nvlink",
)
FABRIC_READY = gpu_value(
    "gpu_fabric_ready",
    "1 if the GPU has joined the NVSwitch fabric. Hopper and later.",
    lambda gpu: gpu.fabric.ready if gpu.fabric else None,
)
FABRIC_INFO = gpu_series(
    "gpu_fabric_info",
    "Always 1. GPUs with the same cluster and clique reach each other over NVLink. Only in NVLink racks.",
    ("cluster_uuid", "clique"),
    _clique,
)
