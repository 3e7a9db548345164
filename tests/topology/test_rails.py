import pytest
from msgspec.structs import replace

from ringwatch.config.settings import Settings
from ringwatch.model.rings import SkipReason
from ringwatch.model.snapshot import Readings
from ringwatch.model.state import SavedState
from ringwatch.probes.backends.base import NodeView
from ringwatch.probes.backends.rdma import RdmaBackend
from ringwatch.probes.backends.tcp import TcpBackend
from ringwatch.topology.rail_table import RailTable
from tests.topology.nodes import OWN_ADDRESS, infiniband, interface, rails_after, readings, roce

TWO_ROCE_RAILS = (
    roce("mlx5_0", 0x10, "ens1"),
    interface("ens1", "10.1.0.5/24"),
    roce("mlx5_1", 0x20, "ens2"),
    interface("ens2", "10.2.0.5/24"),
)


def devices(rails):
    return {name: rail.nic.device for name, rail in rails.items()}


def lane(driver_class, rail):
    driver = driver_class(Settings())
    driver.update(NodeView(address=OWN_ADDRESS))
    return driver.lane(rail)


def test_roce_cards_with_a_subnet_each_are_matched_by_it_whatever_their_names():
    swapped = readings(
        roce("mlx5_4", 0x10, "ens1"),
        interface("ens1", "10.2.0.6/24"),
        roce("mlx5_0", 0x20, "ens2"),
        interface("ens2", "10.1.0.6/24"),
    )
    assert devices(rails_after(readings(*TWO_ROCE_RAILS))) == {
        "10.1.0.0/24": "mlx5_0",
        "10.2.0.0/24": "mlx5_1",
    }
    assert devices(rails_after(swapped)) == {"10.1.0.0/24": "mlx5_0", "10.2.0.0/24": "mlx5_4"}


@pytest.mark.parametrize("addresses", [("10.1.0.1/31", "10.2.0.1/31"), ("10.1.0.5/24", "10.1.0.6/24")])
def test_routed_cards_and_cards_in_one_subnet_are_matched_by_position(addresses):
    node = readings(
        roce("mlx5_1", 0x10, "ens1"),
        interface("ens1", addresses[0]),
        roce("mlx5_0", 0x20, "ens2"),
        interface("ens2", addresses[1]),
    )
    assert devices(rails_after(node)) == {"roce-CX7-0": "mlx5_1", "roce-CX7-1": "mlx5_0"}


def test_a_storage_card_of_another_model_shifts_no_rail():
    node = readings(
        infiniband("mlx5_0", 0x10), infiniband("mlx5_1", 0x18, model="CX6"), infiniband("mlx5_2", 0x20)
    )
    assert devices(rails_after(node)) == {"ib-CX7-0": "mlx5_0", "ib-CX7-1": "mlx5_2", "ib-CX6-0": "mlx5_1"}


def test_an_uncabled_port_is_no_rail_but_keeps_its_rank():
    node = readings(infiniband("mlx5_0", 0x10, up=False), infiniband("mlx5_1", 0x20))
    assert devices(rails_after(node)) == {"ib-CX7-1": "mlx5_1"}


def test_nodes_with_unequal_counts_or_subnet_prefixes_share_no_ring():
    nodes = [
        readings(infiniband("mlx5_0", 0x10)),
        readings(infiniband("mlx5_0", 0x10), infiniband("mlx5_1", 0x20)),
        readings(infiniband("mlx5_0", 0x10, subnet_prefix="fec0:0000:0000:0001")),
    ]
    assert len({lane(RdmaBackend, rails_after(node)["ib-CX7-0"]).fabric for node in nodes}) == 3


def test_a_card_that_dies_renames_nothing():
    whole = readings(infiniband("mlx5_0", 0x10), infiniband("mlx5_1", 0x20))
    rails = rails_after(whole, readings(infiniband("mlx5_1", 0x20)))
    assert lane(RdmaBackend, rails["ib-CX7-0"]).obstacle.reason is SkipReason.NO_DEVICE
    assert lane(RdmaBackend, rails["ib-CX7-1"]) == lane(RdmaBackend, rails_after(whole)["ib-CX7-1"])


def test_a_card_that_udev_renames_stays_one_card():
    rails = rails_after(readings(infiniband("mlx5_0", 0x10)), readings(infiniband("ibp16s0", 0x10)))
    assert devices(rails) == {"ib-CX7-0": "ibp16s0"}


