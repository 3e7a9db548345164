"""Readings of made-up nodes."""

from ringwatch.config.settings import Settings
from ringwatch.model.network import Interface, NetdevReading, RdmaPort, RdmaReading
from ringwatch.model.snapshot import Readings
from ringwatch.topology.rail_table import RailTable

OWN_ADDRESS = "10.76.0.1"


def interface(name, *addresses, up=True, **fields):
    return Interface(name=name, index=1, up=up, mtu_bytes=1500, addresses=addresses, **fields)


def infiniband(device, bus, *, up=True, model="CX7", **fields):
    address = f"0000:{bus:02x}:00.0"
    fields = {"link_layer": "InfiniBand", "subnet_prefix": "fe80:0000:0000:0000"} | fields
    return RdmaPort(device=device, port=1, up=up, model=model, pci_address=address, **fields)


def roce(device, bus, netdev, *, roce_v2_gid=True, **fields):
    return infiniband(
        device, bus, link_layer="Ethernet", subnet_prefix="", netdev=netdev, roce_v2_gid=roce_v2_gid, **fields
    )


def readings(*devices, stalled=()):
    ports = tuple(each for each in devices if isinstance(each, RdmaPort))
    interfaces = (interface("eth0", f"{OWN_ADDRESS}/24"), *(each for each in devices if each not in ports))
    return Readings(
        rdma=RdmaReading(ports=ports, stalled=stalled), netdev=NetdevReading(interfaces=interfaces)
    )


def rails_after(*history, named=None, own_address=OWN_ADDRESS):
    """The rails, by name, of a node that has had these readings in turn."""
    table = RailTable(Settings(rails=named or {}))
    for each in history:
        table.update(each, own_address)
    return {rail.name: rail for rail in table.rails}
