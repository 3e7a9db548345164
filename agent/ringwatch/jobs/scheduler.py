"""Asks Slurm's controller and the Kubernetes API server who has this node's GPUs.

They know every allocation, but all nodes share them. So the agent asks only before a probe, and once for each
pod with ranks.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from ringwatch.cluster.kubernetes.api import KubernetesApi
from ringwatch.cluster.kubernetes.pods import gpu_pods
from ringwatch.collectors.base import CollectorError
from ringwatch.config.settings import Settings, SettingsError
from ringwatch.jobs.owners import is_in_pod
from ringwatch.jobs.slurm import SlurmController
from ringwatch.model.backends import Timing
from ringwatch.model.node import SchedulerAnswer
from ringwatch.model.snapshot import CollectorStatus
from ringwatch.model.text import ThrottledWarning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """Asks the schedulers that this node has, for `Scheduler` and `doctor`."""

    slurm: SlurmController
    api: KubernetesApi | str | None  # None outside a pod. A string says why the API cannot be used.
    node_name: str | None

    async def ask(self, timeout: float) -> SchedulerAnswer | None:
        """Ask both schedulers. Return None if the node has neither. A failure is in the answer's `error`."""
        if isinstance(self.api, str):
            return SchedulerAnswer(error=f"cannot list this node's pods: {self.api}")
        asked = "Slurm's controller"
        try:
            async with asyncio.timeout(timeout):
                jobs = await self.slurm.jobs()
                asked = "the API server"
                pods = await gpu_pods(self.api, self.node_name) if self.api else SchedulerAnswer()
        except TimeoutError:
            return SchedulerAnswer(error=f"{asked} did not answer within {timeout:g} s")
        except CollectorError as error:
            return SchedulerAnswer(error=str(error))
        if jobs is None and not self.api:
            return None
        return SchedulerAnswer((*(jobs or ()), *pods.owners), pods.finished, workloads=pods.workloads)


# Rounds start at the same moment on all nodes. These spread the requests more as the cluster grows.
REQUESTS_PER_SECOND = 200  # from all agents, at the start of a round
MIN_JITTER = 0.25
REUSE_PER_AGENT = 0.01  # seconds for which one answer also serves the next rails' probes
MAX_REUSE = 30
RECHECKS_PER_SECOND = 4  # from all agents that wait for an allocation to end
USUAL_RECHECK = 60
MIN_TIMEOUT = 3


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
        """Return None until a scheduler has been asked."""
        return self._status

    async def refresh(self, *, may_reuse: bool = True) -> None:
        """Get a current answer. With the default timing, that takes at most half of an offer's deadline."""
        if may_reuse and self.age < min(self._agents() * REUSE_PER_AGENT, MAX_REUSE):
            return
        if self._status or self.age == math.inf:  # Without a scheduler there is no load to spread.
            jitter = max(self._agents() / REQUESTS_PER_SECOND, MIN_JITTER)
            await asyncio.sleep(random.uniform(0, min(jitter, self._timing.timeout / 2)))
        await self._ask()

    async def ask_once(self) -> SchedulerAnswer:
        """Get an answer for `Workloads`, and do not keep it.

        The delay spreads the requests of a job's pods.
        """
        await asyncio.sleep(random.uniform(0, self._agents() / REQUESTS_PER_SECOND))
        return await self._sources.ask(max(self._timing.timeout / 2, MIN_TIMEOUT)) or SchedulerAnswer()

    async def recheck_while(self, is_needed: Callable[[], bool]) -> None:
        """Ask again from time to time while the answer blocks probes, since then no probe asks."""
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
            answer = await self._sources.ask(max(self._timing.timeout / 2, MIN_TIMEOUT))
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


def api_in_pod(settings: Settings, environment: Mapping[str, str]) -> KubernetesApi | str | None:
    """Return a client for the caller to close, None outside a pod, or why the pod's account fails."""
    try:
        return KubernetesApi(settings.service_account_dir, environment) if is_in_pod(environment) else None
    except SettingsError as error:
        return str(error)


FIRST_RETRY, LAST_RETRY = 15, 600  # seconds


class Workloads:
    """Learns which workload each pod with ranks belongs to, with one request for each new pod.

    The daemon runs it. `JobService` reads it, and never waits for the API server.
    """

    def __init__(self, ask: Callable[[], Awaitable[SchedulerAnswer]]) -> None:
        self._ask = ask
        self._wanted: set[str] = set()
        self._known: dict[str, str] = {}
        self._is_due = asyncio.Event()

    def of(self, pods: Iterable[str]) -> Mapping[str, str]:
        """Return the workloads that are known, by `Owner.name`. Ask for the rest, and forget other pods."""
        self._wanted = set(pods)
        self._known = {pod: name for pod, name in self._known.items() if pod in self._wanted}
        if self._wanted - self._known.keys():
            self._is_due.set()
        return self._known

    async def run(self) -> None:
        retry, warn = FIRST_RETRY, ThrottledWarning(log)
        while True:
            await self._is_due.wait()
            wanted = self._wanted - self._known.keys()
            answer = await self._ask() if wanted else SchedulerAnswer()
            if answer.error:
                warn(f"cannot learn the pods' workloads, so their launchers join the ranks: {answer.error}")
                await asyncio.sleep(retry * random.uniform(0.5, 1))
                retry = min(2 * retry, LAST_RETRY)
                continue
            self._known |= {pod: answer.workloads.get(pod, "") for pod in wanted}
            retry = FIRST_RETRY
            self._is_due.clear()
