"""Readings of healthy GPUs, for tests to spoil."""

from msgspec.structs import replace

from ringwatch.model.gpu import (
    Activity,
    Fabric,
    Gpu,
    GpuPcie,
    GpuReading,
    GpuUse,
    MemoryHealth,
    MigInstance,
    NvLink,
    NvLinks,
    Throttle,
    UnreadableGpu,
)

MIB = 1 << 20
IDLE = GpuUse(processes=(), memory_used_bytes=0, utilization_ratio=0, mig=False, shareable=True)
BUSY = replace(IDLE, memory_used_bytes=72_000 * MIB, utilization_ratio=0.98)


def memory(**changes):
    clean = MemoryHealth(
        corrected_errors=0,
        uncorrected_errors=0,
        lifetime_corrected_errors=0,
        lifetime_uncorrected_errors=0,
        corrected_rows=0,
        uncorrected_rows=0,
        remap_pending=False,
        remap_failed=False,
    )
    return replace(clean, **changes)


def pcie(**changes):
    return replace(GpuPcie(generation=5, width=16, max_generation=5, max_width=16, replays=9), **changes)


def nvlinks(*, down=(), switched=True, **errors_of_link_3):
    clean = {"replay": 0, "recovery": 0, "crc": 0}
    links = tuple(
        NvLink(active=number not in down, errors=clean | errors_of_link_3 if number == 3 else clean)
        for number in range(18)
    )
    return NvLinks(
        links=links, switched=switched, transmit_bytes=5000, receive_bytes=6000, bytes_per_second=2_048_000
    )


def h100(index, **changes):
    """One that trains, with every reading that an H100 has."""
    gpu = Gpu(
        index=index,
        uuid=f"GPU-{index}",
        pci_address=f"0000:{index + 1}b:00.0",
        model="NVIDIA H100",
        serial=f"165{index}",
        vbios_version="96.00",
        use=BUSY,
        temperature_celsius=68,
        memory_temperature_celsius=75,
        temperature_margin_celsius=19,
        power_watts=689.4,
        power_limit_watts=700,
        energy_joules=6_000_000.5,
        memory_total_bytes=81_559 * MIB,
        memory_reserved_bytes=479 * MIB,
        memory_utilization_ratio=0.45,
        encoder_utilization_ratio=0.03,
        decoder_utilization_ratio=0.04,
        sm_clock_hertz=1830e6,
        max_sm_clock_hertz=1980e6,
        memory_clock_hertz=2619e6,
        performance_state=0,
        throttles=(Throttle.POWER_CAP,),
        throttled_seconds={Throttle.POWER_CAP: 90},
        recovery_action="none",
        memory=memory(),
        pcie=pcie(),
        nvlinks=nvlinks(),
        fabric=Fabric(state="completed"),
        activity=Activity(**dict.fromkeys(Activity.__struct_fields__, 0.5)),
    )
    return replace(gpu, **changes)


def h100_mig(index, count=7):
    instances = tuple(
        MigInstance(
            uuid=f"MIG-{number}",
            gpu_instance=7 + number,
            profile="1g.10gb",
            memory_used_bytes=number * MIB,
            memory_total_bytes=9984 * MIB,
            memory_reserved_bytes=0,
            activity=Activity(sm_ratio=0.25, tensor_ratio=0.125),
        )
        for number in range(count)
    )
    return h100(
        index,
        use=replace(IDLE, mig=True, utilization_ratio=None),
        memory=MemoryHealth(corrected_errors=0, uncorrected_errors=0),
        nvlinks=None,
        activity=Activity(),
        mig_instances=instances,
    )


def node(*gpus, **fields):
    """GPUs and unreadable GPUs, in any order."""
    readable = tuple(gpu for gpu in gpus if isinstance(gpu, Gpu))
    unreadable = tuple(gpu for gpu in gpus if isinstance(gpu, UnreadableGpu))
    return GpuReading(gpus=readable, unreadable=unreadable, driver_version="590.48.01", **fields)


def board(**changes_to_first):
    """Four healthy H100s. The keywords change the first."""
    return node(h100(0, **changes_to_first), *map(h100, range(1, 4)))


def lost(index, **changes):
    gpu = h100(index)
    return replace(UnreadableGpu(index, "GPU is lost", True, gpu.uuid, gpu.pci_address), **changes)
