"""What a node had before a reboot, and what it makes of the parts that do not come back."""

import itertools

import msgspec
import pytest
from msgspec.structs import replace

from ringwatch.collectors.base import TRAINING_SECONDS
from ringwatch.health.equipment import DRIVER_INSTALL, DRIVER_RELOAD, ENUMERATION, Equipment
from ringwatch.model.findings import Component
from ringwatch.model.gpu import GpuReading, UnreadableGpu
from ringwatch.model.health import DeviceIdentity
from ringwatch.model.network import NetdevReading, RdmaReading
from ringwatch.model.pci import CardState, PciCard, PciReading
from ringwatch.model.state import SavedState
from tests.health.gpu_support import h100
from tests.health.support import Bench
from tests.topology.nodes import infiniband, interface

STEP = 30
GPUS = [h100(index, serial=f"S{index}") for index in range(3)]
PORTS = [infiniband(f"mlx5_{n}", 0x10 * (n + 1), serial=f"MT{n}") for n in range(3)]
DATA = interface("ens1", "10.1.0.5/24", pci_address="0000:e0:00.0")


def card(port, state=CardState.PRESENT):
    return PciCard(address=port.pci_address, model="CX7", state=state)


class Node:
    """The rules and the equipment together, as the health monitor runs them."""

    def __init__(self):
        self.bench, self.equipment = Bench(interval=STEP), Equipment(())
        self.run(0)

    def run(
        self,
        seconds,
        *,
        gpus=GPUS,
        ports=PORTS,
        cards=None,
        interfaces=(DATA,),
        held=False,
        virtual=False,
        **readings,
    ):
        """Return each critical finding's cause and device."""
        readings = {
            "gpu": GpuReading(gpus=tuple(gpus)),
            "rdma": RdmaReading(ports=tuple(ports)),
            "pci": PciReading(
                cards=tuple(map(card, ports) if cards is None else cards),
                network_functions=tuple(each.pci_address for each in interfaces),
                virtual_machine=virtual,
            ),
            "netdev": NetdevReading(interfaces=tuple(interfaces)),
        } | readings
        for _ in range(seconds // STEP + 1):
            of_rules = self.bench.look(held=held, **readings)
            self.equipment.start_afresh_if_moved(self.bench.facts.readings)
            self.equipment.look(self.bench.facts, of_rules, self.bench.uptime)
        self.findings = [*of_rules, *self.equipment.findings(of_rules)]
        return sorted((each.cause, each.device) for each in self.findings if each.severity == "critical")

    def restart(self, *, reboot=False):
        saved = msgspec.json.encode(SavedState(equipment=self.equipment.items))
        memory = msgspec.json.decode(saved, type=SavedState)
        self.equipment = Equipment((memory.after_reboot() if reboot else memory).items())
        if reboot:
            self.bench = Bench(interval=STEP)
        return self

    def clear(self):
        for finding in self.findings:
            self.bench.clear(finding.cause, finding.device)
            self.equipment.clear(finding)


@pytest.fixture
def node():
    return Node().restart(reboot=True)


def down(port):
    return replace(port, up=False, state="DOWN")


LOSSES = {
    "a GPU": ({"gpus": GPUS[1:]}, ENUMERATION, [("gpu_lost", GPUS[0].uuid)]),
    "every GPU": ({"gpus": []}, ENUMERATION, [("gpu_lost", each.uuid) for each in GPUS]),
    "a card": ({"ports": PORTS[:2]}, ENUMERATION, [("nic_dead", "mlx5_2")]),
    "a card whose name has passed on": (
        {"ports": [replace(port, device=f"mlx5_{n}") for n, port in enumerate(PORTS[1:])]},
        ENUMERATION,
        [("nic_dead", "0000:10:00.0")],
    ),
    "a port": ({"ports": [down(PORTS[0]), *PORTS[1:]]}, TRAINING_SECONDS, [("ib_port_down", "mlx5_0")]),
    "an interface": ({"interfaces": [replace(DATA, up=False)]}, TRAINING_SECONDS, [("netdev_down", "ens1")]),
    "an interface's card": ({"interfaces": []}, ENUMERATION, [("netdev_down", "ens1")]),
    "the cards' driver": (
        {"ports": [], "cards": [card(port, CardState.NO_DRIVER) for port in PORTS]},
        DRIVER_INSTALL,
        [("nic_dead", port.device) for port in PORTS],
    ),
}


@pytest.mark.parametrize(("without", "grace", "found"), LOSSES.values(), ids=LOSSES)
class TestALossInAReboot:
    def test_is_critical_after_its_grace_and_until_it_returns(self, node, without, grace, found):
        assert node.run(grace - STEP, **without) == []
        assert node.equipment.awaited() == [device for _, device in found]
        assert node.run(0, **without) == sorted(found)
        assert node.restart().run(0, **without) == sorted(found)
        assert node.restart(reboot=True).run(grace, **without) == sorted(found)
        assert (node.run(0), node.equipment.awaited()) == ([], [])

    def test_is_accepted_for_good_by_clear(self, node, without, grace, found):
        assert node.run(grace, **without) == sorted(found)
        node.clear()
        assert node.run(grace, **without) == []
        assert node.restart(reboot=True).run(grace, **without) == []

    def test_does_not_count_during_a_hold(self, node, without, grace, found):
        assert node.run(2 * grace, held=True, **without) == []
        assert node.run(grace, **without) == sorted(found)


CHANGES = {
    "a GPU is replaced": {"gpus": [replace(GPUS[0], uuid="GPU-new"), *GPUS[1:]]},
    "the bus is renumbered": {
        "gpus": [replace(each, pci_address=f"0001{each.pci_address[4:]}") for each in GPUS],
        "ports": [replace(each, pci_address=f"0001{each.pci_address[4:]}") for each in PORTS],
    },
    "a card is replaced, in another slot": {"ports": [*PORTS[:2], infiniband("mlx5_7", 0x70, serial="new")]},
    "a cable is moved to a new card": {"ports": [down(PORTS[0]), *PORTS[1:], infiniband("mlx5_3", 0x40)]},
    "a card is in a pod": {
        "ports": PORTS[1:],
        "cards": [card(PORTS[0], CardState.IN_POD), *map(card, PORTS[1:])],
    },
    "a GPU is passed through": {
        "gpu": GpuReading(gpus=tuple(GPUS[1:]), passed_through=(GPUS[0].pci_address,))
    },
    "a GPU is closed to the agent": {
        "gpu": GpuReading(gpus=tuple(GPUS[1:]), unreadable=(UnreadableGpu(0, "no", denied=True),))
    },
    "the GPU driver is being installed": {"gpu": None},
    "it is a smaller virtual machine": {
        "gpus": [replace(GPUS[0], uuid="GPU-new")],
        "ports": PORTS[:1],
        "virtual": True,
    },
    "a virtual machine's interface is detached": {"interfaces": [], "virtual": True},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_is_no_loss(node, change):
    assert node.run(DRIVER_INSTALL, **change) == []


def test_of_gpus_whose_addresses_have_shifted_the_missing_one_is_named(node):
    shifted = [replace(new, pci_address=old.pci_address) for old, new in itertools.pairwise(GPUS)]
    assert node.run(ENUMERATION, gpus=shifted) == [("gpu_lost", GPUS[0].uuid)]
    assert "serial S0, worked before the last reboot" in node.findings[0].evidence


def test_a_gpus_time_runs_from_nvmls_first_answer(node):
    assert node.run(600, gpu=None) == node.run(0, gpus=GPUS[1:]) == []
    assert node.run(60 - 2 * STEP, gpus=GPUS[1:]) == [("gpu_lost", GPUS[0].uuid)]


def test_a_reboot_does_not_resolve_a_gpu_that_was_lost_before_it():
    node, lost = Node(), [("gpu_lost", GPUS[0].uuid)]
    assert node.run(0, gpus=GPUS[1:]) == lost
    assert node.restart(reboot=True).run(0, gpu=None) == node.run(0, gpus=GPUS[1:]) == lost


def test_a_port_that_went_down_with_the_shutdown_gets_its_time_to_train():
    node, dark = Node(), list(map(down, PORTS))
    assert len(node.run(0, ports=dark)) == len(PORTS)
    assert node.restart(reboot=True).run(TRAINING_SECONDS - STEP, ports=dark) == []


def test_cards_that_all_vanish_are_dead_once_a_driver_reload_would_have_ended():
    node, gone = Node(), {"ports": [], "cards": [card(port, CardState.NO_DRIVER) for port in PORTS]}
    assert node.run(DRIVER_RELOAD - STEP, **gone) == []
    assert node.run(0, **gone) == [("nic_dead", port.device) for port in PORTS]
    assert node.run(0) == []


def test_a_new_board_of_gpus_must_have_as_many_and_excuses_no_port(node):
    board = [replace(each, uuid=f"{each.uuid}-new") for each in GPUS[1:]]
    found = node.run(TRAINING_SECONDS, gpus=board, ports=[down(PORTS[0]), *PORTS[1:]])
    assert found == [("gpu_lost", GPUS[0].uuid), ("ib_port_down", "mlx5_0")]


@pytest.mark.parametrize(("state", "found"), [(CardState.PRESENT, []), (CardState.NO_DRIVER, ["mlx5_3"])])
def test_a_function_without_an_rdma_device_is_in_a_bond_only_if_it_has_a_driver(state, found):
    node, second = Node(), replace(PORTS[0], device="mlx5_3", pci_address="0000:10:00.1")
    node.run(0, ports=[*PORTS, second])
    cards = [*map(card, PORTS), card(second, state)]
    assert [device for _, device in node.restart(reboot=True).run(DRIVER_RELOAD, cards=cards)] == found


def test_a_card_that_is_pulled_during_a_hold_is_missed_only_afterwards():
    node = Node()
    assert node.run(DRIVER_RELOAD, ports=PORTS[:2], held=True) == []
    assert node.run(ENUMERATION, ports=PORTS[:2]) == [("nic_dead", "mlx5_2")]


def test_a_clouds_ordinary_card_in_a_state_file_of_the_first_release_may_move(node):
    part = DeviceIdentity(device="mana_0", component=Component.RDMA, pci_address="7870:00:00.0")
    node.equipment = Equipment(SavedState(parts=(part,)).after_reboot().items())
    assert node.run(DRIVER_INSTALL, ports=[infiniband("mana_0", 0x50, driver="mana")]) == []
