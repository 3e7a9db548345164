"""The metrics of GPUs: at most 33 series for each (34 in an NVLink rack), without `detailed_metrics`."""

from collections.abc import Collection, Iterable

from prometheus_client.core import Metric

from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.web.metrics import gpu_links, gpu_load, gpu_memory
from ringwatch.web.metrics.family import Family
from ringwatch.web.metrics.gpu_family import GPU, GpuFamily, gpu_labels

INFO = Family("gpu_info", "A GPU's identity. Always 1.", (*GPU, "pci_bus_id", "model", "serial", "vbios"))
DRIVER = Family(
    "gpu_driver_info",
    "The NVIDIA driver's version, and the newest CUDA it runs. Always 1.",
    ("version", "cuda"),
)
READABLE = Family("gpu_readable", "1 if NVML can open the GPU, 0 if it only counts it.", GPU)

READINGS = [
    family
    for module in (gpu_load, gpu_memory, gpu_links)
    for family in vars(module).values()
    if isinstance(family, GpuFamily)
]


def gpu_metrics(reading: GpuReading, detail: Collection[str] = ()) -> Iterable[Metric]:
    yield INFO.of(
        ((*gpu_labels(gpu), gpu.pci_address, gpu.model, gpu.serial, gpu.vbios_version), 1)
        for gpu in reading.gpus
    )
    yield DRIVER.of([((reading.driver_version, reading.cuda_version), 1)] if reading.driver_version else [])
    yield READABLE.of((gpu_labels(gpu), isinstance(gpu, Gpu)) for gpu in reading.every)
    for family in READINGS:
        if not family.detail or family.detail in detail:
            yield family.of_gpus(reading.gpus)
