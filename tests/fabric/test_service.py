"""The fabric service while ports come and go, with real sockets on loopback."""

import asyncio
import random
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ringwatch.collectors.ib_switches import InfinibandSwitches
from ringwatch.collectors.mad_client import MadError, MadPort
from ringwatch.fabric import udp
from ringwatch.fabric.service import FabricPort, FabricService, ports_of
from ringwatch.model.fabric import FabricFault, FabricScope, LeafStatus, Uplink, UplinkState
from ringwatch.model.jobs import OwnTraffic
from ringwatch.model.network import Interface
from ringwatch.model.node import Location, Nic
from ringwatch.model.protocol import Locate
from ringwatch.model.rings import Member, Result
from ringwatch.model.snapshot import State
from ringwatch.topology.rails import Rail
from tests.collectors.test_mad_client import Subnet
from tests.labs.agent import free_port

PORT = FabricPort("lo", None, "leaf1", udp.Binding("lo", "127.0.0.1"), 1500, is_usable=True, rings_pass=True)
DEAD = Uplink("10.95.1.0", UplinkState.DOWN)
FAULT = FabricFault(scope=FabricScope.UPLINK, kind=UplinkState.DOWN, link=DEAD.link, evidence="lost")
SAVED = LeafStatus(
    rail="rail0", switch="leaf1", uplinks=(DEAD, Uplink("10.95.1.2", UplinkState.OK)), faults=(FAULT,)
)


def service_with(remembered=(), infiniband=None):
    me = Member("me", "127.0.0.1", free_port())
    cluster = SimpleNamespace(me=me, members={"me": me, "other": Member("other", "127.0.0.1", free_port())})
    return FabricService(
        peers=SimpleNamespace(cluster=cluster, leaf_mates=lambda _rail: []),
        network=None,
        interval=lambda: 15,
        remembered=remembered,
        wall=time.time,
        rng=random.Random(0),
        changed=lambda: None,
        infiniband=infiniband or InfinibandSwitches(lambda: None),
        own_traffic=OwnTraffic(),
    )


async def test_a_rail_that_goes_away_as_a_round_begins_does_not_end_the_agent():
    service = service_with()
    service.update({"rail0": PORT})
    asyncio.get_running_loop().call_soon(service.update, {})
    async with asyncio.TaskGroup() as tasks:
        await service._round(tasks)
    assert await service.answer(Locate()) == {}


async def test_a_hold_stops_the_traffic_and_keeps_a_fault_until_it_is_cleared():
    service = service_with([SAVED])
    service.update({"rail0": PORT})
    (finding,) = service.findings()
    service.update({"rail0": PORT}, is_held=True)
    assert await service.answer(Locate()) == {}
    assert (service.findings(), service.saved_states()) == ([finding], (SAVED,))
    assert service.statuses() == (replace(SAVED, uplinks=(DEAD,)),)
    service.clear(finding)
    assert (service.findings(), service.saved_states()) == ([], ())


async def test_the_fault_of_a_rail_that_is_gone_is_saved_and_not_shown():
    service = service_with([SAVED])
    service.update({}, is_held=True)
    assert (service.findings(), service.saved_states()) == ([], (SAVED,))


async def test_an_infiniband_port_that_was_refused_leaves_its_leaf_to_a_mate():
    gets = MadPort(Subnet(silent=[()]), "mlx5_0", 1)
    service = service_with(infiniband=SimpleNamespace(mad_port=lambda *_: gets))
    service.update({"rail0": PORT._replace(device="mlx5_0", number=1, binding=None)})
    assert (await service.answer(Locate()))["rail0"].tests_leaf
    with pytest.raises(MadError):
        await gets.leaf()
    assert not (await service.answer(Locate()))["rail0"].tests_leaf


def port_of(*states, index=2, results=()):
    interface = Interface(name="eth1", index=index, up=True, mtu_bytes=1500, addresses=("10.0.0.1/24",))
    rail = Rail(name="rail0", matched_by="name", nic=Nic(device="eth1", netdev="eth1"), interface=interface)
    history = [SimpleNamespace(result=each) for each in results]
    lanes = [SimpleNamespace(rail="rail0", state=state, faults=(), history=history) for state in states]
    return ports_of([rail], lanes, Location(), "10.1.0.1", 0)["rail0"]


@pytest.mark.parametrize(
    ("other", "passes"), [(State.UNKNOWN, True), (State.SUSPECT, False), (State.FAULTY, False)]
)
def test_an_old_pass_of_nccl_does_not_make_a_dead_rail_look_like_blocked_udp(other, passes):
    assert port_of(State.OK, other).rings_pass is passes


@pytest.mark.parametrize(("latest", "passes"), [(Result.DOWN, False), (Result.OK, True)])
def test_rings_do_not_pass_if_the_last_that_ran_has_failed(latest, passes):
    assert port_of(State.OK, results=[Result.SKIPPED, latest, Result.OK]).rings_pass is passes


def test_an_interface_that_is_made_anew_gets_new_sockets():
    assert port_of(State.OK, index=2).binding != port_of(State.OK, index=3).binding
