"""The rules on GPUs: a hung driver, resets, lost GPUs, heat, and errors in memory."""

from collections.abc import Callable, Iterator

from ringwatch.health.rule import Facts, Findings, RuleFunction, RuleHistory, Undecided, Values, rule
from ringwatch.health.rules.kmsg import with_kernel_lines
from ringwatch.isolation import FOR_WANT_OF_CPU
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.gpu import Gpu, GpuReading, Throttle
from ringwatch.model.kernel import Unattributed


def siblings_of(gpu: Gpu, facts: Facts) -> list[Gpu]:
    return [other for other in facts.readings.gpus if other.model == gpu.model and other.uuid != gpu.uuid]


def for_each_gpu(judge: Callable[[Gpu, Facts, RuleHistory], Findings]) -> RuleFunction:
    """Turn a check of one GPU into a check of all. An unreadable GPU keeps its previous finding."""

    def check(facts: Facts, history: RuleHistory) -> Findings:
        reading = facts.readings.gpu
        if reading is None:
            yield Undecided()
            return
        if reading.unreadable:
            yield from map(Undecided, history.previous.keys() - {gpu.uuid for gpu in reading.gpus})
        for gpu in reading.gpus:
            yield from judge(gpu, facts, history)

    return check


@rule(causes.NVML_HUNG)
def nvml_hung(facts: Facts, _history: RuleHistory) -> Findings:
    collector = next((each for each in facts.collectors if each.name == "gpu"), None)
    if collector is None or (not collector.success and collector.duration_seconds is None):
        yield Undecided()  # under a hold, or the first read is still under way
    elif FOR_WANT_OF_CPU in collector.error:
        yield Undecided()
    elif collector.hung:
        yield causes.NVML_HUNG.found(collector.error)


