"""Drains this node in Slurm.

A slot is a reservation, since slurmctld refuses a second one of the same name, and keeps it through a restart
and a reconfiguration. It starts so far ahead that it keeps no job off the node.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from ringwatch.collectors.base import CollectorError
from ringwatch.drain.decision import OwnReason, SchedulerView
from ringwatch.drain.service import NoSchedulerError
from ringwatch.isolation import WorkerError
from ringwatch.jobs.slurm import SlurmCommands, SlurmController, run_command
from ringwatch.model.drain import DrainCause

PREFIX = "ringwatch: "
SECOND_DRAIN = "; second drain in a week, so it waits for a person: "
REASON = re.compile(
    rf"{PREFIX}(\w+)(?: on ([^\s;]+))?({SECOND_DRAIN}scontrol update NodeName=\S+ State=RESUME)?"
)
MAX_PLACE = 80
# Slurm appends these to a drain's reason: the first at `scontrol reboot`, and from 23.02 the others when it
# sets the node down, as it does one that is switched off for its repair.
ADDED_BY_SLURM = "(?: : (?:reboot issued|reboot timed out|Not responding|ResumeTimeout reached))*$"
DRAINED_LINE = re.compile(rf"^(?P<node>\S+) {REASON.pattern}{ADDED_BY_SLURM}", re.MULTILINE)
STATE_WIDTH, REASON_WIDTH = 200, 1000

SLOT = "ringwatch-drain-"
SLOT_LINE = re.compile(rf"^ReservationName={SLOT}(\d+) .*? Nodes=(\S+)", re.MULTILINE)
# Slurm takes a job without a time limit to last a year.
SLOT_OPTIONS = ("StartTime=now+3650days", "Duration=1", "Users=root", "Flags=OVERLAP,IGNORE_JOBS")
SLOT_IS_TAKEN = "Duplicate reservation name"

OUT_OF_SERVICE = {"drain", "down", "fail", "future"}
# Slurm itself sets a drained node down when it is switched off or rebooted, and keeps the reason. A person
# cannot set it down without a new reason. With any flag but these, RESUME would do more than end the drain.
RESUMABLE = {"idle", "down", "drain", "reserved", "planned", "cloud", "dynamic_norm", "dynamic_future"}


class _NodeState(NamedTuple):
    flags: set[str]
    reason: str

    @property
    def is_out(self) -> bool:
        return bool(self.flags & OUT_OF_SERVICE)

    @property
    def busy(self) -> str:
        others = sorted(self.flags - RESUMABLE)
        return f"Slurm has it as {'+'.join(others)}" if others else ""


class SlurmBackend:
    """The `DrainBackend` for Slurm. `read_view` finds the node's name, and comes before each write."""

    name = "slurm"

    def __init__(self, controller: SlurmController, members: Callable[[], int]) -> None:
        self._controller = controller
        self._members = members
        self._commands: SlurmCommands | None = None
        self._node = "NODE"

    async def read_view(self, *, with_jobs: bool) -> SchedulerView:
        if not (found := await self._controller.find_node()):
            raise NoSchedulerError("the agent finds no slurmd on this node, and no commands of Slurm's")
        self._commands, self._node = found
        state = await self._state()
        jobs = await self._controller.jobs() if with_jobs and state.is_out else None
        size = await self._run("sinfo", "--noheader", "--all", "--format=%D")
        drained = await self._run(
            "sinfo", "--noheader", "--all", "--Node", "--states=drain", "--format=%N %E"
        )
        slots = await self._run("scontrol", "--oneliner", "show", "reservations")
        parsed = REASON.fullmatch(state.reason)
        return SchedulerView(
            node=self._node,
            is_out=state.is_out,
            reason=state.reason,
            own_reason=OwnReason(parsed[1], parsed[2] or "", bool(parsed[3])) if parsed else None,
            busy=f"Slurm job {jobs[0].job} is on it" if jobs else state.busy,
            # Slurm may have many nodes without GPUs, and `peers` many that Slurm lacks.
            size=min(sum(map(int, re.findall(r"\d+", size))), self._members()),
            slots={int(number): node for number, node in SLOT_LINE.findall(slots)},
            drained=frozenset(line["node"] for line in DRAINED_LINE.finditer(drained)),
        )

    async def take_slot(self, number: int) -> bool:
        slot = f"ReservationName={SLOT}{number}"
        try:
            await self._run("scontrol", "create", slot, f"Nodes={self._node}", *SLOT_OPTIONS)
        except CollectorError as error:
            if SLOT_IS_TAKEN in str(error):
                return False
            raise
        return True

    async def free_slot(self, number: int) -> bool:
        await self._run("scontrol", "delete", f"ReservationName={SLOT}{number}")
        return True

    # Slurm cannot update a node on a condition, so these two read it again at the last moment.

    async def drain(self, reason: str) -> bool:
        state = await self._state()
        # Slurm requeues the jobs of a node that is drained while it powers up.
        if state.is_out or state.flags & {"powering_up", "powered_down"}:
            return False
        await self._run("scontrol", "update", f"NodeName={self._node}", "State=DRAIN", f"Reason={reason}")
        return True

    async def resume(self, reason: str) -> bool:
        state = await self._state()
        if state.reason != reason or state.busy:
            return False
        change = "RESUME" if "down" in state.flags else "UNDRAIN"
        await self._run("scontrol", "update", f"NodeName={self._node}", f"State={change}")
        return True

    def reason_for(self, cause: DrainCause, *, needs_person: bool) -> str:
        # A device's name is outside text, and the reason ends up in sinfo's columns and in the accounts.
        place = re.sub(r"[^\w.:/@-]", "_", cause.place, flags=re.ASCII)[:MAX_PLACE]
        reason = f"{PREFIX}{cause.cause}{f' on {place}' if place else ''}"
        return f"{reason}{SECOND_DRAIN}{self.resume_command()}" if needs_person else reason

    def resume_command(self) -> str:
        return f"scontrol update NodeName={self._node} State=RESUME"

    async def _state(self) -> _NodeState:
        columns = f"--Format=StateComplete:{STATE_WIDTH},Reason:{REASON_WIDTH}"
        listed = await self._run("sinfo", "--noheader", "--all", "--Node", f"--nodes={self._node}", columns)
        if not (state := listed[:STATE_WIDTH].strip()):
            raise CollectorError(f"no partition of Slurm's has the node {self._node}")
        reason = listed[STATE_WIDTH : STATE_WIDTH + REASON_WIDTH].strip()
        return _NodeState(set(state.lower().split("+")), re.sub(ADDED_BY_SLURM, "", reason))

    async def _run(self, name: str, *arguments: str) -> str:
        assert self._commands, "`read_view` comes first"
        try:
            return await run_command(self._commands, name, *arguments)
        except WorkerError as error:
            raise CollectorError(f"{name} failed: {error}") from None
