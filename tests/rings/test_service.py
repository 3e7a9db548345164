"""Whole agents on the virtual clock: rounds, coordinators, and what each lane shows."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from benchmarks.simulator import clock, defects, fabric
from benchmarks.simulator.defects import bad_ports
from benchmarks.simulator.scenario import JOB
from ringwatch.config.settings import Settings
from ringwatch.model import protocol
from ringwatch.model.backends import NCCL, RDMA
from ringwatch.model.node import Nic
from ringwatch.model.rings import End, Obstacle, Offers, Result, SkipReason
from ringwatch.probes.backends.rdma import RdmaBackend
from ringwatch.probes.probe import WorkerProbe
from ringwatch.rings import participant
from ringwatch.rings.scheduler import rings_of_round
from ringwatch.topology.rails import Rail
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of


async def until_after_round(number, interval=INTERVAL):
    await clock.sleep_until((number + 0.95) * interval)


def first_ring(site):
    return [site.by_name[name] for name in rings_of_round(site.members, site.layout.backend.name, 1)[0]]


def states(agents):
    return [status_of(agent).state for agent in agents]


def failures(agents):
    return sum(
        count for agent in agents for result, count in status_of(agent).results.items() if result.failed
    )


def passed_since(time, agents):
    return all((status_of(agent).last_success or 0) > time for agent in agents)


def causes(agent):
    return [finding.cause for finding in agent.service.findings()]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 9, 64])
@on_virtual_clock
async def test_each_member_is_in_one_ring_a_round(size):
    async with site_of(size).running() as site:
        await until_after_round(0)
        before = [status_of(agent).results[Result.OK] for agent in site.agents]
        await until_after_round(1)
        assert [status_of(agent).results[Result.OK] - 1 for agent in site.agents] == before
        assert set(states(site.agents)) == {"ok"}
        assert not any(agent.prober.open_probes for agent in site.agents)


@on_virtual_clock
async def test_a_lone_member_is_unknown_and_starts_no_worker():
    async with site_of(1).running() as site:
        await until_after_round(2)
        (agent,) = site.agents
        assert (status_of(agent).state, status_of(agent).why_unknown.reason) == (
            "unknown",
            SkipReason.NO_PARTNER,
        )
        assert agent.prober.most_open == 0


@pytest.mark.parametrize("place", [0, 1], ids=["coordinator", "member"])
@pytest.mark.parametrize("trouble", ["killed", "frozen", "busy"])
@on_virtual_clock
async def test_the_rest_of_a_ring_passes_without_one(place, trouble):
    async with site_of(4).running() as site:
        await until_after_round(0)
        rest = first_ring(site)
        odd = rest.pop(place)
        if trouble == "killed":
            await odd.stop()
        elif trouble == "frozen":
            odd.freeze(60)
        else:
            odd.prober.change_lanes(obstacle=JOB)
        await until_after_round(1)
        assert passed_since(INTERVAL, rest)
        assert failures(rest) == 0


@on_virtual_clock
async def test_a_busy_lane_is_unknown_and_says_why():
    site = site_of(3)
    site.agents[0].prober.change_lanes(obstacle=JOB)
    async with site.running():
        await until_after_round(1)
        status = status_of(site.agents[0])
        assert (status.state, status.why_unknown, status.skips) == ("unknown", JOB, {SkipReason.GPU_OWNED: 1})


@on_virtual_clock
async def test_a_late_starter_does_not_wait_for_the_next_round():
    site = site_of(3, backend=NCCL)
    late = site.agents[0]
    async with site.running(without=[late]):
        await asyncio.sleep(100)
        late.start()
        await asyncio.sleep(20)
        assert set(states(site.agents)) == {"ok"}


@on_virtual_clock
async def test_a_clock_that_is_far_off_fails_nothing():
    site = site_of(5)
    site.agents[0].clock_offset = 37
    async with site.running():
        await until_after_round(4)
        assert (set(states(site.agents)), failures(site.agents)) == ({"ok"}, 0)


@pytest.mark.parametrize("backend", [RDMA, NCCL], ids=lambda each: each.name)
@on_virtual_clock
async def test_only_lanes_of_one_fabric_and_version_ring_together(backend):
    site = site_of(5, backend=backend)
    fabrics = dict(zip(site.members, ["2.27", "2.27", "2.18", "2.18", "2.21"], strict=True))
    for agent in site.agents:
        agent.prober.change_lanes(fabric=fabrics[agent.me.name])
    async with site.running():
        await until_after_round(2, backend.default_interval)
        hops = [hop for agent in site.agents for probe in status_of(agent).history for hop in probe.ring.hops]
        assert all(fabrics[hop.sender] == fabrics[hop.receiver] for hop in hops)
        assert states(site.agents) == ["ok"] * 4 + ["unknown"]


@on_virtual_clock
async def test_members_of_another_protocol_version_stay_unknown(monkeypatch):
    newer = type("Newer", (), vars(protocol) | {"VERSION": protocol.VERSION + 1})
    monkeypatch.setattr(participant, "protocol", newer)
    async with site_of(3).running() as site:
        await until_after_round(3)
        assert set(states(site.agents)) == {"unknown"}
        assert not any(causes(agent) or agent.prober.most_open for agent in site.agents)


@pytest.mark.parametrize("seconds", [1, 2.5], ids=["while workers start", "while they run"])
@on_virtual_clock
async def test_a_coordinator_that_dies_leaves_no_probe_open(seconds):
    async with site_of(4, backend=NCCL).running() as site:
        await clock.sleep_until(NCCL.default_interval + seconds)
        coordinator, *rest = first_ring(site)
        assert all(agent.prober.open_probes for agent in rest)
        await coordinator.stop()
        await until_after_round(1, NCCL.default_interval)
        assert not any(agent.prober.open_probes for agent in site.agents)
        assert all(status_of(agent).skips.get(SkipReason.PARTNER_LEFT) for agent in rest)
        assert failures(rest) == 0


@pytest.mark.parametrize("seconds", [1, 2.5], ids=["while workers start", "while they run"])
@on_virtual_clock
async def test_a_coordinator_that_is_stopped_frees_its_partners_gpus_although_one_hangs(seconds):
    async with site_of(4, backend=NCCL).running() as site:
        await clock.sleep_until(NCCL.default_interval + seconds)
        coordinator, hung, *rest = first_ring(site)
        hung.freeze(60)
        assert all(agent.prober.open_probes for agent in rest)
        await coordinator.stop(in_order=True)
        assert clock.now() < NCCL.default_interval + seconds + 1
        assert [bool(agent.prober.open_probes) for agent in rest] == [False, False]
        await until_after_round(1, NCCL.default_interval)
        assert failures([hung, *rest]) == 0


@on_virtual_clock
async def test_a_worker_that_fails_is_a_finding_on_its_own_node_only():
    site = site_of(3)
    broken = site.agents[0].prober
    open_probe = broken.open

    async def no_offer():
        return Offers(obstacles={RAIL: Obstacle(SkipReason.WORKER_FAILED, "cannot open the device")})

    def open_broken(rails, _override):
        probe = open_probe(rails)
        probe.offer = no_offer
        return probe

    broken.open = open_broken
    async with site.running():
        await until_after_round(2)
        assert [causes(agent) for agent in site.agents] == [["probe_worker_failed"], [], []]
        assert states(site.agents) == ["unknown", "ok", "ok"]


@on_virtual_clock
async def test_a_port_that_drops_is_named_before_the_next_round():
    async with site_of(4).running() as site:
        await until_after_round(0)
        agent = site.agents[0]
        agent.prober.change_lanes(obstacle=Obstacle(SkipReason.PORT_DOWN, "the port is down"))
        agent.service.lanes_changed()
        await clock.sleep_until(INTERVAL - 0.01)
        assert causes(agent) == ["link_down"]


@on_virtual_clock
async def test_a_first_install_on_a_dead_rail_has_one_warning_and_no_fault():
    site = site_of(3, first_install=True)
    site.fabric.damage({RAIL: defects.dead_rail}, until=5 * INTERVAL)
    async with site.running():
        await until_after_round(4)
        assert [causes(agent) for agent in site.agents] == [["rail_never_passed"]] * 3
        assert set(states(site.agents)) == {"unknown"}
        await until_after_round(8)
        assert set(states(site.agents)) == {"ok"}


@on_virtual_clock
async def test_a_fault_outlives_a_restart_and_only_passes_clear_it():
    site = site_of(4)
    site.fabric.damage({RAIL: defects.bad_ports([0])}, until=2 * INTERVAL)
    async with site.running():
        await until_after_round(1)
        agent = site.agents[0]
        faults = status_of(agent).faults
        await agent.stop()
        await until_after_round(3)
        agent.start()
        assert (status_of(agent).state, status_of(agent).faults) == ("faulty", faults)
        await until_after_round(5)
        assert status_of(agent).state == "ok"


@on_virtual_clock
async def test_a_new_agent_in_a_cut_leaf_finds_its_neighbours_before_it_judges():
    site = site_of(256, labelled=True, shuffled=True)
    site.fabric.damage({RAIL: defects.cut_leaf(0)})
    agent = site.agents[0]
    async with site.running(rounds=False, without=[agent]):
        agent.start()
        seen = set()
        agent.on_change = lambda _: seen.update(causes(agent))
        await until_after_round(4)
        assert seen == {"domain_fault"}


TIMED_OUT = End(phase="hop", error="timed out after 2 s")
GAVE_UP = End(phase="hop", error="completion status 12 (transport retry counter exceeded)")


def with_a_job(agent, send_error):
    """Pass the model's reports through the real probe, as a worker on a loaded port would give them."""
    rail = Rail(name=RAIL, matched_by="setting", nic=Nic(device="mlx5_0", port=1))
    opened = agent.prober.open

    def open_probe(*arguments):
        model = opened(*arguments)
        run = model.run

        async def reviewed(plans):
            reports = (await run(plans)).reports

            async def receive(kind, _timeout, **_):
                return msgspec.convert(
                    {"reports": {name: as_raw(each) for name, each in reports.items()}}, kind
                )

            probe = WorkerProbe(RdmaBackend(Settings()), [rail], agent.prober.timing, None)
            probe.worker = SimpleNamespace(pid=0, send=lambda _message: None, receive=receive)
            return await probe.run(plans)

        model.run = reviewed
        return model

    def as_raw(report):
        sent = send_error if report.sent.error else report.sent
        ends = {"sent": sent, "received": report.received, "elapsed": report.elapsed}
        usual = {"local_error": "", "lost": 0, "port_bytes": 1000 * RDMA.bytes_per_probe, "log": ""}
        return msgspec.to_builtins(ends) | usual

    agent.prober.open = open_probe


