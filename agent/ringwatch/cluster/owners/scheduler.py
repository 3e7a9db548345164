"""Asks Slurm's controller and the Kubernetes API server who has this node's GPUs.

They know every allocation, but all nodes share them. So they are asked before a probe, and not on a timer.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable

from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.cluster.kubernetes.pods import gpu_pods
from ringwatch.cluster.owners.squeue import SlurmController
from ringwatch.model.backends import Timing
from ringwatch.model.owners import SchedulerAnswer
from ringwatch.model.snapshot import CollectorStatus
from ringwatch.sensors.base import SensorError

log = logging.getLogger(__name__)

# Rounds start at the same moment on all nodes. These spread the requests more as the cluster grows.
REQUESTS_PER_SECOND = 200  # from all agents, at the start of a round
LEAST_JITTER = 0.25
REUSE_PER_AGENT = 0.01  # seconds for which one answer also serves the next rails' probes
LONGEST_REUSE = 30
RECHECKS_PER_SECOND = 4  # from all agents that wait for an allocation to end
USUAL_RECHECK = 60
LEAST_TIMEOUT = 3


class Sources:
    """The schedulers that this node may have. `api` is None outside a pod, or else why it cannot be used."""

    def __init__(
        self, slurm: SlurmController, api: KubernetesApi | str | None, node_name: str | None
    ) -> None:
        self._slurm = slurm
        self._api = api
        self._node_name = node_name

    async def ask(self, timeout: float) -> SchedulerAnswer | None:
        """Returns None if the node has no scheduler. A failure is in the answer's `error`."""
        if isinstance(self._api, str):
            return SchedulerAnswer(error=f"cannot list this node's pods: {self._api}")
        asked = "Slurm's controller"
        try:
            async with asyncio.timeout(timeout):
                jobs = await self._slurm.jobs()
                asked = "the API server"
                pods = await gpu_pods(self._api, self._node_name) if self._api else SchedulerAnswer()
        except TimeoutError:
            return SchedulerAnswer(error=f"{asked} did not answer within {timeout:g} s")
        except SensorError as error:
            return SchedulerAnswer(error=str(error))
        if jobs is None and not self._api:
            return None
        return SchedulerAnswer((*(jobs or ()), *pods.owners), pods.finished)


class Scheduler:
    """Keeps the schedulers' latest answer, and paces the requests. `Allocations` calls it before a probe."""

    def __init__(
        self,
        sources: Sources,
        timing: Timing,
        *,
        agents: Callable[[], int],
        changed: Callable[[], None],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._sources = sources
        self._timing = timing
        self._agents = agents
        self._changed = changed
        self._now = now
        self._asking = asyncio.Lock()
        self._answered = -math.inf
        self._status: CollectorStatus | None = None
        self.answer = SchedulerAnswer()

    @property
    def age(self) -> float:
        return self._now() - self._answered

    def status(self) -> CollectorStatus | None:
        """None until a scheduler has been asked."""
        return self._status

    async def refresh(self, *, may_reuse: bool = True) -> None:
        """Gets a current answer. With the default timing, that takes at most half of an offer's deadline."""
        if may_reuse and self.age < min(self._agents() * REUSE_PER_AGENT, LONGEST_REUSE):
            return
        if self._status or self.age == math.inf:  # a node with no scheduler has nobody to spare
            jitter = max(self._agents() / REQUESTS_PER_SECOND, LEAST_JITTER)
            await asyncio.sleep(random.uniform(0, min(jitter, self._timing.timeout / 2)))
        await self._ask()

    async def recheck_while(self, is_needed: Callable[[], bool]) -> None:
        """Asks again from time to time while an answer keeps probes off, since no probe would."""
        interval = self._timing.interval
        while True:
            pause = max(self._agents() / RECHECKS_PER_SECOND, min(interval / 5, USUAL_RECHECK))
            await asyncio.sleep(min(pause, interval) * random.uniform(0.5, 1.5))
            if is_needed():
                await self._ask()

    async def _ask(self) -> None:
        wanted = self._now()
        async with self._asking:
            if self._answered > wanted:  # another caller got one meanwhile
                return
            answer = await self._sources.ask(max(self._timing.timeout / 2, LEAST_TIMEOUT))
            self._answered = self._now()
        self._status = self._status_after(answer, self._answered - wanted) if answer else None
        self.answer = answer or SchedulerAnswer()
        self._changed()

    def _status_after(self, answer: SchedulerAnswer, duration: float) -> CollectorStatus:
        if answer.error and answer.error != self.answer.error:
            log.warning("the scheduler collector failed, so no probe uses a GPU: %s", answer.error)
        elif self.answer.error and not answer.error:
            log.info("the scheduler collector works again")
        earlier_success = self._status.last_success if self._status else None
        return CollectorStatus(
            name="scheduler",
            success=not answer.error,
            error=answer.error,
            duration_seconds=duration,
            last_success=earlier_success if answer.error else time.time(),
        )
