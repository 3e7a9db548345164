"""The guard against reads that hang, and the time that a new link gets to come up."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest

from ringwatch.blocking import Deadline
from ringwatch.collectors import base
from ringwatch.collectors.base import MAX_BLOCKED, TRAINING_SECONDS, BlockedError, HungReadGuard, Training
from tests.labs.support import until

NAMES = "abcdef"


class Card:
    """Its job reads six values, of which some wait until they are released."""

    def __init__(self, stuck, grace_period=0.3, pace=0):
        self.guard = HungReadGuard("card", grace_period)
        self.gates = {name: threading.Event() for name in stuck}
        self.asked = ""
        self._pace = pace

    def read(self):
        return self.guard.run(self._job, Deadline(30))

    async def release(self, name):
        self.gates[name].set()
        await until(lambda: not self.guard.is_pending(name), f"{name} to return")

    def _job(self):
        answers = ""
        for name in NAMES:
            with contextlib.suppress(BlockedError):
                answers += self.guard.call(name, self._value)
        return answers

    def _value(self, name):
        self.asked += name
        time.sleep(self._pace)
        if name in self.gates:
            self.gates[name].wait()
        return name


@pytest.mark.lab
async def test_blocked_calls_are_gone_round_and_return_in_any_order():
    card = Card("bd")
    assert await card.read() == "acef"
    assert card.guard.blocked == ("b", "d")
    await card.release("b")
    card.asked = ""
    assert await card.read() == card.asked == "abcef"  # the released thread asks for nothing more
    await card.release("d")
    assert await card.read() == NAMES


@pytest.mark.lab
async def test_a_card_that_answers_nothing_is_left_alone():
    card = Card(NAMES)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await card.read()
    assert card.asked == NAMES[:MAX_BLOCKED]
    for name in NAMES:
        await card.release(name)
    assert await card.read() == NAMES


@pytest.mark.lab
async def test_a_job_that_is_slow_but_moves_is_not_started_again():
    card = Card("", grace_period=1, pace=0.2)
    assert await card.read() == card.asked == NAMES


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(base, "time", clock)
    return clock


def test_a_new_links_time_runs_from_when_it_is_switched_on(clock):
    link = Training(is_new=True)
    clock.now += 10 * TRAINING_SECONDS
    assert link.goes_on(up=False, enabled=False)
    clock.now += TRAINING_SECONDS - 1
    assert link.goes_on(up=False)
    clock.now += 1
    assert not link.goes_on(up=False)


def test_a_link_that_has_been_up_or_was_there_first_gets_no_time():
    link = Training(is_new=True)
    assert not link.goes_on(up=True)
    assert not link.goes_on(up=False, enabled=False)
    assert not Training(is_new=False).goes_on(up=False, enabled=False)
