"""Asks Slurm's controller which jobs have this node. A job with no step here leaves no other trace.

`squeue --nodelist` fetches every job and node of the cluster, and filters them itself. `sinfo` can fetch
one node, so it goes first, and an idle node needs no more.
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Mapping

from ringwatch import isolation
from ringwatch.blocking import Offloader
from ringwatch.cluster.owners.slurm_commands import SlurmCommands, find_commands
from ringwatch.isolation import WorkerError
from ringwatch.model.owners import Owner
from ringwatch.sensors.base import SensorError

SEARCH_TIMEOUT = 5
IDLE = re.compile(r"idle(\+(?!completing)\w+)*")  # as in idle+drain
# A suspended job keeps its GPUs while the node may read as idle: gpu:h100:2(IDX:0-1)
GRES_IN_USE = re.compile(r":[1-9]\d*[KMG]?(\(|,|$)")
NOT_A_SLURM_NODE = re.compile("Invalid node name|Could not establish a configuration source")


class SlurmController:
    """Runs Slurm's commands for `Scheduler` and `doctor`, which set the deadline."""

    def __init__(self, node_name: str, environment: Mapping[str, str] = os.environ) -> None:
        self._node_name = node_name
        self._environment = environment
        self._offloader = Offloader()

    async def jobs(self) -> list[Owner] | None:
        """Returns None if this is no Slurm node. Raises SensorError if Slurm gives no full answer."""
        search = functools.partial(find_commands, self._environment)
        try:
            commands = await self._offloader.run("Slurm's commands", search, SEARCH_TIMEOUT)
        except OSError as error:
            raise SensorError(f"cannot look for squeue: {error or 'a folder on the PATH hangs'}") from None
        if not commands:
            return None
        try:
            return await self._jobs(commands)
        except WorkerError as error:
            if not commands.has_slurmd and NOT_A_SLURM_NODE.search(str(error)):
                return None
            raise SensorError(f"cannot list this node's Slurm jobs: {error}") from None

    async def _jobs(self, commands: SlurmCommands) -> list[Owner]:
        nodes = ",".join(commands.node_names or await self._names_in_configuration(commands))
        states = await _states(commands, nodes)
        has_gres_in_use = any(GRES_IN_USE.search(gres) for _, gres in states)
        if states and not has_gres_in_use and all(IDLE.fullmatch(state) for state, _ in states):
            return []
        listed = await _run(commands, "squeue", "--noheader", "--all", f"--nodelist={nodes}", "--format=%A")
        jobs = sorted(set(filter(None, map(str.strip, listed.splitlines()))))
        if has_gres_in_use and not jobs and os.geteuid() != 0:
            raise SensorError("Slurm has allocated GPUs here, and shows the job only to root (PrivateData)")
        return [Owner(job=job) for job in jobs]

    async def _names_in_configuration(self, commands: SlurmCommands) -> list[str]:
        """Looks the host name up in slurm.conf, as slurmd does. A dynamic node is not listed there."""
        names = []
        with contextlib.suppress(WorkerError):
            names = (await _run(commands, "scontrol", "show", "aliases")).split()
        if self._node_name in names or not (names or commands.has_slurmd or "." in self._node_name):
            return [self._node_name]
        return names or [socket.gethostname().partition(".")[0]]


async def _states(commands: SlurmCommands, nodes: str) -> list[tuple[str, str]]:
    """Returns each node's state and its used GRES, or nothing if sinfo fails. Then squeue decides."""
    columns = "--Format=StateComplete:200,GresUsed:1000"
    try:
        listed = await _run(commands, "sinfo", "--noheader", "--all", "--Node", f"--nodes={nodes}", columns)
    except WorkerError:
        return []
    return [(state, gres.strip()) for state, _, gres in (row.partition(" ") for row in listed.splitlines())]


async def _run(commands: SlurmCommands, name: str, *arguments: str) -> str:
    return await isolation.output_of([str(commands.folder / name), *arguments], commands.variables)
