"""The metrics of events in the kernel log."""

from collections import Counter
from collections.abc import Iterable, Sequence

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family, Sample
from ringwatch.metrics.gpu import GPU
from ringwatch.model.gpu import GpuReading
from ringwatch.model.health import DeviceIdentity, device_names
from ringwatch.model.kernel import EventCount, KernelReading

EVENT = ("source", "event", "device", "pci_bus_id")

XID_ERRORS = Family(
    "gpu_xid_errors_total",
    "Xid records in the kernel log. The label gpu is empty for a GPU that NVML does not list.",
    (*GPU, "xid"),
)
XID_LAST_SEEN = Family(
    "gpu_xid_last_timestamp_seconds",
    "When the Xid was last logged. Alert on this, since increase() misses a series' first event.",
    (*GPU, "xid", "pci_bus_id"),
)
EVENTS = Family(
    "kmsg_events_total",
    "Other hardware events in the kernel log. By source, event is: nvswitch, the SXid; aer, corrected, "
    "nonfatal, fatal, uncorrected, contained, reset_failed, recovery_failed or not_ready; nvidia, "
    "fallen_off_bus, init_failed, gsp_unresponsive, no_power, bar_invalid, nvlink_failed, "
    "fabric_out_of_sync or driver_failed; mlx5, firmware_fault, command_timeout, command_delayed, "
    "module_error, high_temperature, tx_timeout, cable_unplugged or slot_power. "
    "The label device is empty for a bridge, an NVSwitch or a line that names no GPU.",
    EVENT,
)
EVENT_LAST_SEEN = Family("kmsg_event_last_timestamp_seconds", "When the event was last logged.", EVENT)
MISSED_RECORDS = Family(
    "kmsg_missed_records_total", "A lower bound on kernel log records that went uncounted."
)

Labelled = list[tuple[tuple[str, ...], EventCount]]


def kernel_metrics(
    kernel: KernelReading, known: GpuReading, parts: Sequence[DeviceIdentity]
) -> Iterable[Metric]:
    gpus = {gpu.pci_address: (str(gpu.index), gpu.uuid) for gpu in known.every}
    names = device_names(parts)
    xids: Labelled = [
        ((*gpus.get(xid.pci_address, ("", xid.uuid or names.get(xid.pci_address, ""))), str(xid.code)), xid)
        for xid in kernel.xids
    ]
    yield XID_ERRORS.of(_totals(xids))
    yield XID_LAST_SEEN.of(_latest([((*labels, xid.pci_address), xid) for labels, xid in xids]))
    events: Labelled = [
        ((each.source.value, each.event, names.get(each.pci_address, ""), each.pci_address), each)
        for each in kernel.events
    ]
    yield EVENTS.of(_totals(events))
    yield EVENT_LAST_SEEN.of(_latest(events))
    yield MISSED_RECORDS.of([((), kernel.missed_records)])


def _totals(events: Labelled) -> Iterable[Sample]:
    """Add up events with equal labels, as of GPUs that have no name. A scrape must not repeat a series."""
    totals: Counter[tuple[str, ...]] = Counter()
    for labels, event in events:
        totals[labels] += event.count
    return totals.items()


def _latest(events: Labelled) -> Iterable[Sample]:
    latest: dict[tuple[str, ...], float] = {}
    for labels, event in events:
        latest[labels] = max(event.last_seen, latest.get(labels, 0))
    return latest.items()