@pytest.mark.parametrize(
    ("second_rail", "reason"),
    [
        (
            [roce("mlx5_1", 0x20, "ens2", up=False), interface("ens2", "10.2.0.5/24", up=False)],
            SkipReason.PORT_DOWN,
        ),
        ([roce("mlx5_1", 0x20, "ens2", roce_v2_gid=False), interface("ens2")], SkipReason.NO_GID),
        ([roce("mlx5_1", 0x20, "", roce_v2_gid=False)], SkipReason.NO_DEVICE),
        ([roce("mlx5_1", 0x20, "", up=False, roce_v2_gid=False)], SkipReason.NO_DEVICE),
        ([roce("mlx5_1", 0x20, "ens2", up=None), interface("ens2", "10.2.0.5/24")], SkipReason.NO_READINGS),
    ],
    ids=["down", "address lost", "in a pod", "in a pod that has not brought it up", "state unreadable"],
)
def test_a_rail_that_cannot_be_probed_keeps_its_name_and_says_why(second_rail, reason):
    rails = rails_after(readings(*TWO_ROCE_RAILS), readings(*TWO_ROCE_RAILS[:2], *second_rail))
    assert lane(RdmaBackend, rails["10.1.0.0/24"]).obstacle is None
    assert lane(RdmaBackend, rails["10.2.0.0/24"]).obstacle.reason is reason


@pytest.mark.parametrize("blind", [Readings(), readings(stalled=("mlx5_0",))])
def test_a_sensor_that_fails_does_not_make_a_card_missing(blind):
    rail = rails_after(readings(*TWO_ROCE_RAILS), blind, named={"a": "mlx5_0"})["a"]
    assert not rail.is_missing
    assert lane(RdmaBackend, rail).obstacle.reason is SkipReason.NO_READINGS


def test_a_failing_netdev_sensor_does_not_make_an_rdma_cards_interface_look_dead():
    node = readings(*TWO_ROCE_RAILS)
    rail = rails_after(node, Readings(rdma=node.rdma))["10.1.0.0/24"]
    assert lane(TcpBackend, rail).obstacle.reason is SkipReason.NO_READINGS
    assert lane(RdmaBackend, rail).obstacle is None


def test_a_card_that_a_pod_hands_back_switched_off_is_no_dead_link_until_it_is_switched_on():
    def obstacle_after(*second_rails):
        history = [
            readings(*TWO_ROCE_RAILS),
            *(readings(*TWO_ROCE_RAILS[:2], *each) for each in second_rails),
        ]
        return lane(RdmaBackend, rails_after(*history)["10.2.0.0/24"]).obstacle.reason

    port = roce("mlx5_1", 0x20, "ens2", up=False)
    in_pod, off, on = (
        [],
        [port, interface("ens2", up=False, enabled=False)],
        [port, interface("ens2", up=False)],
    )
    assert obstacle_after(off) is SkipReason.PORT_DOWN
    assert obstacle_after(in_pod, off, off) is SkipReason.NO_DEVICE
    assert obstacle_after(in_pod, off, on) is SkipReason.PORT_DOWN


def test_a_port_whose_interface_is_never_read_can_still_be_down():
    history = [readings(roce("mlx5_0", 0x10, "ens1", up=up, roce_v2_gid=up)) for up in (True, False)]
    assert lane(RdmaBackend, rails_after(*history)["roce-CX7-0"]).obstacle.reason is SkipReason.PORT_DOWN


def test_efa_is_unsupported_not_broken():
    (rail,) = rails_after(readings(infiniband("rdmap0s0", 0x10, link_layer="Unknown", driver="efa"))).values()
    assert lane(RdmaBackend, rail).obstacle.reason is SkipReason.UNSUPPORTED


@pytest.mark.parametrize("device", ["mlx5_1", "mlx5_1:1", "ens2", "0000:20:00.0", "10.2.0.0/16"])
def test_the_operator_names_a_card_in_any_way(device):
    (rail,) = rails_after(readings(*TWO_ROCE_RAILS), named={"b": device}).values()
    assert (lane(RdmaBackend, rail).device, lane(TcpBackend, rail).device) == ("mlx5_1", "ens2")
    assert rail.address(OWN_ADDRESS) == "10.2.0.5"


