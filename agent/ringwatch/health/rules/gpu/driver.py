"""A driver that does not answer, or that asks for a reset."""

from collections.abc import Iterator

from ringwatch.health.rule import Facts, Past, Undecided, Verdicts
from ringwatch.health.rules.gpu.each import for_each_gpu
from ringwatch.model.catalogue import gpu as causes
from ringwatch.model.gpu import Gpu
from ringwatch.sensors.cpu_starvation import FOR_WANT_OF_CPU

REBOOT = "Drain the node and reboot it: a reset of the GPU is not enough. The kernel log's Xids tell why."
RESET_FIXES = {"reboot": REBOOT, "system reboot": REBOOT}
RECOVERY_FIXES = {
    "drain P2P": "The fabric has changed this GPU's links. Let the jobs that use NVLink on it end; "
    "the driver then lifts the action. No reset is needed.",
    "IMEX recovery": "The IMEX daemon ended while memory was shared with other nodes. Start nvidia-imex "
    "again, on all nodes of this NVLink domain if that is not enough. No reset is needed.",
}


def nvml_hung(facts: Facts, _past: Past) -> Verdicts:
    collector = next((each for each in facts.collectors if each.name == "gpu"), None)
    if collector is None or (not collector.success and collector.duration_seconds is None):
        yield Undecided()  # under a hold, or the first read is still under way
    elif FOR_WANT_OF_CPU in collector.error:
        yield Undecided()
    elif collector.hung:
        yield causes.NVML_HUNG.found(collector.error)


def reset_required(facts: Facts, past: Past) -> Verdicts:
    yield from _asked_for(facts, past)
    for gpu in facts.readings.gpu.unreadable if facts.readings.gpu else ():
        if gpu.needs_reset:
            yield causes.GPU_RESET_REQUIRED.found(f"NVML cannot open GPU {gpu.index}: {gpu.error}", gpu.uuid)


@for_each_gpu
def _asked_for(gpu: Gpu, _facts: Facts, _past: Past) -> Verdicts:
    # None must not leave a finding standing: drivers before 570 never tell, not even after a reset.
    if gpu.needs_reset:
        fix = RESET_FIXES.get(gpu.recovery_action or "", "")
        yield causes.GPU_RESET_REQUIRED.found(_action_of(gpu), gpu.uuid, fix=fix)


@for_each_gpu
def recovery_pending(gpu: Gpu, _facts: Facts, _past: Past) -> Verdicts:
    if gpu.recovery_action not in (None, "none") and not gpu.needs_reset:
        fix = RECOVERY_FIXES.get(gpu.recovery_action or "", "")
        yield causes.GPU_RECOVERY_PENDING.found(_action_of(gpu), gpu.uuid, fix=fix)


def unopenable(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield each GPU that NVML cannot open although it opens others, and has no other verdict on."""
    reading = facts.readings.gpu
    for gpu in reading.unreadable if reading and reading.gpus else ():
        if not (gpu.denied or gpu.lost or gpu.needs_reset):
            yield gpu.uuid, f"NVML cannot open GPU {gpu.index} ({gpu.error})"


def _action_of(gpu: Gpu) -> str:
    return f"the driver's recovery action for GPU {gpu.index} is: {gpu.recovery_action}"
