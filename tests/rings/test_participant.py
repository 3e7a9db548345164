"""A member's side of the protocol, whoever asks and in whatever order."""

import asyncio

import pytest

from benchmarks.simulator import durations
from benchmarks.simulator.prober import ModelProber
from ringwatch.model.backends import NCCL, PADDLE, RDMA
from ringwatch.model.protocol import VERSION, Finish, Invite, PeerError, Prepare, Run
from ringwatch.model.rings import Hop, Obstacle, Plan, Profile, Result, Ring, SkipReason
from ringwatch.rings.lane import LaneRecord, Lanes
from ringwatch.rings.participant import Participant
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of


def invite(ring="r", backend=RDMA, rails=(RAIL,), protocol=VERSION, caller="caller"):
    profile = Profile(node=caller, version="0")
    return Invite(
        protocol=protocol, ring=ring, backend=backend.name, rails=list(rails), guest="you", profile=profile
    )


def run(ring="r", rail=RAIL, rank=0, size=2):
    return Run(ring, {rail: Plan(rank=rank, offers=[{"node": 0}] * size, seed=1, flow_label=1)})


PREPARE = Prepare("r", [RAIL])


def member(backend=RDMA, max_bytes=1 << 30):
    (agent,) = site_of(1, rails=2, backend=backend).agents
    agent.max_bytes = max_bytes
    agent.start(rounds=False)
    return agent, agent.service.participant.answer


def reasons(answer):
    return {obstacle.reason for obstacle in answer.declined.values()}


@pytest.mark.parametrize(
    ("backend", "request_", "reason"),
    [
        (RDMA, invite(protocol=VERSION + 1), SkipReason.PROTOCOL),
        (RDMA, invite(backend=NCCL), SkipReason.NO_DEVICE),
        (RDMA, invite(rails=["storage"]), SkipReason.NO_DEVICE),
        (NCCL, invite(backend=NCCL, rails=["rail0", "rail1"]), SkipReason.PROTOCOL),
    ],
)
@on_virtual_clock
async def test_it_declines_what_it_cannot_do(backend, request_, reason):
    _, ask = member(backend)
    answer = await ask(request_)
    assert (answer.accepted, reasons(answer)) == ([], {reason})


@pytest.mark.parametrize("backend", [RDMA, NCCL], ids=lambda each: each.name)
@on_virtual_clock
async def test_workers_are_capped(backend):
    agent, ask = member(backend)
    rings = [str(number) for number in range(backend.max_workers)]
    for ring in rings:
        await ask(invite(ring, backend, caller=f"caller{ring}"))
        await ask(Prepare(ring, [RAIL]))
    assert reasons(await ask(invite("more", backend))) == {SkipReason.BUSY}
    assert len(agent.prober.open_probes) == backend.max_workers
    await ask(Finish(rings[0], {}))
    assert (await ask(invite("more", backend))).accepted == [RAIL]


@on_virtual_clock
async def test_one_peer_cannot_take_every_worker():
    _, ask = member()
    answers = [await ask(invite(str(number))) for number in range(RDMA.max_workers)]
    assert sum(bool(answer.accepted) for answer in answers) == 8
    assert (await ask(invite("another's", caller="another"))).accepted == [RAIL]


@on_virtual_clock
async def test_a_node_is_in_one_gpu_ring_at_a_time_and_looks_for_a_partner_later():
    lanes = {
        each.name: Lanes(ModelProber(0, each, [RAIL], None), [], lambda: 0) for each in (NCCL, PADDLE, RDMA)
    }
    profile = Profile(node="me", version="0")
    ask = Participant(lanes, lambda _override: profile, lambda _: None, 1 << 30, lambda: None).answer
    assert (await ask(invite("first", NCCL))).accepted == [RAIL]
    assert reasons(await ask(invite("second", PADDLE))) == {SkipReason.BUSY}
    assert not lanes["paddle"].records()[RAIL].reached
    assert (await ask(invite("third", RDMA))).accepted == [RAIL]
    await ask(Finish("first", {}))
    assert (await ask(invite("second", PADDLE))).accepted == [RAIL]


