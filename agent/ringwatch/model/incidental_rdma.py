"""Ordinary network cards that show an RDMA port, although nobody has built a fabric for it."""

from ringwatch.model.snapshot import Readings

# Intel's and Azure's Ethernet cards show an RDMA port whether or not anyone wants one.
ETHERNET_DRIVERS = ("ice", "i40e", "mana")


def incidental_cards(readings: Readings) -> set[str]:
    """Return their PCI addresses."""
    ports = readings.rdma.ports if readings.rdma else ()
    interfaces = readings.netdev.interfaces if readings.netdev else ()
    virtual = (
        {card.address for card in readings.pci.cards if card.virtual_function} if readings.pci else set()
    )
    # A cloud puts a virtual function beneath a guest's ordinary interface, only to make that faster.
    accelerators = virtual & {each.pci_address for each in interfaces if each.master and not each.bond_state}
    return accelerators | {port.pci_address for port in ports if port.driver in ETHERNET_DRIVERS} - {""}
