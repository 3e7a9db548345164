"""What is known of the NCCL ring among this node's own GPUs."""

from msgspec import Struct

from ringwatch.model.findings import Finding


class LocalRingMemory(Struct, kw_only=True):
    """Times are the wall clock's."""

    last_run: float | None = None
    setbacks: int = 0  # runs in a row that began and came to no verdict
    last_success: float | None = None
    finding: Finding | None = None
    last_search: float | None = None  # that gave the finding
    not_ready_since: float | None = None  # when CUDA began to fail with error 802
    multicast_worked: bool = False  # a ring has passed with NVLink multicast (NVLS), in any boot

    def after_reboot(self) -> "LocalRingMemory":
        """Return what outlasts a reboot. A reboot can cure a finding, so the ring is due again."""
        return LocalRingMemory(multicast_worked=self.multicast_worked)
