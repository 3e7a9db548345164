"""The metrics of how hard a GPU works: heat, power, utilisation and clocks."""

from ringwatch.model.gpu import Gpu, Throttle
from ringwatch.web.metrics.family import Sample
from ringwatch.web.metrics.gpu_family import by_label, gpu_series, gpu_value


def _throttles(gpu: Gpu) -> list[Sample]:
    if gpu.throttles is None:
        return []
    return by_label({reason: reason in gpu.throttles for reason in Throttle if reason is not Throttle.IDLE})


TEMPERATURE = gpu_value(
    "gpu_temperature_celsius", "Temperature of the GPU's die.", lambda gpu: gpu.temperature_celsius
)
MEMORY_TEMPERATURE = gpu_value(
    "gpu_memory_temperature_celsius", "Temperature of its memory.", lambda gpu: gpu.memory_temperature_celsius
)
TEMPERATURE_MARGIN = gpu_value(
    "gpu_temperature_margin_celsius",
    "Degrees left before the GPU slows down.",
    lambda gpu: gpu.temperature_margin_celsius,
)
FAN = gpu_value(
    "gpu_fan_ratio",
    "The fan's intended speed. Passive boards have none.",
    lambda gpu: gpu.fan_ratio,
    detail="gpu",
)
POWER = gpu_value("gpu_power_watts", "Power that the board draws.", lambda gpu: gpu.power_watts)
POWER_LIMIT = gpu_value(
    "gpu_power_limit_watts", "The power limit in force.", lambda gpu: gpu.power_limit_watts
)
ENERGY = gpu_value(
    "gpu_energy_joules_total", "Energy used since the driver was loaded.", lambda gpu: gpu.energy_joules
)
UTILIZATION = gpu_value(
    "gpu_utilization_ratio",
    "Share of recent time in which a kernel ran. Absent under MIG.",
    lambda gpu: gpu.use.utilization_ratio,
)
MEMORY_UTILIZATION = gpu_value(
    "gpu_memory_utilization_ratio",
    "Share of recent time in which memory was read or written.",
    lambda gpu: gpu.memory_utilization_ratio,
    detail="gpu",
)
ENCODER_UTILIZATION = gpu_value(
    "gpu_encoder_utilization_ratio",
    "Use of the video encoders.",
    lambda gpu: gpu.encoder_utilization_ratio,
    detail="gpu",
)
DECODER_UTILIZATION = gpu_value(
    "gpu_decoder_utilization_ratio",
    "Use of the video decoders.",
    lambda gpu: gpu.decoder_utilization_ratio,
    detail="gpu",
)
PROCESSES = gpu_value(
    "gpu_processes",
    "Compute processes on the GPU that the agent's PID namespace shows.",
    lambda gpu: None if gpu.use.processes is None else len(gpu.use.processes),
)
SM_ACTIVE = gpu_value(
    "gpu_sm_active_ratio",
    "Share of time in which a multiprocessor had work, as a mean of all. Hopper and later.",
    lambda gpu: gpu.activity.sm_ratio,
)
TENSOR_ACTIVE = gpu_value(
    "gpu_tensor_active_ratio",
    "Share of time in which the tensor cores worked. Hopper and later.",
    lambda gpu: gpu.activity.tensor_ratio,
)
SM_OCCUPANCY = gpu_value(
    "gpu_sm_occupancy_ratio",
    "Resident warps, as a share of the most possible. Hopper and later.",
    lambda gpu: gpu.activity.occupancy_ratio,
    detail="gpu",
)
DRAM_ACTIVE = gpu_value(
    "gpu_dram_active_ratio",
    "Share of the memory's bandwidth in use. Hopper and later.",
    lambda gpu: gpu.activity.dram_ratio,
    detail="gpu",
)
PIPE_ACTIVE = gpu_series(
    "gpu_pipe_active_ratio",
    "Share of time in which a floating-point pipe worked. Hopper and later.",
    ("pipe",),
    lambda gpu: by_label(
        {"fp64": gpu.activity.fp64_ratio, "fp32": gpu.activity.fp32_ratio, "fp16": gpu.activity.fp16_ratio}
    ),
    detail="gpu",
)
SM_CLOCK = gpu_value("gpu_sm_clock_hertz", "The multiprocessors' clock.", lambda gpu: gpu.sm_clock_hertz)
SM_CLOCK_MAX = gpu_value(
    "gpu_sm_clock_max_hertz",
    "The multiprocessors' highest clock.",
    lambda gpu: gpu.max_sm_clock_hertz,
    detail="gpu",
)
MEMORY_CLOCK = gpu_value(
    "gpu_memory_clock_hertz", "The memory's clock.", lambda gpu: gpu.memory_clock_hertz, detail="gpu"
)
PERFORMANCE_STATE = gpu_value(
    "gpu_performance_state", "From 0, the fastest, to 15.", lambda gpu: gpu.performance_state, detail="gpu"
)
THROTTLED = gpu_series(
    "gpu_throttled",
    "1 while the clocks are held down for the reason: power_cap, which is normal under load, "
    "sw_thermal, hw_thermal, hw_power_brake or hw_slowdown.",
    ("reason",),
    _throttles,
)
THROTTLED_SECONDS = gpu_series(
    "gpu_throttled_seconds_total",
    "Time for which the clocks were held down. All but power_cap need driver 575.",
    ("reason",),
    lambda gpu: [((reason,), seconds) for reason, seconds in gpu.throttled_seconds.items()],
    detail="gpu",
)
