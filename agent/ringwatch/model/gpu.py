"""What the GPU collector reads. None means "not supported or not readable", never zero."""

from enum import StrEnum

from msgspec import Struct

# The driver's recovery actions that only a reset or a reboot ends. It lifts the others by itself.
RESET_ACTIONS = {"reset", "reboot", "drain and reset", "bus reset", "system reboot"}
DEGRADED_BANDWIDTH = "degraded bandwidth"


class GpuProcess(Struct, frozen=True):
    pid: int
    memory_bytes: int | None = None


class GpuUse(Struct, frozen=True, kw_only=True):
    """The signals that show whether a job is using a GPU."""

    processes: tuple[GpuProcess, ...] | None = None
    memory_used_bytes: int | None = None
    graphics_memory_bytes: int | None = None  # held by graphics processes, which `processes` leaves out
    utilization_ratio: float | None = None
    mig: bool | None = None  # on now, or pending
    shareable: bool | None = None  # the default compute mode: neither exclusive nor prohibited


class Throttle(StrEnum):
    """Why the clocks are below their maximum. The first two are normal."""

    IDLE = "idle"
    POWER_CAP = "power_cap"
    SW_THERMAL = "sw_thermal"
    HW_THERMAL = "hw_thermal"
    HW_POWER_BRAKE = "hw_power_brake"
    HW_SLOWDOWN = "hw_slowdown"  # set with either of the two above, and for causes that have no name


class MemoryHealth(Struct, frozen=True, kw_only=True):
    """Ampere and later replace bad rows of memory; earlier GPUs retire pages."""

    corrected_errors: int | None = None  # this and the next count since the last reset or driver load
    uncorrected_errors: int | None = None
    lifetime_corrected_errors: int | None = None
    lifetime_uncorrected_errors: int | None = None
    sram_threshold_exceeded: bool | None = None
    corrected_rows: int | None = None  # remapped for corrected errors
    uncorrected_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    corrected_pages: int | None = None  # retired for corrected errors
    uncorrected_pages: int | None = None
    retirement_pending: bool | None = None
    repair_pending: bool | None = None  # a spare memory channel or compute unit waits to be switched in
    unrepairable: bool | None = None


class GpuPcie(Struct, frozen=True, kw_only=True):
    generation: int | None = None
    width: int | None = None
    max_generation: int | None = None  # of card and slot together, but a virtual machine hides the slot
    max_width: int | None = None
    replays: int | None = None


class NvLink(Struct, frozen=True, kw_only=True):
    active: bool | None = None
    errors: dict[str, int] = {}  # replay, recovery, crc; from Blackwell on recovery, failed_recovery, symbol


class NvLinks(Struct, frozen=True, kw_only=True):
    links: tuple[NvLink, ...] = ()  # by number
    switched: bool = False  # they lead to an NVSwitch
    transmit_bytes: int | None = None
    receive_bytes: int | None = None
    bytes_per_second: float | None = None  # both ways, since the reading before

    @property
    def active(self) -> int | None:
        states = [link.active for link in self.links]
        return None if None in states else states.count(True)

    @property
    def errors(self) -> dict[str, int]:
        """The errors of all links, by kind.

        A kind is left out if an active link lacks its count. The sum would jump when that count returns.
        """
        totals: dict[str, int] = {}
        for link in self.links:
            for kind, count in link.errors.items():
                totals[kind] = totals.get(kind, 0) + count
        live = [link for link in self.links if link.active is not False]
        return {kind: total for kind, total in totals.items() if all(kind in link.errors for link in live)}


class Fabric(Struct, frozen=True, kw_only=True):
    """The GPU's registration with the NVSwitch fabric."""

    state: str  # "not started", "in progress" or "completed"
    error: str = ""  # why a completed registration failed
    health: str = ""  # "healthy", "unhealthy" or "limited", where the driver says
    problems: tuple[str, ...] = ()  # from the health mask
    cluster_uuid: str = ""  # of the NVLink domain; empty where that is this node alone
    clique: int | None = None  # the GPUs of a cluster that can reach each other share it

    @property
    def ready(self) -> bool:
        """Whether the GPU can use the fabric.

        Drivers before 580 give no health summary, so there any problem but degraded bandwidth counts.
        """
        is_unhealthy = (
            self.health == "unhealthy" if self.health else set(self.problems) - {DEGRADED_BANDWIDTH}
        )
        return self.state == "completed" and not self.error and not is_unhealthy


