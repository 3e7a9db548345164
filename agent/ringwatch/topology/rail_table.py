"""Keeps the node's rails in step with its readings, and their names in step with its peers'.

`config_of` sums up the node for its peers to compare themselves with.
"""

import ipaddress
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ringwatch.config.nccl import job_variables
from ringwatch.config.settings import Settings
from ringwatch.model.catalogue import bus, network, ring
from ringwatch.model.findings import Finding
from ringwatch.model.network import BYTES_PER_GIGABIT
from ringwatch.model.node import Layouts, Nic, NodeConfig, RailConfig
from ringwatch.model.snapshot import Readings
from ringwatch.topology import inventory
from ringwatch.topology.rails import Rail, find_rails, gid_family, own_layouts

T = TypeVar("T")

# Clearing one of these accepts that the port is out of use.
LOSSES = {network.IB_PORT_DOWN.name, network.NETDEV_DOWN.name, bus.NIC_DEAD.name}
LONGEST_LEAF_PREFIX = 28  # a smaller subnet may belong to a single port, and so may an IPv6 /64
OTHER_LEAVES = 2  # peers in other subnets that show a subnet for each leaf; one may have a wrong address


class RailTable:
    """The node's current rails. The daemon updates it before each snapshot, and saves nics and layouts."""

    def __init__(self, settings: Settings, nics: Sequence[Nic] = (), layouts: Layouts | None = None) -> None:
        self._settings = settings
        self.nics = tuple(nics)
        self.layouts = layouts or {}
        self.rails: list[Rail] = []
        self._last_inputs: object = None

    def update(
        self,
        readings: Readings,
        own_address: str,
        peers: Collection[NodeConfig] = (),
        without_rdma: Collection[str] = (),
    ) -> None:
        """Find the rails again. `without_rdma` has the slots on which RDMA has passed for no node."""
        inputs = readings, own_address, list(peers), set(without_rdma), self.nics, self.layouts
        if inputs == self._last_inputs:  # as after most rings
            return
        self._last_inputs = inputs
        self.nics = inventory.updated_nics(self.nics, readings, keep_virtual=bool(self._settings.rails))
        self.layouts = {
            kind: _usual_layout(slots, self.layouts.get(kind, ()), (peer.layouts.get(kind) for peer in peers))
            for kind, slots in own_layouts(self.nics).items()
        }
        self.rails = self._find(readings, own_address, without_rdma)
        compared = {rail.nic: _compared(rail, self.rails, peers) for rail in self.rails}
        if any(before != after for before, after in compared.items()):
            self.nics = tuple(compared.get(nic, nic) for nic in self.nics)
            self.rails = self._find(readings, own_address, without_rdma)

    def leaves(self) -> dict[str, str]:
        """Return the leaf of each rail on which every leaf has a subnet of its own."""
        return {rail.name: rail.nic.subnet for rail in self.rails if rail.nic.subnet_is_leaf}

    def await_only(self, slots: Collection[str]) -> None:
        """Stop waiting for an earlier boot's ports outside `slots`, whose cables or NICs have moved."""
        self.nics = tuple(
            replace(nic, seen_up=False) if nic.awaited and nic.seen_up and nic.slot not in slots else nic
            for nic in self.nics
        )

    def clear(self, finding: Finding) -> None:
        """Stop expecting the port, or its address, if the operator has accepted the loss."""

        def accepted(nic: Nic) -> Nic:
            if nic.device != finding.device or finding.port not in (None, nic.port):
                return nic
            if finding.cause == ring.ROCE_GID_LOST.name:
                return replace(nic, subnet="")
            return replace(nic, seen_up=False) if finding.cause in LOSSES else nic

        self.nics = tuple(map(accepted, self.nics))

    def _find(self, readings: Readings, own_address: str, without_rdma: Collection[str]) -> list[Rail]:
        return find_rails(
            self._settings.rails,
            self.nics,
            readings,
            own_address,
            layouts=self.layouts,
            is_for_jobs=self._is_for_jobs,
            without_rdma=without_rdma,
        )

    def _is_for_jobs(self, nic: Nic) -> bool:
        """Whether jobs use the RDMA port. One that is only incidental must be asked for by name."""
        chosen = job_variables(self._settings).hca_list
        if not chosen.selects(nic.device, nic.port or 1) and nic.device != nic.pci_address:
            return False
        return not nic.incidental or (bool(chosen.entries) and not chosen.excludes)


def _usual_layout(
    own: tuple[str, ...], adopted: tuple[str, ...], peers: Iterable[tuple[str, ...] | None]
) -> tuple[str, ...]:
    """Choose the order of ports that most peers use, so that a missing or extra NIC renames no other rail.

    A peer's layout counts only if it is a superset or a subset of this node's, as on the same model of
    server.
    """

    def fits(layout: tuple[str, ...]) -> bool:
        return bool(layout) and (set(layout) >= set(own) or set(layout) <= set(own))

    votes = Counter(layout for layout in peers if layout and fits(layout))
    # If no peer votes, keep the last layout, unless it lacks NICs that have been added.
    is_current = fits(adopted) and (adopted in votes or (not votes and len(adopted) >= len(own)))
    votes[adopted if is_current else own] += 1
    return max(votes, key=lambda layout: (votes[layout], len(layout), layout))


