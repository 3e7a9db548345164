"""Probes on request, with whole agents on the virtual clock."""

import asyncio

import pytest

from benchmarks.simulator import clock, defects
from benchmarks.simulator.scenario import JOB
from ringwatch.api.messages import ProbeId
from ringwatch.cli.probe import status_of
from ringwatch.model import protocol
from ringwatch.model.backends import NCCL, RDMA, TCP
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.catalogue.network import PORT_ERRORS, PORT_FLAPPING
from ringwatch.model.health import Fitness
from ringwatch.model.protocol import Grade, LinkChanges, PeerError, ProbeRequest
from ringwatch.model.rings import Obstacle, Result, SkipReason
from ringwatch.rings.preflight import tasks
from ringwatch.rings.preflight.run import Names, UnknownNodeError
from ringwatch.server import runs
from tests.labs.support import soak
from tests.rings.support import INTERVAL, RAIL, clear, on_virtual_clock, site_of

FLAPPING = PORT_FLAPPING.found("it has dropped its link 5 times", "nic-rail0")


def names(site, *nodes):
    return tuple(site.agents[node].me.name for node in nodes)


async def probe(site, *nodes, through=0, **order):
    return (
        await site.agents[through].service.preflight(ProbeRequest(nodes=names(site, *nodes), **order)).run()
    )


def flaws(results):
    """Each lane that did not pass, as (node number, rail, grade)."""
    return {
        (int(node.node.rpartition("gpu")[2]), lane.rail, lane.grade)
        for node in results
        for lane in node.lanes
        if lane.grade is not Grade.PASSED
    }


def causes(results):
    return {(finding.cause, finding.severity) for node in results for finding in node.findings}


def exported(agent):
    return [finding.cause for finding in agent.service.findings()]


def workers(site):
    return sum(len(agent.prober.open_probes) for agent in site.agents)


@pytest.mark.parametrize("size", [2, 3, 6, 9, soak(64)])
@on_virtual_clock
async def test_a_healthy_cluster_passes_with_one_ring_for_each_lane(size):
    async with site_of(size, rails=2).running(rounds=False) as site:
        results = await probe(site)
        assert (len(results), status_of(results)) == (size, 0)
        assert all(lane.bandwidth_bytes_per_second for node in results for lane in node.lanes)
        assert {agent.prober.lanes_run for agent in site.agents} == {2}
        assert {status.state for agent in site.agents for status in agent.service.statuses()} == {"ok"}


@on_virtual_clock
async def test_named_nodes_ring_among_themselves():
    async with site_of(16).running(rounds=False) as site:
        assert len(await probe(site, 3, 4, 5, 6, 7, 8)) == 6
        assert [agent.node for agent in site.agents if agent.prober.lanes_run] == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("backend", [TCP, RDMA, NCCL], ids=lambda backend: backend.name)
@pytest.mark.parametrize("size", [3, soak(4), 5, soak(32)])
@pytest.mark.parametrize(("result", "cause"), [(Result.DOWN, "link_down"), (Result.CORRUPT, "link_corrupt")])
@on_virtual_clock
async def test_only_the_node_with_the_bad_port_is_blamed(backend, size, result, cause):
    async with site_of(size, rails=2, backend=backend).running(rounds=False) as site:
        site.fabric.damage({"rail1": defects.bad_ports([1], result)})
        results = await probe(site)
        assert flaws(results) == {(1, "rail1", Grade.FAULTY)}
        assert (causes(results), status_of(results)) == ({(cause, "critical")}, 1)
        assert [exported(agent) for agent in site.agents if exported(agent)] == [[cause]]


@pytest.mark.parametrize("nodes", [(), (1,), (1, 2), (0, 1, 2, 3, 4)], ids=["all", "alone", "two", "five"])
@on_virtual_clock
async def test_a_slow_port_is_found(nodes):
    async with site_of(8).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1], Result.SLOW)})
        results = await probe(site, *nodes)
        assert (flaws(results), causes(results)) == ({(1, RAIL, Grade.FAULTY)}, {("link_slow", "warning")})