@on_virtual_clock
async def test_a_dead_port_is_named_though_its_mates_ports_are_loaded(monkeypatch):
    monkeypatch.setitem(fabric.ENDS, Result.DOWN, TIMED_OUT)
    site = site_of(9, labelled=True, leaf_size=3)
    for mate in site.agents[1:3]:
        with_a_job(mate, TIMED_OUT)
    site.fabric.damage({RAIL: bad_ports([0])}, INTERVAL)
    async with site.running():
        await asyncio.sleep(5 * INTERVAL)
        assert [causes(agent) for agent in site.agents] == [["link_down"]] + [[]] * 8


@pytest.mark.parametrize(
    ("send_error", "found"), [(GAVE_UP, {(3, "link_down")}), (TIMED_OUT, set())], ids=["card", "deadline"]
)
@on_virtual_clock
async def test_only_a_cards_own_error_counts_under_load(monkeypatch, send_error, found):
    monkeypatch.setitem(fabric.ENDS, Result.DOWN, TIMED_OUT)
    site = site_of(8)
    for agent in site.agents:
        with_a_job(agent, send_error)
    site.fabric.damage({RAIL: bad_ports([3])}, INTERVAL)
    async with site.running():
        await asyncio.sleep(4 * INTERVAL)
        assert {
            (agent.node, each.cause) for agent in site.agents for each in agent.service.findings()
        } == found
