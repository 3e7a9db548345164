"""Lets a ring that somebody has asked for skip the GPUs' idle wait, and no other ring."""

from collections.abc import Sequence

from ringwatch.model.rings import Lane, Waiver
from ringwatch.probes.admission import GpuAdmission
from ringwatch.probes.driver import Driver, Node
from ringwatch.probes.holds import Holds
from ringwatch.probes.probe import WorkerProbe
from ringwatch.probes.prober import WorkerProber


class WaivableProber(WorkerProber):
    """A node is in one GPU ring at a time, so a waiver that lasts as long as its probe serves no other."""

    def __init__(self, driver: Driver, holds: Holds, admission: GpuAdmission) -> None:
        super().__init__(driver, holds)
        self._admission = admission
        self._node: Node | None = None

    def update(self, node: Node) -> None:
        self._node = node
        self._list_lanes(node, None)

    def lanes(self, waiver: Waiver | None = None) -> dict[str, Lane]:
        if not (waiver and self._node and self.backend.on_gpus):
            return super().lanes()
        self._list_lanes(self._node, waiver)
        lanes = super().lanes()
        self._list_lanes(self._node, None)
        return lanes

    def open(self, rails: Sequence[str], waiver: Waiver | None = None) -> WorkerProbe:
        if self.backend.on_gpus:
            self._admission.waiver = waiver
        return super().open(rails)

    async def close(self, probe: WorkerProbe) -> None:
        try:
            await super().close(probe)
        finally:
            if self.backend.on_gpus:
                self._admission.waiver = None

    def _list_lanes(self, node: Node, waiver: Waiver | None) -> None:
        """The drivers ask admission, whose waiver is that of the probe that may be running."""
        running, self._admission.waiver = self._admission.waiver, waiver
        try:
            super().update(node)
        finally:
            self._admission.waiver = running