@on_virtual_clock
async def test_a_slow_witness_clears_no_slow_port():
    async with site_of(5).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1, 2], Result.SLOW)})
        for _ in range(5):
            clear(site.agents[1], "link_slow", "nic-rail0")
            assert status_of(await probe(site, 1, 3, 4)) != 0


@on_virtual_clock
async def test_a_failed_hop_between_named_nodes_is_no_pass_although_each_passes_with_others():
    async with site_of(8, backend=NCCL).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.broken_route(1, 2)})
        results = await probe(site, 1, 2)
        assert flaws(results) == {(1, RAIL, Grade.FAILED), (2, RAIL, Grade.FAILED)}
        assert status_of(results) == 3


@pytest.mark.parametrize(("lacking", "statuses"), [([1], [0, 3, 0, 0]), ([1, 2], [0, 0, 0, 0])])
@on_virtual_clock
async def test_a_node_without_a_rail_that_most_have_does_not_pass(lacking, statuses):
    site = site_of(4, rails=2)
    for node in lacking:
        del site.agents[node].prober.lanes()["rail1"]
    async with site.running(rounds=False):
        assert [status_of([node]) for node in await probe(site)] == statuses


@on_virtual_clock
async def test_a_port_that_is_down_is_a_fault_and_not_merely_unprobed():
    async with site_of(4).running(rounds=False) as site:
        site.agents[1].prober.change_lanes(obstacle=Obstacle(SkipReason.PORT_DOWN, "mlx5_0 is DOWN"))
        assert flaws(await probe(site)) == {(1, RAIL, Grade.FAULTY)}


@pytest.mark.parametrize("backend", [RDMA, NCCL], ids=lambda backend: backend.name)
@on_virtual_clock
async def test_a_single_node_passes_although_its_partner_is_broken(backend):
    async with site_of(3, backend=backend).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([2])})
        (result,) = await probe(site, 1)
        assert status_of([result]) == 0
        assert result.lanes[0].failed_hop


@pytest.mark.parametrize(
    ("size", "defect", "nodes", "cause"),
    [
        (2, defects.bad_ports([1]), (), "unresolved_fault"),
        (8, defects.dead_rail, (), "unresolved_fault"),
        (8, defects.broken_route(1, 2), (1, 2), "path_fault"),
        (64, defects.cut_leaf(0), (1, 40), "domain_fault"),
    ],
)
@on_virtual_clock
async def test_what_singles_out_no_node_is_reported_but_drains_none(size, defect, nodes, cause):
    async with site_of(size, labelled=True).running(rounds=False) as site:
        site.fabric.damage({RAIL: defect})
        results = await probe(site, *nodes)
        assert (causes(results), status_of(results)) == ({(cause, "info")}, 3)
        assert not any(map(exported, site.agents))


@pytest.mark.slow
@on_virtual_clock
async def test_random_failures_blame_nobody():
    async with site_of(64, rails=4, noise=0.02).running() as site:
        for _ in range(3):
            assert status_of(await probe(site)) != 1


@on_virtual_clock
async def test_one_good_ring_does_not_lift_a_standing_fault():
    async with site_of(5).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1])})
        await probe(site)
        site.fabric.damage({})
        results = await probe(site)
        assert flaws(results) == {(1, RAIL, Grade.FAULTY)}
        assert "It passed just now" in results[1].findings[0].evidence


@pytest.mark.parametrize("trouble", ["killed", "frozen", "owned"])
@on_virtual_clock
async def test_a_node_that_cannot_be_probed_never_passes_and_the_others_do(trouble):
    async with site_of(5).running(rounds=False) as site:
        odd = site.agents[2]
        if trouble == "killed":
            await odd.stop()
        elif trouble == "frozen":
            odd.freeze(1000)
        else:
            odd.prober.change_lanes(obstacle=JOB)
        results = await probe(site)
        assert [status_of([node]) for node in results] == [0, 0, 3, 0, 0]
        (why,) = results[2].obstacles or [results[2].lanes[0].obstacle]
        assert why.reason == (SkipReason.GPU_OWNED if trouble == "owned" else SkipReason.SILENT)


