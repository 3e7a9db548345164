"""Notices that a GPU was reset, which its driver does not write to the kernel log."""

import math
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from ringwatch.model.gpu import Gpu, GpuCheckpoint, GpuReading


class ResetWatch:
    """Compares each GPU with its last checkpoint. The kernel log sensor calls it after each read.

    A position is the number of a record in the kernel log.
    """

    def __init__(self) -> None:
        self._checkpoints: dict[str, GpuCheckpoint] = {}
        self._position = -1

    def restore(self, checkpoints: Mapping[str, GpuCheckpoint]) -> None:
        """Continue from what an earlier agent saved in this boot."""
        self._checkpoints = dict(checkpoints)

    def checkpoints(self, last_fault: int) -> dict[str, GpuCheckpoint]:
        """Return what to save, by PCI address. It is rounded down, so that the state file rarely changes."""
        return {
            address: replace(
                each, energy_joules=_power_of_two(each.energy_joules), position=min(each.position, last_fault)
            )
            for address, each in self._checkpoints.items()
        }

    def look(self, reading: GpuReading | None, position: int, asked: Collection[str] = ()) -> dict[str, int]:
        """Return the GPUs that were reset since their checkpoint: by address, a position before the reset.

        `asked` has the addresses of GPUs for which the driver had asked for a reset before the agent started.
        """
        resets = dict(self._resets(reading.gpus if reading else (), position, asked))
        self._position = position
        return resets

    def _resets(
        self, gpus: tuple[Gpu, ...], position: int, asked: Collection[str]
    ) -> Iterator[tuple[str, int]]:
        for gpu in gpus:
            address = gpu.pci_address
            if not address or (gpu.energy_joules is None and gpu.recovery_action is None):
                continue
            now = GpuCheckpoint(gpu.energy_joules, gpu.needs_reset, position)
            before = self._checkpoints.get(address) or replace(now, needs_reset=address in asked)
            self._checkpoints[address] = now
            restarted = _has_restarted(before.energy_joules, now.energy_joules)
            if gpu.recovery_action is None:
                # Without the driver's word, what was logged while the GPU was out of sight may be new.
                if restarted:
                    yield address, before.position
            elif not gpu.needs_reset and (restarted or before.needs_reset):
                yield address, max(self._position, before.position)


def _has_restarted(joules_before: float | None, joules: float | None) -> bool:
    """The energy counter starts from zero at a reset. A small step back proves nothing."""
    return joules_before is not None and joules is not None and joules < joules_before / 2


def _power_of_two(value: float | None) -> float | None:
    return 2.0 ** math.floor(math.log2(value)) if value else value
