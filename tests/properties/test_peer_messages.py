"""A peer may send anything that decodes, in any order. The member stays whole, and blames nobody for it."""

import asyncio
import contextlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.model.protocol import VERSION, Finish, Hello, Invite, PeerError, Prepare, Request, Run
from ringwatch.model.rings import End, Hop, Obstacle, Plan, Profile, Result, Ring, SkipReason
from tests.rings.support import INTERVAL, RAIL, on_virtual_clock, site_of, status_of

ring_ids = st.sampled_from("ab")
members = st.sampled_from(["you", "other", ""])
rails = st.sampled_from([RAIL, RAIL, "no such rail"])
rail_lists = st.just([RAIL]) | st.lists(rails, max_size=3)
seconds = st.none() | st.sampled_from([0.0, 5e-324, 0.001, 1e308])
texts = st.text(st.characters(codec="utf-8"), max_size=4)
hops = st.builds(
    Hop, sender=members, receiver=members, result=st.sampled_from(Result), seconds=seconds, latency=seconds
)
outcomes = st.builds(
    Ring,
    hops=st.lists(hops, max_size=4).map(tuple),
    left_out=st.dictionaries(members, st.builds(Obstacle, st.sampled_from(SkipReason), texts)),
    flow_label=st.integers(-1, 2**20),
)
plans = st.builds(
    Plan,
    rank=st.just(0) | st.integers(-1, 5),
    offers=(st.just(2) | st.integers(0, 5)).map(lambda size: [{"node": 0}] * size),
    seed=st.integers(0, 9),
    flow_label=st.integers(0, 9),
)


def steps(ids):
    profiles = st.builds(Profile, node=texts, version=texts)
    usual = {"protocol": st.just(VERSION), "backend": st.just("rdma"), "guest": st.just("you")}
    return (
        st.builds(Invite, ring=ids, rails=rail_lists, profile=profiles, trial=st.booleans(), **usual),
        st.builds(Prepare, ids, rail_lists),
        st.builds(Run, ids, st.dictionaries(rails, plans, min_size=1)),
        st.builds(Finish, ids, st.dictionaries(rails, outcomes, min_size=1)),
    )


requests = st.one_of(st.just(Hello()), *steps(ring_ids))
conversations = st.lists(st.tuples(*steps(st.just("a"))) | st.tuples(requests), max_size=4).map(
    lambda parts: [request for part in parts for request in part]
)
json_values = st.recursive(
    st.none() | st.integers(-9, 9) | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner)
)


@pytest.mark.slow
@given(requests, json_values)
def test_a_message_arrives_as_sent_also_with_a_field_of_a_later_release(request, novelty):
    sent = msgspec.to_builtins(request)
    for each in (sent, sent | {"novelty": novelty}):
        assert msgspec.json.decode(msgspec.json.encode(each), type=Request) == request


@given(texts.filter(lambda reason: reason not in list(SkipReason)))
def test_a_reason_of_a_later_release_reads_as_other(reason):
    assert (
        msgspec.json.decode(msgspec.json.encode({"reason": reason}), type=Obstacle).reason is SkipReason.OTHER
    )


@pytest.mark.parametrize("field", ["seconds", "latency"])
@pytest.mark.parametrize("part", [End(phase="hop"), Hop(sender="a", receiver="b", result=Result.OK)])
def test_a_negative_time_is_refused(part, field):
    with pytest.raises(msgspec.ValidationError, match=f">= 0.*{field}"):
        msgspec.json.decode(msgspec.json.encode(msgspec.to_builtins(part) | {field: -1}), type=type(part))


@given(conversations)
@on_virtual_clock
async def test_no_conversation_leaves_a_worker_behind_or_makes_a_fault(conversation):
    agent, *_ = agents = site_of(4).agents
    for each in agents:
        each.start(rounds=False)
    for request in conversation:
        with contextlib.suppress(PeerError):
            msgspec.json.encode(await agent.service.participant.answer(request))
        assert (status_of(agent).bandwidth_bytes_per_second or 0) >= 0
    await asyncio.sleep(4 * INTERVAL)
    assert agent.prober.open_probes == set()
    assert status_of(agent).faults == ()