@pytest.mark.parametrize("victim", [1, 2, 3, 4])
@on_virtual_clock
async def test_an_agent_that_dies_in_mid_ring_costs_only_its_own_result(victim):
    async with site_of(5, rails=2, backend=NCCL).running(rounds=False) as site:
        running = asyncio.create_task(probe(site, 1, 2, 3, 4))
        await asyncio.sleep(2.5)
        await site.agents[victim].stop()
        assert [status_of([node]) for node in await running] == [
            3 * (node == victim) for node in (1, 2, 3, 4)
        ]


@on_virtual_clock
async def test_a_lone_member_and_a_backend_that_is_not_run_do_not_pass():
    async with site_of(1).running(rounds=False) as site:
        (result,) = await probe(site, backends=("rdma", "nccl"))
        assert result.lanes[0].obstacle.reason is SkipReason.NO_PARTNER
        assert [each.detail for each in result.obstacles] == ["it does not run nccl rings"]


@on_virtual_clock
async def test_an_unknown_name_is_refused_unless_it_may_be_a_silent_members():
    async with site_of(4).running(rounds=False) as site:
        order = ProbeRequest(nodes=("site0-gpu1", "site0-gpu33"))
        with pytest.raises(UnknownNodeError, match="called site0-gpu33; did you mean site0-gpu3"):
            await site.agents[0].service.preflight(order).run()
        assert not any(agent.prober.lanes_run for agent in site.agents)
        await site.agents[2].stop()
        results = await site.agents[1].service.preflight(order).run()
        assert [status_of([node]) for node in results] == [0, 3]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [RDMA, NCCL], ids=lambda backend: backend.name)
@pytest.mark.parametrize("whole_job", [False, True], ids=["own node", "whole job"])
@pytest.mark.parametrize("rails", [2, soak(4)])
@on_virtual_clock
async def test_every_node_of_a_job_may_ask_at_once(backend, whole_job, rails):
    async with site_of(24, rails=rails, backend=backend).running() as site:
        site.fabric.damage({RAIL: defects.bad_ports([5])})
        job = range(16)
        answers = await asyncio.gather(
            *(probe(site, *(job if whole_job else [node]), through=node) for node in job)
        )
        bad = {(5, RAIL, Grade.FAULTY)}
        assert list(map(flaws, answers)) == [bad if whole_job or node == 5 else set() for node in job]
        assert max(agent.prober.most_open for agent in site.agents) <= backend.max_workers


@on_virtual_clock
async def test_the_cap_on_bytes_holds_whoever_asks():
    site = site_of(2)
    for agent in site.agents:
        agent.max_bytes = 2 * RDMA.bytes_per_probe
    async with site.running(rounds=False):
        answers = [await probe(site) for _ in range(3)]
        assert list(map(status_of, answers)) == [0, 0, 3]
        assert answers[2][0].lanes[0].obstacle.reason is SkipReason.OVER_BUDGET
        assert [agent.prober.lanes_run for agent in site.agents] == [2, 2]


@on_virtual_clock
async def test_an_agent_runs_only_so_many_errands():
    async with site_of(2).running(rounds=False) as site:
        soak = protocol.Soak(override=protocol.AdmissionOverride(), backends=["rdma"], seconds=60)
        answer = site.agents[0].service.answer
        for task_id in range(tasks.MAX_RUNNING):
            await answer(protocol.Begin(str(task_id), soak))
        with pytest.raises(PeerError, match="too many"):
            await answer(protocol.Begin("one more", soak))


@pytest.mark.parametrize("after", [0.003, 0.008, 1, 2.5, 10, 40])
@on_virtual_clock
async def test_calling_it_off_stops_every_worker_at_once(after):
    async with site_of(8, rails=8, backend=NCCL).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1])})
        running = asyncio.create_task(probe(site))
        await asyncio.sleep(after)
        assert running.cancel()
        await asyncio.sleep(0.1)
        rings = sum(agent.prober.lanes_run for agent in site.agents)
        assert workers(site) == 0
        await asyncio.sleep(600)
        assert sum(agent.prober.lanes_run for agent in site.agents) == rings


