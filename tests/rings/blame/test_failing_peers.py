import pytest

from ringwatch.rings.blame import failing_peers


def test_the_board_names_those_that_began_to_fail_nearest_in_time():
    board = failing_peers.FailureReports()
    for number in range(100):
        board.report("down", f"gpu{number}", age=0, now=number * 10)
    board.report("lossy", "other", age=500, now=1000)
    found = board.report("down", "late", age=500, now=1000)
    assert (found[0], len(found), "other" in found) == ("gpu50", failing_peers.MAX_PEERS, False)


def test_the_board_forgets_old_reports_and_the_oldest_topics():
    board = failing_peers.FailureReports()
    board.report("down", "a", 0, now=0)
    assert board.report("down", "b", 0, now=failing_peers.REPORT_SECONDS) == []
    for number in range(failing_peers.MAX_TOPICS):
        board.report(str(number), "a", 0, now=failing_peers.REPORT_SECONDS)
    assert board.report("down", "c", 0, now=failing_peers.REPORT_SECONDS) == []


@pytest.mark.parametrize(
    ("subnet", "block"),
    [
        ("10.1.2.6/31", "10.1.2.0/24"),
        ("10.1.2.4/30", "10.1.2.0/24"),
        ("10.1.2.0/24", ""),
        ("fd00::/127", ""),
        ("", ""),
    ],
)
def test_only_a_routed_port_has_an_address_block(subnet, block):
    assert failing_peers.address_block(subnet) == block