class Activity(Struct, frozen=True, kw_only=True):
    """Means since the reading before, from the profiling counters (GPM) of Hopper and later."""

    engine_ratio: float | None = None
    sm_ratio: float | None = None
    occupancy_ratio: float | None = None
    tensor_ratio: float | None = None
    fp64_ratio: float | None = None
    fp32_ratio: float | None = None
    fp16_ratio: float | None = None
    dram_ratio: float | None = None
    pcie_transmit_bytes_per_second: float | None = None
    pcie_receive_bytes_per_second: float | None = None


class MigInstance(Struct, frozen=True, kw_only=True):
    """A MIG device. Those that share a GPU instance share its memory and its activity."""

    uuid: str
    gpu_instance: int
    profile: str = ""  # 3g.40gb
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    activity: Activity = Activity()


class Gpu(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str
    pci_address: str = ""  # as sysfs spells it: 0000:9b:00.0
    model: str = ""
    serial: str = ""
    vbios_version: str = ""
    minor_number: int | None = None  # of /dev/nvidiaN
    use: GpuUse = GpuUse()
    temperature_celsius: float | None = None
    memory_temperature_celsius: float | None = None
    temperature_margin_celsius: float | None = None  # left before the GPU slows down
    fan_ratio: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    default_power_limit_watts: float | None = None  # what the board is rated for
    energy_joules: float | None = None  # since the driver was loaded
    memory_total_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    memory_utilization_ratio: float | None = None
    encoder_utilization_ratio: float | None = None
    decoder_utilization_ratio: float | None = None
    sm_clock_hertz: float | None = None
    max_sm_clock_hertz: float | None = None
    memory_clock_hertz: float | None = None
    performance_state: int | None = None  # 0 is the fastest, 15 the slowest
    throttles: tuple[Throttle, ...] | None = None
    clock_is_set: bool | None = None  # an operator's setting limits it
    throttled_seconds: dict[Throttle, float] = {}
    recovery_action: str | None = None  # what the driver asks for: "none" when healthy
    memory: MemoryHealth = MemoryHealth()
    pcie: GpuPcie = GpuPcie()
    nvlinks: NvLinks | None = None
    fabric: Fabric | None = None
    activity: Activity = Activity()
    mig_instances: tuple[MigInstance, ...] = ()

    @property
    def needs_reset(self) -> bool:
        return self.recovery_action in RESET_ACTIONS


class GpuCheckpoint(Struct, frozen=True):
    """What was last seen of a GPU, from which a later reset can be detected. It is valid for one boot."""

    energy_joules: float | None
    needs_reset: bool
    position: int  # the number of the kernel log's latest record at that time


class UnreadableGpu(Struct, frozen=True):
    """A GPU that NVML counts but cannot open."""

    index: int
    error: str
    lost: bool = False  # the driver says that it fell off the bus
    uuid: str = ""  # this and the address are known if the GPU could be read earlier
    pci_address: str = ""
    needs_reset: bool = False
    denied: bool = False  # the agent lacks permission, which says nothing of the GPU


class GpuReading(Struct, frozen=True, kw_only=True):
    gpus: tuple[Gpu, ...] = ()
    unreadable: tuple[UnreadableGpu, ...] = ()
    driver_version: str = ""
    cuda_version: str = ""  # the newest that the driver supports
    unlisted: tuple[str, ...] = ()  # addresses of GPUs that the driver holds, but NVML does not list
    passed_through: tuple[str, ...] = ()  # addresses of GPUs that are handed to virtual machines
    nvswitches: int = 0  # on the PCI bus, and held by their driver

    @property
    def every(self) -> tuple[Gpu | UnreadableGpu, ...]:
        return *self.gpus, *self.unreadable
