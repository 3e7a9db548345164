"""Agents agree on rings without talking, even when their lists differ. tests/rings has the shape of rings."""

from hypothesis import given
from hypothesis import strategies as st

from ringwatch.rings.scheduler import rings_of_round

names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)
rounds = st.integers(-(2**40), 2**40)


def order(members, number):
    return [name for ring in rings_of_round(members, "rdma", number) for name in ring]


@given(st.lists(names, min_size=3, unique=True), rounds)
def test_a_member_that_one_list_lacks_moves_nobody_past_another(members, number):
    assert order(members[1:], number) == [name for name in order(members, number) if name != members[0]]


@given(st.lists(names, min_size=5, max_size=12, unique=True), rounds)
def test_whatever_its_name_each_member_soon_leads_a_ring_and_meets_every_other(members, first):
    rings = [ring for number in range(150) for ring in rings_of_round(members, "rdma", first + number)]
    assert {ring[0] for ring in rings} == set(members)
    assert {name for ring in rings if members[0] in ring for name in ring} == set(members)