def _unopenable(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield each GPU that NVML cannot open, for no known reason, although it opens others."""
    reading = facts.readings.gpu
    for gpu in reading.unreadable if reading and reading.gpus else ():
        if not (gpu.denied or gpu.lost or gpu.needs_reset):
            yield gpu.uuid, f"NVML cannot open GPU {gpu.index} ({gpu.error})"


def _action_of(gpu: Gpu) -> str:
    return f"the driver's recovery action for GPU {gpu.index} is: {gpu.recovery_action}"


@with_kernel_lines(Unattributed.DRIVER_FAILED, _unopenable)
@rule(causes.GPU_RESET_REQUIRED)
def gpu_reset_required(facts: Facts, history: RuleHistory) -> Findings:
    yield from _reset_requested(facts, history)
    for gpu in facts.readings.gpu.unreadable if facts.readings.gpu else ():
        if gpu.needs_reset:
            yield causes.GPU_RESET_REQUIRED.found(f"NVML cannot open GPU {gpu.index}: {gpu.error}", gpu.uuid)


@for_each_gpu
def _reset_requested(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    # An unknown action clears the finding: drivers before 570 report none, not even after a reset.
    if gpu.needs_reset:
        fix = RESET_FIXES.get(gpu.recovery_action or "", "")
        yield causes.GPU_RESET_REQUIRED.found(_action_of(gpu), gpu.uuid, fix=fix)


@rule(causes.GPU_RECOVERY_PENDING)
@for_each_gpu
def gpu_recovery_pending(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    if gpu.recovery_action not in (None, "none") and not gpu.needs_reset:
        fix = RECOVERY_FIXES.get(gpu.recovery_action or "", "")
        yield causes.GPU_RECOVERY_PENDING.found(_action_of(gpu), gpu.uuid, fix=fix)


REBOOT = "Drain the node and reboot it: a reset of the GPU is not enough. The kernel log's Xids tell why."
RESET_FIXES = {"reboot": REBOOT, "system reboot": REBOOT}
RECOVERY_FIXES = {
    "drain P2P": "The fabric has changed this GPU's links. Let the jobs that use NVLink on it end; "
    "the driver then lifts the action. No reset is needed.",
    "IMEX recovery": "The IMEX daemon ended while memory was shared with other nodes. Start nvidia-imex "
    "again, on all nodes of this NVLink domain if that is not enough. No reset is needed.",
}


SEEN = "seen"
# A GPU whose UUID was never read has its peak under the device "", with this name or its address.
NAMELESS = "nameless"


def _gpus_seen(facts: Facts) -> Values:
    if reading := facts.readings.gpu:
        yield from (((gpu.uuid, SEEN), 1) for gpu in reading.gpus)
        yield from ((("", address), 1) for address in reading.unlisted)
        yield from ((("", f"{NAMELESS} {gpu.index}"), 1) for gpu in reading.unreadable if not gpu.uuid)


@rule(causes.GPU_LOST, peaks=_gpus_seen)
def gpu_lost(facts: Facts, history: RuleHistory) -> Findings:
    reading = facts.readings.gpu
    if reading is None:
        yield Undecided()
        return
    addresses = {part.device: part.pci_address for part in facts.parts_of(Component.GPU)}
    listed = {gpu.uuid for gpu in reading.every}
    missing = {
        uuid
        for uuid, name in (*history.peaks, *history.dismissed)
        if name == SEEN and uuid not in listed and addresses.get(uuid) not in reading.passed_through
    }
    yield from _missing(missing, reading, history)
    yield from _unreadable(reading, history, nameless_are_known=bool(missing))
    unlisted = set(reading.unlisted) - {addresses.get(uuid) for uuid in missing}
    for address in sorted(unlisted):
        if ("", address) not in history.dismissed:
            yield _unlisted(address, facts)
    present, expected = len(reading.every) + len(reading.passed_through), facts.expect.gpus
    named_already = missing & {uuid for uuid, _ in history.peaks}
    if expected is not None and present + len(named_already) < expected:
        yield causes.GPU_LOST.found(f"this node has {present} GPUs, but `expect` says {expected}")


def _unlisted(address: str, facts: Facts) -> Finding:
    """Report a GPU that NVML does not list. It may only be hidden, unless the kernel logged a failure."""
    events = facts.readings.kmsg.events if facts.readings.kmsg else ()
    if any((each.event, each.pci_address) == ("init_failed", address) for each in events):
        return causes.GPU_LOST.found(
            f"the driver could not start the GPU at {address}, and NVML does not list it"
        )
    evidence = f"the driver holds the GPU at {address}, but NVML does not list it"
    return causes.GPU_LOST.found(evidence, severity=Severity.WARNING)


def _missing(uuids: set[str], reading: GpuReading, history: RuleHistory) -> Findings:
    # A new agent cannot read the UUID of a GPU that it cannot open, so these may be the missing ones.
    nameless = [gpu for gpu in reading.unreadable if not gpu.uuid]
    may_be_there = sum(not gpu.lost for gpu in nameless) >= len(uuids)
    for uuid in uuids:
        if (uuid, SEEN) not in history.peaks:
            continue
        if not may_be_there:
            yield causes.GPU_LOST.found(
                "the GPU was here earlier in this boot, and NVML no longer finds it", uuid
            )
        elif all(gpu.denied or gpu.needs_reset for gpu in nameless):
            yield Undecided(uuid)
        else:
            yield causes.GPU_LOST.found("NVML can no longer open the GPU", uuid, severity=Severity.WARNING)


def _unreadable(reading: GpuReading, history: RuleHistory, *, nameless_are_known: bool) -> Findings:
    for gpu in reading.unreadable:
        if gpu.uuid:
            is_settled = (gpu.uuid, SEEN) not in history.peaks
        else:
            is_settled = nameless_are_known or ("", f"{NAMELESS} {gpu.index}") in history.dismissed
        if is_settled:
            continue
        if gpu.lost:
            yield causes.GPU_LOST.found(f"NVML says that GPU {gpu.index} has fallen off the bus", gpu.uuid)
        elif reading.gpus and not (gpu.denied or gpu.needs_reset):
            evidence = f"NVML opens the other GPUs, but not GPU {gpu.index}: {gpu.error}"
            yield causes.GPU_LOST.found(evidence, gpu.uuid, severity=Severity.WARNING)


# A slowdown that comes and goes counts for as long as it takes this share of the window.
SLOWDOWN_WINDOW = 60
MIN_SLOWDOWN_SHARE = 0.25
SLOWDOWNS = {Throttle.HW_THERMAL: "heat", Throttle.HW_POWER_BRAKE: "the power brake"}


def _throttled_seconds(facts: Facts) -> Values:
    for gpu in facts.readings.gpus:
        yield from (((gpu.uuid, reason), gpu.throttled_seconds.get(reason)) for reason in SLOWDOWNS)


@rule(causes.GPU_SLOWDOWN, counters=_throttled_seconds, window=SLOWDOWN_WINDOW, collector="gpu")
@for_each_gpu
def gpu_slowdown(gpu: Gpu, _facts: Facts, history: RuleHistory) -> Findings:
    def applies(reason: Throttle) -> bool:
        increase = history.increases.get((gpu.uuid, reason))
        is_frequent = increase is not None and increase.amount >= MIN_SLOWDOWN_SHARE * max(
            increase.seconds, SLOWDOWN_WINDOW
        )
        return is_frequent or reason in (gpu.throttles or ())

    reasons = [words for reason, words in SLOWDOWNS.items() if applies(reason)]
    if reasons or applies(Throttle.HW_SLOWDOWN):
        why = f" for {' and '.join(reasons)}" if reasons else ""
        yield causes.GPU_SLOWDOWN.found(
            f"the hardware slows GPU {gpu.index} down{why}{_state(gpu)}", gpu.uuid
        )
    elif gpu.throttles is None:
        yield Undecided(gpu.uuid)


MIN_MARGIN_CELSIUS = 5
# Some drivers give a margin of zero for a GPU that is cold.
MIN_HOT_CELSIUS = 60


@rule(causes.GPU_HOT)
@for_each_gpu
def gpu_hot(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    margin, throttles = gpu.temperature_margin_celsius, gpu.throttles or ()
    if Throttle.SW_THERMAL in throttles and Throttle.IDLE not in throttles:
        yield causes.GPU_HOT.found(f"the driver slows GPU {gpu.index} down to cool it{_state(gpu)}", gpu.uuid)
    elif gpu.temperature_celsius is None:
        yield Undecided(gpu.uuid)
    elif margin is not None and margin < MIN_MARGIN_CELSIUS and gpu.temperature_celsius >= MIN_HOT_CELSIUS:
        yield causes.GPU_HOT.found(
            f"GPU {gpu.index} has {margin:g} °C left to its limit{_state(gpu)}", gpu.uuid
        )


def _state(gpu: Gpu) -> str:
    details = []
    if gpu.temperature_celsius is not None:
        details.append(f"{gpu.temperature_celsius:g} °C")
    if gpu.sm_clock_hertz and gpu.max_sm_clock_hertz:
        details.append(f"{gpu.sm_clock_hertz / 1e6:.0f} of {gpu.max_sm_clock_hertz / 1e6:.0f} MHz")
    return f" ({', '.join(details)})" if details else ""


CONTAINED_XID = 94
UNCONTAINED_XIDS = {48, 95, 140}


def _uncorrected_errors(facts: Facts) -> Values:
    return (each for gpu in facts.readings.gpus for each in _uncorrected_counts(gpu))


def _uncorrected_counts(gpu: Gpu) -> Values:
    # The lifetime count shows a new error after a dismissed one, even across a reset.
    yield (gpu.uuid, "since reset"), gpu.memory.uncorrected_errors
    yield (gpu.uuid, "lifetime"), gpu.memory.lifetime_uncorrected_errors


@rule(causes.GPU_ECC_UNCORRECTABLE, peaks=_uncorrected_errors)
@for_each_gpu
def gpu_ecc_uncorrectable(gpu: Gpu, facts: Facts, history: RuleHistory) -> Findings:
    cause, count = causes.GPU_ECC_UNCORRECTABLE, gpu.memory.uncorrected_errors
    if gpu.memory.sram_threshold_exceeded:
        evidence = f"the uncorrectable SRAM errors of GPU {gpu.index} are over NVIDIA's threshold"
        yield cause.found(evidence, gpu.uuid, fix=causes.REPLACE)
    if count is None:
        yield Undecided(gpu.uuid)
    elif count and any(
        (value or 0) > history.dismissed.get(key, 0) for key, value in _uncorrected_counts(gpu)
    ):
        evidence = f"GPU {gpu.index} has had {count} uncorrectable ECC error(s) since its last reset"
        contained = cause.found(
            f"{evidence}, which the driver confined to their process (Xid {CONTAINED_XID})",
            gpu.uuid,
            severity=Severity.WARNING,
        )
        logged = facts.readings.kmsg.xids if facts.readings.kmsg else ()
        xids = {xid.code for xid in logged if xid.pci_address == gpu.pci_address}
        # After a restart the Xid may have left the log, but it still explains the same errors.
        is_contained = CONTAINED_XID in xids or history.previous.get(gpu.uuid) == contained
        yield contained if is_contained and not xids & UNCONTAINED_XIDS else cause.found(evidence, gpu.uuid)


# A weak cell gives a few corrected errors, and a storm that stalls the driver gives thousands a second.
STORM_WINDOW = 600
MAX_CORRECTED_PER_SECOND = 10


def _corrected_errors(facts: Facts) -> Values:
    return (((gpu.uuid, "corrected"), gpu.memory.corrected_errors) for gpu in facts.readings.gpus)


@rule(causes.GPU_ECC_STORM, counters=_corrected_errors, window=STORM_WINDOW, collector="gpu")
@for_each_gpu
def gpu_ecc_storm(gpu: Gpu, _facts: Facts, history: RuleHistory) -> Findings:
    increase = history.increases.get((gpu.uuid, "corrected"))
    if increase and increase.amount >= MAX_CORRECTED_PER_SECOND * max(increase.seconds, STORM_WINDOW):
        evidence = (
            f"GPU {gpu.index} had {increase.amount:.0f} corrected ECC errors in {increase.seconds:.0f} s"
        )
        yield causes.GPU_ECC_STORM.found(evidence, gpu.uuid)


@rule(causes.GPU_REMAP_PENDING)
@for_each_gpu
def gpu_remap_pending(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    memory = gpu.memory
    pending = {
        "remap a row of memory": memory.remap_pending,
        "retire a page of memory": memory.retirement_pending,
        "replace a memory channel or compute unit": memory.repair_pending,
    }
    if repairs := [repair for repair, is_pending in pending.items() if is_pending]:
        yield causes.GPU_REMAP_PENDING.found(
            f"GPU {gpu.index} waits for a reset to {' and '.join(repairs)}", gpu.uuid
        )
    elif memory.remap_pending is None and memory.retirement_pending is None and not gpu.use.mig:
        yield Undecided(gpu.uuid)  # Under MIG the answer would never come.


# The limits of DCGM's health watch.
MAX_REMAPPED_ROWS = 512
MAX_RETIRED_PAGES = 63


@rule(causes.GPU_REMAP_FAILED)
@for_each_gpu
def gpu_remap_failed(gpu: Gpu, _facts: Facts, _history: RuleHistory) -> Findings:
    cause, memory = causes.GPU_REMAP_FAILED, gpu.memory
    pages = (memory.corrected_pages or 0) + (memory.uncorrected_pages or 0)
    if memory.remap_failed:
        yield cause.found(f"GPU {gpu.index} has failed to remap a row of memory", gpu.uuid)
    elif memory.unrepairable:
        yield cause.found(f"the driver says that the memory of GPU {gpu.index} cannot be repaired", gpu.uuid)
    elif (memory.uncorrected_rows or 0) >= MAX_REMAPPED_ROWS:
        evidence = f"GPU {gpu.index} has remapped {memory.uncorrected_rows} rows for uncorrectable errors"
        yield cause.found(evidence, gpu.uuid)
    elif pages >= MAX_RETIRED_PAGES:
        yield cause.found(f"GPU {gpu.index} has retired {pages} pages of memory", gpu.uuid)
    elif memory.remap_failed is None and memory.uncorrected_pages is None:
        yield Undecided(gpu.uuid)
