"""The series of the kernel log and of the PCI bus, as a scrape shows them."""

from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from ringwatch.metrics.kmsg import kernel_metrics
from ringwatch.metrics.pci import pci_metrics
from ringwatch.model.findings import Component
from ringwatch.model.gpu import Gpu, GpuReading, UnreadableGpu
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.kernel import EventCount, Gravity, KernelReading, Source, XidCount
from ringwatch.model.pci import CardState, PciCard, PcieLink, PciReading
from ringwatch.model.snapshot import Readings
from tests.labs.prometheus import promtool_verdict

GPU = Gpu(index=0, uuid="GPU-a", pci_address="0000:1b:00.0")
LOST = UnreadableGpu(1, "GPU is lost", lost=True, uuid="GPU-b", pci_address="0000:2b:00.0")
CARD = "0000:5c:00.0"
PARTS = (
    DeviceIdentity(device="mlx5_0", component=Component.RDMA, pci_address=CARD),
    DeviceIdentity(device="ib0", component=Component.NETDEV, pci_address=CARD),
)
EVENTS = (
    EventCount(source=Source.MLX5, event="tx_timeout", pci_address=CARD, count=2, last_seen=1000),
    EventCount(source=Source.NVSWITCH, event="20034", pci_address="0000:a9:00.0", count=1, last_seen=900),
)
LINKS = (
    PcieLink(address=CARD, width=16, speed=32, max_width=16, max_speed=32),
    PcieLink(address="0000:5a:00.0", width=8, speed=16, max_width=16, max_speed=32),
)
BUS = PciReading(
    cards=(
        PciCard(address=CARD, state=CardState.PRESENT, links=LINKS, redirecting_bridges=("0000:5b:01.0",)),
        PciCard(address="0000:6c:00.0", state=CardState.SILENT, links=(PcieLink(address="0000:6c:00.0"),)),
        PciCard(address="0000:7c:00.0", state=CardState.EXCLUDED),
        PciCard(address="0000:8c:00.0"),
    ),
    gpudirect=False,
)


def scrape(**readings):
    gpus = GpuReading(gpus=(GPU,), unreadable=(LOST,))
    snapshot = SimpleNamespace(readings=Readings(**readings), known_gpus=gpus, parts=PARTS)
    kernel, pci = snapshot.readings.kmsg, snapshot.readings.pci
    metrics = [*kernel_metrics(kernel, snapshot.known_gpus, snapshot.parts)] if kernel else []
    metrics += pci_metrics(pci, snapshot.parts) if pci else []
    return generate_latest(SimpleNamespace(collect=lambda: metrics)).decode()


def series(name="", **readings):
    lines = scrape(**readings).splitlines()
    return [line.removeprefix("ringwatch_") for line in lines if line.startswith(f"ringwatch_{name}")]


def xid(address, code=79, count=1, last_seen=1000, **more):
    return XidCount(pci_address=address, code=code, count=count, last_seen=last_seen, **more)


def test_xids_carry_the_labels_of_their_gpu_even_when_it_is_lost():
    kernel = KernelReading(xids=(xid(GPU.pci_address, 13, count=3), xid(LOST.pci_address)), missed_records=2)
    assert series(kmsg=kernel) == [
        'gpu_xid_errors_total{gpu="0",uuid="GPU-a",xid="13"} 3.0',
        'gpu_xid_errors_total{gpu="1",uuid="GPU-b",xid="79"} 1.0',
        'gpu_xid_last_timestamp_seconds{gpu="0",pci_bus_id="0000:1b:00.0",uuid="GPU-a",xid="13"} 1000.0',
        'gpu_xid_last_timestamp_seconds{gpu="1",pci_bus_id="0000:2b:00.0",uuid="GPU-b",xid="79"} 1000.0',
        "kmsg_missed_records_total 2.0",
    ]


def test_xids_of_unknown_gpus_are_kept_without_repeating_a_series():
    xids = (xid("0000:01:00.0"), xid("0000:02:00.0", count=2), xid("0000:03:00.0", uuid="GPU-c"))
    assert series("gpu_xid_errors", kmsg=KernelReading(xids=xids)) == [
        'gpu_xid_errors_total{gpu="",uuid="",xid="79"} 3.0',
        'gpu_xid_errors_total{gpu="",uuid="GPU-c",xid="79"} 1.0',
    ]
    assert len(set(series("gpu_xid_last", kmsg=KernelReading(xids=xids)))) == 3


def test_the_gravities_of_one_xid_make_one_series():
    xids = (xid(GPU.pci_address, 149, last_seen=2000, gravity=Gravity.FATAL), xid(GPU.pci_address, 149, 5))
    assert [line.split()[1] for line in series("gpu_xid", kmsg=KernelReading(xids=xids))] == ["6.0", "2000.0"]


def test_other_events_name_their_card():
    card = '{device="mlx5_0",event="tx_timeout",pci_bus_id="0000:5c:00.0",source="mlx5"}'
    switch = '{device="",event="20034",pci_bus_id="0000:a9:00.0",source="nvswitch"}'
    assert series("kmsg_event", kmsg=KernelReading(events=EVENTS)) == [
        f"kmsg_events_total{card} 2.0",
        f"kmsg_events_total{switch} 1.0",
        f"kmsg_event_last_timestamp_seconds{card} 1000.0",
        f"kmsg_event_last_timestamp_seconds{switch} 900.0",
    ]


def test_series_of_a_bus():
    assert series(pci=BUS) == [
        'pci_card_info{device="mlx5_0",pci_bus_id="0000:5c:00.0",state="present"} 1.0',
        'pci_card_info{device="",pci_bus_id="0000:6c:00.0",state="silent"} 1.0',
        'pci_card_link_ratio{device="mlx5_0",pci_bus_id="0000:5c:00.0"} 0.25',
        "pci_acs_redirecting_bridges 1.0",
        "pci_gpudirect_available 0.0",
    ]


def test_failed_sensors_and_an_empty_bus_have_no_series():
    assert series() == series(pci=PciReading()) == []


@pytest.mark.lab
def test_promtool_accepts_the_text():
    kernel = KernelReading(xids=(xid(GPU.pci_address), xid("0000:01:00.0")), events=EVENTS)
    assert promtool_verdict(scrape(kmsg=kernel, pci=BUS)) == (0, "")