@on_virtual_clock
async def test_a_soak_ends_when_the_agent_that_asked_falls_silent():
    async with site_of(4).running(rounds=False) as site:
        running = asyncio.create_task(probe(site, 1, soak_seconds=3600))
        await asyncio.sleep(60)
        site.agents[0].freeze(10_000)
        await asyncio.sleep(tasks.LEASE_SECONDS + 1)
        rings = site.agents[1].prober.lanes_run
        await asyncio.sleep(600)
        assert (site.agents[1].prober.lanes_run, workers(site)) == (rings, 0)
        assert status_of(await running) == 3


@on_virtual_clock
async def test_a_probe_goes_on_only_while_its_caller_polls():
    async with site_of(4).running(rounds=False) as site:
        handler, prober = runs.ProbeHandler(site.agents[0].service.preflight), site.agents[0].prober
        assert "no backend udp" in (await handler.begin(ProbeRequest(backends=("udp",)))).refusal
        probe_id = ProbeId((await handler.begin(ProbeRequest(soak_seconds=3600))).id)
        while clock.now() < 100:
            assert (await handler.poll(probe_id)).nodes is None
        await asyncio.sleep(runs.LEASE_SECONDS + 0.1)
        rings = prober.lanes_run
        await asyncio.sleep(600)
        assert (prober.lanes_run, workers(site)) == (rings, 0)
        assert rings > 40
        with pytest.raises(PeerError, match="does not know this probe"):
            await handler.poll(probe_id)


@on_virtual_clock
async def test_what_is_not_done_in_time_is_not_probed():
    async with site_of(4, rails=8, backend=NCCL).running(rounds=False) as site:
        results = await probe(site, timeout_seconds=5)
        assert {node.obstacles[0].detail for node in results} == {"its nccl rings were not done within 5 s"}
        assert status_of(results) == 3


async def repaired(site):
    """Node 1 with a ring fault that has come back often, and a latched finding."""
    site.fabric.damage({RAIL: defects.bad_ports([1])})
    await probe(site, 1)
    site.fabric.damage({})
    site.agents[1].health.latched = [FLAPPING]
    return site.agents[1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [RDMA, NCCL], ids=lambda backend: backend.name)
@on_virtual_clock
async def test_a_clean_soak_clears_the_nodes_link_findings(backend):
    async with site_of(5, rails=2, backend=backend).running(rounds=False) as site:
        agent, start = await repaired(site), clock.now()
        (result,) = await probe(site, through=1, soak_seconds=600)
        assert clock.now() - start >= 600
        assert (status_of([result]), exported(agent)) == (0, [])
        assert [finding.cause for finding in result.cleared] == ["link_down", "port_flapping"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "status"), [("cut", 1), ("blip", 3), ("error", 1), ("blind", 3), ("job", 3), ("late job", 3)]
)
@on_virtual_clock
async def test_a_soak_with_any_mishap_clears_nothing(mishap, status):
    async with site_of(5).running(rounds=False) as site:
        agent = await repaired(site)
        running = asyncio.create_task(probe(site, 1, soak_seconds=600))
        await asyncio.sleep(0 if mishap == "job" else 100)
        if mishap == "cut":
            site.fabric.damage({RAIL: defects.bad_ports([1])})
        elif mishap == "blip":
            site.fabric.damage({RAIL: defects.bad_ports([1])}, clock.now(), clock.now() + 2.2)
        elif mishap == "error":
            agent.health.changes = LinkChanges(errors=(PORT_ERRORS.found("one bad symbol", "nic-rail0"),))
        elif mishap == "blind":
            agent.health.changes = LinkChanges(doubts=("a counter has stopped",))
        else:
            agent.prober.change_lanes(obstacle=JOB)
        assert status_of(await running) == status
        assert (exported(agent), agent.health.latched) == (["link_down"], [FLAPPING])
        assert (clock.now() < 300) == (mishap not in ("blind", "late job"))


