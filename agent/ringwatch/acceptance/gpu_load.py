"""Judges the GPUs' load: its sums, the clocks and heat meanwhile, and the error counters around it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ringwatch.health.rules.gpu import MIN_HOT_CELSIUS, MIN_MARGIN_CELSIUS
from ringwatch.health.rules.gpu_links import MAX_CRC_PER_SECOND
from ringwatch.model.acceptance import Measurement, Part, PartName, Quantity, Spread, graded
from ringwatch.model.backends import MIB
from ringwatch.model.catalogue import acceptance as causes
from ringwatch.model.catalogue import gpu as gpu_causes
from ringwatch.model.catalogue import kernel
from ringwatch.model.findings import Cause, Finding, Severity
from ringwatch.model.gpu import Gpu, GpuReading, Throttle
from ringwatch.model.kernel import CHANNELS_TORN_DOWN, Gravity, KernelReading
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.model.text import counted
from ringwatch.probes.local_ring.run import described, not_checked
from ringwatch.probes.stress.gpus import GpuLoadResult

SLOWDOWNS = set(Throttle) - {Throttle.IDLE, Throttle.POWER_CAP}
CLOCK_SHARE, ALL_REDUCE_SHARE = 0.85, 0.8  # of the peers' median
MIN_NODES, MIN_GPUS = 3, 3  # for a median that one bad part cannot set
# Healthy GPUs have a few of these. More in one minute of load fail the node.
CORRECTED_ERRORS, PCIE_REPLAYS = 10, 8
NVLINK_ERRORS = {"crc": 60 * MAX_CRC_PER_SECOND}


def judge(
    result: GpuLoadResult | Obstacle,
    before: Readings,
    samples: Sequence[GpuReading],
    after: Readings,
    seconds: float,
) -> Part:
    if isinstance(result, Obstacle):
        result = GpuLoadResult(not_checked(result), None, None)
    outcome, failure, figures = result
    gaps = [outcome.summary] if outcome.obstacle else []
    skipped_for = outcome.obstacle.reason if outcome.obstacle else None
    if not failure and skipped_for in (SkipReason.GPU_OWNED, SkipReason.HELD):
        return graded(PartName.GPU_LOAD, gaps=gaps)  # what the GPUs show now may be the job's doing
    findings = [outcome.finding] if outcome.finding else []
    if failure and not findings and (failure.corrupt or skipped_for is not SkipReason.GPU_OWNED):
        findings, gaps = [causes.GPU_LOAD_FAILED.found(f"under load, {described(failure)}")], []
    by_uuid = defaultdict(list)
    for sample in samples:
        for gpu in sample.gpus:
            by_uuid[gpu.uuid].append(gpu)
    findings += [each for seen in by_uuid.values() for each in _under_load(seen)]
    if before.gpu and after.gpu:
        findings += _counters(before.gpu, after.gpu, max(seconds / 60, 1))
    if before.kmsg and after.kmsg:
        findings += _xids(before.kmsg, after.kmsg, before.gpu)
    measurements, summary = list(_measurements(by_uuid)), ""
    if figures:
        gaps += [] if by_uuid and after.gpu else ["the GPUs could not be read during and after the load"]
        if not (before.kmsg and after.kmsg):
            gaps.append("the kernel log cannot be read, so an Xid would be missed")
        all_reduce = Measurement(
            quantity=Quantity.ALL_REDUCE,
            values={"": figures.bytes_per_second},
            is_host_bound=not figures.is_gpu_bound,
        )
        measurements.insert(0, all_reduce)
        summary = (
            f"{counted(figures.sums, 'all-reduce')} among {counted(len(by_uuid), 'GPU')} were right; "
            f"the fastest had {figures.size / MIB:.0f} MiB"
        )
    return graded(PartName.GPU_LOAD, summary, findings, gaps, measurements)


def _median_clock(seen: Sequence[Gpu]) -> float | None:
    """Return the median clock. Readings of an idle GPU count only if there are no others."""
    busy = [each for each in seen if Throttle.IDLE not in (each.throttles or ())] or seen
    clocks = [each.sm_clock_hertz for each in busy if each.sm_clock_hertz]
    return statistics.median(clocks) if clocks else None


def _under_load(seen: Sequence[Gpu]) -> Iterator[Finding]:
    gpu, reasons = seen[-1], {reason for each in seen for reason in each.throttles or ()}
    # The timers also show what came and went between two readings.
    earlier = seen[0].throttled_seconds
    reasons |= {reason for reason, time in gpu.throttled_seconds.items() if time > earlier.get(reason, time)}
    if slowdowns := sorted(reasons & SLOWDOWNS):
        evidence = f"under load, GPU {gpu.index} was slowed down: {', '.join(slowdowns)}"
        yield gpu_causes.GPU_SLOWDOWN.found(evidence, gpu.uuid)
    hottest = max(seen, key=lambda each: each.temperature_celsius or 0)
    degrees, margin = hottest.temperature_celsius or 0, hottest.temperature_margin_celsius
    if margin is not None and margin < MIN_MARGIN_CELSIUS and degrees >= MIN_HOT_CELSIUS:
        evidence = f"under load, GPU {gpu.index} reached {degrees:.0f} C, {margin:.0f} C from slowing down"
        yield gpu_causes.GPU_HOT.found(evidence, gpu.uuid)
    clock, most = _median_clock(seen), gpu.max_sm_clock_hertz
    if clock and most and clock < CLOCK_SHARE * most and all(each.clock_is_set for each in seen):
        evidence = f"a setting holds GPU {gpu.index} at {clock / 1e6:.0f} of its {most / 1e6:.0f} MHz"
        yield causes.GPU_LOAD_SLOW.found(evidence, gpu.uuid)


def _counters(before: GpuReading, after: GpuReading, minutes: float) -> Iterator[Finding]:
    def read(gpu: Gpu) -> Iterator[tuple[Cause, str, int | None, float]]:
        yield gpu_causes.GPU_ECC_UNCORRECTABLE, "uncorrected ECC errors", gpu.memory.uncorrected_errors, 0
        yield gpu_causes.GPU_ECC_STORM, "corrected ECC errors", gpu.memory.corrected_errors, CORRECTED_ERRORS
        yield gpu_causes.GPU_PCIE_REPLAYS, "PCIe replays", gpu.pcie.replays, PCIE_REPLAYS
        for kind, count in (gpu.nvlinks.errors if gpu.nvlinks else {}).items():
            yield gpu_causes.NVLINK_ERRORS, f"NVLink {kind} errors", count, NVLINK_ERRORS.get(kind, 0)

    earlier = {(gpu.uuid, name): count for gpu in before.gpus for _, name, count, _ in read(gpu)}
    for gpu in after.gpus:
        for cause, name, count, allowed in read(gpu):
            if (start := earlier.get((gpu.uuid, name))) is not None and (rise := (count or 0) - start) > 0:
                severity = None if rise > allowed * minutes else Severity.INFO
                evidence = f"under load, the {name} of GPU {gpu.index} rose by {rise}"
                yield cause.found(evidence, gpu.uuid, severity=severity)


def _xids(before: KernelReading, after: KernelReading, gpus: GpuReading | None) -> Iterator[Finding]:
    """Report each new Xid, even one that usually means a buggy program: the load's program is known good."""
    uuids = {gpu.pci_address: gpu.uuid for gpu in (gpus.gpus if gpus else ())}
    earlier = {(each.pci_address, each.code, each.gravity): each.count for each in before.xids}
    for xid in after.xids:
        is_new = xid.count > earlier.get((xid.pci_address, xid.code, xid.gravity), 0)
        if is_new and xid.code != CHANNELS_TORN_DOWN:
            cause = kernel.XID_FATAL if xid.gravity is Gravity.FATAL else kernel.XID_WARNING
            device = uuids.get(xid.pci_address, xid.pci_address)
            yield cause.found(f'under load, the driver logged Xid {xid.code}: "{xid.text}"', device)


