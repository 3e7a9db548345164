"""Runs the agent's local ring from time to time, in the gaps that jobs and other probes leave."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ringwatch.config.settings import Settings
from ringwatch.model.backends import NCCL
from ringwatch.model.catalogue.gpu import FABRIC_MANAGER_DOWN
from ringwatch.model.catalogue.kernel import WARNING_SECONDS
from ringwatch.model.catalogue.ring import LOCAL_RING_FAILED
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.gpu import Gpu, GpuReading
from ringwatch.model.kernel import EventCount, KernelReading, Source
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.model.snapshot import LocalRingStatus, State
from ringwatch.model.state import LocalRingState
from ringwatch.probes.admission import GpuAdmission, Holds
from ringwatch.probes.backends.nccl import DEFAULTS
from ringwatch.probes.local_ring.run import LocalRingOutcome, examine, made_critical, not_checked, too_few
from ringwatch.probes.local_ring.trial import Failure, LocalTrialRunner, NodeFault

log = logging.getLogger(__name__)

RETRY = 600  # seconds until the next run, after one without a pass
FRESH_INTERVALS = 3  # a pass keeps the state `ok` for this many intervals
# In NCCL intervals.
QUIET_TIME = 0.02  # longer than the gap between one rail's ring and the next
REST = 1.5  # leaves the GPUs to the next round of rings with peers, and to its catch-up

NO_NETWORK = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
NOT_YET = Obstacle(SkipReason.BUSY, "it has not come to a verdict lately")


def trial_variables(settings: Settings) -> dict[str, str]:
    """Return the environment of the agent's trials, whose NCCL stays off the network."""
    # With a site's NCCL_NET=IB, NCCL_IB_DISABLE would leave NCCL no network at all.
    no_network = {} if "NCCL_NET" in settings.nccl_env else NO_NETWORK
    return {**DEFAULTS, **no_network, **settings.nccl_env}


