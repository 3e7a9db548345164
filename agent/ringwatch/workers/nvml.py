"""Reads GPUs through NVML, whose calls can hang or crash with the driver.

The worker replies once when it has started, and then once to each request with a reading: of everything,
or with `use_only` of what shows whether a job holds a GPU. A reply that sets `unavailable` is its last.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict

import pynvml

from channel import Channel, run
from nvml_calls import DRIVER_GONE, read_values
from nvml_gpu import USE_CALLS, GpuReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nvml_calls import Calls, Values


def cuda_version() -> str:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2(), 1000)
    return f"{major}.{rest // 10}"


NODE_CALLS: Calls = {
    "driver_version": lambda _: pynvml.nvmlSystemGetDriverVersion(),
    "cuda_version": lambda _: cuda_version(),
}


class NodeReader:
    """Keeps a reader for each GPU, and answers the agent's requests."""

    def __init__(self) -> None:
        self._readers: defaultdict[str, GpuReader] = defaultdict(GpuReader)

    def read(self, use_only: bool) -> Values:
        """Return the fields of model.gpu.GpuReading."""
        versions = {} if use_only else read_values(NODE_CALLS)
        driver = tuple(
            int(part) for part in versions.get("driver_version", "").split(".") if part.isdecimal()
        )
        gpus, unreadable = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus.append(self._read_gpu(index, use_only, driver))
            except pynvml.NVMLError as error:
                if error.value in DRIVER_GONE:
                    raise
                unreadable.append(describe_unreadable(index, error))
        return {"gpus": gpus, "unreadable": unreadable, **versions}

    def _read_gpu(self, index: int, use_only: bool, driver: tuple[int, ...]) -> Values:
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(gpu)
        if use_only:
            return {"index": index, "uuid": uuid, "use": read_values(USE_CALLS, gpu)}
        return {"index": index, "uuid": uuid, **self._readers[uuid].read(gpu, driver)}


def describe_unreadable(index: int, error: pynvml.NVMLError) -> Values:
    return {
        "index": index,
        "error": str(error),
        "lost": error.value == pynvml.NVML_ERROR_GPU_IS_LOST,
        "needs_reset": error.value == pynvml.NVML_ERROR_RESET_REQUIRED,
        "denied": error.value in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_OPERATING_SYSTEM),
    }


def initialise() -> None:
    pynvml.nvmlInit()
    # NVML may put off waking a GPU until its first handle. That belongs under the start's deadline.
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceGetHandleByIndex(index)


def serve(channel: Channel) -> None:
    channel.send({"unavailable": None})  # from here on, a hang is the driver's
    try:
        initialise()
        node = NodeReader()
        channel.send({"unavailable": None})
        while True:
            request = channel.receive()
            channel.send({"unavailable": None, "reading": node.read(request["use_only"])})
    except pynvml.NVMLError as error:
        channel.send({"unavailable": {"code": error.value, "error": str(error)}})
        # Wait to be stopped: leaving now would let the agent's signal interrupt the shutdown.
        channel.receive()
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


if __name__ == "__main__":
    run(serve)
