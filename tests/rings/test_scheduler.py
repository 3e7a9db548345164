from hypothesis import given, settings
from hypothesis import strategies as st

from ringwatch.rings.scheduler import rings_of_round

seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)
member_lists = st.integers(2, 70).map(lambda size: [f"gpu{number}:19476" for number in range(size)])
rounds = st.integers(0, 2**40)


@seeded
@given(member_lists, rounds)
def test_everyone_is_in_one_ring_of_two_to_four(names, number):
    rings = rings_of_round(names, "rdma", number)
    assert sorted(name for ring in rings for name in ring) == sorted(names)
    assert all(2 <= len(ring) <= 4 for ring in rings)


@seeded
@given(member_lists, rounds)
def test_the_order_of_the_list_does_not_matter(names, number):
    assert rings_of_round(names, "rdma", number) == rings_of_round(reversed(names), "rdma", number)


def test_every_pair_meets_in_time():
    names = list("abcdefghi")
    rings = [ring for number in range(100) for ring in rings_of_round(names, "rdma", number)]
    assert len({(ring[place - 1], ring[place]) for ring in rings for place in range(len(ring))}) == 9 * 8


def test_backends_have_schedules_of_their_own():
    assert rings_of_round("abcdefghi", "rdma", 1) != rings_of_round("abcdefghi", "nccl", 1)


def test_one_member_or_none_is_no_error():
    assert rings_of_round([], "rdma", 1) == []
    assert rings_of_round(["a"], "rdma", 1) == [["a"]]
