from types import SimpleNamespace

import pytest

from ringwatch.collectors import base
from ringwatch.collectors.base import TRAINING_SECONDS, Training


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