@on_virtual_clock
async def test_a_soak_without_a_backend_that_was_asked_for_clears_nothing():
    async with site_of(5).running(rounds=False) as site:
        agent = await repaired(site)
        assert status_of(await probe(site, 1, backends=("rdma", "nccl"), soak_seconds=60)) == 3
        assert exported(agent) == ["link_down"]


@pytest.mark.parametrize("ring", ["scheduled", "as a partner"])
@on_virtual_clock
async def test_a_hop_that_fails_between_the_soaks_own_rings_counts(ring):
    async with site_of(3, backend=NCCL).running(rounds=ring == "scheduled") as site:
        await clock.sleep_until(260)  # the soak then rings at 275 s and 315 s
        running = asyncio.create_task(probe(site, 1, soak_seconds=200))
        site.fabric.damage({RAIL: defects.bad_ports([1])}, 300, 303)
        await clock.sleep_until(300)
        if ring == "as a partner":
            await probe(site, 2)
        (result,) = await running
        assert (status_of([result]), result.lanes[0].grade) == (3, Grade.FAILED)


@on_virtual_clock
async def test_a_soak_with_one_partner_cannot_show_that_a_slow_port_is_repaired():
    async with site_of(3).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1], Result.SLOW)})
        await probe(site)
        await site.agents[2].stop()
        assert status_of(await probe(site, 1, soak_seconds=60)) == 3
        assert exported(site.agents[1]) == ["link_slow"]


@on_virtual_clock
async def test_a_soak_ends_when_a_retest_of_its_fault_fails():
    async with site_of(8).running() as site:
        site.fabric.damage({RAIL: defects.broken_route(1, 2)}, 2 * INTERVAL)
        while not exported(site.agents[1]):  # noqa: ASYNC110
            await asyncio.sleep(INTERVAL)
        # It sends to 2 in its retests alone, which repeat the flow label that failed.
        saved, route = site.agents[1].service.saved_states()[0], defects.broken_route(1, 2)
        site.fabric.damage(
            {RAIL: lambda hop: route(hop) if hop.flow_label in saved.flow_labels.values() else None}
        )
        start = clock.now()
        assert status_of(await probe(site, 1, soak_seconds=600)) == 3
        assert (exported(site.agents[1]), clock.now() - start < 100) == (["path_fault"], True)


@on_virtual_clock
async def test_a_soak_keeps_away_from_a_partner_that_is_known_to_be_broken():
    async with site_of(5).running() as site:
        site.fabric.damage({RAIL: defects.bad_ports([3])})
        await asyncio.sleep(3 * INTERVAL)
        assert status_of(await probe(site, 1, soak_seconds=120)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "defect", "rounds", "cause"),
    [
        (5, defects.bad_ports([1]), 3, "link_down"),
        (9, defects.bad_ports([1], share=0.3), 100, "link_flaky"),
        (4, defects.broken_route(1, 2), 30, "path_fault"),
        (4, defects.dead_rail, 6, "unresolved_fault"),
    ],
)
@on_virtual_clock
async def test_any_ring_fault_can_be_cleared_by_hand_and_stays_away_after_a_repair(
    size, defect, rounds, cause
):
    async with site_of(size).running() as site:
        agent, repair = site.agents[1], (2 + rounds) * INTERVAL
        site.fabric.damage({RAIL: defect}, 2 * INTERVAL)
        await clock.sleep_until(repair + 0.95 * INTERVAL)
        site.fabric.damage({})
        clear(agent, cause, "another device")
        clear(agent, "link_slow", "nic-rail0")
        assert exported(agent) == [cause]
        clear(agent, cause, "nic-rail0")
        for _ in range(10):
            assert exported(agent) == []
            await asyncio.sleep(INTERVAL)