def test_a_subnet_picks_among_an_interfaces_addresses():
    node = readings(interface("ens1", "192.0.2.5/24", "10.1.0.5/24"))
    assert rails_after(node, named={"a": "10.1.0.0/16"})["a"].address(OWN_ADDRESS) == "10.1.0.5"


def test_a_named_device_that_is_not_there_is_missing():
    assert rails_after(readings(), named={"a": "mlx5_9"})["a"].is_missing


def test_a_bond_is_one_rail_and_its_members_are_none():
    members = [interface(name, master="bond0") for name in ("ens1", "ens2")]
    node = readings(*members, interface("bond0", "10.1.0.5/24", kind="bond"))
    assert devices(rails_after(node)) == {"management": "eth0", "10.1.0.0/24": "bond0"}


def test_agents_on_loopback_use_no_other_interface():
    rails = rails_after(readings(interface("lo", "127.0.0.1/8")), own_address="127.0.0.3")
    assert devices(rails) == {"management": "lo"}
    assert rails["management"].address("127.0.0.3") == "127.0.0.3"


def test_rdma_probes_travel_in_the_jobs_class(monkeypatch):
    monkeypatch.setenv("NCCL_IB_SL", "3")
    rail = rails_after(readings(*TWO_ROCE_RAILS))["10.1.0.0/24"]

    def settings_sent(**settings):
        sent = RdmaBackend(Settings(**settings)).launch([rail]).lanes[rail.name]
        return sent["traffic_class"], sent["service_level"], sent["pkey"]

    assert settings_sent() == (0, 3, None)
    assert settings_sent(nccl_env={"NCCL_IB_TC": "0x6a"}) == (106, 3, None)
    assert settings_sent(nccl_env={"NCCL_IB_TC": "106"}, traffic_class=0, pkey=0x8001) == (0, 3, 0x8001)


def rebooted(before):
    table = RailTable(Settings())
    table.update(before, OWN_ADDRESS)
    return RailTable(Settings(), SavedState(nics=table.nics).after_reboot().nics)


def names(table, seen):
    table.update(seen, OWN_ADDRESS)
    return {rail.name: rail.nic.device for rail in table.rails}


def test_a_card_that_a_reboot_loses_keeps_its_rank_though_its_name_passes_on():
    table = rebooted(readings(infiniband("mlx5_0", 0x10), infiniband("mlx5_1", 0x20)))
    assert names(table, readings(infiniband("mlx5_0", 0x20))) == {
        "ib-CX7-0": "0000:10:00.0",
        "ib-CX7-1": "mlx5_0",
    }
    assert lane(RdmaBackend, table.rails[0]).obstacle.reason is SkipReason.NO_DEVICE


def test_cards_that_a_reboot_renumbers_are_not_counted_twice():
    table = rebooted(readings(infiniband("mlx5_0", 0x10), infiniband("mlx5_1", 0x20)))
    moved = readings(infiniband("mlx5_0", 0x11), infiniband("mlx5_1", 0x21))
    assert names(table, moved) == {"ib-CX7-0": "mlx5_0", "ib-CX7-1": "mlx5_1"}


def test_a_port_that_has_yet_to_train_is_no_dead_link_and_no_rail_once_nobody_waits_for_it():
    table, dark = (
        rebooted(readings(infiniband("mlx5_0", 0x10))),
        readings(infiniband("mlx5_0", 0x10, up=False)),
    )
    table.await_only({"0000:10:00.0/1"})
    assert names(table, dark) == {"ib-CX7-0": "mlx5_0"}
    assert lane(RdmaBackend, table.rails[0]).obstacle.reason is SkipReason.NO_DEVICE
    table.await_only(set())
    assert names(table, dark) == {"management": "eth0"}


def test_two_rdma_devices_on_one_function_are_two_rails():
    rails = rails_after(readings(infiniband("mlx5_0", 0x10), infiniband("other", 0x10)))
    assert devices(rails) == {"ib-CX7-0": "mlx5_0", "ib-CX7-other": "other"}


def test_ports_that_an_older_release_took_for_cables_are_forgotten():
    smi = [replace(infiniband("smi0", 0x10), port=port) for port in (1, 2)]
    assert devices(rails_after(readings(*smi), readings(infiniband("mlx5_0", 0x10)))) == {
        "ib-CX7-0": "mlx5_0"
    }
