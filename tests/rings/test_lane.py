from ringwatch.model.rings import End, Lane, Obstacle, Report, Result, Ring, SkipReason
from ringwatch.model.snapshot import ProbeRecord
from ringwatch.rings.lane import ERROR_ROUNDS, HISTORY, ProbeCounters

CRASH, JOB = Obstacle(SkipReason.WORKER_FAILED, "it crashed"), Obstacle(SkipReason.GPU_OWNED)


def test_a_workers_trouble_is_forgotten_once_a_job_keeps_it_from_being_retried():
    counters, lane = ProbeCounters(), {"backend": "nccl", "rail": "a", "device": "mlx5_0"}
    counters.add_skip(Lane(**lane), CRASH)
    assert counters.lasting_worker_error is None
    counters.add_skip(Lane(**lane), CRASH)
    for _ in range(ERROR_ROUNDS):
        assert counters.lasting_worker_error == CRASH
        counters.add_skip(Lane(**lane, obstacle=JOB), JOB)
    assert counters.worker_error is None


def test_the_log_of_a_failure_outlasts_the_retests():
    counters, lane = ProbeCounters(), Lane(backend="nccl", rail="0", device="mlx5_0")
    report = Report(sent=End(phase="hop"), received=End(phase="hop"), log_tail="NCCL WARN")
    for each in (report, *[None] * HISTORY):
        counters.add_probe(lane, ProbeRecord(time=0, result=Result.DOWN, ring=Ring(), report=each), "me")
    assert counters.last_logged_failure.report is report