@on_virtual_clock
async def test_a_fault_that_is_cleared_without_a_repair_comes_back():
    async with site_of(5).running() as site:
        site.fabric.damage({RAIL: defects.bad_ports([1])})
        await asyncio.sleep(3 * INTERVAL)
        clear(site.agents[1], "link_down", "nic-rail0")
        assert exported(site.agents[1]) == []
        await asyncio.sleep(2 * INTERVAL)
        assert exported(site.agents[1]) == ["link_down"]


@on_virtual_clock
async def test_the_warning_of_a_first_install_can_be_cleared():
    async with site_of(4, first_install=True).running() as site:
        site.fabric.damage({RAIL: defects.dead_rail})
        await asyncio.sleep(6 * INTERVAL)
        assert exported(site.agents[1]) == ["rail_never_passed"]
        clear(site.agents[1], "rail_never_passed", "nic-rail0")
        assert exported(site.agents[1]) == []


@pytest.mark.parametrize("defect", [defects.bad_ports([1]), defects.dead_rail], ids=["port", "rail"])
@on_virtual_clock
async def test_what_has_never_worked_does_not_pass_and_drains_nobody(defect):
    async with site_of(8, first_install=True).running(rounds=False) as site:
        site.fabric.damage({RAIL: defect})
        results = await probe(site)
        assert (causes(results), status_of(results)) == ({("rail_never_passed", "info")}, 3)


XID = CATALOGUE["xid_fatal"].found("Xid 79", "GPU-1")


@pytest.mark.parametrize(
    ("fitness", "status", "found"),
    [
        (Fitness(fit=False, own=(XID,)), 1, {("xid_fatal", "critical")}),
        (Fitness(shared=(XID,)), 3, {("xid_fatal", "info")}),
        (Fitness(doubts=("the gpu collector is failing",)), 3, set()),
    ],
    ids=["own", "shared", "blind"],
)
@pytest.mark.parametrize("order", [{}, {"soak_seconds": 30}], ids=["probe", "soak"])
@on_virtual_clock
async def test_a_node_whose_rings_pass_still_needs_its_own_verdict(fitness, status, found, order):
    async with site_of(4).running(rounds=False) as site:
        site.agents[1].health.fitness = fitness
        results = await probe(site, 0, 1, **order)
        assert ([status_of([node]) for node in results], causes(results)) == ([0, status], found)


@pytest.mark.parametrize(("size", "timeout"), [(1, 900), (4, 0.01)], ids=["no peers", "out of time"])
@on_virtual_clock
async def test_a_broken_node_fails_even_if_no_ring_ran(size, timeout):
    async with site_of(size).running(rounds=False) as site:
        site.agents[0].health.fitness = Fitness(fit=False, own=(XID,))
        assert status_of(await probe(site, 0, timeout_seconds=timeout)) == 1


@on_virtual_clock
async def test_a_dead_link_that_the_leaf_shares_drains_nobody():
    async with site_of(8).running(rounds=False) as site:
        site.fabric.damage({RAIL: defects.bad_ports([1])})
        site.agents[1].health.fitness = Fitness(shared=(CATALOGUE["link_down"].found("", "nic-rail0"),))
        results = await probe(site)
        assert (flaws(results), status_of(results)) == ({(1, RAIL, Grade.FAILED)}, 3)


FULL, ADDRESS, SAME_HOST, IPV6 = (
    "gpu01.example.com:19476",
    "10.0.0.2:19476",
    "10.0.0.2:19477",
    "[fd00::3]:19476",
)
NAMES = Names([FULL, ADDRESS, SAME_HOST, IPV6, "gpu04"], {ADDRESS: "GPU02.ib", SAME_HOST: "gpu04.b"})


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("gpu01", [FULL]),
        ("GPU01.example.com", [FULL]),
        (FULL, [FULL]),
        ("gpu02", [ADDRESS]),
        ("gpu02.ib", [ADDRESS]),
        ("10.0.0.2", [ADDRESS, SAME_HOST]),
        ("fd00::3", [IPV6]),
        ("gpu04", ["gpu04"]),
        ("10", []),
        ("gpu0", []),
    ],
)
def test_a_member_answers_to_the_names_that_people_use(name, members):
    assert NAMES.find(name) == members
