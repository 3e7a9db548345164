"""Remembers the switch port of each of the node's ports, and works out each rail's leaf from them."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ringwatch.model.node import EVERY, Location, Nic, NodeConfig, Switch
from ringwatch.model.snapshot import Readings
from ringwatch.model.switches import SwitchPort
from ringwatch.topology.cabling import places_of
from ringwatch.topology.rails import Rail

log = logging.getLogger(__name__)

FORGET_AFTER = 600  # seconds for which a port has worked while its switch was silent
PEER_LIFETIME = 3600
MAX_PEERS = 64


class SwitchTable:
    """The node's switches. The daemon updates it before each snapshot, and saves `ports`.

    A dead switch is silent, so a port keeps its switch until it sees another, or works without it.
    """

    def __init__(self, domain_setting: Mapping[str, str], saved: Iterable[SwitchPort] = ()) -> None:
        self._setting = domain_setting
        self._ports = {each.place: replace(each, silent=True) for each in saved}
        self._silent_since: dict[str, float] = {}
        self._former_ids: set[str] = set()  # peers may still name a switch that has been replaced
        self._peers: dict[str, tuple[float, NodeConfig]] = {}
        self._compared: tuple[object, Mapping[str, NodeConfig]] = None, {}  # at the last update
        self._of_rails: dict[str, list[SwitchPort]] = {}
        self._labels: dict[str, str] = {}
        self.by_rail: dict[str, Switch] = {}  # without the rails that the `domain` setting names

    @property
    def ports(self) -> tuple[SwitchPort, ...]:
        return tuple(self._ports[place] for place in sorted(self._ports))

    @property
    def peers(self) -> dict[str, NodeConfig]:
        """The peers met lately that have a card on one of this node's leaves, by node name."""
        return {node: config for node, (_, config) in self._peers.items()}

    def update(
        self,
        seen: Sequence[SwitchPort],
        readings: Readings,
        *,
        nics: Sequence[Nic],
        rails: Sequence[Rail],
        place: Location,
        peers: Mapping[str, NodeConfig],
        failing: Collection[str],
        now: float,
    ) -> None:
        """Take in what the ports see now. `peers` were met lately, and `failing` names rails."""
        self._labels = {rail.name: place.label(rail.name) for rail in rails}
        self._note(seen, nics)
        places = {rail.name: places_of(rail.nic, readings.interfaces) for rail in rails}
        in_trouble = {each for rail in failing for each in places.get(rail, ())}
        self._forget_silent(_up(readings) - in_trouble, now)
        self._meet(peers, now)
        self._of_rails = {
            rail: [self._ports[each] for each in sorted(own) if each in self._ports]
            for rail, own in places.items()
        }
        leaves = {
            rail: _leaf(ports) or self._leaf_of_peers(rail)
            for rail, ports in self._of_rails.items()
            if not (self._setting.get(rail) or self._setting.get(EVERY))
        }
        self.by_rail = {rail: leaf for rail, leaf in leaves.items() if leaf}

    def described(self, config: NodeConfig, *, names_match: bool | None) -> NodeConfig:
        """Add each rail's switch, and how the cabling file fits, to the config that peers get."""
        if config.rails is None:
            return config
        rails = {
            name: replace(
                rail,
                switch=_leaf([each for each in self._of_rails.get(name, ()) if not each.silent]),
                label=self._labels.get(name, ""),
            )
            for name, rail in config.rails.items()
        }
        return replace(config, rails=rails, cabling_names_match=names_match)

    def forget(self, places: Collection[str]) -> None:
        self._ports = {place: each for place, each in self._ports.items() if place not in places}

    def start_afresh(self) -> None:
        self._ports = {}

    def _note(self, seen: Sequence[SwitchPort], nics: Sequence[Nic]) -> None:
        # After a reboot, a name may belong to another card.
        names: dict[tuple[str, int | None], str] = {
            (nic.pci_address or nic.device, nic.port): nic.device for nic in nics if nic.port
        }
        interfaces = {(nic.device, nic.pci_address) for nic in nics if nic.port is None}
        remembered = [
            replace(each, device=device, silent=True)
            for each in self._ports.values()
            if (device := names.get((each.pci_address or each.device, each.port), each.device))
            and (each.port or not interfaces or (device, each.pci_address) in interfaces)
        ]
        # A switch port has one cable, so if another port sees it now, this one's cable has moved.
        taken = {(each.switch_id, each.switch_port) for each in seen}
        live = {each.place for each in seen}
        self._ports = {
            each.place: each
            for each in remembered
            if each.place in live or (each.switch_id, each.switch_port) not in taken
        }
        for port in seen:
            before = self._ports.get(port.place)
            is_same = before and (before.switch_id, before.switch) == (port.switch_id, port.switch)
            if before and before.switch_id != port.switch_id:
                self._former_ids = {before.switch_id, *list(self._former_ids)[:MAX_PEERS]}
                self._peers = {}  # their cables may have moved too
            if not before or before.switch_id != port.switch_id:
                log.info("%s is plugged into %s port %s", port.place, port.switch, port.switch_port)
            repeats = port.name_repeats or bool(before and is_same and before.name_repeats)
            self._ports[port.place] = replace(port, name_repeats=repeats)

    def _forget_silent(self, working: Collection[str], now: float) -> None:
        """Forget a switch that stays silent while its port works: the cable may lead elsewhere by now."""
        self._silent_since = {
            place: self._silent_since.get(place, now)
            for place, port in self._ports.items()
            if port.silent and place in working
        }
        for place, since in self._silent_since.items():
            if now - since >= FORGET_AFTER:
                del self._ports[place]

    def _meet(self, peers: Mapping[str, NodeConfig], now: float) -> None:
        ids = {each.switch_id for each in self._ports.values()}
        labels = set(self._labels.values()) - {""}
        switches = {_switch(each) for each in self._ports.values()}
        own_before, peers_before = self._compared
        self._compared = (ids, labels), peers
        for node, config in peers.items():
            if peers_before.get(node) is config and own_before == (ids, labels):
                continue
            rails = [each for each in (config.rails or {}).values() if each.switch]
            theirs = {each.switch for each in rails if each.switch}
            switches |= theirs
            self._peers.pop(node, None)
            if any(ids.intersection(each.ids) for each in theirs) or labels & {each.label for each in rails}:
                self._peers[node] = now, config
        latest = list(self._peers.items())[-MAX_PEERS:]
        self._peers = {node: met for node, met in latest if now - met[0] < PEER_LIFETIME}
        for place, port in self._ports.items():
            if not port.name_repeats and any(self._shows_repeat(port, each) for each in switches):
                self._ports[place] = replace(port, name_repeats=True)

    def _shows_repeat(self, port: SwitchPort, other: Switch) -> bool:
        """Whether a peer's view of a switch shows that the port's switch shares its name with another."""
        if port.switch_id in other.ids:
            return other.name == port.name_with_id != port.switch
        is_alike = other.name == port.switch or other.name.startswith(f"{port.switch} (")
        return is_alike and self._former_ids.isdisjoint(other.ids)

    def _leaf_of_peers(self, rail: str) -> Switch | None:
        """Adopt the switch that all peers with this node's label or subnet see, so that they alert as one."""
        label = self._labels[rail]
        alike = (config.rails.get(rail) for _, config in self._peers.values() if config.rails)
        names = {each.switch.name for each in alike if each and each.switch and label and each.label == label}
        return Switch(names.pop()) if len(names) == 1 else None


def _up(readings: Readings) -> set[str]:
    ports = {f"{each.device}:{each.port}" for each in readings.ports if each.up}
    return ports | {each.name for each in readings.interfaces if each.up}


def _switch(port: SwitchPort) -> Switch:
    return Switch(port.switch_name, (port.switch_id,))


def _leaf(ports: Sequence[SwitchPort]) -> Switch | None:
    """Join the switches of a rail's cables, of which a bond has several."""
    if not ports:
        return None
    names, ids = {each.switch_name for each in ports}, {each.switch_id for each in ports}
    return Switch("+".join(sorted(names)), tuple(sorted(ids)))
