from ringwatch.health.monitor import STUCK_AFTER, StuckWorkers


def test_a_worker_that_is_slow_to_die_is_no_finding_and_one_that_stays_is():
    stuck = StuckWorkers()
    assert stuck.findings({7: "nccl", 8: "NVML"}, now=0) == []
    assert stuck.findings({8: "NVML"}, now=STUCK_AFTER - 1) == []
    (finding,) = stuck.findings({7: "nccl", 8: "NVML"}, now=STUCK_AFTER)
    assert (finding.cause, finding.evidence) == (
        "worker_stuck",
        "the NVML worker, process 8, cannot be killed",
    )
    assert stuck.findings({}, now=STUCK_AFTER + 1) == []