class LocalRingSchedule:
    """Decides when the local ring runs, and keeps its finding. `ProbeManager` runs and updates it."""

    def __init__(
        self,
        settings: Settings,
        admission: GpuAdmission,
        holds: Holds,
        remembered: LocalRingState | None,
        changed: Callable[[], None],
        *,
        runner: LocalTrialRunner,
        wall: Callable[[], float] = time.time,
    ) -> None:
        self._interval = settings.local_ring_interval
        self._is_on = self._interval > 0 and bool({"auto", NCCL.name} & set(settings.backend))
        self._round = settings.timing(NCCL).interval
        self._runner = runner
        self._admission = admission
        self._holds = holds
        self._changed = changed
        self._wall = wall
        self._saved = replace(remembered) if remembered and self._is_on else LocalRingState()
        self._gpus: tuple[Gpu, ...] = ()  # the last that were seen, so that the state outlasts a hung NVML
        self._kernel = KernelReading()
        self._updated = asyncio.Event()
        self._run: asyncio.Task[LocalRingOutcome] | None = None
        self._last_obstacle: Obstacle | None = None  # of the latest run
        self._results = {"ok": 0, "failed": 0, "skipped": 0}

    async def run(self) -> None:
        while self._is_on:
            await self._updated.wait()
            self._updated.clear()
            if self._is_due() and not self._obstacle():
                # Rings with peers go first, but not for ever.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._round):
                        await self._admission.gpu_lock.wait_until_free(QUIET_TIME * self._round)
                if not self._obstacle():
                    self._record(await self._run_once())

    def update(self, reading: GpuReading | None, kernel: KernelReading | None = None) -> None:
        self._kernel = kernel or self._kernel
        self._gpus = (reading or GpuReading()).gpus or self._gpus
        # A job keeps the ring from running again, but its CUDA context proves that the fabric is ready.
        if (
            self._saved.not_ready_since is not None
            and reading
            and any(gpu.use.processes for gpu in reading.gpus)
        ):
            self._saved.finding = self._saved.not_ready_since = None
            self._changed()
        self._updated.set()

    def run_soon(self) -> None:
        """Run as soon as the GPUs are free, without waiting for the interval."""
        self._saved.last_run = None
        self._updated.set()

    async def interrupt(self) -> None:
        """Cancel a run, and return once its worker is gone or has outlived SIGKILL."""
        if self._run and self._run.cancel():
            await asyncio.wait([self._run])

    def unkillable_workers(self) -> list[int]:
        return self._runner.unkillable_workers()

    def findings(self) -> list[Finding]:
        return [self._saved.finding] if self._saved.finding else []

    def clear(self, cause: str, device: str) -> None:
        """Forget the finding, and run again as soon as the GPUs are free."""
        if (finding := self._saved.finding) and (finding.cause, finding.device) == (cause, device):
            saved = self._saved  # changed in place, since a running search refers to it
            saved.finding = saved.last_run = saved.last_success = saved.last_search = None
            saved.not_ready_since = None

    def saved_state(self) -> LocalRingState:
        return replace(self._saved)

    def status(self) -> LocalRingStatus | None:
        saved = self._saved
        if not self._is_on or not (self._gpus or saved.finding):
            return None
        in_doubt = self._last_obstacle and self._last_obstacle.reason is SkipReason.UNPROVEN
        is_fresh = self._is_within(saved.last_success, FRESH_INTERVALS * max(self._interval, RETRY))
        state = State.FAULTY if saved.finding else State.OK if is_fresh and not in_doubt else State.UNKNOWN
        why = self._obstacle() or self._last_obstacle or NOT_YET
        return LocalRingStatus(
            state=state,
            why_unknown=why if state is State.UNKNOWN else None,
            results=dict(self._results),
            last_success=saved.last_success,
        )

    def _obstacle(self) -> Obstacle | None:
        return too_few(self._gpus) or self._holds.obstacle() or self._admission.obstacle()

    def _is_due(self) -> bool:
        saved = self._saved
        # A run that is mistaken for a job restarts every probe's idle time, so the retries back off.
        retry = RETRY * 2 ** max(saved.setbacks - 1, 0)
        in_doubt = saved.setbacks or saved.finding or self._kernel_line()
        pause = min(retry, self._interval) if in_doubt else self._interval
        return not self._is_within(saved.last_run, pause)

    def _kernel_line(self) -> EventCount | None:
        """Return a recent failure that the driver logged with no GPU's name, and after the last pass."""
        lines = (
            event
            for event in self._kernel.events_of(Source.NVIDIA)
            if not event.pci_address
            and event.last_seen > (self._saved.last_success or 0)
            and self._is_within(event.last_seen, WARNING_SECONDS)
        )
        return next(lines, None)

    def _is_within(self, moment: float | None, seconds: float) -> bool:
        return moment is not None and abs(self._wall() - moment) < seconds

    async def _run_once(self) -> LocalRingOutcome:
        # Save this first: if the run kills the agent, the next agent must not start another at once.
        self._saved.last_run = self._wall()
        self._saved.setbacks += 1
        self._changed()
        run = self._run = asyncio.create_task(self._examine(self._gpus))
        try:
            await asyncio.wait([run])
        finally:
            await self.interrupt()
        if run.cancelled():
            return not_checked(self._holds.obstacle() or Obstacle(SkipReason.HELD, "a hold ended it"))
        if error := run.exception():
            log.error("internal error in the ring inside the node", exc_info=error)
            return not_checked(Obstacle(SkipReason.OTHER, repr(error)))
        return run.result()

    async def _examine(self, gpus: Sequence[Gpu]) -> LocalRingOutcome:
        saved = self._saved
        # One trial shows whether a finding still holds. The search is repeated only once in an interval.
        if (finding := saved.finding) and self._is_within(saved.last_search, self._interval):
            result = await self._trial([gpu.uuid for gpu in gpus])
            if isinstance(result, Obstacle):
                return not_checked(result)
            if result and not result.node_fault:
                return LocalRingOutcome(summary=finding.evidence, finding=finding)
        outcome = await examine(gpus, self._trial)
        if outcome.finding:
            saved.last_search = None if outcome.node_fault else self._wall()
        return outcome

    async def _trial(self, uuids: Sequence[str]) -> Failure | Obstacle | None:
        async with self._admission.gpu_lock.reserved(rest=REST * self._round):
            result = await self._runner.run(uuids)
        self._saved.multicast_worked |= self._runner.multicast_worked
        if isinstance(result, Failure) and result.is_own_limit:
            return Obstacle(SkipReason.WORKER_FAILED, result.detail)
        return result

    def _graded(self, finding: Finding, node_fault: NodeFault | None) -> Finding:
        """Make a warning critical where the node's history or the kernel log confirms it."""
        saved, grace_period = self._saved, FABRIC_MANAGER_DOWN.grace_period
        if node_fault is NodeFault.MULTICAST and saved.multicast_worked:
            return made_critical(finding, "It has worked on this node before")
        is_recent = self._is_within(saved.not_ready_since, grace_period)
        if node_fault is NodeFault.FABRIC_NOT_READY and not is_recent:
            return made_critical(finding, f"It has failed for more than {grace_period / 60:g} minutes")
        if (finding.cause, finding.severity) == (LOCAL_RING_FAILED.name, Severity.WARNING):
            if line := self._kernel_line():
                return made_critical(finding, f'The driver logged a failure too: "{line.text}"')
            # The kernel line expires, but the finding stays critical until the ring passes.
            before = saved.finding
            if before and before.cause == finding.cause and before.severity is Severity.CRITICAL:
                return before
        return finding

    def _record(self, outcome: LocalRingOutcome) -> None:
        saved = self._saved
        if outcome.obstacle and outcome.obstacle != self._last_obstacle:
            log.info("the ring inside the node: skipped (%s): %s", outcome.obstacle.reason, outcome.summary)
        elif outcome.passed and (self._last_obstacle or saved.finding or not self._results["ok"]):
            log.info("the ring inside the node: ok: %s", outcome.summary)
        saved.last_run, self._last_obstacle = self._wall(), outcome.obstacle
        if not outcome.obstacle:
            if outcome.node_fault is not NodeFault.FABRIC_NOT_READY:
                saved.not_ready_since = None
            elif saved.not_ready_since is None:
                saved.not_ready_since = saved.last_run
            saved.setbacks = 0
            saved.finding = outcome.finding and self._graded(outcome.finding, outcome.node_fault)
        if outcome.passed:
            saved.last_success = saved.last_run
        self._results["ok" if outcome.passed else "failed" if outcome.finding else "skipped"] += 1
        self._changed()