@on_virtual_clock
async def test_bytes_are_capped_for_each_lane_and_round():
    _, ask = member(max_bytes=2 * RDMA.bytes_per_probe)
    for request in (invite(), PREPARE, run(), Finish("r", {}), invite("reserved")):
        await ask(request)
    answer = await ask(invite("third", rails=["rail0", "rail1"]))
    assert (answer.accepted, reasons(answer)) == (["rail1"], {SkipReason.OVER_BUDGET})
    await asyncio.sleep(INTERVAL)
    assert (await ask(invite("later"))).accepted == [RAIL]


@pytest.mark.parametrize(
    "requests",
    [
        [PREPARE],
        [run()],
        [invite(), run()],
        [invite(), Prepare("r", [])],
        [invite(), Prepare("r", ["rail1"])],
        [invite(), PREPARE, PREPARE],
        [invite(), PREPARE, run(), run()],
        [invite(), PREPARE, run(rail="rail1")],
        [invite(), PREPARE, run(rank=2)],
        [invite(), PREPARE, run(size=1)],
        [invite(), PREPARE, run(size=5)],
        [invite(), PREPARE, Finish("r", {}), run()],
    ],
)
@on_virtual_clock
async def test_a_request_out_of_turn_is_refused(requests):
    _, ask = member()
    for request in requests[:-1]:
        await ask(request)
    with pytest.raises(PeerError):
        await ask(requests[-1])


@on_virtual_clock
async def test_it_takes_one_seat_in_a_ring():
    _, ask = member()
    await ask(invite())
    assert reasons(await ask(invite())) == {SkipReason.BUSY}


@pytest.mark.parametrize(("result", "at_once"), [(Result.OK, 1), (Result.DOWN, 0)])
@on_virtual_clock
async def test_a_pass_counts_at_once_and_a_failure_when_the_worker_is_free_for_its_check(result, at_once):
    agent, ask = member(NCCL)
    for request in (invite(backend=NCCL), PREPARE, run()):
        await ask(request)
    ring = Ring(hops=(Hop(sender="you", receiver="other", result=result),))
    finishing = asyncio.create_task(ask(Finish("r", {RAIL: ring})))
    await asyncio.sleep(durations.WORKER_STOP / 2)
    assert (len(agent.prober.open_probes), status_of(agent).results[result]) == (1, at_once)
    await finishing
    assert (len(agent.prober.open_probes), status_of(agent).results[result]) == (0, 1)


@on_virtual_clock
async def test_a_bug_in_recording_a_pass_leaves_no_worker(monkeypatch):
    monkeypatch.setattr(LaneRecord, "add_scheduled", lambda *_: 1 / 0)
    agent, ask = member(NCCL)
    for request in (invite(backend=NCCL), PREPARE, run()):
        await ask(request)
    ring = Ring(hops=(Hop(sender="you", receiver="other", result=Result.OK),))
    with pytest.raises(ZeroDivisionError):
        await ask(Finish("r", {RAIL: ring}))
    assert not agent.prober.open_probes


@on_virtual_clock
async def test_the_end_of_an_unknown_ring_changes_nothing():
    agent, ask = member()
    await ask(Finish("unknown", {}))
    assert not any(status_of(agent).results.values())


@on_virtual_clock
async def test_a_job_that_starts_after_the_invitation_keeps_the_worker_from_starting():
    agent, ask = member()
    await ask(invite())
    agent.prober.change_lanes(obstacle=Obstacle(SkipReason.GPU_OWNED))
    assert (await ask(PREPARE)).obstacles == {RAIL: Obstacle(SkipReason.GPU_OWNED)}
    assert agent.prober.most_open == 0


@pytest.mark.parametrize("steps", [1, 2, 3])
@on_virtual_clock
async def test_an_abandoned_seat_is_given_up(steps):
    agent, ask = member(NCCL)
    for request in [invite(backend=NCCL), PREPARE, run()][:steps]:
        await ask(request)
    await asyncio.sleep(NCCL.default_interval / 2)
    assert not agent.prober.open_probes
    assert (await ask(invite("next", NCCL))).accepted == [RAIL]
