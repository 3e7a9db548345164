import asyncio
import subprocess
import sys
import threading
import time

import pytest

from benchmarks.simulator import clock
from ringwatch.blocking import Deadline, ThreadRunner
from tests.labs.hostile import no_threads

PATIENT = 600  # Longer than any test may run, so a call that waits this out fails the test.
BRIEF = 0.05


@pytest.fixture
def gate():
    """A call to `gate.wait` is stuck until the test ends or sets it."""
    event = threading.Event()
    yield event
    event.set()


async def test_a_call_runs_on_another_thread_and_returns_its_value():
    assert await ThreadRunner().run("key", threading.get_ident, PATIENT) != threading.get_ident()


async def test_an_error_reaches_the_caller_and_frees_the_key():
    threads = ThreadRunner()
    with pytest.raises(ZeroDivisionError):
        await threads.run("key", lambda: 1 / 0, PATIENT)
    assert await threads.run("key", lambda: 7, PATIENT) == 7


async def test_nothing_starts_behind_a_stuck_call_but_other_keys_work(gate):
    threads, started = ThreadRunner(), threading.Event()
    with pytest.raises(TimeoutError):
        await threads.run("stuck", gate.wait, BRIEF)
    with pytest.raises(TimeoutError, match="still stuck"):
        await threads.run("stuck", started.set, PATIENT)
    assert await threads.run("other", lambda: 7, PATIENT) == 7
    assert not started.is_set()


@pytest.mark.slow
async def test_a_pause_of_the_whole_agent_is_no_timeout(gate):
    call = asyncio.create_task(ThreadRunner().run("key", gate.wait, 2))
    await asyncio.sleep(0)
    time.sleep(2.1)  # noqa: ASYNC251 - the pause
    assert await asyncio.wait([call], timeout=BRIEF) == (set(), {call})
    gate.set()
    assert await call is True


@pytest.mark.parametrize(("pause", "expected"), [(0, 8), (100, 106)])
def test_a_deadline_counts_a_pause_as_one_step(pause, expected):
    async def time_out():
        deadline = Deadline(8)
        await asyncio.sleep(pause)
        with pytest.raises(TimeoutError):
            await deadline.wait(asyncio.Event())
        return clock.now()

    assert clock.run(time_out()) == pytest.approx(expected, abs=0.1)


async def test_a_key_works_again_once_its_call_returns(gate):
    threads = ThreadRunner()
    with pytest.raises(TimeoutError):
        await threads.run("late", gate.wait, BRIEF)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "late")
    gate.set()
    await asyncio.to_thread(thread.join)
    assert await threads.run("late", lambda: "fresh", PATIENT) == "fresh"


async def test_calls_with_one_key_take_turns_even_if_a_caller_leaves(gate):
    threads = ThreadRunner()
    first = asyncio.create_task(threads.run("key", gate.wait, PATIENT))
    second = asyncio.create_task(threads.run("key", gate.is_set, PATIENT))
    await asyncio.sleep(0)
    first.cancel()
    assert await asyncio.wait([second], timeout=BRIEF) == (set(), {second})
    gate.set()
    assert await second is True


def test_a_stuck_call_does_not_keep_the_process_alive():
    program = """
import asyncio, threading
from ringwatch.blocking import ThreadRunner
try:
    asyncio.run(ThreadRunner().run("key", threading.Event().wait, 0.01))
except TimeoutError:
    print("gave up")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("gave up\n", "")


async def test_a_thread_that_cannot_start_is_an_error_of_the_system_and_frees_the_key():
    threads = ThreadRunner()
    with no_threads(), pytest.raises(OSError, match="allows no more threads"):
        await threads.run("key", lambda: 7, PATIENT)
    assert await threads.run("key", lambda: 7, PATIENT) == 7
