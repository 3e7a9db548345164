"""The conversation with the agent, on a backend whose devices do as their settings say."""

import sys

import pytest

from ringwatch import isolation
from ringwatch.isolation import Worker, WorkerTimeoutError

pytestmark = pytest.mark.lab  # They wait on the wall clock.

BACKEND = """
import ring, serving, threading

class Scripted(ring.Endpoint):
    def __init__(self, settings):
        if settings["open"] == "hang":
            threading.Event().wait()
        if settings["open"] == "fail":
            raise ring.LocalError("no such card")
        self.offer, self.run = {}, settings["run"]

    def tasks(self, seat):
        task = threading.Event().wait if self.run == "hang" else lambda: None
        return [(task, [seat.sending, seat.receiving])]

serving.main(Scripted)
"""
PLAN = {"rank": 0, "offers": [{}, {}], "seed": 0, "flow_label": 1}


@pytest.fixture
async def worker():
    worker = await Worker.start([sys.executable, "-c", BACKEND], {"PYTHONPATH": str(isolation.WORKERS)})
    yield worker
    assert await worker.stop()


async def test_a_card_that_hangs_or_fails_costs_its_own_lane_only(worker):
    steps = {"good": ("ok", "ok"), "absent": ("fail", ""), "dead": ("hang", ""), "dying": ("ok", "hang")}
    lanes = {
        rail: {"settings": {"open": opening, "run": running}, "traffic_counters": {}}
        for rail, (opening, running) in steps.items()
    }
    worker.send({"timeout": 0.5, "payload_bytes": 1, "lanes": lanes})
    offered = await worker.receive(dict, 30)
    assert offered["offers"].keys() == {"good", "dying"}
    assert offered["errors"]["absent"] == "no such card"
    assert "did not return" in offered["errors"]["dead"]

    worker.send({"plans": {"good": PLAN, "dying": PLAN}})
    reports = (await worker.receive(dict, 30))["reports"]
    errors = {rail: report["sent"]["error"] for rail, report in reports.items()}
    assert errors == {"good": "", "dying": "a library call did not return"}


async def test_a_lane_that_fails_at_once_does_not_make_a_slow_one_look_hung(worker):
    lanes = {how: {"settings": {"open": how}, "traffic_counters": {}} for how in ("fail", "hang")}
    worker.send({"timeout": 0.1, "payload_bytes": 1, "lanes": lanes})
    with pytest.raises(WorkerTimeoutError):  # which leaves it to the agent to ask whether it was starved
        await worker.receive(dict, 1)
