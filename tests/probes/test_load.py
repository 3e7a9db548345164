import pytest
from msgspec.structs import replace

from ringwatch.model.network import Interface
from ringwatch.model.node import Nic
from ringwatch.probes.backends.base import PortLoad
from ringwatch.topology.rails import Rail

RATE, OWN_BYTES, SECONDS = 1e9, 2 << 20, 0.05
CARD = "0000:18:00.0"


def load_after(own_per_second, wire_per_second=None):
    """A port's load after two readings, 15 s apart."""
    times = iter([0, 15])
    load = PortLoad(lambda: next(times))
    for seconds in (1, 16):
        card = Interface(name="eth0", index=2, up=True, mtu_bytes=1500, pci_address=CARD)
        card = replace(card, receive_bytes=int(own_per_second * seconds))
        if wire_per_second:
            card = replace(card, ethtool={"rx_bytes_phy": int(wire_per_second * seconds)})
        nic = Nic(device="eth0", pci_address=CARD)
        load.update(Rail(name="a", matched_by="name", nic=nic, interface=card), [card])
    return load


@pytest.mark.parametrize(
    ("lately", "port_bytes", "is_light"),
    [
        ((1e5,), OWN_BYTES * 1.1, True),
        ((1e5,), OWN_BYTES + RATE * SECONDS / 5, False),
        ((5e8,), OWN_BYTES * 1.1, True),
        ((1e5,), None, False),
        ((1e5,), 0, True),
        ((5e8,), 0, False),
        ((1e5, 1e5), OWN_BYTES, True),
        ((1e5, 5e8), OWN_BYTES, False),
    ],
    ids=[
        "idle",
        "a job",
        "a job that has ended",
        "no counters",
        "idle, with counters that lag",
        "a job, with counters that lag",
        "idle on the wire",
        "a job on a virtual function",
    ],
)
def test_other_traffic_is_seen_wherever_it_is_counted(lately, port_bytes, is_light):
    assert load_after(*lately).was_light(RATE, port_bytes, OWN_BYTES, SECONDS) is is_light
