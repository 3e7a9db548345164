import pytest

from ringwatch.model.backends import RDMA
from ringwatch.model.rings import End, Report
from ringwatch.rings.blame.judge import judge

FAST = End(phase="hop", seconds=0.001)
SLOW = End(phase="hop", seconds=0.1)
TIMED_OUT = End(phase="connect", error="timed out")


def report(sent=FAST, received=FAST, **rest):
    return Report(sent=sent, received=received, **rest)


def hops(**changed):
    reports = dict.fromkeys("abc", report()) | changed
    return judge("abc", {name: each for name, each in reports.items() if each}, RDMA)


def results(**changed):
    return " ".join(hop.result for hop in hops(**changed))


def test_the_ring_closes():
    assert [hop.sender + hop.receiver for hop in hops()] == ["ab", "bc", "ca"]
    assert results() == "ok ok ok"


@pytest.mark.parametrize("changed", [{"a": report(sent=TIMED_OUT)}, {"b": report(received=TIMED_OUT)}])
def test_either_end_fails_a_hop(changed):
    assert results(**changed) == "down ok ok"


def test_the_librarys_error_is_told_before_a_deadline():
    retry = End(phase="hop", error="transport retry counter exceeded")
    hop = hops(a=report(sent=retry), b=report(received=TIMED_OUT))[0]
    assert (hop.phase, hop.error) == ("hop", retry.error)


def test_wrong_bytes_are_told_before_any_error():
    corrupt = End(phase="hop", error="byte 1", corrupt=True)
    assert results(a=report(sent=TIMED_OUT), b=report(received=corrupt)) == "corrupt ok ok"


def test_members_that_wait_for_one_stuck_in_setup_are_not_down():
    stuck = End(phase="setup", error="timed out")
    assert results(a=report(stuck, stuck), b=report(TIMED_OUT, TIMED_OUT)) == "setup setup setup"


def test_a_starved_member_voids_failures_but_not_passes():
    assert results(a=report(sent=TIMED_OUT), c=report(starved=True)) == "skipped ok ok"


def test_a_missing_report_voids_failures_elsewhere_too():
    assert results(a=report(sent=TIMED_OUT), c=None) == "skipped skipped skipped"


@pytest.mark.parametrize(
    ("receiver", "result"),
    [
        (report(received=SLOW), "slow"),
        (report(received=End(phase="hop", seconds=0.004)), "ok"),
        (report(received=SLOW, quiet=False), "ok"),
        (report(received=End(phase="hop", seconds=0.1, cpu_wait=0.099)), "ok"),
    ],
    ids=["far slower", "a slower card", "a job on the port", "a busy CPU"],
)
def test_slow_needs_a_wide_gap_and_no_other_cause(receiver, result):
    assert results(b=receiver) == f"{result} ok ok"
