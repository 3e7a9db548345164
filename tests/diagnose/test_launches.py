"""Of the launches that Paddle has appended to its workers' logs, only the last counts."""

from ringwatch.diagnose.ranking import diagnose
from tests.diagnose.stories import CLOSED, OUT_OF_MEMORY, store_retry
from tests.diagnose.support import TRACEBACK, TRAINING, causes, joins, matches

NO_NCCL = TRACEBACK + "OSError: libnccl.so: cannot open shared object file\n"


def test_a_failure_of_an_earlier_launch_is_no_alarm():
    assert causes(joins(50) + NO_NCCL + joins(60) + TRAINING) == []


def test_a_rank_need_not_print_progress_to_replace_its_past():
    assert causes(joins(50) + OUT_OF_MEMORY + joins(60)) == []


def test_the_last_launch_has_its_own_cause():
    assert causes(joins(50) + NO_NCCL + joins(60) + OUT_OF_MEMORY) == ["gpu_out_of_memory"]
    assert causes(joins(50) + NO_NCCL + store_retry("10:00:00")) == ["bootstrap_refused"]


def test_an_earlier_launch_may_have_died_before_it_joined():
    assert causes(TRACEBACK + "ImportError: no model\n" + joins(60) + CLOSED) == ["peer_died"]


def test_one_process_keeps_all_that_it_printed():
    warning = "CUDA driver version is insufficient\n"
    assert causes(warning + joins(50) + joins(50)) == ["cuda_driver_mismatch"]


def test_in_any_other_file_two_processes_are_two_ranks():
    log = matches(joins(50) + OUT_OF_MEMORY + joins(60), "slurm-4711.out")
    assert [each.cause for each in diagnose(log).findings] == ["gpu_out_of_memory"]


def test_a_launch_on_fewer_gpus_leaves_old_files():
    assert causes(joins(60, hour=11, port=6080) + TRAINING, joins(51) + OUT_OF_MEMORY) == []


def test_a_rank_of_the_same_or_a_later_launch_is_kept():
    failed = joins(51) + OUT_OF_MEMORY
    assert causes(joins(50, hour=11), failed) == ["gpu_out_of_memory"]
    assert causes(joins(40, hour=8, port=6080), failed) == ["gpu_out_of_memory"]
