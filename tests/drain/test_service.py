"""The production service on the virtual clock, over a scheduler that is slow, hangs and answers late."""

import asyncio
import contextlib
import random
from pathlib import Path

import pytest

from benchmarks.simulator import clock
from ringwatch.collectors.base import CollectorError
from ringwatch.config.settings import Settings
from ringwatch.drain import decision
from ringwatch.drain.decision import WEEK, NodeHealth, OwnReason, SchedulerView
from ringwatch.drain.service import DrainService
from ringwatch.history.store import History
from ringwatch.model.drain import DrainCause, DrainState
from ringwatch.model.findings import Component
from ringwatch.model.history import Event, EventKind
from ringwatch.model.state import SavedState
from tests.labs.support import soak
from tests.rings.support import on_virtual_clock

XID = DrainCause("xid_fatal", "GPU-1", Component.GPU)
PORT = DrainCause("ib_port_down", "mlx5_0", Component.RDMA)
HOUR = 3600


class Scheduler:
    """Has what Slurm has: slots that only one node can take, and writes with no condition."""

    def __init__(self, size, seed=0, percent=10):
        self.rng, self.size, self.percent = random.Random(seed), size, percent
        self.slots, self.reasons, self.busy = {}, {}, {}
        self.trouble = 0  # the share of requests that hang, of which half are carried out late
        self.most_drained = self.looks = 0
        self.nodes = [Machine(self, f"n{number}") for number in range(size)]

    @property
    def drained(self):
        return {node for node, reason in self.reasons.items() if reason.startswith("ringwatch")}

    async def request(self, change):
        """The change is made even if its caller has died."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        def make():
            result = change()
            self.most_drained = max(self.most_drained, len(self.drained))
            if not answer.done():
                answer.set_result(result)

        if self.rng.random() >= self.trouble:
            loop.call_later(self.rng.uniform(0, 2), make)
        elif self.rng.random() < 0.5:
            loop.call_later(self.rng.uniform(20, 250), make)
        return await answer

    @contextlib.asynccontextmanager
    async def running(self):
        for node in self.nodes:
            node.start()
        try:
            yield self.nodes
        finally:
            for node in self.nodes:
                await node.kill()


class Machine:
    """One node: both the `Backend` and the `Node` of its service."""

    name = "slurm"

    def __init__(self, scheduler, node):
        self.scheduler, self.node = scheduler, node
        self.faults, self.can_tell, self.is_silenced, self.flaw = [], True, False, ""
        self.size, self.drain_setting = scheduler.size, "slurm"
        self.disk, self.history = DrainState(), History(Path("unused"))
        self.task, self.soaks, self.is_soaking = None, 0, False

    def start(self):
        async def save():
            self.disk = self.service.state

        async def run():
            try:
                while True:
                    with contextlib.suppress(CollectorError):
                        await self.service.read()
                    await save()
                    await asyncio.sleep(15)
            finally:
                await self.service.close()

        settings = Settings(drain=self.drain_setting, drain_max_percent=self.scheduler.percent)
        others = {
            "history": self.history,
            "wall": clock.now,
            "rng": self.scheduler.rng,
            "changed": lambda: None,
        }
        self.service = DrainService(settings, self, self, self.disk, save=save, **others)
        self.task = asyncio.create_task(run())

    async def kill(self):
        if self.task.cancel():
            await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()

    async def reboot(self):
        await self.kill()
        self.disk = SavedState(drain=self.disk).after_reboot().drain
        self.start()

    @property
    def reason(self):
        return self.scheduler.reasons.get(self.node, "")

    @property
    def findings(self):
        return {each.cause: each.evidence for each in self.service.findings()}

    def health(self):
        fit = not self.faults if self.can_tell else None
        own = tuple(self.faults) if self.can_tell else ()
        return NodeHealth(fit=fit, findings=frozenset(self.faults), own=own, is_silenced=self.is_silenced)

    def members(self):
        return self.size

    async def due(self):
        return self.health().own

    async def still_own(self, due):
        return due

    async def examine(self, _causes):
        self.soaks, self.is_soaking = self.soaks + 1, True
        try:
            await asyncio.sleep(600)
        finally:
            self.is_soaking = False
        return self.flaw

    async def read_view(self, *, with_jobs):
        scheduler = self.scheduler
        scheduler.looks += 1

        def view():
            is_ours = self.reason.startswith("ringwatch")
            return SchedulerView(
                node=self.node,
                is_out=bool(self.reason),
                reason=self.reason,
                own_reason=OwnReason(self.reason.split()[1], "", "person" in self.reason)
                if is_ours
                else None,
                busy=scheduler.busy.get(self.node, "") if with_jobs else "",
                size=min(self.size, scheduler.size),
                slots=dict(scheduler.slots),
                drained=frozenset(scheduler.drained),
            )

        return await scheduler.request(view)

    async def take_slot(self, number):
        slots = self.scheduler.slots
        return await self.scheduler.request(
            lambda: number not in slots and slots.setdefault(number, self.node)
        )

    async def free_slot(self, number):
        return await self.scheduler.request(lambda: self.scheduler.slots.pop(number, True))

    async def drain(self, reason):
        return await self.scheduler.request(
            lambda: self.scheduler.reasons.update({self.node: reason}) or True
        )

    async def resume(self, _reason):
        return await self.scheduler.request(lambda: self.scheduler.reasons.pop(self.node, True))

    def reason_for(self, cause, *, needs_person):
        return f"ringwatch {cause}{' waits for a person' * needs_person}"

    def resume_command(self):
        return "resume it"


@contextlib.asynccontextmanager
async def drained_node():
    async with Scheduler(1).running() as (node,):
        node.faults = [XID]
        await asyncio.sleep(60)
        assert node.reason == "ringwatch xid_fatal on GPU-1"
        yield node


@pytest.mark.parametrize(("size", "cap"), [(1, 1), (19, 1), (20, 2), (64, 6), (4096, 409)])
def test_the_cap_is_a_tenth_and_at_least_one(size, cap):
    assert decision.cap(size, Settings().drain_max_percent) == cap


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 64, soak(1024)])
@on_virtual_clock
async def test_when_half_fail_in_one_second_the_cap_is_filled_and_the_rest_say_so(size):
    scheduler = Scheduler(size)
    async with scheduler.running() as nodes:
        for node in nodes[::2]:
            node.faults = [XID]
        await asyncio.sleep(400)
        assert scheduler.most_drained == len(scheduler.drained) == decision.cap(size, 10)
        waiting = {node.node for node in nodes if "drain_cap_reached" in node.findings}
        assert waiting == {node.node for node in nodes[::2]} - scheduler.drained


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, *map(soak, range(3, 12))])
@on_virtual_clock
async def test_the_cap_holds_through_kills_hangs_lost_files_and_people(seed):
    scheduler = Scheduler(20, seed)
    rng, scheduler.trouble = scheduler.rng, 0.15
    for node in scheduler.nodes:
        node.size = rng.choice([5, 20, 20, 200])
    async with scheduler.running() as nodes:
        for _ in range(1000):
            await asyncio.sleep(rng.expovariate(1 / 5))
            holders = [each for each in nodes if each.node in scheduler.slots.values()]
            node = rng.choice(holders if holders and rng.random() < 0.3 else nodes)
            match rng.choice(["fail", "fail", "heal", "kill", "switch off", "resume", "lose"]):
                case "fail":
                    node.faults = [rng.choice([XID, PORT])]
                case "heal":
                    node.faults = []
                case "kill":
                    await node.reboot()
                case "switch off":
                    await node.kill()
                case "resume":
                    scheduler.reasons.pop(node.node, None)
                case "lose" if not node.disk.unanswered:
                    await node.kill()
                    node.disk = DrainState()
                    node.start()
        assert scheduler.most_drained == 2

        scheduler.trouble = 0
        for node in nodes:
            node.faults = []
            await node.reboot()
        await asyncio.sleep(HOUR / 2)
        assert all("person" in reason for reason in scheduler.reasons.values())
        assert set(scheduler.slots.values()) == scheduler.drained


@on_virtual_clock
async def test_a_healthy_or_unknown_node_asks_once_and_is_not_drained():
    scheduler = Scheduler(2)
    scheduler.nodes[0].faults, scheduler.nodes[0].can_tell = [XID], False
    async with scheduler.running():
        await asyncio.sleep(HOUR)
        assert (scheduler.looks, scheduler.reasons) == (2, {})


@pytest.mark.parametrize("obstacle", ["fault", "unknown", "silence", "job"])
@pytest.mark.parametrize("after", [0, 300])
@on_virtual_clock
async def test_what_keeps_a_soak_from_starting_also_calls_it_off(obstacle, after):
    def hinder(is_on):
        node.faults = [XID] * (is_on and obstacle == "fault")
        node.can_tell = not (is_on and obstacle == "unknown")
        node.is_silenced = is_on and obstacle == "silence"
        node.scheduler.busy[node.node] = "a job" * (is_on and obstacle == "job")

    async with drained_node() as node:
        if after:
            hinder(False)
            await asyncio.sleep(after)
        hinder(True)
        await asyncio.sleep(40)
        assert not node.is_soaking
        await asyncio.sleep(HOUR)
        assert (node.soaks, bool(node.reason)) == (bool(after), True)
        hinder(False)
        await asyncio.sleep(590)
        assert node.reason
        await asyncio.sleep(100)
        assert (node.reason, node.scheduler.slots, node.findings) == ("", {}, {})


@on_virtual_clock
async def test_soaks_that_do_not_pass_back_off_and_then_ask_for_a_person():
    async with drained_node() as node:
        node.faults, node.flaw = [], "nccl on rail0: no partner"
        await asyncio.sleep(3 * HOUR)
        assert (node.soaks, bool(node.reason)) == (7, True)
        assert "soaks have not passed: nccl on rail0: no partner" in node.findings["drain_needs_person"]
        node.flaw = ""
        await asyncio.sleep(2 * HOUR)
        assert not node.reason


@pytest.mark.parametrize("lost", ["nothing", "history", "state"])
@on_virtual_clock
async def test_a_second_drain_in_a_week_waits_even_if_files_are_lost(lost):
    async with drained_node() as node:
        node.faults = []
        await asyncio.sleep(HOUR)
        await node.kill()
        node.disk = DrainState() if lost == "state" else node.disk
        node.history = History(Path("unused")) if lost == "history" else node.history
        await node.reboot()
        node.faults = [PORT]
        await asyncio.sleep(60)
        await node.kill()
        node.faults, node.disk, node.history = [], DrainState(), History(Path("unused"))
        node.start()
        await asyncio.sleep(HOUR)
        assert (node.reason, node.soaks) == ("ringwatch ib_port_down on mlx5_0 waits for a person", 1)
        assert list(node.findings) == ["drain_needs_person"]


def test_a_drain_is_forgotten_after_a_week_and_a_takeover_is_no_drain():
    takeover = Event(kind=EventKind.DRAIN, text="", time=WEEK)
    state = DrainState(last_drain=0)
    assert [decision.is_second_drain(state, [takeover], now) for now in (WEEK - 1, WEEK + 1)] == [True, False]


@pytest.mark.parametrize("reason", ["new disks", "ringwatch xid_fatal on GPU-1 and ticket 7"])
@pytest.mark.parametrize("is_over_ours", [False, True])
@on_virtual_clock
async def test_a_persons_drain_is_left_alone(reason, is_over_ours):
    scheduler = Scheduler(1)
    async with scheduler.running() as (node,):
        node.faults = [XID] * is_over_ours
        await asyncio.sleep(60)
        scheduler.reasons[node.node], node.faults = reason, [XID]
        await asyncio.sleep(60)
        node.faults = []
        await node.reboot()
        await asyncio.sleep(HOUR)
        assert (node.reason, node.soaks, scheduler.slots) == (reason, 0, {})


@on_virtual_clock
async def test_a_persons_resume_holds_for_that_fault_alone():
    async with drained_node() as node:
        node.scheduler.reasons.clear()
        await asyncio.sleep(60)
        await node.reboot()
        await asyncio.sleep(HOUR)
        assert (node.reason, list(node.findings)) == ("", ["drain_overridden"])
        assert (
            await node.service.drain_for_prolog(node.node, [XID]) == "a person has resumed it with this fault"
        )
        node.faults = [XID, PORT]
        await asyncio.sleep(60)
        assert node.reason.startswith("ringwatch ib_port_down")

        node.scheduler.reasons.clear()
        node.faults = []
        await asyncio.sleep(60)
        node.faults = [XID]
        await asyncio.sleep(60)
        assert node.reason.startswith("ringwatch xid_fatal")


@on_virtual_clock
async def test_without_drain_only_the_prolog_drains_and_nothing_resumes():
    scheduler = Scheduler(8)
    for node in scheduler.nodes:
        node.drain_setting, node.faults = "none", [XID]
    async with scheduler.running() as nodes:
        await asyncio.sleep(HOUR)
        assert scheduler.looks == 0
        assert "that of n0" in await nodes[0].service.drain_for_prolog("n1", [XID])
        refusals = await asyncio.gather(*(each.service.drain_for_prolog(each.node, [XID]) for each in nodes))
        (node,) = (node for node, refusal in zip(nodes, refusals, strict=True) if not refusal)
        assert scheduler.drained == {node.node}

        scheduler.reasons.clear()
        assert await node.service.drain_for_prolog(node.node, [XID]) == ""
        node.faults = []
        await asyncio.sleep(HOUR)
        assert (scheduler.drained, node.soaks) == ({node.node}, 0)
