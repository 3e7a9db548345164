"""Sums up the node for its peers to compare themselves with."""

from collections import Counter
from collections.abc import Sequence

from ringwatch.model.nics import Layouts
from ringwatch.model.snapshot import Readings
from ringwatch.model.traits import RailTraits, Traits
from ringwatch.probes.rails import Rail
from ringwatch.probes.rdma import gid_family


def traits_of(
    readings: Readings, rails: Sequence[Rail], nccl_version: str, layouts: Layouts | None = None
) -> Traits:
    gpu = readings.gpu
    models = Counter(each.model for each in gpu.gpus) if gpu else Counter()
    all_read = readings.rdma and not readings.rdma.stalled and readings.netdev
    return Traits(
        product=readings.pci.product if readings.pci else "",
        gpu_model=max(models, key=models.__getitem__, default=""),
        gpus=len(gpu.every) if gpu else None,
        driver=gpu.driver_version if gpu else "",
        nccl=nccl_version,
        rails={rail.name: _rail_traits(rail, readings) for rail in rails} if all_read else None,
        layouts=layouts or {},
    )


def _rail_traits(rail: Rail, readings: Readings) -> RailTraits:
    link = rail.port if rail.is_rdma else rail.interface
    # The MTU of an IPoIB interface is not that of its RDMA port.
    interface = rail.interface if rail.nic.link_layer == "Ethernet" else None
    return RailTraits(
        up=link.up if link and not rail.nic.away else None,  # a card that is gone may be in a pod
        mtu=interface.mtu_bytes if interface else None,
        pci_address=rail.nic.pci_address,
        model=rail.nic.model,
        firmware=rail.port.firmware if rail.port else "",
        position=rail.position,
        subnet=rail.nic.subnet,
        by_subnet=rail.matched_by == "subnet",
        fabric=", ".join(filter(None, [rail.fabric, gid_family(rail)])),
        qos=_qos(rail, readings),
        extra=rail.fallback or (rail.optional and not rail.nic.subnet),
    )


def _qos(rail: Rail, readings: Readings) -> str:
    """The settings are on the card's own interface, not on a VLAN or a bond above it."""
    interfaces = readings.netdev.interfaces if readings.netdev and rail.is_rdma else ()
    qos = next(
        (each.qos for each in interfaces if each.qos and each.pci_address == rail.nic.pci_address), None
    )
    if qos is None:
        return ""
    priorities = ", ".join(map(str, qos.pfc))
    return f"{f'PFC on priority {priorities}' if priorities else 'no PFC'} and trust {qos.trust or 'unknown'}"