def _compared(rail: Rail, rails: Sequence[Rail], peers: Collection[NodeConfig]) -> Nic:
    """Set a NIC's `routed` and `subnet_is_leaf` by comparing its subnet with those of the peers' NICs."""
    nic = rail.nic
    if not nic.subnet or nic.link_layer != "Ethernet" or (nic.routed and nic.subnet_is_leaf):
        return nic
    own_subnets = {each.nic.subnet for each in rails}
    is_routed, elsewhere = nic.routed, 0
    for theirs in (peer.rails.values() for peer in peers if peer.rails):
        same = next((each for each in theirs if each.position == rail.position and each.subnet), None)
        if same is None:
            continue
        # Where both nodes have the same subnets, only their cards are in another order.
        differs = same.subnet not in own_subnets and all(each.subnet != nic.subnet for each in theirs)
        elsewhere += differs
        is_routed |= differs or not same.by_subnet
    is_leaf = nic.subnet_is_leaf or (elsewhere >= OTHER_LEAVES and _can_be_a_leaf(nic.subnet))
    return replace(nic, routed=is_routed, subnet_is_leaf=is_leaf)


def _can_be_a_leaf(subnet: str) -> bool:
    parsed = ipaddress.ip_network(subnet)
    return parsed.version == 4 and parsed.prefixlen <= LONGEST_LEAF_PREFIX


def config_of(
    readings: Readings, rails: Sequence[Rail], nccl_version: str, layouts: Layouts | None = None
) -> NodeConfig:
    gpu = readings.gpu
    model = _commonest(each.model for each in readings.gpus) or ""
    alike = [each for each in readings.gpus if each.model == model]
    all_read = readings.rdma and not readings.rdma.stalled and readings.netdev
    return NodeConfig(
        product=readings.pci.product if readings.pci else "",
        gpu_model=model,
        gpus=len(gpu.every) if gpu else None,
        vbios=_commonest(each.vbios_version for each in alike) or "",
        power_limit_watts=_commonest(round(each.power_limit_watts or 0) for each in alike),
        pcie_generation=_commonest(each.pcie.max_generation for each in alike),
        pcie_width=_commonest(each.pcie.max_width for each in alike),
        nvlinks=_commonest(each.nvlinks.active for each in alike if each.nvlinks and each.nvlinks.switched),
        driver=gpu.driver_version if gpu else "",
        nccl=nccl_version,
        rails={rail.name: _rail_config(rail, readings) for rail in rails} if all_read else None,
        layouts=layouts or {},
    )


def _commonest(values: Iterable[T | None]) -> T | None:
    known = Counter(filter(None, values))
    return max(known, key=known.__getitem__, default=None)


def _gigabits(rail: Rail, readings: Readings) -> float | None:
    """Return the rate of the rail's link. A bond's follows its number of members, so it has none."""
    link, address = rail.port if rail.is_rdma else rail.interface, rail.nic.pci_address
    is_bond = any(each.bond_state and each.pci_address == address for each in readings.interfaces if address)
    if link is None or not link.up or not link.rate_bytes_per_second or is_bond:
        return None
    return link.rate_bytes_per_second / BYTES_PER_GIGABIT


def _rail_config(rail: Rail, readings: Readings) -> RailConfig:
    link = rail.port if rail.is_rdma else rail.interface
    # The MTU of an IPoIB interface is not that of its RDMA port.
    interface = rail.interface if rail.nic.link_layer == "Ethernet" else None
    return RailConfig(
        up=link.up if link and not rail.nic.away else None,  # a card that is gone may be in a pod
        mtu=interface.mtu_bytes if interface else None,
        pci_address=rail.nic.pci_address,
        model=rail.nic.model,
        firmware=rail.port.firmware if rail.port else "",
        gigabits=_gigabits(rail, readings),
        position=rail.position,
        subnet=rail.nic.subnet,
        by_subnet=rail.matched_by == "subnet",
        fabric=", ".join(filter(None, [rail.fabric, gid_family(rail)])),
        qos=_qos(rail, readings),
        extra=rail.fallback or (rail.optional and not rail.nic.subnet),
    )


def _qos(rail: Rail, readings: Readings) -> str:
    """Describe the rail's QoS, which is set on the NIC's own interface and not on a VLAN or bond above it."""
    interfaces = readings.interfaces if rail.is_rdma else ()
    qos = next(
        (each.qos for each in interfaces if each.qos and each.pci_address == rail.nic.pci_address), None
    )
    if qos is None:
        return ""
    priorities = ", ".join(map(str, qos.pfc))
    return f"{f'PFC on priority {priorities}' if priorities else 'no PFC'} and trust {qos.trust}"
