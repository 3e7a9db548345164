"""Errors in a GPU's memory, and the repairs that follow them."""

from ringwatch.health.rule import Facts, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.gpu.each import for_each_gpu, readable_gpus
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.findings import Severity
from ringwatch.model.gpu import Gpu

# The limits of DCGM's health watch.
MOST_REMAPPED_ROWS = 512
MOST_RETIRED_PAGES = 63

# A weak cell gives a few corrected errors, and a storm that stalls the driver gives thousands a second.
STORM_WINDOW = 600
MOST_CORRECTED_PER_SECOND = 10

CONTAINED_XID = 94
UNCONTAINED_XIDS = {48, 95, 140}


def uncorrected_errors(facts: Facts) -> Values:
    return (each for gpu in readable_gpus(facts) for each in _uncorrected_errors(gpu))


def _uncorrected_errors(gpu: Gpu) -> Values:
    # The lifetime count tells a new error from a dismissed one even after a reset.
    yield (gpu.uuid, "since reset"), gpu.memory.uncorrected_errors
    yield (gpu.uuid, "lifetime"), gpu.memory.lifetime_uncorrected_errors


@for_each_gpu
def ecc_uncorrectable(gpu: Gpu, facts: Facts, past: Past) -> Verdicts:
    cause, count = causes.GPU_ECC_UNCORRECTABLE, gpu.memory.uncorrected_errors
    if gpu.memory.sram_threshold_exceeded:
        evidence = f"the uncorrectable SRAM errors of GPU {gpu.index} are over NVIDIA's threshold"
        yield cause.found(evidence, gpu.uuid, fix=causes.REPLACE)
    if count is None:
        yield Undecided(gpu.uuid)
    elif count and any((value or 0) > past.dismissed.get(key, 0) for key, value in _uncorrected_errors(gpu)):
        evidence = f"GPU {gpu.index} has had {count} uncorrectable ECC error(s) since its last reset"
        contained = cause.found(
            f"{evidence}, which the driver confined to their process (Xid {CONTAINED_XID})",
            gpu.uuid,
            severity=Severity.WARNING,
        )
        xids = _xids_of(gpu, facts)
        # After a restart the Xid may have left the log, but it still explains the same errors.
        if (
            CONTAINED_XID in xids or past.standing.get(gpu.uuid) == contained
        ) and not xids & UNCONTAINED_XIDS:
            yield contained
        else:
            yield cause.found(evidence, gpu.uuid)


def _xids_of(gpu: Gpu, facts: Facts) -> set[int]:
    xids = facts.readings.kmsg.xids if facts.readings.kmsg else ()
    return {xid.code for xid in xids if xid.pci_address == gpu.pci_address}


def corrected_errors(facts: Facts) -> Values:
    return (((gpu.uuid, "corrected"), gpu.memory.corrected_errors) for gpu in readable_gpus(facts))


@for_each_gpu
def ecc_storm(gpu: Gpu, _facts: Facts, past: Past) -> Verdicts:
    rise = past.rises.get((gpu.uuid, "corrected"))
    if rise and rise.amount >= MOST_CORRECTED_PER_SECOND * max(rise.seconds, STORM_WINDOW):
        evidence = f"GPU {gpu.index} had {rise.amount:.0f} corrected ECC errors in {rise.seconds:.0f} s"
        yield causes.GPU_ECC_STORM.found(evidence, gpu.uuid)


@for_each_gpu
def remap_pending(gpu: Gpu, _facts: Facts, _past: Past) -> Verdicts:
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


@for_each_gpu
def remap_failed(gpu: Gpu, _facts: Facts, _past: Past) -> Verdicts:
    cause, memory = causes.GPU_REMAP_FAILED, gpu.memory
    pages = (memory.corrected_pages or 0) + (memory.uncorrected_pages or 0)
    if memory.remap_failed:
        yield cause.found(f"GPU {gpu.index} has failed to remap a row of memory", gpu.uuid)
    elif memory.unrepairable:
        yield cause.found(f"the driver says that the memory of GPU {gpu.index} cannot be repaired", gpu.uuid)
    elif (memory.uncorrected_rows or 0) >= MOST_REMAPPED_ROWS:
        evidence = f"GPU {gpu.index} has remapped {memory.uncorrected_rows} rows for uncorrectable errors"
        yield cause.found(evidence, gpu.uuid)
    elif pages >= MOST_RETIRED_PAGES:
        yield cause.found(f"GPU {gpu.index} has retired {pages} pages of memory", gpu.uuid)
    elif memory.remap_failed is None and memory.uncorrected_pages is None:
        yield Undecided(gpu.uuid)