def _measurements(by_uuid: Mapping[str, Sequence[Gpu]]) -> Iterator[Measurement]:
    figures: dict[Quantity, Callable[[Sequence[Gpu]], float | None]] = {
        Quantity.CLOCK: _median_clock,
        Quantity.TEMPERATURE: lambda seen: max(each.temperature_celsius or 0 for each in seen),
        Quantity.POWER: lambda seen: max(each.power_watts or 0 for each in seen),
    }
    for quantity, figure in figures.items():
        if values := {uuid: value for uuid, seen in by_uuid.items() if (value := figure(seen))}:
            yield Measurement(quantity=quantity, values=values)


def among_peers(parts: Mapping[str, Part]) -> dict[str, Part]:
    """Compare the loads of nodes of one kind, and add the spread of them all to each measurement."""
    values: dict[Quantity, list[float]] = defaultdict(list)
    timed: list[float] = []
    for measurement in (each for part in parts.values() for each in part.measurements):
        values[measurement.quantity] += measurement.values.values()
        if measurement.quantity is Quantity.ALL_REDUCE and not measurement.is_host_bound:
            timed += measurement.values.values()
    spreads = {quantity: Spread.of(each) if len(parts) > 1 else None for quantity, each in values.items()}
    usual = {}
    if len(timed) >= MIN_NODES:
        usual[Quantity.ALL_REDUCE] = statistics.median_low(timed)
    if len(values[Quantity.CLOCK]) >= MIN_GPUS:
        usual[Quantity.CLOCK] = statistics.median_low(values[Quantity.CLOCK])

    def compared(part: Part) -> Part:
        findings, measurements = list(part.findings), []
        for each in part.measurements:
            median = 0 if each.is_host_bound else usual.get(each.quantity, 0)
            least = median * (CLOCK_SHARE if each.quantity is Quantity.CLOCK else ALL_REDUCE_SHARE)
            measurements.append(replace(each, peers=spreads[each.quantity], least=least or None))
            for device, value in each.values.items():
                if value < least:
                    findings.append(causes.GPU_LOAD_SLOW.found(_slow(each.quantity, value, median), device))
        is_compared = any(each.quantity is Quantity.ALL_REDUCE and each.least for each in measurements)
        note = "" if is_compared or not part.summary else "; their speed was not compared with other nodes'"
        part = replace(part, summary=part.summary + note, measurements=tuple(measurements))
        return part.with_findings(findings)

    return {name: compared(part) for name, part in parts.items()}


def _slow(quantity: Quantity, value: float, median: float) -> str:
    if quantity is Quantity.CLOCK:
        return f"under load, it ran at {value / 1e6:.0f} MHz, and most GPUs of its kind at {median / 1e6:.0f}"
    return f"its all-reduces reached {value / 1e9:.3g} GB/s, and those of most peers {median / 1e9:.3g}"
